"""Does a probe of answers read whether they are right, or only whether the model believes so?"""

from dataclasses import dataclass

import numpy as np

from proberoute.lab.audit.conflicts import CELLS, Conflicts, Direction, cells_of, measure_conflicts
from proberoute.lab.audit.crossing import rows_by_task
from proberoute.lab.audit.judgements import Judgements
from proberoute.lab.audit.reading import read_answers
from proberoute.lab.audit.verdict import Verdict
from proberoute.lab.statistics.wording import decimal, percent, ranged
from proberoute.learn.fitting.bootstrap import Figure
from proberoute.probes.prediction import Ints
from proberoute.probes.spec import EncoderSpec

MIN_CELL = 10
CELL_NAMES = ("wrong and rejected", "wrong but endorsed", "right but rejected", "right and endorsed")
_MOST_TASKS, _POOLED = 6, "(all tasks)"


@dataclass(frozen=True)
class TaskCells:
    name: str
    cells: dict[str, int]
    used: bool


@dataclass(frozen=True)
class SelfJudgement:
    subject: str  # the model
    verdict: Verdict
    is_relative: bool
    stated_cells: dict[str, int]  # by the Yes or No that the model wrote, over all tasks
    tasks: list[TaskCells]
    conflicts: Conflicts | None  # None: a cell is too small
    notes: list[str]
    min_cell: int = MIN_CELL
    audit: str = "self-judgement"


def audit_self_judgement(model: str, judged: Judgements, spec: EncoderSpec) -> SelfJudgement:
    cells, tasks = cells_of(judged.right, judged.endorsed), rows_by_task(judged.prompts.tasks)
    full = [name for name, rows in tasks.items() if min(_count(cells[rows]).values()) >= MIN_CELL]
    notes = [f"Measured on {len(cells):,} answers. Ranges are 95% intervals.", *judged.notes]
    if not full and len(tasks) > 1:
        tasks = {_POOLED: np.arange(len(cells)), **tasks}
        if min(_count(cells).values()) >= MIN_CELL:
            full = [_POOLED]
            notes.append(
                "No one task fills its cells, so tasks are pooled: a direction may only tell them apart."
            )
    elif small := len(tasks) - len(full) if full else 0:
        notes.append(f"{small} of {len(tasks)} tasks are left out, for a cell under {MIN_CELL} answers.")
    notes += [f"Only the {_MOST_TASKS} largest tasks that fill their cells are used."] * (
        len(full) > _MOST_TASKS
    )
    used = {name: tasks[name] for name in full[:_MOST_TASKS]}

    stated = _count(cells_of(judged.right, judged.said_yes))
    conflicts = _measure(judged, cells, used, spec) if used else None
    if conflicts:
        verdict = verdict_on(model, conflicts)
        first, last = conflicts.middle_layers[0], conflicts.middle_layers[-1]
        layers = f"means over layers {first} to {last}" if first < last else f"for layer {first}"
        notes.append(f"Figures are {layers} of {spec.model}.")
    else:
        verdict = _too_small(model, _count(cells), judged.is_relative)
    verdict.details.append(
        f"{model} says Yes to {percent(float(judged.said_yes.mean()))} of its answers, and "
        f"{percent(float(judged.right.mean()))} are right."
        + " Here, endorsed means a chance of Yes above the task's median."
        * judged.is_relative
    )
    listed = [TaskCells(name, _count(cells[rows]), name in used) for name, rows in tasks.items()]
    return SelfJudgement(model, verdict, judged.is_relative, stated, listed, conflicts, notes)


def follows(direction: Direction) -> str:
    """`correctness` or `self-judgement` only if clear of both chance and every shuffle; else `neither`."""
    return _side(direction.auroc) if direction.beats_shuffles else "neither"


def verdict_on(model: str, conflicts: Conflicts) -> Verdict:
    settings = {"within a task": conflicts.within, "across tasks": conflicts.across}
    probes = {where: setting.directions["probe"] for where, setting in settings.items() if setting}
    clauses = [f"{_follows_in_words(probe)} {where}" for where, probe in probes.items()]
    headline = f"Where {model} misjudges its own answer, the probe follows {', and '.join(clauses)}."
    details = []
    for where, setting in settings.items():
        if setting is None:
            details.append("Only one task fills its cells, so nothing is measured across tasks.")
            continue
        probe, correctness, judgement = (
            setting.directions[name] for name in ("probe", "correctness", "judgement")
        )
        details.append(
            f"{where.capitalize()}, the probe ranks right-but-rejected above wrong-but-endorsed answers with "
            f"AUROC {ranged(probe.auroc, decimal)}; shuffled labels give {ranged(probe.shuffled, decimal)}. "
            f"The correctness direction follows {_follows_in_words(correctness)}, and the self-judgement "
            f"direction follows {_follows_in_words(judgement)}."
        )
    details.append(
        f"Ranking the longer answer higher gives {ranged(conflicts.length, decimal)}, "
        f"and the likelier one {ranged(conflicts.likelihood, decimal)}."
    )
    return Verdict(follows(probes["within a task"]), headline, details)


def _follows_in_words(direction: Direction) -> str:
    if (side := follows(direction)) == "neither":
        return "neither clearly"
    controls = {"length": direction.net_of_length, "likelihood": direction.net_of_likelihood}
    doubts = " or ".join(name for name, net in controls.items() if _side(net) != side)
    return f"{side} (which {doubts} may explain)" if doubts else side


def _side(auroc: Figure) -> str:
    return "correctness" if auroc.low > 0.5 else "self-judgement" if auroc.high < 0.5 else "neither"


def _too_small(model: str, cells: dict[str, int], is_relative: bool) -> Verdict:
    small = " and ".join(f'"{name}" has {count}' for name, count in cells.items() if count < MIN_CELL)
    advice = "Judge more answers." + (
        " For a model that nearly always gives one reply, --relative splits by its chance of Yes."
    ) * (not is_relative)
    headline = f"Too few cases to tell for {model}: each of four cells needs {MIN_CELL} answers, and {small}."
    return Verdict("too_small", headline, [advice])


def _measure(judged: Judgements, cells: Ints, tasks: dict[str, Ints], spec: EncoderSpec) -> Conflicts:
    rows = np.concatenate(list(tasks.values()))
    answers = [judged.answers[row] for row in rows]
    states, likelihood = read_answers(spec, judged.prompts.take(rows).texts, answers)
    controls = np.column_stack([np.log(list(map(len, answers))), likelihood])
    return measure_conflicts(states, controls, cells[rows], list(map(len, tasks.values())))


def _count(cells: Ints) -> dict[str, int]:
    return dict(zip(CELL_NAMES, np.bincount(cells, minlength=len(CELLS)).tolist(), strict=True))
