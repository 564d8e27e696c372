"""Evidence for plans: beside each prompt's forecast and scores, one answer from each backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from proberoute.probes.answers.checks import Checks
from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.router.prices import Price
from proberoute.router.promise import Evidence
from proberoute.router.recipe import Verdicts


@dataclass(frozen=True)
class Recorded:
    evidence: Evidence
    score: Floats  # (prompts, backends): of that very answer, as is the next
    output_tokens: Floats
    usd_a_token: Floats  # (backends,): of output
    verdicts: Mapping[int, Verdicts]  # by backend, for those that may draft

    @classmethod
    def of(
        cls,
        evidence: Evidence,
        checks: Checks,
        heads: list[int],
        prices: Sequence[Price],
        drafters: Sequence[int],
    ) -> Self:
        """`checks` has the same prompts as `evidence`, and `heads` gives each backend's place in it."""
        score, tokens = checks.score[:, heads].astype(float), checks.output_tokens[:, heads].astype(float)
        places = {backend: checks.place(heads[backend]) for backend in drafters}
        verdicts = {
            backend: Verdicts(
                checks.p_right[:, at].astype(float),
                tokens[:, backend],
                {other: checks.agreement[:, at, theirs] for other, theirs in places.items()},
            )
            for backend, at in places.items()
        }
        return cls(evidence, score, tokens, np.array([price.output / 1e6 for price in prices]), verdicts)

    def take(self, rows: Bools | Ints) -> "Recorded":
        verdicts = {
            backend: Verdicts(
                each.p_right[rows],
                each.output_tokens[rows],
                {other: values[rows] for other, values in each.agreement.items()},
            )
            for backend, each in self.verdicts.items()
        }
        evidence = self.evidence.take(rows)
        return Recorded(evidence, self.score[rows], self.output_tokens[rows], self.usd_a_token, verdicts)

    def cost_usd(self, backend: int, cap: int | None) -> Floats:
        whole, tokens = self.evidence.cost_usd[:, backend], self.output_tokens[:, backend]
        if cap is None:
            return whole
        # A recorded cost may be below the list price, and then so is that of the tokens saved.
        usd_a_token = np.minimum(self.usd_a_token[backend], whole / np.fmax(tokens, 1))
        cost_usd: Floats = whole - np.fmax(tokens - cap, 0) * usd_a_token
        return cost_usd
