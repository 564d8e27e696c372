"""What is sent to one backend for one attempt. All that its config and the plan do not change stays."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from proberoute.backends.adapt import adapt_body
from proberoute.backends.apis.api import output_limit
from proberoute.backends.backend import Backend
from proberoute.backends.client import Deployment, Json, encode_json
from proberoute.backends.request import ModelRequest
from proberoute.backends.samples import sample_body
from proberoute.backends.state import UNSIGNED, State, without_foreign_state
from proberoute.backends.translate.request import UntranslatableError
from proberoute.backends.translate.seals import is_ours
from proberoute.backends.translate.translation import Translation

_API_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")  # they mean nothing in another API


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
