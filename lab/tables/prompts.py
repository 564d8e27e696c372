"""A PROMPTS table: each prompt once, with its id and details."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import polars as pl

from proberoute.lab.tables.cells import AMOUNTS, ROW, Cells
from proberoute.lab.tables.prompt_formats import Conversation, parse_conversation
from proberoute.lab.tables.reading import read_table
from proberoute.probes.conversation import estimate_tokens, instructions_of, scoring_text
from proberoute.probes.errors import TableError
from proberoute.probes.prediction import Bools, Floats, Ints

Rows = Ints | Bools | list[int]

_IDENTITY = ("prompt", "messages", "split")  # the rows of one id agree on these
_DIFFICULTY_COLUMNS = ("human_difficulty", "difficulty", "level")
_DIFFICULTY_WORDS = {"easy": "1", "medium": "2", "hard": "3"}
SAMPLING_COLUMNS = {"samples_of": "of", "samples_count": "count", "samples_pick": "pick"}
RESPONSE_COLUMNS = ("response", "response_score", "finish_reason", "mean_logprob")
LABEL_COLUMNS = ("samples", "success_rate", "greedy", "maj_at_k", "pass_at_k", "error_type")
# What `collect` writes for each answer. Any other column describes the prompt, and is carried through.
ANSWER_COLUMNS = ("model", "score", *AMOUNTS, *RESPONSE_COLUMNS, *SAMPLING_COLUMNS, *LABEL_COLUMNS)
# From `export prompts`: the answer that the gateway served, which `collect` need not pay for again.
SERVED_COLUMNS = {
    "served_by": pl.String,
    "served_text": pl.String,
    "served_input_tokens": pl.Int64,
    "served_output_tokens": pl.Int64,
}


@dataclass(frozen=True)
class Prompts:
    ids: list[str]
    texts: list[str]  # what the encoder scores
    instructions: list[str]  # the system and developer turns, and the tools
    params: list[dict[str, Any]]
    input_tokens: Floats  # estimated from the messages, as the gateway does
    messages: list[Conversation]
    references: list[str | None]
    tasks: list[str | None]
    clients: list[str | None]
    cached_tokens: Floats  # of the input, which in real traffic come from the prompt cache
    splits: list[str | None]  # in lower case
    human_difficulty: Floats  # NaN where missing
    columns: pl.DataFrame  # the table's own columns, a row for each prompt

    def __len__(self) -> int:
        return len(self.ids)

    def in_split(self, name: str) -> Bools:
        return np.array([split == name for split in self.splits], bool)

    @property
    def have_text(self) -> Bools:
        return np.array([bool(text.strip()) for text in self.texts], bool)

    def take(self, rows: Rows) -> "Prompts":
        picked = np.arange(len(self))[rows]
        taken: dict[str, Any] = {
            name: [values[row] for row in picked.tolist()] if isinstance(values, list) else values[picked]
            for name, values in vars(self).items()
        }
        return Prompts(**taken)


def read_prompts(path: Path) -> Prompts:
    """One prompt for each distinct id, in the table's order."""
    return read_prompts_and_responses(path)[0]


def read_prompts_and_responses(path: Path) -> tuple[Prompts, pl.DataFrame]:
    """Also the id, model and response of each row that has all three."""
    cells = with_ids(Cells(read_table(path), path))
    responses = pl.DataFrame([cells.table["id"], cells.names("model"), cells.texts("response")])
    return distinct_prompts(cells), responses.drop_nulls()


def with_ids(cells: Cells) -> Cells:
    """Without an id column, prompts are numbered from 1, and in results equal prompts share a number."""
    cells = _respelled(cells)
    ids = cells.words("id")
    if ids.null_count() < len(ids):
        cells.refuse(ids.is_null(), "id", "give every row an id, or remove the column")
        if ids.str.contains(r"^\d+\.0$").all():  # whole numbers that went through a float column
            ids = ids.str.strip_suffix(".0")
        # As first typed, so that an id comes out as the user's other tables have it.
        ids = ids.to_frame().select(pl.col("id").first().over(pl.col("id").str.normalize("NFC"))).to_series()
    else:
        same = [_canonical(cells.table[name]) for name in _IDENTITY if name in cells.table]
        first_row = pl.col(ROW).min().over(same) if "model" in cells.table else pl.col(ROW)
        ids = cells.table.select(first_row.rank("dense").cast(pl.String)).to_series()
    return Cells(cells.table.with_columns(id=ids), cells.path)


def _respelled(cells: Cells) -> Cells:
    """With splits in lower case, and each task as it was first typed."""
    table = cells.table
    if "split" in table:
        table = table.with_columns(cells.spellings("split"))
    if "task" in table:
        tasks = pl.DataFrame({"task": cells.words("task"), "spelling": cells.spellings("task")})
        table = table.with_columns(tasks.select(pl.col("task").first().over("spelling")))
    return Cells(table, cells.path)


def _canonical(column: pl.Series) -> pl.Series:
    """Equal for texts that look the same: macOS stores an accent apart from its letter."""
    return column.str.strip_chars().str.normalize("NFC") if column.dtype == pl.String else column


def distinct_prompts(cells: Cells) -> Prompts:
    table = cells.table.drop(ANSWER_COLUMNS, strict=False)
    # A prompt's details may stand on just one of its rows, but they may not differ between them.
    firsts = table.group_by("id", maintain_order=True).agg(pl.all().first(ignore_nulls=True))
    row_of_id = table["id"].cast(pl.Enum(firsts["id"])).to_physical()
    for name in _IDENTITY:
        if name in table:
            own, first = table[name], firsts[name].gather(row_of_id)
            if (differs := own.is_not_null() & own.ne_missing(first)).any():
                differs &= _canonical(own).ne_missing(_canonical(first))
            cells.refuse(differs, "id", f"an earlier row has this id with another {name}")

    cells = Cells(firsts, cells.path)
    messages, answers = _conversations(cells)
    references = cells.words("reference").fill_null(pl.Series(answers, dtype=pl.String))
    params = [_params(cell) for cell in cells.column("params").to_list()]
    tools = (each.get("tools") or each.get("functions") for each in params)
    return Prompts(
        ids=firsts["id"].to_list(),
        texts=[scoring_text(conversation) for conversation in messages],
        instructions=list(map(instructions_of, messages, tools)),
        params=params,
        input_tokens=np.array([estimate_tokens(conversation) for conversation in messages], dtype=float),
        messages=messages,
        references=references.to_list(),
        tasks=cells.words("task").to_list(),
        clients=cells.words("client").to_list(),
        cached_tokens=cells.numbers("cached_tokens").fill_null(0).to_numpy(),
        splits=cells.words("split").to_list(),
        human_difficulty=_human_difficulty(cells),
        columns=firsts,
    )


def _params(cell: Any) -> dict[str, Any]:
    try:
        params = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        return {}  # `collect` refuses such a cell, so this table's `params` mean something else
    return params if isinstance(params, dict) else {}


def _conversations(cells: Cells) -> tuple[list[Conversation], list[str | None]]:
    prompts, conversations = cells.words("prompt"), cells.column("messages")
    cells.refuse(prompts.is_null() & conversations.is_null(), "prompt", "give a prompt or messages")
    messages, answers = [], []
    for row, prompt, cell in zip(cells.table[ROW], prompts.to_list(), conversations.to_list(), strict=True):
        try:
            plain = [{"role": "user", "content": prompt}], None
            turns, answer = plain if cell is None else parse_conversation(cell)
        except ValueError as error:
            cause = "not JSON" if isinstance(error, orjson.JSONDecodeError) else error
            example = '[{"role": "user", "content": "..."}]'
            raise TableError(f"{cells.path} row {row}: messages is {cause}; write it as {example}") from error
        messages.append(turns)
        answers.append(answer)
    return messages, answers


def _human_difficulty(cells: Cells) -> Floats:
    name = next((name for name in _DIFFICULTY_COLUMNS if name in cells.table), _DIFFICULTY_COLUMNS[0])
    text = cells.words(name).str.to_lowercase().replace(_DIFFICULTY_WORDS).str.replace(r"^level\s*", "")
    levels = text.str.replace(",", ".").cast(pl.Float64, strict=False)
    if name == "human_difficulty":  # the other names may mean something else, so they raise no error
        cells.refuse(text.is_not_null() & levels.is_null(), name, "give a number, or leave it empty")
    return np.where(np.isfinite(numbers := levels.to_numpy()), numbers, np.nan)
