"""A first look at a few rows: how to centre and scale, where to start, what the loss is like.

The survey only chooses routes and starting points. No answer's accuracy rests on it.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array, cond, like, namespace
from jaxgd._core.jit import jit
from jaxgd._design.blocks import Block, Data
from jaxgd._design.matrix import entry_sizes
from jaxgd._design.scaling import Scaling, power_of_two
from jaxgd._design.storage import densified, is_sparse
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.pointwise import RowLoss, kink_width
from jaxgd._solvers.convergence import NEWTON_LIMIT
from jaxgd.losses import MEANS

ROWS = 128
# The eta whose mean is a given one.
_LINKS = {
    None: lambda mean: mean,
    MEANS["exp"]: lambda mean: namespace(mean).log(abs(mean)),
    MEANS["sigmoid"]: lambda mean: namespace(mean).log(mean / (1 - mean)),
}


class LossProperties(NamedTuple):
    """The defaults are those of a smooth, convex loss of one output."""

    level: Array = 0.0  # the best constant eta among a few guesses
    curvature: Array = 1.0  # the mean size of a row's, there
    flat: Array = False  # almost no row has curvature there
    shift_free: Array = False  # adding a constant to all outputs changes nothing
    convex: Array = np.True_  # as far as was seen
    lost: Array = False  # many rows lie where the loss bends down or has levelled off
    inert: Array = False  # the loss has a value but no slope, wherever it was tried


def sample(data: Data, columns: np.ndarray | None = None) -> Data:
    """Rows that count, spread over the data, as float64. Of a sparse X, `columns` alone if given."""
    weights = data.weights
    if weights is None or weights.all():
        chosen = (_positions() * data.X.shape[0]).astype(int)
    else:
        live = np.flatnonzero(weights)
        chosen = live[(_positions() * len(live)).astype(int)]

    def picked(array: Any) -> np.ndarray:
        array = array[chosen]
        if is_sparse(array):
            array = (array if columns is None else array[:, columns]).toarray()
        return np.asarray(array, np.float64)

    return jax.tree.map(picked, Data(data.X, data.y, None, data.offset))


@cache
def _positions() -> np.ndarray:
    """One in each of ROWS equal stretches, placed irregularly so that periodic data cannot hide."""
    return (np.arange(ROWS) + np.arange(ROWS) ** 2 * (5**0.5 - 1) / 2 % 1) / ROWS


def scaling_of(X: Array, intercept: bool) -> Scaling:
    xp = namespace(X)
    # A median of three makes a constant column exactly zero. Wild values must not set the centre
    # or the scale, or the other rows would lose their digits.
    a, b, c = X[ROWS // 6], X[ROWS // 2], X[-ROWS // 6]
    typical = xp.minimum(xp.maximum(a, xp.minimum(b, c)), xp.maximum(b, c)) * intercept
    distance = abs(away := X - typical)
    tame = xp.where(distance <= xp.sum(distance, 0) * (8 / ROWS), away, 0)
    centre = typical + xp.sum(tame, 0) * (intercept / ROWS)
    spread = xp.abs(tame).max(0) / 2
    for fallback in (distance.max(0), xp.abs(centre)):
        spread = xp.where(spread > 0, spread, fallback)
    inv_scale = 1 / power_of_two(xp.where(spread > 0, spread, 1))
    return Scaling(centre, inv_scale)


def sparse_scaling(scaling: Scaling, X: Any, places: np.ndarray) -> Scaling:
    """From that of the dense columns alone. The others stay uncentred, and so exactly zero where they are."""
    whole = Scaling.identity(X.shape[1])
    if X.shape[1] <= NEWTON_LIMIT:  # a wider problem is standardised anyway
        sizes = entry_sizes(X)
        whole.inv_scale[:] = 1 / power_of_two(np.where((sizes > 0) & (sizes < np.inf), sizes, 1))
    whole.centre[places], whole.inv_scale[places] = scaling.centre, scaling.inv_scale
    return whole


def median_centring(spec: Spec) -> Scaling:
    """Centred by three rows and not scaled, which is enough for well-conditioned columns."""
    X, weights = spec.data.X, spec.data.weights
    live: Any = range(spec.n_samples) if weights is None else np.flatnonzero(weights)
    three = X[np.array([live[len(live) // 6], live[len(live) // 2], live[-1 - len(live) // 6]])]
    three = np.sort(densified(three), axis=0)
    return Scaling(np.multiply(three[1], spec.layout.intercept, dtype=float), np.ones(X.shape[1]))


def declared_properties(spec: Spec) -> LossProperties | None:
    """With no survey, for a loss that says enough about itself."""
    (_, y, weights, offset), layout = spec.data, spec.layout
    if not (spec.convex and spec.loss.smooth and layout.n_outputs == 1):
        return None
    linked = spec.is_quadratic() if spec.mean is None else spec.mean in _LINKS
    if not (linked and layout.intercept) or isinstance(y, tuple):
        return LossProperties()
    y, offset = (part if weights is None or part is None else part[weights > 0] for part in (y, offset))
    level = _LINKS[spec.mean](np.add.reduce(y, None, float) / y.size)
    return LossProperties(level if offset is None else level - offset.mean())


def loss_properties(rows: Data, spec: Spec) -> LossProperties:
    xp, outputs = namespace(rows.X), spec.layout.n_outputs
    y = tuple(part.T for part in rows.y) if isinstance(rows.y, tuple) else rows.y.T
    offset = xp.zeros((1, ROWS), rows.X.dtype) if rows.offset is None else rows.offset.T.reshape(-1, ROWS)
    target = (y[0] if isinstance(y, tuple) else y).reshape(-1, ROWS)[0]
    target = xp.where(xp.isfinite(target), target, 0)
    left = target - offset[0]
    middle = xp.sort(left)[ROWS // 2]
    mean, spread, shift = xp.sum(xp.array([target, abs(left - middle), offset[0]]), 1) / ROWS
    # Guesses for the identity, log and logit links. The nudge keeps the first off any row's kink.
    levels = [0, 1, middle + spread / 7919, *(link(mean) - shift for kind, link in _LINKS.items() if kind)]
    probes = xp.array([*levels, middle - 20 * spread, middle + 20 * spread], target.dtype)
    eta = xp.concatenate([probes[:, None, None] + offset, target + 0 * offset[None]])
    eta = eta if eta.shape[1] == outputs else eta.repeat(outputs, 1)

    found = _probe(spec.loss, eta, y, xp.asarray(spec.extras, target.dtype))
    value, slope, curvature = (like(eta, part) for part in found)
    scores = xp.sum(value[: len(levels)], 1)
    scores = xp.where(xp.isfinite(scores), scores, xp.inf)
    least = scores.min()
    best = xp.where(scores <= least + 1e-12 * abs(least), xp.arange(len(levels)), len(levels)).min()
    best = best % len(levels) * spec.layout.intercept
    typical, pull = xp.sum(abs(curvature[best])) / ROWS, xp.sum(abs(slope[best]))
    properties = LossProperties(
        level=probes[best],
        curvature=xp.where(typical > 0, typical, 1),
        flat=xp.sum(curvature[best] > 0) < 0.05 * ROWS,
        shift_free=outputs > 1 and (xp.sum(abs(slope[best].sum(0))) <= 1e-6 * pull) & (pull > 0),
    )
    if spec.convex:
        return properties

    # A convex loss lies above each of its tangents.
    rise = slope[:, None] * (eta - eta[:, None])
    rise, margin = rise[:, :, 0] if outputs == 1 else rise.sum(2), 1e-6 * abs(value)
    below = rise - 1e-6 * abs(rise) + (value - margin)[:, None] > value + margin + xp.sum(margin[best]) / ROWS
    bends_down = curvature < -1e-6 * (typical + pull / (ROWS * outputs * spread))  # beyond rounding
    return properties._replace(
        convex=~(below.any() | bends_down.any()),
        lost=xp.sum(bends_down[best] | (below[best].any(0) & (curvature[best] == 0))) > 0.1 * ROWS,
        inert=cond(
            pull == 0,
            lambda: ~(slope.any() | curvature.any()) & value.any() & xp.isfinite(value).all(),
            lambda: np.False_,
        ),
    )


@partial(jit, inline=True, elementwise=True)
def _probe(loss: RowLoss, etas: Array, y: Any, extras: Array) -> tuple[Array, Array, Array]:
    """At each eta: every row's value, its slope, and its curvature along one direction."""
    direction = np.cos(np.arange(etas.shape[1]) ** 2.0).astype(etas.dtype)[:, None]

    def terms_at(eta: Array) -> tuple[Array, Array]:
        local = jnp.concatenate([eta, jnp.broadcast_to(extras[:, None], (len(extras), ROWS))])
        terms = loss.terms(local, y, curvature=False)
        return terms.value, terms.slope[: len(eta)]

    (value, slope), (_, turn) = jax.jvp(jax.vmap(terms_at), (etas,), (jnp.broadcast_to(direction, etas.shape),))
    return value, slope, (turn * direction).sum(1) / np.sum(direction**2)


def smoothing_width(model: LinearModel, rows: Data, x: Array, fallback: Array) -> Array:
    """`rows` are a sample with all the columns."""
    y, offset = jax.tree.map(lambda array: array.T, (rows.y, rows.offset))
    local = model.local(x, Block(model.scaling.apply(rows.X, 0), y, None, offset))
    return kink_width(model.loss, local, y, fallback)
