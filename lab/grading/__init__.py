"""Graders: an answer and its reference in, a score out.

A rule gives a score only where it is beyond doubt. Otherwise it gives None, and the judge is asked.
"""

from typing import NamedTuple

GRADERS = ("exact", "phrase", "number", "math", "choice", "judge")
COMPARE = "comparison"  # the judge, when there is no reference


class Grade(NamedTuple):
    score: float
    vote: str | None  # the answer's final claim, for majority voting; None when it makes none


class Ungraded(Exception):
    """The grader failed. That leaves a missing label, never a wrong answer."""
