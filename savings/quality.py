"""Each route's measured loss against its limit, and what it has learned."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from proberoute.probes.errors import ProberouteError
from proberoute.router.config import RouterConfig, load_config
from proberoute.router.router import Router
from proberoute.router.routes import load_routes
from proberoute.router.watching import Loss
from proberoute.store.spot_checks import latest_status


class Served(NamedTuple):
    """A route as its config has it."""

    config: RouterConfig
    router: Router


@dataclass(frozen=True)
class Quality:
    reference: str
    limit: float | None
    is_checked: bool
    loss: Loss | None
    checks: int | None
    is_retreating: bool
    summary: str
    is_estimate: bool
    saving_by_limit: list[float]
    learning: None


def served_by(config: Path) -> dict[str, Served]:
    """Nothing, where the config is at hand but its probes are not: the store alone has most figures."""
    settings = load_config(config)
    try:
        return {
            name: Served(own, Router.of(own, probe)) for name, (own, probe) in load_routes(settings).items()
        }
    except ProberouteError:
        return {}


def qualities(connection: Connection, routes: Mapping[str, Served], is_private: bool) -> dict[str, Quality]:
    status = latest_status(connection)
    return {
        name: Quality(
            router.names[router.reference],
            config.loss_limit,
            bool(config.spot_checks),
            status and status.loss,
            status and status.checks,
            False,
            router.summary,
            False,
            [],
            None,
        )
        for name, (config, router) in routes.items()
    }
