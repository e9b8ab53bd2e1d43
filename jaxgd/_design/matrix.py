"""An X that is not a dense array: one of SciPy's sparse matrices, or a `DesignMatrix`."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxgd._core.arrays import ceil_div, real_array
from jaxgd._core.backend import Array
from jaxgd._design.blocks import Design, Padded, RowIndex
from jaxgd._design.sparse import Sparse
from jaxgd._design.storage import is_sparse, padded

if TYPE_CHECKING:
    from scipy.sparse import csr_array, sparray

_ROWS_AT_ONCE = 1 << 16  # converted to CSR, which bounds the memory that the conversion takes
_SAMPLED_ROWS = 64  # that are read to tell which columns are dense
_DENSE_SHARE = 0.9  # of those rows. An indicator that is set in fewer has a mean within 3 standard deviations of 0

type Matrix = Array | DesignMatrix | sparray  # X, in any of its forms


class DesignMatrix:
    """The base class for an X with a structure of its own, such as a banded matrix. `fit` takes an instance as X.

    A subclass supplies three things:

    - `shape`, which is (n_samples, n_features);
    - `rows(chosen)`, which returns some of its rows as another instance;
    - `tocsr()`, which returns it as a SciPy CSR matrix.

    The other methods work from those. A pass over the data converts a block of rows at a time, and
    a subclass that can multiply faster than SciPy may also override `products`. A subclass must not
    be a JAX pytree, which rules out a named tuple.

    >>> import numpy as np, jaxgd
    >>> from scipy import sparse
    >>> class OneHot(jaxgd.DesignMatrix):
    ...     def __init__(self, codes, n_levels):
    ...         self.codes = codes
    ...         self.shape = (len(codes), n_levels)
    ...
    ...     def rows(self, chosen):
    ...         return OneHot(self.codes[chosen], self.shape[1])
    ...
    ...     def tocsr(self):
    ...         n = len(self.codes)
    ...         return sparse.csr_array((np.ones(n), self.codes, np.arange(n + 1)), self.shape)
    >>> X = OneHot(np.array([0, 0, 1, 1]), 2)
    >>> jaxgd.fit(X, [1.0, 3.0, 4.0, 6.0], "squared", intercept=False).coef.round(6)
    array([2., 5.])
    """

    shape: tuple[int, int]
    ndim = 2

    def rows(self, chosen: RowIndex) -> "DesignMatrix":
        """Return the rows that a slice, an array of indices or a boolean mask selects."""
        raise NotImplementedError

    def tocsr(self) -> "csr_array":
        """Return the matrix in SciPy's CSR form."""
        raise NotImplementedError

    def products(self) -> Design | None:
        """Return an object that multiplies by this matrix, or None to use SciPy.

        With n rows and p features, its methods take and return NumPy arrays of these shapes:

            matvec(coef)                       (p, K) to (K, n)      (X @ coef).T
            rmatvec(weights)                   (K, n) to (K, p)      weights @ X
            gram_diagonal(weights)             (K, n) to (K, p)      weights @ X**2
            gram(weights, single_precision)    (K, n) to (K, p, p)   X' diag(w) X for each row w of weights

        `single_precision` allows float32, and must default to False. Several threads call the methods at
        once, and write to what they return. They are not used for a small matrix, for one that has
        `dense_columns`, or for a block in which some row has no weight.
        """
        return None

    def __getitem__(self, key: RowIndex | tuple[slice, np.ndarray]) -> "DesignMatrix | csr_array":
        """Return `X[rows]` as a matrix of this kind, or `X[:, columns]` in CSR form."""
        return self.tocsr()[key] if isinstance(key, tuple) else self.rows(key)

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        return np.concatenate([piece @ coef for piece in self._csr_pieces()])

    def toarray(self) -> np.ndarray:
        """Return the matrix as a dense array."""
        return self.tocsr().toarray()

    def dense_columns(self) -> np.ndarray:
        """Return the indices of the columns to centre cell by cell, because their mean may dwarf their spread."""
        sample = self.rows(slice(0, None, ceil_div(self.shape[0], _SAMPLED_ROWS)))
        return _CsrMatrix(sample.tocsr()).dense_columns()

    def entries(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Return batches of the stored entries as (columns, values), as a guide to each column's scale.

        Ones may be left out, and so may the dense columns.
        """
        return ((piece.indices, piece.data) for piece in self._csr_pieces())

    def block(
        self, rows: slice, size: int, dense_columns: np.ndarray, mask: np.ndarray | None
    ) -> tuple[Design, np.ndarray | None]:
        """Return the products of some rows, and their dense columns as an array of shape (columns, size).

        Args:
            rows: consecutive rows, with a start and a stop.
            size: the number of rows to pad them to, with zeros.
            dense_columns: what the method of that name returned. If it is empty, the array may be None.
            mask: which of the `size` rows count, or None for all. NaN in another must not reach the products.
        """
        part = self.rows(rows)
        n_rows = rows.stop - rows.start
        if mask is None and len(dense_columns) == 0:
            products = part.products()
            if products is not None:
                return Padded(products, n_rows, size), None
        return _CsrMatrix(_canonical_csr(part)).block(slice(0, n_rows), size, dense_columns, mask)

    def _csr_pieces(self) -> Iterator["csr_array"]:
        firsts = range(0, max(1, self.shape[0]), _ROWS_AT_ONCE)
        return (self.rows(slice(first, first + _ROWS_AT_ONCE)).tocsr() for first in firsts)


class _CsrMatrix(NamedTuple):
    """A SciPy matrix, with the methods by which a fit reads a `DesignMatrix`."""

    matrix: "csr_array"

    def dense_columns(self) -> np.ndarray:
        sample = self.matrix[:: ceil_div(self.matrix.shape[0], _SAMPLED_ROWS)]
        n_entries = np.bincount(sample.indices, minlength=1)
        return np.flatnonzero(n_entries > _DENSE_SHARE * sample.shape[0])

    def entries(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        return [(self.matrix.indices, self.matrix.data)]

    def block(
        self, rows: slice, size: int, dense_columns: np.ndarray, mask: np.ndarray | None
    ) -> tuple[Design, np.ndarray | None]:
        X = self.matrix
        row_starts = X.indptr[rows.start : rows.stop + 1]
        entries = slice(row_starts[0], row_starts[-1])
        row_starts = np.pad(row_starts - row_starts[0], (0, size + 1 - len(row_starts)), "edge")
        values = X.data[entries].astype(np.float64, copy=False)
        if mask is not None and not np.isfinite(values).all():
            values = np.where(mask.repeat(np.diff(row_starts)), values, 0)
        dense = padded(X[rows][:, dense_columns].toarray(), size) if len(dense_columns) else None
        return Sparse(values, X.indices[entries], row_starts, X.shape[1]), dense


def as_design_matrix(X: "DesignMatrix | csr_array") -> DesignMatrix | _CsrMatrix:
    """Return X as something with the methods `dense_columns`, `entries` and `block`."""
    return X if hasattr(X, "block") else _CsrMatrix(X)


def as_matrix(X: object) -> Matrix:
    """Return X as a `DesignMatrix`, a CSR matrix or an array of real numbers, with no copy if it is one."""
    if not is_sparse(X):
        return real_array("X", X)
    return X if hasattr(X, "block") else _canonical_csr(X)


def _canonical_csr(X: "DesignMatrix | sparray") -> "csr_array":
    """Return X in CSR form with no entry given twice, since such an entry would be squared in parts."""
    csr = X.tocsr()
    real_array("X", csr.data)  # for its check alone
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr


def dense_columns(X: Matrix) -> np.ndarray:
    """Return the indices of the columns that are centred cell by cell: for an array, all of them."""
    return as_design_matrix(X).dense_columns() if is_sparse(X) else np.arange(X.shape[1])


def entry_sizes(X: "DesignMatrix | csr_array") -> np.ndarray:
    """Return the mean magnitude of each column's finite, nonzero entries; 0 where it has none."""
    n_columns = X.shape[1] + 1  # with the spare column of a `CategoricalMatrix`
    totals = np.zeros(n_columns)
    counts = np.zeros(n_columns)
    for columns, values in as_design_matrix(X).entries():
        sizes = np.nan_to_num(np.abs(values, dtype=np.float64), copy=False, posinf=0)
        totals += np.bincount(columns, sizes, n_columns)
        counts += np.bincount(columns, sizes > 0, n_columns)
    return (totals / np.maximum(counts, 1))[:-1]
