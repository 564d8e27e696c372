"""The `totals` table: requests and checks summed by the hour and the day, so that a report need not read all.

Triggers keep it equal to its sources, whoever adds, scores, corrects or deletes a row. A row from before
revision 0002 has no `expires`, and is counted once retention.py gives it one. So the upgrade sums nothing,
and does not keep the store locked.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import BigInteger, Column, Connection, Double, Index, Integer, Table, Text, text

from proberoute.store.clock import DAY_S, HOUR_S
from proberoute.store.schema import metadata

# For each kind of change, the versions of the row that a trigger adds, or with "-" takes away.
_SIGNS = {"insert": {"new": ""}, "update": {"old": "-", "new": ""}, "delete": {"old": "-"}}
_UNTIDY = "part <> 0 OR (requests = 0 AND checks = 0)"
_FOLD_LOCK = 0x70726F6270  # any number that all replicas agree on


class Summed(NamedTuple):
    """A table, and how a row `r` of it counts, in SQL. Null is an empty kind, and adds nothing."""

    table: str
    counts_if: str
    kinds: dict[str, str]
    sums: dict[str, str]


_WHOSE = {"route": "COALESCE(r.route, 'auto')", "client": "r.client", "key_name": "r.key_name"}
_REQUESTS = Summed(
    "requests",
    counts_if="r.status IS NOT NULL",  # the others have not ended
    kinds=_WHOSE
    | {
        "backend": "r.backend",
        "reason": "r.reason",
        "reference": "r.reference",
        "shadow_backend": "r.shadow_backend",
        "shadow_reason": "r.shadow_reason",
        # Only names that a backend knew: a client can make up any number of others.
        "passed_model": "CASE WHEN r.reason = 'passthrough' AND r.status = 200 THEN r.requested_model END",
        "failed_backend": "CASE WHEN r.reason = 'fallback' THEN r.decided_backend "
        "WHEN r.status >= 500 OR r.status = 429 THEN r.backend END",
    },
    sums={
        "requests": "1",
        "failed": "CASE WHEN r.status <> 200 THEN 1 END",
        "unpriced": "CASE WHEN r.cost_usd IS NULL THEN 1 END",
        "spent_usd": "r.cost_usd",
        # A request with no price is in none of the dollar figures, or it would count as all saving.
        "cost_usd": "CASE WHEN r.cost_usd IS NOT NULL THEN COALESCE(r.shadow_cost_usd, r.cost_usd) END",
        # A client that names its backend would have paid the same without routing.
        "reference_cost_usd": "CASE WHEN r.reason = 'pinned' THEN r.cost_usd "
        "WHEN r.cost_usd IS NOT NULL THEN r.reference_cost_usd END",
        "draft_cost_usd": "r.draft_cost_usd",
        "waited": "CASE WHEN r.added_wait_s IS NOT NULL THEN 1 END",
        "added_wait_s": "r.added_wait_s",
        "predicted_loss": "r.predicted_loss",
        "scored": "CASE WHEN r.score IS NOT NULL THEN 1 END",
        "score": "r.score",
        "scored_with_forecast": "CASE WHEN r.score IS NOT NULL AND r.p_success IS NOT NULL THEN 1 END",
        "p_success": "CASE WHEN r.score IS NOT NULL THEN r.p_success END",
    },
)
_CHECKS = Summed(
    "spot_checks",
    counts_if="1 = 1",
    kinds=_WHOSE | {"shadow_backend": "CASE WHEN r.is_shadow THEN r.backend END"},
    sums={
        "checks": "1",
        "checks_usd": "r.cost_usd",
        "judged": "CASE WHEN r.score IS NOT NULL THEN 1 END",
        "worse": "CASE WHEN r.score < r.reference_score THEN 1 END",
        "better": "CASE WHEN r.score > r.reference_score THEN 1 END",
    },
)
SOURCES = _REQUESTS, _CHECKS
KINDS, SUMS = list(_REQUESTS.kinds), [*_REQUESTS.sums, *_CHECKS.sums]

totals = Table(
    "totals",
    metadata,
    Column("span_s", Integer, primary_key=True),  # an hour or a day
    Column("start", BigInteger, primary_key=True),
    *(Column(name, Text, primary_key=True) for name in KINDS),
    # In PostgreSQL each write adds rows of its own, so that replicas never wait for each other's locks.
    # `tidy_totals` folds them into part 0.
    Column("part", Integer, primary_key=True),
    Column("first", Double, nullable=False),  # the times of the first and the last row that it counted
    Column("last", Double, nullable=False),
    *(Column(name, Double, nullable=False) for name in SUMS),
    Index("ix_totals_untidy", "part", sqlite_where=text(_UNTIDY), postgresql_where=text(_UNTIDY)),
    sqlite_with_rowid=False,
)
_KEY = ", ".join(["span_s", "start", *KINDS])
ADDED_UP = ", ".join(["MIN(first) AS first", "MAX(last) AS last", *(f"SUM({n}) AS {n}" for n in SUMS)])


def as_totals(connection: Connection, source: Summed, rows: str, span_s: int = HOUR_S, sign: str = "") -> str:
    """A query that gives each of `rows` the columns of `totals`. With the sign "-", they are taken away."""
    spans = f"r.time / {span_s}" if _is_sqlite(connection) else f"floor(r.time / {span_s})"
    columns = {
        "span_s": str(span_s),
        "start": f"CAST({spans} AS BIGINT) * {span_s}",
        **{name: f"COALESCE({source.kinds.get(name, 'NULL')}, '')" for name in KINDS},
        "part": "0",
        "first": "r.time",
        "last": "r.time",
        **{name: f"{sign}COALESCE({source.sums.get(name, 'NULL')}, 0)" for name in SUMS},
    }
    listed = ", ".join(f"{value} AS {name}" for name, value in columns.items())
    return f"SELECT {listed} FROM {rows} r WHERE {source.counts_if}"


def create_totals(connection: Connection) -> None:
    totals.create(connection)
    triggers = _sqlite_triggers if _is_sqlite(connection) else _postgres_triggers
    for source in SOURCES:
        for statement in triggers(connection, source):
            connection.exec_driver_sql(statement)


def tidy_totals(connection: Connection) -> None:
    """Reports read the same without this, but ever more slowly."""
    if not _is_sqlite(connection):
        if not connection.scalar(text(f"SELECT pg_try_advisory_xact_lock({_FOLD_LOCK})")):
            return
        folding = _add(connection, f"SELECT {_KEY}, 0, {ADDED_UP} FROM parts GROUP BY {_KEY}")
        connection.execute(text(f"WITH parts AS (DELETE FROM totals WHERE part <> 0 RETURNING *) {folding}"))
    connection.execute(text(f"DELETE FROM totals WHERE ({_UNTIDY}) AND part = 0"))


def _sqlite_triggers(connection: Connection, source: Summed) -> Iterator[str]:
    """They fire for each row, which they know as `new` or `old`."""
    for event, signs in _SIGNS.items():
        body = ""
        for row, sign in signs.items():
            for change in _changes(connection, source, "(SELECT 1)", sign):
                body += _add(connection, re.sub(r"\br\.", f"{row}.", change)) + ";"
        yield f"CREATE TRIGGER {source.table}_{event} AFTER {event} ON {source.table} BEGIN {body} END"


def _postgres_triggers(connection: Connection, source: Summed) -> Iterator[str]:
    """They fire once for a statement, with all of its rows."""
    for event in (*_SIGNS, "truncate"):
        name, body, tables = f"{source.table}_{event}", "", ""
        for row, sign in _SIGNS.get(event, {}).items():
            changes = " UNION ALL ".join(_changes(connection, source, f"{row}_rows", sign))
            own_part = "1 + CAST(random() * 2e9 AS INTEGER)"
            summed = f"SELECT {_KEY}, {own_part}, {ADDED_UP} FROM ({changes}) AS given GROUP BY {_KEY}"
            body += _add(connection, summed) + ";"
            tables += f" {row} TABLE AS {row}_rows"
        if event == "truncate":  # only checks have no backend
            body = f"DELETE FROM totals WHERE (backend = '') = {source is _CHECKS};"
        yield (
            f"CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql "
            f"SET search_path FROM CURRENT AS $$ BEGIN {body} RETURN NULL; END $$;"
            f"CREATE TRIGGER {name} AFTER {event} ON {source.table} {tables and f'REFERENCING {tables}'} "
            f"FOR EACH STATEMENT EXECUTE FUNCTION {name}()"
        )


def _changes(connection: Connection, source: Summed, rows: str, sign: str) -> Iterator[str]:
    for span_s in (HOUR_S, DAY_S):
        yield as_totals(connection, source, rows, span_s, sign) + " AND r.expires IS NOT NULL"


def _add(connection: Connection, rows: str) -> str:
    least, most = ("MIN", "MAX") if _is_sqlite(connection) else ("LEAST", "GREATEST")
    changes = [f"first = {least}(totals.first, excluded.first)", f"last = {most}(totals.last, excluded.last)"]
    changes += [f"{name} = totals.{name} + excluded.{name}" for name in SUMS]
    return f"INSERT INTO totals {rows} ON CONFLICT ({_KEY}, part) DO UPDATE SET {', '.join(changes)}"


def _is_sqlite(connection: Connection) -> bool:
    return connection.dialect.name == "sqlite"
