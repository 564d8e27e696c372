import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from proberoute.learn.fitting.answers import fit_answer_head
from proberoute.learn.fitting.calibration import calibrate
from proberoute.learn.fitting.metrics import mean_auroc
from proberoute.learn.fitting.sweep import try_layer
from proberoute.learn.fitting.views import layer_view


def test_held_out_auroc_on_forty_random_labels_is_neither_low_nor_high():
    generator, folds, lengths, found = np.random.default_rng(0), np.arange(40) % 5, np.ones((40, 1)), []
    for _ in range(60):
        states = generator.normal(size=(40, 1, 3, 10))
        score = (generator.random((40, 1)) < 0.6).astype(float)
        trial = try_layer(1, states[:, 0], score, lengths)[0]
        view = layer_view(states, 0, trial, score, lengths, folds, is_binary=False)
        held_out = calibrate([view], score, lengths, folds).held_out[:, :1]
        found.append((trial.cell.auroc, mean_auroc(score, held_out).value))
    assert np.mean(found, axis=0) == pytest.approx([0.5, 0.5], abs=0.04)


def test_answers_that_all_look_alike_are_not_ranked_against_their_folds():
    score, folds = (np.arange(50) < 30).astype(float), np.arange(50) // 10
    assert roc_auc_score(score, fit_answer_head(np.ones((50, 20)), score, folds).held_out) == 0.5
