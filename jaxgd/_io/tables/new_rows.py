"""Rows to predict for, read as the fit's were."""

from typing import Any

import numpy as np

from jaxgd._core.arrays import real_array
from jaxgd._core.errors import InputError, listed, warn
from jaxgd._core.jax_internals import is_traced
from jaxgd._design.storage import is_sparse
from jaxgd._io.tables.columns import Table, gaps, is_table
from jaxgd._io.tables.encoding import UNSEEN, Encoding, Source, Term, Variable, as_offset, missing_rows
from jaxgd._io.tables.plan import source_of
from jaxgd._io.tables.reading import any_gap, check_missing


def read_new_rows(
    encoding: Encoding | None, width: int, X: Any, offset: Any, unseen: str, missing: str | None
) -> tuple[Any, Any, np.ndarray]:
    """The design, the offset, and the indices of the rows that get no prediction."""
    check_missing(missing)
    if unseen not in UNSEEN:
        raise InputError(f"unseen must be one of {', '.join(map(repr, UNSEEN))}, not {unseen!r}")
    if is_table(X):
        table = Table.of(X)
        X, offset, blank = _of_table(encoding or _side_by_side(table.variables), table, offset, unseen, missing)
    elif encoding is not None and not encoding.is_plain:
        raise InputError(f"X must be a table with the columns {listed(map(str, encoding.inputs))}")
    else:
        X = X if is_sparse(X) or is_traced(X) else real_array("X", X)
        if X.ndim == 1:
            X = X[:, None] if width == 1 else X[None]
        blank = gaps(X) if missing == "drop" and isinstance(X, np.ndarray) else None
    if X.ndim != 2 or X.shape[1] != width:
        raise InputError(f"X has shape {X.shape}, but the model was fitted on {width} columns")
    return X, offset, np.zeros(0, int) if blank is None else np.flatnonzero(blank)


def _of_table(encoding: Encoding, table: Table, offset: Any, unseen: str, missing: str | None) -> tuple:
    source = source_of(offset, table.names) if isinstance(offset, str) else encoding.offset if offset is None else None
    found = missing_rows(table, encoding.inputs)
    if source is not None:
        for name in (name for name in source.columns if name not in table):
            raise InputError(f"the offset {source.name} needs the column {name!r}; add it, or give offset=")
        found |= missing_rows(table, source.columns)
    blank = any_gap(found, missing)
    if blank is not None and missing is None:
        warn(f"{blank.sum():,} row(s) are predicted as NaN, for a missing value in {listed(map(str, found), 5)}.")
    live = None if blank is None else ~blank
    X, unknown = encoding.encode(table, live, unseen)
    if source is not None:
        offset = as_offset(source.name, source.read(table, live, {}))
    return X, offset, blank if unknown is None else unknown if blank is None else blank | unknown


def _side_by_side(names: list) -> Encoding:
    """For a model that was fitted on an array, and so knows no names."""
    return Encoding([Variable(Source(name)) for name in names], [Term((i,), (False,), i) for i in range(len(names))])
