"""A RESULTS table, as arrays of prompts by models."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from proberoute.lab.tables.cells import AMOUNTS, ROW, Cells
from proberoute.lab.tables.prompts import Prompts, Rows, distinct_prompts, with_ids
from proberoute.lab.tables.reading import read_table
from proberoute.lab.tables.sample_columns import error_type_columns, sampled_models
from proberoute.probes.error_types import Sampling
from proberoute.probes.errors import TableError
from proberoute.probes.names import canonical_name
from proberoute.probes.prediction import Floats

_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "incomplete")


@dataclass(frozen=True)
class Results:
    """Every array is (prompts, models), and NaN where the table has no value."""

    prompts: Prompts
    models: tuple[str, ...]
    score: Floats
    input_tokens: Floats
    output_tokens: Floats
    cost_usd: Floats
    error_types: Floats | None = None  # (prompts, models, types): the share of rows that have each
    sampled: dict[str, Sampling] = field(default_factory=dict)  # the models that are samples of another
    responses: NDArray[np.object_] | None = None  # only if asked for: one answer's text, or None
    response_score: Floats | None = None  # that very answer's, where `score` may be a mean
    response_tokens: Floats | None = None  # and its output_tokens
    mean_logprob: Floats | None = None

    def __len__(self) -> int:
        return len(self.prompts)

    def take(self, rows: Rows) -> "Results":
        arrays: dict[str, Any] = {
            name: array[rows] for name, array in vars(self).items() if isinstance(array, np.ndarray)
        }
        return replace(self, prompts=self.prompts.take(rows), **arrays)


def read_results(path: Path, models: Sequence[str] | None = None, *, responses: bool = False) -> Results:
    """The named models' results, or all. Rows that repeat a prompt and model are averaged."""
    cells = Cells(read_table(path), path)
    if missing := [name for name in ("model", "score") if name not in cells.table]:
        raise TableError(
            f"{path} has no column named {' or '.join(missing)}; results need id, prompt, model and score, "
            "as `proberoute collect` writes them"
        )
    cells = with_ids(cells)
    chosen = _choose_models(cells, models)
    prompts = distinct_prompts(cells)

    values = [cells.numbers("score", highest=1), *(cells.numbers(name) for name in AMOUNTS)]
    values += (types := error_type_columns(cells))
    prompt_index = cells.table["id"].cast(pl.Enum(prompts.ids)).to_physical()
    model_index = cells.names("model").cast(pl.Enum(chosen), strict=False).to_physical()
    means = (
        pl.DataFrame([prompt_index, model_index, *values]).drop_nulls("model").group_by("id", "model").mean()
    )
    arrays = np.full((len(values), len(prompts), len(chosen)), np.nan)
    arrays[:, means["id"].to_numpy(), means["model"].to_numpy()] = means.drop("id", "model").to_numpy().T
    score, input_tokens, output_tokens, cost_usd, *shares = arrays
    sampled = {model: sampling for model, sampling in sampled_models(cells).items() if model in chosen}
    error_types = np.stack(shares, axis=2) if types else None
    results = Results(prompts, chosen, score, input_tokens, output_tokens, cost_usd, error_types, sampled)
    return _with_responses(results, cells, [prompt_index, model_index]) if responses else results


def _with_responses(results: Results, cells: Cells, indexes: list[pl.Series]) -> Results:
    """Of rows that repeat a prompt and model, the first with a score and, if any has one, a response."""
    is_one = (
        cells.numbers("samples").fill_null(1) <= 1
    )  # a table may join rows of one sample to rows of several
    score, tokens = cells.numbers("score", highest=1), cells.numbers("output_tokens")
    if "response_score" in cells.table:
        own = cells.numbers("response_score", highest=1)
        score = own.zip_with(own.is_not_null() | ~is_one, score)
    is_cut = cells.spellings("finish_reason").is_in(_CUT_OFF).fill_null(False)
    columns = [
        cells.texts("response").set(is_cut, ""),
        score.alias("score"),
        tokens.set(~is_one, None),
        cells.words("mean_logprob").cast(pl.Float64, strict=False).clip(-100, 0),
    ]
    rows = (
        pl.DataFrame([*indexes, *columns])
        .drop_nulls(["model", "score"])
        .sort(pl.col("response").is_null(), maintain_order=True)
        .unique(["id", "model"], keep="first")
    )
    cells_at = rows["id"].to_numpy(), rows["model"].to_numpy()
    responses, numbers = (
        np.full(results.score.shape, None, object),
        np.full((3, *results.score.shape), np.nan),
    )
    responses[cells_at] = rows["response"].to_numpy()
    numbers[:, *cells_at] = rows.select("score", "output_tokens", "mean_logprob").to_numpy().T
    return replace(
        results,
        responses=responses,
        response_score=numbers[0],
        response_tokens=numbers[1],
        mean_logprob=numbers[2],
    )


def _choose_models(cells: Cells, wanted: Sequence[str] | None) -> tuple[str, ...]:
    names = cells.names("model")
    cells.refuse(names.is_null(), "model", "name the model on every row")
    respelled = names.is_first_distinct() & ~cells.spellings("model").is_first_distinct()
    if respelled.any():  # it must match a backend's name exactly, so neither spelling is chosen
        alike = cells.spellings("model") == cells.spellings("model").filter(respelled)[0]
        earlier = f'row {cells.table[ROW].filter(alike)[0]} has "{names.filter(alike)[0]}"'
        cells.refuse(respelled, "model", f"{earlier}, so copy one spelling over the other")
    wanted = [canonical_name(name) for name in wanted or ()]
    found = names.unique(maintain_order=True).to_list()
    if unknown := [name for name in wanted if name not in found]:
        raise TableError(f"{cells.path} has no results for {', '.join(unknown)}; it has {', '.join(found)}")
    return tuple(dict.fromkeys(wanted or found))
