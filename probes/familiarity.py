"""Tell whether a prompt is like those that a probe learned from. Heads transfer badly to other tasks."""

from dataclasses import dataclass

import numpy as np

from proberoute.probes.prediction import Bools, Floats


@dataclass(frozen=True)
class Familiarity:
    """A Gaussian over the deepest layer's states: its main directions, and one variance for the rest."""

    centre: Floats  # (poolings * width,)
    spread: Floats
    directions: Floats  # (directions, poolings * width)
    variances: Floats  # along each direction, then off them all
    # The greatest familiar distance at two lengths, and a line between: short prompts have noisier states.
    log_lengths: Floats
    limits: Floats

    def distance(self, states: Floats) -> Floats:
        """The log of the squared Mahalanobis distance."""
        scaled = (states[:, -1].reshape(len(states), -1) - self.centre) / self.spread
        along = np.einsum("nf,df->nd", scaled, self.directions) ** 2
        off = np.maximum((scaled**2).sum(axis=1) - along.sum(axis=1), 0)
        distance: Floats = np.log1p((np.column_stack([along, off]) / self.variances).sum(axis=1))
        return distance

    def admits(self, distance: Floats, log_lengths: Floats) -> Bools:
        return distance <= np.interp(log_lengths, self.log_lengths, self.limits)
