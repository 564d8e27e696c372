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


class Outgoing(NamedTuple):
    content: bytes
    headers: Mapping[str, str]
    dropped: list[str]  # the parameters that were left out
    output_limit: int | None
    is_capped: bool  # that limit is ours
    hides_usage: bool  # only the gateway asked for the stream's usage


def outgoing(
    request: ModelRequest,
    backend: Backend,
    deployment: Deployment,
    cap: int | None,
    sample: int | None,
    asks_usage: bool,
) -> Outgoing:
    api = request.api
    if backend.passes_through:
        body, dropped, cap = dict(request.body), list[str](), None
    else:
        body = readable_at(deployment, request)
        if sample is not None:
            body = sample_body(backend.config, body, sample)
        # Before, so that the limit gets this backend's name for it, and after, in case its config sets one.
        body, dropped = adapt_body(deployment.config, (cap and api.with_limit(body, cap)) or body, api.name)
        body = (cap and api.with_limit(body, cap)) or body
    limit = output_limit(body)
    hides_usage = (
        request.streams and api.name == "chat" and _ask_for_usage(body, backend, asks_usage, dropped)
    )
    content = encode_json(body)
    headers = with_own_idempotency_key(request.headers, request.client, content, sample)
    is_capped = bool(cap) and limit == cap != request.max_output_tokens
    return Outgoing(content, headers, dropped, limit, is_capped, hides_usage)


def with_own_idempotency_key(
    headers: Mapping[str, str], client: str, content: bytes, sample: int | None = None
) -> Mapping[str, str]:
    """A host gives one answer to all who send one key. Only a retry of this very call may share it."""
    if "idempotency-key" not in headers:
        return headers
    scope = repr((client, headers["idempotency-key"], sample)).encode()
    return {**headers, "idempotency-key": hashlib.sha256(scope + content).hexdigest()[:48]}


def readable_at(deployment: Deployment, request: ModelRequest) -> Json:
    """The body without what another backend made, which this one would refuse."""

    def is_foreign(state: State) -> bool:
        if state == UNSIGNED:  # its maker may need it back, but only in the middle of a tool loop
            is_its_loop = request.answered_call and deployment is request.home
            return not (is_its_loop or deployment.config.reasoning_history == "require")
        return request.makers.get(state, deployment) is not deployment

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
