"""`train`, with no flag, on a table where only the instructions tell easy jobs from hard. Scores are planted.

python -m benchmarks.instructions DATA_FOLDER
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.public_sets import print_row, share
from benchmarks.starter import OFFERS
from proberoute.lab.predict import predict
from proberoute.lab.tables import read_prompts
from proberoute.probes.folder import load_probe
from proberoute.router.router import Router

RULES = " ".join(f"House rule {number}: stay polite, and keep to what was asked." for number in range(200))
EASY, HARD = "Name this text's language", "List every clause that is unenforceable under German law"
CHANCES = {EASY: (0.97, 0.97), HARD: (0.3, 0.85)}  # of the cheap and the strong model
TRAINING_TEXTS, TEST_TEXTS = 500, 300


def system_prompt(job: str, user: str = "Ana Silva", day: int = 1) -> str:
    return f"Today is {day} March 2031. The user's name is {user}. {RULES} {job}. {RULES}"


def train(texts: list[str], folder: Path) -> Router:
    random = np.random.default_rng(0)
    rows = [
        {"messages": json.dumps(messages), "model": offer.name, "score": int(random.random() < chance)}
        for text in texts
        for job, chances in CHANCES.items()
        for messages in [
            [{"role": "system", "content": system_prompt(job)}, {"role": "user", "content": text}]
        ]
        for offer, chance in zip(OFFERS, chances, strict=True)
    ]
    pl.DataFrame(rows).write_parquet(folder / "results.parquet")
    command = [sys.executable, "-m", "proberoute", "train", "results.parquet", "--out", "probe"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return Router(load_probe(folder / "probe"), OFFERS, "strong")


def main(data: Path) -> None:
    texts = list(dict.fromkeys(read_prompts(data / "routellm-gsm8k.parquet").texts))
    with tempfile.TemporaryDirectory() as folder:
        router = train(texts[:TRAINING_TEXTS], Path(folder))
    new = texts[TRAINING_TEXTS:][:TEST_TEXTS]
    cases = {
        "the easy job": system_prompt(EASY),
        "the easy job, for another user on another day": system_prompt(EASY, "Tom Reed", 17),
        "the hard job": system_prompt(HARD),
        "a job that training never had": system_prompt("Prove this text's claim"),
    }
    print_row("new texts, behind", "% sent cheap", heading=True)
    for name, instructions in cases.items():
        forecast = router.forecast(predict(router.probe, new, [instructions] * len(new)))
        print_row(name, share(router.decide(forecast) == 0))

    spent = dict.fromkeys(("none", "the same", "another day's"), 0.0)
    for at, text in enumerate(new[:29]):
        for kind, instructions in zip(
            spent, ("", system_prompt(EASY), system_prompt(EASY, day=at + 2)), strict=True
        ):
            start = time.process_time()
            router.route([{"role": "system", "content": instructions}, {"role": "user", "content": text}])
            spent[kind] += (time.process_time() - start) * bool(at)  # the first request does the encoding
    print(f"\nCPU time of a decision behind {len(system_prompt(EASY)):,} characters, as a multiple of none:")
    print({kind: round(seconds / spent["none"], 2) for kind, seconds in spent.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
