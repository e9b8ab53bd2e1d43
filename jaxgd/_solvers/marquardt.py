"""Marquardt's method with no branch, for `vmap` over many small problems.

A step solves (H + damping * D) s = -g on the parameters that no bound holds, where D is the largest diagonal of H so
far. The damping falls after a step that lowers the value, and rises after one that does not (Marquardt, 1963).
`Newton`'s step is safer, but `vmap` would take each of its branches for every problem.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.backend import Array, Scalar, select
from jaxgd._core.protocols import Evaluable, Evaluation, Query
from jaxgd._solvers.base import Diagnostics
from jaxgd._solvers.convergence import relative_gap

FIRST_DAMPING = 1e-2
_FALL = 0.1
_RISE = 10.0
_LEAST_RETRY = 1e-4  # a damping below this would not change a step that has failed
_MOST_UNROLLED = 8  # parameters


class Iterate(NamedTuple):
    """The best point so far, with its quadratic model."""

    x: Array
    evaluation: Evaluation
    peak: Array  # D
    damping: Scalar
    steps: Array

    @property
    def hessian(self) -> Array:
        assert self.evaluation.hessian is not None
        return self.evaluation.hessian

    @property
    def has_derivatives(self) -> Array:
        return jnp.isfinite(self.hessian).all()


class Assessment(NamedTuple):
    """What the undamped model shows of an iterate."""

    optimality: Array  # the relative gap; NaN if the Hessian is not positive definite
    diagnostics: Diagnostics
    inverse: Array  # of the Hessian, on the free parameters
    free: Array


def sweep(matrix: Array) -> tuple[Array, Array]:
    """Return the inverse of a positive definite matrix and its pivots, by Gauss-Jordan elimination.

    It is elementwise, so that under `vmap` no library is called for each tiny matrix.
    """
    size = len(matrix)

    def eliminate(matrix: Array, k: Array | int) -> tuple[Array, Array]:
        is_k = jnp.arange(size) == k
        pivot = matrix[k, k]
        row = jnp.where(is_k, 1, matrix[k]) / pivot
        others = jnp.where(is_k, 0, matrix) - matrix[:, k, None] * row
        return jnp.where(is_k[:, None], row, others), pivot

    if size > _MOST_UNROLLED:
        return lax.scan(eliminate, matrix, np.arange(size))
    pivots = []
    for k in range(size):
        matrix, pivot = eliminate(matrix, k)
        pivots.append(pivot)
    return matrix, jnp.stack(pivots)


def _solve(objective: Evaluable, iterate: Iterate, ridge: Scalar) -> tuple[Array, Array, Array, Array]:
    """Return the step with this ridge, the inverse and the pivots behind it, and the parameters that may move."""
    penalty = objective.traits.penalty
    gradient = penalty.subgradient(iterate.x, iterate.evaluation.gradient)
    free = ~penalty.active(iterate.x) | (gradient != 0)
    identity = jnp.eye(len(gradient))
    inverse, pivots = sweep(jnp.where(free & free[:, None], iterate.hessian + ridge * identity, identity))
    return -(inverse * gradient).sum(1), inverse, pivots, free


def assess(objective: Evaluable, iterate: Iterate) -> Assessment:
    """Return how near the iterate is to a minimum."""
    evaluation = iterate.evaluation
    step, inverse, pivots, free = _solve(objective, iterate, 0.0)
    diagonal = jnp.where(free, jnp.diagonal(iterate.hessian), 1)
    gap = jnp.where((pivots > 0).all(), -(step * evaluation.gradient).sum() / 2, jnp.nan)
    scale = objective.traits.tolerance_scale(iterate.x, evaluation, lambda vector: iterate.hessian @ vector)
    found = Diagnostics(gap, scale, evaluation.rounding, step, diagonal, iterate.peak, pivots)
    return Assessment(relative_gap(gap, step, diagonal, scale), found, inverse, free)


def iterate_from(objective: Evaluable, x: Array, damping: Scalar, limit: Scalar, tol: Scalar) -> Iterate:
    """Take steps from x until the relative gap is within `tol`, or `limit` of them."""

    def evaluate(x: Array) -> Evaluation:
        return objective.evaluate(Query.first(x), True)

    def is_unfinished(iterate: Iterate) -> Array:
        is_usable = jnp.isfinite(iterate.evaluation.value) & iterate.has_derivatives
        return is_usable & (iterate.steps < limit) & ~(assess(objective, iterate).optimality <= tol)

    def advance(iterate: Iterate) -> Iterate:
        is_first = iterate.steps < 0  # it only evaluates the start, so that the objective is compiled once
        step = _solve(objective, iterate, iterate.damping * jnp.where(iterate.peak > 0, iterate.peak, 1))[0]
        x = objective.traits.penalty.project_on_domain(iterate.x + jnp.where(is_first, 0, step))
        found = evaluate(x)
        is_lower = is_first | (found.value <= iterate.evaluation.value + iterate.evaluation.rounding)
        peak = jnp.maximum(iterate.peak, jnp.diagonal(jnp.asarray(found.hessian)))
        best = select(is_lower, (x, found, peak), iterate[:3])
        damping = jnp.where(is_lower, _FALL * iterate.damping, _RISE * jnp.maximum(iterate.damping, _LEAST_RETRY))
        return Iterate(*best, jnp.where(is_first, iterate.damping, damping), iterate.steps + 1)

    def next_step(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        # `vmap` computes a loop's condition twice, and would hang if the two rounded differently. So it is done here.
        iterate = advance(carry[0])
        return iterate, is_unfinished(iterate)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, x))
    first: tuple[Iterate, Array] = (Iterate(x, blank, jnp.zeros_like(x), damping, jnp.int32(-1)), jnp.bool_(True))
    return lax.while_loop(lambda carry: carry[1], next_step, first)[0]
