"""Fit on one task and score every task: what the transfer and self-judgement audits share."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import rankdata

from proberoute.lab.tables import Prompts
from proberoute.learn.fitting.bootstrap import Figure, ratio
from proberoute.learn.fitting.regression import centred, leave_one_out, ridge, standardise
from proberoute.learn.fitting.sweep import PENALTIES
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.prediction import Bools, Floats, Ints

FOLDS, DRAWS = 5, 400
SHUFFLES = 39  # a 40th falls outside the range of 39 one time in twenty
NO_TASK = "(no task)"

# From standardised features and the rows that they belong to, weights as (features, outputs).
Fit = Callable[[Floats, Ints], Floats]


def distinct_rows(prompts: Prompts, usable: Bools) -> list[int]:
    """A row for each distinct prompt, in the order of their hashes: any first few are a random sample."""
    rows = np.flatnonzero(usable & prompts.have_text)
    first = np.unique(prompt_hashes(prompts.texts[row] for row in rows), return_index=True)[1]
    return list(map(int, rows[first]))


def rows_by_task(tasks: Sequence[str | None]) -> dict[str, Ints]:
    """The largest task first."""
    rows: dict[str, list[int]] = {}
    for row, task in enumerate(tasks):
        rows.setdefault(task or NO_TASK, []).append(row)
    return {name: np.array(rows[name]) for name in sorted(rows, key=lambda name: (-len(rows[name]), name))}


def scores_from(source: Ints, features: Floats, folds: Ints, fit: Fit) -> Floats:
    """Every row's outputs, from a fit to the `source` rows outside its fold.

    The source's own rows and other tasks' are scored by the very same fits, so the two compare fairly.
    """
    outputs = []
    for fold in range(FOLDS):
        seen = source[folds[source] != fold]
        standardised, centre, spread = standardise(features[seen])
        weights = fit(standardised, seen) / spread[:, None]
        outputs.append((features[folds == fold] - centre) @ weights)
    return np.concatenate(outputs)[np.argsort(folds, kind="stable").argsort()]


def probe_weights(features: Floats, labels: Floats) -> Floats:
    """Ridge on `labels` of (rows, 1 + shuffles, targets), at the penalty that best fits the true ones."""
    true = labels[:, 0]
    errors = (leave_one_out(features, true, PENALTIES) - centred(true)) ** 2 * np.isfinite(true)
    penalty = PENALTIES[errors.sum(axis=(1, 2)).argmin()]
    return ridge(features, labels.reshape(len(labels), -1).astype(np.float32), penalty)


def with_shuffles(labels: Floats | Ints, tasks: Sequence[Ints]) -> Floats:
    """The labels as they are, then shuffled within each task, along a new second axis."""
    random, orders = np.random.default_rng(0), np.tile(np.arange(len(labels))[:, None], 1 + SHUFFLES)
    for rows in tasks:
        orders[rows, 1:] = random.permuted(orders[rows, 1:], axis=0)
    return labels.astype(np.float32)[orders]


def plain_aurocs(predicted: Floats, right: Bools) -> Floats:
    """Of each column, with no resampling. NaN unless some rows are right and some wrong."""
    hits = right.sum()
    wins = rankdata(predicted, axis=0)[right].sum(axis=0) - hits * (hits + 1) / 2
    return ratio(wins, np.array(float(hits * (len(right) - hits))))


def gaps(predicted: Floats, right: Bools) -> Floats:
    """Of each column, the right rows' mean less the wrong rows'.

    This, and not AUROC, is tested against shuffles. Where one feature dominates the states, a fit to noise
    finds it too, with either sign, and AUROC cannot see how faint that fit is.
    """
    found: Floats = predicted[right].mean(axis=0) - predicted[~right].mean(axis=0)
    return found


def null_range(aurocs: Floats) -> Figure:
    """The mean over shuffles, and the range that 95% of further ones would fall in."""
    return Figure(float(aurocs.mean()), float(aurocs.min()), float(aurocs.max()))
