"""Made-up traffic whose truth is known, in a real store. Only the encoder is replaced: states are drawn."""

import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import polars as pl
from sqlalchemy import Connection

from proberoute.lab.tables import read_results
from proberoute.lab.tables.writing import write_table
from proberoute.lab.train import training_examples
from proberoute.learn import fit
from proberoute.learn.fit import fit_probe
from proberoute.probes.encoder import POOLINGS, Encoder
from proberoute.probes.heads import sigmoid
from proberoute.probes.prediction import Floats
from proberoute.probes.probe import Probe
from proberoute.probes.spec import EncoderSpec
from proberoute.router.policies import PolicyConfig
from proberoute.router.prices import Price
from proberoute.router.router import Offer, Router
from proberoute.store.schema import captures, requests, spot_checks

MODELS = ("cheap", "strong")
LIMIT = 0.02
# The chance that someone scores a wrong answer, and a right one.
HABITS = {"mostly praise": (0.1, 0.4), "mostly complaints": (0.5, 0.1), "at random": (0.3, 0.3)}

_OFFERS = [Offer("cheap", Price(input=1, output=1)), Offer("strong", Price(input=10, output=10))]
_SPEC = EncoderSpec(model="drawn", revision="", layers=(1,), token_budget=256, opening=(0,), closing=())
_WIDTH, _FUTURE = 48, 4000
_CAPTURE_RATE, _JUDGE_ERRS = 0.5, 0.05


class World:
    """The first prompts are the traffic, and the rest the future on which a probe is measured."""

    def __init__(self, seed: int, traffic: int) -> None:
        self.random, self.traffic = np.random.default_rng(seed), traffic
        self.states = self.random.normal(size=(traffic + _FUTURE, 1, len(POOLINGS), _WIDTH))
        direction = self.random.normal(size=self.states[0].size)
        self.hardness = self.states.reshape(len(self.states), -1) @ direction / np.linalg.norm(direction)
        # Like a real encoder's, the states share a few strong directions, of which difficulty is one.
        self.states += (
            2
            * self.hardness[:, None, None, None]
            * direction.reshape(self.states.shape[1:])
            / np.linalg.norm(direction)
        )
        # The cheap model keeps up on easy prompts and falls away on hard ones.
        strong = 2 - 0.6 * self.hardness
        self.truth = sigmoid(np.column_stack([strong - 0.1 - 2 * np.maximum(self.hardness, 0), strong]))
        self.right = (self.random.random(self.truth.shape) < self.truth).astype(float)

    def serve(self, connection: Connection, habit: str) -> None:
        """An older router sends what looks easy to the cheap model. Some of it is scored, or spot-checked."""
        random, now = self.random, time.time()
        chosen = (self.hardness + random.normal(0, 0.5, len(self.hardness)) > 0).astype(int)
        rows: list[list[dict[str, Any]]] = [[], [], []]
        for at in np.flatnonzero(random.random(self.traffic) < _CAPTURE_RATE).tolist():
            backend, right, text = MODELS[chosen[at]], self.right[at, chosen[at]], f"prompt {at}"
            rows[0].append(
                {"id": str(at), "time": now, "client": "", "status": 200, "endpoint": "chat"}
                | {"backend": backend, "decided_backend": backend, "decided_reason": "routed"}
                | {"capture_probability": _CAPTURE_RATE}
                | {"score": right if random.random() < HABITS[habit][int(right)] else None}
            )
            rows[1].append(
                {"request_id": str(at), "time": now, "expires": now + 3600, "prompt": text, "answer": ""}
                | {"messages": [{"role": "user", "content": text}], "params": {}, "needs": []}
            )
            probability = 0.4 if at % 2 else 0.1
            if backend == "cheap" and random.random() < probability:
                judged = np.abs(self.right[at] - (random.random(2) < _JUDGE_ERRS))
                rows[2].append(
                    {"request_id": str(at), "time": now, "evidence": "", "result": "judged", "cost_usd": 0}
                    | {"backend": "cheap", "reference": "strong", "probability": probability}
                    | {"score": judged[0], "reference_score": judged[1]}
                )
        for table, values in zip((requests, captures, spot_checks), rows, strict=True):
            connection.execute(table.insert(), values)

    def collect(self, prompts: pl.DataFrame) -> pl.DataFrame:
        right = self.right[prompts["id"].cast(int).to_numpy()]
        return pl.concat(
            prompts.with_columns(model=pl.lit(model), score=right[:, at]) for at, model in enumerate(MODELS)
        )

    def train(self, table: pl.DataFrame, path: Path) -> Probe:
        write_table(table, path)
        encoder = SimpleNamespace(
            spec=_SPEC,
            engine=SimpleNamespace(exact_weights=True),
            known_states=lambda: self.states[0],
            server=None,
            tokenizer=SimpleNamespace(encode=lambda _: [], budget=1),
        )
        with patch.object(fit, "cached_states", lambda _, texts, *__, **___: self._states_of(texts)):
            return fit_probe(training_examples(read_results(path, MODELS)), cast(Encoder, encoder))

    def measure(self, probe: Probe) -> dict[str, float]:
        """What a gateway with this probe would really do, and how hopeful the cheap head is."""
        texts = [f"prompt {at}" for at in range(self.traffic, len(self.truth))]
        router, truth = (
            Router(probe, _OFFERS, "strong", PolicyConfig(max_quality_loss=LIMIT)),
            self.truth[self.traffic :],
        )
        forecast = router.forecast(probe.predict_from_states(self._states_of(texts), texts))
        is_cheap, is_hard = router.decide(forecast) == 0, self.hardness[self.traffic :] > 0
        hope = forecast.p_success[:, 0] - truth[:, 0]
        return {
            "loss": float(np.mean(is_cheap * (truth[:, 1] - truth[:, 0]))),
            "saving": float(0.9 * is_cheap.mean()),
            "hope": float(hope.mean()),
            "hope_on_hard": float(hope[is_hard].mean()),
            "error": float(np.abs(forecast.p_success - truth).mean()),
        }

    def _states_of(self, texts: Sequence[str]) -> Floats:
        return self.states[[int(text.split()[1]) for text in texts]]
