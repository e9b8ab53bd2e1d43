"""Small data copied into one matrix, so that an evaluation is a few calls to NumPy and one to the loss."""

import numpy as np

from jaxgd._core.arrays import padded_size
from jaxgd._core.backend import Array
from jaxgd._design.blocks import Data, Dense, gram
from jaxgd._design.numpy_rows import FEWEST_ROWS
from jaxgd._design.storage import aligned_zeros, densified, padded
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.pointwise import Terms
from jaxgd._objectives.row_sums import row_terms

_SIZES_PER_DOUBLING = 4  # as in `NumpyRows`, so that both use the same compiled loss


class SmallDenseObjective:
    """The scaled columns lie as rows, under a row of ones for the intercept."""

    def __init__(self, model: LinearModel, data: Data) -> None:
        X, y, weights, offset = data
        layout = model.layout
        n_samples = X.shape[0]
        n_ones = int(layout.intercept)
        size = padded_size(n_samples, FEWEST_ROWS, _SIZES_PER_DOUBLING)
        self.model = model
        self._layout = layout
        self._columns = np.empty((n_ones + layout.n_features, size))
        self._features = self._columns[n_ones:]
        self._columns[:n_ones] = 1
        self._features[:, n_samples:] = 0
        cells = self._features[:, :n_samples]
        np.subtract(densified(X).T, model.scaling.centre[:, None], out=cells)
        if (model.scaling.inv_scale != 1).any():
            cells *= model.scaling.inv_scale[:, None]
        if weights is not None and not weights.all():
            cells[:, weights == 0] = 0
        self._weights = aligned_zeros((size,))  # they sum to 1
        self._weights[:n_samples] = 1 / n_samples if weights is None else weights / weights.sum(dtype=float)
        self._y = padded(y, size)
        self._offset = padded(offset, size)
        self._arguments = aligned_zeros((layout.n_outputs + layout.n_extras, size))

    def evaluate(self, x: Array) -> tuple[Terms, float, Array]:
        """Return the rows' terms, the value and the gradient."""
        layout = self._layout
        outputs = layout.n_outputs
        by_output = np.zeros((len(self._columns), outputs))
        by_output[layout.places] = x[: layout.coef.stop]
        eta = np.matmul(by_output.T, self._columns, out=self._arguments[:outputs])
        if self._offset is not None:
            eta += self._offset
        self._arguments[outputs:] = x[layout.coef.stop :, None]
        terms = row_terms(self.model.loss, self._arguments, self._y, self._weights, curvature=True)
        slopes = terms.slope * self._weights
        gradient = np.concatenate([(self._columns @ slopes[:outputs].T)[layout.places], slopes[outputs:].sum(1)])
        penalty, penalty_gradient = self.model.smooth_penalty(x)
        value = terms.value @ self._weights + penalty + self.model.traits.penalty.value(x)
        return terms, float(value), gradient + penalty_gradient

    def hessian(self, x: Array, terms: Terms) -> Array:
        curvature = terms.curvature * self._weights
        hessian: Array
        if len(curvature) == 1:
            hessian = gram(self._columns, curvature[0, 0])
        else:
            hessian = self._layout.matrix(self._layout.products(Dense(self._features, 1), curvature), curvature.sum(-1))
        return self.model.with_penalty_hessian(hessian, x)

    def mean_curvature(self, terms: Terms) -> float:
        outputs = self._layout.n_outputs
        return (terms.curvature[:outputs, :outputs] @ self._weights).trace()

    def dispersion(self, terms: Terms) -> float:
        """Return the objective's own unit of noise: the mean squared residual, for least squares."""
        slope = terms.slope[: self._layout.n_outputs]
        return np.vdot(slope * self._weights, slope) / self.mean_curvature(terms)

    def column_sizes(self) -> np.ndarray:
        """Return, for each flat parameter, half the range of its column; 1 for an intercept or an extra."""
        largest = np.maximum(self._features.max(axis=1), -self._features.min(axis=1))
        return self._layout.per_column(largest, 1)
