"""Run the encoder over many prompts, once: its output is kept on disk."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import track

from proberoute.probes.encoder import POOLINGS, Encoder
from proberoute.probes.errors import EncoderError
from proberoute.probes.hashing import exact_hashes
from proberoute.probes.prediction import Floats

_CHUNK = 128  # prompts encoded between two commits: the most that an interrupted run loses


def cached_states(encoder: Encoder, texts: Sequence[str], layers: Sequence[int] | None = None) -> Floats:
    """Pooled states as (prompts, layers, poolings, width), at `layers` or else at all of the encoder's."""
    keys = exact_hashes(texts).tolist()
    wanted = [encoder.spec.layers.index(layer) for layer in layers or encoder.spec.layers]
    with _open_cache(encoder) as cache:
        _fill(cache, encoder, dict(zip(keys, texts, strict=True)))

        def read(key: int) -> Floats:
            (blob,) = cache.execute("SELECT states FROM prompts WHERE hash = ?", (key,)).fetchone()
            return np.frombuffer(blob, np.float16).reshape(len(encoder.spec.layers), len(POOLINGS), -1)[
                wanted
            ]

        return np.fromiter(map(read, keys), (np.float16, read(keys[0]).shape), len(keys))


def _fill(cache: sqlite3.Connection, encoder: Encoder, texts: dict[int, str]) -> None:
    known = "SELECT 1 FROM prompts WHERE hash = ?"
    new = [key for key in texts if not cache.execute(known, (key,)).fetchone()]
    np.random.default_rng(0).shuffle(new)  # tables are often sorted, which would mislead the time estimate
    chunks = [new[start : start + _CHUNK] for start in range(0, len(new), _CHUNK)]
    console = Console(stderr=True)
    for chunk in track(chunks, f"Encoding {len(new):,} prompts", console=console, disable=not new):
        states = encoder.encode([encoder.tokenizer.encode(texts[key]) for key in chunk])
        with cache:
            rows = zip(chunk, (state.tobytes() for state in states), strict=True)
            cache.executemany("INSERT OR IGNORE INTO prompts VALUES (?, ?)", rows)


@contextmanager
def _open_cache(encoder: Encoder) -> Iterator[sqlite3.Connection]:
    folder = Path(os.environ.get("PROBEROUTE_CACHE") or user_cache_path("proberoute"))
    (name,) = exact_hashes([encoder.spec.model_dump_json() + repr(POOLINGS)])
    path = folder / f"states-{name.tobytes().hex()}.sqlite"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # states reveal much of their prompts
        with closing(sqlite3.connect(path, timeout=60)) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS prompts (hash INTEGER PRIMARY KEY, states BLOB)")
            yield cache
    except (OSError, sqlite3.Error) as error:
        raise EncoderError(
            f"cannot use the feature cache {path}: {error}. Delete it, or set PROBEROUTE_CACHE to another folder"
        ) from error
