from pathlib import Path
from typing import Annotated

from typer import Option, echo

from proberoute.cli.options import Client, Json, Since, Store, Until


def report(
    config: Annotated[
        Path | None, Option(help="The router.yaml that the gateway runs with. Default: the embedded models.")
    ] = None,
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
