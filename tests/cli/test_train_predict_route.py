import os
import re
import subprocess
import sys
from contextlib import chdir

import polars as pl
import pytest
from typer.testing import CliRunner

from proberoute.cli.app import app, main
from tests.probes.planted import EASY, HARD, TRAINING_EASY, TRAINING_HARD


def proberoute(*arguments, folder):
    with chdir(folder):
        run = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert run.exit_code == 0, run.output
    return run


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with a probe from a table that has no token columns, and the config that `train` printed."""
    folder = tmp_path_factory.mktemp("trained")
    rows = [
        {"id": text, "prompt": text, "model": model, "score": int(model == "[big]" or text in TRAINING_EASY)}
        for text in dict.fromkeys([*TRAINING_EASY, *TRAINING_HARD])
        for model in ("small", "[big]", "unwanted")
    ]
    pl.DataFrame(rows).write_csv(folder / "results.csv")
    (folder / "prices.json").write_text(
        '{"small": {"input": 1, "output": 1}, "[big]": {"input": 9, "output": 9}}'
    )
    arguments = ["results.csv", "--out", "probe", "--prices", "prices.json", "--models", "small, [big]"]
    run = proberoute("train", *arguments, "--depth", "2", folder=folder)
    (folder / "router.yaml").write_text(run.stdout[run.stdout.index("\nprobe: ") :])
    return folder, " ".join(run.stdout.split())


def test_train_reports_the_promise_and_a_model_that_is_always_right(trained):
    assert "[big] is always right" in trained[1]
    assert "at most 1 point of accuracy lost against [big]" in trained[1]


def test_route_explains_a_decision_with_the_config_that_train_printed(trained):
    easy, hard = (
        proberoute("route", text, "--config", "router.yaml", folder=trained[0]) for text in (EASY[0], HARD[0])
    )
    assert "Backend: small (routed" in easy.stdout
    assert "Expected saving: 89%" in easy.stdout
    assert "Backend: reference (routed" in hard.stdout


def test_quoted_text_does_not_choose_the_backend(trained):
    def backend(text):
        return proberoute("route", text, "--config", "router.yaml", folder=trained[0]).stdout.split()[1]

    documents = "The council met again in spring, and nothing came of it.\n" * 5
    assert (
        backend(f"{HARD[0]}\n<documents>{documents}<user_query>{EASY[0]}</user_query></documents>")
        == "reference"
    )
    assert backend(f"{HARD[0]} <user_query>{EASY[0]}</user_query>") == "reference"
    assert backend(f"[x] Result: {EASY[0]}<user_query></user_query>") == "small"
    assert backend(f"Context:\n{documents}\nQuestion: {EASY[0]}") == "small"


def test_route_needs_no_config_and_reads_standard_input_that_is_not_utf_8():
    command = [sys.executable, "-m", "proberoute", "route", "-"]
    strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}  # as in most locales
    question = "What is the capital of France?\xa0".encode("cp1252")
    printed = subprocess.check_output(command, input=question, env=strict)
    assert printed.startswith(b"Backend: cheap (routed")


def test_predict_writes_a_row_for_each_prompt_and_model(trained):
    folder = trained[0]
    pl.DataFrame({"id": ["e", "h"], "prompt": [EASY[0], HARD[0]]}).write_ndjson(folder / "new.jsonl")
    proberoute("predict", "new.jsonl", "--probe", "probe", "--out", "p.csv", folder=folder)
    table = pl.read_csv(folder / "p.csv")
    assert table.columns[:4] == ["id", "model", "p_success", "output_tokens"]
    assert table.select("id", "model", pl.col("p_success").round()).rows() == [
        ("e", "small", 1),
        ("e", "[big]", 1),
        ("h", "small", 0),
        ("h", "[big]", 1),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.csv --out p", "missing.csv"),
        ("train results.csv --out p --models nobody", "no results for nobody"),
        ("train results.csv --out p --encoder ./nowhere", "./nowhere does not exist"),
        ("train results.csv --out results.csv", "cannot write the probe"),
        ("predict results.csv --probe nowhere --out p.csv", "no probe in nowhere"),
        ("predict results.csv --probe probe --out ./results.csv", "is also the input"),
        ("route hello --config missing.yaml", "missing.yaml"),
    ],
)
def test_bad_input_gets_one_message(trained, monkeypatch, arguments, message):
    monkeypatch.chdir(trained[0])
    monkeypatch.setattr(sys, "argv", ["proberoute", *arguments.split()])
    with pytest.raises(SystemExit, match=f"^error: .*{re.escape(message)}"):
        main()


def test_help_loads_no_heavy_library():
    code = (
        "import sys, proberoute.cli.app; print({'numpy', 'pydantic', 'polars', 'httpx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
