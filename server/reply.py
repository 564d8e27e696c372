"""The client's end of a generation: its headers, its heartbeats, and the one answer that it is sent."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from proberoute.backends.attempt import Attempt, Receipt
from proberoute.backends.errors import Headers
from proberoute.backends.request import ModelRequest
from proberoute.engine.trace import Trace
from proberoute.router.plan import Step
from proberoute.server.exchange import Exchange

HEARTBEAT = b": keep-alive\n\n"
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class HttpClient:
    """Until a stream has been sent more than comments, any backend can still be the one that answers."""

    def __init__(self, exchange: Exchange, request: ModelRequest, heartbeat_s: float) -> None:
        self._exchange, self._request, self._heartbeat_s = exchange, request, heartbeat_s
        self.request_id, self._last_write = exchange.request_id, time.monotonic()
        self._answer: Attempt | None = None

    @property
    def has_started(self) -> bool:
        return self._exchange.status is not None

    @asynccontextmanager
    async def waiting(self, progress: Callable[[], Trace]) -> AsyncIterator[None]:
        self._progress = progress
        heartbeats = asyncio.create_task(self._keep_alive()) if self._request.streams else None
        try:
            async with self._exchange.while_client_waits():
                yield
        finally:
            if heartbeats:
                heartbeats.cancel()

    async def relay(self, answer: Attempt, on_state: Callable[[], None]) -> None:
        self._answer, exchange, sent_notes = answer, self._exchange, dict(self._exchange.notes)
        if not self.has_started:
            await self._start_stream(answer.headers)
        elif self._note(self._progress()) != sent_notes:  # too late for the headers
            await self._write(b"".join(b": %s: %s\n" % header for header in exchange.note_headers()) + b"\n")
        await asyncio.create_task(answer.relay(self._write, on_state))  # so that a chunk wakes it alone

    async def finish(self, trace: Trace) -> None:
        """Send what the trace still holds for the client: a plain reply, an error, or a stream's end."""
        exchange, events = self._exchange, self._answer and self._answer.events
        if self.has_started:
            if trace.error and not (events and events.has_ended):
                await exchange.write(
                    self._request.api.error_event(trace.error.as_object(), events.count if events else 0)
                )
            await exchange.finish()
            return
        self._note(trace)
        if trace.error:
            await exchange.reply_error(trace.error)
        elif trace.reply:
            if trace.is_priced:
                exchange.notes.update(
                    {"cost-usd": _usd(trace.cost_usd), "saving-usd": _usd(trace.saving_usd)}
                )
            await exchange.reply(*trace.reply)

    async def _keep_alive(self) -> None:
        """A slow tick costs less than a timer for each event."""
        while True:
            await asyncio.sleep(min(self._heartbeat_s / 2, 1))
            if time.monotonic() - self._last_write >= self._heartbeat_s:
                if not self.has_started:
                    await self._start_stream(())
                await self._write(HEARTBEAT)

    async def _start_stream(self, headers: Headers) -> None:
        self._note(self._progress())
        await self._exchange.start(
            200, [*headers, *(each for each in _STREAM_HEADERS if each[0] not in dict(headers))]
        )

    def _write(self, data: bytes) -> Awaitable[None]:
        self._last_write = time.monotonic()
        return self._exchange.write(data)

    def _note(self, trace: Trace) -> dict[str, str]:
        notes, check = self._exchange.notes, trace.check
        notes.update(backend=trace.backend, reason=trace.reason, dropped=",".join(trace.dropped))
        notes["fallback-from"] = ",".join(trace.failed_over)
        if trace.plan.steps[0].is_held:
            notes["plan"] = ", ".join(_step_label(step) for step in trace.plan.steps)
            notes["steps"] = ", ".join(map(_receipt_label, trace.receipts))
            notes["check"] = check.result if check else ""
            notes["p-answer-right"] = f"{check.p_right:.4f}" if check and check.p_right is not None else ""
            notes["draft-cost-usd"] = "" if trace.draft_cost_usd is None else _usd(trace.draft_cost_usd)
            notes["added-wait-s"] = "" if trace.added_wait_s is None else f"{trace.added_wait_s:.3f}"
        return notes


def _step_label(step: Step) -> str:
    cap = f";cap={step.max_output_tokens}" if step.max_output_tokens else ""
    return f"{step.backend}{cap}{';check' * bool(step.check)}"


def _receipt_label(receipt: Receipt) -> str:
    if receipt.result == "abandoned":  # it is still being written
        return receipt.backend
    return f"{receipt.backend};result={receipt.result};usd={_usd(receipt.cost_usd or 0)}"


def _usd(amount: float) -> str:
    return f"{amount:.9f}"
