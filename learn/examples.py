"""What fitting learns from: distinct prompts, and how each model fared on them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from proberoute.probes.error_types import Sampling
from proberoute.probes.errors import TableError
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.instructions import jobs_of, whole_texts
from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.probes.probe import HeadCard

MIN_PROMPTS = 30
ASSUMED_OUTPUT_TOKENS = 500
_FOLDS = 5
_FEWEST_WITH_OTHER_JOBS = 10  # prompts; fewer are strays, and teach nothing about instructions
_ABSURD_TIMES = 20  # the length that 98% of a model's answers stay within
_NEVER_ABSURD_TOKENS = 10_000  # a model of few words can still loop until its limit


@dataclass(frozen=True)
class Responses:
    """One answer to each prompt from each model, where a score may be the mean of several.

    Plans are learned from these. All but `params` is (prompts, models), and None or NaN where missing.
    """

    params: Sequence[Mapping[str, Any]]  # what each request set, for its tools and its schema
    text: NDArray[np.object_]  # with a line of JSON for each tool call; "" if it was empty or cut off
    score: Floats
    output_tokens: Floats  # reasoning included
    mean_logprob: Floats
    is_billed: Bools  # (models,): its tokens are known to be the provider's own count

    def take(self, rows: Ints) -> "Responses":
        score, tokens, logprob = (each[rows] for each in (self.score, self.output_tokens, self.mean_logprob))
        return Responses(
            [self.params[row] for row in rows], self.text[rows], score, tokens, logprob, self.is_billed
        )


@dataclass(frozen=True)
class Examples:
    """In the order of their hashes, so that a table's own order changes nothing."""

    models: tuple[str, ...]
    hashes: Ints
    texts: list[str]
    input_tokens: Floats  # as the gateway estimates them
    score: Floats  # (prompts, models), and NaN where missing, as are the next two
    billed_input_tokens: Floats
    billed_output_tokens: Floats
    is_binary: bool
    is_biased: Bools | None = None  # live traffic, where a backend was scored only on what was routed to it
    error_types: Floats | None = None  # (prompts, models, types)
    sampled: dict[str, Sampling] = field(default_factory=dict)
    absurd_lengths: Ints | None = None  # (models,): how many output_tokens were taken as missing
    responses: Responses | None = None
    jobs: list[str] | None = None  # what each prompt's instructions ask. None: they do not vary

    @classmethod
    def from_rows(
        cls,
        models: Sequence[str],
        texts: Sequence[str],
        input_tokens: Floats,
        score: Floats,
        billed_input_tokens: Floats,
        billed_output_tokens: Floats,
        *,
        instructions: Sequence[str] = (),
        responses: Responses | None = None,
        is_biased: Bools | None = None,
        error_types: Floats | None = None,
        sampled: Mapping[str, Sampling] | None = None,
    ) -> Self:
        """From prompts in any order. Equal ones become one example, so that they cannot straddle a fold."""
        jobs = _varied_jobs(instructions, is_biased)
        hashes = prompt_hashes(whole_texts(texts, jobs))
        distinct, first, group = np.unique(hashes, return_index=True, return_inverse=True)

        def merged(values: Floats) -> Floats:
            sums, counts = np.zeros((2, len(distinct), *values.shape[1:]))
            np.add.at(sums, group, np.nan_to_num(values))
            np.add.at(counts, group, np.isfinite(values))
            means: Floats = sums / np.where(counts, counts, np.nan)
            return means

        is_absurd = billed_output_tokens > [_longest_believed(each) for each in billed_output_tokens.T]
        return cls(
            models=tuple(models),
            hashes=distinct,
            texts=[texts[row] for row in first],
            input_tokens=merged(input_tokens),
            score=merged(score),
            billed_input_tokens=merged(billed_input_tokens),
            billed_output_tokens=merged(np.where(is_absurd, np.nan, billed_output_tokens)),
            is_binary=bool(np.isin(score[np.isfinite(score)], (0, 1)).all()),
            is_biased=None if is_biased is None else is_biased[first],
            error_types=None if error_types is None else merged(error_types),
            sampled=dict(sampled or {}),
            absurd_lengths=is_absurd.sum(axis=0),
            responses=responses and responses.take(first),
            jobs=jobs and [jobs[row] for row in first],
        )

    @cached_property
    def fair_score(self) -> Floats:
        """What calibration, accuracy and the promise may rest on."""
        return self.score if self.is_biased is None else np.where(self.is_biased[:, None], np.nan, self.score)

    @cached_property
    def folds(self) -> Ints:
        """Prompts with one text share a fold, or its label under one job would hint at that under another."""
        return folds_of(prompt_hashes(self.texts) if self.jobs else np.arange(len(self.texts)))

    @cached_property
    def lengths(self) -> Floats:
        """Answer lengths. A model with none recorded takes the other models' mean, or an assumed one."""
        lengths = np.maximum(self.billed_output_tokens, 1)
        unmeasured = np.isnan(lengths).all(axis=0)
        lengths[:, unmeasured] = ASSUMED_OUTPUT_TOKENS if unmeasured.all() else np.nanmean(lengths)
        return lengths

    @cached_property
    def log_tokens(self) -> Floats:
        return np.log(self.lengths)

    def head_cards(self) -> tuple[HeadCard, ...]:
        return tuple(
            HeadCard(
                name=name,
                labels=int(np.isfinite(self.score[:, at]).sum()),
                accuracy=float(np.nanmean(self.fair_score[:, at])),
                mean_output_tokens=float(np.nanmean(self.lengths[:, at])),
                max_output_tokens=float(np.nanmax(self.lengths[:, at])),
                measured_lengths=bool(np.isfinite(self.billed_output_tokens[:, at]).any()),
                absurd_lengths=0 if self.absurd_lengths is None else int(self.absurd_lengths[at]),
                samples=self.sampled.get(name),
            )
            for at, name in enumerate(self.models)
        )


def folds_of(groups: Ints) -> Ints:
    """Groups take turns. One that is too large for a fold, such as the text "Begin.", is dealt out."""
    _, ranks, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    is_large = sizes[ranks] > len(groups) / (2 * _FOLDS)
    return np.where(is_large, is_large.cumsum() - 1, ranks) % _FOLDS


def _varied_jobs(instructions: Sequence[str], is_biased: Bools | None) -> list[str] | None:
    jobs = jobs_of(instructions)
    counts = Counter(job for row, job in enumerate(jobs) if is_biased is None or not is_biased[row])
    others = counts.total() - max(counts.values(), default=0)
    return jobs if others >= _FEWEST_WITH_OTHER_JOBS else None


def _longest_believed(output_tokens: Floats) -> float:
    """Heads fit the mean length, so one slip, such as an id in the wrong column, would set every price."""
    known = output_tokens[np.isfinite(output_tokens)]
    usual = np.quantile(known, 0.98, method="lower") if len(known) else 0
    return float(max(_ABSURD_TIMES * usual, _NEVER_ABSURD_TOKENS))


def check_enough(examples: Examples, where: str = "") -> None:
    for name, scores in zip(examples.models, examples.fair_score.T, strict=True):
        if (labels := np.isfinite(scores).sum()) < MIN_PROMPTS:
            raise TableError(
                f"{name} has scores for only {labels} distinct prompts{where}. Training needs {MIN_PROMPTS}, "
                "and a saving usually takes 1,000 or more; collect more, or leave it out with --models"
            )
    if (np.nanmin(examples.score, axis=0) == np.nanmax(examples.score, axis=0)).all():
        constant = ", ".join(f"{head.name} always scores {head.accuracy:g}" for head in examples.head_cards())
        raise TableError(
            f"there is nothing to learn: {constant}. If the grading is right, use the cheapest model that "
            "is good enough, with no router; or add prompts on which the models differ"
        )
