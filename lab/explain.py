"""One decision, for a person to read."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from proberoute.router.plan import Plan
from proberoute.router.router import Router

_REASONS = {
    "routed": "the policy's choice",
    "unfamiliar": "the prompt is unlike those that the probe learned from",
    "no_text": "there is no text to score",
}


def print_decision(router: Router, decision: Plan) -> None:
    figures = (
        Column(name, justify="right") for name in ("p_success", "output tokens", "cost (USD)", "utility")
    )
    table = Table("", Column("backend", overflow="fold"), *figures, box=box.SIMPLE)
    for each in decision.candidates:
        values = f"{each.p_success:.3f} {each.output_tokens:,.0f} {each.cost_usd:.7f} {each.utility:.3f}"
        table.add_row(">" * (each.name == decision.backend), each.name, *values.split())
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"Backend: {decision.backend} ({decision.reason}: {_REASONS[decision.reason]})")
    if decision.candidates:
        console.print(table)
        reference = decision.candidates[router.reference]
        chosen = decision.candidates[router.names.index(decision.backend)]
        if chosen is not reference and reference.cost_usd:
            console.print(
                f"Expected saving: {1 - chosen.cost_usd / reference.cost_usd:.0%} of {reference.name}'s cost."
            )
    console.print(router.summary)
