import os
import subprocess
import sys
from dataclasses import replace

import pytest

from proberoute import ProberouteError, Router
from proberoute.probes.conversation import estimate_tokens
from proberoute.probes.folder import load_probe
from proberoute.probes.shipped import STARTER_PROBE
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
