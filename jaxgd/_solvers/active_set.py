"""The exact minimum of a convex quadratic plus L1, group and bound terms."""

from typing import NamedTuple

import numpy as np

from jaxgd._core.arrays import epsilon
from jaxgd._core.backend import Array, matmul, namespace, while_loop
from jaxgd._core.nonsmooth import Penalty
from jaxgd._solvers.cholesky import Factor, cholesky, solver


class _Search(NamedTuple):
    point: Array
    gradient: Array  # of the quadratic, there
    gain: Array
    admitted: Array  # the pinned entries that may leave their kink or bound in this round
    complete: Array  # all were admitted
    damping: Array
    rounds: Array
    done: Array
    factor: Factor  # of the last face


def minimise_on_faces(
    x: Array, gradient: Array, scaled: Array, inv_scale: Array, penalty: Penalty, noise: Array
) -> tuple[Array, Array, Factor]:
    """An active-set method: a Newton step within a face, cut back to the best point on its path.

    Many entries can enter or leave in one round. New ones are admitted only once the face is
    solved, which rules out zigzags however ill-conditioned the matrix is. `scaled` is the
    matrix times `unit` on both sides. A gain well below `noise`, the rounding in the value, is not pursued.
    """
    xp = namespace(gradient)
    lengths = (0.5 ** np.arange(10)).astype(x.dtype)
    rounding = (4 * epsilon(x)) ** 2 * xp.sum((x / inv_scale) ** 2 + (gradient * inv_scale) ** 2) + 0.01 * noise

    def times(vectors: Array) -> Array:
        return matmul(vectors / inv_scale, scaled) / inv_scale

    def improve(search: _Search) -> _Search:
        z, smooth = search.point, search.gradient
        slope, pinned = penalty.slope(z, smooth), penalty.pinned(z)
        entering = pinned & search.admitted & (slope != 0)
        free = ~pinned | entering
        slope = xp.where(free, slope, 0)
        bend = penalty.hessian(z)
        factor = cholesky(
            scaled + bend * inv_scale * inv_scale[:, None] if np.ndim(bend) else scaled, search.damping, free
        )
        step = -inv_scale * factor.solve(inv_scale * slope)

        to_edge = xp.minimum(penalty.reach(z, step) * (1 + 16 * epsilon(x)), 1)
        tried = xp.concatenate([lengths, xp.array([to_edge, to_edge / 32, to_edge / 1024])])
        points = penalty.move(z, tried[:, None] * step, slope)
        moves = points - z
        costs = xp.sum(moves * (smooth + times(moves) / 2), axis=1) + penalty.change(z, points)
        lowest = costs.min()
        best = xp.min(xp.where(costs == lowest, xp.arange(len(costs)), len(costs) - 1))
        point = xp.where(lowest < 0, points[best], z)
        gain = search.gain - xp.where(lowest < 0, lowest, 0)

        refused = entering & (points[0] == z)
        expected, squared = -xp.sum(slope * step) / 2, xp.sum((step / inv_scale) ** 2)
        exact = (xp.abs(lowest + expected + search.damping * squared / 2) <= 1e-6 * expected) & (best == 0)
        solved = exact | ~(expected > 1e-10 * gain + rounding) | (~(lowest < 0) & ~refused.any())
        after = gradient + times(point - x)
        waiting = (penalty.pinned(point) & (penalty.slope(point, after) != 0)).any()
        stale = search.complete & ~(gain > search.gain * (1 + 1e-10) + rounding)
        done = solved & (search.damping == 0) & (~waiting | stale)

        # On a face with more entries than rank, an undamped step meets an edge at once and sheds just one.
        raised = xp.maximum(
            10 * search.damping, xp.minimum(0.3 * expected / squared / xp.maximum(tried[best], 0.01), 1)
        )
        damping = xp.where(best == 0, search.damping / 4, xp.where(tried[best] < 0.25, raised, search.damping))
        damping = xp.where(
            solved, xp.where(waiting & ~stale & (search.damping > 1e-9), search.damping / 16, 0), damping
        )
        return _Search(
            point, after, gain, solved | (entering & ~refused), solved, damping, search.rounds + 1, done, factor
        )

    zero, every = x.dtype.type(0), xp.ones(x.shape, bool)
    start = _Search(x, gradient, zero, every, np.True_, zero, np.int32(0), np.False_, Factor(scaled, every))
    found = while_loop(xp, lambda search: ~search.done & (search.rounds < 100 + 2 * len(x)), improve, start)
    return found.point, xp.where(xp.isnan(found.factor.lower).any(), xp.inf, found.gain), found.factor


def by_whole_steps(
    x: np.ndarray, gradient: np.ndarray, scaled: np.ndarray, inv_scale: np.ndarray, penalty: Penalty
) -> tuple[np.ndarray, float] | None:
    """The same with no search, in NumPy. That usually finds the face in a round or two, but may cycle; then None."""
    if np.ndim(penalty.hessian(x)):
        return None
    z, slope, pinned, solved = x, penalty.slope(x, gradient), penalty.pinned(x), True
    for _ in range(16):
        free, step = (~pinned | (slope != 0) & solved).nonzero()[0], np.zeros(len(x))
        step[free] = solver(scaled.take(free, 0).take(free, 1))((inv_scale * slope)[free])
        step *= -inv_scale
        ahead, z = z + step, penalty.move(z, step, slope)
        smooth = gradient + (z - x) / inv_scale @ scaled / inv_scale
        slope, pinned = penalty.slope(z, smooth), penalty.pinned(z)
        if (solved := (z == ahead).all()) and not slope[pinned].any():
            return z, max(-((z - x) @ (gradient + smooth)) / 2 - penalty.change(x, z), 0.0)
    return None
