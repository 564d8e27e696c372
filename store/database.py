"""Open the database, bring its tables up to date, and turn its failures into one error."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pydantic import SecretStr
from sqlalchemy import Connection, inspect, text
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError, SQLAlchemyError

from proberoute.probes.errors import ProberouteError
from proberoute.router.store_config import SQLITE, StoreConfig
from proberoute.store.clock import DAY_S, SteadyClock
from proberoute.store.schema import REVISION
from proberoute.store.sqlite import SqliteFile

TIMEOUT_S = 3  # to connect, and to get a lock
_MIGRATION_LOCK, _LEASE_LOCK = 0x70726F6265, 0x70726F6266  # any numbers that all replicas agree on
_INSUFFICIENT_PRIVILEGE = "42501"  # since version 15, only its owner may make tables in a new database
_migrating = threading.Lock()  # Alembic keeps its context in a global


class StoreError(ProberouteError):
    """The store is down, locked, full or not ours."""


class RejectedRowsError(StoreError):
    """The store works, but will never take these rows."""


class Database:
    def __init__(self, config: StoreConfig, patience_s: float | None = None) -> None:
        """Connects to nothing yet. Without `patience_s`, a statement may take as long as it needs."""
        self.config, url = config, config.resolved_url()  # a reload may replace the config, but not the URL
        self._url = SecretStr(url)
        self.clock = SteadyClock()
        self.file = Path(url.removeprefix(SQLITE)) if url.startswith(SQLITE) else None
        self._sqlite = SqliteFile(self.file, TIMEOUT_S) if self.file else None
        self.replacements = 0  # how often another file has taken the store's place
        if self._sqlite:
            self._engine, self.name = self._sqlite.engine, str(self.file)
        else:
            from proberoute.store import postgres  # its driver is slow to import

            self._engine = postgres.postgres_engine(url, TIMEOUT_S, patience_s)
            self.name = postgres.without_secrets(self._engine.url)
        self._is_migrated = False

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Commits at its end. The first one creates or migrates the tables."""
        try:
            replacements = self._follow_file()
            if not self._is_migrated:
                self._migrate()
            with self._engine.begin() as connection:
                connection.info["expires"] = self.clock.latest() + self.config.keep_days * DAY_S
                yield connection
            if self._follow_file() != replacements:
                raise OSError("its file was deleted or replaced")
        except (SQLAlchemyError, OSError) as error:
            # SQLAlchemy's own message, and the driver's after its first line, quote the rows.
            cause = error.orig if isinstance(error, DBAPIError) else error
            problem = str(cause).partition("\n")[0]
            if getattr(cause, "sqlstate", None) == _INSUFFICIENT_PRIVILEGE:
                problem += "; make the gateway's user the owner: ALTER DATABASE ... OWNER TO ..."
            self._is_migrated = False  # it may come back empty
            kind = RejectedRowsError if isinstance(error, (DataError, IntegrityError)) else StoreError
            raise kind(f"the store at {self.name} failed: {problem}") from None

    def is_from_an_older_release(self) -> bool:
        """It changes nothing, where a transaction would migrate the store."""
        with suppress(SQLAlchemyError, OSError):  # a transaction will say what is wrong
            if self.file is None or self.file.exists():
                with self._engine.begin() as connection:
                    return (_revision(connection) or REVISION) < REVISION
        return False

    def take_turn(self, connection: Connection, lock: int = _LEASE_LOCK) -> None:
        """Start a transaction with this, and no other that does runs beside it, in any process."""
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE" if self.file else f"SELECT pg_advisory_xact_lock({lock})"
        )

    def close(self) -> None:
        if self._sqlite:
            self._sqlite.forget()
        self._engine.dispose()

    def _follow_file(self) -> int:
        if (replacements := self._sqlite.follow() if self._sqlite else 0) != self.replacements:
            self._is_migrated, self.replacements = False, replacements
        return replacements

    def _migrate(self) -> None:
        with self._engine.begin() as connection:
            revision = _revision(connection)
        if revision != REVISION:
            with _migrating, closing(Database(StoreConfig(url=self._url))) as patient:
                patient._upgrade()
        self._is_migrated = True

    def _upgrade(self) -> None:
        from alembic import command, config, util  # slow to import, and seldom needed

        with self._engine.begin() as connection:
            self.take_turn(connection, _MIGRATION_LOCK)
            if _revision(connection) == REVISION:  # another process came first
                return
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", "proberoute.store:migrations")
            try:
                command.upgrade(settings, "head")
            except util.CommandError:
                message = f"the store at {self.name} was made by a newer proberoute; upgrade"
                raise StoreError(message) from None


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("proberoute_version"):
        return None
    return str(connection.scalar(text("SELECT version_num FROM proberoute_version")))
