"""The few sentences that say whether to route."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from proberoute.lab.evaluation.backends import ModelAlone
from proberoute.lab.evaluation.lineup import Lineup
from proberoute.lab.evaluation.promised import Outcome, in_words
from proberoute.lab.evaluation.routers import Rival
from proberoute.lab.evaluation.verify import Verify, verify_in_words
from proberoute.lab.statistics.wording import allowance, negated, percent, points, ranged
from proberoute.learn.fitting.bootstrap import Figure

Advice = Literal["route", "use_one_model", "try_one_model", "not_worth_it", "over_the_limit"]

WORTHWHILE = 0.05  # the share of the bill that repays running a router
_MANY_UNFAMILIAR = 0.1


@dataclass(frozen=True)
class Recommendation:
    advice: Advice
    model: str | None  # the one to use instead of a router
    headline: str
    details: list[str]


def judge(
    lineup: Lineup,
    promise: Outcome,
    backends: Sequence[ModelAlone],
    rivals: Mapping[str, Rival],
    unfamiliar: Figure,
    verify: Verify | None,
) -> Recommendation:
    reference, limit = backends[lineup.router.reference], lineup.asked.loss_limit
    allowed = allowance(limit)
    by_saving = sorted(backends, key=lambda backend: -backend.alone.saving.value)
    # Models that save about as much as routing does, or more, and would need no router.
    enough = max(promise.saving.value - WORTHWHILE, WORTHWHILE)
    contenders = [
        each for each in by_saving if each.alone.saving.value >= enough and each.alone.loss.value <= limit
    ]
    single = next((each for each in contenders if each.keeps_limit_alone), None)
    best_buy = next((each for each in by_saving if _looks_the_best_buy(each.alone, promise, limit)), None)

    details = [
        f"Set beforehand to lose at most {allowed} against {reference.name}, routing {in_words(promise)}."
    ]
    if verify:
        details += verify_in_words(verify)
    elif lineup.router.has_plans:
        details.append("That is with one call a request. To measure its plans, add each model's `response`.")
    if limit < promise.loss.value and promise.loss.low <= limit:
        details.append("That loss is over the limit, though by no more than chance could explain.")
    best = min(backends, key=lambda backend: backend.alone.loss.value)
    if best.alone.loss.high < 0:
        details.append(
            f"On these prompts {best.name} is {ranged(negated(best.alone.loss), points, ' points')} more "
            "accurate than the reference. If that is the accuracy you want, name it with --reference."
        )
    if contenders and not single and contenders[0] is not best_buy:
        details.append(
            f"One cheaper model may do: {contenders[0].name} alone {in_words(contenders[0].alone)}. "
            "It would take more prompts to show that it keeps the limit."
        )
    if unfamiliar.value >= _MANY_UNFAMILIAR:
        details.append(
            f"{ranged(unfamiliar, percent)} of these prompts are unlike those the probe learned from, "
            f"so they go to {reference.name}. Train on prompts like these."
        )
    if by_saving[0].alone.saving.value > 0:
        details += _comparisons(
            lineup, verify.prompt_alone if verify and verify.is_default else promise, rivals
        )

    if single:
        details.insert(0, f"{single.name} alone {in_words(single.alone)}.")
        return Recommendation(
            "use_one_model", single.name, f"One cheaper model would do: use {single.name}.", details
        )
    if promise.loss.low > limit:
        details.insert(1, "The promise holds for traffic like the training table. Train again on this one.")
        headline = f"Do not route with this probe: it loses more than the {allowed} allowed."
        return Recommendation("over_the_limit", reference.name, headline, details)
    if best_buy:
        details.insert(
            0,
            f"{best_buy.name} alone {in_words(best_buy.alone)}. It is not clearly less accurate than "
            f"{reference.name}, but it would take more prompts to show that it keeps the limit.",
        )
        headline = f"One cheaper model alone looks the best buy: {best_buy.name} saves more than routing."
        return Recommendation("try_one_model", best_buy.name, headline, details)
    if is_worthwhile(promise):
        change = f"{'loses' if promise.loss.value > 0 else 'gains'} {points(abs(promise.loss.value))} points"
        saves = f"it saves {percent(promise.saving.value)} of the bill and {change} of accuracy"
        opening = "Routing is worth it" if promise.loss.value <= limit else "Routing may be worth it"
        return Recommendation("route", None, f"{opening}: {saves}.", details)
    if by_saving[0].alone.saving.value <= 0:
        reason = f"{reference.name} is already the cheapest model"
    else:
        reason = f"no saving of {WORTHWHILE:.0%} or more can be promised within {allowed} of {reference.name}"
    return Recommendation("not_worth_it", reference.name, f"Routing is not worth it here: {reason}.", details)


def is_worthwhile(routing: Outcome) -> bool:
    return routing.saving.value >= WORTHWHILE and routing.saving.low > 0


def _looks_the_best_buy(alone: Outcome, promise: Outcome, limit: float) -> bool:
    """It saves clearly more than routing does, for a loss that is near the limit and may be only chance."""
    saves_more = alone.saving.low > promise.saving.high + WORTHWHILE
    return saves_more and alone.loss.low <= 0 and alone.loss.value <= 2 * limit


def _comparisons(lineup: Lineup, promise: Outcome, rivals: Mapping[str, Rival]) -> Iterator[str]:
    router = lineup.router
    names = {"blind_mix": "a blind mix of models", "tfidf": "a TF-IDF router"}
    shown = {label: rivals[name] for name, label in names.items() if name in rivals}
    if promise.saving.value >= WORTHWHILE:
        leads = (_lead(rival.promise_is_better_by, label) for label, rival in shown.items())
        opening = "With one call a request, for" if router.has_plans else "For"
        yield f"{opening} the same bill it is {', and '.join(leads)}."
    others = " and ".join(
        f"{label} {ranged(rival.hindsight_saving, percent)}" for label, rival in shown.items()
    )
    yield (
        "In hindsight, with the weight chosen on these very prompts, the probe would save "
        f"{ranged(rivals['utility'].hindsight_saving, percent)}, {others}. These are best cases."
    )
    if (
        (served := router.served_promise)
        and served.more_prompts
        and not router.probe.card.stands_for_any_pair
    ):
        more, saving = float(f"{served.more_prompts:.2g}"), served.saving_with_more
        yield f"About {more:,.0f} more labelled prompts might let the promise save {saving:.0%}."


def _lead(gap: Figure, rival: str) -> str:
    if gap.low > 0:
        return f"{ranged(gap, points, ' points')} better than {rival}"
    if gap.high < 0:
        return f"{ranged(negated(gap), points, ' points')} worse than {rival}"
    return f"not clearly better than {rival} ({points(gap.low)} to {points(gap.high)} points)"
