"""Make one request's label: choose whose answers it needs, get them, grade them, and write it down."""

import asyncio
import random
from collections.abc import Collection

from proberoute.backends.backend import Backend
from proberoute.backends.client import encode_json
from proberoute.backends.request import ModelRequest
from proberoute.engine.route import UNPROVEN, Route
from proberoute.engine.trace import Trace
from proberoute.learn.labels import Label, LabelledAnswer
from proberoute.learn.monitor.grading import REPEAT_CHANCE, Gap, Grading
from proberoute.learn.monitor.label_calls import MAX_PROMPT_TOKENS, LabelCalls, NoLabel
from proberoute.probes.queue import KEPT_CHARS
from proberoute.probes.tokens import ends_of
from proberoute.router.course import Trial
from proberoute.router.watching import Check
from proberoute.store.clock import DAY_S
from proberoute.store.spot_checks import SpotCheck

# A draft's check reads these. Other fields may name a person, or hold a token.
_KEPT_PARAMS = (
    "tools",
    "functions",
    "tool_choice",
    "response_format",
    "text",
    "output_config",
    "output_format",
)
_MOST_PARAMS_BYTES = 2**17
_SAME = Gap(0, 1, agrees=True, is_identical=True)


def list_price(backend: Backend) -> float:
    assert backend.price
    return backend.price.input + backend.price.output


class Labelling:
    calls: LabelCalls

    def __init__(
        self, route: Route, request: ModelRequest, trace: Trace, judge: Backend, chance: random.Random
    ) -> None:
        self._route, self._request, self._trace, self._judge, self._chance = (
            route,
            request,
            trace,
            judge,
            chance,
        )
        self._reference = route.reference.name
        # Where the reference answered in routing's place, routing's own plan is the one to test.
        self._proposed = trace.plan.proposed if trace.backend == self._reference else None
        asked = [step.backend for step in self._proposed.steps] if self._proposed else [trace.backend]
        self._in_plan = [name for name in asked if name != self._reference]
        # Nothing is lost against a reference that could not have answered.
        self.tested = self._in_plan[0] if self._in_plan and self._can_answer(route.reference) else None
        self.is_withheld = bool(self._proposed) and not route.config.shadow

    def contenders(self, dropped: Collection[str]) -> list[str]:
        """The backends that a whole label would grade. None, for a request that no probe decides."""
        route, plan = self._route, self._trace.plan.proposed or self._trace.plan
        if not (plan.candidates or plan.reason == UNPROVEN) or not self._can_answer(route.reference):
            return []
        by_price = sorted(route.backends.values(), key=list_price)
        cheaper = (each for each in by_price if list_price(each) < list_price(route.reference))
        return [each.name for each in cheaper if each.name not in dropped and self._can_answer(each)]

    def prepare(self, contenders: list[str]) -> float:
        """Returns the most that the label could cost. With no contenders, it only tests."""
        request, trace = self._request, self._trace
        if not request.is_repeatable:
            raise NoLabel("unrepeatable")
        if request.input_tokens > MAX_PROMPT_TOKENS or trace.backend not in trace.drafts:
            raise NoLabel("too_long")
        self._contenders = contenders
        names = [self._reference, *self._in_plan, *contenders]
        self.calls = LabelCalls(request, trace, self._route, self._judge, names)
        self._judges_twice = self._chance.random() < REPEAT_CHANCE
        is_tested_apart = bool(self.tested) and not set(self._in_plan) <= set(contenders)
        return self.calls.most_usd(verdicts=len(contenders) + is_tested_apart + self._judges_twice)

    async def answer(self) -> None:
        calls = self.calls
        names = [self._reference, *self._contenders]
        # All are waited for, so that each is paid for.
        for answer in await asyncio.gather(*map(calls.answer, names), return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
        if not calls.answers[self._reference]:
            raise NoLabel("failed")
        if self.tested and self._proposed:
            self.tested = await calls.outcome_of(self._proposed)
        if not any(answer for name, answer in calls.answers.items() if name != self._reference):
            raise NoLabel("failed")

    async def grade(self, audit_chance: float) -> bool:
        """Returns whether the judge was asked."""
        request, answers = self._request, self.calls.answers
        is_structured = bool(request.needs & {"tools", "json_schema"} or request.body.get("response_format"))
        self._grading = Grading(
            self.calls.verdict, request.text, is_structured, audit_chance, self._judges_twice, self._chance
        )
        # The tested answer comes first, so that its grade never rests on another's.
        names = [self._reference, *filter(None, [self.tested]), *self._contenders]
        texts = {name: answer.text for name in names if (answer := answers[name])}
        await self._grading.grade(texts.pop(self._reference), texts)
        return bool(self._grading.verdicts)

    def write_to(self, record: SpotCheck) -> None:
        grading, answers = self._grading, self.calls.answers
        record.audits, record.repeats = grading.audits, grading.repeats
        if self.tested:
            gap = grading.gaps.get(self.tested, _SAME)
            cost_usd = 0 if self._contenders else sum(each.cost_usd or 0 for each in self.calls.receipts)
            record.check = Check(
                gap.likeliest,
                record.probability,
                gap.judge_chance,
                grading.audit_chance,
                cost_usd,
                self.is_withheld,
            )
            if gap.scores and (own := answers[self.tested]) and (theirs := answers[self._reference]):
                record.backend, record.judge_chance = self.tested, gap.judge_chance
                record.score, record.reference_score = gap.scores
                record.output_tokens, record.reference_output_tokens = own.output_tokens, theirs.output_tokens
        if self._contenders:
            record.label = self._label().to_json()
            record.label_expires = record.time + self._route.config.text_days * DAY_S
            record.trials = {name: self._trial(name) for name in self._contenders}

    def _label(self) -> Label:
        request, answers = self._request, {}
        for name in (self._reference, *self._contenders):
            if draft := self.calls.answers[name]:
                gap = self._grading.gaps.get(name, _SAME)
                answers[name] = LabelledAnswer(
                    None if name == self._reference else ends_of(draft.text, KEPT_CHARS),
                    max(each.usage.input_tokens for each in self.calls.receipts_of(name)),
                    draft.output_tokens,
                    draft.mean_logprob,
                    gap.likeliest,
                    gap.fair,
                    gap.agrees,
                    gap.is_identical,
                    is_judged=gap.scores is not None,
                )
        params = {name: request.body[name] for name in _KEPT_PARAMS if name in request.body}
        return Label(
            ends_of(request.text, 2 * KEPT_CHARS),
            request.instructions,
            params if len(encode_json(params)) <= _MOST_PARAMS_BYTES else {},
            request.input_tokens,
            answers,
            self._grading.reference_score,
        )

    def _trial(self, name: str) -> Trial:
        own, reference = (
            sum(each.cost_usd or 0 for each in self.calls.receipts_of(one)) for one in (name, self._reference)
        )
        gap, verdicts = self._grading.gaps.get(name), self._grading.verdicts
        judge_usd = self.calls.judge_usd * verdicts[name] / (verdicts.total() or 1)
        return Trial(1, gap.likeliest if gap else 1, own, judge_usd, reference)

    def _can_answer(self, backend: Backend) -> bool:
        return backend.understands(self._request) and backend.has_room(self._request)
