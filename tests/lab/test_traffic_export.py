"""Captured and scored traffic as tables, and what becomes of its bias."""

import csv

import numpy as np
import polars as pl
import pytest

from benchmarks.scored_traffic import tables_of
from benchmarks.scored_traffic_world import World
from proberoute.lab.tables import read_prompts, read_results
from proberoute.lab.tables.writing import write_table
from proberoute.lab.traffic import as_chat
from proberoute.lab.train import training_examples
from proberoute.probes.errors import TableError
from tests.lab.traffic_cases import NOW, Traffic, request


def exported(traffic, *options, name="prompts.parquet"):
    traffic.said = traffic.run("export", "prompts", "--out", traffic.folder / name, *options)
    return read_prompts(traffic.folder / name)


def labelled(traffic, cheap, *options):
    """As `collect` would, where the cheap model gets this share right and the strong one all."""
    exported(traffic, *options)
    prompts = pl.read_parquet(traffic.folder / "prompts.parquet")
    scores = {"cheap": np.arange(len(prompts)) < cheap * len(prompts), "strong": np.ones(len(prompts))}
    rows = [prompts.with_columns(model=pl.lit(name), score=score * 1.0) for name, score in scores.items()]
    write_table(pl.concat(rows), traffic.folder / "labelled.csv")
    return "--labelled", traffic.folder / "labelled.csv", "--out", traffic.folder / "results.parquet"


@pytest.mark.parametrize("kind", ["csv", "xlsx", "jsonl"])
def test_users_text_stays_text_and_stays_private(tmp_path, kind):
    texts = ["=HYPERLINK(A1)", "@SUM(1)", "-2+3", "007", 'a,"b"\r\nc;\td', "量子 🙂", "{=1+1}"]
    traffic = Traffic(tmp_path).add(*(request(prompt=text) for text in texts))
    prompts = exported(traffic, name=f"prompts.{kind}")
    assert sorted(messages[0]["content"] for messages in prompts.messages) == sorted(texts)
    assert (tmp_path / f"prompts.{kind}").stat().st_mode & 0o077 == 0
    if kind == "csv":
        with (tmp_path / "prompts.csv").open(newline="") as file:
            assert not any(cell.startswith(tuple("=@+-")) for row in csv.reader(file) for cell in row)


def test_a_change_of_capture_rate_does_not_tilt_the_sample(tmp_path):
    """Two equal days of 1,000 requests, captured in full and at a fifth."""
    days = [request(prompt="first")] * 1000 + [request(prompt="second", capture_probability=0.2)] * 200
    traffic = Traffic(tmp_path).add(*days)
    everything, few = exported(traffic), exported(traffic, "--limit", 100)
    assert everything.texts.count("second") == 200 and 160 < everything.texts.count("first") < 240
    assert few.ids == everything.ids[:100] and 35 < few.texts.count("first") < 65


def test_an_export_holds_only_one_routes_traffic(tmp_path):
    traffic = Traffic(tmp_path).add(request(prompt="plain"), request(prompt="asked often", route="faq"))
    traffic.config.write_text(traffic.config.read_text().replace("{", '{"routes": {"faq": {}}, ', 1))
    assert exported(traffic).texts == ["plain"]
    assert exported(traffic, "--route", "faq").texts == ["asked often"] and "--route faq" in traffic.said


def test_only_what_a_probe_would_route_and_may_still_be_kept_is_exported(tmp_path):
    traffic = Traffic(tmp_path).add(
        request(reason="pinned", prompt="no"),
        request("strong", "shadow", shadow_backend="strong", shadow_reason="tool_loop", prompt="no"),
        request(prompt="no", expires=NOW - 1),
    )
    with pytest.raises(TableError, match="sample_rate"):
        exported(traffic)
    begun = [{"role": "user", "content": "no"}, {"role": "assistant", "content": "The answer is"}]
    traffic.add(
        request(prompt="no", messages=begun),
        request(prompt="no", messages=[{"role": "user", "content": "half a pair \ud800"}]),
        request("strong", "shadow", shadow_backend="cheap", shadow_reason="routed", prompt="yes"),
    )
    prompts = exported(traffic)
    assert (prompts.texts, prompts.columns["routed_to"].to_list()) == (["yes"], ["cheap"])
    assert "Passed over 2" in traffic.said


def test_the_three_apis_give_the_same_chat_request():
    schema, question = {"type": "object"}, {"role": "user", "content": "And now?"}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x":1}'}}
    chat = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
        question,
    ]
    function = {"name": "f", "parameters": schema}
    params = {
        "max_tokens": 9,
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
    }
    thought, use = (
        {"type": "thinking", "signature": "s"},
        {"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}},
    )
    result = {"type": "tool_result", "tool_use_id": "c", "content": "2"}
    messages = [
        {"role": "assistant", "content": [thought, use]},
        {"role": "user", "content": [result, {"type": "text", "text": "And now?"}]},
    ]
    given = {
        "max_tokens": 9,
        "tools": [{"name": "f", "input_schema": schema}],
        "tool_choice": {"type": "any"},
    }
    assert (
        as_chat("messages", messages, given, ["tools"])
        == as_chat("chat", chat, params, ["tools"])
        == (chat, params)
    )
    items = [
        {"type": "reasoning", "encrypted_content": "s"},
        {"type": "function_call", "call_id": "c", **call["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "2"},
        question,
    ]
    given = {"max_output_tokens": 9, "tools": [{"type": "function", **function}], "tool_choice": "required"}
    assert as_chat("responses", items, given, ["tools"]) == (chat, params)
    assert as_chat("responses", [question], {}, ["tools"]) is None  # the provider's own
    assert as_chat("messages", [{"role": "user", "content": [{"type": "document"}]}], {}, ["files"]) is None


@pytest.mark.parametrize("praise", [0.2, 0.95, 1])
def test_feedback_is_thinned_to_the_labelled_samples_accuracy(tmp_path, praise):
    traffic = Traffic(tmp_path).add(
        *(request(prompt=f"p{n}", score=float(n < 1000 * praise)) for n in range(1000))
    )
    traffic.run("export", "results", *labelled(traffic, 0.6, "--limit", 100))
    added = pl.read_parquet(tmp_path / "results.parquet").filter(split="biased")["score"].cast(float)
    assert added.is_empty() if praise == 1 else added.mean() == pytest.approx(0.6, abs=0.06)
    examples = training_examples(read_results(tmp_path / "results.parquet"))
    assert [head.accuracy for head in examples.head_cards()] == [0.6, 1]


def test_scored_traffic_alone_cannot_reach_a_probe(tmp_path):
    traffic = Traffic(tmp_path).add(*(request(prompt=f"p{n}", check=(n % 2, 1, 0.1, 0)) for n in range(50)))
    out = "--out", tmp_path / "raw.csv"
    with pytest.raises(TableError, match="export prompts"):
        traffic.run("export", "results", *out)
    traffic.run("export", "results", "--raw", *out)
    raw = read_results(tmp_path / "raw.csv")
    assert raw.score.mean(axis=0).tolist() == [0.5, 1] and set(raw.prompts.columns["probability"]) == {"0.1"}
    with pytest.raises(TableError, match="only 0"):
        training_examples(raw)
    with pytest.raises(TableError, match="no labelled sample"):
        traffic.run("export", "results", "--labelled", out[1], "--out", tmp_path / "results.csv")


def test_a_sample_that_later_spot_checks_contradict_is_refused(tmp_path):
    traffic = Traffic(tmp_path).add(*(request(prompt=f"p{n}") for n in range(100)))
    options = labelled(traffic, 0.9)
    traffic.add(*(request(prompt=f"q{n}", time=NOW, check=(n % 10 > 0, 1, 0.5, 0)) for n in range(100)))
    assert "Spot check scores of cheap" in traffic.run("export", "results", *options)
    # Few, but each stands for many.
    traffic.add(*(request(prompt=f"r{n}", time=NOW, check=(n % 2, 1, 0.01, 0)) for n in range(30)))
    with pytest.raises(TableError, match="out of date"):
        traffic.run("export", "results", *options)


def test_a_probe_from_the_plain_scores_is_over_hopeful_and_one_from_the_export_is_not(tmp_path):
    world = World(seed=0, traffic=4000)
    naive, *_, export = tables_of(world, "mostly praise", 500, tmp_path).values()
    misled, sound = (world.measure(world.train(table, tmp_path / "t.parquet")) for table in (naive, export))
    assert misled["hope"] > 0.15 and abs(sound["hope"]) < 0.05 and sound["loss"] < 0.02


def test_a_prompt_comes_with_its_keys_name_and_its_cached_tokens(tmp_path):
    prompts = exported(Traffic(tmp_path).add(request(prompt="yes", key_name="bot", cached_tokens=2048)))
    assert (prompts.clients, prompts.cached_tokens.tolist()) == (["bot"], [2048])
