"""Choose the layer, pooling and penalty, from one forward pass and by validation alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from proberoute.learn.fitting.metrics import mean_auroc
from proberoute.learn.fitting.regression import centred, leave_one_out, standardise
from proberoute.probes.encoder import POOLINGS
from proberoute.probes.prediction import Floats
from proberoute.probes.probe import SweepCell

# Each choice of pooling, as a slice of the encoder's.
POOLING_CHOICES = {"all": slice(None)} | {name: slice(at, at + 1) for at, name in enumerate(POOLINGS)}
PENALTIES = (0.3, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)


@dataclass(frozen=True)
class LayerTrial:
    cell: SweepCell
    errors: Floats  # (prompts,): the squared error of predicted success
    length_penalty: float


def try_layer(layer: int, states: Floats, score: Floats, log_tokens: Floats) -> list[LayerTrial]:
    """One trial for each pooling of a layer's states, at its best penalty."""
    trials = []
    targets = np.hstack([score, log_tokens])
    for pooling, picked in POOLING_CHOICES.items():
        predictions = leave_one_out(standardise(states[:, picked])[0], targets, PENALTIES)
        squared = (predictions - centred(targets)) ** 2 * np.isfinite(targets)
        errors, length_errors = (half.sum(axis=2) for half in np.split(squared, 2, axis=2))
        best = errors.sum(axis=1).argmin()
        # The mean of the other labels is low just when this one is high, so it is kept out of the ranking.
        ranked = predictions[best, :, : score.shape[1]] + centred(score) / (len(score) - 1)
        auroc = mean_auroc(score, ranked)
        cell = SweepCell(
            layer=layer,
            pooling=pooling,
            penalty=PENALTIES[best],
            r_squared=round(float(1 - errors[best].sum() / max((centred(score) ** 2).sum(), 1e-9)), 4),
            auroc=round(auroc.value, 4) if auroc else None,
            auroc_interval=(round(auroc.low, 4), round(auroc.high, 4)) if auroc else None,
        )
        trials.append(LayerTrial(cell, errors[best], PENALTIES[length_errors.sum(axis=1).argmin()]))
    return trials


def first_within_noise(trials: Sequence[LayerTrial]) -> LayerTrial:
    """The first trial within one standard error of the best, comparing them prompt by prompt."""
    best = min(trials, key=lambda trial: trial.errors.sum())
    gaps = ((trial, trial.errors - best.errors) for trial in trials)
    return next(trial for trial, gap in gaps if gap.mean() <= gap.std() / np.sqrt(len(gap)))
