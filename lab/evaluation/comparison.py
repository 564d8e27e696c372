"""A new probe beside the serving one: the same prompts, reference, bill and draws."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from proberoute.lab.evaluation.frontier import Frontier
from proberoute.lab.evaluation.lineup import Lineup, line_up
from proberoute.lab.evaluation.promised import Outcome, points_of, promised_choices
from proberoute.lab.evaluation.promotion import Gains, Promotion, advise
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

    def __init__(self, lineup: Lineup, chosen: Ints, ids: list[str]) -> None:
        row_of = {name: row for row, name in enumerate(lineup.results.prompts.ids)}
        self.lineup, self.names = lineup, lineup.router.names
        self.rows: Ints = np.array([row_of[name] for name in ids])
        self.chosen = np.array(self.names)[chosen[self.rows]]

    def column(self, values: Floats, model: str) -> Floats:
        column: Floats = values[self.rows, self.names.index(model)]
        return column

    def skill(self, models: list[str], bootstrap: Bootstrap) -> tuple[Draws, Draws]:
        cells = np.ix_(self.rows, np.array([self.names.index(name) for name in models]))
        predicted, score = self.lineup.forecast.p_success[cells], self.lineup.results.score[cells]
        auroc = metrics.mean_over_models(metrics.aurocs(predicted, score, bootstrap))
        return auroc, metrics.brier(predicted, score, bootstrap).mean(axis=1)


def compare_probes(
    table: Results, lineup: Lineup, chosen: Ints, serving: Probe, prices: Mapping[str, Price]
) -> Comparison:
    """Each probe meets a prompt that it was trained on with heads and a cost weight fitted without it."""
    reference = lineup.router.names[lineup.router.reference]
    if reference not in serving.heads and not serving.card.stands_for_any_pair:
        raise TableError(
            f"the serving probe has no head for the reference, {reference}; name a model that both probes "
            f"know with --reference (it has {', '.join(serving.heads)})"
        )
    lineups = lineup, line_up(table, serving, prices, reference, lineup.asked, with_baselines=False)
    ids = sorted(
        set.intersection(*(set(np.array(each.results.prompts.ids)[each.complete]) for each in lineups))
    )
    if not ids:
        raise TableError("no prompt has a score for every model of both probes, so they cannot be compared")
    new, old = _Contender(lineup, chosen, ids), _Contender(lineups[1], promised_choices(lineups[1]), ids)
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
    chosen = np.column_stack([np.full(len(new.rows), reference), new.chosen, old.chosen])
    score, cost_usd = np.zeros((2, *chosen.shape))
    for model in {*new.names, *old.names}:
        knowing = [each for each in (new, old) if model in each.names]
        # Where the table has no lengths a bill rests on a probe's guess, and neither may write its own.
        billed = np.mean([each.column(each.lineup.cost_usd, model) for each in knowing], axis=0)
        score += (chosen == model) * knowing[0].column(knowing[0].lineup.results.score, model)[:, None]
        cost_usd += (chosen == model) * billed[:, None]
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
