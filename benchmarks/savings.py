"""What the gateway saves on public sets under the promise, by the bill that replaying backends saw.

python -m benchmarks.savings DATA_FOLDER PROBES_FOLDER
python -m benchmarks.savings DATA_FOLDER                  # the promise under a shift

Probes are trained into PROBES_FOLDER, unless they are there.
"""

import asyncio
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import public_sets
from benchmarks.public_sets import SAVINGS_SETS, cell, print_row
from benchmarks.savings_gateway import serve_table
from proberoute.lab.evaluation.baselines import tfidf_prediction
from proberoute.lab.evaluation.frontier import Frontier
from proberoute.lab.predict import check_unseen, predict
from proberoute.lab.tables import Results
from proberoute.lab.train import training_examples
from proberoute.learn.fit import fit_probe
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap
from proberoute.probes.folder import load_probe, save_probe
from proberoute.probes.instructions import jobs_of, whole_texts
from proberoute.probes.prediction import Floats
from proberoute.probes.shipped import STARTER_PROBE
from proberoute.router.plans.replay import PlanEvidence, replay
from proberoute.router.promise import Evidence
from proberoute.router.router import Offer, Router
from proberoute.router.summary import menu_in_words

BFCL_MODELS = ("gpt-4o-mini-2024-07-18-FC", "gemini-1.5-flash-preview-0514", "gpt-4o-2024-08-06-FC")
FEW_LABELS, FEW = 1000, "mmlu-pro, 1,000 labels"


@dataclass(frozen=True)
class Measured:
    served: Frontier  # the reference alone, plain calls, streams, one call, and TF-IDF under the promise
    waits_s: tuple[float, float] = (0, 0)
    plan: str = "one call"
    checks: tuple[tuple[str, ...], ...] = ()


def split(data: Path, name: str, probes: Path) -> tuple[Results, Results, list[Offer], Path]:
    """The training rows, the reserved third, the prices, and the folder of the probe."""
    public = public_sets.load(
        data, name.split(",")[0], BFCL_MODELS if name == "bfcl" else None, responses=True
    )
    is_test, folder = public_sets.is_reserved(public.hashes), probes / name
    rows = np.flatnonzero(~is_test)
    training = public.results.take(
        np.random.default_rng(0).permutation(rows)[:FEW_LABELS] if name == FEW else rows
    )
    if not folder.exists():
        prices, starter = {each.name: each.price for each in public.offers}, load_probe(STARTER_PROBE)
        save_probe(
            fit_probe(training_examples(training), public_sets.default_encoder(), starter, prices), folder
        )
    tested = np.random.default_rng(0).permutation(np.flatnonzero(is_test))[
        : FEW_LABELS if name == FEW else None
    ]
    return training, public.results.take(tested), public.offers, folder


def by_tfidf(router: Router, training: Results, test: Results) -> tuple[Router, Evidence]:
    """The same promise for single calls, on TF-IDF's predictions."""
    examples = training_examples(training)
    own = tfidf_prediction(examples, whole_texts(examples.texts, examples.jobs))
    held_out = replace(
        router.probe.held_out, p_success=own.p_success, output_tokens=own.output_tokens, familiar=own.familiar
    )
    rival = Router(replace(router.probe, held_out=held_out), router.offers, verify=False)
    texts = whole_texts(test.prompts.texts, examples.jobs and jobs_of(test.prompts.instructions))
    sizes = predict(router.probe, test.prompts.texts, test.prompts.instructions).text_tokens
    return rival, public_sets.evidence(
        rival, replace(tfidf_prediction(examples, texts), text_tokens=sizes), test
    )


def measure(training: Results, test: Results, offers: list[Offer], folder: Path) -> Measured:
    router, bootstrap = Router(load_probe(folder), offers), Bootstrap.over(np.arange(len(test)), 1000)
    prediction = predict(router.probe, test.prompts.texts, test.prompts.instructions)
    ours, (rival, tfidf) = public_sets.evidence(router, prediction, test), by_tfidf(router, training, test)
    reference = ours.score[:, router.reference], ours.cost_usd[:, router.reference]

    def frontier(points: list[tuple[Floats, Floats]]) -> Frontier:
        return Frontier(
            *(bootstrap.mean(np.column_stack(each)) for each in zip(reference, *points, strict=True))
        )

    about_plans = ()
    if plans := router.plans:
        drafters = plans.menu.drafters
        checks = check_unseen(router, test, ours.forecast.p_success, drafters)
        offline = replay(plans.policy, PlanEvidence.of(ours, checks, router.heads, router.prices, drafters))
        added, streamed = (float(each.mean()) for each in offline.waits_s)
        skills = tuple(
            (
                router.names[at],
                "yes" if checks.needs_encoder(router.heads[at]) else "no",
                *(
                    cell(metrics.auroc(chances, test.score[:, at], bootstrap), 1, 2)
                    for chances in (ours.forecast.p_success[:, at], verdicts.p_right)
                ),
            )
            for at, verdicts in zip(drafters, offline.results.stages[-1].drafts, strict=True)
        )
        about_plans = (added, streamed), menu_in_words(plans), skills
    served = [
        asyncio.run(serve_table(folder, test, offers, prediction, streams)) for streams in (False, True)
    ]
    if plans:
        differs = ~np.isclose(offline.cost_usd, served[0][1]) | (offline.score != served[0][0])
        print(
            f"{folder.name}: `replay` and the gateway differ on {differs.sum()} of {len(test)}",
            file=sys.stderr,
        )
    return Measured(frontier([*served, ours.under(router.policy), tfidf.under(rival.policy)]), *about_plans)


def under_a_shift(data: Path) -> None:
    """pika-math's test rows are harder for the Qwen models than its training rows."""
    public = public_sets.load(data, "pika-math")
    test = public.results.take(np.array(public.results.prompts.splits) == "test")
    probe, bootstrap = public_sets.train(public.results), Bootstrap.over(np.arange(len(test)))
    print_row("reference", "saved", "points lost", "on the training rows", heading=True)
    for reference in ("openai/gpt-oss-20b", "Qwen/Qwen2.5-Math-7B-Instruct"):
        router = Router(probe, public.offers, reference)
        evidence = public_sets.evidence(router, predict(probe, test.prompts.texts), test)
        shifted = Frontier.of(evidence, [evidence.under(router.policy)], bootstrap)
        print_row(reference, cell(shifted.saving[:, 1]), cell(shifted.loss[:, 1], digits=1), router.summary)


def main(data: Path, probes: Path) -> None:
    runs = {name: measure(*split(data, name, probes)) for name in (*SAVINGS_SETS, "bfcl", FEW)}
    figures = {
        name: np.hstack([run.served.saving[:, 1:], run.served.loss[:, 1:]]) for name, run in runs.items()
    }
    figures["mean of the five"] = np.mean([figures[name] for name in SAVINGS_SETS], axis=0)
    figures["without SimpleQA"] = np.mean([figures[name] for name in SAVINGS_SETS[1:]], axis=0)
    columns = "saved", "points lost", "one call, saved", "TF-IDF, saved", "added wait, s"
    print_row("reserved third", *columns, heading=True)
    for name, draws in figures.items():
        waits = "{:.1f}; {:.1f}".format(*runs[name].waits_s) if name in runs else ""
        print_row(name, cell(draws[:, 0]), cell(draws[:, 4], digits=1), *map(cell, draws.T[2:4]), waits)
    mean = figures["mean of the five"]
    print("\nSaved by streams:", cell(mean[:, 1]))
    print("Points lost by streams, one call and TF-IDF:", *(cell(each, digits=1) for each in mean.T[5:]))
    print_row("set", "a plan may", heading=True)
    for name, run in runs.items():
        print_row(name, run.plan)
    print_row("set", "drafter", "answer head", "AUROC from the prompt", "AUROC of the check", heading=True)
    for name, run in runs.items():
        for skill in run.checks:
            print_row(name, *skill)


if __name__ == "__main__":
    paths = list(map(Path, sys.argv[1:]))
    main(*paths) if paths[1:] else under_a_shift(*paths)
