"""Spot checks, their dollars and their findings, shared by every worker and replica. No text is kept here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import orjson
from sqlalchemy import Column, Connection, Double, Index, Integer, Table, Text, func, select, update

from proberoute.router.watching import Check, Findings, Status
from proberoute.store import batches
from proberoute.store.schema import metadata, requests
from proberoute.store.spend import utc_day

_FEWEST_SCORES = 20  # on each side, before feedback says anything of the judge
_LATEST_CHECKS = 5000

spot_checks = Table(
    "spot_checks",
    metadata,
    Column("request_id", Text, primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("evidence", Text, nullable=False),  # names the probe and the config
    Column("backend", Text, nullable=False),  # routing's choice
    Column("reference", Text, nullable=False),
    Column("probability", Double, nullable=False),  # with which the request was drawn
    Column("result", Text, nullable=False),
    Column("cost_usd", Double, nullable=False),  # of the second answer and the judge
    Column("score", Double),  # the judge's, over both orders; null, as are the rest, unless it was judged
    Column("reference_score", Double),
    Column("output_tokens", Integer),
    Column("reference_output_tokens", Integer),
    Column("route", Text, server_default="auto"),
    Column("expires", Double),  # null in rows from before revision 0002
    Index("ix_spot_checks_expires", "expires", "time"),
)

spot_check_days = Table(
    "spot_check_days",
    metadata,
    Column("day", Text, primary_key=True),
    Column("spent_usd", Double, nullable=False),  # with the most that the checks under way could cost
)

watches = Table(
    "watches",
    metadata,
    Column("evidence", Text, primary_key=True),
    Column("time", Double, nullable=False),
    Column("findings", Text, nullable=False),
)


@dataclass
class SpotCheck:
    request_id: str
    time: float
    evidence: str
    backend: str
    reference: str
    probability: float
    result: str = "failed"
    cost_usd: float = 0
    output_tokens: int | None = None
    reference_output_tokens: int | None = None
    check: Check | None = None
    refund_usd: float = 0  # what was reserved for it, and surely not spent
    route: str = "auto"


class Spending(NamedTuple):
    today_usd: float
    hourly_demand_usd: float  # what checking every cheap request of the last hour would have cost


def _day_of(route: str, now: float) -> str:
    """Each route has a daily cap, and so a row, of its own."""
    return utc_day(now) if route == "auto" else f"{utc_day(now)} {route}"


def reserve(connection: Connection, now: float, cost_usd: float, cap_usd: float, route: str = "auto") -> bool:
    """One statement tests and adds, so replicas cannot pass the cap together."""
    day, spent = _day_of(route, now), spot_check_days.c.spent_usd
    batches.insert(connection, spot_check_days, [orjson.dumps({"day": day, "spent_usd": 0})])
    within = update(spot_check_days).where(spot_check_days.c.day == day, spent + cost_usd <= cap_usd)
    return connection.execute(within.values(spent_usd=spent + cost_usd)).rowcount == 1


def add_findings(
    connection: Connection,
    evidence: str,
    blank: Findings,
    routed: Sequence[tuple[bool, bool]],
    checks: Sequence[SpotCheck],
    now: float,
) -> Findings:
    """Safe to repeat with the same checks. `routed` holds whether each request was cheap, and unfamiliar."""
    own = watches.c.evidence == evidence
    first = {"evidence": evidence, "time": now, "findings": blank.model_dump_json()}
    batches.insert(connection, watches, [orjson.dumps(first)])  # in SQLite, this takes the lock
    stored = connection.execute(select(watches.c.findings).where(own).with_for_update()).scalar_one()
    findings = Findings.model_validate_json(stored)
    for request in routed:
        findings.add_request(*request)
    for each in checks:
        if _add_check(connection, each) and each.check:
            findings.add_check(each.check)
    connection.execute(update(watches).where(own).values(time=now, findings=findings.model_dump_json()))
    return findings


def read_findings(connection: Connection, evidence: str) -> Findings | None:
    stored = connection.scalar(select(watches.c.findings).where(watches.c.evidence == evidence))
    return Findings.model_validate_json(stored) if stored else None


def latest_status(connection: Connection) -> Status | None:
    """Of the probe and config that served last."""
    stored = connection.scalar(select(watches.c.findings).order_by(watches.c.time.desc()).limit(1))
    return Findings.model_validate_json(stored).status if stored else None


def read_spending(connection: Connection, now: float, route: str = "auto") -> Spending:
    today = select(spot_check_days.c.spent_usd).where(spot_check_days.c.day == _day_of(route, now))
    demand = select(func.sum(spot_checks.c.cost_usd / spot_checks.c.probability))
    last_hour = demand.where(spot_checks.c.time > now - 3600, spot_checks.c.route == route)
    return Spending(connection.scalar(today) or 0, connection.scalar(last_hour) or 0)


def reliability_by_feedback(connection: Connection, evidence: str) -> float | None:
    """How much higher the judge graded the cheap answers that feedback called right than the others."""
    latest = (
        select((requests.c.score >= 0.5).label("is_right"), spot_checks.c.score)
        .join(requests, requests.c.id == spot_checks.c.request_id)
        .where(spot_checks.c.evidence == evidence, spot_checks.c.backend == requests.c.backend)
        .where(spot_checks.c.score.is_not(None), requests.c.score.is_not(None))
        .order_by(spot_checks.c.time.desc())
        .limit(_LATEST_CHECKS)
        .subquery()
    )
    sides = select(latest.c.is_right, func.avg(latest.c.score)).group_by(latest.c.is_right)
    grades = dict(connection.execute(sides.having(func.count() >= _FEWEST_SCORES)).all())
    return float(grades[True] - grades[False]) if len(grades) == 2 else None


def _add_check(connection: Connection, each: SpotCheck) -> bool:
    row = {str(column.name): getattr(each, column.name, None) for column in spot_checks.c}
    if each.check:
        row.update(score=each.check.cheap.score, reference_score=each.check.reference.score)
    if is_new := batches.insert(connection, spot_checks, [orjson.dumps(row)]) == 1:
        its_day = update(spot_check_days).where(spot_check_days.c.day == _day_of(each.route, each.time))
        connection.execute(its_day.values(spent_usd=spot_check_days.c.spent_usd - each.refund_usd))
    return is_new
