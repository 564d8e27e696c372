"""What every worker and replica shares of learning: checks and their dollars, findings, labels and probes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, delete, func, select, update

from proberoute.store import batches
from proberoute.store.schema import labels, requests, spot_check_days, spot_checks, versions, watches
from proberoute.store.spend import utc_day

KEPT_VERSIONS = 20
_FEWEST_SCORES = 20  # on each side, before feedback says anything of the judge
_LATEST_CHECKS = 5000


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
    paid_from: str = ""  # the allowance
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
    label: str | None = None  # None: it only tests, and teaches nothing
    label_expires: float = 0


class LabelSpend(NamedTuple):
    today_usd: float
    hourly_demand_usd: float  # what checking every request of the last hour would have cost


def allowance_of(routes: Sequence[str], now: float) -> str:
    """The row of `spot_check_days` that the routes which share a cap draw on today."""
    return utc_day(now) if "auto" in routes else f"{utc_day(now)} {min(routes)}"


def reserve(connection: Connection, allowance: str, cost_usd: float, cap_usd: float) -> bool:
    """One statement tests and adds, so replicas cannot pass the cap together."""
    spent = spot_check_days.c.spent_usd
    batches.insert(connection, spot_check_days, [{"day": allowance, "spent_usd": 0}])
    within = update(spot_check_days).where(spot_check_days.c.day == allowance, spent + cost_usd <= cap_usd)
    return connection.execute(within.values(spent_usd=spent + cost_usd)).rowcount == 1


def read_watch(connection: Connection, evidence: str) -> Row[Any] | None:
    return connection.execute(select(watches).where(watches.c.evidence == evidence)).first()


def lock_watch(connection: Connection, evidence: str, route: str, blank: Mapping[str, object]) -> Row[Any]:
    """No other process can change it until the transaction ends. A new one starts as `blank`."""
    first = {"evidence": evidence, "route": route, "time": 0, **blank}
    batches.insert(connection, watches, [first])  # in SQLite, this takes the lock
    return connection.execute(select(watches).where(watches.c.evidence == evidence).with_for_update()).one()


def write_watch(connection: Connection, evidence: str, now: float, columns: Mapping[str, object]) -> None:
    connection.execute(update(watches).where(watches.c.evidence == evidence).values(time=now, **columns))


def latest_watches(connection: Connection) -> dict[str, Row[Any]]:
    """Each route's newest, from the oldest of those on."""
    newest = {row.route: row for row in connection.execute(select(watches).order_by(watches.c.time))}
    return dict(sorted(newest.items(), key=lambda each: each[1].time))


def claim_fitting(connection: Connection, evidence: str, fitter: str, now: float, until: float) -> bool:
    """One process fits for a route at a time. If it dies, its claim runs out."""
    is_free = (watches.c.fitter == fitter) | (func.coalesce(watches.c.fitting_until, 0) < now)
    claim = update(watches).where(watches.c.evidence == evidence, is_free)
    return connection.execute(claim.values(fitter=fitter, fitting_until=until)).rowcount == 1


def read_spending(connection: Connection, routes: Sequence[str], now: float) -> LabelSpend:
    today = select(spot_check_days.c.spent_usd).where(spot_check_days.c.day == allowance_of(routes, now))
    demand = select(func.sum(spot_checks.c.cost_usd / spot_checks.c.probability))
    last_hour = demand.where(spot_checks.c.time > now - 3600, spot_checks.c.route.in_(routes))
    return LabelSpend(connection.scalar(today) or 0, connection.scalar(last_hour) or 0)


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
    if not batches.insert(connection, spot_checks, [row]):
        return False
    its_day = update(spot_check_days).where(spot_check_days.c.day == each.paid_from)
    connection.execute(its_day.values(spent_usd=spot_check_days.c.spent_usd - each.refund_usd))
    if each.label:
        batches.insert(connection, labels, [row | {"label": each.label, "expires": each.label_expires}])
    return True


def newest_labels(
    connection: Connection, evidence: str, now: float, most: int
) -> Iterator[tuple[float, str]]:
    own = select(labels.c.time, labels.c.label).where(labels.c.evidence == evidence, labels.c.expires > now)
    query = own.order_by(labels.c.time.desc()).limit(most)
    yield from connection.execute(query, execution_options={"yield_per": 200})


def add_version(connection: Connection, evidence: str, number: int, card: bytes, tensors: bytes) -> None:
    connection.execute(versions.insert().values(evidence=evidence, number=number, card=card, tensors=tensors))
    too_old = versions.c.evidence == evidence, versions.c.number <= number - KEPT_VERSIONS
    connection.execute(delete(versions).where(*too_old))


def read_version(connection: Connection, evidence: str, number: int) -> tuple[bytes, bytes] | None:
    own = versions.c.evidence == evidence, versions.c.number == number
    return connection.execute(select(versions.c.card, versions.c.tensors).where(*own)).first()
