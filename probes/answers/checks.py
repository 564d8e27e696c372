"""How a draft is checked, and how every model's answers fared in training. Plans rest on these."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from proberoute.probes.answers.heads import AnswerHeads
from proberoute.probes.answers.signs import AGREEMENTS, SIGNS, Gist
from proberoute.probes.heads import logit, sigmoid
from proberoute.probes.ngrams import BUCKETS, ngrams
from proberoute.probes.prediction import Bools, Floats, Ints

INPUTS = (*SIGNS, "the prompt's prediction", "the answer head")
LEAST_CHANCE = 0.001  # zero is kept for a draft that may not be delivered
EMPTY = -1  # in place of a chance: the answer was empty or cut off
# An answer that goes further in these than any in training is of a kind that no promise was tested on.
_KINDS = [INPUTS.index(name) for name in ("misfits its schema", "calls a tool")]


@dataclass(frozen=True)
class Checks:
    """A drafter is a model whose answers can be checked. Prompts are the probe's held-out rows."""

    drafts: Bools  # (heads,): which are drafters
    can_cap: Bools  # (heads,): its recorded lengths can be trusted to say how often a cap is hit
    # Logistic regression on INPUTS and on the answer's wording, with a row for each drafter.
    weights: Floats  # an input that is not used has a weight of zero
    lowest: Floats  # each input's range in training
    highest: Floats
    wording: Floats
    bias: Floats
    # Of one answer from each model, with NaN where there was none.
    score: Floats  # (prompts, heads), as is the next
    output_tokens: Floats
    p_right: Floats  # (prompts, drafters), from a fit that never saw the prompt; or EMPTY
    agreement: Floats  # (prompts, drafters, drafters, AGREEMENTS)

    @classmethod
    def of_answer_heads(cls, heads: AnswerHeads) -> Self:
        """For a probe that has answer heads and nothing more, as in format 1."""
        count = int(heads.covered.sum())
        weights = np.zeros((count, len(INPUTS)))
        weights[:, -1] = 1
        highest = np.full(weights.shape, np.inf)
        highest[:, INPUTS.index("calls a tool")] = 0
        return cls(
            drafts=heads.covered,
            can_cap=np.zeros_like(heads.covered),
            weights=weights,
            lowest=np.full(weights.shape, -np.inf),
            highest=highest,
            wording=np.zeros((count, BUCKETS), np.float32),
            bias=np.zeros(count),
            score=heads.score,
            output_tokens=np.full(heads.score.shape, np.nan),
            p_right=np.maximum(heads.p_whole[:, heads.covered], LEAST_CHANCE),
            agreement=np.zeros((len(heads.score), count, count, len(AGREEMENTS)), np.float32),
        )

    def place(self, head: int) -> int:
        """A head's place among the drafters."""
        return int(self.drafts[:head].sum())

    def needs_encoder(self, head: int) -> bool:
        return bool(self.weights[self.place(head), -1])

    def knows_tool_calls(self, head: int) -> bool:
        return bool(self.highest[self.place(head), INPUTS.index("calls a tool")])

    def chances(self, head: int, gists: Sequence[Gist], p_success: Floats, by_answer_head: Floats) -> Floats:
        """Of each answer's being right. Zero: it may not be delivered. NaN: a needed sign is missing."""
        at, inputs = self.place(head), inputs_of(gists, p_success, by_answer_head)
        used = np.clip(inputs, self.lowest[at], self.highest[at])[:, self.weights[at] != 0]
        log_odds = np.einsum("ni,i->n", used, self.weights[at][self.weights[at] != 0]) + self.bias[at]
        for row, (buckets, values) in enumerate(ngrams(gist.text or " ") for gist in gists):
            log_odds[row] += np.einsum("b,b->", values, self.wording[at, buckets])
        is_new_kind = (inputs[:, _KINDS] > self.highest[at, _KINDS]).any(axis=1)
        is_void = np.logical_or(is_new_kind, [gist.is_broken for gist in gists])
        return np.where(is_void, 0, np.maximum(sigmoid(log_odds), LEAST_CHANCE))

    def take(self, rows: Bools | Ints) -> Self:
        return replace(
            self,
            score=self.score[rows],
            output_tokens=self.output_tokens[rows],
            p_right=self.p_right[rows],
            agreement=self.agreement[rows],
        )


def inputs_of(gists: Sequence[Gist], p_success: Floats, by_answer_head: Floats) -> Floats:
    """A row of INPUTS for each answer."""
    return np.column_stack([[gist.signs for gist in gists], logit(p_success), logit(by_answer_head)])
