"""The promise's outcome on each task. It holds on the mean, so one task can lose more than the limit."""

from collections import Counter
from dataclasses import dataclass
from itertools import compress

import numpy as np

from proberoute.lab.evaluation.lineup import Lineup
from proberoute.lab.evaluation.promised import Outcome, evidence_of, outcome_of
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap, Figure, figure, interval
from proberoute.probes.prediction import Ints

_MOST_TASKS = 100
_UNNAMED, _OTHERS = "(no task)", "(other tasks)"


@dataclass(frozen=True)
class Task:
    name: str
    prompts: int
    routed: Outcome
    reference_share: Figure
    mean_auroc: Figure | None


def describe_tasks(lineup: Lineup, chosen: Ints, bootstrap: Bootstrap) -> list[Task]:
    """The largest first."""
    names = [task or _UNNAMED for task in lineup.results.prompts.tasks]
    sizes = Counter(compress(names, lineup.complete))
    if set(sizes) == {_UNNAMED}:
        return []
    largest = sorted(sizes, key=lambda name: (-sizes[name], name))[:_MOST_TASKS]
    places = {name: at for at, name in enumerate(largest)}
    task_of = np.array([places.get(name, _MOST_TASKS) for name in names])
    tasks = []
    for at, name in enumerate(largest + [_OTHERS] * (len(sizes) > _MOST_TASKS)):
        rows = lineup.complete & (task_of == at)
        evidence, within = evidence_of(lineup, rows), bootstrap.take(rows)
        aurocs = metrics.aurocs(evidence.forecast.p_success, evidence.score, within)
        tasks.append(
            Task(
                name=name,
                prompts=int(rows.sum()),
                routed=outcome_of(chosen[rows], evidence, within),
                reference_share=interval(within.mean(chosen[rows] == lineup.router.reference)),
                mean_auroc=figure(metrics.mean_over_models(aurocs)),
            )
        )
    return tasks
