import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from proberoute.router.policies import REFERENCE_ONLY, CascadePolicy, Forecast, UtilityPolicy, decide


def forecast(p_success, cost_usd, eligible=True, familiar=True, reference=-1):
    p_success, cost_usd = np.atleast_2d(p_success), np.atleast_2d(cost_usd)
    return Forecast(
        p_success=p_success,
        output_tokens=np.ones_like(p_success),
        cost_usd=cost_usd,
        eligible=np.broadcast_to(eligible, p_success.shape),
        familiar=np.broadcast_to(familiar, len(p_success)),
        reference=reference % p_success.shape[1],
    )


def random_forecast(seed, backends):
    random = np.random.default_rng(seed)
    eligible = random.random((40, backends)) < 0.6
    eligible[np.arange(40), random.integers(backends, size=40)] = True
    return forecast(*random.random((2, 40, backends)), eligible, random.random(40) < 0.8)


THREE = forecast([0.5, 0.8, 0.9], [0.001, 0.01, 0.1])


def test_a_higher_weight_steps_down_to_cheaper_backends():
    assert [decide(UtilityPolicy(weight), THREE)[0] for weight in (0, 2, 40)] == [2, 1, 0]


def test_the_cascade_takes_the_cheapest_that_clears_it_or_else_the_reference():
    assert [decide(CascadePolicy(threshold), THREE)[0] for threshold in (0.5, 0.7, 0.95)] == [0, 1, 2]


def test_an_unfamiliar_prompt_goes_to_the_reference_or_the_likeliest_that_can_serve_it():
    odd = forecast([[0.5, 0.8, 0.1]] * 2, [[0, 1, 2]] * 2, [[True] * 3, [True, True, False]], familiar=False)
    assert decide(UtilityPolicy(1e9), odd).tolist() == [2, 1]


def test_the_cost_cap_keeps_a_long_hard_request_on_the_reference():
    long = forecast([0.2, 0.9], [0.01, 1.0])
    assert decide(UtilityPolicy(10), long)[0] == 0
    assert decide(UtilityPolicy(10, cost_cap_usd=0.01), long)[0] == 1


@given(st.integers(0, 999), st.integers(1, 20), st.floats(0, 1))
def test_no_policy_picks_a_backend_that_cannot_serve_the_request(seed, backends, dial):
    given = random_forecast(seed, backends)
    for policy in (UtilityPolicy(dial * 5), CascadePolicy(dial), REFERENCE_ONLY):
        assert given.eligible[np.arange(40), decide(policy, given)].all()


@given(st.integers(0, 999), st.integers(1, 20), st.floats(0, 5), st.floats(0, 5))
def test_a_higher_weight_never_picks_a_dearer_backend(seed, backends, weight, more):
    given = random_forecast(seed, backends)
    low, high = (
        given.cost_usd[np.arange(40), decide(UtilityPolicy(w), given)] for w in (weight, weight + more)
    )
    assert (high <= low).all()
