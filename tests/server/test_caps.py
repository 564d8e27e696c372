"""Spend caps, and a request's own loss limit."""

import threading
from datetime import UTC, datetime, timedelta

import openai
import pytest

from proberoute.engine import logs
from proberoute.probes.errors import ConfigError
from proberoute.router.keys import digest_of
from proberoute.server.gateway import LOSS_HEADER as HEADER
from tests.server.mock_backend import answer, stream
from tests.server.replies import DONE, chunk
from tests.server.rig import EASY, HARD, eventually, route_of, user

COST = 0.0014  # of one answer from the strong backend


def statuses(rig, key, count):
    return [rig.ask(HARD, headers={"x-api-key": key}).status_code for _ in range(count)]


def test_a_background_response_counts_its_likely_answer(rig):
    rig.strong.will(answer({"id": "resp_1", "object": "response", "status": "queued", "output": []}))
    reply = rig.ask(path="/responses", model="strong", background=True, max_output_tokens=50)
    assert rig.record(reply)["output_tokens"] == 50


def test_each_key_has_its_own_cap_and_all_share_the_total(start):
    keys = {digest_of("big")[:8]: {"day_usd": 2.5 * COST}}
    caps = {"each_key": {"day_usd": 1.5 * COST}, "keys": keys, "total": {"month_usd": 5.5 * COST}}
    rig = start(keys=["small", "big", "late"], caps=caps)
    assert statuses(rig, "small", 3) == [200, 200, 429]
    assert statuses(rig, "big", 4) == [200, 200, 200, 429]
    assert statuses(rig, "late", 2) == [200, 429]
    assert len(rig.strong.seen) == 6
    assert f'"client":"{digest_of("late")[:8]}","status":429'.encode() in b"".join(logs._lines)
    assert "the gateway's spend cap" in rig.ask(headers={"x-api-key": "late"}).json()["error"]["message"]
    assert rig.metric("cap_spent_usd", scope="total") == pytest.approx(6 * COST)
    assert rig.metric("refusals_total", code="spend_cap_reached") == 4


def test_the_refusal_says_until_when_and_spares_what_is_free(start):
    rig = start(caps={"each_key": {"day_usd": COST / 2}})
    response = rig.ask(HARD)
    with pytest.raises(openai.RateLimitError, match=r"\$0.0007 a day is used up") as refusal:
        rig.openai.with_options(max_retries=2).chat.completions.create(model="auto", messages=[user(EASY)])
    reset = datetime.now(UTC) + timedelta(seconds=int(refusal.value.response.headers["retry-after"]))
    assert (reset.hour, reset.minute, rig.metric("refusals_total")) == (0, 0, 1)
    assert rig.post("/embeddings", json={"input": "a"}).status_code == 429
    assert rig.post("/route", json={"messages": [user(EASY)]}).status_code == 200
    assert rig.record(response)["status"] == 200


def test_a_cap_is_shared_by_replicas_and_outlives_them(start):
    caps = {"total": {"day_usd": 1.5 * COST}}
    one = start(caps=caps)
    other = start(beside=one, caps=caps)
    assert statuses(one, "", 1) == statuses(other, "", 1) == [200]
    eventually(lambda: one.metric("cap_spent_usd") > 1.5 * COST)
    assert statuses(one, "", 1) == [429]
    other.close()
    assert statuses(start(beside=one, caps=caps), "", 1) == [429]


def test_requests_in_flight_count_against_a_cap_until_their_cost_is_known(start, monkeypatch):
    monkeypatch.setattr("proberoute.store.leases.PATIENCE_S", 0.1)
    rig, finish = start(caps={"total": {"day_usd": COST}}), threading.Event()
    rig.strong.will(stream(chunk(content="Hi"), finish, chunk("stop"), DONE))
    with rig.open_stream(HARD) as response:
        refused = rig.ask()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        finish.set()
        response.read()
    assert rig.ask().status_code == 200


def test_a_cap_is_not_escaped_by_an_unpriced_model_or_a_mistyped_fingerprint(start):
    rig = start(passthrough="strong", caps={"total": {"day_usd": 1}})
    assert rig.ask(model="my-own-model").json()["error"]["code"] == "model_not_priced"
    assert rig.ask(model="gpt-5").status_code == 200
    with pytest.raises(ConfigError, match="fingerprint 0123abcd"):
        rig.reload(caps={"keys": {"0123abcd": {"day_usd": 1}}})


def test_a_request_may_ask_for_a_stricter_or_a_looser_loss_limit(start):
    rig = start(policy={"max_quality_loss": 0.05}, loss_header={"max": 1})

    def backends(limit):
        return [route_of(rig.ask(prompt, headers=limit and {HEADER: limit}))[0] for prompt in (EASY, HARD)]

    assert backends("0") == ["strong", "strong"]
    assert backends(None) == ["cheap", "strong"]
    assert backends("1") == ["cheap", "cheap"]
    assert [rig.record(rig.ask(headers=headers))["loss_limit"] for headers in ({HEADER: "0.2"}, {})] == [
        0.2,
        0.05,
    ]


def test_a_loss_limit_that_the_operator_does_not_allow_is_refused(start):
    rig = start(policy={"max_quality_loss": 0.05})
    assert rig.ask(headers={HEADER: "0.05"}).status_code == 200
    for limit in ("0.06", "-1", "nan", "1%", ""):
        assert "from 0 to 0.05" in rig.ask(headers={HEADER: limit}).json()["error"]["message"]
    rig.reload(policy={"threshold": 0.5})
    assert "no loss limit" in rig.ask(headers={HEADER: "0"}).json()["error"]["message"]
