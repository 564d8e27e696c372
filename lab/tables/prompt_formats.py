"""Prompts as OpenAI's batch and fine-tuning files hold them, and conversations in a table's cell."""

from typing import Any

import orjson

from proberoute.probes.conversation import message_text

Conversation = list[dict[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_BATCH_KEYS = ("custom_id", "method", "url", "body")
_NOT_PARAMS = ("model", "messages", "prompt", "stream", "stream_options", "n")


def flatten_record(record: dict[str, Any]) -> dict[str, Any]:
    """One JSON line as a row of a PROMPTS table. A line that is already one stays as it is."""
    if isinstance(body := record.get("body"), dict):
        rest = {key: value for key, value in record.items() if key not in _BATCH_KEYS}
        return {"id": record.get("custom_id"), **_batch_request(body), **rest}
    if "preferred_output" in record and isinstance(record.get("input"), dict):
        request, answer = record["input"], record["preferred_output"]
        if isinstance(request.get("messages"), list) and isinstance(answer, list):
            return flatten_record(request | {"messages": request["messages"] + answer})
    if "tools" in record:
        record["params"] = {key: record.pop(key) for key in ("tools", "parallel_tool_calls") if key in record}
    if "completion" in record:
        record.setdefault("reference", record.pop("completion"))
    return record


def _batch_request(body: dict[str, Any]) -> dict[str, Any]:
    if "input" not in body:
        params = {key: value for key, value in body.items() if key not in _NOT_PARAMS}
        return {"prompt": body.get("prompt"), "messages": body.get("messages"), "params": params or None}
    # A Responses request. Its other settings have no meaning in the chat API, in which prompts are sent.
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    turns = body["input"] if isinstance(body["input"], list) else [{"role": "user", "content": body["input"]}]
    return {"messages": system + [_as_chat_message(turn) for turn in turns]}


def _as_chat_message(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    content = turn.get("content")
    if isinstance(content, list):
        content = [
            {"type": "text", "text": part["text"]} if isinstance(part, dict) and "text" in part else part
            for part in content
        ]
    return {"role": turn.get("role"), "content": content}


def parse_conversation(cell: Any) -> tuple[Conversation, str | None]:
    """The messages to send and, where a training example ends in the wanted answer, that answer."""
    messages = orjson.loads(cell) if isinstance(cell, str) else _without_nulls(cell)
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise ValueError("not a list of messages")
    for message in messages:
        message.pop("weight", None)  # for fine-tuning only
        message["role"] = message["role"].strip().lower()
        if message["role"] not in _ROLES:
            raise ValueError(f"using the unknown role {message['role'][:20]!r}")
    answer = message_text(messages.pop()) if messages and messages[-1]["role"] == "assistant" else None
    if not any(message.get("content") for message in messages):
        raise ValueError("without a question")
    return messages, answer or None


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, dict) and isinstance(part.get("text", ""), str) for part in content)
    return content is None or isinstance(content, str)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every message every field that any message has."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
