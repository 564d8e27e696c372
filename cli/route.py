import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def route(
    prompt: Annotated[str, Argument(help="The prompt, or - to read it from standard input.")],
    config: Annotated[Path | None, Option(help="router.yaml. Default: the embedded models.")] = None,
    route: Annotated[str, Option(help="One of the config's routes.")] = "auto",
    system: Annotated[str, Option(help="A system prompt to send with it.", show_default=False)] = "",
) -> None:
    """Explain one decision. No backend is called."""
    from proberoute.backends.embedded.config import embedded_config
    from proberoute.lab.explain import print_decision
    from proberoute.router.router import Router

    router = Router.from_config(config or embedded_config("http://127.0.0.1"), route)
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    messages = [{"role": "user", "content": prompt}]
    print_decision(router, [{"role": "system", "content": system}, *messages] if system else messages)
