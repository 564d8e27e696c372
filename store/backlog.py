"""Rows that wait to be written. The event loop adds to the end, and the writer takes from the start."""

import threading
from collections import deque
from itertools import islice

_BATCH_ROWS = 2000
_OVERHEAD_BYTES = 56  # Python's own, for each row
MAX_ROW_BYTES = _BATCH_BYTES = 4 * 2**20


class Backlog:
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
