"""Fit one answer head: a ridge fit to each part of the descriptor, weighed into a calibrated chance."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from proberoute.learn.fitting.regression import cross_fit, ridge, standardise
from proberoute.probes.answers.workings import FACTS
from proberoute.probes.heads import sigmoid
from proberoute.probes.prediction import Floats, Ints

# Fitted apart, so that a few facts are not lost among thousands of states, and count for nothing where
# answers hold no sums.
PARTS = (slice(None, -len(FACTS)), slice(-len(FACTS), None))
_PENALTY = 2.0
_SLOPE_PENALTY = 3.0


class AnswerFit(NamedTuple):
    weights: Floats  # with the bias, they give log-odds
    bias: float
    held_out: Floats  # each answer's chance while its fold was left out
    by_fold: Floats  # the weights that left out each of the folds


def fit_answer_head(
    descriptors: Floats, score: Floats, folds: Ints, parts: Sequence[slice] = PARTS
) -> AnswerFit:
    labels, views = score[:, None], np.ones((len(score), len(parts) + 1))
    maps, offsets = np.zeros((len(parts) + 1, descriptors.shape[1])), np.eye(len(parts) + 1)[-1]
    fold_maps = np.zeros((len(np.unique(folds)), *maps.shape))
    nested = []
    for at, part in enumerate(parts):
        features, centre, spread = standardise(descriptors[:, part])
        fit = cross_fit(features, labels, folds, partial(ridge, penalty=_PENALTY))
        scale = fit.held_out.std() + 1e-6
        views[:, at], maps[at, part] = fit.held_out[:, 0] / scale, fit.weights[:, 0] / spread / scale
        fold_maps[:, at, part] = np.array(fit.by_fold)[..., 0] / spread / scale
        offsets[at] = -centre @ maps[at, part]
        if fit.nested is not None:
            nested.append(fit.nested / scale)
    weighed = cross_fit(views, labels, folds, logistic_slopes)
    slopes, log_odds = weighed.weights[:, 0], weighed.held_out[:, 0]
    # With few answers, as in `calibrate`: a fold's slopes are fitted to views that never saw its labels,
    # and all folds share the intercept, since a fold's own is low just when its labels are high.
    for at, fold in enumerate(np.unique(folds) if nested else ()):
        seen = folds != fold
        without = np.hstack([*(each[at] for each in nested), views[:, -1:]])
        log_odds[~seen] = (
            views[~seen, :-1] @ logistic_slopes(without[seen], labels[seen])[:-1, 0] + slopes[-1]
        )
    return AnswerFit(slopes @ maps, float(slopes @ offsets), sigmoid(log_odds), slopes @ fold_maps)


def logistic_slopes(views: Floats, score: Floats) -> Floats:
    """Logistic regression on scores from 0 to 1: each answer counts as part right and part wrong."""
    inputs = np.vstack([views[:, :-1], np.zeros(views.shape[1] - 1)])
    right = np.append(score, 0.5)  # keeps a model that is always right short of certainty
    model = LogisticRegression(C=1 / _SLOPE_PENALTY).fit(
        np.vstack([inputs, inputs]), np.repeat([1, 0], len(right)), np.append(right, 1 - right)
    )
    return np.append(model.coef_, model.intercept_)[:, None]
