"""What an answer commits to, where that is beyond doubt."""

import json
import re

from proberoute.probes.final_answer import folded, words_of

_READ_CHARS = 400  # a closing statement is short
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)\s+|\n")
_OPENING = r"\W*(?:(?:so|thus|therefore|hence|finally),? )?"
_DECLARED = re.compile(
    rf"{_OPENING}(?:(?:the |my )?(?:final |correct |right )?(?:answer|choice|option)(?:\**:| is\b:?)"
    r"|(?<=####))(?P<claim>.+)",
    re.IGNORECASE,
)
_ANY_DECLARED = re.compile(r"(?i)\banswer(?:\**:| is\b:?)[\s*$(]{0,9}(?:\\boxed\{)?([\w-]{1,40})")
_BOXED = re.compile(r"(?P<before>.*?)(?:\$+|\\[(\[])?\s*\\boxed\{(?P<claim>.*)\}\s*(?:\$+|\\[)\]])?\.?")
_LINKED = re.compile(r"(?P<before>.*)\b(?:is|are|was|were|it's) (?P<claim>.+)", re.IGNORECASE)
_ONLY_A_LABEL = re.compile(r"(?i)(answer\**(?::| is:?)\**)\s*\n\s*")
# Words that add nothing to a statement, and words that may turn it round even if the question has them.
_NEUTRAL = frozenset(
    """a all altogether an answer are at be final finally for get gets has have he hence her his in is it its
    make makes of on s she so that the their there therefore they thus to total was were will""".split()  # noqa: SIM905
)
_TURNING = re.compile(r"\b(?:not?|never|t|or|if|but|than|least|most|over|under|false|wrong|incorrect)\b")


def answer_field(answer: str) -> str:
    """Of a JSON object with an `answer`, only that: its reasoning may name anything. Otherwise all."""
    try:
        value = json.loads(answer.strip().strip("`").removeprefix("json"), strict=False, parse_float=str)
        field = next(value[key] for key in value if key.lower() in ("answer", "final_answer"))
        return field if isinstance(field, str) else json.dumps(field, ensure_ascii=False)
    except (ValueError, TypeError, AttributeError, StopIteration, RecursionError):
        return answer


def stated_claim(answer: str, question: str = "") -> str | None:
    """The X of an answer that is "X" or "It is X", or that closes with "The answer is X" or a boxed X.

    X is all that follows, hedges and second thoughts included, so those never equal a reference.
    """
    if len(set(map(comparable, _ANY_DECLARED.findall(answer)))) > 1:
        return None  # it changed its mind, or lists every option
    closing, is_whole = closing_sentence(answer)
    if (boxed := _BOXED.fullmatch(closing)) and adds_nothing(boxed["before"], question):
        return boxed["claim"]
    if declared := _DECLARED.fullmatch(closing):
        return unwrapped(declared["claim"])
    if not is_whole:
        return None
    linked = _LINKED.fullmatch(closing)
    return unwrapped(linked["claim"] if linked and adds_nothing(linked["before"], question) else closing)


def closing_sentence(answer: str) -> tuple[str, bool]:
    """The last sentence, and whether it is the whole answer."""
    answer = answer.strip()
    *earlier, closing = _SENTENCE_END.split(_ONLY_A_LABEL.sub(r"\1 ", answer[-_READ_CHARS:]))
    if not earlier and len(answer) > _READ_CHARS:
        return "", False
    return closing.strip(), not earlier


def adds_nothing(text: str, question: str) -> bool:
    """Whether these words only repeat the question's, in any inflection."""
    words, asked = words_of(text), {_stem(word) for word in words_of(question[-2000:]).split()}
    return not _TURNING.search(words) and all(
        word in _NEUTRAL or _stem(word) in asked for word in words.split()
    )


def unwrapped(text: str) -> str:
    """Without quotes, emphasis and a closing full stop. Signs stay: O+ is not O-."""
    return text.strip().lstrip("\"'`*“” ").rstrip(".\"'`*” ")


def comparable(text: str) -> str:
    """Equal for texts that differ only in letter case, spacing and wrapping."""
    return unwrapped(re.sub(r"(?<=[^\W\d])!\Z", "", " ".join(folded(text).split())))


def _stem(word: str) -> str:
    return re.sub(r"(?<=\w{3})(?:e?s|ed|ing|e)\Z", "", word)
