"""The mean loss of a linear model with one output, on a copy of some of its columns: the candidates for use."""

from typing import NamedTuple

import numpy as np

from jaxgd._core.arrays import ceil_div
from jaxgd._core.parallel import cores, in_parallel, worker_share
from jaxgd._design.blocks import Data, Sums, add_up, gram
from jaxgd._design.storage import densified, is_sparse, padded
from jaxgd._design.xla_rows import padded_rows
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.row_sums import row_terms

_BLOCK_CELLS = 1 << 20  # a block stays in the last cache between its two products
_FEWEST_BLOCK_ROWS = 2048
_LEAST_CELLS_PER_ROW = 32  # the loss costs about as much as reading these


class LossPoint(NamedTuple):
    """The mean loss at some parameters. Its derivatives by row are weighted."""

    value: float
    gradient: np.ndarray  # in the candidates
    slopes: np.ndarray
    curvatures: np.ndarray
    dispersion: float


class _Block(NamedTuple):
    rows: slice
    columns: np.ndarray  # as rows
    others: Data  # padded, with no X


class Candidates:
    """Vectors here have an entry for any intercept, and then one for each chosen column, in the solver's coordinates.

    `choose` must be called first.

    Attributes:
        places: the flat parameter of each entry.
        covered: the entries that `hessian` is of.
        hessian: the loss's, with the curvatures of the last `refresh`.
    """

    def __init__(self, model: LinearModel, data: Data) -> None:
        if data.weights is not None and not data.weights.all():
            data = data.take(np.flatnonzero(data.weights))
        self._model = model
        self._X = data.X.tocsr().tocsc().astype(float) if is_sparse(data.X) else np.asarray(data.X, float)
        self.n_rows = data.X.shape[0]
        weights = np.ones(self.n_rows) if data.weights is None else data.weights
        self._others = data._replace(X=None, weights=weights / weights.sum(dtype=float))

    def choose(self, columns: np.ndarray) -> None:
        """Copy these columns, in place of the last."""
        centre, inv_scale, _ = self._model.scaling
        first = self._model.layout.coef.start
        self.places = np.r_[np.arange(first), first + columns]
        X = self._X if len(columns) == self._X.shape[1] else self._X[:, columns]
        most_rows = max(_FEWEST_BLOCK_ROWS, _BLOCK_CELLS // max(len(self.places), _LEAST_CELLS_PER_ROW))
        n_blocks = 1 if self.n_rows <= most_rows else 2 * ceil_div(self.n_rows, 2 * most_rows)  # even, for two cores
        size = ceil_div(self.n_rows, n_blocks)

        def block(start: int) -> _Block:
            rows = slice(start, min(start + size, self.n_rows))
            copy = np.empty((len(self.places), rows.stop - start))
            copy[:first] = 1
            np.subtract(densified(X[rows]).T, centre[columns, None], out=copy[first:])
            copy[first:] *= inv_scale[columns, None]
            return _Block(rows, copy, Data(*padded(tuple(self._others.take(rows)), padded_rows(size))))

        self._blocks = in_parallel(block, range(0, self.n_rows, size))
        self.refresh(np.zeros(self.n_rows))

    def evaluate(self, x: np.ndarray) -> LossPoint:
        """Return the mean loss at x."""

        def of_block(block: _Block) -> tuple[float, np.ndarray, np.ndarray, np.ndarray, float]:
            _, y, weights, offset = block.others
            rows = slice(block.columns.shape[1])
            eta = np.zeros((1, len(weights)))
            eta[0, rows] = x @ block.columns
            terms = row_terms(self._model.loss, eta if offset is None else eta + offset, y, weights, curvature=True)
            slopes = (weights * terms.slope[0])[rows]
            curvatures = (weights * terms.curvature[0, 0])[rows]
            squared_slopes = slopes @ terms.slope[0, rows]
            return weights @ terms.value, block.columns @ slopes, slopes, curvatures, squared_slopes

        values, gradients, slopes, curvatures, squared_slopes = zip(*in_parallel(of_block, self._blocks), strict=True)
        by_row = np.concatenate(curvatures)
        return LossPoint(
            sum(values), np.sum(gradients, 0), np.concatenate(slopes), by_row, sum(squared_slopes) / by_row.sum()
        )

    def gradients(self, slopes: np.ndarray) -> np.ndarray:
        """Return the gradient in every column's coefficient, for each row of `slopes`. X is read once for them all."""
        centre, inv_scale, _ = self._model.scaling
        if is_sparse(self._X):
            products = slopes @ self._X
        else:
            shares = [worker_share(len(centre), worker, cores()) for worker in range(cores())]
            products = np.vstack(in_parallel(lambda share: self._X[:, share].T @ slopes.T, shares)).T
        return (products - slopes.sum(1)[:, None] * centre) * inv_scale

    def refresh(self, curvatures: np.ndarray) -> None:
        """Start the Hessian afresh."""
        self._curvatures = curvatures
        self.covered = np.zeros(0, int)
        self.hessian = np.zeros((0, 0))

    def cover(self, new: np.ndarray) -> None:
        """Border the Hessian with these entries, which it lacks."""

        def of_block(block: _Block) -> Sums:
            columns = block.columns[new]
            curvatures = self._curvatures[block.rows]
            weighted = columns * curvatures if len(self.covered) else columns
            return Sums((gram(columns, curvatures), block.columns[self.covered] @ weighted.T))

        own, cross = add_up(in_parallel(of_block, self._blocks)).totals
        self.hessian = np.block([[self.hessian, cross], [cross.T, own]])
        self.covered = np.r_[self.covered, new]
