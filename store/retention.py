"""Delete what is past the time that it was stored for, a little at once, so that writers never wait long."""

import math
import time

from sqlalchemy import Column, ColumnElement, Connection, Table, delete, func, select, text, update

from proberoute.store.clock import DAY_S as DAY_S
from proberoute.store.database import Database
from proberoute.store.learning import labels
from proberoute.store.schema import captures, leases, pins, requests, spend
from proberoute.store.spend import utc_day
from proberoute.store.spot_checks import spot_checks
from proberoute.store.totals import tidy_totals

PIN_DAYS = 30  # providers store a response for that long
_SPEND_DAYS = 62
_ROWS_AT_ONCE = 2000


class Retention:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._log_holds_text = True  # an earlier process may have left some
        self._started: float | None = time.time()

    def sweep(self, capture_days: float = math.inf) -> bool:
        """Returns whether there is more to delete. With `capture_days`, older captures go early."""
        clock, config = self._database.clock, self._database.config
        with self._database.transaction() as connection:
            if self._started is not None:  # the last rows of an earlier run show a time that has surely come
                latest = [_latest(connection, table, self._started - 60) for table in (requests, pins)]
                clock.doubt_time_since(min(max(latest) or time.time(), time.time()))
                self._started = None
            now = clock.earliest()
            oldest_kept = now - config.keep_days * DAY_S
            texts = 0
            for table in (captures, labels):
                texts += _delete_before(connection, table.c.expires, now)
                if capture_days < math.inf:
                    texts += _delete_before(connection, table.c.time, now - capture_days * DAY_S)
            counts = [texts, _delete_before(connection, pins.c.time, now - PIN_DAYS * DAY_S)]
            for table in (requests, spot_checks):
                counts.append(_expire(connection, table, now, config.keep_days))
                if (
                    "keep_days" in config.model_fields_set
                    and _undated_days(connection) <= config.keep_days + 1
                ):
                    counts.append(
                        _delete_before(connection, table.c.time, oldest_kept, table.c.expires.is_(None))
                    )
            connection.execute(delete(spend).where(spend.c.day < utc_day(now - _SPEND_DAYS * DAY_S)))
            connection.execute(delete(leases).where(leases.c.time < now - _SPEND_DAYS * DAY_S))
            tidy_totals(connection)
        self._log_holds_text |= texts > 0
        if self._database.file and self._log_holds_text:
            # SQLite has zeroed the rows, but their earlier pages are still in its write-ahead log.
            with self._database.transaction() as connection:
                self._log_holds_text = bool(connection.scalar(text("PRAGMA wal_checkpoint(TRUNCATE)")))
        return max(counts) >= _ROWS_AT_ONCE


def _expire(connection: Connection, table: Table, now: float, keep_days: float) -> int:
    """A row whose time has come is deleted, or given longer if `keep_days` has grown since."""
    (key,) = table.primary_key
    due = key.in_(select(key).where(table.c.expires < now).order_by(table.c.expires).limit(_ROWS_AT_ONCE))
    until = table.c.time + keep_days * DAY_S
    deleted = connection.execute(delete(table).where(due, until < now)).rowcount
    return deleted + connection.execute(update(table).where(due, until >= now).values(expires=until)).rowcount


def _undated_days(connection: Connection) -> float:
    """The span of the records from before revision 0002, which do not say how long they were stored for.

    So only a `keep_days` that is set deletes them, and only if the store was not plainly kept for longer.
    """
    first, last = (
        connection.scalar(select(end(requests.c.time)).where(requests.c.expires.is_(None))) or 0
        for end in (func.min, func.max)
    )
    return (last - first) / DAY_S


def _latest(connection: Connection, table: Table, before: float) -> float:
    return connection.scalar(select(func.max(table.c.time)).where(table.c.time < before)) or 0


def _delete_before(
    connection: Connection, column: Column[float], limit: float, *only: ColumnElement[bool]
) -> int:
    (key,) = column.table.primary_key
    oldest = select(key).where(column < limit, *only).order_by(column).limit(_ROWS_AT_ONCE)
    return connection.execute(delete(column.table).where(key.in_(oldest))).rowcount
