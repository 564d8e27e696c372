"""A label: a prompt, with the graded answers of the reference and of the backends that may replace it."""

import json
import sys
from statistics import fmean
from typing import Any, NamedTuple, Self


class Gap(NamedTuple):
    """The reference's grade less an answer's."""

    guess: float  # from the answer that it agrees with
    judge_chance: float
    agrees: bool  # with another answer, so that it is only judged by chance
    is_identical: bool  # to that answer, so that no verdict can tell them apart
    scores: tuple[float, float] | None = None  # its own and the reference's. None: it was not judged

    @property
    def likeliest(self) -> float:
        return self.scores[1] - self.scores[0] if self.scores and not self.is_identical else self.guess

    @property
    def fair(self) -> float:
        """Right on average: a verdict's surprise counts for the guesses that went unjudged."""
        return self.guess + (self.likeliest - self.guess) / self.judge_chance


SAME = Gap(0, 1, agrees=True, is_identical=True)  # of the reference's own answer


class LabelledAnswer(NamedTuple):
    text: str | None  # None for the reference, whose answers are never drafts
    input_tokens: int
    output_tokens: int
    mean_logprob: float | None
    gap: Gap


class Label(NamedTuple):
    text: str  # that the probe scores
    instructions: str
    params: dict[str, Any]  # the request's tools and schema
    input_tokens: int
    answers: dict[str, LabelledAnswer]  # by backend, the reference too

    @property
    def reference_score(self) -> float | None:
        """None: the judge was not asked."""
        scores = [each.gap.scores[1] for each in self.answers.values() if each.gap.scores]
        return fmean(scores) if scores else None

    def to_json(self) -> str:
        return json.dumps(self)  # its escapes keep what a database's text cannot hold

    @classmethod
    def from_json(cls, stored: str) -> Self:
        text, instructions, params, input_tokens, lists = json.loads(stored)
        answers = {name: LabelledAnswer._make([*rest, Gap(*gap)]) for name, (*rest, gap) in lists.items()}
        return cls(text, sys.intern(instructions), params, input_tokens, answers)  # many share instructions
