"""One spot check's calls: the plan that was not followed, and then both answers to the judge."""

from dataclasses import replace

from proberoute.backends.apis import CHAT
from proberoute.backends.apis.api import output_limit
from proberoute.backends.attempt import Attempt, Receipt
from proberoute.backends.backend import Backend
from proberoute.backends.client import Json, encode_json
from proberoute.backends.judge import WHICH_ARE_RIGHT, grade_both, read_verdict
from proberoute.backends.request import ModelRequest
from proberoute.backends.usage import Usage
from proberoute.engine.execute import Nobody, execute
from proberoute.engine.route import Route
from proberoute.engine.trace import Trace
from proberoute.router.known import is_reasoning_model
from proberoute.router.plan import Plan
from proberoute.router.watching import Grades

CLIENT = "spot_checks"  # in a client key's place, for breakers, pins and spend
MAX_PROMPT_TOKENS = 250_000
_LEFT_OUT = ("stream", "stream_options", "store", "metadata")
# For a request that sets no limit of its own. Some models that do not think refuse a higher one.
_CEILING, _THINKERS_CEILING = 4096, 16_384
_THINKING_PARAMS = ("reasoning_effort", "reasoning", "thinking")
_MAX_REQUEST_BYTES = 2 * 2**20
_HIDDEN_TOKENS = 1000  # hosts add text of their own, such as a description of the tools


class NoLabel(Exception):
    """The check says nothing of either answer. Its argument says why, in one word."""


class Comparison:
    """Every call has a limit on its answer, so `most_usd` can be reserved before any is made."""

    def __init__(self, request: ModelRequest, served: str, other: Plan, route: Route, judge: Backend) -> None:
        self._request, self._served, self._route, self._judge = request, served, route, judge
        self._other = replace(other, fallbacks=other.fallbacks[:1] if other.steps[0].is_held else ())
        self.receipts: list[Receipt] = []

        body = {name: value for name, value in request.body.items() if name not in _LEFT_OUT}
        if request.api.name == "responses":
            body["store"] = False  # its default is to store
        names = [*(step.backend for step in other.steps), *self._other.fallbacks]
        backends = [route.backends[name] for name in names]
        beta = {name: value for name, value in request.headers.items() if name == "anthropic-beta"}
        self._second = _limited(ModelRequest(request.api, body, CLIENT, headers=beta), backends)
        self._second.makers = request.makers

        # The judge's tokenizer may need more tokens for the second answer than its writer's did.
        unfinished = self._for_judge(served, "")
        self._most_judged_tokens = unfinished.most_tokens + 2 * (self._second.max_output_tokens or 0)
        self.most_usd = sum(_most_usd(each, self._second, self._second.most_tokens) for each in backends)
        self.most_usd += 2 * _most_usd(judge, unfinished, self._most_judged_tokens)

    async def second_answer(self) -> Trace:
        trace = await execute(self._other, self._second, self._route, Nobody())
        self.receipts += trace.receipts
        if trace.status != 200 or not (trace.answer and trace.is_finished):
            raise NoLabel("failed")
        limit = (self._second.max_output_tokens or 0) * trace.usage.calls
        hit_our_limit = not self._request.max_output_tokens and trace.usage.output_tokens >= limit
        if trace.answer.text is None or hit_our_limit:
            raise NoLabel("too_long")
        return trace

    async def grades(self, other: str) -> tuple[Grades, Grades]:
        """Of the answer that was served, and of the other one."""
        served_first, other_second = await self._verdict(self._served, other)
        other_first, served_second = await self._verdict(other, self._served)
        return Grades(served_first, served_second), Grades(other_first, other_second)

    async def _verdict(self, first: str, second: str) -> tuple[bool, bool]:
        """Asked once only: a retry could pay twice, and a missing label does no harm."""
        question = self._for_judge(first, second)
        if question.most_tokens > self._most_judged_tokens:
            raise NoLabel("too_long")
        attempt = Attempt(question, self._judge)
        try:
            await attempt.complete()
        finally:
            self.receipts.append(attempt.receipt())
        if attempt.fault or not attempt.reading.finishes:
            raise NoLabel("failed")
        if (verdict := read_verdict(attempt.answer.text or "", WHICH_ARE_RIGHT)) is None:
            raise NoLabel("too_long" if attempt.reading.cut_off else "no_verdict")
        return verdict

    def _for_judge(self, first: str, second: str) -> ModelRequest:
        # No temperature of zero: the judge's noise is measured by how often its two verdicts differ.
        messages = grade_both(self._request.history, self._request.tools, first, second)
        return _limited(ModelRequest(CHAT, {"messages": messages}, CLIENT), [self._judge])


def _limited(request: ModelRequest, backends: list[Backend]) -> ModelRequest:
    room = min(backend.window for backend in backends) - request.input_tokens
    if room <= 0 or len(encode_json(request.body)) > _MAX_REQUEST_BYTES:
        raise NoLabel("too_long")
    if request.max_output_tokens:
        return request
    ceiling = min(_ceiling(backend, request.body) for backend in backends)
    limit = int(min(ceiling, max(room - _HIDDEN_TOKENS, 1)))
    return ModelRequest(
        request.api, request.body | {request.api.limit_field: limit}, CLIENT, 0, request.headers
    )


def _ceiling(backend: Backend, body: Json) -> int:
    thinks = any(name in backend.config.params or name in body for name in _THINKING_PARAMS)
    is_long = thinks or backend.mean_output_tokens > 1000 or is_reasoning_model(backend.config.model)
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
