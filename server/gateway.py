"""The gateway under one config: it takes a request through its route's plan, and has it accounted for."""

import math
import re
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain

from proberoute.backends.apis import CHAT
from proberoute.backends.apis.api import Api
from proberoute.backends.backend import Backend, deployments_of
from proberoute.backends.client import Json
from proberoute.backends.errors import HttpError
from proberoute.backends.memory import Memory
from proberoute.backends.request import ModelRequest, headers_to_send_on, query_to_send_on
from proberoute.engine.budget import Budget, most_cost_usd
from proberoute.engine.conversations import Conversations
from proberoute.engine.execute import execute
from proberoute.engine.logs import log
from proberoute.engine.route import Route, backends_of
from proberoute.learn.monitor.monitor import QualityMonitor
from proberoute.probes.queue import KEPT_CHARS, LOCAL_BATCH_SIZE, REMOTE_BATCH_SIZE, EncoderQueue, Predict
from proberoute.probes.tokens import ends_of
from proberoute.router.config import AUTO, RouterConfig
from proberoute.router.keys import with_plain_keys
from proberoute.router.plan import Plan
from proberoute.router.routes import ModelNames, line_that_routes
from proberoute.server.accounting import Accounts
from proberoute.server.exchange import Exchange
from proberoute.server.gate import Gate, Rates
from proberoute.server.metrics import Metrics
from proberoute.server.reply import HttpClient
from proberoute.server.setup import Setup
from proberoute.store.store import Store

LOSS_HEADER = "x-proberoute-max-quality-loss"
_MODEL_ID = re.compile(r"[\w.:/@\[\]-]{1,100}", re.ASCII)
_MOST_UNROUTED = 100


@dataclass(frozen=True)
class Lasting:
    """What outlives a reload."""

    metrics: Metrics
    store: Store
    conversations: Conversations
    memory: Memory
    rates: Rates


class Gateway:
    def __init__(
        self, setup: Setup, plain_keys: list[str], lasting: Lasting, predict: Predict | None
    ) -> None:
        config = self.config = setup.config
        keys = with_plain_keys(setup.named_keys, plain_keys)
        limits, clients = config.limits, [key.client for key in keys]
        self.metrics, self.store, self.memory = lasting.metrics, lasting.store, lasting.memory
        self.gate = Gate(keys, setup.needs_keys, limits, lasting.rates)
        self.budget = Budget(config.caps, keys, self.store)
        self.accounts = Accounts(config.capture, self.store, self.budget, self.metrics)
        batch_size = REMOTE_BATCH_SIZE if config.encoder else LOCAL_BATCH_SIZE
        self.encoder = EncoderQueue(limits.encoder_queue, limits.encoder_timeout_s, batch_size, self.metrics)
        self.deployments = {each.name: deployments_of(each, config.faults) for each in config.backends}
        self.routes: dict[str, Route] = {}
        for name, own in setup.configs.items():
            router = setup.routers[name]
            backends = backends_of(own, router, self.deployments)
            conversations = lasting.conversations.among(backends.values(), clients)
            self.routes[name] = Route(name, own, router, backends, conversations, self.encoder, predict)
        self._names, self._unrouted = ModelNames(setup.configs), set[str]()
        self.monitors = {
            name: QualityMonitor(
                route,
                config.routes_sharing_cap(name),
                self.store,
                self.budget,
                self.metrics.spot_checks.of(name),
                self._serve,
            )
            for name, route in list(self.routes.items())
            if route.config.labelling
        }

    async def generate(self, api: Api, exchange: Exchange) -> None:
        route, request = await self.read_request(api, exchange)
        if route.passes_through(request.model):
            self._note_unrouted(request.model)
        monitor = self.monitors.get(route.name) if route.is_routed(request.model) else None
        # Both samples are drawn first, so that the outcome cannot sway them.
        is_captured, draw = self.accounts.draws_for_capture(), monitor and monitor.draw()
        request.keeps_text = is_captured or bool(draw and draw.is_drawn)
        with exchange.while_client_waits():
            plan = await route.plan(request, self._override(route))
            costs_usd = partial(most_cost_usd, request, plan, route)
            async with self.holding(exchange, route.backend(plan.backend, request), request.model, costs_usd):
                exchange.accept()
                if route.config.shadow and plan.proposed:
                    exchange.notes["shadow-backend"] = plan.proposed.backend
                client = HttpClient(exchange, request, self.config.faults.heartbeat_s)
                trace = await execute(plan, request, route, client)
                self.accounts.record(exchange, api.name, route, trace, request, is_captured)
        if monitor and draw:
            monitor.observe(exchange.request_id, exchange.key_name, route, request, trace, draw)
        await client.finish(trace)

    def holding(
        self, exchange: Exchange, backend: Backend, model: str, costs_usd: Callable[[], tuple[float, float]]
    ) -> AbstractAsyncContextManager[None]:
        """Under a cap, `Budget.holding` with these costs."""
        if not self.budget.is_capped(exchange.client):
            return nullcontext()
        if backend.price is None:
            message = (
                f"no price is known for {model[:100]!r}, so it cannot be counted against the gateway's spend "
                "caps; make it a backend with a `price`"
            )
            raise HttpError(400, "model_not_priced", message, "model")
        return self.budget.holding(exchange.client, *costs_usd())

    async def explain(self, exchange: Exchange) -> tuple[str, Plan, str]:
        """A request's route, its plan, and the text that was scored."""
        route, request = await self.read_request(CHAT, exchange)
        with exchange.while_client_waits():
            plan = await route.plan(request, None if route.config.shadow else self._override(route))
        self.metrics.decide_time.labels(route.name).observe(time.monotonic() - exchange.arrived)
        exchange.notes.update(backend=plan.backend, reason=plan.reason)
        text, instructions = (ends_of(each, 2 * KEPT_CHARS) for each in (request.text, request.instructions))
        return route.name, route.router.explained(plan), route.router.probe.scored_text(text, instructions)

    async def read_request(self, api: Api, exchange: Exchange) -> tuple[Route, ModelRequest]:
        def as_request(body: Json, size_bytes: int) -> ModelRequest:
            sent_on = headers_to_send_on(exchange.headers), query_to_send_on(exchange.query)
            return ModelRequest(api, body, exchange.client, size_bytes, *sent_on, exchange.memory)

        request = await exchange.read_json(as_request)
        route = self.route_for(exchange, request.model)
        if route.passes_through(request.model) and not self.may_pass_through(exchange):
            request.model = route.name  # its key has asked for the route
        request.loss_limit = _asked_loss_limit(exchange, route.config)
        return route, request

    def route_for(self, exchange: Exchange, model: str) -> Route:
        """The key's route, or else the one that the model's name leads to."""
        route = self.routes[exchange.key_route or self._names.route_of(model) or AUTO]
        exchange.notes["route"] = route.name
        is_ours = model in self.routes or model in self.deployments
        if is_ours and model not in (AUTO, route.name) and model not in route.backends:
            raise outside_route(route, model)
        return route

    def may_pass_through(self, exchange: Exchange) -> bool:
        """A key that is tied to a route may only if that route itself sets `passthrough`."""
        return not exchange.key_route or bool(
            self.config.routes.get(exchange.key_route, self.config).passthrough
        )

    def model_names(self, exchange: Exchange) -> list[str]:
        routes = [self.routes[exchange.key_route]] if exchange.key_route else list(self.routes.values())
        listed = [model for route in routes for model in route.config.models if not {"*", "?"} & set(model)]
        names = [*(route.name for route in routes), *(name for route in routes for name in route.backends)]
        return list(dict.fromkeys([AUTO, *names, routes[0].reference.config.model, *listed]))

    @property
    def is_busy(self) -> bool:
        """With requests, or with spot checks that are already paid for."""
        return bool(self.gate.in_flight) or any(monitor.is_checking for monitor in self.monitors.values())

    async def aclose(self) -> None:
        for monitor in self.monitors.values():
            await monitor.aclose()
        for deployment in chain(*self.deployments.values()):
            await deployment.aclose()

    def _note_unrouted(self, model: str) -> None:
        """A client's default model, such as Claude Code's, passes through in silence and saves nothing."""
        if (
            model not in self._unrouted
            and len(self._unrouted) < _MOST_UNROUTED
            and _MODEL_ID.fullmatch(model)
        ):
            self._unrouted.add(model)
            log("model_not_routed", model=model, to_route_it=f"add to router.yaml: {line_that_routes(model)}")

    def _serve(self, route: Route) -> None:
        self.routes[route.name] = route

    def _override(self, route: Route) -> str | None:
        """Why the reference answers in routing's place, if it does."""
        monitor = self.monitors.get(route.name)
        return "shadow" if route.config.shadow else "retreat" if monitor and monitor.is_retreating else None


def outside_route(route: Route, model: str) -> HttpError:
    names = ", ".join([AUTO, *route.backends])
    message = f"this key is tied to the route {route.name}, which does not serve {model[:100]!r}; use {names}"
    return HttpError(403, "outside_route", message, "model")


def _asked_loss_limit(exchange: Exchange, config: RouterConfig) -> float | None:
    """A request's own loss limit, within what the operator allows."""
    if LOSS_HEADER not in exchange.headers:
        return None
    if config.loss_limit is None:
        message = f"this route's policy has no loss limit for {LOSS_HEADER} to change"
        raise HttpError(400, "invalid_loss_limit", message, LOSS_HEADER)
    try:
        asked = float(exchange.headers[LOSS_HEADER])
    except ValueError:
        asked = math.nan
    strictest, loosest = config.loss_header.min, config.loosest_loss_limit
    if exchange.key_route:
        loosest = min(loosest, config.loss_limit)
    if not strictest <= asked <= loosest:
        message = (
            f"{LOSS_HEADER} must be a number from {strictest:g} to {loosest:g} for this route and key; "
            "0.01 is one point of accuracy"
        )
        raise HttpError(400, "invalid_loss_limit", message, LOSS_HEADER)
    return asked
