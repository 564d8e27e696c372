"""One worker's share of a route's findings and of its daily cap, kept in step with the store."""

import asyncio
import copy
import statistics
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from sqlalchemy import Connection

from proberoute.engine.logs import log
from proberoute.engine.route import Route
from proberoute.learn.monitor.evidence import evidence_key, released_evidence_key, subject_of
from proberoute.router.config import AUTO, Learn, SpotChecks
from proberoute.router.course import Course
from proberoute.router.watching import Findings, Routed
from proberoute.store import spot_checks as stored
from proberoute.store.database import StoreError
from proberoute.store.spot_checks import Spending, SpotCheck, Watch
from proberoute.store.store import Store

_WAITING, _CHECKS_AT_ONCE = 50_000, 300  # the first: requests, or checks, kept while the store is down
_FEEDBACK_EVERY_S = 60


def take_in(watch: Watch, routed: Sequence[Routed], checks: Sequence[SpotCheck], now: float) -> None:
    """The loop's one step: each label first tests what is served, and then counts towards the next fit."""
    findings, course = watch
    was_unfamiliar = findings.unfamiliar_has_risen
    for request in routed:
        findings.add_request(request)
    if course and findings.unfamiliar_has_risen and not (was_unfamiliar or findings.is_broken):
        course.saving *= 1 - findings.recent_unfamiliar  # those requests go to the reference
        course.start_again(now)
    for each in checks:
        was_broken = findings.is_broken
        findings.spent_usd += each.cost_usd
        for is_upset in each.audits:
            findings.add_audit(is_upset)
        for grades in each.repeats:
            findings.add_repeat(*grades)
        if each.check:
            findings.add_check(each.check)
        if course and findings.is_broken != was_broken:
            (course.restore if was_broken else course.retreat)(now)
        if course:
            is_missed = not (each.label or each.check)
            course.missed, course.missed_because = (course.missed + 1, each.result) if is_missed else (0, "")
        if course and each.label and each.time >= course.started:
            course.add_label(each.trials)
    if course:
        course.review(findings, now)


class Ledger:
    def __init__(self, route: Route, settings: Learn | SpotChecks, store: Store) -> None:
        """Blocks to read the findings so far, so that a retreat holds from the first request."""
        self._route, self._cap_usd, self._store = route.name, settings.daily_cap_usd, store
        self.evidence, self.subject, now = evidence_key(route, settings), subject_of(route), time.time()
        self._blank = Watch(Findings(since=now), Course(started=now) if isinstance(settings, Learn) else None)
        self.routed: deque[Routed] = deque(maxlen=_WAITING)
        self._checks: deque[SpotCheck] = deque(maxlen=_WAITING)
        self.spending = Spending(0, 0)
        self.reliability_by_feedback: float | None = None
        self._reserved_usd: deque[float] = deque(maxlen=20)
        self._usual_reservation_usd = 0.0  # so much must be left for a check to start
        self._feedback_due, self._has_written = 0.0, False
        self._in_turn = asyncio.Lock()
        watch = store.last_watch.get(self.evidence, self._blank)
        with suppress(StoreError), store.database.transaction() as connection:
            if isinstance(settings, SpotChecks) and route.name == AUTO:
                released = released_evidence_key(route.config, settings, route.router)
                self._blank = stored.read_watch(connection, released) or self._blank
            watch, self.spending = self._exchange(connection, None, [])
        self.findings, self.course = watch.findings.model_copy(deep=True), watch.course
        self.findings.follow(self.subject)
        self.status = self.findings.status

    @property
    def left_usd(self) -> float:
        return self._cap_usd - self.spending.today_usd - self._usual_reservation_usd

    def serve(self, route: Route) -> None:
        self.subject = subject_of(route)
        self.findings.follow(self.subject)
        self.status = self.findings.status

    async def reserve(self, now: float, cost_usd: float) -> bool:
        terms = now, cost_usd, self._cap_usd, self._route
        if granted := await self._store.write(lambda connection: stored.reserve(connection, *terms)):
            self._reserved_usd.append(cost_usd)
            self._usual_reservation_usd = statistics.median(self._reserved_usd)
        return granted

    def add(self, check: SpotCheck) -> None:
        self._checks.append(check)

    async def sync(self) -> None:
        """If the store is down, checks wait for the next time, and the last findings stand."""
        async with self._in_turn:
            routed, checks = list(self.routed), list(islice(self._checks, _CHECKS_AT_ONCE))
            self.routed.clear()  # they only give shares, so losing some is better than counting them twice
            with suppress(StoreError):
                if routed or checks or not self._has_written:
                    self._note(*await self._store.write(lambda held: self._exchange(held, routed, checks)))
                    self._has_written = True
                else:
                    self._note(*await self._store.read(lambda held: self._exchange(held, None, [])))
                for _ in checks:
                    self._checks.popleft()
                if time.monotonic() >= self._feedback_due:
                    self._feedback_due = time.monotonic() + _FEEDBACK_EVERY_S
                    self.reliability_by_feedback = await self._store.read(
                        lambda connection: stored.reliability_by_feedback(connection, self.evidence)
                    )

    def _exchange(
        self, connection: Connection, routed: list[Routed] | None, checks: list[SpotCheck]
    ) -> tuple[Watch, Spending]:
        """With no `routed`, it only reads."""
        now = time.time()
        if routed is None:
            watch = stored.read_watch(connection, self.evidence) or copy.deepcopy(self._blank)
        else:
            with stored.changing(connection, self.evidence, self._route, self._blank, now) as watch:
                watch.findings.follow(self.subject)
                take_in(watch, routed, [each for each in checks if stored.add_check(connection, each)], now)
        return watch, stored.read_spending(connection, now, self._route)

    def _note(self, watch: Watch, spending: Spending) -> None:
        (self.findings, self.course), self.spending = watch, spending
        self._store.last_watch[self.evidence] = watch
        self.findings.follow(self.subject)
        before, status = self.status, self.findings.status
        self.status = status
        if status.is_broken != before.is_broken:
            event = "promise_broken" if status.is_broken else "promise_restored"
            log(event, route=self._route, checks=status.checks, loss_so_far=status.loss)
        if status.unfamiliar_has_risen and not before.unfamiliar_has_risen:
            log("unfamiliar_rise", route=self._route, share=round(status.recent_unfamiliar, 3))
