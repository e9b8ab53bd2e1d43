"""Coefficients that rest on a single row or cluster, whose noise no residual can show.

A sandwich, like a bootstrap, learns the noise from the residuals. A row of leverage 1 is fitted
exactly, and a dummy that is nested in a cluster forces that cluster's residuals to sum to zero.
Either way the noise goes into the estimate and not into its standard error.

The test is the delete-one jackknife's. Let V be the inverse of X' C X, where C holds each row's
weight times its curvature. Leaving out a row x of leverage h = c x' V x adds

    c (V x) (V x)' / (1 - h)

to V (Sherman and Morrison's formula). A cluster adds one such term for each eigenvalue h of its
block of the hat matrix. A coefficient has no standard error if that multiplies its variance by
more than `MOST_INFLATION`. Coefficients that the other rows determine are not affected.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jax.tree_util import Partial

from jaxgd.arrays import is_traced, pytree, static
from jaxgd.design.blocks import Block, Dense, Sums
from jaxgd.design.storage import densified
from jaxgd.inference.inquiry import Inquiry
from jaxgd.inference.inverse import invert
from jaxgd.inference.moments import CELLS_AT_ONCE, Moments
from jaxgd.xp import Array, matmul, namespace

MOST_INFLATION = 25  # reached at a leverage of 0.96, where the sandwich is over three times too small
_HIGH = 0.9  # a lower leverage cannot inflate a variance that much
_LEAST_GAP = 1e-8  # 1 - h is known no better, given the condition numbers that an `Inquiry` allows
# Exact leverages cost a product with V for each row. A random projection on this many columns estimates
# them within a factor of chi-squared(32) / 32, which is below _SUSPECT / _HIGH once in a million times.
_SKETCH_COLUMNS = 32
_SUSPECT = 0.2
_CACHED_CELLS = 1 << 17  # of a cluster at a time, so that they stay in a core's cache


def rests_on_one_unit(inquiry: Inquiry) -> np.ndarray:
    """Mark the flat parameters that a single row, or a single cluster, determines."""
    layout = inquiry.spec.layout
    gram, inverse = _design_inverse(inquiry)
    root = _square_root(inverse).T
    if root.shape[1] > _SKETCH_COLUMNS:
        projection = np.random.default_rng(0).standard_normal((root.shape[1], _SKETCH_COLUMNS))
        root = root @ projection / _SKETCH_COLUMNS**0.5
    per_copy = inquiry.options.counts and inquiry.clusters is None
    leverage = _Leverage(inquiry.kernel, root, per_copy)
    to_user = _to_user_coordinates(inquiry, inverse)
    if inquiry.clusters is None:
        added = _added_by_rows(inquiry, leverage, inverse, to_user)
    else:
        added = _added_by_clusters(inquiry, leverage, inverse, to_user)
    if not added.any():
        return np.zeros(layout.size, bool)
    variance = np.sum(to_user * (gram @ to_user), axis=0)
    resting = added > (MOST_INFLATION - 1) * np.abs(variance)
    return np.append(resting.repeat(layout.outputs), np.zeros(layout.extras, bool))


def _design_inverse(inquiry: Inquiry) -> tuple[np.ndarray, np.ndarray]:
    """Return X' C X, and its inverse with any ridge added. A row's curvature is summed over its outputs."""
    layout = inquiry.spec.layout
    size = layout.intercept + layout.width

    def over_outputs(matrix: np.ndarray) -> np.ndarray:
        linear = matrix[: layout.coef.stop, : layout.coef.stop] * inquiry.totals["weight"]
        return np.einsum("ikjk->ij", linear.reshape(size, layout.outputs, size, layout.outputs))

    information = inquiry.matrix("information")
    if layout.size == size:  # one output and no extra parameter, so this is the Hessian itself
        return over_outputs(information), inquiry.inverse.matrix / inquiry.totals["weight"]
    penalised = replace(inquiry.problem.model, gauge=None).with_quadratic(information)
    free = inquiry.inverted[: layout.coef.stop].reshape(size, layout.outputs).any(axis=1)
    return over_outputs(information), invert(over_outputs(penalised), free, inquiry.singular).matrix


def _to_user_coordinates(inquiry: Inquiry, rows: np.ndarray) -> np.ndarray:
    """Map each row, a model of one output on the solver's columns, to the user's columns."""
    layout = replace(inquiry.spec.layout, outputs=1, extras=0)
    intercept, coef, extras = layout.split(rows)
    return layout.join(*inquiry.problem.model.frame.restore(intercept, coef), extras)


@pytree
class _Leverage:
    moments: Moments
    root: Array  # root @ root.T is V, or is V on average
    per_copy: bool = static()  # a weight counts identical rows, each of which is an observation

    @property
    def intercept(self) -> bool:
        return self.moments.model.layout.intercept

    def estimate(self, block: Block) -> Array:
        """Return each row's entry of C, and its estimated leverage."""
        xp = namespace(block.weights)
        information = self.moments.by_row(block)["information"]
        curvature = sum(information[k, k] for k in range(self.moments.model.layout.outputs))
        if self.per_copy:
            curvature = curvature / xp.maximum(block.weights, 1)
        whitened = block.design.times(self.root[int(self.intercept) :])
        if self.intercept:
            whitened = whitened + self.root[0][:, None]
        return xp.stack([curvature, xp.where(curvature > 0, curvature * xp.sum(whitened**2, 0), 0)])

    def count_suspects(self, block: Block) -> Sums:
        return Sums((), 1.0 * (self.estimate(block)[1] > _SUSPECT))

    def added_variance(self, inverse: Array, to_user: Array, block: Block) -> Sums:
        """Sum, over the rows of high leverage, what leaving each out adds to each coefficient's variance."""
        xp = namespace(block.weights)
        total = xp.zeros(len(inverse))
        for cells, curvature in self._suspects(block):
            if self.intercept:
                cells = xp.concatenate([xp.ones((len(cells), 1)), cells], axis=1)
            rows = xp.where(curvature[:, None] > 0, xp.sqrt(xp.abs(curvature))[:, None] * cells, 0)
            leverage = xp.sum(matmul(rows, inverse) * rows, 1)
            total = total + _inflation(leverage, matmul(rows, to_user))
        return Sums(total, ())

    def _suspects(self, block: Block) -> Iterator[tuple[Array, Array]]:
        """Yield rows of X that include all those of high leverage, with their entries of C."""
        curvature, estimate = self.estimate(block)
        if is_traced(curvature):  # compiled code cannot select rows, but it only ever sees dense blocks
            assert isinstance(block.design, Dense)
            yield block.design.values.T if block.design.row_axis else block.design.values, curvature
            return
        suspects = np.flatnonzero(estimate > _SUSPECT)
        step = max(1, CELLS_AT_ONCE // len(estimate))
        for first in range(0, len(suspects), step):
            chosen = suspects[first : first + step]
            selector = 1.0 * (chosen[:, None] == np.arange(len(estimate)))
            yield block.design.weighted_sum(selector), curvature[chosen]


def _inflation(leverage: Array, influence: Array) -> Array:
    """Return the sum of influence^2 / (1 - h) over the rows of `influence` whose leverage h is high."""
    xp = namespace(leverage)
    factor = xp.where(leverage > _HIGH, 1 / xp.maximum(1 - leverage, _LEAST_GAP), 0)
    return matmul(factor, influence**2)


def _added_by_rows(inquiry: Inquiry, leverage: _Leverage, inverse: np.ndarray, to_user: np.ndarray) -> np.ndarray:
    rows, frame = inquiry.problem.rows, inquiry.problem.model.frame
    if not rows.sweep(Partial(_Leverage.count_suspects, leverage), frame).by_row:
        return np.zeros(len(inverse))
    return rows.sweep(Partial(_Leverage.added_variance, leverage, inverse, to_user), frame).totals


def _added_by_clusters(inquiry: Inquiry, leverage: _Leverage, inverse: np.ndarray, to_user: np.ndarray) -> np.ndarray:
    """Return the most that leaving out any one cluster adds to each coefficient's variance."""
    assert inquiry.clusters is not None
    problem = inquiry.problem
    curvature, estimate = problem.rows.per_row(Partial(_Leverage.estimate, leverage), problem.model.frame)
    counted = np.flatnonzero((inquiry.clusters >= 0) & (curvature > 0))
    clusters = inquiry.clusters[counted]
    # No eigenvalue of a cluster's block of the hat matrix exceeds its trace, the sum of its rows' leverages.
    suspect = np.bincount(clusters, estimate[counted]) > _SUSPECT
    counted, clusters = counted[suspect[clusters]], clusters[suspect[clusters]]
    order = np.argsort(clusters, kind="stable")
    added = np.zeros(len(inverse))
    for members in np.split(counted[order], np.flatnonzero(np.diff(clusters[order])) + 1):
        factor = _cluster_factor(inquiry, members, curvature)
        used = np.flatnonzero(factor.any(axis=0))
        factor = factor[:, used]
        hat = factor @ inverse[np.ix_(used, used)] @ factor.T
        if np.linalg.norm(hat) > _HIGH:  # Frobenius's norm is a closer bound than the trace
            values, vectors = np.linalg.eigh(hat)
            high = values > _HIGH
            added = np.maximum(added, _inflation(values[high], vectors[:, high].T @ factor @ to_user[used]))
    return added


def _cluster_factor(inquiry: Inquiry, members: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Return R, with no more rows than columns in use, such that R' R is X' C X over these rows."""
    layout, frame = inquiry.spec.layout, inquiry.problem.model.frame
    factor = np.zeros((0, layout.intercept + layout.width))
    step = max(256, _CACHED_CELLS // factor.shape[1])
    for first in range(0, len(members), step):
        chosen = members[first : first + step]
        scale = np.sqrt(curvature[chosen])[:, None]
        cells = frame.apply(np.asarray(densified(inquiry.spec.data.X[chosen]), np.float64), 0).values
        stacked = np.empty((len(factor) + len(chosen), factor.shape[1]))
        stacked[: len(factor)] = factor
        stacked[len(factor) :, : layout.intercept] = scale
        np.multiply(scale, cells, out=stacked[len(factor) :, layout.intercept :])
        factor = _compressed(stacked)
    return factor


def _compressed(rows: np.ndarray) -> np.ndarray:
    """Return a matrix with the same Gram matrix, and no more rows than it has columns that are not zero."""
    if len(rows) > rows.shape[1]:
        return _square_root(rows.T @ rows)
    used = np.flatnonzero(rows.any(axis=0))
    if len(rows) <= len(used):
        return rows
    root = _square_root(rows[:, used].T @ rows[:, used])
    compressed = np.zeros((len(root), rows.shape[1]))
    compressed[:, used] = root
    return compressed


def _square_root(matrix: np.ndarray) -> np.ndarray:
    """Return R with R' R = `matrix`, which may be singular, by Cholesky's method with pivoting."""
    from scipy.linalg import lapack

    if not matrix.any():
        return matrix[:0]
    scale = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    upper, pivots, rank, _ = lapack.dpstrf(matrix / scale / scale[:, None])
    return np.triu(upper[:rank])[:, np.argsort(pivots)] * scale
