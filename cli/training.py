"""The commands from a table of prompts to a tested probe."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, echo

from proberoute.cli.options import Depth, EncoderName, EncoderUrl, Json, MaxCost, Models, Prices, names_in


def collect(
    prompts: Annotated[Path, Argument(help="A table, an OpenAI batch or fine-tuning file, or a .txt.")],
    config: Annotated[Path, Option(help="The router.yaml that names the backends.")],
    out: Annotated[Path, Option(help="The results table to write. The answers are kept beside it.")],
    samples: Annotated[int, Option(min=1, max=1024, help="Answers from each backend to each prompt.")] = 1,
    max_cost: MaxCost = None,
    grader: Annotated[
        str, Option(help="auto, exact, phrase, number, math, choice, judge, or your FILE.py:FUNCTION.")
    ] = "auto",
    judge: Annotated[str | None, Option(help="The backend that judges. Default: the reference.")] = None,
    label: Annotated[
        Literal["success_rate", "greedy", "maj_at_k", "pass_at_k"], Option(help="What becomes the score.")
    ] = "success_rate",
    backends: Annotated[str, Option(help="Ask only these backends, as A,B.", show_default=False)] = "",
    route: Annotated[str, Option(help="Ask this route's backends, with its reference.")] = "auto",
    temperature: Annotated[float | None, Option(min=0, help="Default: the backend's own.")] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The longest answer. Default: the backend's own.")
    ] = None,
    concurrency: Annotated[
        int, Option(min=1, max=4096, help="The most calls in flight to each backend.")
    ] = 100,
    requests_per_minute: Annotated[
        float | None, Option(min=0, help="The most calls to each backend.")
    ] = None,
) -> None:
    """Send prompts to every backend, and grade the answers into a table to train on."""
    from proberoute.lab.collect.job import Job
    from proberoute.lab.collect.run import run_collect
    from proberoute.router.config import load_config

    job = Job(
        prompts,
        load_config(config).of_route(route),
        samples=samples,
        grader=grader,
        judge_name=judge,
        label=label,
        backend_names=names_in(backends),
        temperature=temperature,
        max_tokens=max_tokens,
        concurrency=concurrency,
        requests_per_minute=requests_per_minute,
    )
    run_collect(job, out, max_cost)


def train(
    results: Annotated[Path, Argument(help="A table with a score for each prompt and model.")],
    out: Annotated[Path, Option(help="The probe folder to write.")],
    prices: Prices = None,
    models: Models = None,
    encoder: EncoderName = None,
    depth: Depth = None,
    answers: Annotated[
        bool, Option("--answers", help="Fit an answer head for every model, not only for drafters.")
    ] = False,
    encoder_url: EncoderUrl = None,
) -> None:
    """Fit a probe to a table of results, and print the config that serves it."""
    from proberoute.lab.tables import read_results
    from proberoute.lab.train import encoder_to_train_on, train_on_table
    from proberoute.probes.folder import check_writable
    from proberoute.probes.spec import pin_encoder
    from proberoute.router.config import encoder_server
    from proberoute.router.prices import read_prices

    check_writable(out)
    server, given_prices = encoder_server(encoder_url), read_prices(prices) if prices else {}
    train_on_table(
        read_results(results, names_in(models), responses=True),
        given_prices,
        answers,
        lambda: encoder_to_train_on(pin_encoder(encoder, depth), server),
        out,
    )


def predict(
    prompts: Annotated[Path, Argument(help="A table of prompts.")],
    probe: Annotated[Path, Option(help="The probe folder.")],
    out: Annotated[Path, Option(help="The table to write: .parquet, .csv, .jsonl or .xlsx.")],
    encoder_url: EncoderUrl = None,
) -> None:
    """Predict each model's chance of success and answer length, and check any answers given."""
    from proberoute.lab.predict import prediction_table
    from proberoute.lab.tables import read_prompts_and_responses
    from proberoute.lab.tables.writing import check_writable, write_table
    from proberoute.probes.folder import load_probe
    from proberoute.router.config import encoder_server

    check_writable(out, prompts)
    loaded = load_probe(probe, encoder_server(encoder_url))
    table = prediction_table(loaded, *read_prompts_and_responses(prompts))
    write_table(table, out)
    echo(f"Wrote {len(table):,} rows to {out}.")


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
    given = read_prices(prices) if prices else {}
    table = read_results(results, names_in(models), responses=True)
    reference = reference and canonical_name(reference)
    found = evaluate_probe(table, loaded, given, reference, max_quality_loss, serving, monthly_requests)
    echo(as_json(found) if json else as_verdict(found))
    if report:
        write_report(found, results.name, report, mode_like(results))
        echo(f"Wrote the report to {report}.", err=json)
