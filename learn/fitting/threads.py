"""Spread independent fits over the cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_info, threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(fit: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """One thread each. Within a fit, numpy's and scipy's own threads would spin against each other."""
    threads = max((library["num_threads"] for library in threadpool_info()), default=1)
    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        yield from pool.map(fit, items)
