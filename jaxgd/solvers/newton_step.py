"""The minimum of a quadratic model plus the penalty."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.arrays import Array, epsilon, matmul
from jaxgd.penalties import Penalty


class Proposal(NamedTuple):
    target: Array  # the minimum of the damped model
    gap: Array  # the decrease that the undamped model promises
    full_step: Array  # to the minimum of the undamped model
    pivots: Array  # the curvature left to each parameter after those before it
    escape: Array  # a direction of negative curvature, of unit length in the metric; else zero


def propose(
    x: Array, gradient: Array, hessian: Array, metric: Array, damping: Array, penalty: Penalty
) -> Proposal:
    """The model's matrix is hessian + damping * diag(metric), made positive definite if need be."""
    unit = lax.rsqrt(metric)
    identity = jnp.eye(len(x), dtype=x.dtype)
    floor = epsilon(x) * (8 + len(x))  # the rounding in a singular matrix
    scaled = hessian * unit * unit[:, None] + floor * identity
    factor = _cholesky(scaled)
    definite = jnp.isfinite(factor[-1, -1])
    pivots = jnp.where(definite, jnp.diag(factor) ** 2 * metric, 0)
    slope = penalty.slope(x, gradient)

    def plain() -> Proposal:
        step = -unit * _solve(factor, unit * gradient)
        return Proposal(x + step, -jnp.sum(gradient * step) / 2, step, pivots, jnp.zeros_like(x))

    def general() -> Proposal:
        convex, escape = lax.cond(
            definite,
            lambda: (scaled, jnp.zeros_like(x)),
            lambda: _convexify(scaled, penalty.pinned(x) & (slope == 0), floor),
        )

        def solve(turn: Array, found: Proposal) -> Proposal:
            matrix = convex + turn * damping * identity
            if penalty:
                target, gain = _minimise_on_faces(x, gradient, matrix / unit / unit[:, None], unit, penalty)
                step = target - x
            else:
                step = -unit * _solve(_cholesky(matrix), unit * gradient)
                target, gain = x + step, -jnp.sum(gradient * step) / 2
            gain, step = jnp.where(turn, found.gap, gain), jnp.where(turn, found.full_step, step)
            return found._replace(target=target, gap=gain, full_step=step)

        blank = Proposal(x, jnp.zeros((), x.dtype), x, pivots, unit * escape)
        return lax.fori_loop(0, 1 + (damping > 0), solve, blank)

    return general() if penalty else lax.cond(definite & (damping == 0), plain, general)


def _cholesky(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _solve(factor: Array, vector: Array) -> Array:
    half = lax.linalg.triangular_solve(factor, vector[:, None], left_side=True, lower=True)
    return lax.linalg.triangular_solve(factor, half, left_side=True, lower=True, transpose_a=True)[:, 0]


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


def _minimise_on_faces(
    x: Array, gradient: Array, matrix: Array, unit: Array, penalty: Penalty
) -> tuple[Array, Array]:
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
        step = -unit * _solve(_cholesky(jnp.where(free & free[:, None], face, identity)), unit * slope)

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
        return _Search(point, gain, solved | (entering & ~refused), solved, damping, search.rounds + 1, done)

    zero = jnp.zeros((), x.dtype)
    start = _Search(x, zero, jnp.ones(x.shape, bool), np.True_, zero, np.int32(0), np.False_)
    found = lax.while_loop(lambda search: ~search.done & (search.rounds < 100 + 2 * len(x)), improve, start)
    return found.point, found.gain
