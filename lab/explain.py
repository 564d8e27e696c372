"""One decision, for a person to read."""

from collections.abc import Iterator

from proberoute.lab.terminal import figures_table, plain_console
from proberoute.learn.versions import History
from proberoute.probes.conversation import Messages, instructions_of, scoring_text
from proberoute.probes.errors import ConfigError
from proberoute.router.config import RouterConfig
from proberoute.router.plan import Plan
from proberoute.router.router import Router
from proberoute.router.routes import load_route
from proberoute.store.database import StoreError
from proberoute.store.reading import Window, reading

_SHOWN_CHARS = 600
_REASONS = {
    "routed": "the policy's choice",
    "unfamiliar": "the prompt or its instructions are unlike those that the probe learned from",
    "no_text": "there is no text to score",
}


def print_decision(whole: RouterConfig, route: str, messages: Messages) -> None:
    config, probe = load_route(whole, route)
    router, say = Router.of(config, probe), plain_console().print
    if not config.learn:
        _print_plan(router, messages)
        say(router.summary)
        return
    try:  # a route that learns never decides by the probe in its config
        with reading(whole.store, Window()) as connection:
            learned, standing = History(connection, route).in_use(config, probe.server)
    except (StoreError, ConfigError) as error:
        learned, standing = None, f"There is no learned version to show: {error}."
    if learned:
        _print_plan(learned, messages)
    else:
        say(f"Backend: {router.names[router.reference]} (learning: no saving is proven)")
    say(standing)


def _print_plan(router: Router, messages: Messages) -> None:
    say, plan = plain_console().print, router.route(messages)
    say(f"Backend: {plan.backend} ({plan.reason}: {_REASONS[plan.reason]})")
    if plan.candidates:
        parts = map(_shortened, (scoring_text(messages), instructions_of(messages)))
        say(f"Scored: {router.probe.scored_text(*parts)!r}")  # quoted, so it cannot steer the terminal
        table = figures_table("  backend", "p_success", "output tokens", "cost (USD)", "utility")
        for each in plan.candidates:
            cells = f"{each.p_success:.3f} {each.output_tokens:,.0f} {each.cost_usd:.7f} {each.utility:.3f}"
            table.add_row(f"{'>' if each.name == plan.backend else ' '} {each.name}", *cells.split())
        say(table)
        chosen, best = plan.candidates[router.names.index(plan.backend)], plan.candidates[router.reference]
        if plan.steps[0].is_held:
            say("\n".join(_steps_in_words(router, plan)))
        elif chosen is not best and best.cost_usd:
            say(f"Expected saving: {1 - chosen.cost_usd / best.cost_usd:.0%} of {best.name}'s cost.")


def _shortened(text: str) -> str:
    half = _SHOWN_CHARS // 2
    return f"{text[:half]} … {text[-half:]}" if len(text) > _SHOWN_CHARS else text


def _steps_in_words(router: Router, plan: Plan) -> Iterator[str]:
    for at, step in enumerate(plan.steps):
        if step.check and not at:
            role = (
                f"a draft, delivered at once if its chance of being right is {plan.accept_from:.2f} or more"
            )
        elif step.check:
            role = "a second opinion, if the draft is in doubt"
        elif step.max_output_tokens:
            role = "if no draft will do" if at else "first"
        elif step.backend != router.names[router.reference]:
            role = "if that cap is hit, and no draft can be delivered"
        elif plan.steps[at - 1].check:
            role = "if no draft will do"
        else:
            role = "if no draft will do, and a cap would risk too much"
        cost = f"about ${plan.candidates[router.names.index(step.backend)].cost_usd:.7f}"
        if step.max_output_tokens:
            cost = f"up to {step.max_output_tokens:,} tokens, {cost} uncapped"
        yield f"{at + 1}. {step.backend}, {cost}: {role}"
