"""Where a route's learning stands: which backends are labelled, when to fit, and which version serves."""

import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from pydantic import BaseModel

from proberoute.learn.monitor.findings import Findings
from proberoute.router.promise import Outlook
from proberoute.router.summary import in_points, outlook_in_words
from proberoute.store.clock import DAY_S

# The labels at which a probe is fitted. Each fit is one more look at the evidence, so they are few.
FITS = (
    100,
    200,
    350,
    500,
    750,
    *(round(1000 * 1.16**step) for step in range(12)),
    6500,
    8000,
    10_000,
    13_000,
)
_LABEL_COST = 1.5  # in answers of the reference
_FAIR_TRIAL = 1000  # with fewer labels, a fit says little of what more would give
_HORIZON_DAYS = 90

_HORIZON_TIMES = 30  # no more requests are counted on than so many times those seen
_HOPED_SAVING, _LEAST_GAIN = 0.4, 0.01
_WORTH_SWITCHING = 0.01  # of the bill
_KEPT_EVENTS = 500
_MOST_UNFITTED = 4000

_CONTENDERS = 2  # cheaper backends that go on being labelled
_FIRST_CUT = 20  # labels before any is dropped
_GAP_SPREAD = 0.55  # the usual standard deviation of the difference between two models' scores
_POINTS_A_BILL = 0.15  # the accuracy that the reference's whole price is worth, in ranking backends
_MOST_COST = _LABEL_COST - 0.5  # of their answers and verdicts, since half of labels must ask the reference

_STUCK_AFTER = 10  # missed labels
_OBSTACLES = {
    "over_cap": "the cap has no room for a label's worst case, so raise it",
    "failed": "a backend or the judge fails, which `proberoute check` may explain",
    "no_verdict": "the judge gives no verdict, so choose a stronger one",
    "unrepeatable": "these requests cannot be sent twice",
    "too_long": "these prompts or their answers are too long to judge",
}


def z_for(labels: int) -> float:
    """How many standard errors a fit's test must clear, so that all of FITS together are wrong at most 5%
    of the time. Most of that risk is spent near 3,000 labels, where it buys the most saving."""
    return 2.2 + 0.35 * abs(math.log(labels / 3000))


class Trial(NamedTuple):
    """Sums over the labels in which a backend was asked."""

    asked: int = 0
    gap: float = 0  # 1 where it failed to answer
    cost_usd: float = 0
    judge_usd: float = 0
    reference_usd: float = 0

    @property
    def cost(self) -> float:
        return self.cost_usd / self.reference_usd if self.reference_usd else 0

    @property
    def label_cost(self) -> float:
        return (self.cost_usd + self.judge_usd) / self.reference_usd if self.reference_usd else 0

    @property
    def merit(self) -> float:
        return -self.gap / self.asked - _POINTS_A_BILL * self.cost


EventKind = Literal["promoted", "retreat", "restored", "rolled_back"]


class Event(BaseModel):
    time: float
    kind: EventKind
    version: int  # 0: the reference alone
    saving: float  # that is proven from then on
    labels: int


class Learning(BaseModel):
    started: float  # older labels still teach, but prove nothing
    labels: int = 0  # since then
    fitted_at: int = 0  # labels
    trials: dict[str, Trial] = {}
    dropped: list[str] = []  # backends that are no longer labelled
    outlook: Outlook | None = None
    fit_problem: str | None = None  # why the last fit found nothing
    missed: int = 0  # labels in a row
    last_result: str = ""
    is_labelling: bool = True
    is_paused: bool = False  # by a rollback, until the user resumes
    newest: int = 0  # version
    version: int = 0  # that serves, unless in a retreat
    saving: float = 0  # what a new version must beat
    events: list[Event] = []

    @property
    def next_fit(self) -> int | None:
        return next((labels for labels in FITS if labels > self.fitted_at), None)

    @property
    def is_fit_due(self) -> bool:
        return not self.is_paused and self.labels >= (self.next_fit or math.inf)

    @property
    def wants_labels(self) -> bool:
        """Not far ahead of the fits, though: if those fail, more labels would only cost."""
        return self.is_labelling and self.labels < max(2 * self.fitted_at, _MOST_UNFITTED)

    def has_broken(self, version: int) -> bool:
        """Whether it broke the promise and has not recovered, so that its proof no longer counts."""
        kinds = [each.kind for each in self.events if each.version == version and each.kind != "rolled_back"]
        return kinds[-1:] == ["retreat"]

    def add_label(self, trials: Mapping[str, Trial]) -> None:
        self.labels += 1
        if self.labels > FITS[0]:
            return
        for name, trial in trials.items():
            self.trials[name] = Trial._make(map(operator.add, self.trials.get(name, Trial()), trial))
        if self.labels >= _FIRST_CUT:
            self._drop_hopeless()

    def add_fit(self, labels: int, outlook: Outlook, now: float) -> bool:
        """Returns whether its probe is to serve, as version `self.version`."""
        self.fitted_at, self.outlook = labels, outlook
        if self.is_paused or outlook.saving < self.saving + _WORTH_SWITCHING:
            return False
        self.newest += 1
        self._note(now, "promoted", self.newest, outlook.saving)
        return True

    def retreat(self, now: float) -> None:
        self._note(now, "retreat", self.version, 0)
        self.start_again(now)

    def restore(self, now: float) -> None:
        self._note(now, "restored", self.version, self._saving_of(self.version))
        self.start_again(now)

    def roll_back(self, version: int, now: float) -> None:
        self.is_paused = True
        self._note(now, "rolled_back", version, 0 if self.has_broken(version) else self._saving_of(version))

    def start_again(self, now: float) -> None:
        """The traffic or a model has changed, so the labels so far no longer stand for it."""
        self.started, self.labels, self.fitted_at, self.outlook = now, 0, 0, None
        self.trials, self.dropped, self.is_labelling = {}, [], True

    def review(self, traffic: Findings, now: float) -> None:
        """Label for as long as the saving that more labels would add repays them."""
        if self.is_paused or self.next_fit is None or _is_too_thin(traffic, now):
            self.is_labelling = False
        elif self.outlook is None or self.fitted_at < _FAIR_TRIAL:
            self.is_labelling = True
        else:
            # Against that fit's own saving, or one unlucky fit would end the learning.
            gain = max(self.outlook.saving_with_more - self.outlook.saving, _LEAST_GAIN)
            cost = _LABEL_COST * (self.outlook.more_prompts or self.fitted_at)
            expected = min(_HORIZON_TIMES * traffic.requests, _HORIZON_DAYS * _requests_a_day(traffic, now))
            margin = 1 if self.is_labelling else 2  # or it would flicker
            self.is_labelling = gain * expected > margin * cost

    def in_words(self, findings: Findings, now: float) -> str:
        """For the page, `report` and `versions`."""
        limit = findings.limit or 0
        if findings.is_broken and self.has_broken(self.version):  # a new version's findings come later
            state = f"Version {self.version} broke the promise, so the reference answers"
        elif self.has_broken(self.version):
            state = f"Version {self.version} broke the promise before, so no saving is proven"
        elif self.version:
            state = f"Version {self.version} is proven to save {self.saving:.0%} within {in_points(limit)}"
        else:
            state = "The reference answers" + ("" if self.is_paused else " until a saving is proven")
        if self.is_paused:
            return f"{state}; learning is paused after a rollback, until `proberoute versions --resume`."
        if _is_too_thin(findings, now):
            thin = f"{_requests_a_day(findings, now):,.0f} requests a day are too few"
            return f"{state}; labelling has stopped, since {thin} to repay it within {_HORIZON_DAYS} days."
        if self.missed >= _STUCK_AFTER:
            why = _OBSTACLES.get(self.last_result, self.last_result.replace("_", " "))
            return f"{state}; the last {self.missed:,} labels were not made: {why}."
        if self.is_fit_due:
            doing = f"{self.labels:,} labels so far, and the next fit is due"
        elif self.is_labelling and self.next_fit:
            doing = f"{self.labels:,} labels so far, and the next fit is at {self.next_fit:,}"
        else:
            doing = f"after {self.labels:,} labels, more would not repay their cost yet, so it only watches"
        if self.outlook and self.fit_problem:
            return f"{state}; {doing}; the last fit failed: {self.fit_problem}."
        more = outlook_in_words(replace(self.outlook, saving=self.saving), limit) if self.outlook else ""
        return f"{state}; {doing}.{more}"

    def _saving_of(self, version: int) -> float:
        promotions = (each for each in self.events if (each.kind, each.version) == ("promoted", version))
        return next((each.saving for each in promotions), 0)

    def _note(self, now: float, kind: EventKind, version: int, saving: float) -> None:
        self.version, self.saving = version, saving
        event = Event(time=now, kind=kind, version=version, saving=saving, labels=self.labels)
        self.events = [*self.events[-_KEPT_EVENTS:], event]

    def _drop_hopeless(self) -> None:
        """Asking every backend would cost several of the reference's answers. Two make a second opinion."""
        live = {name: trial for name, trial in self.trials.items() if name not in self.dropped}
        ranked = sorted(live, key=lambda name: (live[name].cost >= 1, -live[name].merit))
        if self.labels == FITS[0]:
            is_affordable = sum(live[name].label_cost for name in ranked[:_CONTENDERS]) <= _MOST_COST
            is_useless = len(ranked) > 1 and live[ranked[1]].gap > 0.9 * live[ranked[1]].asked
            self.dropped += ranked[_CONTENDERS if is_affordable and not is_useless else 1 :]
        elif ranked[_CONTENDERS:]:
            bar = live[ranked[_CONTENDERS - 1]].merit - 1.5 * _GAP_SPREAD / math.sqrt(self.labels)
            self.dropped += [name for name in ranked[_CONTENDERS:] if live[name].merit < bar]


def _requests_a_day(traffic: Findings, now: float) -> float:
    return traffic.requests * DAY_S / max(now - traffic.since, 1)


def _is_too_thin(traffic: Findings, now: float) -> bool:
    """Whether even a good probe would not repay its first labels. That takes a week to tell."""
    hoped = _HOPED_SAVING * _HORIZON_DAYS * _requests_a_day(traffic, now)
    return now - traffic.since > 7 * DAY_S and hoped < _LABEL_COST * _FAIR_TRIAL
