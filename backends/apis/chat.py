"""OpenAI's Chat Completions."""

import os
import re
from collections.abc import Iterator

import orjson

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
from proberoute.probes.conversation import message_text

_PLAIN_FIELD = rb'"(?!error)\w++": ?(?:"(?!error)[^"\\\r\n]*+"|null|\d++)'


class ChatApi(Api):
    name = "chat"
    path = "/chat/completions"
    history_field, limit_field, answer_field = "messages", "max_tokens", "choices"
    ends_with_done = True
    text_event = re.compile(
        rb'data: ?\{(?:%b, ?)*+"choices": ?\[\{(?:"index": ?\d+, ?)?' % _PLAIN_FIELD
        + rb'"delta": ?\{"(?:content|reasoning|reasoning_content)": ?%b\}' % TEXT
        + rb'(?:, ?"(?:\w++": ?null|index": ?\d+))*+\}\](?:, ?%b)*+\}\n\n' % _PLAIN_FIELD
    )

    def history(self, body: Json) -> list[Json]:
        return checked_messages(body)

    def read_event(self, event: Json, reading: Reading) -> EventKind:
        reading.completion_id = reading.completion_id or event.get("id")
        reading.service_tier = event.get("service_tier") or reading.service_tier
        kind = EventKind.OTHER
        if isinstance(usage := event.get("usage"), dict):
            reading.usage = usage
            # Some servers put running counts on every chunk, also on the one that gives the role.
            if reading.finishes or not event.get("choices"):
                kind = EventKind.USAGE
        if error := error_in(event):
            reading.error = error
            return EventKind.ERROR
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            _read_message(delta, choice, reading)
            for name, value in delta.items():
                if value and name != "role":
                    kind = EventKind.OTHER
                    reading.saw_output(value)
                    if not isinstance(value, str):
                        reading.state += state_in({name: value})
            if choice.get("finish_reason") or choice.get("error"):
                kind = EventKind.OTHER
                _read_ending(choice, reading)
        return kind

    def mend(self, reply: Json, reading: Reading) -> bool:
        """A client answers a tool call by its id, and some servers give none, or one id to several calls."""
        is_mended = False
        for choice in _objects(reply.get("choices")):
            for message in _objects([choice.get("message") or choice.get("delta")]):
                for position, call in enumerate(_objects(message.get("tool_calls"))):
                    place = (
                        str(choice.get("index")),
                        str(call.get("index") if "delta" in choice else position),
                    )
                    is_mended |= _give_own_id(call, place, reading)
        return is_mended

    def read_answer(self, reply: Json, reading: Reading) -> None:
        for choice in reply["choices"]:
            if isinstance(choice.get("message"), dict) or choice.get("error"):
                _read_ending(choice, reading)
                _read_message(choice.get("message") or {}, choice, reading)

    def answer_pieces(self, reply: Json) -> Iterator[Piece]:
        for choice in reply["choices"]:
            if not choice.get("index"):
                message = choice.get("message") or choice["delta"]
                yield "text", "text", message_text(message) or message.get("refusal")
                legacy = [{"function": call}] if (call := message.get("function_call")) else ()
                for position, call in enumerate(message.get("tool_calls") or legacy):
                    # Some servers give every call one id, and some give a streamed call no index.
                    place = position if choice.get("message") else call.get("index", call.get("id", position))
                    called = call.get("function") or call.get("custom") or {}
                    yield place, "name", called.get("name")
                    yield place, "arguments", called.get("arguments") or called.get("input")

    def is_whole(self, body: Json, reading: Reading) -> bool:
        # Some servers never send [DONE].
        return reading.finishes >= (body["n"] if isinstance(body.get("n"), int) else 1)

    def error_event(self, error: Json, events_sent: int) -> bytes:
        return b"data: " + orjson.dumps({"error": error}) + b"\n\n"


def _objects(items: object) -> list[Json]:
    return [each for each in items if isinstance(each, dict)] if isinstance(items, list) else []


def _give_own_id(call: Json, place: tuple[str, str], reading: Reading) -> bool:
    """`place` is its choice and its index. Returns whether the id was changed."""
    theirs = call["id"] if isinstance(call.get("id"), str) else ""
    given = reading.call_ids.setdefault(place, {})
    if given and not theirs:  # a later piece of a streamed call
        return False
    if theirs not in given:
        is_usable = theirs and (place[0], theirs) not in reading.taken_ids
        given[theirs] = theirs if is_usable else f"call_{os.urandom(12).hex()}"
        reading.taken_ids.add((place[0], theirs))
    call["id"] = given[theirs]
    return given[theirs] != theirs


def _read_message(message: Json, choice: Json, reading: Reading) -> None:
    reading.saw_text(message_text(message))
    reading.has_action |= any(map(message.get, ("tool_calls", "function_call", "audio", "images")))
    if message.get("refusal"):
        reading.odd_ending = "refusal"
    if logprobs := choice.get("logprobs"):
        chances = (token.get("logprob") for token in logprobs.get("content") or ())
        reading.logprobs += (chance for chance in chances if isinstance(chance, (int, float)))


def _read_ending(choice: Json, reading: Reading) -> None:
    """vLLM ends what it is running with "abort" when it is stopped."""
    reason = choice.get("finish_reason", "stop")
    if choice.get("error") or reason in ("error", "abort"):
        reading.error = choice.get("error") or f"the model stopped with the finish reason {reason!r}"
    else:
        reading.saw_ending(reason)
