"""A block of sparse rows, multiplied by SciPy: its kernels take less than half the time of XLA's."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from jaxgd._design.blocks import Dense

_CELLS_AT_ONCE = 1 << 18
FLOPS_PER_PAIR = 150  # a dense product does about this many in the time that one pair of entries takes


class Sparse:
    """Rows in CSR form. An entry may lie in the column just past the last, which is ignored."""

    def __init__(self, values: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int) -> None:
        from scipy import sparse

        self.width, self.rows = width, len(starts) - 1
        self._all_ones = False
        # Their constructors would copy a slice of a larger array.
        self._by_row, self._by_column = sparse.csr_array((1, 1)), sparse.csc_array((1, 1))
        for matrix, shape in ((self._by_row, (self.rows, width + 1)), (self._by_column, (width + 1, self.rows))):
            matrix.data, matrix.indices, matrix.indptr = values, columns, starts.astype(columns.dtype, copy=False)
            matrix._shape = shape

    @classmethod
    def of_slots(cls, columns: np.ndarray, values: np.ndarray | None, width: int) -> "Sparse":
        ones, starts = _uniform(*columns.shape)
        block = cls(ones if values is None else values.T.ravel(), columns.T.ravel(), starts, width)
        block._slots, block._all_ones = (columns, values), values is None
        return block

    def matvec(self, coef: np.ndarray) -> np.ndarray:
        return (self._by_row @ np.concatenate([coef, np.zeros_like(coef[:1])])).T

    def rmatvec(self, weights: np.ndarray) -> np.ndarray:
        if len(weights) > 4:
            return (self._by_column @ weights.T)[: self.width].T
        return np.array([(self._by_column @ row)[: self.width] for row in weights])

    def gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        matrix = self._by_row
        if self._all_ones:
            return self.rmatvec(weights)
        return Sparse(matrix.data**2, matrix.indices, matrix.indptr, self.width).rmatvec(weights)

    def gram(self, weights: np.ndarray, single_precision: bool = False) -> np.ndarray:
        if np.diff(self._by_row.indptr).max() ** 2 * FLOPS_PER_PAIR / 2 > self.width * (self.width + 100):
            return self._dense_gram(weights, single_precision)
        return np.array([self._gram_by_pairs(row) for row in weights])

    def _dense_gram(self, weights: np.ndarray, single_precision: bool) -> Any:
        step = max(256, _CELLS_AT_ONCE // self.width)
        pieces = (slice(first, first + step) for first in range(0, self.rows, step))
        return sum(
            Dense(self._by_row[rows].toarray()[:, :-1], 0).gram(weights[:, rows], single_precision) for rows in pieces
        )

    def _gram_by_pairs(self, weights: np.ndarray) -> np.ndarray:
        from scipy import sparse

        (columns, values), side = self._slots, self.width + 1
        half, scatter = np.zeros(side * side), sparse.coo_array((side * side, self.rows))
        ones, rows = _uniform(len(columns), self.rows)[0], _row_numbers(len(columns), self.rows)
        for slot in range(len(columns) - 1):  # with each later one
            cells = (columns[slot + 1 :] + columns[slot] * side).ravel()
            scatter.data = ones[: len(cells)] if values is None else (values[slot + 1 :] * values[slot]).ravel()
            scatter.coords = cells, rows[: len(cells)]
            half += scatter @ weights
        pairs = half.reshape(side, side)[:-1, :-1]
        whole = np.add(pairs, pairs.T, order="C")
        whole.ravel()[:: self.width + 1] += self.gram_diagonal(weights[None])[0]
        return whole

    @cached_property
    def _slots(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The k-th entry of each row, for every k."""
        matrix = self._by_row
        lengths = np.diff(matrix.indptr)
        filled = np.arange(lengths.max()) < lengths[:, None]
        columns, values = np.full(filled.shape, self.width, np.int32), np.zeros(filled.shape)
        columns[filled], values[filled] = matrix.indices, matrix.data
        return columns.T.copy(), values.T.copy()


@lru_cache(maxsize=2)
def _uniform(slots: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The values and row starts that all blocks of codes share, and so keep in the cache."""
    return np.ones(slots * rows), np.arange(rows + 1, dtype=np.int32) * np.int32(slots)


@lru_cache(maxsize=2)
def _row_numbers(slots: int, rows: int) -> np.ndarray:
    return np.tile(np.arange(rows, dtype=np.int32), slots)
