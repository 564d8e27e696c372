"""The `proberoute` command."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from proberoute.probes.errors import ProberouteError

app = typer.Typer(
    help="Send each prompt to the cheapest model that can answer it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables: keys and prompts
    rich_markup_mode=None,  # plain help starts three times sooner
)
for name in ("serve", "route", "check", "collect", "train", "predict", "evaluate", "export"):
    if find_spec(f"proberoute.cli.{name}"):
        app.command()(getattr(import_module(f"proberoute.cli.{name}"), name))


@app.callback()
def _options() -> None:
    pass


def main() -> None:
    try:
        app()
    except ProberouteError as error:
        sys.exit(f"error: {error}")
