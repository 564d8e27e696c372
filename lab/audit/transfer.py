"""Does a probe trained on one task predict success on another? (Orgad et al., arXiv 2410.02707)"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from rich.console import Console
from rich.progress import track

from proberoute.lab.audit import crossing
from proberoute.lab.audit.task_sample import sample_tasks, varies
from proberoute.lab.audit.verdict import Verdict
from proberoute.lab.features import cached_states
from proberoute.lab.statistics.wording import decimal, ranged
from proberoute.lab.tables import Results
from proberoute.learn.fitting.bootstrap import Bootstrap, Figure, interval
from proberoute.learn.fitting.metrics import aurocs, mean_over_models
from proberoute.learn.fitting.regression import ridge
from proberoute.probes.encoder import Encoder
from proberoute.probes.ngrams import log_length
from proberoute.probes.prediction import Bools, Floats, Ints

_DRAWS = 400


@dataclass(frozen=True)
class Transfers:
    """Mean AUROC over the models, by where the probe was trained."""

    within: Figure  # on other prompts of the same task
    across: Figure  # on one other task, as the mean over them
    drop: Figure
    length: Figure  # prompt length alone, fitted on those other tasks too
    lead_over_length: Figure
    shuffled: Figure  # across tasks, with the labels shuffled: the mean and range over shuffles
    beats_shuffles: bool  # across tasks, it parts right from wrong further than any shuffle's fit does


@dataclass(frozen=True)
class Task:
    name: str
    prompts: int
    tested_on: Transfers
    trained_on: list[Figure]  # this task's probe on each task


@dataclass(frozen=True)
class Transfer:
    subject: str
    verdict: Verdict
    mean: Transfers  # each task weighs the same
    tasks: list[Task]
    notes: list[str]
    audit: str = "transfer"


def audit_transfer(results: Results, encoder: Encoder) -> Transfer:
    sample, layer = sample_tasks(results), encoder.spec.depth
    states = cached_states(encoder, sample.texts, [layer]).reshape(len(sample.texts), -1)
    log_lengths = np.array([log_length(text) for text in sample.texts])
    mean, each = measure_transfer(states, log_lengths, sample.score, sample.sizes)
    scope = (
        f"Measured on {len(states):,} prompts in {len(each)} tasks, for {len(sample.models)} "
        f"model{'s' * (len(sample.models) > 1)}, at layer {layer} of {encoder.spec.model}. "
        "Ranges are 95% intervals."
    )
    return Transfer(", ".join(sample.models), verdict_on(mean, each), mean, each, [scope, *sample.notes])


def measure_transfer(
    states: Floats, log_lengths: Floats, score: Floats, sizes: dict[str, int]
) -> tuple[Transfers, list[Task]]:
    """The rows are those of each task in turn."""
    tasks = np.split(np.arange(len(score)), np.cumsum(list(sizes.values()))[:-1])
    folds, labels = np.arange(len(score)) % crossing.FOLDS, crossing.with_shuffles(score, tasks)
    counts = Bootstrap.over(np.arange(len(score)), _DRAWS).counts
    tested = [np.where(varies(score[rows]), score[rows], np.nan) for rows in tasks]
    probe, length = np.empty((2, len(tasks), len(tasks), 1 + _DRAWS))  # by source, then target
    shuffled, gaps = np.empty((2, len(tasks), len(tasks), 1 + crossing.SHUFFLES))
    console = Console(stderr=True)
    for at, source in enumerate(track(tasks, "Fitting each task", console=console, transient=True)):
        predicted = crossing.scores_from(
            source, states, folds, lambda features, rows: crossing.probe_weights(features, labels[rows])
        ).reshape(labels.shape)
        by_length = crossing.scores_from(
            source, log_lengths[:, None], folds, lambda features, rows: ridge(features, score[rows], 1)
        )
        for to, (rows, truth) in enumerate(zip(tasks, tested, strict=True)):
            probe[at, to], length[at, to] = (
                mean_over_models(aurocs(each[rows], truth, Bootstrap(counts[rows])))
                for each in (predicted[:, 0], by_length)
            )
            shuffled[at, to] = _over_models(crossing.plain_aurocs, predicted[rows], truth)
            gaps[at, to] = _over_models(crossing.gaps, predicted[rows], truth)

    def transfers(targets: Ints) -> Transfers:
        others = np.arange(len(tasks))[:, None] != targets
        within = _mean(probe[targets, targets])
        across, by_length, null, gap = (
            _mean(each[:, targets][others]) for each in (probe, length, shuffled, gaps)
        )
        return Transfers(
            within=interval(within),
            across=interval(across),
            drop=interval(within - across),
            length=interval(by_length),
            lead_over_length=interval(across - by_length),
            shuffled=crossing.null_range(null[1:]),
            beats_shuffles=bool(gap[0] > gap[1:].max()),
        )

    return transfers(np.arange(len(tasks))), [
        Task(name, size, transfers(np.array([at])), list(map(interval, probe[at])))
        for at, (name, size) in enumerate(sizes.items())
    ]


def verdict_on(mean: Transfers, tasks: list[Task]) -> Verdict:
    if _carries(mean):
        finding, words = (
            ("length", "The probe transfers no better than prompt length does")
            if mean.lead_over_length.low <= 0
            else ("partial", "The probe transfers only in part")
            if mean.drop.low > 0
            else ("transfers", "The probe transfers, with no clear loss")
        )
    elif mean.within.low > 0.5:
        finding, words = "none", "The probe does not transfer"
    else:
        finding, words = "no_signal", "The probe finds no clear signal, even within a task"
    headline = (
        f"{words}: AUROC is {ranged(mean.within, decimal)} within a task, "
        f"and {ranged(mean.across, decimal)} across tasks."
    )
    details = [
        f"Training on another task costs {ranged(mean.drop, decimal)} of AUROC.",
        f"Across tasks, prompt length alone gives {ranged(mean.length, decimal)}, "
        f"and shuffled labels {ranged(mean.shuffled, decimal)}.",
        f"Other tasks' probes beat both chance and shuffled labels on "
        f"{sum(_carries(task.tested_on) for task in tasks)} of {len(tasks)} tasks.",
    ]
    return Verdict(finding, headline, details)


def _mean(cells: Floats) -> Floats:
    """A resampling of a small task can lack wrong answers, and so an AUROC."""
    return mean_over_models(cells.T)


def _carries(found: Transfers) -> bool:
    return found.across.low > 0.5 and found.beats_shuffles


def _over_models(statistic: Callable[[Floats, Bools], Floats], predicted: Floats, score: Floats) -> Floats:
    """The mean over the models that have scores, for the true labels and each shuffle."""
    each = [
        statistic(predicted[rows, :, at], score[rows, at] >= 0.5)
        for at, rows in enumerate(np.isfinite(score).T)
        if rows.any()
    ]
    mean: Floats = np.mean(each, axis=0)
    return mean
