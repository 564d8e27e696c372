"""What a router costs and scores at every setting of its dial."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from proberoute.learn.fitting.bootstrap import Bootstrap, Draws, ratio
from proberoute.probes.prediction import Floats, Ints
from proberoute.router.policies import REFERENCE_ONLY, CascadePolicy, Policy, UtilityPolicy, decide
from proberoute.router.promise import Evidence, cost_weights

_THRESHOLDS = 200
_MIXES = 1000  # between two models: a coarser grid would understate what a blind mix saves


@dataclass(frozen=True)
class Frontier:
    """Each array is (draws, points). The first point is the reference alone."""

    accuracy: Draws
    cost_usd: Draws  # the mean a request

    @property
    def loss(self) -> Draws:
        return self.accuracy[:, :1] - self.accuracy

    @property
    def saving(self) -> Draws:
        """A share of the reference's bill. Against a free reference, nothing is saved."""
        return np.nan_to_num(1 - ratio(self.cost_usd, self.cost_usd[:, :1]))

    def hindsight_saving(self, max_loss: float) -> Draws:
        """The most that any point saves within `max_loss`. Each draw picks its own point, labels in hand."""
        loss, saving = self.loss, self.saving
        # A dial that starts past the limit can still be used on a share of the prompts.
        diluted = saving[:, 1] * max_loss / np.maximum(loss[:, 1], max_loss + 1e-12)
        best: Draws = np.maximum(np.where(loss <= max_loss + 1e-9, saving, 0).max(axis=1), diluted)
        return best

    def accuracy_at(self, cost_usd: Draws) -> Draws:
        """The accuracy that a bill buys, mixing the two points on either side of it."""
        found = np.empty(len(cost_usd))
        for draw, (costs, accuracies) in enumerate(zip(self.cost_usd, self.accuracy, strict=True)):
            order = 1 + costs[1:].argsort()
            # The reference alone is no setting of the dial, and nobody would pay more for it to score less.
            if costs[0] > costs[order[-1]] and accuracies[0] > accuracies[order[-1]]:
                order = np.append(order, 0)
            found[draw] = np.interp(cost_usd[draw], costs[order], accuracies[order])
        return found


def utility_frontier(evidence: Evidence, bootstrap: Bootstrap) -> Frontier:
    weights = cost_weights(evidence.forecast)
    return trace([UtilityPolicy(float(weight)) for weight in weights], evidence, bootstrap)


def cascade_frontier(evidence: Evidence, bootstrap: Bootstrap) -> Frontier:
    thresholds = np.unique(np.quantile(evidence.forecast.p_success, np.linspace(0, 1, _THRESHOLDS)))[::-1]
    return trace([CascadePolicy(float(threshold)) for threshold in thresholds], evidence, bootstrap)


def oracle_frontier(evidence: Evidence, bootstrap: Bootstrap) -> Frontier:
    """The utility rule, told each answer's real score and cost."""
    familiar = np.ones(len(evidence.score), bool)
    told = replace(evidence.forecast, p_success=evidence.score, cost_usd=evidence.cost_usd, familiar=familiar)
    return utility_frontier(replace(evidence, forecast=told), bootstrap)


def blind_frontier(evidence: Evidence, bootstrap: Bootstrap) -> Frontier:
    """Random mixes of the models that give the most accuracy for their cost, found in hindsight."""
    accuracy, cost_usd = bootstrap.mean(evidence.score), bootstrap.mean(evidence.cost_usd)
    alone, hull = np.eye(accuracy.shape[1]), _hull(accuracy[0], cost_usd[0])
    mixes = [np.linspace(alone[dear], alone[cheap], _MIXES, endpoint=False) for dear, cheap in pairwise(hull)]
    shares = np.vstack([alone[evidence.forecast.reference], *mixes, alone[hull[-1]]]).T
    return Frontier(accuracy @ shares, cost_usd @ shares)


def outcomes(choices: Iterable[Ints], evidence: Evidence, bootstrap: Bootstrap) -> Frontier:
    """A point for the reference, then one for each way of choosing a backend for every prompt."""
    rows = np.arange(len(evidence.score))
    reference = decide(REFERENCE_ONLY, evidence.forecast)
    picks = np.array([reference, *(chosen.astype(np.int16) for chosen in choices)], np.int16)
    return Frontier(*(bootstrap.mean(real[rows, picks].T) for real in (evidence.score, evidence.cost_usd)))


def trace(policies: Sequence[Policy], evidence: Evidence, bootstrap: Bootstrap) -> Frontier:
    """A point for the reference, then one for each policy."""
    scores, costs_usd = np.empty((2, 1 + len(policies), len(evidence.score)))
    for at, policy in enumerate([REFERENCE_ONLY, *policies]):
        scores[at], costs_usd[at] = evidence.under(policy)
    return Frontier(bootstrap.mean(scores.T), bootstrap.mean(costs_usd.T))


def _hull(accuracy: Floats, cost_usd: Floats) -> list[int]:
    """From the most accurate model to the cheapest, each step giving up the least accuracy a dollar."""
    hull = [int(np.lexsort((cost_usd, -accuracy))[0])]
    while np.isfinite(slopes := ratio(accuracy[hull[-1]] - accuracy, cost_usd[hull[-1]] - cost_usd)).any():
        hull.append(int(np.nanargmin(slopes)))
    return hull
