"""Chat Completions: requests and replies, into and out of the neutral forms."""

from collections.abc import Hashable, Iterator

from proberoute.backends.apis.api import Json
from proberoute.backends.translate.reply import Block, Ending, ReplyWriter
from proberoute.backends.translate.request import (
    OPENAI_BOOKKEEPING,
    OPENAI_FIELDS,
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
    custom_call,
    flat_name,
    joined_text,
    json_text,
    present,
    unknown,
)
from proberoute.backends.translate.seals import opened, sealed
from proberoute.backends.usage import Usage, as_openai_usage

_READ = OPENAI_FIELDS | {"messages", "response_format", "reasoning_effort", "stop", "n", "modalities"}
_READ |= {"max_tokens", "max_completion_tokens"}
_HARMLESS = OPENAI_BOOKKEEPING | {"seed", "frequency_penalty", "presence_penalty", "top_k", "verbosity"}
_HARMLESS |= {"prediction"}
_ENDINGS: dict[str, Ending] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "content_filter",
}
_FIELDS = {"text": "content", "refusal": "refusal", "thought": "reasoning_content"}


def read_request(body: Json) -> NeutralRequest:
    stop = body.get("stop") or []
    request = NeutralRequest(
        effort=body.get("reasoning_effort"),
        max_output_tokens=body.get("max_completion_tokens") or body.get("max_tokens"),
        stop=[stop] if isinstance(stop, str) else stop,
    )
    request.check_fields(body, _READ, _HARMLESS)
    if (body.get("n") or 1) != 1 or (body.get("modalities") or ["text"]) != ["text"]:
        raise UntranslatableError("`n` or `modalities`")
    if (shape := body.get("response_format")) and shape["type"] != "text":
        request.answer_format = {"type": shape["type"], **(shape.get("json_schema") or {})}
    for tool in body.get("tools") or ():
        _read_tool(request, tool)
    request.read_openai_tool_choice(body)
    for message in body["messages"]:
        _read_message(request, message)
    return request


def _read_tool(request: NeutralRequest, tool: Json) -> None:
    request.note_hints(tool)
    if tool["type"] == "function":
        spec = tool["function"]
        description, strict = spec.get("description") or "", bool(spec.get("strict"))
        request.add_tool(Tool(spec["name"], description, spec.get("parameters"), strict))
    elif tool["type"] == "custom":
        request.add_custom_tool(tool["custom"], (tool["custom"].get("format") or {}).get("grammar") or {})
    else:
        raise unknown("a tool", tool["type"])


def _read_message(request: NeutralRequest, message: Json) -> None:
    role = message["role"]
    content = [_read_part(request, part) for part in as_parts(message.get("content"))]
    if message.get("audio") or message.get("function_call") or (role == "user" and message.get("name")):
        raise UntranslatableError("a message's `audio`, `function_call` or `name`")
    if role == "tool":
        request.add("user", ToolResult(message["tool_call_id"], content))
    elif role == "assistant":
        thoughts = [
            Thought(detail.get("text") or "", detail.get("data"))
            for detail in message.get("reasoning_details") or ()
        ]
        if not thoughts and (message.get("reasoning_content") or message.get("reasoning")):
            request.dropped.add("reasoning")
        calls = map(_read_call, message.get("tool_calls") or ())
        request.add(role, *thoughts, *content, Text(message.get("refusal") or ""), *calls)
    elif role in ("user", "system", "developer"):
        request.add("user" if role == "user" else "system", *content)
    else:
        raise unknown("a message", role)


def _read_part(request: NeutralRequest, part: Json) -> Text | Media:
    request.note_hints(part)
    kind = part["type"]
    if kind in ("text", "refusal"):
        return Text(part[kind])
    if kind == "image_url":
        return Media("image", part[kind]["url"], detail=part[kind].get("detail"))
    if kind == "file" and part[kind].get("file_data"):
        return Media("file", part[kind]["file_data"], part[kind].get("filename"))
    raise unknown("a part", kind)


def _read_call(call: Json) -> ToolCall:
    if custom := call.get("custom"):
        return custom_call(call["id"], flat_name(custom["name"]), custom["input"])
    return ToolCall(call["id"], flat_name(call["function"]["name"]), call["function"]["arguments"])


def write_request(request: NeutralRequest) -> Json:
    messages = [{"role": "system", "content": joined_text(request.system)}] if request.system else []
    for turn in request.turns:
        if turn.role == "assistant":
            messages += _assistant_messages(request, turn.parts)
        else:
            messages += _other_messages(turn.role, turn.parts)
    body = request.sampling | present(
        messages=messages,
        max_tokens=request.max_output_tokens,
        reasoning_effort=request.effort,
        stop=request.stop or None,
    )
    if shape := request.answer_format:
        schema = {name: value for name, value in shape.items() if name != "type"}
        body["response_format"] = present(type=shape["type"], json_schema=schema or None)
    if tools := request.offered_tools():
        body["tools"] = [{"type": "function", "function": tool.as_function()} for tool in tools]
        body |= request.openai_tool_choice({"function": {"name": request.forced_tool}})
    return body


def _assistant_messages(request: NeutralRequest, parts: list[Part]) -> Iterator[Json]:
    message: Json = {"role": "assistant", "content": joined_text(parts) or None}
    for_next_call: Json = {}
    for part in parts:
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": part.arguments or "{}"}
            call = {"id": part.id, "type": "function", "function": function, **for_next_call}
            message.setdefault("tool_calls", []).append(call)
            for_next_call = {}
        elif isinstance(part, Thought):
            needed = opened("chat", part.seal) if part.seal else {}
            if needed is None:
                request.dropped.add("reasoning")
            elif "extra_content" in needed:
                for_next_call = {"extra_content": needed["extra_content"]}
            elif part.text:
                name = "reasoning" if needed.get("field") == "reasoning" else "reasoning_content"
                message[name] = message.get(name, "") + part.text
        elif not isinstance(part, Text):
            raise UntranslatableError("an image or a file in an assistant's turn")
    if message["content"] or "tool_calls" in message:
        yield message


def _other_messages(role: str, parts: list[Part]) -> Iterator[Json]:
    said: list[Text | Media] = []
    for part in parts:
        if isinstance(part, ToolResult):
            yield {"role": "tool", "tool_call_id": part.call_id, "content": part.text}
            # A tool's message holds only text, so what else it returned follows as the user's.
            if media := [each for each in part.content if isinstance(each, Media)]:
                said += [Text(f"The tool call {part.call_id} returned this:"), *media]
        elif isinstance(part, (Text, Media)):
            said.append(part)
    if any(isinstance(part, Media) for part in said):
        yield {"role": role, "content": [_written_part(part) for part in said]}
    elif said:
        yield {"role": role, "content": joined_text(said)}  # some servers take no list of parts


def _written_part(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.kind == "image":
        detail = "high" if part.detail == "original" else part.detail  # few servers know "original"
        return {"type": "image_url", "image_url": present(url=part.url, detail=detail)}
    if not part.url.startswith("data:"):
        raise UntranslatableError("a file given by its URL")
    return {"type": "file", "file": {"file_data": part.url, "filename": part.filename or "document.pdf"}}


class ChatReader:
    def __init__(self, reply: ReplyWriter) -> None:
        self._reply = reply
        self._thought_field = ""  # where the thought that is being written came, and so must go back
        self._call_keys: dict[Hashable, Hashable] = {}

    def read(self, event: Json) -> None:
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
            self._call_chunk(self._call(block, ""))

    def write_piece(self, block: Block, piece: str) -> None:
        if block.kind != "call":
            self._chunk({_FIELDS[block.kind]: piece})
        elif self.tool_of(block).kind != "custom":
            self._call_chunk({"function": {"arguments": piece}})

    def write_closing(self, block: Block) -> None:
        if block.seal:
            self._chunk({"reasoning_details": [{"index": self._seals_written, **_detail(block)}]})
            self._seals_written += 1
        elif block.kind == "call":
            if self.tool_of(block).kind == "custom":
                self._call_chunk(self._call(block, ""))
            self._calls_written += 1

    def write_end(self, usage: Usage) -> None:
        self._chunk({}, self.ending)
        options = self.body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            self.emit(self._envelope("chat.completion.chunk", choices=[], usage=as_openai_usage(usage)))
        self.emit(b"[DONE]")

    def _call(self, block: Block, arguments: str) -> Json:
        tool = self.tool_of(block)
        given = {"input": block.custom_input()} if tool.kind == "custom" else {"arguments": arguments}
        return {"id": block.call_id, "type": tool.kind, tool.kind: {"name": tool.name, **given}}

    def _call_chunk(self, call: Json) -> None:
        self._chunk({"tool_calls": [{"index": self._calls_written, **call}]})

    def _chunk(self, delta: Json, ending: str | None = None) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": ending}
        self.emit(self._envelope("chat.completion.chunk", choices=[choice]))

    def _envelope(self, kind: str, **fields: object) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, **fields}


def _detail(block: Block) -> Json:
    """OpenRouter's field for it, which many clients know to send back."""
    return present(type="reasoning.encrypted", data=block.seal, text=block.text or None)
