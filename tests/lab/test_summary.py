"""What a report opens with: one verdict, and one saving in dollars."""

import re
from dataclasses import replace

import numpy as np
import pytest

from proberoute.lab.evaluation.evaluation import evaluate_probe
from proberoute.lab.report.page import write_report
from proberoute.lab.report.text import as_verdict
from proberoute.lab.tables import read_results
from proberoute.probes.answers.checks import Checks
from proberoute.probes.answers.heads import AnswerHeads
from proberoute.router.prices import Price
from tests.lab.evaluation_cases import PRICES, Case, half_easy, neutral_texts
from tests.lab.test_comparison import ROWS, believing


def test_the_saving_is_in_dollars_at_the_given_volume_and_the_clients_add_up_to_it(tmp_path):
    case = half_easy(tmp_path, client=np.where(ROWS % 2 == 0, "faq-bot", "lawyers"))
    found = case.evaluate(monthly_requests=1_000_000)
    summary = found.summary
    assert (summary.choice, summary.reference_usd) == ("this_probe", pytest.approx(2000))
    assert summary.saving_usd.value == pytest.approx(900)
    saved = {
        each.name: summary.reference_usd * each.bill_share * each.routed.saving.value
        for each in found.clients
    }
    assert saved == pytest.approx({"faq-bot": 900, "lawyers": 0})
    assert "would save $900 " in as_verdict(found)


def test_a_better_probe_is_not_promoted_where_routing_is_not_worth_it(tmp_path):
    slight, useless = believing(tmp_path, ROWS % 25 == 0), believing(tmp_path, ROWS % 600 == 0)
    found = slight.evaluate(serving=useless.probe)
    assert (found.comparison.verdict.advice, found.verdict.advice) == ("promote", "not_worth_it")
    write_report(found, "results", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert re.findall("<h1>(.*?):", page) == ["Routing is not worth it here"]
    assert "Promote" not in page + as_verdict(found)
    assert "a looser <code>--max-quality-loss</code>" in page


def test_where_the_serving_probe_is_to_stay_the_saving_is_its_own(tmp_path):
    sharp = half_easy(tmp_path)
    serving, sharp.probe = sharp.probe, believing(tmp_path, ROWS % 50 == 0).probe
    found = sharp.evaluate(serving=serving)
    assert (found.verdict.advice, found.summary.choice) == ("not_worth_it", "serving_probe")
    assert found.summary.outcome.saving.value == pytest.approx(0.45)
    assert as_verdict(found).startswith("Keep the serving probe") and "not worth" not in as_verdict(found)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_cached_tokens_are_priced_as_cached_and_only_once(tmp_path, is_recorded):
    inputs = 4000 + ROWS
    strong_usd = ((inputs - 3900) * 10 + 3900 * 1 + 100 * 10) / 1e6
    recorded = {"cost_usd": {"cheap": strong_usd / 10, "strong": strong_usd}} if is_recorded else {}
    case = half_easy(tmp_path, input_tokens=inputs, cached_tokens=3900, **recorded)
    prices = {
        name: Price(input=rate, output=rate, cached_input=rate / 10)
        for name, rate in (("cheap", 1), ("strong", 10))
    }
    found = case.evaluate(prices={} if is_recorded else prices, monthly_requests=1)
    assert found.summary.reference_usd == pytest.approx(strong_usd.mean())
    assert found.backends[0].price["input"] == pytest.approx(10)


def test_with_plans_the_tasks_and_the_comparison_give_the_headlines_saving(tmp_path):
    scores, predicted = (
        {"cheap": np.arange(400) % 5 < 3, "strong": np.ones(400)},
        {"cheap": 0.6, "strong": 0.99},
    )
    case = Case(tmp_path, neutral_texts(400), scores, predicted, response="An answer.", task="all")
    score, nothing = case.probe.held_out.score * [1, np.nan], np.zeros(1)
    heads = AnswerHeads(nothing, np.array([[0, 0], [np.nan] * 2]), score, 0.01 + 0.98 * score, nothing)
    checking = replace(case.probe, answer_heads=heads, checks=Checks.of_answer_heads(heads))
    case.table.write_parquet(case.path)
    found = evaluate_probe(read_results(case.path, responses=True), checking, PRICES, None, 0.03, case.probe)
    savings = [found.summary.outcome, found.tasks[0].routed, found.comparison.new.promise]
    assert [each.saving.value for each in savings] == pytest.approx([0.5] * 3)
    assert found.summary.headline.startswith("Promote") and found.verify.prompt_alone.saving.value < 0.1
