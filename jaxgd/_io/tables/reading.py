"""The per-row arguments of a fit, from a table or from arrays, with incomplete rows left out."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxgd._core.arrays import real_array
from jaxgd._core.errors import InputError, listed
from jaxgd._core.jax_internals import is_traced
from jaxgd._design.blocks import Data
from jaxgd._design.storage import is_sparse
from jaxgd._io.arrays import read_matrix
from jaxgd._io.tables.columns import (
    Column,
    Labels,
    Table,
    as_labels,
    category_order,
    is_table,
    missing_mask,
    read_column,
    same_order,
)
from jaxgd._io.tables.encoding import Columns, Source, as_numbers, as_offset, missing_masks
from jaxgd._io.tables.formula import parse_model
from jaxgd._io.tables.model_spec import LevelCounts, ModelSpec, columns_of, source_of
from jaxgd._io.types import UserData
from jaxgd.losses import Loss

if TYPE_CHECKING:
    import pandas as pd
    from scipy import sparse

MOST_COLUMNS_LISTED = 5  # in a message about missing values

type _MissingMasks = dict[Hashable, np.ndarray]  # for each column or argument that has a missing value


class Dropped(NamedTuple):
    """The number of rows left out for a missing value, and the number of missing values in each column."""

    rows: int = 0
    by_column: dict[Hashable, int] = {}  # noqa: RUF012

    def __add__(self, other: "Dropped") -> "Dropped":  # type: ignore[override]
        names = self.by_column | other.by_column
        by_column = {name: self.by_column.get(name, 0) + other.by_column.get(name, 0) for name in names}
        return Dropped(self.rows + other.rows, by_column)

    def __str__(self) -> str:
        if not self.rows:
            return ""
        noun = "row" if self.rows == 1 else "rows"
        where = listed((f"{name}: {count:,}" for name, count in self.by_column.items()), MOST_COLUMNS_LISTED)
        return f"{self.rows:,} {noun} with a missing value left out ({where})."


def check_missing(missing: object) -> None:
    """Refuse an unknown value of the `missing` option."""
    if missing not in (None, "drop", "raise"):
        raise InputError(f'missing must be "drop" or "raise", not {missing!r}')


def incomplete_rows(masks: _MissingMasks, missing: str | None) -> np.ndarray | None:
    """Return a mask of the rows that have a missing value in any column, unless that is an error; None if none has."""
    if not masks:
        return None
    if missing == "raise":
        name, mask = next(iter(masks.items()))
        raise InputError(f"column {name!r} has a missing value at row {int(mask.argmax())}")
    return reduce(np.logical_or, masks.values())


class CompleteCases(NamedTuple):
    """One table or array of rows. Those with a missing value have a weight of zero."""

    data: Data  # X is a `Table` until it is encoded
    mask: np.ndarray | None  # the rows that count; None if all do
    dropped: Dropped
    class_order: Sequence  # that of a categorical y


@dataclass(frozen=True)
class Reader:
    """How to read rows. It is made from the first of them, and serves for any that follow."""

    spec: ModelSpec | None  # None for arrays
    named: dict[str, list[Source]]  # y, weights and offset, where they are in the table
    categorical: Sequence
    missing: str | None
    several_as_tuple: bool  # several targets go to a user's loss as a tuple, and to a built-in one as a matrix

    @classmethod
    def of(
        cls,
        given: Data,
        loss: Loss,
        intercept: bool,
        categorical: str | Iterable[Hashable] | None,
        missing: str | None,
        aside: Sequence = (),
    ) -> "Reader":
        """Return the reader for rows like these. Columns that are named in `aside` do not become features."""
        check_missing(missing)
        several_as_tuple = not loss.pure
        categories = [categorical] if isinstance(categorical, str) else list(categorical or ())
        if not isinstance(given.X, Table):
            _require_no_column_names(given, categories)
            return cls(None, {}, (), missing, several_as_tuple)
        given.X.require(categories)
        spec, named = _read_spec(given, given.X, intercept, aside, loss.output_names)
        return cls(spec, named, categories, missing, several_as_tuple)

    @property
    def offset(self) -> Source | None:
        return self.named["offset"][0] if "offset" in self.named else None

    def level_counts(self) -> LevelCounts:
        """Return level counts for the table's terms, with no rows in them yet."""
        assert self.spec is not None
        return LevelCounts(self.spec, self.categorical)

    def complete_cases(self, given: Data) -> CompleteCases:
        """Return the rows with y, weights and offset as arrays, and a weight of zero wherever a value is missing."""
        class_order = [] if "y" in self.named else category_order(given.y)
        if self.spec is None and self.missing != "drop":
            return CompleteCases(given, None, Dropped(), class_order)
        X, rows, masks = self._read_features(given)
        values = self._read_arrays(given, rows, masks)
        incomplete = incomplete_rows(masks, self.missing)
        complete = None if incomplete is None else ~incomplete

        for name, sources in self.named.items():
            parts = [source.read(X, complete, {}, learning=True) for source in sources]
            if name == "y" and len(parts) == 1 and isinstance(parts[0], Labels):
                values[name] = parts[0].as_given()
                class_order = category_order(parts[0])
            else:
                values[name] = self._as_argument(name, parts)
        return _complete_cases(Data(X, **values), rows, incomplete, masks, class_order)

    def _read_features(self, given: Data) -> tuple[UserData, int, _MissingMasks]:
        """Return X, its number of rows, and its missing values."""
        X = given.X
        masks: _MissingMasks
        if self.spec is None:
            X, mask = _with_missing_mask(X)
            rows = X.shape[0] if X.ndim else 0
            masks = {} if mask is None else {"X": mask}
        else:
            rows = X.rows
            masks = missing_masks(X, self.spec.inputs)
        if not rows:
            raise InputError("there are no rows to fit")
        if self.spec is not None:
            same_order(given._asdict(), X.index)
        return X, rows, masks

    def _read_arrays(self, given: Data, rows: int, masks: _MissingMasks) -> dict[str, UserData]:
        """Return those of y, weights and offset that are not in the table. Add the missing values of all to `masks`."""
        values = {}
        for name, value in given._asdict().items():
            if name in self.named:
                masks |= missing_masks(given.X, columns_of(self.named[name]))
            elif name == "y" and isinstance(value, tuple) and all(map(np.ndim, value)):
                values[name] = tuple(_per_row(name, part, rows, masks) for part in value)
            elif name != "X" and value is not None:
                values[name] = _per_row(name, value, rows, masks)
        return values

    def _as_argument(self, name: str, parts: list[Columns]) -> np.ndarray | tuple[np.ndarray, ...]:
        """Return the numbers of y, weights or offset, from what its sources gave."""
        sources = self.named[name]
        if name == "offset":
            return as_offset(sources[0].name, parts[0])
        columns = [as_numbers(source.name, part) for source, part in zip(sources, parts, strict=True)]
        if len(columns) == 1:
            return columns[0]
        return tuple(columns) if self.several_as_tuple else np.array(columns).T


def _complete_cases(
    data: Data, rows: int, incomplete: np.ndarray | None, masks: _MissingMasks, class_order: Sequence
) -> CompleteCases:
    """Give the incomplete rows a weight of zero, and mask out every row that has one."""
    mask = None if incomplete is None else ~incomplete
    weights = data.weights
    if weights is not None and not is_traced(weights):
        weights = real_array("weights", weights).reshape(-1)
        if len(weights) == rows:  # any other length is refused later
            mask = weights != 0 if mask is None else mask & (weights != 0)
    if mask is not None and mask.all():
        mask = None
    if incomplete is None:
        return CompleteCases(data, mask, Dropped(), class_order)
    dropped = Dropped(int(incomplete.sum()), {name: int(where.sum()) for name, where in masks.items()})
    weights = _zero_at(incomplete, weights)
    return CompleteCases(data._replace(weights=weights), mask, dropped, class_order)


def _zero_at(rows: np.ndarray, weights: UserData) -> np.ndarray:
    return ~rows if weights is None else np.where(rows, 0, weights)


def _require_no_column_names(given: Data, categorical: list) -> None:
    for name, value in given._asdict().items():
        if isinstance(value, str) or are_formulas(value):
            raise InputError(f"{name} is text. It can name a column or be a formula only when X is a table")
    if categorical:
        raise InputError("`categorical` needs a table: a data frame, or a dict of columns")


def are_formulas(y: object) -> bool:
    """Return whether this is a dict from names to text, which no table is."""
    return isinstance(y, Mapping) and any(isinstance(value, str) for value in y.values())


def _read_spec(
    given: Data, table: Table, intercept: bool, aside: Sequence, outputs: tuple[str, ...]
) -> tuple[ModelSpec, dict[str, list[Source]]]:
    """Return the model's terms, and the sources of those of y, weights and offset that are in the table."""
    y = given.y
    is_formula = are_formulas(y) or (isinstance(y, str) and "~" in y and y not in table)
    named = _named_sources(given._replace(y=None) if is_formula else given, table)
    features = _unused_columns(table, named, aside)
    if is_formula:
        spec = parse_model(y, features, outputs)
        _require_stateless(spec.targets)
        return spec._replace(intercept=spec.intercept and intercept), named | {"y": spec.targets}
    if hasattr(y, "iloc") and getattr(y, "name", None) in features:
        _require_not_a_feature(y, table[y.name])
    return ModelSpec([(Source(name),) for name in features], [], intercept), named


def _named_sources(given: Data, table: Table) -> dict[str, list[Source]]:
    """Return the sources of each argument that is given as text, or as a tuple of texts."""
    named = {}
    for name, value in given._asdict().items():
        texts = (value,) if isinstance(value, str) else value
        if isinstance(texts, tuple) and all(isinstance(text, str) for text in texts):
            named[name] = [source_of(text, table.names) for text in texts]
    if len(named.get("offset", ())) > 1:
        raise InputError('write an offset for each output as one text, as in offset="log(exposure), 0"')
    _require_stateless(itertools.chain.from_iterable(named.values()))
    return named


def _unused_columns(table: Table, named: dict[str, list[Source]], aside: Sequence) -> list:
    used = set(columns_of(itertools.chain.from_iterable(named.values())))
    used |= {name for name in aside if isinstance(name, str)}
    return [name for name in table.variables if name not in used]


def _require_not_a_feature(y: "pd.Series", column: Column) -> None:
    if np.array_equal(y, _as_given(column)):
        raise InputError(f"the target is also a column of X. Give its name, {y.name!r}, as y; or drop it from X")


def _require_stateless(sources: Iterable[Source]) -> None:
    for source in sources:
        if source.is_stateful:
            raise InputError(
                f"{source.name} learns from the data, which only a formula's right side may; make it a column"
            )


def as_table(given: Data) -> Data:
    """Return the data with X as a `Table`, if it has named columns."""
    return given._replace(X=Table.of(given.X)) if is_table(given.X) else given


def _as_given(column: Column) -> np.ndarray:
    return column.as_given() if isinstance(column, Labels) else column


def _per_row(name: str, value: UserData, rows: int, masks: _MissingMasks) -> UserData:
    """Return an argument that is not in the table, and add its missing values to `masks`."""
    if is_traced(value) or np.ndim(value) == 0:
        return value
    shape = np.shape(value)
    if shape[0] != rows:
        raise InputError(f"{name} has shape {shape}, but X has {rows} rows")
    if shape == (rows, 1):
        value = np.asarray(value)[:, 0]
    column = read_column(name, value) if np.ndim(value) == 1 else real_array(name, value)
    mask = missing_mask(column)
    if mask is not None:
        masks[name] = mask | masks.get(name, False)
    return _as_given(column)


def _with_missing_mask(X: UserData) -> "tuple[np.ndarray | sparse.csr_array, np.ndarray | None]":
    """Return a matrix as a dense or CSR array, and a mask of its rows that have a NaN (None if none has)."""
    if not is_sparse(X):
        X = read_matrix(X)
        return X, missing_mask(X)
    X = X.tocsr()
    rows = np.searchsorted(X.indptr, np.flatnonzero(np.isnan(X.data)), "right") - 1
    return X, np.isin(np.arange(X.shape[0]), rows) if len(rows) else None


def read_clusters(clusters: UserData, table: Table | None, rows: int, weights: np.ndarray | None) -> np.ndarray:
    """Return a number from 0 for each row's cluster; -1 where the row does not count."""
    codes = as_labels(_cluster_column(clusters, table, rows)).codes
    mask = np.ones(rows, bool) if weights is None else np.asarray(weights) > 0
    missing = mask & (codes < 0)
    if missing.any():
        raise InputError(f"clusters has a missing value at row {missing.argmax()}")
    numbered = np.full(rows, -1)
    numbered[mask] = np.unique(codes[mask], return_inverse=True)[1]
    if numbered.max() < 1:
        raise InputError("clusters needs at least two different labels")
    return numbered


def _cluster_column(clusters: UserData, table: Table | None, rows: int) -> Column:
    if isinstance(clusters, str):
        if table is None:
            raise InputError("clusters can name a column only if X was a table")
        return table[clusters]
    if np.shape(clusters) != (rows,):
        raise InputError(f"clusters has shape {np.shape(clusters)}, but X has {rows} rows")
    same_order({"clusters": clusters}, None if table is None else table.index)
    return read_column("clusters", clusters)
