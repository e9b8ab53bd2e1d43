"""One row's loss and its derivatives, exact or smoothed over the kinks.

The arguments of a row's loss are its outputs, eta, and then the extra parameters. Its slope and its
curvature are its first and second derivatives in those.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, PyTree, Scalar
from jaxgd._core.jit import jit

_BANDWIDTHS = 4.0 ** np.arange(-40, 41)  # that are tried, to cover any units of y
_FINEST_ULPS = 1e4  # a narrower first bandwidth would leave too few digits in its differences
_ADDITIVE = 1e-5  # outputs whose effects add up to within this share do not interact


class Extra(NamedTuple):
    """A fitted parameter of the loss. The solver sees the logarithm of a positive one."""

    name: str
    shape: tuple[int, ...]
    positive: bool


class Smoothed(NamedTuple):
    """The further terms of a smoothed loss."""

    error: Array  # of the value, which is a quadrature
    bias: Array  # this row's share of the duality gap that smoothing leaves
    drift: Array  # the derivative of the slope in the bandwidth


class Terms(NamedTuple):
    """A loss's value and derivatives, at one row or at many."""

    value: Array
    slope: Array
    curvature: PyTree = None  # a matrix for each row, if asked for
    smoothed: Smoothed | None = None


def name_extras(extras: tuple[Extra, ...], flat: Array, exp: Callable[[Array], Array]) -> dict[str, Array]:
    """Return the extra parameters by name, with `exp` applied to the positive ones."""
    named = {}
    start = 0
    for extra in extras:
        stop = start + math.prod(extra.shape)
        value = flat[..., start:stop].reshape((*flat.shape[:-1], *extra.shape))[()]
        named[extra.name] = exp(value) if extra.positive else value
        start = stop
    return named


@pytree
class RowLoss:
    """A loss as a function of one row's arguments."""

    function: Callable[..., Array]
    outputs: int | None = static()  # None for a scalar eta
    extras: tuple[Extra, ...] = static(default=())
    smooth: bool = static(default=False)  # it is known to have no kink

    @property
    def n_outputs(self) -> int:
        return self.outputs or 1

    def __call__(self, arguments: Array, y: PyTree) -> Array:
        eta = arguments[0] if self.outputs is None else arguments[: self.outputs]
        named = name_extras(self.extras, arguments[self.n_outputs :], jnp.exp)
        return self.function(eta, y, **named).reshape(()).astype(arguments.dtype)

    def terms(self, arguments: Array, y: PyTree, curvature: bool, bandwidth: Scalar | None = None) -> Terms:
        """Return the terms of many rows. Every array has the rows along its last axis."""

        def first_order(arguments: Array, y: PyTree) -> tuple[Array, Terms]:
            if bandwidth is None:
                terms = Terms(*jax.value_and_grad(self)(arguments, y))
            else:
                terms = self._smoothed(arguments, y, bandwidth)
            return terms.slope, terms

        def one_row(arguments: Array, y: PyTree) -> Terms:
            if not curvature:
                return first_order(arguments, y)[1]
            matrix, terms = jax.jacfwd(first_order, has_aux=True)(arguments, y)
            return terms._replace(curvature=matrix)

        # Fits start at exactly 0, where autodiff gives max(x, 0) + abs(x) a slope of neither side.
        return jax.vmap(one_row, -1, -1)(arguments + float(jnp.finfo(arguments.dtype).tiny) ** 0.5, y)

    def _smoothed(self, arguments: Array, y: PyTree, bandwidth: Scalar) -> Terms:
        """Return the terms of the loss averaged over eta +- bandwidth, for each output in turn."""

        def averaged(arguments: Array) -> tuple[Array, tuple[Array, Smoothed]]:
            centre = self(arguments, y)
            axes = jnp.eye(self.n_outputs, len(arguments), dtype=arguments.dtype)
            values, slopes, smoothed = jax.vmap(
                lambda axis: _average(lambda at: self(at, y), arguments, axis, bandwidth, centre)
            )(axes)
            return centre + (values - centre).sum(), (slopes, smoothed)

        if self.extras:
            (value, (slope, each)), gradient = jax.value_and_grad(averaged, has_aux=True)(arguments)
            slope = jnp.concatenate([slope, gradient[self.n_outputs :]])
        else:
            value, (slope, each) = averaged(arguments)
        drift = jnp.pad(each.drift, (0, len(arguments) - self.n_outputs))
        return Terms(value, slope, None, Smoothed(jnp.sum(each.error), jnp.sum(each.bias), drift))


def _average(
    loss: Callable[[Array], Array], arguments: Array, axis: Array, bandwidth: Scalar, centre: Array
) -> tuple[Array, Array, Smoothed]:
    """Return the mean of `loss` over arguments +- bandwidth * axis, and its slope, from the tangents at the two ends.

    The slope of that mean is a plain difference. Its value is exact for two straight pieces and
    for a parabola; the error allows for anything else.
    """
    low = arguments - bandwidth * axis
    high = arguments + bandwidth * axis
    half = jnp.sum((high - low) * axis) / 2  # the bandwidth after rounding
    (at_low, left_slope), (at_high, right_slope) = (jax.jvp(loss, (end,), (axis,)) for end in (low, high))
    jump = right_slope - left_slope
    # Where the tangents cross, from -1 at the high end to 1 at the low end. A straight stretch
    # has no crossing, and takes its slope from autodiff because the difference would cancel.
    crossing = _clipped(((at_high - at_low) / half - (left_slope + right_slope)) / jnp.where(jump == 0, jnp.inf, jump))
    right_share = (1 + crossing) / 2
    slope = left_slope + right_share * jump
    left_tangent = at_low + left_slope * half
    right_tangent = at_high - right_slope * half
    above_tangents = jnp.where(jump == 0, 0, centre - jnp.where(crossing < 0, left_tangent, right_tangent))
    value = centre - 2 * above_tangents / 3 + jump * half * ((1 - jnp.abs(crossing)) / 2) ** 2
    bias = jnp.where(jump == 0, 0, centre - (1 - right_share) * left_tangent - right_share * right_tangent)
    return value, slope, Smoothed(jnp.abs(above_tangents) / 3, jnp.abs(bias), -crossing * jump / (2 * half))


def _clipped(crossing: Array) -> Array:
    """Rounding can carry the crossing past an end. The curvature must survive its being clipped."""
    fixed = jax.lax.stop_gradient(crossing)
    return jnp.clip(fixed, -1, 1) + (crossing - fixed)


@jit
def first_bandwidth(loss: RowLoss, arguments: Array, y: PyTree, fallback: Scalar) -> Array:
    """Return how far a row is from its kink, on average; `fallback` if these rows all sit on theirs.

    It is zero if the slope never changes, or if the outputs interact, because each is smoothed on its own.
    """
    axes = jnp.eye(loss.n_outputs, len(arguments), dtype=arguments.dtype)[:, :, None]
    every = axes.sum(0)
    here = loss.terms(arguments, y, curvature=False)

    def jump_within(distance: Array) -> Array:
        low, high = (loss.terms(arguments + side * distance * every, y, curvature=False).slope for side in (-1, 1))
        return jnp.nan_to_num(jnp.abs((high - low) * every).sum(0), nan=0, posinf=0)

    ladder = jnp.asarray(_BANDWIDTHS, arguments.dtype)
    jumps = jax.vmap(jump_within)(ladder)
    enough = jnp.minimum(jnp.abs(here.slope * every).sum(0), jumps.max(0) / 2)
    distances = jnp.where((jumps >= enough) & (jumps > 0), ladder[:, None], jnp.inf).min(0)
    bandwidth = jnp.where(jnp.isfinite(distances), distances, 0).mean() / 2
    finest = jnp.maximum(_FINEST_ULPS * jnp.finfo(arguments.dtype).eps * jnp.abs(arguments * every).max(), ladder[1])
    bandwidth = jnp.where(bandwidth > finest, bandwidth, jnp.maximum(fallback, finest))
    bandwidth = jnp.where(jumps.max() > 0, bandwidth, 0)
    if len(axes) == 1:
        return bandwidth

    def rise(axis: Array) -> Array:
        return loss.terms(arguments + bandwidth * axis, y, curvature=False).value - here.value

    separately = jax.vmap(rise)(axes)
    is_additive = jnp.abs(rise(every) - separately.sum(0)).sum() <= _ADDITIVE * jnp.abs(separately).sum()
    return jnp.where(is_additive, bandwidth, 0)
