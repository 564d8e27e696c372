"""Every paid-for answer, kept from the moment it arrives."""

import hashlib
import json
import sqlite3
import unicodedata
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from proberoute.backends.embedded import NOMINAL_PRICES
from proberoute.lab.tables.writing import PRIVATE
from proberoute.probes.errors import TableError
from proberoute.probes.names import canonical_name
from proberoute.router.config import BackendConfig


def head_of(backend: BackendConfig) -> str:
    """The name under which its answers and results are filed."""
    return backend.head or backend.name


@dataclass(frozen=True)
class PlannedCall:
    backend: BackendConfig
    body: dict[str, Any]  # as it is sent
    sample: int | str  # tells apart the calls that send the same body
    judging: bool = False

    @cached_property
    def key(self) -> bytes:
        """Leaves out the prompt's id and the backend's price: changing them changes no answer."""
        identity = [head_of(self.backend), self.body, self.sample]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).digest()

    @property
    def server(self) -> bytes:
        """A hash, as a URL may hold a secret. The embedded models are the same on whichever port."""
        is_embedded = self.backend.price and self.backend.price == NOMINAL_PRICES.get(self.backend.model)
        return hashlib.sha256(b"" if is_embedded else self.backend.base_url.rstrip("/").encode()).digest()


@dataclass(frozen=True)
class KeptAnswer:
    text: str
    cut_off: bool
    input_tokens: int
    output_tokens: int
    cost_usd: float
    first_token: dict[str, float] = field(default_factory=dict)  # the likeliest, if logprobs were asked for
    mean_logprob: float | None = None


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._first_servers: dict[str, bytes] = {}
        try:
            path.touch(PRIVATE)
            self._db = sqlite3.connect(path, isolation_level=None, timeout=0)
            # The lock stops a second run from paying for the same answers. It ends with the process.
            self._db.executescript("""
                PRAGMA locking_mode = EXCLUSIVE;
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = NORMAL;
                BEGIN EXCLUSIVE;
                CREATE TABLE IF NOT EXISTS answers (
                    key BLOB UNIQUE, backend TEXT, judging INT,
                    text TEXT, cut_off INT, input_tokens INT, output_tokens INT, cost_usd REAL);
                CREATE TABLE IF NOT EXISTS first_tokens (key BLOB UNIQUE, logprobs TEXT);
                CREATE TABLE IF NOT EXISTS mean_logprobs (key BLOB UNIQUE, mean_logprob REAL);
                CREATE TABLE IF NOT EXISTS lost_calls (cost_usd REAL);
                CREATE TABLE IF NOT EXISTS first_servers (head TEXT UNIQUE, server BLOB);
                COMMIT;
            """)
        except (OSError, sqlite3.Error) as error:
            busy = isinstance(error, sqlite3.Error) and error.sqlite_errorcode == sqlite3.SQLITE_BUSY
            cause = "another run of proberoute is using it" if busy else error
            raise TableError(f"cannot open the kept answers in {path}: {cause}") from error

    def get(self, call: PlannedCall) -> KeptAnswer | None:
        if (kept := self._get(call)) or (head := call.backend.head or "").isascii():
            return kept
        # An earlier version filed a head as it was typed, perhaps with its accents apart.
        as_typed = call.backend.model_copy(update={"head": unicodedata.normalize("NFD", head)})
        return self._get(replace(call, backend=as_typed))

    def _get(self, call: PlannedCall) -> KeptAnswer | None:
        query = """
            SELECT text, cut_off, input_tokens, output_tokens, cost_usd, logprobs, mean_logprob FROM answers
            LEFT JOIN first_tokens USING (key) LEFT JOIN mean_logprobs USING (key) WHERE key = ?"""
        for text, cut_off, sent, written, cost_usd, first, mean in self._run(query, self._key(call)):
            return KeptAnswer(text, cut_off, sent, written, cost_usd, json.loads(first or "{}"), mean)
        return None

    def put(self, call: PlannedCall, answer: KeptAnswer) -> None:
        key = self._key(call)
        *values, first_token, mean_logprob = (key, call.backend.name, call.judging, *vars(answer).values())
        if first_token:
            self._run("INSERT OR REPLACE INTO first_tokens VALUES (?, ?)", key, json.dumps(first_token))
        if mean_logprob is not None:
            self._run("INSERT OR REPLACE INTO mean_logprobs VALUES (?, ?)", key, mean_logprob)
        self._run("INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *values)

    def put_lost_call(self, cost_usd: float) -> None:
        """A call that may have been billed, though no answer came."""
        self._run("INSERT INTO lost_calls VALUES (?)", cost_usd)

    def spent_usd(self) -> float:
        totals = "(SELECT total(cost_usd) FROM answers) + (SELECT total(cost_usd) FROM lost_calls)"
        return float(self._run(f"SELECT {totals}")[0][0])

    def output_totals(self) -> dict[tuple[str, bool], tuple[int, int]]:
        """How many answers, and how many tokens in them, by backend and whether it was judging."""
        rows = self._run("SELECT backend, judging, count(*), sum(output_tokens) FROM answers GROUP BY 1, 2")
        return {(backend, bool(judging)): (count, tokens) for backend, judging, count, tokens in rows}

    def close(self) -> None:
        self._db.close()

    def _key(self, call: PlannedCall) -> bytes:
        """Another server's answers are kept apart. A head's first server has the plain keys, and so it also
        has the answers of a journal that recorded no servers."""
        head = canonical_name(head_of(call.backend))
        if head not in self._first_servers:
            self._run("INSERT OR IGNORE INTO first_servers VALUES (?, ?)", head, call.server)
            self._first_servers = dict(self._run("SELECT head, server FROM first_servers"))
        return call.key if call.server == self._first_servers[head] else call.key + call.server

    def _run(self, statement: str, *values: Any) -> list[Any]:
        try:
            return self._db.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise TableError(f"cannot keep answers in {self.path}: {error}") from error
