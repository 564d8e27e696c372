"""Cut a byte stream into whole server-sent events, keeping every byte."""

import re

MAX_EVENT_BYTES = 64 * 2**20
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")


class EventSplitter:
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
