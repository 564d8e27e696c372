"""All that is read from the user's files, so that every worker serves one reading of them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from proberoute.backends.memory import give_freed_memory_back
from proberoute.probes.encoder import Encoder
from proberoute.router.config import AUTO, RouterConfig
from proberoute.router.keys import ClientKey, read_named_keys
from proberoute.router.router import Router
from proberoute.router.routes import load_routes


@dataclass(frozen=True)
class Setup:
    config: RouterConfig  # as the file has it
    configs: dict[str, RouterConfig]  # each route's own
    routers: dict[str, Router]
    named_keys: list[ClientKey]
    needs_keys: bool  # once it has had keys, a gateway does not open to all when the last is revoked

    @classmethod
    def of(cls, config: RouterConfig, needed_keys: bool | None = None) -> Self:
        """For a reload, give the `needs_keys` of the setup in use."""
        keys = read_named_keys(config.keys, is_reload=needed_keys is not None)
        routes = load_routes(config)
        configs = {name: route.config for name, route in routes.items()}
        return cls(config, configs, Router.of_routes(routes), keys, bool(keys or needed_keys))

    def warm_up(self) -> None:
        """Load the encoder, once for all probes that read the same of it, and try each probe."""
        encoders: dict[object, Encoder] = {}
        for probe in {id(router.probe): router.probe for router in self.routers.values()}.values():
            kind = probe.card.encoder, probe.card.exact_weights, np.asarray(probe.fingerprint).tobytes()
            vars(probe)["encoder"] = encoders.setdefault(kind, probe.encoder)  # it is a cached_property
            probe.predict(["Warm up."])
        give_freed_memory_back()

    def summary(self, route: str) -> str:
        """How a route decides, in words. One that learns never routes by the probe in its config."""
        config, router = self.configs[route], self.routers[route]
        if not (learn := config.learn):
            return router.summary
        return (
            f"Learning is on: {router.names[router.reference]} answers, except where routing is proven to "
            f"lose at most {config.policy.loss_limit:.1%} of accuracy. Labels cost up to "
            f"${learn.daily_cap_usd:g} a day, and keep the text of up to {learn.rate:.0%} of requests."
        )

    @property
    def router(self) -> Router:
        """The top level's."""
        return self.routers[AUTO]
