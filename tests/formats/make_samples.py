"""Write a sample of each stored format, with the real commands.

python -m tests.formats.make_samples VERSION

The prompts are generated, and a mock writes the answers.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from collections import Counter
from contextlib import chdir, closing
from dataclasses import replace
from pathlib import Path

import yaml

from proberoute.lab.collect.journal import Journal
from tests.cli.gateway_process import serving
from tests.formats.readings import (
    ASKED,
    CALL_WITH_LOGPROBS,
    COLLECT,
    KEPT,
    SAMPLES,
    command,
    predicted,
    reported,
)
from tests.probes.planted import TRAINING_EASY, TRAINING_HARD
from tests.server.mock_backend import MockBackend, answer
from tests.server.replies import completion, tool_call
from tests.server.rig import Loop, eventually, new_http_client, request_body

PROMPTS = [*TRAINING_EASY[:24], *list(dict.fromkeys(TRAINING_HARD))[:24]]
A_CENTURY = 36_500


class Models(MockBackend):
    """The cheap model can only add, and slips now and then."""

    asked = Counter()

    def _usual(self, seen):
        prompt = seen.body["messages"][-1]["content"]
        self.asked[prompt] += 1
        if '"answer_a"' in prompt:
            reply = completion("VERDICT: BOTH")
        elif "tools" in seen.body:
            reply = completion(None, tool_calls=[tool_call("call_1")])
        elif seen.body["model"] == "large" or (
            "plus" in prompt and (len(self.asked) + self.asked[prompt]) % 9
        ):
            reply = completion("The answer is 7.")
        else:
            reply = completion(f"Perhaps {8 + self.asked[prompt] * (len(prompt) % 2)}.")
        return answer(reply | {"id": f"chatcmpl-{len(self.seen)}"})


def write_config(url, **settings):
    backends = [
        {"name": "cheap", "base_url": url, "model": "small", "price": {"input": 1, "output": 2}},
        {"name": "strong", "base_url": url, "model": "large", "price": {"input": 10, "output": 20}},
    ]
    Path("router.yaml").write_text(yaml.safe_dump({"backends": backends, "reference": "strong", **settings}))


def make_journal(url):
    Path("prompts.csv").write_text("prompt,reference\n" + "".join(f"{text},7\n" for text in PROMPTS))
    write_config(url)
    command(*COLLECT)
    with closing(Journal(Path("results.answers.sqlite"))) as journal:
        journal.put(CALL_WITH_LOGPROBS, KEPT)
        journal.put(replace(CALL_WITH_LOGPROBS, sample=1), replace(KEPT, mean_logprob=-0.25))
        journal.put_lost_call(0.25)
        return journal.spent_usd()


def make_store(url):
    write_config(
        url,
        probe="probe",
        policy={"max_quality_loss": 0.3},
        store={"url": "sqlite:///store.db", "keep_days": A_CENTURY},
        capture={"sample_rate": 1, "keep_days": A_CENTURY},
        spot_checks={"daily_cap_usd": 100, "rate": 1},
    )
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    bodies = [*map(request_body, [*PROMPTS[:4], PROMPTS[-1], *ASKED]), request_body(PROMPTS[0], tools=tools)]
    with (
        serving("--config", "router.yaml", PROBEROUTE_API_KEYS="sample") as (_, gateway, _),
        new_http_client() as http,
    ):
        http.headers["api-key"] = "sample"
        for body in bodies:
            reply = http.post(f"{gateway}/chat/completions", json=body).raise_for_status()
            http.post(f"{gateway}/feedback", json={"id": reply.json()["id"], "score": 1}).raise_for_status()
        eventually(lambda: (reported("store.db")["spot_checks"] or {}).get("checks"))


def main(folder):
    loop, models = Loop(), Models("models")
    loop.run(models.start())
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        spent_usd = make_journal(models.url)
        command("train", "results.csv", "--out", "probe", "--answers", "--depth", "1")
        make_store(models.url)
        expected = {"spent_usd": spent_usd, "predicted": predicted("probe"), "report": reported("store.db")}
        (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")

        write_config("http://127.0.0.1:8001/v1")
        shutil.copytree("probe", folder / "probe")
        for name in ("prompts.csv", "results.csv", "router.yaml"):
            shutil.copy(name, folder)
        for name in ("results.answers.sqlite", "store.db"):
            with closing(sqlite3.connect(name)) as database:
                database.execute("VACUUM INTO ?", [str(folder / name)])


if __name__ == "__main__":
    main(SAMPLES / sys.argv[1])
