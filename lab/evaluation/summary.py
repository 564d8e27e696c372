"""What a report opens with: one verdict, one saving in dollars a month, its loss, and what to do next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from proberoute.lab.evaluation.backends import ModelAlone
from proberoute.lab.evaluation.comparison import Comparison
from proberoute.lab.evaluation.promised import Outcome
from proberoute.lab.evaluation.tasks import Subset
from proberoute.lab.evaluation.verdict import WORTHWHILE, Recommendation, is_worthwhile
from proberoute.learn.fitting.bootstrap import Figure
from proberoute.router.router import Router

DEFAULT_MONTHLY_REQUESTS = 100_000
_MOST_NAMED = 3

Choice = Literal["this_probe", "serving_probe", "one_model", "reference"]


@dataclass(frozen=True)
class Summary:
    choice: Choice  # what to serve
    headline: str
    subject: str  # whose figures follow: the choice's or, if that is the reference, routing's
    outcome: Outcome
    monthly_requests: int
    reference_usd: float  # a month, as is the next
    saving_usd: Figure
    next_steps: list[str]


def sum_up(
    verdict: Recommendation,
    comparison: Comparison | None,
    promise: Outcome,
    backends: Sequence[ModelAlone],
    groups: Sequence[Subset],
    router: Router,
    monthly_requests: int,
) -> Summary:
    """Whether to route at all comes first. Only if so does it matter which of two probes is better."""
    reference, limit = backends[router.reference], router.asked.loss_limit
    is_one_model = verdict.advice in ("use_one_model", "try_one_model")
    single = next(each for each in backends if each.name == verdict.model) if is_one_model else None
    choice: Choice
    if comparison and _keeps_serving(verdict, comparison, single, limit):
        choice, subject, outcome = "serving_probe", "The serving probe", comparison.serving.promise
        headline, steps = comparison.verdict.headline, ["Leave `probe:` in router.yaml as it is."]
        steps.append("Compare again when the new probe has learned from more of your recent traffic.")
    elif single:
        choice, subject, outcome, headline = (
            "one_model",
            f"{single.name} alone",
            single.alone,
            verdict.headline,
        )
        steps = [f"Send every request to {single.name}. That needs no router."]
        if verdict.advice == "try_one_model":
            steps.insert(0, "Label more prompts and evaluate again, to show that it keeps the limit.")
    elif verdict.advice == "route":
        choice, subject, outcome = "this_probe", "Routing", promise
        headline = comparison.verdict.headline if comparison else verdict.headline
        steps = list(_steps_to_serve(router, groups))
    else:
        choice, subject, outcome, headline = "reference", "Routing", promise, verdict.headline
        steps = list(_steps_to_improve(verdict, backends, router, is_serving=comparison is not None))
    reference_usd = monthly_requests * reference.alone.cost_usd.value
    saving_usd = Figure(*(reference_usd * share for share in vars(outcome.saving).values()))
    return Summary(choice, headline, subject, outcome, monthly_requests, reference_usd, saving_usd, steps)


def _keeps_serving(
    verdict: Recommendation, comparison: Comparison, single: ModelAlone | None, limit: float
) -> bool:
    if verdict.advice == "route":
        return comparison.verdict.advice != "promote"
    serving = comparison.serving.promise
    beats_single = not single or serving.saving.value > single.alone.saving.value + WORTHWHILE
    is_good = is_worthwhile(serving) and serving.loss.value <= limit and beats_single
    return is_good and comparison.verdict.advice in ("keep", "no_clear_difference")


def _steps_to_serve(router: Router, groups: Sequence[Subset]) -> Iterator[str]:
    if router.probe.card.stands_for_any_pair:
        yield "Run `proberoute train` on this table. The starter probe only aims at the limit."
    yield "Set `probe:` in router.yaml to the probe's folder, and run `proberoute serve` with it."
    if over := [each.name for each in groups if each.routed.loss.low > router.asked.loss_limit]:
        names = ", ".join(over[:_MOST_NAMED]) + " and others" * (len(over) > _MOST_NAMED)
        yield f"The limit is for all prompts together. Give a route of its own to what loses more: {names}."
    yield "Turn on `spot_checks` or `learn`, and watch the real saving and loss on the gateway's page."
    yield from _more_labels(router)


def _steps_to_improve(
    verdict: Recommendation, backends: Sequence[ModelAlone], router: Router, is_serving: bool
) -> Iterator[str]:
    yield f"Send every request to {verdict.model}" + (", in place of either probe." if is_serving else ".")
    if verdict.advice == "over_the_limit" or router.probe.card.stands_for_any_pair:
        yield "Run `proberoute train` on these prompts, and evaluate that probe."
    elif any(each.alone.saving.value > 0 for each in backends):
        yield from _more_labels(router)
        yield "Or evaluate again with a looser `--max-quality-loss`, or with a better cheap model."


def _more_labels(router: Router) -> Iterator[str]:
    promise = router.served_promise
    if promise and promise.more_prompts and not router.probe.card.stands_for_any_pair:
        more = float(f"{promise.more_prompts:.2g}")
        yield f"To save more, label about {more:,.0f} more prompts and train again."
