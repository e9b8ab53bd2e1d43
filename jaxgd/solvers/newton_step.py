"""The minimum of a quadratic model plus the penalty."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.arrays import Array, epsilon, matmul, select
from jaxgd.penalties import Penalty


class Proposal(NamedTuple):
    target: Array  # the minimum of the model within about the radius
    damping: Array  # what it took to stay there; 0 if the radius did not bind
    gap: Array  # the decrease that the model promises with no radius
    full_step: Array  # and the step to that
    pivots: Array  # the curvature left to each parameter after those before it
    escape: Array  # a direction of negative curvature, of unit length in `metric`; else zero


class Region(NamedTuple):
    """The steps s with sum(metric * s**2) <= radius**2."""

    metric: Array
    radius: Array

    def length(self, step: Array) -> Array:
        return jnp.sqrt(jnp.sum(self.metric * step**2))


def propose(
    x: Array, gradient: Array, hessian: Array, metric: Array, region: Region, penalty: Penalty
) -> Proposal:
    """`metric` is about the Hessian's diagonal. The Hessian is made positive definite if need be."""
    unit = lax.rsqrt(metric)
    identity = jnp.eye(len(x), dtype=x.dtype)
    floor = epsilon(x) * (8 + len(x))  # the rounding in a singular matrix
    scaled = hessian * unit * unit[:, None] + floor * identity
    factor = _cholesky(scaled)
    definite = jnp.isfinite(factor[-1, -1])
    pivots = jnp.where(definite, jnp.diag(factor) ** 2 * metric, 0)

    def flipped() -> tuple[Array, Array, Array]:
        held = penalty.pinned(x) & (penalty.slope(x, gradient) == 0) & (gradient != 0)
        matrix, escape = _convexify(scaled, held, floor)
        return matrix, _cholesky(matrix), escape

    convex, factor, escape = lax.cond(definite, lambda: (scaled, factor, jnp.zeros_like(x)), flipped)
    stiffness = region.metric / metric

    def solve(carry: tuple[Proposal, Array, Array]) -> tuple[Proposal, Array, Array]:
        found, factor, turn = carry
        if penalty:
            matrix = convex + jnp.diag(found.damping * stiffness)
            target, gain, factor, free = _minimise_on_faces(
                x, gradient, matrix / unit / unit[:, None], unit, penalty
            )
            step = target - x
        else:
            step, free = -unit * _solve(factor, unit * gradient), True
            target, gain = x + step, -jnp.sum(gradient * step) / 2
        gain, full_step = select(turn == 0, (gain, step), (found.gap, found.full_step))
        found, length = found._replace(target=target, gap=gain, full_step=full_step), region.length(step)

        def damp() -> tuple[Proposal, Array, Array]:
            # Newton's method on 1 / length, which is nearly linear in the damping (Hebden, Moré).
            shrinkage = jnp.sum(_half_solve(factor, free * stiffness * step / unit / length) ** 2)
            raised = found.damping + (length / region.radius - 1) / shrinkage
            damping = jnp.where(jnp.isfinite(raised), raised, 10 * found.damping + floor)
            following = factor if penalty else _cholesky(convex + jnp.diag(damping * stiffness))
            return found._replace(damping=damping), following, turn + 1

        return lax.cond(
            (length > 1.2 * region.radius) & (turn < 8), damp, lambda: (found, factor, np.int32(-1))
        )

    zero = jnp.zeros((), x.dtype)
    start = Proposal(x, zero, zero, x, pivots, unit * escape), factor, np.int32(0)
    return lax.while_loop(lambda carry: carry[2] >= 0, solve, start)[0]


def _cholesky(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _half_solve(factor: Array, vector: Array, transposed: bool = False) -> Array:
    return lax.linalg.triangular_solve(
        factor, vector[:, None], left_side=True, lower=True, transpose_a=transposed
    )[:, 0]


def _solve(factor: Array, vector: Array) -> Array:
    return _half_solve(factor, _half_solve(factor, vector), transposed=True)


def _convexify(matrix: Array, held: Array, floor: float) -> tuple[Array, Array]:
    """Flip the negative eigenvalues. Parameters that the penalty holds still take no part."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    matrix = jnp.where(held | held[:, None], identity, matrix)
    vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False)
    largest = jnp.abs(values).max()
    flipped = jnp.maximum(jnp.abs(values), 4 * floor * jnp.maximum(largest, 1))
    saddle = values[0] < -(epsilon(matrix) ** 0.5) * largest
    return matmul(vectors * flipped, vectors.T), jnp.where(saddle, vectors[:, 0], 0)


class _Search(NamedTuple):
    point: Array
    gain: Array
    admitted: Array  # the pinned entries that may leave their kink or bound in this round
    complete: Array  # all were admitted
    damping: Array
    rounds: Array
    done: Array
    factor: Array  # of the last face
    free: Array


def _minimise_on_faces(
    x: Array, gradient: Array, matrix: Array, unit: Array, penalty: Penalty
) -> tuple[Array, Array, Array, Array]:
    """An active-set method: a Newton step within a face, cut back to the best point on its path.

    Many entries can enter or leave in one round. New ones are admitted only once the face is
    solved, which rules out zigzags however ill-conditioned the matrix is.
    """
    identity = jnp.eye(len(x), dtype=x.dtype)
    lengths = (0.5 ** np.arange(10)).astype(x.dtype)
    rounding = (4 * epsilon(x)) ** 2 * jnp.sum((x / unit) ** 2 + (gradient * unit) ** 2)

    def improve(search: _Search) -> _Search:
        z = search.point
        smooth = gradient + matmul(matrix, z - x)
        slope, pinned = penalty.slope(z, smooth), penalty.pinned(z)
        entering = pinned & search.admitted & (slope != 0)
        free = ~pinned | entering
        slope = jnp.where(free, slope, 0)
        face = (matrix + penalty.hessian(z)) * unit * unit[:, None] + search.damping * identity
        factor = _cholesky(jnp.where(free & free[:, None], face, identity))
        step = -unit * _solve(factor, unit * slope)

        to_edge = jnp.minimum(penalty.reach(z, step) * (1 + 16 * epsilon(x)), 1)
        tried = jnp.concatenate([lengths, jnp.stack([to_edge, to_edge / 32, to_edge / 1024])])
        points = jax.vmap(lambda length: penalty.move(z, length * step, slope))(tried)
        moves = points - z
        costs = jnp.sum(moves * (smooth + matmul(moves, matrix) / 2), axis=1)
        costs += jax.vmap(lambda point: penalty.change(z, point))(points)
        lowest = costs.min()
        best = jnp.min(jnp.where(costs == lowest, jnp.arange(len(costs)), len(costs) - 1))
        point = jnp.where(lowest < 0, points[best], z)
        gain = search.gain - jnp.where(lowest < 0, lowest, 0)

        refused = entering & (points[0] == z)
        expected, squared = -jnp.sum(slope * step) / 2, jnp.sum((step / unit) ** 2)
        exact = (jnp.abs(lowest + expected + search.damping * squared / 2) <= 1e-6 * expected) & (best == 0)
        solved = exact | ~(expected > 1e-10 * gain + rounding) | (~(lowest < 0) & ~refused.any())
        after = penalty.slope(point, gradient + matmul(matrix, point - x))
        waiting = (penalty.pinned(point) & (after != 0)).any()
        stale = search.complete & ~(gain > search.gain * (1 + 1e-10) + rounding)
        done = solved & (search.damping == 0) & (~waiting | stale)

        # On a face with more entries than rank, an undamped step meets an edge at once and sheds just one.
        raised = jnp.maximum(
            10 * search.damping, jnp.minimum(0.3 * expected / squared / jnp.maximum(tried[best], 0.01), 1)
        )
        damping = jnp.where(
            best == 0, search.damping / 4, jnp.where(tried[best] < 0.25, raised, search.damping)
        )
        damping = jnp.where(
            solved, jnp.where(waiting & ~stale & (search.damping > 1e-9), search.damping / 16, 0), damping
        )
        return _Search(
            point,
            gain,
            solved | (entering & ~refused),
            solved,
            damping,
            search.rounds + 1,
            done,
            factor,
            free,
        )

    zero = jnp.zeros((), x.dtype)
    start = _Search(
        x,
        zero,
        jnp.ones(x.shape, bool),
        np.True_,
        zero,
        np.int32(0),
        np.False_,
        identity,
        jnp.ones(x.shape, bool),
    )
    found = lax.while_loop(lambda search: ~search.done & (search.rounds < 100 + 2 * len(x)), improve, start)
    return found.point, found.gain, found.factor, found.free
