"""The quiz's own grader, for `collect --grader`. The embedded models are too small to judge what a rule
doubts, so this one always decides: by the final number, or by whether the right phrase is named."""

from typing import Any

from proberoute.lab.grading.rules import reference_number
from proberoute.probes.final_answer import words_of
from proberoute.probes.final_number import final_number

GRADER = f"{__file__}:grade"


def grade(answer: str, row: dict[str, Any]) -> bool:
    if row["grader"] != "number":
        return mentions(answer, row["reference"])
    found = final_number(answer, row["prompt"])
    return found is not None and found[0] == reference_number(row["reference"])


def mentions(text: str, reference: str) -> bool:
    words = f" {words_of(text)} "
    return any(f" {phrase} " in words for phrase in map(words_of, reference.split("|")) if phrase)
