"""What routers cost and score beside the reference, at every setting of their dial."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from proberoute.lab.wording import negated, percent, points, ranged
from proberoute.learn.fitting.bootstrap import Bootstrap, Draws, Figure, interval, ratio
from proberoute.probes.prediction import Floats
from proberoute.router.policies import REFERENCE_ONLY, CascadePolicy, UtilityPolicy
from proberoute.router.promise import Evidence, cost_weights

_THRESHOLDS = 200
_MIXES = 1000  # between two models: a coarser grid would understate what a blind mix saves
_DRAWN_POINTS = 60


@dataclass(frozen=True)
class Outcome:
    accuracy: Figure
    cost_usd: Figure  # the mean a request
    loss: Figure  # against the reference, as is the saving
    saving: Figure

    def __str__(self) -> str:
        loss, saving = self.loss, self.saving
        if not (loss.low or loss.high or saving.low or saving.high):
            return "saves nothing and loses nothing"
        verb, change = ("loses", loss) if loss.value >= 0 else ("gains", negated(loss))
        return f"saves {ranged(saving, percent)} of the bill and {verb} {ranged(change, points, ' points')}"


@dataclass(frozen=True)
class Frontier:
    """Each array is (draws, points). The first point is the reference alone."""

    accuracy: Draws
    cost_usd: Draws  # the mean a request

    @classmethod
    def of(cls, evidence: Evidence, routings: Iterable[tuple[Floats, Floats]], bootstrap: Bootstrap) -> Self:
        """After the reference, a point for each routing, which is every prompt's score and cost."""
        scores, costs_usd = zip(evidence.under(REFERENCE_ONLY), *routings, strict=True)
        return cls(bootstrap.mean(np.transpose(scores)), bootstrap.mean(np.transpose(costs_usd)))

    @property
    def loss(self) -> Draws:
        return self.accuracy[:, :1] - self.accuracy

    @property
    def saving(self) -> Draws:
        """A share of the reference's bill. Against a free reference, nothing is saved."""
        return np.nan_to_num(1 - ratio(self.cost_usd, self.cost_usd[:, :1]))

    def outcomes(self, at: Iterable[int] = ()) -> list[Outcome]:
        """At these points, or else at all but the reference."""
        statistics = self.accuracy, self.cost_usd, self.loss, self.saving
        chosen = list(at) or range(1, self.accuracy.shape[1])
        return [Outcome(*(interval(draws[:, point]) for draws in statistics)) for point in chosen]

    def outline(self) -> list[Outcome]:
        """Enough points to draw it, spaced along it to suit a linear or a log scale of cost."""
        cost_usd = self.cost_usd[0, 1:]
        curve = np.column_stack([cost_usd, np.log(cost_usd + 1e-7), self.accuracy[0, 1:]])
        steps = np.linalg.norm(np.diff(curve, axis=0) / (np.ptp(curve, axis=0) + 1e-12), axis=1)
        along = np.append(0, steps.cumsum())
        spaced = np.searchsorted(along, np.linspace(0, along[-1], _DRAWN_POINTS))
        return self.outcomes(1 + np.unique(spaced))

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
    policies = (UtilityPolicy(float(weight)) for weight in cost_weights(evidence.forecast))
    return Frontier.of(evidence, map(evidence.under, policies), bootstrap)


def cascade_frontier(evidence: Evidence, bootstrap: Bootstrap) -> Frontier:
    thresholds = np.unique(np.quantile(evidence.forecast.p_success, np.linspace(0, 1, _THRESHOLDS)))
    policies = (CascadePolicy(float(threshold)) for threshold in thresholds[::-1])
    return Frontier.of(evidence, map(evidence.under, policies), bootstrap)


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


def _hull(accuracy: Floats, cost_usd: Floats) -> list[int]:
    """From the most accurate model to the cheapest, each step giving up the least accuracy a dollar."""
    hull = [int(np.lexsort((cost_usd, -accuracy))[0])]
    while np.isfinite(slopes := ratio(accuracy[hull[-1]] - accuracy, cost_usd[hull[-1]] - cost_usd)).any():
        hull.append(int(np.nanargmin(slopes)))
    return hull
