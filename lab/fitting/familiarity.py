"""Learn what the training prompts look like, and how far from them a new one may be."""

from dataclasses import replace

import numpy as np
from sklearn.utils.extmath import randomized_svd

from proberoute.lab.fitting.regression import standardise
from proberoute.probes.familiarity import Familiarity
from proberoute.probes.prediction import Bools, Floats, Ints

_FAMILIAR_SHARE = 0.975
_DIRECTIONS = 64
_MAX_PROMPTS = 4000  # enough to find that many directions
_CHUNK = 4096


def fit_familiarity(states: Floats, log_lengths: Floats, folds: Ints) -> tuple[Familiarity, Bools]:
    """The detector, and each prompt's verdict from one that did not see it."""
    distances = np.empty(len(states))
    for fold in np.unique(folds):
        seen, unseen = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        detector = _gaussian(states[np.random.default_rng(0).permutation(seen)[:_MAX_PROMPTS], -1])
        for rows in np.array_split(unseen, 1 + len(unseen) // _CHUNK):
            distances[rows] = detector.distance(states[rows])
    # The last fold's detector is kept: one fitted to all prompts would measure on another scale.
    ends = np.quantile(log_lengths, [0.01, 0.99])
    lengths = np.clip(log_lengths, *ends)
    slope = np.cov(lengths, distances)[0, 1] / (lengths.var(ddof=1) + 1e-3)
    limit = np.quantile(distances - slope * lengths, _FAMILIAR_SHARE, method="higher")
    detector = replace(detector, log_lengths=ends, limits=limit + slope * ends + 1e-4)
    return detector, detector.admits(distances, log_lengths)


def _gaussian(states: Floats) -> Familiarity:
    features, centre, spread = standardise(states)
    prompts, width = features.shape
    count = min(_DIRECTIONS, prompts // 4, width // 2)
    _, singular, directions = randomized_svd(features, count, n_iter=3, random_state=0)
    rest = ((features**2).sum() - (singular**2).sum()) / (width - count)
    variances = np.maximum(np.append(singular**2, rest) / prompts, 1e-9)
    return Familiarity(centre, spread, directions, variances, np.zeros(2), np.zeros(2))
