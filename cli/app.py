"""The `proberoute` command."""

import sys

import typer

from proberoute.cli.audit import audit
from proberoute.cli.batch import batch
from proberoute.cli.check import check
from proberoute.cli.collect import collect
from proberoute.cli.evaluate import evaluate
from proberoute.cli.export import export
from proberoute.cli.predict import predict
from proberoute.cli.report import report
from proberoute.cli.route import route
from proberoute.cli.serve import serve
from proberoute.cli.train import train
from proberoute.cli.versions import versions
from proberoute.probes.errors import ProberouteError

app = typer.Typer(
    help="Send each prompt to the cheapest model that can answer it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables: keys and prompts
    rich_markup_mode=None,  # plain help starts three times sooner
)
_COMMANDS = serve, route, batch, check, report, versions, collect, train, predict, evaluate, audit, export
for command in _COMMANDS:
    if isinstance(command, typer.Typer):
        app.add_typer(command)
    else:
        app.command()(command)


def main() -> None:
    try:
        app()
    except ProberouteError as error:
        sys.exit(f"error: {error}")
