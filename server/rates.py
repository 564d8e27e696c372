"""Rate limits: a bucket for each client, which holds one minute's requests and refills evenly.

A bucket is one number, the time at which it will be full again. So workers can share it through a small
file, where the usual libraries need a server, or keep a row for each request.
"""

import os
import struct
import sys
from pathlib import Path
from time import monotonic

if sys.platform != "win32":
    import fcntl

_TIME = struct.Struct("d")
_NAME_BYTES = 64


class Rates:
    """Of one process."""

    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}

    def take(self, client: str, per_minute: int) -> float:
        """Count a request and return 0, or return the seconds until there is room for one."""
        self._full_at[client], wait_s = _take(self._full_at.get(client, 0), per_minute)
        return wait_s


class SharedRates(Rates):
    """Of all workers. The file holds each client's digest and time. A worker that dies frees its lock."""

    def __init__(self, file: Path) -> None:
        self._file = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
        self._offsets: dict[str, int] = {}

    def take(self, client: str, per_minute: int) -> float:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            offset = self._offsets.get(client) or self._find(client)
            full_at, wait_s = _take(_TIME.unpack(os.pread(self._file, _TIME.size, offset))[0], per_minute)
            os.pwrite(self._file, _TIME.pack(full_at), offset)
            return wait_s
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _find(self, client: str) -> int:
        name, size = client.encode().ljust(_NAME_BYTES), os.fstat(self._file).st_size
        if (start := os.pread(self._file, size, 0).find(name)) < 0:
            os.pwrite(self._file, name + _TIME.pack(0), start := size)
        self._offsets[client] = start + _NAME_BYTES
        return self._offsets[client]


def _take(full_at: float, per_minute: int) -> tuple[float, float]:
    now, step_s = monotonic(), 60 / per_minute
    wait_s = max(full_at - now, 0) - (60 - step_s)
    return (full_at, wait_s) if wait_s > 1e-6 else (max(full_at, now) + step_s, 0)
