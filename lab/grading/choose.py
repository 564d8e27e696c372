"""Which grader each prompt gets."""

import re

from proberoute.lab.grading.number import reference_number
from proberoute.lab.grading.text import choice_letter
from proberoute.probes.final_answer import offered_options, words_of

GRADERS = ("exact", "phrase", "number", "math", "choice", "judge")
COMPARE = "comparison"  # the judge, when there is no reference
MAX_PHRASE_WORDS = 4

_LATEX = re.compile(
    r"\\[a-zA-Z]{2}|\^|^\$.+\$$|^[(\[](?=.*\d).*[)\]]$|"
    r"^(?=.*[+*/=-])(?:[\d\s+*/=().-]|(?<![a-z])[a-z](?![a-z]))+$"
)
# A string or a list in code. Words drop its marks, and math-verify would take a list for a set.
_LITERAL = re.compile(r"^'|^[(\[].*['\"]|^\[(?![^,]*,[^,]*$|.*\\)")
_DATE = re.compile(r"\d+([-/])\d+\1\d+|\d{4}-\d{2,4}")


def choose_grader(asked: str, question: str, reference: str | None) -> str:
    """One of GRADERS, or COMPARE. Raises ValueError if the grader asked for cannot work."""
    if asked not in ("auto", *GRADERS):
        raise ValueError(f"there is no grader named {asked!r}; choose from auto, {', '.join(GRADERS)}")
    if reference is None:
        if asked not in ("auto", "judge"):
            raise ValueError(f"the {asked} grader needs a reference; give one, or use the auto grader")
        return COMPARE
    is_number, letter = reference_number(reference) is not None, choice_letter(reference)
    if (asked == "number" and not is_number) or (asked == "choice" and not letter):
        raise ValueError(f'the {asked} grader cannot read the reference "{reference[:60]}"; use another')
    if asked != "auto":
        return asked
    if is_number:
        return "number"
    if letter and (re.fullmatch(r"\(?[A-J][.)]?", reference) or letter in offered_options(question)):
        return "choice"
    if _LITERAL.search(reference):
        return "judge"
    if "\n" not in reference and _LATEX.search(reference) and not _DATE.fullmatch(reference):
        return "math" if len(re.findall(r"(?<!\S)[A-Za-z]{3,}", reference)) <= 1 else "judge"
    short = all(len(one.split()) <= MAX_PHRASE_WORDS and len(one) <= 40 for one in reference.split("|"))
    if not short or not words_of(reference) or re.search(r"[\n{}<>=;]", reference):
        return "judge"
    return "phrase"
