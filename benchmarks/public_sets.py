"""The public result tables that the quality benchmarks share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from proberoute.lab.tables import Results, read_results
from proberoute.lab.train import training_examples
from proberoute.learn.examples import Examples
from proberoute.learn.fit import fit_probe
from proberoute.learn.fitting.bootstrap import interval
from proberoute.probes.encoder import Encoder
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.prediction import Bools, Floats, Ints, Prediction
from proberoute.probes.probe import Probe
from proberoute.probes.spec import pin_encoder
from proberoute.router.prices import read_prices
from proberoute.router.promise import Evidence
from proberoute.router.router import Offer, Router

SAVINGS_SETS = ("frontier-simpleqa", "routellm-gsm8k", "routellm-mmlu", "mmlu-pro", "zeroeval")
_ZEROEVAL_MODELS = (
    "Meta-Llama-3.1-8B-Instruct",
    "gemini-1.5-flash",
    "gpt-4o-mini-2024-07-18",
    "gpt-4o-2024-08-06",
    "claude-3-5-sonnet-20241022",
    "o1-mini-2024-09-12",
)


@dataclass(frozen=True)
class PublicSet:
    results: Results
    offers: list[Offer]
    hashes: Ints


def load(data: Path, name: str, models: Sequence[str] | None = None, responses: bool = False) -> PublicSet:
    models = _ZEROEVAL_MODELS if name == "zeroeval" else models
    results = read_results(data / f"{name}.parquet", models, responses=responses)
    prices = read_prices(data / f"{name}.prices.json")
    offers = [Offer(model, prices[model]) for model in results.models]
    return PublicSet(results, offers, prompt_hashes(results.prompts.texts))


def is_reserved(hashes: Ints) -> Bools:
    """A third of every set. The method was designed without looking at these prompts."""
    return hashes % 3 == 0


def random_third(hashes: Ints, seed: int) -> Bools:
    distinct = np.random.default_rng(seed).permutation(np.unique(hashes))
    return np.isin(hashes, distinct[: len(distinct) // 3])


@cache
def default_encoder() -> Encoder:
    return Encoder(pin_encoder())


def train(results: Results, starter: Probe | None = None) -> Probe:
    """As `proberoute train` does by default on these sets, which the shipped starter has seen."""
    return fit_probe(training_examples(results), default_encoder(), starter)


def evidence(router: Router, prediction: Prediction, results: Results) -> Evidence:
    """Forecasts beside what the models really scored and cost."""
    forecast = router.forecast(prediction)
    billed = (results.prompts.input_tokens, results.input_tokens, results.output_tokens)
    return Evidence(forecast, results.score, router.billed_usd(forecast, *billed))


def cell(draws: Floats, scale: float = 100, digits: int = 0) -> str:
    """A figure and its 95% bootstrap interval."""
    value, low, high = (f"{end * scale:.{digits}f}" for end in vars(interval(draws)).values())
    return f"{value} ({low} to {high})"


def print_row(*cells: object, heading: bool = False) -> None:
    print("\n" * heading + "|", " | ".join(map(str, cells)), "|", flush=True)
    if heading:
        print("|---" * len(cells) + "|")


def share(hits: Bools) -> str:
    """A percentage and its exact 95% interval."""
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci()
    return f"{100 * hits.mean():.1f} ({100 * low:.0f} to {100 * high:.0f})"


def small_pika_math(data: Path) -> tuple[Examples, Results]:
    """3,000 of its training prompts, which keeps runs with several encoders short, and its test rows."""
    results = load(data, "pika-math").results
    is_test = np.array(results.prompts.splits) == "test"
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~is_test))[:3000]
    return training_examples(results.take(rows)), results.take(is_test)
