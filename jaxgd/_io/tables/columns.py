"""Any data frame as named columns, each of numbers or of labels."""

import datetime
import itertools
import numbers
import re
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property, reduce
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd._core.devices import is_resident
from jaxgd._core.errors import InputError, suggestion
from jaxgd._design.resident import rows_with
from jaxgd._design.storage import is_sparse
from jaxgd._io.tables.arrow import saved_index, with_category_order
from jaxgd._io.types import MATRIX_NDIM, UserData

if TYPE_CHECKING:
    import narwhals as nw
    import pandas as pd
    import pyarrow as pa

_TEMPORAL = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_NARROW_RANGE = 1 << 12  # integers that span less are coded by a subtraction, with no sort; the codes fit an int16

type Level = str | int | float  # what a saved model can hold


class Labels(NamedTuple):
    """A categorical column."""

    codes: np.ndarray  # indices into `levels`; -1 where missing
    levels: list[Level]
    declared: bool = False  # the user called it a category, so its text needs no second look
    ordered: bool = False  # `levels` is in the user's own order
    dated: bool = False  # they were dates, times or durations

    def as_given(self) -> np.ndarray:
        """Return each row's level; None where it is missing."""
        return np.array([*self.levels, None], object)[self.codes]

    def take(self, rows: np.ndarray | slice) -> "Labels":
        return self._replace(codes=self.codes[rows])

    def used_codes(self) -> np.ndarray:
        """Return, in order, the codes that some row has."""
        return np.flatnonzero(np.bincount(self.codes[self.codes >= 0]))


type Column = np.ndarray | Labels  # numbers are NaN where missing


def is_table(value: object) -> bool:
    """Return whether the value has named columns."""
    return (isinstance(value, Table | Mapping) or hasattr(value, "columns")) and not is_sparse(value)  # DOK is a dict


class Table:
    """A pandas, Polars or Arrow table, or a dict of columns. Each column is read when first asked for.

    `handpicked` says that the user has chosen these columns by name, so that none is there by oversight.
    """

    def __init__(self, source: UserData, handpicked: bool = False) -> None:
        self.handpicked = handpicked
        self._index_columns: set[str] = set()
        arrow = sys.modules.get("pyarrow")
        if arrow and isinstance(source, arrow.RecordBatch):
            source = arrow.table(source)
        if arrow and isinstance(source, arrow.Table):
            source = with_category_order(source)
            self._index_columns = saved_index(source.schema)

        self._frame: dict | nw.DataFrame
        self.index: pd.Index | None
        if isinstance(source, Mapping):
            self._frame = dict(source)
            self.names = list(source)
            self.index = same_order({f"column {name!r}": column for name, column in source.items()})
            self.rows = _common_length(source)
        else:
            self.index = source.index if hasattr(source, "iloc") else None
            # A shallow copy keeps these rows for `summary`, if the user goes on to sort or drop them in place.
            self._frame = _narwhals_frame(source if self.index is None else source.copy(deep=False))
            self.names = list(self._frame.columns)
            self.rows = len(self._frame)
        self._known = set(self.names)
        self._columns: dict[Hashable, Column] = {}
        self._matrix: tuple[list, np.ndarray] | None = None  # the last one asked for, with its names

    @classmethod
    def of(cls, source: UserData) -> "Table":
        return source if isinstance(source, Table) else cls(source)

    @property
    def variables(self) -> list:
        """The names of the columns, but for those in which pandas has stored an index."""
        return [name for name in self.names if name not in self._index_columns and not is_saved_index(name)]

    def __contains__(self, name: Hashable) -> bool:
        return name in self._known

    def __getitem__(self, name: Hashable) -> Column:
        if name not in self._columns:
            self.require([name])
            self._columns[name] = read_column(name, self._unread(name))
        return self._columns[name]

    def _unread(self, name: Hashable) -> UserData:
        if isinstance(self._frame, dict):
            return self._frame[name]
        return self._frame.get_column(name)  # type: ignore[arg-type]  # pandas takes any name

    def require(self, names: Iterable[Hashable]) -> None:
        for name in names:
            if name not in self:
                raise InputError(f"the table lacks the column {name!r}; {suggestion(name, self.names)}")

    @cached_property
    def plain(self) -> set:
        """The columns that are known to be numbers without being read."""
        if isinstance(self._frame, dict):
            return set()
        if self.index is not None:  # narwhals would spell out the type of each of thousands of columns
            types = zip(self.names, self._frame.to_native().dtypes.tolist(), strict=True)
            return {name for name, dtype in types if getattr(dtype, "kind", "O") in "fiu"}
        return {name for name, dtype in self._frame.schema.items() if _is_plain(dtype)}

    def matrix(self, names: list) -> np.ndarray:
        """Return plain columns as one array, which is the frame's own memory where it has such an array."""
        if self._matrix is None or self._matrix[0] != names:
            self._matrix = (names, self._to_numpy(names))
        return self._matrix[1]

    def _to_numpy(self, names: list) -> np.ndarray:
        assert not isinstance(self._frame, dict)  # which has no plain columns
        native = self._frame.to_native()
        if hasattr(native, "iloc"):
            if not all(isinstance(dtype, np.dtype) for dtype in set(native.dtypes)):  # nullable columns
                return native[names].to_numpy(np.float64, na_value=np.nan)
            return (native if names == self.names else native[names]).to_numpy()
        if hasattr(native, "to_batches"):  # Arrow, for which narwhals takes longer than the copy
            return np.array([native.column(name).to_numpy() for name in names]).T
        return self._frame.select(names).to_numpy()


def is_saved_index(name: Hashable) -> bool:
    """Return whether pandas gives this name to an index that has none, in an Arrow table or a Parquet file."""
    return isinstance(name, str) and name.startswith("__index_level_")


def same_order(given: Mapping[str, UserData], index: "pd.Index | None" = None) -> "pd.Index | None":
    """Return the values' pandas index, if any. Rows are matched by position, so one in another order is an error."""
    for name, value in given.items():
        if not hasattr(value, "iloc"):
            continue
        if index is None:
            index = value.index
        if len(index) == len(value) and not index.equals(value.index) and value.index.isin(index).all():
            raise InputError(
                f"{name} has the same pandas index as the other columns, but in another order. "
                "Reorder it with .loc, or pass .to_numpy() to match the rows by position"
            )
    return index


def _narwhals_frame(source: UserData) -> "nw.DataFrame":
    import narwhals as nw

    try:
        return nw.from_native(source, eager_only=True)
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"the table's columns need different names. {' '.join(str(error).split())}") from None
    except TypeError:
        raise InputError(
            f"a {type(source).__name__} is not a table in memory; collect it as a pandas, Polars or Arrow table"
        ) from None


def _is_plain(dtype: "nw.dtypes.DType") -> bool:
    """Return whether NumPy has this type of number."""
    return bool(dtype.is_float() or (dtype.is_integer() and "128" not in type(dtype).__name__))


def _common_length(columns: Mapping) -> int:
    lengths = {name: _length(name, column) for name, column in columns.items()}
    rows = max(lengths.values(), default=0)
    for name, length in lengths.items():
        if length != rows:
            raise InputError(f"column {name!r} has {length} rows, but another has {rows}")
    return rows


def _length(name: Hashable, column: UserData) -> int:
    if isinstance(column, str) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) != 1:
        raise InputError(f"column {name!r} must be a list or array with one value for each row")
    return len(column.codes if isinstance(column, Labels) else column)


def read_column(name: Hashable, values: UserData) -> Column:
    """Return a series of any library, an array or a list as numbers or labels."""
    if isinstance(values, Labels):
        return values
    if isinstance(values, list | tuple):
        return _of_array(name, np.array(values, object))
    if isinstance(values, np.ndarray):
        return _of_array(name, values)
    import narwhals as nw

    if hasattr(values, "categories") and hasattr(values, "codes"):  # a pandas Categorical, outside any series
        return _of_pandas_category(values)
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(values, arrow.Array):
        values = arrow.chunked_array([values])
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        return _of_series(name, series)
    return _of_array(name, np.asanyarray(values))


def _of_series(name: Hashable, series: "nw.Series") -> Column:
    import narwhals as nw

    dtype = series.dtype
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        if dtype.is_numeric() and not _is_plain(dtype):
            series = series.cast(nw.Float64)
        return _of_array(name, series.to_numpy())
    declared = dtype != nw.String
    if series.implementation.is_polars():
        return _of_polars_labels(series, declared)
    native = series.to_native()
    if hasattr(getattr(native, "dtype", None), "pyarrow_dtype"):  # pandas, backed by Arrow
        native = native.array.__arrow_array__()
    if hasattr(native, "chunks"):
        return _of_dictionaries(native if declared else native.dictionary_encode(), declared)
    if declared:
        return _of_pandas_category(native.array)
    codes, levels = native.factorize()
    return Labels(codes, _as_levels(levels.tolist()))


def _of_polars_labels(series: "nw.Series", declared: bool) -> Labels:
    import narwhals as nw

    ordered = series.dtype == nw.Enum
    if not ordered:
        text = series.cast(nw.String)
        series = text.cast(nw.Enum(text.unique().drop_nulls().to_list()))
    native = series.to_native()
    codes = native.to_physical().cast(int).fill_null(-1).to_numpy()
    return Labels(codes, native.dtype.categories.to_list(), declared, ordered)


def _of_pandas_category(category: "pd.Categorical") -> Labels:
    return Labels(np.asarray(category.codes), _as_levels(category.categories.tolist()), declared=True, ordered=True)


def _of_dictionaries(column: "pa.ChunkedArray", declared: bool) -> Labels:
    """Read an Arrow dictionary column. Each chunk may have its own dictionary, and that may hold a null."""
    runs = [list(run) for _, run in itertools.groupby(column.chunks, lambda chunk: chunk.dictionary)]
    dictionaries = [_dictionary_entries(run[0]) for run in runs]
    known = ([entry for entry in entries if entry is not None] for entries in dictionaries)
    levels: list = reduce(merged_order, known, [])
    code_of = {level: code for code, level in enumerate(levels)}
    codes = [np.zeros(0, np.int32)]
    for run, entries in zip(runs, dictionaries, strict=True):
        recoded = np.array([*(code_of.get(entry, -1) for entry in entries), -1], np.int32)
        codes += [recoded[chunk.indices.cast("int32").fill_null(-1).to_numpy()] for chunk in run]
    return Labels(np.concatenate(codes), levels, declared, column.type.ordered)


def _dictionary_entries(chunk: "pa.DictionaryArray") -> list[Level | None]:
    return [None if _is_missing(entry) else _as_levels([entry])[0] for entry in chunk.dictionary.to_pylist()]


def merged_order(first: Sequence, second: Sequence) -> list:
    """Return `first`, with each level that only `second` has placed before the next one that both have."""
    ahead_of: dict[Hashable, list] = {level: [] for level in first}
    waiting: list = []
    for level in dict.fromkeys(second):
        if level in ahead_of:
            ahead_of[level] = waiting
            waiting = []
        else:
            waiting.append(level)
    return [each for level, before in ahead_of.items() for each in (*before, level)] + waiting


def category_order(values: UserData) -> list:
    """Return the levels of a categorical column in their own order; nothing for any other column."""
    if is_table(values):
        table = Table.of(values)
        if len(table.names) == 1:
            values = table[table.names[0]]
    kind = getattr(values, "dtype", getattr(values, "type", None))
    if not (isinstance(values, Labels) or re.match("category|dictionary|Enum", str(kind))):
        return []
    column = read_column("y", values)
    return column.levels if isinstance(column, Labels) and column.ordered else []


def _of_array(name: Hashable, array: np.ndarray) -> Column:
    if np.ma.is_masked(array):
        blank = np.nan if array.dtype.kind in "fiub" else None
        array = np.where(np.ma.getmaskarray(array), blank, array)  # type: ignore[arg-type]
    array = np.asarray(array)
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind in "mM":  # as text, which is refused by name unless it is declared a category
        times, codes = np.unique(array, return_inverse=True)
        known = times[~np.isnat(times)]
        return Labels(np.where(codes < len(known), codes, -1), [_date_text(time) for time in known], dated=True)
    return _of_cells(name, array.tolist())


def _of_cells(name: Hashable, cells: list) -> Column:
    """Return Python objects as numbers if all of them are, and else as labels."""
    codes, distinct = _factorize(name, cells)
    if all(isinstance(level, numbers.Real | Decimal | np.bool_) for level in distinct):
        if codes.min(initial=0) < 0:
            distinct.append(np.nan)  # which the code -1 selects
        values = np.array(distinct)
        if values.dtype == object:
            values = values.astype(np.float64)
        return values[codes]
    if any(isinstance(level, complex) for level in distinct):
        raise InputError(f"column {name!r} must hold real numbers, not complex ones")
    return Labels(codes, _as_levels(distinct), dated=any(isinstance(level, _TEMPORAL) for level in distinct))


def _factorize(name: Hashable, cells: list) -> tuple[np.ndarray, list]:
    """Return each cell's code, or -1 if it is missing; and the distinct cells, in order of appearance."""
    try:
        distinct = [cell for cell in dict.fromkeys(cells) if not _is_missing(cell)]
    except TypeError:
        raise InputError(f"column {name!r} holds lists or the like; a cell must be a number or a label") from None
    code_of = {level: code for code, level in enumerate(distinct)}
    return np.fromiter((code_of.get(cell, -1) for cell in cells), np.int32, len(cells)), distinct


def _is_missing(cell: object) -> bool:
    return cell is None or type(cell).__name__ in ("NAType", "NaTType") or cell != cell


def _as_levels(cells: Iterable[object]) -> list[Level]:
    """Return levels that a saved model can hold. Intervals and the like go by their text."""
    cells = [cell.item() if isinstance(cell, np.number | np.bool_ | np.str_) else cell for cell in cells]
    return [cell if isinstance(cell, str | int | float) else _date_text(cell) for cell in cells]


def _date_text(level: object) -> str:
    """Return text that is the same for one moment in any unit."""
    if isinstance(level, datetime.date) and not getattr(level, "tzinfo", None):
        level = np.datetime64(level)
    return str(np.datetime_as_string(level, "auto") if isinstance(level, np.datetime64) else level)


def as_labels(column: Column) -> Labels:
    """Return any column as a declared category."""
    if isinstance(column, Labels):
        return column._replace(declared=True)
    if column.dtype.kind in "iu" and len(column):
        low = int(column.min())
        high = int(column.max())
        if high - low < _NARROW_RANGE:
            codes = np.subtract(column, column.dtype.type(low), dtype=np.int64).astype(np.int16)
            return Labels(codes, list(range(low, high + 1)), declared=True)
    distinct, codes = np.unique(column, return_inverse=True)
    if len(distinct) and _is_missing(distinct[-1]):  # NaN sorts last
        codes = np.where(codes == len(distinct) - 1, -1, codes)
        distinct = distinct[:-1]
    levels = [int(each) if isinstance(each, float) and each.is_integer() else each for each in distinct.tolist()]
    return Labels(codes, levels, declared=True)


def missing_mask(values: Column) -> np.ndarray | None:
    """Return a mask of the rows that have a missing value; None if none has."""
    if isinstance(values, Labels):
        return values.codes < 0 if values.codes.min(initial=0) < 0 else None
    if is_resident(values):
        mask = rows_with(jnp.isnan, values)
        return mask if mask.any() else None
    # A minimum is NaN if any entry is, and needs no temporary array.
    if values.dtype.kind != "f" or not np.isnan(values.min(initial=0)):
        return None
    return np.isnan(values.min(axis=1) if values.ndim == MATRIX_NDIM else values)
