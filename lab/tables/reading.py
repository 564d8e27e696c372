"""Read a file's cells, in whichever format its extension names."""

import csv
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import fastexcel
import polars as pl
from pydantic_core import from_json, to_json

from proberoute.lab.tables.cells import ROW
from proberoute.lab.tables.prompt_formats import flatten_record
from proberoute.lab.tables.writing import unescape_formulas
from proberoute.probes.errors import TableError
from proberoute.probes.names import canonical_name

HEADER_SEARCH_ROWS = 50
_CHUNK_ROWS = 5_000  # Python objects take several times the memory of a frame, so few are kept at once


def read_table(path: Path) -> pl.DataFrame:
    """The rows that hold anything, under tidied column names. Column ROW has their numbers in the file."""
    read = _READERS.get(path.suffix.lower())
    if read is None:
        raise TableError(f"{path}: unknown kind of table; end its name in one of {', '.join(_READERS)}")
    try:
        if path.stat().st_size == 0:
            raise TableError(f"{path} is empty")
        table = read(path)
    except UnicodeError as error:
        raise TableError(f'{path} is not UTF-8 text; save it as UTF-8 (in Excel, "CSV UTF-8")') from error
    except OSError as error:
        raise TableError(f"cannot read {path}: {error.strerror or error}") from error
    except (pl.exceptions.PolarsError, fastexcel.FastExcelError) as error:
        raise TableError(f"cannot read {path}: {str(error).splitlines()[0]}") from error

    table = table.with_columns(pl.when(pl.col(pl.String).str.contains(r"\S")).then(pl.col(pl.String)))
    if table.width > 1:
        table = table.filter(pl.any_horizontal(pl.exclude(ROW).is_not_null()))
    if table.is_empty():
        raise TableError(f"{path} has no rows")
    if not _is_header(table.columns):
        raise _no_header(path, [table.drop(ROW).columns])
    return table


def _tidy(name: str | None) -> str:
    return "_".join(canonical_name(name or "").lower().replace("-", " ").split())


def _is_header(cells: Iterable[str | None]) -> bool:
    return any(_tidy(cell) in ("prompt", "messages") for cell in cells)


def _no_header(path: Path, rows: Iterable[Sequence[str | None]]) -> TableError:
    """The first of the fullest rows is probably the header that was meant."""
    fullest = max(([cell.strip()[:30] for cell in row if cell] for row in rows), key=len, default=[])
    found = f"it has {', '.join(fullest[:20])}. Rename the one that holds the prompts"
    return TableError(
        f"{path} needs a column named prompt or messages; {found if fullest else 'it is empty'}"
    )


def _named(cells: pl.DataFrame, header: Sequence[str | None], path: Path) -> pl.DataFrame:
    """Give the columns the header's names, and drop those that have none."""
    names = [_tidy(name) for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise TableError(f"{path} has two columns named {repeated[0]}; rename or remove one")
    columns = zip(cells.drop(ROW), names, strict=True)
    return pl.DataFrame([cells[ROW], *(column.alias(name) for column, name in columns if name)])


def _read_parquet(path: Path) -> pl.DataFrame:
    cells = pl.read_parquet(path, glob=False)
    return _named(cells.with_row_index(ROW, 1), cells.columns, path)


def _read_xlsx(path: Path) -> pl.DataFrame:
    logging.getLogger("fastexcel").setLevel(logging.ERROR)  # it warns of every empty column
    workbook, tops = fastexcel.read_excel(path), []
    for name in workbook.sheet_names:
        load = partial(workbook.load_sheet, name, header_row=None, schema_sample_rows=None)
        top = load(skip_rows=0, n_rows=HEADER_SEARCH_ROWS, dtypes="string").to_polars()
        tops += top.rows()
        for row, header in enumerate(top.rows(), 1):
            if _is_header(header):
                # Read as text, numbers would keep only nine decimals. A column's type is its cells' own.
                return _named(load(skip_rows=row).to_polars().with_row_index(ROW, row + 1), header, path)
    raise _no_header(path, tops)


def _read_csv(path: Path) -> pl.DataFrame:
    csv.field_size_limit(2**31 - 1)
    with path.open(encoding="utf-8-sig") as file:
        header_row, header, separator = _find_header(file, path)
        schema = {ROW: pl.UInt32(), **{str(column): pl.String() for column in range(len(header))}}
        rows = _csv_rows(file, separator, header, header_row + 1, path)
        chunks = [pl.DataFrame(chunk, schema=schema, orient="row") for chunk in _chunks(rows)]
    return unescape_formulas(_named(pl.concat([pl.DataFrame(schema=schema), *chunks]), header, path))


def _find_header(lines: Iterator[str], path: Path) -> tuple[int, list[str], str]:
    """Read past any title to the header, which also shows the separator."""
    tops = []
    for row, line in enumerate(islice(lines, HEADER_SEARCH_ROWS), 1):
        for separator in "\t" if path.suffix.lower() == ".tsv" and "\t" in line else ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if _is_header(cells):
                # With one column nothing is separated, so a comma in an unquoted prompt is only a comma.
                return row, cells, separator if len(cells) > 1 else "\x1f"
            if row == 1:  # in later rows, a prompt's own commas would pass for columns
                tops.append(cells)
    raise _no_header(path, tops)


def _csv_rows(
    lines: Iterator[str], separator: str, header: list[str], first_row: int, path: Path
) -> Iterator[list[Any]]:
    width, row = len(header), first_row - 1
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row, cells in enumerate(reader, first_row):
            if len(cells) != width:
                if "".join(cells[width:]).strip():
                    raise TableError(
                        f"{path} row {row}: {len(cells)} cells under a header of {width}; "
                        f"put double quotes around text that holds {separator!r}"
                    )
                cells = (cells + [""] * width)[:width]
            yield [row, *cells]
    except csv.Error as error:
        raise TableError(
            f'{path} row {row + 1}: a quoted cell does not end properly ({error}); write a " inside one as ""'
        ) from error


def _read_jsonl(path: Path) -> pl.DataFrame:
    with path.open(encoding="utf-8-sig") as file:
        records = (_jsonl_record(line, row, path) for row, line in enumerate(file, 1) if line.strip())
        chunks = [_records_as_text(chunk) for chunk in _chunks(records)]
    return pl.concat([pl.DataFrame(schema={ROW: pl.UInt32}), *chunks], how="diagonal")


def _jsonl_record(line: str, row: int, path: Path) -> dict[str, Any]:
    try:
        record = from_json(line)  # unlike orjson, it takes the NaN that Python writes for a missing score
    except ValueError as error:
        cause = str(error).partition(" at line")[0]
        raise TableError(f"{path} row {row}: not JSON ({cause}); give one object a line") from error
    if not isinstance(record, dict):
        raise TableError(f'{path} row {row}: not a JSON object; write it as {{"prompt": "..."}}')
    return flatten_record(record) | {ROW: row}


def _records_as_text(records: list[dict[str, Any]]) -> pl.DataFrame:
    """Every value as text, as in a CSV, so that rows need not agree on a field's type."""
    columns: dict[str, pl.Series] = {}
    for key in {key: None for record in records for key in record}:
        name, texts = (
            _tidy(key),
            pl.Series([_as_text(record.get(key)) for record in records], dtype=pl.String),
        )
        columns[name] = columns[name].fill_null(texts) if name in columns else texts
    return pl.DataFrame(columns).cast({ROW: pl.UInt32})


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return None if isinstance(value, float) and math.isnan(value) else to_json(value).decode()


def _read_text(path: Path) -> pl.DataFrame:
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    return pl.DataFrame({"prompt": [line.strip() for line in lines]}).with_row_index(ROW, 1)


def _chunks(rows: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(rows, _CHUNK_ROWS)), [])


_READERS: dict[str, Callable[[Path], pl.DataFrame]] = {
    ".parquet": _read_parquet,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".xlsx": _read_xlsx,
    ".txt": _read_text,
}
