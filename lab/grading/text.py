"""Graders for words and letters. In a reference, `|` separates answers that are equally right."""

import re
import unicodedata

from proberoute.lab.grading import Grade

YES_OR_NO = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
_DENIAL = re.compile(r"\b(?:not|isn t|wasn t|never) (?:(?:a|an|the|in) )?\S+")
_LETTER = r"[\s*_$:]*(?:\\boxed\{|\\text\{|[Oo]ption |[Cc]hoice )*"
# From the most explicit way of choosing to the least. Bare "A" and "I" are also English words.
_CHOICES = [
    re.compile(pattern)
    for pattern in (
        rf"(?i:answer|choice|option)(?i: is| would be|[*\"]*:){_LETTER}[(\[\"']?"
        r"([A-Z](?!\w|'[a-z])(?<![AI])|[AI](?!\w|'[a-z]| (?!because|since)[a-z])|[a-z](?=[)\]]|\.?\s*$))",
        r"\\boxed\{(?:\\text\{)?\(?([A-Z])\)?\}",
        r"(?<![\w(])\(?([A-Z])\)? is (?:the )?(?:correct|right|best)",
        r"\A\W*([A-Za-z])(?:[.):*\]]+(?:\s|\Z)|[ \t]*(?:\n|\Z))",
        r"(?:\(|\*\*|[Oo]ption )([A-J])\b(?! [a-z]+\*)",
        r"(?<![\w°'.-])([B-H]|[AIJ](?=[.)]|\s*\Z))(?![\w'-])",
    )
]


def without_thinking(answer: str) -> str:
    """Some servers leave a model's reasoning in its answer."""
    return answer.rpartition("</think>")[2]


def grade_exact(answer: str, reference: str) -> Grade:
    """The whole answer is the reference, but for letter case, spacing, quotes and a closing full stop."""
    claim = _trimmed(answer)
    return Grade(float(claim in map(_trimmed, [reference, *reference.split("|")])), claim or None)


def grade_phrase(answer: str, reference: str) -> Grade:
    """The answer holds the reference as whole words, and not only to deny it."""
    words = _words(answer)
    if wanted := YES_OR_NO.get(_words(reference)):
        claim = next((YES_OR_NO[word] for word in words.split() if word in YES_OR_NO), None)
        return Grade(float(claim == wanted), claim)
    affirmed = words if _DENIAL.search(_words(reference)) else _DENIAL.sub(" ", words)
    right = mentions(affirmed, reference)
    return Grade(float(right or grade_exact(answer, reference).score), words or None)


def phrase_among_other_words(answer: str, reference: str) -> bool:
    return grade_phrase(answer, reference).score > grade_exact(answer, reference).score


def mentions(text: str, reference: str) -> bool:
    words = f" {_words(text)} "
    return any(f" {phrase} " in words for phrase in map(_words, reference.split("|")) if phrase)


def grade_choice(answer: str, reference: str) -> Grade:
    """The option that the answer settles on is the reference's letter."""
    found = next(filter(None, (pattern.findall(answer.strip()) for pattern in _CHOICES)), None)
    claim = found[-1].upper() if found else None
    return Grade(float(claim is not None and claim == choice_letter(reference)), claim)


def choice_letter(reference: str) -> str | None:
    letter = re.fullmatch(r"\(?([A-Za-z])(?:[.)](?:\s.*)?)?", reference.strip())
    return letter[1].upper() if letter else None


def _trimmed(text: str) -> str:
    return (
        " ".join(unicodedata.normalize("NFKC", text).casefold().split()).strip("\"'`*“” ").rstrip(".!\"'`*”")
    )


def _words(text: str) -> str:
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()
    # Chinese, Japanese and Thai have no spaces, so each character stands as a word. C++ is not C.
    unspaced = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
    return " ".join(re.findall(rf"[{unspaced}]|\d+(?:[.,]\d+)+|[^\W_{unspaced}]+(?:\+\+|#)?", plain))
