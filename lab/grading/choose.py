"""Which grader each prompt gets."""

import re

from proberoute.lab.grading.number import reference_number
from proberoute.lab.grading.text import choice_letter

GRADERS = ("exact", "phrase", "number", "math", "choice", "judge")
MAX_PHRASE_WORDS = 4

_LATEX = re.compile(
    r"\\[a-zA-Z]{2}|\^|^\$.+\$$|^[(\[].*\d.*[)\]]$|^(?=.*[+*/=-])(?:[\d\s+*/=().-]|(?<![a-z])[a-z](?![a-z]))+$"
)
_DATE = re.compile(r"\d+([-/])\d+\1\d+|\d{4}-\d{2,4}")


def choose_grader(asked: str, question: str, reference: str | None) -> str:
    """One of GRADERS, or "compare" for a judge with no reference. ValueError if `asked` cannot work."""
    if asked not in ("auto", *GRADERS):
        raise ValueError(f"there is no grader named {asked!r}; choose from auto, {', '.join(GRADERS)}")
    if reference is None:
        if asked not in ("auto", "judge"):
            raise ValueError(f"the {asked} grader needs a reference; give one, or use the auto grader")
        return "compare"
    is_number, letter = reference_number(reference) is not None, choice_letter(reference)
    if (asked == "number" and not is_number) or (asked == "choice" and not letter):
        raise ValueError(f'the {asked} grader cannot read the reference "{reference[:60]}"; use another')
    if asked != "auto":
        return asked
    if is_number:
        return "number"
    if letter and _offers_options(question, letter):
        return "choice"
    if "\n" not in reference and _LATEX.search(reference) and not _DATE.fullmatch(reference):
        return "math" if len(re.findall(r"(?<!\S)[A-Za-z]{3,}", reference)) <= 1 else "judge"
    short = all(len(one.split()) <= MAX_PHRASE_WORDS and len(one) <= 40 for one in reference.split("|"))
    return "phrase" if short and not re.search(r"[\n{}<>=;]", reference) else "judge"


def _offers_options(question: str, letter: str) -> bool:
    labels = {label.upper() for label in re.findall(r"(?<![\w'])([A-Za-z])[.):](?:\s|\}|\$)", question)}
    return {"A", "B", letter} <= labels
