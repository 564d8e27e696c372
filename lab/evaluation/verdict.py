"""From the figures to advice: whether to route, what that saves a month, and what to do next."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from proberoute.lab.evaluation.comparison import Comparison
from proberoute.lab.evaluation.figures import ModelAlone, Rival, Subset
from proberoute.lab.evaluation.frontier import Outcome
from proberoute.lab.evaluation.served import Verify
from proberoute.lab.wording import allowance, listed, negated, percent, points, ranged
from proberoute.learn.fitting.bootstrap import Figure
from proberoute.router.plans.replay import TOKENS_A_SECOND
from proberoute.router.router import Router

Advice = Literal["route", "use_one_model", "try_one_model", "not_worth_it", "over_the_limit"]
Choice = Literal["this_probe", "serving_probe", "one_model", "reference"]

WORTHWHILE = 0.05  # the share of the bill that repays running a router
_MANY_UNFAMILIAR = 0.1


@dataclass(frozen=True)
class Recommendation:
    """Whether to route with this probe."""

    advice: Advice
    model: str | None  # the one to use instead of a router
    headline: str
    details: list[str]


@dataclass(frozen=True)
class Summary:
    """What a report opens with: the recommendation and any comparison, as one answer."""

    choice: Choice  # what to serve
    headline: str
    subject: str  # whose figures follow: the choice's or, if that is the reference, routing's
    outcome: Outcome
    monthly_requests: int
    reference_usd: float  # a month, as is the next
    saving_usd: Figure
    next_steps: list[str]


class Adviser:
    def __init__(self, router: Router, promise: Outcome, models: Sequence[ModelAlone]) -> None:
        self.router, self.promise, self.models = router, promise, models
        self.reference, self.limit = models[router.reference], router.asked.loss_limit
        self.by_saving = sorted(models, key=lambda each: -each.alone.saving.value)
        self.has_cheaper_model = self.by_saving[0].alone.saving.value > 0
        # Models that save about as much as routing does, or more, and would need no router.
        enough = max(promise.saving.value - WORTHWHILE, WORTHWHILE)
        self.contenders = [
            each
            for each in self.by_saving
            if each.alone.saving.value >= enough and each.alone.loss.value <= self.limit
        ]
        self.advice, self.instead, self.headline = self._advise()

    def _advise(self) -> tuple[Advice, ModelAlone | None, str]:
        """The advice, the model to use in a router's place, and the headline."""
        reference, loss, allowed = self.reference, self.promise.loss, allowance(self.limit)
        if proven := next((each for each in self.contenders if each.keeps_limit_alone), None):
            return "use_one_model", proven, f"One cheaper model would do: use {proven.name}."
        if loss.low > self.limit:
            headline = f"Do not route with this probe: it loses more than the {allowed} allowed."
            return "over_the_limit", reference, headline
        if likely := next(filter(self._looks_the_best_buy, self.by_saving), None):
            headline = f"One cheaper model alone looks the best buy: {likely.name} saves more than routing."
            return "try_one_model", likely, headline
        if _is_worthwhile(self.promise):
            opening = "Routing is worth it" if loss.value <= self.limit else "Routing may be worth it"
            change = f"{'loses' if loss.value > 0 else 'gains'} {points(abs(loss.value))} points of accuracy"
            saving = percent(self.promise.saving.value)
            return "route", None, f"{opening}: it saves {saving} of the bill and {change}."
        reason = f"no saving of {WORTHWHILE:.0%} or more can be promised within {allowed} of {reference.name}"
        if not self.has_cheaper_model:
            reason = f"{reference.name} is already the cheapest model"
        return "not_worth_it", reference, f"Routing is not worth it here: {reason}."

    def _looks_the_best_buy(self, model: ModelAlone) -> bool:
        """It saves clearly more than routing, for a loss that is near the limit and may be only chance."""
        saves_more = model.alone.saving.low > self.promise.saving.high + WORTHWHILE
        return saves_more and model.alone.loss.low <= 0 and model.alone.loss.value <= 2 * self.limit

    def recommend(
        self, verify: Verify | None, unfamiliar: Figure, rivals: Mapping[str, Rival]
    ) -> Recommendation:
        details = list(self._details(verify, unfamiliar))
        if self.has_cheaper_model:
            single_calls = verify.prompt_alone if verify and verify.is_default else self.promise
            details += _against_rivals(single_calls, rivals, self.router.has_plans)
        return Recommendation(
            self.advice, self.instead.name if self.instead else None, self.headline, details
        )

    def _details(self, verify: Verify | None, unfamiliar: Figure) -> Iterator[str]:
        reference, loss, instead = self.reference.name, self.promise.loss, self.instead
        if instead and self.advice == "use_one_model":
            yield f"{instead.name} alone {instead.alone}."
        elif instead and self.advice == "try_one_model":
            yield (
                f"{instead.name} alone {instead.alone}. It is not clearly less accurate than "
                f"{reference}, but it would take more prompts to show that it keeps the limit."
            )
        allowed = allowance(self.limit)
        yield f"Set beforehand to lose at most {allowed} against {reference}, routing {self.promise}."
        if self.advice == "over_the_limit":
            yield "The promise holds for traffic like the training table. Train again on this one."
        if verify:
            yield from _plans_in_words(verify)
        elif self.router.has_plans:
            yield "That is with one call a request. To measure its plans, add each model's `response`."
        if loss.low <= self.limit < loss.value:
            yield "That loss is over the limit, though by no more than chance could explain."
        best = min(self.models, key=lambda each: each.alone.loss.value)
        if best.alone.loss.high < 0:
            yield (
                f"On these prompts {best.name} is {ranged(negated(best.alone.loss), points, ' points')} more "
                "accurate than the reference. If that is the accuracy you want, name it with --reference."
            )
        if self.contenders and self.advice != "use_one_model" and self.contenders[0] is not instead:
            yield (
                f"One cheaper model may do: {self.contenders[0].name} alone {self.contenders[0].alone}. "
                "It would take more prompts to show that it keeps the limit."
            )
        if unfamiliar.value >= _MANY_UNFAMILIAR:
            yield (
                f"{ranged(unfamiliar, percent)} of these prompts are unlike those the probe learned from, "
                f"so they go to {reference}. Train on prompts like these."
            )

    def sum_up(self, comparison: Comparison | None, subsets: Sequence[Subset], requests: int) -> Summary:
        """Whether to route at all comes first. Only if so does it matter which of two probes is better."""
        choice: Choice
        subject, outcome, headline = "Routing", self.promise, self.headline
        if comparison and self._keeps_serving(comparison):
            choice, subject, outcome = "serving_probe", "The serving probe", comparison.serving.promise
            headline, steps = comparison.verdict.headline, ["Leave `probe:` in router.yaml as it is."]
            steps.append("Compare again when the new probe has learned from more of your recent traffic.")
        elif self.instead is None:
            choice, steps = "this_probe", list(self._steps_to_serve(subsets))
            headline = comparison.verdict.headline if comparison else headline
        elif self.instead is self.reference:
            choice, steps = "reference", list(self._steps_to_improve(is_serving=comparison is not None))
        else:
            choice, subject, outcome = "one_model", f"{self.instead.name} alone", self.instead.alone
            steps = [f"Send every request to {self.instead.name}. That needs no router."]
            if self.advice == "try_one_model":
                steps.insert(0, "Label more prompts and evaluate again, to show that it keeps the limit.")
        reference_usd = requests * self.reference.alone.cost_usd.value
        saving_usd = Figure(*(reference_usd * share for share in vars(outcome.saving).values()))
        return Summary(choice, headline, subject, outcome, requests, reference_usd, saving_usd, steps)

    def _keeps_serving(self, comparison: Comparison) -> bool:
        advice, serving = comparison.verdict.advice, comparison.serving.promise
        if self.instead is None:
            return advice != "promote"
        saves_more = serving.saving.value > self.instead.alone.saving.value + WORTHWHILE
        is_good = _is_worthwhile(serving) and serving.loss.value <= self.limit and saves_more
        return is_good and advice in ("keep", "no_clear_difference")

    def _steps_to_serve(self, subsets: Sequence[Subset]) -> Iterator[str]:
        if self.router.probe.card.stands_for_any_pair:
            yield "Run `proberoute train` on this table. The starter probe only aims at the limit."
        yield "Set `probe:` in router.yaml to the probe's folder, and run `proberoute serve` with it."
        if over := listed([each.name for each in subsets if each.routed.loss.low > self.limit], most=3):
            yield f"The limit is for all prompts together. Give its own route to what loses more: {over}."
        yield "Turn on `spot_checks` or `learn`, and watch the real saving and loss on the gateway's page."
        yield from self._more_labels()

    def _steps_to_improve(self, is_serving: bool) -> Iterator[str]:
        ending = ", in place of either probe." if is_serving else "."
        yield f"Send every request to {self.reference.name}{ending}"
        if self.advice == "over_the_limit" or self.router.probe.card.stands_for_any_pair:
            yield "Run `proberoute train` on these prompts, and evaluate that probe."
        elif self.has_cheaper_model:
            yield from self._more_labels()
            yield "Or evaluate again with a looser `--max-quality-loss`, or with a better cheap model."

    def _more_labels(self) -> Iterator[str]:
        promise = self.router.served_promise
        if promise and promise.more_prompts and not self.router.probe.card.stands_for_any_pair:
            more, saving = float(f"{promise.more_prompts:.2g}"), promise.saving_with_more
            yield f"Label about {more:,.0f} more prompts and train again, which might save {saving:.0%}."


def _is_worthwhile(routing: Outcome) -> bool:
    return routing.saving.value >= WORTHWHILE and routing.saving.low > 0


def _plans_in_words(verify: Verify) -> Iterator[str]:
    plans, opening = verify.whole, "With plans" if verify.is_default else "With `verify: true`"
    yield (
        f"{opening} it {plans.promise}, every call paid for. At {TOKENS_A_SECOND} tokens a second "
        f"that adds {plans.added_wait_s.value:.1f} s to the mean request, and "
        f"{verify.streamed.added_wait_s.value:.1f} s before a stream's first word."
    )
    yield (
        f"With one call a request it {verify.prompt_alone}. Plans change the saving by "
        f"{ranged(plans.saves_more_by, percent)} of the bill."
    )
    yield (
        "These steps are those of the plans as served. On training prompts they can add up to another bill, "
        "since the saving above routes each prompt by plans that were chosen without it."
    )
    for step in verify.steps:
        cap = f", up to {step.max_output_tokens:,} tokens" if step.max_output_tokens else ""
        yield (
            f"Step: {step.backend} ({step.role}{cap}) is asked on {percent(step.asked_share)} of requests, "
            f"answers {percent(step.delivered_share)}, and costs ${1000 * step.cost_usd:.3g} in a thousand."
        )


def _against_rivals(single_calls: Outcome, rivals: Mapping[str, Rival], has_plans: bool) -> Iterator[str]:
    names = {"blind_mix": "a blind mix of models", "tfidf": "a TF-IDF router"}
    shown = {label: rivals[name] for name, label in names.items() if name in rivals}
    if single_calls.saving.value >= WORTHWHILE:
        leads = ", and ".join(_lead(rival.promise_is_better_by, label) for label, rival in shown.items())
        yield f"{'With one call a request, for' if has_plans else 'For'} the same bill it is {leads}."
    others = " and ".join(f"{label} {ranged(one.hindsight_saving, percent)}" for label, one in shown.items())
    yield (
        "In hindsight, with the weight chosen on these very prompts, the probe would save "
        f"{ranged(rivals['utility'].hindsight_saving, percent)}, {others}. These are best cases."
    )


def _lead(gap: Figure, rival: str) -> str:
    if gap.low > 0:
        return f"{ranged(gap, points, ' points')} better than {rival}"
    if gap.high < 0:
        return f"{ranged(negated(gap), points, ' points')} worse than {rival}"
    return f"not clearly better than {rival} ({points(gap.low)} to {points(gap.high)} points)"
