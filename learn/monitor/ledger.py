"""One worker's share of the findings and of the daily cap, kept in step with the store."""

import asyncio
import hashlib
import statistics
import time
from collections import deque
from contextlib import suppress
from itertools import islice

import orjson
from sqlalchemy import Connection

from proberoute.engine.logs import log
from proberoute.engine.route import Route
from proberoute.router.config import AUTO, RouterConfig, SpotChecks
from proberoute.router.router import Router
from proberoute.router.watching import Findings, Status, paced_probability
from proberoute.store import spot_checks as stored
from proberoute.store.database import StoreError
from proberoute.store.retention import DAY_S
from proberoute.store.spot_checks import Spending, SpotCheck
from proberoute.store.store import Store

_WAITING, _CHECKS_AT_ONCE = 50_000, 1000  # the first: requests, or checks, kept while the store is down
_FEEDBACK_EVERY_S = 60


def evidence_key(config: RouterConfig, settings: SpotChecks, router: Router) -> str:
    """Names what the findings are about. A price or an address says nothing of an answer's quality."""
    models = sorted(
        orjson.dumps([each.model, head, each.params, each.samples and each.samples.model_dump()]).decode()
        for each, head in zip(config.backends, router.heads, strict=True)
    )
    judge = settings.judge and (settings.judge.model, settings.judge.params)
    policy = config.loss_limit or config.policy.model_dump()
    return _digest([router.probe.version, sorted(set(models)), judge, policy])


def _released_evidence_key(config: RouterConfig, settings: SpotChecks, router: Router) -> str:
    """The name under which version 0.1.0 stored the same findings, so that an upgrade ends no retreat."""
    fields = {"name", "base_url", "model", "head", "price", "params", "samples"}
    backends = [each.model_dump(mode="json", include=fields) for each in config.backends]
    judge = settings.judge and (settings.judge.model, settings.judge.params)
    rest = config.model_dump(mode="json", include={"reference", "policy"}, exclude_defaults=True)
    return _digest(
        [router.probe.version, backends, judge, rest | ({"verify": True} if config.verify else {})]
    )


def _digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


def hours_to_midnight() -> float:
    return (DAY_S - time.time() % DAY_S) / 3600


class Ledger:
    def __init__(self, route: Route, settings: SpotChecks, store: Store) -> None:
        """Blocks to read the findings so far, so that a retreat holds from the first request."""
        config, router = route.config, route.router
        self._route, self._settings, self._store = route.name, settings, store
        self.evidence = evidence_key(config, settings, router) + (
            "" if route.name == AUTO else f" {route.name}"
        )
        usual_unfamiliar = 1 - float(router.probe.held_out.familiar.mean())
        self._blank = Findings(limit=config.loss_limit, usual_unfamiliar=usual_unfamiliar)
        self.routed: deque[tuple[bool, bool]] = deque(maxlen=_WAITING)
        self._checks: deque[SpotCheck] = deque(maxlen=_WAITING)
        self.status, self.spending = store.last_status.get(self.evidence, self._blank.status), Spending(0, 0)
        self.reliability_by_feedback: float | None = None
        self._reserved_usd: deque[float] = deque(maxlen=20)
        self._usual_reservation_usd = 0.0  # so much must be left for a check to start
        self._feedback_due = 0.0
        self._in_turn = asyncio.Lock()
        with suppress(StoreError), store.database.transaction() as connection:
            released = stored.read_findings(connection, _released_evidence_key(config, settings, router))
            self._blank = released if released and route.name == AUTO else self._blank
            self._note(*self._exchange(connection, [], []))

    @property
    def probability(self) -> float:
        left_usd = self._settings.daily_cap_usd - self.spending.today_usd - self._usual_reservation_usd
        return paced_probability(
            self._settings.rate, left_usd, self.spending.hourly_demand_usd, hours_to_midnight()
        )

    async def reserve(self, now: float, cost_usd: float) -> bool:
        cap_usd = self._settings.daily_cap_usd
        if granted := await self._store.write(
            lambda held: stored.reserve(held, now, cost_usd, cap_usd, self._route)
        ):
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
                run = self._store.write if routed or checks else self._store.read
                self._note(*await run(lambda connection: self._exchange(connection, routed, checks)))
                for _ in checks:
                    self._checks.popleft()
                if time.monotonic() >= self._feedback_due:
                    self._feedback_due = time.monotonic() + _FEEDBACK_EVERY_S
                    self.reliability_by_feedback = await self._store.read(
                        lambda connection: stored.reliability_by_feedback(connection, self.evidence)
                    )

    def _exchange(
        self, connection: Connection, routed: list[tuple[bool, bool]], checks: list[SpotCheck]
    ) -> tuple[Status, Spending]:
        now = time.time()
        if routed or checks:
            findings = stored.add_findings(connection, self.evidence, self._blank, routed, checks, now)
        else:
            findings = stored.read_findings(connection, self.evidence) or self._blank
        return findings.status, stored.read_spending(connection, now, self._route)

    def _note(self, status: Status, spending: Spending) -> None:
        before, self.status, self.spending = self.status, status, spending
        self._store.last_status[self.evidence] = status
        if status.is_broken != before.is_broken:
            event = "promise_broken" if status.is_broken else "promise_restored"
            log(event, evidence=self.evidence, checks=status.checks, loss_so_far=status.loss)
        if status.unfamiliar_has_risen and not before.unfamiliar_has_risen:
            log("unfamiliar_rise", share=round(status.recent_unfamiliar, 3))
