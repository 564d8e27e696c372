"""Chat Completions replies and streams, into and out of the neutral form."""

from collections.abc import Hashable

from proberoute.backends.apis.api import Json
from proberoute.backends.client import encode_json
from proberoute.backends.translate.reply import Block, Ending, ReplyWriter
from proberoute.backends.translate.request import json_text, present
from proberoute.backends.translate.seals import sealed
from proberoute.backends.usage import Usage, as_openai_usage

_ENDINGS: dict[str, Ending] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "content_filter",
}
_FIELDS = {"text": "content", "refusal": "refusal", "thought": "reasoning_content"}


class ChatReader:
    def __init__(self, reply: ReplyWriter) -> None:
        self._reply = reply
        self._thought_field = ""  # where the thought that is being written came, and so must go back
        self._call_keys: dict[Hashable, Hashable] = {}

    def read(self, event: Json) -> None:
        """A whole reply, or one event."""
        reply = self._reply
        for choice in event.get("choices") or ():
            reply.begin(event.get("id"), event.get("model"))
            message = choice.get("delta") or choice.get("message") or {}
            name = "reasoning_content" if message.get("reasoning_content") else "reasoning"
            if thought := message.get(name):
                self._thought_field = name
                reply.add_text("thought", thought)
            content, calls = message.get("content"), message.get("tool_calls") or ()
            ending = choice.get("finish_reason")
            if self._thought_field and (content or calls or ending or message.get("refusal")):
                reply.add_seal(sealed("chat", {"field": self._thought_field}))
                self._thought_field = ""
            if isinstance(content, list):
                content = "".join(part.get("text") or "" for part in content)
            reply.add_text("text", content)
            reply.add_text("refusal", message.get("refusal"))
            for position, call in enumerate(calls):
                self._read_call(call, position if "delta" not in choice else None)
            if ending:
                reply.ending = _ENDINGS.get(ending, "stop")
                if choice.get("stop_reason") in reply.request.stop:  # vLLM says which one it met
                    reply.stop_sequence = choice["stop_reason"]

    def _read_call(self, call: Json, position: int | None) -> None:
        # Some servers give every streamed call index 0, or none, so a new id with a name also starts a call.
        index, function = call.get("index") if position is None else position, call.get("function") or {}
        if index not in self._call_keys or (call.get("id") and function.get("name")):
            self._call_keys[index] = (index, call.get("id"))
            if extra := call.get("extra_content"):  # Gemini refuses the next request without its signature
                self._reply.add_seal(sealed("chat", {"extra_content": extra}))
        arguments = function.get("arguments")
        text = json_text(arguments) if isinstance(arguments, dict) else arguments
        self._reply.add_call(self._call_keys[index], call.get("id"), function.get("name"), text)


class ChatWriter(ReplyWriter):
    _calls_written = _seals_written = 0

    def whole(self, usage: Usage) -> Json:
        message: Json = {"role": "assistant", "content": None, "refusal": None}
        for block in self.blocks:
            if block.kind == "call":
                message.setdefault("tool_calls", []).append(self._call(block, block.text))
            elif block.pieces:
                message[_FIELDS[block.kind]] = (message.get(_FIELDS[block.kind]) or "") + block.text
            if block.seal:
                message.setdefault("reasoning_details", []).append(_detail(block))
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self.ending}
        return self._envelope("chat.completion", choices=[choice], usage=as_openai_usage(usage))

    def write_start(self) -> None:
        self._chunk({"role": "assistant", "content": ""})

    def write_opening(self, block: Block) -> None:
        if block.kind == "call" and self.tool_of(block).kind != "custom":
            self._chunk({"tool_calls": [{"index": self._calls_written, **self._call(block, "")}]})

    def write_piece(self, block: Block, piece: str) -> None:
        if block.kind != "call":
            self._chunk({_FIELDS[block.kind]: piece})
        elif self.tool_of(block).kind != "custom":
            self._chunk({"tool_calls": [{"index": self._calls_written, "function": {"arguments": piece}}]})

    def write_closing(self, block: Block) -> None:
        if block.seal:
            self._chunk({"reasoning_details": [{"index": self._seals_written, **_detail(block)}]})
            self._seals_written += 1
        elif block.kind == "call":
            if self.tool_of(block).kind == "custom":
                self._chunk({"tool_calls": [{"index": self._calls_written, **self._call(block, "")}]})
            self._calls_written += 1

    def write_end(self, usage: Usage) -> None:
        self._chunk({}, self.ending)
        options = self.body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            self.emit(
                encode_json(self._envelope("chat.completion.chunk", choices=[], usage=as_openai_usage(usage)))
            )
        self.emit(b"[DONE]")

    def _call(self, block: Block, arguments: str) -> Json:
        tool = self.tool_of(block)
        if tool.kind == "custom":
            custom = {"name": tool.name, "input": self.custom_input(block)}
            return {"id": block.call_id, "type": "custom", "custom": custom}
        return {
            "id": block.call_id,
            "type": "function",
            "function": {"name": tool.name, "arguments": arguments},
        }

    def _chunk(self, delta: Json, ending: str | None = None) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": ending}
        self.emit(encode_json(self._envelope("chat.completion.chunk", choices=[choice])))

    def _envelope(self, kind: str, **fields: object) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, **fields}


def _detail(block: Block) -> Json:
    """OpenRouter's field for it, which many clients know to send back."""
    return present(type="reasoning.encrypted", data=block.seal, text=block.text or None)
