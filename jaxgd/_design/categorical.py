"""The design of a table: columns of numbers, and factors as integer codes."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxgd._design.matrix import DesignMatrix
from jaxgd._design.sparse import Sparse


class Factor(NamedTuple):
    """One entry a row, in the column that the row's code names."""

    codes: np.ndarray
    columns: np.ndarray  # by code; the matrix's width for a level that has no column
    values: np.ndarray | None = None  # None for ones


@dataclass(frozen=True)
class CategoricalMatrix(DesignMatrix):
    """It shares the table's own arrays."""

    shape: tuple[int, int]
    numbers: dict[int, np.ndarray]  # by column
    factors: list[Factor]
    dtype = np.dtype(np.float64)

    def __getitem__(self, key: Any) -> "CategoricalMatrix":
        return self._some_columns(key[1]) if isinstance(key, tuple) else self.rows(key)

    def rows(self, chosen: Any) -> "CategoricalMatrix":
        numbers = {column: values[chosen] for column, values in self.numbers.items()}
        factors = [
            Factor(codes[chosen], columns, None if values is None else values[chosen])
            for codes, columns, values in self.factors
        ]
        return CategoricalMatrix((len(factors[0].codes), self.shape[1]), numbers, factors)

    def _some_columns(self, chosen: np.ndarray) -> "CategoricalMatrix":
        place = np.full(self.shape[1] + 1, len(chosen))
        place[chosen] = np.arange(len(chosen))
        return replace(
            self,
            shape=(self.shape[0], len(chosen)),
            numbers={int(place[old]): values for old, values in self.numbers.items() if place[old] < len(chosen)},
            factors=[factor._replace(columns=place[factor.columns]) for factor in self.factors],
        )

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        table = np.concatenate([coef, np.zeros_like(coef[:1])]).T
        total = np.zeros((*coef.shape[1:], self.shape[0]))
        for column, numbers in self.numbers.items():
            total += table[..., column, None] * numbers
        for codes, columns, values in self.factors:
            effects = table[..., columns].take(codes, axis=-1)
            total += effects if values is None else effects * values
        return total.T

    def dense_columns(self) -> np.ndarray:
        return np.array(list(self.numbers), int)

    def entries(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(columns[codes], values) for codes, columns, values in self.factors if values is not None]

    def block(self, rows: slice, size: int, places: np.ndarray, live: np.ndarray | None) -> tuple[Sparse, np.ndarray]:
        part = self[rows]
        columns, values = part._slots(size)
        if values is not None and live is not None:
            values[:, ~live] = 0
        dense = np.zeros((len(places), size))
        for row, numbers in zip(dense, part.numbers.values(), strict=True):
            row[: len(numbers)] = numbers
        return Sparse.of_slots(columns, values, self.shape[1]), dense

    def _slots(self, rows: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The factors' columns and values as (factors, rows), padded with entries in no column."""
        count, width = self.shape
        columns = np.full((len(self.factors), rows), width, np.int32)
        values = None if all(factor.values is None for factor in self.factors) else np.ones(columns.shape)
        for slot, factor in enumerate(self.factors):
            factor.columns.astype(np.int32, copy=False).take(factor.codes, out=columns[slot, :count], mode="wrap")
            if values is not None and factor.values is not None:
                values[slot, :count] = factor.values
        return columns, values

    def toarray(self) -> np.ndarray:
        count, width = self.shape
        dense = np.zeros((count, width + 1))
        for column, numbers in self.numbers.items():
            dense[:, column] = numbers
        for codes, columns, values in self.factors:
            dense[np.arange(count), columns[codes]] = 1 if values is None else values
        return dense[:, :width]

    def tocsr(self) -> Any:
        from scipy import sparse

        count, width = self.shape
        everywhere = [Factor(np.zeros(count, np.int8), np.array([key]), part) for key, part in self.numbers.items()]
        columns, values = replace(self, factors=self.factors + everywhere)._slots(count)
        values = np.ones(columns.shape) if values is None else values
        starts = np.arange(count + 1) * len(columns)
        return sparse.csr_array((values.T.ravel(), columns.T.ravel(), starts), (count, width + 1))[:, :width]


def stack(matrices: list) -> Any:
    """Matrices of one kind, or vectors, one above another in a new one."""
    first = matrices[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(matrices)
    if not isinstance(first, CategoricalMatrix):
        from scipy import sparse

        return sparse.vstack(matrices, format="csr")
    width, factors = first.shape[1], []
    for parts in zip(*(each.factors for each in matrices), strict=True):
        codes = np.concatenate([part.columns.astype(np.int32, copy=False)[part.codes] for part in parts])
        values = None if parts[0].values is None else np.concatenate([part.values for part in parts])
        factors.append(Factor(codes, _every_column(width), values))
    numbers = {column: np.concatenate([each.numbers[column] for each in matrices]) for column in first.numbers}
    return CategoricalMatrix((len(factors[0].codes), width), numbers, factors)


@lru_cache(maxsize=1)
def _every_column(width: int) -> np.ndarray:
    return np.arange(width + 1, dtype=np.int32)
