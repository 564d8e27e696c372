import asyncio
import itertools
import socket
import time

import polars as pl
import pytest
from aiohttp import web

from proberoute.lab.collect import caller
from proberoute.lab.collect.caller import retry_after_s
from proberoute.probes.errors import ProberouteError
from tests.lab.collect.rig import error, judged, question
from tests.server.replies import completion

FAULTS = {
    "server error": lambda: error(500),
    "bad request": lambda: error(400),
    "a page of HTML": lambda: web.Response(text="<html>"),
    "an error with status 200": lambda: {"error": {"message": "overloaded"}},
    "an aborted answer": lambda: {"choices": [{"message": {"content": "5"}, "finish_reason": "error"}]},
    "no credit": lambda: error(429, "insufficient_quota"),
    "too many tokens": lambda: error(429, "Request too large for this model"),
    "a day's wait": lambda: error(429, retry_after="86400"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_outage_is_a_missing_label_that_the_next_run_fills(rig, fault):
    rig.write_sums(3)
    rig.reply = lambda body: FAULTS[fault]() if body["model"] == "cheap" else "4"
    assert rig.scores() == {"cheap": [None] * 3, "strong": [1] * 3}
    rig.reply, rig.calls = lambda body: "4", []
    assert rig.scores() == {"cheap": [1] * 3, "strong": [1] * 3}
    assert len(rig.calls) == 3


def test_a_passing_fault_is_retried(rig):
    rig.write_sums(1)
    replies = iter([error(503), error(408), "4"])
    rig.reply = lambda body: next(replies)
    assert rig.scores(backends=("cheap",)) == {"cheap": [1]}


def test_prompts_that_always_fail_do_not_take_the_rest_with_them(rig):
    rig.write_sums(200)
    rig.reply = lambda body: error(500) if int(question(body).split()[1][:-1]) % 2 else "4"
    assert rig.scores(concurrency=20)["cheap"] == [1, None] * 100


def test_lost_samples_leave_the_rate_but_not_the_labels_that_need_all_k(rig):
    rig.write_sums(1)
    replies = iter(["4", "5", error(400)])
    rig.reply = lambda body: next(replies)
    row = (
        rig.collect(samples=3, backends=("cheap",)).select("score", "samples", "maj_at_k", "pass_at_k").row(0)
    )
    assert row == (0.5, 2, None, None)


def test_an_empty_or_odd_answer_is_a_wrong_one(rig):
    rig.write_sums(1)
    rig.reply = lambda body: (
        "VERDICT: INCORRECT" if judged(body) else completion(None if body["model"] == "cheap" else "\ud83d")
    )
    assert rig.scores() == {"cheap": [0], "strong": [0]}


def test_a_dropped_call_counts_against_the_limit(rig):
    rig.write_sums(50)
    rig.reply = lambda body: rig.request.transport.abort() or ""
    rig.collect(max_cost_usd=0.01, concurrency=1, backends=("strong",))
    assert len(rig.calls) == 2  # each is expected to cost just over half the limit


def test_a_dead_backend_is_left_alone_and_an_earlier_table_is_not_emptied(rig, monkeypatch, capsys):
    rig.write_sums(1)
    earlier = rig.collect()
    monkeypatch.setattr(caller, "GIVE_UP_AFTER", 20)
    rig.write({"prompt": f"New {n}", "reference": 4} for n in range(100))
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        rig.configure(cheap={"base_url": f"http://127.0.0.1:{unlistening.getsockname()[1]}/v1"})
        with pytest.raises(ProberouteError, match="no answer got a label"):
            rig.collect(backends=("cheap",), concurrency=2)
    assert "cheap gets no more calls in this run: cannot connect" in capsys.readouterr().out
    assert pl.read_parquet(rig.out).equals(earlier)


def test_a_refused_key_stops_its_backend_and_is_never_shown(rig, monkeypatch, capsys):
    monkeypatch.setenv("CHEAP_KEY", key := "sk-0123456789abcdef")
    rig.configure(cheap={"api_key_env": "CHEAP_KEY"})
    rig.write_sums(50)
    rig.reply = lambda body: error(401, f"Bad key {key}") if body["model"] == "cheap" else f"{key}\nAnswer: 4"
    rig.collect(concurrency=2)
    shown = capsys.readouterr().out
    assert "HTTP 401: Bad key [key]" in shown
    assert key not in shown
    assert [call["model"] for call in rig.calls].count("cheap") <= 2


def test_every_call_waits_out_a_retry_after(rig):
    rig.write_sums(3)
    times = []

    def reply(body):
        times.append(time.monotonic())
        return error(429, retry_after_ms="300") if len(times) == 1 else "4"

    rig.reply = reply
    assert rig.scores(backends=("cheap",), concurrency=1) == {"cheap": [1] * 3}
    assert times[1] - times[0] >= 0.3


def test_calls_in_flight_shrink_to_what_a_backend_takes(rig):
    rig.write_sums(150)

    async def reply(body):
        if rig.in_flight > 5:
            return error(429, retry_after_ms="20")
        await asyncio.sleep(0.005)
        return "4"

    rig.reply = reply
    assert rig.scores(backends=("cheap",), concurrency=32) == {"cheap": [1] * 150}
    assert len(rig.calls) < 150 + 64  # the refusals of 32, 16 and 8 at once


def test_a_stated_rate_spaces_the_calls(rig):
    rig.write_sums(6)
    start = time.monotonic()
    rig.collect(requests_per_minute=600)
    assert time.monotonic() - start >= 0.5


def test_two_hundred_calls_are_in_flight_by_default(rig):
    rig.write_sums(150)
    barrier, arrivals = asyncio.Barrier(200), itertools.count()

    async def reply(body):
        if next(arrivals) < 200:
            await asyncio.wait_for(barrier.wait(), 10)
        return "4"

    rig.reply = reply
    rig.collect()
    assert rig.most_in_flight == 200


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"retry-after-ms": "250", "retry-after": "1"}, 0.25),
        ({"retry-after": "2"}, 2),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"retry-after": "soon"}, None),
    ],
)
def test_retry_after_is_read_in_each_of_its_forms(headers, expected):
    assert retry_after_s([(name.encode(), value.encode()) for name, value in headers.items()]) == expected
