"""Fit a route's labels, test the promise on them, and keep the probe if it is proven to save more."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proberoute.learn.examples import MIN_PROMPTS, Examples, Responses
from proberoute.learn.fit import fit_probe
from proberoute.learn.labels import Label
from proberoute.learn.monitor.learning import FITS, z_for
from proberoute.learn.monitor.state import changing, read_state
from proberoute.learn.versions import FitJob, router_of, save_version
from proberoute.probes.errors import ConfigError, TableError
from proberoute.probes.folder import load_probe
from proberoute.probes.prediction import Floats
from proberoute.probes.probe import Probe, Proof
from proberoute.probes.shipped import STARTER_PROBE
from proberoute.router.config import RouterConfig
from proberoute.router.promise import Outlook
from proberoute.store.database import Database
from proberoute.store.learning import newest_labels

_MOST_STALE = 3000
# Even a model that is always wrong keeps the promise, on a small enough share of the requests.
_LEAST_SAVING_A_POINT = 2  # percent of the bill
_MOSTLY = 0.5  # a backend that answered fewer of the prompts would take the others' evidence away


def refit(job: FitJob) -> str:
    """Returns what came of it, for the log."""
    with closing(Database(job.config.store)) as database:
        with database.transaction() as connection:
            before = read_state(connection, job.evidence)
            if not (before and (learning := before.learning) and learning.is_fit_due):
                return "no fit was due"
            fresh, stale = list[Label](), list[Label]()
            for when, stored in newest_labels(connection, job.evidence, time.time(), FITS[-1]):
                if when >= learning.started or len(stale) < _MOST_STALE:
                    (fresh if when >= learning.started else stale).append(Label.from_json(stored))
        outlook, problem = Outlook(prompts=len(fresh)), None
        try:
            models = _models(job, fresh, learning.dropped)
            probe = learn_probe(
                job.config, models, fresh, stale, before.findings.reliability, z_for(learning.labels)
            )
            if promise := router_of(job.config, job.reference, probe).served_promise:
                is_worth_it = promise.saving >= _LEAST_SAVING_A_POINT * promise.loss
                outlook = promise if is_worth_it else replace(promise, saving=0)
        except (TableError, ConfigError) as error:
            problem = str(error)

        with (
            database.transaction() as connection,
            changing(connection, job.evidence, job.route, before, time.time()) as now,
        ):
            assert now.learning
            if (now.learning.started, now.learning.fitted_at) != (learning.started, learning.fitted_at):
                return "overtaken by a retreat, or by another fit"
            now.learning.fit_problem = problem
            if is_promoted := now.learning.add_fit(learning.labels, outlook, time.time()):
                save_version(connection, job.evidence, now.learning.version, probe)
            now.learning.review(now.findings, time.time())
    found = problem or f"{outlook.prompts:,} labels prove a saving of {outlook.saving:.0%}"
    return found + f", as version {now.learning.version}" * is_promoted


def learn_probe(
    config: RouterConfig,
    models: Sequence[str],
    fresh: Sequence[Label],
    stale: Sequence[Label],
    reliability: float,
    z: float,
) -> Probe:
    """The first of `models` is the reference. `stale` labels help to rank prompts, and prove nothing.

    The heads learn from the likeliest scores. The promise rests on fair ones, which are right on average:
    each verdict on agreeing answers is weighed by its chance, and the judge's noise is divided out.
    """
    known = {(each.text, each.instructions) for each in fresh}
    labels = [*fresh, *(each for each in stale if (each.text, each.instructions) not in known)]
    reference_score = _reference_scores(labels)
    likeliest = (reference_score - _figures(labels, models, "gap.likeliest")).clip(0, 1)
    examples = _examples(labels, models, likeliest, len(fresh))
    if (prompts := np.isfinite(examples.fair_score).all(axis=1).sum()) < MIN_PROMPTS:
        raise TableError(f"only {prompts} distinct prompts are labelled, and a fit needs {MIN_PROMPTS}")

    server = config.encoder.server(timeout_s=120) if config.encoder else None
    encoder = load_probe(config.probe or STARTER_PROBE, server).encoder
    # No answer heads: encoding every answer would make each fit, and each served draft, much slower.
    probe = fit_probe(examples, encoder, load_probe(STARTER_PROBE), all_answers=False)

    fair = _examples(
        labels, models, reference_score - _figures(labels, models, "gap.fair") / reliability, len(fresh)
    )
    assert fair.responses
    fair_answers = np.where(np.isfinite(fair.fair_score), fair.responses.score, np.nan)
    gaps = (answer.gap for label in fresh for answer in label.answers.values())
    were_judged = [bool(gap.scores) for gap in gaps if gap.agrees and not gap.is_identical]
    weight = (len(were_judged) + 1) / (sum(were_judged) + 1)  # the guesses that one verdict stands for
    return replace(
        probe,
        card=probe.card.model_copy(update={"proof": Proof(z=z, heaviest_weight=weight / reliability)}),
        held_out=replace(probe.held_out, score=fair.fair_score),
        checks=probe.checks and replace(probe.checks, score=fair_answers),
    )


def _models(job: FitJob, fresh: Sequence[Label], dropped: Sequence[str]) -> list[str]:
    others = [each.name for each in job.config.backends if each.name not in (job.reference, *dropped)]
    counts = {name: sum(name in each.answers for each in fresh) for name in others}
    if not any(counts.values()):
        raise TableError("no backend that is cheaper than the reference has answered")
    return [job.reference, *(name for name in others if counts[name] >= _MOSTLY * max(counts.values()))]


def _reference_scores(labels: Sequence[Label]) -> Floats:
    """As a column. Where all agreed and nothing was judged, it is the mean of such labels as were."""
    unanimous = (each for each in labels if all(one.gap.agrees for one in each.answers.values()))
    usual = fmean([each.reference_score for each in unanimous if each.reference_score is not None] or [1])
    return np.array([[usual if each.reference_score is None else each.reference_score] for each in labels])


def _figures(labels: Sequence[Label], models: Sequence[str], field: str, kind: type = float) -> NDArray[Any]:
    """As (labels, models). Where an answer is missing, a number is NaN and a text is None."""
    read, answers = attrgetter(field), ([each.answers.get(name) for name in models] for each in labels)
    return np.array([[one and read(one) for one in row] for row in answers], kind)


def _examples(labels: Sequence[Label], models: Sequence[str], score: Floats, fresh: int) -> Examples:
    input_tokens, output_tokens, logprob = (
        _figures(labels, models, field) for field in ("input_tokens", "output_tokens", "mean_logprob")
    )
    text, is_billed = _figures(labels, models, "text", object), np.ones(len(models), bool)
    return Examples.from_rows(
        models,
        [each.text for each in labels],
        np.array([each.input_tokens for each in labels], float),
        score,
        input_tokens,
        output_tokens,
        responses=Responses([each.params for each in labels], text, score, output_tokens, logprob, is_billed),
        instructions=[each.instructions for each in labels],
        is_biased=np.arange(len(labels)) >= fresh,
    )
