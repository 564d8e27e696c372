"""Anthropic's Messages."""

import json
import re
from collections.abc import Iterator

from proberoute.backends.apis.api import (
    TEXT,
    Api,
    EventKind,
    Json,
    Piece,
    Reading,
    checked_messages,
    error_in,
)
from proberoute.backends.state import state_in
from proberoute.backends.usage import Usage, anthropic_usage

_PLAIN_FIELD = rb'(?:"type": ?"content_block_delta"|"index": ?\d+)'
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class MessagesApi(Api):
    name = "messages"
    path = "/messages"
    history_field, limit_field, answer_field = "messages", "max_tokens", "content"
    text_event = re.compile(
        rb"event: content_block_delta\ndata: \{(?:%b, ?)*+" % _PLAIN_FIELD
        + rb'"delta": ?\{(?:"type": ?"\w+", ?)?"(?:text|thinking|partial_json)": ?%b *\}' % TEXT
        + rb"(?:, ?%b)*+ *\} *\n\n" % _PLAIN_FIELD
    )

    def history(self, body: Json) -> list[Json]:
        messages, system = checked_messages(body), body.get("system")
        return [{"role": "system", "content": system}, *messages] if system else messages

    def read_event(self, event: Json, reading: Reading) -> EventKind:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if text := delta.get("text") or delta.get("thinking") or delta.get("partial_json"):
                reading.saw_output(text)
                reading.saw_text(delta.get("text"))
            else:
                reading.state += state_in(delta)
            return EventKind.OTHER
        if error := error_in(event):
            reading.error = error
            return EventKind.ERROR
        # Input counts come first and output counts last. Later counts are totals, or null.
        usage = event.get("message", event).get("usage") or {}
        if not any(usage.get(name) for name in _INPUT_COUNTS):  # placeholders: no prompt is empty
            usage = {name: count for name, count in usage.items() if name not in _INPUT_COUNTS}
        reading.usage |= {name: count for name, count in usage.items() if count is not None}
        reading.state += state_in(event)
        reading.completion_id = reading.completion_id or event.get("message", {}).get("id")
        if kind == "content_block_start":
            _read_block(event["content_block"], reading)
        elif kind == "message_delta":
            reading.saw_ending(event.get("delta", {}).get("stop_reason"))
        return EventKind.END if kind == "message_stop" else EventKind.OTHER

    def read_answer(self, reply: Json, reading: Reading) -> None:
        reading.saw_ending(reply.get("stop_reason", "end_turn"))
        for block in reply["content"]:
            _read_block(block, reading)

    def with_limit(self, body: Json, tokens: int) -> Json | None:
        # A budget for thinking must be under the limit, and a smaller budget would be another model.
        budget = thinking.get("budget_tokens") if isinstance(thinking := body.get("thinking"), dict) else None
        return None if isinstance(budget, int) and budget >= tokens else super().with_limit(body, tokens)

    def answer_pieces(self, reply: Json) -> Iterator[Piece]:
        streamed = [(reply.get("index"), reply.get("content_block") or reply.get("delta") or {})]
        for place, block in enumerate(reply["content"]) if "content" in reply else streamed:
            yield place, "text", block.get("text")
            yield place, "name", block.get("name")
            yield (
                place,
                "arguments",
                json.dumps(block["input"]) if block.get("input") else block.get("partial_json"),
            )

    def reported_usage(self, reading: Reading) -> Usage | None:
        return anthropic_usage(reading.usage)


def _read_block(block: Json, reading: Reading) -> None:
    reading.saw_text(block.get("text"))
    reading.has_action |= block.get("type") not in ("text", "thinking", "redacted_thinking")
