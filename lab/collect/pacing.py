"""Stay within a backend's rate limit, whether or not the user knows it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

STAY_SLOW_S = 5
LONGEST_NAP_S = 0.25  # between looks at whether the run has stopped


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
