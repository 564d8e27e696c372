"""A reply in no API's form. A reader reports its pieces as they come, and a subclass writes them in one API.

A reply is a row of blocks, and a stream writes one block at a time, as Messages requires. Pieces of a later
block wait until the one before it is whole, so interleaved tool calls come out one after the other.
"""

import json
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from proberoute.backends.apis.api import Api, Json
from proberoute.backends.client import encode_json
from proberoute.backends.state import State
from proberoute.backends.translate.request import (
    ODD_SHAPE,
    PORTABLE_NAME,
    NeutralRequest,
    Tool,
    UntranslatableError,
)
from proberoute.backends.translate.seals import new_id
from proberoute.backends.usage import Usage

MAX_CHARACTERS = 64 * 2**20
Kind = Literal["text", "refusal", "thought", "call"]
Ending = Literal["stop", "tool_calls", "length", "content_filter"]


@dataclass(slots=True)
class Block:
    kind: Kind
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    seal: str | None = None  # a thought's
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> Json | None:
        try:
            value = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None

    def custom_input(self) -> str:
        """The free text that a custom tool takes. A model may write it bare, in place of the JSON."""
        text = (self.arguments() or {}).get("input")
        return text if isinstance(text, str) else self.text

    def emptied(self) -> "Block":
        """As a stream announces it."""
        return Block(self.kind, call_id=self.call_id, name=self.name)


class Reader(Protocol):
    def read(self, event: Json) -> None:
        """Report the pieces of a whole reply, or of one event, to a ReplyWriter."""


class ReplyWriter(ABC):
    def __init__(
        self, request: NeutralRequest, body: Json, reader: Callable[["ReplyWriter"], Reader]
    ) -> None:
        """`body` is the client's own."""
        self.request, self.body = request, body
        self._read = reader(weakref.proxy(self)).read  # a cycle would keep a large answer until a collection
        self.id, self.model, self.created = "", "", int(time.time())
        self.ending: Ending = "stop"
        self.stop_sequence: str | None = None
        self.blocks: list[Block] = []
        self.state: list[State] = []  # as the client will send it back
        self.written = 0  # how many blocks are closed; the next is the open one
        self.events_written = 0
        self._is_open = False
        self._calls: dict[Hashable, Block] = {}
        self._call_ids = {call.id for call in request.calls()}
        self._events: list[bytes] = []
        self._size = 0

    # What a reader reports.

    def begin(self, reply_id: Any, model: Any) -> None:
        if not self.id:
            self.id, self.model = str(reply_id or new_id("reply")), str(model or self.body.get("model"))
            if self.request.streams:
                self.write_start()

    def add_text(self, kind: Kind, text: str | None) -> None:
        if text:
            self._extend(self._last(kind), text)

    def add_seal(self, seal: str) -> None:
        """Ends the thought that is being written, or stands for one whose text is hidden."""
        self._last("thought").seal = seal
        self.state.append(State("sealed", seal))
        self._advance()

    def add_call(self, key: Hashable, call_id: Any, name: Any, arguments: str | None) -> None:
        """A piece of the call that `key` stands for."""
        if (block := self._calls.get(key)) is None:
            # Some servers number their calls from zero in every reply. The next backend would refuse that.
            is_portable = isinstance(call_id, str) and PORTABLE_NAME.fullmatch(call_id)
            if not is_portable or call_id in self._call_ids:
                call_id = new_id("call")
            self._call_ids.add(call_id)
            self.state.append(State("call", call_id))
            block = self._calls[key] = Block("call", call_id=call_id)
            self.blocks.append(block)
        block.name = block.name or name or ""
        if arguments:
            self._extend(block, arguments)
        else:
            self._advance()

    # What the gateway asks for.

    def feed(self, event: Json) -> bytes:
        """Takes one event, or a whole reply. Gives the events for the client that it brings."""
        try:
            self._read(event)
        except ODD_SHAPE:
            raise UntranslatableError("a field of an unexpected shape") from None
        return self._take_events()

    def finish(self, odd_ending: str | None = None) -> bytes:
        """No more pieces will come. An ending that the client's API cannot name is not made a good one."""
        if odd_ending and self.ending == "stop" and not any(each.kind == "refusal" for each in self.blocks):
            raise UntranslatableError(f"the ending {odd_ending!r}")
        self.begin(None, None)
        for block in self._calls.values():
            if not block.text.strip() and self.ending != "length":
                self._extend(block, "{}")
            self._check_call(block)
        if self._calls and self.ending == "stop":
            self.ending = "tool_calls"
        self._advance(to_the_end=True)
        return self._take_events()

    def error_events(self, api: Api, error: Json) -> bytes:
        self._events.append(api.error_event(error, self.events_written))
        self.events_written += 1
        self.write_failure(error)
        return self._take_events()

    def last_bytes(self, usage: Usage) -> bytes:
        """The stream's last events, or the whole of a plain reply."""
        if not self.request.streams:
            return encode_json(self.whole(usage))
        self.write_end(usage)
        return self._take_events()

    # What each API writes.

    @abstractmethod
    def whole(self, usage: Usage) -> Json: ...

    @abstractmethod
    def write_start(self) -> None: ...

    @abstractmethod
    def write_opening(self, block: Block) -> None: ...

    @abstractmethod
    def write_piece(self, block: Block, piece: str) -> None: ...

    @abstractmethod
    def write_closing(self, block: Block) -> None: ...

    @abstractmethod
    def write_end(self, usage: Usage) -> None: ...

    def write_failure(self, error: Json) -> None:  # noqa: B027
        """What follows the API's error event, if anything."""

    def emit(self, data: Json | bytes, name: str = "") -> None:
        line = b"data: %b\n\n" % (data if isinstance(data, bytes) else encode_json(data))
        self._events.append(b"event: %b\n%b" % (name.encode(), line) if name else line)
        self.events_written += 1

    def tool_of(self, block: Block) -> Tool:
        return self.request.tools.get(block.name) or Tool(block.name, "", None)

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _check_call(self, block: Block) -> None:
        if self.ending == "length" or self.tool_of(block).kind == "custom":
            return
        if not block.name or block.arguments() is None:
            raise UntranslatableError("a tool call with no name, or whose arguments are not a JSON object")

    def _last(self, kind: Kind) -> Block:
        if not self.blocks or self.blocks[-1].kind != kind or self.blocks[-1].seal:
            self.blocks.append(Block(kind))
        return self.blocks[-1]

    def _extend(self, block: Block, piece: str) -> None:
        self._size += len(piece)
        if self._size > MAX_CHARACTERS or not isinstance(piece, str):
            raise UntranslatableError(f"an answer that is not text, or is over {MAX_CHARACTERS // 2**20} MB")
        block.pieces.append(piece)
        if self._is_open and block is self.blocks[self.written]:
            self.write_piece(block, piece)
        else:
            self._advance()

    def _advance(self, to_the_end: bool = False) -> None:
        """Write the blocks that need wait no longer."""
        while self.request.streams and self.written < len(self.blocks):
            block = self.blocks[self.written]
            if not self._is_open:
                if block.kind == "call" and not block.name and not to_the_end:
                    return
                self._is_open = True
                self.write_opening(block)
                if block.pieces:
                    self.write_piece(block, block.text)
            if not to_the_end and (block is self.blocks[-1] or not _is_whole(block)):
                return
            self.write_closing(block)
            self._is_open = False
            self.written += 1


def _is_whole(block: Block) -> bool:
    # The look at its end saves parsing the arguments again for each piece of another call.
    return block.kind != "call" or ("}" in "".join(block.pieces[-1:]) and block.arguments() is not None)
