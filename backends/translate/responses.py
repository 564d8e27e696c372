"""Responses: requests and replies, into and out of the neutral forms."""

from collections.abc import Hashable, Iterator
from functools import cached_property
from itertools import groupby

from proberoute.backends.apis.api import Json
from proberoute.backends.translate.reply import Block, Kind, ReplyWriter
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
    Turn,
    UntranslatableError,
    as_parts,
    custom_call,
    flat_name,
    joined_text,
    json_text,
    portable,
    present,
    unknown,
)
from proberoute.backends.translate.seals import new_id, opened, sealed
from proberoute.backends.usage import Usage, as_openai_usage

_READ = OPENAI_FIELDS | {"input", "instructions", "text", "reasoning", "max_output_tokens", "include"}
_HARMLESS = OPENAI_BOOKKEEPING | {"client_metadata", "truncation", "max_tool_calls", "context_management"}
_DELTA_KINDS: dict[str, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "refusal",
    "response.reasoning_summary_text.delta": "thought",
    "response.reasoning_text.delta": "thought",
}
_STREAM_NAMES = {"text": "output_text", "refusal": "refusal", "thought": "reasoning_summary_text"}
_ID_PREFIXES = {"thought": "rs", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# A response repeats these fields of its request.
_ECHOED: Json = dict.fromkeys(["instructions", "max_output_tokens", "metadata", "reasoning", "temperature"])
_ECHOED |= {"text": None, "top_p": None, "tool_choice": "auto", "parallel_tool_calls": True}


def read_request(body: Json) -> NeutralRequest:
    reasoning, text = body.get("reasoning") or {}, body.get("text") or {}
    request = NeutralRequest(
        effort=reasoning.get("effort"),
        wants_thoughts=bool(reasoning.get("summary")),
        max_output_tokens=body.get("max_output_tokens"),
    )
    request.check_fields(body, _READ, _HARMLESS)
    request.check_fields(reasoning, ("effort", "summary"), ("context", "generate_summary"), "reasoning.")
    request.check_fields(text, ("format",), ("verbosity",), "text.")
    if "message.output_text.logprobs" in (body.get("include") or ()):
        raise UntranslatableError("log-probabilities")
    if body.get("store") is not False:  # it is on unless it is turned off
        request.dropped.add("store")
    if (shape := text.get("format")) and shape["type"] != "text":
        request.answer_format = shape
    _read_tools(request, body.get("tools") or [], {})
    request.read_openai_tool_choice(body)
    request.add("system", Text(body.get("instructions") or ""))
    items = body.get("input") or []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        _read_item(request, item)
    return request


def _read_tools(request: NeutralRequest, tools: list[Json], space: Json, found: bool = False) -> None:
    """`space` is the namespace that holds them, if any. `found`: a search returned them."""
    for tool in tools:
        kind, namespace = tool["type"], space.get("name")
        description = "\n\n".join(filter(None, [space.get("description"), tool.get("description")]))
        deferred = bool(tool.get("defer_loading")) and not found
        if kind == "namespace":
            _read_tools(request, tool["tools"], tool, found)
        elif kind == "function":
            schema, strict = tool.get("parameters"), bool(tool.get("strict"))
            request.add_tool(Tool(tool["name"], description, schema, strict, kind, namespace, deferred))
        elif kind == "custom":
            spec, grammar = tool | {"description": description}, tool.get("format") or {}
            request.add_custom_tool(spec, grammar, namespace=namespace, deferred=deferred)
        elif kind == "tool_search" and tool.get("execution") == "client":
            request.add_tool(Tool(kind, description, tool.get("parameters"), kind=kind))
        elif is_cached_search(tool):
            request.dropped.add("tools.web_search")
        else:
            raise unknown("a tool", kind)


def is_cached_search(tool: Json) -> bool:
    """Codex adds this search of an offline index to its requests, unasked. A backend may do without it."""
    return tool.get("type") == "web_search" and tool.get("external_web_access") is False


def _read_item(request: NeutralRequest, item: Json) -> None:
    kind = item.get("type") or "message"
    if kind == "message":
        if (role := item["role"]) not in ("system", "developer", "user", "assistant"):
            raise unknown("a message", role)
        request.add("system" if role == "developer" else role, *_read_content(request, item["content"]))
    elif kind == "reasoning":
        text = "\n\n".join(part["text"] for part in item.get("content") or item.get("summary") or ())
        request.add("assistant", Thought(text, item.get("encrypted_content")))
    elif kind == "function_call":
        name = flat_name(item["name"], item.get("namespace"))
        request.add("assistant", ToolCall(item["call_id"], name, item["arguments"]))
    elif kind == "custom_tool_call":
        name = flat_name(item["name"], item.get("namespace"))
        request.add("assistant", custom_call(item["call_id"], name, item["input"]))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        request.add("user", ToolResult(item["call_id"], _read_content(request, item["output"])))
    elif kind == "tool_search_call" and item.get("execution") == "client":
        request.add("assistant", ToolCall(item["call_id"], "tool_search", json_text(item["arguments"])))
    elif kind == "tool_search_output" and item.get("execution") == "client":
        _read_tools(request, item["tools"], {}, found=True)
        _read_tools(only_these := NeutralRequest(), item["tools"], {})
        loaded = Text(f"These tools can now be called: {', '.join(only_these.tools) or 'none'}")
        request.add("user", ToolResult(item["call_id"], [loaded]))
    elif kind == "additional_tools":
        _read_tools(request, item["tools"], {})
    else:
        raise unknown("an item", kind)


def _read_content(request: NeutralRequest, content: str | list[Json]) -> list[Text | Media]:
    parts: list[Text | Media] = []
    for part in as_parts(content, "input_text"):
        request.note_hints(part)
        kind = part["type"]
        if kind in ("input_text", "output_text", "refusal"):
            parts.append(Text(part["refusal" if kind == "refusal" else "text"]))
        elif kind == "input_image" and part.get("image_url"):
            parts.append(Media("image", part["image_url"], detail=part.get("detail")))
        elif kind == "input_file" and (url := part.get("file_data") or part.get("file_url")):
            parts.append(Media("file", url, part.get("filename")))
        else:
            raise unknown("a part", kind)
    return parts


def write_request(request: NeutralRequest) -> Json:
    if request.stop:
        raise UntranslatableError("stop sequences")
    body = request.sampling | present(
        instructions=joined_text(request.system) or None,
        input=[item for turn in request.turns for item in _items(request, turn)],
        max_output_tokens=request.max_output_tokens,
        text=request.answer_format and {"format": request.answer_format},
        store=False,  # the client cannot refer to it
    )
    if request.effort:
        body["reasoning"] = present(effort=request.effort, summary="auto" if request.wants_thoughts else None)
        body["include"] = ["reasoning.encrypted_content"]
    if tools := request.offered_tools():
        # Here a function is strict unless it says otherwise.
        body["tools"] = [{"type": "function", "strict": False, **tool.as_function()} for tool in tools]
        body |= request.openai_tool_choice({"name": request.forced_tool})
    return body


def _items(request: NeutralRequest, turn: Turn) -> Iterator[Json]:
    for is_content, run in groupby(turn.parts, lambda part: isinstance(part, (Text, Media))):
        parts = list(run)
        if not is_content:
            yield from filter(None, (_item(request, part) for part in parts))
        elif all(isinstance(part, Text) for part in parts):
            yield {"role": turn.role, "content": joined_text(parts)}
        else:
            yield {"role": turn.role, "content": [_written_part(part) for part in parts]}


def _item(request: NeutralRequest, part: Part) -> Json | None:
    if isinstance(part, ToolCall):
        call = {"call_id": portable(part.id), "name": part.name, "arguments": part.arguments or "{}"}
        return {"type": "function_call", **call}
    if isinstance(part, ToolResult):
        media = [_written_part(each) for each in part.content if isinstance(each, Media)]
        output = [_written_part(Text(part.text)), *media] if media else part.text
        return {"type": "function_call_output", "call_id": portable(part.call_id), "output": output}
    assert isinstance(part, Thought)
    if needed := opened("responses", part.seal):
        summary = [{"type": "summary_text", "text": part.text}] if part.text else []
        return {"type": "reasoning", "summary": summary, "encrypted_content": needed["encrypted_content"]}
    request.dropped.add("reasoning")
    return None


def _written_part(part: Part) -> Json:
    if not isinstance(part, Media):
        return {"type": "input_text", "text": joined_text([part])}
    if part.kind == "image":
        return {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}
    if part.url.startswith("data:"):
        return {"type": "input_file", "file_data": part.url, "filename": part.filename or "document.pdf"}
    return {"type": "input_file", "file_url": part.url}


class ResponsesReader:
    def __init__(self, reply: ReplyWriter) -> None:
        self._reply = reply
        # Items whose text came in pieces, and items that are whole. The rest is read where it first shows.
        self._streamed: set[Hashable] = set()
        self._done: set[Hashable] = set()

    def read(self, event: Json) -> None:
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
        empty = block.emptied()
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
        elif self.tool_of(block).kind == "function":  # the others' arguments change shape once they are whole
            self._event("function_call_arguments.delta", **self._place, delta=piece)

    def write_closing(self, block: Block) -> None:
        item = self._item(self.written, block)
        if block.kind != "call":
            text = {k: v for k, v in _part(block).items() if k not in ("type", "annotations")}
            self._event(f"{_STREAM_NAMES[block.kind]}.done", **self._place, **text)
            self._event(f"{_part_name(block)}.done", **self._place, part=_part(block))
        elif item["type"] == "function_call":
            call = {"name": item["name"], "arguments": block.text}
            self._event("function_call_arguments.done", **self._place, **call)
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
            arguments = block.arguments() or {}
            return item | present(type="tool_search_call", execution="client", arguments=arguments)
        item |= present(name=tool.name, namespace=tool.namespace)
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": block.custom_input()}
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
        self.emit({"type": kind, "sequence_number": self.events_written, **fields}, kind)


def _part_name(block: Block) -> str:
    return "reasoning_summary_part" if block.kind == "thought" else "content_part"


def _part(block: Block) -> Json:
    if block.kind == "thought":
        return {"type": "summary_text", "text": block.text}
    if block.kind == "refusal":
        return {"type": "refusal", "refusal": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
