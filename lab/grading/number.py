"""The grader for answers that are one number."""

import re
from fractions import Fraction

from proberoute.lab.grading import Grade
from proberoute.lab.grading.claim import adds_nothing, closing_sentence, stated_claim
from proberoute.probes.final_number import NUMBER, SENTENCE_END, final_number, plain, value_of

_CONCLUDES = re.compile(r"(?i)\W*(?:so|thus|therefore|hence|in total|altogether)\b")
# With one of these, the number that is written may not be the number that is meant.
_ARITHMETIC = re.compile(
    r"(?i)[\^√π!+×/<>≤≥±~\\½¼¾²³]|\d(?:[a-z]|\W?[-–−*])|[-–−] \W?\d|"
    r"\b(?:hundred|thousand|[mb]illion|trillion|dozen|half|third|quarter|minus|negative|squared|root|pi)s?\b"
)
_UNIT_RATIOS = {7, 12, 24, 60, 100, 1000, 3600, 10**6, 10**9}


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
