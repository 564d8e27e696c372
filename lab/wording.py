"""Figures as people read them, alike in the verdict and the report. Its templates can call each of these."""

import math
from collections.abc import Callable, Sequence

from proberoute.learn.fitting.bootstrap import Figure


def percent(share: float) -> str:
    return f"{share:z.1%}"


def points(accuracy: float) -> str:
    return f"{accuracy * 100:z.1f}"


def decimal(number: float) -> str:
    return f"{number:z.3f}"


def dollars(usd: float) -> str:
    size = round(abs(usd), 0 if abs(usd) >= 100 else 2)
    return "-" * (usd < 0 < size) + f"${size:,.{2 if 0 < size < 100 else 0}f}"


def dollars_a_thousand(cost_usd: float) -> str:
    """The cost of 1,000 requests, to the cent or to three significant digits."""
    total = cost_usd * 1000
    return f"${total:,.{2 - math.floor(math.log10(total)) if 0 < total < 1 else 2}f}"


def ranged(figure: Figure, style: Callable[[float], str], unit: str = "") -> str:
    return f"{style(figure.value)}{unit} ({style(figure.low)} to {style(figure.high)})"


def negated(figure: Figure) -> Figure:
    return Figure(-figure.value, -figure.high, -figure.low)


def allowance(limit: float) -> str:
    return f"{round(limit * 100, 6):g} point{'s' * (limit != 0.01)}"


def listed(names: Sequence[str], most: int = 10) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
