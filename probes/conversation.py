"""Turn a conversation, in any of the three APIs' shapes, into a text and instructions for a probe."""

import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from proberoute.probes.asking import leans_on_context
from proberoute.probes.prediction import Floats
from proberoute.probes.quoting import (
    MAX_TURN_CHARS,
    is_question,
    points_at_a_task,
    without_agent_text,
    without_documents,
)
from proberoute.probes.tokens import ends_of

Messages = Sequence[Mapping[str, Any]]

_MEDIA_PARTS = (
    "base64",
    "image_url",
    "input_image",
    "image",
    "input_audio",
    "audio_url",
    "video_url",
    "file",
    "input_file",
    "computer_screenshot",
    "image_generation_call",
)
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_TOKENS_A_MEDIUM = 1000
_TURNS_OF_CONTEXT = 20
_MAX_MESSAGES = 5000  # read back from the newest
_MAX_INSTRUCTION_CHARS = 200_000  # of more, the start and the end are read
_INSTRUCTING_ROLES = ("system", "developer")
_SIZED_AT_ONCE = 2**20  # characters: one call on more would keep every other thread waiting
# A tool's result sent as a user's turn, except from the tools that ask the person.
_TOOL_RESULT = re.compile(r"\[(?!attempt_completion|ask_)(\w{1,40})( for [^\n]{0,300})?\] Result:\s{0,4}")
# Strings that a backend does not bill as text.
_UNBILLED = frozenset(
    {"role", "type", "signature", "thought_signature", "encrypted_content", "cache_control"}
)
_DIGITS_AND_MARKS = (string.digits + string.punctuation).encode()


class _TooMuchToRead(Exception):
    pass


def scoring_text(messages: Messages) -> str:
    """The newest thing that a person asked, after what it refers to.

    "" when there is no text, or too much to tell what is asked. Such a request goes to the reference.
    """
    try:
        return _request_with_context(_spoken_turns_backward(messages))
    except _TooMuchToRead:
        return ""


def instructions_of(messages: Messages, tools: Any = None) -> str:
    """The system and developer turns, then a line for each tool. All three APIs give the same text."""
    turns = [message_text(each) for each in messages if each.get("role") in _INSTRUCTING_ROLES]
    lines = sorted(map(_tool_line, tools[:_MAX_MESSAGES])) if isinstance(tools, list) else []
    return ends_of("\n".join(filter(None, turns + lines)), _MAX_INSTRUCTION_CHARS)


def _tool_line(tool: Any) -> str:
    """Such as "get_weather(city, unit): Look up the weather"."""
    tool = _object(tool)
    tool = _object(tool.get("function") or tool.get("custom")) or tool
    fields = _object(_object(tool.get("parameters") or tool.get("input_schema")).get("properties"))
    # Parquet gives every tool every field that any tool has, as a null.
    names = sorted(name for name, field in fields.items() if field is not None)
    name, description = (
        each if isinstance(each, str) else "" for each in map(tool.get, ("name", "description"))
    )
    return f"{name}({', '.join(names)}): {description}"


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _request_with_context(turns: Iterator[tuple[str, str]]) -> str:
    chain = [next((text for role, text in turns if role == "user"), "")]  # newest first
    plan = ""
    for role, text in turns:
        if role == "assistant":
            plan = plan or text
        elif len(chain) < _TURNS_OF_CONTEXT and leans_on_context(chain[-1], is_question(plan)):
            chain += [plan, text]
            plan = ""
        else:
            break
    else:
        if plan and leans_on_context(chain[-1], after_question=False):
            chain.append(plan)
    return "\n\n".join(text for text in reversed(chain) if text)


def message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else []
    texts = (
        part.get("text") if isinstance(part, dict) and part.get("type") in _TEXT_PARTS else part
        for part in parts
    )
    return "\n".join(text for text in texts if isinstance(text, str))


def person_text(message: Mapping[str, Any]) -> str:
    """What a person wrote in this message: "" for any other role, a tool's result or an agent's reminder."""
    text = without_agent_text(message_text(message)) if message.get("role") == "user" else ""
    return "" if text.isspace() else text


def estimate_tokens(messages: Messages) -> int:
    """About how many input tokens a backend will bill, without running a tokenizer."""
    return sum(4 + _billed_size(message, _bytes) // 4 for message in messages)


def text_tokens(texts: Iterable[str]) -> Floats:
    """The same for each text, sent as one message."""
    return np.array([4 + _bytes(text) // 4 for text in texts], float)


def most_tokens(messages: Messages) -> int:
    """A high estimate. Tables of numbers, and scripts that a tokenizer knows badly, take many more."""
    return sum(4 + _billed_size(message, _bytes_by_density) // 4 for message in messages)


def fewest_tokens(messages: Messages) -> int:
    """A low estimate. A large vocabulary takes Russian or Hindi in words, not in bytes."""
    return sum(_billed_size(message, len) // 6 for message in messages)


def _spoken_turns_backward(messages: Messages) -> Iterator[tuple[str, str]]:
    """User messages in a row are one turn: the model answers them all, so the last cannot hide the others."""
    unanswered: list[Mapping[str, Any]] = []  # newest first
    unread_chars = MAX_TURN_CHARS
    for message in islice(reversed(messages), _MAX_MESSAGES):
        if (role := message.get("role")) == "user":
            if (unread_chars := unread_chars - len(message_text(message))) < 0:
                raise _TooMuchToRead
            unanswered.append(message)
        elif role not in _INSTRUCTING_ROLES:
            said = message_text(message)[-MAX_TURN_CHARS:] if role == "assistant" else ""
            if asked := _asked_in(unanswered[::-1], said):
                yield "user", asked
            unanswered = []
            if said:
                yield "assistant", said
    if len(messages) > _MAX_MESSAGES:
        raise _TooMuchToRead
    if asked := _asked_in(unanswered[::-1], None):
        yield "user", asked


def _asked_in(turn: Messages, said_before: str | None) -> str:
    """`said_before` is what the assistant last said, or None if this turn opens the conversation."""
    texts = []
    for message in turn:
        text = person_text(message)
        if (result := _TOOL_RESULT.match(text)) and f"<{result[1]}" in (said_before or ""):
            continue  # only a tool that was called has a result
        if result and not result[2]:
            text = text[result.end() :]
        if said_before is None and points_at_a_task(text):  # it can only mean what was left out
            text = message_text(message)
        texts.append(text)
    return without_documents("\n\n".join(filter(None, texts)))


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _bytes_by_density(text: str) -> int:
    """Four for each token: a digit or a mark is one, and so is each further byte of a character."""
    data = text.encode(errors="replace")
    plain = len(data.translate(None, _DIGITS_AND_MARKS))
    return len(text) + 3 * (len(data) - plain) + 4 * (len(data) - len(text))


def _billed_size(value: Any, size: Callable[[str], int]) -> int:
    if isinstance(value, str):
        if len(value) <= _SIZED_AT_ONCE:
            return size(value)
        return sum(size(value[at : at + _SIZED_AT_ONCE]) for at in range(0, len(value), _SIZED_AT_ONCE))
    if isinstance(value, (dict, Mapping)):  # the first is the quick check
        if value.get("type") in _MEDIA_PARTS:
            return 4 * _TOKENS_A_MEDIUM
        value = [item for key, item in value.items() if key not in _UNBILLED]
    total = 0
    for item in value if isinstance(value, list) else ():  # a comprehension would double the stack's depth
        total += _billed_size(item, size)
    return total
