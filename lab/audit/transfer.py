"""Does a probe trained on one task predict success on another? (Orgad et al., arXiv 2410.02707)"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import numpy as np
from rich.console import Console
from rich.progress import track

from proberoute.lab.audit import Audit, Verdict, crossing
from proberoute.lab.predict import states_of
from proberoute.lab.tables import Results
from proberoute.lab.wording import decimal, listed, ranged
from proberoute.learn.fitting.bootstrap import Bootstrap, Figure, interval
from proberoute.learn.fitting.metrics import aurocs, mean_over_models
from proberoute.learn.fitting.regression import ridge
from proberoute.probes.encoder import Encoder
from proberoute.probes.errors import TableError
from proberoute.probes.ngrams import log_length
from proberoute.probes.prediction import Bools, Floats, Ints

MIN_PROMPTS, MIN_OF_EACH = 50, 5  # in a task; and of right and of wrong answers, for a model to count there
_MOST_PROMPTS, _MOST_TASKS = 1000, 60
_RULE = f"{MIN_PROMPTS} distinct prompts, and a model with {MIN_OF_EACH} right and {MIN_OF_EACH} wrong"
_FINDINGS = {
    "transfers": "transfers, with no clear loss",
    "partial": "transfers only in part",
    "length": "transfers no better than prompt length does",
    "none": "does not transfer",
    "no_signal": "finds no clear signal, even within a task",
}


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
class Transfer(Audit):
    mean: Transfers  # each task weighs the same
    tasks: list[Task]


def audit_transfer(results: Results, encoder: Encoder) -> Transfer:
    sample, sizes, notes = sample_tasks(results)
    texts, layer, models = sample.prompts.texts, encoder.spec.depth, len(sample.models)
    states = states_of(encoder, texts, layers=[layer]).reshape(len(texts), -1)
    mean, each = measure_transfer(states, np.array(list(map(log_length, texts))), sample.score, sizes)
    scope = (
        f"Measured on {len(texts):,} prompts in {len(each)} tasks, for {models} model{'s' * (models > 1)}, "
        f"at layer {layer} of {encoder.spec.model}. Ranges are 95% intervals."
    )
    return Transfer("transfer", ", ".join(sample.models), verdict_on(mean, each), [scope, *notes], mean, each)


def measure_transfer(
    states: Floats, log_lengths: Floats, score: Floats, sizes: dict[str, int]
) -> tuple[Transfers, list[Task]]:
    """The rows are those of each task in turn."""
    tasks = np.split(np.arange(len(score)), np.cumsum(list(sizes.values()))[:-1])
    folds, labels = np.arange(len(score)) % crossing.FOLDS, crossing.with_shuffles(score, tasks)
    counts = Bootstrap.over(np.arange(len(score)), crossing.DRAWS).counts
    tested = [np.where(_varies(score[rows]), score[rows], np.nan) for rows in tasks]
    probe, length = np.empty((2, len(tasks), len(tasks), 1 + crossing.DRAWS))  # by source, then target
    shuffled, gaps = np.empty((2, len(tasks), len(tasks), 1 + crossing.SHUFFLES))
    for at, source in enumerate(
        track(tasks, "Fitting each task", console=Console(stderr=True), transient=True)
    ):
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
    if not _carries(mean):
        finding = "none" if mean.within.low > 0.5 else "no_signal"
    elif mean.lead_over_length.low <= 0:
        finding = "length"
    else:
        finding = "partial" if mean.drop.low > 0 else "transfers"
    headline = (
        f"The probe {_FINDINGS[finding]}: AUROC is {ranged(mean.within, decimal)} within a task, "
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


def sample_tasks(results: Results) -> tuple[Results, dict[str, int], list[str]]:
    """The usable prompts of each task in turn, each task's size, and notes on what is left out."""
    results = results.take(crossing.distinct_rows(results.prompts, results.is_scored))
    found = crossing.rows_by_task(results.prompts.tasks)
    if len(found) < 2:
        has = (
            "no scored prompt with a task"
            if set(found) <= {crossing.NO_TASK}
            else f"only the task {min(found)!r}"
        )
        raise TableError(f"transfer needs two tasks or more, and the table has {has}; fill a `task` column")

    large = {name: rows[:_MOST_PROMPTS] for name, rows in found.items() if len(rows) >= MIN_PROMPTS}
    # A model that one task lacks would count as a probe that fails to transfer.
    everywhere = np.ones(len(results.models), bool)
    for rows in large.values():
        everywhere &= np.isfinite(results.score[rows]).sum(axis=0) >= 2 * MIN_OF_EACH
    if not everywhere.any():
        raise TableError("no model has scores in every task; name one with --models, to use its tasks alone")
    lacking = listed(list(compress(results.models, ~everywhere)))
    results = results.only(list(compress(results.models, everywhere)))

    usable = [name for name, rows in large.items() if _varies(results.score[rows]).any()]
    small = listed([f"{name} ({len(rows):,})" for name, rows in found.items() if name not in usable])
    if len(usable) < 2:
        raise TableError(f"transfer needs two tasks that each have {_RULE}. These fall short: {small}")
    notes = [f"A task needs {_RULE}, so these are left out: {small}."] if small else []
    if lacking:
        notes.append(f"These models lack scores in some task, and are left out: {lacking}.")
    if len(usable) > _MOST_TASKS:
        notes.append(f"Only the {_MOST_TASKS} largest tasks are used.")
    if len(found[usable[0]]) > _MOST_PROMPTS:
        notes.append(f"Large tasks are cut to {_MOST_PROMPTS:,} prompts, drawn at random.")
    sizes = {name: len(large[name]) for name in usable[:_MOST_TASKS]}
    return results.take(np.concatenate([large[name] for name in sizes])), sizes, notes


def _varies(score: Floats) -> Bools:
    """For each model, whether it is right and wrong often enough for an AUROC."""
    enough: Bools = np.minimum((score >= 0.5).sum(axis=0), (score < 0.5).sum(axis=0)) >= MIN_OF_EACH
    return enough
