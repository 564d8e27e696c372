"""Should a new probe replace the serving one? Both get the same prompts, reference, bill and draws."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from proberoute.lab.evaluation.frontier import Frontier, Outcome
from proberoute.lab.evaluation.lineup import FEW_PROMPTS, Delivered, Lineup
from proberoute.lab.evaluation.served import as_served
from proberoute.lab.wording import allowance, decimal, negated, percent, points, ranged
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap, Figure, figure, interval
from proberoute.probes.errors import TableError
from proberoute.probes.prediction import Ints

Advice = Literal["promote", "keep", "no_clear_difference", "neither"]


@dataclass(frozen=True)
class Side:
    version: str
    trained_on: int  # of the compared prompts
    promise: Outcome
    unfamiliar_share: Figure
    mean_auroc: Figure | None  # over the models that both probes know, as is the next
    brier: Figure


@dataclass(frozen=True)
class Gains:
    """Paired differences. Above zero, each is in the new probe's favour."""

    saving: Figure
    accuracy: Figure
    mean_auroc: Figure | None
    brier: Figure


@dataclass(frozen=True)
class Promotion:
    advice: Advice
    headline: str
    details: list[str]


@dataclass(frozen=True)
class Comparison:
    verdict: Promotion
    notes: list[str]
    prompts: int
    new: Side
    serving: Side
    new_is_better_by: Gains
    rerouted_share: Figure


class _Contender:
    """One probe on the compared prompts, which are given as rows of the table."""

    def __init__(self, lineup: Lineup, delivered: Delivered, table_rows: Ints, shared: list[str]) -> None:
        rows, names = np.isin(lineup.table_rows, table_rows), lineup.router.names
        self.lineup, self.rows, self.bootstrap = lineup, rows, Bootstrap.over(lineup.hashes[rows])
        self.chosen = np.array(names)[delivered.backend[rows]]
        self.score, self.cost_usd = delivered.score[rows], delivered.cost_usd[rows]
        cells = np.ix_(rows, np.array([names.index(name) for name in shared]))
        self.shared_cost_usd = lineup.cost_usd[cells]
        pairs = lineup.forecast.p_success[cells], lineup.score[cells], self.bootstrap
        self.auroc = metrics.mean_over_models(metrics.aurocs(*pairs))
        self.brier = metrics.brier(*pairs).mean(axis=1)

    def side(self, promise: Outcome) -> Side:
        version, trained_on = self.lineup.probe.version, int(self.lineup.trained_on[self.rows].sum())
        unfamiliar = interval(self.bootstrap.mean(~self.lineup.forecast.familiar[self.rows]))
        return Side(version, trained_on, promise, unfamiliar, figure(self.auroc), interval(self.brier))


def compare_probes(lineup: Lineup, delivered: Delivered, serving: Lineup) -> Comparison:
    """Both lineups are of one table."""
    theirs = as_served(serving).delivered
    rows = np.intersect1d(lineup.table_rows[delivered.rows], serving.table_rows[theirs.rows])
    if not len(rows):
        raise TableError("no prompt has a score for every model of both probes, so they cannot be compared")
    shared = [name for name in lineup.router.names if name in serving.router.names]
    new, old = _Contender(lineup, delivered, rows, shared), _Contender(serving, theirs, rows, shared)
    routed = _measure(new, old, shared)
    new_side, old_side = map(_Contender.side, (new, old), routed.outcomes())
    gains = Gains(
        saving=interval(routed.saving[:, 1] - routed.saving[:, 2]),
        accuracy=interval(routed.accuracy[:, 1] - routed.accuracy[:, 2]),
        mean_auroc=figure(new.auroc - old.auroc),
        brier=interval(old.brier - new.brier),
    )
    advice, headline = _advise(new_side.promise.loss, old_side.promise.loss, gains, lineup.limit, len(rows))
    verdict = Promotion(advice, headline, list(_details(new_side.promise, old_side.promise, gains)))
    notes = list(_notes(lineup, serving, old_side.trained_on))
    rerouted = interval(new.bootstrap.mean(new.chosen != old.chosen))
    return Comparison(verdict, notes, len(rows), new_side, old_side, gains, rerouted)


def _measure(new: _Contender, old: _Contender, shared: list[str]) -> Frontier:
    """Three points: the reference alone, the new probe, the serving probe."""
    lineup, reference = new.lineup, new.lineup.reference
    score = np.column_stack([lineup.score[new.rows, reference], new.score, old.score])
    cost_usd = np.column_stack([lineup.cost_usd[new.rows, reference], new.cost_usd, old.cost_usd])
    chosen = np.column_stack([np.full(len(score), lineup.router.names[reference]), new.chosen, old.chosen])
    # With no lengths in the table, each probe's bill rests on its own guess. So both pay the mean of the two.
    for model, gap in zip(shared, (old.shared_cost_usd - new.shared_cost_usd).T, strict=True):
        cost_usd += (chosen == model) * np.outer(gap, [0.5, 0.5, -0.5])
    return Frontier(new.bootstrap.mean(score), new.bootstrap.mean(cost_usd))


def _advise(new: Figure, serving: Figure, gains: Gains, limit: float, prompts: int) -> tuple[Advice, str]:
    """From each one's loss. The limit comes first and the bill second: accuracy within it is to be spent."""
    allowed, wait = f"the {allowance(limit)} allowed", "Keep the serving probe for now"
    saves_more, saves_less = gains.saving.low > 0, gains.saving.high < 0
    more_accurate, less_accurate = gains.accuracy.low > 0, gains.accuracy.high < 0
    if prompts < FEW_PROMPTS:
        return "no_clear_difference", f"{wait}: {prompts} prompts are too few to tell."
    if new.low > limit and serving.low > limit:
        return "neither", f"Serve neither probe: both lose more than {allowed}."
    if new.low > limit:
        return "keep", f"Keep the serving probe: the new one loses more than {allowed}."
    if more_accurate and (serving.low > limit or new.value <= limit < serving.value):
        return "promote", f"Promote the new probe: the serving one loses more than {allowed}."
    if saves_more and new.value <= limit:
        return "promote", f"Promote the new probe: it saves more, and loses no more than {allowed}."
    if more_accurate and not saves_less:
        return "promote", "Promote the new probe: it is more accurate, and not clearly dearer."
    if saves_less and serving.value <= limit:
        return "keep", f"Keep the serving probe: it saves more, and loses no more than {allowed}."
    if less_accurate and not saves_more:
        return "keep", "Keep the serving probe: the new one is less accurate, and not clearly cheaper."
    if less_accurate and serving.value <= limit:
        return "keep", f"Keep the serving probe: the new one seems to lose more than {allowed}."
    return "no_clear_difference", f"{wait}: these prompts show no clear winner."


def _details(new: Outcome, serving: Outcome, gains: Gains) -> Iterator[str]:
    yield f"The new probe {new}."
    yield f"The serving probe {serving}."
    saving, saves = (gains.saving, "more") if gains.saving.value >= 0 else (negated(gains.saving), "less")
    lead, is_ = (gains.accuracy, "more") if gains.accuracy.value >= 0 else (negated(gains.accuracy), "less")
    yield (
        f"Prompt for prompt, the new one saves {ranged(saving, percent)} of the bill {saves}, "
        f"and is {ranged(lead, points, ' points')} {is_} accurate."
    )
    if gains.mean_auroc:
        yield f"Its lead in AUROC is {ranged(gains.mean_auroc, decimal)}."


def _notes(new: Lineup, old: Lineup, old_trained_on: int) -> Iterator[str]:
    if old_trained_on:
        yield (
            f"The serving probe was trained on {old_trained_on:,} of the compared prompts, "
            "and routes each by heads and a cost weight that were fitted without it."
        )
    for label, own, other in (("new", new, old), ("serving", old, new)):
        if only := [name for name in own.router.names if name not in other.router.names]:
            yield f"Only the {label} probe routes to {', '.join(only)}."
    names, accuracy = old.router.names, old.router.accuracy
    if old.probe.card.stands_for_any_pair:
        yield "The serving probe is the starter, which only aims at the limit and promises nothing."
    elif accuracy.max() > accuracy[old.reference]:
        yield (
            f"Both are measured against {names[old.reference]}. With no `reference:` in its "
            f"config, the serving probe's own is {names[accuracy.argmax()]}."
        )
