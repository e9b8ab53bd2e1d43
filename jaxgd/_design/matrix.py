"""An X that is not a dense array. SciPy's matrices are one kind, and `CategoricalMatrix` is another."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.arrays import real_array
from jaxgd._design.blocks import Design, Padded
from jaxgd._design.sparse import Sparse
from jaxgd._design.storage import is_sparse, padded

_ROWS_AT_ONCE = 1 << 16


class DesignMatrix:
    """A subclass gives `shape`, `rows` and `tocsr`. The other methods work from those, a block of rows at a time."""

    shape: tuple[int, int]
    ndim = 2

    def rows(self, chosen: Any) -> "DesignMatrix":
        """By a slice, indices or a mask."""
        raise NotImplementedError

    def tocsr(self) -> Any:
        raise NotImplementedError

    def products(self) -> Design | None:
        """Products of its own, if quicker than SciPy's. Threads call them at once, and write to what they return."""
        return None

    def __getitem__(self, key: Any) -> Any:
        return self.tocsr()[key] if isinstance(key, tuple) else self.rows(key)

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        return np.concatenate([piece @ coef for piece in self._pieces()])

    def toarray(self) -> np.ndarray:
        return self.tocsr().toarray()

    def dense_columns(self) -> np.ndarray:
        """Those that are centred cell by cell, because their mean may dwarf their spread."""
        return _Compressed(self.rows(slice(0, None, -(-self.shape[0] // 64))).tocsr()).dense_columns()

    def entries(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """The columns and values of the other entries, as a guide to each column's scale. Ones may be left out."""
        return ((piece.indices, piece.data) for piece in self._pieces())

    def block(self, rows: slice, size: int, places: np.ndarray, live: np.ndarray | None) -> tuple[Design, Any]:
        """These rows padded to `size`, zero where not `live`; and their dense columns, at `places`, as rows."""
        part, count = self.rows(rows), rows.stop - rows.start
        if live is None and not len(places) and (own := part.products()) is not None:
            return Padded(own, count, size), None
        return _Compressed(_canonical(part)).block(slice(0, count), size, places, live)

    def _pieces(self) -> Iterator[Any]:
        firsts = range(0, max(1, self.shape[0]), _ROWS_AT_ONCE)
        return (self.rows(slice(first, first + _ROWS_AT_ONCE)).tocsr() for first in firsts)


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


def as_design_matrix(X: Any) -> Any:
    return X if hasattr(X, "block") else _Compressed(X)


def as_matrix(X: Any) -> Any:
    """As a `DesignMatrix`, a CSR matrix or an array of real numbers, with no copy if it is one."""
    if not is_sparse(X):
        return real_array("X", X)
    return X if as_design_matrix(X) is X else _canonical(X)


def _canonical(X: Any) -> Any:
    X = X.tocsr()
    real_array("X", X.data)
    if not X.has_canonical_format:  # an entry that is given twice would be squared in parts
        X = X.copy()
        X.sum_duplicates()
    return X


def dense_columns(X: Any) -> np.ndarray:
    return as_design_matrix(X).dense_columns() if is_sparse(X) else np.arange(X.shape[1])


def entry_sizes(X: Any) -> np.ndarray:
    """The mean size of each column's entries; 0 where it has none."""
    totals, counts = np.zeros((2, X.shape[1] + 1))
    for columns, values in as_design_matrix(X).entries():
        sizes = np.nan_to_num(np.abs(values, dtype=np.float64), copy=False, posinf=0)
        totals += np.bincount(columns, sizes, len(totals))
        counts += np.bincount(columns, sizes > 0, len(totals))
    return (totals / np.maximum(counts, 1))[:-1]
