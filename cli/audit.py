"""The `audit` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer, echo

from proberoute.cli.options import Config, Depth, EncoderName, EncoderUrl, Json, MaxCost, Models, names_in

if TYPE_CHECKING:
    from proberoute.lab.audit import Audit

audit = Typer(no_args_is_help=True, rich_markup_mode=None)

_Report = Annotated[Path | None, Option(help="An HTML report to add a section to, or to start.")]


@audit.command()
def transfer(
    results: Annotated[Path, Argument(help="A table with a task and a score for each prompt and model.")],
    models: Models = None,
    encoder: EncoderName = None,
    depth: Depth = None,
    encoder_url: EncoderUrl = None,
    json: Json = False,
    report: _Report = None,
) -> None:
    """Train on each task, and test on every other."""
    from proberoute.lab.audit.transfer import audit_transfer
    from proberoute.lab.tables import read_results
    from proberoute.lab.train import encoder_to_train_on
    from proberoute.probes.spec import pin_encoder
    from proberoute.router.config import encoder_server

    _check(report)
    table = read_results(results, names_in(models))
    reader = encoder_to_train_on(pin_encoder(encoder, depth), encoder_server(encoder_url))
    _show(audit_transfer(table, reader), results, json, report)


@audit.command()
def self_judgement(
    results: Annotated[Path, Argument(help="A table with a response and a score for each prompt.")],
    backend: Annotated[str, Option(help="The backend that judges its own answers.")],
    config: Config = None,
    limit: Annotated[int, Option(min=1, help="The most answers to judge, drawn at random.")] = 2000,
    relative: Annotated[
        bool,
        Option("--relative", help="Endorsed means a chance of Yes above the task's median. Needs logprobs."),
    ] = False,
    max_cost: MaxCost = None,
    encoder: EncoderName = None,
    depth: Depth = None,
    json: Json = False,
    report: _Report = None,
) -> None:
    """See whether a probe follows correctness, or the model's own opinion."""
    from proberoute.lab.audit.asking import Asker, config_at
    from proberoute.lab.audit.self_judgement import audit_self_judgement
    from proberoute.lab.collect.job import backend_named
    from proberoute.lab.tables import read_results
    from proberoute.probes.spec import pin_encoder

    _check(report)
    judge = backend_named(config_at(config), backend)
    table = read_results(results, [judge.head or judge.name], responses=True)
    asker = Asker(judge, results.with_suffix(".self-judgement.sqlite"), max_cost)
    found = audit_self_judgement(table, asker, pin_encoder(encoder, depth), limit, relative)
    _show(found, results, json, report)


@audit.command()
def tradeoff(
    prompts: Annotated[Path, Argument(help="A table of prompts, or of results.")],
    config: Config = None,
    chooser: Annotated[str | None, Option(help="A backend to prompt with the same choice.")] = None,
    samples: Annotated[int, Option(min=10, max=10_000, help="Prompts at each rank.")] = 50,
    max_cost: MaxCost = None,
    json: Json = False,
    report: _Report = None,
) -> None:
    """Raise the cost pressure, and see whether the choice follows it."""
    from proberoute.lab.audit.asking import Asker, config_at
    from proberoute.lab.audit.tradeoff import audit_tradeoff
    from proberoute.lab.collect.job import backend_named
    from proberoute.lab.tables import read_prompts
    from proberoute.router.router import Router

    _check(report)
    settings, table = config_at(config), read_prompts(prompts)
    journal = prompts.with_suffix(".tradeoff.sqlite")
    asker = Asker(backend_named(settings, chooser), journal, max_cost) if chooser else None
    _show(audit_tradeoff(table, Router.from_config(settings), asker, samples), prompts, json, report)


def _check(report: Path | None) -> None:
    if report:
        from proberoute.lab.report.page import check_can_add  # plots take a second to load

        check_can_add(report)


def _show(found: "Audit", table: Path, json: bool, report: Path | None) -> None:
    from proberoute.lab.report.text import as_json, audit_as_text

    echo(as_json(found) if json else audit_as_text(found))
    if report:
        from proberoute.lab.report.page import add_audit

        add_audit(found, table.name, report)
        echo(f"Added a section to {report}.", err=json)
