"""Build on the starter probe: its reading of a prompt is one more view."""

from collections.abc import Sequence

import numpy as np

from proberoute.learn.fitting.regression import label_means
from proberoute.learn.fitting.views import View, blank
from proberoute.probes.heads import Linear
from proberoute.probes.prediction import Floats, Ints
from proberoute.probes.probe import Probe
from proberoute.probes.spec import EncoderSpec

_MAX_PROMPTS = 5000  # more than this teach all that the starter knows
_MAX_OVERLAP = 0.02


def can_build_on(starter: Probe, spec: EncoderSpec, hashes: Ints) -> bool:
    theirs = starter.card.encoder
    return (
        len(hashes) <= _MAX_PROMPTS
        and theirs.model_copy(update={"layers": spec.layers}) == spec
        and set(theirs.layers) <= set(spec.layers)
        # On the public sets that it learned from, it would carry their labels into the held-out figures.
        and bool(np.isin(hashes, starter.held_out.hashes).mean() <= _MAX_OVERLAP)
    )


def starter_view(
    starter: Probe, states: Floats, layers: Sequence[int], texts: Sequence[str], score: Floats
) -> View:
    """Each model lies between the starter's cheap and strong heads, by its accuracy."""
    accuracy = label_means(score)
    strength = (accuracy - accuracy.min()) / (np.ptp(accuracy) + 1e-9)
    mixing = np.zeros((4, 2 * len(accuracy)), np.float32)
    mixing[:2] = np.tile([1 - strength, strength], 2)  # the hard prompts also have the long answers
    theirs = starter.linear
    state_weights = blank(states, mixing.shape[1]).states
    state_weights[[layers.index(layer) for layer in starter.card.encoder.layers]] = theirs.states @ mixing
    linear = Linear(state_weights, theirs.ngrams @ mixing, theirs.length @ mixing, theirs.bias @ mixing)
    return View(linear, linear(states, texts))
