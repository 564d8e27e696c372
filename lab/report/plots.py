"""The report's plots, as inline SVG. No text from a table enters them: models go by their number."""

from collections.abc import Callable, Mapping, Sequence
from io import StringIO
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from proberoute.lab.evaluation.backends import ModelAlone, ReliabilityBin
from proberoute.lab.evaluation.promised import Outcome
from proberoute.lab.statistics.wording import negated
from proberoute.learn.fitting.bootstrap import Figure

Place = Callable[[Outcome], tuple[Figure, Figure]]

INK, PROMISE = "#17212b", "#d1361f"
# Colours that colour-blind readers can tell apart, and dashes for those who print.
LINES = {
    "utility": ("#0b63b6", "solid"),
    "cascade": ("#56b4e9", "solid"),
    "tfidf": ("#e69f00", "dashed"),
    "length": ("#cc79a7", "dashed"),
    "blind_mix": ("#6b7480", "dotted"),
    "oracle": ("#009e73", "dotted"),
}
LOOK: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "proberoute",
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": "#aab2bd",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e9ecf0",
    "text.parse_math": False,
    "xtick.color": "#56606d",
    "ytick.color": "#56606d",
}


@matplotlib.rc_context(LOOK)
def frontier(
    frontiers: Mapping[str, list[Outcome]], backends: Sequence[ModelAlone], promise: Outcome
) -> Markup:
    axes = new_axes(6, 3.6, "Cost of 1,000 requests", "Accuracy")
    lines = {name: frontiers[name] for name in ("utility", "blind_mix")}
    _draw(axes, lines, backends, promise, lambda point: (point.cost_usd, point.accuracy))
    costs = [backend.alone.cost_usd.value for backend in backends]
    if 0 < 30 * min(costs) < max(costs):
        axes.set(xscale="log", xlabel="Cost of 1,000 requests (log scale)")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda cost_usd, _: f"${cost_usd * 1000:,.6g}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return as_svg(axes)


@matplotlib.rc_context(LOOK)
def near_the_limit(
    frontiers: Mapping[str, list[Outcome]], backends: Sequence[ModelAlone], promise: Outcome, limit: float
) -> Markup:
    axes = new_axes(6, 3.6, "Share of the reference's bill saved", "Points of accuracy against the reference")
    _draw(axes, frontiers, backends, promise, lambda point: (point.saving, negated(point.loss)))
    axes.axhline(-limit, color=PROMISE, linewidth=0.8)
    axes.annotate(
        "limit", (0.01, -limit), (0, -10), ("axes fraction", "data"), "offset points", color=PROMISE
    )
    depth = max(4 * limit, 0.04, 1.2 * promise.loss.high)
    gain = max(-point.loss.low for point in (promise, *frontiers["utility"]))
    axes.set(xlim=(min(promise.saving.low, 0) - 0.03, 1), ylim=(-depth, max(1.1 * gain, depth / 3)))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda change, _: f"{round(change * 100, 6):zg}"))
    return as_svg(axes)


@matplotlib.rc_context(LOOK)
def reliability(bins: Sequence[ReliabilityBin]) -> Markup:
    axes = new_axes(2.6, 2.5, "Predicted", "Observed")
    axes.plot([0, 1], [0, 1], color="#aab2bd", linewidth=0.8)
    colour, most = LINES["utility"][0], max(each.prompts for each in bins)
    predicted, observed = [each.predicted for each in bins], [each.observed for each in bins]
    axes.vlines(predicted, [each.low for each in observed], [each.high for each in observed], colour, lw=1)
    sizes = [4 + 60 * each.prompts / most for each in bins]
    axes.scatter(predicted, [each.value for each in observed], sizes, colour, linewidths=0, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
    return as_svg(axes)


def _draw(
    axes: Axes,
    frontiers: Mapping[str, list[Outcome]],
    backends: Sequence[ModelAlone],
    promise: Outcome,
    place: Place,
) -> None:
    for name, points in reversed(list(frontiers.items())):
        across, up = zip(*map(place, points), strict=True)
        xs, (colour, dashes) = [x.value for x in across], LINES[name]
        axes.plot(
            xs, [y.value for y in up], color=colour, linestyle=dashes, lw=2.2 if name == "utility" else 1.4
        )
        if name == "utility":
            axes.fill_between(xs, [y.low for y in up], [y.high for y in up], color=colour, alpha=0.12, lw=0)
    for number, backend in enumerate(backends, 1):
        x, y = place(backend.alone)
        _cross(axes, x, y, "#aab2bd")
        axes.plot(
            x.value, y.value, "o", color=INK, markeredgecolor="white", markersize=12.5, zorder=4 + number
        )
        style: dict[str, Any] = {"color": "white", "fontsize": 7, "ha": "center", "va": "center_baseline"}
        axes.annotate(str(number), (x.value, y.value), zorder=4.5 + number, **style)
    x, y = place(promise)
    _cross(axes, x, y, PROMISE)
    axes.plot(x.value, y.value, "D", color=PROMISE, markeredgecolor="white", markersize=7.5, zorder=1000)


def _cross(axes: Axes, x: Figure, y: Figure, colour: str) -> None:
    axes.plot([x.low, x.high], [y.value] * 2, [x.value] * 2, [y.low, y.high], color=colour, linewidth=1)


def new_axes(width: float, height: float, xlabel: str, ylabel: str) -> Axes:
    canvas = Canvas((width, height))
    # Fixed margins are much quicker than a layout engine. The left one has room for a tick such as 100.0%.
    canvas.subplots_adjust(0.84 / width, 0.48 / height, 1 - 0.24 / width, 1 - 0.12 / height)
    return canvas.add_subplot(xlabel=xlabel, ylabel=ylabel)


def as_svg(axes: Axes) -> Markup:
    text, canvas = StringIO(), axes.get_figure(root=True)
    assert canvas
    canvas.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])
