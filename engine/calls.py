"""The calls that one request makes: a step at each of its backend's deployments, until one answers."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import takewhile

from proberoute.backends.attempt import Attempt
from proberoute.backends.backend import Backend
from proberoute.backends.client import Deployment
from proberoute.backends.request import ModelRequest
from proberoute.backends.usage import Usage, summed
from proberoute.engine.route import Route
from proberoute.engine.samples import pick_sample
from proberoute.router.plan import Step


class Calls:
    last: Attempt  # the answer or the failure of the step that was asked last

    def __init__(self, request: ModelRequest, route: Route, fallbacks: Sequence[str]) -> None:
        self._request, self._route = request, route
        self._fallbacks = list(fallbacks)
        self.attempts: list[Attempt] = []
        self.failed: list[str] = []  # the backends that failed, or were skipped

    def next_fallback(self) -> str | None:
        return self._fallbacks.pop(0) if self._fallbacks else None

    async def ask(self, step: Step, wait_left_s: float = 0) -> Attempt | None:
        """None if it failed. A held step raises a TimeoutError once it has added `wait_left_s`."""
        backend = self._route.backend(step.backend, self._request)
        self._set_aside()
        if not step.is_held and step.backend in self._fallbacks:
            self._fallbacks.remove(step.backend)
        deployments, fault = backend.deployments_for(self._request), None
        for deployment in deployments:
            is_last_hope = not (self._fallbacks or fault) and deployment is deployments[-1]
            if deployment.breaker.admits(self._request.client) or is_last_hope:
                async with asyncio.timeout(wait_left_s) if step.check else nullcontext():
                    self.last = await self._call(step, backend, deployment, wait_left_s)
                if (fault := self.last.fault) is None:
                    return self.last
                if fault.blames_the_request or fault.code == "botched":  # it would fare the same elsewhere
                    break
        if fault and fault.blames_the_request and backend.is_reference and not step.is_held:
            self._fallbacks.clear()  # it would have failed without the gateway too
        self.failed += [backend.name] * (backend.name not in self.failed)
        return None

    def keep_only(self, answer: Attempt) -> None:
        """A draft may be delivered after all, once later steps have been asked."""
        self._set_aside(but=answer)
        for attempt in self._siblings(answer):
            attempt.is_discarded = False

    def before(self, attempt: Attempt) -> list[Attempt]:
        return list(takewhile(lambda each: each is not attempt, self.attempts))

    def usage_of(self, answer: Attempt | None) -> Usage:
        """With that of the other samples that it was picked from."""
        if answer is None or not answer.backend.config.samples:
            return answer.usage if answer else Usage()
        usages = [usage for attempt in self._siblings(answer) if (usage := attempt.usage).input_tokens]
        return summed(usages, calls=len(usages) or 1)

    async def wait_for_usage(self) -> None:
        await asyncio.gather(*(attempt.wait_for_usage() for attempt in self.attempts))

    def close(self) -> None:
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
                attempt.backend.note_answer(request, deployment, attempt.usage)
            elif attempt.fault and attempt.fault.code == "unreachable":
                deployment.breaker.failed(None)
            elif attempt.fault and attempt.fault.is_outage and not is_at_fault:
                deployment.breaker.failed(request.client)

    async def _call(
        self, step: Step, backend: Backend, deployment: Deployment, wait_left_s: float
    ) -> Attempt:
        if backend.config.samples:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(self._sample(step, backend, deployment, number))
                    for number in range(backend.config.calls)
                ]
            samples = [task.result() for task in tasks]
            return await pick_sample(samples, self.usage_of(samples[0]), self._route.pickers[backend.name])
        attempt = await self._start(step, backend, deployment)
        if step.check:
            await attempt.read()
        elif attempt.sent and attempt.sent.is_capped:  # the wait that it adds begins with its first words
            await attempt.read(lambda: attempt.reading.has_text)
            async with asyncio.timeout(wait_left_s):
                await attempt.read()
        else:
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
            # Nothing was sent, and a gateway that is short of CPU can miss its own deadline to connect.
            return await started(asks_usage)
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

    def _siblings(self, answer: Attempt) -> list[Attempt]:
        is_sampled = answer.backend.config.samples
        return [each for each in self.attempts if each.backend is answer.backend] if is_sampled else [answer]
