"""Draw a sample of a route's requests, and label each in the background.

A label tests the cheap answer that was served, if one was. While the route learns, it also grades the
backends that may come to replace the reference.
"""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, Protocol

from proberoute.backends.backend import Backend
from proberoute.backends.errors import HttpError
from proberoute.backends.request import ModelRequest
from proberoute.engine.budget import Budget
from proberoute.engine.logs import log, log_bug
from proberoute.engine.route import Route
from proberoute.engine.trace import Trace
from proberoute.learn.monitor import pace
from proberoute.learn.monitor.label_calls import CLIENT, NoLabel
from proberoute.learn.monitor.labelling import Labelling, list_price
from proberoute.learn.monitor.learner import Learner
from proberoute.learn.monitor.ledger import Ledger
from proberoute.router.config import Learn, SpotChecks
from proberoute.router.watching import Routed
from proberoute.store.clock import DAY_S
from proberoute.store.database import StoreError
from proberoute.store.records import client_id
from proberoute.store.spot_checks import SpotCheck
from proberoute.store.store import Store

MAX_UNDER_WAY = 128  # for each route, in each worker
_KEPT_FOR_WATCHING = 0.1  # of the daily cap
_CHANCE = random.Random()


class CheckListener(Protocol):
    def checked(self, result: str) -> None: ...
    def paid(self, backend: str, cost_usd: float) -> None: ...


class Draw(NamedTuple):
    """A request is labelled whole, or only checked, if its lot falls under that probability."""

    lot: float
    label_probability: float
    check_probability: float

    @property
    def is_drawn(self) -> bool:
        return self.lot < max(self.label_probability, self.check_probability)


class QualityMonitor:
    def __init__(
        self,
        route: Route,
        store: Store,
        budget: Budget,
        listener: CheckListener,
        serve: Callable[[Route], None],
    ) -> None:
        """It calls `serve` with the route anew, whenever learning changes how that decides."""
        settings = route.config.labelling
        assert settings
        self.settings: Learn | SpotChecks = settings
        self._budget, self._listener = budget, listener
        self._judge = Backend(settings.judge) if settings.judge else route.reference
        self._judge_cost = list_price(self._judge) / (list_price(route.reference) or 1)
        listener.paid(self._judge.name, 0)  # Prometheus misses the increase with which a series appears
        self.ledger = Ledger(route, settings, store)
        self.learner = Learner(route, self.ledger, store, serve) if route.config.learn else None
        self._verdict_rate = 1.0  # the recent share of labels for which the judge, if asked, answered
        self._under_way: set[asyncio.Task[None]] = set()
        self._syncing: asyncio.Task[None] | None = None

    @property
    def is_retreating(self) -> bool:
        return self.ledger.status.is_broken and (isinstance(self.settings, Learn) or self.settings.retreat)

    @property
    def is_checking(self) -> bool:
        return bool(self._under_way)

    @property
    def probabilities(self) -> tuple[float, float]:
        """Of a whole label for any request, and of a check for one that is answered cheaply."""
        ledger, settings, now = self.ledger, self.settings, time.time()
        findings, course, demand_usd = ledger.findings, ledger.course, ledger.spending.hourly_demand_usd
        # A new route spends ahead: its traffic is not counted on to last longer than it has so far.
        hours = min(DAY_S - now % DAY_S, now - findings.since) / 3600
        check = pace.watch_rate(findings, settings.rate or pace.MOST_RATE)
        if isinstance(settings, SpotChecks):
            check = settings.rate or check
        label = (
            pace.label_rate(findings, settings.rate)
            if course and course.wants_labels and settings.rate
            else 0
        )
        spare_usd = ledger.left_usd - _KEPT_FOR_WATCHING * settings.daily_cap_usd
        # They ease off as labels pile up, since dropping one would make its logged probability untrue.
        ease = min(1, 2 - 2 * len(self._under_way) / MAX_UNDER_WAY) * min(max(2 * self._verdict_rate, 0.1), 1)
        return (
            ease * pace.paced_probability(label, spare_usd, demand_usd, hours),
            ease * pace.paced_probability(check, ledger.left_usd, demand_usd, hours),
        )

    def draw(self) -> Draw:
        """Ask before the request is answered."""
        return Draw(_CHANCE.random(), *self.probabilities)

    def observe(
        self, request_id: str, key_name: str, route: Route, request: ModelRequest, trace: Trace, draw: Draw
    ) -> None:
        """Count a request that has ended, and start its label if it was drawn. It never waits."""
        has_own_limit = request.loss_limit not in (None, route.config.loss_limit)
        if trace.status != 200 or has_own_limit or not route.is_routed(request.model):
            return
        labelling = Labelling(route, request, trace, self._judge, _CHANCE)
        is_unfamiliar = (trace.plan.proposed or trace.plan).reason == "unfamiliar"
        signs = labelling.tested is not None, is_unfamiliar, trace.plan.backend != trace.backend
        self.ledger.routed.append(
            Routed(*signs, trace.reference_cost_usd, trace.cost_usd, labelling.is_withheld)
        )
        if not draw.is_drawn:
            return
        course = self.ledger.course
        contenders = labelling.contenders(course.dropped) if course else []
        probability = max(
            draw.label_probability * bool(contenders), draw.check_probability * bool(labelling.tested)
        )
        if draw.lot >= probability:
            return
        if len(self._under_way) >= MAX_UNDER_WAY:
            self._listener.checked("busy")
            return
        backend, reference = labelling.tested or trace.backend, route.reference.name
        record = SpotCheck(request_id, time.time(), self.ledger.evidence, backend, reference, probability)
        record.route, record.client, record.key_name = route.name, client_id(request.client), key_name or None
        record.is_shadow = route.config.shadow
        taught = contenders if draw.lot < draw.label_probability else []
        task = _in_background(self._label(record, labelling, taught), request_id)
        self._under_way.add(task)
        task.add_done_callback(self._under_way.discard)

    def tick(self) -> None:
        """Share what is new with the other workers and replicas, and follow what they found."""
        if self._syncing is None or self._syncing.done():
            self._syncing = _in_background(self._sync(), "")

    async def settle(self) -> None:
        """Wait until the labels under way are in the findings."""
        await asyncio.gather(*self._under_way, return_exceptions=True)
        await asyncio.wait([_in_background(self.ledger.sync(), "")])

    async def aclose(self) -> None:
        if self._syncing:
            await asyncio.wait([self._syncing])
        if self.learner:
            await self.learner.aclose()
        for task in self._under_way:
            task.cancel()
        await self.settle()
        if self.settings.judge:
            await self._judge.aclose()

    async def _sync(self) -> None:
        await self.ledger.sync()
        if self.learner:
            await self.learner.tick()

    async def _label(self, record: SpotCheck, labelling: Labelling, contenders: list[str]) -> None:
        try:
            most_usd = labelling.prepare(contenders)
            async with self._budget.holding(CLIENT, most_usd, 0):
                if not await self.ledger.reserve(record.time, most_usd):
                    raise NoLabel("over_cap")
                try:
                    await self._grade(record, labelling)
                finally:
                    self._pay(record, labelling, most_usd)
        except NoLabel as missing:
            record.result = str(missing)
        except HttpError as refusal:
            record.result = "over_cap" if refusal.status == 429 else "store_down"
        except StoreError:
            record.result = "store_down"  # no reservation, no spending
        finally:
            self.ledger.add(record)
            self._listener.checked(record.result)
            log("spot_check", request_id=record.request_id, result=record.result, cost_usd=record.cost_usd)

    async def _grade(self, record: SpotCheck, labelling: Labelling) -> None:
        await labelling.answer()
        try:
            needed_judge = await labelling.grade(pace.audit_chance(self.ledger.findings, self._judge_cost))
        except NoLabel:
            self._verdict_rate *= 0.9
            raise
        if needed_judge:
            self._verdict_rate += 0.1 * (1 - self._verdict_rate)
        elif _CHANCE.random() > self._verdict_rate:
            # Or a failing judge would leave only the answers that agree, and those would prove anything.
            raise NoLabel("no_verdict")
        labelling.write_to(record)
        record.result = "judged" if needed_judge else "agreed"

    def _pay(self, record: SpotCheck, labelling: Labelling, reserved_usd: float) -> None:
        unseen_usd = 0.0
        for receipt in labelling.calls.receipts:
            record.cost_usd += receipt.cost_usd or 0
            unseen_usd += 2 * receipt.unseen_usd + bool(receipt.unseen_usd) * (receipt.cost_usd or 0)
            self._listener.paid(receipt.backend, receipt.cost_usd or 0)
        record.refund_usd = reserved_usd - record.cost_usd - unseen_usd
        self._budget.charge(CLIENT, record.cost_usd)


def _in_background(work: Coroutine[Any, Any, None], request_id: str) -> asyncio.Task[None]:
    def report(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log_bug(error, request_id)

    task = asyncio.create_task(work)
    task.add_done_callback(report)
    return task
