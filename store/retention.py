"""Delete what is past the time that it was stored for, a little at once, so that writers never wait long."""

import time

from sqlalchemy import ColumnElement, Connection, Table, delete, func, select, text, update

from proberoute.store.clock import DAY_S as DAY_S
from proberoute.store.database import Database
from proberoute.store.schema import captures, labels, leases, pins, requests, spend, spot_checks
from proberoute.store.spend import utc_day
from proberoute.store.totals import tidy_totals

PIN_DAYS = 30  # providers store a response for that long
_SPEND_DAYS = 62
_ROWS_AT_ONCE = 2000
_UNDATED = (
    253_370_764_800  # the year 9999: the `expires` of rows that do not say how long they were stored for
)


class Retention:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._log_holds_text = True  # an earlier process may have left some
        self._started: float | None = time.time()

    def sweep(self, capture_days: float | None = None) -> bool:
        """Returns whether there is more to do. With `capture_days`, older captures go early."""
        config = self._database.config
        with self._database.transaction() as connection:
            now, texts = self._surely_now(connection), 0
            for table in (captures, labels):
                texts += _delete(connection, table, table.c.expires < now)
                if capture_days:
                    texts += _delete(connection, table, table.c.time < now - capture_days * DAY_S)
            counts = [texts, _delete(connection, pins, pins.c.time < now - PIN_DAYS * DAY_S)]
            for table in (requests, spot_checks):
                counts.append(_change(connection, table, table.c.expires.is_(None), _UNDATED))
                counts.append(_expire(connection, table, now, config.keep_days))
            # Undated rows go only by a `keep_days` that is set, unless they were plainly kept for longer.
            may_delete_undated = "keep_days" in config.model_fields_set and max(counts) < _ROWS_AT_ONCE
            if may_delete_undated and _undated_days(connection) <= config.keep_days + 1:
                for table in (requests, spot_checks):
                    is_old = table.c.time < now - config.keep_days * DAY_S
                    counts.append(_delete(connection, table, (table.c.expires == _UNDATED) & is_old))
            connection.execute(delete(spend).where(spend.c.day < utc_day(now - _SPEND_DAYS * DAY_S)))
            connection.execute(delete(leases).where(leases.c.time < now - _SPEND_DAYS * DAY_S))
            tidy_totals(connection)
        self._log_holds_text |= texts > 0
        if self._database.file and self._log_holds_text:
            # SQLite has zeroed the rows, but their earlier pages are still in its write-ahead log.
            with self._database.transaction() as connection:
                self._log_holds_text = bool(connection.scalar(text("PRAGMA wal_checkpoint(TRUNCATE)")))
        return max(counts) >= _ROWS_AT_ONCE

    def _surely_now(self, connection: Connection) -> float:
        """The clock may have jumped before this start, but the time of an earlier run's rows has come."""
        if self._started is not None:
            times = requests.c.time, pins.c.time
            last = (connection.scalar(select(func.max(at)).where(at < self._started - 60)) for at in times)
            self._database.clock.doubt_time_since(
                min(max(filter(None, last), default=time.time()), time.time())
            )
            self._started = None
        return self._database.clock.earliest()


def _expire(connection: Connection, table: Table, now: float, keep_days: float) -> int:
    """A row whose time has come is deleted, or given longer if `keep_days` has grown since."""
    due, until = table.c.expires < now, table.c.time + keep_days * DAY_S
    return _delete(connection, table, due & (until < now)) + _change(
        connection, table, due & (until >= now), until
    )


def _undated_days(connection: Connection) -> float:
    ends = (
        select(end(requests.c.time)).where(requests.c.expires == _UNDATED) for end in (func.min, func.max)
    )
    first, last = (connection.scalar(each) or 0 for each in ends)
    return (last - first) / DAY_S


def _delete(connection: Connection, table: Table, which: ColumnElement[bool]) -> int:
    return connection.execute(delete(table).where(_some(table, which))).rowcount


def _change(connection: Connection, table: Table, which: ColumnElement[bool], expires: object) -> int:
    return connection.execute(update(table).where(_some(table, which)).values(expires=expires)).rowcount


def _some(table: Table, which: ColumnElement[bool]) -> ColumnElement[bool]:
    (key,) = table.primary_key
    return key.in_(select(key).where(which).limit(_ROWS_AT_ONCE))
