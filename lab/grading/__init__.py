"""Graders: an answer and its reference in, a score out."""

from typing import NamedTuple


class Grade(NamedTuple):
    score: float
    vote: str | None  # the answer's final claim, for majority voting; None when it makes none


class Ungraded(Exception):
    """The grader failed. That leaves a missing label, never a wrong answer."""
