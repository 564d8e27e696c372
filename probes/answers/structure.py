"""Answers that are data: tool calls and JSON, and whether they fit the schema that the request gave."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

# Broken: an unknown tool, no JSON, or a required key left out. A misfit, such as "3" for 3, may still serve.
Fit = Literal["fits", "misfits", "broken"]

_TYPES: dict[str, type | tuple[type, ...]] = {
    "object": dict,
    "array": list,
    "string": str,
    "boolean": bool,
    "null": type(None),
    "number": (int, float),
    "integer": (int, float),
}
_MAX_VALUES = 10_000


def parsed(text: str) -> Any:
    """The object or list that a text holds, with or without a code fence; otherwise None."""
    bare = text.strip().removeprefix("```json").strip("`").strip()
    try:
        return json.loads(bare, strict=False) if bare.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def tool_calls(text: str) -> list[dict[str, Any]]:
    """An answer's text has a line of JSON for each call."""
    lines = (parsed(line) for line in text.split("\n") if line.startswith('{"name"'))
    return [call for call in lines if call and call.keys() == {"name", "arguments"}]


def leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """Each plain value, with the keys that lead to it. The order of a list is ignored."""
    pending = [("", value)]
    for path, each in pending:
        if len(pending) > _MAX_VALUES:
            return
        if isinstance(each, dict):
            pending += [(f"{path[-200:]}/{key}", inner) for key, inner in each.items()]
        elif isinstance(each, list):
            pending += [(path, inner) for inner in each]
        else:
            yield path, each


def fit_to_request(text: str, params: Mapping[str, Any]) -> Fit:
    """How well each call fits its tool, or the text the JSON that was asked for."""
    if params.get("tools") and (calls := tool_calls(text)):
        schemas = dict(_tool_schemas(params["tools"]))
        if not all(isinstance(call["arguments"], dict) and str(call["name"]) in schemas for call in calls):
            return "broken"
        fits = {_fit(call["arguments"], schemas[str(call["name"])]) for call in calls}
        return "broken" if "broken" in fits else "misfits" if "misfits" in fits else "fits"
    wanted = _at(params, "response_format") or _at(params, "text", "format")
    wanted = wanted or _at(params, "output_config", "format") or _at(params, "output_format")
    if _at(wanted, "type") not in ("json_object", "json_schema"):
        return "fits"
    schema = _at(wanted, "json_schema", "schema") or _at(wanted, "schema")
    return "broken" if (value := parsed(text)) is None else _fit(value, schema)


def _tool_schemas(tools: Any) -> Iterator[tuple[str, Any]]:
    """In the words of any of the three APIs."""
    for tool in tools if isinstance(tools, list) else ():
        described = _at(tool, "function") or tool
        yield str(_at(described, "name")), _at(described, "parameters") or _at(described, "input_schema")


def _fit(value: Any, root: Any) -> Fit:
    """Types, required and unknown keys, and enums.

    A full validator would run a client's regular expressions, and might fetch its references.
    """
    pending = [(value, root)]
    fit: Fit = "fits"
    for each, schema in pending:
        if len(pending) > _MAX_VALUES:
            break
        if isinstance(reference := _at(schema, "$ref"), str):
            schema = _at(root, *reference.split("/")[1:]) if reference.startswith("#") else None
        if not isinstance(schema, dict):
            continue
        kinds = schema.get("type") if isinstance(schema.get("type"), list) else [schema.get("type")]
        if not any(isinstance(each, _TYPES.get(str(kind), object)) for kind in kinds or [None]):
            fit = "misfits"
        elif isinstance(each, list):
            pending += [(inner, schema.get("items")) for inner in each]
        elif isinstance(each, dict):
            required, known = schema.get("required"), _at(schema, "properties")
            if isinstance(required, list) and any(str(key) not in each for key in required):
                return "broken"
            is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
            if is_closed and any(_at(known, key) is None for key in each):
                fit = "misfits"
            pending += [(inner, _at(known, key)) for key, inner in each.items()]
        elif isinstance(schema.get("enum"), list) and each not in schema["enum"]:
            fit = "misfits"
    return fit


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
