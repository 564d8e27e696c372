"""Say in words what a policy does, and what to expect of it."""

from typing import Any

from proberoute.router.plans.planner import Plans
from proberoute.router.plans.replay import TOKENS_A_SECOND
from proberoute.router.policies import PolicyConfig
from proberoute.router.promise import Outlook, Promise

_FEW_PROMPTS = 1000
_WORTH_SAYING = 0.05  # of the bill


def summarise(
    asked: PolicyConfig,
    promise: Promise[Any] | None,
    reference: str,
    is_estimate: bool,
    plans: Plans | None = None,
) -> str:
    """`promise` is that for single calls."""
    if not plans:
        return _policy_in_words(asked, promise, reference, is_estimate)
    summary = _policy_in_words(asked, plans.promise, reference, is_estimate)
    summary += f" A plan may {menu_in_words(plans)}."
    if plans.stream_wait_s:
        summary += (
            f" At {TOKENS_A_SECOND} tokens a second that adds {plans.added_wait_s:.1f} s to the mean "
            f"request, and {plans.stream_wait_s:.1f} s before a stream's first word."
        )
    return (
        f"{summary} With `verify: false`, one call a request, {_result_of(promise)}." if promise else summary
    )


def menu_in_words(plans: Plans) -> str:
    menu, names, moves = plans.menu, plans.names, []
    first, *others = [names[each] for each in menu.drafters] or [""]
    if first:
        moves.append(f"check a draft by {first}")
    if others:
        moves.append(f"ask {' and then '.join(others)} for a second opinion")
    if menu.cap:
        moves.append(f"stop {names[menu.reference]} at {menu.cap:,} tokens and use a cheaper answer")
    return ", and ".join(moves)


def _policy_in_words(
    asked: PolicyConfig, promise: Promise[Any] | None, reference: str, is_estimate: bool
) -> str:
    if promise is None:
        if asked.threshold is not None:
            return (
                f"The cheapest backend with a chance of success of {asked.threshold:g} or more; no promise."
            )
        return f"The best utility at cost weight {asked.cost_weight:g}; no promise."

    if asked.max_mean_cost_usd is not None:
        limit = f"a mean of at most ${asked.max_mean_cost_usd:g} a request"
    else:
        limit = f"at most {in_points(asked.loss_limit)} of accuracy lost against {reference}"
    result, share = _result_of(promise), promise.policy.share
    if not share:
        result = f"no cheaper routing can be shown to keep that, so everything goes to {reference}"

    if is_estimate:
        return (
            f"Aiming for {limit}. This is an estimate, not a promise: the starter probe has never seen your "
            f"models. On public results for other pairs {result}."
        )
    summary = f"Promise: {limit}, at 95% confidence. On {promise.prompts:,} held-out prompts {result}."
    if asked.max_mean_cost_usd is not None:
        return summary  # a budget saves only what it must, however many labels there are
    if 0 < share < 1:
        drawn = f"{share:.0%} of requests, drawn by lot,"
        summary += f" With so few labelled prompts, only {drawn} may leave {reference}."
    if not promise.more_prompts and not promise.saving and promise.prompts < _FEW_PROMPTS:
        summary += f" A saving usually takes {_FEW_PROMPTS:,} labelled prompts or more."
    return summary + outlook_in_words(promise, asked.loss_limit)


def outlook_in_words(outlook: Outlook, limit: float) -> str:
    """What more labels, or a looser limit, would add. The gateway's learning says it in the same words."""
    enough, words = outlook.saving + _WORTH_SAYING, ""
    if outlook.more_prompts and outlook.saving_with_more >= enough:
        more = float(f"{outlook.more_prompts:.2g}")
        words += f" About {more:,.0f} more labelled prompts might save {outlook.saving_with_more:.0%}."
    for looser, saving in sorted(outlook.savings_by_limit.items()):
        if looser > limit and saving >= enough:
            return f"{words} A limit of {in_points(looser)} would save {saving:.0%}."
    return words


def in_points(limit: float) -> str:
    points = round(limit * 100, 6)
    return f"{points:g} point{'s' * (points != 1)}"


def _result_of(promise: Promise[Any]) -> str:
    change = f"{'lost' if promise.loss >= 0 else 'gained'} {abs(promise.loss) * 100:.1f} points"
    return f"it saved {promise.saving:.0%} and {change}"
