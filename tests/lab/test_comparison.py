"""A new probe against the serving one, on tables whose truth is known."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from proberoute.lab.evaluation.comparison import compare_probes
from proberoute.lab.evaluation.lineup import Lineup
from proberoute.lab.evaluation.served import as_served
from proberoute.lab.report.page import write_report
from proberoute.lab.report.text import as_json, as_verdict
from proberoute.probes.errors import TableError
from proberoute.router.policies import PolicyConfig
from proberoute.router.prices import Price
from proberoute.router.router import Offer, Router
from tests.lab.evaluation_cases import PRICES, Case, half_easy, neutral_texts

PROMPTS = 600
ROWS = np.arange(PROMPTS)
EASY = ROWS % 2 == 0


def believing(folder, easy, prompts=PROMPTS, **columns):
    """A probe whose training table said that the cheap model gets just these prompts."""
    scores = {"cheap": easy, "strong": np.ones(prompts)}
    predicted = {"cheap": np.where(easy, 0.95, 0.05), "strong": 0.99}
    return Case(folder, neutral_texts(prompts), scores, predicted, **columns)


def compare(truth, new, serving, prices=PRICES, table=None, limit=0.01):
    """Without the rest of an evaluation, which takes most of its time."""
    results = truth.read(truth.table if table is None else table)
    ours, theirs = (Lineup(results, probe, prices, "strong", limit) for probe in (new, serving))
    return compare_probes(ours, as_served(ours).delivered, theirs)


def test_a_probe_that_finds_more_easy_prompts_is_promoted_and_the_reverse_is_kept(tmp_path):
    sharp, timid = half_easy(tmp_path), believing(tmp_path, ROWS % 4 == 0)
    evaluation = sharp.evaluate(serving=timid.probe)
    found = evaluation.comparison
    assert found.verdict.advice == "promote"
    assert found.new.promise == evaluation.promise
    gain = found.new_is_better_by.saving
    assert gain.value == pytest.approx(found.new.promise.saving.value - found.serving.promise.saving.value)
    assert gain.low < 0.225 < gain.high and found.rerouted_share.value == pytest.approx(0.25)
    assert found.new_is_better_by.mean_auroc.value == pytest.approx(0.25)
    assert compare(sharp, timid.probe, sharp.probe).verdict.advice == "keep"

    assert as_verdict(evaluation).startswith("Promote the new probe")
    assert json.loads(as_json(evaluation))["comparison"]["new_is_better_by"]["saving"]["low"] == gain.low
    write_report(evaluation, "results", tmp_path / "report.html")
    assert found.verdict.headline in (tmp_path / "report.html").read_text()


def test_differences_are_paired(tmp_path):
    sharp = half_easy(tmp_path)
    same = compare(sharp, sharp.probe, sharp.probe)
    assert same.verdict.advice == "no_clear_difference"
    assert vars(same.new_is_better_by.saving) == {"value": 0, "low": 0, "high": 0}
    near = compare(sharp, sharp.probe, believing(tmp_path, EASY & (ROWS > 20)).probe)
    assert near.new.promise.saving.low < near.serving.promise.saving.high  # unpaired, these would tie
    assert near.verdict.advice == "promote"


def test_the_limit_outranks_the_saving(tmp_path):
    sharp, stale = half_easy(tmp_path), believing(tmp_path, ROWS % 4 != 3)
    found = compare(sharp, sharp.probe, stale.probe)
    assert (found.verdict.advice, found.new_is_better_by.saving.high < 0) == ("promote", True)
    assert found.new_is_better_by.accuracy.value == pytest.approx(0.25)
    assert compare(sharp, stale.probe, sharp.probe).verdict.advice == "keep"
    assert compare(sharp, stale.probe, stale.probe).verdict.advice == "neither"


def test_neither_probe_is_judged_by_a_weight_that_saw_the_prompt(tmp_path):
    random = np.random.default_rng(0)
    chance = random.uniform(0.6, 1, PROMPTS)
    scores = {"cheap": random.random(PROMPTS) < chance, "strong": np.ones(PROMPTS)}
    case = Case(tmp_path, neutral_texts(PROMPTS), scores, {"cheap": chance, "strong": 0.99})
    found = compare(case, case.probe, case.probe, limit=0.05)
    assert found.serving.trained_on == found.new.trained_on == PROMPTS
    assert found.serving.promise == found.new.promise
    served = Router(
        case.probe,
        list(map(Offer, *zip(*PRICES.items(), strict=True))),
        None,
        PolicyConfig(max_quality_loss=0.05),
    )
    assert abs(found.serving.promise.saving.value - served.promise.saving) > 0.002


def test_a_new_probe_may_add_a_model(tmp_path):
    scores = {"cheap": EASY, "middle": ROWS % 4 != 3, "strong": np.ones(PROMPTS)}
    predicted = {name: np.where(score, 0.98, 0.05) for name, score in scores.items()}
    three = Case(tmp_path, neutral_texts(PROMPTS), scores, predicted)
    prices = PRICES | {"middle": Price(input=2, output=2)}
    found = compare(three, three.probe, half_easy(tmp_path).probe, prices)
    assert found.new_is_better_by.saving.value == pytest.approx(0.2, abs=0.01)
    assert "Only the new probe routes to middle." in found.notes
    with pytest.raises(TableError, match="no head for the reference, middle"):
        three.evaluate(prices=prices, reference="middle", serving=half_easy(tmp_path).probe)


def test_with_no_lengths_both_probes_pay_the_same_bill(tmp_path):
    case = half_easy(tmp_path, output_tokens=None)
    lengths = case.probe.held_out.output_tokens * [0.1, 1]  # it only claims that cheap answers are short
    hopeful = replace(case.probe, held_out=replace(case.probe.held_out, output_tokens=lengths))
    assert compare(case, case.probe, hopeful).new_is_better_by.saving.value == 0


def test_a_few_prompts_promote_nothing_and_scored_traffic_does_not_count(tmp_path):
    sharp = half_easy(tmp_path)
    table = sharp.table.with_columns(split=pl.when(pl.col("id") >= 80).then(pl.lit("biased")))
    found = compare(sharp, sharp.probe, believing(tmp_path, ROWS % 8 == 0).probe, table=table)
    assert (found.prompts, found.verdict.advice) == (80, "no_clear_difference")
