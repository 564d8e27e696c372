from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def batch(
    file: Annotated[Path, Argument(help="An OpenAI batch file: JSON Lines, with custom_id, url and body.")],
    config: Annotated[Path, Option(help="router.yaml.")],
    out: Annotated[Path, Option(help="A folder for the new files.")],
    route: Annotated[str, Option(help="One of the config's routes.")] = "auto",
) -> None:
    """Split a batch file into one for each backend. No backend is called."""
    from proberoute.lab.batch import split_batch
    from proberoute.router.config import load_config

    print(*split_batch(file, load_config(config), route, out).describe(out), sep="\n")
