import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def route(
    prompt: Annotated[str, Argument(help="The prompt, or - to read it from standard input.")],
    config: Annotated[Path | None, Option(help="router.yaml. Default: the embedded models.")] = None,
    route: Annotated[str, Option(help="One of the config's routes.")] = "auto",
) -> None:
    """Explain one decision. No backend is called."""
    from proberoute.backends.embedded.config import embedded_config
    from proberoute.lab.explain import print_decision
    from proberoute.router.router import Router

    router = Router.from_config(config or embedded_config("http://127.0.0.1"), route)
    decision = router.route(
        sys.stdin.buffer.read().decode("utf-8-sig", "replace") if prompt == "-" else prompt
    )
    print_decision(router, decision)
