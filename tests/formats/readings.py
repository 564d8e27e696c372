"""What is read from a sample: once when it is made, and again by every later version."""

import json
from pathlib import Path

import polars as pl
from typer.testing import CliRunner

from proberoute.cli.app import app
from proberoute.lab.collect.journal import KeptAnswer, PlannedCall
from proberoute.router.config import BackendConfig

SAMPLES = Path(__file__).parent / "samples"
COLLECT = "collect prompts.csv --config router.yaml --out results.csv --samples 3 --temperature 0.7".split()  # noqa: SIM905
ASKED = ["What is 31 plus 4?", "Prove that no group of order 77 acts freely on the 7-sphere.", "Grüezi!"]

# Only audits keep logprobs.
CALL_WITH_LOGPROBS = PlannedCall(
    BackendConfig(name="a", base_url="http://127.0.0.1", model="a"), {"logprobs": True}, 0
)
KEPT = KeptAnswer("Yes", False, 9, 1, 0.5, {"Yes": -0.25, "No": -1.5})


def command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def predicted(probe):
    responses = ["The answer is 7.", "Perhaps 8.", "Perhaps 9."]
    pl.DataFrame({"prompt": ASKED, "model": "cheap", "response": responses}).write_csv("asked.csv")
    command("predict", "asked.csv", "--probe", probe, "--out", "predicted.parquet")
    return pl.read_parquet("predicted.parquet").to_dicts()


def reported(store):
    return json.loads(command("report", "--store", store, "--json"))
