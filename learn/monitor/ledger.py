"""One worker's copy of a route's monitor state and of its daily spend, kept in step with the store."""

import asyncio
import copy
import hashlib
import statistics
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from weakref import WeakKeyDictionary

import orjson
from sqlalchemy import Connection

from proberoute.engine.logs import log
from proberoute.engine.route import Route
from proberoute.learn.monitor.findings import Findings, RoutedRequest, ServedPolicy
from proberoute.learn.monitor.learning import Learning
from proberoute.learn.monitor.state import CheckResult, MonitorState, changing, read_state
from proberoute.router.config import AUTO, Learn, SpotChecks
from proberoute.store import learning as stored
from proberoute.store.database import StoreError
from proberoute.store.learning import LabelSpend
from proberoute.store.store import Store

_MOST_WAITING = 50_000  # requests, or results, kept while the store is down
_RESULTS_AT_ONCE = 300
_FEEDBACK_EVERY_S = 60
# By evidence, so that a reload while the store is down ends no retreat.
_LAST_READ: WeakKeyDictionary[Store, dict[str, MonitorState]] = WeakKeyDictionary()
# Likewise the results that a closed ledger could not write, which are paid for.
_LEFT_OVER: WeakKeyDictionary[Store, dict[str, list[CheckResult]]] = WeakKeyDictionary()


class Ledger:
    def __init__(
        self, route: Route, settings: Learn | SpotChecks, sharing_cap: Sequence[str], store: Store
    ) -> None:
        """Blocks to read the findings so far, so that a retreat holds from the first request."""
        self._route, self._store, self._cap_usd = route.name, store, settings.daily_cap_usd
        self.evidence, self._sharing_cap, now = _evidence_key(route, settings), sharing_cap, time.time()
        learning = Learning(started=now) if isinstance(settings, Learn) else None
        self._blank = MonitorState(Findings(since=now), learning)
        self.requests: deque[RoutedRequest] = deque(maxlen=_MOST_WAITING)  # not yet shared, as are the next
        self.results: deque[CheckResult] = deque(maxlen=_MOST_WAITING)
        self.spending = LabelSpend(0, 0)
        self.reliability_by_feedback: float | None = None
        self._reserved_usd: deque[float] = deque(maxlen=20)
        self._usual_reservation_usd = 0.0  # so much must be left for a label to start
        self._feedback_due, self._has_written = 0.0, False
        self._in_turn, self._last_read = asyncio.Lock(), _LAST_READ.setdefault(store, {})
        state = self._last_read.get(self.evidence, self._blank)
        with suppress(StoreError), store.database.transaction() as connection:
            if not learning and route.name == AUTO:
                self._blank = read_state(connection, _released_evidence_key(route, settings)) or self._blank
            state, self.spending = self._read(connection)
        self.findings, self.learning = copy.deepcopy(state)
        self.follow(route)

    @property
    def left_usd(self) -> float:
        return self._cap_usd - self.spending.today_usd - self._usual_reservation_usd

    def follow(self, route: Route) -> None:
        """From now on, results are about this route's probe and policy."""
        config, probe = route.config, route.router.probe
        name = _digest([probe.version, config.loss_limit or config.policy.model_dump()])
        self._served = ServedPolicy(name, config.loss_limit, 1 - float(probe.held_out.familiar.mean()))
        self.findings.follow(self._served)
        self.status = self.findings.status

    async def reserve(self, result: CheckResult, cost_usd: float) -> bool:
        result.paid_from = stored.allowance_of(self._sharing_cap, result.time)
        terms = result.paid_from, cost_usd, self._cap_usd
        if granted := await self._store.write(lambda connection: stored.reserve(connection, *terms)):
            self._reserved_usd.append(cost_usd)
            self._usual_reservation_usd = statistics.median(self._reserved_usd)
        return granted

    async def sync(self) -> None:
        """If the store is down, results wait for the next time, and the last findings stand."""
        async with self._in_turn:
            self.results.extend(_LEFT_OVER.get(self._store, {}).pop(self.evidence, ()))
            requests, results = list(self.requests), list(islice(self.results, _RESULTS_AT_ONCE))
            self.requests.clear()  # they only give shares, so losing some is better than counting them twice
            with suppress(StoreError):
                if requests or results or not self._has_written:
                    self._note(*await self._store.write(lambda held: self._write(held, requests, results)))
                    self._has_written = True
                else:
                    self._note(*await self._store.read(self._read))
                for _ in results:
                    self.results.popleft()
                if time.monotonic() >= self._feedback_due:
                    self._feedback_due = time.monotonic() + _FEEDBACK_EVERY_S
                    self.reliability_by_feedback = await self._store.read(
                        lambda connection: stored.reliability_by_feedback(connection, self.evidence)
                    )

    def close(self) -> None:
        _LEFT_OVER.setdefault(self._store, {}).setdefault(self.evidence, []).extend(self.results)

    def _read(self, connection: Connection) -> tuple[MonitorState, LabelSpend]:
        state = read_state(connection, self.evidence) or copy.deepcopy(self._blank)
        return state, stored.read_spending(connection, self._sharing_cap, time.time())

    def _write(
        self, connection: Connection, requests: list[RoutedRequest], results: list[CheckResult]
    ) -> tuple[MonitorState, LabelSpend]:
        now = time.time()
        with changing(connection, self.evidence, self._route, self._blank, now) as state:
            state.findings.follow(self._served)
            new = [each for each in results if stored.add_check(connection, each)]
            state.take_in(requests, new, now)
        return state, stored.read_spending(connection, self._sharing_cap, now)

    def _note(self, state: MonitorState, spending: LabelSpend) -> None:
        (self.findings, self.learning), self.spending = state, spending
        self._last_read[self.evidence] = state
        self.findings.follow(self._served)
        before, status = self.status, self.findings.status
        self.status = status
        if status.is_broken != before.is_broken:
            event = "promise_broken" if status.is_broken else "promise_restored"
            log(event, route=self._route, checks=status.checks, loss_so_far=status.loss)
        if status.unfamiliar_has_risen and not before.unfamiliar_has_risen:
            log("unfamiliar_rise", route=self._route, share=round(status.recent_unfamiliar, 3))


def _evidence_key(route: Route, settings: Learn | SpotChecks) -> str:
    """Of the route, its models and its judge. A probe, a price or an address changes no answer's quality."""
    models = {
        each.name: _digest([each.model, each.params, each.samples and each.samples.model_dump()])
        for each in route.config.backends
    }
    judge = settings.judge and (settings.judge.model, settings.judge.params)
    # Labels and learned heads go by the backends' names.
    pool = models if isinstance(settings, Learn) else sorted(set(models.values()))
    return _digest([route.name, pool, models[route.reference.name], judge])


def _released_evidence_key(route: Route, settings: Learn | SpotChecks) -> str:
    """The name under which version 0.1.0 stored the same findings, so that an upgrade ends no retreat."""
    config, fields = route.config, {"name", "base_url", "model", "head", "price", "params", "samples"}
    backends = [each.model_dump(mode="json", include=fields) for each in config.backends]
    judge = settings.judge and (settings.judge.model, settings.judge.params)
    rest = config.model_dump(mode="json", include={"reference", "policy"}, exclude_defaults=True)
    rest |= {"verify": True} if config.verify else {}
    return _digest([route.router.probe.version, backends, judge, rest])


def _digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]
