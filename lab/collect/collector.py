"""Take each prompt through its calls and its grader."""

import asyncio
import random
from collections import Counter
from dataclasses import replace
from statistics import fmean
from typing import Any

import polars as pl

from proberoute.backends.judge import CORRECT, WHICH_ARE_RIGHT, Meaning, read_verdict
from proberoute.backends.samples.picking import claim_of
from proberoute.lab.collect.budget import NoAnswer, RunBudget
from proberoute.lab.collect.caller import Caller
from proberoute.lab.collect.items import Item
from proberoute.lab.collect.job import Job
from proberoute.lab.collect.journal import Call, Journal, KeptAnswer
from proberoute.lab.collect.labels import RIGHT, error_type, result_row, results_table
from proberoute.lab.collect.pacing import Pace
from proberoute.lab.collect.workers import for_each
from proberoute.lab.grading import Grade, Ungraded
from proberoute.lab.grading.maths import MathGrader
from proberoute.probes.final_answer import after_thinking
from proberoute.router.config import BackendConfig


class Collector:
    def __init__(self, job: Job, journal: Journal, budget: RunBudget) -> None:
        self.job = job
        self.prompts_done = 0
        self.missing: Counter[tuple[str, str]] = Counter()  # answers with no label, by backend and reason
        self.cut_off: Counter[str] = Counter()
        self.varied: set[str] = set()  # the backends whose samples ever differed
        pace = job.options.concurrency, job.options.requests_per_minute
        self.callers = {one.name: Caller(one, journal, budget, Pace(*pace)) for one in job.backends_called()}
        self._maths = MathGrader()

    async def run(self) -> pl.DataFrame:
        indexes = range(len(self.job.items))
        rows: list[list[dict[str, Any]]] = [[] for _ in indexes]

        async def collect(index: int) -> None:
            rows[index] = await asyncio.gather(*(self._row(index, each) for each in self.job.backends))
            self.prompts_done += 1

        # Whole prompts in a shuffled order: a run that stops early leaves a fair sample to train on.
        shuffled = random.Random(0).sample(indexes, len(indexes))
        try:
            await for_each(shuffled, collect, at_once=2 * self.job.options.concurrency)
        finally:
            self._maths.close()
            for caller in self.callers.values():
                await caller.client.aclose()
        return results_table(self.job, rows)

    async def _row(self, index: int, backend: BackendConfig) -> dict[str, Any]:
        calls = self.job.answer_calls(self.job.items[index], backend)
        answers, grades = zip(
            *await asyncio.gather(*(self._sample(index, place, call) for place, call in enumerate(calls))),
            strict=True,
        )
        if len({answer.text for answer in answers if answer}) > 1:
            self.varied.add(backend.name)
        price, question = self.callers[self.job.base_of(backend).name].price, self.job.items[index].question
        row = result_row(
            answers, grades, self.job.options, price, backend.calls, self.job.items[index].cached_tokens
        )
        if self.job.options.samples > 1 and row["samples"] == self.job.options.samples:
            samples = list(zip(answers, grades, strict=True))[: self.job.options.samples]
            wrong = [
                claim_of(one, question) for one, grade in samples if one and grade and grade.score < RIGHT
            ]
            row["error_type"] = error_type(len(samples), wrong)
        return row

    async def _answer(self, call: Call) -> KeptAnswer:
        """Raises NoAnswer, also if only one of several samples is missing: fewer would be another backend."""
        if not call.backend.samples:
            return await self.callers[call.backend.name].answer(call)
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

    async def _sample(self, index: int, place: int, call: Call) -> tuple[KeptAnswer | None, Grade | None]:
        answer = None
        try:
            answer = await self._answer(call)
            self.cut_off[call.backend.name] += answer.cut_off
            return answer, await self._grade(index, place, call, answer)
        except (NoAnswer, Ungraded) as reason:
            self.missing[call.backend.name, str(reason)] += 1
            return answer, None

    async def _grade(self, index: int, place: int, call: Call, answer: KeptAnswer) -> Grade:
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

    async def _compare(self, item: Item, place: int, call: Call, text: str) -> float:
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

    async def _verdict(self, call: Call, scores: dict[str, Meaning]) -> Meaning:
        for attempt in (call, replace(call, sample=1)):
            if (score := read_verdict(await self._ask(attempt, "the judge"), scores)) is not None:
                return score
        raise Ungraded("the judge gave no verdict; choose a stronger one with --judge")

    async def _ask(self, call: Call, role: str) -> str:
        try:
            return (await self._answer(call)).text
        except NoAnswer as reason:
            raise Ungraded(f"{role}: {reason}") from reason
