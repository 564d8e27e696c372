"""Chat Completions requests, into and out of the neutral form."""

from collections.abc import Iterator

from proberoute.backends.apis.api import Json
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
    custom_call,
    flat_name,
    joined_text,
    present,
    sampling_of,
    unknown,
)
from proberoute.backends.translate.seals import opened

_READ = {"model", "messages", "stream", "stream_options", "tools", "tool_choice", "parallel_tool_calls"}
_READ |= {
    "response_format",
    "reasoning_effort",
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "top_p",
}
_READ |= {"stop", "n", "modalities"}
# OpenAI's two APIs share these. None changes what is asked.
BOOKKEEPING = {"user", "safety_identifier", "metadata", "store", "service_tier", "prompt_cache_key"}
BOOKKEEPING |= {"prompt_cache_retention", "prompt_cache_options"}
_HARMLESS = BOOKKEEPING | {
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "top_k",
    "verbosity",
    "prediction",
}


def read(body: Json) -> NeutralRequest:
    stop = body.get("stop") or []
    request = NeutralRequest(
        one_call_at_most=body.get("parallel_tool_calls") is False,
        effort=body.get("reasoning_effort"),
        max_output_tokens=body.get("max_completion_tokens") or body.get("max_tokens"),
        sampling=sampling_of(body),
        stop=[stop] if isinstance(stop, str) else stop,
    )
    request.check_fields(body, _READ, _HARMLESS)
    if (body.get("n") or 1) != 1 or (body.get("modalities") or ["text"]) != ["text"]:
        raise UntranslatableError("`n` or `modalities`")
    if (shape := body.get("response_format")) and shape["type"] != "text":
        request.answer_format = {"type": shape["type"], **(shape.get("json_schema") or {})}
    for tool in body.get("tools") or ():
        _read_tool(request, tool)
    if isinstance(choice := body.get("tool_choice") or "auto", str):
        request.tool_choice = choice
    elif choice["type"] in ("function", "custom"):
        request.forced_tool = flat_name(choice[choice["type"]]["name"])
    else:
        raise unknown("a tool_choice", choice["type"])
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


def write(request: NeutralRequest) -> Json:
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
        if request.forced_tool:
            body["tool_choice"] = {"type": "function", "function": {"name": request.forced_tool}}
        elif request.tool_choice != "auto":
            body["tool_choice"] = request.tool_choice
        if request.one_call_at_most:
            body["parallel_tool_calls"] = False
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
