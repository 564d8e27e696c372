"""The promise's outcome for each task or client. It holds on the mean, so one can pass the limit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from proberoute.lab.evaluation.lineup import Lineup
from proberoute.lab.evaluation.promised import Delivered, Outcome
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap, Figure, figure, interval

_MOST_TASKS = 100


@dataclass(frozen=True)
class Subset:
    """The prompts of one task, or of one client."""

    name: str
    prompts: int
    routed: Outcome
    bill_share: float  # of the reference's bill for all prompts
    reference_share: Figure
    mean_auroc: Figure | None


def split_by(
    kind: str, labels: Sequence[str | None], lineup: Lineup, delivered: Delivered, bootstrap: Bootstrap
) -> list[Subset]:
    """The largest first. `labels` has each prompt's task or client."""
    if not any(compress(labels, delivered.rows)):
        return []
    names = [label or f"(no {kind})" for label in labels]
    sizes = Counter(compress(names, delivered.rows))
    largest = sorted(sizes, key=lambda name: (-sizes[name], name))[:_MOST_TASKS]
    places = {name: at for at, name in enumerate(largest)}
    task_of = np.array([places.get(name, _MOST_TASKS) for name in names])
    reference, tasks = lineup.router.reference, []
    whole_bill = lineup.cost_usd[delivered.rows, reference].sum()
    for at, name in enumerate(largest + [f"(other {kind}s)"] * (len(sizes) > _MOST_TASKS)):
        rows = delivered.rows & (task_of == at)
        within = bootstrap.take(rows)
        aurocs = metrics.aurocs(lineup.forecast.p_success[rows], lineup.results.score[rows], within)
        tasks.append(
            Subset(
                name=name,
                prompts=int(rows.sum()),
                routed=delivered.outcome(lineup, rows, within),
                bill_share=float(lineup.cost_usd[rows, reference].sum() / (whole_bill or 1)),
                reference_share=interval(within.mean(delivered.backend[rows] == reference)),
                mean_auroc=figure(metrics.mean_over_models(aurocs)),
            )
        )
    return tasks
