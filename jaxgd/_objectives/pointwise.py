"""One row's loss and its derivatives, exact or smoothed over the kinks.

The arguments of a row's loss are its outputs, eta, and then the extra parameters. Its slope and its
curvature are its first and second derivatives in those.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, Flag, PyTree, Scalar, diagonal
from jaxgd._core.jit import jit
from jaxgd._core.tolerances import Accuracy
from jaxgd._core.traced import Traced

FEW_ARGUMENTS = 16  # up to here, the whole matrix of a row's curvatures costs little more than a part of it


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
    diagonal_only: bool = static(default=False)  # of each row's curvature, `terms` gives no more
    is_hot: Flag = np.False_  # it will be evaluated so often that compiling pays at any size of block

    @property
    def n_outputs(self) -> int:
        return self.outputs or 1

    @property
    def accuracy(self) -> Accuracy:
        return self.function.program.accuracy if isinstance(self.function, Traced) else Accuracy()

    def __call__(self, arguments: Array, y: PyTree) -> Array:
        eta = arguments[0] if self.outputs is None else arguments[: self.outputs]
        named = name_extras(self.extras, arguments[self.n_outputs :], jnp.exp)
        return self.function(eta, y, **named).reshape(()).astype(arguments.dtype)

    def terms(self, arguments: Array, y: PyTree, curvature: bool, bandwidth: Scalar | None = None) -> Terms:
        """Return the terms of many rows. Every array has the rows along its last axis."""
        origin = self.function.program.identity if isinstance(self.function, Traced) else None
        one_row = partial(_terms_of_row, self, bandwidth, curvature=curvature, origin=origin)
        # Fits start at exactly 0, where autodiff gives max(x, 0) + abs(x) a slope of neither side.
        return jax.vmap(one_row, -1, -1)(arguments + float(jnp.finfo(arguments.dtype).tiny) ** 0.5, y)

    def smoothed(self, arguments: Array, y: PyTree, bandwidth: Scalar) -> Terms:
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


@partial(jit, static_argnames=("curvature", "origin"), inline=True)
def _terms_of_row(
    loss: RowLoss, bandwidth: Scalar | None, arguments: Array, y: PyTree, curvature: bool, origin: object
) -> Terms:
    """JAX keeps this trace, so a loss of one `origin` is differentiated once for all its programs."""

    def first_order(arguments: Array) -> tuple[Array, Terms]:
        if bandwidth is None:
            terms = Terms(*jax.value_and_grad(loss)(arguments, y))
        else:
            terms = loss.smoothed(arguments, y, bandwidth)
        return terms.slope, terms

    if not curvature:
        return first_order(arguments)[1]
    if loss.diagonal_only and len(arguments) > FEW_ARGUMENTS:  # one entry at a time, so that no matrix is formed
        _, change, terms = jax.linearize(first_order, arguments, has_aux=True)
        places = jnp.arange(len(arguments))
        own = jax.lax.map(lambda place: change((places == place).astype(arguments.dtype))[place], places)
        return terms._replace(curvature=own)
    matrix, terms = jax.jacfwd(first_order, has_aux=True)(arguments)
    return terms._replace(curvature=diagonal(matrix) if loss.diagonal_only else matrix)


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
