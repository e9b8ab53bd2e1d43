"""A loss summed over the points of any model function, with the Gauss-Newton matrix as its Hessian.

For the Jacobian J of the predictions, the gradient is J' (w slope), and that matrix is J' diag(w curvature) J.
Under a trust region, this is the Levenberg-Marquardt method.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import epsilon, pytree, static
from jaxgd._core.backend import Array, PyTree, Scalar, absolute, diagonal, matmul, namespace
from jaxgd._core.jit import jit
from jaxgd._core.nonsmooth import Nonsmooth
from jaxgd._core.protocols import Evaluation, Objective, Query, RowStatistics
from jaxgd._design.blocks import Dense, Sums
from jaxgd._objectives.added_terms import AddedTerms
from jaxgd._objectives.flat import Flat
from jaxgd._objectives.pointwise import RowLoss

# An exact fit has no scale but rounding. Dividing that by eps^0.875, which is 200 times the default tol,
# asks for a gap near what rounding leaves.
_EXACT_FIT_POWER = 0.875
_MOST_UNBATCHED = 16  # parameters. One by one, XLA drops each one's zero terms, but compiles each one's code
_LEAST_MEAN = 1e-100  # far from a peak its tail underflows, and a count of 0 there must cost nothing
_DIFFERENCE_STEP = 1e-5  # about eps^(1/3), the best for central differences


@pytree
class CurveTraits:
    """The `Traits` of a curve."""

    penalty: Nonsmooth
    hessian_cost = 0
    strong_convexity = None
    may_have_saddles = True
    may_have_plateaus = True

    def tolerance_scale(self, params: Array, evaluation: Evaluation, hvp: Callable[[Array], Array]) -> Scalar:
        """Return the residual variance."""
        xp = namespace(evaluation.value)
        if (rows := evaluation.rows) is None:
            return absolute(evaluation.value)
        for_an_exact_fit = rows.curvature * rows.eta_rounding**2 / epsilon(params) ** _EXACT_FIT_POWER
        # Far from the data, a row of slight curvature makes the dispersion vast.
        return xp.maximum(xp.minimum(rows.dispersion, evaluation.rounding / epsilon(params)), for_an_exact_fit)


@pytree
class CurveObjective(Objective):
    """The mean loss of a function's predictions."""

    function: Flat  # of the parameters, giving a prediction for each point
    loss: RowLoss
    y: PyTree
    weights: Scalar  # they sum to 1; one number if all are equal
    penalty: Nonsmooth
    squared: bool = static()  # least squares, which has no kinks to look for
    smoothing: bool = static(default=False)
    exact: bool = static(default=False)  # add the model's own curvature, which Gauss-Newton leaves out
    # Use differences where autodiff gives NaN, as it does for (x / a) ** b at x = 0.
    differenced: bool = static(default=False)
    has_log_link: bool = static(default=False)  # the function gives the mean, and the loss takes its logarithm
    whitening: Array | None = None  # the inverse Cholesky factor of the errors' covariance; `y` is multiplied already
    added: AddedTerms = AddedTerms()
    compiled = True

    @property
    def traits(self) -> CurveTraits:
        return CurveTraits(self.penalty)

    @property
    def is_hot(self) -> bool:
        return bool(self.loss.is_hot)

    @property
    def is_adaptive(self) -> bool:
        return bool(self.function.accuracy.noise)

    def for_many_fits(self) -> "CurveObjective":
        """Return the same objective, for so many fits that their loop is compiled at once."""
        return replace(self, loss=replace(self.loss, is_hot=np.True_))

    def predictions(self, params: Array) -> Array:
        """Return what the loss takes as eta at each point."""
        eta = jnp.broadcast_to(self.function(params).reshape(-1), jax.tree.leaves(self.y)[0].shape)
        if self.has_log_link:
            eta = jnp.log(eta + _LEAST_MEAN)
        return eta if self.whitening is None else matmul(self.whitening, eta)

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        return self.evaluation(query.params, self.sums(query.params, query.bandwidth, hessian).reduced())

    def linearised(self, x: Array) -> tuple[Array, Array]:
        """Return the predictions, and their derivatives as (parameters, points)."""
        # Without the barrier, XLA computes each sine again for every column.
        eta, tangent = jax.lax.optimization_barrier(jax.linearize(self.predictions, x))
        axes = np.eye(len(x))
        columns = jnp.stack([tangent(axis) for axis in axes]) if len(x) <= _MOST_UNBATCHED else jax.vmap(tangent)(axes)
        if not self.differenced:
            return eta, columns

        def central_difference(move: Array) -> Array:
            return (self.predictions(x + move) - self.predictions(x - move)) / (2 * move.sum())

        moves = jnp.diag(_DIFFERENCE_STEP * jnp.where(x == 0, 1, jnp.abs(x)))
        return eta, jnp.where(jnp.isnan(columns), jax.vmap(central_difference)(moves), columns)

    def sums(self, x: Array, bandwidth: Scalar, hessian: bool) -> Sums:
        """Return what these points add to an evaluation."""
        counts = self.weights > 0
        if hessian:
            eta, columns = self.linearised(x)
            jacobian = Dense(jnp.where(counts, columns, 0), 1)
        else:
            eta, pull_back = jax.vjp(self.predictions, x)
        plain = self.loss.terms(eta[None], self.y, hessian, bandwidth if self.smoothing else None)

        def weigh(term: Array) -> Array:
            return jnp.where(counts, self.weights * term, 0)

        terms = jax.tree.map(weigh, plain)
        slope = terms.slope[0]
        by_row = {"value": terms.value, "size": weigh(jnp.abs(plain.value) + jnp.abs(plain.slope[0] * eta))}
        if not hessian:
            return Sums({"slope": pull_back(slope)[0]}, by_row)
        totals = {"slope": jacobian.rmatvec(terms.slope)[0], "gram": jacobian.gram(terms.curvature[0])[0]}
        by_row["|curvature|"] = jnp.abs(terms.curvature[0, 0])
        by_row["slope^2"] = weigh(plain.slope[0] ** 2)
        by_row["eta^2"] = weigh(eta**2)
        if self.exact:
            totals["gram"] += jax.hessian(lambda x: matmul(slope, self.predictions(x)))(x)
        if self.smoothing:
            totals["drift"] = jacobian.rmatvec(terms.smoothed.drift)[0]
            by_row |= {"bias": terms.smoothed.bias, "quadrature_error": terms.smoothed.error}
        return Sums(totals, by_row)

    def evaluation(self, x: Array, sums: Sums) -> Evaluation:
        """Return the evaluation that the sums amount to."""
        found = self.added.added_to(self._of_points(x, sums), x)
        return found._replace(gradient=self.penalty.finite_where_blocked(x, found.gradient))

    def _of_points(self, x: Array, sums: Sums) -> Evaluation:
        mean = sums.totals | sums.by_row
        accuracy = self.function.accuracy
        unit = accuracy.rounding(x)
        value = mean["value"] + self.penalty.value(x)
        noise = accuracy.noise * mean["size"] if accuracy.noise else None
        if "gram" not in mean:
            return Evaluation(value, mean["slope"], unit * mean["size"], noise=noise)
        # A prediction is rounded to the size of its terms, which may cancel.
        curvature = mean["|curvature|"]
        terms = jnp.nan_to_num(jnp.sqrt(jnp.abs(diagonal(mean["gram"])) / curvature) * jnp.abs(x), posinf=0).sum()
        eta_rounding = unit * jnp.maximum(terms, jnp.sqrt(mean["eta^2"]))
        dispersion = jnp.where(curvature > 0, mean["slope^2"] / curvature, 0)
        rows = RowStatistics(dispersion, eta_rounding, curvature, mean.get("bias", 0.0), mean.get("drift", 0.0))
        rounding = unit * mean["size"] + jnp.sqrt(mean["slope^2"]) * eta_rounding
        rounding += accuracy.noise_floor(curvature * mean["eta^2"])
        error = mean.get("quadrature_error", 0.0)
        return Evaluation(value, mean["slope"], rounding, mean["gram"], quadrature_error=error, rows=rows, noise=noise)

    @jit
    def hvp(self, params: Array, direction: Array) -> Array:
        return jax.jvp(lambda x: self.evaluate(Query.first(x), False).gradient, (params,), (direction,))[1]
