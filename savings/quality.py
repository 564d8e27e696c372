"""Each route's measured loss against its limit, and what it has learned."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from proberoute.learn.monitor.findings import Loss
from proberoute.learn.monitor.learning import Event
from proberoute.learn.monitor.state import MonitorState, latest_states
from proberoute.probes.errors import ProberouteError
from proberoute.router.config import RouterConfig, load_config
from proberoute.router.promise import Outlook
from proberoute.router.router import Router
from proberoute.router.routes import load_routes
from proberoute.store.reading import utc

_EVENTS = {
    "promoted": "Version {version} serves",
    "retreat": "Retreat: version {version} lost too much",
    "restored": "Version {version} is back",
    "rolled_back": "Rolled back to version {version}",
}
_UNPROVEN = "The reference answers until a saving is proven."


class ConfiguredRoute(NamedTuple):
    """A route as its config has it."""

    config: RouterConfig
    router: Router
    is_running: bool = False  # False: it was read from a file, to which `serve --learn` may have added


@dataclass(frozen=True)
class Milestone:
    time: str
    kind: str
    version: int  # 0: the reference alone
    saving: float  # that is proven from then on
    what: str


@dataclass(frozen=True)
class Learned:
    labels: int | None  # None: it would tell a named key of others' traffic, as would `Quality.checks`
    version: int
    proven_saving: float  # a share of the reference's bill, before the cost of labels
    events: list[Milestone]  # oldest first


@dataclass(frozen=True)
class LimitSaving:
    limit: float
    saving: float


@dataclass
class Quality:
    summary: str = ""
    reference: str | None = None  # None: only the store was read, and not the config
    limit: float | None = None
    is_checked: bool = False  # by learning, or by spot checks
    loss: Loss | None = None  # None: not measured
    checks: int | None = None
    is_broken: bool = False
    is_retreating: bool = False  # the reference answers because of that
    saving_by_limit: tuple[LimitSaving, ...] = ()
    learning: Learned | None = None


def served_by(config: Path) -> dict[str, ConfiguredRoute]:
    """Nothing, where the config is at hand but its probes are not: the store alone has most figures."""
    settings = load_config(config)
    try:
        routes = load_routes(settings)
        return {
            name: ConfiguredRoute(routes[name].config, each)
            for name, each in Router.of_routes(routes).items()
        }
    except ProberouteError:
        return {}


def qualities(connection: Connection, routes: Mapping[str, ConfiguredRoute]) -> dict[str, Quality]:
    """Of the given routes or, with none, of all that the store has checks of."""
    found = latest_states(connection)
    return {name: _quality(routes.get(name), found.get(name)) for name in routes or found}


def checks_cap_usd(routes: Mapping[str, ConfiguredRoute]) -> float:
    """The most that labels and spot checks may cost in a day, as far as is known."""
    settings = (each.config.labelling for each in routes.values())
    caps = {id(each): each.daily_cap_usd for each in settings if each}  # routes that inherit one share it
    return sum(caps.values()) or math.inf


def without_volumes(quality: Quality) -> Quality:
    """What a named key may know of a route that it shares: how well it answers, but not how much."""
    if not (learned := quality.learning):
        return replace(quality, checks=None)
    summary = f"Version {learned.version} serves." if learned.proven_saving else _UNPROVEN
    return replace(quality, checks=None, summary=summary, learning=replace(learned, labels=None))


def _quality(served: ConfiguredRoute | None, state: MonitorState | None) -> Quality:
    quality = _as_configured(served.config, served.router) if served else Quality()
    running = served.config if served and served.is_running else None
    if not state or (running and not quality.is_checked):  # checks that are off say nothing of today
        return quality
    findings, learning = state
    status, spot_checks = findings.status, served.config.spot_checks if served else None
    quality.limit = quality.limit if served else findings.limit
    quality.is_checked, quality.loss, quality.checks = True, status.loss, status.checks
    quality.is_broken = status.is_broken
    quality.is_retreating = status.is_broken and bool(learning or (spot_checks and spot_checks.retreat))
    if learning and (running is None or running.learn):
        events = [_milestone(each) for each in learning.events]
        quality.learning = Learned(learning.labels, learning.version, learning.saving, events)
        quality.summary = learning.in_words(findings, time.time())
        quality.saving_by_limit = _by_limit(learning.outlook)
    return quality


def _as_configured(config: RouterConfig, router: Router) -> Quality:
    is_checked = config.labelling is not None
    quality = Quality(router.summary, router.names[router.reference], config.loss_limit, is_checked)
    if config.learn:
        quality.summary, quality.learning = _UNPROVEN, Learned(0, 0, 0, [])
    elif config.loss_limit is not None and not router.probe.card.stands_for_any_pair:
        quality.saving_by_limit = _by_limit(router.served_promise)  # the starter's are those of other models
    return quality


def _by_limit(outlook: Outlook | None) -> tuple[LimitSaving, ...]:
    return tuple(LimitSaving(*each) for each in sorted(outlook.savings_by_limit.items())) if outlook else ()


def _milestone(event: Event) -> Milestone:
    what = _EVENTS[event.kind].format(version=event.version).replace("version 0", "the reference")
    saves = f", and saves {event.saving:.0%}" if event.saving else ""
    return Milestone(utc(event.time), event.kind, event.version, event.saving, f"{what}{saves}.")
