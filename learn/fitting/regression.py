"""Penalised linear fits of many targets at once, each scored on the folds that it did not see.

Every backend's heads read the same features, so one factorisation serves them all. A target is NaN where
its label is missing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import linalg, sparse

from proberoute.learn.fitting.threads import side_by_side
from proberoute.probes.heads import sigmoid
from proberoute.probes.prediction import Floats, Ints

_NEWTON_STEPS = 6
_GRADIENT_STEPS = 15
_SMALL_TABLE = 25_000
_FEW_PROMPTS = 300


@dataclass(frozen=True)
class Fit:
    held_out: Floats  # (prompts, targets): each prompt's output from the fit that left its fold out
    weights: Floats  # (features, targets): the mean over folds, so that outputs keep the scale of the above
    by_fold: Sequence[Floats]  # the weights of the fit that left each fold out
    # (folds, prompts, targets): `held_out` as it would be if one fold had no labels. A second stage that is
    # scored on that fold must learn from this, or pure noise gets an AUROC of 0.6 on 40 prompts. With more
    # prompts the leak fades, and this is None.
    nested: Floats | None


def cross_fit(features: Floats, targets: Floats, folds: Ints, fit: Callable[[Floats, Floats], Floats]) -> Fit:
    held_out = np.zeros(targets.shape, np.float32)

    def leave_out(fold: int) -> Floats:
        weights = fit(features[folds != fold], targets[folds != fold].astype(np.float32))
        held_out[folds == fold] = features[folds == fold] @ weights
        return weights

    # Each fold copies most of the features, so large tables take theirs in turn.
    each = side_by_side if len(targets) <= _SMALL_TABLE else map
    weights = list(each(leave_out, np.unique(folds)))
    nested = None
    if len(targets) <= _FEW_PROMPTS:
        nested = np.stack([held_out] * len(weights))
        for (at, one), (other_at, other) in combinations(enumerate(np.unique(folds)), 2):
            seen = (folds != one) & (folds != other)
            outputs = features @ fit(features[seen], targets[seen].astype(np.float32))
            nested[at, folds == other] = outputs[folds == other]
            nested[other_at, folds == one] = outputs[folds == one]
    return Fit(held_out, np.mean(weights, axis=0), weights, nested)


def standardise(states: Floats) -> tuple[Floats, Floats, Floats]:
    """Flat features whose rows have about unit length, with the centre and spread that made them so."""
    features = states.reshape(len(states), -1).astype(np.float32)
    centre = features.mean(axis=0, dtype=float).astype(np.float32)
    features -= centre
    deviation = np.sqrt(np.einsum("nf,nf->f", features, features) / len(features))
    spread = (deviation + 1e-4) * np.float32(features.shape[1] ** 0.5)
    features /= spread
    return features, centre, spread


def label_means(targets: Floats) -> Floats:
    means: Floats = np.nansum(targets, axis=0) / np.maximum(np.isfinite(targets).sum(axis=0), 1)
    return means.astype(targets.dtype)


def centred(targets: Floats) -> Floats:
    """Each target less its mean. A missing label becomes the mean, which pulls no weight either way."""
    return np.nan_to_num(targets - label_means(targets))


def ridge(features: Floats, targets: Floats, penalty: float) -> Floats:
    return _solver(features, penalty)(features.T @ centred(targets))


def logistic(features: Floats, targets: Floats, penalty: float) -> Floats:
    """Newton's method with the curvature held at its bound of 1/4, so that each step is a ridge solve."""
    solve = _solver(features, penalty)
    base = np.clip(label_means(targets), 0.01, 0.99)
    weights = np.zeros((features.shape[1], targets.shape[1]), np.float32)
    for _ in range(_NEWTON_STEPS):
        residuals = centred(targets - sigmoid(np.log(base / (1 - base)) + features @ weights))
        # Scaled by the labels' variance, a penalty shrinks as much as it does in `ridge`.
        weights += 4 * solve(features.T @ residuals - penalty * base * (1 - base) * weights)
    return weights


def sparse_ridge(features: sparse.csr_array, targets: Floats, penalty: float) -> Floats:
    """Conjugate gradients on all targets together; scipy's solvers take one at a time."""
    residual = centred(targets)
    dual, direction = np.zeros_like(residual), residual.copy()
    size = (residual**2).sum(axis=0) + 1e-20
    for _ in range(_GRADIENT_STEPS):
        image = features @ (features.T @ direction) + penalty * direction
        step = size / ((direction * image).sum(axis=0) + 1e-20)
        dual += step * direction
        residual -= step * image
        size, last_size = (residual**2).sum(axis=0) + 1e-20, size
        direction = residual + size / last_size * direction
    weights: Floats = features.T @ dual
    return weights


def leave_one_out(features: Floats, targets: Floats, penalties: tuple[float, ...]) -> Floats:
    """Ridge's prediction of each centred target from all other prompts, as (penalties, prompts, targets)."""
    rows, columns = features.shape
    variances, axes = linalg.eigh(
        features @ features.T if rows < columns else features.T @ features, driver="evd"
    )
    variances = np.maximum(variances, 0)
    scores = axes * np.sqrt(variances) if rows < columns else features @ axes
    targets = centred(targets).astype(np.float32)
    projected, squares, predictions = scores.T @ targets, scores**2, []
    for penalty in penalties:
        shrink = 1 / (variances + penalty)
        leverage = squares @ shrink + 1 / rows
        residuals = targets - scores @ (projected * shrink[:, None])
        predictions.append(targets - residuals / np.maximum(1 - leverage, 1e-3)[:, None])
    return np.stack(predictions)


def _solver(features: Floats, penalty: float) -> Callable[[Floats], Floats]:
    """Multiplication by the inverse of X'X + penalty, through the smaller of X'X and XX'."""
    is_wide = features.shape[0] < features.shape[1]
    gram = features @ features.T if is_wide else features.T @ features
    gram[np.diag_indices_from(gram)] += penalty
    factor = linalg.cho_factor(gram, overwrite_a=True, check_finite=False)
    if is_wide:
        return lambda vector: (vector - features.T @ linalg.cho_solve(factor, features @ vector)) / penalty
    return lambda vector: linalg.cho_solve(factor, vector)
