"""What is remembered of conversations: who made their state, who may name it, and where they are cached."""

import time
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import islice, product
from typing import NamedTuple, Self

from cachetools import LRUCache, TTLCache

from proberoute.backends.backend import SMALLEST_CACHED_PROMPT, Backend
from proberoute.backends.client import Deployment, digest
from proberoute.backends.errors import HttpError
from proberoute.backends.request import ModelRequest, parts_of
from proberoute.backends.state import UNSIGNED, State
from proberoute.backends.translate.seals import is_ours
from proberoute.backends.usage import Usage
from proberoute.probes.conversation import estimate_tokens
from proberoute.store.database import StoreError
from proberoute.store.retention import DAY_S, PIN_DAYS
from proberoute.store.store import Store

_MOST_STATES = 1000  # of each kind, in one request
_MOST_LOOKUPS = 5000
# How long to wait for a pin that another replica may be writing. A tool call can do without one.
STATE_PATIENCE_S, CALL_PATIENCE_S = 0.5, 0.1
_ANYONE = "*"  # in a client's place: a pin which says that some client key made this
PIN_ENTRIES, _PIN_MISSES = 40_000, 4000
WARM_ENTRIES, WARM_AGE_S = 10_000, 300  # providers cache a prompt for about five minutes
ANY_BACKEND = ""  # a system prompt that conversations share is warm wherever their traffic goes
_TURNS_SEARCHED = 20


class Origin(NamedTuple):
    backend: str
    deployment: Deployment | None  # None: a reload has since removed or moved it
    proposed: str  # the backend that routing chose, if it was overridden


class Ties(NamedTuple):
    """What holds a request to a backend. A state whose maker we never saw has the origin None."""

    stored: dict[State, Origin | None]
    sealed: dict[State, Origin | None]
    caller: Origin | None  # who made the tool call that the request answers


class Conversations:
    """Its tables hold digests, are bounded by size and age, and outlive a reload."""

    def __init__(self, store: Store) -> None:
        self._pins = Pins(store)
        self.warm = WarmPrompts()
        self._deployments: dict[tuple[str, str], Deployment] = {}
        self._clients: Sequence[str] = ()

    def among(self, backends: Iterable[Backend], clients: Sequence[str]) -> Self:
        """The same tables, as one config and its client keys see them."""
        view = copy(self)
        view._deployments = {(each.name, place.id): place for each in backends for place in each.deployments}
        view._clients = clients
        return view

    def remember(
        self,
        client: str,
        states: Iterable[State],
        deployment: Deployment,
        request: ModelRequest | None = None,
        proposed: str = "",
    ) -> None:
        """Note the state in a reply, before the client has it."""
        pin = f"{deployment.config.name}\n{deployment.id}\n{proposed}"
        made = dict.fromkeys(states)
        if request:
            # A reply may repeat the id of a file that all keys share. But a conversation is now this key's.
            named = request.body.get("conversation")
            named = named.get("id") if isinstance(named, dict) else named
            made = {state: None for state in made if state.kind != "stored" or state not in request.states}
            made |= {State("stored", named): None} if isinstance(named, str) else {}
        for state in made:
            self._pins[_key(client, state)] = pin
            if state.kind == "call" and request:
                # Some servers number their calls from zero, so the id alone may be another conversation's.
                self._pins[_key(client, state, request.text)] = pin
            elif state.kind in ("stored", "item") and client:
                self._pins[_key(_ANYONE, state)] = pin

    async def recall(self, request: ModelRequest) -> Ties:
        """Find who made the request's state, and note that on it. Another key's state is a 404."""
        client, call = request.client, request.answered_call
        if not (request.states or call):
            return Ties({}, {}, None)
        stored, sealed, items = (
            [state for state in request.states if state.kind == kind and state != UNSIGNED]
            for kind in ("stored", "sealed", "item")
        )
        if len(stored) > _MOST_STATES:
            raise HttpError(400, "invalid_request", f"the request names over {_MOST_STATES:,} stored objects")
        sealed, items, too_old = sealed[:_MOST_STATES], items[:_MOST_STATES], sealed + items
        items = [state for state in items if not is_ours(state.value)]
        origins = await self._origins(client, [*stored, *sealed, *items], awaits_first=bool(stored or sealed))
        sealed = [state for state in sealed if origins[state] or not is_ours(state.value)]  # it is left out
        request.makers = dict.fromkeys(state for state in too_old if state not in origins)
        request.makers |= {state: origin.deployment for state, origin in origins.items() if origin}

        caller = None
        if call:
            keys = [_key(client, call, request.text), _key(client, call)]
            await self._pins.fetch(keys, CALL_PATIENCE_S)
            caller = self._origin(self._pins.get(keys[0]) or self._pins.get(keys[1]))
        ties = Ties(
            {each: origins[each] for each in stored}, {each: origins[each] for each in sealed}, caller
        )
        newest = next(filter(None, [*ties.stored.values(), caller, *ties.sealed.values()]), None)
        request.home, request.is_bound = newest and newest.deployment, bool(stored)
        return ties

    async def origin_of(self, client: str, stored_id: str) -> Origin:
        """Of a response that this client key made through the gateway."""
        key = _key(client, State("stored", stored_id))
        store_answered = await self._pins.fetch([key], STATE_PATIENCE_S)
        if origin := self._origin(self._pins.get(key)):
            return origin
        raise _not_found(stored_id) if store_answered else store_unavailable()

    async def _origins(
        self, client: str, states: list[State], awaits_first: bool
    ) -> dict[State, Origin | None]:
        keys = [_key(client, state) for state in states]
        store_answered = await self._pins.fetch(keys[:1], STATE_PATIENCE_S * awaits_first)
        store_answered = store_answered and await self._pins.fetch(keys[1:])
        origins = {state: self._origin(self._pins.get(key)) for state, key in zip(states, keys, strict=True)}
        unknown = [state for state, origin in origins.items() if not origin and state.kind != "sealed"]
        if not (unknown and client):
            return origins
        # What no key made through the gateway is from before it, and is open to all. Released versions
        # kept a pin only under its own key.
        stored = [state for state in unknown if state.kind == "stored"]
        pairs = islice(product(self._clients, stored), _MOST_LOOKUPS)
        others = {_key(*pair): pair[1] for pair in (*product([_ANYONE], unknown), *pairs)}
        store_answered = store_answered and await self._pins.fetch(list(others))
        if taken := next((state for key, state in others.items() if self._pins.get(key)), None):
            raise _not_found(taken.value)
        if stored and not store_answered and len(self._clients) > 1:
            raise store_unavailable()
        return origins

    def _origin(self, pin: str | None) -> Origin | None:
        if pin is None:
            return None
        name, place, proposed = pin.split("\n")
        return Origin(name, self._deployments.get((name, place)), proposed or name)


class Pins:
    """Which backend made which state: in memory, and in the store for restarts, workers and replicas.

    Memory has two generations, and drops the older whole. That takes a quarter of a TTLCache's room.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._young: dict[int, str] = {}
        self._old: dict[int, str] = {}
        self._born = time.monotonic()
        self._waited_for: LRUCache[int, bool] = LRUCache(_PIN_MISSES)

    def __setitem__(self, key: int, origin: str) -> None:
        if len(self._young) >= PIN_ENTRIES or time.monotonic() - self._born > PIN_DAYS * DAY_S / 2:
            self._old, self._young, self._born = self._young, {}, time.monotonic()
        self._young[key] = origin
        self._store.add_pin(f"{key:x}", origin)

    def get(self, key: int) -> str | None:
        """From memory alone; `fetch` first."""
        if key not in self._young and key in self._old:
            self[key] = self._old[key]  # a conversation in use stays
        return self._young.get(key)

    async def fetch(self, keys: Sequence[int], patience_s: float = 0) -> bool:
        """Bring these into memory, waiting a little for any of them. False if the store failed."""
        missing = [key for key in keys if not self.get(key)]
        if not missing or (patience_s and missing[0] != keys[0]):
            return True
        if self._waited_for.get(missing[0]):  # made elsewhere, so it must not delay every turn
            patience_s = 0
        try:
            found = await self._store.find_pins([f"{key:x}" for key in missing], patience_s)
        except StoreError:
            return False
        if patience_s and not found:
            self._waited_for[missing[0]] = True
        for key, origin in found.items():
            self[int(key, 16)] = origin
        return True


class WarmPrompt(NamedTuple):
    backend: str
    tokens: int
    proposed: str  # the backend that routing chose, even if it was overridden


class WarmPrompts:
    """Whose prompt cache is likely to hold the start of a conversation. Only hashes are kept."""

    def __init__(self) -> None:
        self._warm: TTLCache[int, WarmPrompt] = TTLCache(WARM_ENTRIES, WARM_AGE_S)

    def remember(self, request: ModelRequest, backend: Backend, usage: Usage, proposed: str = "") -> None:
        # Anthropic caches only what the request marks. The others cache any long prompt.
        marked = usage.cached_tokens + usage.cache_write_tokens
        tokens = marked if backend.api_for(request).name == "messages" else usage.input_tokens
        if tokens >= SMALLEST_CACHED_PROMPT:
            self._warm[request.prefix_keys[-1]] = WarmPrompt(backend.name, tokens, proposed or backend.name)
        if usage.input_tokens >= SMALLEST_CACHED_PROMPT and _opens_with_cached_system_prompt(request):
            shared = min(estimate_tokens(request.history[:1]), usage.input_tokens)
            if shared >= SMALLEST_CACHED_PROMPT:
                self._warm[request.prefix_keys[0]] = WarmPrompt(ANY_BACKEND, shared, ANY_BACKEND)

    def of(self, request: ModelRequest) -> list[WarmPrompt]:
        """This conversation's recent requests, newest first."""
        if len(request.history) < 2 or not self._warm:
            return []
        earlier = islice(reversed(request.prefix_keys[:-1]), _TURNS_SEARCHED)
        return [warm for key in earlier if (warm := self._warm.get(key))]


def _opens_with_cached_system_prompt(request: ModelRequest) -> bool:
    if len(request.history) < 2 or request.history[0].get("role") not in ("system", "developer"):
        return False
    return request.api.name != "messages" or any(
        "cache_control" in part for part in parts_of(request.history[0])
    )


def store_unavailable(then: str = "try again") -> HttpError:
    message = f"the gateway's store is not available; {then}"
    return HttpError(503, "store_unavailable", message, headers=[(b"retry-after", b"2")])


def backend_gone(origin: Origin) -> HttpError:
    message = (
        f"this request holds state from backend {origin.backend!r}, which has moved or is not in its route; "
        "name a backend as the model, or send the history without that state"
    )
    return HttpError(400, "state_backend_gone", message)


def _not_found(stored_id: str) -> HttpError:
    return HttpError(
        404, "response_not_found", f"this client key made nothing with the id {stored_id[:100]!r}"
    )


def _key(client: str, state: State, asked: str = "") -> int:
    kind = "stored" if state.kind == "item" else state.kind  # an item's id can be named either way
    return int.from_bytes(digest("\0".join((client, kind, state.value, asked[-2000:]))))
