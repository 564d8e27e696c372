"""Messages replies and streams, into and out of the neutral form."""

from proberoute.backends.apis.api import Json
from proberoute.backends.client import encode_json
from proberoute.backends.translate.reply import Block, Ending, Kind, ReplyWriter
from proberoute.backends.translate.request import json_text
from proberoute.backends.translate.seals import sealed
from proberoute.backends.usage import Usage

_ENDINGS: dict[str, Ending] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "refusal": ("text_delta", "text"),
    "thought": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReader:
    def __init__(self, reply: ReplyWriter) -> None:
        self._reply = reply
        self._signature = ""

    def read(self, event: Json) -> None:
        """A whole reply, or one event."""
        kind = event.get("type")
        if kind == "content_block_delta":
            self._read_block(event["index"], event["delta"])
        elif kind == "content_block_start":
            self._read_block(event["index"], event["content_block"])
        elif kind == "content_block_stop":
            self._end_block()
        elif kind == "message_delta":
            self._reply.ending = _ENDINGS.get(event["delta"].get("stop_reason"), "stop")
        elif message := event if "content" in event else event.get("message"):
            self._reply.begin(message.get("id"), message.get("model"))
            for index, block in enumerate(message.get("content") or ()):
                self._read_block(index, block)
                self._end_block()
            self._reply.ending = _ENDINGS.get(message.get("stop_reason") or "", "stop")

    def _read_block(self, index: int, block: Json) -> None:
        """A whole block, or a piece of one: they name their fields alike."""
        reply = self._reply
        reply.add_text("text", block.get("text"))
        reply.add_text("thought", block.get("thinking"))
        self._signature += block.get("signature") or ""
        if block.get("type") == "redacted_thinking":
            reply.add_seal(sealed("messages", {"data": block["data"]}))
        elif block.get("type") == "tool_use" or "partial_json" in block:
            arguments = json_text(block["input"]) if block.get("input") else block.get("partial_json")
            reply.add_call(index, block.get("id"), block.get("name"), arguments)

    def _end_block(self) -> None:
        if self._signature:
            self._reply.add_seal(sealed("messages", {"signature": self._signature}))
            self._signature = ""


class MessagesWriter(ReplyWriter):
    # A client that asked for no thinking may take the first block for the text. But a loop of tool calls must
    # give the backend its reasoning back.
    @property
    def _shows_thoughts(self) -> bool:
        thinking = self.body.get("thinking") or {"type": "disabled"}
        return thinking["type"] != "disabled" or bool(self.request.tools)

    def add_text(self, kind: Kind, text: str | None) -> None:
        if kind != "thought" or self._shows_thoughts:
            super().add_text(kind, text)

    def add_seal(self, seal: str) -> None:
        if self._shows_thoughts:
            super().add_seal(seal)

    def whole(self, usage: Usage) -> Json:
        return self._message([self._block(block) for block in self.blocks], usage) | self._stop()

    def write_start(self) -> None:
        self._event("message_start", message=self._message([], Usage()))  # the counts come at the end

    def write_opening(self, block: Block) -> None:
        empty = Block(block.kind, call_id=block.call_id, name=block.name)
        self._event("content_block_start", index=self.written, content_block=self._block(empty))

    def write_piece(self, block: Block, piece: str) -> None:
        kind, name = _DELTAS[block.kind]
        self._event("content_block_delta", index=self.written, delta={"type": kind, name: piece})

    def write_closing(self, block: Block) -> None:
        if block.seal:
            delta = {"type": "signature_delta", "signature": block.seal}
            self._event("content_block_delta", index=self.written, delta=delta)
        self._event("content_block_stop", index=self.written)

    def write_end(self, usage: Usage) -> None:
        self._event("message_delta", delta=self._stop(), usage=_usage(usage))
        self._event("message_stop")

    def _block(self, block: Block) -> Json:
        if block.kind == "call":
            name = self.tool_of(block).name
            return {"type": "tool_use", "id": block.call_id, "name": name, "input": block.arguments() or {}}
        if block.kind == "thought":
            return {"type": "thinking", "thinking": block.text, "signature": block.seal or ""}
        return {"type": "text", "text": block.text}

    def _message(self, content: list[Json], usage: Usage) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {
            **message,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _stop(self) -> Json:
        reason = _STOP_REASONS[self.ending]
        if reason == "end_turn" and any(block.kind == "refusal" for block in self.blocks):
            reason = "refusal"
        elif reason == "end_turn" and self.stop_sequence:
            reason = "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": self.stop_sequence}

    def _event(self, kind: str, **fields: object) -> None:
        self.emit(encode_json({"type": kind, **fields}), kind)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.fresh_tokens,  # here the cached tokens are counted apart
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
