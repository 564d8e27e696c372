"""Keep conversations with the backend that holds their state, across reloads, workers and replicas."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from copy import copy
from pathlib import Path
from typing import Self

from proberoute.backends.state import State, state_in
from proberoute.router.config import BackendConfig
from proberoute.server.call import Call
from proberoute.server.conversations import ORIGIN_ENTRIES, Conversations, Origins, bound_state
from proberoute.server.errors import HttpError
from proberoute.server.planner import Plan, Planner

_WAY_OUT = "name a backend as the model, or send the history without that state"


class SharedOrigins(Origins):
    """The same table in a temporary file, for the workers of one gateway."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._db.execute("PRAGMA synchronous = OFF")  # it need not outlive the machine

    @staticmethod
    def create(path: Path) -> None:
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("CREATE TABLE origins (key TEXT UNIQUE, backend TEXT)")

    def __setitem__(self, key: int, backend: str) -> None:
        row = self._db.execute("REPLACE INTO origins VALUES (?, ?)", (hex(key), backend)).lastrowid or 0
        if row % 100 == 0:
            # A row is numbered afresh each time that it is used, so the lowest are the stalest.
            self._db.execute(
                "DELETE FROM origins WHERE rowid IN (SELECT rowid FROM origins ORDER BY rowid "
                "LIMIT max(0, (SELECT count(*) FROM origins) - ?))",
                (2 * ORIGIN_ENTRIES,),
            )

    def get(self, key: int) -> str | None:
        found = self._db.execute("SELECT backend FROM origins WHERE key = ?", (hex(key),)).fetchall()
        backend: str | None = found[0][0] if found else None
        if backend:
            self[key] = backend  # a conversation in use stays
        return backend


class Pins(Conversations):
    """Origins hold a backend's URL beside its name, since a reload may give the name to another host."""

    def __init__(self, shared_origins: Path | None = None) -> None:
        super().__init__()
        if shared_origins:
            self._origins = SharedOrigins(shared_origins)
        self._places: dict[str, str] = {}

    def among(self, backends: Iterable[BackendConfig]) -> Self:
        """The same tables, as one config sees them."""
        view = copy(self)
        view._places = {each.name: f"{each.name}\n{each.base_url.rstrip('/')}" for each in backends}
        return view

    def remember_state(self, client: str, states: Iterable[State], backend: str, asked: str = "") -> None:
        super().remember_state(client, states, self._places[backend], asked)

    def origin(self, client: str, state: State, asked: str = "") -> str | None:
        if (place := super().origin(client, state, asked)) is None:
            return None
        name = place.partition("\n")[0]
        if self._places.get(name) == place:
            return name
        if state.kind == "call":
            return None  # any backend can read a tool's result
        message = (
            f"this request holds state from backend {name!r}, which was since removed or moved; {_WAY_OUT}"
        )
        raise HttpError(400, "state_backend_gone", message)


class ReplicaPlanner(Planner):
    """State that this gateway never saw made may come from another replica, and so from any backend."""

    def by_state(self, call: Call) -> Plan | None:
        plan = super().by_state(call)
        if plan is None or call.body.get("previous_response_id"):
            return plan
        # Uploaded files and conversation objects are not made through any replica.
        answered = any(
            state.kind != "call"
            for turn in call.history
            if turn.get("role") != "user"
            for state in state_in(turn)
        )
        makers = sum(call.api.name in backend.apis for backend in self.backends.values())
        known = (self._conversations.origin(call.client, state) for state in bound_state(call))
        if answered and makers > 1 and not any(known):
            message = (
                "this request holds signed reasoning or a stored item, and this replica of the gateway does "
                f"not know which backend made it; keep a conversation on one replica, {_WAY_OUT}"
            )
            raise HttpError(400, "state_origin_unknown", message)
        return plan
