"""A CSV, TSV or Parquet file as named columns, read by DuckDB."""

import glob
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np

from jaxgd.cli.config import suggestion
from jaxgd.errors import InputError

MISSING = ["", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "#N/A"]
_TRUTH = {"true": "1", "false": "0"}
_SWAPPED = str.maketrans(",.", ".,")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def _read(path: Path) -> dict[str, np.ndarray]:
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database, TemporaryDirectory() as folder:
        if path.suffix.lower() == ".parquet":
            return database.read_parquet(glob.escape(str(path.resolve()))).fetchnumpy()
        # DuckDB cannot find the separator among mixed line ends or lines of spaces.
        tidy = Path(folder) / "table.csv"
        with path.open(encoding="utf-8-sig") as lines, tidy.open("w", encoding="utf-8") as copy:
            copy.writelines(line for line in lines if line.strip())
        if not tidy.stat().st_size:
            raise InputError(f"{path} is empty")
        options = {"all_varchar": True, "header": True, "na_values": MISSING, "comment": "", "skiprows": 0}
        return database.read_csv(glob.escape(str(tidy)), **options).fetchnumpy()  # type: ignore


class Table:
    """Text files are read as text and converted here, so that no guess at a type can change a value."""

    def __init__(self, path: Path, decimal: str | None = None) -> None:
        if not path.is_file():
            raise InputError(f"there is no data file {path}")
        self._path, self._decimal = path, decimal
        try:
            columns = _read(path)
        except UnicodeDecodeError:
            raise InputError(f"{path} is not in UTF-8; save it as CSV UTF-8") from None
        except duckdb.Error as error:
            reason = " ".join(str(error).split("Possible")[0].split())[:300]
            raise InputError(f"cannot read {path} as a table with its names on the first line: {reason}") from None
        # Spreadsheets save empty rows, and a separator at the end of each line.
        absent = {name: np.ma.getmaskarray(column) for name, column in columns.items()}
        self._rows = np.flatnonzero(~np.all(list(absent.values()), axis=0))
        self._columns = {
            name.strip(): column[self._rows]
            for name, column in columns.items()
            if not (absent[name].all() and re.fullmatch(r"column\d+", name))
        }
        if not len(self._rows):
            raise InputError(f"{path} has no rows of data")

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def labels(self, name: str) -> np.ndarray:
        """A column of classes: numbers if it holds only those, else text."""
        column = self._complete(name)
        if column.dtype != object:
            return column
        text = np.char.strip(column.astype(str))
        distinct = np.unique(text)
        numeric = [_parses(label.replace(",", ".")) for label in distinct]
        return self.numbers(name) if sum(numeric) > len(distinct) / 2 else text

    def numbers(self, name: str) -> np.ndarray:
        column = self._complete(name)
        if column.dtype.kind in "fiub":
            return column.astype(np.float64)
        if column.dtype != object:
            raise InputError(f"column {name!r} of {self._path} holds {column.dtype}, not numbers; {_LEAVE_OUT}")
        text = column.astype(str)
        if self._decimal == ",":  # swap the marks, so that a point is refused
            text = np.array([cell.translate(_SWAPPED) for cell in text])
        try:
            values = text.astype(np.float64)
        except ValueError:
            text = np.array([_TRUTH.get(cell.strip().lower(), cell) for cell in text])
            for row in (row for row, cell in enumerate(text) if not _parses(cell)):
                raise self._error(
                    name, row, f"holds {column[row]!r}, which is not a number; {self._hint(column[row])}"
                ) from None
            values = text.astype(np.float64)
        if self._decimal is None and _may_be_thousands(text):
            row = int(np.argmax(np.char.find(text, ".") >= 0))
            raise self._error(
                name, row, f'holds {column[row]!r}, where "." may mark thousands; if not, set decimal = "."'
            )
        return values

    def _complete(self, name: str) -> np.ndarray:
        if name not in self._columns:
            raise InputError(
                f"{self._path} has no column {name!r}; {suggestion(name, self.names)} "
                "(names are read from the first line)"
            )
        column = self._columns[name]
        if np.ma.is_masked(column):
            raise self._error(
                name, int(np.ma.getmaskarray(column).argmax()), "has no value; fill it in or delete the row"
            )
        return np.asarray(column)

    def _hint(self, cell: object) -> str:
        if re.fullmatch(r"[-+\s\d.,']+", str(cell)) and re.search("[,.']", str(cell)):
            return 'save numbers without thousands marks, and set decimal = "," or "." to match the file'
        return f"correct it, or {_LEAVE_OUT}"

    def _error(self, name: str, row: int, problem: str) -> InputError:
        return InputError(f"column {name!r} of {self._path}, data row {self._rows[row] + 1}, {problem}")


_LEAVE_OUT = "list the columns to use under `features`"


def _parses(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _may_be_thousands(text: np.ndarray) -> bool:
    """Whether a column reads as 950, 1.200, 12.500: whole numbers mixed with exactly three decimals."""
    dotted = np.char.find(text, ".") >= 0
    return bool(dotted.any() and not dotted.all() and all(_GROUPED.fullmatch(cell.strip()) for cell in text[dotted]))
