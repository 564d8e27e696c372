import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from proberoute import ProberouteError, Router
from proberoute.probes.conversation import estimate_tokens
from proberoute.probes.folder import load_probe
from proberoute.probes.shipped import EMBEDDED_PROBE, STARTER_PROBE
from proberoute.router.policies import PolicyConfig
from proberoute.router.prices import Price
from proberoute.router.router import Offer
from proberoute.router.summary import summarise
from tests.probes.planted import EASY, HARD, planted, planted_probe

CHEAP, STRONG = Price(input=0.1, output=0.4), Price(input=2, output=8, cached_input=0.2)
OFFERS = [Offer("cheap", CHEAP), Offer("strong", STRONG)]
CONFIG = """
probe: probe
backends:
  - {name: small, head: cheap, base_url: "http://127.0.0.1:1/v1", model: a, price: {input: 0.1, output: 0.4}}
  - {name: strong, base_url: "http://127.0.0.1:1/v1", model: b, price: {input: 2, output: 8}}
"""


@pytest.mark.parametrize("policy", [{}, {"cost_weight": 500}, {"threshold": 0.7}, {"max_quality_loss": 0.02}])
def test_easy_prompts_go_cheap_and_hard_ones_strong(policy):
    router = Router(planted(), OFFERS, policy=PolicyConfig(**policy))
    assert sum(router.route(text).backend == "cheap" for text in EASY) >= len(EASY) - 1
    assert {router.route(text).backend for text in HARD} == {"strong"}


def test_the_python_api_decides_from_a_config_without_torch(tmp_path):
    planted_probe(tmp_path / "probe")
    (tmp_path / "router.yaml").write_text(CONFIG)
    code = f"""
import sys
from proberoute import Router
router = Router.from_config({str(tmp_path / "router.yaml")!r})
print(router.route([{{"role": "user", "content": {EASY[0]!r}}}]).backend, "torch" in sys.modules)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", code], text=True, env=os.environ | {"PROBEROUTE_DEVICE": "cpu"}
    )
    assert printed.split() == ["small", "False"]


def test_cost_comes_from_the_requests_own_input_and_expected_output():
    router = Router(planted(), OFFERS, policy=PolicyConfig(cost_weight=100))
    easy, hard = (
        router.plan(router.probe.predict([text]), 1000).candidates[1] for text in (EASY[0], HARD[0])
    )
    assert (easy.output_tokens, hard.output_tokens) == pytest.approx((20, 200), rel=0.15)
    assert hard.cost_usd == pytest.approx((1000 * 2 + hard.output_tokens * 8) / 1e6)
    as_tested_usd = (estimate_tokens([{"content": HARD[0]}]) * 2 + hard.output_tokens * 8) / 1e6
    assert hard.utility == pytest.approx(hard.p_success - 100 * as_tested_usd)


def test_cached_input_price_tiers_and_the_output_limit_change_the_cost():
    tiered = CHEAP.model_copy(update={"above": {500: Price(input=1, output=4)}})
    router = Router(planted(), [Offer("cheap", tiered), OFFERS[1]])
    decision = router.plan(
        router.probe.predict(HARD[:1]), 1000, cached_tokens=[900, 900], max_output_tokens=10
    )
    costs = [candidate.cost_usd * 1e6 for candidate in decision.candidates]
    assert costs == pytest.approx([1000 * 1 + 10 * 4, 100 * 2 + 900 * 0.2 + 10 * 8])


@pytest.mark.parametrize(
    "text", ["请证明没有最大的素数。", "SELECT name FROM users WHERE id = 3", "Write a poem"]
)
def test_another_domain_or_language_goes_to_the_reference(text):
    decision = Router(planted(), OFFERS, policy=PolicyConfig(cost_weight=1e9)).route(text)
    assert (decision.backend, decision.reason, len(decision.candidates)) == ("strong", "unfamiliar", 2)


def test_no_text_goes_to_the_reference():
    assert Router(planted(), OFFERS).route(" ").reason == "no_text"


def test_the_promise_is_solved_again_for_other_backends():
    probe = planted(("a", "b", "c"))
    offers = [Offer("c", STRONG), Offer("b", CHEAP), Offer("a", Price(input=1, output=1))]
    assert Router(probe, offers).route(EASY[0]).backend == "b"
    assert Router(probe, offers[::2]).route(EASY[0]).backend == "a"
    assert Router(probe, offers[:1]).route(EASY[0]).backend == "c"


def test_a_backend_without_a_head_is_an_error():
    with pytest.raises(ProberouteError, match=r"no head named 'medium'.*cheap, strong"):
        Router(planted(), [Offer("medium", CHEAP)])


@pytest.fixture(scope="module")
def starter():
    return Router(load_probe(STARTER_PROBE), [Offer("large", STRONG), Offer("mini", CHEAP)])


def test_the_starter_probe_routes_any_pair_and_calls_its_loss_an_estimate(starter):
    for easy in ("What is the capital of Portugal?", "What is 2+2?", "Hello"):
        assert starter.route(easy).backend == "mini"
    assert (
        starter.route("Prove that every Noetherian domain has a factorisation into irreducibles.").backend
        == "large"
    )
    assert "estimate, not a promise" in starter.summary


def test_a_long_system_prompt_does_not_push_a_hard_question_cheap(starter):
    question = {"role": "user", "content": "Find all primes p such that p^2 + 11 has exactly six divisors."}
    decision = starter.route([{"role": "system", "content": "Be precise. " * 20_000}, question])
    assert decision.backend == "large"


@pytest.mark.parametrize("prompt", [None, b"hi", ["hi"], {"role": "user", "content": "hi"}])
def test_what_is_neither_text_nor_messages_is_refused(prompt):
    with pytest.raises(ProberouteError, match="give a prompt as a string"):
        Router(planted(), OFFERS).route(prompt)


def test_a_budget_that_needs_no_saving_asks_for_no_more_labels():
    router = Router(planted(), OFFERS, policy=PolicyConfig(max_mean_cost_usd=1))
    summary = summarise(PolicyConfig(max_mean_cost_usd=1), replace(router.promise, saving=0), "strong", False)
    assert "labelled prompts" not in summary


@pytest.mark.parametrize(
    "policy", [{}, {"cost_weight": 50}, {"threshold": 0.7}, {"max_mean_cost_usd": 0.002}]
)
@pytest.mark.parametrize("folder", [STARTER_PROBE, EMBEDDED_PROBE], ids=["starter", "embedded"])
def test_tokens_that_the_evidence_never_had_give_no_push_to_go_cheap(folder, policy):
    probe = load_probe(folder)
    router = Router(probe, OFFERS, "strong", PolicyConfig(**policy))
    for row in range(40):
        prediction = probe.held_out.prediction.take([row])
        tested = router.names[router.decide(router.forecast(prediction))[0]]
        assert (
            router.plan(prediction, 50_000).backend
            == router.plan(prediction, 9, max_output_tokens=1).backend
            == tested
        )
        assert router.plan(prediction, 50_000, cached_tokens=[49_000, 0]).backend == tested
    longest = replace(prediction, text_tokens=np.array([probe.held_out.prediction.text_tokens.max()]))
    longer = replace(prediction, text_tokens=100 * longest.text_tokens)
    assert (router.forecast(longer).cost_usd == router.forecast(longest).cost_usd).all()


def test_a_warm_cache_stops_a_move_that_saves_nothing():
    router = Router(
        planted(), [Offer("cheap", Price(input=1, output=1)), OFFERS[1]], policy=PolicyConfig(threshold=0.7)
    )
    easy = router.probe.predict(EASY[:1])
    assert [router.plan(easy, 9000, cached_tokens=[0, warm]).backend for warm in (100, 8900)] == [
        "cheap",
        "strong",
    ]


def test_dearer_backends_with_the_same_head_change_no_promise():
    twins = [Offer(f"twin{n}", Price(input=0.1 + n / 100, output=0.5), "cheap") for n in range(50)]
    assert Router(planted(), [*twins, *OFFERS]).promise == Router(planted(), OFFERS).promise
