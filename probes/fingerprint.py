"""Know an encoder by its states for one prompt. Heads read any other's states too, and predict nonsense."""

import numpy as np

from proberoute.probes.familiarity import unit_rows
from proberoute.probes.prediction import Floats

# Every probe holds this prompt's states, so changing it changes the probe format.
KNOWN_PROMPT = "A train leaves Lyon at 9:40 and covers 462 km. Write a Python function for its mean speed."
# Another number format stays above this. The next layer of the same model falls below it.
MIN_AGREEMENT = 0.99


def agreement(states: Floats, fingerprint: Floats) -> float:
    """The least cosine between two sets of pooled states, each (layers, poolings, width)."""
    if states.shape != fingerprint.shape:
        return 0
    ours, theirs = (
        unit_rows(each.reshape(-1, each.shape[-1]).astype(np.float32)) for each in (states, fingerprint)
    )
    return float((ours * theirs).sum(axis=1).min())
