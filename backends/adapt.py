"""The changes that a backend's config asks for, or its model or host is known to need. The rest is kept."""

import hashlib
import re
from typing import Any

from proberoute.backends.apis.api import OUTPUT_LIMITS
from proberoute.backends.reasoning import effort_of, fit_reasoning, with_effort
from proberoute.router.config import BackendConfig
from proberoute.router.known import (
    MISTRAL_ID_LENGTH,
    ApiName,
    claude_version,
    is_mistral,
    is_reasoning_model,
    known_output_limit,
    refused_params,
)

Json = dict[str, Any]

_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")
_REASONING_TYPES = ("reasoning", "thinking", "redacted_thinking")


def adapt_body(backend: BackendConfig, body: Json, api: ApiName = "chat") -> tuple[Json, list[str]]:
    """The body for this backend, and the parameters that it did not get as asked. `body` is not changed."""
    body = {**body, "model": backend.model}
    reasons = api == "chat" and is_reasoning_model(backend.model)
    renames = {"max_tokens": "max_completion_tokens"} if reasons else {}
    renames |= (backend.host.renames if api == "chat" else {}) | backend.rename
    for old, new in renames.items():
        # Messages requires `max_tokens`, so a rename meant for Chat Completions would break it.
        if old in body and (api, old) != ("messages", "max_tokens"):
            value = body.pop(old)
            if body.get(new) is None:
                body[new] = value

    params = {
        renames.get(name, name) if api == "chat" else name: value for name, value in backend.params.items()
    }
    if "reasoning_effort" in params:
        effort = params.pop("reasoning_effort")
        params = with_effort(params, api, effort)
    body = _merged(body, params)

    dropped = [name for name in backend.drop if name not in params and body.pop(name, None) is not None]
    if most := known_output_limit(backend.model):
        over = [name for name in OUTPUT_LIMITS if isinstance(body.get(name), int) and body[name] > most]
        body, dropped = body | dict.fromkeys(over, most), dropped + over
    body, fitted = fit_reasoning(backend.model, body, api)
    refused = [*backend.host.refuses, *refused_params(backend.model, effort_of(body, api))]
    if (claude_version(backend.model) or 0) >= 4.1 and body.get("temperature") is not None:
        refused.append("top_p")  # it takes only one of the two
    dropped += fitted + [name for name in refused if name not in params and body.pop(name, None) is not None]

    key = "input" if api == "responses" else "messages"
    if isinstance(body.get(key), list):
        body[key] = _adapt_history(backend, body[key], api)
    return body, dropped


def _merged(base: Json, changes: Json) -> Json:
    return base | {
        name: _merged(base[name], value)
        if isinstance(value, dict) and isinstance(base.get(name), dict)
        else value
        for name, value in changes.items()
    }


def _adapt_history(backend: BackendConfig, history: list[Json], api: ApiName) -> list[Json]:
    if not (backend.developer_role and backend.host.developer_role):
        history = [turn | {"role": "system"} if turn.get("role") == "developer" else turn for turn in history]
    if backend.reasoning_history == "strip":
        history = [_without_reasoning(turn) for turn in history if not _is_reasoning(turn)]
    if api != "chat":
        return history
    if backend.reasoning_history == "require":
        history = [_with_reasoning(turn) if turn.get("role") == "assistant" else turn for turn in history]
    usual = MISTRAL_ID_LENGTH if is_mistral(backend.model) else backend.host.max_tool_id_length
    if length := backend.max_tool_id_length or usual:
        history = [_with_short_ids(turn, length) for turn in history]
    return history


def _is_reasoning(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in _REASONING_TYPES


def _without_reasoning(turn: Json) -> Json:
    turn = {name: value for name, value in turn.items() if name not in _REASONING_FIELDS}
    if isinstance(turn.get("content"), list):
        turn["content"] = [part for part in turn["content"] if not _is_reasoning(part)]
    return turn


def _with_reasoning(turn: Json) -> Json:
    return turn | {"reasoning_content": turn.get("reasoning_content") or turn.get("reasoning") or ""}


def _with_short_ids(turn: Json, length: int) -> Json:
    """Another provider's call ids may be refused. A hash changes a call and its result alike."""
    fits = re.compile(
        rf"[A-Za-z0-9]{{{length}}}" if length == MISTRAL_ID_LENGTH else rf"[\w-]{{1,{length}}}", re.ASCII
    )

    def shortened(holder: Any, key: str) -> Any:
        call_id = holder.get(key) if isinstance(holder, dict) else None
        if not isinstance(call_id, str) or fits.fullmatch(call_id):
            return holder
        return holder | {key: hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:length]}

    if isinstance(turn.get("tool_calls"), list):
        turn = turn | {"tool_calls": [shortened(call, "id") for call in turn["tool_calls"]]}
    changed: Json = shortened(turn, "tool_call_id")
    return changed
