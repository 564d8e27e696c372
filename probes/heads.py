"""The heads: one linear map from a prompt's features to every backend's success and answer length."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from proberoute.probes.ngrams import log_length, ngrams
from proberoute.probes.prediction import Floats


@dataclass(frozen=True)
class Linear:
    """The last axis of each array is the outputs."""

    states: Floats  # (layers, poolings, width, outputs)
    ngrams: Floats  # (buckets, outputs)
    length: Floats
    bias: Floats

    def __call__(self, states: Floats, texts: Sequence[str]) -> Floats:
        # einsum, not matmul: BLAS would wake threads that then spin beside the encoder's.
        outputs: Floats = np.einsum("nlpw,lpwo->no", states.astype(np.float32), self.states) + self.bias
        for output, text in zip(outputs, texts, strict=True):
            buckets, values = ngrams(text)
            output += (
                np.einsum("b,bo->o", values, self.ngrams.take(buckets, 0)) + log_length(text) * self.length
            )
        return outputs


def read_outputs(outputs: Floats, max_output_tokens: Floats) -> tuple[Floats, Floats]:
    """The first half of the outputs is log-odds of success; the second, the log of the mean length."""
    log_odds, log_tokens = np.split(outputs.astype(float), 2, axis=1)
    return sigmoid(log_odds), np.exp(np.minimum(log_tokens, np.log(max_output_tokens)))


def sigmoid(log_odds: Floats) -> Floats:
    chance: Floats = (1 + np.tanh(log_odds / 2)) / 2  # cannot overflow
    return chance


def logit(chance: Floats) -> Floats:
    """Log-odds, kept finite."""
    bounded = np.clip(chance, 1e-3, 1 - 1e-3)
    log_odds: Floats = np.log(bounded / (1 - bounded))
    return log_odds
