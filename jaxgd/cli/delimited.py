"""A delimited text file as batches of cells, every one as text so that no guess at a type can change a value."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.csv

from jaxgd._core.errors import InputError
from jaxgd._io.tables.text import looks_like_a_number

HEADER_LINES = 30  # are searched for the header
BLOCK_CHARACTERS = 1 << 23
_LONGEST_CELL = 1 << 21  # a longer one has surely lost its closing quote


class _Row(NamedTuple):
    cells: list[str]
    separator: str
    line: int  # its last, from 1


@dataclass(frozen=True)
class DelimitedFile:
    path: Path
    encoding: str
    names: list[str]  # empty for a column with none
    separator: str
    header_line: int  # the last before the data
    aligned: bool  # runs of spaces separate the cells
    searched_all: bool  # the file ends within HEADER_LINES

    @classmethod
    def open(cls, path: Path, encoding: str, wanted: Sequence[str]) -> "DelimitedFile":
        """Find the header: of the first lines, the widest that names a `wanted` column, under any separator."""
        csv.field_size_limit(_LONGEST_CELL)
        with path.open(encoding=encoding) as file:
            lines = list(itertools.islice(file, HEADER_LINES + 1))
        searched_all = len(lines) <= HEADER_LINES
        if searched_all and not any(line.strip("\ufeff \t\n") for line in lines):
            raise InputError(f"{path} is empty")
        lines = [lines[0].removeprefix("\ufeff"), *lines[1:HEADER_LINES]]
        rows = [row for separator in ",;\t| " for row in _rows(lines, separator)]
        header = _likeliest_header(rows, wanted) if rows else _Row([], ",", HEADER_LINES)

        names = header.cells
        while names and not names[-1]:  # spreadsheets leave a separator at the end of each line
            names.pop()
        aligned = header.separator == " " and "" in names
        if aligned:
            first = next((row.cells for row in rows if row.separator == " " and row.line > header.line), [])
            named = list(filter(None, names))
            has_row_labels = not names[0] and sum(map(bool, first)) == len(named) + 1
            aligned = not (has_row_labels and names[1:] == named)  # as pandas saves it with sep=" "
            names = ["", *named] if has_row_labels else named
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise InputError(
                    f"{path} has two columns named {name!r}. Its header must name each column once, "
                    f"and be within the first {HEADER_LINES} lines"
                )
        return cls(path, encoding, names, header.separator, header.line, aligned, searched_all)

    def blocks(self) -> Iterator[pa.Table]:
        """Yield the rows of data. Python's text mode decodes them, and makes all line ends alike."""
        with self.path.open(encoding=self.encoding) as file:
            line = sum(1 for _ in itertools.islice(file, self.header_line))
            while text := file.read(BLOCK_CHARACTERS) + file.readline():
                table = self._regular(text)
                if table is None:
                    table, line = self._row_by_row(text, file, line)
                else:
                    line += text.count("\n")
                if len(table):
                    yield table

    def _regular(self, text: str) -> pa.Table | None:
        """Parse, ten times as fast as `_row_by_row`, a block that has one whole row on each line; else None."""
        if self.aligned or ('"' in text and self.separator != " " and f'{self.separator} "' in text):
            return None
        width = len(self.names)
        if width > 1 and (text.startswith("\n") or "\n\n" in text):
            text = re.sub("\n+", "\n", text).lstrip("\n")
        first_line = text[: text.find("\n")]
        surplus = first_line.endswith(self.separator) and first_line.count(self.separator) == width
        columns = [str(index) for index in range(width + surplus)]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(text.encode()),
                pyarrow.csv.ReadOptions(column_names=columns),
                pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        lines = text.count("\n") + (not text.endswith("\n"))
        if len(table) != lines or table[-1][-1].as_py().endswith("\n"):  # some cell has a line break
            return None
        if surplus and table[-1].unique().to_pylist() != [""]:
            return None
        return table.select(range(width))

    def _row_by_row(self, text: str, rest: TextIO, line: int) -> tuple[pa.Table, int]:
        """Parse any block, reading on to the end of its last row. Also return the number of that row's last line."""
        lines = io.StringIO(text).readlines()
        count = len(lines)

        def source() -> Iterator[str]:
            yield from lines[:count]
            for further in iter(rest.readline, ""):
                lines.append(further)
                yield further

        reader = _reader(source(), self.separator)
        rows, done = [], 0
        try:
            for cells in reader:
                if reader.line_num > done + 1:  # a stray quote must not swallow the rows up to the next one
                    next(_reader(lines[done : reader.line_num], self.separator, strict=True))
                if not self._is_blank(cells):
                    rows.append(self._fitted(cells, line + done + 1))
                done = reader.line_num
                if done >= count:
                    break
        except csv.Error as error:
            raise InputError(
                f"line {line + done + 1} of {self.path} has a quote that is not closed ({error})"
            ) from None
        columns = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
        return pa.table(columns, names=[str(index) for index in range(len(columns))]), line + done

    def _is_blank(self, cells: list[str]) -> bool:
        """A blank line is no row, unless there is one column: then it is a missing value."""
        has_separator = len(cells) > 1 and self.separator != " "
        return len(self.names) > 1 and not has_separator and not "".join(cells).strip()

    def _fitted(self, cells: list[str], line: int) -> list[str]:
        """Return one cell for each column. Empty ones past the last do not count."""
        width = len(self.names)
        if len(cells) == width and not self.aligned:
            return cells
        if not "".join(cells).strip():
            return [""] * width
        if self.separator == " ":
            cells = list(filter(None, cells))
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"line {line} of {self.path} has {len(cells)} cells, but its header has {width} (that is line "
                f"{self.header_line}, the likeliest of the first {HEADER_LINES}). Every column needs a name, "
                "every row needs all its cells, and a cell that holds the separator needs quotes"
            )
        return cells[:width]


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=strict)


def _rows(lines: list[str], separator: str) -> Iterator[_Row]:
    reader = _reader(lines, separator)
    for cells in reader:
        if "".join(cells).strip():
            yield _Row([cell.strip() for cell in cells], separator, reader.line_num)


def _likeliest_header(rows: list[_Row], wanted: Sequence[str]) -> _Row:
    folded = {name.casefold() for name in wanted}
    # A wanted name that recurs is a value in the rows, such as "y" for yes.
    uses = Counter((cell, row.separator) for row in rows for cell in set(wanted) & set(row.cells))

    def likelihood(row: _Row) -> tuple:
        found = len(folded & {cell.casefold() for cell in row.cells})
        exact = sum(uses[cell, row.separator] == 1 for cell in row.cells)
        has_numbers = any(map(looks_like_a_number, row.cells))
        named = sum(map(bool, row.cells))
        # Of two rows that are otherwise alike, the one that spells the name exactly wins, unless it looks like data.
        return found > 0, row.separator != " ", found or -row.line, named, not has_numbers and exact, -row.line

    return max(rows, key=likelihood)
