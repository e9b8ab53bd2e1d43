"""A loss summed over the points of any model function, with the Gauss-Newton matrix as its Hessian."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd.arrays import Array, epsilon, matmul, pytree, static
from jaxgd.design.blocks import Dense
from jaxgd.objective.base import Evaluation, Query
from jaxgd.objective.function import Flat
from jaxgd.objective.linear import Details
from jaxgd.objective.rowwise import RowLoss
from jaxgd.penalties import Penalty


@pytree
class CurveGoal:
    penalty: Penalty
    hessian_cost = 0
    convex = False

    def room(self, params: Array, evaluation: Evaluation, curve: Callable[[Array], Array]) -> Array:
        if evaluation.details is None:
            return jnp.abs(evaluation.value)
        dispersion, resolution, curvature = evaluation.details[:3]
        rounding = curvature * resolution**2 / epsilon(params) ** 0.875  # for an exact fit
        # Far from the data, a row of slight curvature makes the dispersion vast.
        return jnp.maximum(jnp.minimum(dispersion, evaluation.noise / epsilon(params)), rounding)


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
    compiled = True

    def predictions(self, params: Array) -> Array:
        return jnp.broadcast_to(self.function(params).reshape(-1), jax.tree.leaves(self.y)[0].shape)

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        x, counts = query.params, self.weights > 0
        if hessian:
            eta, tangent = jax.linearize(self.predictions, x)
            jacobian = Dense(jnp.where(counts, jax.vmap(tangent)(jnp.eye(len(x), dtype=x.dtype)), 0), 1)
        else:
            eta, pull = jax.vjp(self.predictions, x)
        plain = self.loss.terms(eta[None], self.y, hessian, query.width if self.smoothing else None)

        def weigh(term: Array) -> Array:
            return jnp.where(counts, self.weights * term, 0)

        terms = jax.tree.map(weigh, plain)
        slope, rounding = terms.slope[0], 4 * epsilon(x)
        noise = rounding * weigh(jnp.abs(plain.value) + jnp.abs(plain.slope[0] * eta)).sum()
        value = terms.value.sum() + self.goal.penalty.value(x)
        if not hessian:
            return Evaluation(value, pull(slope)[0], noise)

        matrix = jacobian.gram(terms.curvature[0])[0]
        bend, spread = jnp.abs(terms.curvature).sum(), weigh(plain.slope[0] ** 2).sum()
        # A prediction is rounded to the size of its terms, which may cancel.
        terms_size = jnp.nan_to_num(jnp.sqrt(jnp.abs(jnp.diag(matrix)) / bend) * jnp.abs(x), posinf=0).sum()
        resolution = rounding * jnp.maximum(terms_size, jnp.sqrt(weigh(eta**2).sum()))
        details = Details(jnp.where(bend > 0, spread / bend, 0), resolution, bend)
        if self.exact:
            matrix += jax.hessian(lambda x: matmul(slope, self.predictions(x)))(x)
        if self.smoothing:
            details = details._replace(bias=terms.bias.sum(), drift=jacobian.weighted_sum(terms.drift)[0])
        inexact = terms.error.sum() if self.smoothing else 0.0
        gradient, noise = jacobian.weighted_sum(terms.slope)[0], noise + jnp.sqrt(spread) * resolution
        return Evaluation(value, gradient, noise, matrix, inexact=inexact, details=details)

    @jax.jit
    def curve(self, params: Array, direction: Array) -> Array:
        return jax.jvp(lambda x: self.evaluate(Query.first(x), False).gradient, (params,), (direction,))[1]

    def hoisted(self) -> "CurveObjective":
        return self
