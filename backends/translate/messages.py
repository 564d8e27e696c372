"""Messages: requests and replies, into and out of the neutral forms."""

import json

from proberoute.backends.apis.api import Json
from proberoute.backends.translate.reply import Block, Ending, Kind, ReplyWriter
from proberoute.backends.translate.request import (
    Media,
    NeutralRequest,
    Part,
    Text,
    Thought,
    Tool,
    ToolCall,
    ToolResult,
    UntranslatableError,
    as_parts,
    flat_name,
    joined_text,
    json_text,
    portable,
    present,
    unknown,
)
from proberoute.backends.translate.seals import opened, sealed
from proberoute.backends.usage import Usage

DEFAULT_MAX_TOKENS = 32_000  # the API needs a limit, and every current Claude model takes this one
_READ = {"model", "messages", "system", "stream", "tools", "tool_choice", "max_tokens", "temperature"}
_READ |= {"top_p", "stop_sequences", "thinking", "output_config", "output_format"}
_HARMLESS = {"metadata", "cache_control", "context_management", "service_tier", "speed", "top_k"}
_HARMLESS |= {"diagnostics"}
# Claude Code's first system block, which is for Anthropic alone.
_BILLING_LINE = "x-anthropic-billing-header:"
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


def read_request(body: Json) -> NeutralRequest:
    output, choice = body.get("output_config") or {}, body.get("tool_choice") or {"type": "auto"}
    request = NeutralRequest(
        tool_choice="required" if choice["type"] in ("any", "tool") else choice["type"],
        forced_tool=flat_name(choice["name"]) if choice["type"] == "tool" else None,
        one_call_at_most=bool(choice.get("disable_parallel_tool_use")),
        effort=output.get("effort"),
        max_output_tokens=body.get("max_tokens"),
        stop=body.get("stop_sequences") or [],
    )
    request.check_fields(body, _READ, _HARMLESS)
    request.check_fields(output, ("effort", "format"), ("task_budget",), "output_config.")
    if thinking := body.get("thinking"):
        _read_thinking(request, thinking)
    if shape := output.get("format") or body.get("output_format"):
        request.answer_format = present(
            type=shape["type"], name="answer", schema=shape["schema"], strict=True
        )
    for tool in body.get("tools") or ():
        _read_tool(request, tool)
    messages = [{"role": "system", "content": body.get("system")}, *body["messages"]]
    last_user = max(at for at, message in enumerate(messages) if message["role"] == "user")
    for at, message in enumerate(messages):
        _read_message(request, message, message.get("clear_at") == "next_user_message" and at < last_user)
    if request.turns and request.turns[-1].role == "assistant":
        raise UntranslatableError("a last turn by the assistant, which only Messages goes on writing")
    return request


def _read_thinking(request: NeutralRequest, thinking: Json) -> None:
    if thinking["type"] == "disabled":
        request.dropped.add("thinking")  # no other setting turns it off on every model
        return
    budget = thinking.get("budget_tokens") or 8192
    request.effort = request.effort or ("low" if budget < 4096 else "medium" if budget < 16384 else "high")
    request.wants_thoughts = thinking.get("display") != "omitted"


def _read_tool(request: NeutralRequest, tool: Json) -> None:
    # Any other type is run by Anthropic, or has a schema that only Claude knows.
    if (tool.get("type") or "custom") != "custom":
        raise unknown("a tool", tool["type"])
    request.note_hints(tool)
    description = tool.get("description") or ""
    if examples := tool.get("input_examples"):
        description += f"\n\nExamples of its input: {json_text(examples)}"
    strict, deferred = bool(tool.get("strict")), bool(tool.get("defer_loading"))
    request.add_tool(Tool(tool["name"], description, tool["input_schema"], strict, deferred=deferred))


def _read_message(request: NeutralRequest, message: Json, is_cleared: bool) -> None:
    if (role := message["role"]) not in ("system", "user", "assistant"):
        raise unknown("a message", role)
    request.effort = (message.get("output_config") or {}).get("effort") or request.effort
    for block in as_parts(message.get("content")):
        request.note_hints(block)
        kind = block["type"]
        if kind in ("thinking", "redacted_thinking"):
            seal = block.get("signature") or block.get("data")
            request.add(role, Thought(block.get("thinking") or "", seal))
        elif kind == "tool_use":
            request.add(role, ToolCall(block["id"], flat_name(block["name"]), json_text(block["input"])))
        elif kind == "tool_result":
            content = [_read_content(request, part) for part in as_parts(block.get("content"))]
            request.add(role, ToolResult(block["tool_use_id"], content, bool(block.get("is_error"))))
        elif kind in ("tool_addition", "tool_removal"):
            _change_tools(request, block["tool"], kind == "tool_addition")
        elif not (is_cleared or (role == "system" and block["text"].startswith(_BILLING_LINE))):
            request.add(role, _read_content(request, block))


def _change_tools(request: NeutralRequest, change: Json, adds: bool) -> None:
    if change["type"] == "tool_definition":
        _read_tool(request, change["definition"] | {"defer_loading": False})
    elif change["type"] != "tool_reference":
        raise unknown("a change of tools", change["type"])
    elif tool := request.tools.get(flat_name(change["name"])):
        tool.deferred = not adds


def _read_content(request: NeutralRequest, block: Json) -> Text | Media:
    kind, source = block["type"], block.get("source") or {}
    if kind == "text":
        return Text(block["text"])
    if kind == "tool_reference":  # what the client's own search for tools found
        _change_tools(request, {"type": kind, "name": block["tool_name"]}, adds=True)
        return Text(f"This tool can now be called: {flat_name(block['tool_name'])}")
    if kind not in ("image", "document"):
        raise unknown("a block", kind)
    if (block.get("citations") or {}).get("enabled") or block.get("context"):
        raise UntranslatableError("a document's `citations` or `context`")
    if source["type"] == "text":
        return Text("\n\n".join(filter(None, [block.get("title"), source["data"]])))
    if source["type"] not in ("url", "base64"):
        raise unknown("a source", source["type"])
    url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
    return Media("image" if kind == "image" else "file", url, block.get("title"))


def write_request(request: NeutralRequest) -> Json:
    system, messages = list[Part](request.system), list[Json]()
    for turn in request.turns:
        if turn.role == "system":  # most models take it nowhere else
            system += turn.parts
        elif blocks := [block for part in turn.parts if (block := _block(request, part))]:
            messages.append({"role": turn.role, "content": blocks})
    if not messages or messages[-1]["role"] != "user":
        raise UntranslatableError("a history that does not end with the user's turn")
    if any(request.calls()):  # other providers cache an agent's history unasked
        messages[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    body = present(
        system=joined_text(system) or None,
        messages=messages,
        max_tokens=request.max_output_tokens or DEFAULT_MAX_TOKENS,
        stop_sequences=request.stop or None,
    )
    if tools := request.offered_tools():
        body["tools"] = [tool.as_function("input_schema") for tool in tools]
        if (choice := _tool_choice(request)) != {"type": "auto"}:
            body["tool_choice"] = choice
    return body | _settings(request)


def _tool_choice(request: NeutralRequest) -> Json:
    mode = {"required": "any"}.get(request.tool_choice, request.tool_choice)
    mode = "tool" if request.forced_tool else mode
    one_call = request.one_call_at_most and mode != "none"
    return present(type=mode, name=request.forced_tool, disable_parallel_tool_use=one_call or None)


def _settings(request: NeutralRequest) -> Json:
    settings, output = dict(request.sampling), Json()
    if shape := request.answer_format:
        if shape["type"] != "json_schema":
            raise UntranslatableError("a JSON answer with no schema")
        output["format"] = {"type": "json_schema", "schema": shape["schema"]}
    if request.effort and request.effort != "none":
        output["effort"] = "low" if request.effort == "minimal" else request.effort
        if not request.forced_tool and request.tool_choice != "required":  # refused together with thinking
            request.dropped.update(settings)  # and so are these
            display = "summarized" if request.wants_thoughts else None
            settings = {"thinking": present(type="adaptive", display=display)}
    if settings.get("temperature", 0) > 1:
        raise UntranslatableError("a temperature above 1")
    return settings | present(output_config=output or None)


def _block(request: NeutralRequest, part: Part) -> Json | None:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text} if part.text.strip() else None  # a blank one is refused
    if isinstance(part, Media):
        return {"type": "image" if part.kind == "image" else "document", "source": _source(part)}
    if isinstance(part, ToolCall):
        if not isinstance(arguments := json.loads(part.arguments or "{}"), dict):
            raise UntranslatableError("a tool call whose arguments are not a JSON object")
        return {"type": "tool_use", "id": portable(part.id), "name": part.name, "input": arguments}
    if isinstance(part, ToolResult):
        content = [block for each in part.content if (block := _block(request, each))]
        return present(type="tool_result", tool_use_id=portable(part.call_id), content=content or None)
    if not (needed := opened("messages", part.seal)):
        request.dropped.add("reasoning")
        return None
    if "data" in needed:
        return {"type": "redacted_thinking", "data": needed["data"]}
    return {"type": "thinking", "thinking": part.text, "signature": needed["signature"]}


def _source(media: Media) -> Json:
    if media.url.startswith(("http://", "https://")):
        return {"type": "url", "url": media.url}
    media_type, is_base64, data = media.url.removeprefix("data:").partition(";base64,")
    if not is_base64 or (media.kind == "file" and media_type != "application/pdf"):
        raise UntranslatableError("a file that is not a PDF in base64")
    return {"type": "base64", "media_type": media_type, "data": data}


class MessagesReader:
    def __init__(self, reply: ReplyWriter) -> None:
        self._reply = reply
        self._signature = ""

    def read(self, event: Json) -> None:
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
        self._event("content_block_start", index=self.written, content_block=self._block(block.emptied()))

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
        unknown_yet = {"stop_reason": None, "stop_sequence": None}
        return {**message, "content": content, **unknown_yet, "usage": _usage(usage)}

    def _stop(self) -> Json:
        reason = _STOP_REASONS[self.ending]
        if reason == "end_turn" and any(block.kind == "refusal" for block in self.blocks):
            reason = "refusal"
        elif reason == "end_turn" and self.stop_sequence:
            reason = "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": self.stop_sequence}

    def _event(self, kind: str, **fields: object) -> None:
        self.emit({"type": kind, **fields}, kind)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.fresh_tokens,  # here the cached tokens are counted apart
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
