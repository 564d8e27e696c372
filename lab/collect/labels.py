"""From a backend's graded answers to one prompt, its row of the RESULTS table."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import polars as pl

from proberoute.backends.usage import Usage
from proberoute.lab.collect.job import Job
from proberoute.lab.collect.journal import KeptAnswer
from proberoute.lab.collect.options import Options
from proberoute.lab.grading import Grade
from proberoute.lab.tables.cells import AMOUNTS
from proberoute.lab.tables.sample_columns import SAMPLING_COLUMNS
from proberoute.router.prices import Price

RIGHT = 0.5  # the lowest score that counts as a right answer


def majority_is_right(grades: Sequence[Grade]) -> float:
    """Maj@K. Right answers vote together however they are written, and a tie counts as a fair draw."""
    right = sum(grade.score >= RIGHT for grade in grades)
    rivals = Counter(grade.vote for grade in grades if grade.score < RIGHT and grade.vote is not None)
    if not right or right < max(rivals.values(), default=0):
        return 0.0
    return 1 / (1 + list(rivals.values()).count(right))


def error_type(samples: int, wrong_claims: Sequence[str | None]) -> str:
    """One of ERROR_TYPES, from the wrong samples' claims. One that claims nothing agrees with none."""
    right = samples - len(wrong_claims)
    commonest_wrong = max(Counter(filter(None, wrong_claims)).values(), default=0)
    if right == samples:
        return "always_right"
    if right >= max(commonest_wrong, min(2, samples / 2)):
        return "sometimes_wrong"
    return "consistently_wrong" if 2 * commonest_wrong > samples else "scattered"


def result_row(
    answers: Sequence[KeptAnswer | None],
    grades: Sequence[Grade | None],
    options: Options,
    price: Price,
    calls: int,
    cached_tokens: int = 0,
) -> dict[str, Any]:
    """`answers` and `grades` are in the order of Job.answer_calls, with None for any that failed."""
    row: dict[str, Any] = {}
    shown = list(zip(answers, grades, strict=True))[-1 if options.label == "greedy" else 0 :]
    # The first with a grade, whatever that is: choosing by it would teach the answer head a false base rate.
    for answer, grade in sorted(shown, key=lambda pair: pair[1] is None):
        if answer and "response" not in row:
            row |= {"response": answer.text, "response_score": grade and grade.score}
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
        usages = [
            Usage(
                each.input_tokens,
                each.output_tokens,
                min(cached_tokens * calls, each.input_tokens),
                calls=calls,
            )
            for each in received
        ]
        row["input_tokens"] = fmean(usage.input_tokens for usage in usages)
        row["output_tokens"] = fmean(usage.output_tokens for usage in usages)
        # Not what was paid: the price may since have changed, and the cache that counts is the traffic's.
        row["cost_usd"] = fmean(usage.cost_usd(price) for usage in usages)
    return row | {"score": row.get(options.label)}


def results_table(job: Job, rows: Sequence[Sequence[dict[str, Any]]]) -> pl.DataFrame:
    """`rows` holds, for each prompt, a row for each backend."""
    schema: dict[str, Any] = dict.fromkeys(("score", *AMOUNTS), pl.Float64) | {"response": pl.String}
    if job.options.samples > 1:
        labels = ["success_rate", "maj_at_k", "pass_at_k", *["greedy"] * (job.options.label == "greedy")]
        schema |= {"response_score": pl.Float64, "samples": pl.Int64} | dict.fromkeys(labels, pl.Float64)
        schema["error_type"] = pl.String
    answers = pl.DataFrame([row for prompt_rows in rows for row in prompt_rows], schema=schema)

    heads = pl.DataFrame({"model": [backend.head or backend.name for backend in job.backends]})
    if any(samplings := [job.sampling(backend) for backend in job.backends]):
        heads = heads.with_columns(
            pl.Series(name, [how and getattr(how, key) for how in samplings])
            for name, key in SAMPLING_COLUMNS.items()
        )
    table = job.columns.join(heads, how="cross", maintain_order="left_right").hstack(answers)
    first = ["id", "prompt", "model", "score"]
    return table.select(*first, pl.exclude(first))
