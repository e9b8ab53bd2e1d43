"""The per-row arguments of a fit, from a table or from arrays, with incomplete rows left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.arrays import real_array
from jaxgd._core.errors import InputError, listed
from jaxgd._core.jax_internals import is_traced
from jaxgd._design.blocks import Data
from jaxgd._design.storage import is_sparse
from jaxgd._io.tables.columns import Labels, Table, as_labels, category_order, gaps, is_table, read_column, same_order
from jaxgd._io.tables.encoding import Source, as_numbers, as_offset, missing_rows
from jaxgd._io.tables.expressions import expression
from jaxgd._io.tables.formula import parse_formula
from jaxgd._io.tables.plan import Census, Plan, source_of


class Dropped(NamedTuple):
    rows: int = 0
    by_column: dict[Any, int] = {}  # noqa: RUF012

    def __add__(self, other: Any) -> "Dropped":  # type: ignore[override]
        names = self.by_column | other.by_column
        return Dropped(self.rows + other.rows, {n: self.by_column.get(n, 0) + other.by_column.get(n, 0) for n in names})

    def __str__(self) -> str:
        where = listed((f"{name}: {count:,}" for name, count in self.by_column.items()), 5)
        return f"{self.rows:,} row{'s' * (self.rows != 1)} with a missing value left out ({where})." * bool(self.rows)


def check_missing(missing: Any) -> None:
    if missing not in (None, "drop", "raise"):
        raise InputError(f'missing must be "drop" or "raise", not {missing!r}')


def any_gap(found: dict[Any, np.ndarray], missing: str | None) -> np.ndarray | None:
    """The rows that have a gap in any column, unless that is an error."""
    for name, rows in found.items() if missing == "raise" else ():
        raise InputError(f"column {name!r} has a missing value at row {int(rows.argmax())}")
    return reduce(np.logical_or, found.values()) if found else None


class Complete(NamedTuple):
    """One table or array of rows. Those with a gap have a weight of zero."""

    data: Data  # X is a `Table` until it is encoded
    live: np.ndarray | None
    dropped: Dropped
    class_order: Sequence  # that of a categorical y


@dataclass(frozen=True)
class Reader:
    """How to read rows. It is made from the first of them, and serves for any that follow."""

    plan: Plan | None  # None for arrays
    named: dict[str, Any]  # y, weights and offset, where they are in the table
    categorical: Sequence
    missing: str | None
    several_as_tuple: bool  # several targets go to a user's loss as a tuple, and to a built-in one as a matrix

    @classmethod
    def of(
        cls, given: Data, intercept: bool, categorical: Any, missing: Any, several_as_tuple: bool, aside: Sequence = ()
    ) -> "Reader":
        check_missing(missing)
        categorical = [categorical] if isinstance(categorical, str) else list(categorical or ())
        if not isinstance(given.X, Table):
            for name in (name for name in Data._fields if isinstance(getattr(given, name), str)):
                raise InputError(f"{name} is text. It can name a column or be a formula only when X is a table")
            if categorical:
                raise InputError("`categorical` needs a table: a data frame, or a dict of columns")
            return cls(None, {}, (), missing, several_as_tuple)
        table = given.X
        table.require(categorical)
        formula = given.y if isinstance(given.y, str) and "~" in given.y and given.y not in table else None
        given = given if formula is None else given._replace(y=None)
        texts = {name: [value] if isinstance(value, str) else value for name, value in given._asdict().items()}
        named = {
            name: [source_of(text, table.names) for text in value]
            for name, value in texts.items()
            if isinstance(getattr(given, name), str | tuple) and all(isinstance(text, str) for text in value)
        }
        if len(named.get("offset", ())) > 1:
            raise InputError('write an offset for each output as one text, as in offset="log(exposure), 0"')
        for source in (source for sources in named.values() for source in sources):
            _require_stateless(source)
        taken = {column for sources in named.values() for source in sources for column in source.columns}
        taken |= {name for name in aside if isinstance(name, str)}
        free = [name for name in table.variables if name not in taken]
        if formula is None and hasattr(given.y, "iloc") and getattr(given.y, "name", None) in free:
            _require_other(given.y, table[given.y.name])
        if formula is None:
            plan = Plan([(Source(name),) for name in free], [], intercept)
        else:
            plan = parse_formula(formula, free)
            for source in plan.targets:
                _require_stateless(source)
            plan, named = plan._replace(intercept=plan.intercept and intercept), named | {"y": plan.targets}
        return cls(plan, named, categorical, missing, several_as_tuple)

    @property
    def offset(self) -> Source | None:
        return self.named["offset"][0] if "offset" in self.named else None

    def census(self) -> Census:
        assert self.plan is not None
        return Census(self.plan, self.categorical)

    def complete(self, given: Data) -> Complete:
        X, class_order = given.X, category_order(given.y)
        if self.plan is None and self.missing != "drop":
            return Complete(given, None, Dropped(), class_order)
        if self.plan is None:
            X = X.tocsr() if is_sparse(X) else real_array("X", X)
            rows, found = X.shape[0] if X.ndim else 0, {"X": _gaps_of_sparse(X) if is_sparse(X) else gaps(X)}
        else:
            rows, found = X.rows, missing_rows(X, self.plan.inputs)  # type: ignore
        if not rows:
            raise InputError("there are no rows to fit")
        if self.plan is not None:
            same_order(given._asdict(), X.index)
        values: dict[str, Any] = {}
        for name, value in given._asdict().items():
            if name in self.named:
                found |= missing_rows(X, [column for source in self.named[name] for column in source.columns])
            elif name != "X" and value is not None:
                several = name == "y" and isinstance(value, tuple) and all(map(np.ndim, value))
                parts = [_per_row(name, part, rows, found) for part in (value if several else [value])]
                values[name] = tuple(parts) if several else parts[0]
        found = {name: where for name, where in found.items() if where is not None}
        incomplete = any_gap(found, self.missing)  # type: ignore
        live = None if incomplete is None else ~incomplete
        for name, sources in self.named.items():
            parts = [source.read(X, live, {}, learning=True) for source in sources]
            if name == "offset":
                values[name] = as_offset(sources[0].name, parts[0])
                continue
            if name == "y" and len(parts) == 1 and isinstance(parts[0], Labels):
                values[name], class_order = parts[0].as_given(), category_order(parts[0])
                continue
            parts = [as_numbers(source.name, part) for source, part in zip(sources, parts, strict=True)]
            values[name] = parts[0] if len(parts) == 1 else tuple(parts) if self.several_as_tuple else np.array(parts).T
        weights, dropped = values.get("weights"), Dropped()
        if weights is not None and not is_traced(weights):
            weights = real_array("weights", weights).reshape(-1)
            live = (True if live is None else live) & (weights != 0) if len(weights) == rows else live
        if incomplete is not None:
            dropped = Dropped(int(incomplete.sum()), {name: int(where.sum()) for name, where in found.items()})  # type: ignore
            values["weights"] = ~incomplete if weights is None else np.where(incomplete, 0, weights)
        return Complete(Data(X, **values), None if live is None or live.all() else live, dropped, class_order)


def _require_other(y: Any, column: Any) -> None:
    if np.array_equal(y, column.as_given() if isinstance(column, Labels) else column):
        raise InputError(f"the target is also a column of X. Give its name, {y.name!r}, as y; or drop it from X")


def _require_stateless(source: Source) -> None:
    if source.computed and expression(source.name).stateful:
        raise InputError(f"{source.name} learns from the data, which only a formula's right side may; make it a column")


def as_table(given: Data) -> Data:
    return given._replace(X=Table.of(given.X)) if is_table(given.X) else given


def _per_row(name: str, value: Any, rows: int, found: dict) -> Any:
    """An argument that is not in the table, with its gaps noted."""
    if is_traced(value) or np.ndim(value) == 0:
        return value
    if np.shape(value)[0] != rows:
        raise InputError(f"{name} has shape {np.shape(value)}, but X has {rows} rows")
    if np.ndim(value) == 2 and np.shape(value)[1] == 1:
        value = np.asarray(value)[:, 0]
    column = read_column(name, value) if np.ndim(value) == 1 else real_array(name, value)
    if (where := gaps(column)) is not None:
        found[name] = where | found.get(name, False)
    return column.as_given() if isinstance(column, Labels) else column


def _gaps_of_sparse(X: Any) -> np.ndarray | None:
    rows = np.searchsorted(X.indptr, np.flatnonzero(np.isnan(X.data)), "right") - 1
    return np.isin(np.arange(X.shape[0]), rows) if len(rows) else None


def read_clusters(clusters: Any, table: Table | None, rows: int, weights: np.ndarray | None) -> np.ndarray:
    """A number from 0 for each row's cluster; -1 where the row does not count."""
    if isinstance(clusters, str) and table is None:
        raise InputError("clusters can name a column only if X was a table")
    if not isinstance(clusters, str) and np.shape(clusters) != (rows,):
        raise InputError(f"clusters has shape {np.shape(clusters)}, but X has {rows} rows")
    same_order({"clusters": clusters}, table and table.index)
    codes = as_labels(table[clusters] if isinstance(clusters, str) else read_column("clusters", clusters)).codes  # type: ignore
    live = np.ones(rows, bool) if weights is None else weights > 0
    for row in np.flatnonzero(live & (codes < 0))[:1]:
        raise InputError(f"clusters has a missing value at row {row}")
    numbered = np.full(rows, -1)
    numbered[live] = np.unique(codes[live], return_inverse=True)[1]
    if numbered.max() < 1:
        raise InputError("clusters needs at least two different labels")
    return numbered
