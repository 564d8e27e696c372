"""How often each step of a recipe runs, what it costs, and how long the client waits for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from proberoute.probes.prediction import Floats
from proberoute.router.recipe import Recipe
from proberoute.router.replay import Replayed, Script

TOKENS_A_SECOND = 100  # tables record no times, so waits are worked out at this speed
Role = Literal["draft", "second opinion", "capped", "after the cap", "plain"]


@dataclass(frozen=True)
class StepTally:
    """Shares and means are of all requests."""

    backend: int
    role: Role
    max_output_tokens: int | None
    asked: float
    delivered: float
    cost_usd: float


@dataclass(frozen=True)
class Tally:
    steps: tuple[StepTally, ...]  # those that ever run
    added_wait_s: float  # the mean time spent on answers that are thrown away
    stream_wait_s: float  # the mean delay to a stream's first word: a held answer must also end first

    @classmethod
    def of(cls, script: Script, run: Replayed, share: float = 1) -> Self:
        """`share` of the requests went as in `run`, and the rest to the reference."""
        recipe = script.recipe
        plain = np.arange(len(recipe.backends)) == recipe.reference_step
        asked = share * run.asked + (1 - share) * plain
        delivered = (
            share * np.bincount(run.delivered, minlength=len(plain)) / len(asked) + (1 - share) * plain
        )
        figures = np.column_stack([asked.mean(axis=0), delivered, (asked * script.cost_usd).mean(axis=0)])
        steps = zip(recipe.backends, _roles(recipe), recipe.caps, figures.tolist(), strict=True)
        added, streamed = (share * float(each.mean()) for each in waits_s(script, run))
        return cls(tuple(StepTally(*step[:3], *step[3]) for step in steps if step[3][0]), added, streamed)


def waits_s(script: Script, run: Replayed) -> tuple[Floats, Floats]:
    """Each prompt's added wait: for a whole reply, and for the start of a stream."""
    seconds = run.asked * np.nan_to_num(script.output_tokens) / TOKENS_A_SECOND
    own = seconds[np.arange(len(seconds)), run.delivered]
    return seconds.sum(axis=1) - own, seconds[:, : script.recipe.stand_in_step].sum(axis=1)


def _roles(recipe: Recipe) -> Sequence[Role]:
    roles: list[Role] = ["second opinion" if step else "draft" for step in range(len(recipe.drafters))]
    roles += ["capped", "after the cap"]
    return roles + ["plain" for _ in range(len(recipe.members) + 1)]
