"""One row's loss and its derivatives, exact or smoothed over the kinks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array
from jaxgd._core.jit import jit


class Extra(NamedTuple):
    """A fitted parameter of the loss. The solver sees the logarithm of a positive one."""

    name: str
    shape: tuple[int, ...]
    positive: bool


class Terms(NamedTuple):
    value: Array
    slope: Array
    curvature: Array = None  # if asked for
    # With smoothing only:
    error: Array | None = None  # of `value`, which is a quadrature
    bias: Array | None = None  # this row's share of the duality gap that smoothing leaves
    drift: Array | None = None  # the derivative of `slope` in the width


def name_extras(extras: tuple[Extra, ...], free: Array, exp: Callable[[Array], Array]) -> dict[str, Array]:
    named, start = {}, 0
    for extra in extras:
        stop = start + math.prod(extra.shape)
        value = free[..., start:stop].reshape((*free.shape[:-1], *extra.shape))[()]
        named[extra.name], start = exp(value) if extra.positive else value, stop
    return named


@pytree
class RowLoss:
    """A loss as a function of `local`: the row's outputs, then the extra parameters."""

    function: Callable[..., Array]
    outputs: int | None = static()  # None for a scalar eta
    extras: tuple[Extra, ...] = static(default=())
    smooth: bool = static(default=False)  # it is known to have no kink

    def __call__(self, local: Array, y: Any) -> Array:
        count = self.outputs or 1
        eta = local[0] if self.outputs is None else local[:count]
        named = name_extras(self.extras, local[count:], jnp.exp)
        return self.function(eta, y, **named).reshape(()).astype(local.dtype)

    def terms(self, local: Array, y: Any, curvature: bool, width: Array | None = None) -> Terms:
        """The terms of many rows. Every array has the rows along its last axis."""

        def first_order(local: Array, y: Any) -> tuple[Array, Terms]:
            terms = self._exact(local, y) if width is None else self._smoothed(local, y, width)
            return terms.slope, terms

        def one_row(local: Array, y: Any) -> Terms:
            if not curvature:
                return first_order(local, y)[1]
            matrix, terms = jax.jacfwd(first_order, has_aux=True)(local, y)
            return terms._replace(curvature=matrix)

        # Fits start at exactly 0, where autodiff gives max(x, 0) + abs(x) a slope of neither side.
        return jax.vmap(one_row, -1, -1)(local + float(jnp.finfo(local.dtype).tiny) ** 0.5, y)

    def _exact(self, local: Array, y: Any) -> Terms:
        return Terms(*jax.value_and_grad(self)(local, y))

    def _smoothed(self, local: Array, y: Any, width: Array) -> Terms:
        """The loss averaged over eta +- width, for each output in turn."""
        count = self.outputs or 1

        def averaged(local: Array) -> tuple[Array, Terms]:
            centre = self(local, y)
            axes = jnp.eye(count, len(local), dtype=local.dtype)
            each = jax.vmap(lambda axis: _average(lambda at: self(at, y), local, axis, width, centre))(axes)
            return centre + (each.value - centre).sum(), each

        if self.extras:
            (value, each), gradient = jax.value_and_grad(averaged, has_aux=True)(local)
            slope = jnp.concatenate([each.slope, gradient[count:]])
        else:
            value, each = averaged(local)
            slope = each.slope
        drift = jnp.pad(each.drift, (0, len(local) - count))
        return Terms(value, slope, None, jnp.sum(each.error), jnp.sum(each.bias), drift)


def _average(loss: Callable[[Array], Array], local: Array, axis: Array, width: Array, centre: Array) -> Terms:
    """The mean of `loss` over local +- width * axis, from its tangents at the two ends.

    The slope of that mean is a plain difference. Its value is exact for two straight pieces and
    for a parabola; `error` allows for anything else.
    """
    low, high = local - width * axis, local + width * axis
    half = jnp.sum((high - low) * axis) / 2  # the width after rounding
    (at_low, left), (at_high, right) = (jax.jvp(loss, (end,), (axis,)) for end in (low, high))
    turn = right - left
    # Where the tangents cross, from -1 at the high end to 1 at the low end. A straight stretch
    # has no crossing, and takes its slope from autodiff because the difference would cancel.
    tilt = ((at_high - at_low) / half - (left + right)) / jnp.where(turn == 0, jnp.inf, turn)
    tilt = _clipped(tilt)
    share = (1 + tilt) / 2
    slope = left + share * turn
    from_low, from_high = at_low + left * half, at_high - right * half
    bulge = jnp.where(turn == 0, 0, centre - jnp.where(tilt < 0, from_low, from_high))
    value = centre - 2 * bulge / 3 + turn * half * (1 - jnp.abs(tilt)) ** 2 / 4
    bias = jnp.where(turn == 0, 0, centre - (1 - share) * from_low - share * from_high)
    return Terms(value, slope, None, jnp.abs(bulge) / 3, jnp.abs(bias), -tilt * turn / (2 * half))


def _clipped(tilt: Array) -> Array:
    """Rounding can carry the crossing past an end. The curvature must survive being clipped."""
    fixed = jax.lax.stop_gradient(tilt)
    return jnp.clip(fixed, -1, 1) + (tilt - fixed)


@jit
def kink_width(loss: RowLoss, local: Array, y: Any, fallback: Array) -> Array:
    """How far a row is from its kink, on average; `fallback` if these rows all sit on theirs.

    Zero if the loss never turns, or if its outputs interact, because each is smoothed on its own.
    """
    axes = jnp.eye(loss.outputs or 1, len(local), dtype=local.dtype)[:, :, None]
    every = axes.sum(0)
    here = loss.terms(local, y, curvature=False)

    def turn(width: Array) -> Array:
        low, high = (loss.terms(local + side * width * every, y, curvature=False).slope for side in (-1, 1))
        return jnp.nan_to_num(jnp.abs((high - low) * every).sum(0), nan=0, posinf=0)

    ladder = jnp.asarray(4.0 ** np.arange(-40, 41), local.dtype)
    turns = jax.vmap(turn)(ladder)
    enough = jnp.minimum(jnp.abs(here.slope * every).sum(0), turns.max(0) / 2)
    width = jnp.where((turns >= enough) & (turns > 0), ladder[:, None], jnp.inf).min(0)
    width = jnp.where(jnp.isfinite(width), width, 0).mean() / 2
    finest = jnp.maximum(1e4 * jnp.finfo(local.dtype).eps * jnp.abs(local * every).max(), ladder[1])
    width = jnp.where(width > finest, width, jnp.maximum(fallback, finest))
    width = jnp.where(turns.max() > 0, width, 0)
    if len(axes) == 1:
        return width

    def rise(axis: Array) -> Array:
        return loss.terms(local + width * axis, y, curvature=False).value - here.value

    apart = jax.vmap(rise)(axes)
    return jnp.where(jnp.abs(rise(every) - apart.sum(0)).sum() <= 1e-5 * jnp.abs(apart).sum(), width, 0)
