"""Feature extraction against the encoder's peak, and `proberoute train` on 10,000 and 100,000 prompts.

python -m benchmarks.training
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.decision import new_prompt
from benchmarks.public_sets import default_encoder, print_row
from proberoute.lab.features import cached_states
from proberoute.probes.encoder import Encoder

MODELS = 5
SAMPLE = 512


class Replay:
    """Stands in for the engine while the cache is filled, which would take an hour: it mixes real states."""

    def __init__(self, real: list[np.ndarray]) -> None:
        self._real = [states[:, -12:] for states in real]

    def run(self, batch: list[list[int]]) -> list[np.ndarray]:
        return [sum(random.sample(self._real, 3)) for _ in batch]


def prompts(count: int) -> list[str]:
    return [new_prompt(random.randint(20, 180)) for _ in range(count)]


def extraction(encoder: Encoder) -> list[np.ndarray]:
    """Prints the share of the peak, and returns the states that were computed on the way."""
    peak_s = extraction_s = 0.0
    encoder.encode([[100]])
    for _ in range(2):
        texts = prompts(SAMPLE // 2)
        ids = [
            [*encoder.spec.opening, *encoder.tokenizer.encode(text), *encoder.spec.closing] for text in texts
        ]
        start = time.perf_counter()
        states = encoder.engine.run(ids)
        middle = time.perf_counter()
        cached_states(encoder, texts)
        peak_s, extraction_s = peak_s + middle - start, extraction_s + time.perf_counter() - middle
    rate, share = SAMPLE / extraction_s, peak_s / extraction_s
    print(f"Extraction: {rate:.0f} prompts a second, {share:.0%} of the bare engine.")
    return states


def train(folder: Path, encoder: Encoder, count: int) -> None:
    texts, generator = prompts(count), np.random.default_rng(0)
    cached_states(encoder, texts)
    ease = np.repeat([1 - len(text) / 1500 for text in texts], MODELS)
    table = {
        "id": np.arange(count).repeat(MODELS),
        "prompt": [text for text in texts for _ in range(MODELS)],
        "model": [f"model-{at}" for at in range(MODELS)] * count,
        "score": (generator.random(len(ease)) < ease).astype(int),
        "output_tokens": generator.lognormal(6 - ease, 1).round(),
    }
    pl.DataFrame(table).write_parquet(folder / "results.parquet")
    # A child's peak memory starts at its parent's size, so a small process stands between.
    meter = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, capture_output=True); "
    )
    meter += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    command = [
        sys.executable,
        "-m",
        "proberoute",
        "train",
        folder / "results.parquet",
        "--out",
        folder / "probe",
    ]
    start = time.perf_counter()
    peak_kb = int(subprocess.check_output([sys.executable, "-c", meter, *command]))
    print_row(f"{count:,}", f"{time.perf_counter() - start:.0f}", f"{peak_kb * 1024 / 1e9:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["PROBEROUTE_CACHE"]:
        encoder = default_encoder()
        encoder.engine = Replay(extraction(encoder))
        print_row("prompts, 5 models", "seconds with cached features", "peak GB", heading=True)
        for count in (1000, 10_000, 100_000):
            train(Path(os.environ["PROBEROUTE_CACHE"]), encoder, count)
