"""Tell a problem's premises from a document. scripts/build_problem_detector.py fits the weights."""

from functools import cache

import numpy as np

from proberoute.probes.ngrams import ngrams
from proberoute.probes.prediction import Floats
from proberoute.probes.shipped import PROBLEM_DETECTOR

_LEAST_LOG_ODDS = 1.2  # above even, since most text that is marked as a document is one
_FEWEST_BYTES = 30  # a few words are too few to judge
_MAX_PARAGRAPHS = 300
_RUN_BYTES, _QUESTION_CHARS = 5, 80


def states_a_problem(text: str, asked: str) -> bool:
    """Whether the text as a whole does, or the paragraph that the question is about.

    If any paragraph could, a long enough document would always seem to.
    """
    question = asked[-_QUESTION_CHARS:].lower().encode(errors="replace")
    runs = {question[at : at + _RUN_BYTES] for at in range(len(question) - _RUN_BYTES + 1)}

    def overlap(paragraph: str) -> int:
        return sum(map(paragraph.lower().encode(errors="replace").__contains__, runs))

    closest = max(text.split("\n\n", _MAX_PARAGRAPHS), key=overlap)
    return _is_a_problem(text) or (overlap(closest) > 1 and _is_a_problem(closest))


def _is_a_problem(text: str) -> bool:
    if len(text[:_FEWEST_BYTES].encode(errors="replace")) < _FEWEST_BYTES:
        return False
    buckets, values = ngrams(text)
    return bool((values * _weights()[buckets]).sum() + _weights()[-1] > _LEAST_LOG_ODDS)


@cache
def _weights() -> Floats:
    """One for each bucket of n-grams, and then the bias."""
    weights: Floats = np.load(PROBLEM_DETECTOR)
    return weights
