import pytest

from proberoute.backends import attempt
from proberoute.probes.errors import ConfigError, EncoderError
from proberoute.probes.folder import save_probe
from proberoute.probes.probe import Probe
from tests.probes.planted import TRAINING_EASY, TRAINING_HARD
from tests.probes.planted_answers import SURE, TOSS_UP, UNSURE, planted_with_answers
from tests.server import replies
from tests.server.mock_backend import DIE, HANG, answer, failure, stream
from tests.server.rig import CHAT, eventually, request_body, route_of

GO_ON = [replies.chunk("stop"), replies.usage_chunk(), replies.DONE]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify") / "probe"
    save_probe(planted_with_answers(), folder)
    return folder


@pytest.fixture
def checking(start, folder, monkeypatch):
    probe = planted_with_answers()
    monkeypatch.setattr(Probe, "encoder", probe.encoder)  # loaded once for every gateway

    def checking(**settings):
        return start(folder, probe.predict, **{"verify": True, "policy": {"cost_weight": 300}} | settings)

    return checking


@pytest.fixture
def rig(checking):
    return checking()


def reply_with(text, path=CHAT, streams=False):
    return stream(*replies.STREAMED[path](text)) if streams else answer(replies.PLAIN[path](text))


def test_the_router_has_three_moves(checking):
    rig = checking(policy={"cost_weight": 1100})
    easy, toss_up, hard = (
        rig.post("/route", json=request_body(each)).json()
        for each in (TRAINING_EASY[0], TOSS_UP, TRAINING_HARD[0])
    )
    assert (easy["backend"], easy["accept_from"]) == ("cheap", None)
    assert toss_up["backend"] == "cheap" and 0.3 < toss_up["accept_from"] < 0.95
    assert (hard["backend"], hard["accept_from"]) == ("strong", None)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("path", replies.PATHS)
def test_a_good_draft_arrives_as_it_was_sent(rig, path, streams):
    rig.cheap.will(*[reply_with(SURE, path, streams)] * 2)
    checked = rig.ask(TOSS_UP, path, stream=streams)
    assert checked.content == rig.ask(TOSS_UP, path, stream=streams, model="cheap").content
    assert route_of(checked) == ("cheap", "routed") and checked.headers["x-proberoute-check"] == "accepted"
    assert not rig.strong.seen


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("path", replies.PATHS)
def test_a_rejected_draft_never_reaches_the_client(rig, path, streams):
    rig.cheap.will(reply_with(UNSURE, path, streams))
    checked = rig.ask(TOSS_UP, path, stream=streams)
    assert checked.content == rig.ask(TOSS_UP, path, stream=streams, model="strong").content
    assert (
        route_of(checked) == ("strong", "escalated") and checked.headers["x-proberoute-check"] == "rejected"
    )


def test_a_wasted_draft_is_paid_for_in_the_headers_the_metrics_and_the_store(rig):
    rig.cheap.will(reply_with(UNSURE))
    reply = rig.ask(TOSS_UP)
    draft_usd, answer_usd = 140e-6, 1400e-6
    notes = {
        name: float(reply.headers[f"x-proberoute-{name}-usd"]) for name in ("draft-cost", "cost", "saving")
    }
    assert notes == pytest.approx(
        {"draft-cost": draft_usd, "cost": draft_usd + answer_usd, "saving": -draft_usd}
    )
    record = rig.record(reply)
    assert record["check"] == "rejected" and record["draft_cost_usd"] == pytest.approx(draft_usd)
    assert record["p_answer_right"] == pytest.approx(
        float(reply.headers["x-proberoute-p-answer-right"]), abs=1e-4
    )
    assert (
        rig.metric("checks_total", backend="cheap", result="rejected")
        == rig.metric("check_seconds_count")
        == 1
    )
    assert rig.metric("draft_cost_usd_total") == pytest.approx(draft_usd)
    assert rig.metric("cost_usd_total") == pytest.approx(draft_usd + answer_usd)
    assert rig.metric("fallbacks_total") == 0


def test_a_kept_draft_counts_with_the_chance_that_its_check_gave(rig):
    rig.cheap.will(reply_with(SURE))
    record = rig.record(rig.ask(TOSS_UP))
    assert record["p_success"] == record["p_answer_right"] > record["candidates"][0]["p_success"] + 0.1
    assert rig.metric("predicted_right_answers_total", of="chosen") == pytest.approx(record["p_success"])


def test_rejections_are_no_outage(checking):
    rig = checking(faults={"skip_after_failures": 2})
    rig.cheap.will(*[reply_with(UNSURE)] * 4)
    assert {rig.ask(TOSS_UP).headers["x-proberoute-reason"] for _ in range(4)} == {"escalated"}


def test_a_slow_draft_shows_only_heartbeats(checking, monkeypatch):
    monkeypatch.setattr("proberoute.backends.attempt.HOLD_S", 0)
    rig = checking(faults={"heartbeat_s": 0.05})
    rig.cheap.will(stream(replies.chunk(content=UNSURE), 0.3, *GO_ON))
    reply = rig.ask(TOSS_UP, stream=True)
    assert ": keep-alive" in reply.text and "Sorry" not in reply.text
    assert ": x-proberoute-check: rejected" in reply.text and '"strong"' in reply.text
    rig.cheap.will(stream(replies.chunk(content=SURE), 0.3, *GO_ON))
    assert ": x-proberoute-check: accepted" in rig.ask(TOSS_UP, stream=True).text.partition(SURE)[0]


@pytest.mark.parametrize("streams", [False, True])
def test_the_draft_stays_unseen_when_the_reference_fails(rig, streams):
    rig.cheap.will(reply_with(UNSURE, streams=streams))
    rig.strong.will(failure(500))
    reply = rig.ask(TOSS_UP, stream=streams)
    assert reply.status_code == 500 and "Sorry" not in reply.text


def test_a_draft_that_breaks_off_is_replaced_whole(rig):
    rig.cheap.will(stream(replies.chunk(content=SURE), DIE))
    reply = rig.ask(TOSS_UP, stream=True)
    assert route_of(reply) == ("strong", "fallback") and SURE not in reply.text


def test_a_draft_that_cannot_be_checked_is_not_trusted(rig, monkeypatch):
    def broken(*_):
        raise EncoderError("it is down")

    monkeypatch.setattr(attempt, "MAX_HELD_BYTES", 1000)
    rig.cheap.will(reply_with(""), stream(*[replies.chunk(reasoning="Hm.")] * 20, HANG), reply_with(SURE))
    assert route_of(rig.ask(TOSS_UP)) == route_of(rig.ask(TOSS_UP, stream=True)) == ("strong", "fallback")
    monkeypatch.setattr(Probe, "check_answers", broken)
    reply = rig.ask(TOSS_UP)
    assert route_of(reply) == ("strong", "escalated") and reply.headers["x-proberoute-check"] == "unchecked"


@pytest.mark.parametrize(
    "fields",
    [{"tools": [{"type": "code_interpreter"}]}, {"n": 2}, {"web_search_options": {}}],
)
def test_a_request_that_may_act_is_sent_once(rig, fields):
    reply = rig.ask(TOSS_UP, **fields)
    assert "x-proberoute-check" not in reply.headers and len(rig.cheap.seen + rig.strong.seen) == 1


def test_a_client_that_leaves_during_the_hold_stops_the_draft(rig):
    rig.cheap.will(stream(replies.chunk(content=SURE), HANG))
    with pytest.raises(Exception, match="timed out"):
        rig.post(CHAT, json=request_body(TOSS_UP, stream=True), timeout=0.5)
    assert rig.cheap.hung_up.wait(10)
    eventually(lambda: rig.metric("requests_total", status="499") == 1)
    assert not rig.strong.seen


def test_shadow_mode_pays_for_no_draft(checking):
    rig = checking(shadow=True)
    assert route_of(rig.ask(TOSS_UP)) == ("strong", "shadow") and not rig.cheap.seen


def test_shadow_mode_reports_the_plan_that_would_go_live(checking):
    shadowed, live = checking(shadow=True), checking()
    record = shadowed.record(shadowed.ask(TOSS_UP))
    assert record["shadow_backend"] == live.record(live.ask(TOSS_UP))["decided_backend"] == "cheap"
    cheap_alone = record["candidates"][0]["cost_usd"] / record["candidates"][1]["cost_usd"]
    assert 2 * cheap_alone < record["shadow_cost_usd"] / record["reference_cost_usd"] < 1  # some move up


def test_a_stricter_limit_in_the_header_holds_for_the_cascade(checking):
    rig = checking(policy={"max_quality_loss": 0.05})
    rig.cheap.will(reply_with(SURE))
    assert rig.ask(TOSS_UP).headers["x-proberoute-check"] == "accepted"
    assert route_of(rig.ask(TOSS_UP, headers={"x-proberoute-max-quality-loss": "0"})) == ("strong", "routed")


def test_verify_says_what_it_lacks(start, checking):
    with pytest.raises(ConfigError, match="train the probe with --answers"):
        start(verify=True)
    with pytest.raises(ConfigError, match="threshold"):
        checking(policy={"threshold": 0.5})
