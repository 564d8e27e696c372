from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from proberoute.probes.errors import ConfigError


def serve(
    config: Annotated[Path | None, typer.Option(help="A router.yaml.")] = None,
    cheap: Annotated[str | None, typer.Option(metavar="MODEL", help="Your cheap model.")] = None,
    strong: Annotated[str | None, typer.Option(metavar="MODEL", help="Your strong model.")] = None,
    base_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Where both are served, if not by their makers. Its key: PROBEROUTE_BACKEND_API_KEY.",
        ),
    ] = None,
    learn: Annotated[
        float | None,
        typer.Option(metavar="USD", help="Learn from the traffic, and spend at most this a day on labels."),
    ] = None,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs client keys.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes to serve with: one a core.")] = 1,
) -> None:
    """Run the gateway. With no options, it routes between two small models on this machine.

    SIGHUP reads the config and the probe again. SIGTERM lets open requests finish.
    """
    if config and (cheap or strong or base_url):
        raise ConfigError("give either --config, or --cheap and --strong")
    if (cheap or strong or base_url) and not (cheap and strong):
        raise ConfigError("give both --cheap and --strong")

    from proberoute.router.config import RouterConfig, load_config
    from proberoute.router.presets import missing_key_note, pair_config
    from proberoute.server.process.running import Hangups, require_keys, reserved_port, run_gateway
    from proberoute.server.process.workers import run_workers

    if not config:  # before the embedded models are fetched
        require_keys(host)
    hangups = Hangups()
    start = run_gateway if workers == 1 else partial(run_workers, workers)
    with reserved_port(host, port) as listener:

        def run(read: Callable[[], RouterConfig], note: str | None = None) -> None:
            start(read if learn is None else lambda: read().learning(learn), listener, hangups, note)

        if config:
            run(partial(load_config, config))
        elif cheap and strong:
            read_config = partial(pair_config, cheap, strong, base_url)
            run(read_config, missing_key_note(read_config()))
        else:
            from proberoute.backends.embedded.config import NOMINAL_PRICES_NOTE, embedded_config
            from proberoute.backends.embedded.launch import embedded_models

            with embedded_models() as embedded_url:
                run(partial(embedded_config, embedded_url), NOMINAL_PRICES_NOTE)
