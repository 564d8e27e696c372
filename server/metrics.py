"""Prometheus metrics. Every label's values come from the config or from a fixed list."""

import asyncio
import math
import mmap
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client import Counter, Gauge, Histogram, Metric, disable_created_metrics, generate_latest
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from proberoute.backends.usage import Receipt
from proberoute.engine.logs import log_encoder_error
from proberoute.engine.route import Route
from proberoute.engine.trace import Trace
from proberoute.server.spot_check_metrics import SpotCheckMetrics
from proberoute.server.store_metrics import BINS, StoreMetrics

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
ABSENT = math.nan  # workers cannot delete a series from their files, so this value hides it

REASONS = (
    *("routed", "pinned", "passthrough", "backend_state", "tool_loop", "too_long", "unsupported"),
    *("unfamiliar", "no_text", "overload", "encoder_error", "fallback", "reference", "shadow", "retreat"),
    *("escalated", "learning"),
)
RESULTS = (
    *("ok", "abandoned", "rejected", "rate_limited", "server_error"),
    *("error_event", "broken_reply", "botched", "timeout", "unreachable", "escalated", "capped"),
)
TOKEN_KINDS = ("input", "cached", "cache_write", "output", "reasoning")
_USUAL_FAILURES = (400, 429, 499, 500, 502, 503, 504)
_USUAL_REFUSALS = (
    *("internal_error", "overloaded", "invalid_api_key", "rate_limit_exceeded", "model_not_found"),
    *("response_not_found", "spend_cap_reached", "store_unavailable"),
)

_BY_BACKEND = "route", "backend"
_MOST_ZEROS = 4000  # series; each costs time at start-up and in every scrape

_DECISION_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ANSWER_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 900)
_TENTHS = tuple(tenth / 10 for tenth in range(1, 11))


class Waits(NamedTuple):
    """From a request's arrival."""

    decide_s: float
    first_token_s: float | None
    total_s: float


class Metrics(Collector):
    """One for each process. It outlives a reload, so counters never start again."""

    def __init__(self, refresh_gauges: Callable[[], None]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.refresh_gauges = refresh_gauges
        self.declared: list[tuple[Counter | Gauge | Histogram, tuple[str, ...]]] = []
        self._cpu_s, self._probe_labels = 0.0, dict[str, tuple[str, str, str]]()
        counter, gauge, histogram = self._counter, self._gauge, self._histogram

        self.requests = counter(
            "requests",
            "Requests sent on. 499: the client left. A failed stream has its fault's status.",
            *("route", "backend", "reason", "status"),
        )
        self.refusals = counter("refusals", "Requests that the gateway itself refused or failed.", "code")
        self.attempts = counter(
            "attempts", "Calls to backends, failed and abandoned ones too.", *_BY_BACKEND, "result"
        )
        self.fallbacks = counter("fallbacks", "Times a request moved on from this backend.", *_BY_BACKEND)
        self.in_flight = gauge("requests_in_flight", "Requests being served.", "livesum")
        self.backend_up = gauge(
            "backend_up",
            "0 while any worker skips this backend because it keeps failing.",
            "livemin",
            "backend",
        )

        self.tokens = counter("tokens", "Tokens billed. The kinds do not overlap.", *_BY_BACKEND, "kind")
        self.cost = counter(
            "cost_usd", "Dollars spent, by reported or estimated usage.", *_BY_BACKEND, "basis"
        )
        self.reference_cost = counter(
            "reference_cost_usd",
            "Estimate of what the reference would have charged for the requests that this backend answered.",
            *_BY_BACKEND,
        )
        self.saving = gauge(
            "net_saving_usd",
            "Reference cost less dollars spent, since start-up. May be negative.",
            "sum",
            "route",
        )
        self.unpriced = counter("unpriced_attempts", "Calls whose price or usage is unknown.", *_BY_BACKEND)

        self.scored = counter("scored_answers", "Requests that were answered and had a prediction.", "route")
        self.expected_right = counter(
            "predicted_right_answers",
            "Sum of p_success over scored answers, of the backend that answered and of the reference.",
            *("route", "of"),
        )
        self.p_success = histogram(
            "p_success",
            "Every backend's predicted chance of success, over scored answers.",
            _TENTHS,
            *_BY_BACKEND,
        )
        self.loss_limit = gauge(
            "max_quality_loss_ratio",
            "The policy's max_quality_loss. Absent under other policies.",
            "livemax",
            "route",
        )
        self.unfamiliar = counter(
            "unfamiliar_prompts", "Requests unlike those that the probe learned from.", "route"
        )

        self.checks = counter(
            "checks", "Drafts of this backend that were to be checked.", *_BY_BACKEND, "result"
        )
        self.draft_cost = counter(
            "draft_cost_usd",
            "Dollars spent on drafts and capped answers that were thrown away.",
            *_BY_BACKEND,
        )
        self.check_time = histogram("check_seconds", "Time to check a draft.", _DECISION_S, "route")
        self.added_wait = histogram(
            "added_wait_seconds",
            "Time that drafts, checks and caps added, where a plan had any.",
            _ANSWER_S,
            "route",
        )
        self.store = StoreMetrics(counter, gauge)
        self.spot_checks = SpotCheckMetrics(counter, gauge, self.cost, self.saving)

        self.decide_time = histogram(
            "decision_seconds", "Time from arrival to the decision.", _DECISION_S, "route"
        )
        self.first_token_time = histogram(
            "first_token_seconds", "Time from arrival to a stream's first output.", _ANSWER_S, *_BY_BACKEND
        )
        self.total_time = histogram(
            "request_seconds", "Time from arrival to the last byte.", _ANSWER_S, *_BY_BACKEND
        )

        self.encoder_queue = gauge("encoder_queue", "Texts waiting for the encoder, or in it.", "livesum")
        self.encoder_batch_size = histogram(
            "encoder_batch_size", "Texts in a run of the encoder.", (1, 2, 4, 8, 16, 32)
        )
        self.encoder_cache_hits = counter("encoder_cache_hits", "Predictions served from the cache.")

        self.probe = gauge(
            "probe_info",
            "The probe in use. Its kind is starter or trained.",
            "livemax",
            "route",
            "version",
            "kind",
        )
        self.reload_ok = gauge("last_reload_successful", "0 if the last SIGHUP was refused.", "livemin")
        self.workers = gauge("workers", "Processes that serve requests.", "livesum")
        self._cpu = counter("cpu_seconds", "CPU time of the workers, the local encoder included.")
        self._memory = gauge(
            "resident_memory_bytes", "Resident memory of the workers. Linux only.", "livesum"
        )
        for metric, _ in self.declared:  # finding a series costs more than counting in it
            metric.labels = cache(metric.labels)  # type: ignore[assignment, method-assign]

    def start_at_zero(self, routes: Mapping[str, Route]) -> None:
        """Prometheus misses the increase with which a series first appears."""
        for code in _USUAL_REFUSALS:
            self.refusals.labels(code)
        for route in routes:
            for metric in (self.saving, self.scored, self.unfamiliar, self.decide_time):
                metric.labels(route)
            for of in ("chosen", "reference"):
                self.expected_right.labels(route, of)
        for likely, labels in islice(self._likely_series(list(routes.values())), _MOST_ZEROS):
            likely.labels(*labels)

    def _likely_series(self, routes: list[Route]) -> Iterator[tuple[MetricWrapperBase, tuple[object, ...]]]:
        """Money and traffic come first: with hundreds of backends, the rest appear when they are needed."""
        pairs = [(route.name, backend) for route in routes for backend in route.backends]
        checked, shadowed, planned = (
            [(route.name, backend) for route in routes if is_on(route) for backend in route.backends]
            for is_on in (
                lambda route: route.config.labelling,
                lambda route: route.config.shadow,
                lambda route: route.config.verify is not False,
            )
        )
        planning, store = sorted({(route,) for route, _ in planned}), self.store
        series: list[tuple[Any, ...]] = [  # a metric, whose it is, and the values of its other labels
            (self.cost, pairs, ["reported"]),
            (self.reference_cost, pairs),
            (self.requests, pairs, ["routed"], [200]),
            (self.cost, pairs, ["estimated"]),
            (self.cost, checked, ["spot_check"]),
            (store.shadow_cost, shadowed),
            (store.shadow_reference_cost, sorted({(route,) for route, _ in shadowed})),
            (store.shadow_requests, shadowed, ["routed", "unfamiliar", "tool_loop"]),
            (self.draft_cost, planned),
            (self.checks, planned, ["accepted", "rejected", "unchecked"]),
            (self.check_time, planning),
            (self.added_wait, planning),
            (self.fallbacks, pairs),
            (self.unpriced, pairs),
            (self.tokens, pairs, TOKEN_KINDS),
            (self.attempts, pairs, RESULTS),
            (self.requests, pairs, REASONS, [200]),
            (self.requests, pairs, ["routed", "pinned", "fallback"], _USUAL_FAILURES),
            *((counter, pairs, BINS) for counter in store.of_feedback),
            *((histogram, pairs) for histogram in (self.total_time, self.first_token_time, self.p_success)),
        ]
        for metric, owners, *values in series:
            yield from ((metric, (*owner, *rest)) for *rest, owner in product(*values, owners))

    def hide_settings(self) -> None:
        """Before a reload shows its own: it may lack a route, a backend or a cap that this config has."""
        shown = self.probe, self.loss_limit, self.backend_up, self.store.cap, self.store.cap_spent
        for gauge in (*shown, *self.spot_checks.gauges):
            for sample in next(iter(gauge.collect())).samples:
                gauge.labels(**sample.labels).set(ABSENT)

    def show_route(self, route: Route) -> None:
        probe = route.router.probe
        labels = route.name, probe.version, "starter" if probe.card.stands_for_any_pair else "trained"
        if (before := self._probe_labels.get(route.name, labels)) != labels:
            self.probe.labels(*before).set(ABSENT)
        self._probe_labels[route.name] = labels
        self.probe.labels(*labels).set(1)
        if route.config.loss_limit is not None:
            self.loss_limit.labels(route.name).set(route.config.loss_limit)

    def record(self, served: Route, trace: Trace, waits: Waits, shadow_usd: float | None) -> None:
        """`shadow_usd` is what routing's own plan would have cost, in shadow mode."""
        route, answering, proposed = served.name, trace.backend, trace.plan.proposed
        self.requests.labels(route, answering, trace.reason, trace.status).inc()
        self.reference_cost.labels(route, answering).inc(trace.reference_cost_usd)
        self.saving.labels(route).inc(trace.saving_usd)
        self.decide_time.labels(route).observe(waits.decide_s)
        self.total_time.labels(route, answering).observe(waits.total_s)
        if waits.first_token_s is not None:
            self.first_token_time.labels(route, answering).observe(waits.first_token_s)
        if (proposed or trace.plan).reason == "unfamiliar":
            self.unfamiliar.labels(route).inc()
        if proposed and shadow_usd is not None:
            self.store.shadow_requests.labels(route, proposed.backend, proposed.reason).inc()
            self.store.shadow_cost.labels(route, proposed.backend).inc(shadow_usd)
            self.store.shadow_reference_cost.labels(route).inc(trace.reference_cost_usd)
        if trace.check:
            self.checks.labels(route, trace.plan.backend, trace.check.result).inc()
            if trace.check.seconds is not None:
                self.check_time.labels(route).observe(trace.check.seconds)
        if trace.added_wait_s is not None:
            self.added_wait.labels(route).observe(trace.added_wait_s)
        if trace.status == 200 and (chances := trace.chances):
            self.scored.labels(route).inc()
            self.expected_right.labels(route, "chosen").inc(chances[answering])
            self.expected_right.labels(route, "reference").inc(chances[served.reference.name])
            for backend, chance in chances.items():
                self.p_success.labels(route, backend).observe(chance)
        for backend in trace.failed_over:
            self.fallbacks.labels(route, backend).inc()
        for receipt in trace.receipts:
            self._record_receipt(route, receipt)

    def _record_receipt(self, route: str, receipt: Receipt) -> None:
        backend, usage = receipt.backend, receipt.usage
        self.attempts.labels(route, backend, receipt.result).inc()
        if receipt.is_discarded:
            self.draft_cost.labels(route, backend).inc(receipt.cost_usd or 0)
        if receipt.cost_usd is None:
            self.unpriced.labels(route, backend).inc()
        else:
            self.cost.labels(route, backend, "estimated" if usage.estimated else "reported").inc(
                receipt.cost_usd
            )
        inputs = usage.fresh_tokens, usage.cached_tokens, usage.cache_write_tokens
        outputs = usage.output_tokens - usage.reasoning_tokens, usage.reasoning_tokens
        for kind, count in zip(TOKEN_KINDS, inputs + outputs, strict=True):
            if count > 0:
                self.tokens.labels(route, backend, kind).inc(count)

    def correct(self, route: str, backend: str, change_usd: float) -> None:
        """Real usage has replaced a guess. A counter cannot fall, so only a guess that was too low shows."""
        if change_usd > 0:
            self.cost.labels(route, backend, "reported").inc(change_usd)
            self.reference_cost.labels(route, backend).inc(change_usd)

    def cache_hit(self) -> None:
        self.encoder_cache_hits.inc()

    def batch_started(self, size: int) -> None:
        self.encoder_batch_size.observe(size)

    def encoder_failed(self, error: Exception) -> None:
        log_encoder_error(error)

    def record_process(self) -> None:
        before, self._cpu_s = self._cpu_s, time.process_time()
        self._cpu.inc(self._cpu_s - before)
        self.workers.set(1)
        with suppress(OSError):
            self._memory.set(int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE)

    async def exposition(self) -> bytes:
        self.refresh_gauges()
        return await asyncio.to_thread(generate_latest, self)  # about a millisecond for 100 series

    def collect(self) -> Iterator[Metric]:
        """Every family, with samples or not. Any worker gives the sum of all of them."""
        summed: dict[str, Metric] = {}
        if os.environ.get(SHARED_FOLDER_VARIABLE):
            summed = {each.name: each for each in MultiProcessCollector(None).collect()}  # type: ignore[no-untyped-call]
        for metric, _ in self.declared:
            for own in metric.describe() if summed else metric.collect():
                family = summed.get(own.name, own)
                family.samples = [sample for sample in family.samples if not math.isnan(sample.value)]
                yield family

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        self.declared.append((metric := Counter(name, text, labels, "proberoute", registry=None), labels))
        return metric

    def _gauge(self, name: str, text: str, across_workers: Any, *labels: str) -> Gauge:
        metric = Gauge(name, text, labels, "proberoute", registry=None, multiprocess_mode=across_workers)
        self.declared.append((metric, labels))
        return metric

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        metric = Histogram(name, text, labels, "proberoute", registry=None, buckets=buckets)
        self.declared.append((metric, labels))
        return metric
