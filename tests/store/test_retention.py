"""Nothing is deleted before the time that it was stored for, and little is kept after."""

import time
from contextlib import ExitStack, closing

import orjson
import pytest
from sqlalchemy import func, select, update

from proberoute.router.store_config import StoreConfig
from proberoute.store import batches, clock, retention
from proberoute.store.clock import DAY_S
from proberoute.store.database import Database
from proberoute.store.retention import Retention
from proberoute.store.schema import captures, pins, requests, spend, spot_checks
from proberoute.store.spend import utc_day

TABLES = requests, spot_checks, captures, pins, spend
TEXTS = ("client", "origin", "writer", "evidence", "backend", "reference", "result", "prompt", "answer")
FILLER = dict.fromkeys(TEXTS, "") | dict.fromkeys(
    ("probability", "cost_usd", "messages", "params", "needs"), 1
)


class Time:
    """Stands for the `time` module."""

    def __init__(self):
        self.wall, self.steady = time.time(), 0.0

    def time(self):
        return self.wall

    def monotonic(self):
        return self.steady

    def passes(self, days):
        self.wall, self.steady = self.wall + days * DAY_S, self.steady + days * DAY_S


@pytest.fixture
def now(monkeypatch):
    fake = Time()
    for module in (clock, retention):
        monkeypatch.setattr(module, "time", fake)
    return fake


@pytest.fixture
def gateway(store_url, now):
    class Gateway:
        def __init__(self, **settings):
            self.database = stack.enter_context(closing(Database(StoreConfig(url=store_url, **settings))))
            self.retention = Retention(self.database)

        def write(self, name="a", undated=False):
            keys = dict.fromkeys(("id", "request_id", "key", "writer"), name)
            row = FILLER | keys | {"time": now.wall, "day": utc_day(now.wall)}
            with self.database.transaction() as connection:
                for table in TABLES:
                    batches.insert(connection, table, [orjson.dumps(row)])
                for table in TABLES[:2] if undated else ():
                    connection.execute(update(table).values(expires=None))

        def left(self):
            while self.retention.sweep():
                pass
            with self.database.transaction() as connection:
                return [connection.scalar(select(func.count()).select_from(table)) for table in TABLES]

    with ExitStack() as stack:
        yield Gateway


def test_rows_are_kept_for_their_own_time_whoever_opens_the_store(gateway, now, monkeypatch):
    monkeypatch.setattr(retention, "_ROWS_AT_ONCE", 2)
    for name in "abcde":
        gateway(keep_days=365).write(name)
    other = gateway()
    for days, left in (
        (0, [5] * 5),
        (29, [5] * 5),
        (2, [5, 5, 5, 0, 5]),
        (333, [5, 5, 5, 0, 0]),
        (2, [0] * 5),
    ):
        now.passes(days)
        assert other.left() == left


def test_a_longer_setting_keeps_the_records_that_are_there(gateway, now):
    gateway(keep_days=1).write()
    longer = gateway(keep_days=10)
    for days, left in ((0, [1, 1, 1]), (9, [1, 1, 0]), (2, [0, 0, 0])):
        now.passes(days)
        assert longer.left()[:3] == left


def test_a_clock_that_jumps_ahead_deletes_nothing_until_it_has_stayed_there(gateway, now):
    running = gateway()
    running.write()
    assert running.left() == [1] * 5
    now.wall += 366 * DAY_S
    started = gateway()
    started.write("written by the wrong clock")
    assert running.left() == started.left() == [2] * 5
    now.passes(0.1)
    assert started.left() == [1] * 5


def test_what_is_written_while_the_clock_is_behind_is_kept_for_its_whole_time(gateway, now):
    running = gateway()
    running.left()
    now.wall -= 366 * DAY_S
    running.write()
    now.wall += 366 * DAY_S
    now.passes(89)
    assert running.left()[:3] == [1, 1, 1]


def test_records_of_the_first_revision_go_only_by_a_setting_that_fits_them(gateway, now):
    for name in "ab":
        gateway().write(name, undated=True)
        now.passes(200)
    gateways = [gateway(), gateway(keep_days=30), gateway(keep_days=365)]
    now.passes(1)
    assert [each.left()[:2] for each in gateways[:2]] == [[2, 2], [2, 2]]
    assert gateways[2].left()[:2] == [1, 1]
