"""Turn a conversation into the one text that the encoder scores."""

from collections.abc import Mapping, Sequence
from typing import Any

Messages = Sequence[Mapping[str, Any]]


def scoring_text(messages: Messages) -> str:
    """The newest thing that a person asked, or "" when there is no text."""
    for message in reversed(messages):
        if message.get("role") == "user" and (text := message_text(message)):
            return text
    return ""


def message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)


def estimate_tokens(messages: Messages) -> int:
    """About how many input tokens a backend will bill, without running a tokenizer."""
    return sum(4 + len(message_text(message).encode(errors="replace")) // 4 for message in messages)
