"""The columns of a RESULTS table that come from asking a model more than once."""

import polars as pl
from pydantic import ValidationError

from proberoute.lab.tables.cells import ROW, Cells
from proberoute.probes.error_types import ERROR_TYPES, Sampling
from proberoute.probes.errors import TableError, describe_invalid

SAMPLING_COLUMNS = {"samples_of": "of", "samples_count": "count", "samples_pick": "pick"}


def error_type_columns(cells: Cells) -> list[pl.Series]:
    """For each type, whether a row has it. None at all if no row has any."""
    types = _as_name(cells.spellings("error_type"))
    advice = f"give one of {', '.join(ERROR_TYPES)}, or leave it empty"
    cells.refuse(~types.is_in(ERROR_TYPES).fill_null(True), "error_type", advice)
    return [(types == name).cast(pl.Float64).alias(name) for name in ERROR_TYPES if types.count()]


def sampled_models(cells: Cells) -> dict[str, Sampling]:
    """The models that are several samples of another."""
    columns = pl.DataFrame([cells.names(name) for name in ("model", *SAMPLING_COLUMNS)])
    columns = columns.with_columns(_as_name(cells.spellings("samples_pick")), cells.table[ROW])
    distinct = columns.drop_nulls("samples_of").unique(
        ["model", *SAMPLING_COLUMNS], keep="first", maintain_order=True
    )
    found: dict[str, Sampling] = {}
    for row in distinct.iter_rows(named=True):
        where = f"{cells.path} row {row[ROW]}"
        try:
            sampling = Sampling(**{key: row[name] for name, key in SAMPLING_COLUMNS.items() if row[name]})
        except ValidationError as error:
            raise TableError(f"{where}: samples_{describe_invalid(error)}") from error
        if found.setdefault(row["model"], sampling) != sampling:
            raise TableError(
                f"{where}: an earlier row samples {row['model']} otherwise; give each way a name"
            )
    return found


def _as_name(words: pl.Series) -> pl.Series:
    return words.str.replace_all(r"[\s-]+", "_")
