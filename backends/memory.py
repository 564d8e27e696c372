"""One bound on the memory that all requests in a process hold: their bodies, and replies not yet sent."""

import asyncio
import ctypes
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from proberoute.backends.errors import HttpError

Result = TypeVar("Result")

LARGE_BYTES = 2**18
TOTAL_BYTES = 800 * 2**20
_KEPT_FOR_SMALL_BYTES = 100 * 2**20  # so that a few large requests cannot shut out all the others
_SMALL_BYTES = 4 * 2**20
_BYTES_A_VALUE = 48
MAX_VALUES = 400_000  # parsing holds up every other request, for about a tenth of a second at this size
_LARGE_BODIES = ThreadPoolExecutor(1, "large-bodies")


class Memory:
    def __init__(self) -> None:
        self.used_bytes = 0


class MemoryShare:
    """What one request holds. All of it is given back when the request ends."""

    def __init__(self, memory: Memory | None = None) -> None:
        self._memory, self._bytes = memory or Memory(), 0

    def take(self, size_bytes: int) -> None:
        is_small = self._bytes + size_bytes <= _SMALL_BYTES
        if self._memory.used_bytes + size_bytes > TOTAL_BYTES - (0 if is_small else _KEPT_FOR_SMALL_BYTES):
            message = "the requests in flight hold all the memory that the gateway allows them; try again"
            raise HttpError(503, "overloaded", message, headers=[(b"retry-after", b"1")])
        self._bytes += size_bytes
        self._memory.used_bytes += size_bytes

    def give_back(self) -> None:
        self._memory.used_bytes -= self._bytes
        self._bytes = 0


def give_large_blocks_back() -> None:
    """glibc learns to keep freed blocks of up to 32 MB for each thread, which doubles what bodies take."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # as malloc.h numbers them
        ctypes.CDLL(None).mallopt(trim_threshold, 32 * 2**20)
        ctypes.CDLL(None).mallopt(mmap_threshold, _SMALL_BYTES)


def give_freed_memory_back() -> None:
    """glibc keeps what is freed below the top of its heap, such as the scraps of building an encoder."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


async def work_on(size_bytes: int, work: Callable[[], Result]) -> Result:
    """Work on a large body would hold up other requests, and takes more memory for a moment. So it is done
    in a thread, one body at a time."""
    return await asyncio.wrap_future(_LARGE_BODIES.submit(work)) if size_bytes > LARGE_BYTES else work()


def weight_of(data: bytes) -> int:
    """About the memory that JSON takes once it is parsed, beside its own bytes."""
    return _character_bytes(data) * len(data) + _BYTES_A_VALUE * _most_values(data)


def weight_of_body(raw: bytes) -> int:
    """The same with a true count of the values, made a piece at a time so that other threads can run."""
    if len(raw) <= LARGE_BYTES:
        return weight_of(raw)
    values, width = 0, 1
    in_string, carried = False, b""
    for start in range(0, len(raw), LARGE_BYTES):
        piece = (carried + raw[start : start + LARGE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" * piece.endswith(b"\\")
        parts = piece.split(b'"')
        values += _most_values(b"".join(parts[in_string::2]))
        in_string ^= len(parts) % 2 == 0
        width = max(width, _character_bytes(piece))
        if values > MAX_VALUES:
            raise HttpError(
                413, "request_too_large", f"the request body holds over {MAX_VALUES:,} JSON values"
            )
    return width * len(raw) + _BYTES_A_VALUE * values


def _most_values(data: bytes) -> int:
    """A high count of the values in some JSON, since it takes the marks inside strings too."""
    return data.count(b",") + data.count(b"{") + data.count(b"[")


def _character_bytes(data: bytes) -> int:
    """One emoji makes Python keep four bytes for every character of its string."""
    return 1 if data.isascii() and b"\\u" not in data else 4
