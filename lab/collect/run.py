"""One run of `collect`, from the estimate to the RESULTS table, and what it prints on the way."""

import asyncio
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import polars as pl
from rich.table import Table

from proberoute.lab.collect.collector import Collector
from proberoute.lab.collect.estimate import Estimate
from proberoute.lab.collect.job import Job
from proberoute.lab.collect.journal import Journal
from proberoute.lab.collect.spending import INTERRUPTED, LIMIT_REACHED, Spending, exact_dollars
from proberoute.lab.grading import COMPARE
from proberoute.lab.tables.writing import check_writable, mode_like, write_table
from proberoute.lab.terminal import figures_table, plain_console
from proberoute.probes.error_types import ERROR_TYPES
from proberoute.probes.errors import ProberouteError

_MOST_REASONS = 8
_LIKE_A_REFERENCE = re.compile("answer|expected|gold|truth|target|label|solution|ideal|reference.")


def run_collect(job: Job, out: Path, max_cost_usd: float | None = None) -> None:
    check_writable(out, job.path)
    console = plain_console()
    say = console.print
    with closing(Journal(out.with_suffix(".answers.sqlite"))) as journal:
        served = {call.key: (call, answer) for call, answer in job.served_answers()}
        for call, answer in served.values():
            if not journal.get(call):
                journal.put(call, answer)
        spending = Spending(journal, max_cost_usd, console)
        collector, estimate = Collector(job, spending), Estimate(job, spending)
        say(*_describe_job(job), *_describe_estimate(job, estimate), sep="\n")
        if max_cost_usd == 0 and sum(line.kept for line in estimate.lines.values()) <= len(served):
            say("Nothing was sent. To start, run it again with a higher --max-cost.")
            return
        spending.confirm(estimate.cost_usd)
        earlier_usd = spending.spent_usd
        results = asyncio.run(collector.run())

    say(*_summary_tables(results))
    for note in _notes(collector):
        say(note, style="yellow")
    spent_usd, has_labels = spending.spent_usd, results["score"].count() > 0
    say(f"Spent {exact_dollars(spent_usd - earlier_usd)}, and {exact_dollars(spent_usd)} over all runs.")
    if has_labels:
        write_table(results, out, mode_like(job.path))
        say(f"Wrote {out}. Every answer is kept in {journal.path}.")
    elif not spending.stopped:
        raise ProberouteError(f"no answer got a label, for the reasons above, so {out} was not written")
    if collector.missing:
        raise_limit = " with a higher --max-cost" if spending.stopped == LIMIT_REACHED else ""
        say(f"Run it again{raise_limit} to fill the gaps. Kept answers are not paid for twice.")
    if spending.stopped == INTERRUPTED:
        raise KeyboardInterrupt
    if has_labels:
        say(f"Next: proberoute train {shlex.quote(str(out))} --out probe")


def _describe_job(job: Job) -> Iterator[str]:
    graders = [item.grader for item in job.items]
    counts = ", ".join(f"{name} {count:,}" for name, count in Counter(graders).items())
    yield f"{len(graders):,} prompts, graded by: {counts}"
    if COMPARE in graders:
        yield f"With no reference, {job.judge.name} grades each answer beside one by {job.reference.name}."
        if set(graders) != {COMPARE}:  # a gap in a spreadsheet, or an error such as #N/A, which reads as one
            first = job.columns["id"][graders.index(COMPARE)]
            yield f"The first prompt with no reference has the id {first}."
        for name in filter(_LIKE_A_REFERENCE.search, job.columns.columns):
            yield f"If the column {name} holds the right answers, rename it to reference."
    for backend in job.backends:
        if job.label == "greedy" and job.answer_calls(job.items[0], backend)[-1].body.get("temperature") != 0:
            yield f"{backend.name} does not take temperature 0, so its greedy answer is a sample."


def _describe_estimate(job: Job, estimate: Estimate) -> Iterator[str | Table]:
    table = figures_table("backend", "kept", "to ask", "input tokens", "output tokens", "cost")
    for name, line in estimate.lines.items():
        counts = line.kept, line.calls, line.input_tokens, line.output_tokens
        table.add_row(name, *(f"{count:,.0f}" for count in counts), exact_dollars(line.cost_usd))
    yield table
    yield f"Estimated bill: {exact_dollars(estimate.cost_usd)}"
    if any(line.calls and not line.kept for line in estimate.lines.values()):
        yield "The answers' length is a guess until some are kept. Reasoning can cost many times more."
        if any(item.grader in ("number", "choice", "phrase", "math") for item in job.items):
            yield "Until then, the estimate has the judge check every answer. Plain ones will not need it."


def _summary_tables(results: pl.DataFrame) -> list[Table]:
    table = figures_table("backend", "labelled", "missing", "mean score", "output tokens", "cost of 1,000")
    types = figures_table("backend", *(name.replace("_", " ") for name in ERROR_TYPES))
    for (model,), rows in results.group_by("model", maintain_order=True):
        labelled = rows["score"].count()
        score, tokens, cost_usd = rows.select("score", "output_tokens", "cost_usd").mean().row(0)
        means = [f"{score:.3f}", f"{tokens:,.0f}", exact_dollars(1000 * cost_usd)] if labelled else []
        table.add_row(model, f"{labelled:,}", f"{len(rows) - labelled:,}", *means)
        if found := Counter(rows["error_type"].drop_nulls() if "error_type" in rows else ()):
            types.add_row(model, *(f"{found[name] / found.total():.0%}" for name in ERROR_TYPES))
    return [table, types] if types.rows else [table]


def _notes(collector: Collector) -> Iterator[str]:
    for (name, reason), count in collector.missing.most_common(_MOST_REASONS):
        yield f"{name}: no label for {count:,} of its answers: {reason}"
    for name, count in (+collector.cut_off).items():
        yield f"{name}: {count:,} of its answers reached the token limit, and were graded as they stood."
    if collector.job.samples > 1:
        for name in sorted(collector.cut_off.keys() - collector.varied - collector.job.pickers.keys()):
            yield f"{name}: its samples never differed. If it decodes greedily, give --temperature."
