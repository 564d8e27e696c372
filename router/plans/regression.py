"""Small regressions, quick enough to fit when the gateway starts."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from proberoute.probes.prediction import Floats

_PENALTY = 30.0
_NEWTON_STEPS = 6


@dataclass(frozen=True)
class Regression:
    """Corrects first guesses at some chances, and then at some amounts, from the same features.

    Guesses are log-odds and logs. With few rows the penalty leaves them nearly as they are.
    """

    lowest: Floats  # each feature is held to its range in the fit, so nothing is extrapolated
    highest: Floats
    weights: Floats  # (features, targets)
    bias: Floats
    chances: int  # how many of the targets are
    scale: Floats  # of each target: 1 for a chance, and its mean for an amount

    @classmethod
    def fit(cls, features: Floats, guesses: Floats, chances: Floats, amounts: Floats) -> tuple[Self, Floats]:
        """Also gives each row's prediction from a fit without that row, to within one Newton step."""
        count, centre, spread = chances.shape[1], features.mean(axis=0), features.std(axis=0) + 1e-6
        inputs = np.column_stack([(features - centre) / spread, np.ones(len(features))]).astype(np.float32)
        scale = np.append(np.ones(count), amounts.mean(axis=0))
        targets = (np.hstack([chances, amounts]) / np.maximum(scale, 1e-12)).astype(np.float32)
        shift = np.append(np.zeros(count), -np.log(np.exp(guesses[:, count:]).mean(axis=0)))
        offsets, width = (guesses + shift).astype(np.float32), inputs.shape[1]
        weights, penalties = np.zeros((width, len(scale))), np.append(np.full(width - 1, _PENALTY), 0.5)
        products = (inputs[:, :, None] * inputs[:, None]).reshape(len(inputs), -1)
        for _ in range(_NEWTON_STEPS):
            fitted = offsets + inputs @ weights.astype(np.float32)
            means = _means(fitted, count)
            variances = means * np.where(np.arange(len(scale)) < count, 1 - means, np.float32(1))
            inverses = np.linalg.inv((variances.T @ products).reshape(-1, width, width) + np.diag(penalties))
            slopes = inputs.T @ (targets - means) - penalties[:, None] * weights
            steps = np.einsum("tij,jt->it", inverses, slopes)
            weights += steps / np.maximum(np.abs(steps).max(axis=0), 1)  # a long step can overshoot
        fitted = offsets + inputs @ weights
        reach = products @ inverses.reshape(len(scale), -1).T.astype(np.float32)
        pull = reach * (targets - _means(fitted, count)) / np.maximum(1 - reach * variances, 0.2)
        slopes = weights[:-1] / spread[:, None]
        fit = cls(
            features.min(axis=0),
            features.max(axis=0),
            slopes,
            shift + weights[-1] - centre @ slopes,
            count,
            scale,
        )
        return fit, _means(fitted - pull, count) * scale

    def __call__(self, features: Floats, guesses: Floats) -> Floats:
        # einsum, not matmul: BLAS would wake threads that then spin beside the encoder's.
        linear = np.einsum("nf,ft->nt", np.clip(features, self.lowest, self.highest), self.weights)
        return _means(guesses + linear + self.bias, self.chances) * self.scale


def _means(linear: Floats, chances: int) -> Floats:
    means: Floats = np.exp(np.clip(linear, -20, 5))
    means[:, :chances] /= 1 + means[:, :chances]
    return means


def least_squares(features: Floats, target: Floats) -> Floats:
    """Slopes for (features, rows). The first feature is a constant; others that hardly vary get no weight."""
    centre = features[1:].mean(axis=1)
    varying = features[1:] - centre[:, None]
    gram = varying @ varying.T
    gram += np.diag(1e-3 * gram.diagonal() + 1e-8 * len(target))
    slopes = np.linalg.solve(gram, varying @ target)
    return np.append(target.mean() - centre @ slopes, slopes)
