"""`proberoute check`: try everything that `serve` will need, and say what to fix."""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import insert

from proberoute.backends.client import NETWORK_ERRORS, Deployment, json_object
from proberoute.engine.budget import limits_of
from proberoute.probes.errors import ProberouteError
from proberoute.router.config import BackendConfig, Faults, RouterConfig, load_config
from proberoute.router.keys import (
    KEYS_VARIABLE,
    KeyConfig,
    client_keys,
    digest_of,
    read_named_keys,
    with_plain_keys,
)
from proberoute.router.prices import Price
from proberoute.router.store_config import CapsConfig
from proberoute.server.process.banner import (
    clients_summary,
    key_summary,
    recording_summary,
    reference_for,
    route_summary,
)
from proberoute.server.setup import Setup
from proberoute.store.database import Database
from proberoute.store.schema import pins

_TIMEOUT_S = 15
_STAND_IN_PRICE = Price(input=1, output=1)
_ALIAS_MARKS = re.compile(r"^models/|-\d{8}$|[:-]latest$")


class Finding(NamedTuple):
    subject: str
    ok: bool
    detail: str


def check_setup(path: Path) -> Iterator[Finding]:
    config = load_config(path)
    yield Finding("config", True, f"{path}: {', '.join(backend.name for backend in config.backends)}")
    yield from (prices := [_tried(f"{each.name} price", _price, each) for each in config.backends])
    yield from _routes(config, priced=all(price.ok for price in prices))
    yield _tried("store", _store, config)
    checks = [config.of_route(name).labelling for name in config.route_names]
    judges = list({repr(each.judge): each.judge for each in checks if each and each.judge}.values())
    yield from (_tried(f"{judge.name} price", _price, judge) for judge in judges)
    for backend in config.backends + judges:
        for number, place in enumerate(backend.places):
            name = f"{backend.name} deployment {number}" if number else backend.name
            yield (key := _tried(f"{name} key", _key, place))
            if key.ok:
                yield _tried(f"{name} backend", _reach, place)
    yield from (named := [_tried(f"key {name}", _named_key, name, key) for name, key in config.keys.items()])
    if keys := [digest_of(key)[:8] for key in client_keys()]:
        listed = f"{len(keys)} in {KEYS_VARIABLE}, with the fingerprints {', '.join(keys)}"
        yield Finding("client keys", True, listed)
    elif not named:
        yield Finding("client keys", True, "none, so serve on loopback only")
    if (config.caps != CapsConfig() or named) and all(key.ok for key in named):
        yield _tried("caps", _caps, config)


def _tried(subject: str, attempt: Callable[..., str], *arguments: Any) -> Finding:
    try:
        return Finding(subject, True, attempt(*arguments))
    except ProberouteError as error:
        return Finding(subject, False, str(error))


def _price(backend: BackendConfig) -> str:
    price = backend.resolved_price()
    source = "the config" if backend.price else "genai-prices"
    return f"${price.input:g} in and ${price.output:g} out a million tokens, from {source}"


def _routes(config: RouterConfig, priced: bool) -> Iterator[Finding]:
    changes: dict[str, object] = {"keys": {}}  # they have lines of their own
    if not priced:  # the probe and its heads can be tried all the same
        changes["backends"] = [each.model_copy(update={"price": _STAND_IN_PRICE}) for each in config.backends]
    try:
        setup = Setup.of(config.model_copy(update=changes))
        setup.warm_up()
    except ProberouteError as error:
        yield Finding("probe", False, str(error))
        return
    for name in setup.routers:
        summary = setup.summary(name) if priced else "it loads; its policy needs every price"
        if config.routes:
            yield Finding("route", True, f"{route_summary(setup, name)}. {summary}")
        else:
            yield Finding("probe", True, summary)
    for backend in config.backends:
        clients = clients_summary(backend, reference_for(setup, backend))
        yield Finding(f"{backend.name} clients", True, clients)


def _named_key(name: str, config: KeyConfig) -> str:
    (key,) = read_named_keys({name: config})
    return key_summary(key).removeprefix(f"{name}: ")


def _store(config: RouterConfig) -> str:
    with closing(Database(config.store)) as database:
        if database.is_from_an_older_release():
            return f"{database.name} is from an older release; back it up, as `serve` upgrades it for good"
        with database.transaction() as connection:
            connection.execute(insert(pins).values(key="check", origin="", time=0))
            connection.rollback()
    return recording_summary(config)


def _caps(config: RouterConfig) -> str:
    limits = limits_of(config.caps, with_plain_keys(read_named_keys(config.keys), client_keys()))
    listed = ", ".join(f"{limit.scope or 'any client'} ${limit.usd:g} a {limit.period}" for limit in limits)
    return listed or "none"


def _key(backend: BackendConfig) -> str:
    return f"{backend.resolved_key_env()} is set" if backend.api_key() else "none is configured"


def _reach(backend: BackendConfig) -> str:
    """List the models. A generation would cost money, and a short one fails on a model that reasons."""
    url = backend.base_url.partition("?")[0]  # its query may hold a key
    try:
        status, content = asyncio.run(_list_models(backend))
    except (*NETWORK_ERRORS, TimeoutError):
        raise ProberouteError(f"no answer from {url}; start it, or correct base_url") from None
    if status in (401, 403):
        variable = backend.resolved_key_env()
        fix = f"correct {variable}" if variable else "name its key's variable in api_key_env"
        raise ProberouteError(f"{url} answered {status}; {fix}")
    if status in (404, 405) and "/v1" in backend.base_url:
        return f"{url} answers, but lists no models, so neither its key nor its model was tried"
    listed = json_object(content).get("data")
    if status != 200 or not isinstance(listed, list):
        is_failing = status >= 500 or status == 429
        fix = "look at its log" if is_failing else "correct base_url, which usually ends in /v1"
        raise ProberouteError(f"{url} answered {status} with no list of models; {fix}")

    models = [str(entry.get("id")) for entry in listed if isinstance(entry, dict)]
    # Hosts list aliases under longer names (a date, a tag, a folder), and Azure lists no deployments.
    names = {name for model in models for name in (model, _ALIAS_MARKS.sub("", model))}
    if models and backend.model.removesuffix("-latest") not in names and backend.host.auth != "api-key":
        nearest = ", ".join(get_close_matches(backend.model, models, cutoff=0))
        raise ProberouteError(f"{url} does not list {backend.model!r}; the nearest are {nearest}")
    return f"{url} answers"


async def _list_models(backend: BackendConfig) -> tuple[int, bytes]:
    client = Deployment(backend, Faults())
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            query = "limit=1000" if backend.host.auth == "x-api-key" else ""
            response = await client.send("GET", "/models", query=query)
            return response.status, await response.read()
    finally:
        await client.aclose()
