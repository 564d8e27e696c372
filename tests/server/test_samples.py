"""`vote` is three samples of cheap, which charges $1 in and $2 out a million tokens; strong, tenfold."""

import httpx
import pytest

from proberoute.probes.errors import ConfigError, EncoderError
from proberoute.probes.folder import save_probe
from proberoute.probes.probe import Probe
from proberoute.router.config import parse_config
from proberoute.server.setup import Setup
from tests.probes.planted_picks import SURE, UNSURE, with_planted_answer_head
from tests.server.mock_backend import DIE, HANG, answer, drop_connection, failure, stream
from tests.server.replies import DONE, ERROR_EVENTS, chat_events, chunk, completion
from tests.server.rig import CHAT, HARD, eventually, request_body, route_of, settings_for, user

# With strong's head, it gets the hard prompts.
VOTE = {"name": "vote", "head": "strong", "samples": {"of": "cheap", "count": 3}}
CALL = 100 + 2 * 20  # millionths of a dollar


@pytest.fixture
def voting(start, probe_folder, predict):
    def voting(vote=(), probe=probe_folder, **cheap):
        rig = start()
        settings = settings_for(
            probe, [rig.cheap, rig.strong], {"cheap": cheap}, reference="strong", store=rig._store
        )
        settings["backends"].append(VOTE | dict(vote))
        rig._service.switch(rig._service.prepare(Setup.of(parse_config(settings, "test")), predict))
        return rig

    return voting


def say(*texts):
    return [answer(completion(text)) for text in texts]


def micro_usd(rig, name="cost_usd_total", **labels):
    return round(rig.metric(name, **labels) * 1e6)


def test_the_commonest_answer_wins_and_every_call_is_billed(voting):
    rig = voting()
    rig.cheap.will(*say("It is 7.", "So 6 + 6 = 12.", "Twelve."))
    reply = rig.ask(HARD)
    assert route_of(reply) == ("vote", "routed")
    assert reply.json()["choices"][0]["message"]["content"] != "It is 7."
    assert (reply.json()["usage"]["total_tokens"], reply.headers["x-samples-answered"]) == (360, "3/3")
    assert micro_usd(rig, backend="vote") == 3 * CALL


def test_the_reference_is_charged_for_one_prompt(voting):
    rig = voting()
    rig.ask(HARD, max_tokens=20)
    assert micro_usd(rig, "reference_cost_usd_total") == 10 * CALL


def test_a_long_prompt_rate_goes_by_one_call(voting):
    rig = voting(price={"input": 1, "output": 2, "above": {150: {"input": 3, "output": 3}}})
    rig.ask(HARD, model="vote")
    assert micro_usd(rig) == 3 * CALL


def test_a_stream_is_the_winners_own_with_the_usage_of_all(voting):
    rig = voting(stream_usage=True)
    rig.cheap.will(*(stream(*chat_events(text)) for text in ("7", "12", "12")))
    events = list(
        rig.openai.chat.completions.create(
            model="vote", messages=[user(HARD)], stream=True, stream_options={"include_usage": True}
        )
    )
    assert "".join(event.choices[0].delta.content or "" for event in events[:-1]) == "12"
    assert events[-1].usage.total_tokens == 360
    rig.cheap.will(*(stream(*chat_events(text)) for text in ("12", "7", "12")))
    with rig.open_stream(HARD) as reply:
        assert reply.read() == b"".join(event for event in chat_events("12") if b"usage" not in event)
    eventually(lambda: micro_usd(rig) == 6 * CALL)


def test_tool_calls_vote_by_their_arguments_and_only_one_comes_back(voting):
    def calling(*pieces):
        calls = [{"index": 0, "function": {"arguments": piece}} for piece in pieces]
        opening = chunk(tool_calls=[{"index": 0, "id": "call", "function": {"name": "add"}}])
        return stream(opening, *(chunk(tool_calls=[call]) for call in calls), chunk("tool_calls"), DONE)

    rig = voting()
    rig.cheap.will(calling('{"a": 9, ', '"b": 2}'), calling('{"a":1,', '"b":2}'), calling('{"b": 2, "a": 1}'))
    with rig.open_stream(HARD, model="vote") as reply:
        text = reply.read().decode()
    assert (text.count('"add"'), "9" in text) == (1, False)


@pytest.mark.parametrize(
    ("asked", "sent"), [({}, 0.7), ({"temperature": 0}, 0.7), ({"temperature": 1.1}, 1.1)]
)
def test_the_samples_can_differ(voting, asked, sent):
    rig = voting()
    rig.ask(HARD, seed=5, headers={"idempotency-key": "k"}, **asked)
    assert {(seen.body["temperature"], seen.body["seed"]) for seen in rig.cheap.seen} == {
        (sent, n) for n in (5, 6, 7)
    }
    assert len({seen.headers["idempotency-key"] for seen in rig.cheap.seen}) == 3


def test_a_model_that_takes_no_temperature_is_sent_none(voting):
    rig = voting(drop=["temperature"])
    rig.ask(HARD, temperature=0)
    assert [seen.body.get("temperature") for seen in rig.cheap.seen] == [None] * 3


def test_one_refused_call_neither_fails_the_vote_nor_costs(voting):
    rig = voting()
    rig.cheap.will(failure(429))
    reply = rig.ask(HARD)
    assert (route_of(reply)[0], reply.headers["x-samples-answered"], micro_usd(rig)) == (
        "vote",
        "2/3",
        2 * CALL,
    )


@pytest.mark.parametrize("fault", [failure(500), drop_connection, answer({"error": "no"}), answer(b"<html>")])
def test_too_few_samples_fall_upward_and_are_still_paid_for(voting, fault):
    rig = voting()
    rig.cheap.will(fault, fault)
    assert route_of(rig.ask(HARD)) == ("strong", "fallback")
    assert micro_usd(rig, backend="vote") >= CALL


@pytest.mark.parametrize("ending", [DIE, ERROR_EVENTS[CHAT], DONE])
def test_no_part_of_a_broken_stream_reaches_the_client(voting, ending):
    rig = voting()
    rig.cheap.will(*[stream(chunk(content="Half"), ending)] * 2)
    with rig.open_stream(HARD) as reply:
        text = reply.read()
    assert (b"strong" in text, b"Half" in text) == (True, False)


def test_a_client_that_leaves_stops_the_calls_and_all_are_counted(voting):
    rig = voting()
    usage = {"prompt_tokens": 5000, "completion_tokens": 0}
    rig.cheap.will(*[answer(completion(usage=usage))] * 2, answer({}, after=HANG))
    with pytest.raises(httpx.ReadTimeout):
        rig.http.post(f"{rig.root}/v1{CHAT}", json=request_body(HARD, model="vote"), timeout=0.7)
    assert rig.cheap.hung_up.wait(20)
    assert 10_000 < eventually(lambda: micro_usd(rig)) < 10_100


def test_n_goes_elsewhere_and_other_apis_are_translated(voting):
    rig = voting()
    assert route_of(rig.ask(HARD, n=2))[0] == "strong"
    assert route_of(rig.ask(HARD, "/responses"))[0] == "vote"
    assert rig.ask(HARD, model="vote", n=2).status_code == 400


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"samples": 5}, "write `samples: {of: BACKEND, count: 5}`"),
        (
            {"samples": {"of": "vote", "count": 3}},
            "samples.of must be a backend with no `samples`: cheap, strong",
        ),
        ({"samples": {"of": "cheap", "count": 1}}, "count"),
        ({"model": "other"}, "takes model from 'cheap'"),
        ({"samples": {"of": "cheap", "count": 3, "pick": "answer_head"}}, "train --answers"),
    ],
)
def test_a_wrong_declaration_is_refused(voting, changes, message):
    with pytest.raises(ConfigError, match=message):
        voting(changes)


@pytest.fixture(scope="module")
def checking_probe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checking")
    save_probe(with_planted_answer_head(), folder)
    return folder


BY_HEAD = {"samples": {"of": "cheap", "count": 3, "pick": "answer_head"}}


def test_the_answer_head_finds_the_right_answer_where_a_vote_would_not(voting, checking_probe):
    rig = voting(BY_HEAD, checking_probe)
    rig.cheap.will(*say(UNSURE, SURE, UNSURE))
    assert rig.ask(model="vote").json()["choices"][0]["message"]["content"] == SURE


def test_a_failing_encoder_leaves_the_pick_to_a_vote(voting, checking_probe, monkeypatch):
    def fail(*_):
        raise EncoderError("it is down")

    monkeypatch.setattr(Probe, "check_answers", fail)
    rig = voting(BY_HEAD, checking_probe)
    rig.cheap.will(*say(SURE, UNSURE, UNSURE))
    assert rig.ask(model="vote").json()["choices"][0]["message"]["content"] == UNSURE


def test_a_client_of_another_api_gets_the_winner_with_the_usage_of_all(voting):
    rig, request = voting(stream_usage=True), {"model": "vote", "max_tokens": 50, "messages": [user(HARD)]}
    rig.cheap.will(*say("7", "12", "12"), *(stream(*chat_events(text)) for text in ("7", "12", "12")))
    plain = rig.anthropic.messages.create(**request)
    with rig.anthropic.messages.stream(**request) as events:
        for reply in (plain, events.get_final_message()):
            assert (reply.content[0].text, reply.usage.input_tokens, reply.usage.output_tokens) == (
                "12",
                300,
                60,
            )
