"""The commands that run a gateway, or read its config and its store."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option, echo

from proberoute.cli.options import Client, Config, Json, RouteName, Since, Store, Until
from proberoute.probes.errors import ConfigError


def serve(
    config: Annotated[Path | None, Option(help="A router.yaml.")] = None,
    cheap: Annotated[str | None, Option(metavar="MODEL", help="Your cheap model.")] = None,
    strong: Annotated[str | None, Option(metavar="MODEL", help="Your strong model.")] = None,
    base_url: Annotated[
        str | None,
        Option(metavar="URL", help="Their host, if not their makers. Its key: PROBEROUTE_BACKEND_API_KEY."),
    ] = None,
    learn: Annotated[
        float | None,
        Option(metavar="USD", help="Learn from the traffic, and spend at most this a day on labels."),
    ] = None,
    host: Annotated[str, Option(help="Any but a loopback address needs client keys.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    workers: Annotated[int, Option(min=1, max=256, help="Processes to serve with: one a core.")] = 1,
) -> None:
    """Run the gateway. With no options, it routes between two small models on this machine.

    SIGHUP reads the config and the probe again. SIGTERM lets open requests finish.
    """
    if config and (cheap or strong or base_url):
        raise ConfigError("give either --config, or --cheap and --strong")
    if (cheap or strong or base_url) and not (cheap and strong):
        raise ConfigError("give both --cheap and --strong")
    if learn is not None and not (config or cheap):
        raise ConfigError("--learn needs your own models: give --cheap and --strong, or --config")

    import asyncio

    from proberoute.backends.discovery import missing_apis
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
            first = pair_config(cheap, strong, base_url)
            missing = asyncio.run(missing_apis(first.backends[0])) if first.backends[0].apis else []
            run(partial(pair_config, cheap, strong, base_url, missing), missing_key_note(first))
        else:
            from proberoute.backends.embedded.config import NOMINAL_PRICES_NOTE, embedded_config
            from proberoute.backends.embedded.launch import embedded_models

            with embedded_models() as embedded_url:
                run(partial(embedded_config, embedded_url), NOMINAL_PRICES_NOTE)


def route(
    prompt: Annotated[str, Argument(help="The prompt, or - to read it from standard input.")],
    config: Config = None,
    route: RouteName = "auto",
    system: Annotated[str, Option(help="A system prompt to send with it.", show_default=False)] = "",
) -> None:
    """Explain one decision. No backend is called."""
    from proberoute.backends.embedded.config import embedded_config
    from proberoute.lab.explain import print_decision
    from proberoute.router.config import load_config

    settings = load_config(config) if config else embedded_config("http://127.0.0.1")
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    instructions = [{"role": "system", "content": system}] if system else []
    print_decision(settings, route, [*instructions, {"role": "user", "content": prompt}])


def batch(
    file: Annotated[Path, Argument(help="An OpenAI batch file: JSON Lines, with custom_id, url and body.")],
    config: Annotated[Path, Option(help="router.yaml.")],
    out: Annotated[Path, Option(help="A folder for the new files.")],
    route: RouteName = "auto",
) -> None:
    """Split a batch file into one for each backend. No backend is called."""
    from proberoute.lab.batch import split_batch
    from proberoute.router.config import load_config

    print(*split_batch(file, load_config(config), route, out).describe(out), sep="\n")


def check(config: Annotated[Path, Option(help="A router.yaml.")]) -> None:
    """Try the config, probe, prices, keys, store and backends, and say what to fix. It spends nothing."""
    from proberoute.server.checkup import check_setup

    failed = False
    for finding in check_setup(config):
        echo(f"{'ok ' if finding.ok else 'FIX'}  {finding.subject}: {finding.detail}")
        failed |= not finding.ok
    raise Exit(failed)


def report(
    config: Config = None,
    since: Since = None,
    until: Until = None,
    client: Client = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Say what routing saved on recorded traffic or, in shadow mode, would have saved."""
    import orjson

    from proberoute.savings.figures import report_traffic
    from proberoute.savings.quality import served_by
    from proberoute.savings.text import as_text
    from proberoute.store.reading import Window, find_store, reading

    window, routes = Window.parse(since, until, client), served_by(config) if config else {}
    with reading(find_store(config, store), window) as connection:
        found = report_traffic(connection, window, routes)
    echo(orjson.dumps(found, option=orjson.OPT_INDENT_2) if json else as_text(found))


def versions(
    config: Config = None,
    store: Store = None,
    route: RouteName = "auto",
    roll_back: Annotated[
        int | None,
        Option(min=0, metavar="VERSION", help="Serve this one, and pause learning. 0: the reference."),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Let learning go on after a rollback.")] = False,
    out: Annotated[Path | None, Option(help="Write a version to this probe folder.")] = None,
    version: Annotated[int | None, Option(min=1, help="The one to write. Default: the one in use.")] = None,
) -> None:
    """List the probes that the gateway has learned, roll back to one, or write one out."""
    if roll_back is not None and resume:
        raise BadParameter("give either --roll-back or --resume")
    if version and not out:
        raise BadParameter("--version says which one --out writes; to serve one, give --roll-back")
    from proberoute.learn.versions import History
    from proberoute.store.reading import Window, find_store, reading

    place = find_store(config, store)
    with reading(place, Window()) as connection:
        history = History(connection, route)
        if out:
            echo(history.write_out(version, out))
            return
    if roll_back is not None or resume:
        with reading(place, Window()) as connection:  # SQLite cannot write in a transaction that has read
            history.change(connection, roll_back)
    echo(history.as_text())
