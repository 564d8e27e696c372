"""Get one backend's answers: from the journal if they are kept, else by a paced, budgeted, retried call."""

import asyncio
import time
from itertools import count

import stamina

from proberoute.backends.apis import CHAT
from proberoute.backends.attempt import Attempt
from proberoute.backends.backend import Backend
from proberoute.backends.request import ModelRequest
from proberoute.lab.collect.budget import NoAnswer, RunBudget
from proberoute.lab.collect.journal import Call, Journal, KeptAnswer
from proberoute.lab.collect.pacing import Pace
from proberoute.lab.collect.replies import answer_of, describe_failure, retry_after_s
from proberoute.router.config import BackendConfig

ATTEMPTS = 5
STOP_RETRYING_AFTER = 10  # calls in a row that failed on every attempt
GIVE_UP_AFTER = 1000
RATE_LIMIT_PATIENCE_S = 120  # a longer wait is a spent quota, better sat out between runs
_HOPELESS = (401, 402, 404)  # a wrong key, no credit, a wrong model or URL


class _MayPass(NoAnswer):
    pass


class Caller:
    def __init__(self, backend: BackendConfig, journal: Journal, budget: RunBudget, pace: Pace) -> None:
        self.client = Backend(backend).hosting(backend.model)
        self.given_up: str | None = None  # why no more calls go to this backend
        self.price = backend.resolved_price()
        self._journal, self._budget, self._pace = journal, budget, pace
        self._under_way: dict[bytes, asyncio.Task[KeptAnswer]] = {}
        self._calls = count()
        self._failures_in_a_row = 0
        self._limited_since: float | None = None

    async def answer(self, call: Call) -> KeptAnswer:
        """Raises NoAnswer. Equal calls share one answer."""
        if kept := self._journal.get(call):
            return kept
        self._check()
        if call.key not in self._under_way:
            task = self._under_way[call.key] = asyncio.create_task(self._call_with_retries(call))
            task.add_done_callback(lambda _: self._under_way.pop(call.key))
        return await self._under_way[call.key]

    async def _call_with_retries(self, call: Call) -> KeptAnswer:
        retries = stamina.retry_context(self._worth_retrying, ATTEMPTS, timeout=None, wait_initial=0.5)
        turns = count(next(self._calls))  # calls take the deployments in turn, and a retry takes the next
        try:
            async for attempt in retries:
                with attempt:
                    while (answer := await self._call(call, next(turns))) is None:
                        pass
        except _MayPass as failure:
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= GIVE_UP_AFTER:
                self.given_up = str(failure)
            raise
        self._failures_in_a_row = 0
        assert answer
        return answer

    def _worth_retrying(self, error: BaseException) -> bool:
        return isinstance(error, _MayPass) and self._failures_in_a_row < STOP_RETRYING_AFTER

    async def _call(self, call: Call, turn: int) -> KeptAnswer | None:
        """None when the backend asks us to slow down, which uses up no attempt."""
        async with self._pace.turn(self._check) as started:
            expected_usd = self._budget.expected_usage(call).cost_usd(self.price)
            async with self._budget.reserve(expected_usd):
                # The body is already as this backend wants it, since the journal knows a call by its body.
                place = self.client.deployments[turn % len(self.client.deployments)]
                request = ModelRequest(CHAT, call.body | {"model": place.config.model})
                attempt = Attempt(request, self.client, place)
                await attempt.complete()
                if answer := answer_of(attempt):
                    self._budget.pay_for(call, answer)
                    self._pace.answered()
                    self._limited_since = None
                    return answer
                if attempt.fault and not attempt.headers:
                    if not attempt.fault.is_billed:
                        raise _MayPass("cannot connect")
                    self._budget.pay_for_lost_call(expected_usd)
                    raise _MayPass(f"no reply ({attempt.fault.code})")
                self._handle_failure(attempt, started)
                return None

    def _handle_failure(self, attempt: Attempt, started: float) -> None:
        """Returns only for a rate limit that is worth waiting out."""
        status, reason, wait_s = attempt.status, describe_failure(attempt), retry_after_s(attempt.headers)
        error = attempt.fault.as_body("") if attempt.fault else b""
        if status == 429 and b"Request too large" in error:
            raise NoAnswer(reason)  # one prompt is over the whole limit of tokens a minute: no wait helps
        if status == 429 or wait_s:
            self._limited_since = self._limited_since or started
            waited_s = time.monotonic() - self._limited_since + (wait_s or 0)
            if waited_s > RATE_LIMIT_PATIENCE_S or b"insufficient_quota" in error:
                self.given_up = reason
                raise NoAnswer(reason)
            self._pace.refused(started, 1 if wait_s is None else max(wait_s, 0.05))
            if status == 429:
                return
        if status in _HOPELESS:
            self.given_up = reason
        if status < 300:
            raise _MayPass(f"not a finished chat completion ({reason})")
        raise (_MayPass if status >= 500 or status in (408, 409) else NoAnswer)(reason)

    def _check(self) -> None:
        self._budget.check()
        if self.given_up:
            raise NoAnswer(self.given_up)
