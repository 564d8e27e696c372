"""What routing saves on five public sets, in hindsight and under the promise.

python -m benchmarks.savings DATA_FOLDER docs/benchmarks/savings.png
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import public_sets
from benchmarks.public_sets import SAVINGS_SETS, PublicSet, cell, print_row
from proberoute.lab.evaluation.baselines import tfidf_prediction
from proberoute.lab.evaluation.frontier import Frontier, blind_frontier, outcomes, utility_frontier
from proberoute.lab.examples import training_examples
from proberoute.lab.predict import predict
from proberoute.learn.fitting.bootstrap import Bootstrap
from proberoute.probes.prediction import Bools
from proberoute.router.promise import Evidence
from proberoute.router.router import Router

SPLITS = 5
LIMIT = 0.01
ROUTERS = ("blind mix", "TF-IDF", "proberoute")


def in_hindsight(evidence: Evidence) -> Evidence:
    """The best model is known too, and the utility rule is judged alone, as TF-IDF's is."""
    best, familiar = int(evidence.score.mean(axis=0).argmax()), np.ones(len(evidence.score), bool)
    return replace(evidence, forecast=replace(evidence.forecast, reference=best, familiar=familiar))


def measure(public: PublicSet, is_test: Bools, draws: int) -> dict[str, Frontier]:
    training, test = public.results.take(~is_test), public.results.take(is_test)
    probe, texts = public_sets.train(training), test.prompts.texts
    router = Router(probe, public.offers)
    bootstrap = Bootstrap.over(public.hashes[is_test], draws)
    ours = public_sets.evidence(router, predict(probe, texts), test)
    tfidf = public_sets.evidence(router, tfidf_prediction(training_examples(training), texts), test)
    promised = outcomes([router.decide(ours.forecast)], ours, bootstrap)
    ours, tfidf = in_hindsight(ours), in_hindsight(tfidf)
    frontiers = (
        blind_frontier(ours, bootstrap),
        *(utility_frontier(each, bootstrap) for each in (tfidf, ours)),
    )
    return dict(zip(ROUTERS, frontiers, strict=True)) | {"promise": promised}


def figures(run: dict[str, Frontier]) -> np.ndarray:
    """Each router's hindsight saving, then the promise's saving and loss, as (figures, draws)."""
    hindsight = [run[name].hindsight_saving(LIMIT) for name in ROUTERS]
    return np.array([*hindsight, run["promise"].saving[:, 1], run["promise"].loss[:, 1]])


def plot(runs: dict[str, dict[str, Frontier]], path: Path) -> None:
    figure = Figure(figsize=(12, 3), layout="constrained")
    for axes, (name, run) in zip(figure.subplots(1, len(runs), sharey=True), runs.items(), strict=True):
        for router, colour in zip(ROUTERS, ("#999999", "#e69f00", "#0072b2"), strict=True):
            axes.plot(100 * run[router].saving[0, 1:], 100 * run[router].loss[0, 1:], colour, label=router)
        promise = 100 * run["promise"].saving[0, 1], 100 * run["promise"].loss[0, 1]
        axes.plot(*promise, "o", color="#0072b2", markeredgecolor="white", markersize=9, label="the promise")
        axes.axhline(100 * LIMIT, color="black", linewidth=0.6, linestyle=":")
        axes.set(title=name, xlim=(0, 100), ylim=(8, -2), xlabel="% of the bill saved")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("points of accuracy lost")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def under_a_shift(data: Path) -> None:
    """pika-math's test rows are harder for the Qwen models than its training rows."""
    public = public_sets.load(data, "pika-math")
    test = public.results.take(np.array(public.results.prompts.splits) == "test")
    probe, bootstrap = public_sets.train(public.results), Bootstrap.over(np.arange(len(test)))
    print_row("reference", "saved", "points lost", "on the training rows", heading=True)
    for reference in ("openai/gpt-oss-20b", "Qwen/Qwen2.5-Math-7B-Instruct"):
        router = Router(probe, public.offers, reference)
        evidence = public_sets.evidence(router, predict(probe, test.prompts.texts), test)
        shifted = outcomes([router.decide(evidence.forecast)], evidence, bootstrap)
        print_row(reference, cell(shifted.saving[:, 1]), cell(shifted.loss[:, 1], digits=1), router.summary)


def main(data: Path, plot_path: Path) -> None:
    sets = {name: public_sets.load(data, name) for name in SAVINGS_SETS}
    columns = (*(f"{name}, hindsight" for name in ROUTERS), "promise, saved", "promise, points lost")

    runs = {name: measure(each, public_sets.is_reserved(each.hashes), 1000) for name, each in sets.items()}
    plot(runs, plot_path)
    reserved = {name: figures(run) for name, run in runs.items()}
    print_row("reserved third", *columns, heading=True)
    for name, draws in (reserved | {"mean": np.mean(list(reserved.values()), axis=0)}).items():
        print_row(name, *map(cell, draws[:-1]), cell(draws[-1], digits=1))
    print("\nproberoute less TF-IDF, paired:", cell(draws[2] - draws[1]))

    print_row("random thirds: mean (lowest to highest)", *columns, heading=True)
    splits = []
    for name in (*sets, "mean"):
        if each := sets.get(name):
            tests = (public_sets.random_third(each.hashes, seed) for seed in range(SPLITS))
            splits.append(np.hstack([figures(measure(each, is_test, 0)) for is_test in tests]))
        values = 100 * (splits[-1] if each else np.mean(splits, axis=0))
        ranges = [
            f"{row.mean():.{d}f} ({row.min():.{d}f} to {row.max():.{d}f})"
            for row, d in zip(values, (0, 0, 0, 0, 1), strict=True)
        ]
        print_row(name, *ranges)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
    under_a_shift(Path(sys.argv[1]))
