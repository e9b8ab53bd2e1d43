"""A first look at a few rows: how to centre and scale, where to start, what the loss is like.

The survey only chooses routes and starting points. No answer's accuracy rests on it.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.compiling import jit
from jaxgd.design.blocks import Block, Data
from jaxgd.design.frame import Frame, power_of_two
from jaxgd.design.storage import is_sparse
from jaxgd.design.thin import dense_columns
from jaxgd.objective.linear import LinearModel
from jaxgd.objective.rowwise import RowLoss, kink_width
from jaxgd.xp import Array, like, namespace

ROWS = 128


class Traits(NamedTuple):
    level: Array  # the best constant eta among a few guesses
    curvature: Array  # the mean size of a row's, there
    flat: Array  # almost no row has curvature there
    lost: Array  # many rows lie where the loss bends down or has levelled off
    inert: Array  # the loss has a value but no slope, wherever it was tried
    convex: Array  # as far as was seen
    shift_free: Array  # adding a constant to all outputs changes nothing


def sample(data: Data, every_column: bool = False) -> Data:
    """Rows that count, spread over the data, as float64. Of a sparse X, the dense columns unless asked."""
    weights = data.weights
    if weights is None or weights.all():
        chosen = (_positions() * data.X.shape[0]).astype(int)
    else:
        live = np.flatnonzero(weights)
        chosen = live[(_positions() * len(live)).astype(int)]

    X, y, _, offset = data.take(chosen)
    if is_sparse(X):
        X = (X if every_column else X[:, dense_columns(data.X)]).toarray()
    return jax.tree.map(lambda array: np.asarray(array, np.float64), Data(X, y, None, offset))


@cache
def _positions() -> np.ndarray:
    """One in each of ROWS equal stretches, placed irregularly so that periodic data cannot hide."""
    return (np.arange(ROWS) + np.arange(ROWS) ** 2 * (5**0.5 - 1) / 2 % 1) / ROWS


def survey(rows: Data, loss: RowLoss, extras: Array, intercept: bool) -> tuple[Frame, Traits]:
    xp = namespace(rows.X)
    X = rows.X
    # A median of three makes a constant column exactly zero. Wild values must not set the centre
    # or the scale, or the other rows would lose their digits.
    a, b, c = X[ROWS // 6], X[ROWS // 2], X[-ROWS // 6]
    typical = xp.minimum(xp.maximum(a, xp.minimum(b, c)), xp.maximum(b, c)) * intercept
    distance = xp.abs(X - typical)
    tame = xp.where(distance <= 8 * distance.mean(0), X - typical, 0)
    centre = typical + tame.mean(0) * intercept
    spread = xp.abs(tame).max(0) / 2
    for fallback in (distance.max(0), xp.abs(centre)):
        spread = xp.where(spread > 0, spread, fallback)
    unit = 1 / power_of_two(xp.where(spread > 0, spread, 1))
    return Frame(centre, unit), _traits(rows, loss, extras, intercept)


def _traits(rows: Data, loss: RowLoss, extras: Array, intercept: bool) -> Traits:
    xp = namespace(rows.X)
    outputs, y = loss.outputs or 1, jax.tree.map(lambda array: array.T, rows.y)
    offset = xp.zeros((1, ROWS), rows.X.dtype) if rows.offset is None else xp.atleast_2d(rows.offset.T)
    target = xp.atleast_2d(jax.tree.leaves(y)[0])[0]
    target = xp.where(xp.isfinite(target), target, 0)
    left = target - offset[0]
    middle = xp.sort(left)[ROWS // 2]
    mean, spread = target.mean(), xp.abs(left - middle).mean()
    # Guesses for the identity, log and logit links. The nudge keeps the first off any row's kink.
    linked = xp.log(xp.stack([xp.abs(mean), mean / (1 - mean)])) - offset[0].mean()
    levels = xp.concatenate([xp.array([0, 1, middle + spread / 7919]), linked]).astype(target.dtype)
    probes = xp.append(levels, middle + 20 * spread * xp.array([-1, 1]))[:, None, None] + offset
    probes = xp.concatenate([probes, xp.broadcast_to(target, (1, *offset.shape))])
    eta = xp.broadcast_to(probes, (len(probes), outputs, ROWS))
    direction = np.cos(np.arange(outputs) ** 2.0).astype(target.dtype)[:, None]

    value, slope, turn = (like(eta, part) for part in _probe(loss, eta, y, extras, direction))
    curvature = (turn * direction).sum(1) / np.sum(direction**2)
    scores = xp.where(xp.isfinite(value), value, xp.inf)[: len(levels)].sum(1)
    best = xp.where(scores <= scores.min() + 1e-12 * xp.abs(scores.min()), xp.arange(len(levels)), len(levels)).min()
    best = best % len(levels) * intercept

    # A convex loss lies above each of its tangents.
    rise = slope[:, None] * (eta - eta[:, None])
    rise, margin = rise[:, :, 0] if outputs == 1 else rise.sum(2), 1e-6 * xp.abs(value)
    below = rise - 1e-6 * xp.abs(rise) + (value - margin)[:, None] > value + margin + margin[best].mean()
    typical = xp.abs(curvature[best]).mean()
    bends_down = curvature < -1e-6 * (typical + xp.abs(slope[best]).mean() / spread)  # beyond rounding
    total, size = xp.abs(slope[best].sum(0)).sum(), xp.abs(slope[best]).sum()
    return Traits(
        level=levels[best],
        curvature=xp.where(typical > 0, typical, 1),
        flat=(curvature[best] > 0).mean() < 0.05,
        lost=(bends_down[best] | (below[best].any(0) & (curvature[best] == 0))).mean() > 0.1,
        inert=(slope == 0).all() & (curvature == 0).all() & (value != 0).any() & xp.isfinite(value).all(),
        convex=~(below.any() | bends_down.any()),
        shift_free=(total <= 1e-6 * size) & (size > 0) & (outputs > 1),
    )


@partial(jit, inline=True)
def _probe(loss: RowLoss, etas: Array, y: Any, extras: Array, direction: Array) -> tuple[Array, Array, Array]:
    """At each eta: every row's value, its slope, and the change in that along `direction`."""

    def terms_at(eta: Array) -> tuple[Array, Array]:
        local = jnp.concatenate([eta, jnp.broadcast_to(extras[:, None], (len(extras), ROWS))])
        terms = loss.terms(local, y, curvature=False)
        return terms.value, terms.slope[: len(eta)]

    (value, slope), (_, turn) = jax.jvp(jax.vmap(terms_at), (etas,), (jnp.broadcast_to(direction, etas.shape),))
    return value, slope, turn


def smoothing_width(model: LinearModel, rows: Data, x: Array, fallback: Array) -> Array:
    """`rows` are a sample with all the columns."""
    y, offset = jax.tree.map(lambda array: array.T, (rows.y, rows.offset))
    local = model.local(x, Block(model.frame.apply(rows.X, 0), y, None, offset))
    return kink_width(model.loss, local, y, fallback)
