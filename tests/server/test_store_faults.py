"""Replicas on one store, and a store that is down, locked or full."""

import signal
import sqlite3
import threading
from contextlib import closing

import psutil
import psycopg
import pytest
from sqlalchemy import event

from proberoute.engine import logs
from proberoute.store import database, store, writer
from proberoute.store.schema import captures, requests
from tests.server import replies
from tests.server.mock_backend import answer
from tests.server.replies import tool_call
from tests.server.rig import HARD, eventually, route_of
from tests.server.test_feedback import id_of, score
from tests.server.test_reload import FOLLOW_UPS, make_state
from tests.server.test_shadow import TOOL_LOOP
from tests.store.postgres import PASSWORD


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT_S", 0.2)
    monkeypatch.setattr(writer, "FLUSH_S", 0.05)


def goes_on_through(rig):
    """Requests made while the store is failing."""
    responses = [rig.ask(), rig.ask(stream=True), rig.ask(path="/responses")]
    assert [(each.status_code, *route_of(each)) for each in responses] == [(200, "cheap", "routed")] * 3
    eventually(lambda: rig.metric("store_up") == 0)
    assert route_of(rig.ask(path="/responses", **FOLLOW_UPS[0])) == ("cheap", "backend_state")
    assert rig.get("/readyz").status_code == 200
    return responses


def loses_nothing(rig, responses):
    eventually(lambda: rig.metric("store_up") == 1)
    assert {id_of(each) for each in responses} <= {row.id for row in rig.rows(requests)}
    assert score(rig, id_of(responses[0])).status_code == 200


def test_a_conversation_goes_on_at_another_replica(start):
    maker = start()
    other = start(beside=maker)
    make_state(maker)
    for follow_up in reversed(FOLLOW_UPS):
        assert route_of(other.ask(path="/responses", **follow_up)) == ("cheap", "backend_state")
    maker.strong.will(answer(replies.completion(None, tool_calls=[tool_call("call_1")])))
    maker.ask(model="strong")
    maker.rows(requests)
    assert route_of(other.ask(TOOL_LOOP)) == ("strong", "tool_loop")


def test_a_locked_store_fails_no_request_and_acknowledges_no_score(start, store_url):
    rig = start(store=store_url)
    file = rig.store.database.file
    with closing(sqlite3.connect(file) if file else psycopg.connect(store_url)) as holder:
        holder.execute("BEGIN IMMEDIATE" if file else "LOCK TABLE requests, pins")
        responses = goes_on_through(rig)
        assert score(rig, id_of(responses[0]), 0).json()["error"]["code"] == "store_unavailable"
    loses_nothing(rig, responses)


def test_a_full_store_fails_no_request_and_drops_what_memory_cannot_hold(start, monkeypatch):
    monkeypatch.setitem(writer._BACKLOG_BYTES, requests, 20_000)
    rig, most_pages = start(caps={"total": {"day_usd": 40.5 * 0.00014}}), 1
    with rig.store.database.transaction() as connection:
        event.listen(
            connection.engine, "checkout", lambda db, *_: db.execute(f"PRAGMA max_page_count = {most_pages}")
        )
    for _ in range(36):
        assert rig.ask().status_code == 200
    eventually(lambda: rig.metric("store_up") == 0)
    assert "full" in rig.store.writer.problem
    assert [rig.ask().status_code for _ in range(6)] == [200] * 5 + [429]  # dropped rows still count
    most_pages = 10_000
    dropped = rig.metric("store_dropped_rows_total")
    assert dropped > 0
    assert len(rig.rows(requests)) == 41 - dropped


def test_postgres_may_be_down_at_the_start_and_again_later(start, postgres):
    url = postgres.new_database()
    rig = None
    for _ in range(2):
        postgres.stop()
        try:
            rig = rig or start(store=url)
            responses = goes_on_through(rig)
            unknown = rig.ask(HARD, "/responses", previous_response_id="resp_of_another_replica")
            assert route_of(unknown) == ("strong", "backend_state")
            refusal = rig.get(f"/v1/requests/{id_of(unknown)}")
            assert refusal.status_code == 503
        finally:
            postgres.start()
        loses_nothing(rig, responses)
    logged = b"".join(logs._lines).decode()
    assert "store_unavailable" in logged and "store_recovered" in logged
    assert PASSWORD not in logged + refusal.text


def test_a_folder_that_cannot_be_made_does_not_stop_the_gateway(start, tmp_path):
    (obstacle := tmp_path / "data").touch()
    rig = start(store=f"sqlite:///{obstacle}/store.db")
    responses = goes_on_through(rig)
    obstacle.unlink()
    loses_nothing(rig, responses)


def test_connections_that_go_silent_are_replaced(start, postgres, monkeypatch):
    monkeypatch.setattr(store, "PATIENCE_S", 0.5)
    rig = start(store=(url := postgres.new_database()))
    with psycopg.connect(url) as connection:
        ours = "application_name = 'proberoute' AND datname = current_database()"
        silent = [
            psutil.Process(*row)
            for row in connection.execute(f"SELECT pid FROM pg_stat_activity WHERE {ours}")
        ]
    assert silent
    try:
        for process in silent:
            process.send_signal(signal.SIGSTOP)
        rig.reload()
        loses_nothing(rig, [rig.ask()])
    finally:
        for process in silent:
            process.send_signal(signal.SIGCONT)


def test_a_replica_that_stalls_in_a_transaction_loses_its_locks(start, postgres, monkeypatch):
    monkeypatch.setattr(store, "PATIENCE_S", 0.5)
    stalled = start(store=postgres.new_database())
    other = start(beside=stalled)
    with pytest.raises(database.StoreError), stalled.store.database.transaction() as connection:
        connection.exec_driver_sql("LOCK TABLE requests")
        loses_nothing(other, [other.ask()])


@pytest.mark.parametrize(("encoding", "captured"), [("SQL_ASCII", 3), ("LATIN1", 2)])
def test_a_row_that_the_database_refuses_takes_no_other_with_it(start, postgres, encoding, captured):
    rig = start(store=(url := postgres.new_database(encoding)), capture={"sample_rate": 1})
    with psycopg.connect(url) as holder:  # so that they share a batch
        holder.execute("LOCK TABLE requests")
        responses = [rig.ask(text, model="cheap") for text in ("plain", "smile \N{GRINNING FACE}", "café")]
    loses_nothing(rig, responses)
    assert len(rig.rows(captures)) == captured == 3 - rig.metric("store_dropped_rows_total")


def test_a_capture_that_is_too_large_raises_no_alarm(start, monkeypatch):
    monkeypatch.setattr(writer, "MAX_ROW_BYTES", 5000)
    rig = start(capture={"sample_rate": 1})
    assert rig.ask("word " * 600, model="cheap").status_code == 200
    assert (len(rig.rows(requests)), len(rig.rows(captures))) == (1, 0)
    assert rig.metric("store_dropped_rows_total") == 0


@pytest.mark.parametrize("returns", [True, False])
def test_a_shutdown_waits_for_the_store_and_says_what_it_lost(start, monkeypatch, returns):
    monkeypatch.setattr(writer, "LAST_WRITE_S", 20 if returns else 0.3)
    rig = start()
    with closing(sqlite3.connect(rig.store.database.file, check_same_thread=False)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        rig.ask()
        logs._lines.clear()
        if returns:
            threading.Timer(1, holder.rollback).start()
        rig.close()
        assert holder.execute("SELECT count(*) FROM requests").fetchone() == (returns,)
    assert (b'"rows_lost","table":"requests","rows":1' in b"".join(logs._lines)) != returns


def test_a_score_that_is_committed_too_late_is_still_counted_once(start, monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT_S", 20)
    monkeypatch.setattr(store, "_WRITE_S", 0.1)
    rig = start()
    request_id = rig.record(rig.ask())["id"]
    with closing(sqlite3.connect(rig.store.database.file)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert score(rig, request_id).status_code == 503
    eventually(lambda: score(rig, request_id).status_code == 200)
    assert eventually(lambda: rig.metric("feedback_total")) == 1
