"""All that is read from the user's files, so that every worker serves one reading of them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from proberoute.probes.encoder import Encoder
from proberoute.probes.errors import ConfigError
from proberoute.router.config import AUTO, RouterConfig
from proberoute.router.keys import ClientKey, read_named_keys
from proberoute.router.router import Router
from proberoute.router.routes import in_route, load_routes

# Routes that differ only in these can share a router, and so a promise.
_BESIDE_THE_ROUTER = {"models", "passthrough", "shadow", "learn", "spot_checks", "loss_header", "capture"}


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
        configs, routers, settled = {}, {}, dict[str, Router]()
        for name, (own, probe) in load_routes(config).items():
            settings = own.model_dump_json(exclude=_BESIDE_THE_ROUTER, exclude_defaults=True)
            if settings not in settled:
                try:
                    settled[settings] = Router.of(own, probe)
                except ConfigError as error:
                    raise in_route(name, error) from None
            configs[name], routers[name] = own, settled[settings]
        return cls(config, configs, routers, keys, bool(keys or needed_keys))

    def warm_up(self) -> None:
        """Load the encoder, once for all probes that read the same of it, and try each probe."""
        encoders: dict[object, Encoder] = {}
        for probe in {id(router.probe): router.probe for router in self.routers.values()}.values():
            kind = probe.card.encoder, probe.card.exact_weights, np.asarray(probe.fingerprint).tobytes()
            vars(probe)["encoder"] = encoders.setdefault(kind, probe.encoder)  # it is a cached_property
            probe.predict(["Warm up."])

    @property
    def router(self) -> Router:
        """The top level's."""
        return self.routers[AUTO]
