"""The minimum of a quadratic model plus the penalty, within a trust region."""

from typing import NamedTuple

import numpy as np

from jaxgd._core.arrays import epsilon, probe_vector
from jaxgd._core.backend import Array, cond, matmul, namespace, plus_diagonal, select, update_if, while_loop
from jaxgd._core.nonsmooth import Penalty
from jaxgd._solvers.active_set import minimise_on_faces
from jaxgd._solvers.cholesky import Factor, cholesky, rounding_floor


class Proposal(NamedTuple):
    target: Array  # the minimum of the model within about the radius
    damping: Array  # what it took to stay there; 0 if the radius did not bind
    gap: Array  # the decrease that the model promises with no radius
    full_step: Array  # and the step to that
    pivots: Array  # about the curvature that each parameter does not share with the others
    escape: Array  # a direction of negative curvature, of unit length in `metric`; else zero


class Region(NamedTuple):
    """The steps s with sum(metric * s**2) <= radius**2."""

    metric: Array
    radius: Array

    def length(self, step: Array) -> Array:
        xp = namespace(step)
        return xp.sqrt(xp.sum(self.metric * step**2))


class _Damping(NamedTuple):
    """The search for the damping whose step just fills the region."""

    found: Proposal
    factor: Factor
    low: Array
    high: Array
    turn: Array  # negative once done


def propose(
    x: Array, gradient: Array, hessian: Array, metric: Array, region: Region, penalty: Penalty, noise: Array
) -> Proposal:
    """`metric` is about the Hessian's diagonal. The Hessian is made positive definite if need be."""
    xp = namespace(gradient)
    inv_scale, zero = 1 / xp.sqrt(metric), x.dtype.type(0)
    floor = rounding_floor(x)
    scaled = plus_diagonal(hessian * inv_scale * inv_scale[:, None], floor)
    factor = cholesky(scaled)
    definite = xp.isfinite(factor.lower[-1, -1])
    pivots = factor.lower.diagonal() ** 2
    if not penalty:  # pivots miss a dependence in which the last column has a small part; an inverse does not
        inverse, solved = factor.solve(xp.array([probe_vector(len(x)).astype(x.dtype), inv_scale * gradient]))
        pivots = xp.minimum(pivots, 1 / xp.abs(inverse))
    pivots = xp.where(definite, pivots * metric, 0)

    def in_general() -> Proposal:
        def flipped(usual: tuple[Array, Factor, Array]) -> tuple[Array, Factor, Array]:
            held = penalty.pinned(x) & (penalty.slope(x, gradient) == 0) & (gradient != 0)
            matrix, escape = _convexify(usual[0], held, floor)
            return matrix, cholesky(matrix), escape

        convex, convex_factor, escape = update_if(~definite, flipped, (scaled, factor, xp.zeros(x.shape, x.dtype)))
        blank = Proposal(x, zero, zero, x, pivots, inv_scale * escape)
        return _within_region(blank, gradient, convex, convex_factor, metric, region, penalty, noise)

    if penalty:
        return in_general()
    # The usual case, which passes no matrix through a loop: each pass is a copy.
    step = -inv_scale * solved
    plain = Proposal(x + step, zero, -xp.sum(gradient * step) / 2, step, pivots, xp.zeros(x.shape, x.dtype))
    return cond(region.length(step) <= 1.2 * region.radius, lambda: plain, in_general)


def _within_region(
    blank: Proposal,
    gradient: Array,
    convex: Array,
    factor: Factor,
    metric: Array,
    region: Region,
    penalty: Penalty,
    noise: Array,
) -> Proposal:
    """`blank` filled in, from its target as the current point. `convex` is scaled by `metric`."""
    xp = namespace(gradient)
    x, inv_scale = blank.target, 1 / xp.sqrt(metric)
    stiffness = region.metric / metric

    def solve(trial: _Damping) -> _Damping:
        found, factor = trial.found, trial.factor
        if penalty:
            matrix = plus_diagonal(convex, found.damping * stiffness)
            target, gain, factor = minimise_on_faces(x, gradient, matrix, inv_scale, penalty, noise)
            step = target - x
        else:
            step = -inv_scale * factor.solve(inv_scale * gradient)
            target, gain = x + step, -xp.sum(gradient * step) / 2
        gain, full_step = select(trial.turn == 0, (gain, step), (found.gap, found.full_step))
        found, length = found._replace(target=target, gap=gain, full_step=full_step), region.length(step)
        long, short = length > 1.2 * region.radius, (length < 0.5 * region.radius) & (trial.turn > 0)
        low, high = select(long, (found.damping, trial.high), (trial.low, found.damping))

        def adjust() -> _Damping:
            # Newton's method on 1 / length, which is nearly linear in the damping within a face.
            shrinkage = xp.sum(factor.half_solve(stiffness * step / inv_scale / length) ** 2)
            guess = found.damping + (length / region.radius - 1) / shrinkage
            damping = xp.where((guess > low) & (guess < high), guess, xp.sqrt(xp.maximum(low, high / 100) * high))
            following = trial.factor if penalty else cholesky(convex, damping * stiffness)
            return _Damping(found._replace(damping=damping), following, low, high, trial.turn + 1)

        return cond(
            (long | short) & (trial.turn < 8), adjust, lambda: _Damping(found, trial.factor, low, high, np.int32(-1))
        )

    ample = Region(1 / region.metric, 0).length(penalty.slope(x, gradient)) / region.radius
    start = _Damping(blank, factor, blank.damping, ample, np.int32(0))
    return while_loop(xp, lambda trial: trial.turn >= 0, solve, start).found


def _convexify(matrix: Array, held: Array, floor: float) -> tuple[Array, Array]:
    """Flip the negative eigenvalues. Parameters that the penalty holds still take no part."""
    xp = namespace(matrix)
    identity = xp.eye(len(matrix), dtype=matrix.dtype)
    matrix = xp.where(held | held[:, None], identity, matrix)
    values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(matrix), matrix, 0))
    largest = xp.abs(values).max()
    flipped = xp.maximum(xp.abs(values), 4 * floor * xp.maximum(largest, 1))
    saddle = values[0] < -(epsilon(matrix) ** 0.5) * largest
    return matmul(vectors * flipped, vectors.T), xp.where(saddle, vectors[:, 0], 0)
