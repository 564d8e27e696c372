"""The client's end of a generation: its headers, its heartbeats, and the one answer that it is sent."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from proberoute.backends.attempt import Attempt
from proberoute.backends.errors import Headers
from proberoute.backends.request import ModelRequest
from proberoute.backends.usage import Receipt
from proberoute.engine.execute import Client, Execution
from proberoute.engine.trace import CLIENT_LEFT, Trace, draft_cost_usd
from proberoute.router.plan import Step
from proberoute.server.exchange import Exchange

HEARTBEAT = b": keep-alive\n\n"
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class HttpClient(Client):
    """Until a stream has been sent more than comments, any backend can still be the one that answers."""

    _run: Execution
    _events_sent, _has_sent_end = 0, False

    def __init__(self, exchange: Exchange, request: ModelRequest, heartbeat_s: float) -> None:
        self._exchange, self._request, self._heartbeat_s = exchange, request, heartbeat_s
        self.request_id, self._connection = exchange.request_id, exchange.connection

    @contextmanager
    def waiting(self, run: Execution) -> Iterator[None]:
        self._run = run
        heartbeats = asyncio.create_task(self._keep_alive()) if self._request.streams else None
        try:
            with self._exchange.while_client_waits():
                yield
        finally:
            if heartbeats:
                heartbeats.cancel()

    async def relay(self, stream: Attempt) -> None:
        exchange, events = self._exchange, stream.events
        assert events
        if stream.fault and not (exchange.status and events.fault):
            return  # `finish` tells of it, with a status if that can still be done
        if not exchange.status:
            await self._start_stream(stream.headers)
        elif dict(exchange.notes) != self._note():  # too late for the headers
            self._connection.write(b"".join(b": %s: %s\n" % each for each in exchange.note_headers()) + b"\n")
        try:
            await stream.relay(self._connection, self._run.remember_state)
        finally:
            self._events_sent, self._has_sent_end = events.count, events.has_ended

    async def finish(self, trace: Trace) -> None:
        """Send what is left once the request has been counted: a plain reply, an error, or a stream's end."""
        exchange, answer, error = self._exchange, self._run.answer, self._run.error
        if exchange.status:
            if error and not self._has_sent_end:
                self._connection.write(self._request.api.error_event(error.as_object(), self._events_sent))
            await exchange.finish()
            return
        notes = self._note()
        if error:
            await exchange.reply_error(error)
        elif answer and trace.status != CLIENT_LEFT:
            if trace.is_priced:
                notes["cost-usd"], notes["saving-usd"] = _usd(trace.cost_usd), _usd(trace.saving_usd)
            await exchange.reply(answer.status, answer.content, answer.headers)

    async def _keep_alive(self) -> None:
        quiet_s = 0.0
        while True:
            await asyncio.sleep(self._heartbeat_s - quiet_s)
            await self._connection.wait_for_room()
            if (quiet_s := time.monotonic() - self._connection.wrote_at) >= self._heartbeat_s:
                if not self._exchange.status:
                    await self._start_stream(())
                self._connection.write(HEARTBEAT)
                quiet_s = 0

    async def _start_stream(self, headers: Headers) -> None:
        self._note()
        named = dict(headers)
        await self._exchange.start(
            200, [*headers, *(each for each in _STREAM_HEADERS if each[0] not in named)]
        )

    def _note(self) -> dict[str, str]:
        """Bring our headers up to date."""
        notes, run, check = self._exchange.notes, self._run, self._run.check
        sent = run.latest and run.latest.sent
        notes.update(backend=run.backend, reason=run.reason, dropped=",".join(sent.dropped) if sent else "")
        notes["fallback-from"] = ",".join(run.failed_over)
        if run.plan.steps[0].is_held:
            receipts = [attempt.receipt() for attempt in run.attempts]
            thrown_usd, added_s = draft_cost_usd(receipts), run.added_wait_s
            notes["plan"] = ", ".join(map(_step_label, run.plan.steps))
            notes["steps"] = ", ".join(map(_receipt_label, receipts))
            notes["check"] = check.result if check else ""
            notes["p-answer-right"] = f"{check.p_right:.4f}" if check and check.p_right is not None else ""
            notes["draft-cost-usd"] = "" if thrown_usd is None else _usd(thrown_usd)
            notes["added-wait-s"] = "" if added_s is None else f"{added_s:.3f}"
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
