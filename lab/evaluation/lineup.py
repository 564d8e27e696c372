"""Line up a table with a probe: the prompts that count, and what every router predicts for them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from proberoute.lab.evaluation.baselines import length_prediction, tfidf_prediction
from proberoute.lab.evaluation.bill import Bill
from proberoute.lab.examples import training_examples
from proberoute.lab.predict import predict_unseen
from proberoute.lab.tables import Results
from proberoute.learn.examples import MIN_PROMPTS, Examples
from proberoute.probes.errors import TableError
from proberoute.probes.instructions import jobs_of, whole_texts
from proberoute.probes.prediction import Bools, Floats, Ints, Prediction
from proberoute.probes.probe import Probe
from proberoute.router.policies import Forecast, PolicyConfig
from proberoute.router.prices import Price
from proberoute.router.router import Offer, Router

FEW_PROMPTS = 100


@dataclass(frozen=True)
class Lineup:
    """Each array has a row for each prompt of `results`."""

    results: Results
    router: Router
    asked: PolicyConfig
    hashes: Ints
    trained_on: Bools
    complete: Bools  # scored for every model, so that any routing of it has a known outcome
    cost_usd: Floats
    forecast: Forecast
    baselines: dict[str, Forecast]
    baseline_prompts: int  # how many the baselines learned from
    notes: list[str]


def line_up(
    table: Results,
    probe: Probe,
    prices: Mapping[str, Price],
    reference: str | None,
    asked: PolicyConfig,
    with_baselines: bool = True,
) -> Lineup:
    rows = _rows_that_count(table)
    scored = list(compress(table.models, np.isfinite(table.score[rows]).sum(axis=0)))
    models = [name for name in scored if name in probe.heads or probe.card.stands_for_any_pair]
    if len(models) < 2:
        raise TableError(
            f"routing needs scores for two or more of the probe's models ({', '.join(probe.heads)}), "
            f"but the prompts to evaluate have scores for {', '.join(scored) or 'none'}"
        )
    models.sort(key=lambda name: (-round(np.nanmean(table.score[rows, table.models.index(name)]), 9), name))
    table, left_out = _only(table, models), [name for name in table.models if name not in models]
    results = table.take(rows & np.isfinite(table.score).any(axis=1))
    complete = np.isfinite(results.score.sum(axis=1))
    if not complete.any():
        raise TableError(
            f"no prompt has a score for all of {', '.join(models)}, so routing among them cannot be "
            "measured; choose fewer with --models"
        )

    prediction, trained_on = predict_unseen(probe, results.prompts.texts, results.prompts.instructions)
    # The starter probe has no head of a model's own name, and one guess at lengths serves them all.
    columns = [probe.heads.index(name) if name in probe.heads else 0 for name in models]
    bill = Bill(results, prediction.output_tokens[:, columns], prices)
    router = Router(probe, [Offer(*priced) for priced in bill.prices.items()], reference, asked)
    forecast = router.forecast(prediction)
    cost_usd = bill.cost_usd(router, forecast)

    def priced(guess: Prediction) -> Forecast:
        # Where the bill itself rests on the probe's lengths, a baseline gets them too.
        lengths = np.where(bill.has_lengths, guess.output_tokens, forecast.output_tokens)
        costs = router.cost_usd(results.prompts.input_tokens[:, None] * router.calls, lengths)
        return Forecast(guess.p_success, lengths, costs, forecast.eligible, guess.familiar, router.reference)

    baselines = {}
    if training := _baseline_examples(table, probe) if with_baselines else None:
        texts = whole_texts(results.prompts.texts, training.jobs and jobs_of(results.prompts.instructions))
        baselines["tfidf"] = priced(tfidf_prediction(training, texts))
        baselines["length"] = priced(length_prediction(training, texts))

    hashes = probe.hashes_of(results.prompts.texts, results.prompts.instructions)
    learned = len(training.texts) if training else 0
    lineup = Lineup(
        results, router, asked, hashes, trained_on, complete, cost_usd, forecast, baselines, learned, []
    )
    return replace(lineup, notes=[*_notes(lineup, table, left_out), *bill.notes(cost_usd)])


def _rows_that_count(table: Results) -> Bools:
    is_test, is_biased = table.prompts.in_split("test"), table.prompts.in_split("biased")
    counts: Bools = table.prompts.have_text & (is_test if is_test.any() else ~is_biased)
    return counts


def _only(table: Results, models: Sequence[str]) -> Results:
    columns = [table.models.index(name) for name in models]
    arrays: dict[str, Any] = {
        name: array[:, columns] for name, array in vars(table).items() if isinstance(array, np.ndarray)
    }
    return replace(table, models=tuple(models), **arrays)


def _baseline_examples(table: Results, probe: Probe) -> Examples | None:
    """As many prompts as the probe learned from: its own where the table has them, then others."""
    hashes = probe.hashes_of(table.prompts.texts, table.prompts.instructions)
    labelled = np.unique(hashes[np.isfinite(table.score).any(axis=1)])
    own_first = np.argsort(~np.isin(labelled, probe.held_out.hashes), kind="stable")
    pool = table.take(np.isin(hashes, labelled[own_first[: len(probe.held_out.hashes)]]))
    # Test prompts may be among the others. They get out-of-fold predictions, like any in the pool.
    splits = [None if split == "test" else split for split in pool.prompts.splits]
    try:
        return training_examples(replace(pool, prompts=replace(pool.prompts, splits=splits)))
    except TableError:
        return None


def _notes(lineup: Lineup, table: Results, left_out: Sequence[str]) -> Iterator[str]:
    probe, prompts = lineup.router.probe, len(lineup.results)
    if "test" in table.prompts.splits:
        yield f"Only the test split is reported: {prompts:,} of {len(table):,} prompts."
    else:
        if biased := table.prompts.splits.count("biased"):
            yield f"Scored traffic is no fair sample, so its {biased:,} prompts are left out."
        if empty := len(table) - biased - prompts:
            yield f"Prompts with no text or no score are left out: {empty:,} of {len(table):,}."
    if trained_on := lineup.trained_on.sum():
        count = "all" if trained_on == prompts else f"{trained_on:,}"
        yield (
            f"The probe was trained on {count} of these prompts. Each is routed by heads and a cost weight "
            "that were fitted without it."
        )
    if (complete := lineup.complete.sum()) < prompts:
        yield f"Routing is measured on the {complete:,} of {prompts:,} prompts with a score for every model."
    if complete < FEW_PROMPTS:
        yield f"With only {complete} prompts, the intervals are too narrow to trust."
    if left_out:
        yield f"Left out, for want of a head or of scores: {', '.join(left_out)}."
    if probe.card.stands_for_any_pair:
        yield "The starter probe only aims at the limit. For a promise, run `proberoute train` on this table."
    if not lineup.baselines:
        yield f"No TF-IDF or length router: they need {MIN_PROMPTS} varied scores a model to learn from."
    elif lineup.baseline_prompts < 0.9 * len(probe.held_out.hashes) and not probe.card.stands_for_any_pair:
        yield (
            f"TF-IDF and length learned from {lineup.baseline_prompts:,} prompts and the probe from "
            f"{len(probe.held_out.hashes):,}. For a fair match, add its training rows to the table."
        )
