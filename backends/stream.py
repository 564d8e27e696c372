"""Read a backend's event stream as it passes, and keep its bytes until the client may have them."""

import time

from proberoute.backends.apis.api import Api, EventKind, Reading
from proberoute.backends.client import Deployment, json_object
from proberoute.backends.faults import BackendFault, broken_reply, reported_fault
from proberoute.backends.request import ModelRequest
from proberoute.backends.sse import MAX_EVENT_BYTES, EventSplitter, event_data, is_comment


class EventReader:
    def __init__(
        self, request: ModelRequest, api: Api, deployment: Deployment, reading: Reading, hides_usage: bool
    ) -> None:
        self._request, self._deployment, self._reading = request, deployment, reading
        self._api, self._hides_usage = api, hides_usage
        self._splitter = EventSplitter()
        self._usage_event = b""  # kept until the next event, so that only the last of several goes out
        self._match_text = api.text_event.fullmatch
        self.held: list[bytes] = []
        self.count = 0  # of the events so far
        self.first_event_at: float | None = None
        self.has_ended = False  # the API's last event has come, or an error event
        self.fault: BackendFault | None = None  # the error that the backend itself reported

    def take_held(self) -> bytes:
        data, self.held = b"".join(self.held), []
        return data

    def skims(self, chunk: bytes) -> bool:
        """Count a chunk that is one event of text and no more. Most are, and need no further reading."""
        if self._splitter.rest or self._usage_event or not (text := self._match_text(chunk)):
            return False
        self._reading.saw_output(text[1])
        self.count += 1
        return True

    def feed(self, chunk: bytes) -> None:
        for event in self._splitter.feed(chunk):
            self._take(event)
        if len(self._splitter.rest) > MAX_EVENT_BYTES:
            raise broken_reply(self._deployment, f"one event is over {MAX_EVENT_BYTES // 2**20} MB")

    def close(self) -> None:
        """No more will come. Raises if the answer was not whole."""
        last = bytes(self._splitter.rest)  # it may lack only its blank line
        if (data := event_data(last)) and (data == b"[DONE]" or json_object(data)):
            self._take(last if data == b"[DONE]" else last.rstrip() + b"\n\n")
        if self.fault:
            raise self.fault
        if not self.has_ended and not self._api.is_whole(self._request.body, self._reading):
            raise self._ended_early("its stream ended early")
        self._hold(b"")

    def _take(self, event: bytes) -> None:
        deployment = self._deployment
        if not (data := event_data(event)):
            if is_comment(event):  # any other event without data crashes some SDKs
                self.held.append(deployment.redact(event))
            return
        self.first_event_at = self.first_event_at or time.monotonic()
        kind = self._read(data)
        if kind is EventKind.USAGE:
            self._usage_event = b"" if self._hides_usage else event
            return
        if kind is EventKind.ERROR:
            self.fault = self.fault or reported_fault(deployment, self._reading.error)
        self.has_ended |= kind in (EventKind.END, EventKind.ERROR)
        self._hold(deployment.redact(event) if self.fault else deployment.redact_answer(event))

    def _hold(self, event: bytes) -> None:
        for each in filter(None, (self._usage_event, event)):
            self.held.append(each)
            self.count += 1
        self._usage_event = b""

    def _read(self, data: bytes) -> EventKind:
        api = self._api
        if data == b"[DONE]":
            if (kind := EventKind.OTHER if self.has_ended else api.read_done(self._reading)) is None:
                raise self._ended_early("its stream ended with no finish reason")
            return kind
        try:
            return api.read_event(json_object(data), self._reading)
        except (AttributeError, KeyError, TypeError):
            return EventKind.OTHER  # a shape that we do not know is still the client's to read

    def _ended_early(self, how: str) -> BackendFault:
        error = self._reading.error
        return reported_fault(self._deployment, error) if error else broken_reply(self._deployment, how)
