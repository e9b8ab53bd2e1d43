"""What a mostly zero X provides, and SciPy's matrices as one kind of it. `Coded` is another."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxgd.design.blocks import Design
from jaxgd.design.sparse import Sparse
from jaxgd.design.storage import is_sparse, padded


class Thin(Protocol):
    """Besides SciPy's `shape`, indexing, `@`, `toarray` and `tocsr`."""

    def dense_columns(self) -> np.ndarray:
        """Those that are centred cell by cell, because their mean may dwarf their spread."""

    def entries(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """The columns and values of the other entries, unless they are just ones."""

    def block(self, rows: slice, size: int, places: np.ndarray, live: np.ndarray | None) -> tuple[Design, Any]:
        """These rows padded to `size`; and their dense columns, at `places`, as (columns, size)."""


class _Compressed(NamedTuple):
    matrix: Any  # CSR

    def dense_columns(self) -> np.ndarray:
        some = self.matrix[:: -(-self.matrix.shape[0] // 64)]
        return np.flatnonzero(np.bincount(some.indices, minlength=1) > 0.9 * some.shape[0])

    def entries(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        return [(self.matrix.indices, self.matrix.data)]

    def block(self, rows: slice, size: int, places: np.ndarray, live: np.ndarray | None) -> tuple[Design, Any]:
        X = self.matrix
        starts = X.indptr[rows.start : rows.stop + 1]
        entries = slice(starts[0], starts[-1])
        starts = np.pad(starts - starts[0], (0, size + 1 - len(starts)), "edge")
        values = X.data[entries].astype(np.float64, copy=False)
        if live is not None and not np.isfinite(values).all():
            values = np.where(live.repeat(np.diff(starts)), values, 0)
        dense = padded(X[rows][:, places].toarray(), size) if len(places) else None
        return Sparse(values, X.indices[entries], starts, X.shape[1]), dense


def as_thin(X: Any) -> Thin:
    return X if hasattr(X, "block") else _Compressed(X)


def dense_columns(X: Any) -> np.ndarray:
    return as_thin(X).dense_columns() if is_sparse(X) else np.arange(X.shape[1])


def entry_sizes(X: Any) -> np.ndarray:
    """The mean size of each column's entries; 0 where it has none."""
    totals, counts = np.zeros((2, X.shape[1] + 1))
    for columns, values in as_thin(X).entries():
        sizes = np.nan_to_num(np.abs(values, dtype=np.float64), copy=False, posinf=0)
        totals += np.bincount(columns, sizes, len(totals))
        counts += np.bincount(columns, sizes > 0, len(totals))
    return (totals / np.maximum(counts, 1))[:-1]
