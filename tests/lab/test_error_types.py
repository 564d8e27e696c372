"""Three kinds of prompt: `cheap` always gets the first, often the second, and never the third."""

import random

import polars as pl
import pytest
import yaml

from proberoute.lab.predict import prediction_table
from proberoute.lab.tables import read_prompts, read_results
from proberoute.lab.train import print_summary, training_examples
from proberoute.learn.fit import fit_probe
from proberoute.probes.encoder import Encoder
from proberoute.probes.error_types import ERROR_TYPES
from proberoute.probes.errors import ConfigError, TableError
from proberoute.probes.folder import load_probe, save_probe
from proberoute.router.config import parse_config
from proberoute.router.prices import Price
from proberoute.router.router import Router
from tests.probes.planted import EASY, HARD, SPEC, TRAINING_EASY, TRAINING_HARD

SHAKY = [
    f"Name the river that flows through town number {number}."
    for number in (45, *range(10, 45), *range(46, 71))
]
VOTE = {"samples_of": "cheap", "samples_count": 5, "samples_pick": "majority"}
PRICES = {"cheap": Price(input=1, output=1), "strong": Price(input=30, output=30)}


def table(folder, rows):
    pl.DataFrame(rows, infer_schema_length=None).write_csv(folder / "results.csv")
    return folder / "results.csv"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rows, luck = tmp_path_factory.mktemp("types"), [], random.Random(0)
    for texts, kind, one, five in [
        (TRAINING_EASY[:60], "Always right", 1, 1),
        (SHAKY[1:], "sometimes_wrong", 0.6, 1),
        (TRAINING_HARD[:60], "consistently-wrong", 0, 0.05),
    ]:
        for text in texts:
            row = {"prompt": text, "input_tokens": 20, "output_tokens": 10}
            totals = {"input_tokens": 100, "output_tokens": 50}
            rows += [
                row | {"model": "cheap", "score": one, "error_type": kind},
                row | {"model": "vote", "score": float(luck.random() < five)} | totals | VOTE,
                row | {"model": "strong", "score": 1},
            ]
    save_probe(fit_probe(training_examples(read_results(table(folder, rows))), Encoder(SPEC)), folder)
    return folder


def router(folder, samples, **settings):
    backends = [
        {"name": name, "base_url": "http://127.0.0.1:1/v1", "model": name, "price": price.model_dump()}
        for name, price in PRICES.items()
    ]
    backends.append({"name": "vote", "samples": samples} if samples else backends[0] | {"name": "vote"})
    settings |= {"probe": str(folder), "backends": backends, "reference": "strong"}
    return Router.from_config(parse_config(settings, "test"))


def test_predict_shows_the_type_of_new_prompts(folder, tmp_path):
    prompts = read_prompts(table(tmp_path, {"prompt": [EASY[0], SHAKY[0], HARD[0]]}))
    predicted = prediction_table(load_probe(folder), prompts)
    cheap = predicted.filter(model="cheap").select(f"p_{name}" for name in ERROR_TYPES)
    assert predicted.filter(model="cheap")["error_type"].to_list() == list(ERROR_TYPES[:3])
    assert cheap.sum_horizontal().to_list() == pytest.approx([1, 1, 1])
    assert predicted.filter(model="strong").select("error_type", "p_scattered").rows() == [(None, None)] * 3


def test_resampling_is_chosen_only_where_it_helps_and_costs_five_calls(folder):
    routing = router(folder, {"of": "cheap", "count": 5}, policy={"threshold": 0.8})
    decisions = [routing.route(text) for text in (EASY[0], SHAKY[0], HARD[0])]
    assert [decision.backend for decision in decisions] == ["cheap", "vote", "strong"]
    for decision in decisions:
        one, _, five = decision.candidates
        assert five.cost_usd == pytest.approx(5 * one.cost_usd, rel=0.02)
    capped = routing.plan(routing.probe.predict(EASY[:1]), 20, max_output_tokens=4)
    assert [each.output_tokens for each in capped.candidates] == [4, 4, 20]


def test_the_promise_rests_on_predictions_shaped_as_the_served_ones(folder):
    probe = load_probe(folder)
    held_out = probe.held_out
    gain, is_shaky = held_out.p_success[:, 1] - held_out.p_success[:, 0], held_out.score[:, 0] % 1 > 0
    served = probe.predict([SHAKY[0]]).p_success[0]
    assert gain[is_shaky].mean() == pytest.approx(served[1] - served[0], abs=0.05)
    assert gain[is_shaky].mean() > 0.3
    assert 0 <= gain[~is_shaky].min() <= gain[~is_shaky].max() < 0.06


@pytest.mark.parametrize("samples", [None, {"of": "cheap", "count": 3}])
def test_a_head_serves_only_the_sampling_that_it_was_collected_with(folder, samples):
    with pytest.raises(ConfigError, match="of: cheap, count: 5, pick: majority"):
        router(folder, samples)


def test_the_config_that_train_prints_declares_the_samples(folder, capsys):
    print_summary(load_probe(folder), folder, PRICES | {"vote": PRICES["cheap"]})
    printed = capsys.readouterr().out
    config = parse_config(yaml.safe_load(printed[printed.index("\nprobe: ") :]), "printed")
    assert [backend.calls for backend in config.backends] == [1, 5, 1]
    assert "sometimes wrong" in printed


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"error_type": "often"}, 'row 2: error_type is "often"; give one of always_right'),
        (VOTE | {"samples_count": 1}, "row 2: samples_count"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, cells, message):
    with pytest.raises(TableError, match=message):
        read_results(table(tmp_path, [{"prompt": "Hi", "model": "a", "score": 1} | cells]))


def test_a_response_is_read_with_its_own_score(tmp_path):
    rows = [
        {"prompt": "A", "score": 0.8, "samples": 5, "response": "no", "response_score": 0},
        {"prompt": "B", "score": 0.8, "samples": 5, "response": "ungraded"},
        {"prompt": "C", "score": 1, "response": "only"},
    ]
    results = read_results(table(tmp_path, [row | {"model": "a"} for row in rows]), responses=True)
    assert results.responses.text[:, 0].tolist() == ["no", None, "only"]
    assert results.take([0, 2]).responses.score[:, 0].tolist() == [0, 1]


@pytest.mark.parametrize(("longest", "believed"), [(4000, 4000), (10**9, 10)])
def test_an_absurd_length_counts_as_missing(tmp_path, longest, believed):
    rows = [
        {"prompt": text, "model": "a", "score": at % 2, "output_tokens": 10} for at, text in enumerate(SHAKY)
    ]
    rows[0]["output_tokens"] = longest
    (head,) = training_examples(read_results(table(tmp_path, rows))).head_cards()
    assert (head.max_output_tokens, head.absurd_lengths) == (believed, longest != believed)


def test_one_model_is_not_told_that_more_labels_would_save(tmp_path, capsys):
    rows = [
        {"prompt": text, "model": "cheap", "score": text in SHAKY} for text in SHAKY[:20] + TRAINING_EASY[:20]
    ]
    probe = fit_probe(training_examples(read_results(table(tmp_path, rows))), Encoder(SPEC))
    print_summary(probe, tmp_path, {"cheap": PRICES["cheap"]})
    printed = capsys.readouterr().out
    assert "nothing to route" in printed
    assert "labelled prompts" not in printed
