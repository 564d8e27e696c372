"""The executor, on plans that the tests write. A draft that says "wrong" is judged so."""

import pytest

from proberoute.router.plan import Move, Plan, Step
from proberoute.router.router import Router
from tests.server import replies
from tests.server.mock_backend import HANG, answer, failure, stream
from tests.server.replies import DONE, PATHS, chunk, named
from tests.server.rig import CHAT, route_of

CAP = 300
SPARE = {"head": "cheap", "price": {"input": 2, "output": 4}}
LIMIT_FIELDS = {CHAT: "max_tokens", "/responses": "max_output_tokens", "/messages": "max_tokens"}


@pytest.fixture
def planned(start, monkeypatch):
    """Starts a gateway that gives every routed request these steps. It delivers the first right draft."""

    def next_move(router, plan, drafts):
        good = (each for each in drafts if not each.hit_cap and "wrong" not in each.text)
        if (draft := next(good, None)) or (drafts[-1].hit_cap and (draft := drafts[0]) is not drafts[-1]):
            return Move(draft.step, delivers=True)
        return Move(drafts[-1].step + 1, delivers=False)

    def planned(*steps, **settings):
        monkeypatch.setattr(Router, "plan", lambda *_, **__: Plan(steps, "routed"))
        monkeypatch.setattr(Router, "next_move", next_move)
        return start(reference="strong", **settings)

    return planned


def test_a_cap_that_would_pass_the_context_window_is_not_sent(planned):
    rig = planned(Step("cheap", CAP, "whole"), Step("strong"), cheap={"context_window": CAP})
    assert route_of(rig.ask())[0] == "cheap" and "max_tokens" not in rig.cheap.seen[0].body


def cut_off(path, streams):
    """An answer that ran into its limit, as each API says so."""
    if path == CHAT:
        usage = {"prompt_tokens": 100, "completion_tokens": CAP}
        whole = replies.completion("Half", usage)
        whole["choices"][0]["finish_reason"] = "length"
        events = [chunk(content="Half"), chunk("length"), replies.usage_chunk(usage), DONE]
    elif path == "/responses":
        whole = replies.response("Half", {"input_tokens": 100, "output_tokens": CAP})
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        events = [*replies.response_events("Half")[:2], named("response.incomplete", response=whole)]
    else:
        usage = {"input_tokens": 100, "output_tokens": CAP}
        whole = replies.message("Half", usage) | {"stop_reason": "max_tokens"}
        events = [each.replace(b"end_turn", b"max_tokens") for each in replies.message_events("Half", usage)]
    return stream(*events) if streams else answer(whole)


def say(text, path=CHAT, streams=False):
    return stream(*replies.STREAMED[path](text)) if streams else answer(replies.PLAIN[path](text))


@pytest.mark.parametrize("path", PATHS)
def test_an_answer_that_our_cap_cut_is_paid_for_and_never_sent(planned, path):
    rig = planned(Step("strong", CAP), Step("cheap"))
    for streams in (False, True):
        assert route_of(rig.ask(path=path, stream=streams)) == ("strong", "routed")
        rig.strong.will(cut_off(path, streams))
        reply = rig.ask(path=path, stream=streams)
        assert route_of(reply) == ("cheap", "escalated") and "Half" not in reply.text
        assert rig.strong.seen[-1].body[LIMIT_FIELDS[path]] == CAP
        assert LIMIT_FIELDS[path] not in rig.cheap.seen[-1].body
        record = rig.record(reply)
        assert [(each["result"], each["cost_usd"]) for each in record["steps"]] == [
            ("capped", pytest.approx(0.007)),
            ("ok", pytest.approx(0.00014)),
        ]
        assert reply.headers["x-proberoute-plan"] == f"strong;cap={CAP}, cheap"


def test_the_cap_has_the_name_that_the_backend_wants_and_beats_its_config(planned):
    rig = planned(
        Step("strong", CAP), Step("cheap"), strong={"model": "gpt-5", "params": {"max_tokens": 9000}}
    )
    rig.ask(max_tokens=5000)
    assert {name: value for name, value in rig.strong.seen[0].body.items() if "max" in name} == {
        "max_completion_tokens": CAP
    }


def test_an_answer_that_the_clients_own_limit_cut_is_the_clients(planned):
    rig = planned(Step("strong", CAP), Step("cheap"))
    rig.strong.will(cut_off(CHAT, False))
    assert "Half" in rig.ask(max_tokens=CAP).text


def test_a_thinking_budget_is_never_cut_to_fit_a_cap(planned):
    rig = planned(Step("strong", CAP), Step("cheap"))
    rig.ask(path="/messages", max_tokens=9000, thinking={"type": "enabled", "budget_tokens": 2000})
    assert rig.strong.seen[0].body["max_tokens"] == 9000


@pytest.mark.parametrize("streams", [False, True])
def test_a_draft_is_delivered_after_all_when_the_reference_hits_its_cap(planned, streams):
    rig = planned(Step("cheap", check="whole"), Step("strong", CAP))
    rig.cheap.will(say("wrong, perhaps", streams=streams))
    rig.strong.will(cut_off(CHAT, streams))
    reply = rig.ask(stream=streams)
    assert (
        route_of(reply) == ("cheap", "routed") and "wrong, perhaps" in reply.text and "Half" not in reply.text
    )
    assert [each["result"] for each in rig.record(reply)["steps"]] == ["ok", "capped"]


def test_a_second_opinion_is_asked_only_when_the_first_draft_fails(planned):
    rig = planned(Step("cheap", check="whole"), Step("spare", check="whole"), Step("strong"), spare=SPARE)
    rig.cheap.will(say("right"), say("wrong"), say("wrong"), say("wrong"))
    rig.spare.will(say("right"), say("wrong"), failure(500))
    assert [route_of(rig.ask()) for _ in range(4)] == [
        ("cheap", "routed"),
        ("spare", "escalated"),
        ("strong", "escalated"),
        ("strong", "fallback"),
    ]
    assert rig.metric("draft_cost_usd_total") == pytest.approx(3 * 140e-6 + 280e-6)


def test_a_capped_step_that_is_refused_is_asked_again_without_the_cap(planned):
    rig = planned(Step("strong", CAP), Step("cheap"))
    rig.strong.will(failure(400))
    assert route_of(rig.ask())[0] == "strong" and "max_tokens" not in rig.strong.seen[1].body


@pytest.mark.parametrize("first", [Step("cheap", check="whole"), Step("strong", CAP)])
def test_a_slow_held_stream_gives_way_to_the_reference(planned, first):
    rig = planned(first, Step("strong"), max_wait_s=0.1)
    (slow := getattr(rig, first.backend)).will(stream(chunk(content="Slowly"), HANG))
    reply = rig.ask(stream=True)
    assert '"strong"' in reply.text and "Slowly" not in reply.text and slow.hung_up.wait(10)
    assert "max_tokens" not in rig.strong.seen[-1].body and rig.record(reply)["added_wait_s"] >= 0.1


def test_a_capped_answers_thinking_is_not_an_added_wait(planned):
    rig = planned(Step("strong", CAP), Step("cheap"), max_wait_s=0.2)
    rig.strong.will(stream(0.4, *replies.chat_events("Thought")))
    assert "Thought" in rig.ask(stream=True).text


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("path", "api"), [("/messages", "chat"), ("/responses", "chat"), (CHAT, "responses")]
)
def test_drafts_and_caps_work_through_translation(planned, path, api, streams):
    own = {"chat": CHAT, "responses": "/responses"}[api]
    speaks = {"apis": [api]}
    steps = Step("cheap", check="whole"), Step("strong", CAP), Step("spare")
    rig = planned(*steps, cheap=speaks, strong=speaks, spare=SPARE | speaks)
    rig.cheap.will(say("right", own, streams), say("wrong", own, streams))
    assert route_of(kept := rig.ask(path=path, stream=streams)) == ("cheap", "routed")
    assert kept.headers["x-proberoute-check"] == "accepted" and "right" in kept.text
    assert route_of(moved := rig.ask(path=path, stream=streams)) == ("strong", "escalated")
    assert "wrong" not in moved.text and rig.strong.seen[0].body[LIMIT_FIELDS[own]] == CAP

    rig = planned(*steps[1:], strong=speaks, spare=SPARE | speaks)
    rig.strong.will(cut_off(own, streams))
    assert route_of(moved := rig.ask(path=path, stream=streams)) == ("spare", "escalated")
    assert "Half" not in moved.text
