"""The calls behind one label: the answers that serving did not already pay for, and the judge's verdicts."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from proberoute.backends.apis import CHAT
from proberoute.backends.apis.api import output_limit
from proberoute.backends.attempt import Attempt
from proberoute.backends.backend import Backend
from proberoute.backends.client import Json, encode_json
from proberoute.backends.judge import WHICH_ARE_RIGHT, grade_both, read_verdict
from proberoute.backends.request import ModelRequest
from proberoute.backends.usage import Receipt, Usage
from proberoute.engine.execute import Client, execute
from proberoute.engine.route import Route
from proberoute.engine.trace import Trace
from proberoute.probes.queue import NoPredictionError
from proberoute.router.plan import Draft, Move, Plan, direct

CLIENT = "spot_checks"  # in a client key's place, for breakers, pins and spend
_MAX_PROMPT_TOKENS = 250_000
_LEFT_OUT = ("stream", "stream_options", "store", "metadata")
# For a request that sets no limit of its own. Some models that do not think refuse a higher one.
_CEILING, _THINKERS_CEILING = 4096, 16_384
_SHARE_OF_THE_CAP = 1 / 8  # that one answer may hold back, unless that buys fewer tokens than _CEILING
_THINKING_PARAMS = ("reasoning_effort", "reasoning", "thinking")
_MAX_REQUEST_BYTES = 2 * 2**20
_HIDDEN_TOKENS = 1000  # hosts add text of their own, such as a description of the tools


class NoLabel(Exception):
    """The check says nothing of either answer. Its argument says why, in one word."""


class LabelCalls:
    """Every call has a limit on its answer, so `most_usd` can be reserved before any is made.

    None is retried: that could pay twice, and a missing label does no harm.
    """

    def __init__(
        self, request: ModelRequest, served: Trace, route: Route, judge: Backend, names: Sequence[str]
    ) -> None:
        """`names` are the backends whose answers may be wanted, the reference too."""
        if not request.is_repeatable:
            raise NoLabel("unrepeatable")
        if request.input_tokens > _MAX_PROMPT_TOKENS or served.backend not in served.drafts:
            raise NoLabel("too_long")
        self._request, self._served, self._route, self._judge = request, served, route, judge
        self.answers: dict[str, Draft | None] = dict(served.drafts)  # None: it failed
        self.receipts: list[Receipt] = []
        self.judge_usd = 0.0
        self._answer_receipts = list(served.receipts)

        body = {name: value for name, value in request.body.items() if name not in _LEFT_OUT}
        if request.api.name == "responses":
            body["store"] = False  # its default is to store
        beta = {name: value for name, value in request.headers.items() if name == "anthropic-beta"}
        again = ModelRequest(request.api, body, CLIENT, headers=beta)
        self._requests = {
            name: self._limited(again, route.backends[name]) for name in names if name not in self.answers
        }
        for each in self._requests.values():
            each.makers, each.keeps_text = request.makers, True

        # The judge's tokenizer may need more tokens for an answer than its writer's did.
        unfinished = self._for_judge("".join(each.text for each in served.drafts.values()), "")
        most = self._affordable_tokens(judge)
        limits = sorted(min(each.max_output_tokens or 0, most) for each in self._requests.values())
        self._most_judged_tokens = unfinished.most_tokens + 2 * sum(limits[-2:])
        self._verdict_usd = _most_usd(judge, unfinished, self._most_judged_tokens)

    def most_usd(self, verdicts: int) -> float:
        calls = self._requests.items()
        answers_usd = sum(
            _most_usd(self._route.backends[name], each, each.most_tokens) for name, each in calls
        )
        return answers_usd + verdicts * self._verdict_usd

    def receipts_of(self, name: str) -> list[Receipt]:
        return [each for each in self._answer_receipts if each.backend == name and each.result != "capped"]

    async def answer(self, name: str) -> Draft | None:
        if name in self.answers:
            return self.answers[name]
        asked = self._requests[name]
        trace = await execute(direct(name, "label"), asked, self._route, Client())
        self.receipts += trace.receipts
        self._answer_receipts += trace.receipts
        draft = trace.drafts.get(name) if trace.status == 200 and trace.is_finished else None
        limit = asked.max_output_tokens or 0
        is_cut = draft and draft.output_tokens >= limit != self._request.max_output_tokens
        if is_cut and name == self._route.reference.name:
            raise NoLabel("too_long")  # our own limit cut it, so there is nothing fair to compare with
        # A second try may be shorter than the one that hit a plan's cap, which would make caps look harmless.
        capped = [each.usage.output_tokens + 1 for each in self._served.discarded if each.backend == name]
        self.answers[name] = draft and replace(draft, output_tokens=max([draft.output_tokens, *capped]))
        return self.answers[name]

    async def outcome_of(self, plan: Plan) -> str:
        """The backend whose answer a plan would have delivered, had it been followed."""
        move, drafts = Move(step=0, delivers=False), list[Draft]()
        while not move.delivers:
            step = plan.steps[move.step]
            if (draft := await self.answer(step.backend)) is None:
                return self._route.reference.name
            hit_cap = draft.output_tokens > (step.max_output_tokens or draft.output_tokens)
            if not (step.check or hit_cap):
                break
            drafts.append(replace(draft, step=move.step, hit_cap=hit_cap))
            try:
                move = await self._route.next_move(plan, drafts)
            except NoPredictionError:
                return self._route.reference.name
        return plan.steps[move.step].backend

    async def verdict(self, first: str, second: str) -> tuple[bool, bool]:
        """Whether each is right."""
        question = self._for_judge(first, second)
        if question.most_tokens > self._most_judged_tokens:
            raise NoLabel("too_long")
        attempt = Attempt(question, self._judge)
        try:
            await attempt.complete()
        finally:
            self.receipts.append(receipt := attempt.receipt())
            self.judge_usd += receipt.cost_usd or 0
        if attempt.fault or not attempt.reading.finishes:
            raise NoLabel("failed")
        if (verdict := read_verdict(attempt.answer.text or "", WHICH_ARE_RIGHT)) is None:
            raise NoLabel("too_long" if attempt.reading.cut_off else "no_verdict")
        return verdict

    def _for_judge(self, first: str, second: str) -> ModelRequest:
        # No temperature of zero: the judge's noise is measured by how often two of its verdicts differ.
        messages = grade_both(self._request.history, self._request.tools, first, second)
        return self._limited(ModelRequest(CHAT, {"messages": messages}, CLIENT), self._judge)

    def _limited(self, request: ModelRequest, backend: Backend) -> ModelRequest:
        room = backend.window - request.input_tokens
        if room <= 0 or len(encode_json(request.body)) > _MAX_REQUEST_BYTES:
            raise NoLabel("too_long")
        most = self._affordable_tokens(backend)
        if request.max_output_tokens:
            body = request.api.with_limit(request.body, most) or request.body
        else:
            limit = min(most, _ceiling(backend, request.body), max(room - _HIDDEN_TOKENS, 1))
            body = request.body | {request.api.limit_field: int(limit)}
        return ModelRequest(request.api, body, CLIENT, headers=request.headers)

    def _affordable_tokens(self, backend: Backend) -> int:
        """A label reserves its worst case. Were that most of the day's cap, little could be spent."""
        settings, price = self._route.config.labelling, backend.price
        assert settings and price
        tokens = _SHARE_OF_THE_CAP * settings.daily_cap_usd * 1e6 / (price.output or 1e-9)
        return int(min(max(tokens, _CEILING), sys.maxsize))


def _ceiling(backend: Backend, body: Json) -> int:
    thinks = any(name in backend.config.params or name in body for name in _THINKING_PARAMS)
    is_long = thinks or backend.mean_output_tokens > 1000 or backend.known.is_openai_reasoner
    return _THINKERS_CEILING if is_long else _CEILING


def _most_usd(backend: Backend, request: ModelRequest, input_tokens: int) -> float:
    """At the dearest rate for a prompt, which may be that of writing it to a cache."""
    assert backend.price
    tokens = input_tokens + _HIDDEN_TOKENS
    limit = output_limit(backend.config.params) or request.max_output_tokens or 0
    usages = (
        Usage(tokens, limit),
        Usage(tokens, limit, cache_write_tokens=tokens, cache_write_1h_tokens=tokens),
    )
    return backend.config.calls * max(usage.cost_usd(backend.price) for usage in usages)
