"""`evaluate` on verify-and-escalate, where only the answer shows whether the cheap model is right."""

from dataclasses import replace

import numpy as np
import pytest

from proberoute.lab.evaluation.evaluation import evaluate_probe
from proberoute.lab.report.page import write_report
from proberoute.lab.report.text import as_verdict
from proberoute.lab.tables import read_results
from proberoute.probes.answers.heads import AnswerHeads
from tests.lab.evaluation_cases import PRICES, Case, neutral_texts


def test_a_check_that_reads_the_answer_saves_what_the_prompt_cannot(tmp_path):
    right = np.arange(400) % 5 < 3
    scores, predicted = {"cheap": right, "strong": np.ones(400)}, {"cheap": 0.6, "strong": 0.99}
    case = Case(tmp_path, neutral_texts(400), scores, predicted, response="An answer.")
    score = case.probe.held_out.score * [1, np.nan]
    bias, nothing = np.array([[0, 0], [np.nan] * 2]), np.zeros(1)
    heads = AnswerHeads(nothing, bias, score, 0.01 + 0.98 * score, nothing)
    case.table.write_parquet(case.path)
    results = read_results(case.path, responses=True)
    evaluation = evaluate_probe(results, replace(case.probe, answer_heads=heads), PRICES, None, 0.03)

    whole, streamed = evaluation.verify.whole, evaluation.verify.streamed
    assert (whole.checked_share.value, whole.escalated_share.value, whole.promise.loss.value) == (1, 0.4, 0)
    assert whole.promise.saving.value == pytest.approx(1 - 0.1 - 0.4)  # every draft is paid for
    assert evaluation.verify.prompt_alone == evaluation.promise and whole.saves_more_by.low > 0.4
    assert streamed.promise == whole.promise
    [cheap] = whole.models
    assert (cheap.auroc.value, cheap.auroc_over_prompt_alone.value) == (1, 0.5)
    assert "With `verify: true` it saves 50.0%" in as_verdict(evaluation)
    write_report(evaluation, "results", tmp_path / "report.html")
    assert "Plans of several calls" in (tmp_path / "report.html").read_text()
