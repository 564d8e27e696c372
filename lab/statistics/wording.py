"""Figures as people read them, alike in the verdict and the report."""

import math
from collections.abc import Callable

from proberoute.learn.fitting.bootstrap import Figure

__all__ = [
    "ROUTER_NAMES",
    "allowance",
    "decimal",
    "dollars",
    "dollars_a_thousand",
    "negated",
    "percent",
    "points",
    "ranged",
]

Style = Callable[[float], str]

ROUTER_NAMES = {
    "probe": "Probe",
    "utility": "Probe, utility",
    "cascade": "Probe, cascade",
    "tfidf": "TF-IDF",
    "length": "Prompt length",
    "blind_mix": "Blind mix",
    "oracle": "Oracle",
}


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


def ranged(figure: Figure, style: Style, unit: str = "") -> str:
    return f"{style(figure.value)}{unit} ({style(figure.low)} to {style(figure.high)})"


def negated(figure: Figure) -> Figure:
    return Figure(-figure.value, -figure.high, -figure.low)


def allowance(limit: float) -> str:
    return f"{round(limit * 100, 6):g} point{'s' * (limit != 0.01)}"
