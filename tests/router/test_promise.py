from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.promise_simulation import WORLDS, draw, simulate
from proberoute.probes.errors import ConfigError
from proberoute.router.policies import PolicyConfig, UtilityPolicy, decide
from proberoute.router.promise import is_within, keep_budget, keep_quality
from proberoute.router.summary import summarise


def evidence(prompts, world="good predictions", seed=0):
    return draw(WORLDS[world], prompts, np.random.default_rng(seed))[0]


@pytest.mark.parametrize("prompts", [30, 100, 300, 1000, 10_000])
@pytest.mark.parametrize("limit", [0.005, 0.01, 0.05])
@pytest.mark.parametrize("gain_rate", [0, 0.01, 0.1])
def test_a_loss_at_the_limit_passes_at_most_one_time_in_twenty(prompts, limit, gain_rate):
    """Exactly, by summing over every count of prompts lost and gained."""
    loss_rate = gain_rate + limit
    likely = (
        np.arange(*np.add(binom.interval(1 - 1e-9, prompts, rate), (0, 1))) for rate in (loss_rate, gain_rate)
    )
    lost, gained = np.ix_(*likely)
    others = np.maximum(prompts - lost, 0)
    chances = binom.pmf(lost, prompts, loss_rate) * binom.pmf(gained, others, gain_rate / (1 - loss_rate))
    passes = is_within(limit, (lost - gained) / prompts, (lost + gained) / prompts, prompts)
    assert chances.sum() == pytest.approx(1)
    assert chances[passes].sum() <= 0.05


@pytest.mark.parametrize("world", ["good predictions", "predictions that flatter the cheap backend"])
def test_the_promise_holds_and_still_saves(world):
    broken, saving = simulate(WORLDS[world], prompts=1000, runs=80, max_loss=0.03)
    assert broken <= binom.ppf(0.99, 80, 0.05)
    assert saving > 0.15


def test_too_little_data_saves_less_and_asks_for_more():
    promises = [keep_quality(evidence(100, seed=seed), 0.01, np.inf) for seed in range(10)]
    assert 0.02 < np.median([promise.saving for promise in promises]) < 0.15
    assert np.median([promise.more_prompts for promise in promises]) >= 200
    assert all(
        "labelled prompts" in summarise(PolicyConfig(), promise, "strong", False) for promise in promises
    )


def test_the_lot_routes_its_share_of_prompts_and_always_the_same_ones():
    policy, new = keep_quality(evidence(200), 0.01, np.inf).policy, evidence(50_000, seed=1).forecast
    whole, shared = (decide(each, new) != new.reference for each in (replace(policy, share=1), policy))
    assert shared[whole].mean() == pytest.approx(policy.share, abs=0.02)
    assert not shared[~whole].any()
    assert (shared == (decide(policy, new) != new.reference)).all()


def test_the_lot_routes_its_share_though_every_prompt_has_the_same_chances():
    forecast = evidence(5000).forecast
    flat = replace(forecast, p_success=np.full_like(forecast.p_success, 0.995))
    assert (decide(UtilityPolicy(10, share=0.4), flat) == 0).mean() == pytest.approx(0.4, abs=0.03)


def test_a_looser_limit_saves_more():
    savings = [keep_quality(evidence(3000), limit, np.inf).saving for limit in (0, 0.01, 0.05, 1)]
    assert savings == sorted(set(savings))
    assert savings[-1] == pytest.approx(0.9)


def test_unfamiliar_prompts_count_as_sent_to_the_reference():
    given = evidence(3000)
    half = replace(given, forecast=replace(given.forecast, familiar=np.arange(3000) % 2 == 0))
    assert keep_quality(half, 1, np.inf).saving == pytest.approx(0.45, abs=0.02)


def test_a_budget_is_kept_on_new_prompts_and_mostly_spent():
    policy, new = keep_budget(evidence(3000), 0.005).policy, evidence(50_000, seed=1)
    assert 0.0045 < new.cost_usd[np.arange(50_000), decide(policy, new.forecast)].mean() <= 0.005


def test_a_budget_below_the_cheapest_backend_is_an_error():
    with pytest.raises(ConfigError, match="cheapest routing"):
        keep_budget(evidence(500), 0.0001)


@pytest.mark.parametrize("limit", [0.01, 0.03, 0.1])
def test_the_reported_loss_and_saving_are_those_of_the_policy_that_is_served(limit):
    given = evidence(3000, "five backends")
    given = replace(given, forecast=replace(given.forecast, familiar=np.arange(3000) % 9 > 0))
    promise = keep_quality(given, limit, 0.02)
    score, cost_usd = given.under(replace(promise.policy, share=1))
    whole = np.mean(given.score[:, -1] - score), 1 - cost_usd.mean() / given.cost_usd[:, -1].mean()
    assert (promise.loss, promise.saving) == pytest.approx(promise.policy.share * np.array(whole))
