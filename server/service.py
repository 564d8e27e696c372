"""What one process serves: the current gateway, and those that a reload left with requests to finish."""

import asyncio
import gc
import os
import re
import time

from starlette.types import Receive, Scope, Send

from proberoute.backends.apis import APIS
from proberoute.backends.errors import HttpError
from proberoute.backends.memory import Memory
from proberoute.engine.conversations import Conversations, store_unavailable
from proberoute.engine.execute import ClientLeftError
from proberoute.engine.logs import log, unexpected
from proberoute.probes.errors import ConfigError, EncoderUnavailableError
from proberoute.probes.queue import Predict
from proberoute.router.config import RouterConfig
from proberoute.server.app import create_app, wrong_method
from proberoute.server.exchange import Exchange
from proberoute.server.gate import Rates, is_open_to
from proberoute.server.gateway import Gateway, Lasting
from proberoute.server.metrics import SHARED_FOLDER_VARIABLE, Metrics
from proberoute.server.setup import Setup
from proberoute.store.database import StoreError
from proberoute.store.store import Store

# Base URLs are written with /v1 for OpenAI's SDK, without it for Anthropic's, and otherwise for Azure's.
_PREFIX = re.compile(r"(/openai(/deployments/[^/]+)?)?(/+v1(?=/))*/*")
_AT_THE_ROOT = re.compile(r"(healthz|readyz|metrics|openapi\.json|(docs|page)(/.*)?)?")
_GENERATIONS = {api.path: api for api in APIS.values()}


class Service:
    gateway: Gateway
    store: Store

    def __init__(self, client_keys: list[str], rates: Rates | None = None) -> None:
        self._client_keys, self._rates, self._app = client_keys, rates or Rates(), create_app()
        self._store_url: str | None = None
        self._open: list[Gateway] = []
        self.metrics = Metrics(self._refresh_gauges)
        self.metrics.reload_ok.set(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Every request starts here, and this is the one place where an error becomes a reply."""
        path = _PREFIX.sub("", scope["path"], count=1).rstrip("/")
        scope["path"] = f"/{path}" if _AT_THE_ROOT.fullmatch(path) else f"/v1/{path}"
        gateway, is_admitted = self.gateway, False
        exchange = Exchange(scope, receive, send, gateway.memory, gateway.config.limits)
        try:
            gateway.gate.refuse_other_sites(exchange)
            if not is_open_to(exchange):
                gateway.gate.admit(exchange)
                is_admitted = True
            # A generation has nothing for FastAPI to parse or render, and its layers would cost a fifth more.
            if (api := _GENERATIONS.get(exchange.path)) is None:
                await self._app({**scope, "gateway": gateway, "exchange": exchange}, receive, exchange.send)
            elif exchange.method == "POST":
                await gateway.generate(api, exchange)
            else:
                raise wrong_method("POST")
        except ClientLeftError:
            pass
        except (Exception, asyncio.CancelledError) as cause:
            error = _as_http_error(cause, exchange.request_id)
            cause.__traceback__ = None  # or a cycle through this frame would keep the refused body in memory
            self.metrics.refusals.labels(error.code).inc()
            who = exchange.key_name or exchange.client[:8] or None
            log("refused", request_id=exchange.request_id, client=who, status=error.status, code=error.code)
            if exchange.status is None:
                await exchange.reply_error(error)
        finally:
            gateway.gate.in_flight -= is_admitted
            exchange.memory.give_back()

    def prepare(self, setup: Setup, predict: Predict | None = None) -> Gateway:
        """Everything that can fail. It changes nothing in use, and may run in a thread beside requests."""
        self._open_store(setup.config)
        gateway = Gateway(setup, self._client_keys, self._lasting, predict)
        if predict is None:
            try:
                setup.warm_up()
            except EncoderUnavailableError as error:
                if self._open:  # the config in use is better than one that may have a wrong URL
                    raise
                log("encoder_unavailable", error=str(error))  # the reference answers until it is up
        return gateway

    def switch(self, gateway: Gateway | None) -> None:
        """New requests go to `gateway`. None: a reload was refused."""
        metrics = self.metrics
        metrics.reload_ok.set(gateway is not None)
        if gateway is None:
            return
        metrics.hide_settings()
        self.gateway = gateway
        self.store.writer.config = gateway.config
        self._open.append(gateway)
        metrics.start_at_zero(gateway.routes)
        self._refresh_gauges()

    async def keep_house(self) -> None:
        while True:
            due = time.monotonic() + 1
            await asyncio.sleep(1)
            self.gateway.gate.note_lag(time.monotonic() - due)
            for monitor in self.gateway.monitors.values():
                monitor.tick()
            if SHARED_FOLDER_VARIABLE in os.environ:  # another worker may be the one that is scraped
                self._refresh_gauges()
            if await self._close_finished():
                gc.unfreeze()  # or the old encoder would stay for good
                gc.collect()
                gc.freeze()

    async def aclose(self) -> None:
        for gateway in self._open:
            await gateway.aclose()
        await asyncio.to_thread(self.store.close)

    def _open_store(self, config: RouterConfig) -> None:
        url = config.store.resolved_url()
        if self._store_url is None:
            self.store = Store(config, self.metrics.store)
            self._store_url = url
            self._lasting = Lasting(
                self.metrics, self.store, Conversations(self.store), Memory(), self._rates
            )
        elif url != self._store_url:
            raise ConfigError("a reload cannot change the store's URL; restart the gateway")

    async def _close_finished(self) -> bool:
        finished = [each for each in self._open if each is not self.gateway and not each.is_busy]
        for gateway in finished:
            self._open.remove(gateway)
            await gateway.aclose()
        return bool(finished)

    def _refresh_gauges(self) -> None:
        self.metrics.in_flight.set(sum(each.gate.in_flight for each in self._open))
        self.metrics.encoder_queue.set(sum(each.encoder.queued for each in self._open))
        for name, places in self.gateway.deployments.items():
            self.metrics.backend_up.labels(name).set(any(each.breaker.is_up for each in places))
        shown, budget = self.metrics.store, self.gateway.budget
        shown.up.set(self.store.writer.is_up)
        shown.backlog.set(self.store.writer.waiting_rows)
        for limit in budget.limits:
            shown.cap.labels(limit.scope, limit.period).set(limit.usd)
            shown.cap_spent.labels(limit.scope, limit.period).set(budget.spent_usd(limit))
        for name, route in self.gateway.routes.items():
            self.metrics.show_route(route)
            if monitor := self.gateway.monitors.get(name):
                self.metrics.spot_checks.show(name, monitor)
        self.metrics.record_process()


def _as_http_error(cause: BaseException, request_id: str) -> HttpError:
    if isinstance(cause, StoreError):
        return store_unavailable()
    return cause if isinstance(cause, HttpError) else unexpected(cause, request_id)
