"""A seeded generator of short prompts with checkable answers, to train the embedded models' probe."""

from typing import NamedTuple


class Question(NamedTuple):
    prompt: str
    reference: str
    task: str
    subject: str  # shared by every wording of one fact or sum, which must stay on one side of a split
    grader: str
