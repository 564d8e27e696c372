"""Learn what the training prompts look like, and how far from them a new one may be."""

import warnings
from dataclasses import replace

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.extmath import randomized_svd

from proberoute.learn.fitting.regression import standardise
from proberoute.learn.fitting.threads import side_by_side
from proberoute.probes.familiarity import Familiarity, unit_rows
from proberoute.probes.prediction import Bools, Floats, Ints

_FAMILIAR_SHARE = 0.975
_DIRECTIONS, _MEAN_DIRECTIONS, _CLUSTERS = 64, 256, 128
_MAX_PROMPTS = 5000  # enough to find that many
_CHUNK = 4096


def fit_familiarity(
    states: Floats, log_lengths: Floats, folds: Ints, task_weight: float = 1
) -> tuple[Familiarity, Bools]:
    """The detector, and each prompt's verdict from one that did not see it.

    `task_weight` says how much a new kind of task counts, beside a new subject or language.
    """
    distances = np.empty((len(states), 3))

    def leave_out(fold: int) -> Familiarity:
        seen, unseen = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        detector = _describe(states[seen[:_MAX_PROMPTS], -1])
        for rows in np.array_split(unseen, 1 + len(unseen) // _CHUNK):
            distances[rows] = detector.distances(states[rows])
        return detector

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # fewer kinds than clusters
        *_, detector = side_by_side(leave_out, np.unique(folds))

    # Noise in a mean falls with the square root of the length.
    knots = np.linspace(np.quantile(log_lengths, 0.0002), np.quantile(log_lengths, 0.9), 16)
    noise = np.interp(log_lengths, knots, np.exp(-knots / 2))
    noise_offsets = noise - noise.mean()
    slopes = noise_offsets @ distances / (noise_offsets @ noise_offsets + 1e-6)
    excess = distances - np.outer(noise, slopes)
    weights = np.array([task_weight, 1, 1]) / (excess.std(axis=0) + 1e-3)
    limit = np.quantile(excess @ weights, _FAMILIAR_SHARE, method="higher") + 1e-3
    limits = limit + slopes @ weights * np.exp(-knots / 2)
    # The last fold's detector is kept: one fitted to all prompts would measure on another scale.
    detector = replace(detector, weights=weights, log_lengths=knots, limits=limits)
    return detector, detector.admits(distances, log_lengths)


def _describe(states: Floats) -> Familiarity:
    features, centre, spread = standardise(states)
    mean, last = features[:, : states.shape[-1]], features[:, -states.shape[-1] :]
    search = KMeans(min(_CLUSTERS, len(mean) // 10), init="random", n_init=1, max_iter=6, random_state=0)
    clusters = unit_rows(search.fit(unit_rows(mean)).cluster_centers_)
    unset = np.zeros(0)
    gaussians = (*_gaussian(last, _DIRECTIONS), *_gaussian(mean, _MEAN_DIRECTIONS))
    return Familiarity(centre, spread, *gaussians, clusters, unset, unset, unset)


def _gaussian(features: Floats, most_directions: int) -> tuple[Floats, Floats]:
    prompts, width = features.shape
    count = min(most_directions, prompts // 4, width // 2)
    _, singular, directions = randomized_svd(features, count, n_iter=3, random_state=0)
    rest = ((features**2).sum() - (singular**2).sum()) / (width - count)
    return directions, np.maximum(np.append(singular**2, rest) / prompts, 1e-9)
