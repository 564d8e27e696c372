"""The other calls that an existing client makes. They are never routed, and only these are let through."""

import re
from contextlib import nullcontext
from typing import NamedTuple

from proberoute.backends.apis import MESSAGES, RESPONSES
from proberoute.backends.apis.api import Api, Reading
from proberoute.backends.backend import Backend
from proberoute.backends.client import CALL_ERRORS, Call, Deployment, Json, encode_json, json_object
from proberoute.backends.errors import HttpError
from proberoute.backends.faults import status_fault
from proberoute.backends.memory import work_on
from proberoute.backends.outgoing import readable_at, with_own_idempotency_key
from proberoute.backends.request import headers_to_send_on, query_to_send_on, requested_model
from proberoute.backends.state import state_in
from proberoute.backends.stream import EventSplitter, event_data
from proberoute.backends.usage import Receipt, Usage
from proberoute.engine.conversations import backend_gone
from proberoute.engine.route import Route
from proberoute.engine.trace import CLIENT_LEFT, Trace
from proberoute.router.config import AUTO
from proberoute.router.plan import direct
from proberoute.server.exchange import JSON_TYPE, Exchange
from proberoute.server.gateway import Gateway, outside_route


class SideCall(NamedTuple):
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


class Target(NamedTuple):
    """Where a side call goes, and with what."""

    route: Route
    backend: Backend
    deployment: Deployment
    reason: str
    content: bytes = b""
    content_type: str = "application/json"
    model: str = ""
    likely_usage: Usage = Usage()  # which stands if the reply reports none
    own_reply: Json | None = None  # the gateway answers, since the backend has no such call


async def relay_side_call(
    side: SideCall, gateway: Gateway, exchange: Exchange, stored_id: str | None
) -> None:
    finding = _of_stored(gateway, exchange, stored_id) if stored_id else _of_body(side, gateway, exchange)
    target = await finding
    backend, relay = target.backend, _Relay(target, exchange)
    if target.own_reply:
        exchange.notes.update(backend=backend.name, reason=target.reason)
        await exchange.reply(200, encode_json(target.own_reply), [JSON_TYPE])
        return
    likely_usd = target.likely_usage.cost_usd(backend.price) if backend.price else 0
    with exchange.while_client_waits():
        async with (
            gateway.holding(exchange, backend, target.model, lambda: (2 * likely_usd, likely_usd))
            if side.is_billed
            else nullcontext()
        ):
            exchange.accept()
            exchange.notes.update(backend=backend.name, reason=target.reason)
            try:
                await relay.run()
            finally:
                gateway.accounts.record(exchange, side.name, target.route, relay.trace(side.is_billed))
    if stored_id and relay.usage:  # a background response shows its usage only now
        change_usd = await gateway.budget.correct(exchange.client, stored_id, relay.usage, backend.price_in)
        gateway.metrics.correct(target.route.name, backend.name, change_usd)
    await relay.finish()


async def _of_stored(gateway: Gateway, exchange: Exchange, stored_id: str) -> Target:
    if not re.fullmatch(r"[\w-]+", stored_id, re.ASCII):  # it becomes a part of the backend's URL
        raise HttpError(404, "unknown_url", f"the gateway does not serve {exchange.path[:100]}")
    await exchange.read_body()
    route = gateway.route_for(exchange, AUTO)
    origin = await route.conversations.origin_of(exchange.client, stored_id)
    if origin.deployment is None and origin.backend in gateway.deployments:  # it is another route's
        route = gateway.route_for(exchange, origin.backend)
        origin = await route.conversations.origin_of(exchange.client, stored_id)
    if origin.deployment is None:
        raise backend_gone(origin)
    return Target(route, route.backends[origin.backend], origin.deployment, "backend_state")


async def _of_body(side: SideCall, gateway: Gateway, exchange: Exchange) -> Target:
    content_type = exchange.headers.get("content-type", "")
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
        route, content = gateway.route_for(exchange, AUTO), await exchange.read_body()
        model = named[1].decode() if (named := _MODEL_PART.search(content)) else ""
        if not gateway.may_pass_through(exchange):
            raise outside_route(route, model)
        host, likely = (route.passthrough or route.reference).hosting(model), _usage_of_listening(content)
        return Target(route, host, host.deployments[0], "passthrough", content, content_type, model, likely)
    body, size_bytes = await exchange.read_json(lambda *read: read)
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


class _Relay(Call):
    """A whole reply waits for `finish`, so that the client's next call finds this one counted."""

    usage: Usage | None = None  # as the reply reported it
    _content = b""

    def __init__(self, target: Target, exchange: Exchange) -> None:
        super().__init__(target.deployment)
        self._target, self._exchange = target, exchange

    async def run(self) -> None:
        exchange, content = self._exchange, self._target.content
        headers = headers_to_send_on(exchange.headers) | {"content-type": self._target.content_type}
        sent_on = (
            with_own_idempotency_key(headers, exchange.client, content),
            query_to_send_on(exchange.query),
        )
        try:
            kind = await self._send(exchange.method, exchange.path, content, *sent_on)
            await (self._keep_reply() if self.status >= 300 or "json" in kind else self._pass_on(kind))
            self.is_over = True
        except CALL_ERRORS as error:
            self._fail(error)
        finally:
            self.close()

    async def finish(self) -> None:
        exchange = self._exchange
        if exchange.status:
            if not self.fault:  # or else the unfinished reply tells the client
                await exchange.finish()
        elif self.fault:
            await exchange.reply_error(self.fault)
        else:
            await exchange.reply(self.status, self._content, self.headers)

    def trace(self, is_billed: bool) -> Trace:
        target, fault = self._target, self.fault
        name, price, reason = target.backend.name, target.backend.price, target.reason
        usage = Usage()
        cost_usd: float | None = 0
        if is_billed and (not fault or fault.is_billed):
            usage = self.usage or target.likely_usage._replace(estimated=True)
            cost_usd = usage.cost_usd(price) if price else None
        result = fault.code if fault else "ok" if self.is_over else "abandoned"
        status = fault.status if fault else self.status if self.is_over else CLIENT_LEFT
        receipts = (Receipt(name, result, usage, cost_usd, 0, self.seconds),)
        return Trace(direct(name, reason), name, reason, status, receipts, usage, cost_usd or 0)  # no saving

    async def _keep_reply(self) -> None:
        content = await self._read_whole(self._exchange.memory)
        if self.status >= 300:
            raise status_fault(self.deployment, self.status, self.headers, content)
        self._note(await work_on(len(content), lambda: json_object(content)))
        self._content = self.deployment.redact_answer(content)

    async def _pass_on(self, kind: str) -> None:
        """Audio, or the events of a stored response."""
        connection, splitter = self._exchange.connection, EventSplitter()
        await self._exchange.start(self.status, self.headers)
        async for chunk in self._body.iter_any():
            for event in splitter.feed(chunk) if "event-stream" in kind else ():
                reply = json_object(event_data(event) or b"")
                self._note(inner if isinstance(inner := reply.get("response"), dict) else reply)
            connection.write(self.deployment.redact_answer(chunk))
            await connection.wait_for_room()

    def _note(self, reply: Json) -> None:
        self._target.route.conversations.remember(self._exchange.client, state_in(reply), self.deployment)
        RESPONSES.read_reply(reply, reading := Reading())
        if not reading.is_pending:
            self.usage = RESPONSES.reported_usage(reading) or self.usage
