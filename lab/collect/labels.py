"""From a backend's graded answers to one prompt, its row of the RESULTS table."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import polars as pl

from proberoute.backends.usage import Usage
from proberoute.lab.cells import AMOUNTS
from proberoute.lab.collect.job import Job
from proberoute.lab.collect.journal import Answer
from proberoute.lab.collect.options import Options
from proberoute.lab.grading import Grade
from proberoute.router.prices import Price

RIGHT = 0.5  # the lowest score that counts as a right answer


def majority_is_right(grades: Sequence[Grade]) -> float:
    """Maj@K. Right answers vote together however they are written, and a tie counts as a fair draw."""
    right = sum(grade.score >= RIGHT for grade in grades)
    rivals = Counter(grade.vote for grade in grades if grade.score < RIGHT and grade.vote is not None)
    if not right or right < max(rivals.values(), default=0):
        return 0.0
    return 1 / (1 + list(rivals.values()).count(right))


def result_row(
    answers: Sequence[Answer | None], grades: Sequence[Grade | None], options: Options, price: Price
) -> dict[str, Any]:
    """`answers` and `grades` are in the order of Job.answer_calls, with None for any that failed."""
    row: dict[str, Any] = {}
    if options.label == "greedy":
        row["greedy"] = grades[-1] and grades[-1].score
        answers, grades = answers[-1:], grades[: options.samples]
    graded = [grade for grade in grades if grade]
    row["samples"] = len(graded)
    if graded:
        row["success_rate"] = fmean(grade.score for grade in graded)
    if len(graded) == options.samples:  # with fewer samples these would be other, harder labels
        row["maj_at_k"] = majority_is_right(graded)
        row["pass_at_k"] = float(any(grade.score >= RIGHT for grade in graded))
    if received := [answer for answer in answers if answer]:
        usages = [Usage(answer.input_tokens, answer.output_tokens) for answer in received]
        row["input_tokens"] = fmean(usage.input_tokens for usage in usages)
        row["output_tokens"] = fmean(usage.output_tokens for usage in usages)
        # Not what was paid: the price may since have been corrected, and samples warm each other's cache.
        row["cost_usd"] = fmean(usage.cost_usd(price) for usage in usages)
        row["response"] = received[0].text
    return row | {"score": row.get(options.label)}


def results_table(job: Job, rows: Sequence[Sequence[dict[str, Any]]]) -> pl.DataFrame:
    """`rows` holds, for each prompt, a row for each backend."""
    schema: dict[str, Any] = dict.fromkeys(("score", *AMOUNTS), pl.Float64) | {"response": pl.String}
    if job.options.samples > 1:
        labels = ["success_rate", "maj_at_k", "pass_at_k", *["greedy"] * (job.options.label == "greedy")]
        schema |= {"samples": pl.Int64} | dict.fromkeys(labels, pl.Float64)
    answers = pl.DataFrame([row for prompt_rows in rows for row in prompt_rows], schema=schema)

    heads = pl.DataFrame({"model": [backend.head or backend.name for backend in job.backends]})
    table = job.columns.join(heads, how="cross", maintain_order="left_right").hstack(answers)
    first = ["id", "prompt", "model", "score"]
    return table.select(*first, pl.exclude(first))
