"""CSV, TSV and Parquet files as batches of named columns."""

import codecs
import csv
import glob
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jaxgd._core.errors import InputError, suggestion
from jaxgd._io.tables.arrow import saved_index, with_category_order
from jaxgd._io.tables.columns import is_saved_index
from jaxgd.cli.cells import Cells
from jaxgd.cli.delimited import HEADER_LINES, DelimitedFile

LARGE_BYTES = 1 << 28  # above this, a fit reads the files again on each pass
BATCH_CELLS = 1 << 21  # in a batch, unless that gives too few rows
_FEWEST_BATCH_ROWS = 2048  # so that a wide file does not pay the cost per column for only a few rows
_PARQUET_CELL_BYTES = 8  # in memory, as a float64; the file's own size is compressed
_LONGEST_MESSAGE = 300  # characters, of a reader's error, which may quote the file


class Files:
    """Files with the same columns, in any order.

    Args:
        patterns: paths or globs.
        wanted: columns of which the header is known to have some. They tell it from a title above it.
        mentioned: other columns that the user has named. A file's name that differs only in case takes that spelling.
        encoding: of the text files.
    """

    def __init__(
        self,
        patterns: Sequence[str | Path],
        wanted: Sequence[str],
        mentioned: Sequence[str] = (),
        encoding: str | None = None,
    ) -> None:
        self._encoding = encoding or "UTF-8"
        try:
            codecs.encode("", self._encoding).decode(self._encoding)  # which also refuses a codec that is not for text
        except (LookupError, TypeError, AttributeError):
            raise InputError(f"--encoding {encoding!r} is not known; examples are cp1252, latin-1 and utf-16") from None
        self._paths = [path for pattern in patterns for path in _expand(pattern)]
        self._texts: dict[Path, DelimitedFile] = {}
        self._own_names: dict[Path, dict[str, str]] = {}  # from the name in use to the file's
        self.names: list[str] = []
        self.index_columns: set[str] = set()  # where pandas has stored a data frame's index
        self.bytes = 0
        for path in self._paths:
            with self._reading(path):
                self._add(path, wanted, self.names or [*wanted, *mentioned])
        self._require_same_columns()

    def _require_same_columns(self) -> None:
        for path, names in self._own_names.items():
            unshared = (names.keys() ^ set(self.names)) - self.index_columns
            if unshared:
                raise InputError(
                    f"the column {min(unshared)!r} is in only one of {self._paths[0]} and {path}{self._hint(path)}"
                )

    def _add(self, path: Path, wanted: Sequence[str], spellings: Sequence[str]) -> None:
        if path.suffix.lower() in (".parquet", ".pq"):
            with pq.ParquetFile(path) as file:
                own = file.schema_arrow.names
                index = saved_index(file.schema_arrow)
                self.bytes += _PARQUET_CELL_BYTES * file.metadata.num_rows * len(own)
        else:
            self._texts[path] = DelimitedFile.open(path, self._encoding, wanted)
            own = list(filter(None, self._texts[path].names))
            index = set()
            self.bytes += path.stat().st_size
        names = _respelt(own, spellings)
        self._own_names[path] = names
        self.names = self.names or list(names)
        self.index_columns |= {name for name in names if names[name] in index or is_saved_index(name)}

    @property
    def large(self) -> bool:
        return self.bytes > LARGE_BYTES

    def require(self, names: Sequence[str]) -> None:
        for path, known in self._own_names.items():
            for name in names:
                if name not in known:
                    raise InputError(f"{path} has no column {name!r}{self._hint(path)}; {suggestion(name, known)}")

    def _hint(self, path: Path) -> str:
        text = self._texts.get(path)
        if text is None or text.searched_all:
            return ""
        return f" (only its first {HEADER_LINES} lines are searched for the header)"

    def require_other(self, out: str | Path) -> None:
        """Check an output's path before the work, not after."""
        if Path(out).exists() and any(path.samefile(out) for path in self._paths):
            raise InputError(f"the output {out} is the data file itself")
        if Path(out).is_dir() or not Path(out).resolve().parent.is_dir():
            raise InputError(f"cannot write {out}: it must be a file in a folder that exists")

    def whole(self, names: list[str], cells: Cells) -> pa.Table:
        """Return these columns of all the files as one table."""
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
        """Yield tables of these columns: one for each file if `whole`, else of so many `rows`."""
        self.require(names)
        names = names or self.names[:1]  # a table with no columns would have no rows
        if whole:
            rows = None
        elif not rows:
            rows = max(_FEWEST_BATCH_ROWS, BATCH_CELLS // len(names))
        for path in self._paths:
            with self._reading(path):
                if path in self._texts:
                    yield from self._of_text(path, names, cells, rows)
                else:
                    yield from self._of_parquet(path, names, rows)

    def _of_text(self, path: Path, names: list[str], cells: Cells, rows: int | None) -> Iterator[pa.Table]:
        text = self._texts[path]
        in_use = {own: name for name, own in self._own_names[path].items()}
        header = [in_use.get(own, "") for own in text.names]
        cells.semicolons = text.separator == ";"
        first_row = 0
        for table in _read_ahead(_regrouped(text.blocks(), rows)):
            yield cells.read(table.rename_columns(header), names, str(path), first_row)
            first_row += len(table)

    def _of_parquet(self, path: Path, names: list[str], rows: int | None) -> Iterator[pa.Table]:
        own = [self._own_names[path][name] for name in names]
        with pq.ParquetFile(path, pre_buffer=False) as file:
            if rows is None:
                tables = iter([file.read(own)])
            else:
                tables = (pa.Table.from_batches([batch]) for batch in file.iter_batches(rows, columns=own))
            for table in _read_ahead(_regrouped(tables, rows)):
                table = with_category_order(table.replace_schema_metadata(file.schema_arrow.metadata))
                yield pa.table([_without_decimals(table[name]) for name in own], names=names)

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise InputError(
                f"{path} is not text in {self._encoding}. Name its encoding, as in --encoding cp1252 or "
                "--encoding utf-16; or unpack it, if it is compressed"
            ) from None
        except (pa.ArrowException, csv.Error, OSError) as error:
            reason = " ".join(str(error).split())[:_LONGEST_MESSAGE]
            raise InputError(f"cannot read {path} as a table: {reason}") from None


def _respelt(own: list[str], spellings: Sequence[str]) -> dict[str, str]:
    """Map each name in use to the file's own. They differ where just one of the file's is a spelling but for case."""
    names = dict(zip(own, own, strict=True))
    for spelling in set(spellings) - set(own):
        alike = [name for name in own if name.casefold() == spelling.casefold()]
        if len(alike) == 1 and alike[0] not in spellings:
            names[alike[0]] = spelling
    return {name: own_name for own_name, name in names.items()}


def _regrouped(tables: Iterator[pa.Table], rows: int | None) -> Iterator[pa.Table]:
    """Yield tables of exactly `rows` rows, but for the last; or one of them all. No cell is copied."""
    waiting: list[pa.Table] = []
    count = 0
    for table in tables:
        waiting.append(table)
        count += len(table)
        while rows is not None and count >= rows:
            joined = pa.concat_tables(waiting)
            yield joined.slice(0, rows)
            waiting = [joined.slice(rows)]
            count -= rows
    if count:
        yield pa.concat_tables(waiting)


def _read_ahead(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield the tables, reading each in another thread while the one before is used."""
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(next, tables, None)
        while (table := following.result()) is not None:
            following = thread.submit(next, tables, None)
            yield table


def _expand(pattern: str | Path) -> list[Path]:
    """Return the files that a path, a glob or the word "boston" stands for."""
    if str(pattern) == "boston" and not Path(pattern).is_file():
        return [Path(str(files("jaxgd") / "data" / "boston.csv"))]
    matches = [Path(pattern)] if Path(pattern).exists() else map(Path, sorted(glob.glob(str(pattern), recursive=True)))
    found = [path for path in matches if path.is_file()]
    if not found:
        raise InputError(f"there is no data file {pattern}")
    return found


def _without_decimals(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return decimals as floats, by way of text because Arrow's own cast does not round correctly."""
    return column.cast(pa.string()).cast(pa.float64()) if pa.types.is_decimal(column.type) else column
