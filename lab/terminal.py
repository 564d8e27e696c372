"""Printing for the offline commands: plain text, tables of figures, and progress bars."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.table import Column, Table

from proberoute.learn.progress import Progress


def plain_console(stderr: bool = False) -> Console:
    """It takes no markup from a model's name or a backend's error, and breaks no line."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def figures_table(name: str, *figures: str) -> Table:
    columns = (Column(heading, justify="right") for heading in figures)
    return Table(Column(name, overflow="fold", no_wrap=False), *columns, box=None, pad_edge=False)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    bars = progress.Progress(console=Console(stderr=True))
    tasks: dict[str, progress.TaskID] = {}

    def show(what: str, done: int, total: int) -> None:
        if what not in tasks:
            bars.start()  # only now, so that work which is all cached prints nothing
            tasks[what] = bars.add_task(what)
        bars.update(tasks[what], completed=done, total=total)

    try:
        yield show
    finally:
        if tasks:
            bars.stop()
