"""cheap charges $1 in and $2 out a million tokens; strong $10 in, $1 cached and $20 out."""

import numpy as np
import pytest

from proberoute.probes.prediction import Prediction
from tests.probes import planted
from tests.server import replies
from tests.server.mock_backend import DIE, HANG, answer, failure, stream
from tests.server.replies import DONE, PATHS, chunk
from tests.server.rig import CHAT, EASY, HARD, assistant, closed_port_url, eventually, route_of, user

CACHED_USAGE = {
    CHAT: {
        "prompt_tokens": 1000,
        "completion_tokens": 100,
        "prompt_tokens_details": {"cached_tokens": 800, "cache_write_tokens": 150},
        "completion_tokens_details": {"reasoning_tokens": 60},
    },
    "/responses": {
        "input_tokens": 1000,
        "output_tokens": 100,
        "input_tokens_details": {"cached_tokens": 800, "cache_write_tokens": 150},
        "output_tokens_details": {"reasoning_tokens": 60},
    },
    "/messages": {
        "input_tokens": 50,
        "output_tokens": 100,
        "cache_read_input_tokens": 800,
        "cache_creation_input_tokens": 150,
    },
}


def micro_usd(rig, name="cost_usd_total", **labels):
    return pytest.approx(rig.metric(name, **labels) * 1e6)


def with_input(tokens, cached=0):
    usage = {
        "prompt_tokens": tokens,
        "completion_tokens": 10,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    return answer(replies.completion(usage=usage))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("streamed", [False, True])
def test_each_token_is_priced_once_in_each_apis_convention(start, path, streamed):
    rig = start(strong={"price": {"input": 10, "output": 20, "cached_input": 1, "cache_write": 12}})
    usage = CACHED_USAGE[path]
    if not streamed:
        rig.strong.will(answer(replies.PLAIN[path](usage=usage)))
    elif path == CHAT:
        rig.strong.will(stream(chunk("stop", content="Hi"), replies.usage_chunk(usage), DONE))
    else:
        rig.strong.will(stream(*replies.STREAMED[path](usage=usage)))
    rig.ask(HARD, path, stream=streamed)
    assert micro_usd(rig, basis="reported") == 50 * 10 + 800 * 1 + 150 * 12 + 100 * 20
    assert rig.metric("tokens_total") == 1100
    assert micro_usd(rig, "net_saving_usd") == 0  # the reference itself answered


def test_the_reference_cost_uses_the_references_own_predicted_length(rig):
    length = round(
        rig.post("/route", json={"messages": [user(EASY)]}).json()["candidates"][1]["output_tokens"]
    )
    rig.cheap.will(answer(replies.completion(usage={"prompt_tokens": 100, "completion_tokens": 700})))
    response = rig.ask()
    assert micro_usd(rig) == 100 * 1 + 700 * 2
    assert micro_usd(rig, "reference_cost_usd_total") == 100 * 10 + length * 20
    assert float(response.headers["x-proberoute-cost-usd"]) == pytest.approx(1500e-6)
    assert float(response.headers["x-proberoute-saving-usd"]) == pytest.approx(rig.metric("net_saving_usd"))


def test_the_starter_probes_guess_at_length_does_not_inflate_the_saving(start):
    guess = Prediction(
        np.ones((1, 2)),
        output_tokens=np.full((1, 2), 500.0),
        familiar=np.array([True]),
        text_tokens=np.ones(1),
    )
    rig = start(probe=None, predict=lambda texts, _: guess, policy={"threshold": 0})
    rig.cheap.will(answer(replies.completion(usage={"prompt_tokens": 100, "completion_tokens": 2})))
    assert route_of(rig.ask()) == ("cheap", "routed")
    assert rig.metric("reference_cost_usd_total") * 1e6 < 100 * 10 + 10 * 20


def test_the_reference_would_have_kept_to_the_output_budget(rig):
    rig.ask(max_tokens=1)
    assert micro_usd(rig, "reference_cost_usd_total") == 100 * 10 + 1 * 20


def test_a_failed_attempt_counts_and_the_saving_goes_negative(rig):
    rig.cheap.will(stream(chunk(role="assistant"), DIE))
    rig.ask(stream=True)
    wasted = rig.metric("cost_usd_total", backend="cheap", basis="estimated")
    assert wasted > 0
    assert micro_usd(rig, backend="strong") == 100 * 10 + 20 * 20
    assert rig.metric("net_saving_usd") == pytest.approx(-wasted)


def test_a_request_that_fails_saves_nothing(rig):
    rig.cheap.will(stream(chunk(content="Hi"), DIE))
    rig.ask(stream=True)
    assert rig.metric("net_saving_usd") == -rig.metric("cost_usd_total") < 0


def test_an_attempt_that_the_backend_never_worked_on_is_counted_but_free(start):
    rig = start(cheap={"base_url": closed_port_url()})
    rig.strong.will(failure(429))
    rig.ask()
    assert (rig.metric("attempts_total"), rig.metric("cost_usd_total")) == (2, 0)


def test_an_aborted_stream_is_charged_for_what_was_seen(rig):
    rig.cheap.will(stream(chunk(content="four" * 500), HANG))
    with rig.open_stream() as response:
        next(response.iter_raw())
    eventually(lambda: rig.metric("requests_total", status="499"))
    assert rig.metric("tokens_total", kind="output") == 500
    assert rig.metric("cost_usd_total", basis="estimated") > 1000e-6


def test_hanging_up_after_the_last_event_is_a_success(rig):
    rig.cheap.will(stream(*replies.chat_events(), HANG))
    list(rig.openai.chat.completions.create(model="auto", messages=[user(EASY)], stream=True))
    eventually(lambda: rig.metric("requests_total", status="200"))
    assert micro_usd(rig, basis="reported") == 140


@pytest.mark.parametrize("usage", [None, {}, {"prompt_tokens": 0, "completion_tokens": 0}, "none"])
def test_a_reply_without_usage_is_estimated_never_free(rig, usage):
    rig.cheap.will(answer(replies.completion("four" * 500, usage=usage)))
    assert rig.ask().status_code == 200
    assert 500 <= rig.metric("tokens_total", kind="output") < 520
    assert rig.metric("cost_usd_total", basis="estimated") > 1000e-6


def test_after_a_switch_the_baseline_is_warm_and_on_a_first_turn_cold(rig):
    rig.cheap.will(with_input(10_000))
    rig.ask(EASY, max_tokens=1)
    cold = 10_000 * 10 + 20
    assert micro_usd(rig, "reference_cost_usd_total") == cold

    rig.strong.will(with_input(10_500))
    response = rig.ask([user(EASY), assistant("Hello"), user(HARD)])
    warm = 10_000 * 1 + 500 * 10 + 10 * 20
    assert micro_usd(rig, "reference_cost_usd_total") == cold + warm
    assert float(response.headers["x-proberoute-saving-usd"]) == pytest.approx(-10_000 * 9e-6)


def test_a_warm_cache_keeps_a_conversation_where_switching_would_cost_more(start):
    rig = start(cheap={"price": {"input": 5, "output": 2}}, policy={"cost_weight": 200})
    opening = [{"role": "system", "content": "word " * 8000}, user(HARD)]
    follow_up = {"messages": [*opening, assistant("Hello"), user(EASY)]}
    assert rig.post("/route", json=follow_up).json()["backend"] == "cheap"
    rig.strong.will(with_input(10_000))
    rig.ask(opening, model="strong")
    assert rig.post("/route", json=follow_up).json()["backend"] == "strong"


def test_a_passed_through_model_has_its_own_price_or_none_and_saves_nothing(start):
    rig = start(passthrough="strong")
    rig.ask(model="gpt-4o-mini")
    assert "x-proberoute-cost-usd" not in rig.ask(model="unheard-of").headers
    assert micro_usd(rig) == 100 * 0.15 + 20 * 0.6
    assert (rig.metric("unpriced_attempts_total"), rig.metric("net_saving_usd")) == (1, 0)


@pytest.mark.parametrize("path", ["/chat/completions", "/messages"])
def test_the_reference_would_have_had_a_shared_system_prompt_warm(rig, path):
    text = [{"type": "text", "text": "Be kind. " * 900, "cache_control": {"type": "ephemeral"}}]
    savings = []
    for prompt in planted.EASY[:2]:
        rig.cheap.will(answer(replies.PLAIN[path](usage={"input_tokens": 2000, "output_tokens": 20})))
        response = rig.ask([{"role": "system", "content": text}, user(prompt)], path)
        savings.append(float(response.headers["x-proberoute-saving-usd"]))
    assert savings[0] - savings[1] == pytest.approx(2000 * (10 - 1) / 1e6, rel=0.01)
