"""Fitting prints nothing. It tells its caller how far it has come."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Progress = Callable[[str, int, int], None]  # what is being done, the parts finished, and the parts in all
_Item = TypeVar("_Item")


def quiet(what: str, done: int, total: int) -> None:
    """The progress of a caller that shows none."""


def counted(items: Iterable[_Item], what: str, total: int, progress: Progress) -> Iterator[_Item]:
    if total:
        progress(what, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(what, done, total)
