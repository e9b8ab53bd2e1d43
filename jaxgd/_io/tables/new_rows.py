"""Rows to predict for, read as the fit's were."""

import numpy as np

from jaxgd._core.errors import InputError, listed, warn
from jaxgd._core.jax_internals import is_traced
from jaxgd._design.storage import is_sparse
from jaxgd._io.arrays import read_matrix
from jaxgd._io.tables.columns import Table, is_table, missing_mask
from jaxgd._io.tables.encoding import UNSEEN, Encoding, Source, Term, Variable, as_offset, missing_masks
from jaxgd._io.tables.model_spec import source_of
from jaxgd._io.tables.reading import MOST_COLUMNS_LISTED, check_missing, incomplete_rows
from jaxgd._io.types import UserData


def read_new_rows(
    encoding: Encoding | None, width: int, X: UserData, offset: UserData, unseen: str, missing: str | None
) -> tuple[UserData, UserData, np.ndarray]:
    """Return the design, the offset, and the indices of the rows that get no prediction."""
    check_missing(missing)
    if unseen not in UNSEEN:
        raise InputError(f"unseen must be one of {', '.join(map(repr, UNSEEN))}, not {unseen!r}")
    if is_table(X):
        table = Table.of(X)
        X, offset, blank = _of_table(encoding or _by_position(table.variables), table, offset, unseen, missing)
    elif encoding is not None and not encoding.is_plain:
        raise InputError(f"X must be a table with the columns {listed(map(str, encoding.inputs))}")
    else:
        X, blank = _of_array(X, width, missing)
    if X.shape[1:] != (width,):
        raise InputError(f"X has shape {X.shape}, but the model was fitted on {width} columns")
    return X, offset, np.zeros(0, int) if blank is None else np.flatnonzero(blank)


def _of_array(X: UserData, width: int, missing: str | None) -> tuple[UserData, np.ndarray | None]:
    """Return the design, and a mask of the rows that get no prediction."""
    if not (is_sparse(X) or is_traced(X)):
        X = read_matrix(X)
    if X.ndim == 1:
        X = X[:, None] if width == 1 else X[None]
    blank = missing_mask(X) if missing == "drop" and not (is_sparse(X) or is_traced(X)) else None
    return X, blank


def _of_table(
    encoding: Encoding, table: Table, offset: UserData, unseen: str, missing: str | None
) -> tuple[UserData, UserData, np.ndarray | None]:
    """Return the design, the offset, and a mask of the rows that get no prediction."""
    source = _offset_source(offset, encoding, table)
    masks = missing_masks(table, encoding.inputs)
    if source is not None:
        _require_offset_columns(source, table)
        masks |= missing_masks(table, source.columns)
    incomplete = incomplete_rows(masks, missing)
    if incomplete is not None and missing is None:
        columns = listed(map(str, masks), MOST_COLUMNS_LISTED)
        warn(f"{incomplete.sum():,} row(s) are predicted as NaN, for a missing value in {columns}.")
    complete = None if incomplete is None else ~incomplete
    X, unknown = encoding.encode(table, complete, unseen)
    if source is not None:
        offset = as_offset(source.name, source.read(table, complete, {}))
    if unknown is None:
        return X, offset, incomplete
    return X, offset, unknown if incomplete is None else incomplete | unknown


def _offset_source(offset: UserData, encoding: Encoding, table: Table) -> Source | None:
    """Return the column or expression from which to read the offset; None if it is not in the table."""
    if isinstance(offset, str):
        return source_of(offset, table.names)
    return encoding.offset if offset is None else None


def _require_offset_columns(source: Source, table: Table) -> None:
    for name in source.columns:
        if name not in table:
            raise InputError(f"the offset {source.name} needs the column {name!r}; add it, or give offset=")


def _by_position(names: list) -> Encoding:
    """Return the columns side by side, for a model that was fitted on an array and so knows no names."""
    variables = [Variable(Source(name)) for name in names]
    terms = [Term(variables=(i,), reduced=(False,), owner=i) for i in range(len(names))]
    return Encoding(variables, terms)
