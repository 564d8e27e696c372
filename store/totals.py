"""The `totals` table: requests summed by the hour and by the day, so that a report need not read them all.

Triggers keep it equal to `requests`, whoever adds, scores, corrects or deletes a record. It holds nothing of
its own, so migrations leave it out, and it is made afresh after them.
"""

import re

from sqlalchemy import BigInteger, Column, Connection, Double, Index, Integer, Table, Text, text

from proberoute.store.clock import DAY_S
from proberoute.store.schema import metadata

HOUR_S = 3600
_FOLD_LOCK = 0x70726F6270  # any number that all replicas agree on

# What tells one kind of request from another, in SQL about a record `r`. Null becomes an empty string.
KINDS = {
    "route": "COALESCE(r.route, 'auto')",
    "client": "r.client",
    "key_name": "r.key_name",
    "backend": "r.backend",
    "reason": "r.reason",
    "reference": "r.reference",
    "shadow_backend": "r.shadow_backend",
    "shadow_reason": "r.shadow_reason",
    # Only names that a backend knew: a client can make up any number of others.
    "passed_model": "CASE WHEN r.reason = 'passthrough' AND r.status = 200 THEN r.requested_model END",
    "failed_backend": "CASE WHEN r.reason = 'fallback' THEN r.decided_backend "
    "WHEN r.status >= 500 OR r.status = 429 THEN r.backend END",
}
# What one record adds to its kind. Null adds nothing.
SUMS = {
    "requests": "1",
    "failed": "CASE WHEN r.status <> 200 THEN 1 END",
    "unpriced": "CASE WHEN r.cost_usd IS NULL THEN 1 END",
    "spent_usd": "r.cost_usd",
    # A request with no price is in none of the dollar figures, or it would count as all saving.
    "cost_usd": "CASE WHEN r.cost_usd IS NOT NULL THEN COALESCE(r.shadow_cost_usd, r.cost_usd) END",
    "reference_cost_usd": "CASE WHEN r.cost_usd IS NOT NULL THEN r.reference_cost_usd END",
    "draft_cost_usd": "r.draft_cost_usd",
    "waited": "CASE WHEN r.added_wait_s IS NOT NULL THEN 1 END",
    "added_wait_s": "r.added_wait_s",
    "predicted_loss": "r.predicted_loss",
    "scored": "CASE WHEN r.score IS NOT NULL THEN 1 END",
    "score": "r.score",
    "scored_with_forecast": "CASE WHEN r.score IS NOT NULL AND r.p_success IS NOT NULL THEN 1 END",
    "p_success": "CASE WHEN r.score IS NOT NULL THEN r.p_success END",
}
_SPANS = HOUR_S, DAY_S
_EVENTS = {
    "insert": {"new": ""},
    "update": {"old": "-", "new": ""},
    "delete": {"old": "-"},
}  # and their signs
_UNTIDY = "part <> 0 OR requests = 0"

totals = Table(
    "totals",
    metadata,
    Column("span_s", Integer, primary_key=True),  # an hour or a day
    Column("start", BigInteger, primary_key=True),
    *(Column(name, Text, primary_key=True) for name in KINDS),
    # In PostgreSQL each write adds rows of its own, so that replicas never wait for each other's locks.
    # `tidy_totals` folds them into part 0.
    Column("part", Integer, primary_key=True),
    Column("first", Double, nullable=False),  # the times of its first and last request
    Column("last", Double, nullable=False),
    *(Column(name, Double, nullable=False) for name in SUMS),
    Index("ix_totals_untidy", "part", sqlite_where=text(_UNTIDY), postgresql_where=text(_UNTIDY)),
    sqlite_with_rowid=False,
)
_KEY = ", ".join(["span_s", "start", *KINDS])
_ALL_SUMS = ", ".join(["MIN(first)", "MAX(last)", *(f"SUM({name})" for name in SUMS)])


def start_sql(connection: Connection, time: str, span_s: int) -> str:
    """The start of the hour or day in which a time lies."""
    spans = f"{time} / {span_s}" if connection.dialect.name == "sqlite" else f"floor({time} / {span_s})"
    return f"CAST({spans} AS BIGINT) * {span_s}"


def record_sql(connection: Connection, span_s: int, sign: str = "") -> str:
    """A record `r` as the columns of `totals`. With the sign "-", it takes the record away."""
    columns = {
        "span_s": str(span_s),
        "start": start_sql(connection, "r.time", span_s),
        **{name: f"COALESCE({value}, '')" for name, value in KINDS.items()},
        "part": "0",
        "first": "r.time",
        "last": "r.time",
        **{name: f"{sign}COALESCE({value}, 0)" for name, value in SUMS.items()},
    }
    return ", ".join(f"{value} AS {name}" for name, value in columns.items())


def rebuild_totals(connection: Connection) -> None:
    totals.drop(connection, checkfirst=True)
    totals.create(connection)
    triggers = _sqlite_triggers if connection.dialect.name == "sqlite" else _postgres_triggers
    hours = f"SELECT {record_sql(connection, HOUR_S)} FROM requests r WHERE r.status IS NOT NULL"
    others = ", ".join(column.name for column in totals.c[2:])
    days = f"SELECT {DAY_S} AS span_s, start / {DAY_S} * {DAY_S} AS start, {others} FROM totals"
    for statement in (
        *triggers(connection),
        _add(connection, _summed(hours)),
        _add(connection, _summed(days)),
    ):
        connection.exec_driver_sql(statement)


def tidy_totals(connection: Connection) -> None:
    """Reports read the same without this, but ever more slowly."""
    if connection.dialect.name != "sqlite":
        if not connection.scalar(text(f"SELECT pg_try_advisory_xact_lock({_FOLD_LOCK})")):
            return
        folding = _add(connection, _summed("SELECT * FROM parts"))
        connection.exec_driver_sql(
            f"WITH parts AS (DELETE FROM totals WHERE part <> 0 RETURNING *) {folding}"
        )
    connection.exec_driver_sql(f"DELETE FROM totals WHERE ({_UNTIDY}) AND part = 0")


def _summed(rows: str, part: str = "0") -> str:
    return f"SELECT {_KEY}, {part}, {_ALL_SUMS} FROM ({rows}) AS given GROUP BY {_KEY}"


def _add(connection: Connection, rows: str) -> str:
    least, most = ("MIN", "MAX") if connection.dialect.name == "sqlite" else ("LEAST", "GREATEST")
    changes = [f"first = {least}(totals.first, excluded.first)", f"last = {most}(totals.last, excluded.last)"]
    changes += [f"{name} = totals.{name} + excluded.{name}" for name in SUMS]
    return f"INSERT INTO totals {rows} ON CONFLICT ({_KEY}, part) DO UPDATE SET {', '.join(changes)}"


def _sqlite_triggers(connection: Connection) -> list[str]:
    def count(row: str, sign: str) -> str:
        # A record with no status has not ended.
        rows = [f"SELECT {record_sql(connection, span, sign)} WHERE r.status IS NOT NULL" for span in _SPANS]
        return "".join(_add(connection, re.sub(r"\br\.", f"{row}.", each)) + ";" for each in rows)

    statements = []
    for event, rows in _EVENTS.items():
        body = "".join(count(row, sign) for row, sign in rows.items())
        statements.append(f"DROP TRIGGER IF EXISTS totals_{event}")
        statements.append(f"CREATE TRIGGER totals_{event} AFTER {event} ON requests BEGIN {body} END")
    return statements


def _postgres_triggers(connection: Connection) -> list[str]:
    def count(row: str, sign: str) -> str:
        rows = " UNION ALL ".join(
            f"SELECT {record_sql(connection, span, sign)} FROM {row}_rows r WHERE r.status IS NOT NULL"
            for span in _SPANS
        )
        return _add(connection, _summed(rows, part="1 + CAST(random() * 2e9 AS INTEGER)")) + ";"

    statements = []
    for event, rows in (_EVENTS | {"truncate": {}}).items():
        body = "".join(count(row, sign) for row, sign in rows.items()) or "TRUNCATE totals;"
        tables = "REFERENCING" * bool(rows) + "".join(f" {row} TABLE AS {row}_rows" for row in rows)
        statements += [
            f"DROP FUNCTION IF EXISTS totals_{event} CASCADE",
            f"CREATE FUNCTION totals_{event}() RETURNS trigger LANGUAGE plpgsql "
            f"SET search_path FROM CURRENT AS $$ BEGIN {body} RETURN NULL; END $$",
            f"CREATE TRIGGER totals_{event} AFTER {event} ON requests {tables} "
            f"FOR EACH STATEMENT EXECUTE FUNCTION totals_{event}()",
        ]
    return statements
