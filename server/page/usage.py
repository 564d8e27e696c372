"""`GET /v1/usage`: the figures of `proberoute report`, as far as the caller's key may see them."""

import time
from dataclasses import dataclass
from typing import Any

import orjson
from sqlalchemy import Connection

from proberoute.backends.errors import HttpError
from proberoute.engine.conversations import store_unavailable
from proberoute.probes.errors import ConfigError
from proberoute.savings.figures import Report, key_label, report_traffic
from proberoute.savings.quality import Served
from proberoute.savings.reasons import EXPLANATIONS
from proberoute.server.exchange import Exchange
from proberoute.server.gate import is_proxied
from proberoute.server.gateway import Gateway
from proberoute.store.database import StoreError
from proberoute.store.reading import Window, utc
from proberoute.store.records import client_id
from proberoute.store.sums import Sums, newest_records

_RECENT = 20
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


async def usage_json(gateway: Gateway, exchange: Exchange, since: str | None, until: str | None) -> bytes:
    client, name = client_id(exchange.client), exchange.key_name or None
    try:
        asked = Window.parse(since, until, None, prefix="")
    except ConfigError as error:
        raise HttpError(400, "invalid_request", str(error)) from None
    window = Window(asked.since, asked.until, viewer=client if name else None)
    routes = {
        each.name: Served(each.config, each.router, is_running=True)
        for each in gateway.routes.values()
        if exchange.key_route in (None, each.name)
    }
    caps = [
        CapUse(
            limit.scope if limit.client else None, limit.period, limit.usd, gateway.budget.spent_usd(limit)
        )
        for limit in gateway.budget.limits
        if not name or limit.client == client
    ]
    # With no keys, every caller is one client. Behind a proxy, those may be strangers to each other.
    shows_prompts = bool(client) or not is_proxied(exchange)

    def read(connection: Connection) -> bytes:
        report = report_traffic(connection, window, routes)
        recent = [
            _shown(each, shows_prompts) for each in newest_records(connection, client, not name, _RECENT)
        ]
        reasons = {reason: each.why for reason, each in EXPLANATIONS.items()}
        reply = UsageReply(
            **vars(report), time=utc(time.time()), key_name=name, caps=caps, recent=recent, reasons=reasons
        )
        return orjson.dumps(reply)

    try:
        return await gateway.store.report(read)
    except StoreError:
        raise store_unavailable() from None


def _shown(record: Sums, shows_prompt: bool) -> dict[str, Any]:
    return {name: record[name] for name in _SHOWN_COLUMNS} | {
        "time": utc(record["time"]),
        "key": key_label(record) if record["client"] else None,
        "prompt": record["prompt"] if shows_prompt else None,
    }
