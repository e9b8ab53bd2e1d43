"""Small data copied into one matrix, so that an evaluation is a few calls to NumPy and one to the loss."""

from dataclasses import replace

import numpy as np

from jaxgd._core.arrays import padded_size
from jaxgd._design.blocks import Data, Dense, gram
from jaxgd._design.numpy_rows import FEWEST_ROWS
from jaxgd._design.storage import aligned_zeros, densified, padded
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.pointwise import Terms
from jaxgd._objectives.row_sums import row_terms


class SmallDenseObjective:
    """The columns lie as rows, in the model's frame, under a row of ones for the intercept."""

    def __init__(self, model: LinearModel, data: Data) -> None:
        (X, y, weights, offset), layout, scaling = data, model.layout, model.scaling
        count, first = X.shape[0], int(layout.intercept)
        size = padded_size(count, FEWEST_ROWS, per_doubling=4)
        self._model, self._layout = model, replace(layout, n_features=first + layout.n_features, intercept=False)
        self._columns = np.empty((first + layout.n_features, size))
        self._columns[:first], self._columns[first:, count:] = 1, 0
        cells = self._columns[first:, :count]
        np.subtract(densified(X).T, scaling.centre[:, None], out=cells)
        if (scaling.inv_scale != 1).any():
            cells *= scaling.inv_scale[:, None]
        self._shares = aligned_zeros((size,))
        self._shares[:count] = 1 / count if weights is None else weights / weights.sum(dtype=float)
        self._y, self._offset = padded(y, size), padded(offset, size)
        if weights is not None and not weights.all():
            cells[:, weights == 0] = 0
        self._shrinks = model.gauge is not None or model.ridge.any()
        self._local = aligned_zeros((layout.n_outputs + layout.n_extras, size))

    def evaluate(self, x: np.ndarray) -> tuple[Terms, float, np.ndarray]:
        """The rows' terms, the value and the gradient."""
        model, layout, outputs = self._model, self._layout, self._layout.n_outputs
        eta = np.matmul(x[layout.coef].reshape(-1, outputs).T, self._columns, out=self._local[:outputs])
        if self._offset is not None:
            eta += self._offset
        if layout.n_extras:
            self._local[outputs:] = x[layout.coef.stop :, None]
        terms = row_terms(model.loss, self._local, self._y, self._shares, curvature=True)
        slopes = terms.slope * self._shares
        value, gradient = terms.value @ self._shares, (self._columns @ slopes[:outputs].T).ravel()
        if layout.n_extras:
            gradient = np.append(gradient, slopes[outputs:].sum(1))
        if self._shrinks:
            more, pull = model.quadratic(x)
            value, gradient = value + more, gradient + pull
        return terms, value + model.goal.penalty.value(x), gradient

    def hessian(self, terms: Terms) -> np.ndarray:
        curvature = terms.curvature * self._shares
        if len(curvature) == 1:
            hessian = gram(self._columns, curvature[0, 0])
        else:
            hessian = self._layout.matrix(self._layout.products(Dense(self._columns, 1), curvature), curvature.sum(-1))
        return self._model.with_quadratic(hessian) if self._shrinks else hessian

    def dispersion(self, terms: Terms) -> float:
        """The objective's own unit of noise: the mean squared residual, for least squares."""
        outputs, shares = self._layout.n_outputs, self._shares
        bends = (terms.curvature[:outputs, :outputs] @ shares).trace()
        return np.vdot(terms.slope[:outputs] * shares, terms.slope[:outputs]) / bends

    def has_faded(self, terms: Terms, hessian: np.ndarray, share: float) -> bool:
        """Whether some coefficient has less than this share of the curvature that a typical row would give it."""
        bends = (terms.curvature @ self._shares).diagonal()[: self._layout.n_outputs]
        typical = np.outer(self._columns**2 @ self._shares, bends)
        return bool((hessian.diagonal()[: typical.size] < share * typical.ravel()).any())
