"""Take each prompt through its calls and its grader, to its rows of the RESULTS table."""

import asyncio
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import polars as pl

from proberoute.backends.judge import CORRECT, WHICH_ARE_RIGHT, Meaning, read_verdict
from proberoute.backends.picking import claim_of
from proberoute.backends.usage import Usage
from proberoute.lab.collect.caller import Caller, Pace
from proberoute.lab.collect.job import Item, Job
from proberoute.lab.collect.journal import KeptAnswer, PlannedCall, head_of
from proberoute.lab.collect.spending import NoAnswer, Spending
from proberoute.lab.grading import Grade, Ungraded
from proberoute.lab.grading.maths import MathGrader
from proberoute.lab.tables.cells import AMOUNTS
from proberoute.lab.tables.prompts import SAMPLING_COLUMNS
from proberoute.probes.final_answer import after_thinking
from proberoute.router.config import BackendConfig

RIGHT = 0.5  # the lowest score that counts as a right answer

Row = dict[str, Any]
Sample = tuple[KeptAnswer | None, Grade | None]  # None for what failed


class Collector:
    def __init__(self, job: Job, spending: Spending) -> None:
        self.job, self._spending, self._maths = job, spending, MathGrader()
        self.missing: Counter[tuple[str, str]] = Counter()  # answers with no label, by backend and reason
        self.cut_off: Counter[str] = Counter()
        self.varied: set[str] = set()  # the backends whose samples ever differed
        self._callers = {
            one.name: Caller(one, spending, Pace(job.concurrency, job.requests_per_minute))
            for one in job.backends_called()
        }

    async def run(self) -> pl.DataFrame:
        indexes = range(len(self.job.items))
        rows: list[list[Row]] = [[] for _ in indexes]

        async def collect(index: int) -> None:
            rows[index] = await asyncio.gather(*(self._row(index, each) for each in self.job.backends))

        # Whole prompts in a shuffled order: a run that stops early leaves a fair sample to train on.
        shuffled = random.Random(0).sample(indexes, len(indexes))
        try:
            await self._spending.work_through(shuffled, collect, at_once=2 * self.job.concurrency)
        finally:
            self._maths.close()
            for caller in self._callers.values():
                await caller.backend.aclose()
        return _results_table(self.job, [row for own in rows for row in own])

    async def _row(self, index: int, backend: BackendConfig) -> Row:
        job, item = self.job, self.job.items[index]
        calls = enumerate(job.answer_calls(item, backend))
        samples = await asyncio.gather(*(self._sample(index, place, call) for place, call in calls))
        if len({answer.text for answer, _ in samples if answer}) > 1:
            self.varied.add(backend.name)
        row = _labels(samples[: job.samples], item.question)
        if job.label == "greedy":  # the row then describes that answer alone
            samples, grade = samples[-1:], samples[-1][1]
            row["greedy"] = grade and grade.score
        row["score"] = row.get(job.label)
        if not (answered := [(answer, grade) for answer, grade in samples if answer]):
            return row
        # The first with a grade, whatever that is: choosing by it would teach a check a false base rate.
        shown, grade = min(answered, key=lambda pair: pair[1] is None)
        row |= {"response": shown.text, "response_score": grade and grade.score}
        row |= {"finish_reason": "length" if shown.cut_off else "stop", "mean_logprob": shown.mean_logprob}
        # Not what was paid: the price may since have changed, and the cache that counts is the traffic's.
        price, cached = self._callers[job.base_of(backend).name].price, item.cached_tokens * backend.calls
        usages = [
            Usage(each.input_tokens, each.output_tokens, min(cached, each.input_tokens), calls=backend.calls)
            for each, _ in answered
        ]
        row["input_tokens"] = fmean(usage.input_tokens for usage in usages)
        row["output_tokens"] = fmean(usage.output_tokens for usage in usages)
        return row | {"cost_usd": fmean(usage.cost_usd(price) for usage in usages)}

    async def _answer(self, call: PlannedCall) -> KeptAnswer:
        """Raises NoAnswer, also if only one of several samples is missing: fewer would be another backend."""
        if not call.backend.samples:
            return await self._callers[call.backend.name].answer(call)
        # All are waited for, so that none that is paid for is lost.
        replies = await asyncio.gather(*map(self._answer, self.job.parts(call)), return_exceptions=True)
        if failures := [reply for reply in replies if isinstance(reply, BaseException)]:
            raise next((each for each in failures if not isinstance(each, NoAnswer)), failures[0])
        answers = [reply for reply in replies if isinstance(reply, KeptAnswer)]
        return replace(
            answers[await self.job.pickers[call.backend.name].pick(call.body["messages"], answers)],
            input_tokens=sum(answer.input_tokens for answer in answers),
            output_tokens=sum(answer.output_tokens for answer in answers),
            cost_usd=sum(answer.cost_usd for answer in answers),
        )

    async def _sample(self, index: int, place: int, call: PlannedCall) -> Sample:
        answer = None
        try:
            answer = await self._answer(call)
            self.cut_off[call.backend.name] += answer.cut_off
            return answer, await self._grade(index, place, call, answer)
        except (NoAnswer, Ungraded) as reason:
            self.missing[call.backend.name, str(reason)] += 1
            return answer, None

    async def _grade(self, index: int, place: int, call: PlannedCall, answer: KeptAnswer) -> Grade:
        item, text = self.job.items[index], after_thinking(answer.text)
        if self.job.custom_grader:
            row = self.job.columns.row(index, named=True) | {"messages": item.body["messages"]}
            return await self.job.custom_grader.grade(text, row)
        if item.reference is None:
            return Grade(await self._compare(item, place, call, text), "wrong")
        grade = item.grade_by_rule(text, answer.cut_off)
        if not grade and (expression := item.expression_in(text, answer.cut_off)):
            grade = await self._maths.grade(expression, item.reference)
        if grade:
            return grade
        vote = "wrong" if item.grader == "judge" else claim_of(answer, item.question)
        return Grade(await self._verdict(self.job.check_call(item, text), CORRECT), vote)

    async def _compare(self, item: Item, place: int, call: PlannedCall, text: str) -> float:
        """The share of verdicts that call this answer right. Only the reference's has more than one."""
        verdicts, failure = [], None
        for rival in self.job.rivals(item, call.backend, place):
            try:
                other = after_thinking(await self._ask(rival, f"the answer of {rival.backend.name}"))
                question, own = self.job.comparison_call(item, (call, text), (rival, other))
                are_right = await self._verdict(question, WHICH_ARE_RIGHT)
                verdicts.append(fmean(are_right) if other == text else are_right[own])
            except Ungraded as reason:
                failure = reason
        if failure and not verdicts:
            raise failure
        return fmean(verdicts)

    async def _verdict(self, call: PlannedCall, scores: dict[str, Meaning]) -> Meaning:
        for attempt in (call, replace(call, sample=1)):
            if (score := read_verdict(await self._ask(attempt, "the judge"), scores)) is not None:
                return score
        raise Ungraded("the judge gave no verdict; choose a stronger one with --judge")

    async def _ask(self, call: PlannedCall, role: str) -> str:
        try:
            return (await self._answer(call)).text
        except NoAnswer as reason:
            raise Ungraded(f"{role}: {reason}") from reason


def _labels(samples: Sequence[Sample], question: str) -> Row:
    graded = [(answer, grade) for answer, grade in samples if answer and grade]
    grades = [grade for _, grade in graded]
    row: Row = {"samples": len(grades)}
    if grades:
        row["success_rate"] = fmean(grade.score for grade in grades)
    if len(grades) == len(samples):  # with fewer samples these would be other, harder labels
        wrong = [answer for answer, grade in graded if grade.score < RIGHT]
        row |= {"maj_at_k": majority_is_right(grades), "pass_at_k": float(len(wrong) < len(grades))}
        if len(grades) > 1:
            row["error_type"] = error_type(len(grades), [claim_of(answer, question) for answer in wrong])
    return row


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


def _results_table(job: Job, rows: Sequence[Row]) -> pl.DataFrame:
    """`rows` holds each prompt's in turn, one for each backend."""
    schema: dict[str, Any] = dict.fromkeys(("score", *AMOUNTS), pl.Float64)
    schema |= {"response": pl.String, "finish_reason": pl.String}
    if any(row.get("mean_logprob") is not None for row in rows):
        schema["mean_logprob"] = pl.Float64
    if job.samples > 1:
        labels = dict.fromkeys(("success_rate", "maj_at_k", "pass_at_k", str(job.label)), pl.Float64)
        schema |= {"response_score": pl.Float64, "samples": pl.Int64, **labels, "error_type": pl.String}
    heads = pl.DataFrame({"model": list(map(head_of, job.backends))})
    if any(samplings := list(map(job.sampling, job.backends))):
        heads = heads.with_columns(
            pl.Series(name, [how and getattr(how, key) for how in samplings])
            for name, key in SAMPLING_COLUMNS.items()
        )
    table = job.columns.join(heads, how="cross", maintain_order="left_right")
    first = ["id", "prompt", "model", "score"]
    return table.hstack(pl.DataFrame(rows, schema=schema)).select(*first, pl.exclude(first))
