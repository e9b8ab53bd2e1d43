"""Derivatives of an optimum, by the implicit function theorem.

The gradient g(x, t) of the free parameters stays zero as the data t changes, so dx = -H^-1 (dg/dt) dt.
The active parameters stay on their kink or bound. No step of the solver is differentiated.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.backend import Array, Flag, PyTree, Scalar
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.jit import standard_promotion
from jaxgd._core.protocols import Objective, Query
from jaxgd._solvers.hessian import solve_differentiably


def stop_gradients[T](tree: T) -> T:
    """Return the pytree with no derivative flowing through its arrays."""
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def with_derivatives(objective: Objective, optimum: Array, is_dense: bool, bandwidth: Scalar = 0.0) -> Array:
    """Return `optimum`, differentiable to any order in everything that `objective` holds."""

    @jax.custom_jvp
    def solution(objective: Objective, x: Array, bandwidth: Array) -> Array:
        return x

    @solution.defjvp
    @standard_promotion()
    def tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        objective, _, bandwidth = primals
        x = solution(*primals)  # so that higher derivatives follow it too
        free = ~objective.traits.penalty.active(x)
        active_move = jax.jvp(lambda objective: objective.traits.penalty.anchor(x), (objective,), tangents[:1])[1]

        def stationarity(objective: Objective, x: Array) -> Array:
            gradient = objective.evaluate(Query.first(x, bandwidth), False).gradient
            return jnp.where(free, gradient + objective.traits.penalty.gradient(x), 0)

        gradient_change = jax.jvp(stationarity, (objective, x), (tangents[0], active_move))[1]
        hvp = jax.linearize(lambda x: stationarity(objective, x), x)[1]
        return x, active_move - solve_differentiably(hvp, gradient_change, free, is_dense)

    return solution(objective, lax.stop_gradient(optimum), lax.stop_gradient(jnp.asarray(bandwidth, optimum.dtype)))


def differentiable_if(converged: Flag, x: Array, settings: PyTree) -> Array:
    """Return `x`, with a derivative of NaN unless `converged`.

    The theorem gives the derivative of the optimum, which says nothing of a run that stopped short.
    Such a run also depends on its `settings`, a pytree of its start and its solver, as an optimum does not.
    """
    traced = [jnp.sum(leaf).astype(x.dtype) for leaf in jax.tree.leaves(settings) if is_traced(leaf)]
    return _nan_derivative_unless(converged, x, sum(traced, jnp.zeros((), x.dtype)))


@jax.custom_jvp
def _nan_derivative_unless(converged: Flag, x: Array, settings: Array) -> Array:
    return x


@_nan_derivative_unless.defjvp
def _tangent_or_nan(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    converged, x, _ = primals
    _, x_tangent, settings_tangent = tangents
    zero_or_nan = jnp.where(converged, 0, jnp.nan).astype(x.dtype)
    return _nan_derivative_unless(*primals), (1 + zero_or_nan) * x_tangent + zero_or_nan * settings_tangent
