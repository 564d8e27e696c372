"""A probe's predictions for the prompts of a table."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from proberoute.lab.features import cached_states
from proberoute.lab.tables import Prompts
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.prediction import Bools, Prediction
from proberoute.probes.probe import Probe

_CHUNK = 2048


def predict(probe: Probe, texts: Sequence[str]) -> Prediction:
    """What the gateway would predict."""
    states = cached_states(probe.encoder, texts)
    chunks = (slice(start, start + _CHUNK) for start in range(0, len(texts), _CHUNK))
    parts = [vars(probe.predict_from_states(states[chunk], texts[chunk])).values() for chunk in chunks]
    return Prediction(*map(np.concatenate, zip(*parts, strict=True)))


def predict_unseen(probe: Probe, texts: Sequence[str]) -> tuple[Prediction, Bools]:
    """Predictions that never rest on a prompt's own label, and which prompts the probe was trained on.

    Those get the prediction that was made for them while their fold was left out.
    """
    hashes, held_out = prompt_hashes(texts), probe.held_out
    rows = np.searchsorted(held_out.hashes, hashes).clip(max=len(held_out.hashes) - 1)
    trained_on = held_out.hashes[rows] == hashes
    prediction = held_out.prediction.take(rows)
    if new := np.flatnonzero(~trained_on).tolist():
        for name, values in vars(predict(probe, [texts[row] for row in new])).items():
            getattr(prediction, name)[new] = values
    return prediction, trained_on


def prediction_table(probe: Probe, prompts: Prompts) -> pl.DataFrame:
    """A row for each prompt and head."""
    prediction = predict(probe, prompts.texts)
    return pl.DataFrame(
        {
            "id": [each for each in prompts.ids for _ in probe.heads],
            "model": probe.heads * len(prompts),
            "p_success": prediction.p_success.ravel(),
            "output_tokens": prediction.output_tokens.ravel(),
            "familiar": prediction.familiar.repeat(len(probe.heads)),
        }
    )
