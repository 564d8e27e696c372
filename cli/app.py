"""The `proberoute` command."""

import sys

import typer

from proberoute.cli.audit import audit
from proberoute.cli.export import export
from proberoute.cli.gateway import batch, check, report, route, serve, versions
from proberoute.cli.training import collect, evaluate, predict, train
from proberoute.probes.errors import ProberouteError

app = typer.Typer(
    help="Send each prompt to the cheapest model that can answer it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables: keys and prompts
    rich_markup_mode=None,  # plain help starts three times sooner
)
for command in (serve, route, batch, check, report, versions, collect, train, predict, evaluate):
    app.command()(command)
app.add_typer(audit, name="audit", help="Check what a probe or a router really measures.")
app.add_typer(export, name="export", help="Write traffic as tables to learn from, or the encoder for vLLM.")


def main() -> None:
    try:
        app()
    except ProberouteError as error:
        sys.exit(f"error: {error}")
