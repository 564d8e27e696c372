"""What a probe says about prompts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


@dataclass(frozen=True)
class Prediction:
    p_success: Floats  # (prompts, heads)
    output_tokens: Floats  # (prompts, heads): the expected length of the answer
    familiar: Bools  # (prompts,): whether the prompt is like those the probe learned from
    text_tokens: Floats  # (prompts,): the size of the text that was scored

    def take(self, rows: Ints | Bools | list[int]) -> "Prediction":
        """A copy of some rows, which keeps no reference to the rest."""
        return Prediction(*(array[rows] for array in vars(self).values()))
