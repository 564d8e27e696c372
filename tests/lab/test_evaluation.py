import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from proberoute.lab.evaluation.lineup import Lineup
from proberoute.lab.evaluation.served import blind_routers
from proberoute.lab.report.text import as_json, as_verdict
from proberoute.learn.fitting.bootstrap import Figure
from proberoute.probes.errors import ConfigError, TableError
from proberoute.router.prices import Price
from tests.lab.evaluation_cases import PRICES, Case, half_easy, neutral_texts

IS_CHEAP = pl.col("model") == "cheap"
NOTHING = Figure(0, 0, 0)


@pytest.fixture(autouse=True)
def few_draws(monkeypatch):
    monkeypatch.setattr("proberoute.learn.fitting.bootstrap._MOST_DRAWS", 200)


def backend(evaluation, name):
    return next(each for each in evaluation.backends if each.name == name)


def noted(evaluation, words):
    return any(words in note for note in evaluation.notes)


def test_a_perfect_probe_saves_what_was_planted_and_beats_the_baselines(tmp_path):
    found = half_easy(tmp_path, task=["easy", "hard"] * 300).evaluate()
    assert (found.verdict.advice, found.reference, found.misroutes) == ("route", "strong", [])
    assert found.promise.saving.low < found.promise.saving.value == 0.45 < found.promise.saving.high
    assert found.promise.loss == NOTHING
    assert found.routers["blind_mix"].promise_is_better_by.value == pytest.approx(0.25)
    assert found.routers["tfidf"].utility_saves_more_by.low > 0.3
    assert (found.apgr_from, found.predictors["probe"].apgr.value) == ("cheap", 0.75)
    assert (backend(found, "cheap").auroc.value, backend(found, "strong").auroc) == (1, None)
    assert {task.name: task.routed.saving.value for task in found.tasks} == {"easy": 0.9, "hard": 0}
    assert "45.0%" in found.verdict.headline and "In hindsight" in as_verdict(found)


def test_a_probe_that_knows_nothing_is_not_worth_it(tmp_path):
    random = np.random.default_rng(0)
    scores = {"cheap": random.random(400) < 0.4, "strong": random.random(400) < 0.9}
    found = Case(
        tmp_path, neutral_texts(400), scores, {"cheap": random.random(400), "strong": 0.9}
    ).evaluate()
    assert (found.verdict.advice, found.verdict.model) == ("not_worth_it", "strong")
    assert found.routers["oracle"].hindsight_saving.value > 0.3


def test_it_says_when_the_best_model_is_also_the_cheapest(tmp_path):
    found = half_easy(tmp_path).evaluate(prices={"cheap": PRICES["strong"], "strong": PRICES["cheap"]})
    assert found.verdict.headline == "Routing is not worth it here: strong is already the cheapest model."


def test_it_says_when_another_model_clearly_beats_the_reference(tmp_path):
    case = half_easy(tmp_path)
    assert "strong is 50.0 points" in as_verdict(case.evaluate(reference="cheap"))
    assert "--reference" not in as_verdict(case.evaluate())


def test_the_starter_probe_stands_in_for_any_pair_and_promises_nothing(tmp_path):
    case = half_easy(tmp_path)
    card = case.probe.card.model_copy(update={"stands_for_any_pair": True})
    case.probe = replace(case.probe, card=card)
    names = {"cheap": "small", "strong": "large"}
    table = case.table.with_columns(pl.col("model").replace(names))
    found = case.evaluate(table, {names[name]: price for name, price in PRICES.items()})
    assert (found.reference, found.promise.saving.value) == ("large", 0.45) and noted(found, "only aims")


@pytest.mark.parametrize(("prompts", "is_shown"), [(600, True), (60, False)])
def test_one_cheaper_model_is_advised_only_once_the_data_show_it(tmp_path, prompts, is_shown):
    scores = dict.fromkeys(PRICES, np.arange(prompts) % 5 > 0)
    found = Case(tmp_path, neutral_texts(prompts), scores, dict.fromkeys(PRICES, 0.8)).evaluate()
    assert found.verdict.advice == ("use_one_model" if is_shown else "try_one_model")
    assert found.verdict.model == "cheap" and ("looks the best buy" in as_verdict(found)) != is_shown
    assert found.apgr_from is None and found.predictors["probe"].apgr is None


def test_a_broken_promise_is_the_headline_and_its_worst_misroutes_come_first(tmp_path):
    case = half_easy(tmp_path)
    worse = pl.when(IS_CHEAP & (pl.col("id") < 100)).then(pl.col("score") * pl.col("id") / 100)
    found = case.evaluate(case.table.with_columns(worse.otherwise("score").alias("score")))
    assert (found.verdict.advice, found.promise.loss.value) == ("over_the_limit", pytest.approx(25.5 / 600))
    assert [miss.id for miss in found.misroutes] == [str(number) for number in range(0, 40, 2)]


def test_no_prompt_is_routed_by_a_weight_that_its_own_label_chose(tmp_path):
    # One failure makes the served policy more careful, but not the policy that routes that prompt.
    easy = np.arange(400) % 2 == 0
    predicted, served, blind = {"cheap": np.where(easy, 0.95, 0.05), "strong": 0.99}, [], []
    for cheap in (easy, easy & (np.arange(400) > 0)):
        case = Case(tmp_path, neutral_texts(400), {"cheap": cheap, "strong": np.ones(400)}, predicted)
        lineup = Lineup(case.read(case.table), case.probe, PRICES, "strong", 0.0125)
        served.append(lineup.router.policy)
        blind.append(next(router.policy for rows, router in blind_routers(lineup) if rows[0]))
    assert served[0] != served[1]
    assert blind[0] == blind[1]


def test_unfamiliar_prompts_are_paid_for_and_pointed_out(tmp_path):
    case = half_easy(tmp_path)
    case.probe.held_out.familiar[:] = False
    found = case.evaluate()
    assert (found.promise.saving, found.unfamiliar_share.value) == (NOTHING, 1)
    assert "unlike those the probe learned from" in as_verdict(found)


def test_only_test_rows_are_reported_when_there_are_any(tmp_path):
    found = half_easy(tmp_path, split=["Test", "train", "train", "train"] * 150).evaluate()
    assert (found.prompts.scored, found.promise.saving.value) == (150, 0.9)
    assert found.prompts.baseline_training == found.prompts.probe_training


def test_baselines_with_less_data_than_the_probe_are_flagged_or_left_out(tmp_path):
    case = half_easy(tmp_path)
    assert noted(case.evaluate(case.table.filter(pl.col("id") < 200)), "learned from 200 prompts")
    tiny = case.evaluate(case.table.filter(pl.col("id") < 10))
    assert "tfidf" not in tiny.routers and noted(tiny, "too narrow to trust")


def test_a_missing_label_is_never_a_wrong_answer(tmp_path):
    case = half_easy(tmp_path)
    found = case.evaluate(case.table.filter(IS_CHEAP | (pl.col("id") >= 100)))
    assert (found.prompts.routed, found.promise.accuracy.value) == (500, 1)
    assert [each.labels for each in found.backends] == [500, 600]
    with pytest.raises(TableError, match="no prompt has a score for all"):
        case.evaluate(case.table.filter(IS_CHEAP ^ (pl.col("id") < 300)))


def test_only_models_in_both_the_table_and_the_probe_are_routed(tmp_path):
    random = np.random.default_rng(0)
    scores = {name: random.random(100) < 0.7 for name in ("absent", "cheap", "strong")}
    case = Case(
        tmp_path, neutral_texts(100), scores, dict.fromkeys(scores, 0.7) | {"cheap": scores["cheap"] * 1.0}
    )
    found = case.evaluate(case.table.with_columns(pl.col("model").replace("absent", "headless")))
    assert {each.name for each in found.backends} == set(PRICES) and noted(found, "headless")
    assert backend(found, "cheap").auroc.value == 1
    with pytest.raises(TableError, match="two or more of the probe's models"):
        case.evaluate(case.table.filter(IS_CHEAP))


def test_the_order_of_rows_changes_nothing(tmp_path):
    case = half_easy(tmp_path, prompts=200, task=["a", "b", "b", "a"] * 50)
    assert as_verdict(case.evaluate(case.table.reverse())) == as_verdict(case.evaluate())


@pytest.mark.parametrize(
    ("columns", "prices", "strong_usd", "note"),
    [
        ({}, PRICES, 0.002, None),
        ({"cost_usd": {"cheap": 0.0002, "strong": 0.008}}, PRICES, 0.002, "of strong does not match"),
        ({"cost_usd": {"cheap": 0.0002, "strong": 0.008}}, {}, 0.008, None),
        (
            {"cost_usd": {"cheap": 0.0002, "strong": 0.008}, "output_tokens": None},
            PRICES,
            0.008,
            "cannot follow",
        ),
        (
            {"input_tokens": {"cheap": 100, "strong": 300}, "output_tokens": None},
            PRICES,
            0.004,
            "probe's guess",
        ),
    ],
)
def test_the_bill_follows_given_prices_then_recorded_costs(tmp_path, columns, prices, strong_usd, note):
    found = half_easy(tmp_path, **columns).evaluate(prices=prices)
    assert backend(found, "strong").alone.cost_usd.value == pytest.approx(strong_usd)
    assert found.promise.cost_usd.value == pytest.approx((strong_usd + 0.0002) / 2)
    assert noted(found, note) if note else len(found.notes) == 1


def test_an_unknown_price_or_reference_or_a_wild_limit_is_an_error(tmp_path):
    case = half_easy(tmp_path, prompts=60)
    with pytest.raises(ConfigError, match="no price is known for strong; give --prices"):
        case.evaluate(prices={"cheap": PRICES["cheap"]})
    with pytest.raises(ConfigError, match="'other' is not one of"):
        case.evaluate(reference="other")
    with pytest.raises(ConfigError, match="from 0 to 1"):
        case.evaluate(max_quality_loss=float("nan"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(8))
def test_ragged_tables_give_strict_json_with_every_value_in_its_interval(tmp_path, seed):
    random = np.random.default_rng(seed)
    names = [f"model {number}" for number in range(28 if seed == 0 else random.integers(2, 5))]
    scores = {name: random.binomial(2, random.choice([0, 0.5, 1]), 60) / 2 for name in names}
    scores[names[0]] = np.where(np.arange(60) % 7 == 6, np.nan, random.random(60))
    texts = [f"prompt {number % 50}" for number in range(60)]
    tasks = random.choice(["a", "b", ""], 60, p=[0.9, 0.03, 0.07]).tolist()
    case = Case(tmp_path, texts, scores, {name: random.random(60) for name in names}, task=tasks)
    prices = {name: Price(input=0, output=random.integers(3)) for name in names}
    found = case.evaluate(case.table.filter(pl.col("id") < [60, 60, 3, 1][seed % 4]), prices)
    figures = []

    def collect(fields):
        figures.extend([fields] * ("low" in fields))
        return fields

    json.loads(as_json(found), object_hook=collect, parse_constant=pytest.fail)
    assert figures and all(each["low"] <= each["value"] <= each["high"] for each in figures)
