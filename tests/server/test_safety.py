import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import openai
import pytest

from proberoute.backends.errors import HttpError
from proberoute.engine.logs import writing_logs
from proberoute.router.config import Limits
from proberoute.server.exchange import Exchange
from proberoute.server.gate import Gate, Rates, is_open_to
from tests.server import replies
from tests.server.mock_backend import answer, failure, stream
from tests.server.replies import PATHS, chunk
from tests.server.rig import CHAT, EASY, eventually, request_body, user

BACKEND_KEY = "sk-backend-0123456789"
CLIENT_KEY = "client-key"


@pytest.fixture
def keyed(start, monkeypatch):
    monkeypatch.setenv("CHEAP_KEY", BACKEND_KEY)
    return lambda **cheap: start(keys=[CLIENT_KEY], cheap={"api_key_env": "CHEAP_KEY", **cheap})


def nested(depth):
    return b'{"messages": [{"role": "user", "content": "hi"}], "x": ' + b"[" * depth + b"]" * depth + b"}"


def test_a_key_is_needed_for_all_but_health_and_metrics(keyed):
    rig = keyed()
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": CLIENT_KEY}, {"x-api-key": ""}):
        assert {
            rig.ask(path=path, headers=headers).status_code for path in (*PATHS, "/route", "/embeddings")
        } == {401}
    assert [rig.get(path).status_code for path in ("/v1/models", "/healthz", "/readyz", "/metrics")] == [
        401,
        200,
        200,
        200,
    ]
    assert not rig.cheap.seen + rig.strong.seen


def test_metrics_need_a_key_through_a_proxy_or_from_a_public_address(keyed):
    rig, proxied = keyed(), {"x-forwarded-for": "10.0.0.1"}
    assert rig.get("/metrics", headers=proxied).status_code == 401
    assert rig.get("/metrics", headers=proxied | {"x-api-key": CLIENT_KEY}).status_code == 200
    assert rig.get("/readyz", headers=proxied).status_code == 200
    scope = {"method": "GET", "path": "/metrics", "query_string": b"", "headers": [], "connection": None}
    for address, is_open in {"10.1.2.3": True, "fd00::1": True, "11.1.2.3": False, "2600::1": False}.items():
        assert is_open_to(Exchange(scope | {"client": (address, 1)}, None, None, None, None)) == is_open


def test_each_sdks_key_opens_the_gateway_and_stops_there(keyed):
    rig = keyed()
    azure = openai.AzureOpenAI(azure_endpoint=rig.root, api_key=CLIENT_KEY, api_version="2024-10-21")
    for model in ("cheap", "strong"):
        extras = {
            "extra_headers": {"cookie": CLIENT_KEY, "x-goog-api-key": CLIENT_KEY},
            "extra_query": {"key": CLIENT_KEY},
        }
        rig.openai.chat.completions.create(model=model, messages=[user(EASY)], **extras)
        azure.chat.completions.create(model=model, messages=[user(EASY)])
        rig.anthropic.messages.create(model=model, max_tokens=9, messages=[user(EASY)])
    assert len(rig.cheap.seen) == len(rig.strong.seen) == 3
    assert CLIENT_KEY not in repr(rig.cheap.seen + rig.strong.seen)
    assert BACKEND_KEY not in repr(rig.strong.seen)


@pytest.mark.parametrize(
    ("auth", "path", "names"),
    [
        (None, CHAT, {"authorization"}),
        (None, "/messages", {"authorization", "x-api-key"}),
        ("x-api-key", "/messages", {"x-api-key"}),
        ("api-key", "/responses", {"api-key"}),
    ],
)
def test_the_backends_key_travels_as_that_backend_wants(keyed, auth, path, names):
    rig = keyed(auth=auth)
    rig.ask(path=path, headers={"api-key": CLIENT_KEY})
    assert {name for name, value in rig.cheap.seen[0].headers.items() if value.endswith(BACKEND_KEY)} == names


@pytest.mark.parametrize(
    "reply",
    [
        failure(401, f"Incorrect key {BACKEND_KEY}", {"x-echo": BACKEND_KEY}),
        failure(401, "Incorrect API key provided: sk-back**********6789."),
        answer(f"<pre>{BACKEND_KEY}</pre>".encode(), 500),
        answer({"error": BACKEND_KEY}),
        answer(replies.completion(BACKEND_KEY), headers={"x-echo": BACKEND_KEY}),
        stream(chunk(content="Hi"), replies.data({"error": {"message": BACKEND_KEY}})),
    ],
)
def test_neither_keys_nor_prompts_reach_a_client_or_the_log(keyed, reply, capfd):
    rig = keyed()
    rig.cheap.will(reply)
    with writing_logs():
        response = rig.ask(model="cheap", headers={"api-key": CLIENT_KEY})
        eventually(lambda: rig.metric("requests_total", reason="pinned"))
    assert "[key]" in response.text
    assert "sk-back" not in response.text + repr(response.headers.raw)
    log = capfd.readouterr().err
    assert not any(secret in log for secret in (BACKEND_KEY, CLIENT_KEY, EASY))
    assert json.loads(log.splitlines()[-1])["request_id"] == response.headers["x-proberoute-request-id"]


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://example.com"},
        {"origin": "null"},
        {"origin": "http://localhost:3000"},
        {"sec-fetch-site": "cross-site"},
        {"host": "example.com:8000"},
        {"host": "127.0.0.1.example.com"},
        {"content-type": "text/plain;charset=UTF-8"},
    ],
)
def test_a_web_page_cannot_use_a_keyless_gateway(start, headers):
    rig = start()
    assert rig.ask(headers=headers).status_code == 403
    assert not rig.cheap.seen
    assert start(keys=[CLIENT_KEY]).ask(headers=headers | {"api-key": CLIENT_KEY}).status_code == 200


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "[::1]:8000"])
def test_every_name_for_loopback_is_let_in(rig, host):
    assert rig.ask(headers={"host": host}).status_code == 200


def test_size_is_limited_as_sent_as_chunked_and_after_decompression(start):
    rig = start(limits={"max_body_mb": 0.1})
    large = json.dumps(request_body("a" * 200_000)).encode()
    assert rig.post(CHAT, content=large).status_code == 413
    assert rig.post(CHAT, content=iter([large])).status_code == 413
    assert (
        rig.post(CHAT, content=gzip.compress(large), headers={"content-encoding": "gzip"}).status_code == 413
    )
    assert rig.ask("a" * 90_000, model="cheap").status_code == 200


def test_nesting_is_limited(rig):
    assert [rig.post(CHAT, content=nested(depth)).status_code for depth in (199, 200, 100_000)] == [
        200,
        400,
        400,
    ]


def test_each_key_has_its_own_rate(start):
    rig = start(keys=["one", "two"], limits={"requests_per_minute": 2})
    answers = [rig.ask(headers={"api-key": key}) for key in ("one", "one", "one", "two")]
    assert [each.status_code for each in answers] == [200, 200, 429, 200]
    assert 0 < int(answers[2].headers["retry-after"]) <= 30


def test_requests_in_flight_are_limited_but_health_is_not(start):
    rig = start(limits={"max_in_flight": 1})
    release = threading.Event()
    rig.cheap.will(answer(replies.completion(), after=release))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rig.ask)
        eventually(lambda: rig.cheap.seen)
        assert (rig.ask().status_code, rig.get("/readyz").status_code) == (503, 200)
        release.set()
    assert rig.ask().status_code == 200


def test_a_worker_that_stays_behind_refuses_the_excess_until_it_catches_up(monkeypatch):
    now = [0]
    monkeypatch.setattr("proberoute.server.gate.monotonic", lambda: now[0])
    gate = Gate([], False, Limits(), Rates())

    def admits_after(lags_s, in_flight):
        gate.in_flight = in_flight
        for lag_s in lags_s:
            now[0] += 1
            gate.note_lag(lag_s)
        try:
            gate.admit(Mock(client="", key_name=""))
        except HttpError as error:
            assert error.status == 503 and "too little CPU" in str(error)
            return False
        return True

    assert admits_after([1] * 4, in_flight=3000)  # a burst
    assert not admits_after([1] * 4, in_flight=3000)
    assert admits_after([1] * 60, in_flight=100)
    assert admits_after([0] * 15, in_flight=3000)
