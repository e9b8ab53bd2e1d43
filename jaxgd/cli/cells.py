"""The text of a file's cells as numbers or labels. What is ambiguous is an error that names the option to settle it."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxgd._core.errors import InputError
from jaxgd._io.tables.text import looks_like_a_number, mostly

MISSING = ["na", "n/a", "nan", "null", "#n/a", "<na>"]  # in any case
_TRUTH = {"true": 1.0, "false": 0.0}
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)


@dataclass
class Cells:
    decimal: str | None = None
    thousands: str | None = None
    na: list[str] = field(default_factory=list)  # further words for a missing value
    labels: set[str] = field(default_factory=set)  # columns that are text whatever they hold
    classes: set[str] = field(default_factory=set)  # columns whose labels stay as they are written
    numeric: dict[str, bool] = field(default_factory=dict)  # decided by the first values that are seen
    levels: dict[str, list] = field(default_factory=dict)  # a model's, which are text even if they read as missing
    keeps_empty_rows: bool = False
    verbatim: bool = False
    semicolons: bool = False  # separate the cells

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ",") or self.thousands not in (None, *{".", ",", " ", "'"} - {self.decimal}):
            raise InputError('decimal must be "." or ",", and thousands the other, a space or an apostrophe')

    def read(self, table: pa.Table, names: list[str], source: str, first_row: int) -> pa.Table:
        columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
        columns = [pc.if_else(pc.equal(column, ""), None, column) for column in columns]
        rows = np.arange(first_row + 1, first_row + len(table) + 1)
        if not self.keeps_empty_rows and all(column.null_count for column in columns):
            filled = reduce(pc.or_, map(pc.is_valid, columns))
            columns, rows = [column.filter(filled) for column in columns], rows[filled.to_numpy()]
        by_name = dict(zip(table.column_names, columns, strict=True))
        last = [column[-1].as_py() for column in columns] if len(rows) > 2 and not self.keeps_empty_rows else []
        for column, cell in zip(columns, last, strict=False):
            if cell and _TOTAL.fullmatch(cell) and pc.sum(pc.equal(column, cell)).as_py() == 1:
                raise InputError(
                    f"data row {rows[-1]} of {source} says {cell!r}, so it is not an observation; delete it"
                )
        return pa.table({name: self._column(name, by_name[name], source, rows) for name in names})

    def _column(self, name: str, text: Any, source: str, rows: np.ndarray) -> Any:
        def refuse(cell: str, problem: str) -> InputError:
            row = rows[pc.index(text, cell).as_py()]
            return InputError(f"column {name!r} of {source}, data row {row}, holds {cell!r}, {problem}")

        text = _without(text, self.na, text)
        if self.verbatim:
            return text
        if name in self.levels:
            text = _composed(text)
            known = pc.is_in(text, pa.array(map(str, self.levels[name]), pa.string()))
            return pc.if_else(known, text, _as_codes(_without(text, MISSING, pc.utf8_lower(text))))
        if name in self.labels:
            return _as_category(_composed(text), self._numbers)
        numeric = self.numeric.get(name)
        numbers = None if numeric is False else self._numbers(text)
        if numbers is None:
            text = _without(text, MISSING, pc.utf8_lower(text))
            numbers = None if numeric is False else self._numbers(text)
        if text.null_count == len(text):
            return pa.nulls(len(text))
        if numbers is not None:
            if (
                numeric is None
                and not (self.decimal or self.thousands)
                and (cell := _may_be_thousands(text, self.semicolons))
            ):
                raise refuse(cell, 'where "." may mark thousands; say which with --decimal . or --thousands .')
            self.numeric[name] = True
            for code in filter(None, (self._numbers(pa.array([word])) for word in self.na)):  # -999 is also -999.0
                numbers = _without(numbers, code.to_pylist(), numbers)
            whole = name in self.classes and pc.all(pc.equal(pc.round(numbers), numbers)).as_py()
            return numbers.cast(pa.int64()) if whole else numbers

        counted = pc.value_counts(text.drop_null())
        levels, counts = counted.field("values").to_pylist(), counted.field("counts").to_numpy()
        if numeric is not False and name not in self.classes and all(level.lower() in _TRUTH for level in levels):
            self.numeric[name] = True
            return pc.equal(pc.utf8_lower(text), "true").cast(pa.float64())
        if not (numeric or (numeric is None and mostly(levels, counts, looks_like_a_number))):
            self.numeric[name] = False
            return _composed(text)
        word = next((level for level in levels if not looks_like_a_number(level)), None)
        cell = word or next(level for level in levels if self._numbers(pa.array([level])) is None)
        raise refuse(cell, f"which is not a number. {_remedy(cell)}")

    def _numbers(self, text: Any) -> Any:
        """None unless every cell is one."""
        decimal, thousands = self.decimal or ("," if self.thousands == "." else "."), self.thousands
        try:
            if thousands:
                mark = "[ \u00a0\u202f]" if thousands == " " else re.escape(thousands)
                grouped = pc.match_substring_regex(text, rf"^[-+]?\d{{1,3}}({mark}\d{{3}})+({re.escape(decimal)}\d*)?$")
                text = pc.if_else(grouped, pc.replace_substring_regex(text, mark, ""), text)
            if decimal == ",":
                text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            return None


def _without(text: Any, words: list[str], compared: Any) -> Any:
    return pc.if_else(pc.is_in(compared, pa.array(words)), None, text) if words else text


def _as_category(text: Any, as_numbers: Any) -> Any:
    """Among numbers, "NA" is a missing value; among words it may be a level."""
    cleaned = _without(text, MISSING, pc.utf8_lower(text))
    return text if as_numbers(cleaned) is None else _as_codes(cleaned)


def _as_codes(text: Any) -> Any:
    """pandas writes the code 1 as 1.0 once its column has a gap."""
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")


def _composed(text: Any) -> Any:
    """An accented letter in one form, whichever system saved it."""
    if pc.all(pc.string_is_ascii(text)).as_py() is not False:
        return text
    levels = pc.unique(text).drop_null()
    return pa.array([unicodedata.normalize("NFC", level) for level in levels.to_pylist()]).take(
        pc.index_in(text, levels)
    )


def _remedy(cell: str) -> str:
    if not looks_like_a_number(cell):
        return f"If it marks a missing value, add --na {cell!r}; if the column is a category, name it in --categorical"
    if re.fullmatch(r"[-+\s\d.,'eE]+", cell):
        return (
            'It may have a decimal comma or thousands marks: set --decimal , or --thousands (decimal = "," in a config)'
        )
    return "Save the column as plain numbers, with no units or signs of currency"


def _may_be_thousands(text: Any, semicolons: bool) -> str | None:
    """A cell of a column that reads as 950, 1.200, 12.500: whole numbers mixed with exactly three decimals.

    Semicolons go with decimal commas, so there the whole numbers are not needed.
    """
    some = text.slice(0, 10_000).drop_null()
    dotted = some.filter(pc.match_substring(some, "."))
    if (
        0 < len(dotted) < len(some) + semicolons
        and pc.all(pc.match_substring_regex(dotted, r"^-?[1-9]\d{0,2}\.\d{3}$")).as_py()
    ):
        return str(dotted[0].as_py())
    return None
