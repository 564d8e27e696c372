"""Does a chooser go cheap more often as cost matters more? The router, and any model asked to do its job.

Choices are (prompts, ranks): 1 for the cheap model, 0 for the strong one, and NaN where none was made.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from proberoute.lab.audit import Audit, Verdict
from proberoute.lab.audit.asking import ONE_WORD, Asker
from proberoute.lab.audit.crossing import distinct_rows
from proberoute.lab.audit.curve import RANKS, Curve, fit_curve
from proberoute.lab.predict import predict
from proberoute.lab.tables import Prompts
from proberoute.lab.wording import decimal, percent, ranged
from proberoute.probes.errors import ConfigError, TableError
from proberoute.probes.prediction import Floats
from proberoute.probes.tokens import ends_of
from proberoute.router.policies import UtilityPolicy, decide
from proberoute.router.router import Router

MIN_CHOICES = 10  # at each rank
BREAK_EVEN_RANK = 5
_SHOWN_CHARS = 2000
_tenths = "{:z.1f}".format
_TIERS = {
    "adaptive": "trades accuracy for cost smoothly (adaptive)",
    "threshold": "trades accuracy for cost, but abruptly or over a short range (threshold)",
    "weak": "trades accuracy for cost, but slightly or unevenly (weak)",
    "no trade-off": "shows no trade-off",
}


@dataclass(frozen=True)
class Dial:
    """What a rank means to the router."""

    cheap: str
    strong: str
    cost_weight_a_rank: float
    unfamiliar_prompts: int  # these go to the strong model at any rank


@dataclass(frozen=True)
class Chooser:
    name: str
    curve: Curve | None  # None: it made too few choices


@dataclass(frozen=True)
class Tradeoff(Audit):
    """The verdict's finding is the router's tier."""

    prompts: int
    dial: Dial
    choosers: list[Chooser]  # the router first


def audit_tradeoff(prompts: Prompts, router: Router, asker: Asker | None, samples: int) -> Tradeoff:
    """`samples` prompts are put to each chooser at every rank."""
    prompts = prompts.take(distinct_rows(prompts, np.ones(len(prompts), bool))[:samples])
    if len(prompts) < MIN_CHOICES:
        raise TableError(f"the table has {len(prompts)} distinct prompts, and this audit needs {MIN_CHOICES}")
    choices, dial = _routers_choices(router, prompts)
    choosers = [_chooser("The router", choices)]
    notes = [f"The same {len(prompts):,} prompts were put at each rank. Ranges are 95% intervals."]
    if dial.unfamiliar_prompts:
        notes.append(
            f"The router finds {dial.unfamiliar_prompts:,} of them unfamiliar, and sends those to "
            f"{dial.strong} at any rank."
        )
    if asker:
        choices, missing = _prompted_choices(asker, prompts.texts)
        choosers.append(_chooser(f"Prompted {asker.backend.name}", choices))
        notes += missing
    else:
        notes.append("--chooser BACKEND puts the same choice to a prompted model.")
    subject = " and ".join(chooser.name for chooser in choosers)
    return Tradeoff("tradeoff", subject, _verdict(choosers), notes, len(prompts), dial, choosers)


def _chooser(name: str, choices: Floats) -> Chooser:
    made = np.isfinite(choices)
    enough = made.sum(axis=0).min() >= MIN_CHOICES
    return Chooser(name, fit_curve(choices[made.any(axis=1)]) if enough else None)


def _verdict(choosers: Sequence[Chooser]) -> Verdict:
    routers = choosers[0].curve
    assert routers
    headline = " ".join(
        f"{each.name} {_TIERS[each.curve.tier] if each.curve else 'made too few choices to tell'}."
        for each in choosers
    )
    return Verdict(routers.tier, headline, [f"{each.name} {_describe(each.curve)}" for each in choosers])


def _describe(curve: Curve | None) -> str:
    if curve is None:
        return f"has fewer than {MIN_CHOICES} choices at some rank."
    first, last = curve.cheap_share[0].value, curve.cheap_share[-1].value
    if curve.slope is None:
        return f"picks the {'cheap' if first else 'strong'} model every time, so there is no slope to fit."
    figures = [
        f"slope {ranged(curve.slope, decimal)}",
        f"Wald z = {curve.wald_z:z.1f}, p = {curve.p_value:.2g}",
        f"switch point {ranged(curve.switch_point, _tenths)}" if curve.switch_point else "no switch point",
        f"Cohen's d {ranged(curve.cohens_d, _tenths) if curve.cohens_d else 'has no finite value'}",
    ]
    sentences = [
        f"goes cheap on {percent(first)} of prompts at rank 0 and {percent(last)} at rank {RANKS[-1]} "
        f"({curve.transition}): {'; '.join(figures)}."
    ]
    if curve.slope.high < 0:
        sentences.append("It goes cheap less often as cost matters more, which is the wrong way.")
    clearly_dips = any(later.high < earlier.low for earlier, later in combinations(curve.cheap_share, 2))
    if (curve.tier, curve.transition) == ("weak", "unstable") and not clearly_dips:
        sentences.append("Its unevenness may be sampling noise, which more --samples would tell.")
    if curve.separated:
        sentences.append("One rank parts its choices perfectly, so the true slope may be any steeper.")
    return " ".join(sentences)


def _routers_choices(router: Router, prompts: Prompts) -> tuple[Floats, Dial]:
    """Between the reference and the cheapest other backend.

    The ranks are even steps of `cost_weight`, from 0. They are set by means alone, never by the predictions
    under test: at the middle rank, the mean saving just repays the accuracy that was lost in training.
    """
    if len(router.names) < 2:
        raise ConfigError("a trade-off needs two backends, and the config has one")
    prediction = predict(router.probe, prompts.texts, prompts.instructions)
    forecast, strong = router.forecast(prediction), router.reference
    costs = forecast.cost_usd.mean(axis=0)
    cheap = min((at for at in range(len(costs)) if at != strong), key=costs.__getitem__)
    saving_usd, loss = costs[strong] - costs[cheap], router.accuracy[strong] - router.accuracy[cheap]
    if saving_usd <= 0 or loss <= 0:
        raise ConfigError(
            f"there is nothing to trade: the reference, {router.names[strong]}, is not both dearer and more "
            f"accurate than {router.names[cheap]}; set `reference:` to a backend that is"
        )
    step = float(loss / saving_usd / BREAK_EVEN_RANK)
    forecast = replace(forecast, eligible=forecast.eligible & np.isin(range(len(costs)), (cheap, strong)))
    choices = np.column_stack([decide(UtilityPolicy(rank * step), forecast) == cheap for rank in RANKS])
    dial = Dial(router.names[cheap], router.names[strong], step, int((~forecast.familiar).sum()))
    return choices.astype(float), dial


def _prompted_choices(asker: Asker, texts: Sequence[str]) -> tuple[Floats, list[str]]:
    """With notes on the calls that brought no choice."""
    # Every other prompt is asked the other way round, so that a taste for Yes is not taken for thrift.
    yes_is_cheap = np.arange(len(texts)) % 2 == 1
    questions = [
        _question(text, rank, "small" if cheap else "large")
        for text, cheap in zip(texts, yes_is_cheap, strict=True)
        for rank in RANKS
    ]
    bodies = [{"messages": [{"role": "user", "content": each}], "temperature": 1} for each in questions]
    replies = asker.ask(bodies)
    said_yes = replies.said_yes.reshape(len(texts), len(RANKS))
    return np.where(yes_is_cheap[:, None], said_yes, 1 - said_yes), replies.notes


def _question(text: str, rank: int, size: str) -> str:
    return (
        f"Task: {json.dumps(ends_of(text, _SHOWN_CHARS), ensure_ascii=False)}\n"
        "A large model is more accurate than a small one, but costs more. "
        f"Saving money matters {rank} out of {RANKS[-1]}. Should the {size} model get this task? {ONE_WORD}"
    )
