"""Spot checks, their dollars and each route's findings, shared by every worker and replica."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson
from sqlalchemy import (
    Boolean,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    Row,
    Table,
    Text,
    func,
    or_,
    select,
    update,
)

from proberoute.router.course import Course, Trial
from proberoute.router.watching import Check, Findings, Grades, Status
from proberoute.store import batches
from proberoute.store.learning import labels
from proberoute.store.schema import metadata, requests
from proberoute.store.spend import utc_day

_FEWEST_SCORES = 20  # on each side, before feedback says anything of the judge
_LATEST_CHECKS = 5000

spot_checks = Table(
    "spot_checks",
    metadata,
    Column("request_id", Text, primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("evidence", Text, nullable=False),  # names the route, its models and its judge
    Column("backend", Text, nullable=False),  # routing's choice
    Column("reference", Text, nullable=False),
    Column("probability", Double, nullable=False),  # with which the request was drawn
    Column("result", Text, nullable=False),
    Column("cost_usd", Double, nullable=False),  # of the further answers and the judge
    Column("score", Double),  # null, as are the next three, unless a cheap answer was judged
    Column("reference_score", Double),
    Column("output_tokens", Integer),
    Column("reference_output_tokens", Integer),
    Column("route", Text, server_default="auto"),
    Column("expires", Double),  # null in rows from before revision 0002
    Column("judge_chance", Double, server_default="1"),  # less than 1 where the answers agreed
    Column("client", Text),  # these three are as in its request's record
    Column("key_name", Text),
    Column("is_shadow", Boolean),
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
    Column("route", Text, server_default="auto"),
    Column("course", Text),  # null unless the route learns
    Column("fitter", Text),  # the process that fits, or did so last
    Column("fitting_until", Double),  # it renews this while it lives
)


class Watch(NamedTuple):
    findings: Findings
    course: Course | None = None


@dataclass
class SpotCheck:
    """One request that was drawn for a label, and all that came of it."""

    request_id: str
    time: float
    evidence: str
    backend: str
    reference: str
    probability: float
    result: str = "failed"
    cost_usd: float = 0
    refund_usd: float = 0  # what was reserved for it, and surely not spent
    route: str = "auto"
    client: str = ""
    key_name: str | None = None
    is_shadow: bool = False
    judge_chance: float = 1
    score: float | None = None
    reference_score: float | None = None
    output_tokens: int | None = None
    reference_output_tokens: int | None = None

    check: Check | None = None  # None: nothing cheap was served
    audits: list[bool] = field(default_factory=list)
    repeats: list[tuple[Grades, Grades]] = field(default_factory=list)
    label: str | None = None  # None: it only tests, and teaches nothing
    label_expires: float = 0
    trials: dict[str, Trial] = field(default_factory=dict)


class Spending(NamedTuple):
    today_usd: float
    hourly_demand_usd: float  # what checking every request of the last hour would have cost


def _day_of(route: str, now: float) -> str:
    """Each route has a daily cap, and so a row, of its own."""
    return utc_day(now) if route == "auto" else f"{utc_day(now)} {route}"


def reserve(connection: Connection, now: float, cost_usd: float, cap_usd: float, route: str = "auto") -> bool:
    """One statement tests and adds, so replicas cannot pass the cap together."""
    day, spent = _day_of(route, now), spot_check_days.c.spent_usd
    batches.insert(connection, spot_check_days, [orjson.dumps({"day": day, "spent_usd": 0})])
    within = update(spot_check_days).where(spot_check_days.c.day == day, spent + cost_usd <= cap_usd)
    return connection.execute(within.values(spent_usd=spent + cost_usd)).rowcount == 1


@contextmanager
def changing(connection: Connection, evidence: str, route: str, blank: Watch, now: float) -> Iterator[Watch]:
    """The watch, for the block to change in place. No other process can meanwhile."""
    own = watches.c.evidence == evidence
    first = {"evidence": evidence, "route": route, "time": now, **_columns_of(blank)}
    batches.insert(connection, watches, [orjson.dumps(first)])  # in SQLite, this takes the lock
    yield (watch := _watch_of(connection.execute(select(watches).where(own).with_for_update()).one()))
    connection.execute(update(watches).where(own).values(time=now, **_columns_of(watch)))


def read_watch(connection: Connection, evidence: str) -> Watch | None:
    row = connection.execute(select(watches).where(watches.c.evidence == evidence)).first()
    return _watch_of(row) if row else None


def latest_watches(connection: Connection) -> dict[str, tuple[str, Watch]]:
    """Each route's evidence and watch, for the models that served it last."""
    rows = {row.route: row for row in connection.execute(select(watches).order_by(watches.c.time))}
    return {route: (row.evidence, _watch_of(row)) for route, row in rows.items()}


def latest_status(connection: Connection) -> Status | None:
    """Of the route that served last."""
    row = connection.execute(select(watches).order_by(watches.c.time.desc()).limit(1)).first()
    return _watch_of(row).findings.status if row else None


def claim_fitting(connection: Connection, evidence: str, fitter: str, now: float, until: float) -> bool:
    """One process fits for a route at a time. If it dies, its claim runs out."""
    is_free = or_(watches.c.fitter == fitter, func.coalesce(watches.c.fitting_until, 0) < now)
    claim = update(watches).where(watches.c.evidence == evidence, is_free)
    return connection.execute(claim.values(fitter=fitter, fitting_until=until)).rowcount == 1


def spend_by_day(connection: Connection, route: str) -> dict[str, float]:
    """Today's includes what is reserved for the labels under way."""
    days = connection.execute(select(spot_check_days).order_by(spot_check_days.c.day))
    return {day[:10]: usd for day, usd in days if (day[11:] or "auto") == route}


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


def add_check(connection: Connection, each: SpotCheck) -> bool:
    """Safe to repeat. Returns whether it was new."""
    row = {str(column.name): getattr(each, column.name, None) for column in spot_checks.c}
    if not batches.insert(connection, spot_checks, [orjson.dumps(row)]):
        return False
    its_day = update(spot_check_days).where(spot_check_days.c.day == _day_of(each.route, each.time))
    connection.execute(its_day.values(spent_usd=spot_check_days.c.spent_usd - each.refund_usd))
    if each.label:
        text = {"label": each.label, "expires": each.label_expires}
        batches.insert(connection, labels, [orjson.dumps(row | text)])
    return True


def _columns_of(watch: Watch) -> dict[str, str | None]:
    return {name: part and part.model_dump_json() for name, part in watch._asdict().items()}


def _watch_of(row: Row[Any]) -> Watch:
    course = Course.model_validate_json(row.course) if row.course else None
    return Watch(Findings.model_validate_json(row.findings), course)
