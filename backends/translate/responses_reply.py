"""Responses replies and streams, into and out of the neutral form."""

from collections.abc import Hashable
from functools import cached_property

from proberoute.backends.apis.api import Json
from proberoute.backends.client import encode_json
from proberoute.backends.translate.reply import Block, Kind, ReplyWriter
from proberoute.backends.translate.request import present
from proberoute.backends.translate.seals import new_id, sealed
from proberoute.backends.usage import Usage, as_openai_usage

_DELTA_KINDS: dict[str, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "refusal",
    "response.reasoning_summary_text.delta": "thought",
    "response.reasoning_text.delta": "thought",
}
_STREAM_NAMES = {"text": "output_text", "refusal": "refusal", "thought": "reasoning_summary_text"}
_ID_PREFIXES = {"thought": "rs", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "parallel_tool_calls": True,
}
_ECHOED |= {"reasoning": None, "temperature": None, "text": None, "tool_choice": "auto", "top_p": None}


class ResponsesReader:
    def __init__(self, reply: ReplyWriter) -> None:
        self._reply = reply
        # Items whose text came in pieces, and items that are whole. The rest is read where it first shows.
        self._streamed: set[Hashable] = set()
        self._done: set[Hashable] = set()

    def read(self, event: Json) -> None:
        """A whole reply, or one event."""
        reply, kind, index = self._reply, event.get("type"), event.get("output_index", 0)
        if kind in _DELTA_KINDS:
            self._streamed.add(index)
            reply.add_text(_DELTA_KINDS[kind], event["delta"])
        elif kind == "response.function_call_arguments.delta":
            self._streamed.add(index)
            reply.add_call(index, None, None, event["delta"])
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            reply.add_text("thought", "\n\n")
        elif kind == "response.output_item.added" and (item := event["item"])["type"] == "function_call":
            reply.add_call(index, item.get("call_id"), item.get("name"), None)
        elif kind == "response.output_item.done":
            self._read_item(index, event["item"])
        elif response := event if "output" in event else event.get("response"):
            reply.begin(response.get("id"), response.get("model"))
            for index, item in enumerate(response.get("output") or ()):
                self._read_item(index, item)
            if details := response.get("incomplete_details"):
                reply.ending = "content_filter" if details.get("reason") == "content_filter" else "length"

    def _read_item(self, index: int, item: Json) -> None:
        if index in self._done:
            return
        self._done.add(index)
        reply, is_new = self._reply, index not in self._streamed
        if item["type"] == "function_call":
            reply.add_call(index, item["call_id"], item["name"], item["arguments"] if is_new else None)
        elif item["type"] == "reasoning":
            parts = (item.get("content") or item.get("summary") or ()) if is_new else ()
            reply.add_text("thought", "\n\n".join(part["text"] for part in parts))
            if encrypted := item.get("encrypted_content"):
                reply.add_seal(sealed("responses", {"encrypted_content": encrypted}))
        elif item["type"] == "message" and is_new:
            for part in item["content"]:
                reply.add_text("text", part.get("text"))
                reply.add_text("refusal", part.get("refusal"))


class ResponsesWriter(ReplyWriter):
    _place: Json  # where the open block's text goes

    @cached_property
    def _id_end(self) -> str:
        return new_id("")

    def whole(self, usage: Usage) -> Json:
        reason = _INCOMPLETE.get(self.ending)
        return self._response("incomplete" if reason else "completed") | {
            "incomplete_details": reason and {"reason": reason},
            "output": [self._item(index, block) for index, block in enumerate(self.blocks)],
            "usage": as_openai_usage(usage, "input", "output"),
        }

    def write_start(self) -> None:
        self._event("created", response=self._response("in_progress"))
        self._event("in_progress", response=self._response("in_progress"))

    def write_opening(self, block: Block) -> None:
        empty = Block(block.kind, call_id=block.call_id, name=block.name)
        item = self._item(self.written, empty) | {"status": "in_progress"}
        self._event("output_item.added", output_index=self.written, item=item)
        self._place = {"item_id": item["id"], "output_index": self.written}
        if block.kind != "call":
            self._place["summary_index" if block.kind == "thought" else "content_index"] = 0
            self._event(f"{_part_name(block)}.added", **self._place, part=_part(empty))

    def write_piece(self, block: Block, piece: str) -> None:
        if block.kind == "text":
            self._event("output_text.delta", **self._place, delta=piece, logprobs=[])
        elif block.kind != "call":
            self._event(f"{_STREAM_NAMES[block.kind]}.delta", **self._place, delta=piece)
        elif (
            self.tool_of(block).kind == "function"
        ):  # the others' arguments change shape, once they are whole
            self._event("function_call_arguments.delta", **self._place, delta=piece)

    def write_closing(self, block: Block) -> None:
        item = self._item(self.written, block)
        if block.kind != "call":
            text = {
                name: value for name, value in _part(block).items() if name not in ("type", "annotations")
            }
            self._event(f"{_STREAM_NAMES[block.kind]}.done", **self._place, **text)
            self._event(f"{_part_name(block)}.done", **self._place, part=_part(block))
        elif item["type"] == "function_call":
            self._event(
                "function_call_arguments.done", **self._place, name=item["name"], arguments=block.text
            )
        elif item["type"] == "custom_tool_call":
            self._event("custom_tool_call_input.delta", **self._place, delta=item["input"])
            self._event("custom_tool_call_input.done", **self._place, input=item["input"])
        self._event("output_item.done", output_index=self.written, item=item)

    def write_end(self, usage: Usage) -> None:
        response = self.whole(usage)
        self._event(response["status"], response=response)

    def write_failure(self, error: Json) -> None:
        self._event("failed", response=self._response("failed") | {"error": error})  # Codex waits for it

    def _item(self, index: int, block: Block) -> Json:
        kind = self.tool_of(block).kind if block.kind == "call" else block.kind
        is_cut = self.ending in _INCOMPLETE and index == len(self.blocks) - 1
        item = {"id": f"{_ID_PREFIXES.get(kind, 'msg')}{self._id_end}{index}"}
        parts = [_part(block)] if block.pieces and block.kind != "call" else []
        if kind == "thought":
            return item | present(type="reasoning", summary=parts, encrypted_content=block.seal)
        item["status"] = "incomplete" if is_cut else "completed"
        if block.kind != "call":
            return item | present(type="message", role="assistant", content=parts)
        tool, item["call_id"] = self.tool_of(block), block.call_id
        if kind == "tool_search":
            return item | present(
                type="tool_search_call", execution="client", arguments=block.arguments() or {}
            )
        item |= present(name=tool.name, namespace=tool.namespace)
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": self.custom_input(block)}
        return item | {"type": "function_call", "arguments": block.text}

    def _response(self, status: str) -> Json:
        return {
            **{"id": self.id, "object": "response", "created_at": self.created, "model": self.model},
            **{"status": status, "error": None, "incomplete_details": None, "output": [], "usage": None},
            **{name: self.body.get(name, default) for name, default in _ECHOED.items()},
            "tools": self.body.get("tools") or [],
            "store": False,
        }

    def _event(self, name: str, /, **fields: object) -> None:
        kind = f"response.{name}"
        self.emit(encode_json({"type": kind, "sequence_number": self.events_written, **fields}), kind)


def _part_name(block: Block) -> str:
    return "reasoning_summary_part" if block.kind == "thought" else "content_part"


def _part(block: Block) -> Json:
    if block.kind == "thought":
        return {"type": "summary_text", "text": block.text}
    if block.kind == "refusal":
        return {"type": "refusal", "refusal": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
