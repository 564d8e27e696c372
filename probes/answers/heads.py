"""The answer heads: for each model, from the encoder's reading of an answer to its chance of being right."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from proberoute.probes.heads import sigmoid
from proberoute.probes.prediction import Bools, Floats


@dataclass(frozen=True)
class AnswerHeads:
    """Models are in the order of the probe's heads, and prompts in the order of its held-out rows."""

    # Only a model's last head is used. Format 1 has another before it, for the start of an answer.
    weights: Floats  # (models, heads, features)
    bias: Floats  # (models, heads); NaN for a model with no answer head
    score: Floats  # (prompts, models), of the very answer that was read; NaN where there was none
    p_whole: Floats  # its chance from a head that never saw the prompt
    blind: Floats  # (models, folds, features): with a fold left out. A prompt's is its row modulo folds
    p_streamed: Floats | None = None  # format 1's, from the start of each answer

    @property
    def covered(self) -> Bools:
        covered: Bools = np.isfinite(self.bias[:, -1])
        return covered

    def chances(self, descriptors: Floats, models: Sequence[int]) -> Floats:
        log_odds = np.einsum("nf,nf->n", descriptors.astype(np.float32), self.weights[list(models), -1])
        return sigmoid((log_odds + self.bias[list(models), -1]).astype(float))
