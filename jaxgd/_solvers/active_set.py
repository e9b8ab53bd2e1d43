"""The exact minimum of a convex quadratic plus L1, group and bound terms, by a primal active-set method.

Each round takes a Newton step on the entries that are not active, projects it on the face, and keeps the
best point along that path. See Nocedal and Wright, Numerical Optimization, sections 16.5 and 16.7.
Many entries can enter or leave in one round. New ones are admitted only once the face is solved,
which rules out zigzags however ill-conditioned the matrix is.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import epsilon
from jaxgd._core.backend import Array, Flag, Scalar, matmul, namespace, while_loop
from jaxgd._core.nonsmooth import Nonsmooth
from jaxgd._solvers.cholesky import Cholesky, cholesky

_LENGTHS = 0.5 ** np.arange(10)  # the multiples of a step that are tried
_TO_THE_EDGE = np.array([1, 1 / 32, 1 / 1024])  # and those of the step to the edge of the face
_OVERSHOOT_ULPS = 16  # so that rounding cannot leave an entry just short of its edge
_VALUE_ROUNDING_SHARE = 0.01  # a smaller gain is not pursued
_MATCHES_MODEL = 1e-6  # a whole step whose gain is this near the expected one has met no edge
_NEGLIGIBLE_GAIN = 1e-10  # of the gain so far
_SPARE_ROUNDS = 100  # beyond two for each entry, one to enter and one to leave
# Damping, for a face with more entries than rank. It rises after a step that was cut below _SHORT_STEP.
_SHORT_STEP = 0.25
_SHORTEST_STEP = 0.01
_RAISE = 10
_LOWER = 4
_LOWER_WHEN_SOLVED = 16
_RAYLEIGH_SHARE = 0.3  # the first damping, as a share of the curvature along the step over its length
_LEAST_DAMPING = 1e-9
_MOST_FULL_STEPS = 16  # after which the method with no search is taken to cycle


class _Round(NamedTuple):
    point: Array
    gradient: Array  # of the quadratic, there
    gain: Scalar  # the decrease so far
    admitted: Array  # the active entries that may be released in this round
    admitted_all: Flag
    damping: Scalar
    number: Array | np.int32
    is_done: Flag
    factor: Cholesky  # of the last face


def solve_by_active_sets(
    x: Array, gradient: Array, scaled: Array, inv_scale: Array, penalty: Nonsmooth, value_rounding: Scalar
) -> tuple[Array, Scalar, Cholesky]:
    """Return the minimum, how much lower it is than x, and the factor of its face.

    `scaled` is the matrix times `inv_scale` on both sides. The decrease is infinite if a factorisation failed.
    """
    xp = namespace(gradient)
    size = ((x / inv_scale) ** 2 + (gradient * inv_scale) ** 2).sum()
    rounding = tolerances.rounding(x) ** 2 * size + _VALUE_ROUNDING_SHARE * value_rounding

    def matvec(vectors: Array) -> Array:
        return matmul(vectors / inv_scale, scaled) / inv_scale

    def improve(last: _Round) -> _Round:
        z = last.point
        subgradient = penalty.subgradient(z, last.gradient)
        active = penalty.active(z)
        released = active & last.admitted & (subgradient != 0)
        free = ~active | released
        subgradient = xp.where(free, subgradient, 0)
        own_hessian = penalty.hessian(z)
        matrix = scaled + own_hessian * inv_scale * inv_scale[:, None] if np.ndim(own_hessian) else scaled
        factor = cholesky(matrix, last.damping, free)
        step = -inv_scale * factor.solve(inv_scale * subgradient)

        # The projected search.
        to_edge = xp.minimum(penalty.max_step(z, step) * (1 + _OVERSHOOT_ULPS * epsilon(x)), 1)
        lengths = xp.concatenate([_LENGTHS.astype(x.dtype), to_edge * _TO_THE_EDGE.astype(x.dtype)])
        points = penalty.move(z, lengths[:, None] * step, subgradient)
        moves = points - z
        changes = (moves * (last.gradient + matvec(moves) / 2)).sum(1) + penalty.difference(z, points)
        lowest = changes.min()
        # Not argmin, which fails in a float64 block under a caller's float32 `jit`.
        best = xp.where(changes == lowest, xp.arange(len(changes)), len(changes) - 1).min()
        improved = lowest < 0
        point = xp.where(improved, points[best], z)
        gain = last.gain - xp.where(improved, lowest, 0)

        # Whether this face is solved, and whether any active entry violates the KKT conditions.
        refused = released & (points[0] == z)
        expected = -(subgradient * step).sum() / 2
        squared_length = ((step / inv_scale) ** 2).sum()
        mismatch = abs(lowest + expected + last.damping * squared_length / 2)
        was_whole_step = (mismatch <= _MATCHES_MODEL * expected) & (best == 0)
        solved = was_whole_step | ~(expected > _NEGLIGIBLE_GAIN * gain + rounding) | (~improved & ~refused.any())
        gradient_after = gradient + matvec(point - x)
        violated = (penalty.active(point) & (penalty.subgradient(point, gradient_after) != 0)).any()
        fruitless = last.admitted_all & ~(gain > last.gain * (1 + _NEGLIGIBLE_GAIN) + rounding)
        has_more = violated & ~fruitless

        if_solved = xp.where(has_more & (last.damping > _LEAST_DAMPING), last.damping / _LOWER_WHEN_SOLVED, 0)
        if_unsolved = _next_damping(last.damping, expected / squared_length, lengths[best], best == 0)
        return _Round(
            point=point,
            gradient=gradient_after,
            gain=gain,
            admitted=solved | (released & ~refused),
            admitted_all=solved,
            damping=xp.where(solved, if_solved, if_unsolved),
            number=last.number + 1,
            is_done=solved & (last.damping == 0) & ~has_more,
            factor=factor,
        )

    zero = x.dtype.type(0)
    every = xp.ones(x.shape, bool)
    start = _Round(x, gradient, zero, every, np.True_, zero, np.int32(0), np.False_, Cholesky(scaled, every))
    found = while_loop(xp, lambda last: ~last.is_done & (last.number < _SPARE_ROUNDS + 2 * len(x)), improve, start)
    return found.point, xp.where(xp.isnan(found.factor.lower).any(), xp.inf, found.gain), found.factor


def _next_damping(damping: Scalar, curvature: Array, length: Array, was_whole: Flag) -> Array:
    """On a face with more entries than rank, an undamped step meets an edge at once and sheds just one."""
    xp = namespace(curvature)
    suggested = xp.minimum(_RAYLEIGH_SHARE * curvature / xp.maximum(length, _SHORTEST_STEP), 1)
    raised = xp.maximum(_RAISE * damping, suggested)
    return xp.where(was_whole, damping / _LOWER, xp.where(length < _SHORT_STEP, raised, damping))


class Faces:
    """A matrix on the host, with the factor of its last face."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self._last: tuple[np.ndarray, Callable[[Array], Array]] | None = None

    def solve(self, free: np.ndarray, vector: Array) -> Array:
        """Solve with the rows and columns that have these indices."""
        if self._last is None or not np.array_equal(self._last[0], free):
            self._last = (free, cholesky(self.matrix.take(free, 0).take(free, 1)).solve)
        return self._last[1](vector)


def solve_by_full_steps(
    x: Array, gradient: Array, scaled: Faces, inv_scale: Array, penalty: Nonsmooth
) -> tuple[Array, Scalar] | None:
    """Solve the same problem with no search, in NumPy. That usually takes a round or two; if it cycles, return None."""
    if np.ndim(penalty.hessian(x)):
        return None
    z = x
    subgradient = penalty.subgradient(x, gradient)
    active = penalty.active(x)
    solved = True
    for _ in range(_MOST_FULL_STEPS):
        free = np.flatnonzero(~active | ((subgradient != 0) & solved))
        step = np.zeros(len(x))
        step[free] = scaled.solve(free, (inv_scale * subgradient)[free])
        step *= -inv_scale
        unprojected = z + step
        z = penalty.move(z, step, subgradient)
        change = (z - x) / inv_scale @ scaled.matrix / inv_scale
        if not (z - x) @ change >= 0:  # the model is not convex, so this may be a saddle
            return None
        gradient_after = gradient + change
        subgradient = penalty.subgradient(z, gradient_after)
        active = penalty.active(z)
        solved = bool((z == unprojected).all())
        if solved and not subgradient[active].any():
            gain = -((z - x) @ (gradient + gradient_after)) / 2 - penalty.difference(x, z)
            return z, max(float(gain), 0.0)
    return None
