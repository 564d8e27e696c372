"""Dollars spent today and this month: this process's own count, plus the last reading of all the others."""

import os
import threading
import time
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select, update

from proberoute.store import batches
from proberoute.store.clock import DAY_S
from proberoute.store.schema import spend

_EARLIER_DAYS_EVERY_S = 60  # they are most of the rows, and seldom change
_DAYS_IN_MEMORY = 35
_CORRECTIONS = "corrections"  # a writer whose rows every process adds to
_BY_OTHERS = (
    select(spend.c.client, func.sum(spend.c.cost_usd), func.sum(spend.c.unseen_usd))
    .where(spend.c.day.between(bindparam("first"), bindparam("last")), spend.c.writer != bindparam("writer"))
    .group_by(spend.c.client)
)


class Amount(NamedTuple):
    cost_usd: float = 0.0
    unseen_usd: float = 0.0  # what more the backends may have billed, where we saw no usage

    def plus(self, other: "Amount") -> "Amount":
        return Amount(self.cost_usd + other.cost_usd, self.unseen_usd + other.unseen_usd)

    def less(self, other: "Amount") -> "Amount":
        return Amount(self.cost_usd - other.cost_usd, self.unseen_usd - other.unseen_usd)


Totals = dict[tuple[str, str], Amount]  # by day or month, and by client
_NOTHING = Amount()


def utc_day(at: float | None = None) -> str:
    return _day_name((time.time() if at is None else at) // DAY_S)


@lru_cache(maxsize=8)
def _day_name(number: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(number * DAY_S))


class Spend:
    def __init__(self) -> None:
        self.writer = os.urandom(8).hex()
        self.lock = threading.RLock()
        self.changes = 0  # so that a sum can be kept until the next
        # All that this process ever counted, by client and (None) in all. Leases are measured against it.
        self.counted_usd: defaultdict[str | None, float] = defaultdict(float)
        self._own: Totals = {}  # by day
        self._others: Totals = {}  # by day; the month's earlier days are summed under its first
        self._earlier: Totals = {}
        self._earlier_read = "", 0.0  # on which day, and when
        self._saved: Totals = {}
        self._owed: Totals = {}  # what a store held before another took its place

    def add(self, client: str, cost_usd: float, unseen_usd: float = 0) -> None:
        if usd := cost_usd + unseen_usd:
            key = utc_day(), client
            with self.lock:
                self._own[key] = self._own.get(key, _NOTHING).plus(Amount(cost_usd, unseen_usd))
                self.counted_usd[client] += usd
                self.counted_usd[None] += usd
                self.changes += 1

    def by_client(self, period: str) -> dict[str, Amount]:
        """`period` is a day or a month, as 2027-01-31 or 2027-01. It never waits for the database."""
        sums: dict[str, Amount] = {}
        with self.lock:
            for totals in (self._own, self._others):
                for (day, client), amount in totals.items():
                    if day.startswith(period):
                        sums[client] = sums.get(client, _NOTHING).plus(amount)
        return sums

    def unsaved(self) -> Totals:
        with self.lock:
            return {key: amount for key, amount in self._own.items() if amount != self._saved.get(key)}

    def save(self, connection: Connection, totals: Totals) -> None:
        """Safe to repeat. Call `mark_saved` after the commit."""
        if totals:
            rows = [_row(day, client, self.writer, amount) for (day, client), amount in totals.items()]
            batches.insert(connection, spend, rows, replace=True)

    def mark_saved(self, totals: Totals) -> None:
        with self.lock:
            self._saved |= totals
            self._owed = {}
            for day in sorted({day for day, _ in self._saved})[:-_DAYS_IN_MEMORY]:
                for key in [key for key in self._saved if key[0] == day]:
                    del self._saved[key], self._own[key]

    def expect_another_store(self) -> None:
        """Spent money stays spent: `repay` gives the new store whatever it lacks of the old one's."""
        with self.lock:
            today, self._owed = utc_day(), self._owed or dict(self._others)
            yesterday = utc_day(time.time() - DAY_S)
            for (day, client), amount in self._saved.items():
                if day.startswith(today[:7]):
                    key = day if day >= yesterday else f"{today[:8]}01", client
                    self._owed[key] = self._owed.get(key, _NOTHING).plus(amount)
                self._own[day, client] = self._own[day, client].less(amount)
            self.writer, self._saved = os.urandom(8).hex(), {}

    def repay(self, connection: Connection) -> None:
        """Call it in turn with the other processes, each of which would repay the same."""
        if self._owed:
            self._earlier_read = "", 0
            self.read_others(connection)
            for key, amount in self._owed.items():
                if sum(lacking := amount.less(self._others.get(key, _NOTHING))) > 0:
                    correct_spend(connection, *key, lacking)
            self._earlier_read = "", 0

    def read_others(self, connection: Connection) -> None:
        def between(first: int, last: int) -> Totals:
            days = {"first": f"{today[:8]}{first:02}", "last": f"{today[:8]}{last:02}"}
            rows = connection.execute(_BY_OTHERS, days | {"writer": self.writer})
            return {(days["first"], client): Amount(cost, unseen) for client, cost, unseen in rows}

        today, (read_on, read_at) = utc_day(), self._earlier_read
        number = int(today[8:])
        if read_on != today or time.monotonic() - read_at > _EARLIER_DAYS_EVERY_S:
            self._earlier, self._earlier_read = between(1, number - 2), (today, time.monotonic())
        # Yesterday is read each time, since its last writes come after midnight.
        self._others = self._earlier | between(number - 1, number - 1) | between(number, number)
        self.changes += 1


def correct_spend(connection: Connection, day: str, client: str, change: Amount) -> None:
    batches.insert(connection, spend, [_row(day, client, _CORRECTIONS, _NOTHING)])
    its_row = spend.c.day == day, spend.c.client == client, spend.c.writer == _CORRECTIONS
    added = {name: spend.c[name] + usd for name, usd in change._asdict().items()}
    connection.execute(update(spend).where(*its_row).values(added))


def _row(day: str, client: str, writer: str, amount: Amount) -> batches.NewRow:
    return {"day": day, "client": client, "writer": writer} | amount._asdict()
