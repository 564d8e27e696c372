"""Routers that need no encoder. They get a probe's folds, calibration and length heads: only features differ.

Each gives a column for every model of `training`, and a training prompt gets its out-of-fold prediction.
Where `training` has jobs, each text comes after its own.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

from proberoute.learn.examples import Examples
from proberoute.learn.fitting.calibration import calibrate
from proberoute.learn.fitting.regression import cross_fit, sparse_ridge
from proberoute.learn.fitting.views import View
from proberoute.probes.conversation import text_tokens
from proberoute.probes.hashing import find_prompts, prompt_hashes
from proberoute.probes.heads import Linear, read_outputs
from proberoute.probes.instructions import whole_texts
from proberoute.probes.ngrams import MAX_CHARS, log_length
from proberoute.probes.prediction import Floats, Prediction
from proberoute.probes.tokens import ends_of

_PENALTY = 3.0
_WORDS = HashingVectorizer(
    token_pattern=r"[a-z]+|\d+|\S",  # symbols count in maths and code, and other scripts go by character
    ngram_range=(1, 2),
    n_features=1 << 17,
    alternate_sign=False,
    norm=None,
    dtype=np.float32,
)


def tfidf_prediction(training: Examples, texts: Sequence[str]) -> Prediction:
    """From ridge on the TF-IDF of words and pairs of words."""
    rarity, own = TfidfTransformer(sublinear_tf=True), whole_texts(training.texts, training.jobs)
    features = sparse.csr_array(rarity.fit_transform(_word_counts(own)))
    targets = np.hstack([training.score, training.log_tokens])
    fit = cross_fit(features, targets, training.folds, partial(sparse_ridge, penalty=_PENALTY))
    view = View(_linear(fit.weights), fit.held_out, fit.nested)
    return _predict(training, view, texts, lambda new: rarity.transform(_word_counts(new)))


def length_prediction(training: Examples, texts: Sequence[str]) -> Prediction:
    """From the prompt's length alone."""
    weights, own = np.ones((1, 2 * len(training.models))), whole_texts(training.texts, training.jobs)
    return _predict(training, View(_linear(weights), _log_lengths(own) @ weights, None), texts, _log_lengths)


def _linear(weights: Floats) -> Linear:
    """A baseline's features take the place of a probe's n-grams."""
    nothing = np.zeros(weights.shape[1])
    return Linear(states=nothing, ngrams=weights, length=nothing, bias=nothing)


def _predict(
    training: Examples, view: View, texts: Sequence[str], features: Callable[[Sequence[str]], Floats]
) -> Prediction:
    heads = calibrate([view], training.fair_score, training.lengths, training.folds)
    rows, trained_on = find_prompts(training.hashes, prompt_hashes(texts))
    outputs = heads.held_out[rows]
    if new := np.flatnonzero(~trained_on).tolist():
        outputs[new] = features([texts[row] for row in new]) @ heads.linear.ngrams + heads.linear.bias
    p_success, output_tokens = read_outputs(outputs, np.nanmax(training.lengths, axis=0))
    return Prediction(p_success, output_tokens, np.ones(len(texts), bool), text_tokens(texts))


def _word_counts(texts: Sequence[str]) -> sparse.csr_matrix:
    return _WORDS.transform(ends_of(text, MAX_CHARS) for text in texts)


def _log_lengths(texts: Sequence[str]) -> Floats:
    return np.array([[log_length(text)] for text in texts])
