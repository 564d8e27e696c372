"""Draw the picture of the table in docs/benchmarks/savings.md.

python -m scripts.build_savings_picture
"""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/benchmarks/savings.md"
ROWS = {  # the table's name for each, and the picture's
    "mean of the five": "Mean of five sets",
    "frontier-simpleqa": "SimpleQA",
    "mmlu-pro": "MMLU-Pro",
    "zeroeval": "ZeroEval",
    "routellm-mmlu": "MMLU",
    "routellm-gsm8k": "GSM8K",
    "bfcl": "Tool calls (not in the mean)",
}
BARS = {  # the table's column, with its label and colour
    "saved": ("proberoute", "#0b3d91"),
    "one call, saved": ("proberoute, held to one call a request", "#8ec5ea"),
    "TF-IDF, saved": ("a TF-IDF router", "#e69f00"),
}
_BAR_WIDTH = 0.27


def published() -> dict[str, dict[str, str]]:
    """The cells of the page's first table, by row and column."""
    table = re.findall(r"(?:^\|.*\n)+", PAGE.read_text(), re.MULTILINE)[0]
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {row[0]: dict(zip(heading, row, strict=True)) for row in rows}


def figure_and_interval(cell: str) -> list[float]:
    return [float(number) for number in re.findall(r"-?[\d.]+", cell)]


def draw(table: dict[str, dict[str, str]]) -> Figure:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    axes = figure.subplots()
    places = np.arange(len(ROWS)) + np.array([-0.4, 0, 0, 0, 0, 0, 0.4])  # the first and last stand apart
    for offset, (column, (label, colour)) in enumerate(BARS.items(), -1):
        saved, low, high = np.array([figure_and_interval(table[row][column]) for row in ROWS]).T
        bars = axes.bar(
            places + offset * _BAR_WIDTH,
            saved,
            _BAR_WIDTH,
            yerr=(saved - low, high - saved),
            error_kw={"elinewidth": 0.8, "ecolor": "#777777"},
            color=colour,
            label=label,
        )
        axes.bar_label(bars, fmt="%.0f", padding=2, fontweight="bold" if column == "saved" else "normal")
    losses = [figure_and_interval(table[row]["points lost"])[0] for row in ROWS]
    names = [f"{name}\n{_in_words(loss)}" for name, loss in zip(ROWS.values(), losses, strict=True)]
    axes.set(xticks=places, xticklabels=names, yticks=[], ylim=(0, 100))
    axes.set_title("% of the best model's bill saved, under a promise to lose at most one point", loc="left")
    axes.set_xlabel("Under each set is proberoute's change in accuracy. Lines are 95% intervals.", labelpad=8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(length=0)
    axes.legend(loc="upper center", bbox_to_anchor=(0.55, 1), frameon=False)
    return figure


def _in_words(points_lost: float) -> str:
    return f"{-points_lost:+.1f} points" if points_lost else "no change"


if __name__ == "__main__":
    draw(published()).savefig(PAGE.with_suffix(".png"), dpi=110)
