"""The trust-region subproblem: the minimum of a quadratic model plus the penalty, within a radius.

The solution is that of the unconstrained model with H + damping * D^2 in place of H. The damping (the
Levenberg-Marquardt parameter) is found by Moré and Sorensen's iteration; see Nocedal and Wright,
Numerical Optimization, section 4.3. An indefinite H first has its negative eigenvalues flipped (section 3.4).
"""

from typing import NamedTuple

import numpy as np

from jaxgd._core.arrays import epsilon, probe_vector
from jaxgd._core.backend import (
    Array,
    Flag,
    Scalar,
    cond,
    matmul,
    namespace,
    plus_diagonal,
    select,
    update_if,
    while_loop,
)
from jaxgd._core.nonsmooth import Nonsmooth
from jaxgd._solvers.active_set import solve_by_active_sets
from jaxgd._solvers.cholesky import Cholesky, cholesky, rounding_floor
from jaxgd._solvers.quadratic_program import solve_quadratic_program

# A step of this share of the radius is near enough. The radius is a guess, and each try costs a factorisation.
_SHORTEST = 0.5
_LONGEST = 1.2
_MOST_TRIES = 8
_BRACKET = 100  # the widest ratio of dampings to bisect, while the lower end is still zero
_FLOOR_MARGIN = 4  # keeps a rebuilt matrix positive definite in spite of its own rounding
_ACROSS_CONSTRAINTS = 100  # times the curvature of the parameters
_DONE = np.int32(-1)


class Proposal(NamedTuple):
    """A solution of the subproblem."""

    target: Array  # the minimum of the model within about the radius
    damping: Scalar  # what it took to stay there; 0 if the radius did not bind
    gap: Scalar  # the decrease that the model predicts with no radius
    full_step: Array  # and the step to that
    pivots: Array
    negative_curvature: Array  # a direction of it, of unit length in the metric; else zero


class Region(NamedTuple):
    """The steps s with sum(metric * s**2) <= radius**2."""

    metric: Array
    radius: Scalar

    def length(self, step: Array) -> Array:
        return namespace(step).sqrt((self.metric * step**2).sum())

    def is_exceeded_by(self, length: Array) -> Flag:
        return length > _LONGEST * self.radius


class _Model(NamedTuple):
    """A quadratic model, with its matrix scaled to about a unit diagonal."""

    x: Array
    gradient: Array
    scaled_hessian: Array
    factor: Cholesky  # of that
    metric: Array  # the diagonal that it was scaled by


class _DampingSearch(NamedTuple):
    proposal: Proposal
    factor: Cholesky  # at the proposal's damping
    too_low: Scalar
    too_high: Scalar
    tries: Array | np.int32  # _DONE once it has ended


def solve_subproblem(
    x: Array, gradient: Array, hessian: Array, metric: Array, region: Region, penalty: Nonsmooth, rounding: Scalar
) -> Proposal:
    """Return the step to take. `metric` is about the Hessian's diagonal, and `rounding` is that of the value."""
    xp = namespace(gradient)
    inv_scale = 1 / xp.sqrt(metric)
    zero = x.dtype.type(0)
    no_direction = xp.zeros(x.shape, x.dtype)
    scaled = plus_diagonal(hessian * inv_scale * inv_scale[:, None], rounding_floor(x))
    factor = cholesky(scaled)
    is_definite = xp.isfinite(factor.lower[-1, -1])
    pivots = factor.lower.diagonal() ** 2
    if not penalty:  # pivots miss a dependence in which the last column has a small part; an inverse does not
        probed, solved = factor.solve(xp.array([probe_vector(len(x)).astype(x.dtype), inv_scale * gradient]))
        pivots = xp.minimum(pivots, 1 / abs(probed))
    pivots = xp.where(is_definite, pivots * metric, 0)

    def flipped(indefinite: tuple[Array, Cholesky, Array]) -> tuple[Array, Cholesky, Array]:
        is_held = penalty.active(x) & (penalty.subgradient(x, gradient) == 0) & (gradient != 0)
        matrix = indefinite[0]
        if (polyhedron := penalty.polyhedron) is not None:  # curvature across a constraint that binds is no way down
            stiffness = polyhedron.stiffness(polyhedron.active(x), metric)
            matrix = matrix + _ACROSS_CONSTRAINTS * stiffness * inv_scale * inv_scale[:, None]
        matrix, direction = _flip_eigenvalues(matrix, is_held, rounding_floor(x))
        return matrix, cholesky(matrix), direction

    def in_general() -> Proposal:
        convex, convex_factor, direction = update_if(~is_definite, flipped, (scaled, factor, no_direction))
        blank = Proposal(x, zero, zero, x, pivots, inv_scale * direction)
        return _within_region(blank, _Model(x, gradient, convex, convex_factor, metric), region, penalty, rounding)

    if penalty:
        return in_general()
    # The usual case, which passes no matrix through a loop: each pass is a copy.
    step = -inv_scale * solved
    plain = Proposal(x + step, zero, -(gradient * step).sum() / 2, step, pivots, no_direction)
    return cond(region.length(step) <= _LONGEST * region.radius, lambda: plain, in_general)


def _within_region(blank: Proposal, model: _Model, region: Region, penalty: Nonsmooth, rounding: Scalar) -> Proposal:
    """Return `blank` filled in with the step whose damping just fills the region."""
    xp = namespace(model.gradient)
    x = model.x
    inv_scale = 1 / xp.sqrt(model.metric)
    damped_diagonal = region.metric / model.metric

    def try_damping(search: _DampingSearch) -> _DampingSearch:
        damping = search.proposal.damping
        factor = search.factor
        if penalty:
            matrix = plus_diagonal(model.scaled_hessian, damping * damped_diagonal)
            target, decrease, factor = _with_penalty(x, model.gradient, matrix, inv_scale, penalty, rounding)
            step = target - x
        else:
            step = -inv_scale * factor.solve(inv_scale * model.gradient)
            target = x + step
            decrease = -(model.gradient * step).sum() / 2
        undamped = (search.proposal.gap, search.proposal.full_step)
        gap, full_step = select(search.tries == 0, (decrease, step), undamped)
        proposal = search.proposal._replace(target=target, gap=gap, full_step=full_step)
        length = region.length(step)
        is_long = region.is_exceeded_by(length)
        is_short = (length < _SHORTEST * region.radius) & (search.tries > 0)
        low, high = select(is_long, (damping, search.too_high), (search.too_low, damping))

        def adjusted() -> _DampingSearch:
            # Newton's method on 1 / length, which is nearly linear in the damping within a face.
            derivative = (factor.half_solve(damped_diagonal * step / inv_scale / length) ** 2).sum()
            guess = damping + (length / region.radius - 1) / derivative
            midpoint = xp.sqrt(xp.maximum(low, high / _BRACKET) * high)
            chosen = xp.where((guess > low) & (guess < high), guess, midpoint)
            following = search.factor if penalty else cholesky(model.scaled_hessian, chosen * damped_diagonal)
            return _DampingSearch(proposal._replace(damping=chosen), following, low, high, search.tries + 1)

        try_again = (is_long | is_short) & (search.tries < _MOST_TRIES)
        return cond(try_again, adjusted, lambda: _DampingSearch(proposal, search.factor, low, high, _DONE))

    # A damping of |g / D| / radius keeps the step within the region whatever H is.
    ample = Region(1 / region.metric, 0).length(penalty.subgradient(x, model.gradient)) / region.radius
    start = _DampingSearch(blank, model.factor, blank.damping, ample, np.int32(0))
    return while_loop(xp, lambda search: search.tries != _DONE, try_damping, start).proposal


def _with_penalty(
    x: Array, gradient: Array, scaled: Array, inv_scale: Array, penalty: Nonsmooth, rounding: Scalar
) -> tuple[Array, Scalar, Cholesky]:
    if penalty.polyhedron is None:
        return solve_by_active_sets(x, gradient, scaled, inv_scale, penalty, rounding)
    found = solve_quadratic_program(x, gradient, scaled, inv_scale, penalty)
    return found.target, found.decrease, found.factor


def _flip_eigenvalues(matrix: Array, is_held: Array, floor: float) -> tuple[Array, Array]:
    """Return the matrix with positive eigenvalues, and the eigenvector of the least if that was clearly negative.

    Parameters that the penalty holds still take no part.
    """
    xp = namespace(matrix)
    matrix = xp.where(is_held | is_held[:, None], xp.eye(len(matrix), dtype=matrix.dtype), matrix)
    values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(matrix), matrix, 0))
    largest = abs(values).max()
    flipped = xp.maximum(abs(values), _FLOOR_MARGIN * floor * xp.maximum(largest, 1))
    is_saddle = values[0] < -(epsilon(matrix) ** 0.5) * largest
    return matmul(vectors * flipped, vectors.T), xp.where(is_saddle, vectors[:, 0], 0)
