"""Tables whose truth is known, with probes that hold a chosen prediction for each of their prompts."""

import numpy as np
import polars as pl

from proberoute.lab.evaluation.evaluation import evaluate_probe
from proberoute.lab.tables import read_results
from proberoute.lab.train import training_examples
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.heads import Linear
from proberoute.probes.probe import HeldOut, Probe, ProbeCard
from proberoute.router.prices import Price
from tests.probes.planted import SPEC

PRICES = {"cheap": Price(input=1, output=1), "strong": Price(input=10, output=10)}


def table_of(texts, scores, **columns):
    """`scores` has a list for each model. A column is one value, one a prompt, or those by model."""
    frames = []
    for model, score in scores.items():
        own = {name: value[model] if isinstance(value, dict) else value for name, value in columns.items()}
        own = {"input_tokens": 100, "output_tokens": 100} | own
        rows = {"id": range(len(texts)), "prompt": texts, "model": model, "score": np.array(score, float)}
        frames.append(pl.DataFrame(rows | {name: value for name, value in own.items() if value is not None}))
    return pl.concat(frames, how="vertical_relaxed")


def neutral_texts(prompts):
    """Of one length, and with no word in common."""
    return [f"{number:07d}" for number in range(prompts)]


class Case:
    """`predicted` has each model's p_success. The probe knows every prompt, so no encoder runs."""

    def __init__(self, folder, texts, scores, predicted, **columns):
        self.path = folder / "results.parquet"
        self.table = table_of(texts, scores, **columns)
        examples = training_examples(self.read(self.table.drop("split", strict=False)))
        first = np.unique(prompt_hashes(texts), return_index=True)[1]
        p_success = np.column_stack([np.broadcast_to(predicted[name], len(texts)) for name in scores])[first]
        held_out = HeldOut(
            examples.hashes,
            examples.input_tokens,
            np.ones(len(first), bool),
            p_success,
            np.full(p_success.shape, 100.0),
            examples.score,
            examples.billed_input_tokens,
            examples.billed_output_tokens,
        )
        card = ProbeCard(encoder=SPEC, heads=examples.head_cards(), loss="logistic", chosen=(), sweep=())
        self.probe = Probe(card, Linear(*np.zeros((4, 1))), None, held_out)

    def read(self, table):
        table.write_parquet(self.path)
        return read_results(self.path)

    def evaluate(self, table=None, prices=PRICES, **options):
        return evaluate_probe(
            self.read(self.table if table is None else table), self.probe, prices, **options
        )


def half_easy(folder, prompts=600, **columns):
    """The cheap model gets the even prompts, and the probe knows it. Perfect routing saves 45%."""
    easy = np.arange(prompts) % 2 == 0
    scores = {"cheap": easy, "strong": np.ones(prompts)}
    predicted = {"cheap": np.where(easy, 0.95, 0.05), "strong": 0.99}
    return Case(folder, neutral_texts(prompts), scores, predicted, **columns)
