"""What `serve` prints once it is ready: the backends, the policy, and a request to try."""

import json
import shlex
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from proberoute.backends.backend import shares_state
from proberoute.router.config import AUTO, BackendConfig, RouterConfig
from proberoute.router.keys import KEYS_VARIABLE, ClientKey, client_keys
from proberoute.server.schemas import EXAMPLE_QUESTION
from proberoute.server.setup import Setup
from proberoute.store.database import Database

_CLIENTS = {"chat": "Chat (opencode)", "responses": "Responses (Codex)", "messages": "Messages (Claude Code)"}


def recording_summary(config: RouterConfig) -> str:
    rate = config.capture.sample_rate
    kept = [f"{rate * 100:g}% of prompts and answers"] if rate else []
    if _learns(config):
        kept.append("the labelled ones" if kept else "the labelled prompts and answers")
    texts = f"{' and '.join(kept)} for {config.text_days:g} days" if kept else "no prompts or answers"
    return f"{Database(config.store).name} keeps records for {config.store.keep_days:g} days, and {texts}."


def clients_summary(backend: BackendConfig, reference: BackendConfig) -> str:
    """Which clients a backend can serve."""
    spoken = backend.apis or backend.host.apis
    summary = "serves " + ", ".join(name for api, name in _CLIENTS.items() if api in spoken)
    if translated := [name for api, name in _CLIENTS.items() if api not in spoken]:
        summary += f"; by translation, {' and '.join(translated)}"
    if backend.name != reference.name and not shares_state(backend, reference, "responses"):
        summary += "; of routed Responses, only those with `store: false`"
    return summary


def _learns(config: RouterConfig) -> bool:
    return any(config.of_route(name).learn for name in config.route_names)


def banner(setup: Setup, listener: socket.socket, note: str | None) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    root = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
    key = f' -H "authorization: Bearer {secret}"' if (secret := _key_in_a_shell(setup)) else ""
    example = {"model": AUTO, "messages": [{"role": "user", "content": EXAMPLE_QUESTION}]}
    return (
        f"proberoute is ready at {root}v1\nSee what it saves at {root}\n\n"
        + "".join(f"  {fact}\n" for fact in (*_facts(setup), note) if fact)
        + "\nTry it. The x-proberoute-* headers give the backend, the reason and the estimated saving:\n\n"
        f"  curl -i {root}v1/chat/completions -H 'content-type: application/json'{key} \\\n"
        f"    -d '{json.dumps(example)}'\n"
    )


def _facts(setup: Setup) -> Iterator[str]:
    config, top = setup.config, setup.configs[AUTO]
    width, reference = max(len(backend.name) for backend in config.backends), _reference(setup, AUTO)
    for backend in config.backends:
        price = backend.resolved_price()
        places = " and ".join(
            f"at {urlsplit(each.base_url).netloc} with {each.resolved_key_env() or 'no key'}"
            for each in backend.places
        )
        yield (
            f"{backend.name:{width}}  {backend.model}, ${price.input:g} in and ${price.output:g} out "
            f"a million tokens, {places}" + (" (reference)" if backend.name == reference else "")
        )
        yield f"{'':{width}}  {clients_summary(backend, reference_for(setup, backend))}"
    said: dict[tuple[str, ...], str] = {}
    for name, own in setup.configs.items():
        if config.routes or top.models:
            yield f"Route {route_summary(setup, name)}"
        indent = "  " if config.routes else ""
        facts = tuple(_route_facts(setup, name, own))
        if (first := said.setdefault(facts, name)) != name:
            facts = (f"As for {first}.",)
        yield from (indent + fact for fact in facts)
    yield from (f"Key {key_summary(key)}" for key in setup.named_keys)
    yield recording_summary(config)
    if not _learns(config) and top.loss_limit is not None:
        yield (
            "Learning is off, since it spends money and keeps a sample of text. "
            "To fit routing to your traffic, add --learn 5 (USD a day)."
        )


def _route_facts(setup: Setup, name: str, config: RouterConfig) -> Iterator[str]:
    yield setup.summary(name)
    if config.shadow:
        yield f"Shadow mode: {_reference(setup, name)} answers, and routing is only recorded."
    if (spot := config.spot_checks) and not config.learn:
        share = f"{spot.rate * 100:g}%" if spot.rate else "a sample"
        yield f"Spot checks: {share} of cheap answers, ${spot.daily_cap_usd:g} a day."


def route_summary(setup: Setup, name: str) -> str:
    config = setup.configs[name]
    models = f", for {', '.join(config.models)}" if config.models else ""
    return (
        f"{name}{models}: {', '.join(setup.routers[name].names)}; the reference is {_reference(setup, name)}"
    )


def key_summary(key: ClientKey) -> str:
    own = key.settings
    terms = [f"route {own.route}" if own.route else "any route"]
    terms += [f"${usd:g} a {name.removesuffix('_usd')}" for name, usd in own.caps if usd is not None]
    terms += [f"{own.requests_per_minute:,} requests a minute"] if own.requests_per_minute else []
    return f"{key.name}: {', '.join(terms) if key.digests else 'revoked, since its file is empty'}"


def reference_for(setup: Setup, backend: BackendConfig) -> BackendConfig:
    """That of the first route that uses this backend."""
    route = next((name for name, router in setup.routers.items() if backend.name in router.names), AUTO)
    return next(each for each in setup.config.backends if each.name == _reference(setup, route))


def _reference(setup: Setup, route: str) -> str:
    return setup.routers[route].names[setup.routers[route].reference]


def _key_in_a_shell(setup: Setup) -> str:
    """What stands for a client key in a command, which must not show it."""
    working = [key.settings for key in setup.named_keys if key.digests]
    if client_keys():
        return f"${{{KEYS_VARIABLE}%%,*}}"
    if not working:
        return ""
    own = min(working, key=lambda each: each.route is not None)
    return f"${{{own.key_env}%%,*}}" if own.key_env else f"$(head -n 1 {shlex.quote(str(own.key_file))})"
