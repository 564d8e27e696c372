import random
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

from proberoute.lab.predict import predict, predict_unseen
from proberoute.lab.tables import read_results
from proberoute.lab.train import print_summary, training_examples
from proberoute.learn.features import cached_states
from proberoute.learn.fit import fit_probe
from proberoute.learn.fitting.metrics import mean_auroc
from proberoute.learn.fitting.regression import leave_one_out, logistic, ridge, sparse_ridge, standardise
from proberoute.learn.fitting.sweep import first_within_noise, try_layer
from proberoute.probes.encoder import Encoder
from proberoute.probes.errors import EncoderError, TableError
from proberoute.probes.folder import save_probe
from proberoute.router.prices import Price
from proberoute.router.router import Router
from tests.probes.planted import EASY, HARD, SPEC, TRAINING_EASY, TRAINING_HARD, examples_of, planted

TEXTS = [*TRAINING_EASY, *dict.fromkeys(TRAINING_HARD)]
IS_EASY = np.array([text in TRAINING_EASY for text in TEXTS])


@pytest.fixture(scope="module")
def encoder():
    return Encoder(SPEC)


def examples_from(tmp_path, rows):
    pl.DataFrame(rows).write_parquet(tmp_path / "results.parquet")
    return training_examples(read_results(tmp_path / "results.parquet"))


def result_rows(texts, **columns):
    return [
        {
            "id": f"{columns}{at}",
            "prompt": text,
            "model": model,
            "score": float(at % 2 or model == "b"),
            **columns,
        }
        for at, text in enumerate(texts)
        for model in "ab"
    ]


@pytest.mark.parametrize("shape", [(200, 20), (30, 80)])
def test_the_fits_agree_with_scikit_learn(shape):
    generator = np.random.default_rng(0)
    features = standardise(generator.normal(size=shape))[0]
    labels = (features[:, :3].sum(axis=1, keepdims=True) > generator.normal(0, 0.3, (shape[0], 1))).astype(
        "f"
    )
    expected = Ridge(2).fit(features, labels[:, 0]).coef_
    np.testing.assert_allclose(ridge(features, labels, 2)[:, 0], expected, atol=1e-4)
    np.testing.assert_allclose(sparse_ridge(sparse.csr_array(features), labels, 2)[:, 0], expected, atol=1e-3)
    expected = LogisticRegression(C=1 / (2 * labels.var())).fit(features, labels[:, 0]).coef_[0]
    np.testing.assert_allclose(logistic(features, labels, 2)[:, 0], expected, rtol=0.03, atol=0.04)
    expected = Ridge(2).fit(features[1:], labels[1:, 0]).predict(features[:1])[0]
    assert leave_one_out(features, labels, (2,))[0, 0, 0] + labels.mean() == pytest.approx(expected, abs=1e-3)


def test_the_sweep_finds_the_shallowest_layer_and_the_pooling_that_hold_the_signal():
    generator = np.random.default_rng(0)
    states = generator.normal(size=(600, 4, 3, 40))
    states[:, 3] = states[:, 2] + generator.normal(0, 0.01, (600, 3, 40))
    score = (states[:, 2, 1, :2] > 0).astype(float)
    trials = [first_within_noise(try_layer(at + 1, states[:, at], score, score * 0)) for at in range(4)]
    chosen = first_within_noise(trials).cell
    assert (chosen.layer, chosen.pooling) == (3, "end")


def test_heads_are_calibrated_with_missing_labels_and_right_in_the_mean_length(encoder):
    generator = np.random.default_rng(0)
    chances = np.where(IS_EASY[:, None], [0.8, 0.95], [0.2, 0.7])
    score = np.where(
        generator.random(chances.shape) < 0.25, np.nan, generator.random(chances.shape) < chances
    )
    lengths = generator.lognormal(np.where(IS_EASY[:, None], 3, 5), 1, chances.shape)
    prediction = fit_probe(examples_of("ab", TEXTS, score, lengths), encoder).predict([*EASY, *HARD])
    easy, hard = prediction.take(list(range(8))), prediction.take(list(range(8, 16)))
    assert easy.p_success.mean(axis=0) == pytest.approx([0.8, 0.95], abs=0.08)
    assert hard.p_success.mean(axis=0) == pytest.approx([0.2, 0.7], abs=0.08)
    assert hard.output_tokens.mean() == pytest.approx(np.exp(5.5), rel=0.2)  # the median is 40% less


def test_held_out_predictions_find_nothing_in_random_labels(encoder):
    score = np.random.default_rng(1).random((len(TEXTS), 3)) < 0.5
    examples = replace(examples_of("abc", TEXTS, score, np.ones(score.shape)), is_binary=False)
    probe = fit_probe(examples, encoder)
    assert mean_auroc(examples.score, probe.held_out.p_success).value < 0.55
    assert probe.held_out.p_success.std() < 0.06


def test_few_familiar_prompts_are_called_unfamiliar():
    assert planted().held_out.familiar.mean() >= 0.97


def test_trained_on_prompts_get_their_held_out_prediction():
    probe = planted()
    prediction, trained_on = predict_unseen(probe, [EASY[0], f"  {TEXTS[0].upper()} "])
    assert trained_on.tolist() == [False, True]
    assert prediction.p_success[0] == pytest.approx(probe.predict(EASY[:1]).p_success[0])
    assert prediction.p_success[1, 0] in probe.held_out.p_success[:, 0]


def test_cached_features_give_what_the_gateway_computes_without_running_the_encoder():
    probe, texts = planted(), [*HARD, HARD[0]]
    np.testing.assert_allclose(predict(probe, texts).p_success, probe.predict(texts).p_success, atol=1e-5)
    idle = Encoder(probe.card.encoder)
    assert cached_states(idle, texts, None).shape[0] == len(texts)
    assert "engine" not in vars(idle)


def test_test_rows_and_their_twins_are_never_read(tmp_path):
    rows = result_rows(TEXTS[:50], split="train") + result_rows([TEXTS[0].lower(), TEXTS[60]], split="Test")
    assert sorted(examples_from(tmp_path, rows).texts) == sorted(TEXTS[1:50])


def test_equal_prompts_become_one_example_whatever_the_order(tmp_path):
    rows = result_rows(TEXTS[:40], task="x") + result_rows(TEXTS[1:3], task="y")
    examples = examples_from(tmp_path, rows)
    assert len(examples.texts) == 40
    assert examples.score[examples.texts.index(TEXTS[1])].tolist() == [0.5, 1]
    assert examples_from(tmp_path, random.Random(0).sample(rows, len(rows))).texts == examples.texts


def test_too_little_data_says_how_much_is_needed(tmp_path):
    with pytest.raises(TableError, match=r"only 12 distinct prompts\. Training needs 30"):
        examples_from(tmp_path, result_rows(TEXTS[:12]))


def test_models_that_are_all_always_right_need_no_router(tmp_path):
    with pytest.raises(TableError, match="nothing to learn: a always scores 1"):
        examples_from(tmp_path, [row | {"score": 1} for row in result_rows(TEXTS[:40])])


@pytest.mark.parametrize("models", [("小模型", "大模型"), ("auto", "big"), ("reference", "модель")])
def test_the_printed_config_loads_whatever_the_models_are_called(tmp_path, capsys, models):
    heads = [
        head.model_copy(update={"name": name})
        for head, name in zip(planted().card.heads, models, strict=True)
    ]
    probe = replace(planted(), card=planted().card.model_copy(update={"heads": tuple(heads)}))
    save_probe(probe, tmp_path)
    print_summary(probe, tmp_path, dict.fromkeys(models, Price(input=1, output=1)))
    printed = capsys.readouterr().out
    (tmp_path / "router.yaml").write_text(printed[printed.index("\nprobe: ") :], encoding="utf-8")
    router = Router.from_config(tmp_path / "router.yaml")
    assert router.reference == 1
    assert router.accuracy.tolist() == [head.accuracy for head in heads]


def test_a_damaged_entry_in_the_feature_cache_is_named(tmp_path, monkeypatch, encoder):
    monkeypatch.setenv("PROBEROUTE_CACHE", str(tmp_path))
    cached_states(encoder, EASY, None)
    with closing(sqlite3.connect(next(tmp_path.glob("*.sqlite")))) as cache, cache:
        cache.execute("UPDATE states SET pooled = x'00' WHERE rowid = 3")
    with pytest.raises(EncoderError, match=r"feature cache .* Delete it"):
        cached_states(encoder, EASY, None)
