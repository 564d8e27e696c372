"""Get one backend's answers: from the journal if they are kept, else by a paced, budgeted, retried call."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from itertools import count
from statistics import fmean
from typing import Any

from proberoute.backends.apis import CHAT
from proberoute.backends.attempt import Attempt
from proberoute.backends.backend import Backend
from proberoute.backends.errors import Headers
from proberoute.backends.request import ModelRequest
from proberoute.lab.collect.journal import KeptAnswer, PlannedCall
from proberoute.lab.collect.spending import NoAnswer, Spending
from proberoute.router.config import BackendConfig

ATTEMPTS = 5
FIRST_RETRY_S = 0.5  # it doubles with each attempt, and jitter adds up to twice this
STOP_RETRYING_AFTER = 10  # calls in a row that failed on every attempt
GIVE_UP_AFTER = 1000
RATE_LIMIT_PATIENCE_S = 120  # a longer wait is a spent quota, better sat out between runs
STAY_SLOW_S = 5
LONGEST_NAP_S = 0.25  # between looks at whether the run has stopped
_HOPELESS = (401, 402, 404)  # a wrong key, no credit, a wrong model or URL


class Pace:
    """As in TCP, a refusal halves the calls allowed in flight, and each round of answers adds one back."""

    def __init__(self, concurrency: int, requests_per_minute: float | None) -> None:
        self._concurrency = concurrency
        self._allowed = float(concurrency)
        self._interval_s = 60 / requests_per_minute if requests_per_minute else 0
        self._in_flight = 0
        self._next_start = self._slowed_at = 0.0
        self._line = asyncio.Lock()
        self._landed = asyncio.Event()

    @asynccontextmanager
    async def turn(self, check: Callable[[], None]) -> AsyncIterator[float]:
        """Wait for a call's turn, and yield when it began. `check` raises if it is no longer wanted."""
        async with self._line:
            while True:
                check()
                if self._in_flight >= int(self._allowed):
                    self._landed.clear()
                    await self._landed.wait()
                elif (wait_s := self._next_start - time.monotonic()) > 0:
                    await asyncio.sleep(min(wait_s, LONGEST_NAP_S))
                else:
                    break
            started = time.monotonic()
            self._next_start = started + self._interval_s
            self._in_flight += 1
        try:
            yield started
        finally:
            self._in_flight -= 1
            self._landed.set()

    def answered(self) -> None:
        if time.monotonic() > self._slowed_at + STAY_SLOW_S:
            self._allowed = min(self._concurrency, self._allowed + 1 / self._allowed)

    def refused(self, started: float, wait_s: float) -> None:
        """Every call waits, not only the refused one."""
        now = time.monotonic()
        self._next_start = max(self._next_start, now + wait_s)
        if started > self._slowed_at:  # one burst of refusals halves once
            self._allowed, self._slowed_at = max(1, self._allowed / 2), now


class _PassingFault(NoAnswer):
    """Another attempt may succeed."""


class Caller:
    def __init__(self, backend: BackendConfig, spending: Spending, pace: Pace) -> None:
        self.backend = Backend(backend).hosting(backend.model)
        self.price = backend.resolved_price()
        self._spending, self._pace = spending, pace
        self._under_way: dict[bytes, asyncio.Task[KeptAnswer]] = {}
        self._calls = count()
        self._failures_in_a_row = 0
        self._limited_since: float | None = None
        self._given_up: str | None = None  # why no more calls go to this backend

    async def answer(self, call: PlannedCall) -> KeptAnswer:
        """Raises NoAnswer. Equal calls share one answer."""
        if kept := self._spending.journal.get(call):
            return kept
        self._check()
        if call.key not in self._under_way:
            task = self._under_way[call.key] = asyncio.create_task(self._call_with_retries(call))
            task.add_done_callback(lambda _: self._under_way.pop(call.key))
        return await self._under_way[call.key]

    async def _call_with_retries(self, call: PlannedCall) -> KeptAnswer:
        turns = count(next(self._calls))  # calls take the deployments in turn, and a retry takes the next
        failures = 0
        while True:
            try:
                if answer := await self._call(call, next(turns)):
                    self._failures_in_a_row = 0
                    return answer
            except _PassingFault as fault:
                failures += 1
                if failures >= ATTEMPTS or self._failures_in_a_row >= STOP_RETRYING_AFTER:
                    self._failures_in_a_row += 1
                    if self._failures_in_a_row >= GIVE_UP_AFTER:
                        self._give_up(str(fault))
                    raise
                await asyncio.sleep(FIRST_RETRY_S * (2 ** (failures - 1) + 2 * random.random()))

    async def _call(self, call: PlannedCall, turn: int) -> KeptAnswer | None:
        """None when the backend asks us to slow down, which uses up no attempt."""
        async with self._pace.turn(self._check) as started:
            expected_usd = self._spending.expected_usage(call).cost_usd(self.price)
            async with self._spending.reserve(expected_usd):
                # The body is already as this backend wants it, since the journal knows a call by its body.
                place = self.backend.deployments[turn % len(self.backend.deployments)]
                request = ModelRequest(CHAT, call.body | {"model": place.config.model})
                attempt = Attempt(request, self.backend, place)
                await attempt.complete()
                if answer := _answer_of(attempt):
                    self._spending.pay_for(call, answer)
                    self._pace.answered()
                    self._limited_since = None
                    return answer
                if attempt.fault and not attempt.headers:
                    if not attempt.fault.is_billed:
                        raise _PassingFault("cannot connect")
                    self._spending.pay_for_lost_call(expected_usd)
                    raise _PassingFault(f"no reply ({attempt.fault.code})")
                self._handle_refusal(attempt, started)
                return None

    def _handle_refusal(self, attempt: Attempt, started: float) -> None:
        """Returns only for a rate limit that is worth waiting out."""
        status, wait_s = attempt.status, retry_after_s(attempt.headers)
        message = str(attempt.fault.as_object().get("message")) if attempt.fault else "it holds no answer"
        reason = f"HTTP {status}: {''.join(filter(str.isprintable, message[:160]))}"  # no terminal escapes
        error = attempt.fault.as_body("") if attempt.fault else b""
        if status == 429 and b"Request too large" in error:
            raise NoAnswer(reason)  # one prompt is over the whole limit of tokens a minute: no wait helps
        if status == 429 or wait_s:
            self._limited_since = self._limited_since or started
            waited_s = time.monotonic() - self._limited_since + (wait_s or 0)
            if waited_s > RATE_LIMIT_PATIENCE_S or b"insufficient_quota" in error:
                self._give_up(reason)
                raise NoAnswer(reason)
            self._pace.refused(started, 1 if wait_s is None else max(wait_s, 0.05))
            if status == 429:
                return
        if status in _HOPELESS:
            self._give_up(reason)
        if status < 300:
            raise _PassingFault(f"not a finished chat completion ({reason})")
        raise (_PassingFault if status >= 500 or status in (408, 409) else NoAnswer)(reason)

    def _give_up(self, reason: str) -> None:
        if not self._given_up:
            note = f"{self.backend.name} gets no more calls in this run: {reason}"
            self._spending.console.print(note, style="yellow")
        self._given_up = reason

    def _check(self) -> None:
        self._spending.check()
        if self._given_up:
            raise NoAnswer(self._given_up)


def _answer_of(attempt: Attempt) -> KeptAnswer | None:
    """None unless this is a finished completion."""
    if attempt.fault or not attempt.reading.finishes or (text := attempt.answer.text) is None:
        return None
    receipt, reading = attempt.receipt(), attempt.reading
    billed = receipt.usage.input_tokens, receipt.usage.output_tokens, receipt.cost_usd or 0
    mean_logprob = fmean(reading.logprobs) if reading.logprobs else None
    return KeptAnswer(text, reading.cut_off, *billed, _first_token(attempt.reply), mean_logprob)


def _first_token(reply: dict[str, Any]) -> dict[str, float]:
    with suppress(ValueError, LookupError, TypeError):
        likeliest = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return {str(each["token"]): min(float(each["logprob"]), 0) for each in likeliest}
    return {}


def retry_after_s(reply_headers: Headers) -> float | None:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in reply_headers}
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
