"""The feature cache and fitting's progress, with bars on the terminal."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from proberoute.learn import features
from proberoute.learn.progress import Progress
from proberoute.probes.answers.descriptor import Answer
from proberoute.probes.encoder import Encoder
from proberoute.probes.prediction import Floats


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


def cached_states(encoder: Encoder, texts: Sequence[str], layers: Sequence[int] | None = None) -> Floats:
    with progress_bars() as show:
        return features.cached_states(encoder, texts, layers, show)


def cached_descriptors(encoder: Encoder, answers: Sequence[Answer]) -> Floats:
    with progress_bars() as show:
        return features.cached_descriptors(encoder, answers, show)
