"""The books follow the provider's bill, and a cap holds where usage is late or never seen."""

import gzip
import json
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import product

import httpx
import pytest

from proberoute.backends.backend import RecentUsage
from proberoute.backends.usage import Usage
from proberoute.store.schema import requests
from tests.server import replies
from tests.server.cases import (
    MESSAGES,
    NEVER_SKIP,
    RESPONSES,
    Cases,
    chat_reply,
    key,
    output_text,
    responses_reply,
    says,
    usage,
)
from tests.server.mock_backend import HANG, answer, stream
from tests.server.replies import PATHS, named
from tests.server.rig import CHAT, EASY, HARD, eventually, request_body

PRICE = {"price": {"input": 5, "output": 30, "cached_input": 0.5, "cache_write": 6.25}}
CAP_USD, LONG = 1, 8000
LONG_USD = (100 * 5 + LONG * 30) / 1e6  # a quarter of the cap
LIMIT_FIELD = {CHAT: "max_tokens", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}


@pytest.fixture
def capped(start, monkeypatch):
    """A new gateway, which has learned nothing about what answers cost."""
    monkeypatch.setattr("proberoute.store.leases.PATIENCE_S", 0.5)
    monkeypatch.setattr("proberoute.backends.attempt._QUIET_S", 0.15)
    return lambda **more: start(strong=PRICE, caps={"total": {"day_usd": CAP_USD}}, **NEVER_SKIP, **more)


def long_answer(path, streamed, answers=1):
    return says(path, streamed, usage=usage(path, 100, LONG * answers))


def assert_within_twice_the_cap(calls, each_usd=LONG_USD):
    billed_usd = calls * each_usd
    assert 0 < billed_usd <= max(2 * CAP_USD, CAP_USD + each_usd)


def wait_until_idle(rig):
    eventually(lambda: rig.metric("requests_in_flight") == 0)


def test_the_last_count_of_a_messages_stream_is_the_one_billed(start):
    rig = start(strong=PRICE)
    read, written = "cache_read_input_tokens", "cache_creation_input_tokens"
    counts = [  # at the start, in each message_delta, and millionths of a dollar for the prompt
        ({"input_tokens": 9000}, [{"input_tokens": 0, read: 9000}], 4500),
        ({"input_tokens": 0}, [{"input_tokens": 9000}], 45_000),
        ({"input_tokens": 10, written: 9000}, [{"input_tokens": 10, written: 0, read: 9000}], 4550),
        ({"input_tokens": 10, read: 9000}, [{"input_tokens": None, read: None}], 4550),
        ({"input_tokens": 10, read: 9000}, [{}], 4550),
        ({"input_tokens": 500}, [{"input_tokens": 9000}, {"input_tokens": 0, read: 9000}], 4500),
    ]
    with Cases() as case:
        for first, later, prompt_cost in counts:
            deltas = [
                named("message_delta", delta={"stop_reason": "end_turn"}, usage=each | {"output_tokens": 20})
                for each in later
            ]
            opening = replies.message_events(usage=first | {"output_tokens": 1})[:4]
            rig.strong.will(stream(*opening, *deltas, named("message_stop")))
            with case(first, later):
                record = rig.record(rig.ask(HARD, MESSAGES, stream=True))
                assert record["cost_usd"] == pytest.approx((prompt_cost + 20 * 30) / 1e6)


def answer_and_bill(path):
    """A stream's events up to the end of a short answer, and those that then reveal its hidden reasoning."""
    count = usage(path, 100, LONG)
    if path == CHAT:
        return replies.chat_events()[:3], [replies.usage_chunk(count), replies.DONE]
    if path == RESPONSES:
        events = responses_reply(output_text("Hello"), usage=count)[1]
        return events[:-1], events[-1:]
    events = replies.message_events(usage=count)
    return events[:4], events[4:]


def read_and_leave(rig, path, last_event, **fields):
    with rig.open_stream(HARD, path, **fields) as reply:
        received = b""
        for piece in reply.iter_raw():
            if last_event in (received := received + piece):
                break
    wait_until_idle(rig)


@pytest.mark.parametrize("clue", ["the usage comes late", "the request's limit", "earlier answers"])
def test_clients_that_leave_before_the_usage_stop_near_the_cap(capped, clue):
    with Cases() as case:
        for path in PATHS:
            rig, (text, bill) = capped(), answer_and_bill(path)
            if clue == "earlier answers":
                rig.strong.will(*[stream(*text, *bill)] * 2)
                assert [rig.ask(HARD, path, stream=True).status_code for _ in range(2)] == [200] * 2
            # Where the stream ends with no usage, waiting for it would not help.
            rig.strong.will(*[stream(*text, 0.05, *bill * (clue == "the usage comes late"))] * 12)
            limit = {LIMIT_FIELD[path]: LONG} if clue == "the request's limit" else {}
            for _ in range(12):
                read_and_leave(rig, path, text[-1], **limit)
            with case(path):
                assert_within_twice_the_cap(len(rig.strong.seen))


def test_a_hang_up_counts_no_more_than_a_known_backend_could_write_in_that_time(capped):
    rig, opening = capped(), replies.chat_events()[:2]
    assert rig.ask(HARD, stream=True).status_code == 200
    rig.strong.will(stream(*opening, HANG))
    read_and_leave(rig, CHAT, opening[-1])
    *_, left = sorted(rig.rows(requests), key=lambda row: row.time)
    assert left.unseen_usd == pytest.approx(500 * (left.total_s + 1) * 30 / 1e6, rel=0.3)


def test_a_hang_up_on_a_plain_request_counts_half_of_its_stated_limit(capped):
    rig = capped()
    rig.strong.will(answer({}, after=HANG))
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(
            f"{rig.root}/v1{CHAT}", json=request_body(HARD, max_tokens=32_000), timeout=0.5, trust_env=False
        )
    wait_until_idle(rig)
    assert rig.metric("cap_spent_usd", scope="total") == pytest.approx(16_000 * 30 / 1e6, rel=0.01)


def test_one_keys_long_answer_raises_only_its_own_worst_case():
    recent, short = RecentUsage(500), Usage(100, 300)
    for client, answer_usage in [("a", short)] * 30 + [("b", Usage(100, 60_000))]:
        recent.add(client, answer_usage, 1, 1)
    assert (recent.long_answer_tokens("a"), recent.long_answer_tokens("b")) == (16_384, 120_000)
    for _ in range(30):
        recent.add("b", Usage(100, 60_000), 1, 1)
    assert recent.long_answer_tokens("a") > 60_000  # such answers are now the rule


def in_background(number, status, output_tokens=None):
    count = output_tokens and usage(RESPONSES, 100, output_tokens)
    items = [output_text("Hello", f"msg_{number}")] * (status == "completed")
    return responses_reply(*items, status=status, id=f"resp_{number}", background=True, usage=count)


def test_a_background_responses_real_usage_replaces_the_guess_once(start):
    ways = {
        "polled": (LONG, "completed", lambda rig: rig.get("/v1/responses/resp_1")),
        "below the guess": (5, "completed", lambda rig: rig.get("/v1/responses/resp_1")),
        "streamed later": (LONG, "completed", lambda rig: rig.get("/v1/responses/resp_1?stream=true")),
        "cancelled": (LONG, "cancelled", lambda rig: rig.post("/responses/resp_1/cancel", json={})),
    }
    with Cases() as case:
        for name, (tokens, status, look) in ways.items():
            rig = start(strong=PRICE, caps={"total": {"day_usd": 100}})
            rig.strong.will(answer(in_background(1, "queued")[0]), answer(in_background(1, "in_progress")[0]))
            rig.ask(HARD, RESPONSES, background=True)
            rig.get("/v1/responses/resp_1")
            with case(name):
                assert rig.metric("cap_spent_usd", scope="total") > 0
                whole, events = in_background(1, status, tokens)
                for _ in range(3):
                    rig.strong.will(stream(*events) if name == "streamed later" else answer(whole))
                    assert look(rig).status_code == 200
                    wait_until_idle(rig)
                spent_usd = rig.metric("cap_spent_usd", scope="total")
                assert spent_usd == pytest.approx((100 * 5 + tokens * 30) / 1e6)


@pytest.mark.parametrize("way", ["polled", "never polled", "streamed and left"])
def test_background_responses_stop_near_the_cap(capped, way):
    rig, made = capped(), 0
    limit = {} if way == "polled" else {"max_output_tokens": LONG}

    def accept(request):
        nonlocal made
        if request.method == "GET":  # from the client, or from a gateway that asks for itself
            return answer(in_background(request.path.rpartition("_")[2], "completed", LONG)[0])(request)
        made += 1
        if way == "streamed and left":
            return stream(*in_background(made, "completed")[1][:3], HANG)(request)
        return answer(in_background(made, "queued")[0])(request)

    rig.strong.will(*[accept] * 100)
    for _ in range(12):
        if way == "streamed and left":
            read_and_leave(rig, RESPONSES, b"output_text.delta", background=True, **limit)
        elif (reply := rig.ask(HARD, RESPONSES, background=True, **limit)).is_success and way == "polled":
            assert rig.get(f"/v1/responses/{reply.json()['id']}").status_code == 200
    assert_within_twice_the_cap(made)


def all_at_once(rigs, reply, prompt=HARD, path=CHAT, **fields):
    """The statuses of 24 requests, none of which is answered for a while."""

    async def slowly(request):
        await answer({}, after=0.3)(request)
        return await reply(request)

    rigs[0].strong.will(*[slowly] * 24)
    with ThreadPoolExecutor(24) as pool:
        return set(
            pool.map(lambda at: rigs[at % len(rigs)].ask(prompt, path, **fields).status_code, range(24))
        )


def test_many_requests_at_once_stay_within_twice_the_cap(capped):
    with Cases() as case:
        for path, streamed, field in [
            (CHAT, False, "max_tokens"),
            (CHAT, True, "max_completion_tokens"),
            (RESPONSES, True, "max_output_tokens"),
            (MESSAGES, False, "max_tokens"),
        ]:
            with case(path, field):
                rig, fields = capped(), {"stream": streamed, field: LONG}
                assert all_at_once([rig], long_answer(path, streamed), path=path, **fields) <= {200, 429}
                assert_within_twice_the_cap(len(rig.strong.seen))
        with case("n"):
            all_at_once([rig := capped()], long_answer(CHAT, False, 3), n=3, max_tokens=LONG)
            assert_within_twice_the_cap(len(rig.strong.seen), 3 * LONG_USD)
        with case("no limit, after long answers"):
            (rig := capped()).strong.will(*[long_answer(CHAT, False)] * 2)
            assert [rig.ask(HARD).status_code for _ in range(2)] == [200] * 2
            all_at_once([rig], long_answer(CHAT, False))
            assert_within_twice_the_cap(len(rig.strong.seen))
        with case("routed cheap, and moved up"):
            (rig := capped()).cheap.will(*[answer(chat_reply("abort")[0], after=0.2)] * 24)
            all_at_once([rig], long_answer(CHAT, False), EASY, max_tokens=LONG)
            assert_within_twice_the_cap(len(rig.strong.seen))
        with case("three replicas"):
            rigs = [rig := capped(), capped(beside=rig), capped(beside=rig)]
            all_at_once(rigs, long_answer(CHAT, False), max_tokens=LONG)
            assert_within_twice_the_cap(len(rig.strong.seen))


def test_a_cap_that_is_far_off_refuses_nothing(capped):
    assert all_at_once([capped()], says(CHAT, False), max_tokens=200) == {200}


@contextmanager
def sent_and_then_left(rig, path, body):
    """The key "one" has this request under way, unless it was refused."""
    asked = len(rig.strong.seen)
    rig.strong.will(answer({}, after=HANG))
    with closing(HTTPConnection("127.0.0.1", rig.port)) as client:
        packed = gzip.compress(json.dumps(body).encode(), 1)
        client.request("POST", f"/v1{path}", packed, key("one") | {"content-encoding": "gzip"})
        eventually(lambda: len(rig.strong.seen) > asked or select.select([client.sock], [], [], 0)[0])
        yield
    wait_until_idle(rig)


SHARED = {"keys": ["one", "two"], "caps": {"each_key": {"day_usd": CAP_USD}, "total": {"day_usd": 3}}}


def test_one_key_can_neither_hold_back_nor_spend_more_of_the_total_than_its_own_cap(start):
    dear = {"price": {"input": 500, "output": 30}}  # so that 100 kB costs what 10 MB would
    greedy = [
        *((path, "word " * 20_000, {"stream": streamed}) for path, streamed in product(PATHS, (False, True))),
        (CHAT, HARD, {"n": 128, "max_tokens": LONG}),
        (CHAT, HARD, {"n": 10**6}),
        (MESSAGES, HARD, {"max_tokens": 10**9}),
    ]
    with Cases() as case:
        for path, prompt, fields in greedy:
            rig = start(strong=dear, **SHARED)
            with case(path, len(prompt), fields):
                with sent_and_then_left(rig, path, request_body(prompt, path, model="strong", **fields)):
                    assert rig.ask(model="cheap", headers=key("two")).status_code == 200
                assert rig.ask(model="cheap", headers=key("two")).status_code == 200
                assert rig.metric("cap_spent_usd", scope="total") < CAP_USD + 0.01


def test_a_prompt_that_no_model_could_accept_costs_nothing(start):
    rig = start(strong=PRICE, **SHARED)
    with sent_and_then_left(rig, CHAT, request_body("word " * 9_000_000, model="strong")):
        pass
    assert rig.metric("cap_spent_usd", scope="total") == 0
    assert [rig.ask(model="cheap", headers=key(name)).status_code for name in ("one", "two")] == [200] * 2
