"""The page's own files, and `GET /v1/usage`: the figures of `report`, as far as the caller may see them."""

import time
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import orjson
from fastapi import Response
from sqlalchemy import Connection

from proberoute.backends.errors import HttpError
from proberoute.probes.errors import ConfigError
from proberoute.savings.figures import Report, key_label, report_traffic
from proberoute.savings.quality import ConfiguredRoute
from proberoute.savings.reasons import EXPLANATIONS
from proberoute.server.exchange import Exchange
from proberoute.server.gate import is_proxied
from proberoute.server.gateway import Gateway
from proberoute.store.reading import Window, utc
from proberoute.store.records import client_id
from proberoute.store.sums import Sums, newest_records

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# The page may load and call only the gateway, no other site may frame it, and no string can become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
PRIVATE_HEADERS = {
    "content-security-policy": _POLICY,
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_RECENT = 20
_REASONS = {reason: each.why for reason, each in EXPLANATIONS.items()}
_SHOWN_COLUMNS = (
    *("id", "status", "endpoint", "route", "requested_model", "backend", "reason", "decided_backend"),
    *("shadow_backend", "plan", "steps", "candidates", "p_answer_right", "cost_usd", "reference_cost_usd"),
)


@dataclass(frozen=True)
class CapUse:
    key: str | None  # None: the total
    period: str
    usd: float
    spent_usd: float


@dataclass(frozen=True)
class UsageReply(Report):
    """The report, with what only a running gateway and its caller's key can tell."""

    time: str
    key_name: str | None  # the named key to whose traffic all of it is confined
    caps: list[CapUse]
    recent: list[dict[str, Any]]  # whatever the period
    reasons: dict[str, str]  # each in words


def asset(name: str) -> Response:
    """It holds no figures, so it needs no key."""
    if (content := _assets().get(name)) is None:
        raise HttpError(404, "unknown_url", "the page has no such file")
    return Response(content, headers=PRIVATE_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])


@cache
def _assets() -> dict[str, bytes]:
    found = [*(files(__package__) / "files").iterdir(), files("proberoute.savings") / "look.css"]
    return {each.name: each.read_bytes() for each in found if each.name.rpartition(".")[2] in _TYPES}


async def usage_json(gateway: Gateway, exchange: Exchange, since: str | None, until: str | None) -> bytes:
    client, name = client_id(exchange.client), exchange.key_name or None
    try:
        asked = Window.parse(since, until, None, prefix="")
    except ConfigError as error:
        raise HttpError(400, "invalid_request", str(error)) from None
    window = Window(asked.since, asked.until, viewer=client if name else None)
    routes = {
        each.name: ConfiguredRoute(each.config, each.router, is_running=True)
        for each in gateway.routes.values()
        if exchange.key_route in (None, each.name)
    }
    caps = [
        CapUse(each.scope if each.client else None, each.period, each.usd, gateway.budget.spent_usd(each))
        for each in gateway.budget.limits
        if not name or each.client == client
    ]
    # With no keys, every caller is one client. Behind a proxy, those may be strangers to each other.
    shows_prompts = bool(client) or not is_proxied(exchange)

    def read(connection: Connection) -> bytes:
        report = report_traffic(connection, window, routes)
        records = newest_records(connection, client, not name, _RECENT)
        recent = [_shown(each, shows_prompts) for each in records]
        reply = UsageReply(
            **vars(report), time=utc(time.time()), key_name=name, caps=caps, recent=recent, reasons=_REASONS
        )
        return orjson.dumps(reply)

    return await gateway.store.report(read)


def _shown(record: Sums, shows_prompt: bool) -> dict[str, Any]:
    return {name: record[name] for name in _SHOWN_COLUMNS} | {
        "time": utc(record["time"]),
        "key": key_label(record) if record["client"] else None,
        "prompt": record["prompt"] if shows_prompt else None,
    }
