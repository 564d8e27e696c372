"""Choose the layer, pooling and penalty, from one forward pass and by validation alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_auc_score

from proberoute.lab.fitting.regression import centred, leave_one_out, standardise
from proberoute.probes.encoder import POOLINGS
from proberoute.probes.prediction import Floats
from proberoute.probes.probe import SweepCell

# Each choice of pooling, as a slice of the encoder's.
POOLING_CHOICES = {"all": slice(None)} | {name: slice(at, at + 1) for at, name in enumerate(POOLINGS)}
PENALTIES = (0.3, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)


@dataclass(frozen=True)
class Trial:
    cell: SweepCell
    errors: Floats  # (prompts,): the squared error of predicted success
    length_penalty: float


def try_layer(layer: int, states: Floats, score: Floats, log_tokens: Floats) -> list[Trial]:
    """One trial for each pooling of a layer's states, at its best penalty."""
    trials = []
    targets = np.hstack([score, log_tokens])
    for pooling, picked in POOLING_CHOICES.items():
        predictions = leave_one_out(standardise(states[:, picked])[0], targets, PENALTIES)
        squared = (predictions - centred(targets)) ** 2 * np.isfinite(targets)
        errors, length_errors = (half.sum(axis=2) for half in np.split(squared, 2, axis=2))
        best = errors.sum(axis=1).argmin()
        cell = SweepCell(
            layer=layer,
            pooling=pooling,
            penalty=PENALTIES[best],
            r_squared=round(float(1 - errors[best].sum() / max((centred(score) ** 2).sum(), 1e-9)), 4),
            auroc=mean_auroc(score, predictions[best, :, : score.shape[1]]),
        )
        trials.append(Trial(cell, errors[best], PENALTIES[length_errors.sum(axis=1).argmin()]))
    return trials


def first_within_noise(trials: Sequence[Trial]) -> Trial:
    """The first trial within one standard error of the best, comparing them prompt by prompt."""
    best = min(trials, key=lambda trial: trial.errors.sum())
    gaps = ((trial, trial.errors - best.errors) for trial in trials)
    return next(trial for trial, gap in gaps if gap.mean() <= gap.std() / np.sqrt(len(gap)))


def mean_auroc(score: Floats, predictions: Floats) -> float | None:
    """Over the models that are both right and wrong. A score of 0.5 or more is right."""
    aurocs = []
    for scores, predicted in zip(score.T, predictions.T, strict=True):
        labelled = np.isfinite(scores)
        if len(np.unique(right := scores[labelled] >= 0.5)) == 2:
            aurocs.append(roc_auc_score(right, predicted[labelled]))
    return round(float(np.mean(aurocs)), 4) if aurocs else None
