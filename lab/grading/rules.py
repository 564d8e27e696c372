"""The rules for numbers, letters and words, and which grader each prompt gets.

In a reference, `|` separates answers that are equally right.
"""

import re
from fractions import Fraction

from proberoute.lab.grading import COMPARE, GRADERS, Grade
from proberoute.lab.grading.claim import adds_nothing, closing_sentence, comparable, stated_claim
from proberoute.probes.final_answer import YES_OR_NO, offered_options, words_of
from proberoute.probes.final_number import NUMBER, SENTENCE_END, final_number, plain, value_of

MAX_PHRASE_WORDS = 4

_LATEX = re.compile(
    r"\\[a-zA-Z]{2}|\^|^\$.+\$$|^[(\[](?=.*\d).*[)\]]$|"
    r"^(?=.*[+*/=-])(?:[\d\s+*/=().-]|(?<![a-z])[a-z](?![a-z]))+$"
)
# A string or a list in code. Words drop its marks, and math-verify would take a list for a set.
_LITERAL = re.compile(r"^'|^[(\[].*['\"]|^\[(?![^,]*,[^,]*$|.*\\)")
_DATE = re.compile(r"\d+([-/])\d+\1\d+|\d{4}-\d{2,4}")
_CONCLUDES = re.compile(r"(?i)\W*(?:so|thus|therefore|hence|in total|altogether)\b")
# With one of these, the number that is written may not be the number that is meant.
_ARITHMETIC = re.compile(
    r"(?i)[\^√π!+×/<>≤≥±~\\½¼¾²³]|\d(?:[a-z]|\W?[-–−*])|[-–−] \W?\d|"
    r"\b(?:hundred|thousand|[mb]illion|trillion|dozen|half|third|quarter|minus|negative|squared|root|pi)s?\b"
)
_UNIT_RATIOS = {7, 12, 24, 60, 100, 1000, 3600, 10**6, 10**9}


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


def grade_number(answer: str, reference: str, question: str = "") -> Grade | None:
    if (wanted := reference_number(reference)) is None:
        return None
    claim = stated_claim(answer, question)
    if claim and "####" not in claim and (value := reference_number(claim)) is not None:
        return None if _may_be_the_same(value, wanted) else Grade(float(value == wanted), str(value))

    # Otherwise it must close with a sentence that concludes, and holds one number beside the given ones.
    closing, is_whole = closing_sentence(plain(answer))
    given = {value_of(number) for number in NUMBER.finditer(plain(question))}
    numbers = list(NUMBER.finditer(closing))
    new = numbers if len(numbers) == 1 else [number for number in numbers if value_of(number) not in given]
    if len(new) != 1 or _ARITHMETIC.search(closing) or not (is_whole or claim or _CONCLUDES.match(closing)):
        return None
    value, read = value_of(new[0]), final_number(answer, question)
    if not read or read[0] != value or closing.endswith("?"):
        return None
    if value == wanted:
        words = f"{closing[: new[0].start()]} {closing[new[0].end() :]}"
        return Grade(1.0, str(value)) if adds_nothing(words, _asking_sentence(question)) else None
    if final_number(re.sub(r"\d", "", closing)):  # another number, in words
        return None
    named = {abs(value_of(number)) for number in NUMBER.finditer(plain(answer))}
    return None if abs(wanted) in named or _may_be_the_same(value, wanted) else Grade(0.0, str(value))


def reference_number(reference: str) -> Fraction | None:
    """The value of a reference that is just a number, or a worked solution that ends in `#### number`."""
    text = plain(reference).rpartition("####")[2].strip().lstrip("+").rstrip(" .%$€£")
    if re.fullmatch(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))", text):
        text = text.replace(",", ".")
    number = NUMBER.fullmatch(text)
    return value_of(number) if number else None


def _may_be_the_same(value: Fraction, wanted: Fraction) -> bool:
    """Whether two different numbers could be one amount, rounded or in another unit."""
    if value == wanted:
        return False
    small, large = sorted((abs(value), abs(wanted)))
    is_whole = value.denominator == wanted.denominator == 1
    rounded = large - small <= (large / 100 if is_whole else Fraction(1, 2))
    return rounded or (small > 0 and any(abs(large / small / ratio - 1) < 0.01 for ratio in _UNIT_RATIOS))


def _asking_sentence(question: str) -> str:
    """The rest of a question names other people and things, about which a closing remark may be."""
    asking = question.rpartition("?")[0] or question.strip()
    return SENTENCE_END.split(asking)[-1]
