"""A RESULTS table, as arrays of prompts by models."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl
from pydantic import ValidationError

from proberoute.lab.tables.cells import AMOUNTS, ROW, Cells
from proberoute.lab.tables.prompts import SAMPLING_COLUMNS, Prompts, Rows, distinct_prompts, with_ids
from proberoute.lab.tables.reading import read_table
from proberoute.learn.examples import Responses
from proberoute.probes.error_types import ERROR_TYPES, Sampling
from proberoute.probes.errors import TableError, describe_invalid
from proberoute.probes.names import canonical_name
from proberoute.probes.prediction import Bools, Floats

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
    responses: Responses | None = None  # only if asked for

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def is_scored(self) -> Bools:
        """For each prompt, whether any model has a score."""
        scored: Bools = np.isfinite(self.score).sum(axis=1) > 0
        return scored

    def take(self, rows: Rows) -> "Results":
        picked = np.arange(len(self))[rows]
        responses = self.responses and self.responses.take(picked)
        return replace(_indexed(self, picked), prompts=self.prompts.take(picked), responses=responses)

    def only(self, models: Sequence[str]) -> "Results":
        columns = [self.models.index(name) for name in models]
        responses = self.responses and _indexed(self.responses, np.s_[:, columns])
        if responses:
            responses = replace(responses, is_billed=responses.is_billed[columns])
        return replace(_indexed(self, np.s_[:, columns]), models=tuple(models), responses=responses)


_Holder = TypeVar("_Holder", Results, Responses)


def _indexed(holder: _Holder, index: Any) -> _Holder:
    """With this index taken of each array of prompts by models."""
    arrays = {name: each for name, each in vars(holder).items() if getattr(each, "ndim", 0) > 1}
    return replace(holder, **{name: each[index] for name, each in arrays.items()})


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

    places = [
        cells.table["id"].cast(pl.Enum(prompts.ids)).to_physical(),
        cells.names("model").cast(pl.Enum(chosen), strict=False).to_physical(),
    ]
    values = [cells.numbers("score", highest=1), *map(cells.numbers, AMOUNTS), *_error_type_columns(cells)]
    means = pl.DataFrame([*places, *values]).drop_nulls("model").group_by("id", "model").mean()
    shape = len(prompts), len(chosen)
    score, input_tokens, output_tokens, cost_usd, *shares = _as_arrays(means, shape)
    sampled = {model: sampling for model, sampling in _sampled_models(cells).items() if model in chosen}
    error_types = np.stack(shares, axis=2) if shares else None
    results = Results(prompts, chosen, score, input_tokens, output_tokens, cost_usd, error_types, sampled)
    if not responses:
        return results
    firsts = _first_responses(cells, places)
    text = np.full(shape, None, object)
    text[firsts["id"].to_numpy(), firsts["model"].to_numpy()] = firsts["response"].to_numpy()
    own_score, tokens, logprob = _as_arrays(firsts.drop("response"), shape)
    is_billed = np.isfinite(cost_usd).sum(axis=0) > 0
    return replace(results, responses=Responses(prompts.params, text, own_score, tokens, logprob, is_billed))


def _as_arrays(rows: pl.DataFrame, shape: tuple[int, int]) -> Floats:
    """Each column but `id` and `model`, which say where a row's values go, as (prompts, models)."""
    arrays = np.full((rows.width - 2, *shape), np.nan)
    arrays[:, rows["id"].to_numpy(), rows["model"].to_numpy()] = rows.drop("id", "model").to_numpy().T
    return arrays


def _first_responses(cells: Cells, places: list[pl.Series]) -> pl.DataFrame:
    """Of rows that repeat a prompt and model, the first with a score and, if any has one, a response."""
    is_mean = cells.numbers("samples").fill_null(1) > 1  # its score and tokens are not one answer's
    score = cells.numbers("score", highest=1)
    if "response_score" in cells.table:
        score = cells.numbers("response_score", highest=1).fill_null(score.set(is_mean, None)).alias("score")
    is_cut = cells.spellings("finish_reason").is_in(_CUT_OFF).fill_null(False)
    columns = [
        cells.texts("response").set(is_cut, ""),
        score,
        cells.numbers("output_tokens").set(is_mean, None),
        cells.numbers("mean_logprob", lowest=-np.inf).clip(-100, 0),
    ]
    rows = pl.DataFrame([*places, *columns]).drop_nulls(["model", "score"])
    return rows.sort(pl.col("response").is_null(), maintain_order=True).unique(["id", "model"], keep="first")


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


def _error_type_columns(cells: Cells) -> list[pl.Series]:
    """For each type, whether a row has it. None at all if no row has any."""
    types = _as_name(cells.spellings("error_type"))
    advice = f"give one of {', '.join(ERROR_TYPES)}, or leave it empty"
    cells.refuse(~types.is_in(ERROR_TYPES).fill_null(True), "error_type", advice)
    return [(types == name).cast(pl.Float64).alias(name) for name in ERROR_TYPES if types.count()]


def _sampled_models(cells: Cells) -> dict[str, Sampling]:
    """The models that are several samples of another."""
    columns = pl.DataFrame([cells.names(name) for name in ("model", *SAMPLING_COLUMNS)])
    columns = columns.with_columns(_as_name(cells.spellings("samples_pick")), cells.table[ROW])
    columns = columns.drop_nulls("samples_of").filter(pl.struct(pl.exclude(ROW)).is_first_distinct())
    found: dict[str, Sampling] = {}
    for row in columns.iter_rows(named=True):
        where, model = f"{cells.path} row {row[ROW]}", row["model"]
        try:
            sampling = Sampling(**{key: row[name] for name, key in SAMPLING_COLUMNS.items() if row[name]})
        except ValidationError as error:
            raise TableError(f"{where}: samples_{describe_invalid(error)}") from error
        if found.setdefault(model, sampling) != sampling:
            raise TableError(f"{where}: an earlier row samples {model} otherwise; give each way a name")
    return found


def _as_name(words: pl.Series) -> pl.Series:
    return words.str.replace_all(r"[\s-]+", "_")
