"""Who made which state: the backend that can read it, and the client key that may name it."""

from collections.abc import Iterable, Sequence
from copy import copy
from itertools import islice, product
from typing import NamedTuple, Self

from proberoute.backends.backend import Backend
from proberoute.backends.client import Deployment, digest
from proberoute.backends.errors import HttpError
from proberoute.backends.request import ModelRequest
from proberoute.backends.state import UNSIGNED, State
from proberoute.backends.translate.seals import is_ours
from proberoute.engine.pins import Pins
from proberoute.engine.warm_prompts import WarmPrompts
from proberoute.store.store import Store

_MOST_STATES = 1000  # of each kind, in one request
_MOST_LOOKUPS = 5000
# How long to wait for a pin that another replica may be writing. A tool call can do without one.
STATE_PATIENCE_S, CALL_PATIENCE_S = 0.5, 0.1
_ANYONE = "*"  # in a client's place: a pin which says that some client key made this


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


def store_unavailable() -> HttpError:
    message = "the gateway's store is not available; try again"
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
