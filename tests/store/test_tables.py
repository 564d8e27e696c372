"""Records and spend, in both databases."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import orjson
import pytest
from sqlalchemy import event

from proberoute.router.store_config import StoreConfig
from proberoute.store import spend as spending
from proberoute.store.database import Database
from proberoute.store.records import add_records, add_score, find_records
from proberoute.store.retention import DAY_S, Retention
from proberoute.store.spend import Spend
from proberoute.store.writer import _OVERHEAD_BYTES, Backlog


@pytest.fixture
def database(store_url):
    with closing(Database(StoreConfig(url=store_url))) as database:
        yield database


def do(database, work, *arguments):
    with database.transaction() as connection:
        return work(connection, *arguments)


def row(name, age_days=0, **fields):
    return orjson.dumps(
        {"id": name, "time": time.time() - age_days * DAY_S, "client": "", "status": 200} | fields
    )


def test_a_batch_can_be_repeated_and_an_early_score_is_handed_over_once(database):
    assert do(database, add_score, "", "b", 0.25)[1]
    batch = [row("a", candidates=[{"name": "é"}], cost_usd=1.5e-7), row("b", backend="cheap")]
    (early,) = do(database, add_records, batch)
    assert (early["id"], early["backend"], early["score"]) == ("b", "cheap", 0.25)
    assert do(database, add_records, batch) == []
    (found,) = do(database, find_records, "", "a")
    assert (found["candidates"], found["cost_usd"], found["score"]) == ([{"name": "é"}], 1.5e-7, None)


def test_of_scores_that_race_with_each_other_and_with_the_record_one_is_kept_and_counted(database):
    with ThreadPoolExecutor(4) as threads:
        for name in map(str, range(10)):
            scores = [threads.submit(do, database, add_score, "", name, score) for score in (0, 0.5, 1)]
            early = threads.submit(do, database, add_records, [row(name)]).result()
            results = [score.result() for score in scores]
            (first,) = [record for record, is_first in results if is_first]
            assert {record["score"] for record, _ in results} == {first["score"]}
            assert len(early) + (first["status"] == 200) == 1


def test_spend_adds_up_over_writers_and_starts_again_each_day_and_month(database, monkeypatch):
    mine, theirs = Spend(), Spend()
    for day, expected in (("2027-01-30", (3, 3)), ("2027-01-31", (3, 6)), ("2027-02-01", (3, 3))):
        monkeypatch.setattr(spending, "utc_day", lambda day=day: day)
        assert not mine.by_client(day)
        mine.add("a", 1)
        theirs.add("a", 2)
        theirs.add("b", 10)
        for each in (mine, theirs, theirs):
            do(database, each.save, each.unsaved())
        do(database, mine.read_others)
        assert tuple(mine.by_client(period)["a"].cost_usd for period in (day, day[:7])) == expected
        assert mine.by_client(day)["b"].cost_usd == 10


def test_no_query_reads_a_whole_table(tmp_path):
    with closing(Database(StoreConfig(url=f"sqlite:///{tmp_path}/store.db", keep_days=1))) as database:
        with database.transaction() as connection:
            engine, sent = connection.engine, []
        event.listen(engine, "before_cursor_execute", lambda *call: sent.append(call[2:4]))
        do(database, add_score, "", "a", 1)
        do(database, add_records, [row("a")])
        do(database, find_records, "", "a")
        do(database, Spend().read_others)
        Retention(database).sweep()
        with database.transaction() as connection:
            plans = [
                connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", values).all()
                for sql, values in sent[:]
            ]
    steps = [step.detail for plan in plans for step in plan]
    assert sum(step.startswith("SEARCH") for step in steps) > 10
    assert not any("ix_requests_client" in step for step in steps)  # one client may have all the records
    assert [
        step
        for step in steps
        if step.startswith("SCAN") and not any(small in step for small in ("json_each", "subquery", "leases"))
    ] == []


def test_a_backlog_is_bounded_and_keeps_rows_until_they_are_written():
    backlog = Backlog(max_bytes=10 + 3 * _OVERHEAD_BYTES)
    assert [backlog.add(row) for row in (b"aaaa", b"bbbb", b"c" * 60)] == [True, True, False]
    batch = backlog.first_batch()
    assert batch == backlog.first_batch() == [b"aaaa", b"bbbb"]
    assert backlog.add(b"d")
    backlog.remove(batch)
    assert backlog.add(b"eeeeeeee")
    assert backlog.first_batch() == [b"d", b"eeeeeeee"]
