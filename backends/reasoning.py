"""Fit a request's reasoning settings to a well-known model. A client chose them for the strong one."""

from typing import Any

from proberoute.backends.client import Json
from proberoute.router.known import EFFORTS, ApiName, KnownModel, known_model

_EFFORT_AT = {"chat": "reasoning_effort", "responses": "reasoning.effort", "messages": "output_config.effort"}
_LEAST_BUDGET_TOKENS = 1024
_MOST_BUDGET_TOKENS = 16_000


def effort_of(body: Json, api: ApiName) -> Any:
    return _read(body, _EFFORT_AT[api])


def with_effort(body: Json, api: ApiName, effort: Any) -> Json:
    return _with(body, _EFFORT_AT[api], effort)


def fit_reasoning(model: str, body: Json, api: ApiName) -> tuple[Json, list[str]]:
    """The body with the nearest settings that this model takes, and the names of those that changed."""
    known = known_model(model)
    if known.efforts is None or bool(version := known.claude_version) != (api == "messages"):
        return body, []  # behind another maker's API, the host translates them
    wanted = {_EFFORT_AT[api]: _nearest_effort(known, body, api)}
    wanted |= _for_claude(model, version, body) if version else _for_openai(known, body, api)
    changed = [name for name, value in wanted.items() if value != _read(body, name)]
    for name in changed:
        body = _with(body, name, wanted[name])
    return body, changed


def _nearest_effort(known: KnownModel, body: Json, api: ApiName) -> Any:
    effort = effort_of(body, api)
    levels = [each for each in known.efforts or () if (api, each) != ("chat", "max")]  # Chat refuses it
    if api == "chat" and body.get("tools") and (allowed := known.effort_beside_chat_tools) != "any":
        return "none" if "none" in (allowed, effort) else None
    if not levels or effort not in EFFORTS:
        return effort if levels else None
    # Of two that are as near, one that still thinks, and then the cheaper.
    asked = EFFORTS.index(effort)
    return min(levels, key=lambda level: (abs(EFFORTS.index(level) - asked), level == "none"))


def _for_openai(known: KnownModel, body: Json, api: ApiName) -> Json:
    wanted: Json = {} if known.takes_verbosity else {"verbosity" if api == "chat" else "text.verbosity": None}
    if api == "responses" and not known.efforts:
        wanted["reasoning"] = None
        if isinstance(include := body.get("include"), list):
            wanted["include"] = [each for each in include if each != "reasoning.encrypted_content"]
    return wanted


def _for_claude(model: str, version: float, body: Json) -> Json:
    wanted: Json = {} if version >= 4.6 and "opus" in model else {"speed": None}
    mode, limit = _read(body, "thinking.type"), body.get("max_tokens")
    if mode == "enabled" and version >= 4.7:
        wanted |= {"thinking.type": "adaptive", "thinking.budget_tokens": None}
    elif mode in ("adaptive", "enabled") and version < (4.6 if mode == "adaptive" else 3.7):
        forces_a_tool = _read(body, "tool_choice.type") in ("any", "tool")
        if (
            version >= 3.7
            and isinstance(limit, int)
            and limit >= 2 * _LEAST_BUDGET_TOKENS
            and not forces_a_tool
        ):
            wanted["thinking"] = {"type": "enabled", "budget_tokens": min(limit // 2, _MOST_BUDGET_TOKENS)}
        else:
            wanted["thinking"] = None
            if isinstance(edits := _read(body, "context_management.edits"), list):  # these need thinking on
                kept = [edit for edit in edits if not str(_read(edit, "type")).startswith("clear_thinking")]
                wanted["context_management.edits"] = kept or None
    return wanted


def _read(holder: Any, path: str) -> Any:
    for key in path.split("."):
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder


def _with(holder: Any, path: str, value: Any) -> Json:
    """A copy with this value at a dotted path. None removes it, and any object that this leaves empty."""
    holder = holder if isinstance(holder, dict) else {}
    key, _, rest = path.partition(".")
    value = (_with(holder.get(key), rest, value) or None) if rest else value
    return {name: each for name, each in (holder | {key: value}).items() if name != key or value is not None}
