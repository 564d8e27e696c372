"""The figures on recorded traffic. Their fields are the JSON of `/v1/usage` and `report --json`."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection

from proberoute.learn.monitor.findings import Status
from proberoute.learn.monitor.state import latest_states
from proberoute.router.routes import line_that_routes, matches
from proberoute.savings.quality import ConfiguredRoute, Quality, checks_cap_usd, qualities, without_volumes
from proberoute.savings.reasons import explain
from proberoute.store.clock import DAY_S, HOUR_S
from proberoute.store.reading import Window, utc
from proberoute.store.sums import Sums, sums_by_kind, sums_by_time, time_range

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


class Rows(list[Sums]):
    """Rows of the store's totals. Each sums one kind of request, or of check."""

    def sum(self, name: str) -> float:
        return math.fsum(row[name] for row in self)

    def number(self, name: str) -> int:
        return round(self.sum(name))

    def where(self, holds: Callable[[Sums], object]) -> "Rows":
        return Rows(filter(holds, self))

    def by(self, name: str) -> "dict[str, Rows]":
        """The groups that have a `name` and any requests, the dearest first."""
        groups = defaultdict[str, Rows](Rows)
        for row in self:
            groups[row[name]].append(row)
        ranked = sorted((-rows.sum("cost_usd"), -rows.sum("requests"), key) for key, rows in groups.items())
        return {key: groups[key] for _, requests, key in ranked if key and requests}

    @property
    def saving_usd(self) -> float:
        return self.sum("reference_cost_usd") - self.sum("cost_usd") - self.sum("checks_usd")


def report_traffic(connection: Connection, window: Window, routes: Mapping[str, ConfiguredRoute]) -> Report:
    now = time.time()
    first, last = time_range(connection, window) or (now, now)
    step_s = HOUR_S if last - first <= _HOURLY_UP_TO_S else DAY_S
    rows, periods = Rows(sums_by_kind(connection, window, step_s)), sums_by_time(connection, window, step_s)
    for row in rows:
        row["first"] = max(row["first"], first)  # the totals remember a record that has since expired
        row["key"], row["is_shadow"] = key_label(row), bool(row["shadow_backend"])
        row["routed_to"] = row["backend"] and (row["shadow_backend"] or row["backend"])  # a check has none
        row["why"] = row["shadow_reason"] or row["reason"]

    def mode(is_shadow: bool) -> Mode | None:
        own, timeline = (Rows(r for r in each if r["is_shadow"] == is_shadow) for each in (rows, periods))
        end = min(window.until or now, now)
        return _mode(own, timeline, end, checks_cap_usd(routes)) if own.number("requests") else None

    quality = qualities(connection, routes)
    if window.viewer is not None:
        used = [name for name in rows.by("route") if name in quality] or list(quality)[:1]
        quality = {name: without_volumes(quality[name]) for name in used}
    states = list(latest_states(connection).values())  # the last is of the route that served last
    return Report(
        live=mode(is_shadow=False),
        shadow=mode(is_shadow=True),
        feedback={name: _observed(own) for name, own in rows.by("backend").items() if own.number("scored")},
        spot_checks=states[-1].findings.status if states and window.viewer is None else None,
        routes=quality,
        step_s=step_s,
        passed_through=[_unrouted(model, own, routes) for model, own in rows.by("passed_model").items()],
        failing={
            name: Failures(own.number("requests"), utc(max(row["last"] for row in own)))
            for name, own in rows.by("failed_backend").items()
        },
    )


def key_label(row: Sums) -> str:
    return row["key_name"] or row["client"][:8] or "no key"


def _mode(rows: Rows, periods: Rows, end: float, daily_cap_usd: float) -> Mode:
    def lines(name: str) -> dict[str, BillLine]:
        return {key: _line(own) for key, own in rows.by(name).items()}

    requests, waited = rows.where(lambda row: row["requests"]), rows.number("waited")
    first, last = min(row["first"] for row in requests), max(row["last"] for row in requests)
    drafts = Drafts(waited, rows.sum("added_wait_s") / max(waited, 1), rows.sum("draft_cost_usd"))
    causes = requests.where(lambda row: row["routed_to"] == row["reference"]).by("why")
    return Mode(
        first=utc(first),
        last=utc(last),
        failed=rows.number("failed"),
        unpriced=rows.number("unpriced"),
        spent_usd=rows.sum("spent_usd") + rows.sum("checks_usd"),
        total=_line(rows),
        by_backend=lines("routed_to"),
        by_reason=lines("why"),
        by_client=lines("key"),
        by_route=lines("route"),
        month=_month(rows, max(end - first, 0), daily_cap_usd),
        timeline=[_period(row) for row in sorted(periods, key=lambda row: row["period"])],
        to_reference={
            why: Cause(own.number("requests"), own.sum("cost_usd"), *explain(why))
            for why, own in causes.items()
        },
        drafts=drafts if drafts.requests else None,
    )


def _line(rows: Rows) -> BillLine:
    reference_usd = rows.sum("reference_cost_usd")
    rerouted = rows.where(lambda row: row["routed_to"] != row["reference"] and row["why"] != "pinned")
    checked = Checked(rows.sum("checks_usd"), *map(rows.number, ("judged", "worse", "better")))
    return BillLine(
        requests=rows.number("requests"),
        left_reference=rerouted.number("requests"),
        cost_usd=rows.sum("cost_usd"),
        reference_cost_usd=reference_usd,
        saving_usd=rows.saving_usd,
        saving=rows.saving_usd / reference_usd if reference_usd else None,
        predicted_loss=rows.sum("predicted_loss") / rows.sum("requests"),
        spot_checks=checked if rows.number("checks") else None,
    )


def _month(rows: Rows, measured_s: float, daily_cap_usd: float) -> Month:
    times = _MONTH_DAYS * DAY_S / max(measured_s, HOUR_S)  # minutes of testing must not stand for a month
    checks_usd = min(times * rows.sum("checks_usd"), _MONTH_DAYS * daily_cap_usd)
    reference_usd = times * rows.sum("reference_cost_usd")
    return Month(reference_usd - times * rows.sum("cost_usd") - checks_usd, reference_usd, measured_s)


def _period(row: Sums) -> Period:
    return Period(utc(row["period"]), int(row["requests"]), row["reference_cost_usd"], Rows([row]).saving_usd)


def _unrouted(model: str, rows: Rows, routes: Mapping[str, ConfiguredRoute]) -> Unrouted:
    is_listed = any(matches(model, pattern) for route in routes.values() for pattern in route.config.models)
    line = None if is_listed else line_that_routes(model)
    return Unrouted(model, rows.number("requests"), rows.sum("cost_usd"), line)


def _observed(rows: Rows) -> Observed:
    scored, forecasts = rows.number("scored"), rows.number("scored_with_forecast")
    mean = rows.sum("score") / scored
    # Wilson's interval. Scores between 0 and 1 vary less than right-or-wrong ones, so it covers them too.
    pull = _Z**2 / scored
    centre, reach = mean + pull / 2, math.sqrt(max(pull * mean * (1 - mean), 0) + pull**2 / 4)
    return Observed(
        answered=rows.number("requests") - rows.number("failed"),
        scored=scored,
        accuracy=mean,
        low=max((centre - reach) / (1 + pull), 0),
        high=min((centre + reach) / (1 + pull), 1),
        predicted=rows.sum("p_success") / forecasts if forecasts else None,
    )
