"""Know a prompt again without keeping its text."""

import hashlib
from collections.abc import Iterable

import numpy as np

from proberoute.probes.prediction import Bools, Ints


def prompt_hashes(texts: Iterable[str]) -> Ints:
    """64 bits for each text. Texts that differ only in white space or letter case are the same prompt."""
    return exact_hashes(" ".join(text.casefold().split()) for text in texts)


def find_prompts(known: Ints, hashes: Ints) -> tuple[Ints, Bools]:
    """Each hash's place among sorted ones, and whether it is there at all."""
    places = np.searchsorted(known, hashes).clip(max=len(known) - 1)
    return places, known[places] == hashes


def exact_hashes(texts: Iterable[str]) -> Ints:
    digests = (hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), dtype="<i8")
