"""The other calls that an existing client makes. They are never routed, and only these are let through."""

import re
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace

from proberoute.backends.apis import MESSAGES, RESPONSES
from proberoute.backends.apis.api import Api, Reading
from proberoute.backends.attempt import Receipt, read_whole
from proberoute.backends.backend import Backend
from proberoute.backends.client import NETWORK_ERRORS, Deployment, Json, encode_json, json_object
from proberoute.backends.errors import HttpError
from proberoute.backends.faults import BackendFault, network_fault, status_fault
from proberoute.backends.memory import work_on
from proberoute.backends.outgoing import readable_at, with_own_idempotency_key
from proberoute.backends.request import headers_to_send_on, query_to_send_on, requested_model
from proberoute.backends.sse import EventSplitter, event_data
from proberoute.backends.state import state_in
from proberoute.backends.usage import Usage
from proberoute.engine.conversations import backend_gone
from proberoute.engine.route import Route
from proberoute.engine.trace import CLIENT_LEFT, Trace
from proberoute.router.config import AUTO
from proberoute.router.plan import direct
from proberoute.server.accounting import Entry
from proberoute.server.body import read_body, read_json
from proberoute.server.exchange import JSON_TYPE, Exchange
from proberoute.server.feedback import new_request_id
from proberoute.server.gateway import Gateway, not_priced, outside_route


@dataclass(frozen=True)
class SideCall:
    name: str
    method: str
    path: str
    summary: str
    api: Api | None = None  # the API of the conversation in its body
    is_billed: bool = False


_MODEL_PART = re.compile(rb'name="model"\r\n(?:[^\r]{1,100}\r\n){0,3}\r\n([!-~]{1,200})\r\n')
_STORED = "/responses/{stored_id}"
SIDE_CALLS = (
    SideCall("embeddings", "POST", "/embeddings", "Embeddings", is_billed=True),
    SideCall("moderations", "POST", "/moderations", "Moderation"),
    SideCall("audio", "POST", "/audio/speech", "Text to speech", is_billed=True),
    SideCall("audio", "POST", "/audio/transcriptions", "Speech to text", is_billed=True),
    SideCall("audio", "POST", "/audio/translations", "Speech to English text", is_billed=True),
    SideCall("count_tokens", "POST", "/messages/count_tokens", "Count a message's tokens", MESSAGES),
    SideCall("count_tokens", "POST", "/responses/input_tokens", "Count a response's input tokens", RESPONSES),
    SideCall("compact", "POST", "/responses/compact", "Compact a conversation", RESPONSES, is_billed=True),
    SideCall("stored_response", "GET", _STORED, "Fetch a stored response"),
    SideCall("stored_response", "DELETE", _STORED, "Delete a stored response"),
    SideCall("stored_response", "GET", f"{_STORED}/input_items", "List a stored response's input"),
    SideCall("stored_response", "POST", f"{_STORED}/cancel", "Cancel a background response"),
)


@dataclass(frozen=True)
class Target:
    """Where a side call goes, and with what."""

    route: Route
    backend: Backend
    deployment: Deployment
    reason: str
    content: bytes = b""
    content_type: str = "application/json"
    model: str = ""
    likely_usage: Usage = field(default_factory=Usage)  # which stands if the reply reports none
    own_reply: Json | None = None  # the gateway answers, since the backend has no such call


async def relay_side_call(
    side: SideCall, gateway: Gateway, exchange: Exchange, stored_id: str | None
) -> None:
    finding = _of_stored(gateway, exchange, stored_id) if stored_id else _of_body(side, gateway, exchange)
    target, budget = await finding, gateway.budget
    backend, relay = target.backend, _Relay(target, exchange)
    if target.own_reply:
        exchange.notes.update(backend=backend.name, reason=target.reason)
        await exchange.reply(200, encode_json(target.own_reply), [JSON_TYPE])
        return
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(exchange.while_client_waits())
        if side.is_billed and budget.is_capped(exchange.client):
            if backend.price is None:
                raise not_priced(target.model)
            likely_usd = target.likely_usage.cost_usd(backend.price)
            await stack.enter_async_context(budget.holding(exchange.client, 2 * likely_usd, likely_usd))
        exchange.request_id, decided = new_request_id(exchange.client), time.monotonic()
        exchange.notes.update(backend=backend.name, reason=target.reason)
        try:
            await relay.run()
        finally:
            trace = relay.trace(side.is_billed)
            gateway.accounts.record(Entry.of(exchange, side.name, target.route, trace, decided))
    if stored_id and relay.usage:  # a background response shows its usage only now
        change_usd = await budget.correct(exchange.client, stored_id, relay.usage, backend.price_in)
        gateway.metrics.correct(target.route.name, backend.name, change_usd)
    await relay.finish()


async def _of_stored(gateway: Gateway, exchange: Exchange, stored_id: str) -> Target:
    if not re.fullmatch(r"[\w-]+", stored_id, re.ASCII):  # it becomes a part of the backend's URL
        raise HttpError(404, "unknown_url", f"the gateway does not serve {exchange.path[:100]}")
    await read_body(exchange, gateway.config.limits)
    route = gateway.route_for(exchange, AUTO)
    origin = await route.conversations.origin_of(exchange.client, stored_id)
    if origin.deployment is None and origin.backend in gateway.deployments:  # it is another route's
        route = gateway.route_for(exchange, origin.backend)
        origin = await route.conversations.origin_of(exchange.client, stored_id)
    if origin.deployment is None:
        raise backend_gone(origin)
    return Target(route, route.backends[origin.backend], origin.deployment, "backend_state")


async def _of_body(side: SideCall, gateway: Gateway, exchange: Exchange) -> Target:
    limits, content_type = gateway.config.limits, exchange.headers.get("content-type", "")
    if side.api:
        route, request = await gateway.read_request(side.api, exchange)
        backend, reason = await route.home_of(request)
        deployment = backend.deployments_for(request)[0]
        if side.api.name not in backend.apis:
            if side.name != "count_tokens":
                message = f"backend {backend.name!r} does not speak the {side.api.name} API (see its `apis`)"
                raise HttpError(400, "unsupported_api", message)
            kind = {"object": "response.input_tokens"} if side.api is RESPONSES else {}
            count = {**kind, "input_tokens": request.input_tokens}
            return Target(route, backend, deployment, "estimated", own_reply=count)
        likely = Usage(request.input_tokens, round(backend.recent.output_tokens))
        return _with_body(route, backend, deployment, reason, readable_at(deployment, request), likely)
    if side.name == "audio" and content_type.startswith("multipart/") and content_type.isascii():
        route, content = gateway.route_for(exchange, AUTO), await read_body(exchange, limits)
        model = named[1].decode() if (named := _MODEL_PART.search(content)) else ""
        if not gateway.may_pass_through(exchange):
            raise outside_route(route, model)
        host, likely = (route.passthrough or route.reference).hosting(model), _usage_of_listening(content)
        return Target(route, host, host.deployments[0], "passthrough", content, content_type, model, likely)
    body, size_bytes = await read_json(exchange, limits, lambda *read: read)
    # A route's wildcards are for generations: the reference cannot stand in for an embedding model.
    is_ours = (model := requested_model(body)) in gateway.routes or model in gateway.deployments
    route = gateway.route_for(exchange, model if is_ours else AUTO)
    is_other = not is_ours and model != route.reference.config.model
    if (is_other or "model" not in body) and not gateway.may_pass_through(exchange):
        raise outside_route(route, model)
    if backend_named := route.host_of(model) if is_other else route.backends.get(model):
        backend, reason = backend_named, "passthrough" if backend_named.passes_through else "pinned"
    else:
        backend = route.reference if "model" in body else route.passthrough or route.reference
        reason = "reference"
    likely = _usage_of_speaking(str(body.get("input"))) if side.name == "audio" else Usage(size_bytes // 4)
    return _with_body(route, backend, backend.deployments[0], reason, body, likely)


def _with_body(
    route: Route, backend: Backend, deployment: Deployment, reason: str, body: Json, likely: Usage
) -> Target:
    if "model" in body and not backend.passes_through:
        body = body | {"model": deployment.config.model}
    model = str(body.get("model"))
    return Target(route, backend, deployment, reason, encode_json(body), model=model, likely_usage=likely)


def _usage_of_speaking(text: str) -> Usage:
    """Some models bill the characters, and others the audio, which takes about 1.4 tokens for each."""
    return Usage(len(text) // 4, round(1.4 * len(text)), others=(("input_characters", len(text)),))


def _usage_of_listening(upload: bytes) -> Usage:
    """As if it were speech at 128 kbit/s. Some models bill the seconds, and others their tokens."""
    seconds = len(upload) // 16_000 + 1
    heard = ("audio_seconds", seconds), ("input_audio_seconds", seconds), ("input_audio_tokens", 10 * seconds)
    return Usage(10 * seconds, 3 * seconds, others=heard)


class _Relay:
    """The reply's last bytes wait for `finish`, so that the client's next call finds this one counted."""

    def __init__(self, target: Target, exchange: Exchange) -> None:
        self._target, self._exchange = target, exchange
        self._status = CLIENT_LEFT
        self.usage: Usage | None = None  # as the reply reported it
        self._fault: BackendFault | None = None
        self._last_bytes = b""
        self._started = time.monotonic()

    async def run(self) -> None:
        try:
            await self._call()
        except BackendFault as fault:
            self._fault = fault
        except NETWORK_ERRORS as error:
            self._fault = network_fault(self._target.deployment, error)

    async def finish(self) -> None:
        if not self._fault:
            await self._exchange.finish(self._last_bytes)
        elif self._exchange.status is None:  # otherwise the unfinished reply tells the client
            await self._exchange.reply_error(self._fault)

    def trace(self, is_billed: bool) -> Trace:
        target, fault, seconds = self._target, self._fault, time.monotonic() - self._started
        name, price, reason = target.backend.name, target.backend.price, target.reason
        result = fault.code if fault else "abandoned" if self._status == CLIENT_LEFT else "ok"
        receipt = Receipt(name, result, Usage(), 0, 0, seconds)
        if is_billed and (not fault or fault.is_billed):
            usage = self.usage or replace(target.likely_usage, estimated=True)
            receipt = replace(receipt, usage=usage, cost_usd=usage.cost_usd(price) if price else None)
        status, reference_usd = fault.status if fault else self._status, receipt.cost_usd or 0  # no saving
        return Trace(direct(name, reason), name, reason, status, (receipt,), receipt.usage, reference_usd)

    async def _call(self) -> None:
        target, exchange, deployment = self._target, self._exchange, self._target.deployment
        headers = headers_to_send_on(exchange.headers) | {"content-type": target.content_type}
        sent_on = (
            with_own_idempotency_key(headers, exchange.client, target.content),
            query_to_send_on(exchange.query),
        )
        async with await deployment.send(
            exchange.method, exchange.path, target.content, *sent_on
        ) as response:
            reply_headers = deployment.reply_headers(response)
            if response.status >= 300 or "json" in response.content_type:
                content = await read_whole(response, exchange.memory)
                if response.status >= 300:
                    raise status_fault(deployment, response.status, reply_headers, content)
                self._note(await work_on(len(content), lambda: json_object(content)))
                self._last_bytes = deployment.redact_answer(content)
                reply_headers.append((b"content-length", b"%d" % len(self._last_bytes)))
                await exchange.start(response.status, reply_headers)
            else:
                await exchange.start(response.status, reply_headers)
                splitter = EventSplitter() if "event-stream" in response.content_type else None
                async for chunk in response.content.iter_any():
                    for event in splitter.feed(chunk) if splitter else ():
                        reply = json_object(event_data(event) or b"")
                        self._note(inner if isinstance(inner := reply.get("response"), dict) else reply)
                    await exchange.write(deployment.redact_answer(chunk))
        self._status = response.status

    def _note(self, reply: Json) -> None:
        self._target.route.conversations.remember(
            self._exchange.client, state_in(reply), self._target.deployment
        )
        RESPONSES.read_reply(reply, reading := Reading())
        if not reading.is_pending:
            self.usage = RESPONSES.reported_usage(reading) or self.usage
