"""A label: a prompt, with the answers of the reference and of the backends that may replace it."""

import json
import sys
from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class LabelledAnswer:
    text: str | None  # None for the reference, whose answers are never drafts
    input_tokens: int
    output_tokens: int
    mean_logprob: float | None = None
    gap: float = 0  # the reference's grade less its own: as judged, or else as guessed from agreement
    fair_gap: float = 0  # right on average: a verdict's surprise counts for the guesses that went unjudged
    agrees: bool = False  # with another answer, so that it was only judged by chance
    is_identical: bool = False  # to that answer
    is_judged: bool = False


@dataclass(frozen=True)
class Label:
    text: str  # that the probe scores
    instructions: str
    params: dict[str, Any]  # the request's tools and schema
    input_tokens: int
    answers: dict[str, LabelledAnswer]  # by backend, the reference too
    reference_score: float | None  # None: all agreed, and the judge was not asked

    def to_json(self) -> str:
        return json.dumps(asdict(self))  # its escapes keep what a database's text cannot hold

    @classmethod
    def from_json(cls, stored: str) -> Self:
        fields = json.loads(stored)
        fields["instructions"] = sys.intern(fields["instructions"])  # thousands of labels share a few
        return cls(
            **fields | {"answers": {name: LabelledAnswer(**each) for name, each in fields["answers"].items()}}
        )
