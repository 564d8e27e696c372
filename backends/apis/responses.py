"""OpenAI's Responses."""

import re
from collections.abc import Iterator
from contextlib import suppress

import orjson

from proberoute.backends.apis.api import TEXT, Api, EventKind, InvalidRequestError, Json, Piece, Reading
from proberoute.backends.state import state_in

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.cancelled")


class ResponsesApi(Api):
    name = "responses"
    path = "/responses"
    history_field, limit_field, answer_field = "input", "max_output_tokens", "output"
    text_event = re.compile(
        rb'event: response\.[\w.]+\.delta\ndata: \{(?>[^\r\n]*?"delta": ?%b)[^\r\n]*+\n\n' % TEXT
    )

    def history(self, body: Json) -> list[Json]:
        items = body.get("input")
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        elif not items and any(body.get(key) for key in ("previous_response_id", "conversation", "prompt")):
            items = []
        elif not items or not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise InvalidRequestError("`input` must be text or a list of at least one item", "input")
        instructions = body.get("instructions")
        return [{"role": "system", "content": instructions}, *items] if instructions else items

    def read_event(self, event: Json, reading: Reading) -> EventKind:
        kind, response = event.get("type"), event.get("response") or {}
        if "delta" in event:
            reading.saw_output(event["delta"])
            reading.saw_text(kind == "response.output_text.delta" and event["delta"])
            reading.has_action |= "_call_" in str(kind)
            return EventKind.OTHER
        reading.usage = response.get("usage") or reading.usage
        reading.completion_id = response.get("id") or reading.completion_id
        reading.service_tier = response.get("service_tier") or reading.service_tier
        reading.state += state_in(event)
        if kind == "response.output_item.done":
            _read_item(event["item"], reading)
        if kind in ("error", "response.failed") or event.get("error"):
            reading.error = reading.error or response.get("error") or event.get("error") or event
            return EventKind.ERROR
        if kind not in _LAST_EVENTS:
            return EventKind.OTHER
        with suppress(AttributeError, TypeError):
            self.read_answer({"output": (), **response, "status": kind.removeprefix("response.")}, reading)
        return EventKind.END

    def read_answer(self, reply: Json, reading: Reading) -> None:
        status, details = reply.get("status", "completed"), reply.get("incomplete_details")
        if status in ("queued", "in_progress"):  # a background response, whose answer is yet to be written
            reading.is_pending = True
            return
        reading.saw_ending(details.get("reason") if isinstance(details, dict) and details else status)
        if reply["output"]:  # it lists again the items that a stream has shown
            reading.web_searches = reading.file_searches = 0
        for item in reply["output"]:
            _read_item(item, reading)

    def answer_pieces(self, reply: Json) -> Iterator[Piece]:
        kind, at = reply.get("type"), reply.get("output_index")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            yield (at, reply.get("content_index")), "text", reply["delta"]
        # A stream's text is taken from its deltas, and each of its calls once that is whole.
        items = (
            [(at, reply["item"])]
            if kind == "response.output_item.done"
            else enumerate(reply.get("output") or ())
        )
        for place, item in items:
            yield place, "name", item.get("name")
            yield place, "arguments", item.get("arguments") or item.get("input")
            if item.get("type") == "message" and "output" in reply:
                for position, part in enumerate(item["content"]):
                    yield (place, position), "text", part.get("text") or part.get("refusal")

    def error_event(self, error: Json, events_sent: int) -> bytes:
        # The API puts the error's fields at the top. The SDK raises only if they are also under `error`.
        event = {**error, "type": "error", "sequence_number": events_sent, "error": error}
        return b"event: error\ndata: " + orjson.dumps(event) + b"\n\n"


def _read_item(item: Json, reading: Reading) -> None:
    reading.web_searches += _is_search(item)
    reading.file_searches += item.get("type") == "file_search_call"
    reading.has_action |= item.get("type") not in ("message", "reasoning")
    for part in item.get("content") or () if item.get("type") == "message" else ():
        reading.saw_text(part.get("text"))
        if part.get("refusal"):
            reading.odd_ending = "refusal"


def _is_search(item: Json) -> bool:
    """Opening a page, or finding text in one, has no fee."""
    if item.get("type") != "web_search_call":
        return False
    return not isinstance(action := item.get("action"), dict) or action.get("type") == "search"
