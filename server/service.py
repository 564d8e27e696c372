"""What one process serves: the current gateway, and those that a reload left with requests to finish."""

import asyncio
import gc
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from proberoute.probes.errors import EncoderUnavailableError
from proberoute.router.config import RouterConfig
from proberoute.router.router import Router
from proberoute.server.exchange import Message, Receive, Send
from proberoute.server.gateway import Gateway
from proberoute.server.logs import log
from proberoute.server.metrics import ABSENT, Metrics
from proberoute.server.pins import Pins, ReplicaPlanner
from proberoute.server.planner import Planner
from proberoute.server.scorer import Predict


@dataclass(frozen=True)
class Setup:
    """All that is read from the user's files, so that every worker serves one reading of them."""

    config: RouterConfig
    router: Router

    @classmethod
    def of(cls, config: RouterConfig) -> Self:
        return cls(config, Router.from_config(config))


class Service:
    gateway: Gateway

    def __init__(
        self, client_keys: list[str], is_replica: bool = False, shared_origins: Path | None = None
    ) -> None:
        self._client_keys = client_keys
        self._planner = ReplicaPlanner if is_replica else Planner
        self._pins = Pins(shared_origins)
        self._open: list[Gateway] = []
        self.metrics = Metrics(self._refresh_gauges)
        self.metrics.reload_ok.set(1)
        self.metrics.loss_limit.set(ABSENT)

    def __call__(self, scope: Message, receive: Receive, send: Send) -> Awaitable[None]:
        return self.gateway(scope, receive, send)

    def prepare(self, setup: Setup, predict: Predict | None = None) -> Gateway:
        """Everything that can fail. It changes nothing, and may run in a thread beside the requests."""
        config, probe = setup.config, setup.router.probe
        pins = self._pins.among(config.backends)
        gateway = Gateway(
            config,
            setup.router,
            self._client_keys,
            predict or probe.predict,
            self.metrics,
            pins,
            self._planner,
        )
        if predict is None:
            try:
                probe.predict(["Warm up."])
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
        if self._open:
            metrics.probe.labels(*_probe_labels(self.gateway.router)).set(ABSENT)
            for name in self.gateway.router.names:
                metrics.backend_up.labels(name).set(ABSENT)
        self.gateway = gateway
        self._open.append(gateway)
        policy = gateway.config.policy
        has_limit = gateway.router.promise is not None and policy.max_mean_cost_usd is None
        metrics.loss_limit.set(policy.loss_limit if has_limit else ABSENT)
        metrics.probe.labels(*_probe_labels(gateway.router)).set(1)
        metrics.start_at_zero(gateway.router.names)
        self._refresh_gauges()

    async def keep_house(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._refresh_gauges()  # another worker may be the one that is scraped
            if await self._close_finished():
                gc.unfreeze()  # or the old encoder would stay for good
                gc.collect()
                gc.freeze()

    async def aclose(self) -> None:
        for gateway in self._open:
            await gateway.aclose()

    async def _close_finished(self) -> bool:
        finished = [each for each in self._open if each is not self.gateway and not each.gate.in_flight]
        for gateway in finished:
            self._open.remove(gateway)
            await gateway.aclose()
        return bool(finished)

    def _refresh_gauges(self) -> None:
        self.metrics.in_flight.set(sum(each.gate.in_flight for each in self._open))
        self.metrics.encoder_queue.set(sum(each.scorer.queued for each in self._open))
        for name, backend in self.gateway.planner.backends.items():
            self.metrics.backend_up.labels(name).set(backend.health.is_up)
        self.metrics.record_process()


def _probe_labels(router: Router) -> tuple[str, str]:
    return router.probe.version, "starter" if router.probe.card.stands_for_any_pair else "trained"
