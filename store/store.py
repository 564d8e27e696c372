"""The store as the event loop sees it. Nothing here blocks, and no wait is without a limit."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sqlalchemy import Connection, select

from proberoute.router.config import RouterConfig
from proberoute.store.database import TIMEOUT_S, Database, StoreError
from proberoute.store.schema import pins
from proberoute.store.writer import Listener, Writer

Result = TypeVar("Result")

PATIENCE_S = 10  # after which a silent connection is given up for a new one
_READ_S, _WRITE_S = 2, TIMEOUT_S + 2
_SKIP_READS_S = 2  # after one timed out, so that a frozen database does not slow every request


class Store:
    def __init__(self, config: RouterConfig, listener: Listener) -> None:
        self.database = Database(config.store, PATIENCE_S)
        self.writer = Writer(self.database, config, listener)
        self.spend, self.leases = self.writer.spend, self.writer.leases
        # Apart, because a locked database still answers reads.
        self._readers = ThreadPoolExecutor(4, "store-read")
        self._writers = ThreadPoolExecutor(4, "store-write")
        self._reporter = ThreadPoolExecutor(1, "store-report")
        self._read_again_at = 0.0

    async def write(
        self, work: Callable[[Connection], Result], then: Callable[[Result], None] | None = None
    ) -> Result:
        """Returns once the work is committed. `then` follows the commit, even one that came too late."""
        return await self._in_thread(self._writers, work, _WRITE_S, then)

    async def read(self, work: Callable[[Connection], Result]) -> Result:
        if (started := time.monotonic()) < self._read_again_at:
            raise self._too_slow()
        try:
            return await self._in_thread(self._readers, work, _READ_S)
        except StoreError:
            if time.monotonic() - started > _READ_S / 2:
                self._read_again_at = time.monotonic() + _SKIP_READS_S
            raise

    async def report(self, work: Callable[[Connection], Result]) -> Result:
        """For long reads. They take turns on a thread of their own, so no request ever waits behind one."""
        return await self._in_thread(self._reporter, work, PATIENCE_S)

    async def wait_for(
        self,
        work: Callable[[Connection], Result],
        patience_s: float,
        is_there: Callable[[Result], bool] = bool,
    ) -> Result:
        """Read until the rows are there: they may still be in a backlog, here or at another replica."""
        deadline, pause_s = time.monotonic() + patience_s, 0.01
        while True:
            is_last = time.monotonic() >= deadline
            if is_there(found := await self.read(work)) or is_last:
                return found
            self.writer.hurry()
            await asyncio.sleep(min(pause_s, deadline - time.monotonic()))
            pause_s = min(2 * pause_s, 0.2)

    def add_pin(self, key: str, origin: str) -> None:
        self.writer.add(pins, {"key": key, "origin": origin, "time": self.database.clock.latest()})
        self.writer.hurry()  # the conversation's next turn may be on its way to another replica

    async def find_pins(self, keys: Sequence[str], patience_s: float) -> dict[str, str]:
        query = select(pins.c.key, pins.c.origin).where(pins.c.key.in_(keys))
        return dict(await self.wait_for(lambda connection: connection.execute(query).all(), patience_s))

    def close(self) -> None:
        """Writes what is waiting, so it blocks."""
        self.writer.close()
        for threads in (self._readers, self._writers, self._reporter):
            threads.shutdown(wait=False, cancel_futures=True)
        self.database.close()

    async def _in_thread(
        self,
        threads: ThreadPoolExecutor,
        work: Callable[[Connection], Result],
        limit_s: float,
        then: Callable[[Result], None] | None = None,
    ) -> Result:
        def run() -> Result:
            with self.database.transaction() as connection:
                result = work(connection)
            if then:
                then(result)
            return result

        try:
            return await asyncio.wait_for(asyncio.wrap_future(threads.submit(run)), limit_s)
        except TimeoutError:
            raise self._too_slow() from None

    def _too_slow(self) -> StoreError:
        return StoreError(f"the store at {self.database.name} does not answer")
