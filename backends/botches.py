"""Tell a reply that only looks like an answer. Only a known good ending, with an answer, is a success."""

from proberoute.backends.apis.api import Reading
from proberoute.backends.client import json_value
from proberoute.backends.request import ModelRequest
from proberoute.backends.transcript import Transcript
from proberoute.probes.final_answer import after_thinking


def botch_in(request: ModelRequest, tools: object, reading: Reading, answer: Transcript) -> str | None:
    """What is wrong with a reply that has ended, if anything. `tools` are as the backend got them."""
    if reading.is_pending:
        return None if request.body.get("background") else "it is not finished"
    if reading.odd_ending:
        return f"it ended with {reading.odd_ending!r}"
    if reading.cut_off and not request.max_output_tokens:
        return "it was cut off, though the request set no limit"
    is_only_thinking = bool(answer.text) and not after_thinking(answer.text or "").strip()
    if not reading.finishes or not (reading.has_action or (reading.has_text and not is_only_thinking)):
        return "it holds no answer"
    if any(_is_malformed(tools, *call) for call in answer.tool_calls()):
        return "a tool call is malformed"
    if reading.has_action or reading.cut_off:
        return None
    if request.requires_a_call:
        return "it calls no tool, though the request requires one"
    if request.answer_format in ("json_object", "json_schema") and answer.text and not _is_json(answer.text):
        return "it is not the JSON that the request asks for"
    return None


def _is_json(text: str) -> bool:
    return json_value(text.encode(errors="replace")) is not None


def _is_malformed(tools: object, name: str, arguments: str) -> bool:
    """A call to a tool that was not offered, or with arguments that are no JSON object."""
    offered: dict[str | None, object] = {}
    for tool in tools if isinstance(tools, list) else ():
        inner = tool.get("function") or tool.get("custom") or tool if isinstance(tool, dict) else None
        if not isinstance(inner, dict) or tool.get("type") not in (None, "function", "custom"):
            offered[None] = "any"  # such a tool may bring others, which the request does not name
        else:
            offered[inner.get("name") and str(inner["name"])] = tool.get("type")
    if name not in offered and offered and None not in offered:
        return True
    takes_json = offered.get(name, offered.get(None)) in (None, "function")
    return takes_json and not (
        name and isinstance(json_value((arguments or "{}").encode(errors="replace")), dict)
    )
