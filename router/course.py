"""The course of a route's learning: which backends are labelled, when to fit, and which version serves."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel

from proberoute.router.promise import Outlook
from proberoute.router.watching import Findings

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
LABEL_COST = 1.5  # in answers of the reference
FAIR_TRIAL = 1000  # with fewer labels, a fit says little of what more would give
HORIZON_DAYS = 90

_DAY_S = 86_400
_HORIZON_TIMES = 30  # no more requests are counted on than so many times those seen
_HOPED_SAVING, _LEAST_GAIN = 0.4, 0.01
_WORTH_SWITCHING = 0.01  # of the bill
_KEPT_EVENTS = 500
_MOST_UNFITTED = 4000

_CONTENDERS, _FIRST_CUT = 2, 20
_GAP_SPREAD = 0.55  # the usual standard deviation of the difference between two models' scores
_POINTS_A_BILL = 0.15  # the accuracy that the reference's whole price is worth, in ranking backends
_MOST_COST = (
    LABEL_COST - 0.5
)  # of the contenders' answers and verdicts; half of labels must ask the reference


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


class Event(BaseModel):
    time: float
    kind: Literal["promoted", "retreat", "restored", "rolled_back"]
    version: int  # 0: the reference alone
    saving: float  # that is proven from then on
    labels: int


class Course(BaseModel):
    started: float  # older labels still teach, but prove nothing
    labels: int = 0  # since then
    fitted_at: int = 0  # labels
    trials: dict[str, Trial] = {}
    dropped: list[str] = []  # backends that are no longer labelled
    outlook: Outlook | None = None
    fit_problem: str | None = None  # why the last fit found nothing
    missed: int = 0  # labels in a row
    missed_because: str = ""
    is_labelling: bool = True
    is_held: bool = False  # by a rollback, until the user resumes
    newest: int = 0
    version: int = 0  # that serves, unless in a retreat
    saving: float = 0  # what a new version must beat
    events: list[Event] = []

    @property
    def next_fit(self) -> int | None:
        return next((labels for labels in FITS if labels > self.fitted_at), None)

    @property
    def is_fit_due(self) -> bool:
        return not self.is_held and self.labels >= (self.next_fit or math.inf)

    @property
    def wants_labels(self) -> bool:
        """Not far ahead of the fits, though: if those fail, more labels would only cost."""
        return self.is_labelling and self.labels < max(2 * self.fitted_at, _MOST_UNFITTED)

    def promotion_of(self, version: int) -> Event | None:
        return next(
            (each for each in self.events if (each.kind, each.version) == ("promoted", version)), None
        )

    def has_broken(self, version: int) -> bool:
        """Whether it broke the promise and has not recovered, so that its proof no longer counts."""
        kinds = [each.kind for each in self.events if each.version == version and each.kind != "rolled_back"]
        return kinds[-1:] == ["retreat"]

    def add_label(self, trials: Mapping[str, Trial]) -> None:
        self.labels += 1
        if self.labels > FITS[0]:
            return
        for name, trial in trials.items():
            self.trials[name] = Trial(*map(sum, zip(self.trials.get(name, Trial()), trial, strict=True)))  # type: ignore[arg-type]
        if self.labels >= _FIRST_CUT:
            self._drop_hopeless()

    def add_fit(self, labels: int, outlook: Outlook, now: float) -> bool:
        """Returns whether its probe is to serve, as version `self.version`."""
        self.fitted_at, self.outlook = labels, outlook
        if self.is_held or outlook.saving < self.saving + _WORTH_SWITCHING:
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
        self.is_held = True
        self._note(now, "rolled_back", version, 0 if self.has_broken(version) else self._saving_of(version))

    def start_again(self, now: float) -> None:
        """The traffic or a model has changed, so the labels so far no longer stand for it."""
        self.started, self.labels, self.fitted_at, self.outlook = now, 0, 0, None
        self.trials, self.dropped, self.is_labelling = {}, [], True

    def review(self, traffic: Findings, now: float) -> None:
        """Label for as long as the saving that more labels would add repays them."""
        if self.is_held or self.next_fit is None or is_too_thin(traffic, now):
            self.is_labelling = False
        elif self.outlook is None or self.fitted_at < FAIR_TRIAL:
            self.is_labelling = True
        else:
            # Against that fit's own saving, or one unlucky fit would end the learning.
            gain = max(self.outlook.saving_with_more - self.outlook.saving, _LEAST_GAIN)
            cost = LABEL_COST * (self.outlook.more_prompts or self.fitted_at)
            expected = min(_HORIZON_TIMES * traffic.requests, HORIZON_DAYS * requests_a_day(traffic, now))
            self.is_labelling = gain * expected > cost * (
                1 if self.is_labelling else 2
            )  # or it would flicker

    def _saving_of(self, version: int) -> float:
        return event.saving if (event := self.promotion_of(version)) else 0

    def _note(self, now: float, kind: str, version: int, saving: float) -> None:
        self.version, self.saving = version, saving
        event = Event.model_validate(
            {"time": now, "kind": kind, "version": version, "saving": saving, "labels": self.labels}
        )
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


def requests_a_day(traffic: Findings, now: float) -> float:
    return traffic.requests * _DAY_S / max(now - traffic.since, 1)


def is_too_thin(traffic: Findings, now: float) -> bool:
    """Whether even a good probe would not repay its first labels. That takes a week to tell."""
    hoped = _HOPED_SAVING * HORIZON_DAYS * requests_a_day(traffic, now)
    return now - traffic.since > 7 * _DAY_S and hoped < LABEL_COST * FAIR_TRIAL
