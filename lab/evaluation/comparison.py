"""A new probe beside the serving one: the same prompts, reference, bill and draws."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from proberoute.lab.evaluation.frontier import Frontier
from proberoute.lab.evaluation.lineup import Lineup, line_up
from proberoute.lab.evaluation.promised import Delivered, Outcome, points_of
from proberoute.lab.evaluation.promotion import Gains, Promotion, advise
from proberoute.lab.evaluation.verify import as_served
from proberoute.lab.tables import Results
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap, Draws, Figure, figure, interval
from proberoute.probes.errors import TableError
from proberoute.probes.prediction import Floats, Ints
from proberoute.probes.probe import Probe
from proberoute.router.prices import Price


@dataclass(frozen=True)
class Side:
    version: str
    trained_on: int  # of the compared prompts
    promise: Outcome
    unfamiliar_share: Figure
    mean_auroc: Figure | None  # over the models that both probes know, as is the next
    brier: Figure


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
    """One probe's part of the compared prompts. Columns follow its own lineup's models."""

    def __init__(self, lineup: Lineup, delivered: Delivered, ids: list[str]) -> None:
        row_of = {name: row for row, name in enumerate(lineup.results.prompts.ids)}
        self.lineup, self.names = lineup, lineup.router.names
        self.rows: Ints = np.array([row_of[name] for name in ids])
        self.chosen = np.array(self.names)[delivered.backend[self.rows]]
        self.score, self.cost_usd = delivered.score[self.rows], delivered.cost_usd[self.rows]

    def column(self, values: Floats, model: str) -> Floats:
        column: Floats = values[self.rows, self.names.index(model)]
        return column

    def skill(self, models: list[str], bootstrap: Bootstrap) -> tuple[Draws, Draws]:
        cells = np.ix_(self.rows, np.array([self.names.index(name) for name in models]))
        predicted, score = self.lineup.forecast.p_success[cells], self.lineup.results.score[cells]
        auroc = metrics.mean_over_models(metrics.aurocs(predicted, score, bootstrap))
        return auroc, metrics.brier(predicted, score, bootstrap).mean(axis=1)


def compare_probes(
    table: Results, lineup: Lineup, delivered: Delivered, serving: Probe, prices: Mapping[str, Price]
) -> Comparison:
    """Each probe meets a prompt that it was trained on with heads and a cost weight fitted without it."""
    reference = lineup.router.names[lineup.router.reference]
    if reference not in serving.heads and not serving.card.stands_for_any_pair:
        raise TableError(
            f"the serving probe has no head for the reference, {reference}; name a model that both probes "
            f"know with --reference (it has {', '.join(serving.heads)})"
        )
    other = line_up(table, serving, prices, reference, lineup.asked, with_baselines=False)
    both = (lineup, delivered), (other, as_served(other))
    ids = sorted(set.intersection(*(set(np.array(each.results.prompts.ids)[own.rows]) for each, own in both)))
    if not ids:
        raise TableError("no prompt has a score for every model of both probes, so they cannot be compared")
    new, old = (_Contender(*each, ids) for each in both)
    bootstrap = Bootstrap.over(lineup.hashes[new.rows])
    routed = _outcomes(reference, new, old, bootstrap)
    shared = [name for name in new.names if name in old.names]
    skills = [each.skill(shared, bootstrap) for each in (new, old)]
    sides = [
        Side(
            each.lineup.router.probe.version,
            int(each.lineup.trained_on[each.rows].sum()),
            promise,
            interval(bootstrap.mean(~each.lineup.forecast.familiar[each.rows])),
            figure(auroc),
            interval(brier),
        )
        for each, promise, (auroc, brier) in zip((new, old), points_of(routed, (1, 2)), skills, strict=True)
    ]
    gains = Gains(
        saving=interval(routed.saving[:, 1] - routed.saving[:, 2]),
        accuracy=interval(routed.accuracy[:, 1] - routed.accuracy[:, 2]),
        mean_auroc=figure(skills[0][0] - skills[1][0]),
        brier=interval(skills[1][1] - skills[0][1]),
    )
    return Comparison(
        verdict=advise(sides[0].promise, sides[1].promise, gains, lineup.asked.loss_limit, len(ids)),
        notes=list(_notes(new, old, sides[1].trained_on)),
        prompts=len(ids),
        new=sides[0],
        serving=sides[1],
        new_is_better_by=gains,
        rerouted_share=interval(bootstrap.mean(new.chosen != old.chosen)),
    )


def _outcomes(reference: str, new: _Contender, old: _Contender, bootstrap: Bootstrap) -> Frontier:
    """Three points: the reference alone, the new probe, the serving probe."""
    score = np.column_stack([new.column(new.lineup.results.score, reference), new.score, old.score])
    cost_usd = np.column_stack([new.column(new.lineup.cost_usd, reference), new.cost_usd, old.cost_usd])
    chosen = np.column_stack([np.full(len(new.rows), reference), new.chosen, old.chosen])
    # Where the table has no lengths a bill rests on a probe's guess, and neither may write its own.
    for model in set(new.names) & set(old.names):
        gap = old.column(old.lineup.cost_usd, model) - new.column(new.lineup.cost_usd, model)
        cost_usd += (chosen == model) * np.outer(gap, [0.5, 0.5, -0.5])
    return Frontier(bootstrap.mean(score), bootstrap.mean(cost_usd))


def _notes(new: _Contender, old: _Contender, old_trained_on: int) -> Iterator[str]:
    serving = old.lineup.router
    if old_trained_on:
        yield (
            f"The serving probe was trained on {old_trained_on:,} of the compared prompts, "
            "and routes each by heads and a cost weight that were fitted without it."
        )
    for label, own, other in (("new", new, old), ("serving", old, new)):
        if only := [name for name in own.names if name not in other.names]:
            yield f"Only the {label} probe routes to {', '.join(only)}."
    if serving.probe.card.stands_for_any_pair:
        yield "The serving probe is the starter, which only aims at the limit and promises nothing."
    elif serving.accuracy.max() > serving.accuracy[serving.reference]:
        yield (
            f"Both are measured against {serving.names[serving.reference]}. With no `reference:` in its "
            f"config, the serving probe's own is {serving.names[serving.accuracy.argmax()]}."
        )
