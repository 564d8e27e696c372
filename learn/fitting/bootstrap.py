"""Intervals from resampling distinct prompts.

A statistic is computed once for all draws, as an array whose first entry is for the prompts as they are.
All statistics see the same draws, so the difference of two such arrays is a paired comparison.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from proberoute.probes.prediction import Bools, Floats, Ints

Draws = Floats  # the first axis: the prompts as they are, then each resampling

_MOST_DRAWS, _FEWEST_DRAWS = 1000, 200
_CELLS = 10_000_000  # prompts times draws: large tables get fewer draws


@dataclass(frozen=True)
class Figure:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def figure(draws: Draws) -> Figure | None:
    """None where the statistic is undefined, as AUROC is for a model that is always right."""
    return interval(draws) if np.isfinite(draws[0]) else None


def interval(draws: Draws) -> Figure:
    value = draws[0]
    low, high = np.quantile(draws[np.isfinite(draws)], [0.025, 0.975])
    # Noise pushes some statistics one way (ECE, a best case), which can carry every draw past the value.
    # Rounding makes an exact zero of two equal sums that were added up in different orders.
    return Figure(*(round(float(end), 12) + 0.0 for end in (value, min(low, value), max(high, value))))


def ratio(above: Floats, below: Floats) -> Floats:
    """NaN where there is nothing to divide by."""
    quotient: Floats = above / np.where(below > 1e-12, below, np.nan)
    return quotient


@dataclass(frozen=True)
class Bootstrap:
    counts: Floats  # (rows, draws): how often each row was drawn

    @classmethod
    def over(cls, prompts: Ints, draws: int | None = None) -> Self:
        """`prompts` names each row's prompt, by its hash say. Rows of one prompt are drawn together."""
        distinct, of_row = np.unique(prompts, return_inverse=True)
        size = len(distinct)
        draws = int(np.clip(_CELLS // len(prompts), _FEWEST_DRAWS, _MOST_DRAWS)) if draws is None else draws
        random, counts = np.random.default_rng(0), np.ones((size, 1 + draws), np.uint8)
        for draw in range(1, 1 + draws):
            counts[:, draw] = np.bincount(random.integers(size, size=size), minlength=size)
        return cls(counts[of_row].astype(float))

    @cached_property
    def sizes(self) -> Draws:
        sizes: Draws = self.counts.sum(axis=0)
        return sizes

    def take(self, rows: Bools) -> "Bootstrap":
        return self if rows.all() else Bootstrap(self.counts[rows])

    def mean(self, values: Floats | Bools) -> Draws:
        """Of a value for each row, or of each column of such values."""
        return ratio(values.T @ self.counts, self.sizes).T

    def sums_by(self, groups: Ints, values: Floats | Bools | None = None) -> Floats:
        """Each group's sum of `values`, or else its size, as (groups, draws). Groups count from zero."""
        rows = np.arange(len(groups))
        entries = np.ones(len(rows)) if values is None else values.astype(float)
        sums: Floats = sparse.csr_array((entries, (groups, rows))) @ self.counts
        return sums
