"""A delimited text file as batches of cells, every one as text so that no guess at a type can change a value."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.csv

from jaxgd._core.errors import InputError
from jaxgd._io.tables.text import looks_like_a_number

if TYPE_CHECKING:
    from _csv import Reader

HEADER_LINES = 30  # are searched for the header
BLOCK_CHARACTERS = 1 << 23  # are parsed at a time
_LONGEST_CELL = 1 << 21  # a longer one has surely lost its closing quote
_SEPARATORS = ",;\t| "


class _Row(NamedTuple):
    cells: list[str]
    separator: str
    line: int  # its last, from 1


@dataclass(frozen=True)
class DelimitedFile:
    """A text file whose header and separator have been found."""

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
        lines, searched_all = _first_lines(path, encoding)
        rows = [row for separator in _SEPARATORS for row in _rows(lines, separator)]
        header = _likeliest_header(rows, wanted) if rows else _Row([], ",", HEADER_LINES)

        names = header.cells
        while names and not names[-1]:  # spreadsheets leave a separator at the end of each line
            names.pop()
        aligned = False
        if header.separator == " " and "" in names:
            names, aligned = _spaced_header(header, rows)
        _require_distinct(names, path)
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
        has_space_before_quote = '"' in text and self.separator != " " and f'{self.separator} "' in text
        if self.aligned or has_space_before_quote:
            return None
        width = len(self.names)
        if width > 1:
            text = _without_blank_lines(text)
        first_line = text[: text.find("\n")]
        has_trailing_separator = first_line.endswith(self.separator) and first_line.count(self.separator) == width
        if not has_trailing_separator:
            return self._parse_lines(text, width)
        table = self._parse_lines(text, width + 1)
        if table is None or table[-1].unique().to_pylist() != [""]:
            return None
        return table.select(range(width))

    def _parse_lines(self, text: str, width: int) -> pa.Table | None:
        """Parse with Arrow. Return None unless each line has exactly `width` cells."""
        columns = [str(index) for index in range(width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(text.encode()),
                pyarrow.csv.ReadOptions(column_names=columns),
                pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        lines = text.count("\n")
        if not text.endswith("\n"):
            lines += 1
        has_line_break_in_a_cell = len(table) != lines or table[-1][-1].as_py().endswith("\n")
        return None if has_line_break_in_a_cell else table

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
        rows = []
        done = 0  # lines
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
        """Return whether a line is no row. With one column, a blank line is a missing value."""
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


def _first_lines(path: Path, encoding: str) -> tuple[list[str], bool]:
    """Return the lines to search for the header, and whether they are the whole file."""
    with path.open(encoding=encoding) as file:
        lines = list(itertools.islice(file, HEADER_LINES + 1))
    is_whole_file = len(lines) <= HEADER_LINES
    if is_whole_file and not any(line.strip("\ufeff \t\n") for line in lines):
        raise InputError(f"{path} is empty")
    return [lines[0].removeprefix("\ufeff"), *lines[1:HEADER_LINES]], is_whole_file


def _spaced_header(header: _Row, rows: list[_Row]) -> tuple[list[str], bool]:
    """Return the names in a header that has a leading space or a run of them, and whether the columns are aligned."""
    first_row = next((row.cells for row in rows if row.separator == " " and row.line > header.line), [])
    names = list(filter(None, header.cells))
    n_cells = len(list(filter(None, first_row)))
    has_row_labels = not header.cells[0] and n_cells == len(names) + 1
    if not has_row_labels:
        return names, True
    is_single_spaced = header.cells[1:] == names  # as pandas saves it with sep=" "
    return ["", *names], not is_single_spaced


def _require_distinct(names: list[str], path: Path) -> None:
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(
                f"{path} has two columns named {name!r}. Its header must name each column once, "
                f"and be within the first {HEADER_LINES} lines"
            )


def _without_blank_lines(text: str) -> str:
    if text.startswith("\n") or "\n\n" in text:  # quicker than the substitution
        return re.sub("\n+", "\n", text).lstrip("\n")
    return text


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> "Reader":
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

    def rank(row: _Row) -> tuple:
        """Return the criteria for a header, the most important first."""
        n_wanted = len(folded & {cell.casefold() for cell in row.cells})
        n_exact = len([cell for cell in row.cells if uses[cell, row.separator] == 1])
        looks_like_data = any(map(looks_like_a_number, row.cells))
        earliness = -row.line
        return (
            n_wanted > 0,
            row.separator != " ",  # any title splits at its spaces
            n_wanted if n_wanted else earliness,
            len(list(filter(None, row.cells))),
            0 if looks_like_data else n_exact,
            earliness,
        )

    return max(rows, key=rank)
