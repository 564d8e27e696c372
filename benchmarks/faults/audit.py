"""Do the clients, the backends, the store and the metrics tell one story?"""

import asyncio
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass
from math import isclose
from typing import Any

from sqlalchemy import func, select

from benchmarks.faults.site import Site
from benchmarks.faults.traffic import Sent, Traffic
from proberoute.router.store_config import StoreConfig
from proberoute.store.database import Database
from proberoute.store.schema import requests, spend, spot_checks

HEADER = (
    "| requests | refused | failed | cut | slowest, s | scores | lost "
    "| store's $ | backends' $ | broken rules |"
)


@dataclass(frozen=True)
class Books:
    """Running totals. An audit compares how each has grown."""

    sent: int
    calls: int
    bugs: int
    metrics: Counter[str]
    records: dict[str, Any]
    checks_usd: float
    spend_usd: float

    @classmethod
    async def of(cls, site: Site, traffic: Traffic) -> "Books":
        """Waits until the gateway is at rest."""
        before, deadline = None, time.monotonic() + 60
        while time.monotonic() < deadline:
            await asyncio.sleep(2.5)  # longer than it takes to write, and to refresh a worker's gauges
            metrics = await traffic.metrics()
            is_idle = not (metrics["requests_in_flight"] or metrics["store_backlog_rows"])
            if is_idle and metrics["store_up"] and before == len(site.calls):
                break
            before = len(site.calls)
        columns = requests.c[
            "id", "status", "cost_usd", "score", "check", "route", "endpoint", "backend", "reason"
        ]
        with closing(Database(StoreConfig(url=site.store_url))) as store, store.transaction() as connection:
            records = {row.id: row for row in connection.execute(select(*columns))}
            sums = [connection.scalar(func.sum(table.c.cost_usd)) or 0 for table in (spot_checks, spend)]
        return cls(len(traffic.sent), len(site.calls), site.events["internal_error"], metrics, records, *sums)


def features_used(site: Site, books: Books) -> bool:
    """Print how often each feature was used so far. A run that left one out proves nothing of it."""
    answered = [row for row in books.records.values() if row.status == 200]
    counts = {
        "drafts kept": sum(row.check == "accepted" for row in answered),
        "drafts thrown away": sum(row.check == "rejected" for row in answered),
        "translated": sum(row.endpoint != "chat" for row in answered),
        "labels and spot checks": site.events["spot_check"],
        "fits": site.events["fitted"],
        "routed by a learned probe": sum(
            (row.route, row.backend) == ("learner", "cheap") for row in answered
        ),
    }
    print(f"Of {len(answered):,} answers: {counts}")
    return all(counts.values())


def audit(
    site: Site,
    traffic: Traffic,
    old: Books,
    new: Books,
    killed_at: float | None,
    may_fail: bool,
    may_refuse: bool = False,
) -> tuple[str, bool]:
    """A row under HEADER, and whether all is well. `killed_at`: when a gateway's process was killed."""
    sent, calls = traffic.sent[old.sent :], list(site.calls.values())[old.calls :]
    calls_for = defaultdict(list)
    for call in calls:
        calls_for[call["ticket"]].append(call)
    records = {key: row for key, row in new.records.items() if key not in old.records and row.status}
    lost = [each for each in sent if each.result in ("whole", "failed") and each.request_id not in records]
    scored = [each for each in sent if each.score is not None]
    results, grown = Counter(each.result for each in sent), new.metrics.copy()
    grown.subtract(old.metrics)
    checks_usd = new.checks_usd - old.checks_usd
    stored_usd = sum(row.cost_usd for row in records.values()) + checks_usd

    def is_billed_twice(each: Sent) -> bool:
        backends = [call["backend"] for call in calls_for[each.ticket]]
        return len(set(backends)) < len(backends)

    def is_mispriced(each: Sent) -> bool:
        row, bills = records.get(each.request_id or ""), [call.get("usd") for call in calls_for[each.ticket]]
        if row is None or None in bills or (each.streams and row.check in ("rejected", "unchecked")):
            return False  # a call that is cut off reports no usage, so its cost is an estimate
        return not isclose(row.cost_usd, sum(bills))

    broken = {
        "hung": results["hung"] or new.metrics["requests_in_flight"],
        "failed": not (may_fail or killed_at)
        and len(sent) - results["whole"] - may_refuse * results["refused"],
        "billed twice": sum(map(is_billed_twice, sent)),
        "mispriced": sum(map(is_mispriced, sent)),
        "scores lost": sum(
            getattr(new.records.get(each.request_id), "score", -1) != each.score for each in scored
        ),
        "records lost": sum(not killed_at or abs(each.ended_at - killed_at) > 2 for each in lost),
        "internal errors": new.bugs - old.bugs,
    }
    if killed_at is None:  # what was in flight in a killed process is counted nowhere
        reached = grown["attempts_total"] - grown["attempts_total:unreachable"]
        unseen = reached - len(calls) + len(calls_for[None])  # these were sent to a backend as it died
        own_usd = sum(call.get("usd", 0) for call in calls_for[None])
        broken |= {
            "requests metric": grown["requests_total"] != len(records),
            "attempts metric": not 0 <= unseen <= grown["attempts_total:broken_reply"],
            "feedback metric": grown["feedback_total"]
            != sum(row.score is not None for row in records.values()),
            "cost metric": not isclose(grown["cost_usd_total"], stored_usd),
            "spend": not isclose(new.spend_usd - old.spend_usd, stored_usd),
            "spot checks' cost": not (may_fail or isclose(checks_usd, own_usd, abs_tol=1e-9)),
        }
    found = ", ".join(f"{rule} ({int(count)})" for rule, count in broken.items() if count)
    cells = [
        *(f"{count:,}" for count in (len(sent), results["refused"], results["failed"], results["cut"])),
        f"{max(each.seconds for each in sent):.1f}",
        *(f"{len(some):,}" for some in (scored, lost)),
        *(f"{usd:.4f}" for usd in (stored_usd, sum(call.get("usd", 0) for call in calls))),
        found or "none",
    ]
    return f"| {' | '.join(cells)} |", not found
