"""Line up a table with a probe: the prompts that count, what each router predicts, and the real outcome."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from proberoute.lab.evaluation.baselines import length_prediction, tfidf_prediction
from proberoute.lab.evaluation.frontier import Frontier
from proberoute.lab.predict import predict_unseen
from proberoute.lab.prices import Bill
from proberoute.lab.tables import Results
from proberoute.lab.train import training_examples
from proberoute.learn.examples import MIN_PROMPTS, Examples
from proberoute.learn.fitting.bootstrap import Bootstrap
from proberoute.probes.errors import TableError
from proberoute.probes.instructions import jobs_of, whole_texts
from proberoute.probes.prediction import Bools, Floats, Ints, Prediction
from proberoute.probes.probe import Probe
from proberoute.router.policies import Forecast, PolicyConfig
from proberoute.router.prices import Price
from proberoute.router.promise import Evidence
from proberoute.router.router import Offer, Router

FEW_PROMPTS = 100


@dataclass(frozen=True)
class Delivered:
    """What the gateway would do with each prompt of a lineup. Where `rows` is False it cannot be known."""

    rows: Bools
    score: Floats
    cost_usd: Floats  # of every call
    backend: Ints  # whose answer is delivered


class Lineup:
    """Each array has a row for each prompt of `results`, and a column for each of the router's backends."""

    def __init__(
        self, table: Results, probe: Probe, prices: Mapping[str, Price], reference: str | None, limit: float
    ) -> None:
        is_test, is_biased = table.prompts.in_split("test"), table.prompts.in_split("biased")
        counts = table.prompts.have_text & (is_test if is_test.any() else ~is_biased)
        models = _models_to_route(table, counts, probe)
        self._table = table.only(models)
        self._left_out = [name for name in table.models if name not in models]
        self.table_rows = np.flatnonzero(counts & self._table.is_scored)
        self.results = self._table.take(self.table_rows)
        self.prompts, self.score = self.results.prompts, self.results.score
        self.complete: Bools = np.isfinite(self.score.sum(axis=1))  # so any routing has a known outcome
        if not self.complete.any():
            raise TableError(
                f"no prompt has a score for all of {', '.join(models)}, so routing among them cannot be "
                "measured; choose fewer with --models"
            )

        prediction, self.trained_on = predict_unseen(probe, self.prompts.texts, self.prompts.instructions)
        # The starter probe has no head of a model's own name, and one guess at lengths serves them all.
        heads = [probe.heads.index(name) if name in probe.heads else 0 for name in models]
        self._bill = Bill(self.results, prediction.output_tokens[:, heads], prices)
        offers = [Offer(name, price) for name, price in self._bill.prices.items()]
        self.router = Router(probe, offers, reference, PolicyConfig(max_quality_loss=limit))
        self.probe, self.limit, self.reference = probe, limit, self.router.reference
        self.forecast = self.router.forecast(prediction)
        self.cost_usd = self._bill.cost_usd(self.router, self.forecast)
        self.evidence = Evidence(self.forecast, self.score, self.cost_usd)
        self.hashes = probe.hashes_of(self.prompts.texts, self.prompts.instructions)

    @cached_property
    def bootstrap(self) -> Bootstrap:
        """Every figure sees these draws, so the difference of any two is paired."""
        return Bootstrap.over(self.hashes)

    def single_calls(self, chosen: Ints) -> Delivered:
        picks = np.arange(len(chosen)), chosen
        return Delivered(self.complete, self.score[picks], self.cost_usd[picks], chosen)

    def measure(self, rows: Bools, *ways: Delivered) -> Frontier:
        """On these prompts: a point for the reference, and one for each way of delivering answers."""
        routings = [(way.score[rows], way.cost_usd[rows]) for way in ways]
        return Frontier.of(self.evidence.take(rows), routings, self.bootstrap.take(rows))

    @cached_property
    def baseline_examples(self) -> Examples | None:
        """As many prompts as the probe learned from: its own where the table has them, then others."""
        table, probes_own = self._table, self.probe.held_out.hashes
        hashes = self.probe.hashes_of(table.prompts.texts, table.prompts.instructions)
        labelled = np.unique(hashes[table.is_scored])
        own_first = np.argsort(~np.isin(labelled, probes_own), kind="stable")
        pool = table.take(np.isin(hashes, labelled[own_first[: len(probes_own)]]))
        # Test prompts may be among the others. They get out-of-fold predictions, like any in the pool.
        splits = [None if split == "test" else split for split in pool.prompts.splits]
        try:
            return training_examples(replace(pool, prompts=replace(pool.prompts, splits=splits)))
        except TableError:
            return None

    @cached_property
    def baselines(self) -> dict[str, Forecast]:
        if not (training := self.baseline_examples):
            return {}
        texts = whole_texts(self.prompts.texts, training.jobs and jobs_of(self.prompts.instructions))
        return {
            "tfidf": self._priced(tfidf_prediction(training, texts)),
            "length": self._priced(length_prediction(training, texts)),
        }

    def _priced(self, guess: Prediction) -> Forecast:
        # Where the bill itself rests on the probe's lengths, a baseline gets them too.
        lengths = np.where(self._bill.has_lengths, guess.output_tokens, self.forecast.output_tokens)
        costs = self.router.cost_usd(self.prompts.input_tokens[:, None] * self.router.calls, lengths)
        return Forecast(
            guess.p_success, lengths, costs, self.forecast.eligible, guess.familiar, self.reference
        )

    def notes(self) -> Iterator[str]:
        """What was left out or assumed."""
        splits, prompts, total = self._table.prompts.splits, len(self.results), len(self._table)
        if "test" in splits:
            yield f"Only the test split is reported: {prompts:,} of {total:,} prompts."
        else:
            if biased := splits.count("biased"):
                yield f"Scored traffic is no fair sample, so its {biased:,} prompts are left out."
            if empty := total - biased - prompts:
                yield f"Prompts with no text or no score are left out: {empty:,} of {total:,}."
        if trained_on := self.trained_on.sum():
            yield (
                f"The probe was trained on {'all' if trained_on == prompts else f'{trained_on:,}'} of these "
                "prompts. Each is routed by heads and a cost weight that were fitted without it."
            )
        if (full := self.complete.sum()) < prompts:
            yield f"Routing is measured on the {full:,} of {prompts:,} prompts with a score for every model."
        if full < FEW_PROMPTS:
            yield f"With only {full} prompts, the intervals are too narrow to trust."
        if self._left_out:
            yield f"Left out, for want of a head or of scores: {', '.join(self._left_out)}."
        if is_starter := self.probe.card.stands_for_any_pair:
            yield "The starter probe only aims at the limit. For a promise, train a probe on this table."
        if not (baselines := self.baseline_examples):
            yield f"No TF-IDF or length router: they need {MIN_PROMPTS} varied scores a model to learn from."
        elif len(baselines.texts) < 0.9 * len(self.probe.held_out.hashes) and not is_starter:
            yield (
                f"TF-IDF and length learned from {len(baselines.texts):,} prompts and the probe from "
                f"{len(self.probe.held_out.hashes):,}. For a fair match, add its training rows to the table."
            )
        yield from self._bill.notes(self.cost_usd)


def _models_to_route(table: Results, rows: Bools, probe: Probe) -> list[str]:
    """Those with both a head and scores, the most accurate first."""
    score = dict(zip(table.models, table.score[rows].T, strict=True))
    scored = [name for name in table.models if np.isfinite(score[name]).any()]
    models = [name for name in scored if name in probe.heads or probe.card.stands_for_any_pair]
    if len(models) < 2:
        raise TableError(
            f"routing needs scores for two or more of the probe's models ({', '.join(probe.heads)}), "
            f"but the prompts to evaluate have scores for {', '.join(scored) or 'none'}"
        )
    return sorted(models, key=lambda name: (-round(np.nanmean(score[name]), 9), name))
