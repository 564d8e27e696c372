"""Responses requests, into and out of the neutral form."""

from collections.abc import Iterator
from itertools import groupby

from proberoute.backends.apis.api import Json
from proberoute.backends.translate.chat_request import BOOKKEEPING
from proberoute.backends.translate.request import (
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
    sampling_of,
    unknown,
)
from proberoute.backends.translate.seals import opened

_READ = {"model", "input", "instructions", "stream", "stream_options", "tools", "tool_choice", "text"}
_READ |= {"parallel_tool_calls", "reasoning", "max_output_tokens", "temperature", "top_p", "include"}
_HARMLESS = BOOKKEEPING | {"client_metadata", "truncation", "max_tool_calls", "context_management"}


def read(body: Json) -> NeutralRequest:
    reasoning, text = body.get("reasoning") or {}, body.get("text") or {}
    request = NeutralRequest(
        one_call_at_most=body.get("parallel_tool_calls") is False,
        effort=reasoning.get("effort"),
        wants_thoughts=bool(reasoning.get("summary")),
        max_output_tokens=body.get("max_output_tokens"),
        sampling=sampling_of(body),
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
    _read_tools(request, body.get("tools") or [])
    if isinstance(choice := body.get("tool_choice") or "auto", str):
        request.tool_choice = choice
    elif choice["type"] in ("function", "custom"):
        request.forced_tool = flat_name(choice["name"], choice.get("namespace"))
    else:
        raise unknown("a tool_choice", choice["type"])
    request.add("system", Text(body.get("instructions") or ""))
    items = body.get("input") or []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        _read_item(request, item)
    return request


def _read_tools(
    request: NeutralRequest, tools: list[Json], found: bool = False, space: Json | None = None
) -> None:
    """`found`: a search returned them. `space` is the namespace that holds them."""
    space = space or {}
    for tool in tools:
        kind = tool["type"]
        description = "\n\n".join(filter(None, [space.get("description"), tool.get("description")]))
        deferred = bool(tool.get("defer_loading")) and not found
        if kind == "namespace":
            _read_tools(request, tool["tools"], found, tool)
        elif kind == "function":
            schema, strict = tool.get("parameters"), bool(tool.get("strict"))
            request.add_tool(
                Tool(tool["name"], description, schema, strict, kind, space.get("name"), deferred)
            )
        elif kind == "custom":
            spec, grammar = tool | {"description": description}, tool.get("format") or {}
            request.add_custom_tool(spec, grammar, namespace=space.get("name"), deferred=deferred)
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
        _read_tools(request, item["tools"], found=True)
        _read_tools(only_these := NeutralRequest(), item["tools"])
        loaded = Text(f"These tools can now be called: {', '.join(only_these.tools) or 'none'}")
        request.add("user", ToolResult(item["call_id"], [loaded]))
    elif kind == "additional_tools":
        _read_tools(request, item["tools"])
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


def write(request: NeutralRequest) -> Json:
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
        if request.forced_tool:
            body["tool_choice"] = {"type": "function", "name": request.forced_tool}
        elif request.tool_choice != "auto":
            body["tool_choice"] = request.tool_choice
        if request.one_call_at_most:
            body["parallel_tool_calls"] = False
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
