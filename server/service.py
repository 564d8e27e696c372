"""What one process serves: the current gateway, and those that a reload left with requests to finish."""

import asyncio
import gc
from collections.abc import Awaitable

from starlette.types import Receive, Scope, Send

from proberoute.backends.memory import Memory
from proberoute.engine.conversations import Conversations
from proberoute.engine.logs import log
from proberoute.probes.errors import ConfigError, EncoderUnavailableError
from proberoute.probes.queue import Predict
from proberoute.router.config import RouterConfig
from proberoute.server.app import FrontDoor, create_app
from proberoute.server.gateway import Gateway, Lasting
from proberoute.server.metrics import Metrics
from proberoute.server.rates import Rates
from proberoute.server.setup import Setup
from proberoute.store.store import Store


class Service:
    gateway: Gateway
    store: Store

    def __init__(self, client_keys: list[str], rates: Rates | None = None) -> None:
        self._client_keys, self._rates, self._app = client_keys, rates or Rates(), FrontDoor(create_app())
        self._store_url: str | None = None
        self._open: list[Gateway] = []
        self.metrics = Metrics(self._refresh_gauges)
        self.metrics.reload_ok.set(1)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        scope["gateway"] = self.gateway
        return self._app(scope, receive, send)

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
            await asyncio.sleep(1)
            for monitor in self.gateway.monitors.values():
                monitor.tick()
            self._refresh_gauges()  # another worker may be the one that is scraped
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
