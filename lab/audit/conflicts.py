"""What a direction follows where correctness and self-judgement disagree (Lu, arXiv 2607.16799).

Every AUROC here is the chance that a right answer which the model rejected is scored above a wrong one which
it endorsed. Above 0.5 follows correctness, and below it follows self-judgement.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from proberoute.lab.audit import crossing
from proberoute.learn.fitting.bootstrap import Bootstrap, Draws, Figure, interval
from proberoute.learn.fitting.metrics import auroc
from proberoute.probes.prediction import Bools, Floats, Ints

CELLS = WRONG_REJECTED, WRONG_ENDORSED, RIGHT_REJECTED, RIGHT_ENDORSED = range(4)
# Each is a weighted sum of the four cells' mean states.
_CONTRASTS = {
    "agreement": (-1, 0, 0, 1),
    "correctness": (-0.5, -0.5, 0.5, 0.5),
    "judgement": (-0.5, 0.5, -0.5, 0.5),
}
DIRECTIONS = ("probe", *_CONTRASTS)


@dataclass(frozen=True)
class Direction:
    by_layer: list[Figure]
    shuffled_by_layer: list[Figure]  # refitted to shuffled cells: the mean and range over shuffles
    # The rest are means over the middle layers.
    auroc: Figure
    shuffled: Figure
    beats_shuffles: bool  # it parts the two conflicts further than any shuffle's fit does
    net_of_length: Figure  # after a straight line in the control is taken off the scores
    net_of_likelihood: Figure


@dataclass(frozen=True)
class Setting:
    directions: dict[str, Direction]
    random: Figure  # the mean and range over random directions


@dataclass(frozen=True)
class Conflicts:
    layers: list[int]
    middle_layers: list[int]
    within: Setting
    across: Setting | None  # None with one task
    length: Figure  # the control alone: longer answers, or likelier ones, are scored higher
    likelihood: Figure


def cells_of(right: Bools, endorsed: Bools) -> Ints:
    cells: Ints = 2 * right.astype(int) + endorsed
    return cells


def measure_conflicts(states: Floats, controls: Floats, cells: Ints, sizes: Sequence[int]) -> Conflicts:
    """`states` is (answers, layers, width), and `controls` each answer's log length and log-likelihood.

    The rows are those of each task in turn. Every figure is a mean over tasks, or over pairs of them.
    """
    tasks = np.split(np.arange(len(cells)), np.cumsum(sizes)[:-1])
    clashes = [rows[np.isin(cells[rows], (RIGHT_REJECTED, WRONG_ENDORSED))] for rows in tasks]
    counts, right = Bootstrap.over(np.arange(len(cells)), crossing.DRAWS).counts, cells >= RIGHT_REJECTED
    bootstraps = [Bootstrap(counts[rows]) for rows in clashes]
    layers = np.arange(1, 1 + states.shape[1])
    # A fixed window, so that no layer is picked for its result.
    middle = (5 * layers >= 2 * layers[-1]) & (5 * layers <= max(4 * layers[-1], 5))

    def on_clashes(scores: Floats, task: int) -> Draws:
        return auroc(scores[clashes[task]], right[clashes[task]].astype(float), bootstraps[task])

    # Sums over pairs of tasks, by setting (within, across), layer and direction. `found` then has the plain
    # scores and those net of each control, by draw. The others have one more direction, the random one,
    # and then the true cells and each shuffle.
    found = np.zeros((2, len(layers), len(DIRECTIONS), 1 + controls.shape[1], 1 + crossing.DRAWS))
    nulls, gaps = np.zeros((2, 2, len(layers), len(DIRECTIONS) + 1, 1 + crossing.SHUFFLES))
    folds, fit = _even_folds(cells, tasks), partial(_directions, crossing.with_shuffles(cells, tasks))
    for layer, source in product(range(len(layers)), range(len(tasks))):
        scores = crossing.scores_from(tasks[source], states[:, layer], folds, fit)
        scores = scores.reshape(len(cells), len(DIRECTIONS) + 1, -1)
        true = scores[:, :-1, 0]
        versions = [true, *(_net_of(each, true, tasks) for each in controls.T if middle[layer])]
        for target, rows in enumerate(clashes):
            at = int(source != target), layer
            nulls[at] += crossing.plain_aurocs(scores[rows], right[rows])
            gaps[at] += crossing.gaps(scores[rows], right[rows])
            for direction, version in product(range(len(DIRECTIONS)), range(len(versions))):
                found[at][direction, version] += on_clashes(versions[version][:, direction], target)

    within = _setting(found[0] / len(tasks), nulls[0, ..., 1:] / len(tasks), gaps[0], middle)
    pairs = len(tasks) * (len(tasks) - 1)
    across = _setting(found[1] / pairs, nulls[1, ..., 1:] / pairs, gaps[1], middle) if pairs else None
    alone = (np.mean([on_clashes(each, task) for task in range(len(tasks))], axis=0) for each in controls.T)
    return Conflicts(layers.tolist(), layers[middle].tolist(), within, across, *map(interval, alone))


def _setting(found: Floats, nulls: Floats, gaps: Floats, middle: Bools) -> Setting:
    directions = {}
    for at, name in enumerate(DIRECTIONS):
        plain, *adjusted = map(interval, found[middle, at].mean(axis=0))
        true, *shuffled = gaps[middle, at].mean(axis=0)
        directions[name] = Direction(
            list(map(interval, found[:, at, 0])),
            list(map(crossing.null_range, nulls[:, at])),
            plain,
            crossing.null_range(nulls[middle, at].mean(axis=0)),
            bool(true > max(shuffled) if plain.value > 0.5 else true < min(shuffled)),
            *adjusted,
        )
    return Setting(directions, crossing.null_range(nulls[middle, -1].mean(axis=0)))


def _directions(all_cells: Floats, features: Floats, rows: Ints) -> Floats:
    """Each of DIRECTIONS and then random ones, for the true cells and then each shuffle."""
    cells = all_cells[rows]
    probe = crossing.probe_weights(features, (cells >= RIGHT_REJECTED).astype(np.float32)[:, :, None])
    members = cells[:, :, None] == np.array(CELLS)
    shares = members / np.maximum(members.sum(axis=0), 1)
    contrasts = (features.T @ (shares @ weights) for weights in _CONTRASTS.values())
    return np.hstack([probe, *contrasts, np.random.default_rng(0).normal(size=probe.shape)], dtype=np.float32)


def _even_folds(cells: Ints, tasks: Sequence[Ints]) -> Ints:
    """Each fold has its share of every cell of every task."""
    order = np.concatenate([rows[np.argsort(cells[rows], kind="stable")] for rows in tasks])
    return order.argsort() % crossing.FOLDS


def _net_of(control: Floats, scores: Floats, tasks: Sequence[Ints]) -> Floats:
    net = scores.astype(float)
    for rows in tasks:
        line = np.column_stack([np.ones(len(rows)), control[rows]])
        net[rows] -= line @ np.linalg.lstsq(line, net[rows], rcond=None)[0]
    return net
