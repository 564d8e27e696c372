"""Made-up inputs of any size for benchmarks.commands, with the encoder's output already in the cache."""

import json
import random
import re
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

from proberoute.lab.tables import read_results, write_table
from proberoute.lab.train import training_examples
from proberoute.learn import features
from proberoute.learn.answers import graded_answers
from proberoute.probes.answers.descriptor import describe
from proberoute.probes.encoder import Encoder
from proberoute.probes.prediction import Floats
from proberoute.probes.skim import Skim
from proberoute.store.database import Database
from proberoute.store.reading import find_store
from proberoute.store.schema import captures, requests

_REAL = 48  # prompts and answers that are really encoded. The others get mixtures of their states.
_TASKS = 3


class Inputs:
    """A table's prompts are the first of any larger table's, and are random words."""

    def __init__(self, encoder: Encoder) -> None:
        vocabulary = json.loads((encoder.checkpoint.folder / "tokenizer.json").read_bytes())["model"]["vocab"]
        self._words = sorted(token[1:] for token in vocabulary if re.fullmatch("Ġ[a-z]{3,7}", token))
        self._random = np.random.default_rng(0)

    def texts(self, count: int, seed: int = 0) -> list[str]:
        draw = random.Random(seed)
        return [" ".join(draw.choices(self._words, k=draw.randint(20, 180))) for _ in range(count)]

    def write_prompts(self, path: Path, count: int) -> None:
        write_table(pl.DataFrame({"prompt": self.texts(count), "reference": "4"}), path)

    def write_batch(self, path: Path, count: int) -> None:
        """`batch` has no cache and runs the encoder on each, so these are short."""
        lines = (
            {"custom_id": str(at), "url": "/v1/chat/completions"}
            | {"body": {"model": "auto", "messages": [{"role": "user", "content": text[:60]}]}}
            for at, text in enumerate(self.texts(count))
        )
        path.write_text("\n".join(map(json.dumps, lines)))

    def write_results(self, path: Path, count: int, models: int) -> None:
        """Short prompts are easier, later models better and dearer, and only the first has responses."""
        prompts = pl.DataFrame({"prompt": self.texts(count), "response": self.texts(count, seed=1)})
        table = prompts.with_row_index("id").join(pl.DataFrame({"rank": range(models)}), how="cross")
        rank, noise = table["rank"].to_numpy(), np.random.default_rng(0)
        ease = 1 - table["prompt"].str.len_chars().to_numpy() / 1500 * (1 - 0.8 * rank / models)
        tokens = noise.lognormal(6 - ease, 1).round()
        table = table.with_columns(
            model=pl.format("model-{}", "rank"),
            task=pl.format("task-{}", pl.col("id") % _TASKS),
            response=pl.when(rank=0).then("response"),
            score=(noise.random(len(ease)) < ease).astype(int),
            output_tokens=tokens,
            cost_usd=tokens * (1 + rank) * 1e-6,
            routed_to=pl.lit("model-0"),
        )
        write_table(table.drop("rank"), path)

    def fill_store(self, config: Path, count: int) -> None:
        """Requests that were all captured and scored."""
        now, texts = time.time(), self.texts(count, seed=2)
        request = {"time": now, "client": "", "status": 200, "endpoint": "chat", "capture_probability": 1}
        request |= {"backend": "model-0", "decided_backend": "model-0", "reference": "model-1"}
        request |= {"reason": "routed", "decided_reason": "routed", "cost_usd": 1, "reference_cost_usd": 2}
        capture = {"time": now, "expires": now + 86_400, "answer": "", "params": {}, "needs": []}
        with closing(Database(find_store(config))) as store, store.transaction() as connection:
            connection.execute(
                requests.insert(), [request | {"id": f"r{at}", "score": at % 2} for at in range(count)]
            )
            connection.execute(
                captures.insert(),
                [
                    capture
                    | {"request_id": f"r{at}", "prompt": text}
                    | {"messages": [{"role": "user", "content": text}]}
                    for at, text in enumerate(texts)
                ],
            )

    def cache_prompts(self, encoder: Encoder, count: int) -> None:
        texts = self.texts(count)
        skim = Skim.of([encoder.tokens(text) for text in texts[:3000]])
        real = encoder.read(self.texts(_REAL), skim)
        with patch.object(encoder, "encode", lambda prompts: self._mixtures(real, prompts)):
            features.cached_states(encoder, texts, skim, encoder.spec.layers[-1:])

    def cache_answers(self, encoder: Encoder, results: Path) -> None:
        table = read_results(results, responses=True)
        answers = graded_answers(training_examples(table))[0].answers
        real = describe(encoder, answers[:_REAL])
        with patch.object(features, "describe", lambda _, some: self._mixtures(real, some)):
            features.cached_descriptors(encoder, answers)

    def _mixtures(self, real: Floats, items: Sequence[object]) -> Floats:
        shares = self._random.dirichlet(np.full(len(real), 0.1), len(items)).astype(np.float32)
        return np.tensordot(shares, real.astype(np.float32), 1).astype(np.float16)
