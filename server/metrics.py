"""Prometheus metrics. Every label's values come from the config or from a fixed list."""

from collections.abc import Iterable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from proberoute.server.outcome import Outcome

_SECONDS = (0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120, 600)


class Metrics:
    def __init__(self, backends: Iterable[str]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace="proberoute", registry=self.registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, namespace="proberoute", registry=self.registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(
                name, text, labels, namespace="proberoute", registry=self.registry, buckets=buckets
            )

        self.requests = counter("requests", "Requests sent on to a backend.", "backend", "reason", "status")
        self.refusals = counter("refusals", "Requests that the gateway itself refused.", "code")
        self.attempts = counter(
            "attempts", "Calls to backends, failed and abandoned ones too.", "backend", "result"
        )
        self.fallbacks = counter("fallbacks", "Times a request moved on from this backend.", "backend")
        self.tokens = counter("tokens", "Tokens billed. The kinds do not overlap.", "backend", "kind")
        self.cost = counter("cost_usd", "Dollars spent, by reported or estimated usage.", "backend", "basis")
        self.reference_cost = counter(
            "reference_cost_usd", "Estimate of what the reference backend would have charged.", "backend"
        )
        self.saving = gauge(
            "net_saving_usd", "Reference cost less dollars spent, since start-up. May be negative."
        )
        self.unpriced = counter("unpriced_attempts", "Calls whose price or usage is unknown.", "backend")
        self.decide_time = histogram("decision_seconds", "Time from arrival to the decision.", _SECONDS)
        self.total_time = histogram(
            "request_seconds", "Time from arrival to the last byte.", _SECONDS, "backend"
        )
        self.in_flight = gauge("requests_in_flight", "Requests being served.")
        self.backend_up = gauge("backend_up", "0 while a backend that keeps failing is skipped.", "backend")
        self.encoder_queue = gauge("encoder_queue", "Texts waiting for the encoder, or in it.")
        self.encoder_batch_size = histogram(
            "encoder_batch_size", "Texts in a run of the encoder.", (1, 2, 3, 4)
        )
        self.encoder_cache_hits = counter("encoder_cache_hits", "Predictions served from the cache.")
        self.probe = gauge("probe_info", "The version of the probe in use.", "version")

        for backend in backends:  # a series that starts at zero gives a right rate for its first request
            self.requests.labels(backend, "routed", "200")
            self.cost.labels(backend, "reported")
            self.cost.labels(backend, "estimated")
            self.reference_cost.labels(backend)
            self.fallbacks.labels(backend)

    def record(self, outcome: Outcome) -> None:
        self.requests.labels(outcome.backend, outcome.reason, outcome.status).inc()
        self.reference_cost.labels(outcome.backend).inc(outcome.reference_cost_usd)
        self.saving.inc(outcome.reference_cost_usd - outcome.cost_usd)
        self.decide_time.observe(outcome.decide_s)
        self.total_time.labels(outcome.backend).observe(outcome.total_s)
        for backend in outcome.passed_over:
            self.fallbacks.labels(backend).inc()
        for attempt in outcome.attempts:
            backend, usage = attempt.backend, attempt.usage
            self.attempts.labels(backend, attempt.result).inc()
            if attempt.cost_usd is None:
                self.unpriced.labels(backend).inc()
            else:
                self.cost.labels(backend, "estimated" if usage.estimated else "reported").inc(
                    attempt.cost_usd
                )
            for kind, count in (
                ("input", usage.fresh_tokens),
                ("cached", usage.cached_tokens),
                ("cache_write", usage.cache_write_tokens),
                ("output", usage.output_tokens - usage.reasoning_tokens),
                ("reasoning", usage.reasoning_tokens),
            ):
                if count:
                    self.tokens.labels(backend, kind).inc(count)
