"""The first stage of training: separate linear fits to each kind of feature."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
from scipy import sparse

from proberoute.learn.fitting.regression import cross_fit, logistic, ridge, sparse_ridge, standardise
from proberoute.learn.fitting.sweep import POOLING_CHOICES, LayerTrial
from proberoute.probes.heads import Linear
from proberoute.probes.ngrams import BUCKETS, ngrams
from proberoute.probes.prediction import Floats, Ints

_NGRAM_PENALTY = 3.0


@dataclass(frozen=True)
class View:
    """One reading of a prompt. Like a probe's, its outputs are each head's success and then its length."""

    linear: Linear
    held_out: Floats  # (prompts, outputs), from fits that did not see the prompt
    nested: Floats | None = None  # as in `Fit`
    view_weights: Sequence[Floats] = ()  # of a calibrated view: the map from each view's outputs to its own


def blank(states: Floats, outputs: int) -> Linear:
    shapes = ((*states.shape[1:], outputs), (BUCKETS, outputs), outputs, outputs)
    return Linear(*(np.zeros(shape, np.float32) for shape in shapes))


def layer_view(
    states: Floats,
    at: int,
    trial: LayerTrial,
    score: Floats,
    log_tokens: Floats,
    folds: Ints,
    is_binary: bool,
) -> View:
    """From the hidden states of the layer at index `at`."""
    pooling = POOLING_CHOICES[trial.cell.pooling]
    features, centre, spread = standardise(states[:, at, pooling])
    fit_success = partial(logistic if is_binary else ridge, penalty=trial.cell.penalty)
    fits = [
        cross_fit(features, score, folds, fit_success),
        cross_fit(features, log_tokens, folds, partial(ridge, penalty=trial.length_penalty)),
    ]
    weights = np.hstack([fit.weights for fit in fits]) / spread[:, None]
    linear = replace(blank(states, weights.shape[1]), bias=-centre @ weights)
    linear.states[at, pooling] = weights.reshape(-1, *linear.states.shape[2:])
    nested = [fit.nested for fit in fits if fit.nested is not None]
    return View(linear, np.hstack([fit.held_out for fit in fits]), np.dstack(nested) if nested else None)


def wording_view(states: Floats, texts: Sequence[str], targets: Floats, folds: Ints) -> View:
    """From hashed n-grams, the rarer weighing more."""
    features, rarity = weighed_ngrams(texts)
    fit = cross_fit(features, targets, folds, partial(sparse_ridge, penalty=_NGRAM_PENALTY))
    linear = replace(blank(states, targets.shape[1]), ngrams=fit.weights * rarity[:, None])
    return View(linear, fit.held_out, fit.nested)


def length_view(states: Floats, log_lengths: Floats, outputs: int) -> View:
    """The prompt's length, as it is."""
    linear = replace(blank(states, outputs), length=np.ones(outputs, np.float32))
    return View(linear, np.repeat(log_lengths[:, None], outputs, axis=1))


def weighed_ngrams(texts: Sequence[str]) -> tuple[sparse.csr_array, Floats]:
    """A row for each text, and each bucket's weight. Two passes, so that the matrix is never copied."""
    (holders, squares), starts = np.zeros((2, BUCKETS)), [0]
    for buckets, values in map(ngrams, texts):
        holders[buckets] += 1
        squares[buckets] += values**2
        starts.append(starts[-1] + len(buckets))
    rarity = 1 + np.log((1 + len(texts)) / (1 + holders))
    rarity = (rarity / np.sqrt(squares @ rarity**2 / len(texts))).astype(np.float32)
    columns, entries = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
    for (start, end), (buckets, values) in zip(pairwise(starts), map(ngrams, texts), strict=True):
        columns[start:end], entries[start:end] = buckets, values * rarity[buckets]
    return sparse.csr_array((entries, columns, np.array(starts, np.int32)), (len(texts), BUCKETS)), rarity
