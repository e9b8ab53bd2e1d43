"""Any data frame as named columns, each of numbers or of labels."""

import datetime
import itertools
import numbers
import re
import sys
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cached_property, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxgd._core.errors import InputError, suggestion
from jaxgd._design.storage import is_sparse
from jaxgd._io.tables.arrow import saved_index, with_category_order

_TEMPORAL = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


class Labels(NamedTuple):
    codes: np.ndarray  # indices into `levels`; -1 where missing
    levels: list
    declared: bool = False  # the user called it a category, so its text needs no second look
    ordered: bool = False  # `levels` is in the user's own order
    dated: bool = False  # they were dates, times or durations

    def as_given(self) -> np.ndarray:
        return np.array([*self.levels, None], object)[self.codes]


Column: TypeAlias = np.ndarray | Labels  # numbers are NaN where missing


def is_table(value: Any) -> bool:
    return (isinstance(value, Table | Mapping) or hasattr(value, "columns")) and not is_sparse(value)  # DOK is a dict


class Table:
    """A pandas, Polars or Arrow table, or a dict of columns. Each column is read when first asked for.

    `handpicked` says that the user has chosen these columns by name, so that none is there by oversight.
    """

    def __init__(self, source: Any, handpicked: bool = False) -> None:
        self.handpicked = handpicked
        self._index_columns: set[str] = set()
        if (arrow := sys.modules.get("pyarrow")) and isinstance(source, arrow.Table | arrow.RecordBatch):
            source = with_category_order(arrow.table(source) if isinstance(source, arrow.RecordBatch) else source)
            self._index_columns = saved_index(source.schema)
        self._frame: Any
        self._read: dict[Any, Column] = {}
        self._matrix: tuple[list, np.ndarray] | None = None
        if isinstance(source, Mapping):
            self._frame, self.names = dict(source), list(source)
            self.index = same_order({f"column {name!r}": column for name, column in source.items()})
            lengths = {name: _length(name, column) for name, column in source.items()}
            self.rows = max(lengths.values(), default=0)
            for name in (name for name, length in lengths.items() if length != self.rows):
                raise InputError(f"column {name!r} has {lengths[name]} rows, but another has {self.rows}")
        else:
            # A shallow copy keeps these rows for `summary`, if the user goes on to sort or drop them in place.
            self.index = source.index if hasattr(source, "iloc") else None
            self._frame = _narwhals_frame(source if self.index is None else source.copy(deep=False))
            self.names, self.rows = list(self._frame.columns), len(self._frame)
        self._known = set(self.names)

    @classmethod
    def of(cls, source: Any) -> "Table":
        return source if isinstance(source, Table) else cls(source)

    @property
    def variables(self) -> list:
        """The names of the columns, but for those in which pandas has stored an index."""
        return [name for name in self.names if name not in self._index_columns and not is_saved_index(name)]

    def __contains__(self, name: Any) -> bool:
        return name in self._known

    def __getitem__(self, name: Any) -> Column:
        if name not in self._read:
            self.require([name])
            is_dict = isinstance(self._frame, Mapping)
            self._read[name] = read_column(name, self._frame[name] if is_dict else self._frame.get_column(name))
        return self._read[name]

    def require(self, names: Sequence) -> None:
        for name in (name for name in names if name not in self):
            raise InputError(f"the table lacks the column {name!r}; {suggestion(name, self.names)}")

    @cached_property
    def plain(self) -> set:
        """The columns that are known to be numbers without being read."""
        if isinstance(self._frame, Mapping):
            return set()
        if self.index is not None:  # narwhals would spell out the type of each of thousands of columns
            types = zip(self.names, self._frame.to_native().dtypes.tolist(), strict=True)
            return {name for name, dtype in types if getattr(dtype, "kind", "O") in "fiu"}
        return {name for name, dtype in self._frame.schema.items() if _is_plain(dtype)}

    def matrix(self, names: list) -> np.ndarray:
        """Plain columns as one array, which is the frame's own memory where it has such an array."""
        if self._matrix is None or self._matrix[0] != names:
            native = self._frame.to_native()
            if hasattr(native, "iloc") and all(isinstance(dtype, np.dtype) for dtype in set(native.dtypes)):
                self._matrix = names, (native if names == self.names else native[names]).to_numpy()
            elif hasattr(native, "iloc"):  # nullable columns
                self._matrix = names, native[names].to_numpy(np.float64, na_value=np.nan)
            elif hasattr(native, "to_batches"):  # Arrow, for which narwhals takes longer than the copy
                self._matrix = names, np.array([native.column(name).to_numpy() for name in names]).T
            else:
                self._matrix = names, self._frame.select(names).to_numpy()
        return self._matrix[1]


def is_saved_index(name: Any) -> bool:
    """Whether pandas gives this name to an index that has none, in an Arrow table or a Parquet file."""
    return isinstance(name, str) and name.startswith("__index_level_")


def same_order(given: dict[str, Any], index: Any = None) -> Any:
    """Rows are matched by position, so pandas labels that say otherwise are an error. Returns the labels."""
    for name, value in given.items():
        if not hasattr(value, "iloc"):
            continue
        index = value.index if index is None else index
        if len(index) == len(value) and not index.equals(value.index) and value.index.isin(index).all():
            raise InputError(
                f"{name} has the same pandas index as the other columns, but in another order. "
                "Reorder it with .loc, or pass .to_numpy() to match the rows by position"
            )
    return index


def _narwhals_frame(source: Any) -> Any:
    import narwhals

    try:
        return narwhals.from_native(source, eager_only=True)
    except narwhals.exceptions.DuplicateError as error:
        raise InputError(f"the table's columns need different names. {' '.join(str(error).split())}") from None
    except TypeError:
        raise InputError(
            f"a {type(source).__name__} is not a table in memory; collect it as a pandas, Polars or Arrow table"
        ) from None


def _is_plain(dtype: Any) -> bool:
    return bool(dtype.is_float() or (dtype.is_integer() and "128" not in type(dtype).__name__))


def _length(name: Any, column: Any) -> int:
    if isinstance(column, str) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) != 1:
        raise InputError(f"column {name!r} must be a list or array with one value for each row")
    return len(column.codes if isinstance(column, Labels) else column)


def read_column(name: Any, values: Any) -> Column:
    """From a series of any library, an array or a list."""
    if isinstance(values, Labels):
        return values
    if not isinstance(values, np.ndarray | list | tuple):
        import narwhals

        if hasattr(values, "categories") and hasattr(values, "codes"):  # a pandas Categorical, outside any series
            return _of_pandas_category(values)
        if (arrow := sys.modules.get("pyarrow")) and isinstance(values, arrow.Array):
            values = arrow.chunked_array([values])
        series = narwhals.from_native(values, series_only=True, pass_through=True)
        if isinstance(series, narwhals.Series):
            return _of_series(name, series)
    return _of_array(name, np.array(values, object) if isinstance(values, list | tuple) else np.asanyarray(values))


def _of_series(name: Any, series: Any) -> Column:
    import narwhals as nw

    dtype, native = series.dtype, series.to_native()
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return _of_array(
            name, (series.cast(nw.Float64) if dtype.is_numeric() and not _is_plain(dtype) else series).to_numpy()
        )
    declared = dtype != nw.String
    if series.implementation.is_polars():
        if dtype != nw.Enum:
            text = series.cast(nw.String)
            native = text.cast(nw.Enum(text.unique().drop_nulls().to_list())).to_native()
        codes, levels = native.to_physical().cast(int).fill_null(-1).to_numpy(), native.dtype.categories.to_list()
        return Labels(codes, levels, declared, dtype == nw.Enum)
    if hasattr(native.dtype if hasattr(native, "dtype") else None, "pyarrow_dtype"):
        native = native.array.__arrow_array__()
    if hasattr(native, "chunks"):
        return _of_dictionaries(native if declared else native.dictionary_encode(), declared)
    if declared:
        return _of_pandas_category(native.array)
    codes, levels = native.factorize()
    return Labels(codes, _simple(levels.tolist()))


def _of_pandas_category(category: Any) -> Labels:
    return Labels(np.asarray(category.codes), _simple(category.categories.tolist()), True, True)


def _of_dictionaries(column: Any, declared: bool) -> Labels:
    """Read an Arrow dictionary column. Each chunk may have its own dictionary, and that may hold a null."""
    runs = [list(run) for _, run in itertools.groupby(column.chunks, lambda chunk: chunk.dictionary)]
    dictionaries = [
        [None if is_missing(entry) else _simple([entry])[0] for entry in run[0].dictionary.to_pylist()] for run in runs
    ]
    known = ([entry for entry in entries if entry is not None] for entries in dictionaries)
    levels: list = reduce(merged_order, known, [])
    index = {level: code for code, level in enumerate(levels)}
    codes = [np.zeros(0, np.int32)]
    for run, entries in zip(runs, dictionaries, strict=True):
        recoded = np.array([*(index.get(entry, -1) for entry in entries), -1], np.int32)
        codes += [recoded[chunk.indices.cast("int32").fill_null(-1).to_numpy()] for chunk in run]
    return Labels(np.concatenate(codes), levels, declared, column.type.ordered)


def merged_order(first: Sequence, second: Sequence) -> list:
    """Return `first`, with each level that only `second` has placed before the next one that both have."""
    ahead: dict[Any, list] = {level: [] for level in first}
    waiting: list = []
    for level in dict.fromkeys(second):
        if level in ahead:
            ahead[level], waiting = waiting, []
        else:
            waiting.append(level)
    return [each for level, before in ahead.items() for each in (*before, level)] + waiting


def category_order(values: Any) -> list:
    """Return the levels of a categorical column in their own order; nothing for any other column."""
    if is_table(values) and len((table := Table.of(values)).names) == 1:
        values = table[table.names[0]]
    kind = getattr(values, "dtype", getattr(values, "type", None))
    if not (isinstance(values, Labels) or re.match("category|dictionary|Enum", str(kind))):
        return []
    column = read_column("y", values)
    return column.levels if isinstance(column, Labels) and column.ordered else []


def _of_array(name: Any, array: np.ndarray) -> Column:
    if np.ma.is_masked(array):
        array = np.where(np.ma.getmaskarray(array), np.nan if array.dtype.kind in "fiub" else None, array)  # type: ignore
    array = np.asarray(array)
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind in "mM":  # as text, which is refused by name unless it is declared a category
        times, codes = np.unique(array, return_inverse=True)
        known = times[~np.isnat(times)]
        return Labels(np.where(codes < len(known), codes, -1), list(map(_date_text, known)), dated=True)
    cells = array.tolist()
    try:
        distinct = [cell for cell in dict.fromkeys(cells) if not is_missing(cell)]
    except TypeError:
        raise InputError(f"column {name!r} holds lists or the like; a cell must be a number or a label") from None
    index = {level: code for code, level in enumerate(distinct)}
    codes = np.fromiter((index.get(cell, -1) for cell in cells), np.int32, len(cells))
    if all(isinstance(level, numbers.Real | Decimal | np.bool_) for level in distinct):
        values = np.array(distinct + [np.nan] * int(codes.min(initial=0) < 0))
        return (values.astype(np.float64) if values.dtype == object else values)[codes]
    if any(isinstance(level, complex) for level in distinct):
        raise InputError(f"column {name!r} must hold real numbers, not complex ones")
    return Labels(codes, _simple(distinct), dated=any(isinstance(level, _TEMPORAL) for level in distinct))


def is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ in ("NAType", "NaTType") or cell != cell


def _simple(levels: list) -> list:
    """Levels that a saved model can hold. Intervals and the like go by their text."""
    levels = [level.item() if isinstance(level, np.number | np.bool_ | np.str_) else level for level in levels]
    return [level if isinstance(level, str | int | float) else _date_text(level) for level in levels]


def _date_text(level: Any) -> str:
    """The same for one moment in any unit."""
    if isinstance(level, datetime.date) and not getattr(level, "tzinfo", None):
        level = np.datetime64(level)
    return str(np.datetime_as_string(level, "auto") if isinstance(level, np.datetime64) else level)


def as_labels(column: Column) -> Labels:
    """Any column as a declared category."""
    if isinstance(column, Labels):
        return column._replace(declared=True)
    if column.dtype.kind in "iu" and len(column) and int(column.max()) - (low := int(column.min())) < 1 << 12:
        codes = np.subtract(column, column.dtype.type(low), dtype=np.int64).astype(np.int16)
        return Labels(codes, list(range(low, low + int(codes.max()) + 1)), True)
    levels, codes = np.unique(column, return_inverse=True)
    if len(levels) and levels[-1] != levels[-1]:
        levels, codes = levels[:-1], np.where(codes == len(levels) - 1, -1, codes)
    return Labels(codes, [int(v) if isinstance(v, float) and v.is_integer() else v for v in levels.tolist()], True)


def gaps(values: Any) -> np.ndarray | None:
    """Which rows have a missing value; None if none has."""
    if isinstance(values, Labels):
        return values.codes < 0 if values.codes.min(initial=0) < 0 else None
    if values.dtype.kind != "f" or not np.isnan(values.min(initial=0)):
        return None
    return np.isnan(values.min(axis=1) if values.ndim == 2 else values)
