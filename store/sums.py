"""What the savings report reads: a window's traffic, summed by the database, and its newest records."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Select, column, func, literal_column, or_, select, text

from proberoute.store.clock import HOUR_S
from proberoute.store.reading import Window
from proberoute.store.schema import captures, requests
from proberoute.store.totals import ADDED_UP, KINDS, SOURCES, as_totals

Sums = dict[str, Any]

_R = requests.c
_NEVER = 2.0**40  # stands for the open end of a window
_SEARCHED = 5000  # of the newest records, for those that a viewer may see
_PROMPT_CHARS = 2000


def time_range(connection: Connection, window: Window) -> tuple[float, float] | None:
    """When the first and the last request of a window came, whoever sent them."""
    times = select(_R.time).where(Window(window.since, window.until).holds()).limit(1)
    first, last = (connection.scalar(times.order_by(order)) for order in (_R.time, _R.time.desc()))
    return None if first is None or last is None else (first, last)


def sums_by_kind(connection: Connection, window: Window, span_s: int) -> list[Sums]:
    """A row for each kind of request or check, however many there were."""
    return _read(connection, window, span_s, {name: name for name in KINDS})


def sums_by_time(connection: Connection, window: Window, span_s: int) -> list[Sums]:
    """A row for each hour or day, with shadow traffic apart."""
    keys = {"period": f"start / {span_s} * {span_s}", "is_shadow": "shadow_backend <> ''"}
    return _read(connection, window, span_s, keys)


def newest_records(connection: Connection, viewer: str, sees_named: bool, count: int) -> Sequence[Sums]:
    """A client's own, and perhaps those of the named keys. Only its own come with a captured `prompt`."""
    newest = select(_R.id, _R.client, _R.key_name).where(_R.status.is_not(None)).order_by(_R.time.desc())
    ids = list(connection.scalars(newest.where(_R.client == viewer).limit(count)))
    if sees_named:
        among = newest.add_columns(_R.time).limit(_SEARCHED).subquery()
        named = select(among.c.id).where(or_(among.c.key_name.is_not(None), among.c.client == ""))
        ids += connection.scalars(named.order_by(among.c.time.desc()).limit(count))
    is_shown = (captures.c.request_id == _R.id) & (_R.client == viewer) & (captures.c.expires > time.time())
    query = select(requests, func.substr(captures.c.prompt, 1, _PROMPT_CHARS).label("prompt"))
    query = query.outerjoin(captures, is_shown).where(_R.id.in_(ids)).order_by(_R.time.desc()).limit(count)
    return [dict(row) for row in connection.execute(query).mappings()]


def _read(connection: Connection, window: Window, span_s: int, keys: dict[str, str]) -> list[Sums]:
    """Grouped by `keys`, each of which is a name and its SQL."""
    since, until = window.since or 0, _NEVER if window.until is None else window.until
    parts = []
    for span, start, end in _cover(since, until, sorted({span_s, HOUR_S}, reverse=True)):
        not_in_totals = f" AND r.time >= {start!r} AND r.time < {end!r}"
        if span:
            parts += [f"SELECT * FROM totals WHERE span_s = {span} AND start >= {start} AND start < {end}"]
            not_in_totals += " AND r.expires IS NULL"
        parts += [as_totals(connection, source, source.table) + not_in_totals for source in SOURCES]
    if not parts:
        return []
    given = text(" UNION ALL ".join(parts)).columns(column("client"), column("key_name")).subquery("given")
    named: list[Any] = [literal_column(sql).label(name) for name, sql in keys.items()]
    query: Select[Any] = select(*named, text(ADDED_UP)).select_from(given).where(*window.whose(given))
    query = query.group_by(*keys).having(text("SUM(requests + checks) > 0"))
    return [dict(row) for row in connection.execute(query).mappings()]


def _cover(since: float, until: float, spans: Sequence[int]) -> Iterator[tuple[int, float, float]]:
    """Whole days, then whole hours at each end, then (as a span of 0) the single records that are left."""
    if since >= until:
        return
    if not spans:
        yield 0, since, until
        return
    span, *shorter = spans
    start, end = math.ceil(since / span) * span, math.floor(until / span) * span
    if start >= end:
        yield from _cover(since, until, shorter)
        return
    yield from _cover(since, start, shorter)
    yield span, start, end
    yield from _cover(end, until, shorter)
