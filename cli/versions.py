from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option, echo

from proberoute.cli.options import Store


def versions(
    config: Annotated[
        Path | None, Option(help="The router.yaml that the gateway runs with. Default: the embedded models.")
    ] = None,
    store: Store = None,
    route: Annotated[str, Option(help="The route that learns.")] = "auto",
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
    from proberoute.learn.history import History
    from proberoute.store.reading import Window, find_store, reading

    place = find_store(config, store)
    with reading(place, Window()) as connection:
        history = History(connection, route)
        if out:
            echo(history.write_out(version, out))
            return
    if roll_back is not None or resume:
        with reading(
            place, Window()
        ) as connection:  # afresh: SQLite cannot write in a transaction that has read
            history.change(connection, roll_back)
    echo(history.as_text())
