"""A first look at a few rows: how to centre and scale, where to start, what the loss is like.

The survey only chooses routes and starting points. No answer's accuracy rests on it.
"""

from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.arrays import Array
from jaxgd.design.blocks import Block, Frame, power_of_two
from jaxgd.design.rows import Data
from jaxgd.design.storage import is_sparse
from jaxgd.objective.linear import LinearModel
from jaxgd.objective.rowwise import RowLoss, kink_width

ROWS = 128


class Traits(NamedTuple):
    level: Array  # the best constant eta among a few guesses
    curvature: Array  # the mean size of a row's, there
    flat: Array  # almost no row has curvature there
    lost: Array  # many rows lie where the loss bends down or has levelled off
    inert: Array  # the loss has a value but no slope, wherever it was tried
    convex: Array  # as far as was seen
    shift_free: Array  # adding a constant to all outputs changes nothing


def sample(data: Data) -> Data:
    """Rows that count, spread over the data, as float64."""
    weights = data.weights
    if weights is None or weights.all():
        chosen = (_positions() * data.X.shape[0]).astype(int)
    else:
        live = np.flatnonzero(weights)
        chosen = live[(_positions() * len(live)).astype(int)]

    def pick(array: Array) -> np.ndarray:
        return np.asarray(array[chosen].toarray() if is_sparse(array) else array[chosen], np.float64)

    y = tuple(map(pick, data.y)) if isinstance(data.y, tuple) else pick(data.y)
    return Data(pick(data.X), y, None, None if data.offset is None else pick(data.offset))


@cache
def _positions() -> np.ndarray:
    """One in each of ROWS equal stretches, placed irregularly so that periodic data cannot hide."""
    return (np.arange(ROWS) + np.arange(ROWS) ** 2 * (5**0.5 - 1) / 2 % 1) / ROWS


def survey(rows: Data, loss: RowLoss, extras: Array, intercept: bool) -> tuple[Frame, Traits]:
    packed, width = np.asarray(_packed_survey(rows, loss, extras, intercept)), rows.X.shape[1]
    return Frame(packed[:width], packed[width : 2 * width]), Traits(*packed[2 * width :].tolist())


@partial(jax.jit, static_argnums=3)
def _packed_survey(rows: Data, loss: RowLoss, extras: Array, intercept: bool) -> Array:
    frame, traits = survey_traced(rows, loss, extras, intercept)
    return jnp.concatenate([frame.centre, frame.unit, jnp.stack(traits).astype(frame.unit.dtype)])


def survey_traced(rows: Data, loss: RowLoss, extras: Array, intercept: bool) -> tuple[Frame, Traits]:
    X = rows.X
    # A median of three makes a constant column exactly zero. Wild values must not set the centre
    # or the scale, or the other rows would lose their digits.
    a, b, c = X[ROWS // 6], X[ROWS // 2], X[-ROWS // 6]
    typical = jnp.clip(a, jnp.minimum(b, c), jnp.maximum(b, c)) * intercept
    distance = jnp.abs(X - typical)
    tame = jnp.where(distance <= 8 * distance.mean(0), X - typical, 0)
    centre = typical + tame.mean(0) * intercept
    spread = jnp.abs(tame).max(0) / 2
    for fallback in (distance.max(0), jnp.abs(centre)):
        spread = jnp.where(spread > 0, spread, fallback)
    unit = 1 / power_of_two(jnp.where(spread > 0, spread, 1))
    return Frame(centre, unit), _traits(rows, loss, extras, intercept)


def _traits(rows: Data, loss: RowLoss, extras: Array, intercept: bool) -> Traits:
    outputs, y = loss.outputs or 1, jax.tree.map(jnp.transpose, rows.y)
    offset = jnp.zeros((1, ROWS), rows.X.dtype) if rows.offset is None else jnp.atleast_2d(rows.offset.T)
    target = jnp.atleast_2d(jax.tree.leaves(y)[0])[0]
    target = jnp.where(jnp.isfinite(target), target, 0)
    left = target - offset[0]
    middle = jnp.where((left[:, None] <= left).sum(0) > ROWS // 2, left, jnp.inf).min()
    mean, spread = target.mean(), jnp.abs(left - middle).mean()
    # Guesses for the identity, log and logit links. The nudge keeps the first off any row's kink.
    linked = jnp.log(jnp.stack([jnp.abs(mean), mean / (1 - mean)])) - offset[0].mean()
    levels = jnp.concatenate([jnp.array([0, 1, middle + spread / 7919]), linked]).astype(target.dtype)
    probes = jnp.append(levels, middle + 20 * spread * jnp.array([-1, 1]))[:, None, None] + offset
    probes = jnp.concatenate([probes, jnp.broadcast_to(target, (1, *offset.shape))])
    eta = jnp.broadcast_to(probes, (len(probes), outputs, ROWS))
    direction = np.cos(np.arange(outputs) ** 2.0).astype(target.dtype)[:, None]

    def terms_at(eta: Array) -> tuple[Array, Array]:
        local = jnp.concatenate([eta, jnp.broadcast_to(extras[:, None], (len(extras), ROWS))])
        terms = loss.terms(local, y, curvature=False)
        return terms.value, terms.slope[:outputs]

    (value, slope), (_, turn) = jax.jvp(jax.vmap(terms_at), (eta,), (jnp.broadcast_to(direction, eta.shape),))
    curvature = (turn * direction).sum(1) / np.sum(direction**2)
    scores = jnp.where(jnp.isfinite(value), value, jnp.inf)[: len(levels)].sum(1)
    best = jnp.where(scores <= scores.min() + 1e-12 * jnp.abs(scores.min()), jnp.arange(len(levels)), len(levels)).min()
    best = best % len(levels) * intercept

    # A convex loss lies above each of its tangents.
    rise = (slope[:, None] * (eta - eta[:, None])).sum(2)
    excess = value[:, None] + rise - value
    below = (
        excess > 1e-6 * (jnp.abs(value[:, None]) + jnp.abs(rise) + jnp.abs(value)) + 1e-6 * jnp.abs(value[best]).mean()
    )
    typical = jnp.abs(curvature[best]).mean()
    bends_down = curvature < -1e-6 * (typical + jnp.abs(slope[best]).mean() / spread)  # beyond rounding
    total, size = jnp.abs(slope[best].sum(0)).sum(), jnp.abs(slope[best]).sum()
    return Traits(
        level=levels[best],
        curvature=jnp.where(typical > 0, typical, 1),
        flat=(curvature[best] > 0).mean() < 0.05,
        lost=(bends_down[best] | (below[best].any(0) & (curvature[best] == 0))).mean() > 0.1,
        inert=(slope == 0).all() & (curvature == 0).all() & (value != 0).any() & jnp.isfinite(value).all(),
        convex=~(below.any() | bends_down.any()),
        shift_free=(total <= 1e-6 * size) & (size > 0) & (outputs > 1),
    )


@jax.jit
def smoothing_width(model: LinearModel, rows: Data, x: Array, fallback: Array) -> Array:
    y, offset = jax.tree.map(jnp.transpose, (rows.y, rows.offset))
    local = model.local(x, Block(model.frame.apply(rows.X, 0), y, None, offset))
    return kink_width(model.loss, local, y, fallback)
