"""What `serve` prints once it is ready: the backends, the policy, and a request to try."""

import json
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from proberoute.backends.apis import CHAT, MESSAGES, RESPONSES
from proberoute.backends.apis.api import Api, Json
from proberoute.router.config import AUTO, BackendConfig, RouterConfig
from proberoute.server.gate import KEYS_VARIABLE, client_keys
from proberoute.server.schemas import EXAMPLE_QUESTION
from proberoute.server.setup import Setup
from proberoute.store.database import Database


def recording_summary(config: RouterConfig) -> str:
    rate, days = config.capture.sample_rate, min(config.capture.keep_days, config.store.keep_days)
    texts = f"{rate * 100:g}% of prompts and answers for {days:g} days" if rate else "no prompts or answers"
    return f"{Database(config.store).name} keeps records for {config.store.keep_days:g} days, and {texts}."


def banner(setup: Setup, listener: socket.socket, note: str | None) -> str:
    url, reference = _url_of(listener), setup.configs[AUTO].backends[setup.router.reference]
    facts = [*_facts(setup, reference), *filter(None, [note])]
    return (
        f"proberoute is ready at {url}\n\n"
        + "".join(f"  {fact}\n" for fact in facts)
        + "\nTry it. The x-proberoute-* headers give the backend, the reason and the estimated saving:\n\n"
        + _example(url, reference)
    )


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def _facts(setup: Setup, reference: BackendConfig) -> Iterator[str]:
    config = setup.configs[AUTO]
    width = max(len(backend.name) for backend in config.backends)
    for backend, price in zip(config.backends, setup.router.prices, strict=True):
        yield (
            f"{backend.name:{width}}  {backend.model}, ${price.input:g} in and ${price.output:g} out "
            f"a million tokens, at {urlsplit(backend.base_url).netloc} "
            f"with {backend.resolved_key_env() or 'no key'}"
            + (" (reference)" if backend is reference else "")
        )
    yield setup.router.summary
    if config.shadow:
        yield f"Shadow mode: {reference.name} answers, and routing is only recorded."
    yield recording_summary(config)
    if spot := config.spot_checks:
        yield f"Spot checks: {spot.rate * 100:g}% of cheap answers, ${spot.daily_cap_usd:g} a day."


def _example(url: str, reference: BackendConfig) -> str:
    turns = [{"role": "user", "content": EXAMPLE_QUESTION}]
    bodies: dict[Api, Json] = {
        CHAT: {"messages": turns},
        MESSAGES: {"messages": turns, "max_tokens": 1000},
        RESPONSES: {"input": EXAMPLE_QUESTION},
    }
    api = next(api for api in bodies if api.name in (reference.apis or reference.host.apis))
    key = f' -H "authorization: Bearer ${{{KEYS_VARIABLE}%%,*}}"' if client_keys() else ""
    return (
        f"  curl -i {url}{api.path} -H 'content-type: application/json'{key} \\\n"
        f"    -d '{json.dumps({'model': AUTO, **bodies[api]})}'\n"
    )
