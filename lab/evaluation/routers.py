"""The probe's routers beside their rivals. Each difference is paired: both sides see the same draws."""

from dataclasses import dataclass

import numpy as np

from proberoute.lab.evaluation import frontier
from proberoute.lab.evaluation.lineup import Lineup
from proberoute.lab.evaluation.promised import Outcome, evidence_of, points_of
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap, Draws, Figure, figure, interval
from proberoute.probes.prediction import Ints

_POINTS = 60


@dataclass(frozen=True)
class Rival:
    hindsight_saving: Figure  # within the loss limit, with the dial set after seeing the labels
    utility_saves_more_by: Figure
    accuracy_at_promise_cost: Figure
    promise_is_better_by: Figure


@dataclass(frozen=True)
class Predictor:
    mean_auroc: Figure | None
    probe_auroc_is_better_by: Figure | None
    apgr: Figure | None
    probe_apgr_is_better_by: Figure | None


def trace_frontiers(lineup: Lineup, routed: Bootstrap) -> dict[str, frontier.Frontier]:
    evidence = evidence_of(lineup, lineup.complete)
    return {
        "utility": frontier.utility_frontier(evidence, routed),
        "cascade": frontier.cascade_frontier(evidence, routed),
        **{
            name: frontier.utility_frontier(evidence_of(lineup, lineup.complete, forecast), routed)
            for name, forecast in lineup.baselines.items()
        },
        "blind_mix": frontier.blind_frontier(evidence, routed),
        "oracle": frontier.oracle_frontier(evidence, routed),
    }


def compare_routers(
    lineup: Lineup, chosen: Ints, frontiers: dict[str, frontier.Frontier], routed: Bootstrap
) -> dict[str, Rival]:
    promised = frontier.outcomes([chosen[lineup.complete]], evidence_of(lineup, lineup.complete), routed)
    savings = {name: each.hindsight_saving(lineup.asked.loss_limit) for name, each in frontiers.items()}
    rivals = {}
    for name, saving in savings.items():
        accuracy = frontiers[name].accuracy_at(promised.cost_usd[:, 1])
        statistics = saving, savings["utility"] - saving, accuracy, promised.accuracy[:, 1] - accuracy
        rivals[name] = Rival(*map(interval, statistics))
    return rivals


def outline(traced: frontier.Frontier) -> list[Outcome]:
    """Enough points to draw the frontier, spaced along it to suit a linear or a log scale of cost."""
    cost_usd = traced.cost_usd[0, 1:]
    curve = np.column_stack([cost_usd, np.log(cost_usd + 1e-7), traced.accuracy[0, 1:]])
    steps = np.linalg.norm(np.diff(curve, axis=0) / (np.ptp(curve, axis=0) + 1e-12), axis=1)
    along = np.append(0, steps.cumsum())
    spaced = np.searchsorted(along, np.linspace(0, along[-1], _POINTS))
    return points_of(traced, 1 + np.unique(spaced))


def weak_backend(lineup: Lineup, routed: Bootstrap) -> int | None:
    """The cheapest model that is clearly less accurate than the reference. APGR divides by that gap."""
    score = lineup.results.score[lineup.complete]
    gaps = routed.mean(score[:, [lineup.router.reference]] - score)
    by_cost = lineup.cost_usd[lineup.complete].mean(axis=0).argsort()
    return next((int(at) for at in by_cost if interval(gaps[:, at]).low > 0), None)


def compare_predictors(
    lineup: Lineup, aurocs: Draws, weak: int | None, bootstrap: Bootstrap
) -> dict[str, Predictor]:
    score, routed, strong = lineup.results.score, bootstrap.take(lineup.complete), lineup.router.reference
    found = {}
    for name, forecast in {"probe": lineup.forecast, **lineup.baselines}.items():
        each = aurocs if name == "probe" else metrics.aurocs(forecast.p_success, score, bootstrap)
        apgr = np.full(len(each), np.nan)
        if weak is not None:
            gains = (
                (side[:, strong] - side[:, weak])[lineup.complete] for side in (forecast.p_success, score)
            )
            apgr = metrics.apgr(next(gains), next(gains), routed)
        found[name] = metrics.mean_over_models(each), apgr
    probe_auroc, probe_apgr = found["probe"]
    return {
        name: Predictor(*map(figure, (auroc, probe_auroc - auroc, apgr, probe_apgr - apgr)))
        for name, (auroc, apgr) in found.items()
    }
