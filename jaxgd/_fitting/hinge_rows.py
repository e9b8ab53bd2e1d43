"""The rows of a problem whose loss has two straight pieces, as `Hinges`.

Two tangents of each row's loss, far to either side, give its kink and its slopes. So this serves any such loss.
"""

import jax
import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import PyTree, all_finite, plus_diagonal
from jaxgd._design.blocks import Block, Data, Sums
from jaxgd._design.numpy_rows import NumpyRows
from jaxgd._design.storage import densified
from jaxgd._fitting.problem import Problem
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.pointwise import RowLoss
from jaxgd._objectives.row_sums import row_terms
from jaxgd._solvers.cholesky import cholesky
from jaxgd._solvers.interior_point import Hinges

_REACH = 4  # times the size of y: where the tangents are taken. Further off, they would cross with fewer digits
_TANGENT_ROUNDING = 256 * _REACH * np.finfo(float).eps  # relative to the size of a row's loss and of its terms
_SAMPLE_PRIOR = 1e-6  # rows' worth of ridge, which gives a level that a sample missed a vast leverage
_TYPICAL_ROWS = 1024


def typical(sizes: np.ndarray) -> float:
    """Return the median of some of them; or their mean, if most are zero."""
    return float(np.median(sizes[:: 1 + len(sizes) // _TYPICAL_ROWS]) or sizes.mean())


def has_one_kink(problem: Problem) -> bool:
    """Return whether the loss meets its two tangents where they cross, on the pilot sample."""
    y = jax.tree.map(np.transpose, problem.data.sample.y)
    weights = np.ones(len(problem.data.sample.X))
    size = _size_of_y(problem)
    kink, left, right, crossing = _tangents(problem.spec.loss, size, y, weights)
    value = row_terms(problem.spec.loss, kink[None], y, weights, curvature=False).value
    terms = np.abs(crossing) + (np.abs(left) + np.abs(right)) * (np.abs(kink) + size)
    return bool((np.abs(value - crossing) <= _TANGENT_ROUNDING * terms).all())


def _size_of_y(problem: Problem) -> float:
    return typical(np.abs(jax.tree.leaves(problem.data.sample.y)[0])) or 1.0


def _tangents(loss: RowLoss, size: float, y: PyTree, weights: np.ndarray) -> np.ndarray:
    """Return where each row's tangents at two distant etas cross, their slopes, and their value there."""
    target = jax.tree.leaves(y)[0].reshape(-1, len(weights))[0]
    far = _REACH * (np.abs(target) + size)
    low, high = (row_terms(loss, eta[None], y, weights, curvature=False) for eta in (-far, far))
    left = low.slope[0]
    right = high.slope[0]
    left_at_zero = low.value + left * far
    right_at_zero = high.value - right * far
    kink = (left_at_zero - right_at_zero) / (right - left)
    return np.array([kink, left, right, left_at_zero + left * kink])


class HingeRows:
    """Only the rows that count are here, and their weights sum to 1. Parameters are in the solver's coordinates.

    Attributes:
        hinges: the weighted loss of each row, less its value at the kink. The kinks are net of any offset.
        jump: the total of their jumps in slope.
    """

    def __init__(self, problem: Problem) -> None:
        self._model = problem.model
        self._data = problem.spec.data
        self._rows = NumpyRows(self._data, few_passes=True)
        weights = problem.spec.row_weights()
        self._counted = np.flatnonzero(weights)
        self._weights = self._of_counted(weights) / weights.sum()
        kink, left, right, at_kink = self._each_row(Partial(_block_tangents, problem.spec.loss, _size_of_y(problem)))
        self.hinges = Hinges(kink, self._weights * left, self._weights * right)
        self.jump = float(self._weights @ (right - left))
        self._at_kinks = float(self._weights @ at_kink)

    def __len__(self) -> int:
        return len(self._counted)

    def _of_counted(self, by_row: np.ndarray) -> np.ndarray:
        return by_row if by_row.shape[-1] == len(self) else by_row[..., self._counted]

    def _each_row(self, kernel: Partial) -> np.ndarray:
        return self._of_counted(self._rows.map_rows(kernel, self._model.scaling))

    @property
    def are_sound(self) -> bool:
        """Whether every row has a kink, at which its slope rises."""
        return all_finite(self.hinges.kink, self._at_kinks) and bool((self.hinges.left < self.hinges.right).all())

    def weight(self, chosen: np.ndarray) -> float:
        return float(self._weights[chosen].sum())

    def columns(self, chosen: np.ndarray) -> np.ndarray:
        """Return the scaled columns of these rows as the rows of a copy, under any row of ones."""
        cells = np.asarray(densified(self._data.X[self._counted[chosen]]), float)
        columns = np.ones((self._model.layout.n_params, len(chosen)))
        columns[self._model.layout.coef] = self._model.scaling.apply(cells, 0).values.T
        return columns

    def leverages(self, sample: np.ndarray) -> np.ndarray:
        """Return x' (S'S)^-1 x for each row x, where S holds the rows of the sample."""
        columns = self.columns(sample)
        factor = cholesky(plus_diagonal(columns @ columns.T, _SAMPLE_PRIOR))
        intercepts, coefs, _ = self._model.layout.split(factor.half_solve(np.eye(len(columns))).T)
        return self._each_row(Partial(_squared_lengths, intercepts, coefs[..., 0].T))

    def residuals(self, x: np.ndarray) -> np.ndarray:
        """Return how far each row is above its kink."""
        return self._each_row(Partial(_predictions, self._model, x)) - self.hinges.kink

    def value(self, residuals: np.ndarray) -> float:
        """Return the mean loss by the hinges."""
        return float(self._at_kinks + self.hinges.slopes(residuals) @ residuals)

    def true_value(self, x: np.ndarray) -> tuple[float, float, np.ndarray]:
        """Return the mean of the loss itself; how far that is above the hinges, beyond rounding; and the residuals."""
        predictions, losses = self._each_row(Partial(_predictions_and_losses, self._model, x))
        residuals = predictions - self.hinges.kink
        value = float(self._weights @ losses)
        rounding = _TANGENT_ROUNDING * (self.jump * np.abs(predictions).mean() + abs(value))
        return value, max(value - self.value(residuals) - rounding, 0), residuals

    def gradient(self, slopes: np.ndarray) -> np.ndarray:
        """Return the gradient of the linear function that has these slopes in the rows' etas."""
        by_row = np.zeros(self._data.X.shape[0])
        by_row[self._counted] = slopes
        rows = NumpyRows(Data(self._data.X, by_row, self._data.weights), few_passes=True)
        by_column, total = rows.sum_blocks(Partial(_products_with_y), self._model.scaling)
        return np.asarray(self._model.layout.join(np.array([total]), by_column[:, None], np.zeros(0)))


def _block_tangents(loss: RowLoss, size: float, block: Block) -> np.ndarray:
    found = _tangents(loss, size, block.y, np.asarray(block.weights))
    if block.offset is not None:
        found[0] -= block.offset.ravel()
    return found


def _predictions(model: LinearModel, x: np.ndarray, block: Block) -> np.ndarray:
    return np.asarray(model.arguments(x, block._replace(offset=None)))[0]


def _predictions_and_losses(model: LinearModel, x: np.ndarray, block: Block) -> np.ndarray:
    predictions = _predictions(model, x, block)
    eta = predictions[None] + (0 if block.offset is None else block.offset)
    return np.array([predictions, row_terms(model.loss, eta, block.y, block.weights, curvature=False).value])


def _squared_lengths(intercepts: np.ndarray, coefs: np.ndarray, block: Block) -> np.ndarray:
    whitened = np.asarray(block.design.matvec(coefs))
    whitened += intercepts
    return np.einsum("ij,ij->j", whitened, whitened)


def _products_with_y(block: Block) -> Sums:
    return Sums(block.design.rmatvec(block.y[None])[0], block.y)
