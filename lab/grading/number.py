"""The grader for answers that are one number."""

import re
from decimal import Decimal
from fractions import Fraction

from proberoute.lab.grading import Grade

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)%])-)?[$€£]?(?<![\d^])"
    r"(?P<digits>\d{1,3}(?:,\d{3}){1,10}(?!\d)(?:\.\d{1,30})?|\d{1,40}(?:\.\d{1,30})?|(?<![\w.])\.\d{1,30})(?!\d)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,2})\b)?(?:/(?P<over>[1-9]\d{0,20})(?!\d))?"
)
_MARKED = re.compile(
    r"^####(?= *\W{0,2}\d+(?!\d|\. \w))|\\boxed|answer[*\"]*(?: is\b|:)", re.IGNORECASE | re.MULTILINE
)
_SENTENCE_END = re.compile(r"[.!?]\s+|\n")
_LINKING = re.compile(r"\b(?:is|are|be|equals?|equal to|has|have|gets?|gives?(?: us)?)\W+$")
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = dict(zip(f"{_UNITS} {_TENS}".split(), [*range(20), *range(20, 100, 10)], strict=True))
_SPELLED = re.compile(
    rf"\b({'|'.join(_WORDS)})(?:(?<=ty)[- ]({'|'.join(_UNITS.split()[1:10])}))?\b", re.IGNORECASE
)


def grade_number(answer: str, reference: str, question: str = "", *, cut_off: bool = False) -> Grade:
    claim, wanted = final_number(answer, question, cut_off), reference_number(reference)
    if claim is None or wanted is None:
        return Grade(0.0, None)
    if wanted.denominator == 1:
        return Grade(float(claim == wanted), str(claim))
    # Either side may have been rounded, if it kept two decimals and two significant digits.
    right = claim == wanted or any(
        abs(short) * 10**places >= 10 and abs(short - long) * 10**places <= Fraction(1, 2)
        for places in range(2, 16)
        for short, long in ((claim, wanted), (wanted, claim))
        if (short * 10**places).denominator == 1 and (long * 10**places).denominator != 1
    )
    return Grade(float(right), str(claim))


def reference_number(reference: str) -> Fraction | None:
    """The value of a reference that is just a number, or a worked solution that ends in `#### number`."""
    text = _plain(reference).rpartition("####")[2].strip().lstrip("+").rstrip(" .%$€£")
    if re.fullmatch(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))", text):
        text = text.replace(",", ".")
    number = _NUMBER.fullmatch(text)
    return _value(number) if number else None


def final_number(answer: str, question: str, cut_off: bool) -> Fraction | None:
    """The number that an answer marks as its result, or else the one that its last sentence arrives at."""
    text = _plain(answer)
    if not _NUMBER.search(text):
        text = _SPELLED.sub(
            lambda words: str(sum(_WORDS[word.lower()] for word in words.groups() if word)), text
        )
    given = {_value(number) for number in _NUMBER.finditer(_plain(question))}
    for marked in reversed(_MARKED.split(text)[1:]):
        if numbers := _results(_SENTENCE_END.split(marked.lstrip(" \n*:$"))[0]):
            return _value(numbers[0])
    if headline := _NUMBER.fullmatch(text.strip().partition("\n")[0].strip("* ")):
        return _value(headline)
    if cut_off:  # its last sentence is only a step on the way
        return None
    for sentence in reversed(_SENTENCE_END.split(text)):
        if numbers := _results(sentence):
            # "So there are 42 eggs in 7 boxes": a number that the question gave is seldom the result.
            new = [number for number in numbers if _value(number) not in given]
            stated = [n for n in numbers if _LINKING.search(n.string[max(0, n.start() - 20) : n.start()])]
            return _value(numbers[0] if "=" in sentence and not new else (new or stated or numbers)[-1])
    return None


def _results(sentence: str) -> list[re.Match[str]]:
    """A sentence's numbers, leaving out the working before an equals sign."""
    return list(_NUMBER.finditer(sentence.rpartition("=")[2])) or list(_NUMBER.finditer(sentence))


def _plain(text: str) -> str:
    text = re.sub(r"<<[^<>]{0,200}>>", "", text)  # GSM8K's calculator notes
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u202f\u00a0\u2009])(?=\d{3})", ",", text)
    return text.replace("−", "-").replace("\\$", "$").replace("\\%", "%")


def _value(number: re.Match[str]) -> Fraction:
    digits = number["digits"].replace(",", "")
    value = Fraction(Decimal(f"{number['sign'] or ''}{digits}e{number['exponent'] or 0}"))
    return value / int(number["over"]) if number["over"] else value
