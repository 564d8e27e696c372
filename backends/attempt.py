"""One call to one model: the only place that sends a generation, reads its reply and bills it."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cached_property, partial

from proberoute.backends.apis.api import Reading
from proberoute.backends.backend import Backend
from proberoute.backends.botches import botch_in
from proberoute.backends.client import (
    CALL_ERRORS,
    NETWORK_ERRORS,
    Call,
    Deployment,
    Json,
    Tap,
    encode_json,
    json_object,
)
from proberoute.backends.faults import BackendFault, broken_reply, reported_fault, status_fault
from proberoute.backends.memory import work_on
from proberoute.backends.outgoing import Outgoing, outgoing
from proberoute.backends.request import ModelRequest
from proberoute.backends.state import State
from proberoute.backends.stream import EventReader, Outlet
from proberoute.backends.transcript import Transcript
from proberoute.backends.translate.events import TranslatedEvents, in_clients_form, untranslatable
from proberoute.backends.translate.reply import ReplyWriter
from proberoute.backends.translate.request import UntranslatableError
from proberoute.backends.usage import Receipt, Usage

HOLD_S = 3  # how long a stream's events wait for its first words, in case a fault follows them
_CALL_HOLD_S = 30
MAX_HELD_BYTES = 64 * 2**20
_AFTER_THE_END_S = 2  # for what follows a stream's last event, such as the end of its connection
_USAGE_WAIT_S, _QUIET_S = 10, 0.5
_ALWAYS_READ_TOKENS = 2048  # the least that a server cuts a prompt to
_LONGEST_ANSWER_TOKENS = 128_000  # that a model writes, whatever limit it is given
_ERRORS = (*CALL_ERRORS, UntranslatableError)


class Attempt(Call):
    """`start` it, `read` as far as is needed to judge it, and then `relay` it or not. Always `close` it.

    None of these raises for a backend's fault: that is left in `fault`.
    """

    sent: Outgoing | None = None
    events: EventReader | None = None  # None: the reply is not a stream
    content = b""  # a plain reply, as the client gets it
    is_discarded = False  # the plan threw its answer away
    translated: ReplyWriter | None = None  # None: the backend speaks the client's API
    _shown_usage: Usage | None = None
    _first_words_at: float | None = None
    _reported: Usage | None = None  # kept once it can change no more

    def __init__(
        self,
        request: ModelRequest,
        backend: Backend,
        deployment: Deployment | None = None,
        cap: int | None = None,
        sample: int | None = None,
        is_strict: bool = False,
    ) -> None:
        """`cap` is our own limit on the answer. If `is_strict`, a botched answer is a fault too."""
        super().__init__(deployment or backend.deployments[0])
        self.request, self.backend, self.api = request, backend, backend.api_for(request)
        self._cap, self._sample, self._is_strict = cap, sample, is_strict
        self.reading, self.reply = Reading(), Json()
        self._held_chunks, self._held_bytes = list[bytes](), 0

    async def start(self, asks_usage: bool = True) -> None:
        """Send it. A plain reply is read whole, and a stream not at all."""
        request, deployment = self.request, self.deployment
        prepare = partial(outgoing, request, self.backend, deployment, self._cap, self._sample, asks_usage)
        try:
            sent = await work_on(request.size_bytes, prepare)
            self.sent = sent._replace(content=b"")  # a failed attempt outlives its call, and must not keep it
            self.translated = sent.translation.reply() if sent.translation else None
            query = "" if self.translated else request.query
            kind = await self._send("POST", self.api.path, sent.content, sent.headers, query)
            if self.status < 300 and ("event-stream" in kind or (request.streams and "json" not in kind)):
                self.events = self._event_reader(sent.hides_usage)
            else:
                content = await self._read_whole(request.memory)
                self.reply = await work_on(len(content), partial(json_object, content))
                self._read_plain(content)
        except _ERRORS as error:
            self._fail(error)

    async def complete(self) -> None:
        """The whole call, for a caller that has no client."""
        try:
            await self.start()
            await self.read()
        finally:
            self.close()

    async def read(self, enough: Callable[[], object] = lambda: False) -> None:
        """Hold a stream's events, to its end or until `enough` says so. Safe to cancel."""
        try:
            while self.events and not (self.is_over or self.fault or enough()):
                chunk = await self._next_chunk()
                self._held_bytes += len(chunk)
                if self._held_bytes > MAX_HELD_BYTES:
                    raise broken_reply(self.deployment, f"over {MAX_HELD_BYTES // 2**20} MB of it were held")
                self.request.memory.take(2 * len(chunk))
                self._held_chunks.append(chunk)
                self._feed(chunk)
                if self.reading.has_text and not self._first_words_at:
                    self._first_words_at = time.monotonic()
                if self.events.fault:  # another backend may take over, so its last events are not waited for
                    self.fault = self.events.fault
                    return
                if not self.is_over:
                    self._check_prompt_was_read()
            if self.events and self.is_over and not self.fault:
                self._check_answer()
        except _ERRORS as error:
            self._fail(error)

    async def read_opening(self) -> None:
        """Hold a stream's events until it is likely to be an answer, but not for long."""
        if not (events := self.events):
            return
        reading, backend, tokens = self.reading, self.backend, self.request.input_tokens
        # Chat tells only at its end that a prompt was cut. So wait for that at each new size of prompt,
        # and however long it takes at a size that this backend has cut before.
        if self._is_strict and tokens > (backend.cuts_prompts_at or math.inf):
            await self.read()
            return
        proven = max(_ALWAYS_READ_TOKENS, 1.5 * backend.recent.longest_prompt)
        waits_for_the_end = self._is_strict and backend.window == math.inf and tokens > proven

        def has_begun() -> object:
            if self._is_strict:
                return reading.has_text and not (waits_for_the_end or events.has_ended)
            return reading.seen_tokens

        await self.read(lambda: events.has_begun)
        await self._read_for(HOLD_S, has_begun)
        if self._is_strict and reading.has_action:  # a client can do nothing with half a tool call
            await self._read_for(_CALL_HOLD_S, has_begun)
        if self.fault is events.fault and reading.has_text and not (self.is_over or waits_for_the_end):
            self.fault = None  # its words came first, however they were packed: `relay` meets the error

    async def relay(self, outlet: Outlet, on_state: Callable[[], None]) -> None:
        """Hand on the events that were held, and the rest as they come."""
        events, redact = self.events, self.deployment.redact_answer
        answer = self.answer if self.request.keeps_text else None
        assert events and self._response
        has_room = True

        def pass_on_text(chunk: bytes) -> bool:
            nonlocal has_room
            if not (has_room and events.skims(chunk)):
                return False
            if answer:
                answer.add_chunk(chunk)
            has_room = outlet.write(redact(chunk))
            return True

        tap = Tap(self._response, pass_on_text, self.deployment.config.timeout_s)
        while True:
            if self.state:
                on_state()  # before the client can use it
            outlet.write(events.take_held())
            if self.is_over:
                return
            await outlet.wait_for_room()
            has_room = True
            try:
                chunk = await self._next_chunk(tap)
                if answer:
                    answer.add_chunk(chunk)
                self._feed(chunk, may_skim=True)
                if self.is_over:  # too late to move up, but it is no saving, and later prompts can
                    self._check_ending()
            except _ERRORS as error:
                self._fail(error)

    async def wait_for_usage(self) -> None:
        """The client has left. If the answer was all written, its usage is only a moment away."""
        reading, seen = self.reading, self.reading.seen_tokens
        if not (self.events and seen) or self.events.has_ended or self._ended:
            return
        await self._read_for(_QUIET_S, lambda: reading.finishes or reading.seen_tokens > seen)
        if reading.finishes >= self.request.answers:
            await self._read_for(_USAGE_WAIT_S, lambda: self.events and self.events.has_ended)

    def show_usage(self, usage: Usage) -> None:
        """What a translated reply tells the client that it took."""
        self._shown_usage = usage
        if self.translated and not self.events:
            self.content = self.deployment.redact_answer(self.translated.last_bytes(usage))

    @cached_property
    def answer(self) -> Transcript:
        """Ask once the reply has been read. A relayed stream is in it only if the request keeps text."""
        answer = Transcript(self.api, self.deployment.redact_answer)
        answer.add_reply(self.reply)
        for chunk in self._held_chunks:
            answer.add_chunk(chunk)
        return answer

    @property
    def state(self) -> list[State]:
        """What the client may send back, since this list was last cleared."""
        return (self.translated or self.reading).state

    @property
    def hit_cap(self) -> bool:
        return bool(self.sent and self.sent.is_capped) and (
            self.reading.cut_off or self.usage.output_tokens >= (self._cap or 0)
        )

    @property
    def ready_s(self) -> float:
        """How long a client would have waited for this call alone: for a stream, until its first words."""
        return self._first_words_at - self._started if self._first_words_at else self.seconds

    @property
    def is_whole(self) -> bool:
        return not self.fault and (self.is_over or bool(self.events and self.events.has_ended))

    @property
    def usage(self) -> Usage:
        """As the backend reported it. What it did not report counts at a likely value."""
        if self.is_over and self._reported:
            return self._reported
        request, reading, recent = self.request, self.reading, self.backend.recent
        if not self.sent or (self.fault and not self.fault.is_billed):
            return self.api.reported_usage(reading) or Usage()
        usage = self.api.billed_usage(reading, request.input_tokens)
        if not usage.estimated:
            self._reported = usage if self.is_over else None
            return usage
        if not (reading.seen_tokens or reading.usage or self.backend.could_accept(request)):
            return Usage()
        likely = usage.output_tokens + recent.reasoning_tokens * request.answers
        if not (reading.finishes or self.is_discarded):
            likely = max(likely, recent.output_tokens * request.answers)
        return usage._replace(output_tokens=round(min(likely, self._most_tokens * request.answers)))

    def receipt(self) -> Receipt:
        usage, backend = self.usage, self.backend
        cost_usd, unseen_usd = usage.cost_usd(backend.price) if backend.price else None, 0.0
        has_ended = self.reading.finishes and (not self.events or self.events.has_ended)
        if usage.estimated and not (has_ended or self.is_discarded):
            unseen_usd = max(backend.cost_usd(self.request, self._unseen_tokens) - (cost_usd or 0), 0)
        if self.fault:
            result = self.fault.code
        elif self.is_discarded:
            result = "capped" if self.hit_cap else "escalated"
        else:
            result = "ok" if self.is_whole else "abandoned"
        return Receipt(backend.name, result, usage, cost_usd, unseen_usd, self.seconds)

    @property
    def _most_tokens(self) -> float:
        return (self.sent and self.sent.output_limit) or math.inf

    @property
    def _unseen_tokens(self) -> float:
        """What the backend may have written, hidden reasoning too, in a call that we did not see end."""
        recent, limit = self.backend.recent, self.sent and self.sent.output_limit
        ceiling = recent.long_answer_tokens(self.request.client)
        if self.request.body.get("background"):  # it runs to its end
            return limit or ceiling
        # A backend notices a hang-up when it next writes, which for a plain reply may be at its end.
        in_time = recent.most_tokens_in(self.seconds) if self.request.streams else math.inf
        # Half of the worst case keeps the bill within twice a cap.
        return min(max(ceiling, min(limit or 0, _LONGEST_ANSWER_TOKENS)) / 2, self._most_tokens, in_time)

    async def _read_for(self, seconds: float, enough: Callable[[], object]) -> None:
        if not (self.fault or self.is_over or enough()):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.read(enough)

    def _read_plain(self, content: bytes) -> None:
        deployment, reading = self.deployment, self.reading
        if self.status >= 300:
            reading.usage = self.reply.get("usage") or {}
            raise status_fault(deployment, self.status, self.headers, content)
        if self.api.mend(self.reply, reading):
            content = encode_json(self.reply)
        self.api.read_reply(self.reply, reading)
        if reading.error:
            raise reported_fault(deployment, reading.error)
        if not self.reply or self.request.streams:  # an SDK would read it as an empty stream
            how = "it sent no stream" if self.reply else "its reply is not a JSON object"
            raise broken_reply(deployment, how)
        self.content, self.is_over, self._ended = deployment.redact_answer(content), True, time.monotonic()
        self._check_answer()
        if self.translated:
            self.translated.feed(self.reply)
            self.translated.finish(reading.odd_ending)
            self.show_usage(self.usage)

    def _event_reader(self, hides_usage: bool) -> EventReader:
        request, deployment, reading = self.request, self.deployment, self.reading
        if not self.translated:
            return EventReader(request, self.api, deployment, reading, hides_usage)
        return TranslatedEvents(
            request, self.api, deployment, reading, self.translated, lambda: self._shown_usage or self.usage
        )

    async def _next_chunk(self, tap: Tap | None = None) -> bytes:
        """Empty when no more will come. Until it comes, the `tap` may take others."""
        if self._body.is_eof() or not (self.events and self.events.has_ended):
            if chunk := self._body.read_nowait():
                return chunk
            with tap or nullcontext():
                return await self._body.readany()
        with suppress(*NETWORK_ERRORS):  # a TimeoutError is one
            async with asyncio.timeout(_AFTER_THE_END_S):
                return await self._body.readany()
        return b""

    def _feed(self, chunk: bytes, may_skim: bool = False) -> None:
        assert self.events
        if chunk:
            self.events.feed(chunk, may_skim)
        else:
            self.is_over, self._ended = True, time.monotonic()
            self.events.close()

    def _check_answer(self) -> None:
        self._check_prompt_was_read()
        is_judged, tools = self._is_strict and not self.hit_cap, self.sent and self.sent.tools
        if is_judged and (botch := botch_in(self.request, tools, self.reading, self.answer)):
            raise broken_reply(self.deployment, botch, "botched")

    def _check_ending(self) -> None:
        self._check_prompt_was_read()
        if self._is_strict and self.reading.odd_ending:
            raise broken_reply(self.deployment, f"it ended with {self.reading.odd_ending!r}", "botched")

    def _check_prompt_was_read(self) -> None:
        usage = self._is_strict and self.reading.usage and self.api.reported_usage(self.reading)
        if usage and self.request.was_cut(usage.input_tokens):
            self.backend.cuts_prompts_at = max(self.backend.cuts_prompts_at or 0, usage.input_tokens)
            raise broken_reply(self.deployment, "it read only part of the prompt", "botched")

    def _fail(self, error: Exception) -> None:
        if isinstance(error, UntranslatableError):
            error = untranslatable(self.deployment, error, was_sent=bool(self.sent))
        elif isinstance(error, BackendFault) and self.translated:
            error = in_clients_form(error, self.request)
        super()._fail(error)
