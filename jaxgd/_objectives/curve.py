"""A loss summed over the points of any model function, with the Gauss-Newton matrix as its Hessian."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import epsilon, pytree, static
from jaxgd._core.backend import Array, matmul, namespace
from jaxgd._core.jit import jit
from jaxgd._core.nonsmooth import Penalty
from jaxgd._core.protocols import Evaluation, Query
from jaxgd._design.blocks import Dense, Sums
from jaxgd._objectives.function import Flat
from jaxgd._objectives.linear import Details
from jaxgd._objectives.pointwise import RowLoss


@pytree
class CurveGoal:
    penalty: Penalty
    hessian_cost = 0
    least_curvature = None
    convex = False
    wary = True

    def room(self, params: Array, evaluation: Evaluation, curve: Callable[[Array], Array]) -> Array:
        xp = namespace(evaluation.value)
        if evaluation.details is None:
            return xp.abs(evaluation.value)
        dispersion, resolution, curvature = evaluation.details[:3]
        rounding = curvature * resolution**2 / epsilon(params) ** 0.875  # for an exact fit
        # Far from the data, a row of slight curvature makes the dispersion vast.
        return xp.maximum(xp.minimum(dispersion, evaluation.noise / epsilon(params)), rounding)


@pytree
class CurveObjective:
    function: Flat  # of the parameters, giving a prediction for each point
    loss: RowLoss
    y: Any
    weights: Array  # they sum to 1; a scalar if all are equal
    goal: CurveGoal
    squared: bool = static()  # least squares, which has no kinks to look for
    smoothing: bool = static(default=False)
    exact: bool = static(default=False)  # add the model's own curvature, which Gauss-Newton leaves out
    # Use differences where autodiff gives NaN, as it does for (x / a) ** b at x = 0.
    differenced: bool = static(default=False)
    compiled = True

    def predictions(self, params: Array) -> Array:
        return jnp.broadcast_to(self.function(params).reshape(-1), jax.tree.leaves(self.y)[0].shape)

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        return self.finish(query.params, self.sums(query.params, query.width, hessian).reduced())

    def linearised(self, x: Array) -> tuple[Array, Array]:
        """The predictions, and their derivatives as (parameters, points)."""
        # Without the barrier, XLA computes each sine again for every column.
        eta, tangent = jax.lax.optimization_barrier(jax.linearize(self.predictions, x))
        # One by one, XLA drops each parameter's zero terms; a batch carries them all.
        axes = np.eye(len(x))
        columns = jnp.stack([tangent(axis) for axis in axes]) if len(x) <= 16 else jax.vmap(tangent)(axes)
        if self.differenced:
            moves = jnp.diag(1e-5 * jnp.where(x == 0, 1, jnp.abs(x)))
            rises = jax.vmap(lambda move: (self.predictions(x + move) - self.predictions(x - move)) / (2 * move.sum()))(
                moves
            )
            columns = jnp.where(jnp.isnan(columns), rises, columns)
        return eta, columns

    def sums(self, x: Array, width: Array, hessian: bool) -> Sums:
        """What these points add to an evaluation."""
        counts = self.weights > 0
        if hessian:
            eta, columns = self.linearised(x)
            jacobian = Dense(jnp.where(counts, columns, 0), 1)
        else:
            eta, pull = jax.vjp(self.predictions, x)
        plain = self.loss.terms(eta[None], self.y, hessian, width if self.smoothing else None)

        def weigh(term: Array) -> Array:
            return jnp.where(counts, self.weights * term, 0)

        terms = jax.tree.map(weigh, plain)
        slope = terms.slope[0]
        by_row = {"value": terms.value, "size": weigh(jnp.abs(plain.value) + jnp.abs(plain.slope[0] * eta))}
        if not hessian:
            return Sums({"slope": pull(slope)[0]}, by_row)
        totals = {"slope": jacobian.rmatvec(terms.slope)[0], "gram": jacobian.gram(terms.curvature[0])[0]}
        by_row |= {"bend": jnp.abs(terms.curvature[0, 0]), "spread": weigh(plain.slope[0] ** 2), "reach": weigh(eta**2)}
        if self.exact:
            totals["gram"] += jax.hessian(lambda x: matmul(slope, self.predictions(x)))(x)
        if self.smoothing:
            totals["drift"] = jacobian.rmatvec(terms.drift)[0]
            by_row |= {"bias": terms.bias, "error": terms.error}
        return Sums(totals, by_row)

    def finish(self, x: Array, sums: Sums) -> Evaluation:
        mean, rounding = sums.totals | sums.by_row, 4 * epsilon(x)
        value, noise = mean["value"] + self.goal.penalty.value(x), rounding * mean["size"]
        if "gram" not in mean:
            return Evaluation(value, mean["slope"], noise)
        # A prediction is rounded to the size of its terms, which may cancel.
        bend, spread = mean["bend"], mean["spread"]
        terms = jnp.nan_to_num(jnp.sqrt(jnp.abs(jnp.diag(mean["gram"])) / bend) * jnp.abs(x), posinf=0).sum()
        resolution = rounding * jnp.maximum(terms, jnp.sqrt(mean["reach"]))
        details = Details(jnp.where(bend > 0, spread / bend, 0), resolution, bend, mean.get("bias"), mean.get("drift"))
        noise += jnp.sqrt(spread) * resolution
        return Evaluation(value, mean["slope"], noise, mean["gram"], inexact=mean.get("error", 0.0), details=details)

    @jit
    def curve(self, params: Array, direction: Array) -> Array:
        return jax.jvp(lambda x: self.evaluate(Query.first(x), False).gradient, (params,), (direction,))[1]
