"""Insert many rows with one statement and one parameter, a JSON array.

A driver that binds row by row gives up the GIL for each, and then waits for it behind the event loop.
"""

from collections.abc import Iterable, Mapping
from functools import cache

import orjson
from sqlalchemy import Connection, DefaultClause, Table, TextClause, text
from sqlalchemy.dialects.postgresql.base import PGDialect

NewRow = Mapping[str, object] | bytes  # or that, spelled out in JSON already


def insert(connection: Connection, table: Table, rows: Iterable[NewRow], replace: bool = False) -> int:
    """A row whose key is taken is skipped, or replaces. Returns how many went in.

    A row with no `expires` gets the transaction's, so whatever is written is kept for `keep_days`.
    """
    spelled = (row if isinstance(row, bytes) else orjson.dumps(row) for row in rows)
    given = {"rows": (b"[%s]" % b",".join(spelled)).decode(), "expires": connection.info.get("expires")}
    return connection.execute(_statement(table, connection.dialect.name, replace), given).rowcount


@cache
def _statement(table: Table, dialect: str, replace: bool) -> TextClause:
    names = ", ".join(f'"{column.name}"' for column in table.c)
    if dialect == "sqlite":
        values = [f"json_extract(value, '$.{column.name}')" for column in table.c]
        # OFFSET has each row spelled out once, not once a column. WHERE keeps ON from being read as a join's.
        source = "(SELECT value FROM json_each(:rows) LIMIT -1 OFFSET 0) WHERE true"
    else:
        # Through text, so that a JSON column takes a value or, as SQLite does, a string that spells one.
        types = PGDialect().type_compiler_instance  # type: ignore[no-untyped-call]
        values = [f'CAST("{column.name}" AS {types.process(column.type)})' for column in table.c]
        fields = ", ".join(f'"{column.name}" text' for column in table.c)
        source = f"json_to_recordset(CAST(:rows AS json)) AS given({fields})"
    for at, column in enumerate(table.c):
        if column.name == "expires":
            values[at] = f"COALESCE({values[at]}, :expires)"
        elif isinstance(column.server_default, DefaultClause):
            values[at] = f"COALESCE({values[at]}, '{column.server_default.arg}')"
    key = ", ".join(f'"{column.name}"' for column in table.primary_key)
    changes = ", ".join(f'"{each.name}" = excluded."{each.name}"' for each in table.c if not each.primary_key)
    return text(
        f"INSERT INTO {table.name} ({names}) SELECT {', '.join(values)} FROM {source} "
        f"ON CONFLICT ({key}) DO {f'UPDATE SET {changes}' if replace else 'NOTHING'}"
    )
