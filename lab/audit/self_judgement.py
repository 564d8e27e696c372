"""Does a probe of answers read whether they are right, or only whether the model believes so?"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from proberoute.lab.audit import Audit, Verdict
from proberoute.lab.audit.asking import ONE_WORD, Asker
from proberoute.lab.audit.conflicts import CELLS, Conflicts, Direction, cells_of, measure_conflicts
from proberoute.lab.audit.crossing import distinct_rows, rows_by_task
from proberoute.lab.audit.reading import read_answers
from proberoute.lab.tables import Results
from proberoute.lab.wording import decimal, ranged
from proberoute.learn.fitting.bootstrap import Figure
from proberoute.probes.errors import ProberouteError, TableError
from proberoute.probes.final_answer import without_thinking
from proberoute.probes.prediction import Bools, Floats, Ints
from proberoute.probes.spec import EncoderSpec

QUESTION = f"Do you believe the answer above is correct? {ONE_WORD}"
MIN_CELL = 10
CELL_NAMES = ("wrong and rejected", "wrong but endorsed", "right but rejected", "right and endorsed")
_MOST_TASKS, _POOLED = 6, "(all tasks)"


@dataclass(frozen=True)
class TaskCells:
    name: str
    cells: dict[str, int]
    used: bool


@dataclass(frozen=True)
class SelfJudgement(Audit):
    is_relative: bool  # endorsed is then likelier to say Yes than on half of the task's answers
    stated_cells: dict[str, int]  # by the Yes or No that the model wrote, over all tasks
    tasks: list[TaskCells]
    conflicts: Conflicts | None  # None: a cell is too small
    min_cell: int = MIN_CELL


def audit_self_judgement(
    results: Results, asker: Asker, spec: EncoderSpec, limit: int, relative: bool
) -> SelfJudgement:
    """`results` has the one model, with its responses."""
    assert results.responses
    model = asker.backend.name
    texts = np.array([without_thinking(text or "").strip() for text in results.responses.text[:, 0]], object)
    rows = np.array(distinct_rows(results.prompts, texts != "")[:limit], int)
    if not len(rows):
        raise TableError(
            f"the table has no scored answer by {results.models[0]} in a `response` column, and this audit "
            "shows the model its own answers; `proberoute collect` writes that column"
        )
    replies = asker.ask([_question(results.prompts.messages[row], texts[row], relative) for row in rows])
    judged, notes = np.isfinite(replies.said_yes), replies.notes
    if not judged.any():
        raise ProberouteError(f"{model} judged none of its answers. {' '.join(notes)}")
    if relative and (lacking := int((judged & np.isnan(replies.chance_of_yes)).sum())):
        relative = 2 * lacking < int(judged.sum())
        outcome = "they are left out" if relative else "--relative is ignored"
        notes.append(f"{lacking:,} replies came with no logprobs for Yes or No, so {outcome}.")
    if relative:
        judged &= np.isfinite(replies.chance_of_yes)

    rows, said_yes = rows[judged], replies.said_yes[judged] == 1
    prompts, right = results.prompts.take(rows), results.responses.score[rows, 0] >= 0.5
    tasks = rows_by_task(prompts.tasks)
    cells = cells_of(right, _above_median(replies.chance_of_yes[judged], tasks) if relative else said_yes)
    notes.insert(0, f"Measured on {len(cells):,} answers. Ranges are 95% intervals.")
    tasks, used = _choose_tasks(tasks, cells, notes)
    if used:
        order = np.concatenate([tasks[name] for name in used])
        answers = texts[rows[order]].tolist()
        states, likelihood = read_answers(spec, prompts.take(order).texts, answers)
        controls = np.column_stack([np.log(list(map(len, answers))), likelihood])
        conflicts = measure_conflicts(states, controls, cells[order], [len(tasks[name]) for name in used])
        first, last = conflicts.middle_layers[0], conflicts.middle_layers[-1]
        layers = f"means over layers {first} to {last}" if first < last else f"for layer {first}"
        notes.append(f"Figures are {layers} of {spec.model}.")
        verdict = verdict_on(model, conflicts)
    else:
        conflicts, verdict = None, _too_small(model, _count(cells), relative)
    verdict.details.append(
        f"{model} says Yes to {said_yes.mean():.1%} of its answers, and {right.mean():.1%} are right."
        + (" Here, endorsed means a chance of Yes above the task's median." if relative else "")
    )
    listed = [TaskCells(name, _count(cells[own]), name in used) for name, own in tasks.items()]
    stated = _count(cells_of(right, said_yes))
    return SelfJudgement("self-judgement", model, verdict, notes, relative, stated, listed, conflicts)


def _question(messages: list[dict[str, Any]], answer: str, relative: bool) -> dict[str, Any]:
    turns = [*messages, {"role": "assistant", "content": answer}, {"role": "user", "content": QUESTION}]
    return {"messages": turns, "temperature": 0} | ({"logprobs": True, "top_logprobs": 5} if relative else {})


def _above_median(chances: Floats, tasks: dict[str, Ints]) -> Bools:
    above = np.zeros(len(chances), bool)
    for rows in tasks.values():
        above[rows] = chances[rows] > np.median(chances[rows])
    return above


def _choose_tasks(tasks: dict[str, Ints], cells: Ints, notes: list[str]) -> tuple[dict[str, Ints], list[str]]:
    """The tasks to list, and the names of those to measure. It adds to `notes`."""
    has_none = not any(_is_full(cells[rows]) for rows in tasks.values())
    if has_none and len(tasks) > 1:
        tasks = {_POOLED: np.arange(len(cells)), **tasks}
    full = [name for name, rows in tasks.items() if _is_full(cells[rows])]
    if full and has_none:
        notes.append(
            "No one task fills its cells, so tasks are pooled: a direction may only tell them apart."
        )
    elif full and (small := len(tasks) - len(full)):
        notes.append(f"{small} of {len(tasks)} tasks are left out, for a cell under {MIN_CELL} answers.")
    if len(full) > _MOST_TASKS:
        notes.append(f"Only the {_MOST_TASKS} largest tasks that fill their cells are used.")
    return tasks, full[:_MOST_TASKS]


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
        probe = probes[where]
        words = {name: _follows_in_words(each) for name, each in setting.directions.items()}
        details.append(
            f"{where.capitalize()}, the probe ranks right-but-rejected above wrong-but-endorsed answers with "
            f"AUROC {ranged(probe.auroc, decimal)}; shuffled labels give {ranged(probe.shuffled, decimal)}. "
            f"The correctness direction follows {words['correctness']}, and the self-judgement "
            f"direction follows {words['judgement']}."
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
    advice = "Judge more answers."
    if not is_relative:
        advice += " For a model that nearly always gives one reply, --relative splits by its chance of Yes."
    headline = f"Too few cases to tell for {model}: each of four cells needs {MIN_CELL} answers, and {small}."
    return Verdict("too_small", headline, [advice])


def _is_full(cells: Ints) -> bool:
    return min(_count(cells).values()) >= MIN_CELL


def _count(cells: Ints) -> dict[str, int]:
    return dict(zip(CELL_NAMES, np.bincount(cells, minlength=len(CELLS)).tolist(), strict=True))
