"""What training learns from: each distinct prompt of a table, less its test rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from proberoute.lab.tables import Results
from proberoute.probes.errors import TableError
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.prediction import Floats, Ints
from proberoute.probes.probe import HeadCard

MIN_PROMPTS = 30
ASSUMED_OUTPUT_TOKENS = 500
_FOLDS = 5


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

    @property
    def folds(self) -> Ints:
        return np.arange(len(self.texts)) % _FOLDS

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
                accuracy=float(np.nanmean(self.score[:, at])),
                mean_output_tokens=float(np.nanmean(self.lengths[:, at])),
                max_output_tokens=float(np.nanmax(self.lengths[:, at])),
                measured_lengths=bool(np.isfinite(self.billed_output_tokens[:, at]).any()),
            )
            for at, name in enumerate(self.models)
        )


def training_examples(results: Results) -> Examples:
    """Equal prompts become one example, so they cannot straddle a split, and none equals a test prompt."""
    hashes = prompt_hashes(results.prompts.texts)
    is_test = np.array([split == "test" for split in results.prompts.splits])
    has_text = np.array([bool(text.strip()) for text in results.prompts.texts])
    rows = np.flatnonzero(
        ~np.isin(hashes, hashes[is_test]) & has_text & np.isfinite(results.score).any(axis=1)
    )
    distinct, first, group = np.unique(hashes[rows], return_index=True, return_inverse=True)

    def merged(values: Floats) -> Floats:
        sums, counts = np.zeros((2, len(distinct), *values.shape[1:]))
        np.add.at(sums, group, np.nan_to_num(values[rows]))
        np.add.at(counts, group, np.isfinite(values[rows]))
        means: Floats = sums / np.where(counts, counts, np.nan)
        return means

    scores = results.score[rows]
    examples = Examples(
        models=results.models,
        hashes=distinct,
        texts=[results.prompts.texts[row] for row in rows[first]],
        input_tokens=merged(results.prompts.input_tokens),
        score=merged(results.score),
        billed_input_tokens=merged(results.input_tokens),
        billed_output_tokens=merged(results.output_tokens),
        is_binary=bool(np.isin(scores[np.isfinite(scores)], (0, 1)).all()),
    )
    _check_enough(examples, " outside the test split" if is_test.any() else "")
    return examples


def _check_enough(examples: Examples, where: str) -> None:
    for name, scores in zip(examples.models, examples.score.T, strict=True):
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
