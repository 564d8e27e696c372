"""Draw a sample of a route's requests, and label each in the background.

A label tests the cheap answer that was served, if one was. While the route learns, it also grades the
backends that may come to replace the reference.
"""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from proberoute.backends.backend import Backend
from proberoute.backends.errors import HttpError
from proberoute.backends.request import ModelRequest
from proberoute.engine.budget import Budget
from proberoute.engine.logs import log, log_bug
from proberoute.engine.route import Route
from proberoute.engine.trace import Trace
from proberoute.learn.monitor import pace
from proberoute.learn.monitor.findings import RoutedRequest
from proberoute.learn.monitor.grading import Grading
from proberoute.learn.monitor.label_calls import CLIENT, NoLabel
from proberoute.learn.monitor.labelling import (
    Labelling,
    backends_to_learn,
    backends_to_test,
    list_price,
    plan_not_followed,
)
from proberoute.learn.monitor.learner import Learner
from proberoute.learn.monitor.ledger import Ledger
from proberoute.learn.monitor.state import CheckResult
from proberoute.router.config import Learn, SpotChecks
from proberoute.store.clock import DAY_S
from proberoute.store.database import StoreError
from proberoute.store.records import client_id
from proberoute.store.store import Store

MAX_UNDER_WAY = 128  # for each route, in each worker
_KEPT_FOR_WATCHING = 0.1  # of the daily cap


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
        sharing_cap: Sequence[str],
        store: Store,
        budget: Budget,
        listener: CheckListener,
        serve: Callable[[Route], None],
    ) -> None:
        """`sharing_cap` are the routes that draw on one daily cap, this one too.

        It calls `serve` with the route anew, whenever learning changes how that decides.
        """
        settings = route.config.labelling
        assert settings
        self.settings: Learn | SpotChecks = settings
        self._budget, self._listener = budget, listener
        self._judge = Backend(settings.judge) if settings.judge else route.reference
        self._judge_cost = list_price(self._judge) / (list_price(route.reference) or 1)
        listener.paid(self._judge.name, 0)  # Prometheus misses the increase with which a series appears
        self.ledger = Ledger(route, settings, sharing_cap, store)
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
        findings, learning, demand_usd = ledger.findings, ledger.learning, ledger.spending.hourly_demand_usd
        # A new route spends ahead: its traffic is not counted on to last longer than it has so far.
        hours = min(DAY_S - now % DAY_S, now - findings.since) / 3600
        label, check = 0.0, pace.watch_rate(findings, settings.rate or pace.MOST_RATE)
        if isinstance(settings, SpotChecks):
            check = settings.rate or check
        elif learning and learning.wants_labels:
            label = pace.label_rate(findings, settings.rate)
        spare_usd = ledger.left_usd - _KEPT_FOR_WATCHING * settings.daily_cap_usd
        # They ease off as labels pile up, since dropping one would make its logged probability untrue.
        ease = min(1, 2 - 2 * len(self._under_way) / MAX_UNDER_WAY) * min(max(2 * self._verdict_rate, 0.1), 1)
        return (
            ease * pace.paced_probability(label, spare_usd, demand_usd, hours),
            ease * pace.paced_probability(check, ledger.left_usd, demand_usd, hours),
        )

    def draw(self) -> Draw:
        """Ask before the request is answered."""
        return Draw(random.random(), *self.probabilities)

    def observe(
        self, request_id: str, key_name: str, route: Route, request: ModelRequest, trace: Trace, draw: Draw
    ) -> None:
        """Count a routed request that has ended, and start its label if it was drawn. It never waits."""
        has_own_limit = request.loss_limit not in (None, route.config.loss_limit)
        if trace.status != 200 or has_own_limit:
            return
        ledger, to_test = self.ledger, backends_to_test(route, request, trace)
        ledger.requests.append(
            RoutedRequest(
                is_cheap=bool(to_test),
                is_unfamiliar=(trace.plan.proposed or trace.plan).reason == "unfamiliar",
                is_escalated=trace.plan.backend != trace.backend,
                reference_usd=trace.reference_cost_usd,
                cost_usd=trace.cost_usd,
                is_withheld=bool(plan_not_followed(route, trace)) and not route.config.shadow,
            )
        )
        if not draw.is_drawn:
            return
        learning = ledger.learning
        to_learn = backends_to_learn(route, request, trace, learning.dropped) if learning else []
        probability = max(draw.label_probability * bool(to_learn), draw.check_probability * bool(to_test))
        if draw.lot >= probability:
            return
        if len(self._under_way) >= MAX_UNDER_WAY:
            self._listener.checked("busy")
            return
        backend, reference = to_test[0] if to_test else trace.backend, route.reference.name
        result = CheckResult(request_id, time.time(), ledger.evidence, backend, reference, probability)
        result.route, result.client, result.key_name = route.name, client_id(request.client), key_name or None
        result.is_shadow = route.config.shadow
        to_learn = to_learn if draw.lot < draw.label_probability else []
        prepare = partial(Labelling, route, request, trace, self._judge, to_learn)
        task = _in_background(self._label(result, prepare), request_id)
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
        self.ledger.close()
        if self.settings.judge:
            await self._judge.aclose()

    async def _sync(self) -> None:
        await self.ledger.sync()
        if self.learner:
            await self.learner.tick()

    async def _label(self, result: CheckResult, prepare: Callable[[], Labelling]) -> None:
        try:
            labelling = prepare()
            async with self._budget.holding(CLIENT, labelling.most_usd, 0):
                if not await self.ledger.reserve(result, labelling.most_usd):
                    raise NoLabel("over_cap")
                try:
                    await labelling.answer()
                    labelling.write_to(result, await self._grade(labelling))
                finally:
                    self._pay(result, labelling)
        except NoLabel as missing:
            result.result = str(missing)
        except HttpError as refusal:
            result.result = "over_cap" if refusal.status == 429 else "store_down"
        except StoreError:
            result.result = "store_down"  # no reservation, no spending
        finally:
            self.ledger.results.append(result)
            self._listener.checked(result.result)
            log("spot_check", request_id=result.request_id, result=result.result, cost_usd=result.cost_usd)

    async def _grade(self, labelling: Labelling) -> Grading:
        try:
            grading = await labelling.grade(pace.audit_chance(self.ledger.findings, self._judge_cost))
        except NoLabel:
            self._verdict_rate *= 0.9
            raise
        if grading.verdicts:
            self._verdict_rate += 0.1 * (1 - self._verdict_rate)
        elif random.random() > self._verdict_rate:
            # Or a failing judge would leave only the answers that agree, and those would prove anything.
            raise NoLabel("no_verdict")
        return grading

    def _pay(self, result: CheckResult, labelling: Labelling) -> None:
        doubtful_usd = 0.0  # where a call's usage was not seen, twice its likely cost stays reserved
        for receipt in labelling.calls.receipts:
            result.cost_usd += receipt.cost_usd or 0
            doubtful_usd += 2 * receipt.unseen_usd + (receipt.cost_usd or 0) if receipt.unseen_usd else 0
            self._listener.paid(receipt.backend, receipt.cost_usd or 0)
        result.refund_usd = labelling.most_usd - result.cost_usd - doubtful_usd
        self._budget.charge(CLIENT, result.cost_usd)


def _in_background(work: Coroutine[Any, Any, None], request_id: str) -> asyncio.Task[None]:
    def report(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log_bug(error, request_id)

    task = asyncio.create_task(work)
    task.add_done_callback(report)
    return task
