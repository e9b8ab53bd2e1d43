"""The usual small fit in one compiled call: full Newton steps on a convex loss, with nothing else to handle.

On small data, the general route spends its time on Python between steps. This one gives an answer
only after fast convergence to a well-conditioned minimum, and leaves every other case to that one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.arrays import bucket
from jaxgd.compiling import jit
from jaxgd.descent import Outcome, Settings
from jaxgd.design.blocks import Dense
from jaxgd.design.compiled_rows import SMALL_CELLS
from jaxgd.design.storage import aligned_zeros, is_sparse, padded
from jaxgd.driver import RECORDED_PARAMS
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.problem import Solution
from jaxgd.fitting.second_order import COLLAPSED
from jaxgd.objective.rowwise import RowLoss
from jaxgd.result import Status
from jaxgd.xp import Array

MOST_STEPS = 12
MOST_CELLS = 400_000  # beyond, a sample's head start saves more than Python costs


def applies(spec: Spec, settings: Settings) -> bool:
    layout, plain = spec.layout, spec.l1 is None and spec.bounds is None and spec.init is None and spec.rows is None
    return (
        plain
        and (settings.solver, settings.max_steps, bool(settings.progress)) == (None, None, False)
        and (layout.outputs, layout.extras) == (1, 0)
        and layout.size <= min(RECORDED_PARAMS, spec.count - 1)
        and spec.count * max(layout.width, 6) <= max(SMALL_CELLS, min(MOST_CELLS, 1e7 / layout.size))
    )


def attempt(spec: Spec, level: float, tol: float) -> Solution | None:
    """`level` is a guess at a typical eta."""
    size, first = spec.layout.size, int(spec.layout.intercept)
    with np.errstate(all="ignore"):
        centre, *arrays = _laid_out(spec)
        padded_size = len(arrays[0]) - 1
        start, ridge = np.zeros(padded_size), np.ones(padded_size)  # a ridge holds the padding at zero
        start[:first], ridge[:first], ridge[first:size] = level, 0, 0 if spec.l2 is None else spec.l2
        run = _newton(spec.loss, *arrays, start, ridge, np.float64(tol))
        steps, swept = np.asarray(run.steps)[: int(np.asarray(run.count))], np.asarray(run.swept)
        points, (values, gaps, dispersions), hessians = steps[:, -1], steps[:, -2, :3].T, steps[:, :size, :size]

        # How much of each parameter's greatest curvature is still its own; and what the columns explain.
        owned = -1 / swept.diagonal()[:size] / hessians.diagonal(0, 1, 2).max(axis=0)
        coef, hessian = points[-1, first:size], hessians[-1]
        turn = hessian[:, first:] @ coef
        explained = (coef @ turn[first:] - first * turn[0] ** 2 / hessian[0, 0]) / 2
        # The last step is short, so it is taken unseen. It leaves about the square of the gap.
        gap, dispersion = gaps[-1], dispersions[-1]
        fast = len(steps) > 1 and 0 <= gap <= min(tol * dispersion, 0.01 * gaps[-2])
        if not (fast and owned.min() > COLLAPSED and 1e3 * gap**2 / dispersion <= tol * explained):
            return None
    records = np.column_stack([values, gaps / min(explained, dispersion), points[:, :size]])
    records[-1, 0] -= gap
    records[-1, 2:] -= swept[-1, :size]
    records[:, 2 : 2 + first] -= records[:, 2 + first :] @ centre[:, None]
    return Solution(Outcome(records[-1, 2:].copy(), float(records[-1, 0]), Status.CONVERGED, records, None))


def _laid_out(spec: Spec) -> tuple:
    """The centre; the centred columns as rows, padded, and a row of ones; y; weights that sum to 1; and the offset."""
    (X, y, weights, offset), count, first = spec.data, spec.count, int(spec.layout.intercept)
    X, rows = X.toarray() if is_sparse(X) else np.asarray(X), bucket(count, 256, per_doubling=4)
    live: Any = range(count) if weights is None else np.flatnonzero(weights)
    # The median of three rows makes a constant column exactly zero, and no one wild value can set it.
    three = X[[live[len(live) // 6], live[len(live) // 2], live[-1 - len(live) // 6]]].astype(np.float64)
    centre = np.sort(three, axis=0)[1] * first
    columns = aligned_zeros((-(-(spec.layout.size + 1) // 4) * 4, rows), np.float64)
    columns[:first], columns[-1] = 1, 1
    np.subtract(X.T, centre[:, None], out=columns[first : spec.layout.size, :count])
    if len(live) < count:
        columns[:, :count][:, weights == 0] = 0
    shares = np.full(count, 1 / count) if weights is None else weights / weights.sum(dtype=float)
    return centre, columns, *jax.tree.map(lambda array: padded(array, rows).array, (y, shares, offset))


class _Run(NamedTuple):
    x: Array
    value: Array
    count: Array
    steps: Array  # for each, as rows: the Hessian; the value, gap and dispersion; and the point
    swept: Array
    going: Array


@jit
def _newton(
    loss: RowLoss, columns: Array, y: Any, shares: Array, offset: Any, start: Array, ridge: Array, tol: Array
) -> _Run:
    """Compiling is most of a first call and costs by the operation, so one product takes every sum."""
    size, design = len(start), Dense(columns, 1)

    def step(run: _Run) -> _Run:
        x, eta = run.x, design.times(jnp.append(run.x, 0)[:, None])
        terms = loss.terms(eta if offset is None else eta + offset, y, curvature=True)
        by_row = jnp.stack([terms.curvature[0, 0], terms.slope[0], terms.value, terms.slope[0] ** 2])  # type: ignore
        by_row = lax.optimization_barrier(jnp.where(shares > 0, shares * by_row, 0))
        sums = design.weighted_sum(jnp.concatenate([columns * by_row[0], by_row[1:]]))
        (bend, _, value, spread), gradient = sums[size:, size], sums[size + 1, :size] + ridge * x
        hessian = sums[:size, :size] + ridge * np.eye(size)
        swept = _swept(jnp.block([[hessian, gradient[:, None]], [gradient, 0]]))
        gap, value, dispersion = -swept[size, size] / 2, value + jnp.sum(ridge * x**2) / 2, spread / bend
        rows = (hessian, jnp.stack([value, gap, dispersion])[None], x[None])
        record = jnp.concatenate([jnp.pad(part, ((0, 0), (0, size + 1 - part.shape[1]))) for part in rows])
        going = (gap > tol * dispersion) & (value <= run.value + 1e-14 * jnp.abs(value)) & (run.count < MOST_STEPS)
        steps = lax.dynamic_update_index_in_dim(run.steps, record, run.count, 0)
        return _Run(x - swept[size, :size], value, run.count + 1, steps, swept, going)

    blank = jnp.zeros((MOST_STEPS + 1, size + 2, size + 1))
    return lax.while_loop(
        lambda run: run.going, step, _Run(start, np.float64(np.inf), np.uint32(0), blank, np.eye(size + 1), np.True_)
    )


def _swept(matrix: Array) -> Array:
    """[[H, g], [g, 0]] becomes [[-H^-1, s], [s, -g s]] with s = H^-1 g. LAPACK takes 0.1 s just to load."""
    places = np.arange(len(matrix), dtype=np.uint32)

    def pivot_on(place: Array, matrix: Array) -> Array:
        here, row = places == place, lax.dynamic_index_in_dim(matrix, place, keepdims=False)
        pivot, row = lax.dynamic_index_in_dim(row, place), jnp.where(here, -1, row)
        return jnp.where(here | here[:, None], 0, matrix) - row[:, None] * row / pivot

    return lax.fori_loop(np.uint32(0), np.uint32(len(matrix) - 1), pivot_on, matrix)
