"""CSV, TSV and Parquet files as batches of named columns, read by DuckDB."""

import csv
import glob
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from jaxgd.cli.cells import Cells
from jaxgd.errors import InputError, suggestion
from jaxgd.threads import cores

LARGE_BYTES = 1 << 28  # above this, the files are read a batch at a time
BATCH_CELLS = 1 << 21
_HEADER_LINES = 30


class _Header(NamedTuple):
    names: list[str]
    separator: str
    lines: int  # up to the first row of data


class Files:
    """`wanted` are columns that the header is known to have. They tell it from a title above it."""

    def __init__(self, patterns: Sequence[Any], wanted: Sequence[str]) -> None:
        self._paths = [path for pattern in patterns for path in _expand(pattern)]
        self._headers = {path: _find_header(path, wanted) for path in self._paths if not _is_parquet(path)}
        self.names, self.bytes = list[str](), 0
        for path in self._paths:
            if path in self._headers:
                names, size = [name for name in self._headers[path].names if name], path.stat().st_size
            else:
                with _reading(path) as database:
                    relation = database.read_parquet(_literal(path))
                    names, size = relation.columns, 8 * relation.shape[0] * relation.shape[1]
            for name in set(names) ^ set(self.names or names):
                raise InputError(f"the column {name!r} is in only one of {self._paths[0]} and {path}")
            self.names, self.bytes = self.names or names, self.bytes + size

    @property
    def large(self) -> bool:
        return self.bytes > LARGE_BYTES

    def require(self, names: Sequence[str]) -> None:
        for name in (name for name in names if name not in self.names):
            raise InputError(f"{self._paths[0]} has no column {name!r}; {suggestion(name, self.names)}")

    def require_other(self, out: Any) -> None:
        """Check an output's path before the work, not after."""
        if Path(out).exists() and any(path.samefile(out) for path in self._paths):
            raise InputError(f"the output {out} is the data file itself")
        if Path(out).is_dir() or not Path(out).resolve().parent.is_dir():
            raise InputError(f"cannot write {out}: it must be a file in a folder that exists")

    def whole(self, names: list[str], cells: Cells) -> pa.Table:
        tables = list(self.batches(names, cells, whole=True))
        if not sum(map(len, tables)):
            raise InputError(f"{self._paths[0]} has no rows of data")
        try:
            return pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"the files do not agree on the type of a column: {error}") from None

    def batches(
        self, names: list[str], cells: Cells, rows: int | None = None, whole: bool = False
    ) -> Iterator[pa.Table]:
        self.require(names)
        for path in self._paths:
            with _reading(path) as database, TemporaryDirectory() as folder:
                header, first_row = self._headers.get(path), 0
                if header is None:
                    quoted = ('"{}"'.format(name.replace('"', '""')) for name in names or self.names[:1])
                    # Each thread holds a row group, and the fit needs cores too.
                    database.execute(f"set threads = {cores() if whole else max(1, min(4, cores() // 2))}")
                    relation = database.read_parquet(_literal(path)).project(", ".join(quoted))
                else:
                    cells.semicolons = header.separator == ";"
                    relation = _as_text(database, path, header, None if self.large else Path(folder))
                reader = relation.to_arrow_reader(rows or max(2048, BATCH_CELLS // len(relation.columns)))
                for table in [reader.read_all()] if whole else _read_ahead(reader):
                    if header is None:
                        yield _with_plain_numbers(table)
                    else:
                        yield cells.read(
                            table.rename_columns(header.names), names or self.names[:1], str(path), first_row
                        )
                    first_row += len(table)


def _read_ahead(reader: Any) -> Iterator[pa.Table]:
    """The next batch is read while this one is used."""
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(next, reader, None)
        while (batch := following.result()) is not None:
            following = thread.submit(next, reader, None)
            yield pa.Table.from_batches([batch])


def _expand(pattern: Any) -> list[Path]:
    if str(pattern) == "boston" and not Path(pattern).is_file():
        return [Path(str(files("jaxgd") / "data" / "boston.csv"))]
    matches = [Path(pattern)] if Path(pattern).exists() else map(Path, sorted(glob.glob(str(pattern), recursive=True)))
    if not (found := [path for path in matches if path.is_file()]):
        raise InputError(f"there is no data file {pattern}")
    return found


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _literal(path: Path) -> str:
    return glob.escape(str(path.resolve()))


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        with duckdb.connect(
            config={"autoinstall_known_extensions": False, "enable_external_file_cache": False}
        ) as database:
            yield database
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text in UTF-8; unpack it, or save it as CSV UTF-8") from None
    except (duckdb.Error, pa.ArrowException, csv.Error, OSError) as error:
        reason = " ".join(str(error).split("Possible")[0].split())[:300]
        hint = ". Every column needs a name, and a cell that holds the separator needs quotes" * (
            "Number of Columns" in reason
        )
        raise InputError(f"cannot read {path} as a table: {reason}{hint}") from None


def _find_header(path: Path, wanted: Sequence[str]) -> _Header:
    """Of the first lines, the widest that names a wanted column, under whichever separator."""
    with _reading(path), path.open(encoding="utf-8-sig") as file:
        lines = list(itertools.islice(file, _HEADER_LINES))
        options = []
        for separator in ",;\t| ":
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
            options += [
                _Header([cell.strip() for cell in row], separator, reader.line_num) for row in reader if any(row)
            ]
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty")

    def fitness(option: _Header) -> tuple:
        found = len(set(wanted) & set(option.names))
        return found > 0, option.separator != " ", found or -option.lines, sum(map(bool, option.names)), -option.lines

    header = max(options, key=fitness)
    while header.names and not header.names[-1]:  # spreadsheets leave a separator at the end of each line
        header.names.pop()
    for name in (name for name, count in Counter(header.names).items() if name and count > 1):
        raise InputError(f"{path} has two columns named {name!r}; its names must be on the first line, each once")
    return header


def _as_text(database: Any, path: Path, header: _Header, folder: Path | None) -> Any:
    """Every cell as text, so that no guess at a type can change a value."""
    skip = header.lines
    if folder is not None:  # DuckDB refuses mixed line ends and lines of spaces
        with path.open(encoding="utf-8-sig") as lines, (folder / path.name).open("w", encoding="utf-8") as copy:
            tidy = (line if line.strip() else "\n" for line in itertools.islice(lines, skip, None))
            copy.writelines(itertools.chain(["-\n"] * skip, tidy))
        path = folder / path.name
    columns = {f"c{index}": "VARCHAR" for index in range(len(header.names))}
    dialect = {"sep": header.separator, "quotechar": '"', "escapechar": '"', "compression": "none"}
    return database.read_csv(_literal(path), auto_detect=False, header=False, skiprows=skip, columns=columns, **dialect)


def _with_plain_numbers(table: pa.Table) -> pa.Table:
    fields = [field.with_type(pa.float64()) if pa.types.is_decimal(field.type) else field for field in table.schema]
    return table.cast(pa.schema(fields))
