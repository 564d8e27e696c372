"""Messages requests, into and out of the neutral form."""

import json
from typing import Any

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
    flat_name,
    joined_text,
    json_text,
    portable,
    present,
    sampling_of,
    unknown,
)
from proberoute.backends.translate.seals import opened

DEFAULT_MAX_TOKENS = 32_000  # the API needs a limit, and every current Claude model takes this one
_READ = {
    "model",
    "messages",
    "system",
    "stream",
    "tools",
    "tool_choice",
    "max_tokens",
    "temperature",
    "top_p",
}
_READ |= {"stop_sequences", "thinking", "output_config", "output_format"}
_HARMLESS = {
    "metadata",
    "cache_control",
    "context_management",
    "service_tier",
    "speed",
    "top_k",
    "diagnostics",
}
_BILLING_LINE = (
    "x-anthropic-billing-header:"  # Claude Code's first system block, which is for Anthropic alone
)


def read(body: Json) -> NeutralRequest:
    output, choice = body.get("output_config") or {}, body.get("tool_choice") or {"type": "auto"}
    request = NeutralRequest(
        tool_choice="required" if choice["type"] in ("any", "tool") else choice["type"],
        forced_tool=flat_name(choice["name"]) if choice["type"] == "tool" else None,
        one_call_at_most=bool(choice.get("disable_parallel_tool_use")),
        effort=output.get("effort"),
        max_output_tokens=body.get("max_tokens"),
        sampling=sampling_of(body),
        stop=body.get("stop_sequences") or [],
    )
    request.check_fields(body, _READ, _HARMLESS)
    request.check_fields(output, ("effort", "format"), ("task_budget",), "output_config.")
    if thinking := body.get("thinking"):
        _read_thinking(request, thinking)
    if shape := output.get("format") or body.get("output_format"):
        request.answer_format = {
            "type": shape["type"],
            "name": "answer",
            "schema": shape["schema"],
            "strict": True,
        }
    for tool in body.get("tools") or ():
        _read_tool(request, tool)
    messages = [{"role": "system", "content": body.get("system")}, *body["messages"]]
    last_user = max(at for at, message in enumerate(messages) if message["role"] == "user")
    for at, message in enumerate(messages):
        _read_message(request, message, message.get("clear_at") == "next_user_message" and at < last_user)
    _refuse_a_begun_answer(request)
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
            request.add(
                role, Thought(block.get("thinking") or "", block.get("signature") or block.get("data"))
            )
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


def _refuse_a_begun_answer(request: NeutralRequest) -> None:
    if request.turns and request.turns[-1].role == "assistant":
        raise UntranslatableError("a last turn by the assistant, which only Messages goes on writing")


def write(request: NeutralRequest) -> Json:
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
    mode = (
        "tool" if request.forced_tool else {"required": "any"}.get(request.tool_choice, request.tool_choice)
    )
    one_call = request.one_call_at_most and mode != "none"
    return present(type=mode, name=request.forced_tool, disable_parallel_tool_use=one_call or None)


def _settings(request: NeutralRequest) -> Json:
    settings, output = dict(request.sampling), dict[str, Any]()
    if shape := request.answer_format:
        if shape["type"] != "json_schema":
            raise UntranslatableError("a JSON answer with no schema")
        output["format"] = {"type": "json_schema", "schema": shape["schema"]}
    if request.effort and request.effort != "none":
        output["effort"] = "low" if request.effort == "minimal" else request.effort
        if not request.forced_tool and request.tool_choice != "required":  # refused together with thinking
            request.dropped.update(settings)  # and so are these
            settings = {
                "thinking": present(type="adaptive", display="summarized" if request.wants_thoughts else None)
            }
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
