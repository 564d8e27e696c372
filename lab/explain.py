"""Plans, for a person to read."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from proberoute.probes.conversation import Messages, instructions_of, scoring_text
from proberoute.router.plan import Plan
from proberoute.router.plans.replay import StepUse
from proberoute.router.router import Router

_SHOWN_CHARS = 600
_REASONS = {
    "routed": "the policy's choice",
    "unfamiliar": "the prompt or its instructions are unlike those that the probe learned from",
    "no_text": "there is no text to score",
}


def print_decision(router: Router, messages: Messages) -> None:
    plan = router.route(messages)
    figures = (
        Column(name, justify="right") for name in ("p_success", "output tokens", "cost (USD)", "utility")
    )
    table = Table("", Column("backend", overflow="fold"), *figures, box=box.SIMPLE)
    for each in plan.candidates:
        values = f"{each.p_success:.3f} {each.output_tokens:,.0f} {each.cost_usd:.7f} {each.utility:.3f}"
        table.add_row(">" * (each.name == plan.backend), each.name, *values.split())
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"Backend: {plan.backend} ({plan.reason}: {_REASONS[plan.reason]})")
    if plan.candidates:
        scored = router.probe.scored_text(
            *map(_shortened, (scoring_text(messages), instructions_of(messages)))
        )
        console.print(f"Scored: {scored!r}", soft_wrap=True)  # quoted, so it cannot steer the terminal
        console.print(table)
        reference = plan.candidates[router.reference]
        chosen = plan.candidates[router.names.index(plan.backend)]
        if plan.steps[0].is_held:
            console.print("\n".join(_steps_in_words(router, plan)))
        elif chosen is not reference and reference.cost_usd:
            console.print(
                f"Expected saving: {1 - chosen.cost_usd / reference.cost_usd:.0%} of {reference.name}'s cost."
            )
    console.print(router.summary)


def _shortened(text: str) -> str:
    half = _SHOWN_CHARS // 2
    return f"{text[:half]} … {text[-half:]}" if len(text) > _SHOWN_CHARS else text


def steps_table(steps: Sequence[StepUse]) -> Table:
    figures = (Column(name, justify="right") for name in ("token cap", "asked", "delivered", "USD in 1,000"))
    table = Table(Column("step", overflow="fold"), "role", *figures, box=box.SIMPLE)
    for step in steps:
        cap = f"{step.max_output_tokens:,}" if step.max_output_tokens else ""
        shares = f"{step.asked_share:.0%}", f"{step.delivered_share:.0%}"
        table.add_row(step.backend, step.role, cap, *shares, f"{1000 * step.cost_usd:.3g}")
    return table


def _steps_in_words(router: Router, plan: Plan) -> Iterator[str]:
    for number, step in enumerate(plan.steps):
        if step.check and not number:
            role = (
                f"a draft, delivered at once if its chance of being right is {plan.accept_from:.2f} or more"
            )
        elif step.check:
            role = "a second opinion, if the draft is in doubt"
        elif step.max_output_tokens:
            role = "if no draft will do" if number else "first"
        elif step.backend != router.names[router.reference]:
            role = "if that cap is hit, and no draft can be delivered"
        else:
            role = "if no draft will do" + ", and a cap would risk too much" * (
                not plan.steps[number - 1].check
            )
        cap = f", up to {step.max_output_tokens:,} tokens" if step.max_output_tokens else ""
        cost_usd = plan.candidates[router.names.index(step.backend)].cost_usd
        yield f"{number + 1}. {step.backend}{cap}, about ${cost_usd:.7f}{' uncapped' * bool(cap)}: {role}"
