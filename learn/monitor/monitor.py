"""Draw a sample of the cheaply routed requests, and check each in the background."""

import asyncio
import random
import time
from collections.abc import Coroutine
from typing import Any, Protocol

from proberoute.backends.backend import Backend
from proberoute.backends.request import ModelRequest
from proberoute.engine.budget import Budget
from proberoute.engine.logs import log, log_bug
from proberoute.engine.route import Route
from proberoute.engine.trace import Trace
from proberoute.learn.monitor.comparison import CLIENT, MAX_PROMPT_TOKENS, Comparison, NoLabel
from proberoute.learn.monitor.ledger import Ledger
from proberoute.probes.errors import ConfigError
from proberoute.router.config import SpotChecks
from proberoute.router.plan import Plan, direct
from proberoute.router.watching import Check
from proberoute.store.database import StoreError
from proberoute.store.spot_checks import SpotCheck
from proberoute.store.store import Store

MAX_UNDER_WAY = 64  # in each worker
_CHANCE = random.Random()


class CheckListener(Protocol):
    def checked(self, result: str) -> None: ...
    def paid(self, backend: str, cost_usd: float) -> None: ...


class QualityMonitor:
    def __init__(
        self, route: Route, settings: SpotChecks, store: Store, budget: Budget, listener: CheckListener
    ) -> None:
        self.settings, self._route, self._budget, self._listener = settings, route, budget, listener
        self._judge = Backend(settings.judge) if settings.judge else route.reference
        if "chat" not in self._judge.apis:
            problem = f"{self._judge.name!r} cannot judge without the chat API; set another `judge`"
            raise ConfigError(f"spot_checks: {problem}")
        listener.paid(self._judge.name, 0)  # Prometheus misses the increase with which a series appears
        self.ledger = Ledger(route, settings, store)
        self._under_way: set[asyncio.Task[None]] = set()
        self._syncing: asyncio.Task[None] | None = None

    @property
    def is_retreating(self) -> bool:
        return self.ledger.status.is_broken and self.settings.retreat

    @property
    def is_checking(self) -> bool:
        return bool(self._under_way)

    @property
    def probability(self) -> float:
        """It eases off as checks pile up, since dropping them would make the logged one untrue."""
        return self.ledger.probability * min(1, 2 - 2 * len(self._under_way) / MAX_UNDER_WAY)

    def draw(self) -> float:
        """The probability with which a request is drawn, or 0 if it is not. Ask before it is answered."""
        probability = self.probability
        return probability if _CHANCE.random() < probability else 0

    def observe(self, request_id: str, request: ModelRequest, trace: Trace, drawn: float) -> None:
        """Count a request that has ended, and start its check if it was drawn. It never waits."""
        route, reference, routed = self._route, self._route.reference, trace.plan.proposed or trace.plan
        has_own_limit = request.loss_limit not in (None, route.config.loss_limit)
        if trace.status != 200 or has_own_limit or not route.is_routed(request.model):
            return
        cheap: str | None
        if trace.backend != reference.name:
            cheap, other = trace.backend, direct(reference.name, "spot_check")
        else:  # routing's own plan is the one to try, if the reference answered in its place
            cheaper = (step.backend for step in routed.steps if step.backend != reference.name)
            cheap, other = next(cheaper, None) if trace.plan.proposed else None, routed
        # Nothing is lost against a reference that could not have answered.
        is_cheap = cheap is not None and reference.understands(request) and reference.has_room(request)
        self.ledger.routed.append((is_cheap, routed.reason == "unfamiliar"))
        if not (cheap and is_cheap and drawn):
            return
        if len(self._under_way) >= MAX_UNDER_WAY:
            self._listener.checked("busy")
            return
        record = SpotCheck(request_id, time.time(), self.ledger.evidence, cheap, reference.name, drawn)
        record.route = route.name
        task = _in_background(self._check(record, request, trace, other), request_id)
        self._under_way.add(task)
        task.add_done_callback(self._under_way.discard)

    def tick(self) -> None:
        """Share what is new with the other workers and replicas, and learn what they found."""
        if self._syncing is None or self._syncing.done():
            self._syncing = _in_background(self.ledger.sync(), "")

    async def settle(self) -> None:
        """Wait until the checks under way are in the findings."""
        await asyncio.gather(*self._under_way, return_exceptions=True)
        await asyncio.wait([_in_background(self.ledger.sync(), "")])

    async def aclose(self) -> None:
        for task in self._under_way:
            task.cancel()
        await self.settle()
        if self.settings.judge:
            await self._judge.aclose()

    async def _check(self, record: SpotCheck, request: ModelRequest, served: Trace, other: Plan) -> None:
        try:
            record.check, record.result = await self._judged(record, request, served, other), "judged"
        except NoLabel as missing:
            record.result = str(missing)
        except StoreError:
            record.result = "store_down"  # no reservation, no spending
        finally:
            self.ledger.add(record)
            self._listener.checked(record.result)
            log("spot_check", request_id=record.request_id, result=record.result, cost_usd=record.cost_usd)

    async def _judged(self, record: SpotCheck, request: ModelRequest, served: Trace, other: Plan) -> Check:
        if not request.is_repeatable:
            raise NoLabel("unrepeatable")
        if request.input_tokens > MAX_PROMPT_TOKENS or not served.answer or served.answer.text is None:
            raise NoLabel("too_long")
        comparison = Comparison(request, served.answer.text, other, self._route, self._judge)
        if not await self.ledger.reserve(record.time, comparison.most_usd):
            raise NoLabel("over_cap")
        try:
            second = await comparison.second_answer()
            grades = await comparison.grades((second.answer and second.answer.text) or "")
        finally:
            self._pay(record, comparison)
        tokens = served.usage.output_tokens, second.usage.output_tokens
        if served.backend == record.reference:
            grades, tokens = grades[::-1], tokens[::-1]
        record.output_tokens, record.reference_output_tokens = tokens
        return Check(*grades, record.probability, is_escalated=served.backend == second.backend)

    def _pay(self, record: SpotCheck, comparison: Comparison) -> None:
        unseen_usd = 0.0
        for receipt in comparison.receipts:
            record.cost_usd += receipt.cost_usd or 0
            unseen_usd += 2 * receipt.unseen_usd + bool(receipt.unseen_usd) * (receipt.cost_usd or 0)
            self._listener.paid(receipt.backend, receipt.cost_usd or 0)
        record.refund_usd = comparison.most_usd - record.cost_usd - unseen_usd
        self._budget.charge(CLIENT, record.cost_usd)


def _in_background(work: Coroutine[Any, Any, None], request_id: str) -> asyncio.Task[None]:
    def report(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log_bug(error, request_id)

    task = asyncio.create_task(work)
    task.add_done_callback(report)
    return task
