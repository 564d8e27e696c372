"""From a table to the plans that are served. Predictions are given, so no encoder runs."""

import json
import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from benchmarks.plan_simulation import WORLDS, draw, simulate
from proberoute.lab.evaluation.evaluation import evaluate_probe
from proberoute.lab.predict import check_unseen
from proberoute.lab.report.text import as_verdict
from proberoute.lab.tables import read_results
from proberoute.lab.train import training_examples
from proberoute.learn import checks
from proberoute.learn.progress import quiet
from proberoute.probes.prediction import Prediction
from proberoute.router.config import parse_config
from proberoute.router.plan import Draft, Move, Step
from proberoute.router.plans.replay import PlanEvidence, replay
from proberoute.router.plans.search import MenuSearch
from proberoute.router.policies import PolicyConfig
from proberoute.router.prices import Price
from proberoute.router.promise import Z_95, Evidence
from proberoute.router.router import Offer, Router
from proberoute.router.routes import LoadedRoute
from tests.lab.evaluation_cases import Case, table_of

PRICES = {"a": Price(input=1, output=1), "b": Price(input=1, output=1), "strong": Price(input=40, output=40)}
OFFERS = [Offer(*each) for each in PRICES.items()]
PREDICTED = {"a": 0.68, "b": 0.68, "strong": 0.87}
LETTERS = str.maketrans("0123456789", "qrstuvwxyz")  # a number in a prompt would be a sign of its own
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "pick", "parameters": SCHEMA}}]}


def said(number):
    return f"The answer is {number}."


def called(number):
    return json.dumps({"name": "pick", "arguments": {"n": number}})


def columns(prompts, seed, write=said, runaways=0.1):
    """Only agreement shows that a draft is right. Where the reference runs away, every model fails."""
    random = np.random.default_rng(seed)
    runs_away = random.random(prompts) < runaways
    scores = {
        name: ~runs_away & (random.random(prompts) < (0.97 if name == "strong" else 0.75)) for name in PRICES
    }
    truth = random.integers(100, 999, prompts)
    claims = {
        name: np.where(right, truth, random.integers(100, 999, prompts)) for name, right in scores.items()
    }
    tokens = {"a": 100, "b": 100, "strong": np.where(runs_away, 9000, random.integers(80, 120, prompts))}
    responses = {name: list(map(write, each.tolist())) for name, each in claims.items()}
    texts = [f"Question {'ab'[seed]}{number:04}".translate(LETTERS) for number in range(prompts)]
    return texts, scores, {"response": responses, "output_tokens": tokens}


def read(folder, table):
    table.write_parquet(folder / "answers.parquet")
    return read_results(folder / "answers.parquet", responses=True)


def trained(folder, change=lambda table: table, prompts=350, **world):
    texts, scores, rest = columns(prompts, 0, **world)
    case = Case(folder, texts, scores, PREDICTED, **rest)
    results = read(folder, change(case.table))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checks, "_MOST_ENCODED", 0)
        return checks.with_checks(case.probe, training_examples(results), {}, False, quiet), results


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("plans"), prompts=700)


@pytest.fixture(scope="module")
def router(learned):
    return Router(learned[0], OFFERS, policy=PolicyConfig(max_quality_loss=0.02))


def prediction(prompts=1):
    p_success = np.tile(list(PREDICTED.values()), (prompts, 1))
    return Prediction(p_success, np.full((prompts, 3), 100.0), np.ones(prompts, bool), np.full(prompts, 7.0))


def follow(router, plan, answers, params=None, **draft):
    """As the gateway does. `answers` has each backend's text and tokens.

    Gives the steps asked, and the one delivered.
    """
    move, drafts, asked = Move(0, delivers=False), [], []
    while not move.delivers:
        step = plan.steps[move.step]
        asked.append(step)
        text, tokens = answers[step.backend]
        hit_cap = tokens > (step.max_output_tokens or np.inf)
        if not (step.check or hit_cap):
            break
        billed = step.max_output_tokens if hit_cap else tokens
        drafts.append(
            Draft(
                move.step, "Question", params or {}, "" if hit_cap else text, billed, hit_cap=hit_cap, **draft
            )
        )
        move = router.next_move(plan, drafts)
    return asked, plan.steps[move.step]


def answers(a, b, strong_tokens=100):
    return {"a": (a, 100), "b": (b, 100), "strong": (said(1), strong_tokens)}


def test_drafts_that_agree_are_delivered_and_others_go_to_the_reference(router):
    assert router.plans.promise.saving > 0.6 > 0.1 > router.promise.saving
    router = Router(router.probe, OFFERS, policy=PolicyConfig(cost_weight=10))
    plan = router.plan(prediction(), 7)
    asked, delivered = follow(router, plan, answers(said(123), said(123)))
    assert {step.backend for step in asked} == {"a", "b"} and delivered.check
    assert follow(router, plan, answers(said(123), said(456)))[1].backend == "strong"


def test_a_runaway_is_cut_at_the_cap_and_never_delivered(router):
    asked, delivered = follow(router, router.plan(prediction(), 7), answers(said(1), said(2), 50_000))
    assert (asked[-1].backend, delivered.check) == ("strong", "whole") and asked[-1].max_output_tokens < 1000


def test_a_draft_that_loops_is_cut_though_none_did_in_training(router):
    looping = {"a": (said(1), 50_000), "b": (said(1), 50_000), "strong": (said(1), 100)}
    asked, delivered = follow(router, router.plan(prediction(), 7), looping)
    assert asked[0].check and asked[0].max_output_tokens == 1024 and delivered.backend == "strong"


def test_few_prompts_prove_single_calls_unless_plans_are_asked_for(learned):
    few = learned[0].resting_on(np.arange(700) < 100)
    assert not Router(few, OFFERS).plans and Router(few, OFFERS, verify=True).plans


def test_routes_that_differ_only_in_their_limit_share_the_fits_and_get_the_same_plans(router):
    backends = [
        {"name": name, "base_url": "http://127.0.0.1:1/v1", "model": name, "price": price}
        for name, price in PRICES.items()
    ]
    config = parse_config(
        {"backends": backends, "routes": {"loose": {"policy": {"max_quality_loss": 0.02}}}}, ""
    )
    routes = {name: LoadedRoute(config.of_route(name), router.probe) for name in config.route_names}
    strict, loose = (each.plans for each in Router.of_routes(routes).values())
    assert loose.policy.regressions is strict.policy.regressions
    assert strict.promise.saving != loose.promise.saving == router.plans.promise.saving


def test_a_cap_is_learned_from_tokens_alone(tmp_path):
    probe, _ = trained(tmp_path, lambda table: table.drop("response"))
    capped, stand_in = Router(probe, OFFERS).plan(prediction(), 7).steps
    assert (
        capped.backend == "strong" != stand_in.backend and capped.max_output_tokens and not stand_in.is_held
    )


@pytest.mark.parametrize("has_bill", [False, True])
def test_tokens_that_may_have_been_counted_from_the_text_allow_no_cap(tmp_path, has_bill):
    def change(table):
        padded = table.with_columns(response=pl.lit("word").repeat_by("output_tokens").list.join(""))
        return padded.with_columns(cost_usd=0.01) if has_bill else padded

    assert trained(tmp_path, change, prompts=40)[0].checks.can_cap[2] == has_bill


def test_a_cap_that_the_client_undercuts_is_dropped_and_nothing_else_changes(router):
    plan = router.plan(prediction(), 7, max_output_tokens=50)
    drafts = [replace(step, max_output_tokens=None) for step in router.plan(prediction(), 7).steps[:2]]
    assert plan.steps == (*drafts, Step("strong"))
    assert follow(router, plan, answers(said(1), said(2)))[1] == Step("strong")


def test_replay_and_the_live_moves_agree_on_new_prompts(router, tmp_path):
    texts, scores, rest = columns(60, seed=1)
    results = read(tmp_path, table_of(texts, scores, **rest))
    forecast, menu = router.forecast(prediction(60)), router.plans.menu
    seen = check_unseen(router, results, forecast.p_success, menu.drafters)
    evidence = Evidence(forecast, results.score, router.cost_usd(results.input_tokens, results.output_tokens))
    run = replay(
        router.plans.policy, PlanEvidence.of(evidence, seen, router.heads, router.prices, menu.drafters)
    )
    plan = router.plan(prediction(), 7)
    for row in range(60):
        given = dict(
            zip(
                PRICES, zip(results.responses.text[row], results.output_tokens[row], strict=True), strict=True
            )
        )
        asked, delivered = follow(router, plan, given)
        billed = [
            (step.backend, min(given[step.backend][1], step.max_output_tokens or np.inf)) for step in asked
        ]
        assert run.cost_usd[row] == pytest.approx(
            sum(PRICES[name].text_usd(100, tokens) for name, tokens in billed)
        )
        assert plan.steps[run.delivered[row]] == delivered
    assert len(set(run.delivered)) > 1


def test_a_draft_that_is_cut_off_or_empty_sends_the_request_to_the_reference_with_no_cap(router):
    plan = router.plan(prediction(), 7)
    for text, draft in ((said(1), {"cut_off": True}), ("<think>Hm", {})):
        assert follow(router, plan, answers(text, text), **draft)[0][1:] == [Step("strong")]


def test_an_answer_that_the_table_marks_as_cut_off_is_replayed_as_a_failure(tmp_path):
    cut = pl.when((pl.col("model") != "strong") & (pl.col("id") % 2 == 0)).then(pl.lit("length"))
    probe, _ = trained(tmp_path, lambda table: table.with_columns(finish_reason=cut), runaways=0)
    steps = Router(probe, OFFERS, policy=PolicyConfig(cost_weight=100), verify=True).plans.steps
    assert sum(step.delivered_share for step in steps if step.role in ("draft", "second opinion")) <= 0.5


def test_log_probabilities_are_used_where_the_table_has_them_and_are_then_needed(tmp_path):
    probe, _ = trained(
        tmp_path, lambda table: table.with_columns(mean_logprob=pl.col("score") - 1.1), runaways=0
    )
    router = Router(probe, OFFERS, policy=PolicyConfig(max_quality_loss=0.02))
    plan, given = router.plan(prediction(), 7), answers(said(1), said(2))
    kept = [
        follow(router, plan, given, mean_logprob=each)[1].backend != "strong" for each in (-0.1, -1.1, None)
    ]
    assert kept == [True, False, False]


def test_tool_calls_are_drafted_and_a_broken_one_is_never_delivered(tmp_path):
    with_tools = pl.lit(json.dumps(TOOLS))
    probe, _ = trained(
        tmp_path, lambda table: table.with_columns(params=with_tools), write=called, runaways=0
    )
    router = Router(probe, OFFERS, policy=PolicyConfig(max_quality_loss=0.02))
    plan = router.plan(prediction(), 7, has_tools=True)
    assert follow(router, plan, answers(called(555), called(555)), TOOLS)[1].check
    for bad in (called("five"), called(5).replace("pick", "drop"), called(5).replace('"n"', '"m"')):
        assert follow(router, plan, answers(bad, bad), TOOLS)[1].backend == "strong"


def test_what_plans_were_not_tested_on_is_one_call(router, learned):
    unfamiliar = replace(prediction(), familiar=np.array([False]))
    plans = [
        router.plan(prediction(), 7, one_call=True),
        router.plan(prediction(), 7, has_tools=True),
        router.plan(prediction(), 7, eligible=[True, False, True]),
        router.plan(unfamiliar, 7),
        Router(learned[0], OFFERS, verify=False).plan(prediction(), 7),
        Router(learned[0], OFFERS, policy=PolicyConfig(threshold=0.8)).plan(prediction(), 7),
    ]
    assert {plan.steps for plan in plans} == {(Step("strong"),)}


def test_a_short_wait_leaves_no_time_for_drafts(learned):
    assert not Router(learned[0], OFFERS, max_wait_s=0.5).plans.menu.drafters


def test_a_router_with_plans_can_be_sent_to_a_worker(router):
    copy = pickle.loads(pickle.dumps(router))
    assert copy.plan(prediction(), 7, loss_limit=0.01) == router.plan(prediction(), 7, loss_limit=0.01)


def test_evaluate_and_its_comparison_report_what_plans_would_serve(learned):
    probe, results = learned
    found = evaluate_probe(results, probe, PRICES, None, 0.02, serving=replace(probe, checks=None))
    assert found.promise == found.verify.whole.promise and found.promise.saving.value > 0.7
    assert found.comparison.new.promise.saving.value == pytest.approx(found.promise.saving.value)
    assert found.comparison.verdict.advice == "promote"
    assert {step.role for step in found.verify.steps} >= {"draft", "second opinion", "capped"}
    assert "s to the mean request" in as_verdict(found)


def test_a_choice_among_near_ties_makes_the_test_stricter():
    def z(name):
        world = WORLDS[name]
        recorded = draw(world, 600, np.random.default_rng(0))[0]
        return MenuSearch(recorded, list(range(world.drafters)), [], 30).best_menu(0.01)[1]

    assert z("five equal drafters, useless checks") > 1.9 > Z_95 == z("one drafter, a good check")


def test_the_promise_holds_for_plans_that_save():
    losses, savings = simulate(WORLDS["one drafter, a good check"], prompts=500, runs=10)
    assert (losses > 0.01).sum() <= 2 and savings.mean() > 0.4
