"""What each API must tell the gateway. Replies are read as they pass."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

import orjson

from proberoute.backends.client import Json as Json
from proberoute.backends.errors import HttpError
from proberoute.backends.state import State, state_in
from proberoute.backends.usage import Usage, openai_usage
from proberoute.probes.conversation import estimate_tokens
from proberoute.router.known import ApiName

# A piece of an answer: the part that it belongs to, whether it is text or of a tool call, and the piece.
Piece = tuple[Hashable, Literal["text", "name", "arguments"], Any]

TEXT = rb'"((?:[^"\\\r\n]++|\\.)++)"'  # a JSON string that is not empty
OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# The ways in which an answer is known to end well. Any other may be a failure under a new name.
_WHOLE_ENDINGS = frozenset(
    {"stop", "eos", "eos_token", "end_turn", "stop_sequence", "pause_turn", "compaction", "completed"}
    | {"tool_calls", "function_call", "tool_use"}
)
_CUT_ENDINGS = ("length", "max_tokens", "max_output_tokens")


class InvalidRequestError(HttpError):
    def __init__(self, message: str, param: str) -> None:
        super().__init__(400, "invalid_request", message, param)


class EventKind(Enum):
    OTHER = auto()
    USAGE = auto()  # carries token counts and nothing else
    ERROR = auto()
    END = auto()


@dataclass(slots=True)
class Reading:
    """What one reply has shown so far."""

    usage: Json = field(default_factory=dict)  # as the backend reported it
    seen_tokens: float = 0  # output counted by its length, in case no usage comes
    finishes: int = 0  # answers that gave a reason for stopping
    error: Any = None
    cut_off: bool = False  # an answer ran into a limit of tokens
    odd_ending: str | None = None  # one that is not known to be good, such as a filter's or a refusal
    is_pending: bool = False
    has_text: bool = False  # words for the client, which reasoning is not
    has_action: bool = False  # any other answer, such as a tool call or an image
    logprobs: list[float] = field(default_factory=list)
    service_tier: Any = None
    web_searches: int = 0
    file_searches: int = 0
    completion_id: Any = None
    state: list[State] = field(default_factory=list)
    # For each place of a tool call, the ids that the backend gave there, and those that the client gets.
    call_ids: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)
    taken_ids: set[tuple[str, str]] = field(default_factory=set)  # by choice

    def saw_output(self, text: Any) -> None:
        self.seen_tokens += max(1, len(text) / 4) if isinstance(text, str) else 1

    def saw_text(self, text: Any) -> None:
        self.has_text |= isinstance(text, str) and bool(text.strip())

    def saw_ending(self, reason: Any) -> None:
        self.finishes += 1
        if (reason := str(reason).lower()) in _CUT_ENDINGS:
            self.cut_off = True
        elif reason not in _WHOLE_ENDINGS:
            self.odd_ending = reason[:50]


class Api(ABC):
    name: ApiName
    path: str
    history_field: str
    limit_field: str  # the one that limits an answer's tokens, reasoning included
    answer_field: str  # the list in a whole reply that holds the answer
    # A whole event that holds more text, as group 1, and nothing else of note. Most of a stream is such
    # events, and matching one costs far less than reading it. A miss only costs time.
    text_event: re.Pattern[bytes]
    ends_with_done = False  # whether `data: [DONE]` is a stream's last event

    @abstractmethod
    def history(self, body: Json) -> list[Json]:
        """The request's turns, oldest first, with its system prompt as one of them."""

    @abstractmethod
    def read_event(self, event: Json, reading: Reading) -> EventKind: ...

    def mend(self, reply: Json, reading: Reading) -> bool:
        """Change what a client could not use in a reply or an event. Returns whether there was any."""
        return False

    def read_reply(self, reply: Json, reading: Reading) -> None:
        """A whole reply. It is an answer if `reading` then has a finish and no error."""
        reading.usage, reading.error = reply.get("usage") or {}, error_in(reply)
        reading.service_tier, reading.completion_id = reply.get("service_tier"), reply.get("id")
        if isinstance(answer := reply.get(self.answer_field), list):
            with suppress(AttributeError, TypeError):  # a shape that we do not know
                self.read_answer(reply, reading)
            if not self.reported_usage(reading):
                with suppress(RecursionError):
                    reading.seen_tokens = estimate_tokens([{"output": answer}])
        reading.state = state_in(reply)

    @abstractmethod
    def read_answer(self, reply: Json, reading: Reading) -> None:
        """What a whole reply holds, and how it ended."""

    def with_limit(self, body: Json, tokens: int) -> Json | None:
        """The body with its answer limited to so many tokens. None: it is as short, or cannot be limited."""
        if (output_limit(body) or math.inf) <= tokens:
            return None
        return body | dict.fromkeys(
            [name for name in OUTPUT_LIMITS if name in body] or [self.limit_field], tokens
        )

    @abstractmethod
    def answer_pieces(self, reply: Json) -> Iterator[Piece]:
        """What a whole reply, or one event of a stream, adds to the first answer."""

    def is_whole(self, body: Json, reading: Reading) -> bool:
        """Whether a stream that closed without its last event still gave the whole answer."""
        return False

    def error_event(self, error: Json, events_sent: int) -> bytes:
        return b"event: error\ndata: " + orjson.dumps({"type": "error", "error": error}) + b"\n\n"

    def reported_usage(self, reading: Reading) -> Usage | None:
        return openai_usage(
            reading.usage, str(reading.service_tier or ""), reading.web_searches, reading.file_searches
        )

    def billed_usage(self, reading: Reading, input_tokens: int) -> Usage:
        """The backend's own counts where it gave them, filled in with estimates."""
        usage = self.reported_usage(reading)
        if usage and (reading.finishes or reading.error):
            return usage
        tier = str(reading.service_tier or "")
        usage = usage or Usage(input_tokens, web_searches=reading.web_searches, service_tier=tier)
        return usage._replace(
            output_tokens=max(usage.output_tokens, round(reading.seen_tokens)), estimated=True
        )


def output_limit(body: Json) -> int | None:
    limits = [limit for name in OUTPUT_LIMITS if isinstance(limit := body.get(name), (int, float))]
    return int(min(most, 10**9)) if (most := max(limits, default=0)) >= 1 else None


def error_in(reply: Json) -> Any:
    """The error that a reply or an event reports, if any. Some servers put its fields at the top."""
    return reply.get("error") or (reply if "error" in (reply.get("object"), reply.get("type")) else None)


def checked_messages(body: Json) -> list[Json]:
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages:
        raise InvalidRequestError("`messages` must be a list of at least one message", "messages")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InvalidRequestError(f"messages[{index}] must be an object with a `role`", "messages")
        if not isinstance(message.get("content"), (str, list, type(None))):
            raise InvalidRequestError(
                f"messages[{index}].content must be text or a list of parts", "messages"
            )
    return messages
