"""Tell whether a prompt is like those that a probe learned from. Heads transfer badly to other tasks."""

from dataclasses import dataclass

import numpy as np

from proberoute.probes.prediction import Bools, Floats


@dataclass(frozen=True)
class Familiarity:
    """Three distances from the training prompts, in the deepest layer's states.

    A Gaussian over the last token sees a new kind of task. One over the mean sees a new subject or
    language. The nearest cluster sees what lies between two familiar kinds, which no Gaussian can.
    """

    centre: Floats  # (poolings * width,)
    spread: Floats
    directions: Floats  # (directions, features), over that many features from the end. Format 1: over all
    variances: Floats  # along each direction, then off them all
    mean_directions: Floats  # (directions, width)
    mean_variances: Floats
    clusters: Floats  # (clusters, width), of unit length
    weights: Floats  # of the three distances
    # The greatest familiar distance at some lengths: a short prompt's states are noisier.
    log_lengths: Floats
    limits: Floats

    def distances(self, states: Floats) -> Floats:
        scaled = (states[:, -1].reshape(len(states), -1) - self.centre) / self.spread
        mean = scaled[:, : states.shape[-1]]
        nearness = np.einsum("nw,cw->nc", unit_rows(mean), self.clusters).max(axis=1)
        task = _log_mahalanobis(scaled[:, -self.directions.shape[1] :], self.directions, self.variances)
        return np.column_stack(
            [task, _log_mahalanobis(mean, self.mean_directions, self.mean_variances), -nearness]
        )

    def admits(self, distances: Floats, log_lengths: Floats) -> Bools:
        admitted: Bools = distances @ self.weights <= np.interp(log_lengths, self.log_lengths, self.limits)
        return admitted


def unit_rows(rows: Floats) -> Floats:
    units: Floats = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9)
    return units


def _log_mahalanobis(rows: Floats, directions: Floats, variances: Floats) -> Floats:
    along = np.einsum("nf,df->nd", rows, directions) ** 2
    off = np.maximum((rows**2).sum(axis=1) - along.sum(axis=1), 0)
    distance: Floats = np.log1p((np.column_stack([along, off]) / variances).sum(axis=1))
    return distance
