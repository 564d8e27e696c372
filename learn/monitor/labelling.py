"""Make one request's label: choose whose answers it needs, get them, grade them, and write it down."""

import asyncio
import random
from collections.abc import Collection

from proberoute.backends.backend import Backend
from proberoute.backends.client import encode_json
from proberoute.backends.request import ModelRequest
from proberoute.engine.route import UNPROVEN, Route
from proberoute.engine.trace import Trace
from proberoute.learn.labels import SAME, Label, LabelledAnswer
from proberoute.learn.monitor.findings import Check
from proberoute.learn.monitor.grading import REPEAT_CHANCE, Grading
from proberoute.learn.monitor.label_calls import LabelCalls, NoLabel
from proberoute.learn.monitor.learning import Trial
from proberoute.learn.monitor.state import CheckResult
from proberoute.probes.queue import KEPT_CHARS
from proberoute.probes.tokens import ends_of
from proberoute.router.plan import Plan
from proberoute.store.clock import DAY_S

# A draft's check reads only these. Other fields may name a person, or hold a token.
_TOOL_PARAMS = ("tools", "functions", "tool_choice")
_FORMAT_PARAMS = ("response_format", "text", "output_config", "output_format")
_MOST_PARAMS_BYTES = 2**17


def list_price(backend: Backend) -> float:
    assert backend.price
    return backend.price.input + backend.price.output


def plan_not_followed(route: Route, trace: Trace) -> Plan | None:
    """Routing's own plan, where the reference answered in its place. That is then the one to test."""
    return trace.plan.proposed if trace.backend == route.reference.name else None


def backends_to_test(route: Route, request: ModelRequest, trace: Trace) -> list[str]:
    """The cheaper backend that answered, or those that routing would have asked."""
    proposed = plan_not_followed(route, trace)
    asked = [step.backend for step in proposed.steps] if proposed else [trace.backend]
    cheaper = [name for name in asked if name != route.reference.name]
    # Nothing is lost against a reference that could not have answered.
    return cheaper if cheaper and _can_answer(route.reference, request) else []


def backends_to_learn(
    route: Route, request: ModelRequest, trace: Trace, dropped: Collection[str]
) -> list[str]:
    """Those that may come to replace the reference. None, for a request that no probe decides."""
    plan = trace.plan.proposed or trace.plan
    if not (plan.candidates or plan.reason == UNPROVEN) or not _can_answer(route.reference, request):
        return []
    by_price = sorted(route.backends.values(), key=list_price)
    cheaper = (each for each in by_price if list_price(each) < list_price(route.reference))
    return [each.name for each in cheaper if each.name not in dropped and _can_answer(each, request)]


class Labelling:
    """With nothing `to_learn`, the label only tests what was served."""

    def __init__(
        self, route: Route, request: ModelRequest, trace: Trace, judge: Backend, to_learn: list[str]
    ) -> None:
        self._route, self._request, self._to_learn = route, request, to_learn
        self._reference, self._proposed = route.reference.name, plan_not_followed(route, trace)
        to_test = backends_to_test(route, request, trace)
        self._tested = to_test[0] if to_test else None
        self._judges_twice = random.random() < REPEAT_CHANCE
        self.calls = LabelCalls(request, trace, route, judge, [self._reference, *to_test, *to_learn])
        is_tested_apart = not set(to_test) <= set(to_learn)
        self.most_usd = self.calls.most_usd(verdicts=len(to_learn) + is_tested_apart + self._judges_twice)

    async def answer(self) -> None:
        calls, names = self.calls, [self._reference, *self._to_learn]
        # All are waited for, so that each is paid for.
        for answer in await asyncio.gather(*map(calls.answer, names), return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
        if not calls.answers[self._reference]:
            raise NoLabel("failed")
        if self._tested and self._proposed:
            self._tested = await calls.outcome_of(self._proposed)
        if not any(answer for name, answer in calls.answers.items() if name != self._reference):
            raise NoLabel("failed")

    async def grade(self, audit_chance: float) -> Grading:
        request, answers = self._request, self.calls.answers
        is_structured = bool(request.needs & {"tools", "json_schema"} or request.body.get("response_format"))
        grading = Grading(self.calls.verdict, request.text, is_structured, audit_chance, self._judges_twice)
        # The tested answer comes first, so that its grade never rests on another's.
        names = [self._reference, *filter(None, [self._tested]), *self._to_learn]
        texts = {name: answer.text for name in names if (answer := answers[name])}
        await grading.grade(texts.pop(self._reference), texts)
        return grading

    def write_to(self, result: CheckResult, grading: Grading) -> None:
        answers = self.calls.answers
        result.result = "judged" if grading.verdicts else "agreed"
        result.audits, result.repeats = grading.audits, grading.repeats
        if self._tested:
            gap = grading.gaps.get(self._tested, SAME)
            result.check = Check(
                gap.likeliest,
                result.probability,
                gap.judge_chance,
                least_chance=grading.audit_chance,
                cost_usd=0 if self._to_learn else sum(each.cost_usd or 0 for each in self.calls.receipts),
                is_withheld=bool(self._proposed) and not result.is_shadow,
            )
            if gap.scores and (own := answers[self._tested]) and (theirs := answers[self._reference]):
                result.backend, result.judge_chance = self._tested, gap.judge_chance
                result.score, result.reference_score = gap.scores
                result.output_tokens, result.reference_output_tokens = own.output_tokens, theirs.output_tokens
        if self._to_learn:
            result.label = self._label(grading).to_json()
            result.label_expires = result.time + self._route.config.text_days * DAY_S
            result.trials = {name: self._trial(name, grading) for name in self._to_learn}

    def _label(self, grading: Grading) -> Label:
        request, answers = self._request, {}
        for name in (self._reference, *self._to_learn):
            if draft := self.calls.answers[name]:
                text = None if name == self._reference else ends_of(draft.text, KEPT_CHARS)
                input_tokens = max(each.usage.input_tokens for each in self.calls.receipts_of(name))
                gap = grading.gaps.get(name, SAME)
                answers[name] = LabelledAnswer(
                    text, input_tokens, draft.output_tokens, draft.mean_logprob, gap
                )
        params = {name: request.body[name] for name in _TOOL_PARAMS + _FORMAT_PARAMS if name in request.body}
        if len(encode_json(params)) > _MOST_PARAMS_BYTES:
            params = {}
        text = ends_of(request.text, 2 * KEPT_CHARS)
        return Label(text, request.instructions, params, request.input_tokens, answers)

    def _trial(self, name: str, grading: Grading) -> Trial:
        own_usd, reference_usd = (
            sum(each.cost_usd or 0 for each in self.calls.receipts_of(one)) for one in (name, self._reference)
        )
        gap, verdicts = grading.gaps.get(name), grading.verdicts
        judge_usd = self.calls.judge_usd * verdicts[name] / (verdicts.total() or 1)
        return Trial(1, gap.likeliest if gap else 1, own_usd, judge_usd, reference_usd)


def _can_answer(backend: Backend, request: ModelRequest) -> bool:
    return backend.understands(request) and backend.has_room(request)
