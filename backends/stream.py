"""Read a backend's event stream as it passes, and keep its bytes until the client may have them."""

import re
from typing import Protocol

from proberoute.backends.apis.api import Api, EventKind, Reading
from proberoute.backends.client import Deployment, Json, encode_json, json_object
from proberoute.backends.faults import BackendFault, broken_reply, reported_fault
from proberoute.backends.request import ModelRequest

MAX_EVENT_BYTES = 64 * 2**20
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")


class Outlet(Protocol):
    """Where a stream goes."""

    def write(self, data: bytes) -> bool:
        """Returns whether there is room for more."""

    async def wait_for_room(self) -> None: ...


class EventSplitter:
    """Cuts a byte stream into whole server-sent events, keeping every byte."""

    def __init__(self) -> None:
        self.rest = bytearray()  # an event that has begun but not ended

    def feed(self, chunk: bytes) -> list[bytes]:
        searched = max(len(self.rest) - 2, 0)  # so that a large event is not searched again for each chunk
        self.rest += chunk
        events, start = [], 0
        for blank in _BLANK_LINE.finditer(self.rest, searched):
            events.append(bytes(self.rest[start : blank.end()]))
            start = blank.end()
        self.rest = self.rest[start:] if start else self.rest
        return events


def event_data(event: bytes) -> bytes | None:
    """The event's data; None if it has no data line."""
    # Unlike text, bytes split only at CR and LF, not at U+2028.
    lines = [
        line[5:] for line in event.removeprefix(b"\xef\xbb\xbf").splitlines() if line.startswith(b"data:")
    ]
    return b"\n".join(lines).strip() if lines else None


def is_comment(event: bytes) -> bool:
    return all(line.startswith(b":") for line in event.splitlines() if line)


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
        self.has_begun = False  # an event with data has come
        self.has_ended = False  # the API's last event has come, or an error event
        self.fault: BackendFault | None = None  # the error that the backend itself reported

    def take_held(self) -> bytes:
        data, self.held = b"".join(self.held), []
        return data

    def skims(self, chunk: bytes) -> bool:
        """Count a chunk that is one event of text and no more. Most are, and need no further reading."""
        if self._splitter.rest or self._usage_event or not (text := self._match_text(chunk)):
            return False
        self._reading.seen_tokens += size / 4 if (size := len(text[1])) > 4 else 1
        self.count += 1
        return True

    def feed(self, chunk: bytes, may_skim: bool) -> None:
        """Skimming does not tell words from reasoning, so it is for an answer that has been chosen."""
        for event in self._splitter.feed(chunk):
            if may_skim and self.skims(event):
                self.held.append(self._deployment.redact_answer(event))
            else:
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
        self.has_begun = True
        if data == b"[DONE]":
            if not (self.has_ended or (self._api.ends_with_done and self._reading.finishes)):
                raise self._ended_early("its stream ended with no finish reason")
            kind = EventKind.END
        else:
            if self._api.mend(fields := json_object(data), self._reading):
                event = b"data: " + encode_json(fields) + b"\n\n"
            kind = self._read(fields)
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

    def _read(self, event: Json) -> EventKind:
        try:
            return self._api.read_event(event, self._reading)
        except (AttributeError, KeyError, TypeError):
            return EventKind.OTHER  # a shape that we do not know is still the client's to read

    def _ended_early(self, how: str) -> BackendFault:
        error = self._reading.error
        return reported_fault(self._deployment, error) if error else broken_reply(self._deployment, how)
