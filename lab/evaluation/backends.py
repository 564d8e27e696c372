"""Each model alone, and how well its head predicts it."""

from dataclasses import dataclass

import numpy as np

from proberoute.lab.evaluation.frontier import outcomes
from proberoute.lab.evaluation.lineup import Lineup
from proberoute.lab.evaluation.promised import Outcome, evidence_of, points_of
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap, Draws, Figure, figure, interval, ratio
from proberoute.probes.prediction import Floats, Ints
from proberoute.router.promise import is_within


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


def describe_backends(lineup: Lineup, chosen: Ints, aurocs: Draws, bootstrap: Bootstrap) -> list[ModelAlone]:
    router, evidence = lineup.router, evidence_of(lineup, lineup.complete)
    routed, (prompts, models) = bootstrap.take(lineup.complete), evidence.score.shape
    singles = outcomes((np.full(prompts, at) for at in range(models)), evidence, routed)
    losses = evidence.score[:, [router.reference]] - evidence.score
    distinct = len(np.unique(lineup.hashes[lineup.complete]))
    keeps = is_within(lineup.asked.loss_limit, losses.mean(axis=0), (losses**2).mean(axis=0), distinct)
    shares = routed.mean(chosen[lineup.complete, None] == np.arange(models))
    backends = []
    for at, alone in enumerate(points_of(singles, range(1, 1 + models))):
        rows = np.isfinite(lineup.results.score[:, at])
        pairs = lineup.forecast.p_success[rows, at], lineup.results.score[rows, at], bootstrap.take(rows)
        backends.append(
            ModelAlone(
                name=router.names[at],
                price=router.prices[at].model_dump(include={"input", "output"}),
                alone=alone,
                keeps_limit_alone=bool(keeps[at]) or at == router.reference,
                share=interval(shares[:, at]),
                labels=int(rows.sum()),
                auroc=figure(aurocs[:, at]),
                spearman=figure(metrics.spearman(*pairs)),
                brier=interval(metrics.brier(*pairs)),
                ece=interval(metrics.ece(*pairs)),
                reliability=_reliability(*pairs),
            )
        )
    return backends


def _reliability(predicted: Floats, score: Floats, bootstrap: Bootstrap) -> list[ReliabilityBin]:
    bins = metrics.calibration_bins(predicted)
    sizes = bootstrap.sums_by(bins)
    observed = ratio(bootstrap.sums_by(bins, score), sizes)
    return [
        ReliabilityBin(int(sizes[at, 0]), float(predicted[bins == at].mean()), interval(observed[at]))
        for at in np.unique(bins)
    ]
