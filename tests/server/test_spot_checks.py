import json
import threading
from types import SimpleNamespace

import pytest
from sqlalchemy import text

from proberoute.learn.monitor import labelling
from proberoute.learn.monitor import monitor as watching
from proberoute.probes.folder import save_probe
from proberoute.probes.probe import Probe
from proberoute.store import learning as stored
from proberoute.store.schema import spot_checks
from tests.probes.planted_answers import SURE, TOSS_UP, UNSURE, planted_with_answers
from tests.server import replies
from tests.server.mock_backend import answer, drop_connection, failure
from tests.server.rig import EASY, HARD, assistant, eventually, route_of, user

ANSWER_USD, VERDICT_USD = (100 * 10 + 20 * 20) / 1e6, (100 * 3 + 20 * 3) / 1e6
PROMISE = {"policy": {"max_quality_loss": 0.05}}
TOOL = {"type": "function", "function": {"name": "look_up"}}


@pytest.fixture(autouse=True)
def judged_once(monkeypatch):
    monkeypatch.setattr(labelling, "REPEAT_CHANCE", 0)


@pytest.fixture
def judge(loop):
    """Calls an answer right if it is in `judge.right`. The mock backends answer with their own names."""
    backend = loop.backend("judge")
    backend.right = {"cheap", "strong"}

    def verdict(seen):
        shown = json.loads(seen.body["messages"][1]["content"])
        right = [letter for letter in "ab" if shown[f"answer_{letter}"] in backend.right]
        return answer(
            replies.completion("VERDICT: " + ("BOTH" if right[1:] else "".join(right) or "NEITHER"))
        )

    backend._usual = verdict
    yield backend
    loop.run(backend.stop())


@pytest.fixture
def checks(judge):
    own = {"name": "judge", "base_url": judge.url, "model": "judge-model", "price": {"input": 3, "output": 3}}
    return lambda **changes: {"spot_checks": {"rate": 1, "daily_cap_usd": 1000, "judge": own, **changes}}


@pytest.fixture
def settled(loop):
    def rows(rig):
        eventually(lambda: not rig._service.gateway.gate.in_flight)
        loop.run(rig._service.gateway.monitors["auto"].settle())
        return rig.rows(spot_checks)

    return rows


def break_promise(rig, judge, settled):
    judge.right = {"strong"}
    for _ in range(25):
        rig.ask()
    settled(rig)


def test_off_by_default(rig):
    rig.ask()
    assert not rig.strong.seen
    assert "\nproberoute_promise_broken " not in rig.get("/metrics").text


@pytest.mark.parametrize("path", replies.PATHS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_cheap_answer_is_judged_beside_the_references_once(start, judge, checks, settled, path, stream):
    rig, judge.right = start(**checks()), {"strong"}
    headers = {"idempotency-key": "once", "anthropic-beta": "new"}
    reply = rig.ask(path=path, stream=stream, headers=headers, temperature=0.3)
    (row,), (second,) = settled(rig), rig.strong.seen
    assert route_of(reply) == ("cheap", "routed")
    assert (row["request_id"], row["result"]) == (reply.headers["x-proberoute-request-id"], "judged")
    assert (row["score"], row["reference_score"], row["probability"]) == (0, 1, 1)
    assert (second.path, second.body["temperature"], second.body["model"]) == (path, 0.3, "strong-model")
    assert not second.body.get("stream") and second.body.get("store") is (
        False if path == "/responses" else None
    )
    assert "idempotency-key" not in second.headers and second.headers["anthropic-beta"] == "new"
    (shown,) = [json.loads(seen.body["messages"][1]["content"]) for seen in judge.seen]
    assert {shown["answer_a"], shown["answer_b"]} == {"cheap", "strong"}


def test_loss_counts_every_routed_request_and_the_cost_comes_off_the_saving(start, judge, checks, settled):
    rig, judge.right = start(**checks(), **PROMISE), {"strong"}
    answers = [rig.ask(prompt) for prompt in (EASY, HARD, HARD, HARD)]
    answers += [rig.ask(model="cheap"), rig.ask(headers={"x-proberoute-max-quality-loss": "0.04"})]
    (row,), cost_usd = settled(rig), ANSWER_USD + VERDICT_USD
    assert rig.metric("measured_loss_ratio", bound="estimate") == 0.25
    assert rig.metric("measured_loss_ratio", bound="low") < 0
    saved_usd = sum(float(each.headers["x-proberoute-saving-usd"]) for each in answers)
    assert rig.metric("net_saving_usd") == pytest.approx(saved_usd - cost_usd)
    paid = (
        row["cost_usd"],
        rig.metric("cost_usd_total", basis="spot_check"),
        rig.metric("spot_check_spent_usd"),
    )
    assert paid == pytest.approx([cost_usd] * 3)
    assert not any(
        b"plus" in file.read_bytes()
        for file in rig.store.database.file.parent.glob(rig.store.database.file.name + "*")
    )


def test_requests_with_side_effects_are_never_sent_twice(start, checks, settled):
    rig = start(**checks(), cheap={"accepts": {"images": True}})
    first = rig.ask(path="/responses")
    picture = [{"type": "text", "text": EASY}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    sent = [
        rig.ask(path="/responses", previous_response_id=first.json()["id"]),
        rig.ask(path="/responses", background=True),
        rig.ask(path="/messages", enable_search=True),
        rig.ask([user(picture)]),
        rig.ask(n=2),
    ]
    assert {route_of(each)[0] for each in sent} == {"cheap"}
    assert sorted(row["result"] for row in settled(rig)) == ["judged"] + ["unrepeatable"] * len(sent)
    assert len(rig.strong.seen) == 1
    assert route_of(rig.ask(tools=[TOOL, {"type": "a_tool_of_next_year"}])) == ("strong", "unsupported")


def test_a_tool_loop_is_checked_with_its_calls_and_results(start, judge, checks, settled):
    rig, call = start(**checks()), replies.tool_call("call_1")
    rig.cheap.will(answer(replies.completion(None, tool_calls=[call])))
    rig.ask(tools=[TOOL])
    result = {"role": "tool", "tool_call_id": "call_1", "content": "It is 42"}
    settled(rig)
    assert (
        route_of(rig.ask([user(EASY), assistant(None, tool_calls=[call]), result], tools=[TOOL]))[1]
        == "tool_loop"
    )
    assert [row["result"] for row in settled(rig)] == ["judged"] * 2
    assert r"{\"name\": \"look_up\", \"arguments\": {}}" in judge.seen[0].body["messages"][1]["content"]
    assert b"It is 42" in judge.seen[-1].raw


def test_a_failed_call_is_a_missing_label(start, judge, checks, settled):
    rig = start(**checks())
    endless = replies.completion(usage={"prompt_tokens": 1, "completion_tokens": 4096})
    rig.strong.will(failure(500), drop_connection, answer(b"<html>"), answer({"ok": 1}), answer(endless))
    judge.will(failure(429), answer(replies.completion("Hard to say")))
    for _ in range(7):
        assert rig.ask().status_code == 200
        rows = settled(rig)
    assert [row["result"] for row in rows] == ["failed"] * 4 + ["too_long", "failed", "no_verdict"]
    assert {row["score"] for row in rows} == {None} and rows[0]["cost_usd"] == 0
    assert "\nproberoute_measured_loss_ratio{" not in rig.get("/metrics").text
    assert rig.metric("backend_up", backend="strong") == 1


def test_hanging_checks_delay_no_client_and_do_not_pile_up(start, checks, monkeypatch):
    monkeypatch.setattr(watching, "MAX_UNDER_WAY", 2)
    rig = start(**checks())
    rig.strong.will(*[answer({}, after=60)] * 10)
    assert [rig.ask().status_code for _ in range(10)] == [200] * 10
    assert eventually(lambda: len(rig.strong.seen) == 2) and rig.metric("spot_check_probability") == 0
    rig.close()
    assert eventually(rig.strong.hung_up.is_set)


def test_replicas_keep_the_cap_together_even_if_every_answer_is_the_longest(start, checks, settled):
    one = start(**checks(daily_cap_usd=0.5))
    other = start(beside=one, **checks(daily_cap_usd=0.5))
    longest, go = (
        replies.completion("strong", {"prompt_tokens": 100, "completion_tokens": 4095}),
        threading.Event(),
    )
    one.strong.will(*[answer(longest, after=go)] * 12)
    for rig in (one, other) * 6:
        rig.ask()
    eventually(
        lambda: (
            sum(rig.metric("spot_checks_total", result="over_cap") for rig in (one, other))
            + len(one.strong.seen)
            == 12
        )
    )
    go.set()
    settled(one)
    assert 0 < sum(row["cost_usd"] for row in settled(other)) <= 0.5 < 12 * 4095 * 20 / 1e6


def test_logged_probability_is_the_one_drawn_with_as_the_cap_binds(start, checks, settled, monkeypatch):
    rig, offered = start(**checks(daily_cap_usd=0.2)), []
    watch = rig._service.gateway.monitors["auto"]
    paced = watching.pace.paced_probability
    monkeypatch.setattr(watching.pace, "paced_probability", lambda *terms: paced(*terms[:3], 24))
    monkeypatch.setattr(watching, "random", SimpleNamespace(random=lambda: 0.0))
    for _ in range(5):
        offered.append(watch.probabilities[1])
        rig.ask()
        rows = settled(rig)
    assert [row["probability"] for row in rows] == offered == sorted(offered, reverse=True)
    assert offered[0] == 1 and 0 < offered[-1] < 0.5
    monkeypatch.setattr(watching.random, "random", lambda: watch.probabilities[1])
    rig.ask()
    assert len(settled(rig)) == 5


def test_a_broken_promise_retreats_on_every_replica_until_the_cheap_backend_recovers(
    start, judge, checks, settled
):
    rig = start(**checks(), **PROMISE)
    replica = start(beside=rig, **checks(), **PROMISE)
    break_promise(rig, judge, settled)
    settled(replica)
    restarted = start(beside=rig, **checks(), **PROMISE)
    for each in (rig, replica, restarted):
        assert route_of(each.ask()) == ("strong", "retreat")
        assert each.metric("promise_broken") == each.metric("retreating") == 1
        last = settled(each)[-1]
        assert (last["backend"], last["score"], last["reference_score"]) == ("cheap", 0, 1)
    assert route_of(rig.ask(HARD)) == ("strong", "routed")
    assert route_of(rig.ask(model="cheap")) == ("cheap", "pinned")

    judge.right = {"cheap"}
    for _ in range(20):
        rig.ask()
    settled(rig)
    assert route_of(rig.ask()) == ("cheap", "routed")


def test_evidence_belongs_to_a_routes_models_and_retreat_can_be_turned_off(start, judge, checks, settled):
    rig = start(**checks(), **PROMISE)
    break_promise(rig, judge, settled)
    rig.reload(cheap={"model": "newer"}, **checks(), **PROMISE)
    assert route_of(rig.ask())[0] == "cheap" and rig.metric("promise_broken") == 0
    rig.reload(cheap={"timeout_s": 5, "price": {"input": 1, "output": 1}}, **checks(rate=0.5), **PROMISE)
    assert route_of(rig.ask()) == ("strong", "retreat")
    rig.reload(**checks(retreat=False), **PROMISE)
    assert route_of(rig.ask())[0] == "cheap" and rig.metric("promise_broken") == 1


def test_a_retreat_counts_no_loss_for_a_draft_that_verify_would_reject(
    start, judge, checks, settled, tmp_path, monkeypatch
):
    save_probe(probe := planted_with_answers(), tmp_path / "probe")
    monkeypatch.setattr(Probe, "encoder", probe.encoder)
    rig = start(tmp_path / "probe", probe.predict, verify=True, policy={"cost_weight": 300}, **checks())
    monkeypatch.setattr(watching.QualityMonitor, "is_retreating", True)
    judge.right = {"strong"}
    for draft, result, score in [(UNSURE, "agreed", None), (SURE, "judged", 0)]:
        rig.cheap.will(answer(replies.completion(draft)))
        assert route_of(rig.ask(TOSS_UP)) == ("strong", "retreat")
        last = settled(rig)[-1]
        assert (last["result"], last["score"]) == (result, score)


def test_what_a_retreat_keeps_from_clients_is_not_counted_as_lost(start, judge, checks, settled):
    rig = start(**checks(), **PROMISE)
    break_promise(rig, judge, settled)
    before = rig.metric("measured_loss_ratio", bound="estimate")
    assert [route_of(rig.ask()) for _ in range(10)] == [("strong", "retreat")] * 10
    assert settled(rig)[-1]["score"] == 0
    assert 0 < rig.metric("measured_loss_ratio", bound="estimate") < before


def test_shadow_mode_measures_the_loss_that_routing_would_have(start, judge, checks, settled):
    rig, judge.right = start(**checks(), shadow=True), {"strong"}
    assert [route_of(rig.ask(prompt))[0] for prompt in (EASY, HARD)] == ["strong"] * 2
    settled(rig)
    assert len(rig.cheap.seen) == 1 and rig.metric("measured_loss_ratio", bound="estimate") == 0.5


def test_a_broken_store_stops_checks_but_neither_requests_nor_a_retreat(start, judge, checks, settled, loop):
    rig = start(**checks(), **PROMISE)
    break_promise(rig, judge, settled)
    asked = len(judge.seen)

    def rename(old, new):
        with rig.store.database.transaction() as connection:
            connection.execute(text(f"ALTER TABLE {old} RENAME TO {new}"))

    rename("spot_check_days", "gone")
    assert route_of(rig.ask()) == ("strong", "retreat")
    before = len(settled(rig))
    assert len(judge.seen) == asked and rig.metric("retreating") == 1
    rename("gone", "spot_check_days")
    assert [row["result"] for row in settled(rig)[before:]] == ["store_down"]


def test_feedback_shows_how_much_the_judge_sees(start, judge, checks, settled, monkeypatch):
    monkeypatch.setattr(stored, "_FEWEST_SCORES", 2)
    monkeypatch.setattr("proberoute.learn.monitor.ledger._FEEDBACK_EVERY_S", 0)
    rig = start(**checks())
    for said, score in [("cheap", 1), ("cheap", 1), ("wrong", 0), ("cheap", 0)]:
        rig.cheap.will(answer(replies.completion(said)))
        rig.post("/feedback", json={"id": rig.ask().headers["x-proberoute-request-id"], "score": score})
    rig.rows(spot_checks)
    settled(rig)
    assert rig.metric("judge_feedback_reliability_ratio") == 0.5


def test_the_reference_judges_in_whichever_api_it_speaks(start, settled):
    rig = start(
        cheap={"apis": ["chat"]}, strong={"apis": ["messages"]}, spot_checks={"daily_cap_usd": 10, "rate": 1}
    )
    rig.strong.will(*(answer(replies.message(said)) for said in ("4", "**Verdict: both**")))
    rig.ask(path="/responses", stream=True)
    assert [(row["score"], row["reference_score"]) for row in settled(rig)] == [(1, 1)]
    asked = json.loads(rig.strong.seen[1].body["messages"][0]["content"][0]["text"])
    assert {asked["answer_a"], asked["answer_b"]} == {"cheap", "4"}


def test_a_paid_check_outlasts_a_reload_while_the_store_is_down(start, checks, settled, loop):
    rig = start(**checks())
    assert not settled(rig)

    def rename(old, new):
        with rig.store.database.transaction() as connection:
            connection.execute(text(f"ALTER TABLE {old} RENAME TO {new}"))

    rename("watches", "gone")
    rig.ask()
    assert not settled(rig)
    rig.reload(**checks())
    assert loop.run(rig._service._close_finished())
    rename("gone", "watches")
    assert [row.cost_usd for row in settled(rig)] == [pytest.approx(ANSWER_USD + VERDICT_USD)]


def test_a_retreat_outlasts_a_reload_while_the_store_is_down(start, judge, checks, settled):
    rig = start(**checks(), **PROMISE)
    break_promise(rig, judge, settled)
    with rig.store.database.transaction() as connection:
        connection.execute(text("ALTER TABLE watches RENAME TO gone"))
    rig.reload(**checks(), **PROMISE)
    assert route_of(rig.ask()) == ("strong", "retreat")
