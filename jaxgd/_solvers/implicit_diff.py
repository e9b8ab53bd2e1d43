"""Solving inside a user's `jit`, `vmap` or `grad`: no Python between steps, and the status as data."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg

from jaxgd._core.arrays import epsilon
from jaxgd._core.backend import Array, matmul
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.nonsmooth import Bounds
from jaxgd._core.protocols import Objective, Query
from jaxgd._core.result import Status
from jaxgd._solvers.base import Solver, State, Task
from jaxgd._solvers.loop import NEVER, drive_traced
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.run import Settings

MESSAGE = "Run inside a JAX transformation; see `status`."


class Found(NamedTuple):
    params: Array
    status: Array
    steps: Array
    state: State


def solve(
    objective: Objective, solver: Solver, start: Array, settings: Settings, dense: bool, wanted: Array = True
) -> Found:
    """No derivative flows through this; `with_derivatives` adds them. Unless `wanted`, it takes no step."""
    objective, start, solver = frozen((objective, start, solver))
    tol = max(settings.tol, epsilon(start) ** 1.5)  # float32 cannot resolve the default
    limit = jnp.where(wanted, settings.budget(solver), -1)
    state = solver.init(start)
    if solver.uses_hessian:
        state = drive_traced(solver, objective, state, limit, NEVER if settings.to_the_end else tol)
        optimal = state.optimality <= tol
        last_step = optimal & (state.query.count <= limit) & (solver.last_step_is_safe and not settings.to_the_end)
        params = jnp.where(last_step, state.query.params, state.params)
    else:

        def another_round(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
            state = drive_traced(solver, objective, carry[0], limit, NEVER if settings.to_the_end else carry[1])
            optimal = _is_optimal(objective, state, tol, dense)
            return state, state.optimality * jnp.where(state.query.count > 1, 0.1, tol**0.5), optimal

        def unfinished(carry: tuple[State, Array, Array]) -> Array:
            state, threshold, optimal = carry
            return ~optimal & (state.status == Status.RUNNING) & (state.query.count <= limit) & (threshold > 0)

        state, _, optimal = lax.while_loop(
            unfinished, another_round, (state, jnp.full((), jnp.inf, start.dtype), False)
        )
        params = state.params
    status = jnp.where(state.status == Status.RUNNING, Status.MAX_STEPS, state.status)
    status = jnp.where(optimal & (state.status <= Status.STALLED), Status.CONVERGED, status)
    return Found(params, status.astype(np.int32), jnp.maximum(state.query.count - 1, 0), state)


def frozen(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def _is_optimal(objective: Objective, state: State, tol: float, dense: bool) -> Array:
    x, stuck = state.params, state.status == Status.STALLED
    evaluation = objective.evaluate(Query.first(x), dense)
    if dense:
        newton = Newton().step(Newton().init(x), evaluation, Task(objective.goal, tol))
        gauges = newton.memory.gauges
        return (newton.optimality <= tol) | (stuck & (gauges.gap <= gauges.noise) & (gauges.bent == 0))
    slope = objective.goal.penalty.slope(x, evaluation.gradient)
    free = objective.goal.penalty.free(x, slope)
    gap = 10 * matmul(slope, cg(lambda v: free * objective.curve(x, free * v), slope, maxiter=40)[0]) / 2
    room = objective.goal.room(x, evaluation, lambda v: objective.curve(x, v))
    return (gap >= 0) & (gap <= jnp.maximum(tol * room, stuck * evaluation.noise))


def with_derivatives(objective: Objective, optimum: Array, dense: bool, width: Array = 0.0) -> Array:
    """`optimum`, differentiable in everything that `objective` holds, by the implicit function theorem.

    The gradient stays zero for the free parameters, and the pinned ones stay on their kink or bound.
    """

    @jax.custom_jvp
    def solution(objective: Objective, x: Array, width: Array) -> Array:
        return x

    @solution.defjvp
    def tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        objective, _, width = primals
        x = solution(*primals)  # so that higher derivatives follow it too
        free = ~objective.goal.penalty.pinned(x)
        pinned_move = jax.jvp(lambda objective: _anchor(objective, x), (objective,), tangents[:1])[1]

        def stationarity(objective: Objective, x: Array) -> Array:
            gradient = objective.evaluate(Query.first(x, width), False).gradient
            return free * (gradient + objective.goal.penalty.gradient(x))

        push = jax.jvp(stationarity, (objective, x), (tangents[0], pinned_move))[1]
        curve = jax.linearize(lambda x: stationarity(objective, x), x)[1]
        if not dense:
            solve = partial(cg, tol=epsilon(x) ** 0.75)
            move = lax.custom_linear_solve(
                lambda v: curve(free * v) + ~free * v, push, lambda *system: solve(*system)[0], symmetric=True
            )
            return x, pinned_move - move
        matrix = jax.vmap(curve)(jnp.diag(free.astype(x.dtype)))
        diagonal = lax.stop_gradient(jnp.abs(jnp.diag(matrix)))
        inv_scale = lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
        matrix = matrix * inv_scale * inv_scale[:, None] + jnp.diag(jnp.where(diagonal > 0, epsilon(x), 1))
        return x, pinned_move - inv_scale * jnp.linalg.solve(matrix.T, inv_scale * push)

    return solution(objective, lax.stop_gradient(optimum), lax.stop_gradient(jnp.asarray(width, optimum.dtype)))


def differentiable_if(converged: Array, x: Array, settings: Any) -> Array:
    """Return `x`, with a derivative of NaN unless `converged`.

    The implicit function theorem gives the derivative of the optimum, which says nothing of a run that stopped short.
    Such a run also depends on its `settings`, a pytree of its start and its solver, as an optimum does not.
    """
    traced = [jnp.sum(leaf).astype(x.dtype) for leaf in jax.tree.leaves(settings) if is_traced(leaf)]
    return _nan_derivative_unless(converged, x, sum(traced, jnp.zeros((), x.dtype)))


@jax.custom_jvp
def _nan_derivative_unless(converged: Array, x: Array, settings: Array) -> Array:
    return x


@_nan_derivative_unless.defjvp
def _tangent_or_nan(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    converged, x, _ = primals
    _, x_tangent, settings_tangent = tangents
    zero_or_nan = jnp.where(converged, 0, jnp.nan).astype(x.dtype)
    return _nan_derivative_unless(*primals), (1 + zero_or_nan) * x_tangent + zero_or_nan * settings_tangent


def _anchor(objective: Objective, x: Array) -> Array:
    """The bound that each parameter sits on; zero for the others."""
    for term in objective.goal.penalty.terms:
        if isinstance(term, Bounds):
            return jnp.where(x <= term.lower, term.lower, jnp.where(x >= term.upper, term.upper, 0))
    return jnp.zeros_like(x)
