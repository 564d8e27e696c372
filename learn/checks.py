"""Learn to check each model's drafts, and keep how its answers fared. The router makes plans from these."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from proberoute.learn.answers import Graded, graded_answers, with_answer_heads
from proberoute.learn.examples import MIN_PROMPTS, Examples, Responses
from proberoute.learn.fitting.answers import logistic_slopes
from proberoute.learn.fitting.regression import cross_fit, sparse_ridge
from proberoute.learn.fitting.views import weighed_ngrams
from proberoute.learn.progress import Progress, counted
from proberoute.probes.answers.checks import EMPTY, INPUTS, LEAST_CHANCE, Checks, inputs_of
from proberoute.probes.answers.signs import AGREEMENTS, Gist
from proberoute.probes.conversation import text_tokens
from proberoute.probes.errors import ConfigError
from proberoute.probes.heads import sigmoid
from proberoute.probes.ngrams import BUCKETS
from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.probes.probe import Probe
from proberoute.router.plans.search import best_buys
from proberoute.router.prices import Price
from proberoute.router.router import Offer, Router

_MOST_DRAFTERS = 12  # agreement is kept for every pair
_MOST_ENCODED = 2000  # answers, unless all are asked for: about two minutes on two cores
_WORDING_PENALTY = 3.0
_LONGEST_ANSWER = 200_000  # tokens. More is a slip in the table, where less may be a runaway worth capping
_LEAST_SPREAD = 0.2
_WORTH_ENCODING = 0.02  # of the check's squared error
_MOSTLY = 0.95


class _Check(NamedTuple):
    """One drafter's part of `Checks`."""

    weights: Floats
    lowest: Floats
    highest: Floats
    wording: Floats
    bias: float
    p_right: Floats


def with_checks(
    probe: Probe,
    examples: Examples,
    prices: Mapping[str, Price | None],
    all_answers: bool | None,
    progress: Progress,
) -> Probe:
    """The encoder reads only the answers that plans would check first, and only if those are few."""
    responses = examples.responses
    assert responses
    graded = graded_answers(examples)
    rates = [price.input + price.output if (price := prices.get(name)) else 0 for name in probe.heads]
    accuracy = np.array([head.accuracy for head in probe.card.heads])
    ranked = [at for at in best_buys(accuracy, np.array(rates)) if at in graded]
    drafters = sorted([at for at in ranked if probe.heads[at] not in examples.sampled][:_MOST_DRAFTERS])
    can_cap = _can_cap(responses, graded)
    if not (graded or can_cap.any()):
        return probe

    gists = {
        head: gists_of(examples.texts, responses, head, graded[head].rows)
        for head in counted(drafters, "Reading the answers", len(drafters), progress)
    }
    agreement = agreements(list(gists.values()), len(examples.texts))
    is_fair, folds = np.isfinite(examples.fair_score), examples.folds
    plain = {head: _fit_check(probe, head, gists[head], graded[head], folds) for head in drafters}

    def checked(probe: Probe) -> Probe:
        fits = [_best_check(probe, head, plain[head], gists[head], graded[head], folds) for head in drafters]
        weights, lowest, highest = np.reshape([fit[:3] for fit in fits], (-1, 3, len(INPUTS))).swapaxes(0, 1)
        checks = Checks(
            drafts=np.isin(range(len(probe.heads)), drafters),
            can_cap=can_cap,
            weights=weights,
            lowest=lowest,
            highest=highest,
            wording=np.reshape([fit.wording for fit in fits], (-1, BUCKETS)),
            bias=np.array([fit.bias for fit in fits]),
            score=np.where(is_fair, responses.score, np.nan),
            output_tokens=np.where(
                responses.output_tokens <= _LONGEST_ANSWER, responses.output_tokens, np.nan
            ),
            p_right=np.reshape([fit.p_right for fit in fits], (-1, len(examples.texts))).T,
            agreement=agreement,
        )
        return replace(probe, checks=checks)

    if all_answers is False:
        return checked(probe)
    encoded = graded
    if all_answers is None:
        probe = checked(probe)
        wanted = _likely_drafters(probe, prices)[:1]
        encoded = {head: graded[head] for head in wanted if len(graded[head].rows) <= _MOST_ENCODED}
    return checked(with_answer_heads(probe, encoded, folds, progress)) if encoded else probe


def gists_of(prompts: Sequence[str], responses: Responses, model: int, rows: Ints) -> dict[int, Gist]:
    text, tokens, logprob = (
        each[:, model] for each in (responses.text, responses.output_tokens, responses.mean_logprob)
    )
    return {
        row: Gist.of(prompts[row], responses.params[row], text[row], tokens[row], logprob[row])
        for row in rows.tolist()
    }


def agreements(gists: Sequence[Mapping[int, Gist]], prompts: int) -> Floats:
    """Between each two models' answers, as (prompts, models, models, AGREEMENTS)."""
    found = np.zeros((prompts, len(gists), len(gists), len(AGREEMENTS)), np.float32)
    for one, own in enumerate(gists):
        for other, theirs in enumerate(gists[:one]):
            if rows := list(own.keys() & theirs.keys()):
                found[rows, one, other] = found[rows, other, one] = [
                    own[row].agreement(theirs[row]) for row in rows
                ]
    return found


def _can_cap(responses: Responses, graded: Mapping[int, Graded]) -> Bools:
    """Lengths that were counted from the text miss any hidden reasoning, and would make a cap look harmless.

    So those that match their texts are trusted only beside a recorded cost.
    """
    is_known = np.isfinite(responses.output_tokens).sum(axis=0)
    can_cap: Bools = is_known >= np.maximum(_MOSTLY * np.isfinite(responses.score).sum(axis=0), MIN_PROMPTS)
    for head, each in graded.items():
        written = text_tokens(answer.text for answer in each.answers).sum()
        thinks = np.nansum(responses.output_tokens[each.rows, head]) > 2 * written
        can_cap[head] &= thinks or responses.is_billed[head]
    return can_cap


def _likely_drafters(probe: Probe, prices: Mapping[str, Price | None]) -> list[int]:
    """The heads that the default policy would draft with. Without prices, the second best model."""
    assert probe.checks
    offers = [Offer(name, price) for name in probe.heads if (price := prices.get(name))]
    if len(offers) < len(probe.heads):
        by_accuracy = np.argsort([-head.accuracy for head in probe.card.heads], kind="stable")
        return [int(head) for head in by_accuracy[1:] if probe.checks.drafts[head]][:1]
    try:
        plans = Router(probe, offers, verify=True).plans
    except ConfigError:  # no model can draft for the best one
        return []
    return list(plans.menu.drafters) if plans else []


def _best_check(
    probe: Probe, head: int, plain: _Check, gists: Mapping[int, Gist], graded: Graded, folds: Ints
) -> _Check:
    """The answer head costs the gateway a pass of the encoder, so it must clearly improve the check."""
    if probe.heads[head] not in probe.checked_heads:
        return plain
    read = _fit_check(probe, head, gists, graded, folds)
    with_it, without = (
        np.nanmean((each.p_right[graded.rows].clip(min=0) - graded.score) ** 2) for each in (read, plain)
    )
    return read if with_it < (1 - _WORTH_ENCODING) * without else plain


def _fit_check(probe: Probe, head: int, gists: Mapping[int, Gist], graded: Graded, folds: Ints) -> _Check:
    rows, labels, read = graded.rows, graded.score[:, None], list(gists.values())
    by_head = probe.answer_heads.p_whole[rows, head] if probe.answer_heads else np.full(len(rows), np.nan)
    inputs = inputs_of(read, probe.held_out.p_success[rows, head], by_head)
    # A sign that training mostly lacked is not used. Where a used one is missing, the answer is no evidence.
    inputs[:, np.isfinite(inputs).mean(axis=0) < _MOSTLY] = 0
    is_complete, centre = np.isfinite(inputs).all(axis=1), np.nanmean(inputs, axis=0)
    inputs = np.where(np.isfinite(inputs), inputs, centre)

    features, rarity = weighed_ngrams([gist.text or " " for gist in read])
    wording = cross_fit(features, labels, folds[rows], partial(sparse_ridge, penalty=_WORDING_PENALTY))
    columns = np.column_stack([inputs, wording.held_out])
    centre, spread = columns.mean(axis=0), columns.std(axis=0)
    # A sign that few answers show would otherwise be scaled up, and escape the penalty.
    least = np.append(np.full(len(INPUTS), _LEAST_SPREAD), 1e-6)
    scale = (spread > 1e-6) / np.maximum(spread, least)
    scaled = np.column_stack([(columns - centre) * scale, np.ones(len(rows))])
    fit = cross_fit(scaled, labels, folds[rows], logistic_slopes)
    slopes = fit.weights[:-1, 0] * scale

    chances = np.maximum(sigmoid(fit.held_out[:, 0].astype(float)), LEAST_CHANCE)
    p_right = np.full(len(folds), np.nan)
    p_right[rows] = np.select(
        [[not gist.text.strip() for gist in read], [gist.is_broken for gist in read], is_complete],
        [EMPTY, 0, chances],
        np.nan,
    )
    return _Check(
        weights=slopes[:-1],
        lowest=inputs.min(axis=0),
        highest=inputs.max(axis=0),
        wording=slopes[-1] * wording.weights[:, 0] * rarity,
        bias=float(fit.weights[-1, 0] - centre @ slopes),
        p_right=p_right,
    )
