"""The text of a file's cells as numbers or labels. What is ambiguous is an error that names the option to settle it."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxgd._core.errors import InputError
from jaxgd._io.tables.text import looks_like_a_number, mostly

MISSING = ["na", "n/a", "nan", "null", "#n/a", "<na>"]  # in any case
_TRUTH = ("true", "false")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_FEWEST_ROWS_WITH_A_TOTAL = 3  # two to add up, and their total
_CELLS_SEARCHED_FOR_THOUSANDS = 10_000  # at the top of a column, which bounds the time

type _Column = pa.Array | pa.ChunkedArray
type _Refusal = Callable[[str, str], InputError]  # takes a cell and what is wrong with it


@dataclass
class Cells:
    """The rules for reading cells. A column's first values decide its type for all later batches."""

    decimal: str | None = None
    thousands: str | None = None
    na: list[str] = field(default_factory=list)  # further words for a missing value
    labels: set[str] = field(default_factory=set)  # columns that are text whatever they hold
    classes: set[str] = field(default_factory=set)  # columns whose labels stay as they are written
    numeric: dict[str, bool] = field(default_factory=dict)  # decided by the first values that are seen
    levels: dict[str, list] = field(default_factory=dict)  # a model's, which are text even if they read as missing
    keeps_empty_rows: bool = False
    verbatim: bool = False  # every column stays text
    semicolons: bool = False  # separate the cells

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ",") or self.thousands not in (None, *{".", ",", " ", "'"} - {self.decimal}):
            raise InputError('decimal must be "." or ",", and thousands the other, a space or an apostrophe')

    def read(self, table: pa.Table, names: list[str], source: str, first_row: int) -> pa.Table:
        """Return the named columns of a table of text, each in its type. `source` and `first_row` are for messages."""
        columns = [_stripped(column) for column in table.columns]
        rows = np.arange(first_row + 1, first_row + len(table) + 1)
        if not self.keeps_empty_rows:
            columns, rows = _without_empty_rows(columns, rows)
            _require_no_total(columns, rows, source)
        by_name = dict(zip(table.column_names, columns, strict=True))
        return pa.table({name: self._column(name, by_name[name], source, rows) for name in names})

    def _column(self, name: str, text: _Column, source: str, rows: np.ndarray) -> _Column:
        def refusal(cell: str, problem: str) -> InputError:
            row = rows[pc.index(text, cell).as_py()]
            return InputError(f"column {name!r} of {source}, data row {row}, holds {cell!r}, {problem}")

        text = _without(text, self.na)
        if self.verbatim:
            return text
        if name in self.levels:
            return _as_levels(_composed(text), self.levels[name])
        if name in self.labels:
            return self._as_category(_composed(text))
        may_be_numeric = self.numeric.get(name, True)
        numbers = self._parse(text) if may_be_numeric else None
        if numbers is None:  # only now is it worth looking for the words for a missing value
            text = _without_missing(text)
            numbers = self._parse(text) if may_be_numeric else None
        if text.null_count == len(text):
            return pa.nulls(len(text))
        if numbers is None:
            return self._as_words(name, text, refusal)
        return self._as_numbers(name, text, numbers, refusal)

    def _as_category(self, text: _Column) -> _Column:
        """Return a column that is declared a category. Among numbers "NA" is missing; among words it may be a level."""
        cleaned = _without_missing(text)
        return text if self._parse(cleaned) is None else _as_codes(cleaned)

    def _as_numbers(self, name: str, text: _Column, numbers: _Column, refusal: _Refusal) -> _Column:
        """Return a column whose every cell has parsed as a number."""
        if name not in self.numeric and not (self.decimal or self.thousands):
            cell = _may_be_thousands(text, self.semicolons)
            if cell is not None:
                raise refusal(cell, 'where "." may mark thousands; say which with --decimal . or --thousands .')
        self.numeric[name] = True
        for word in self.na:  # -999 is also -999.0
            code = self._parse(pa.array([word]))
            if code is not None:
                numbers = _without(numbers, code.to_pylist())
        if name in self.classes and pc.all(pc.equal(pc.round(numbers), numbers)).as_py():
            return numbers.cast(pa.int64())
        return numbers

    def _as_words(self, name: str, text: _Column, refusal: _Refusal) -> _Column:
        """Return a column that has not parsed as numbers: as truth values or labels, unless it should have parsed."""
        counted = pc.value_counts(text.drop_null())
        levels = counted.field("values").to_pylist()
        counts = counted.field("counts").to_numpy()
        numeric = self.numeric.get(name)
        if numeric is not False and name not in self.classes and all(level.lower() in _TRUTH for level in levels):
            self.numeric[name] = True
            return pc.equal(pc.utf8_lower(text), "true").cast(pa.float64())
        if numeric is None:
            numeric = mostly(levels, counts, looks_like_a_number)
        if numeric:
            cell = self._least_like_a_number(levels)
            raise refusal(cell, f"which is not a number. {_remedy(cell)}")
        self.numeric[name] = False
        return _composed(text)

    def _least_like_a_number(self, cells: list[str]) -> str:
        """Return the first word, or else the first cell that does not parse."""
        word = next((cell for cell in cells if not looks_like_a_number(cell)), None)
        return word or next(cell for cell in cells if self._parse(pa.array([cell])) is None)

    def _parse(self, text: _Column) -> _Column | None:
        """Return the cells as floats; None unless every one is a number."""
        decimal = self.decimal
        if decimal is None:
            decimal = "," if self.thousands == "." else "."
        try:
            if self.thousands:
                mark = "[ \u00a0\u202f]" if self.thousands == " " else re.escape(self.thousands)
                grouped = pc.match_substring_regex(text, rf"^[-+]?\d{{1,3}}({mark}\d{{3}})+({re.escape(decimal)}\d*)?$")
                text = pc.if_else(grouped, pc.replace_substring_regex(text, mark, ""), text)
            if decimal == ",":
                text = pc.replace_substring(text, ".", "?")  # so that a point fails to parse
                text = pc.replace_substring(text, ",", ".")
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            return None


def _stripped(text: _Column) -> _Column:
    """Return the cells without the space around them, and the empty ones as nulls."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.equal(text, ""), None, text)


def _without_empty_rows(columns: list[_Column], rows: np.ndarray) -> tuple[list[_Column], np.ndarray]:
    """Return the columns and the row numbers, for the rows that have a cell."""
    if not all(column.null_count for column in columns):
        return columns, rows
    filled = reduce(pc.or_, map(pc.is_valid, columns))
    return [column.filter(filled) for column in columns], rows[filled.to_numpy()]


def _require_no_total(columns: list[_Column], rows: np.ndarray, source: str) -> None:
    """Refuse a last row that is a spreadsheet's total."""
    if len(rows) < _FEWEST_ROWS_WITH_A_TOTAL:
        return
    for column in columns:
        cell = column[-1].as_py()
        if cell and _TOTAL.fullmatch(cell) and pc.sum(pc.equal(column, cell)).as_py() == 1:
            raise InputError(f"data row {rows[-1]} of {source} says {cell!r}, so it is not an observation; delete it")


def _without(column: _Column, values: list) -> _Column:
    """Return the column with nulls in place of these values."""
    return pc.if_else(pc.is_in(column, pa.array(values)), None, column) if values else column


def _without_missing(text: _Column) -> _Column:
    """Return the column with nulls in place of the usual words for a missing value."""
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(MISSING)), None, text)


def _as_levels(text: _Column, levels: list) -> _Column:
    """Return a column of a model's factor. A cell that is one of its levels is never taken for missing."""
    known = pc.is_in(text, pa.array(map(str, levels), pa.string()))
    return pc.if_else(known, text, _as_codes(_without_missing(text)))


def _as_codes(text: _Column) -> _Column:
    """Return "1.0" as "1". pandas writes the former once a column of codes has a missing value."""
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")


def _composed(text: _Column) -> _Column:
    """Return the text in Unicode's form NFC, so that an accented letter is the same whichever system saved it."""
    if pc.all(pc.string_is_ascii(text)).as_py() is not False:
        return text
    levels = pc.unique(text).drop_null()
    composed = pa.array([unicodedata.normalize("NFC", level) for level in levels.to_pylist()])
    return composed.take(pc.index_in(text, levels))


def _remedy(cell: str) -> str:
    if not looks_like_a_number(cell):
        return f"If it marks a missing value, add --na {cell!r}; if the column is a category, name it in --categorical"
    if re.fullmatch(r"[-+\s\d.,'eE]+", cell):
        return (
            'It may have a decimal comma or thousands marks: set --decimal , or --thousands (decimal = "," in a config)'
        )
    return "Save the column as plain numbers, with no units or signs of currency"


def _may_be_thousands(text: _Column, semicolons: bool) -> str | None:
    """Return a cell of a column that reads as 950, 1.200, 12.500: whole numbers mixed with exactly three decimals.

    Semicolons go with decimal commas, so there the whole numbers are not needed.
    """
    cells = text.slice(0, _CELLS_SEARCHED_FOR_THOUSANDS).drop_null()
    dotted = cells.filter(pc.match_substring(cells, "."))
    has_whole_numbers = len(dotted) < len(cells)
    if not len(dotted) or not (has_whole_numbers or semicolons):
        return None
    all_grouped = pc.all(pc.match_substring_regex(dotted, r"^-?[1-9]\d{0,2}\.\d{3}$")).as_py()
    return str(dotted[0].as_py()) if all_grouped else None
