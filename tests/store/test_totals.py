"""The totals equal the records, whatever is done to them and whichever window is asked for."""

import math
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import orjson
import pytest
from sqlalchemy import delete, func, select

from proberoute.router.store_config import StoreConfig
from proberoute.store import retention
from proberoute.store.clock import HOUR_S
from proberoute.store.database import Database
from proberoute.store.learning import SpotCheck, add_check
from proberoute.store.reading import Window
from proberoute.store.records import add_records, add_score, correct_record
from proberoute.store.retention import DAY_S, Retention
from proberoute.store.schema import requests, spot_checks
from proberoute.store.sums import sums_by_kind, sums_by_time
from proberoute.store.totals import totals

NOW = time.time()


@pytest.fixture
def database(store_url):
    with closing(Database(StoreConfig(url=store_url, keep_days=3))) as database:
        yield database


def do(database, work, *arguments):
    with database.transaction() as connection:
        return work(connection, *arguments)


def record(luck, name):
    at = NOW - luck.uniform(0, 5 * DAY_S)
    at = luck.choice([at, at, at // HOUR_S * HOUR_S, at // DAY_S * DAY_S])  # some on a bucket's very edge
    return {
        **{"id": name, "time": at, "expires": at + 3 * DAY_S, "client": luck.choice("ab"), "status": 200},
        **{"backend": luck.choice(["cheap", "strong"]), "cost_usd": luck.choice([None, luck.random()])},
        **{"reference_cost_usd": 2, "unseen_usd": luck.choice([None, 0.5])},
    }


def assert_they_agree(connection, luck):
    records = connection.execute(select(requests).where(requests.c.status.is_not(None))).mappings().all()
    all_checks = connection.execute(select(spot_checks)).all()
    ends = [None, *(each["time"] for each in records)]
    for since, until in [(None, None), *(luck.sample(ends, 2) for _ in range(8))]:
        window, expected = Window(since, until, viewer=luck.choice([None, "a"])), Counter()
        for each in records:
            if (since or 0) <= each["time"] < (until or math.inf) and window.viewer in (None, each["client"]):
                for name, value in {
                    "requests": 1,
                    "cost_usd": each["cost_usd"],
                    "score": each["score"],
                }.items():
                    expected[each["client"], each["backend"], name] += value or 0
        if since and until and since >= until:
            continue
        span_s = luck.choice([HOUR_S, DAY_S])
        found = {
            (row["client"], row["backend"], name): row[name]
            for row in sums_by_kind(connection, window, span_s)
            for name in ("requests", "cost_usd", "score")
            if row["requests"]
        }
        assert found == pytest.approx(dict(expected), abs=1e-9)
        checks = [each for each in all_checks if (since or 0) <= each.time < (until or math.inf)]
        checks_usd = sum(each.cost_usd for each in checks if window.viewer in (None, each.client))
        periods = sums_by_time(connection, window, span_s)
        assert sum(row["checks_usd"] for row in periods) == pytest.approx(checks_usd, abs=1e-9)
        count = sum(value for key, value in expected.items() if key[2] == "requests")
        assert sum(row["requests"] for row in periods) == count


def test_totals_follow_repeated_batches_scores_corrections_and_retention(database):
    luck = random.Random(0)
    records = [record(luck, f"r{number}") for number in range(200)]
    for each in records[:10]:  # a score may come before its record
        do(database, add_score, each["client"], each["id"], 0.25)
    for batch in (records[:120], records[80:]):
        do(database, add_records, list(map(orjson.dumps, batch)))
    for each in luck.sample(records, 20):
        check = SpotCheck(
            each["id"], each["time"], "", "cheap", "strong", 1, cost_usd=3, client=each["client"]
        )
        do(database, add_check, check)
    do(database, assert_they_agree, luck)

    for each in luck.sample(records, 20):
        stored, _ = do(database, add_score, each["client"], each["id"], luck.random())
        do(database, correct_record, stored, {"cost_usd": 7, "reference_cost_usd": None})
    do(database, assert_they_agree, luck)

    Retention(database).sweep()
    assert 0 < do(database, lambda db: db.scalar(select(func.count()).select_from(requests))) < len(records)
    do(database, assert_they_agree, luck)


def test_records_of_the_first_revision_count_before_while_and_after_they_are_summed(database, monkeypatch):
    monkeypatch.setattr(retention, "_ROWS_AT_ONCE", 20)
    luck = random.Random(1)
    records = [record(luck, f"r{number}") | {"expires": None} for number in range(50)]
    do(database, lambda db: db.execute(requests.insert(), records))
    assert do(database, lambda db: db.execute(select(totals)).all()) == []
    for has_more in (True, True, False):
        do(database, add_score, *map(luck.choice(records).get, ("client", "id")), 1)
        do(database, assert_they_agree, luck)
        assert Retention(database).sweep() == has_more
    do(database, assert_they_agree, luck)
    in_days = select(func.sum(totals.c.requests)).where(totals.c.span_s == DAY_S)
    assert do(database, lambda db: db.scalar(in_days)) == 50


def test_nothing_of_a_deleted_record_stays_in_the_totals(database):
    do(database, add_records, [orjson.dumps(record(random.Random(0), "only"))])
    Retention(database).sweep()
    do(database, lambda db: db.execute(delete(requests)))
    Retention(database).sweep()
    assert do(database, lambda db: db.execute(select(totals)).all()) == []


def test_a_replica_that_stalls_in_a_write_holds_up_no_other(postgres):
    same = {"time": NOW, "client": "", "status": 200}
    with closing(Database(StoreConfig(url=postgres.new_database()))) as database:
        do(database, add_records, [orjson.dumps(same | {"id": "first"})])
        with database.transaction() as stalled, ThreadPoolExecutor(1) as other:
            add_records(stalled, [orjson.dumps(same | {"id": "stalled"})])
            other.submit(do, database, add_records, [orjson.dumps(same | {"id": "other"})]).result()
            other.submit(Retention(database).sweep).result()
        assert [row["requests"] for row in do(database, sums_by_kind, Window(), DAY_S)] == [3]
