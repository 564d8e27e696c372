"""An answer as one text: what it says, and a line of JSON for each tool call, with no reasoning.

A stream and a plain reply give the same text, in every API.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property

from proberoute.backends.apis.api import Api, Json
from proberoute.backends.client import json_object
from proberoute.backends.stream import EventSplitter, event_data

MAX_CHARACTERS = 2**20
_UNREAD_BYTES = 2**16


class Transcript:
    """Streams are read lazily, since most that are gathered for a sample are never looked at."""

    def __init__(self, api: Api, redact: Callable[[bytes], bytes] = bytes) -> None:
        self._api, self._redact = api, redact
        self._splitter, self._unread = EventSplitter(), bytearray()
        self._parts: defaultdict[Hashable, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._size = 0

    def add_reply(self, reply: Json) -> None:
        """A whole reply, or one event of a stream."""
        with suppress(AttributeError, LookupError, TypeError, RecursionError):  # a shape that we do not know
            for place, kind, piece in self._api.answer_pieces(reply):
                if piece and isinstance(piece, str) and self._size <= MAX_CHARACTERS:
                    self._parts[place][kind].append(piece)
                    self._size += len(piece)

    def add_chunk(self, chunk: bytes) -> None:
        self._unread += chunk
        if len(self._unread) > _UNREAD_BYTES:
            self._read_events()

    def tool_calls(self) -> list[tuple[str, str]]:
        """The name and the arguments of each so far."""
        self._read_events()
        calls = (part for part in self._parts.values() if "name" in part or "arguments" in part)
        return [("".join(part.get("name", ())[:1]), "".join(part.get("arguments", ()))) for part in calls]

    @cached_property
    def text(self) -> str | None:
        """Ask once the reply has ended. None: it is over MAX_CHARACTERS."""
        self._unread += b"\n\n"  # the last event may lack its blank line
        self._read_events()
        if self._size > MAX_CHARACTERS:
            return None
        text = "\n".join(map(_shown, sorted(self._parts.values(), key=lambda part: "name" in part)))
        return self._redact(text.encode(errors="replace")).decode(errors="replace")

    def _read_events(self) -> None:
        for event in self._splitter.feed(bytes(self._unread)):
            self.add_reply(json_object(event_data(event) or b""))
        self._unread.clear()


def _shown(part: dict[str, list[str]]) -> str:
    if "name" not in part:
        return "".join(part["text"])
    name, arguments = part["name"][0], "".join(part["arguments"]) or "{}"
    try:
        return json.dumps({"name": name, "arguments": json.loads(arguments)}, ensure_ascii=False)
    except (ValueError, RecursionError):
        return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
