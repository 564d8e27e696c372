from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import orjson
import pytest

from proberoute.learn.monitor.findings import Check, Findings, RoutedRequest
from proberoute.learn.monitor.state import CheckResult, MonitorState, changing, latest_states, read_state
from proberoute.router.store_config import StoreConfig
from proberoute.store import batches
from proberoute.store import learning as stored
from proberoute.store.database import Database
from proberoute.store.schema import requests

NOON, DAY_S = 1_800_014_400.0, 86_400
TODAY, TOMORROW = (stored.allowance_of(["auto"], day) for day in (NOON, NOON + DAY_S))
BLANK = MonitorState(Findings(limit=0.01))


@pytest.fixture
def run(store_url):
    with closing(Database(StoreConfig(url=store_url))) as database:

        def run(work, *arguments):
            with database.transaction() as connection:
                return work(connection, *arguments)

        run(latest_states)
        yield run


def judged(number, is_right=False):
    found = {"score": float(is_right), "reference_score": 1, "check": Check(1 - is_right, 0.5)}
    return CheckResult(f"r{number}", NOON, "key", "cheap", "strong", 0.5, "judged", 1, TODAY, 2, **found)


def add(connection, routed, checks):
    with changing(connection, "key", "auto", BLANK, NOON) as watch:
        watch.take_in(routed, [each for each in checks if stored.add_check(connection, each)], NOON)


def test_racing_replicas_share_one_cap_which_a_new_day_renews(run):
    with ThreadPoolExecutor(4) as replicas:
        granted = list(replicas.map(lambda _: run(stored.reserve, TODAY, 3, 10), range(12)))
    assert sum(granted) == 3
    run(add, [], [judged(1)])
    assert run(stored.read_spending, ["auto"], NOON) == (7, 2)
    assert run(stored.reserve, TODAY, 3, 10) and not run(stored.reserve, TODAY, 0.1, 10)
    assert run(stored.reserve, TOMORROW, 10, 10)


def test_racing_replicas_lose_no_evidence_and_count_none_twice(run):
    def add_one(number):
        run(add, [RoutedRequest(True)], [judged(number // 2)])

    with ThreadPoolExecutor(4) as replicas:
        list(replicas.map(add_one, range(16)))
    findings = run(read_state, "key").findings
    assert (findings.requests, findings.checks) == (16, 8)
    assert run(latest_states)["auto"].findings == findings and run(read_state, "other") is None


def test_feedback_is_compared_only_with_the_grade_of_the_answer_that_it_scored(run, monkeypatch):
    monkeypatch.setattr(stored, "_FEWEST_SCORES", 1)
    cases = [("cheap", 1, True), ("cheap", 1, False), ("cheap", 0, False), ("strong", 0, True)]
    rows = [
        orjson.dumps({"id": f"r{number}", "time": NOON, "client": "", "backend": backend, "score": score})
        for number, (backend, score, _) in enumerate(cases)
    ]
    run(batches.insert, requests, rows)
    assert run(stored.reliability_by_feedback, "key") is None
    run(add, [], [judged(at, case[2]) for at, case in enumerate(cases)])
    assert run(stored.reliability_by_feedback, "key") == 0.5


def test_labels_and_the_newest_versions_come_back_whole(run, monkeypatch):
    monkeypatch.setattr(stored, "KEPT_VERSIONS", 2)
    checks = [replace(judged(at), label=f'"{at}\\u0000"', label_expires=NOON + at) for at in (1, 3)]
    run(add, [], checks)
    assert run(lambda held: [*map(tuple, stored.newest_labels(held, "key", NOON + 2, 9))]) == [
        (NOON, checks[1].label)
    ]
    for number in (1, 2, 3):
        run(stored.add_version, "key", number, b"card", bytes([0, 255, number]))
    assert run(stored.read_version, "key", 1) is None
    assert run(stored.read_version, "key", 2) == (b"card", b"\0\xff\2")
