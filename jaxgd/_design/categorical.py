"""The design matrix of a table: numeric columns, and factors as integer codes in place of their dummy columns.

An entry that belongs to no column, such as a reference level's, is put in a spare column just past the
last. Its coefficient is zero and its sums are dropped, so no product needs to test for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxgd._design.blocks import RowIndex
from jaxgd._design.matrix import DesignMatrix, Matrix
from jaxgd._design.sparse import Sparse

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Factor(NamedTuple):
    """A group of columns with one entry a row: row i holds `values[i]` in column `columns[codes[i]]`."""

    codes: np.ndarray
    columns: np.ndarray  # by code; the spare column for a level that has none of its own
    values: np.ndarray | None = None  # None for ones

    def rows(self, chosen: RowIndex) -> "Factor":
        return Factor(self.codes[chosen], self.columns, None if self.values is None else self.values[chosen])


@dataclass(frozen=True)
class CategoricalMatrix(DesignMatrix):
    """Numeric columns and at least one factor, in the table's own arrays."""

    shape: tuple[int, int]
    numbers: dict[int, np.ndarray]  # by column
    factors: list[Factor]
    dtype = np.dtype(np.float64)

    def __getitem__(self, key: RowIndex | tuple[slice, np.ndarray]) -> "CategoricalMatrix":
        """Return `X[rows]` or `X[:, columns]`."""
        return self._take_columns(key[1]) if isinstance(key, tuple) else self.rows(key)

    def rows(self, chosen: RowIndex) -> "CategoricalMatrix":
        numbers = {column: values[chosen] for column, values in self.numbers.items()}
        factors = [factor.rows(chosen) for factor in self.factors]
        return CategoricalMatrix((len(factors[0].codes), self.shape[1]), numbers, factors)

    def _take_columns(self, chosen: np.ndarray) -> "CategoricalMatrix":
        n_samples, n_features = self.shape
        spare = len(chosen)
        new_index = np.full(n_features + 1, spare)
        new_index[chosen] = np.arange(len(chosen))
        numbers = {int(new_index[old]): values for old, values in self.numbers.items() if new_index[old] < spare}
        factors = [factor._replace(columns=new_index[factor.columns]) for factor in self.factors]
        return replace(self, shape=(n_samples, len(chosen)), numbers=numbers, factors=factors)

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        by_column = np.concatenate([coef, np.zeros_like(coef[:1])]).T  # with a zero for the spare column
        total = np.zeros((*coef.shape[1:], self.shape[0]))
        for column, numbers in self.numbers.items():
            total += by_column[..., column, None] * numbers
        for codes, columns, values in self.factors:
            effects = by_column[..., columns].take(codes, axis=-1)
            total += effects if values is None else effects * values
        return total.T

    def dense_columns(self) -> np.ndarray:
        return np.array(list(self.numbers), int)

    def entries(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(columns[codes], values) for codes, columns, values in self.factors if values is not None]

    def block(
        self, rows: slice, size: int, dense_columns: np.ndarray, mask: np.ndarray | None
    ) -> tuple[Sparse, np.ndarray]:
        part = self[rows]
        columns, values = part._ellpack(size)
        if values is not None and mask is not None:
            values[:, ~mask] = 0
        dense = np.zeros((len(dense_columns), size))
        for row, numbers in zip(dense, part.numbers.values(), strict=True):
            row[: len(numbers)] = numbers
        return Sparse.from_ellpack(columns, values, self.shape[1]), dense

    def _ellpack(self, size: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the factors' columns and values, of shape (factors, size). Padding lies in the spare column."""
        n_samples, n_features = self.shape
        columns = np.full((len(self.factors), size), n_features, np.int32)
        all_ones = all(factor.values is None for factor in self.factors)
        values = None if all_ones else np.ones(columns.shape)
        for slot, factor in enumerate(self.factors):
            # In its default mode, `take` would write to a buffer first.
            factor.columns.astype(np.int32, copy=False).take(factor.codes, out=columns[slot, :n_samples], mode="wrap")
            if values is not None and factor.values is not None:
                values[slot, :n_samples] = factor.values
        return columns, values

    def toarray(self) -> np.ndarray:
        n_samples, n_features = self.shape
        dense = np.zeros((n_samples, n_features + 1))
        for column, numbers in self.numbers.items():
            dense[:, column] = numbers
        for codes, columns, values in self.factors:
            dense[np.arange(n_samples), columns[codes]] = 1 if values is None else values
        return dense[:, :n_features]

    def tocsr(self) -> "csr_array":
        from scipy import sparse

        n_samples, n_features = self.shape
        # A numeric column is a factor with one level.
        numeric = [
            Factor(np.zeros(n_samples, np.int8), np.array([column]), numbers)
            for column, numbers in self.numbers.items()
        ]
        columns, values = replace(self, factors=self.factors + numeric)._ellpack(n_samples)
        if values is None:
            values = np.ones(columns.shape)
        row_starts = np.arange(n_samples + 1) * len(columns)
        with_spare = sparse.csr_array((values.T.ravel(), columns.T.ravel(), row_starts), (n_samples, n_features + 1))
        return with_spare[:, :n_features]


def stack(matrices: list) -> Matrix:
    """Return a new matrix or vector with the rows of all of these, which are of one kind."""
    if isinstance(matrices[0], np.ndarray):
        return np.concatenate(matrices)
    if isinstance(matrices[0], CategoricalMatrix):
        return _stack_categorical(matrices)
    from scipy import sparse

    return sparse.vstack(matrices, format="csr")


def _stack_categorical(matrices: Sequence[CategoricalMatrix]) -> CategoricalMatrix:
    n_features = matrices[0].shape[1]
    factors = []
    for parts in zip(*(matrix.factors for matrix in matrices), strict=True):
        # Each matrix may number the levels in its own way, so the columns themselves become the codes.
        codes = np.concatenate([part.columns.astype(np.int32, copy=False)[part.codes] for part in parts])
        values = None if parts[0].values is None else np.concatenate([part.values for part in parts])
        factors.append(Factor(codes, _every_column(n_features), values))
    numbers = {
        column: np.concatenate([matrix.numbers[column] for matrix in matrices]) for column in matrices[0].numbers
    }
    return CategoricalMatrix((len(factors[0].codes), n_features), numbers, factors)


@lru_cache(maxsize=1)
def _every_column(n_features: int) -> np.ndarray:
    return np.arange(n_features + 1, dtype=np.int32)
