"""The exact minimum of a convex quadratic plus L1, group and bound terms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.arrays import Array, epsilon, matmul
from jaxgd.penalties import Penalty
from jaxgd.solvers.cholesky import cholesky, solve_factored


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


def minimise_on_faces(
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
        factor = cholesky(jnp.where(free & free[:, None], face, identity))
        step = -unit * solve_factored(factor, unit * slope)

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
        damping = jnp.where(best == 0, search.damping / 4, jnp.where(tried[best] < 0.25, raised, search.damping))
        damping = jnp.where(
            solved, jnp.where(waiting & ~stale & (search.damping > 1e-9), search.damping / 16, 0), damping
        )
        return _Search(
            point, gain, solved | (entering & ~refused), solved, damping, search.rounds + 1, done, factor, free
        )

    zero = jnp.zeros((), x.dtype)
    start = _Search(
        x, zero, jnp.ones(x.shape, bool), np.True_, zero, np.int32(0), np.False_, identity, jnp.ones(x.shape, bool)
    )
    found = lax.while_loop(lambda search: ~search.done & (search.rounds < 100 + 2 * len(x)), improve, start)
    return found.point, found.gain, found.factor, found.free
