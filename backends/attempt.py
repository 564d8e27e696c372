"""One call to one model: the only place that sends a generation, reads its reply and bills it."""

import asyncio
import io
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import aiohttp

from proberoute.backends.apis.api import Reading
from proberoute.backends.backend import Backend
from proberoute.backends.botches import botch_in, was_cut
from proberoute.backends.client import NETWORK_ERRORS, Deployment, Json, json_object
from proberoute.backends.errors import Headers, HttpError
from proberoute.backends.faults import BackendFault, broken_reply, network_fault, reported_fault, status_fault
from proberoute.backends.memory import MemoryShare, weight_of, work_on
from proberoute.backends.outgoing import Outgoing, outgoing
from proberoute.backends.request import ModelRequest
from proberoute.backends.state import State
from proberoute.backends.stream import EventReader
from proberoute.backends.transcript import Transcript
from proberoute.backends.translate.events import TranslatedEvents, in_clients_form, untranslatable
from proberoute.backends.translate.request import UntranslatableError
from proberoute.backends.translate.translation import TranslatedReply
from proberoute.backends.usage import Usage

HOLD_S = 3  # how long a stream's events wait for its first words, in case a fault follows them
_CALL_HOLD_S = 30
MAX_HELD_BYTES = 64 * 2**20
_AFTER_THE_END_S = 2  # for what follows a stream's last event, such as the end of its connection
_USAGE_WAIT_S, _QUIET_S = 10, 0.5
_ALWAYS_READ_TOKENS = 2048  # the least that a server cuts a prompt to


@dataclass(frozen=True, slots=True)
class Receipt:
    backend: str
    result: str  # "ok", "abandoned", "escalated", "capped", or the kind of fault
    usage: Usage
    cost_usd: float | None  # None: the price is unknown
    unseen_usd: float = 0  # what more the backend may have billed, where its usage never came
    seconds: float = 0


class Attempt:
    """`start` it, `read` as far as is needed to judge it, and then `relay` it or not. Always `close` it.

    None of these raises for a backend's fault: that is left in `fault`.
    """

    sent: Outgoing | None = None
    fault: BackendFault | None = None
    events: EventReader | None = None  # None: the reply is not a stream
    status, content = 200, b""
    headers: Headers = ()
    is_over = False  # all of the reply has been read, or it failed
    is_discarded = False  # the plan threw its answer away
    translated: TranslatedReply | None = None  # None: the backend speaks the client's API
    _shown_usage: Usage | None = None
    _response: aiohttp.ClientResponse | None = None
    _ended: float | None = None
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
        self.request, self.backend, self.deployment = request, backend, deployment or backend.deployments[0]
        self._cap, self._sample, self._is_strict = cap, sample, is_strict
        self.reading, self.reply = Reading(), Json()
        self.api = backend.api_for(request)
        self.answer = Transcript(self.api, self.deployment.redact_answer)
        self._started, self._held_bytes = time.monotonic(), 0

    async def start(self, asks_usage: bool = True) -> None:
        """Send it. A plain reply is read whole, and a stream not at all."""
        request, deployment = self.request, self.deployment
        prepare = partial(outgoing, request, self.backend, deployment, self._cap, self._sample, asks_usage)
        with self._noting_faults():
            sent = await work_on(request.size_bytes, prepare)
            self.sent = sent._replace(content=b"")  # a failed attempt outlives its call, and must not keep it
            self.translated = TranslatedReply(sent.translation) if sent.translation else None
            response = self._response = await deployment.send(
                "POST", self.api.path, sent.content, sent.headers, "" if self.translated else request.query
            )
            self.status, self.headers = response.status, deployment.reply_headers(response)
            kind = response.headers.get("content-type", "")
            if self.status < 300 and ("event-stream" in kind or (request.streams and "json" not in kind)):
                self.events = self._event_reader(sent.hides_usage)
            else:
                content = await read_whole(response, request.memory)
                self.reply = await work_on(len(content), partial(json_object, content))
                self._read_plain(content)

    async def complete(self) -> None:
        """The whole call, for a caller that has no client."""
        try:
            await self.start()
            await self.read()
        finally:
            self.close()

    async def read(self, enough: Callable[[], object] = lambda: False) -> None:
        """Hold a stream's events, to its end or until `enough` says so. Safe to cancel."""
        with self._noting_faults():
            while self.events and not (self.is_over or self.fault or enough()):
                chunk = await self._next_chunk()
                self._held_bytes += len(chunk)
                if self._held_bytes > MAX_HELD_BYTES:
                    raise broken_reply(self.deployment, f"over {MAX_HELD_BYTES // 2**20} MB of it were held")
                self.request.memory.take(2 * len(chunk))
                self.answer.add_chunk(chunk)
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

        await self.read(lambda: events.first_event_at)
        await self._read_for(HOLD_S, has_begun)
        if self._is_strict and reading.has_action:  # a client can do nothing with half a tool call
            await self._read_for(_CALL_HOLD_S, has_begun)
        if self.fault is events.fault and reading.has_text and not (self.is_over or waits_for_the_end):
            self.fault = None  # its words came first, however they were packed: `relay` meets the error

    async def relay(self, write: Callable[[bytes], Awaitable[None]], on_state: Callable[[], None]) -> None:
        """Hand on the events that were held, and the rest as they come."""
        events, redact, keeps_text = self.events, self.deployment.redact_answer, self.request.keeps_text
        assert events
        while True:
            if self.state:
                on_state()  # before the client can use it
            if events.held:
                await write(events.take_held())
            if self.is_over:
                break
            with self._noting_faults():
                while True:
                    chunk = await self._next_chunk()
                    if keeps_text:
                        self.answer.add_chunk(chunk)
                    if not events.skims(chunk):
                        break
                    await write(redact(chunk))
                self._feed(chunk)
                if self.is_over:  # too late to move up, but it is no saving, and later prompts can
                    self._check_ending()

    async def wait_for_usage(self) -> None:
        """The client has left. If the answer was all written, its usage is only a moment away."""
        reading, seen = self.reading, self.reading.seen_tokens
        if not (self.events and seen) or self.events.has_ended or self._ended:
            return
        await self._read_for(_QUIET_S, lambda: reading.finishes or reading.seen_tokens > seen)
        if reading.finishes >= self.request.answers:
            await self._read_for(_USAGE_WAIT_S, lambda: self.events and self.events.has_ended)

    def close(self) -> None:
        """Hang up, if the backend is still writing."""
        self._ended = self._ended or time.monotonic()
        if self._response:
            self._response.close()

    def show_usage(self, usage: Usage) -> None:
        """What a translated reply tells the client that it took."""
        self._shown_usage = usage
        if self.translated and not self.events:
            self.content = self.deployment.redact_answer(self.translated.last_bytes(usage))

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
        return (self._first_words_at or self._ended or time.monotonic()) - self._started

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
        return replace(usage, output_tokens=round(min(likely, self._most_tokens * request.answers)))

    def receipt(self) -> Receipt:
        usage, backend = self.usage, self.backend
        cost_usd, unseen_usd = usage.cost_usd(backend.price) if backend.price else None, 0.0
        has_ended = self.reading.finishes and (not self.events or self.events.has_ended)
        if usage.estimated and not (has_ended or self.is_discarded):
            # A backend stops soon after a hang-up, but a background response runs to its end.
            tokens: float = backend.recent.long_answer_tokens / 2
            if self.request.body.get("background"):
                tokens = (self.sent and self.sent.output_limit) or 2 * tokens
            unseen_usd = max(
                backend.cost_usd(self.request, min(tokens, self._most_tokens)) - (cost_usd or 0), 0
            )
        if self.fault:
            result = self.fault.code
        elif self.is_discarded:
            result = "capped" if self.hit_cap else "escalated"
        else:
            result = "ok" if self.is_whole else "abandoned"
        seconds = (self._ended or time.monotonic()) - self._started
        return Receipt(backend.name, result, usage, cost_usd, unseen_usd, seconds)

    @property
    def _most_tokens(self) -> float:
        return (self.sent and self.sent.output_limit) or math.inf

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
        self.api.read_reply(self.reply, reading)
        if reading.error:
            raise reported_fault(deployment, reading.error)
        if not self.reply or self.request.streams:  # an SDK would read it as an empty stream
            raise broken_reply(
                deployment, "it sent no stream" if self.reply else "its reply is not a JSON object"
            )
        self.content, self.is_over, self._ended = deployment.redact_answer(content), True, time.monotonic()
        self.answer.add_reply(self.reply)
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
            request, deployment, reading, self.translated, lambda: self._shown_usage or self.usage
        )

    def _next_chunk(self) -> Awaitable[bytes]:
        """Empty when no more will come."""
        assert self._response and self.events
        return self._chunk_after_the_end() if self.events.has_ended else self._response.content.readany()

    async def _chunk_after_the_end(self) -> bytes:
        assert self._response
        with suppress(*NETWORK_ERRORS):  # a TimeoutError is one
            async with asyncio.timeout(_AFTER_THE_END_S):
                return await self._response.content.readany()
        return b""

    def _feed(self, chunk: bytes) -> None:
        assert self.events
        if chunk:
            self.events.feed(chunk)
        else:
            self.is_over, self._ended = True, time.monotonic()
            self.events.close()

    def _check_answer(self) -> None:
        self._check_prompt_was_read()
        if (
            self._is_strict
            and not self.hit_cap
            and (botch := botch_in(self.request, self.sent and self.sent.tools, self.reading, self.answer))
        ):
            raise broken_reply(self.deployment, botch, "botched")

    def _check_ending(self) -> None:
        self._check_prompt_was_read()
        if self._is_strict and self.reading.odd_ending:
            raise broken_reply(self.deployment, f"it ended with {self.reading.odd_ending!r}", "botched")

    def _check_prompt_was_read(self) -> None:
        usage = self._is_strict and self.reading.usage and self.api.reported_usage(self.reading)
        if usage and was_cut(self.request, usage.input_tokens):
            self.backend.cuts_prompts_at = max(self.backend.cuts_prompts_at or 0, usage.input_tokens)
            raise broken_reply(self.deployment, "it read only part of the prompt", "botched")

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except BackendFault as fault:
            self.fault = in_clients_form(fault, self.request) if self.translated else fault
        except UntranslatableError as error:
            self.fault = untranslatable(self.deployment, error, was_sent=bool(self.sent))
        except NETWORK_ERRORS as error:
            self.fault = network_fault(self.deployment, error)
        except HttpError as error:  # there is no memory to hold the reply in
            self.fault = BackendFault(error.status, "botched", str(error), error.headers)
        else:
            return
        self.fault.__traceback__ = self.fault.__context__ = None  # or its frames would keep the body alive
        self.is_over = True
        self.close()


async def read_whole(response: aiohttp.ClientResponse, memory: MemoryShare) -> bytes:
    content = io.BytesIO()
    while chunk := await response.content.readany():
        memory.take(2 * len(chunk) + weight_of(chunk))
        content.write(chunk)
    return content.getvalue()
