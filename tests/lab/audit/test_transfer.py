"""The transfer audit, on states with a planted answer."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from proberoute.lab.audit.crossing import plain_aurocs
from proberoute.lab.audit.transfer import audit_transfer, measure_transfer, sample_tasks, verdict_on
from proberoute.lab.tables import read_results
from proberoute.probes.errors import TableError
from tests.lab.evaluation_cases import neutral_texts, table_of

SIZES = {"sums": 200, "facts": 200, "code": 200}


def measured(shared=0, own=0, by_length=0):
    """Success follows a feature that all tasks share, one of the task's own, or the prompt's length."""
    random = np.random.default_rng(0)
    states, task = random.normal(size=(600, 24)), np.arange(600) // 200
    signal = shared * states[:, 0] + own * states[np.arange(600), 1 + task] + by_length * states[:, -1]
    score = (signal[:, None] + random.normal(size=(600, 2)) > 0).astype(float)
    score[::7, 1] = np.nan
    return measure_transfer(states, states[:, -1], score, SIZES)


@pytest.mark.parametrize(
    ("planted", "finding"),
    [
        ({"shared": 2}, "transfers"),
        ({"shared": 2, "own": 2}, "partial"),
        ({"own": 2}, "none"),
        ({"by_length": 2}, "length"),
        ({}, "no_signal"),
    ],
)
def test_the_planted_kind_of_transfer_is_found(planted, finding):
    mean, tasks = measured(**planted)
    assert verdict_on(mean, tasks).finding == finding
    assert mean.shuffled.low < 0.5 < mean.shuffled.high
    assert (mean.length.low > 0.8) == ("by_length" in planted)


def test_each_tasks_own_signal_shows_only_on_the_diagonal():
    matrix = np.array([[each.value for each in task.trained_on] for task in measured(own=2)[1]])
    assert np.array_equal(matrix > 0.7, np.eye(3, dtype=bool))


def test_plain_aurocs_agree_with_scikit_learn_where_scores_tie():
    random = np.random.default_rng(0)
    predicted, right = random.integers(5, size=(40, 3)), random.random(40) < 0.3
    assert plain_aurocs(predicted, right) == pytest.approx(
        [roc_auc_score(right, each) for each in predicted.T]
    )


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (None, "no scored prompt with a task"),
        (["Sums", "sums", "sums"] * 40, "only the task 'Sums'"),
        (["sums"] * 100 + ["facts"] * 20, r"fall short: facts \(20\)"),
        (["always right", "always wrong"] * 60, "5 right and 5 wrong"),
    ],
)
def test_too_few_tasks_are_refused_before_anything_is_encoded(tmp_path, task, message):
    table_of(neutral_texts(120), {"cheap": [1, 0] * 60}, task=task).write_csv(tmp_path / "results.csv")
    with pytest.raises(TableError, match=message):
        audit_transfer(read_results(tmp_path / "results.csv"), encoder=None)


def test_a_model_that_a_task_lacks_is_left_out_and_a_repeated_prompt_counts_once(tmp_path):
    scores = {"cheap": [1, 0] * 61, "new": [1, 0] * 30 + [np.nan] * 62}
    texts = [*neutral_texts(120), *neutral_texts(2)]
    table_of(texts, scores, task=["sums"] * 60 + ["facts"] * 62).write_parquet(tmp_path / "results.parquet")
    sample, sizes, notes = sample_tasks(read_results(tmp_path / "results.parquet"))
    assert (sample.models, sizes) == (("cheap",), {"facts": 60, "sums": 60})
    assert notes == ["These models lack scores in some task, and are left out: new."]
