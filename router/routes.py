"""The routes of a config: each one's probe and backends, and which model names ask for it."""

import json
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache, lru_cache, partial
from typing import NamedTuple

from proberoute.probes.folder import load_probe
from proberoute.probes.probe import Probe
from proberoute.probes.shipped import STARTER_PROBE
from proberoute.router.config import AUTO, BackendConfig, RouterConfig

_LONGEST_NAME = 256  # of a model, for matching


class LoadedRoute(NamedTuple):
    config: RouterConfig  # whole, and with only this route's backends
    probe: Probe


def load_routes(config: RouterConfig) -> dict[str, LoadedRoute]:
    """Each route by name, `auto` first. A probe that several of them use is read once.

    A route that lists no backends takes all but those that only other routes' probes know.
    """
    server = config.encoder.server(config.limits.encoder_timeout_s) if config.encoder else None
    load = cache(partial(load_probe, server=server))
    configs = {name: config.of_route(name) for name in config.route_names}
    probes = {name: load(each.probe or STARTER_PROBE) for name, each in configs.items()}
    pools = {name: _with_heads(each, probes[name]) for name, each in configs.items()}
    known = {name: {each.name for each in pools[name] if _is_known(each, probes[name])} for name in pools}
    used = set().union(*known.values())
    routes = {}
    for name, pool in pools.items():
        own, probe = config.routes.get(name, config), probes[name]
        if name == AUTO or own.backends is None:
            others = used - known[name]
            if probe.card.stands_for_any_pair:  # it needs no head of a backend's own
                pool = [_without_head(each) if each.name in others else each for each in pool]
            else:
                others -= {own.reference, own.passthrough}
                pool = [each for each in pool if each.name not in others] or pool
        routes[name] = LoadedRoute(configs[name].among(pool), probe)
    return routes


def load_route(config: RouterConfig, name: str) -> LoadedRoute:
    config.of_route(name)  # refuses an unknown name
    return load_routes(config)[name]


def _is_known(backend: BackendConfig, probe: Probe) -> bool:
    is_any = probe.card.stands_for_any_pair and backend.head is None
    return is_any or (backend.head or backend.name) in probe.heads


def _without_head(backend: BackendConfig) -> BackendConfig:
    return backend.model_copy(update={"head": None})


def _with_heads(config: RouterConfig, probe: Probe) -> list[BackendConfig]:
    """A backend with no head of its own takes that of its twin: one that asks the same model the same way."""
    heads = {each.name: each.head or each.name for each in config.backends}
    known = [(each, heads[each.name]) for each in config.backends if heads[each.name] in probe.heads]
    if probe.card.stands_for_any_pair and len({each.model for each in config.backends}) < len(heads):
        strong = _strong_one(config)
        known += [(strong, "strong")] if strong.head is None else []

    def with_head(backend: BackendConfig) -> BackendConfig:
        if backend.head or backend.name in probe.heads:
            return backend
        head = next((head for twin, head in known if _are_twins(backend, twin)), None)
        return backend.model_copy(update={"head": head}) if head else backend

    return [with_head(each) for each in config.backends]


def _are_twins(one: BackendConfig, other: BackendConfig) -> bool:
    return (one.model, one.params, one.samples) == (other.model, other.params, other.samples)


def _strong_one(config: RouterConfig) -> BackendConfig:
    """As the starter probe takes it: the reference, or else the dearest."""

    def rank(backend: BackendConfig) -> tuple[bool, float]:
        price = backend.resolved_price()
        return backend.name == config.reference, price.input + price.output

    return max(config.backends, key=rank)


class ModelNames:
    """Which route a request's `model` leads to."""

    def __init__(self, configs: Mapping[str, RouterConfig]) -> None:
        # A backend is pinned through the first route that has it.
        self._exact = {each.name: name for name in reversed([*configs]) for each in configs[name].backends}
        self._exact |= {name: name for name in configs}
        listed = [(pattern, name) for name, each in configs.items() for pattern in each.models]
        # The most specific comes first, whatever the order of the file: tools such as Helm sort it.
        self._patterns = sorted(listed, key=lambda pair: (-len(pair[0].replace("*", "")), len(pair[0]), pair))
        self._matching = lru_cache(1024)(self._match)

    def route_of(self, model: str) -> str | None:
        """None: no route lists it."""
        return self._exact.get(model) or self._matching(model[:_LONGEST_NAME])

    def _match(self, model: str) -> str | None:
        return next((name for pattern, name in self._patterns if matches(model, pattern)), None)


def matches(model: str, pattern: str) -> bool:
    """Brackets stand for themselves, as in claude-opus-4-6[1m]."""
    return fnmatchcase(model[:_LONGEST_NAME], pattern.replace("[", "[[]"))


def line_that_routes(model: str) -> str:
    """At the top level of router.yaml, or in a route."""
    return f"models: {json.dumps([model])}"
