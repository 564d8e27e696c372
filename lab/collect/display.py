"""What `collect` prints."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Iterator

import polars as pl
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table

from proberoute.lab.collect.budget import RunBudget
from proberoute.lab.collect.collector import Collector
from proberoute.lab.collect.estimate import Line
from proberoute.lab.collect.job import Job
from proberoute.lab.grading.choose import COMPARE
from proberoute.probes.error_types import ERROR_TYPES

MAX_REASONS = 8
LOG_EVERY_S = 30
_LIKE_A_REFERENCE = re.compile("answer|expected|gold|truth|target|label|solution|ideal|reference.")


def dollars(cost_usd: float) -> str:
    return (
        f"${cost_usd:,.2f}"
        if cost_usd >= 1 or cost_usd == 0
        else f"${cost_usd:.{4 if cost_usd >= 0.001 else 6}f}"
    )


def show_estimate(console: Console, job: Job, bill: dict[str, Line]) -> None:
    graders = Counter(item.grader for item in job.items)
    console.print(
        f"{len(job.items):,} prompts, graded by: " + ", ".join(f"{name} {n:,}" for name, n in graders.items())
    )
    if COMPARE in graders:
        console.print(
            f"With no reference, {job.judge.name} grades each answer beside one by {job.reference.name}."
        )
        if len(graders) > 1:  # a gap in a spreadsheet, or an error such as #N/A, which reads as one
            first = next(at for at, item in enumerate(job.items) if item.grader == COMPARE)
            console.print(f"The first prompt with no reference has the id {job.columns['id'][first]}.")
        for name in filter(_LIKE_A_REFERENCE.search, job.columns.columns):
            console.print(f"If the column {name} holds the right answers, rename it to reference.")
    for backend in job.backends if job.options.label == "greedy" else ():
        if job.answer_calls(job.items[0], backend)[-1].body.get("temperature") != 0:
            console.print(f"{backend.name} does not take temperature 0, so its greedy answer is a sample.")
    table = _table("kept", "to ask", "input tokens", "output tokens", "cost")
    for name, line in bill.items():
        counts = (line.kept, line.calls, line.input_tokens, line.output_tokens)
        table.add_row(name, *(f"{count:,.0f}" for count in counts), dollars(line.cost_usd))
    console.print(table)
    console.print(f"Estimated bill: {dollars(sum(line.cost_usd for line in bill.values()))}")
    if any(line.calls and not line.kept for line in bill.values()):
        console.print(
            "The answers' length is a guess until some are kept. Reasoning can cost many times more."
        )
        if graders.keys() & {"number", "choice", "phrase", "math"}:
            console.print(
                "Until then, the estimate has the judge check every answer. Plain ones will not need it."
            )


async def run_with_progress(console: Console, collector: Collector, budget: RunBudget) -> pl.DataFrame:
    """A bar at a terminal, and now and then a line in a log."""
    running, total = asyncio.create_task(collector.run()), len(collector.job.items)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    logged_at, active = time.monotonic(), dict(collector.callers)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=total)
        while not running.done():
            spent = f"{dollars(budget.spent_usd)} spent"
            progress.update(bar, completed=collector.prompts_done, description=spent)
            if not console.is_terminal and time.monotonic() - logged_at > LOG_EVERY_S:
                logged_at = time.monotonic()
                console.print(f"{collector.prompts_done:,} of {total:,} prompts, {spent}")
            await asyncio.wait([running], timeout=0.2)
            for name in [name for name, caller in active.items() if caller.given_up]:
                console.print(
                    f"{name} gets no more calls in this run: {active.pop(name).given_up}", style="yellow"
                )
    return running.result()


def show_results(console: Console, collector: Collector, results: pl.DataFrame) -> None:
    table = _table("labelled", "missing", "mean score", "output tokens", "cost of 1,000")
    means = results.group_by("model", maintain_order=True).agg(
        pl.col("score").count().alias("labelled"),
        pl.col("score").null_count().alias("missing"),
        pl.col("score", "output_tokens", "cost_usd").mean(),
    )
    for model, labelled, missing, score, tokens, cost_usd in means.iter_rows():
        figures = [f"{score:.3f}", f"{tokens:,.0f}", dollars(1000 * cost_usd)] if labelled else []
        table.add_row(model, f"{labelled:,}", f"{missing:,}", *figures)
    console.print(table)
    if "error_type" in results and results["error_type"].count():
        types = _table(*(name.replace("_", " ") for name in ERROR_TYPES))
        shares = [(pl.col("error_type") == name).mean().alias(name) for name in ERROR_TYPES]
        for model, *row in (
            results.drop_nulls("error_type").group_by("model", maintain_order=True).agg(shares).rows()
        ):
            types.add_row(model, *(f"{share:.0%}" for share in row))
        console.print(types)
    for note in _notes(collector):
        console.print(note, style="yellow")


def _notes(collector: Collector) -> Iterator[str]:
    for (name, reason), count in collector.missing.most_common(MAX_REASONS):
        yield f"{name}: no label for {count:,} of its answers: {reason}"
    for name, count in (+collector.cut_off).items():
        yield f"{name}: {count:,} of its answers reached the token limit, and were graded as they stood."
    if collector.job.options.samples > 1:
        for name in sorted(collector.cut_off.keys() - collector.varied - collector.job.pickers.keys()):
            yield f"{name}: its samples never differed. If it decodes greedily, give --temperature."


def _table(*figures: str) -> Table:
    table = Table(Column("backend", no_wrap=True), box=None, pad_edge=False)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table
