"""The audits' plots. As in the others, no text from a table enters them: tasks go by their number."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from proberoute.lab.audit.conflicts import Conflicts, Setting
from proberoute.lab.audit.curve import RANKS, Curve
from proberoute.lab.audit.transfer import Task
from proberoute.lab.report.plots import INK, LOOK, as_svg, new_axes
from proberoute.learn.fitting.bootstrap import Figure
from proberoute.probes.heads import sigmoid
from proberoute.probes.prediction import Floats

BLUE, ORANGE, GREEN, PINK, GREY = "#0b63b6", "#e69f00", "#009e73", "#cc79a7", "#aab2bd"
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


@matplotlib.rc_context(LOOK)
def transfer(tasks: Sequence[Task]) -> Markup:
    axes = new_axes(8.6, 3.3, "The task tested on", "AUROC")
    numbers = np.arange(1, 1 + len(tasks))
    axes.axhline(0.5, color=INK, linewidth=0.7)
    for at, (name, (_, colour)) in enumerate(TRANSFERS.items()):
        figures = [getattr(task.tested_on, name) for task in tasks]
        _dots(axes, numbers + (at - 1.5) * 0.16, figures, colour, size=4.5 if len(tasks) < 20 else 2)
    axes.set(xticks=numbers[:: 1 + len(tasks) // 30], xlim=(0.4, len(tasks) + 0.6))
    axes.grid(axis="x", visible=False)
    return as_svg(axes)


@matplotlib.rc_context(LOOK)
def by_layer(conflicts: Conflicts, setting: Setting) -> Markup:
    axes, layers = new_axes(5.2, 3.6, "Layer", "AUROC on the conflicts"), conflicts.layers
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
        axes.annotate(words, (0.02, height), xycoords="axes fraction", color="#56606d")
    axes.set(ylim=(0, 1), xlim=(0.4, layers[-1] + 0.6))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return as_svg(axes)


@matplotlib.rc_context(LOOK)
def choice_curve(curve: Curve) -> Markup:
    axes = new_axes(5.2, 3.2, "Cost pressure (rank)", "Sent to the cheap model")
    if curve.slope and curve.intercept is not None:
        ranks = np.linspace(RANKS[0], RANKS[-1], 101)
        axes.plot(ranks, sigmoid(curve.intercept + curve.slope.value * ranks), color=ORANGE, lw=1.6)
    if curve.switch_point:
        axes.axvspan(curve.switch_point.low, curve.switch_point.high, color=GREY, alpha=0.3, lw=0)
        axes.axvline(curve.switch_point.value, color=INK, linewidth=0.8, linestyle="dotted")
    _dots(axes, np.array(RANKS, float), curve.cheap_share, BLUE, size=5)
    axes.set(xticks=RANKS, xlim=(-0.4, RANKS[-1] + 0.4), ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return as_svg(axes)


def _dots(axes: Axes, across: Floats, figures: Sequence[Figure], colour: str, size: float) -> None:
    value, low, high = _columns(figures)
    axes.vlines(across, low, high, colour, lw=size / 4)
    axes.plot(across, value, "o", color=colour, markersize=size)


def _columns(figures: Sequence[Figure]) -> Floats:
    return np.array([(each.value, each.low, each.high) for each in figures]).T
