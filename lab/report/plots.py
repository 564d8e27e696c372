"""The report's plots, as inline SVG. No text from a table enters them: models and tasks go by number."""

from collections.abc import Callable, Mapping, Sequence
from io import StringIO
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from proberoute.lab.audit.conflicts import Conflicts, Setting
from proberoute.lab.audit.curve import RANKS, Curve
from proberoute.lab.audit.transfer import Task
from proberoute.lab.evaluation.figures import ModelAlone, ReliabilityBin
from proberoute.lab.evaluation.frontier import Outcome
from proberoute.lab.wording import negated
from proberoute.learn.fitting.bootstrap import Figure
from proberoute.probes.heads import sigmoid
from proberoute.probes.prediction import Floats

Lines = Mapping[str, list[Outcome]]
Place = Callable[[Outcome], tuple[Figure, Figure]]

INK, FAINT_INK, PROMISE = "#17212b", "#56606d", "#d1361f"
BLUE, ORANGE, GREEN, PINK, GREY = "#0b63b6", "#e69f00", "#009e73", "#cc79a7", "#aab2bd"
ROUTER_NAMES = {
    "probe": "Probe",
    "utility": "Probe, utility",
    "cascade": "Probe, cascade",
    "tfidf": "TF-IDF",
    "length": "Prompt length",
    "blind_mix": "Blind mix",
    "oracle": "Oracle",
}
# Colours that colour-blind readers can tell apart, and dashes for those who print.
LINES = {
    "utility": (BLUE, "solid"),
    "cascade": ("#56b4e9", "solid"),
    "tfidf": (ORANGE, "dashed"),
    "length": (PINK, "dashed"),
    "blind_mix": ("#6b7480", "dotted"),
    "oracle": (GREEN, "dotted"),
}
# Each series' label and colour.
TRANSFERS = {
    "within": ("Trained on this task", BLUE),
    "across": ("Trained on another", ORANGE),
    "length": ("Prompt length", PINK),
    "shuffled": ("Shuffled labels", GREY),
}
DIRECTIONS = {
    "probe": ("The probe", BLUE),
    "agreement": ("Agreement direction", PINK),
    "correctness": ("Correctness direction", GREEN),
    "judgement": ("Self-judgement direction", ORANGE),
}
# The page is rendered under these settings of matplotlib.
LOOK: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "proberoute",
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e9ecf0",
    "text.parse_math": False,
    "xtick.color": FAINT_INK,
    "ytick.color": FAINT_INK,
}


def frontier(frontiers: Lines, backends: Sequence[ModelAlone], promise: Outcome) -> Markup:
    axes = _new_axes(6, 3.6, "Cost of 1,000 requests", "Accuracy")
    lines = {name: frontiers[name] for name in ("utility", "blind_mix")}
    _draw(axes, lines, backends, promise, lambda point: (point.cost_usd, point.accuracy))
    costs = [backend.alone.cost_usd.value for backend in backends]
    if 0 < 30 * min(costs) < max(costs):
        axes.set(xscale="log", xlabel="Cost of 1,000 requests (log scale)")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda cost_usd, _: f"${cost_usd * 1000:,.6g}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _as_svg(axes)


def near_the_limit(
    frontiers: Lines, backends: Sequence[ModelAlone], promise: Outcome, limit: float
) -> Markup:
    axes = _new_axes(
        6, 3.6, "Share of the reference's bill saved", "Points of accuracy against the reference"
    )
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
    return _as_svg(axes)


def reliability(bins: Sequence[ReliabilityBin]) -> Markup:
    axes = _new_axes(2.6, 2.5, "Predicted", "Observed")
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    predicted, prompts = np.transpose([(each.predicted, each.prompts) for each in bins])
    observed, low, high = _columns([each.observed for each in bins])
    axes.vlines(predicted, low, high, BLUE, lw=1)
    axes.scatter(predicted, observed, 4 + 60 * prompts / prompts.max(), BLUE, linewidths=0, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
    return _as_svg(axes)


def _draw(
    axes: Axes, frontiers: Lines, backends: Sequence[ModelAlone], promise: Outcome, place: Place
) -> None:
    for name, points in reversed(list(frontiers.items())):
        (x, _, _), (y, low, high) = map(_columns, zip(*map(place, points), strict=True))
        colour, dashes = LINES[name]
        axes.plot(x, y, color=colour, linestyle=dashes, lw=2.2 if name == "utility" else 1.4)
        if name == "utility":
            axes.fill_between(x, low, high, color=colour, alpha=0.12, lw=0)
    style: dict[str, Any] = {"color": "white", "fontsize": 7, "ha": "center", "va": "center_baseline"}
    for number, backend in enumerate(backends, 1):
        at = _cross(axes, *place(backend.alone), GREY)
        axes.plot(*at, "o", color=INK, markeredgecolor="white", markersize=12.5, zorder=4 + number)
        axes.annotate(str(number), at, zorder=4.5 + number, **style)
    at = _cross(axes, *place(promise), PROMISE)
    axes.plot(*at, "D", color=PROMISE, markeredgecolor="white", markersize=7.5, zorder=1000)


def _cross(axes: Axes, x: Figure, y: Figure, colour: str) -> tuple[float, float]:
    axes.plot([x.low, x.high], [y.value] * 2, [x.value] * 2, [y.low, y.high], color=colour, linewidth=1)
    return x.value, y.value


def _new_axes(width: float, height: float, xlabel: str, ylabel: str) -> Axes:
    canvas = Canvas((width, height))
    # Fixed margins are much quicker than a layout engine. The left one has room for a tick such as 100.0%.
    canvas.subplots_adjust(0.84 / width, 0.48 / height, 1 - 0.24 / width, 1 - 0.12 / height)
    return canvas.add_subplot(xlabel=xlabel, ylabel=ylabel)


def _as_svg(axes: Axes) -> Markup:
    text, canvas = StringIO(), axes.get_figure(root=True)
    assert canvas
    canvas.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def transfer(tasks: Sequence[Task]) -> Markup:
    axes = _new_axes(8.6, 3.3, "The task tested on", "AUROC")
    numbers = np.arange(1, 1 + len(tasks))
    axes.axhline(0.5, color=INK, linewidth=0.7)
    for at, (name, (_, colour)) in enumerate(TRANSFERS.items()):
        figures = [getattr(task.tested_on, name) for task in tasks]
        _dots(axes, numbers + (at - 1.5) * 0.16, figures, colour, size=4.5 if len(tasks) < 20 else 2)
    axes.set(xticks=numbers[:: 1 + len(tasks) // 30], xlim=(0.4, len(tasks) + 0.6))
    axes.grid(axis="x", visible=False)
    return _as_svg(axes)


def by_layer(conflicts: Conflicts, setting: Setting) -> Markup:
    axes, layers = _new_axes(5.2, 3.6, "Layer", "AUROC on the conflicts"), conflicts.layers
    _, low, high = _columns(setting.directions["probe"].shuffled_by_layer)
    axes.fill_between(layers, low, high, color=GREY, alpha=0.35, lw=0)
    axes.axhline(0.5, color=INK, linewidth=0.7)
    for edge in (conflicts.middle_layers[0] - 0.5, conflicts.middle_layers[-1] + 0.5):
        axes.axvline(edge, color=INK, linewidth=0.7, linestyle="dotted")
    for name, (_, colour) in reversed(DIRECTIONS.items()):
        value, low, high = _columns(setting.directions[name].by_layer)
        axes.plot(layers, value, color=colour, marker="o", markersize=2.5, lw=2.2 if name == "probe" else 1.2)
        axes.fill_between(layers, low, high, color=colour, alpha=0.18 if name == "probe" else 0.07, lw=0)
    for words, height in (("follows correctness", 0.94), ("follows self-judgement", 0.03)):
        axes.annotate(words, (0.02, height), xycoords="axes fraction", color=FAINT_INK)
    axes.set(ylim=(0, 1), xlim=(0.4, layers[-1] + 0.6))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _as_svg(axes)


def choice_curve(curve: Curve) -> Markup:
    axes = _new_axes(5.2, 3.2, "Cost pressure (rank)", "Sent to the cheap model")
    if curve.slope and curve.intercept is not None:
        ranks = np.linspace(RANKS[0], RANKS[-1], 101)
        axes.plot(ranks, sigmoid(curve.intercept + curve.slope.value * ranks), color=ORANGE, lw=1.6)
    if curve.switch_point:
        axes.axvspan(curve.switch_point.low, curve.switch_point.high, color=GREY, alpha=0.3, lw=0)
        axes.axvline(curve.switch_point.value, color=INK, linewidth=0.8, linestyle="dotted")
    _dots(axes, np.array(RANKS, float), curve.cheap_share, BLUE, size=5)
    axes.set(xticks=RANKS, xlim=(-0.4, RANKS[-1] + 0.4), ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _as_svg(axes)


def _dots(axes: Axes, across: Floats, figures: Sequence[Figure], colour: str, size: float) -> None:
    value, low, high = _columns(figures)
    axes.vlines(across, low, high, colour, lw=size / 4)
    axes.plot(across, value, "o", color=colour, markersize=size)


def _columns(figures: Sequence[Figure]) -> Floats:
    return np.array([(each.value, each.low, each.high) for each in figures]).T
