"""Metrics of the store, feedback, shadow mode and spend caps."""

import math
from collections.abc import Callable

from prometheus_client import Counter, Gauge

from proberoute.engine.logs import log
from proberoute.store.records import Record

BINS = (*(f"{tenth / 10:.1f}" for tenth in range(1, 11)), "none")


class StoreMetrics:
    def __init__(self, counter: Callable[..., Counter], gauge: Callable[..., Gauge]) -> None:
        self.up = gauge("store_up", "0 while any worker cannot write to the store.", "livemin")
        self.backlog = gauge("store_backlog_rows", "Rows waiting to be written.", "livesum")
        self._dropped = counter("store_dropped_rows", "Rows that were never written.", "table")
        by_bin = "route", "backend", "bin"
        self._feedback = counter(
            "feedback", "Answers scored. The bin is the top of p_success's tenth, or none.", *by_bin
        )
        self._scores = counter("feedback_score", "Sum of the scores of those answers.", *by_bin)
        self._predicted = counter("feedback_p_success", "Sum of their p_success.", *by_bin)
        self.of_feedback = self._feedback, self._scores, self._predicted
        self.shadow_requests = counter(
            "shadow_requests",
            "Requests in shadow mode, by what routing would have done.",
            *("route", "backend", "reason"),
        )
        text = "Estimate of what they would have cost, had they been routed."
        self.shadow_cost = counter("shadow_cost_usd", text, "route", "backend")
        self.shadow_reference_cost = counter(
            "shadow_reference_cost_usd", "The reference cost of those same requests.", "route"
        )
        by_cap = "livemax", "scope", "period"
        self.cap = gauge(
            "cap_usd", "A spend cap. Its scope is total, a key's name or its fingerprint.", *by_cap
        )
        self.cap_spent = gauge("cap_spent_usd", "What all replicas have spent under that cap.", *by_cap)
        for table in ("requests", "captures", "pins"):
            self._dropped.labels(table)

    def scored(self, record: Record) -> None:
        if record["status"] != 200:  # an outage is no wrong answer, and an early score is counted later
            return
        chance = record["p_success"]
        tenth = BINS[-1 if chance is None else max(math.ceil(chance * 10) - 1, 0)]
        labels = record["route"], record["backend"], tenth
        self._feedback.labels(*labels).inc()
        self._scores.labels(*labels).inc(record["score"])
        self._predicted.labels(*labels).inc(chance or 0)

    def dropped(self, table: str, rows: int, cause: str | None = None) -> None:
        """No cause: the backlog is full, which would log a line for every request."""
        self._dropped.labels(table).inc(rows)
        if cause:
            log("rows_lost", table=table, rows=rows, error=cause)

    def changed(self, problem: str | None) -> None:
        log("store_unavailable", error=problem) if problem else log("store_recovered")
