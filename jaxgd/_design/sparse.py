"""A block of sparse rows, multiplied by SciPy: its kernels take less than half the time of XLA's."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from jaxgd._core.backend import Array
from jaxgd._design.blocks import Dense

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array

FLOPS_PER_PAIR = 150  # a dense product does about this many in the time that one pair of entries takes
_FLOPS_PER_CELL = 100  # the cost of making a cell dense, in the same unit
_CELLS_AT_ONCE = 1 << 18  # made dense, which takes 2 MB
_FEWEST_ROWS_AT_ONCE = 256  # however wide they are, so that forming a Gram matrix outweighs adding it to the total
_FEW_VECTORS = 4  # SciPy multiplies up to this many faster one by one


class Sparse:
    """A `Design` in CSR form. An entry may lie in a spare column just past the last, which is ignored."""

    def __init__(self, values: np.ndarray, columns: np.ndarray, row_starts: np.ndarray, n_features: int) -> None:
        from scipy import sparse

        self.n_features = n_features
        self.n_rows = len(row_starts) - 1
        self._all_ones = False
        self._matrix: csr_array = sparse.csr_array((1, 1))
        self._transpose: csc_array = sparse.csc_array((1, 1))
        # The arrays are put in afterwards, because the constructors would copy a slice of a larger array.
        shape = (self.n_rows, n_features + 1)
        self._matrix._shape = shape
        self._transpose._shape = shape[::-1]
        for matrix in (self._matrix, self._transpose):
            matrix.data = values
            matrix.indices = columns
            matrix.indptr = row_starts.astype(columns.dtype, copy=False)

    @classmethod
    def from_ellpack(cls, columns: np.ndarray, values: np.ndarray | None, n_features: int) -> "Sparse":
        """Return the block with these arrays as its `_ellpack`."""
        ones, row_starts = _ones_and_row_starts(*columns.shape)
        block = cls(ones if values is None else values.T.ravel(), columns.T.ravel(), row_starts, n_features)
        block._ellpack = (columns, values)
        block._all_ones = values is None
        return block

    def matvec(self, coef: Array) -> np.ndarray:
        return (self._matrix @ np.concatenate([coef, np.zeros_like(coef[:1])])).T

    def rmatvec(self, weights: Array) -> np.ndarray:
        if len(weights) > _FEW_VECTORS:
            return (self._transpose @ weights.T)[: self.n_features].T
        return np.array([(self._transpose @ row)[: self.n_features] for row in weights])

    def gram_diagonal(self, weights: Array) -> np.ndarray:
        if self._all_ones:
            return self.rmatvec(weights)
        matrix = self._matrix
        return Sparse(matrix.data**2, matrix.indices, matrix.indptr, self.n_features).rmatvec(weights)

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        longest_row = np.diff(self._matrix.indptr).max()
        flops_by_pairs = longest_row**2 * FLOPS_PER_PAIR / 2
        flops_if_dense = self.n_features * (self.n_features + _FLOPS_PER_CELL)
        if flops_by_pairs > flops_if_dense:
            return self._dense_gram(weights, single_precision)
        return np.array([self._gram_by_pairs(row) for row in weights])

    def _dense_gram(self, weights: Array, single_precision: bool) -> np.ndarray:
        """Return the Gram matrices by making a few rows dense at a time."""

        def gram_of(rows: slice) -> Array:
            cells = self._matrix[rows].toarray()[:, :-1]
            return Dense(cells, 0).gram(weights[:, rows], single_precision)

        step = max(_FEWEST_ROWS_AT_ONCE, _CELLS_AT_ONCE // self.n_features)
        return np.asarray(sum(gram_of(slice(first, first + step)) for first in range(0, self.n_rows, step)))

    def _gram_by_pairs(self, weights: Array) -> np.ndarray:
        """Return X' diag(weights) X by adding w[i] X[i, j] X[i, k] to cell (j, k) for each pair of entries in a row.

        The scatter-add is a product with a COO matrix that has a row for each cell of the result.
        """
        from scipy import sparse

        columns, values = self._ellpack
        n_slots = len(columns)
        side = self.n_features + 1
        pair_sums = np.zeros(side * side)
        scatter = sparse.coo_array((side * side, self.n_rows))
        ones, _ = _ones_and_row_starts(n_slots, self.n_rows)
        rows = _row_numbers(n_slots, self.n_rows)
        for slot in range(n_slots - 1):  # paired with each later one
            cells = (columns[slot + 1 :] + columns[slot] * side).ravel()
            scatter.data = ones[: len(cells)] if values is None else (values[slot + 1 :] * values[slot]).ravel()
            scatter.coords = (cells, rows[: len(cells)])
            pair_sums += scatter @ weights
        half = pair_sums.reshape(side, side)[:-1, :-1]
        gram = np.add(half, half.T, order="C")
        gram.ravel()[:: self.n_features + 1] += self.gram_diagonal(weights[None])[0]
        return gram

    @cached_property
    def _ellpack(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The columns and values in ELLPACK form, of shape (slots, rows): slot k holds each row's k-th entry.

        A short row is filled out from the spare column. The values are None if they are all ones.
        """
        matrix = self._matrix
        lengths = np.diff(matrix.indptr)
        filled = np.arange(lengths.max()) < lengths[:, None]
        columns = np.full(filled.shape, self.n_features, np.int32)
        values = np.zeros(filled.shape)
        columns[filled] = matrix.indices
        values[filled] = matrix.data
        return columns.T.copy(), values.T.copy()


@lru_cache(maxsize=2)
def _ones_and_row_starts(n_slots: int, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the CSR values and row starts that all categorical blocks share, and so keep in the CPU's cache."""
    return np.ones(n_slots * n_rows), np.arange(n_rows + 1, dtype=np.int32) * np.int32(n_slots)


@lru_cache(maxsize=2)
def _row_numbers(n_slots: int, n_rows: int) -> np.ndarray:
    """Return the row of each entry of a flattened ELLPACK array."""
    return np.tile(np.arange(n_rows, dtype=np.int32), n_slots)
