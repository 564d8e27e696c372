"""Graders for words and letters. In a reference, `|` separates answers that are equally right."""

import re

from proberoute.lab.grading import Grade
from proberoute.lab.grading.claim import comparable, stated_claim
from proberoute.probes.final_answer import YES_OR_NO


def grade_exact(answer: str, reference: str) -> Grade:
    """The whole answer is the reference, but for letter case, spacing, quotes and a closing full stop."""
    claim = comparable(answer)
    return Grade(float(claim in _accepted(reference)), claim or None)


def grade_phrase(answer: str, reference: str, question: str = "") -> Grade | None:
    """Another phrase may be a synonym, so only the opposite of yes or no is surely wrong."""
    if (whole := grade_exact(answer, reference)).score:
        return whole
    claim = comparable(stated_claim(answer, question) or "")
    if claim and claim in _accepted(reference):
        return Grade(1.0, claim)
    if claim in YES_OR_NO and (wanted := YES_OR_NO.get(comparable(reference))):
        return Grade(float(YES_OR_NO[claim] == wanted), YES_OR_NO[claim])
    return None


def grade_choice(answer: str, reference: str, question: str = "") -> Grade | None:
    """The claim is a letter alone, or one whole option as the question gave it."""
    bare = re.fullmatch(r"\(?[A-Za-z][.)] [^\n]{1,400}", answer.strip())
    claim = bare[0] if bare else stated_claim(answer, question) or ""
    option = re.fullmatch(r"(?i)(?:option |\\text\{)?[(\[]?([a-z])(?:[)\]]?\}?|[.):] (.+))", claim)
    if not option or (option[2] and comparable(option[2]) not in _texts_of(option[1], question, reference)):
        return None
    letter = option[1].upper()
    return Grade(float(letter == choice_letter(reference)), letter)


def choice_letter(reference: str) -> str | None:
    letter = re.fullmatch(r"\(?([A-Za-z])(?:[.)](?:\s.*)?)?", reference.strip())
    return letter[1].upper() if letter else None


def _texts_of(letter: str, question: str, reference: str) -> set[str]:
    options = re.findall(rf"(?im)^\(?{letter}[.):] (.+)$", f"{question}\n{reference}")
    return set(map(comparable, options))


def _accepted(reference: str) -> set[str]:
    return set(map(comparable, [reference, *reference.split("|")]))
