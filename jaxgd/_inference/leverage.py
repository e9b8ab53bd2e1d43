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

A ridge keeps h below 1 without adding any noise that a residual could show: a dummy for one row
gets z = 1 / (1 - h) whatever the data. Leaving that row out sends the coefficient to zero, and its
variance too. So with a ridge, dividing the variance by `MOST_INFLATION` also fails the test.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, matmul, namespace
from jaxgd._core.jax_internals import is_traced
from jaxgd._design.blocks import Block, Sums
from jaxgd._design.gathering import batches_of_rows, on_rows
from jaxgd._design.scaling import Scaling
from jaxgd._design.storage import is_sparse
from jaxgd._inference.estimation import Estimation
from jaxgd._inference.inverse import invert
from jaxgd._inference.moments import Moments
from jaxgd._objectives.layout import Layout, ParameterBlock

MOST_INFLATION = 25  # reached at a leverage of 0.96, where the sandwich is over three times too small
_HIGH = 0.9  # a lower leverage cannot inflate a variance that much
_HIGH_WITH_RIDGE = 1 / 3  # below this, the z of a dummy for one row is under 1.5
_LEAST_GAP = 1e-8  # 1 - h is known no better, given the condition numbers that an `Estimation` allows
# Exact leverages cost a product with V for each row. A random projection on this many columns estimates
# them within a factor of chi-squared(32) / 32, which is below _SKETCH_ERROR once in a million times.
_SKETCH_COLUMNS = 32
_SKETCH_ERROR = 0.22
_CELLS_AT_ONCE = 1 << 20  # of the matrix that selects the suspect rows
_LANCZOS_ROWS = 128  # a smaller cluster is factorised sooner than Lanczos's method can rule it out
_LANCZOS_TOLERANCE = 0.05  # relative, of the largest eigenvalue
_MOST_CENTRE = 1e4  # in standard deviations; uncentred columns lose the square of this to rounding


class _Jackknife(NamedTuple):
    """The matrices of the test. Those that end in `_to_user` have a column for each of the user's coefficients."""

    inverse: Array  # V
    inverse_to_user: Array
    variance: Array  # of each coefficient, from V X' C X V
    ridge: Array | None  # V L V, where L is the Hessian of the ridge
    ridge_to_user: Array | None

    @classmethod
    def of(cls, estimation: Estimation, gram: np.ndarray, inverse: np.ndarray) -> "_Jackknife":
        """Return the matrices for X' C X and its inverse V."""
        to_user = _to_user_coordinates(estimation, inverse)
        variance = np.abs(np.sum(to_user * (gram @ to_user), axis=0))
        if not estimation.spec.penalties.has_curvature:
            return cls(inverse, to_user, variance, None, None)
        ridge = inverse - inverse @ gram @ inverse
        return cls(inverse, to_user, variance, ridge, _to_user_coordinates(estimation, ridge))

    @property
    def high(self) -> float:
        """The leverage below which no unit fails the test."""
        return _high_leverage(has_ridge=self.ridge is not None)

    def failures(self, units: Array, leverage: Array, columns: Array | slice = slice(None)) -> Array:
        """Count, for each coefficient, the units that it rests on.

        `units` has the shape (units, rows, columns). Each unit's rows R are scaled by sqrt(C), and
        rotated so that R V R' is diagonal, with the entries `leverage`. With S = R V / (1 - h), leaving
        the unit out changes the variances by the diagonal of S' R V - 2 S' R (V L V) - S' R (V L V) R' S.
        """
        xp = namespace(units)
        influence = _each_times(units, self.inverse_to_user[columns])
        shift = influence / xp.maximum(1 - leverage, _LEAST_GAP)[..., None]
        added = xp.sum(shift * influence, 1)
        fails = added > (MOST_INFLATION - 1) * self.variance
        if self.ridge is not None and self.ridge_to_user is not None:
            shrinkage = _each_times(units, self.ridge[columns][:, columns]) @ xp.swapaxes(units, 1, 2)
            removed = 2 * _each_times(units, self.ridge_to_user[columns]) + shrinkage @ shift
            remaining = self.variance + added - xp.sum(shift * removed, 1)
            fails |= remaining < self.variance / MOST_INFLATION
        has_high_leverage = xp.max(leverage, 1) > self.high
        return xp.sum(xp.where(fails & has_high_leverage[:, None], 1.0, 0.0), 0)


def _each_times(units: Array, matrix: Array) -> Array:
    """Multiply each unit's rows by `matrix`, in one product."""
    return matmul(units.reshape(-1, units.shape[-1]), matrix).reshape(*units.shape[:-1], -1)


def _high_leverage(has_ridge: bool) -> float:
    """Return the leverage below which no unit fails the test."""
    return _HIGH_WITH_RIDGE if has_ridge else _HIGH


def rests_on_one_unit(estimation: Estimation) -> np.ndarray:
    """Mark the flat parameters that a single row, or a single cluster, determines."""
    layout = estimation.spec.layout
    column, output = layout.places
    resting = np.zeros(layout.n_params, bool)
    for block in layout.blocks:
        resting[: layout.coef.stop] |= np.isin(output, block.outputs) & _resting_columns(estimation, block)[column]
    return resting


def _resting_columns(estimation: Estimation, block: ParameterBlock) -> np.ndarray:
    """Mark the columns of a block's design that rest on one unit. Any column of ones comes first."""
    gram, inverse = _design_inverse(estimation, block)
    root = _square_root(inverse).T
    if root.shape[1] > _SKETCH_COLUMNS:
        projection = np.random.default_rng(0).standard_normal((root.shape[1], _SKETCH_COLUMNS))
        root = root @ projection / _SKETCH_COLUMNS**0.5
    per_copy = estimation.options.counts and estimation.clusters is None
    suspect = _SKETCH_ERROR * _high_leverage(has_ridge=estimation.spec.penalties.has_curvature)
    leverage = _Leverage(estimation.kernel, root, block.outputs, per_copy, suspect)
    rows = estimation.problem.rows
    scaling = estimation.problem.scaling
    if estimation.clusters is not None:
        failures = _by_clusters(estimation, leverage, _Jackknife.of(estimation, gram, inverse))
    elif rows.sum_blocks(Partial(_Leverage.count_suspects, leverage), scaling).by_row:
        jackknife = _Jackknife.of(estimation, gram, inverse)
        failures = rows.sum_blocks(Partial(_Leverage.count_failures, leverage, jackknife), scaling).totals
    else:
        return np.zeros(len(inverse), bool)
    return failures > 0


def _n_constant_columns(layout: Layout) -> int:
    """Return the number of columns of ones that come before the features in X."""
    return 1 if layout.intercept else 0


def _design_inverse(estimation: Estimation, block: ParameterBlock) -> tuple[np.ndarray, np.ndarray]:
    """Return X' C X, and its inverse with any ridge added, with zeros outside the block.

    A row's curvature is summed over the block's outputs.
    """
    layout = estimation.spec.layout
    column, output = layout.places
    size = _n_constant_columns(layout) + layout.n_features
    weight = estimation.totals["weight"]

    def over_outputs(matrix: Array) -> np.ndarray:
        total = np.zeros((size, size))
        for own in (np.flatnonzero(output == k) for k in block.outputs):
            total[np.ix_(column[own], column[own])] += matrix[np.ix_(own, own)]
        return total * weight

    information = estimation.matrix("information")
    if layout.n_outputs + layout.n_extras == 1:  # this is the Hessian itself
        return information * weight, estimation.inverse.matrix / weight
    penalised = replace(estimation.problem.model, sum_to_zero=None).with_penalty_hessian(information, estimation.x)
    free = np.zeros(size, bool)
    free[column[estimation.inverted[: layout.coef.stop] & np.isin(output, block.outputs)]] = True
    return over_outputs(information), invert(over_outputs(penalised), free, estimation.singular).matrix


def _to_user_coordinates(estimation: Estimation, rows: Array) -> np.ndarray:
    """Map each row, a model of one output on the solver's columns, to the user's columns."""
    fitted = estimation.spec.layout
    layout = Layout.shared(fitted.n_features, n_outputs=1, n_extras=0, intercept=fitted.intercept)
    intercept, coef, extras = layout.split(rows)
    intercept, coef = estimation.problem.scaling.restore(intercept, coef)
    return np.asarray(layout.join(intercept, coef, extras))


@pytree
class _Leverage:
    """Kernels that screen rows by an estimate of their leverage, and then test those that it leaves."""

    moments: Moments
    root: Array  # root @ root.T is V, or is V on average
    outputs: range = static()  # whose curvatures add up to C
    per_copy: bool = static()  # a weight counts identical rows, each of which is an observation
    suspect: float = static()  # a lower estimate rules a unit out

    @property
    def intercept(self) -> bool:
        return self.moments.model.layout.intercept

    def estimate(self, block: Block) -> Array:
        """Return each row's entry of C, and its estimated leverage."""
        xp = namespace(block.weights)
        information = self.moments.by_row(block)["information"]
        curvature = sum(information[k, k] for k in self.outputs)
        if self.per_copy:
            curvature = curvature / xp.maximum(block.weights, 1)
        if self.intercept:
            whitened = block.design.matvec(self.root[1:]) + self.root[0][:, None]
        else:
            whitened = block.design.matvec(self.root)
        leverage = xp.where(curvature > 0, curvature * xp.sum(whitened**2, 0), 0)
        return xp.stack([curvature, leverage])

    def count_suspects(self, block: Block) -> Sums:
        """Count the rows that the estimate does not rule out."""
        _, leverage = self.estimate(block)
        return Sums((), namespace(leverage).where(leverage > self.suspect, 1.0, 0.0))

    def count_failures(self, jackknife: _Jackknife, block: Block) -> Sums:
        """Count, for each coefficient, the rows that it rests on."""
        xp = namespace(block.weights)
        total = xp.zeros(len(jackknife.inverse))
        for cells, curvature in self._suspects(block):
            if self.intercept:
                cells = xp.concatenate([xp.ones((len(cells), 1)), cells], axis=1)
            rows = xp.where(curvature[:, None] > 0, xp.sqrt(xp.abs(curvature))[:, None] * cells, 0)
            leverage = xp.sum(matmul(rows, jackknife.inverse) * rows, 1)
            total = total + jackknife.failures(rows[:, None], leverage[:, None])
        return Sums(total, ())

    def _suspects(self, block: Block) -> Iterator[tuple[Array, Array]]:
        """Yield rows of X that include all those of high leverage, with their entries of C."""
        curvature, estimate = self.estimate(block)
        if is_traced(curvature):  # compiled code cannot select rows
            yield block.design.matvec(jnp.eye(self.moments.model.layout.n_features)).T, curvature
            return
        suspects = np.flatnonzero(estimate > self.suspect)
        step = max(1, _CELLS_AT_ONCE // len(estimate))
        for first in range(0, len(suspects), step):
            chosen = suspects[first : first + step]
            selector = (chosen[:, None] == np.arange(len(estimate))).astype(float)
            yield block.design.rmatvec(selector), curvature[chosen]


def _by_clusters(estimation: Estimation, leverage: _Leverage, jackknife: _Jackknife) -> np.ndarray:
    """Count, for each coefficient, the clusters that it rests on."""
    assert estimation.clusters is not None
    problem = estimation.problem
    curvature, estimate = problem.rows.map_rows(Partial(_Leverage.estimate, leverage), problem.scaling)
    counted = np.flatnonzero((estimation.clusters >= 0) & (curvature > 0))
    clusters = estimation.clusters[counted]
    # No eigenvalue of a cluster's block of the hat matrix exceeds its trace, the sum of its rows' leverages.
    suspect = np.bincount(clusters, estimate[counted]) > leverage.suspect
    counted = counted[suspect[clusters]]
    clusters = clusters[suspect[clusters]]
    order = np.argsort(clusters, kind="stable")
    starts = np.flatnonzero(np.diff(clusters[order])) + 1
    groups = np.split(counted[order], starts)
    failures = np.zeros(len(jackknife.inverse))
    for members in _not_ruled_out(estimation, jackknife, groups, curvature):
        factor = _cluster_factor(estimation, members, curvature)
        used = np.flatnonzero(factor.any(axis=0))
        factor = factor[:, used]
        hat = factor @ jackknife.inverse[np.ix_(used, used)] @ factor.T
        if np.linalg.norm(hat) > jackknife.high:  # Frobenius's norm is a closer bound than the trace
            values, vectors = np.linalg.eigh(hat)
            failures += jackknife.failures((vectors.T @ factor)[None], values[None], used)
    return failures


def _not_ruled_out(
    estimation: Estimation, jackknife: _Jackknife, groups: list[np.ndarray], curvature: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the clusters, but for large sparse ones whose highest leverage is low.

    A cluster that crosses thousands of levels has a large trace, and would need a dense
    eigendecomposition. Lanczos's method finds its largest eigenvalue from sparse products.
    """
    X = estimation.spec.data.X
    scaling = estimation.problem.scaling
    if not is_sparse(X) or scaling.basis is not None or np.abs(scaling.centre * scaling.inv_scale).max() > _MOST_CENTRE:
        yield from groups
        return
    from scipy import sparse
    from scipy.sparse.linalg import aslinearoperator, eigsh

    inverse = _to_user_coordinates(estimation, jackknife.inverse_to_user.T)
    for members in groups:
        if len(members) > _LANCZOS_ROWS:
            ones = np.ones((len(members), _n_constant_columns(estimation.spec.layout)))
            scale = sparse.diags_array(np.sqrt(curvature[members]))
            rows = scale @ sparse.hstack([sparse.csr_array(ones), X[members].tocsr()], format="csr")
            used = np.unique(rows.indices)
            factor = aslinearoperator(rows[:, used])
            hat = factor @ aslinearoperator(inverse[np.ix_(used, used)]) @ factor.T
            start = np.random.default_rng(0).standard_normal(len(members))
            # The shift keeps the iteration going where the hat matrix is zero.
            shifted = hat + aslinearoperator(sparse.eye_array(len(members)))
            largest = eigsh(shifted, 1, v0=start, tol=_LANCZOS_TOLERANCE, return_eigenvectors=False)[0]
            if largest * (1 + _LANCZOS_TOLERANCE) - 1 < jackknife.high:
                continue
        yield members


def _cluster_factor(estimation: Estimation, members: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Return R, with no more rows than columns in use, such that R' R is X' C X over these rows."""
    layout = estimation.spec.layout
    X = estimation.spec.matrix
    constant = np.ones(_n_constant_columns(layout))
    width = len(constant) + layout.n_features
    batches = [members[batch] for batch in batches_of_rows(X, len(members), width)]

    def on_batch(work: Callable[..., Array], rows: np.ndarray) -> Array:
        return on_rows(work, X, rows, (np.sqrt(curvature[rows]),), estimation.problem.scaling, constant)

    if len(members) > width and not is_sparse(X):
        return _square_root(np.asarray(sum(on_batch(_weighted_gram, rows) for rows in batches)))
    factor = np.zeros((0, width))
    for rows in batches:
        factor = _compressed(np.vstack([factor, on_batch(_weighted_rows, rows)[: len(rows)]]))
    return factor


def _weighted_rows(cells: Array, scale: Array, scaling: Scaling, constant: Array) -> Array:
    """Return the solver's columns after the constant one, if any, with each row times its scale."""
    values = scaling.apply(cells, 0).values
    values *= scale[:, None]
    return namespace(cells).hstack([scale[:, None] * constant, values])


def _weighted_gram(cells: Array, scale: Array, scaling: Scaling, constant: Array) -> Array:
    rows = _weighted_rows(cells, scale, scaling, constant)
    return rows.T @ rows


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
