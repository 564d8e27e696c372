from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from proberoute.cli.options import EncoderUrl, Json, Models, Prices, names_in


def evaluate(
    results: Annotated[Path, Argument(help="A table with a score for each prompt and model.")],
    probe: Annotated[Path | None, Option(help="The probe folder. Default: the starter probe.")] = None,
    against: Annotated[
        Path | None,
        Option(help="The serving probe's folder, or `starter`: say whether --probe should replace it."),
    ] = None,
    prices: Prices = None,
    models: Models = None,
    reference: Annotated[
        str | None, Option(help="The model to measure against. Default: the most accurate in training.")
    ] = None,
    max_quality_loss: Annotated[float, Option(help="The accuracy you can lose; 0.01 is one point.")] = 0.01,
    monthly_requests: Annotated[
        int, Option(min=1, max=10**12, help="Your requests a month, to put the saving in dollars.")
    ] = 100_000,
    json: Json = False,
    report: Annotated[Path | None, Option(help="An HTML report to write.")] = None,
    encoder_url: EncoderUrl = None,
) -> None:
    """Say what routing with a probe would save, and what it would lose."""
    from proberoute.lab.evaluation.evaluation import evaluate_probe
    from proberoute.lab.report.text import as_json, as_verdict
    from proberoute.lab.tables import read_results
    from proberoute.lab.tables.writing import mode_like
    from proberoute.probes.folder import load_probe
    from proberoute.probes.names import canonical_name
    from proberoute.probes.shipped import STARTER_PROBE
    from proberoute.router.config import encoder_server
    from proberoute.router.prices import read_prices

    if report:
        from proberoute.lab.report.page import check_report_path, write_report  # plots take a second to load

        check_report_path(report)
    loaded = load_probe(probe or STARTER_PROBE, encoder_server(encoder_url))
    is_starter = against and str(against) == "starter" and not against.exists()
    # An encoder server holds one probe's layers, so the other probe's encoder runs here.
    serving = load_probe(STARTER_PROBE if is_starter else against) if against else None
    given_prices = read_prices(prices) if prices else {}
    evaluation = evaluate_probe(
        read_results(results, names_in(models), responses=True),
        loaded,
        given_prices,
        reference and canonical_name(reference),
        max_quality_loss,
        serving,
        monthly_requests,
    )
    echo(as_json(evaluation) if json else as_verdict(evaluation))
    if report:
        write_report(evaluation, results.name, report, mode_like(results))
        echo(f"Wrote the report to {report}.", err=json)
