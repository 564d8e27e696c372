"""Turn a table's cells, as people type them, into words and numbers."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polars as pl

from proberoute.probes.errors import TableError

ROW = "#row"  # the column that holds each row's number in its file

VERDICTS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
AMOUNTS = ("input_tokens", "output_tokens", "cost_usd")
_GROUPED = r"^[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 is over a thousand in one country, and about one in the next


@dataclass(frozen=True)
class Cells:
    """A table, with the file that its errors name. An absent column reads as an empty one."""

    table: pl.DataFrame
    path: Path

    def texts(self, name: str) -> pl.Series:
        """A column as it was typed. Spreadsheets save 7 as 7.0."""
        column = self.column(name)
        if column.dtype.is_nested():
            raise TableError(f"{self.path}: the column {name} must hold text or numbers, not lists")
        if column.dtype.is_float():
            return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        return column.cast(pl.String)

    def words(self, name: str) -> pl.Series:
        """A column of names or labels, which spreadsheets pad."""
        return self.texts(name).str.strip_chars()

    def names(self, name: str) -> pl.Series:
        """A column of names, in the form that `canonical_name` gives."""
        return self.words(name).str.normalize("NFC")

    def spellings(self, name: str) -> pl.Series:
        """A column of labels, made equal where they differ only in how they were typed."""
        words = self.words(name)
        typed = words.unique().drop_nulls()
        plain = typed.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s+", " ")
        return words.replace(typed, plain.str.strip_chars_end(". "))

    def numbers(self, name: str, lowest: float = 0, highest: float = math.inf) -> pl.Series:
        """A column of numbers, null where a cell is empty."""
        column = self.column(name)
        if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
            numbers = column.cast(pl.Float64)
        else:
            numbers = self._parse_numbers(name)
        fits = (numbers.is_between(lowest, highest) & numbers.is_finite()) | numbers.is_nan()
        wanted = "" if lowest < 0 else " of 0 or more" if math.isinf(highest) else f" from 0 to {highest:g}"
        bad = column.is_not_null() & ~fits.fill_null(False)
        self.refuse(bad, name, f"give a number{wanted}, or leave it empty")
        return numbers.fill_nan(None)

    def refuse(self, bad: pl.Series, name: str, advice: str) -> None:
        """Stop at the first bad row, showing its cell."""
        if bad.any():
            first = bad.arg_true()[0]
            cell = self.column(name)[first]
            shown = "empty" if cell is None else f'"{str(cell)[:60]}"'
            raise TableError(f"{self.path} row {self.table[ROW][first]}: {name} is {shown}; {advice}")

    def column(self, name: str) -> pl.Series:
        if name in self.table:
            return self.table[name]
        return pl.repeat(None, self.table.height, dtype=pl.Null, eager=True).alias(name)

    def _parse_numbers(self, name: str) -> pl.Series:
        text = self.spellings(name).str.replace_all(r"[\s'’$]", "").str.replace("−", "-")
        if name == "score":
            text = text.replace(VERDICTS)
        if name.endswith("_tokens"):
            text = self._without_thousands_marks(text)
        numbers = text.str.strip_suffix("%").str.replace(",", ".").cast(pl.Float64, strict=False)
        return numbers / (1 + 99 * text.str.ends_with("%").cast(pl.Float64))

    def _without_thousands_marks(self, text: pl.Series) -> pl.Series:
        if self._decimal_mark is None:
            advice = "that could be a fraction or thousands, so write it without a thousands mark"
            self.refuse(text.str.contains(_GROUPED), text.name, advice)
            return text
        mark = "," if self._decimal_mark == "." else "."
        grouped = text.str.contains(rf"^[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{self._decimal_mark}\d*)?$")
        return text.str.replace_all(mark, "", literal=True).zip_with(grouped.fill_null(False), text)

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The mark that the table's unmistakable fractions use, if they agree."""
        texts = pl.concat([self.words(name).alias("text") for name in ("score", *AMOUNTS)]).unique()
        marks = texts.filter(~texts.str.contains(_GROUPED)).str.extract(r"([.,])(\d{1,2}|\d{4,})%?$")
        marks = marks.extend(texts.str.extract(r"^0([.,])")).drop_nulls().unique()
        return str(marks[0]) if len(marks) == 1 else None
