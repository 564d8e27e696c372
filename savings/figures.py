"""The figures on recorded traffic. Their fields are the JSON of `/v1/usage` and `report --json`."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import TypeVar

from sqlalchemy import Connection

from proberoute.router.routes import line_that_routes, matches
from proberoute.router.watching import Status
from proberoute.savings.quality import Quality, Served, checks_cap_usd, qualities, without_volumes
from proberoute.savings.reasons import explain
from proberoute.store.clock import DAY_S, HOUR_S
from proberoute.store.reading import Window, utc
from proberoute.store.spot_checks import latest_status
from proberoute.store.sums import Sums, sums_by_kind, sums_by_time, time_range

Key = TypeVar("Key", bound=Hashable)

_MONTH_DAYS = 30
_HOURLY_UP_TO_S = 2 * DAY_S
_Z = 1.96


@dataclass(frozen=True)
class Checked:
    cost_usd: float
    judged: int
    worse: int  # than the reference's answer, as is the next
    better: int


@dataclass(frozen=True)
class BillLine:
    """Some requests' bill. In shadow mode, the one that routing would have run up."""

    requests: int
    left_reference: int  # requests that routing sent to another backend
    cost_usd: float
    reference_cost_usd: float
    saving_usd: float  # net of spot checks, on the lines that have them
    saving: float | None  # as a share of the reference's bill
    predicted_loss: float  # over all of these requests
    spot_checks: Checked | None


@dataclass(frozen=True)
class Month:
    """Thirty days like the time that was measured."""

    saving_usd: float
    reference_cost_usd: float
    measured_s: float


@dataclass(frozen=True)
class Period:
    """An hour or a day that had traffic."""

    start: str
    requests: int
    reference_cost_usd: float
    saving_usd: float


@dataclass(frozen=True)
class Cause:
    """Requests that the reference answered for one reason."""

    requests: int
    cost_usd: float
    why: str
    remedy: str


@dataclass(frozen=True)
class Drafts:
    """Requests whose plan held an answer back, to check it."""

    requests: int
    mean_added_wait_s: float
    discarded_usd: float  # paid for answers that were thrown away; it is part of the cost


@dataclass(frozen=True)
class Mode:
    first: str
    last: str
    failed: int
    unpriced: int
    spent_usd: float  # really, spot checks included
    total: BillLine
    by_backend: dict[str, BillLine]
    by_reason: dict[str, BillLine]
    by_client: dict[str, BillLine]  # by the key's name, or else its fingerprint
    by_route: dict[str, BillLine]
    month: Month
    timeline: list[Period]
    to_reference: dict[str, Cause]
    drafts: Drafts | None


@dataclass(frozen=True)
class Unrouted:
    """A model that clients named, and that was passed through."""

    model: str
    requests: int
    cost_usd: float
    config_line: str | None  # that would route it. None: the config has one by now


@dataclass(frozen=True)
class Failures:
    requests: int
    last: str


@dataclass(frozen=True)
class Observed:
    answered: int
    scored: int
    accuracy: float
    low: float
    high: float
    predicted: float | None  # for the scored requests that had a prediction


@dataclass(frozen=True)
class Report:
    live: Mode | None
    shadow: Mode | None
    feedback: dict[str, Observed]  # by the backend that answered
    spot_checks: Status | None  # what the gateway acts on now, whatever the window
    routes: dict[str, Quality]  # as they stand now, whatever the window
    step_s: int  # of the timelines
    passed_through: list[Unrouted]
    failing: dict[str, Failures]  # by backend


def report_traffic(connection: Connection, window: Window, routes: Mapping[str, Served]) -> Report:
    now = time.time()
    first, last = time_range(connection, window) or (now, now)
    step_s = HOUR_S if last - first <= _HOURLY_UP_TO_S else DAY_S
    kinds, periods = sums_by_kind(connection, window, step_s), sums_by_time(connection, window, step_s)
    sums, checks = ([row for row in kinds if row[name]] for name in ("requests", "checks"))
    for row in kinds:  # the totals remember the time of a record that has since expired
        row["first"], row["is_shadow"] = max(row["first"], first), bool(row["shadow_backend"])

    def mode(is_shadow: bool) -> Mode | None:
        def own(rows: list[Sums]) -> list[Sums]:
            return [row for row in rows if row["is_shadow"] == is_shadow]

        end = min(window.until or now, now)
        return _mode(own(sums), own(checks), own(periods), end, checks_cap_usd(routes)) if own(sums) else None

    by_backend, quality = _grouped(sums, itemgetter("backend")), qualities(connection, routes)
    if window.viewer is not None:
        used = [name for name in quality if any(row["route"] == name for row in sums)] or list(quality)[:1]
        quality = {name: without_volumes(quality[name]) for name in used}
    return Report(
        live=mode(is_shadow=False),
        shadow=mode(is_shadow=True),
        feedback={name: _observed(rows) for name, rows in sorted(by_backend.items()) if _add(rows, "scored")},
        spot_checks=latest_status(connection) if window.viewer is None else None,
        routes=quality,
        step_s=step_s,
        passed_through=_unrouted(sums, routes),
        failing={
            name: Failures(int(_add(rows, "requests")), utc(max(row["last"] for row in rows)))
            for name, rows in sorted(_grouped(sums, itemgetter("failed_backend")).items())
            if name
        },
    )


def _mode(sums: list[Sums], checks: list[Sums], periods: list[Sums], end: float, cap_usd: float) -> Mode:
    def lines(key: Callable[[Sums], str], their_checks: Sequence[Sums] = ()) -> dict[str, BillLine]:
        checked = _grouped(their_checks, key)
        found = {name: _line(rows, checked[name]) for name, rows in _grouped(sums, key).items()}
        return dict(sorted(found.items(), key=lambda item: (-item[1].cost_usd, item[0])))

    total, first, waited = _line(sums, checks), min(row["first"] for row in sums), _add(sums, "waited")
    return Mode(
        first=utc(first),
        last=utc(max(row["last"] for row in sums)),
        failed=int(_add(sums, "failed")),
        unpriced=int(_add(sums, "unpriced")),
        spent_usd=_add(sums, "spent_usd") + _add(checks, "checks_usd"),
        total=total,
        by_backend=lines(_routed_to),
        by_reason=lines(_reason),
        by_client=lines(key_label, checks),
        by_route=lines(itemgetter("route"), checks),
        month=_month(total, max(end - first, 0), cap_usd),
        timeline=[_period(row) for row in sorted(periods, key=itemgetter("period"))],
        to_reference=_causes([row for row in sums if _routed_to(row) == row["reference"]]),
        drafts=Drafts(int(waited), _add(sums, "added_wait_s") / waited, _add(sums, "draft_cost_usd"))
        if waited
        else None,
    )


def _month(total: BillLine, measured_s: float, daily_cap_usd: float) -> Month:
    times = (
        _MONTH_DAYS * DAY_S / max(measured_s, HOUR_S)
    )  # a few minutes of testing must not stand for a month
    checks_usd = (
        min(times * total.spot_checks.cost_usd, _MONTH_DAYS * daily_cap_usd) if total.spot_checks else 0
    )
    reference_usd = times * total.reference_cost_usd
    return Month(reference_usd - times * total.cost_usd - checks_usd, reference_usd, measured_s)


def _period(row: Sums) -> Period:
    saving_usd = row["reference_cost_usd"] - row["cost_usd"] - row["checks_usd"]
    return Period(utc(row["period"]), int(row["requests"]), row["reference_cost_usd"], saving_usd)


def _causes(sums: list[Sums]) -> dict[str, Cause]:
    causes = {
        reason: Cause(int(_add(rows, "requests")), _add(rows, "cost_usd"), *explain(reason))
        for reason, rows in _grouped(sums, _reason).items()
    }
    return dict(sorted(causes.items(), key=lambda item: (-item[1].cost_usd, -item[1].requests)))


def _unrouted(sums: list[Sums], routes: Mapping[str, Served]) -> list[Unrouted]:
    listed = [pattern for route in routes.values() for pattern in route.config.models]
    found = []
    for model, rows in _grouped(
        [row for row in sums if row["passed_model"]], itemgetter("passed_model")
    ).items():
        line = None if any(matches(model, pattern) for pattern in listed) else line_that_routes(model)
        found.append(Unrouted(model, int(_add(rows, "requests")), _add(rows, "cost_usd"), line))
    return sorted(found, key=lambda each: (-each.cost_usd, -each.requests))


def _line(sums: list[Sums], checks: list[Sums]) -> BillLine:
    requests, cost_usd, reference_usd = (
        _add(sums, name) for name in ("requests", "cost_usd", "reference_cost_usd")
    )
    saving_usd = reference_usd - cost_usd - _add(checks, "checks_usd")
    counts = (int(_add(checks, name)) for name in ("judged", "worse", "better"))
    return BillLine(
        requests=int(requests),
        left_reference=int(
            _add(
                [row for row in sums if _routed_to(row) != row["reference"] and row["reason"] != "pinned"],
                "requests",
            )
        ),
        cost_usd=cost_usd,
        reference_cost_usd=reference_usd,
        saving_usd=saving_usd,
        saving=saving_usd / reference_usd if reference_usd else None,
        predicted_loss=_add(sums, "predicted_loss") / requests,
        spot_checks=Checked(_add(checks, "checks_usd"), *counts) if checks else None,
    )


def _observed(sums: list[Sums]) -> Observed:
    scored, forecasts = _add(sums, "scored"), _add(sums, "scored_with_forecast")
    mean = _add(sums, "score") / scored
    # Wilson's interval. Scores between 0 and 1 vary less than right-or-wrong ones, so it covers them too.
    pull = _Z**2 / scored
    centre, reach = mean + pull / 2, math.sqrt(max(pull * mean * (1 - mean), 0) + pull**2 / 4)
    return Observed(
        answered=int(_add(sums, "requests") - _add(sums, "failed")),
        scored=int(scored),
        accuracy=mean,
        low=max((centre - reach) / (1 + pull), 0),
        high=min((centre + reach) / (1 + pull), 1),
        predicted=_add(sums, "p_success") / forecasts if forecasts else None,
    )


def _routed_to(row: Sums) -> str:
    return str(row["shadow_backend"] or row["backend"])


def _reason(row: Sums) -> str:
    return str(row["shadow_reason"] or row["reason"])


def key_label(row: Sums) -> str:
    return row["key_name"] or row["client"][:8] or "no key"


def _grouped(rows: Sequence[Sums], key: Callable[[Sums], Key]) -> defaultdict[Key, list[Sums]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _add(rows: Sequence[Sums], name: str) -> float:
    return math.fsum(row[name] for row in rows)
