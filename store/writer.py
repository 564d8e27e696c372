"""One thread does the writing, in batches. Requests only add to its backlogs, so they never wait for it."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, Protocol

import orjson
from sqlalchemy import Connection, Table

from proberoute.router.config import RouterConfig
from proberoute.router.store_config import StoreConfig
from proberoute.store import batches
from proberoute.store.clock import DAY_S
from proberoute.store.database import TIMEOUT_S, Database, RejectedRowsError, StoreError
from proberoute.store.leases import Leases
from proberoute.store.records import Record, add_records
from proberoute.store.retention import Retention
from proberoute.store.schema import captures, pins, requests
from proberoute.store.spend import Spend

Batch = dict[Table, list[bytes]]

FLUSH_S = 0.5
_SHORTEST_PAUSE_S = 0.01
_ROOM_POLL_S = 0.05  # while a request waits for another process to free some of a cap
LAST_WRITE_S = 10  # how long a shutdown waits for the store
_SWEEP_S = 60
_BATCH_ROWS = 2000
MAX_ROW_BYTES = _BATCH_BYTES = 4 * 2**20
_OVERHEAD_BYTES = 56  # Python's own, for each row
_BACKLOG_BYTES = {requests: 50 * 10**6, captures: 20 * 10**6, pins: 30 * 10**6}


class Listener(Protocol):
    """Hears from the writer's thread."""

    def scored(self, record: Record) -> None: ...
    def dropped(self, table: str, rows: int, cause: str | None = None) -> None: ...
    def changed(self, problem: str | None) -> None: ...


class Backlog:
    """Rows that wait. The event loop adds to the end, and the writer takes from the start."""

    def __init__(self, max_bytes: int) -> None:
        self._rows: deque[bytes] = deque()
        self._room = max_bytes
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, row: bytes) -> bool:
        """False if there is no room for it."""
        with self._lock:
            if fits := len(row) <= min(self._room - _OVERHEAD_BYTES, MAX_ROW_BYTES):
                self._rows.append(bytes(memoryview(row)))  # a copy, without the spare room that orjson leaves
                self._room -= len(row) + _OVERHEAD_BYTES
        return fits

    def first_batch(self) -> list[bytes]:
        """The rows stay here until `remove`, in case they cannot be written."""
        batch, size = [], 0
        with self._lock:
            for row in islice(self._rows, _BATCH_ROWS):
                if (size := size + len(row)) > _BATCH_BYTES:
                    break
                batch.append(row)
        return batch

    def remove(self, batch: list[bytes]) -> None:
        with self._lock:
            self._room += sum(len(self._rows.popleft()) + _OVERHEAD_BYTES for _ in batch)


class Writer:
    def __init__(self, database: Database, config: RouterConfig, listener: Listener) -> None:
        """Opens the store and reads the spend so far. If that fails, it keeps trying."""
        self.config = config  # a reload replaces it
        self.spend = Spend()
        self.leases = Leases(self.spend, self.hurry)
        self.problem: str | None = None
        self._database, self._listener, self._retention = database, listener, Retention(database)
        self._backlogs = {table: Backlog(size) for table, size in _BACKLOG_BYTES.items()}
        self._swept_at = self._finished_at = time.monotonic()  # no sweep at once: the clock may be wrong
        self._first_capture_days = config.capture.keep_days
        self._noted: StoreConfig | None = None
        self._wanted, self._closing = threading.Event(), threading.Event()
        with self._noting_problems():
            self.read_spend()
            self._follow_config()
        self._thread = threading.Thread(target=self._run, name="store", daemon=True)
        self._thread.start()

    @property
    def waiting_rows(self) -> int:
        return sum(map(len, self._backlogs.values()))

    @property
    def is_up(self) -> bool:
        """A database that has frozen reports no problem."""
        return self.problem is None and time.monotonic() - self._finished_at < 5 * TIMEOUT_S

    def add(self, table: Table, row: dict[str, Any]) -> None:
        """A row over MAX_ROW_BYTES, which only a capture can be, is left out by design."""
        if table is captures:
            days = min(self.config.capture.keep_days, self.config.store.keep_days)
            row = row | {"expires": self._database.clock.latest() + days * DAY_S}
        spelled = orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY)
        if len(spelled) <= MAX_ROW_BYTES and not self._backlogs[table].add(spelled):
            self._listener.dropped(table.name, 1)

    def hurry(self) -> None:
        self._wanted.set()

    def read_spend(self) -> None:
        with self._database.transaction() as connection:
            self.spend.read_others(connection)

    def close(self) -> None:
        if not self._closing.is_set():
            self._give_up_at = time.monotonic() + LAST_WRITE_S
            self.leases.follow(())
            self._closing.set()
            self.hurry()
            self._thread.join(LAST_WRITE_S)
            for table, backlog in self._backlogs.items():
                if backlog:
                    self._listener.dropped(table.name, len(backlog), "the store was down at shutdown")

    def _run(self) -> None:
        while not self._closing.wait(FLUSH_S if self.problem else _SHORTEST_PAUSE_S):
            self._wanted.wait(_ROOM_POLL_S if self.leases.is_waited_for else FLUSH_S)
            self._wanted.clear()
            with self._noting_problems():
                try:
                    if self._write_batch():
                        self.hurry()
                finally:  # a store that is locked or full can be read, and deleting may be what it needs
                    if self.problem:
                        self.read_spend()
                    self._sweep()
        self._write_the_rest()

    def _write_the_rest(self) -> None:
        while (self.waiting_rows or not self.leases.is_settled) and time.monotonic() < self._give_up_at:
            with self._noting_problems():
                self._write_batch()
            if self.problem:
                time.sleep(FLUSH_S)

    def _write_batch(self) -> bool:
        """Returns whether rows were left behind."""
        batch = {table: backlog.first_batch() for table, backlog in self._backlogs.items()}
        is_behind = any(len(self._backlogs[table]) > len(rows) for table, rows in batch.items())
        self._follow_config()
        self.leases.renew(self._database)  # first, so that a record is never stored without its spend
        self._commit(batch)
        for table, rows in batch.items():
            self._backlogs[table].remove(rows)
        return is_behind

    def _follow_config(self) -> None:
        store = self._database.config = self.config.store
        if store is not self._noted and self._database.file:
            with suppress(OSError):  # then the store fails too, and says why
                store.note_use_of(self._database.file)
                self._noted = store

    def _commit(self, batch: Batch) -> None:
        """Safe to repeat. A row that the database refuses is found by halving, and lost alone."""
        if not (batch := {table: rows for table, rows in batch.items() if rows}):
            return
        try:
            with self._database.transaction() as connection:
                scored = _insert(connection, batch)
        except RejectedRowsError as error:
            for table, rows in batch.items():
                if len(batch) == len(rows) == 1:
                    self._listener.dropped(table.name, 1, str(error))
                else:
                    self._commit({table: rows[: len(rows) // 2]})
                    self._commit({table: rows[len(rows) // 2 :]})
        else:
            for record in scored:
                self._listener.scored(record)

    def _sweep(self) -> None:
        capture, now = self.config.capture, time.monotonic()
        if now - self._swept_at < min(_SWEEP_S, min(self.config.store.keep_days, capture.keep_days) * DAY_S):
            return
        # Whoever lowers `capture.keep_days` on a running gateway wants users' text gone, the older too.
        is_lowered = "keep_days" in capture.model_fields_set and capture.keep_days < self._first_capture_days
        # What is left waits for the next batch, so that other processes get the lock meanwhile.
        if not self._retention.sweep(capture.keep_days if is_lowered else None):
            self._swept_at = now

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        problem = None
        try:
            yield
        except Exception as error:  # the thread must outlive even a bug
            problem = str(error) if isinstance(error, StoreError) else type(error).__name__
        if (problem is None) != (self.problem is None):
            self._listener.changed(problem)
        self.problem, self._finished_at = problem, time.monotonic()


def _insert(connection: Connection, batch: Batch) -> list[Record]:
    """Returns the records whose score had come before them."""
    scored = add_records(connection, batch[requests]) if requests in batch else []
    if captures in batch:
        batches.insert(connection, captures, batch[captures])
    if pins in batch:
        # PostgreSQL refuses to change a row twice. The order keeps two replicas from a deadlock.
        newest = {orjson.loads(row)["key"]: row for row in batch[pins]}
        batches.insert(connection, pins, map(newest.__getitem__, sorted(newest)), replace=True)
    return scored
