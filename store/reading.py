"""Open a store that a gateway wrote, and say which of its requests to read."""

import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from sqlalchemy import ColumnElement, Connection, FromClause, and_, func, select

from proberoute.probes.errors import ConfigError
from proberoute.router.config import load_config
from proberoute.router.store_config import SQLITE, StoreConfig
from proberoute.store.database import Database, StoreError
from proberoute.store.schema import requests
from proberoute.store.totals import totals

_SECONDS = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@dataclass(frozen=True)
class Window:
    since: float | None = None
    until: float | None = None
    client: str | None = None  # a key's name, or its fingerprint
    viewer: str | None = None  # the id of a client that may see only its own requests
    route: str | None = None

    @classmethod
    def parse(cls, since: str | None, until: str | None, client: str | None, prefix: str = "--") -> Self:
        """Errors name the options with `prefix`."""
        window = cls(
            _moment(since, f"{prefix}since"), _moment(until, f"{prefix}until"), client and client.strip()
        )
        if window.since is not None and window.until is not None and window.since >= window.until:
            raise ConfigError(f"{prefix}since must be before {prefix}until")
        return window

    def holds(self) -> ColumnElement[bool]:
        conditions = [requests.c.status.is_not(None), *self.whose(requests)]  # with none, it has not ended
        if self.since is not None:
            conditions.append(requests.c.time >= self.since)
        if self.until is not None:
            conditions.append(requests.c.time < self.until)
        return and_(*conditions)

    def whose(self, rows: FromClause) -> Iterator[ColumnElement[bool]]:
        if self.viewer is not None:
            yield rows.c.client == self.viewer
        if self.route:
            yield rows.c.route == self.route
        if self.client:
            yield (rows.c.key_name == self.client) | (func.substr(rows.c.client, 1, 8) == self.client.lower())

    def check_client(self, connection: Connection) -> None:
        """A mistyped name would otherwise read as a key with no traffic."""
        if self.client and not re.fullmatch("[0-9a-f]{8}", self.client.lower()):
            named = select(totals.c.key_name).where(totals.c.key_name == self.client).limit(1)
            if not connection.scalar(named):
                raise ConfigError(
                    "--client takes a key's name, or its fingerprint of 8 hex digits, "
                    "as `proberoute report` lists them"
                )


def find_store(config: Path | None, store: str | None = None) -> StoreConfig:
    """`store` is a URL or a SQLite file. With neither, it is the store of a plain `proberoute serve`."""
    if store is None:
        return load_config(config).store if config else StoreConfig()
    try:
        return StoreConfig.model_validate(store if "://" in store else SQLITE + store)
    except ValueError:  # its message would quote a password
        raise ConfigError("--store takes a SQLite file or postgresql://USER@HOST/DATABASE") from None


@contextmanager
def reading(store: StoreConfig, window: Window) -> Iterator[Connection]:
    with closing(Database(store)) as database:
        if database.file and not database.file.is_file():
            raise StoreError(
                f"there is no store at {database.name}; give the --config that the gateway runs with, "
                "or the --store that it printed at start-up"
            )
        with database.transaction() as connection:
            window.check_client(connection)
            yield connection


def utc(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _moment(given: str | None, option: str) -> float | None:
    if given is None:
        return None
    if ago := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([mhdw])", given.strip().lower()):
        return time.time() - float(ago[1]) * _SECONDS[ago[2]]
    try:
        moment = datetime.fromisoformat(given.strip())
    except ValueError:
        raise ConfigError(
            f"{option}: give an age such as 12h or 7d, or a time such as 2027-01-31 or 2027-01-31T09:00 (UTC)"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
