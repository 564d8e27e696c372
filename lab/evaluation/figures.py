"""The figures behind the verdict: each model alone, the rival routers, each task, and the worst misroutes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from proberoute.lab.evaluation import frontier
from proberoute.lab.evaluation.frontier import Frontier, Outcome
from proberoute.lab.evaluation.lineup import Delivered, Lineup
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap, Figure, figure, interval, ratio
from proberoute.probes.prediction import Floats
from proberoute.router.promise import is_within

_MOST_SUBSETS = 100
_MISROUTES, _PROMPT_CHARS = 20, 600


@dataclass(frozen=True)
class ReliabilityBin:
    prompts: int
    predicted: float
    observed: Figure


@dataclass(frozen=True)
class ModelAlone:
    name: str
    price: dict[str, float]
    alone: Outcome
    keeps_limit_alone: bool  # by the promise's own test
    share: Figure  # of requests, under the promise
    labels: int  # the rest is measured on all of these
    auroc: Figure | None
    spearman: Figure | None
    brier: Figure
    ece: Figure
    reliability: list[ReliabilityBin]


def describe_models(lineup: Lineup, delivered: Delivered) -> Iterator[ModelAlone]:
    complete, models = lineup.complete, range(len(lineup.router.names))
    alone = lineup.measure(complete, *(lineup.single_calls(np.full(len(complete), at)) for at in models))
    losses = lineup.score[complete][:, [lineup.reference]] - lineup.score[complete]
    distinct = len(np.unique(lineup.hashes[complete]))
    keeps_limit = is_within(lineup.limit, losses.mean(axis=0), (losses**2).mean(axis=0), distinct)
    shares = lineup.bootstrap.take(complete).mean(delivered.backend[complete, None] == models)
    for at, outcome in enumerate(alone.outcomes()):
        rows = np.isfinite(lineup.score[:, at])
        pairs = lineup.forecast.p_success[rows, at], lineup.score[rows, at], lineup.bootstrap.take(rows)
        yield ModelAlone(
            name=lineup.router.names[at],
            price=lineup.router.prices[at].model_dump(include={"input", "output"}),
            alone=outcome,
            keeps_limit_alone=bool(keeps_limit[at]) or at == lineup.reference,
            share=interval(shares[:, at]),
            labels=int(rows.sum()),
            auroc=figure(metrics.auroc(*pairs)),
            spearman=figure(metrics.spearman(*pairs)),
            brier=interval(metrics.brier(*pairs)),
            ece=interval(metrics.ece(*pairs)),
            reliability=_reliability(*pairs),
        )


def _reliability(predicted: Floats, score: Floats, bootstrap: Bootstrap) -> list[ReliabilityBin]:
    bins = metrics.calibration_bins(predicted)
    sizes = bootstrap.sums_by(bins)
    observed = ratio(bootstrap.sums_by(bins, score), sizes)
    return [
        ReliabilityBin(int(sizes[at, 0]), float(predicted[bins == at].mean()), interval(observed[at]))
        for at in np.unique(bins)
    ]


@dataclass(frozen=True)
class Rival:
    hindsight_saving: Figure  # within the loss limit, with the dial set after seeing the labels
    utility_saves_more_by: Figure
    accuracy_at_promise_cost: Figure
    promise_is_better_by: Figure


def trace_frontiers(lineup: Lineup) -> dict[str, Frontier]:
    evidence, bootstrap = lineup.evidence.take(lineup.complete), lineup.bootstrap.take(lineup.complete)
    baselines = {
        name: frontier.utility_frontier(replace(evidence, forecast=forecast.take(lineup.complete)), bootstrap)
        for name, forecast in lineup.baselines.items()
    }
    return {
        "utility": frontier.utility_frontier(evidence, bootstrap),
        "cascade": frontier.cascade_frontier(evidence, bootstrap),
        **baselines,
        "blind_mix": frontier.blind_frontier(evidence, bootstrap),
        "oracle": frontier.oracle_frontier(evidence, bootstrap),
    }


def compare_routers(lineup: Lineup, calls: Delivered, frontiers: Mapping[str, Frontier]) -> dict[str, Rival]:
    promised = lineup.measure(lineup.complete, calls)
    ours, rivals = frontiers["utility"].hindsight_saving(lineup.limit), {}
    for name, line in frontiers.items():
        saving, accuracy = line.hindsight_saving(lineup.limit), line.accuracy_at(promised.cost_usd[:, 1])
        statistics = saving, ours - saving, accuracy, promised.accuracy[:, 1] - accuracy
        rivals[name] = Rival(*map(interval, statistics))
    return rivals


@dataclass(frozen=True)
class Predictor:
    mean_auroc: Figure | None
    probe_auroc_is_better_by: Figure | None
    apgr: Figure | None
    probe_apgr_is_better_by: Figure | None


def weak_model(models: Sequence[ModelAlone]) -> ModelAlone | None:
    """The cheapest model that is clearly less accurate than the reference. APGR divides by that gap."""
    weaker = (each for each in models if each.alone.loss.low > 0)
    return min(weaker, key=lambda each: each.alone.cost_usd.value, default=None)


def compare_predictors(lineup: Lineup, weak: ModelAlone | None) -> dict[str, Predictor]:
    def gain(values: Floats, weak: ModelAlone) -> Floats:
        gains: Floats = values[:, lineup.reference] - values[:, lineup.router.names.index(weak.name)]
        return gains[lineup.complete]

    routed, found = lineup.bootstrap.take(lineup.complete), {}
    for name, forecast in {"probe": lineup.forecast, **lineup.baselines}.items():
        auroc = metrics.mean_over_models(metrics.aurocs(forecast.p_success, lineup.score, lineup.bootstrap))
        apgr = np.full(len(auroc), np.nan)
        if weak:
            apgr = metrics.apgr(gain(forecast.p_success, weak), gain(lineup.score, weak), routed)
        found[name] = auroc, apgr
    probe_auroc, probe_apgr = found["probe"]
    return {
        name: Predictor(*map(figure, (auroc, probe_auroc - auroc, apgr, probe_apgr - apgr)))
        for name, (auroc, apgr) in found.items()
    }


@dataclass(frozen=True)
class Subset:
    """The prompts of one task or client. The promise holds on the mean, so one can pass the limit."""

    name: str
    prompts: int
    routed: Outcome
    bill_share: float  # of the reference's bill for all prompts
    reference_share: Figure
    mean_auroc: Figure | None


def split_by(kind: str, labels: Sequence[str | None], lineup: Lineup, served: Delivered) -> Iterator[Subset]:
    """The largest first. `labels` has each prompt's task or client."""
    if not any(compress(labels, served.rows)):
        return
    names = [label or f"(no {kind})" for label in labels]
    sizes = Counter(compress(names, served.rows))
    largest = sorted(sizes, key=lambda name: (-sizes[name], name))[:_MOST_SUBSETS]
    places = {name: at for at, name in enumerate(largest)}
    subset_of = np.array([places.get(name, _MOST_SUBSETS) for name in names])
    bill = lineup.cost_usd[:, lineup.reference]
    for at, name in enumerate([*largest, f"(other {kind}s)"] if len(sizes) > _MOST_SUBSETS else largest):
        rows = served.rows & (subset_of == at)
        bootstrap = lineup.bootstrap.take(rows)
        aurocs = metrics.aurocs(lineup.forecast.p_success[rows], lineup.score[rows], bootstrap)
        yield Subset(
            name=name,
            prompts=int(rows.sum()),
            routed=lineup.measure(rows, served).outcomes()[0],
            bill_share=float(bill[rows].sum() / (bill[served.rows].sum() or 1)),
            reference_share=interval(bootstrap.mean(served.backend[rows] == lineup.reference)),
            mean_auroc=figure(metrics.mean_over_models(aurocs)),
        )


@dataclass(frozen=True)
class Misroute:
    id: str
    task: str | None
    prompt: str
    backend: str
    p_success: float
    score: float
    reference_score: float


def worst_misroutes(lineup: Lineup, served: Delivered) -> Iterator[Misroute]:
    """The prompts that lost the most against the reference, the probe's surest first."""
    prompts, reference_score = lineup.prompts, lineup.score[:, lineup.reference]
    expected = lineup.forecast.p_success[np.arange(len(prompts)), served.backend]
    loss = reference_score - served.score
    lost = np.flatnonzero(served.rows & (loss > 0) & (served.backend != lineup.reference))
    for row in lost[np.lexsort((-expected[lost], -loss[lost]))][:_MISROUTES]:
        text = prompts.texts[row]
        shown = text if len(text) <= _PROMPT_CHARS else f"{text[:_PROMPT_CHARS]}…"
        scores = float(expected[row]), float(served.score[row]), float(reference_score[row])
        backend = lineup.router.names[served.backend[row]]
        yield Misroute(prompts.ids[row], prompts.tasks[row], shown, backend, *scores)
