"""The usual small fit in one compiled call: full Newton steps on a convex loss, with nothing else to handle.

On small data, the general route spends its time on Python between steps. This one gives an answer
only after fast convergence to a well-conditioned minimum, and leaves every other case to that one.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.arrays import bucket, irregular
from jaxgd.descent import Outcome, Settings
from jaxgd.design.blocks import Dense
from jaxgd.design.compiled_rows import is_small
from jaxgd.design.storage import aligned_zeros, is_sparse, padded
from jaxgd.driver import RECORDED_PARAMS
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.problem import Solution
from jaxgd.fitting.second_order import COLLAPSED
from jaxgd.objective.rowwise import RowLoss
from jaxgd.result import Status
from jaxgd.solvers.cholesky import Factor, cholesky
from jaxgd.xp import Array

MOST_STEPS = 12


def applies(spec: Spec, settings: Settings) -> bool:
    layout, plain = spec.layout, spec.l1 is None and spec.bounds is None and spec.init is None and spec.rows is None
    return (
        plain
        and (settings.solver, settings.max_steps, bool(settings.progress)) == (None, None, False)
        and (layout.outputs, layout.extras) == (1, 0)
        and layout.size <= min(RECORDED_PARAMS, spec.count - 1)
        and is_small(spec.data.X.shape)
    )


def attempt(spec: Spec, level: float, tol: float) -> Solution | None:
    """`level` is a guess at a typical eta."""
    (X, *others), layout, count = spec.data, spec.layout, spec.count
    X, first = X.toarray() if is_sparse(X) else np.asarray(X), int(layout.intercept)
    size, weights = bucket(count, 256, per_doubling=4), spec.data.weights
    live = slice(None) if weights is None else np.flatnonzero(weights)
    # The median of three rows makes a constant column exactly zero, and no one wild value can set it.
    three = np.arange(count)[live]
    centre = np.sort(X[three[[len(three) // 6, len(three) // 2, -1 - len(three) // 6]]], axis=0)[1] * float(first)
    centre = centre.astype(np.float64)
    columns = aligned_zeros((layout.size, size), np.float64)
    columns[:first, :count] = 1
    with np.errstate(invalid="ignore", over="ignore"):
        np.subtract(X.T, centre[:, None], out=columns[first:, :count])
    if weights is not None and len(three) < count:
        columns[:, :count][:, weights == 0] = 0
    others[1] = np.ones(count) if weights is None else weights
    y, weights, offset = jax.tree.map(lambda array: padded(array, size).array, others)
    numbers = np.zeros((3, layout.size))
    numbers[0, :first], numbers[1, first:], numbers[2] = level, 0 if spec.l2 is None else spec.l2, tol

    records = np.asarray(_newton(spec.loss, columns, y, weights, offset, numbers, first))
    records = records[: int(records[-1, 0])].copy()
    if not len(records):
        return None
    records[:, 2 : 2 + first] -= records[:, 2 + first :] @ centre[:, None]
    return Solution(Outcome(records[-1, 2:].copy(), float(records[-1, 0]), Status.CONVERGED, records, None))


class _Run(NamedTuple):
    x: Array
    count: Array
    records: Array  # value, relative gap and parameters
    gaps: Array  # the last two
    peak: Array  # the largest that the Hessian's diagonal has been
    factor: Array
    going: Array


@partial(jax.jit, static_argnums=6)
def _newton(loss: RowLoss, columns: Array, y: Any, weights: Array, offset: Any, numbers: Array, first: int) -> Array:
    """A record per step, and in the last row their number, or zero for a failure."""
    (start, ridge, tol), design, shares = numbers, Dense(columns, 1), weights / weights.sum()
    tol, size = tol[0], len(start)

    def step(run: _Run) -> _Run:
        x, eta = run.x, design.times(run.x[:, None])
        terms = loss.terms(eta if offset is None else eta + offset, y, curvature=True)
        by_row = jnp.stack([terms.value, terms.slope[0] ** 2, terms.curvature[0, 0], terms.slope[0]])  # type: ignore
        by_row = jnp.where(weights > 0, shares * by_row, 0)
        value, spread, bend, _ = by_row @ jnp.ones(len(weights))
        gradient = design.weighted_sum(by_row[3:])[0] + ridge * x
        hessian = design.gram(by_row[2:3])[0] + jnp.diag(ridge)
        factor = cholesky(hessian)
        move = factor.solve(gradient)
        gap, value = gradient @ move / 2, value + ridge @ x**2 / 2
        explained = jnp.sum((x[first:] @ factor.lower[first:, first:]) ** 2) / 2
        optimality = gap / jnp.minimum(explained, spread / bend)
        done = optimality <= tol  # the last step is short and all but exact, so it is taken unseen
        record = jnp.concatenate([jnp.stack([value - done * gap, optimality]), x - done * move])
        falling = (run.count == 0) | (value <= run.records[run.count - 1, 0] + 1e-14 * jnp.abs(value))
        going = ~done & falling & (gap >= 0) & (run.count < MOST_STEPS)
        records = lax.dynamic_update_index_in_dim(run.records, record, run.count, 0)
        gaps, peak = jnp.stack([run.gaps[1], gap]), jnp.maximum(run.peak, hessian.diagonal())
        return _Run(x - move, run.count + 1, records, gaps, peak, factor.lower, going)

    blank = np.zeros((MOST_STEPS + 2, 2 + size))
    run = _Run(start, np.int32(0), blank, np.zeros(2), np.zeros(size), np.eye(size), np.True_)
    run = lax.while_loop(lambda run: run.going, step, run)
    # Pivots miss a dependence in which the last column has a small part; an inverse does not.
    root = jnp.sqrt(run.peak)
    inverse = Factor(run.factor).solve(irregular(size) * root) * root
    sound = jnp.all((run.factor.diagonal() ** 2 > COLLAPSED * run.peak) & (jnp.abs(inverse) < 1 / COLLAPSED))
    sound &= (run.records[run.count - 1, 1] <= tol) & (run.gaps[1] < 0.01 * run.gaps[0])
    return run.records.at[-1, 0].set(run.count * sound)
