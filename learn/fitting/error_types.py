"""Fit the heads that predict a prompt's error type, and from them what several samples gain over one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from proberoute.learn.examples import MIN_PROMPTS, Examples
from proberoute.learn.fitting.calibration import calibrate
from proberoute.learn.fitting.metrics import mean_auroc
from proberoute.learn.fitting.views import View
from proberoute.probes.error_types import ERROR_TYPES, HELPED, TypeHeads, type_chances
from proberoute.probes.prediction import Floats
from proberoute.probes.probe import TypeCard


@dataclass(frozen=True)
class TypeFit:
    heads: TypeHeads
    held_out: Floats  # (prompts, heads that have types, types)
    cards: dict[str, tuple[TypeCard, ...]]  # by model


def fit_error_types(examples: Examples, views_of: Callable[[Floats, Floats], list[View]]) -> TypeFit | None:
    """Each type is fitted as success is. `views_of` takes the labels and the log lengths."""
    if examples.error_types is None:
        return None
    # A biased sample's types would skew the shares, as its scores would skew accuracy.
    labels = np.where(np.isfinite(examples.fair_score)[..., None], examples.error_types, np.nan)
    typed = np.flatnonzero(np.isfinite(labels[..., 0]).sum(axis=0) >= MIN_PROMPTS)
    if not len(typed):
        return None
    labels = labels[:, typed]
    flat = labels.reshape(len(labels), -1)
    lengths = np.ones(flat.shape)  # the trainer fits a length beside each chance; these are thrown away
    view = calibrate(views_of(flat, np.log(lengths)), flat, lengths, examples.folds)
    outputs = slice(flat.shape[1])
    chances = type_chances(view.held_out[:, outputs])

    models = [examples.models[at] for at in typed]
    sampled, bases, gains = [], [], []
    for model, sampling in examples.sampled.items():
        if sampling.of not in models or sampling.of in examples.sampled:
            continue
        at, base = examples.models.index(model), models.index(sampling.of)
        gained = examples.fair_score[:, at] - examples.fair_score[:, typed[base]]
        if (both := np.isfinite(gained)).sum() < MIN_PROMPTS:
            continue
        # All the gain that was measured is laid on the prompts where resampling can help.
        helped = np.isin(ERROR_TYPES, HELPED[sampling.pick])
        gain = gained[both].mean() / (chances[both, base] @ helped).mean()
        sampled.append(at)
        bases.append(base)
        gains.append(helped * np.clip(gain, -1, 1))

    heads = TypeHeads(
        **{name: weights[..., outputs] for name, weights in vars(view.linear).items()},
        heads=typed,
        sampled=np.array(sampled, int),
        bases=np.array(bases, int),
        gains=np.reshape(gains, (-1, len(ERROR_TYPES))),
    )
    return TypeFit(
        heads, chances, {model: _cards(labels[:, at], chances[:, at]) for at, model in enumerate(models)}
    )


def _cards(labels: Floats, chances: Floats) -> tuple[TypeCard, ...]:
    aurocs = (mean_auroc(labels[:, [at]], chances[:, [at]]) for at in range(len(ERROR_TYPES)))
    return tuple(
        TypeCard(name=name, share=float(share), auroc=round(auroc.value, 4) if auroc else None)
        for name, share, auroc in zip(ERROR_TYPES, np.nanmean(labels, axis=0), aurocs, strict=True)
    )
