"""Run one plan: ask its steps, judge their drafts, fall back if one fails, and deliver one answer."""

import asyncio
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import takewhile

from proberoute.backends.attempt import Attempt
from proberoute.backends.backend import Backend
from proberoute.backends.client import Deployment
from proberoute.backends.errors import HttpError
from proberoute.backends.request import ModelRequest
from proberoute.backends.usage import Usage, summed
from proberoute.engine.logs import unexpected
from proberoute.engine.route import Route
from proberoute.engine.samples import pick_sample
from proberoute.engine.trace import CLIENT_LEFT, DraftCheck, Trace, reference_cost_usd
from proberoute.probes.queue import NoPredictionError
from proberoute.router.plan import Draft, Move, Plan, Step


class ClientLeftError(Exception):
    """Nobody is left to answer."""


class Client:
    """Whoever waits for the answer. This one never leaves and is sent nothing, as suits a label."""

    request_id = ""

    def waiting(self, run: "Execution") -> AbstractContextManager[None]:
        """Ends its block with a ClientLeftError on a hang-up."""
        return nullcontext()

    async def relay(self, stream: Attempt) -> None:
        await stream.read()


async def execute(plan: Plan, request: ModelRequest, route: Route, client: Client) -> Trace:
    """It always returns a trace, since whatever went wrong, the calls so far must be paid for."""
    run = Execution(plan, request, route)
    try:
        try:
            with client.waiting(run):
                answer = await run.follow_plan() or await run.fall_back()
                run.choose(answer)
                if answer.events:  # a plain reply is sent later, since its headers give its cost
                    await client.relay(answer)
                elif not answer.fault:
                    run.remember_state()
        except ClientLeftError:
            await run.abandon()
    except (Exception, asyncio.CancelledError) as error:
        run.error = unexpected(error, client.request_id)
    return run.finish()


class Execution:
    answer: Attempt | None = None  # the one that was chosen, which may be a failure
    check: DraftCheck | None = None
    error: HttpError | None = None  # a bug or a shutdown; once it is finished, also the answer's fault
    _last_asked: Attempt  # the answer or the failure of the latest step
    _chosen_at: float | None = None
    _has_left = False

    def __init__(self, plan: Plan, request: ModelRequest, route: Route) -> None:
        self.plan, self._request, self._route = plan, request, route
        self.attempts: list[Attempt] = []
        self._fallbacks = list(plan.fallbacks)
        self._failed: list[str] = []  # the backends that failed, or were skipped
        self._proposed = plan.proposed.backend if plan.proposed else ""
        self._started = time.monotonic()

    async def follow_plan(self) -> Attempt | None:
        """The answer that the plan arrives at. None: a step failed, or could not be judged in time."""
        plan, move = self.plan, Move(step=0, delivers=False)
        attempts: dict[int, Attempt] = {}
        drafts: list[Draft] = []
        with suppress(TimeoutError, NoPredictionError):
            while not move.delivers:
                step = plan.steps[move.step]
                if (attempt := await self._ask(step)) is None:
                    return None
                if not (step.check or attempt.hit_cap):
                    return attempt
                attempts[move.step] = attempt
                drafts.append(_draft_of(attempt, move.step))
                move = await self._judge(drafts)
            return attempts[move.step]
        if any(step.check for step in plan.steps):
            self.check = DraftCheck("unchecked")
        return None

    async def fall_back(self) -> Attempt:
        """Move up, with no cap and no check. If all fail, the last failure is the answer."""
        while self._fallbacks:
            if attempt := await self._ask(Step(self._fallbacks.pop(0))):
                return attempt
        return self._last_asked

    def choose(self, answer: Attempt) -> None:
        """It may be an earlier draft, which is delivered after all."""
        self.answer, self._chosen_at = answer, time.monotonic()
        self._set_aside(but=answer)
        for attempt in self._samples_of(answer):
            attempt.is_discarded = False

    def remember_state(self) -> None:
        """Note who made the answer's state so far, before the client can send it back."""
        if (answer := self.answer) and answer.state:
            conversations, request = self._route.conversations, self._request
            conversations.remember(request.client, answer.state, answer.deployment, request, self._proposed)
            answer.state.clear()

    async def abandon(self) -> None:
        # SDKs hang up as soon as they have read the last event, which is no abandoning.
        self._has_left = not (self.answer and (self.answer.is_whole or self.answer.fault))
        await asyncio.gather(*(attempt.wait_for_usage() for attempt in self.attempts))

    def finish(self) -> Trace:
        """Hang up on all, and sum it all up."""
        self._close()
        plan, request, route, answer, latest = self.plan, self._request, self._route, self.answer, self.latest
        error = self.error = self.error or (answer.fault if answer else None)
        status = error.status if error else answer.status if answer and not self._has_left else CLIENT_LEFT
        backend = latest.backend if latest else route.backend(plan.backend, request)
        usage = self._usage_of(latest) if latest else Usage()
        trace = Trace(
            plan,
            backend.name,
            self.reason,
            status,
            tuple(attempt.receipt() for attempt in self.attempts),
            usage,
            reference_cost_usd(request, plan, route, backend, usage, status),
            self.failed_over,
            self.check,
            self.added_wait_s,
            released_at=self._chosen_at if answer and answer.events and answer.reading.seen_tokens else None,
            is_finished=bool(answer and answer.reading.finishes),
            completion_id=latest and latest.reading.completion_id,
            text=answer.answer.text if answer and request.keeps_text else None,
            drafts=self._whole_answers() if request.keeps_text else {},
        )
        if status == 200 and not backend.passes_through:
            route.conversations.warm.remember(request, backend, usage.for_calls(1), self._proposed)
        return trace

    @property
    def latest(self) -> Attempt | None:
        """The answer, or until there is one, the last call."""
        return self.answer or (self.attempts[-1] if self.attempts else None)

    @property
    def backend(self) -> str:
        return latest.backend.name if (latest := self.latest) else self.plan.backend

    @property
    def failed_over(self) -> tuple[str, ...]:
        return tuple(name for name in self._failed if name != self.backend)

    @property
    def reason(self) -> str:
        if self.failed_over:
            return "fallback"
        earlier = takewhile(lambda each: each is not self.latest, self.attempts)
        return "escalated" if any(each.is_discarded for each in earlier) else self.plan.reason

    @property
    def added_wait_s(self) -> float | None:
        if not (self.answer and self._chosen_at and self.plan.steps[0].is_held):
            return None
        return max(self._chosen_at - self._started - self.answer.ready_s, 0)

    async def _ask(self, step: Step) -> Attempt | None:
        """At each deployment in turn. None: all failed. A held step that takes too long is a TimeoutError."""
        backend, request = self._route.backend(step.backend, self._request), self._request
        self._set_aside()
        if not step.is_held and step.backend in self._fallbacks:
            self._fallbacks.remove(step.backend)
        deployments, fault = backend.deployments_for(request), None
        for deployment in deployments:
            is_last_hope = not (self._fallbacks or fault) and deployment is deployments[-1]
            if deployment.breaker.admits(request.client) or is_last_hope:
                async with asyncio.timeout(self._wait_left_s) if step.check else nullcontext():
                    self._last_asked = await self._call(step, backend, deployment)
                if (fault := self._last_asked.fault) is None:
                    return self._last_asked
                if fault.blames_the_request or fault.code == "botched":  # it would fare the same elsewhere
                    break
        if fault and fault.blames_the_request and backend.is_reference and not step.is_held:
            self._fallbacks.clear()  # it would have failed without the gateway too
        if backend.name not in self._failed:
            self._failed.append(backend.name)
        return None

    async def _call(self, step: Step, backend: Backend, deployment: Deployment) -> Attempt:
        """Read as much of the answer as is needed to choose it."""
        if backend.config.samples:
            async with asyncio.TaskGroup() as group:
                calls = (self._sample(step, backend, deployment, at) for at in range(backend.config.calls))
                tasks = [group.create_task(call) for call in calls]
            samples = [task.result() for task in tasks]
            return await pick_sample(samples, self._usage_of(samples[0]), self._route.pickers[backend.name])
        wait_left_s = self._wait_left_s if step.is_held else 0
        attempt = await self._start(step, backend, deployment)
        if step.check:
            await attempt.read()
        elif attempt.sent and attempt.sent.is_capped:  # the wait that it adds begins with its first words
            await attempt.read(lambda: attempt.reading.has_text)
            async with asyncio.timeout(wait_left_s):
                await attempt.read()
        elif attempt.events:
            await attempt.read_opening()
        return attempt

    async def _sample(self, step: Step, backend: Backend, deployment: Deployment, number: int) -> Attempt:
        attempt = await self._start(step, backend, deployment, number)
        await attempt.read()
        return attempt

    async def _start(
        self, step: Step, backend: Backend, deployment: Deployment, sample: int | None = None
    ) -> Attempt:
        request = self._request
        # What the reference says is relayed as it is. A provider's tools may have acted, and must not again.
        is_strict = bool(self._fallbacks) and not (backend.is_reference or request.needs_provider)

        async def started(asks_usage: bool) -> Attempt:
            attempt = Attempt(request, backend, deployment, step.max_output_tokens, sample, is_strict)
            self.attempts.append(attempt)
            await attempt.start(asks_usage)
            return attempt

        attempt = await started(asks_usage := backend.gives_stream_usage)
        if not (fault := attempt.fault):
            return attempt
        if (fault.code, fault.status) == ("unreachable", 504) and not self._fallbacks:
            return await started(asks_usage)  # nothing was sent, and there is nowhere else to go
        we_added_options = asks_usage and request.streams and "stream_options" not in request.body
        if we_added_options and fault.code == "rejected" and b"stream_options" in fault.as_body(""):
            attempt = await started(asks_usage=False)
            backend.gives_stream_usage = bool(attempt.fault)  # only a success shows that it was our field
        return attempt

    def _set_aside(self, but: Attempt | None = None) -> None:
        """The plan has moved on from every call so far."""
        for attempt in self.attempts:
            if attempt is not but:
                attempt.is_discarded = not attempt.fault
                attempt.close()

    def _samples_of(self, answer: Attempt) -> list[Attempt]:
        is_sampled = answer.backend.config.samples
        return [each for each in self.attempts if each.backend is answer.backend] if is_sampled else [answer]

    def _usage_of(self, answer: Attempt) -> Usage:
        """With that of the other samples that it was picked from."""
        if not answer.backend.config.samples:
            return answer.usage
        usages = [usage for attempt in self._samples_of(answer) if (usage := attempt.usage).input_tokens]
        return summed(usages, calls=len(usages) or 1)

    def _close(self) -> None:
        """Hang up on all, and tell each backend how it did."""
        request, results = self._request, dict[Deployment, Attempt]()
        for attempt in self.attempts:
            attempt.close()
            if not attempt.backend.passes_through and (attempt.is_whole or attempt.deployment not in results):
                results[attempt.deployment] = attempt
        # A request that the last backend refused as wrong may well have caused the failures before that.
        is_at_fault = bool(self.attempts and (fault := self.attempts[-1].fault) and fault.blames_the_request)
        for deployment, attempt in results.items():
            if attempt.is_whole:
                deployment.breaker.succeeded(request.client)
                attempt.backend.note_answer(request, deployment, attempt.usage, attempt.seconds)
            elif attempt.fault and attempt.fault.code == "unreachable":
                deployment.breaker.failed(None)
            elif attempt.fault and attempt.fault.is_outage and not is_at_fault:
                deployment.breaker.failed(request.client)

    async def _judge(self, drafts: list[Draft]) -> Move:
        started = time.monotonic()
        async with asyncio.timeout(self._wait_left_s if not drafts[-1].hit_cap else None):
            move = await self._route.next_move(self.plan, drafts)
        if any(not draft.hit_cap for draft in drafts):
            seconds = time.monotonic() - started + ((self.check and self.check.seconds) or 0)
            self.check = DraftCheck("accepted" if move.delivers else "rejected", move.p_right, seconds)
        return move

    def _whole_answers(self) -> dict[str, Draft]:
        """For a label to reuse. The delivered one comes last, as it may be one of several samples."""
        whole = (
            each for each in (*self.attempts, self.answer) if each and each.is_whole and not each.hit_cap
        )
        return {each.backend.name: _draft_of(each, 0) for each in whole if each.answer.text is not None}

    @property
    def _wait_left_s(self) -> float:
        """A capped answer's thinking is not counted: the client would have waited for that anyway."""
        capped_s = sum(attempt.ready_s for attempt in self.attempts if attempt.hit_cap)
        return self._route.config.max_wait_s - (time.monotonic() - self._started - capped_s)


def _draft_of(attempt: Attempt, step: int) -> Draft:
    request, reading, usage = attempt.request, attempt.reading, attempt.usage
    if (text := attempt.answer.text) is None:  # it is too long to read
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
