"""The second stage of training: weigh the views into calibrated heads, from their held-out outputs alone.

A view's outputs split into what all backends share (the prompt's difficulty) and what is each one's own.
The slopes on these are first fitted to all backends together, and a backend departs from them only as far
as its labels insist. So the predicted gain of one backend over another shrinks to what the data support.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from proberoute.learn.fitting.views import View
from proberoute.probes.heads import Linear, sigmoid
from proberoute.probes.prediction import Floats, Ints

_SHARED_PENALTY = 10.0
_OWN_PENALTY = 100.0
_NEWTON_STEPS = 8


@dataclass(frozen=True)
class _Link:
    mean: Callable[[Floats], Floats]
    inverse: Callable[[Floats], Floats]
    variance: Callable[[Floats], Floats]


_LOGISTIC = _Link(sigmoid, lambda p: np.log(p / (1 - p)), lambda p: p * (1 - p))
# Poisson regression fits the mean, where a fit to log lengths would miss the few long answers that
# make most of a bill.
_POISSON = _Link(lambda x: np.exp(np.minimum(x, 5)), np.log, lambda mean: mean)


def calibrate(views: Sequence[View], score: Floats, output_tokens: Floats, folds: Ints) -> View:
    """One view whose outputs are log-odds of success and the log of the mean answer length."""
    outputs = np.hstack([view.held_out for view in views]).astype(float)
    centre = outputs.mean(axis=0)
    outputs -= centre
    heads, mean_tokens = score.shape[1], np.nanmean(output_tokens, axis=0)
    matrices, biases, held_out = [], [], []
    for half, (link, labels) in enumerate([(_LOGISTIC, score), (_POISSON, output_tokens / mean_tokens)]):
        mixing = _mixing(outputs, heads, half)
        inputs = _inputs(outputs, mixing)
        slopes, predicted = _fit_heads(inputs, labels, link), np.empty(labels.shape)
        for at, fold in enumerate(np.unique(folds)):
            seen = folds != fold
            without = np.hstack([view.held_out if view.nested is None else view.nested[at] for view in views])
            theirs = _fit_heads(_inputs(without[seen] - centre, mixing), labels[seen], link)
            # A fold's own intercept is low just when its labels are high, which would rank it wrongly.
            theirs[:, -1] = slopes[:, -1]
            predicted[~seen] = np.einsum("nhk,hk->nh", inputs[~seen], theirs)
        offset = np.log(mean_tokens) if link is _POISSON else 0
        matrices.append(np.einsum("ohk,hk->oh", mixing, slopes[:, :-1]))
        biases.append(slopes[:, -1] + offset - centre @ matrices[-1])
        held_out.append(predicted + offset)

    # Both stages are linear, so they fold into one map.
    blocks = np.split(np.hstack(matrices), len(views))
    states, ngrams, length, bias = (
        np.sum(
            [getattr(view.linear, part) @ block for view, block in zip(views, blocks, strict=True)], axis=0
        )
        for part in ("states", "ngrams", "length", "bias")
    )
    parts = (states, ngrams, length, bias + np.hstack(biases))
    return View(Linear(*(part.astype(np.float32) for part in parts)), np.hstack(held_out), None, blocks)


def _inputs(outputs: Floats, mixing: Floats) -> Floats:
    mixed = np.tensordot(outputs, mixing, 1)
    return np.dstack([mixed, np.ones(mixed.shape[:2])])


def _mixing(outputs: Floats, heads: int, half: int) -> Floats:
    """The map from the views' outputs to each head's inputs, as (outputs, heads, inputs)."""
    inputs = []
    for start in range(half * heads, outputs.shape[1], 2 * heads):
        shared, own = np.zeros((2, outputs.shape[1], heads))
        shared[start : start + heads] = 1 / heads
        own[start : start + heads] = np.eye(heads) - 1 / heads
        scale = outputs[:, start : start + heads].std() + 1e-6
        inputs += [shared / scale, own / scale]
    return np.dstack(inputs)


def _fit_heads(inputs: Floats, labels: Floats, link: _Link) -> Floats:
    """Each head's slopes, as (heads, inputs). The last input is the constant."""
    labelled = np.isfinite(labels)
    # Half a label each way keeps a model that is always right short of certainty.
    means = (np.nansum(labels, axis=0) + 0.5) / (labelled.sum(axis=0) + 1)
    slopes = np.zeros(inputs.shape[1:])
    slopes[:, -1] = link.inverse(means)
    is_slope = np.arange(inputs.shape[2]) < inputs.shape[2] - 1

    def improve(heads: slice, penalty: float) -> None:
        cells = labelled[:, heads]
        offset = np.einsum("nhk,hk->nh", inputs[:, heads], slopes[heads])[cells]
        penalties = np.where(is_slope, penalty, 1)
        slopes[heads] += _newton(inputs[:, heads][cells], labels[:, heads][cells], offset, penalties, link)

    improve(slice(None), _SHARED_PENALTY)
    for head in range(len(slopes)):
        improve(slice(head, head + 1), _OWN_PENALTY)
    return slopes


def _newton(inputs: Floats, labels: Floats, offset: Floats, penalties: Floats, link: _Link) -> Floats:
    """A penalised generalised linear model. scikit-learn's take no offset, and no rate as a label."""
    slopes = np.zeros(len(penalties))
    for _ in range(_NEWTON_STEPS):
        mean = link.mean(offset + inputs @ slopes)
        curvature = (inputs.T * link.variance(mean)) @ inputs + np.diag(penalties)
        step = np.linalg.solve(curvature, inputs.T @ (labels - mean) - penalties * slopes)
        slopes += step / max(np.abs(step).max(), 1)  # a long step can overshoot on heavy tails
    return slopes
