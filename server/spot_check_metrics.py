"""The spot checks' metrics. All workers read the same findings, so a gauge is the highest of theirs."""

import math
from collections.abc import Callable

from prometheus_client import Counter, Gauge

from proberoute.learn.monitor.monitor import QualityMonitor

RESULTS = (
    *("judged", "agreed"),  # a label; with the others, none was made
    *("failed", "no_verdict", "over_cap", "unrepeatable", "too_long", "busy", "store_down"),
)
_GAUGES = {
    "spot_check_probability": "The chance that a cheaply routed request is drawn for a spot check.",
    "spot_check_spent_usd": "Spent or reserved for spot checks today, by all replicas.",
    "spot_check_cap_usd": "The daily cap on spot checks.",
    "promise_broken": "1 while spot checks show a loss over max_quality_loss.",
    "retreating": "1 while the reference answers because the promise is broken.",
    "judge_reliability_ratio": "The share of a true difference that the judge sees, by its two orders.",
    "judge_feedback_reliability_ratio": "The same, by its agreement with feedback. Absent with too little.",
    "judge_position_bias_ratio": "How much more often the judge calls an answer right when it is first.",
    "recent_unfamiliar_ratio": "The unfamiliar share of about the last 500 routed requests.",
    "unfamiliar_rise": "1 while that is 10 points over the share among the probe's own prompts.",
    "learning_labels": "Labels that the next fit can rest its promise on. A retreat starts them again.",
    "learning_probability": "The chance that a request is labelled to learn from. 0: it only watches.",
    "learning_version": "The learned version that serves. 0: the reference, as none is proven.",
    "learning_proven_saving_ratio": "The share of the reference's bill that this version is proven to save.",
    "learning_fit_overdue": "1 while there are labels enough for a fit that has not ended yet.",
}


class SpotCheckMetrics:
    def __init__(
        self, counter: Callable[..., Counter], gauge: Callable[..., Gauge], cost: Counter, saving: Gauge
    ) -> None:
        self.cost, self.saving = cost, saving
        self.checks = counter(
            "spot_checks", "Requests drawn for a spot check, by what came of it.", "route", "result"
        )
        text = "Accuracy lost over all routed requests, by spot checks, with a 95% interval."
        self._loss = gauge("measured_loss_ratio", text, "livemax", "route", "bound")
        self._gauges = {name: gauge(name, text, "livemax", "route") for name, text in _GAUGES.items()}
        self.gauges = [self._loss, *self._gauges.values()]

    def of(self, route: str) -> "RouteChecks":
        return RouteChecks(self, route)

    def show(self, route: str, monitor: QualityMonitor) -> None:
        """NaN hides a series."""
        for name, value in _values(monitor).items():
            self._gauges[name].labels(route).set(math.nan if value is None else value)
        for bound in ("estimate", "low", "high"):
            self._loss.labels(route, bound).set(getattr(monitor.ledger.status.loss, bound, math.nan))


class RouteChecks:
    """Counts what one route's monitor does."""

    def __init__(self, metrics: SpotCheckMetrics, route: str) -> None:
        self._metrics, self._route = metrics, route
        for result in RESULTS:
            metrics.checks.labels(route, result)

    def checked(self, result: str) -> None:
        self._metrics.checks.labels(self._route, result).inc()

    def paid(self, backend: str, cost_usd: float) -> None:
        self._metrics.cost.labels(self._route, backend, "spot_check").inc(cost_usd)
        self._metrics.saving.labels(self._route).dec(cost_usd)


def _values(monitor: QualityMonitor) -> dict[str, float | None]:
    ledger, status, learning = monitor.ledger, monitor.ledger.status, monitor.ledger.learning
    learned: dict[str, float | None] = {}
    if learning and monitor.learner:
        learned = {
            "learning_labels": learning.labels,
            "learning_probability": monitor.probabilities[0],
            "learning_version": monitor.learner.version,
            "learning_proven_saving_ratio": learning.saving,
            "learning_fit_overdue": learning.is_fit_due,
        }
    return learned | {
        "spot_check_probability": max(monitor.probabilities),
        "spot_check_spent_usd": ledger.spending.today_usd,
        "spot_check_cap_usd": monitor.settings.daily_cap_usd,
        "promise_broken": status.is_broken,
        "retreating": monitor.is_retreating,
        "judge_reliability_ratio": status.reliability if status.checks else None,
        "judge_feedback_reliability_ratio": ledger.reliability_by_feedback,
        "judge_position_bias_ratio": status.position_bias if status.checks else None,
        "recent_unfamiliar_ratio": status.recent_unfamiliar,
        "unfamiliar_rise": status.unfamiliar_has_risen,
    }
