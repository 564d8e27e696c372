"""What the gateway remembers between turns: who made which state, and whose prompt cache is warm.

Both tables hold digests, are bounded by size and age, and keep each client key's entries apart.
"""

import hashlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from cachetools import TTLCache

from proberoute.backends.state import State, state_in
from proberoute.backends.usage import Usage
from proberoute.probes.conversation import message_text, person_text
from proberoute.server.call import Call, parts_of

ORIGIN_ENTRIES, ORIGIN_AGE_S = 40_000, 30 * 24 * 3600  # providers store a response for 30 days
WARM_ENTRIES, WARM_AGE_S = 10_000, 300  # and a prompt for about five minutes
SMALLEST_CACHED_PROMPT = 1024
_TURNS_SEARCHED = 20


@dataclass(frozen=True, slots=True)
class WarmPrompt:
    backend: str
    tokens: int


class Origins:
    """Two generations, of which the older is dropped whole: a quarter of the memory of a TTLCache."""

    def __init__(self) -> None:
        self._young: dict[int, str] = {}
        self._old: dict[int, str] = {}
        self._born = time.monotonic()

    def __setitem__(self, key: int, backend: str) -> None:
        if len(self._young) >= ORIGIN_ENTRIES or time.monotonic() - self._born > ORIGIN_AGE_S:
            self._old, self._young, self._born = self._young, {}, time.monotonic()
        self._young[key] = backend

    def get(self, key: int) -> str | None:
        if backend := self._young.get(key) or self._old.get(key):
            self[key] = backend  # a conversation in use stays
        return backend


class Conversations:
    def __init__(self) -> None:
        self._origins = Origins()
        self._warm: TTLCache[int, WarmPrompt] = TTLCache(WARM_ENTRIES, WARM_AGE_S)

    def remember_state(self, client: str, states: Iterable[State], backend: str, asked: str = "") -> None:
        for state in states:
            self._origins[_key(client, state)] = backend
            if state.kind == "call":
                # Some servers number their calls from zero, so the id alone may be another conversation's.
                self._origins[_key(client, state, asked)] = backend

    def origin(self, client: str, state: State, asked: str = "") -> str | None:
        return self._origins.get(_key(client, state, asked)) or self._origins.get(_key(client, state))

    def remember_prompt(self, call: Call, backend: str, usage: Usage) -> None:
        # Anthropic caches only what the request marks. The others cache any long prompt.
        marked = usage.cached_tokens + usage.cache_write_tokens
        tokens = marked if call.api.name == "messages" else usage.input_tokens
        if tokens >= SMALLEST_CACHED_PROMPT:
            self._warm[_prefix_keys(call)[-1]] = WarmPrompt(backend, tokens)

    def warm_prompts(self, call: Call) -> list[WarmPrompt]:
        """This conversation's recent requests, newest first."""
        if len(call.history) < 2 or not self._warm:
            return []
        earlier = islice(reversed(_prefix_keys(call)[:-1]), _TURNS_SEARCHED)
        return [warm for key in earlier if (warm := self._warm.get(key))]


def bound_state(call: Call) -> Iterator[State]:
    """The state in a request that only its maker can read, newest first."""
    conversation = call.body.get("conversation")
    conversation = conversation.get("id") if isinstance(conversation, dict) else conversation
    if isinstance(conversation, str):
        yield State("stored", conversation)
    for turn in reversed(call.history):
        if turn.get("role") != "user":
            yield from (state for state in reversed(state_in(turn)) if state.kind != "call")
    if call.needs:  # a file uploaded to a provider
        for part in parts_of(call.history):
            for holder in (part, part.get("file"), part.get("source")):
                if isinstance(holder, dict) and isinstance(holder.get("file_id"), str):
                    yield State("stored", holder["file_id"])


def answered_call(call: Call) -> State | None:
    """The tool call whose result ends the history, if no person has spoken since."""
    for turn in reversed(call.history):
        for part in parts_of(turn):
            call_id = part.get("tool_call_id") or part.get("tool_use_id") or part.get("call_id")
            if isinstance(call_id, str) and turn.get("role") != "assistant":
                return State("call", call_id)
        if person_text(turn):
            break
    return None


def _key(client: str, state: State, asked: str = "") -> int:
    text = "\0".join((client, *state, asked[-2000:]))
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=11).digest())


def _prefix_keys(call: Call) -> list[int]:
    """A key for each beginning of the history: an earlier request was one of them."""
    keys = [hash(call.client)]
    for turn in call.history:
        keys.append(hash((keys[-1], message_text(turn))))
    return keys[1:] or keys
