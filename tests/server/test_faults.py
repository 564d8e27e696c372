import asyncio
import json
import socket
import threading
import time

import anthropic
import openai
import pytest

from proberoute.backends import attempt
from tests.server import replies
from tests.server.mock_backend import DIE, HANG, answer, drop_connection, failure, stream
from tests.server.replies import DONE, ERROR_EVENTS, PATHS, STREAMED, chunk
from tests.server.rig import CHAT, EASY, HARD, closed_port_url, eventually, request_body, route_of, user

UP_TO_FIRST_TEXT = {CHAT: 2, "/responses": 2, "/messages": 3}


def last_event(response):
    return json.loads(response.text.strip().rpartition("data: ")[2])


def send_without_waiting(rig, **fields):
    body = json.dumps(request_body(**fields)).encode()
    client = socket.create_connection(("127.0.0.1", rig.port))
    client.sendall(
        b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body)
    )
    client.sendall(body)
    return client


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        *(pytest.param(failure(status), id=str(status)) for status in (401, 404, 413, 429, 500, 529)),
        pytest.param(drop_connection, id="dropped"),
        pytest.param(answer({"error": {"message": "No."}}), id="error in a 200"),
        pytest.param(answer({"object": "error", "message": "No."}), id="bare error in a 200"),
        pytest.param(answer(b"<html>", headers={"content-type": "text/html"}), id="not JSON"),
        pytest.param(answer(b"", 307, {"location": "/v1/elsewhere"}), id="redirect"),
    ],
)
def test_a_fault_falls_back_upward_and_says_so(rig, fault, streamed):
    rig.cheap.will(fault)
    response = rig.ask(stream=streamed)
    assert (response.status_code, route_of(response)) == (200, ("strong", "fallback"))
    assert response.headers["x-proberoute-fallback-from"] == "cheap"
    assert '"strong"' in response.text
    assert len(rig.cheap.seen) == rig.metric("fallbacks_total", backend="cheap") == 1


def test_the_last_backend_gets_a_second_chance_to_connect(start, monkeypatch):
    monkeypatch.setattr("proberoute.backends.client.CONNECT_TIMEOUT_S", 0.1)
    # With its queue full, a port leaves further connections unanswered.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        url = f"http://127.0.0.1:{full.getsockname()[1]}/v1"
        rig = start(cheap={"base_url": url}, strong={"base_url": url})
        assert rig.ask().status_code == 504
    tries = [rig.metric("attempts_total", backend=name, result="unreachable") for name in ("cheap", "strong")]
    assert tries == [1, 2]


def test_a_gateway_that_is_short_of_cpu_does_not_blame_the_backend(rig, loop, monkeypatch):
    monkeypatch.setattr("proberoute.backends.client.CONNECT_TIMEOUT_S", 0.01)

    async def ask_in_slow_turns():
        asking = asyncio.create_task(asyncio.to_thread(rig.ask, model="cheap"))
        while not asking.done():
            time.sleep(0.02)  # noqa: ASYNC251
            await asyncio.sleep(0)
        return asking.result()

    assert loop.run(ask_in_slow_turns()).status_code == 200


def test_an_unreachable_or_silent_backend_falls_back(start):
    assert route_of(start(cheap={"base_url": closed_port_url()}).ask()) == ("strong", "fallback")
    rig = start(cheap={"timeout_s": 0.1})
    rig.cheap.will(answer({}, after=HANG), answer({}, after=HANG))
    assert route_of(rig.ask()) == ("strong", "fallback")
    assert rig.ask(model="cheap").status_code == 504


def test_a_stream_may_outlast_its_timeout_but_not_be_silent_for_as_long(start):
    rig = start(cheap={"timeout_s": 0.5})
    rig.cheap.will(stream(*[replies.chunk(content="word"), 0.05] * 12, HANG))
    reply = rig.ask(model="cheap", stream=True)
    assert reply.text.count("word") == 12 and "was silent for 0.5 s" in reply.text


def test_a_request_that_the_reference_refuses_goes_no_further(start):
    rig = start(spare={"head": "strong", "price": {"input": 50, "output": 50}}, reference="strong")
    rig.cheap.will(failure(400))
    rig.strong.will(failure(400, "temperature must be under 2"))
    response = rig.ask()
    assert (response.status_code, response.json()["error"]["message"]) == (400, "temperature must be under 2")
    assert not rig.spare.seen


def test_a_plain_reply_to_a_request_for_a_stream_falls_back(rig):
    rig.cheap.will(answer(replies.completion()))
    chunks = rig.openai.chat.completions.create(model="auto", messages=[user(EASY)], stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == "strong"


def test_a_pinned_request_never_moves_and_keeps_its_retry_headers(rig):
    retry = {"retry-after": "7", "retry-after-ms": "7000", "x-should-retry": "true"}
    rig.cheap.will(failure(429, headers=retry))
    response = rig.ask(model="cheap")
    assert (response.status_code, route_of(response)) == (429, ("cheap", "pinned"))
    assert retry.items() <= dict(response.headers).items()
    assert not rig.strong.seen


@pytest.mark.parametrize(("weaker", "expected"), [(False, (503, "strong")), (True, (200, "cheap"))])
def test_falling_to_a_weaker_backend_is_opt_in(start, weaker, expected):
    rig = start(faults={"fall_back_to_weaker": weaker})
    rig.strong.will(failure(503))
    response = rig.ask(HARD)
    assert (response.status_code, route_of(response)[0]) == expected


def test_fallback_passes_a_backend_that_cannot_take_the_request(start):
    spare = {"head": "strong", "price": {"input": 50, "output": 50}}
    rig = start(strong={"accepts": {"tools": False}}, spare=spare)
    rig.cheap.will(failure(500))
    assert route_of(rig.ask(tools=[{}])) == ("spare", "fallback")
    assert not rig.strong.seen


def test_when_all_fail_the_error_is_an_object_that_names_the_last_backend(rig):
    rig.cheap.will(failure(500))
    rig.strong.will(answer(b"<h1>Bad Gateway</h1>", 502, {"content-type": "text/html"}))
    response = rig.ask()
    assert (response.status_code, response.headers["content-type"]) == (502, "application/json")
    assert "'strong'" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("opening_events", [0, 1])
def test_an_error_event_before_any_output_falls_back_or_is_a_real_error(rig, path, opening_events):
    fault = stream(*STREAMED[path]()[:opening_events], 0.02, ERROR_EVENTS[path])
    rig.cheap.will(fault, fault)
    assert rig.ask(path=path, stream=True, stream_options={"include_usage": True}).content == b"".join(
        STREAMED[path]("strong")
    )
    pinned = rig.ask(path=path, stream=True, model="cheap")
    assert (pinned.status_code, pinned.json()["error"]["message"]) == (429, "Slow down")
    assert rig.metric("attempts_total", backend="cheap", result="error_event") == 2


@pytest.mark.parametrize("path", PATHS)
def test_an_error_event_after_output_is_relayed_once_and_never_falls_back(rig, path):
    sent = b"".join([*STREAMED[path]()[: UP_TO_FIRST_TEXT[path]], ERROR_EVENTS[path]])
    rig.cheap.will(stream(sent))
    assert rig.ask(path=path, stream=True).content == sent
    assert not rig.strong.seen
    assert rig.metric("requests_total", status="429") == 1


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "ending", [[DIE], [], [b'data: {"cut": "sho'], [DONE]], ids=["dies", "ends", "cut", "done"]
)
def test_a_stream_that_stops_short_ends_in_an_error_event(rig, path, ending):
    sent = STREAMED[path]()[: UP_TO_FIRST_TEXT[path]]
    rig.cheap.will(stream(*sent, *ending))
    response = rig.ask(path=path, stream=True)
    assert response.content.startswith(b"".join(sent))
    assert response.text.count("data: ") == len(sent) + 1
    assert "'cheap'" in last_event(response)["error"]["message"]
    assert rig.metric("requests_total", status="502") == 1
    assert not rig.strong.seen


def test_the_sdks_raise_on_a_dead_stream(rig):
    rig.cheap.will(*(stream(*STREAMED[path]()[: UP_TO_FIRST_TEXT[path]], DIE) for path in PATHS))
    with pytest.raises(openai.APIError, match="no whole answer"):
        list(rig.openai.chat.completions.create(model="auto", messages=[user(EASY)], stream=True))
    with pytest.raises(openai.APIError, match="no whole answer"):
        list(rig.openai.responses.create(model="auto", input=EASY, store=False, stream=True))
    with pytest.raises(anthropic.APIError, match="no whole answer"):
        list(rig.anthropic.messages.create(model="auto", max_tokens=9, messages=[user(EASY)], stream=True))


def test_a_finished_answer_needs_no_done_but_every_answer_must_finish(rig):
    sent = chunk("stop", content="Hi")
    rig.cheap.will(stream(sent), stream(sent), stream(sent, DONE, DIE))
    assert rig.ask(stream=True).content == sent
    assert "error" in last_event(rig.ask(stream=True, n=2))
    assert rig.ask(stream=True).content == sent + DONE


def test_opening_events_are_held_only_for_a_while(start, monkeypatch):
    monkeypatch.setattr(attempt, "HOLD_S", 0.05)
    rig = start(faults={"heartbeat_s": 1})
    rig.cheap.will(stream(chunk(role="assistant"), HANG))
    with rig.open_stream() as response:
        assert next(response.iter_raw()) == chunk(role="assistant")


def test_heartbeats_are_comments_and_the_first_one_commits_the_status(start):
    rig = start(faults={"heartbeat_s": 0.05})
    heard = threading.Event()
    rig.cheap.will(answer({"error": {"message": "Too late"}}, 500, after=heard))
    with rig.open_stream(model="cheap") as response:
        received = response.iter_raw()
        assert next(received).startswith(b": keep-alive\n\n")
        heard.set()
        assert b"".join(received).endswith(b'data: {"error":{"message":"Too late"}}\n\n')
    assert (response.status_code, rig.strong.seen) == (200, [])


@pytest.mark.parametrize("path", PATHS)
def test_a_slow_failure_falls_back_while_only_comments_have_gone_out(start, path):
    rig = start(faults={"heartbeat_s": 0.05})
    heard = threading.Event()
    rig.cheap.will(stream(b": queued\n\n", heard, STREAMED[path]()[0], ERROR_EVENTS[path]))
    with rig.open_stream(path=path, stream_options={"include_usage": True}) as response:
        received = response.iter_raw()
        assert next(received).startswith(b": keep-alive\n\n")
        heard.set()
        comment, _, events = b"".join(received).replace(b": keep-alive\n\n", b"").partition(b"\n\n")
    assert {b": x-proberoute-backend: strong", b": x-proberoute-fallback-from: cheap"} < {
        *comment.splitlines()
    }
    assert events == b"".join(STREAMED[path]("strong"))
    assert rig.metric("first_token_seconds_count", backend="strong") == 1


def test_the_sdks_read_through_heartbeats(start):
    rig = start(faults={"heartbeat_s": 0.02})
    chat, message = replies.chat_events(), replies.message_events()
    rig.cheap.will(stream(0.1, *chat[:2], 0.1, *chat[2:]), stream(0.1, *message[:3], 0.1, *message[3:]))
    assert (
        len(list(rig.openai.chat.completions.create(model="auto", messages=[user(EASY)], stream=True))) == 3
    )
    with rig.anthropic.messages.stream(model="auto", max_tokens=9, messages=[user(EASY)]) as events:
        assert events.get_final_text() == "Hello"


def test_a_failing_backend_is_skipped_and_tried_again_later(start):
    rig = start(faults={"skip_after_failures": 2, "skip_for_s": 3600})
    rig.cheap.will(failure(500), failure(500))
    assert [route_of(rig.ask()) for _ in range(4)] == [("strong", "fallback")] * 4
    assert (len(rig.cheap.seen), rig.metric("backend_up", backend="cheap")) == (2, 0)

    rig = start(faults={"skip_after_failures": 1, "skip_for_s": 0.05})
    rig.cheap.will(failure(500))
    rig.ask()
    time.sleep(0.06)
    assert route_of(rig.ask()) == ("cheap", "routed")
    assert rig.metric("backend_up", backend="cheap") == 1


def test_a_passed_through_models_failures_do_not_count_against_its_hosts_backend(start):
    rig = start(passthrough="cheap", faults={"skip_after_failures": 1})
    rig.cheap.will(failure(429))
    assert rig.ask(model="another").status_code == 429
    assert route_of(rig.ask()) == ("cheap", "routed")


@pytest.mark.parametrize(
    ("streamed", "reply"),
    [
        (False, answer({}, after=HANG)),
        (True, answer({}, after=HANG)),
        (True, stream(chunk(content="Hi"), HANG)),
    ],
    ids=["plain", "before the stream", "in the stream"],
)
def test_a_client_that_leaves_cancels_the_backend_call_and_still_costs(rig, streamed, reply):
    rig.cheap.will(reply)
    with send_without_waiting(rig, stream=streamed):
        eventually(lambda: rig.cheap.seen)
    assert rig.cheap.hung_up.wait(10)
    assert rig.metric("requests_total", status="499") == rig.metric("attempts_total", result="abandoned") == 1
    assert rig.metric("cost_usd_total", basis="estimated") > 0
    assert not rig.strong.seen


def test_a_client_that_leaves_during_the_decision_calls_no_backend(start, predict):
    release = threading.Event()
    rig = start(predict=lambda texts, _: release.wait(20) and predict(texts))
    with send_without_waiting(rig):
        eventually(lambda: rig.metric("encoder_queue") == 1)
    eventually(lambda: rig.metric("requests_in_flight") == 0)
    release.set()
    eventually(lambda: rig.metric("encoder_queue") == 0)
    assert not rig.cheap.seen + rig.strong.seen
