"""Run the encoder over many prompts or answers, once: its output is kept on disk."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
from platformdirs import user_cache_path

from proberoute.learn.progress import Progress, counted, quiet
from proberoute.probes.answers import descriptor
from proberoute.probes.answers.descriptor import Answer, describe
from proberoute.probes.answers.workings import FACTS
from proberoute.probes.encoder import POOLINGS, Encoder
from proberoute.probes.errors import EncoderError
from proberoute.probes.hashing import exact_hashes
from proberoute.probes.prediction import Floats, Ints
from proberoute.probes.skim import Skim

_Item = TypeVar("_Item")
_CHUNK = 128  # prompts encoded between two commits: the most that an interrupted run loses
_SCHEMA = "CREATE TABLE IF NOT EXISTS states (hash INTEGER, layer INTEGER, pooled BLOB, UNIQUE (hash, layer))"
_LOOK_UP = "SELECT {} FROM states WHERE hash = ? AND layer = ?"


def cached_states(
    encoder: Encoder,
    texts: Sequence[str],
    skim: Skim | None,
    layers: Sequence[int] | None = None,
    progress: Progress = quiet,
) -> Floats:
    """Pooled states as (prompts, layers, poolings, width), at `layers` or else at all of the encoder's."""

    def encode(texts: list[str]) -> Iterable[Iterable[tuple[int, Floats]]]:
        return (zip(encoder.spec.layers, each, strict=True) for each in encoder.read(texts, skim))

    wanted = layers or encoder.spec.layers
    keys = exact_hashes(str(encoder.tokens(text, skim)) for text in texts)
    states = _cached(encoder, "prompts", texts, keys, wanted, encode, progress)
    return states.reshape(len(texts), len(wanted), len(POOLINGS), -1)


def cached_descriptors(encoder: Encoder, answers: Sequence[Answer], progress: Progress = quiet) -> Floats:
    """A row for each answer, as `describe` gives it."""

    def encode(answers: list[Answer]) -> Iterable[Iterable[tuple[int, Floats]]]:
        return ([(encoder.spec.depth, row)] for row in describe(encoder, answers))

    # Changing these keys would make every user encode their answers again.
    shown = (f"Answer(prompt={each.prompt!r}, text={each.text!r}, is_whole=True)" for each in answers)
    keys = exact_hashes(f"({descriptor.POOLINGS!r}, {FACTS!r}, {each})" for each in shown)
    return _cached(encoder, "answers", answers, keys, [encoder.spec.depth], encode, progress)


def _cached(
    encoder: Encoder,
    what: str,
    items: Sequence[_Item],
    hashes: Ints,
    layers: Sequence[int],
    encode: Callable[[list[_Item]], Iterable[Iterable[tuple[int, Floats]]]],
    progress: Progress,
) -> Floats:
    """A flat row for each item. `encode` gives each one's features by layer."""
    keys = hashes.tolist()
    with _open_cache(encoder) as cache:
        new = {
            key: item
            for key, item in zip(keys, items, strict=True)
            if not all(cache.execute(_LOOK_UP.format(1), (key, layer)).fetchone() for layer in layers)
        }
        order = sorted(new)  # by hash: a table is often sorted by length, which would mislead the estimate
        chunks = [order[start : start + _CHUNK] for start in range(0, len(order), _CHUNK)]
        for chunk in counted(chunks, f"Encoding {len(new):,} {what}", len(chunks), progress):
            encoded = zip(chunk, encode([new[key] for key in chunk]), strict=True)
            rows = [(key, layer, pooled.tobytes()) for key, each in encoded for layer, pooled in each]
            with cache:
                cache.executemany("INSERT OR IGNORE INTO states VALUES (?, ?, ?)", rows)

        def read(key: int) -> Floats:
            blobs = (cache.execute(_LOOK_UP.format("pooled"), (key, layer)).fetchone()[0] for layer in layers)
            return np.frombuffer(b"".join(blobs), np.float16)

        try:
            return np.fromiter(map(read, keys), (np.float16, read(keys[0]).shape), len(keys))
        except ValueError as error:
            raise sqlite3.DataError("an entry has the wrong size") from error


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
