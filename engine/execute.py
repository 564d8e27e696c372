"""Run one plan: ask its steps, judge their drafts, fall back if one fails, and deliver one answer."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Protocol

from proberoute.backends.attempt import Attempt
from proberoute.backends.errors import HttpError
from proberoute.backends.request import ModelRequest
from proberoute.engine.calls import Calls
from proberoute.engine.estimates import reference_cost_usd
from proberoute.engine.logs import unexpected
from proberoute.engine.route import Route
from proberoute.engine.trace import CLIENT_LEFT, DraftCheck, PlainReply, Trace
from proberoute.probes.queue import NoPredictionError
from proberoute.router.plan import Draft, Move, Plan, Step


class ClientLeftError(Exception):
    """Nobody is left to answer."""


class Client(Protocol):
    """Whoever waits for the answer."""

    request_id: str

    @property
    def has_started(self) -> bool:
        """Whether a stream's status has gone out, so that an error must be an event."""

    def waiting(self, progress: Callable[[], Trace]) -> AbstractAsyncContextManager[None]:
        """Ends its block with a ClientLeftError on a hang-up. `progress` gives the trace so far."""

    async def relay(self, answer: Attempt, on_state: Callable[[], None]) -> None: ...


class Nobody:
    """The client of a plan that runs in the background."""

    request_id, has_started = "", False

    def waiting(self, progress: Callable[[], Trace]) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def relay(self, answer: Attempt, on_state: Callable[[], None]) -> None:
        await answer.read()


async def execute(plan: Plan, request: ModelRequest, route: Route, client: Client) -> Trace:
    """It always returns a trace, since whatever went wrong, the calls so far must be paid for."""
    run = Execution(plan, request, route)
    try:
        try:
            async with client.waiting(run.trace):
                answer = await run.follow_plan() or await run.fall_back()
                await run.deliver(answer, client)
        except ClientLeftError:
            await run.abandon()
    except (Exception, asyncio.CancelledError) as error:
        run.error = unexpected(error, client.request_id)
    return run.finish()


class Execution:
    def __init__(self, plan: Plan, request: ModelRequest, route: Route) -> None:
        self._plan, self._request, self._route = plan, request, route
        self._calls = Calls(request, route, plan.fallbacks)
        self._started = time.monotonic()
        self._answer: Attempt | None = None
        self._check: DraftCheck | None = None
        self._has_left = False
        self._chosen_at: float | None = None
        self.error: HttpError | None = None

    async def follow_plan(self) -> Attempt | None:
        """The answer that the plan arrives at. None: a step failed, or could not be judged in time."""
        plan, move = self._plan, Move(step=0, delivers=False)
        attempts: dict[int, Attempt] = {}
        drafts: list[Draft] = []
        with suppress(TimeoutError, NoPredictionError):
            while not move.delivers:
                step = plan.steps[move.step]
                if (attempt := await self._calls.ask(step, self._wait_left_s)) is None:
                    return None
                if not (step.check or attempt.hit_cap):
                    return attempt
                attempts[move.step] = attempt
                drafts.append(_draft_of(attempt, move.step))
                move = await self._judge(drafts)
            return attempts[move.step]
        if any(step.check for step in plan.steps):
            self._check = DraftCheck("unchecked")
        return None

    async def fall_back(self) -> Attempt:
        """Move up, with no cap and no check. If all fail, the last failure is the answer."""
        while (backend := self._calls.next_fallback()) is not None:
            if attempt := await self._calls.ask(Step(backend)):
                return attempt
        return self._calls.last

    async def deliver(self, answer: Attempt, client: Client) -> None:
        """Relay a stream. A plain reply is left in the trace, since its headers give its cost."""
        self._answer, self._chosen_at = answer, time.monotonic()
        self._calls.keep_only(answer)
        if answer.events and (not answer.fault or (client.has_started and answer.events.fault)):
            await client.relay(answer, partial(self._remember_state, answer))
        elif not answer.fault:
            self._remember_state(answer)

    async def abandon(self) -> None:
        # SDKs hang up as soon as they have read the last event, which is no abandoning.
        self._has_left = not (self._answer and (self._answer.is_whole or self._answer.fault))
        await self._calls.wait_for_usage()

    def finish(self) -> Trace:
        self._calls.close()
        trace = self.trace()
        if trace.status == 200 and not self._route.passes_through(self._request.model):
            backend = self._route.backends[trace.backend]
            self._route.conversations.warm.remember(
                self._request, backend, trace.usage.for_calls(1), self._proposed_backend
            )
        return trace

    def trace(self) -> Trace:
        plan, answer, calls = self._plan, self._answer, self._calls
        last = answer or (calls.attempts[-1] if calls.attempts else None)
        backend = last.backend if last else self._route.backend(plan.backend, self._request)
        error = self.error or (answer.fault if answer else None)
        status = error.status if error else answer.status if answer and not self._has_left else CLIENT_LEFT
        receipts, usage = tuple(attempt.receipt() for attempt in calls.attempts), calls.usage_of(last)
        failed_over = tuple(name for name in calls.failed if name != backend.name)
        has_moved_on = last is not None and any(each.is_discarded for each in calls.before(last))
        is_plain = answer and not (error or answer.events)
        return Trace(
            plan,
            backend.name,
            "fallback" if failed_over else "escalated" if has_moved_on else plan.reason,
            status,
            receipts,
            usage,
            reference_cost_usd(self._request, plan, self._route, backend, usage, status),
            failed_over,
            dropped=tuple(last.sent.dropped) if last and last.sent else (),
            check=self._check,
            added_wait_s=self._added_wait_s,
            released_at=self._chosen_at if answer and answer.events and answer.reading.seen_tokens else None,
            is_finished=bool(answer and answer.reading.finishes),
            completion_id=last and last.reading.completion_id,
            answer=answer.answer if answer else None,
            drafts=self._whole_answers(),
            reply=PlainReply(answer.status, answer.content, answer.headers) if answer and is_plain else None,
            error=error,
        )

    def _whole_answers(self) -> dict[str, Draft]:
        """For a label to reuse. The delivered one comes last, as it may be one of several samples."""
        attempts = [*self._calls.attempts, self._answer] if self._request.keeps_text else []
        whole = (each for each in attempts if each and each.is_whole and not each.hit_cap)
        return {each.backend.name: _draft_of(each, 0) for each in whole if each.answer.text is not None}

    async def _judge(self, drafts: list[Draft]) -> Move:
        started = time.monotonic()
        async with asyncio.timeout(self._wait_left_s if not drafts[-1].hit_cap else None):
            move = await self._route.next_move(self._plan, drafts)
        if any(not draft.hit_cap for draft in drafts):
            seconds = time.monotonic() - started + ((self._check and self._check.seconds) or 0)
            self._check = DraftCheck("accepted" if move.delivers else "rejected", move.p_right, seconds)
        return move

    def _remember_state(self, answer: Attempt) -> None:
        self._route.conversations.remember(
            self._request.client,
            answer.state,
            answer.deployment,
            self._request,
            self._proposed_backend,
        )
        answer.state.clear()

    @property
    def _proposed_backend(self) -> str:
        return self._plan.proposed.backend if self._plan.proposed else ""

    @property
    def _wait_left_s(self) -> float:
        """A capped answer's thinking is not counted: the client would have waited for that anyway."""
        capped_s = sum(attempt.ready_s for attempt in self._calls.attempts if attempt.hit_cap)
        return self._route.config.max_wait_s - (time.monotonic() - self._started - capped_s)

    @property
    def _added_wait_s(self) -> float | None:
        if not (self._answer and self._chosen_at and self._plan.steps[0].is_held):
            return None
        return max(self._chosen_at - self._started - self._answer.ready_s, 0)


def _draft_of(attempt: Attempt, step: int) -> Draft:
    request, reading, usage = attempt.request, attempt.reading, attempt.usage
    text = attempt.answer.text if attempt.is_over else attempt.answer.start_beyond(0)
    if text is None:  # it is too long to read
        raise NoPredictionError("overload")
    return Draft(
        step,
        request.text,
        request.body,
        text,
        usage.output_tokens,
        mean_logprob=sum(reading.logprobs) / len(reading.logprobs) if reading.logprobs else None,
        cut_off=reading.cut_off and not attempt.hit_cap,
        hit_cap=attempt.hit_cap,
    )
