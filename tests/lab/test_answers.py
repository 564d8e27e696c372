import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from proberoute.lab.predict import prediction_table
from proberoute.lab.tables import read_prompts_and_responses, read_results
from proberoute.lab.train import train_on_table, training_examples
from proberoute.learn.answers import graded_answers
from proberoute.learn.fitting.answers import fit_answer_head
from proberoute.probes.answers.descriptor import POOLINGS, Answer, describe, lay_out
from proberoute.probes.answers.workings import FACTS, facts
from proberoute.probes.errors import ProbeError, TableError
from proberoute.probes.folder import load_probe, save_probe
from proberoute.probes.heads import sigmoid
from tests.probes.planted_answers import SURE, TOSS_UP, UNSURE, planted_with_answers


@pytest.mark.parametrize(
    ("text", "is_wrong"),
    [
        ("So 3 + 4 * 2 = 11 apples.", False),
        ("So 3 + 4 * 2 = 14 apples.", True),
        ("$1,200 / 3 = $400.", False),
        ("10 / 3 = 3.33", False),
        ("<<5*6=35>>35", True),
        ("4 x 5 = 20", False),
        ("2 - 5 = -3", False),
        ("5 / 0 = 1", True),
        ("(1 + 2) * 3 + 1 = 10", False),
        ("20% * 50 + 1 = 11", False),
        ("2 + 3 = 4 + 1", False),
        ("x - 2 + 1 = 7", False),
    ],
)
def test_only_a_sum_that_is_surely_wrong_counts(text, is_wrong):
    assert facts("", text, None)[FACTS.index("a sum is wrong")] == is_wrong


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(st.text("0123456789+-*/=.,$ x()%é", max_size=80))
def test_any_answer_has_a_finite_descriptor(text):
    assert np.isfinite(describe(planted_with_answers().encoder, [Answer(text[::-1], text)])).all()


def test_the_descriptor_has_one_size_and_reads_a_bounded_part():
    encoder = planted_with_answers().encoder
    answers = [Answer("Hi", ""), Answer("Why? " * 10**5, "Because 1 + 1 = 2 \ud800 " * 10**5)]
    assert describe(encoder, answers).shape == (2, len(POOLINGS) * 576 + len(FACTS))
    assert len(lay_out(encoder, answers[1]).ids) == encoder.spec.max_tokens


def test_the_exact_tokens_are_those_of_the_final_answer():
    encoder = planted_with_answers().encoder
    layout = lay_out(encoder, Answer("How many are 40 and 2?", "40 + 2 = 42. The answer is 42. Any more?"))
    exact = layout.pools[POOLINGS.index("exact")]
    assert [layout.ids[at] for at in exact] == encoder.tokenizer.encode("42") and exact[0] > len(
        layout.ids
    ) - 9


def test_the_answer_shows_what_the_prompt_cannot_and_survives_the_folder(tmp_path):
    save_probe(planted_with_answers(), tmp_path)
    probe = load_probe(tmp_path)
    answers = [Answer(TOSS_UP, text * times) for times in (1, 13) for text in (SURE, UNSURE)]
    assert 0.3 < probe.predict([TOSS_UP]).p_success[0, 0] < 0.8
    assert probe.check_answers(answers, ["cheap"] * 4) == pytest.approx([1, 0, 1, 0], abs=0.2)
    assert probe.version == planted_with_answers().version
    with pytest.raises(ProbeError, match="--answers"):
        probe.check_answers(answers[:1], ["strong"])


def test_held_out_chances_learn_nothing_from_noise_and_the_weights_give_them_on_new_rows():
    rng = np.random.default_rng(0)
    descriptors, folds = rng.normal(5, 1, (2400, 300)), np.arange(400) % 5
    noise = rng.integers(0, 2, 400).astype(float)
    assert roc_auc_score(noise, fit_answer_head(descriptors[:400], noise, folds)[2]) < 0.57

    truth = sigmoid(1 + 2 * (descriptors[:, -1] - 5))
    weights, bias, *_ = fit_answer_head(descriptors[:400], (rng.random(400) < truth[:400]) * 1.0, folds)
    assert np.abs(sigmoid(descriptors[400:] @ weights + bias) - truth[400:]).mean() < 0.08


def test_a_model_that_is_always_right_is_not_certain():
    descriptors = np.random.default_rng(0).normal(size=(40, 30))
    chances = fit_answer_head(descriptors, np.ones(40), np.arange(40) % 5)[2]
    assert (chances > 0.9).all() and (chances < 0.999).all()


def results_file(path, **columns):
    rows = {"id": range(50), "prompt": [f"Question {n}" for n in range(50)], "score": [0, 1] * 25}
    pl.DataFrame(rows).with_columns(model=pl.lit("m"), **columns).write_csv(path)
    return read_results(path, responses=True)


def test_training_reads_no_test_answer_and_asks_for_responses(tmp_path):
    split = pl.Series(["test"] * 10 + ["train"] * 40)
    results = results_file(tmp_path / "r.csv", response=pl.col("id").cast(str), split=split)
    graded = graded_answers(training_examples(results))[0]
    assert sorted(int(answer.text) for answer in graded.answers) == list(range(10, 50))
    assert graded.score.tolist() == [int(answer.text) % 2 for answer in graded.answers]
    bare = results_file(tmp_path / "r.csv")
    assert not graded_answers(training_examples(bare))
    with pytest.raises(TableError, match="`response` column"):
        train_on_table(bare, {}, answers=True, load_encoder=None, out=tmp_path)


def test_predict_adds_the_chance_of_each_answer_given(tmp_path):
    rows = [("a", "cheap", SURE), ("a", "cheap", UNSURE), ("a", "strong", SURE), ("b", "cheap", None)]
    table = pl.DataFrame(rows, ["id", "model", "response"], orient="row").with_columns(prompt=pl.lit(TOSS_UP))
    table.write_csv(path := tmp_path / "answers.csv")
    predicted = prediction_table(planted_with_answers(), *read_prompts_and_responses(path))
    assert predicted["model"].to_list() == ["cheap", "cheap", "strong", "cheap", "strong"]
    assert predicted["p_answer_right"].round(0).to_list() == [1, 0, None, None, None]

    table.with_columns(model=pl.lit("other")).write_csv(path)
    with pytest.raises(TableError, match="can check only cheap"):
        prediction_table(planted_with_answers(), *read_prompts_and_responses(path))
