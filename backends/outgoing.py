"""What is sent to one backend for one attempt. All that its config and the plan do not change stays."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from proberoute.backends.apis.api import OUTPUT_LIMITS, output_limit
from proberoute.backends.backend import Backend
from proberoute.backends.client import Deployment, Json, encode_json
from proberoute.backends.reasoning import effort_of, fit_reasoning, with_effort
from proberoute.backends.request import ModelRequest
from proberoute.backends.state import UNSIGNED, State, without_foreign_state
from proberoute.backends.translate.request import UntranslatableError
from proberoute.backends.translate.seals import is_ours
from proberoute.backends.translate.translation import Translation
from proberoute.router.config import BackendConfig
from proberoute.router.known import MISTRAL_ID_LENGTH, ApiName, Host, known_model

_API_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")  # they mean nothing in another API
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")
_REASONING_TYPES = ("reasoning", "thinking", "redacted_thinking")
SAMPLE_TEMPERATURE = 0.7


class Outgoing(NamedTuple):
    content: bytes
    headers: Mapping[str, str]
    dropped: list[str]  # the parameters that were left out
    output_limit: int | None
    is_capped: bool  # that limit is ours
    hides_usage: bool  # only the gateway asked for the stream's usage
    tools: object
    translation: Translation | None


def outgoing(
    request: ModelRequest,
    backend: Backend,
    deployment: Deployment,
    cap: int | None,
    sample: int | None,
    asks_usage: bool,
) -> Outgoing:
    api, headers, translation = backend.api_for(request), request.headers, None
    if backend.passes_through:
        body, dropped, cap = dict(request.body), list[str](), None
    else:
        body, lost = readable_at(deployment, request, api is not request.api), list[str]()
        if planned := backend.translation(request):
            translation, lost = _translated(request, body, planned, backend)
            body, headers = translation.body, {k: v for k, v in headers.items() if k not in _API_HEADERS}
        if sample is not None:
            body = sample_body(backend.config, body, sample)
        if cap and not request.surely_fits(backend.window - cap):
            cap = None  # hosts refuse a limit past the context window, which ends the answer sooner anyway
        # Before, so that the limit gets this backend's name for it, and after, in case its config sets one.
        body, dropped = adapt_body(deployment.config, (cap and api.with_limit(body, cap)) or body, api.name)
        body = (cap and api.with_limit(body, cap)) or body
        dropped = list(dict.fromkeys(lost + dropped))
    limit = output_limit(body)
    hides_usage = (
        request.streams and api.name == "chat" and _ask_for_usage(body, backend, asks_usage, dropped)
    )
    content = encode_json(body)
    headers = with_own_idempotency_key(headers, request.client, content, sample)
    is_capped = bool(cap) and limit == cap != request.max_output_tokens
    tools = body.get("tools") or body.get("functions")
    return Outgoing(content, headers, dropped, limit, is_capped, hides_usage, tools, translation)


def sample_body(backend: BackendConfig, body: Json, number: int) -> Json:
    """The body of one sample. Greedy or equally seeded, they would all be the same answer, paid for again."""
    if not body.get("temperature") and "temperature" in adapt_body(backend, body | {"temperature": 1})[0]:
        body = body | {"temperature": SAMPLE_TEMPERATURE}
    return body | {"seed": body["seed"] + number} if isinstance(body.get("seed"), int) else body


def with_own_idempotency_key(
    headers: Mapping[str, str], client: str, content: bytes, sample: int | None = None
) -> Mapping[str, str]:
    """A host gives one answer to all who send one key. Only a retry of this very call may share it."""
    if "idempotency-key" not in headers:
        return headers
    scope = repr((client, headers["idempotency-key"], sample)).encode()
    return {**headers, "idempotency-key": hashlib.sha256(scope + content).hexdigest()[:48]}


def _translated(
    request: ModelRequest, readable: Json, planned: Translation | str, backend: Backend
) -> tuple[Translation, list[str]]:
    """The translation, and what it leaves out. `planned` may hold reasoning that another backend made."""
    if isinstance(planned, str):
        raise UntranslatableError(planned)
    left_out = [name for name in backend.config.drop if request.body.get(name) is not None]
    left_out += [name for name in _API_HEADERS if "beta" in name and name in request.headers]
    if readable is not request.body:
        field = request.api.history_field
        body = planned.client_body | {field: readable[field]}
        planned = Translation(body, planned.client_api, planned.backend_api)
        left_out.append("reasoning")
    return planned, sorted({*planned.dropped, *left_out})


def readable_at(deployment: Deployment, request: ModelRequest, is_translated: bool = False) -> Json:
    """The body without what another backend made, which this one would refuse."""

    def is_foreign(state: State) -> bool:
        if state == UNSIGNED:  # its maker may need it back, but only in the middle of a tool loop
            is_its_loop = request.answered_call and deployment is request.home
            return not (is_its_loop or deployment.config.reasoning_history == "require")
        if is_translated:  # no ids are sent, and a seal is opened only for the backend that it came from
            return state.kind == "sealed" and request.makers.get(state) is not deployment
        return is_ours(state.value) or request.makers.get(state, deployment) is not deployment

    field = request.api.history_field
    if not (any(map(is_foreign, request.states)) and isinstance(request.body.get(field), list)):
        return request.body
    return request.body | {field: without_foreign_state(request.body[field], is_foreign)}


def _ask_for_usage(body: Json, backend: Backend, asks_usage: bool, dropped: list[str]) -> bool:
    """Changes `body`. Returns whether the client did not ask too, in OpenAI's way or in OpenRouter's."""
    options = body.get("stream_options") or {}
    if not isinstance(options, dict):
        return False
    if not asks_usage or "stream_options" in backend.config.drop:
        if body.pop("stream_options", None):
            dropped.append("stream_options")
        return False
    body["stream_options"] = options | {"include_usage": True}
    usage = body.get("usage")
    return not (options.get("include_usage") or (isinstance(usage, dict) and usage.get("include")))


def adapt_body(backend: BackendConfig, body: Json, api: ApiName = "chat") -> tuple[Json, list[str]]:
    """A copy of the body as this backend's config, model and host need it, and the parameters that it
    did not get as asked."""
    model, host, known = backend.model, backend.host, known_model(backend.model)
    body = {**body, "model": model}
    renames = {"max_tokens": "max_completion_tokens"} if api == "chat" and known.is_openai_reasoner else {}
    renames |= (host.renames if api == "chat" else {}) | backend.rename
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
    body = _merged(body, params) if params else body

    dropped = [name for name in backend.drop if name not in params and body.pop(name, None) is not None]
    if most := known.output_limit:
        over = [name for name in OUTPUT_LIMITS if isinstance(body.get(name), int) and body[name] > most]
        body, dropped = body | dict.fromkeys(over, most), dropped + over
    refused = list(host.refuses)
    if known.efforts is not None or known.is_openai_reasoner:  # a well-known model
        body, fitted = fit_reasoning(model, body, api)
        dropped, refused = dropped + fitted, [*refused, *known.refused_params(effort_of(body, api))]
        if known.claude_version >= 4.1 and body.get("temperature") is not None:
            refused.append("top_p")  # it takes only one of the two
    dropped += [name for name in refused if name not in params and body.pop(name, None) is not None]

    key = "input" if api == "responses" else "messages"
    if isinstance(body.get(key), list):
        body[key] = _adapt_history(backend, host, body[key], api)
    return body, dropped


def _merged(base: Json, changes: Json) -> Json:
    return base | {
        name: _merged(base[name], value)
        if isinstance(value, dict) and isinstance(base.get(name), dict)
        else value
        for name, value in changes.items()
    }


def _adapt_history(backend: BackendConfig, host: Host, history: list[Json], api: ApiName) -> list[Json]:
    if not (backend.developer_role and host.developer_role):
        history = [turn | {"role": "system"} if turn.get("role") == "developer" else turn for turn in history]
    if backend.reasoning_history == "strip":
        history = [_without_reasoning(turn) for turn in history if not _is_reasoning(turn)]
    if api != "chat":
        return history
    if backend.reasoning_history == "require":
        history = [_with_reasoning(turn) if turn.get("role") == "assistant" else turn for turn in history]
    usual = MISTRAL_ID_LENGTH if known_model(backend.model).is_mistral else host.max_tool_id_length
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
