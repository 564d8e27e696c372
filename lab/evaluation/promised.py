"""What the promise's policy really does with each prompt."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from proberoute.lab.evaluation.bootstrap import Bootstrap, Figure, interval
from proberoute.lab.evaluation.frontier import Frontier, outcomes
from proberoute.lab.evaluation.lineup import Lineup
from proberoute.probes.prediction import Bools, Ints
from proberoute.probes.probe import HeldOut
from proberoute.router.policies import Forecast
from proberoute.router.promise import Evidence
from proberoute.router.router import Offer, Router

_MISROUTES = 20
_PROMPT_CHARS = 600


@dataclass(frozen=True)
class Outcome:
    accuracy: Figure
    cost_usd: Figure  # the mean a request
    loss: Figure  # against the reference, as is the saving
    saving: Figure


@dataclass(frozen=True)
class Misroute:
    id: str
    task: str | None
    prompt: str
    backend: str
    p_success: float
    score: float
    reference_score: float


def promised_choices(lineup: Lineup) -> Ints:
    """Each prompt's backend, under a weight that was chosen without that prompt's labels.

    The served weight was chosen on the training prompts, where its loss is within the limit by construction.
    So for those it is chosen again from the other folds.
    """
    router, held_out = lineup.router, lineup.router.probe.held_out
    chosen = router.decide(lineup.forecast)
    # A weight from fewer prompts is more cautious, so small tables give up only a tenth of theirs.
    folds = 10 if len(held_out.hashes) < 20_000 else 4
    offers = list(map(Offer, router.names, router.prices))
    for fold in np.unique(lineup.hashes[lineup.trained_on] % folds):
        rest = HeldOut(*(array[held_out.hashes % folds != fold] for array in vars(held_out).values()))
        blind = Router(
            replace(router.probe, held_out=rest), offers, router.names[router.reference], lineup.asked
        )
        rows = lineup.trained_on & (lineup.hashes % folds == fold)
        chosen[rows] = blind.decide(lineup.forecast)[rows]
    return chosen


def evidence_of(lineup: Lineup, rows: Bools, forecast: Forecast | None = None) -> Evidence:
    """Some prompts' forecasts, the probe's unless others are given, beside what really happened."""
    fields = vars(forecast or lineup.forecast)
    taken = {name: value[rows] if isinstance(value, np.ndarray) else value for name, value in fields.items()}
    return Evidence(Forecast(**taken), lineup.results.score[rows], lineup.cost_usd[rows])  # type: ignore[arg-type]


def outcome_of(chosen: Ints, evidence: Evidence, bootstrap: Bootstrap) -> Outcome:
    return points_of(outcomes([chosen], evidence, bootstrap), [1])[0]


def points_of(frontier: Frontier, points: Iterable[int]) -> list[Outcome]:
    statistics = (frontier.accuracy, frontier.cost_usd, frontier.loss, frontier.saving)
    return [Outcome(*(interval(draws[:, point]) for draws in statistics)) for point in points]


def worst_misroutes(lineup: Lineup, chosen: Ints) -> list[Misroute]:
    """The prompts that lost the most against the reference, the probe's surest first."""
    prompts, score = lineup.results.prompts, lineup.results.score
    picks = np.arange(len(chosen)), chosen
    got, expected = score[picks], lineup.forecast.p_success[picks]
    reference = score[:, lineup.router.reference]
    lost = np.flatnonzero(lineup.complete & (reference > got))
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
