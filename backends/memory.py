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


async def work_on(size_bytes: int, work: Callable[[], Result]) -> Result:
    """Work on a large body would hold up other requests, and takes more memory for a moment. So it is done
    in a thread, one body at a time."""
    return await asyncio.wrap_future(_LARGE_BODIES.submit(work)) if size_bytes > LARGE_BYTES else work()


def most_values(data: bytes) -> int:
    """A high count of the values in some JSON, since it takes the marks inside strings too."""
    return data.count(b",") + data.count(b"{") + data.count(b"[")


def character_bytes(data: bytes) -> int:
    """One emoji makes Python keep four bytes for every character of its string."""
    return 1 if data.isascii() and b"\\u" not in data else 4


def parsed_bytes(size_bytes: int, values: int, bytes_a_character: int) -> int:
    """About the memory that JSON takes once it is parsed, beside its own bytes."""
    return bytes_a_character * size_bytes + _BYTES_A_VALUE * values


def weight_of(data: bytes) -> int:
    return parsed_bytes(len(data), most_values(data), character_bytes(data))
