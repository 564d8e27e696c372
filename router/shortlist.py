"""Which backends, and which of the held-out prompts, plans may be made from."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from proberoute.probes.answers.checks import Checks
from proberoute.probes.prediction import Bools, Floats, Ints

_MOST_BACKENDS = 5
_FEWEST_PROMPTS, _MOST_PROMPTS = 30, 30_000


@dataclass(frozen=True)
class Shortlist:
    backends: tuple[int, ...]  # each is cheaper than the reference
    drafters: tuple[int, ...]  # those of them whose answers can be checked
    can_cap: bool  # the reference
    rows: Ints  # the prompts that have all that a plan could need

    @classmethod
    def of(
        cls,
        checks: Checks,
        heads: list[int],
        reference: int,
        accuracy: Floats,
        cost_usd: Floats,
        is_one_call: Bools,
    ) -> Self | None:
        """All but `checks` are by backend. None if nothing can be drafted or capped."""
        cheapest = {heads[at]: at for at in np.argsort(-cost_usd).tolist()}  # of any that share a head
        backends = [
            at
            for at in best_buys(accuracy, cost_usd).tolist()
            if cost_usd[at] < cost_usd[reference]
            and cheapest[heads[at]] == at
            and heads[at] != heads[reference]
        ]
        answered = {
            at: np.isfinite(checks.p_right[:, checks.place(heads[at])])
            for at in backends
            if checks.drafts[heads[at]] and is_one_call[at]
        }
        # One model with few answers must not take the others' evidence away.
        enough = max(0.8 * max((each.sum() for each in answered.values()), default=0), _FEWEST_PROMPTS)
        drafters = [at for at, each in answered.items() if each.sum() >= enough][:_MOST_BACKENDS]
        backends = [*drafters, *(at for at in backends if at not in drafters)][:_MOST_BACKENDS]
        can_cap = bool(backends and checks.can_cap[heads[reference]] and is_one_call[reference])
        is_whole = np.isfinite(checks.output_tokens[:, heads[reference]]) | (not can_cap)
        rows = np.flatnonzero(np.all([is_whole, *(answered[at] for at in drafters)], axis=0))
        if len(rows) < _FEWEST_PROMPTS or not (drafters or can_cap):
            return None
        return cls(tuple(backends), tuple(drafters), can_cap, rows[:_MOST_PROMPTS])


def best_buys(accuracy: Floats, cost: Floats) -> Ints:
    """Models, beginning with those that fewest others beat in both accuracy and cost."""
    beaten = ((accuracy[:, None] <= accuracy) & (cost[:, None] >= cost)).sum(axis=1)
    return np.lexsort((-accuracy, beaten))
