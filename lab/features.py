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
_SCHEMA = "CREATE TABLE IF NOT EXISTS states (hash INTEGER, layer INTEGER, pooled BLOB, UNIQUE (hash, layer))"
_LOOK_UP = "SELECT {} FROM states WHERE hash = ? AND layer = ?"


def cached_states(encoder: Encoder, texts: Sequence[str], layers: Sequence[int] | None = None) -> Floats:
    """Pooled states as (prompts, layers, poolings, width), at `layers` or else at all of the encoder's."""
    keys, wanted = exact_hashes(texts).tolist(), layers or encoder.spec.layers
    with _open_cache(encoder) as cache:
        new = {
            key: text
            for key, text in zip(keys, texts, strict=True)
            if not all(cache.execute(_LOOK_UP.format(1), (key, layer)).fetchone() for layer in wanted)
        }
        _fill(cache, encoder, new)

        def read(key: int) -> Floats:
            blobs = (cache.execute(_LOOK_UP.format("pooled"), (key, layer)).fetchone()[0] for layer in wanted)
            return np.frombuffer(b"".join(blobs), np.float16).reshape(len(wanted), len(POOLINGS), -1)

        try:
            return np.fromiter(map(read, keys), (np.float16, read(keys[0]).shape), len(keys))
        except ValueError as error:
            raise sqlite3.DataError("an entry has the wrong size") from error


def _fill(cache: sqlite3.Connection, encoder: Encoder, texts: dict[int, str]) -> None:
    keys = sorted(texts)  # by hash: a table is often sorted by length, which would mislead the time estimate
    chunks = [keys[start : start + _CHUNK] for start in range(0, len(keys), _CHUNK)]
    console = Console(stderr=True)
    for chunk in track(chunks, f"Encoding {len(keys):,} prompts", console=console, disable=not keys):
        states = encoder.encode([encoder.tokenizer.encode(texts[key]) for key in chunk])
        rows = (
            (key, layer, pooled.tobytes())
            for key, state in zip(chunk, states, strict=True)
            for layer, pooled in zip(encoder.spec.layers, state, strict=True)
        )
        with cache:
            cache.executemany("INSERT OR IGNORE INTO states VALUES (?, ?, ?)", rows)


@contextmanager
def _open_cache(encoder: Encoder) -> Iterator[sqlite3.Connection]:
    folder = Path(os.environ.get("PROBEROUTE_CACHE") or user_cache_path("proberoute"))
    name = exact_hashes([encoder.spec.model_dump_json(exclude={"layers"}) + repr(POOLINGS)]).tobytes().hex()
    path = folder / f"states-{name}{'-vllm' if encoder.server else ''}.sqlite"  # engines round differently
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # states reveal much of their prompts
        with closing(sqlite3.connect(path, timeout=60)) as cache:
            cache.execute(_SCHEMA)
            yield cache
    except (OSError, sqlite3.Error) as error:
        raise EncoderError(
            f"cannot use the feature cache {path}: {error}. "
            "Delete it, or set PROBEROUTE_CACHE to another folder"
        ) from error
