"""What labels have shown of a route's served answers: the loss, and whether the promise holds."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel, model_validator

from proberoute.learn.monitor.bounds import ChangeDetector, RunningMean, growth

ALARM_LEVEL = 20_000  # while the promise holds, an alarm takes at least this many checks on average
ALL_CLEAR_LEVEL = 2_000  # and so does the end of an alarm while it is broken
UNFAMILIAR_RISE = 0.1  # over the share among the probe's own held-out prompts

_LOSS_RISK, _JUDGE_Z = 0.04, 3  # together, a 95% interval
_RECENT_REQUESTS, _USUAL_REQUESTS, _RECENT_CHECKS = 500, 5000, 200
_TRUSTED_PAIRS = 5  # so many flawless repeats are credited to a judge, lest its first slip decide
_LEAST_RELIABILITY = 0.05
_SUSPICIOUS_BET = 0.4
_SIGN_Z, _BURST_CHECKS = 3.5, 200


class ServedPolicy(NamedTuple):
    """What a route serves. A retreat is from one policy, but the measured loss is the route's."""

    name: str  # of the probe and the policy
    limit: float | None  # None: the policy promises no loss, so nothing can be broken
    usual_unfamiliar: float = 0


class RoutedRequest(NamedTuple):
    """What a request shows for free."""

    is_cheap: bool
    is_unfamiliar: bool = False
    is_escalated: bool = False  # a cheaper backend was asked first, and its answer was not used
    reference_usd: float = 0
    cost_usd: float = 0
    is_withheld: bool = False  # a retreat sent it to the reference, so nothing was lost


class Grades(NamedTuple):
    """Whether the judge called one answer right, when it was shown first and when it was shown second."""

    first: bool
    second: bool


@dataclass(frozen=True)
class Check:
    """A cheap answer that was served, or would have been, beside the reference's."""

    gap: float  # the reference's grade less its own; zero if the judge was not asked
    probability: float  # with which its request was drawn
    judge_chance: float = 1  # with which the judge was asked
    least_chance: float = 1  # what that would have been, had the answers agreed
    cost_usd: float = 0  # 0: it came with a whole label, and has no price of its own
    is_withheld: bool = False  # it was made in a retreat, and only tells whether that can end


@dataclass(frozen=True)
class Loss:
    """Accuracy lost against the reference, over all routed requests."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class Status:
    checks: int
    loss: Loss | None  # None: nothing has been checked yet
    is_broken: bool
    reliability: float  # the share of a true difference that shows in the judge's grades
    position_bias: float  # how much more often an answer is called right when it is shown first
    recent_unfamiliar: float
    unfamiliar_has_risen: bool


class Findings(BaseModel):
    """A summary of fixed size. "Recent" and "usual" figures are moving means, over few requests and many."""

    policy: str = ""  # the name of the one that is served
    limit: float | None = None
    usual_unfamiliar: float = 0

    since: float = 0
    requests: int = 0
    cheap_requests: int = 0
    reference_usd: float = 0  # what the reference alone would have cost
    spent_usd: float = 0  # on those requests, and on their labels

    policy_requests: int = 0  # since this policy began to serve
    recent_cheap: float = 0
    recent_unfamiliar: float = 0
    recent_escalated: float = 0
    usual_escalated: float = 0
    usual_reference_usd: float = 0
    unfamiliar_has_risen: bool = False

    checks: int = 0
    priced_checks: int = 0
    usual_check_usd: float = 0
    gap: RunningMean = RunningMean()

    audits: int = 0  # verdicts on answers that seemed to agree
    audit_upsets: float = 0  # the recent share of them that graded the two apart
    judged_twice: int = 0
    disagreement: RunningMean = RunningMean()  # between the two orders
    lean: float = 0  # towards the answer shown first

    detector: ChangeDetector = ChangeDetector()
    recovery: ChangeDetector = ChangeDetector()
    suspicion: float = 0  # the log of how much faster than usual to check
    burst_checks: int = 0  # still owed to a free sign
    is_broken: bool = False
    broken_policies: list[str] = []
    cheap_when_broken: float = 0

    @model_validator(mode="before")
    @classmethod
    def _from_version_0_1(cls, stored: Any) -> Any:
        """It judged every check twice, and had one detector, which in a retreat looked for its end."""
        if "checks" not in stored or "judged_twice" in stored:
            return stored
        reversed_ = {"recovery": stored["detector"], "detector": {}} if stored["is_broken"] else {}
        return stored | reversed_ | {"judged_twice": stored["checks"], "policy_requests": stored["requests"]}

    def follow(self, served: ServedPolicy) -> None:
        if self.is_broken and not self.policy:
            self.broken_policies.append(served.name)
        if self.policy not in ("", served.name):  # another probe has other usual shares
            self.policy_requests, self.recovery = 0, ChangeDetector()
        self.policy, self.limit, self.usual_unfamiliar = served
        self.is_broken = served.name in self.broken_policies

    def add_request(self, request: RoutedRequest) -> None:
        """Every routed request counts, checked or not: those that the reference got lose nothing."""
        self.requests += 1
        self.policy_requests += 1
        self.cheap_requests += request.is_cheap and not request.is_withheld
        self.reference_usd += request.reference_usd
        self.spent_usd += request.cost_usd
        recent, usual = (1 / min(self.policy_requests, most) for most in (_RECENT_REQUESTS, _USUAL_REQUESTS))
        self.recent_cheap += recent * (request.is_cheap - self.recent_cheap)
        self.recent_unfamiliar += recent * (request.is_unfamiliar - self.recent_unfamiliar)
        self.recent_escalated += recent * (request.is_escalated - self.recent_escalated)
        self.usual_escalated += usual * (request.is_escalated - self.usual_escalated)
        self.usual_reference_usd += usual * (request.reference_usd - self.usual_reference_usd)
        if self.policy_requests >= _RECENT_REQUESTS:
            self._read_signs()

    def add_check(self, check: Check) -> None:
        self.checks += 1
        if not check.is_withheld:
            self.gap.add(check.gap / check.judge_chance, 1 / check.probability, reach=1 / check.least_chance)
        self.burst_checks = max(self.burst_checks - 1, 0)
        if check.cost_usd:
            self.priced_checks += 1
            step = 1 / min(self.priced_checks, _RECENT_CHECKS)
            self.usual_check_usd += step * (check.cost_usd - self.usual_check_usd)
        if self.limit is not None:
            self._test_promise(check, self.limit)

    def add_audit(self, is_upset: bool) -> None:
        self.audits += 1
        self.audit_upsets += (is_upset - self.audit_upsets) / min(self.audits, _RECENT_CHECKS)

    def add_repeat(self, one: Grades, other: Grades) -> None:
        """Two answers that were judged in both orders, which shows how noisy the judge is."""
        leans = [grades.first - grades.second for grades in (one, other)]
        self.judged_twice += 1
        self.disagreement.add(sum(map(abs, leans)) / 2, 1)
        self.lean += (sum(leans) / 2 - self.lean) / self.judged_twice

    @property
    def reliability(self) -> float:
        return self._reliability_at(
            self.disagreement.mean * self.judged_twice / (self.judged_twice + _TRUSTED_PAIRS)
        )

    @property
    def status(self) -> Status:
        return Status(
            self.checks,
            self._loss() if self.checks and self.requests else None,
            self.is_broken,
            self.reliability,
            self.lean,
            self.recent_unfamiliar,
            self.unfamiliar_has_risen,
        )

    def _read_signs(self) -> None:
        rise = UNFAMILIAR_RISE / 2 if self.unfamiliar_has_risen else UNFAMILIAR_RISE  # or it would flicker
        self.unfamiliar_has_risen = self.recent_unfamiliar > self.usual_unfamiliar + rise
        usual = self.usual_escalated
        noise = math.sqrt((usual * (1 - usual) + 0.01) / (2 * _RECENT_REQUESTS))
        if self.recent_escalated > usual + _SIGN_Z * noise:
            self.burst_checks, self.usual_escalated = _BURST_CHECKS, self.recent_escalated

    def _test_promise(self, check: Check, limit: float) -> None:
        # A retreat moves tool loops and warm caches to the reference, which hides how much would go cheap.
        cheap = max(self.recent_cheap, self.cheap_when_broken * self.is_broken)
        allowed, weight = limit * self.reliability / cheap if cheap > limit else 1, 1 / check.judge_chance
        if self.is_broken:
            self.recovery.add(-check.gap, weight, -allowed)
            if self.recovery.evidence >= ALL_CLEAR_LEVEL:
                self.is_broken = False
                self.broken_policies.remove(self.policy)
            return
        self.detector.add(check.gap, weight, allowed)
        # Where answers agree, a gap is mostly the judge's noise, so it raises little suspicion.
        doubt = growth(_SUSPICIOUS_BET, check.gap, 1 if weight == 1 else 0.3, allowed)
        self.suspicion = max(self.suspicion + 2 * math.log(doubt), 0)
        if self.detector.evidence >= ALARM_LEVEL:
            self.is_broken, self.cheap_when_broken = True, cheap
            self.broken_policies.append(self.policy)
            self.detector, self.recovery = ChangeDetector(), ChangeDetector()
            self.suspicion, self.burst_checks = 0, 0

    def _loss(self) -> Loss:
        # Wilson's interval, on how often the judge contradicts itself.
        grades, seen, spread = 2 * self.judged_twice, self.disagreement.mean, _JUDGE_Z**2
        half = _JUDGE_Z * math.sqrt(grades * seen * (1 - seen) + spread / 4)
        rates = [(grades * seen + spread / 2 + side * half) / (grades + spread) for side in (-1, 1)]
        ends = [gap / self._reliability_at(rate) for gap in self.gap.bounds(_LOSS_RISK) for rate in rates]
        gaps = self.gap.mean / self.reliability, min(ends), max(ends)
        return Loss(*(self.cheap_requests / self.requests * min(max(gap, -1), 1) for gap in gaps))

    def _reliability_at(self, disagreement: float) -> float:
        """A judge that errs at a rate e shows 1 - 2e of a gap, and contradicts itself at 2e(1 - e).

        A lean towards one place causes contradictions too, of which the last term gives back the excess.
        """
        squared = 1 - 2 * disagreement + self.lean**2
        return math.sqrt(min(max(squared, _LEAST_RELIABILITY**2), 1))
