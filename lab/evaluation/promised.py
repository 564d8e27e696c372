"""What the promise's policy really does with each prompt."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from proberoute.lab.evaluation.frontier import Frontier
from proberoute.lab.evaluation.lineup import Lineup
from proberoute.lab.statistics.wording import negated, percent, points, ranged
from proberoute.learn.fitting.bootstrap import Bootstrap, Figure, interval
from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.router.policies import Forecast
from proberoute.router.promise import Evidence
from proberoute.router.router import Router

_MISROUTES = 20
_PROMPT_CHARS = 600


@dataclass(frozen=True)
class Outcome:
    accuracy: Figure
    cost_usd: Figure  # the mean a request
    loss: Figure  # against the reference, as is the saving
    saving: Figure


@dataclass(frozen=True)
class Delivered:
    """What the gateway would do with each prompt of a lineup. Where `rows` is False it cannot be known."""

    rows: Bools
    score: Floats
    cost_usd: Floats  # of every call
    backend: Ints  # whose answer is delivered

    def outcome(self, lineup: Lineup, rows: Bools, bootstrap: Bootstrap) -> Outcome:
        """`bootstrap` is over those rows alone."""
        pairs = (lineup.results.score, self.score), (lineup.cost_usd, self.cost_usd)
        beside = (np.column_stack([real[rows, lineup.router.reference], own[rows]]) for real, own in pairs)
        return points_of(Frontier(*map(bootstrap.mean, beside)), [1])[0]


@dataclass(frozen=True)
class Misroute:
    id: str
    task: str | None
    prompt: str
    backend: str
    p_success: float
    score: float
    reference_score: float


def blind_routers(lineup: Lineup) -> list[tuple[Bools, Router]]:
    """Routers, each with the prompts whose labels had no part in its weight.

    The served weight was chosen on the training prompts, where its loss is within the limit by construction.
    So for those it is chosen again from the other folds.
    """
    router, probe = lineup.router, lineup.router.probe
    # A weight from fewer prompts is more cautious, so small tables give up only a tenth of theirs.
    folds = 10 if len(probe.held_out.hashes) < 20_000 else 4
    routers = [(~lineup.trained_on, router)]
    for fold in np.unique(lineup.hashes[lineup.trained_on] % folds):
        rest = probe.resting_on(probe.held_out.hashes % folds != fold)
        blind = Router(rest, router.offers, router.names[router.reference], lineup.asked)
        routers.append((lineup.trained_on & (lineup.hashes % folds == fold), blind))
    return routers


def promised_choices(lineup: Lineup, routers: list[tuple[Bools, Router]] | None = None) -> Ints:
    chosen = np.zeros(len(lineup.hashes), int)
    for rows, router in routers or blind_routers(lineup):
        chosen[rows] = router.decide(lineup.forecast)[rows]
    return chosen


def single_calls(lineup: Lineup, chosen: Ints) -> Delivered:
    picks = np.arange(len(chosen)), chosen
    return Delivered(lineup.complete, lineup.results.score[picks], lineup.cost_usd[picks], chosen)


def evidence_of(lineup: Lineup, rows: Bools, forecast: Forecast | None = None) -> Evidence:
    """Some prompts' forecasts, the probe's unless others are given, beside what really happened."""
    return Evidence(forecast or lineup.forecast, lineup.results.score, lineup.cost_usd).take(rows)


def points_of(frontier: Frontier, points: Iterable[int]) -> list[Outcome]:
    statistics = (frontier.accuracy, frontier.cost_usd, frontier.loss, frontier.saving)
    return [Outcome(*(interval(draws[:, point]) for draws in statistics)) for point in points]


def in_words(outcome: Outcome) -> str:
    loss, saving = outcome.loss, outcome.saving
    if not (loss.low or loss.high or saving.low or saving.high):
        return "saves nothing and loses nothing"
    verb, change = ("loses", loss) if loss.value >= 0 else ("gains", negated(loss))
    return f"saves {ranged(saving, percent)} of the bill and {verb} {ranged(change, points, ' points')}"


def worst_misroutes(lineup: Lineup, delivered: Delivered) -> list[Misroute]:
    """The prompts that lost the most against the reference, the probe's surest first."""
    prompts, score = lineup.results.prompts, lineup.results.score
    chosen, got = delivered.backend, delivered.score
    expected = lineup.forecast.p_success[np.arange(len(chosen)), chosen]
    reference = score[:, lineup.router.reference]
    lost = np.flatnonzero(delivered.rows & (reference > got) & (chosen != lineup.router.reference))
    worst = lost[np.lexsort((-expected[lost], (got - reference)[lost]))][:_MISROUTES]
    return [
        Misroute(
            prompts.ids[row],
            prompts.tasks[row],
            prompts.texts[row][:_PROMPT_CHARS] + "…" * (len(prompts.texts[row]) > _PROMPT_CHARS),
            lineup.router.names[chosen[row]],
            *(float(values[row]) for values in (expected, got, reference)),
        )
        for row in worst
    ]
