"""The wording of a prompt, as hashed runs of two to four bytes. It needs no spaces and shrugs off typos."""

import numpy as np

from proberoute.probes.prediction import Floats, Ints
from proberoute.probes.tokens import ends_of

_BITS = 15
BUCKETS = 1 << _BITS
MAX_CHARS = 2048
_MIX = np.uint32(2654435761)
_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)  # a number's size matters, its value does not


def ngrams(text: str) -> tuple[Ints, Floats]:
    """The buckets that `text` fills, and their damped counts scaled to unit length."""
    folded = f" {ends_of(text, MAX_CHARS).lower()} ".encode().translate(_DIGITS_ALIKE)
    runs = codes = np.frombuffer(folded, np.uint8).astype(np.uint32)
    hashes = []
    for offset in (1, 2, 3):
        runs = runs[:-1] * _MIX + codes[offset:]
        hashes.append((runs * _MIX) >> (32 - _BITS))
    buckets, counts = np.unique(np.concatenate(hashes), return_counts=True)
    values = 1 + np.log(counts, dtype=np.float32)
    return buckets.astype(np.int32), values / np.linalg.norm(values)


def log_length(text: str) -> float:
    return float(np.log1p(len(ends_of(text, MAX_CHARS))))
