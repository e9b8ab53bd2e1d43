"""A penalty that is given by its value, split into a weighted L1 norm and a differentiable remainder.

    penalty(b) = sum(slopes * |b - kinks|) + remainder(b)

Each slope is half the jump of the penalty's derivative at that kink, so the remainder has no jump. The
first part joins the lasso and the second joins the loss. So every route that handles those handles this.
For MCP and SCAD, the remainder is concave.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import epsilon, limits, probe_vector, pytree, real_array, static
from jaxgd._core.backend import Array, Flag, Scalar, absolute, all_finite, namespace, to_host
from jaxgd._core.devices import fetched
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.jit import jit
from jaxgd._core.traced import Traced
from jaxgd._core.tracing import mismatch, trace
from jaxgd.penalties import Penalty

_FURTHER = 32  # a jump in the derivative is the same this many times as far from the kink; a smooth change is not
_SAME_SLOPE = 1e-6  # of the derivative's size; far above rounding, and far below any effect of a shared kink
_DISTANCES = 10.0 ** np.arange(-6, 6.5, 0.5)  # from the kinks, at which convexity is tested


@pytree
class CustomPenalty:
    """Its arrays are flat, with an entry for each coefficient of the whole model."""

    function: Traced
    kinks: Array  # this and `slopes` are of the function's own argument
    slopes: Array
    multiplier: Array  # that argument over the coefficient: a column's standard deviation, or 1
    is_affected: Array  # the function depends on this coefficient
    is_convex: Flag  # as far as was seen
    is_valid: Flag  # its kinks are each of one coefficient, and of finite slope
    places: Array | None  # of the coefficients in the model, if the others are held at zero
    shape: tuple[int, ...] = static()  # of the function's argument
    has_kinks: bool = static()
    is_quadratic: bool = static()

    @classmethod
    def of(cls, penalty: Penalty | Callable[[Array], Scalar], shape: tuple[int, ...]) -> "CustomPenalty":
        """Trace the penalty as it is now, for coefficients of this shape, and find its kinks."""
        function = _traced(penalty.value if isinstance(penalty, Penalty) else penalty, shape)
        kinks = _read_kinks(penalty.kinks if isinstance(penalty, Penalty) else 0.0, shape)
        found = to_host(_examine(function, kinks))
        if not (is_traced(found.is_valid) or found.is_valid):
            raise InputError(
                "the penalty has a kink that several coefficients share, as a norm or a difference has, or one of "
                "infinite slope. Only kinks like that of |coef[j]| are solved. For a group lasso, give l1 and groups"
            )
        has_kinks = function.is_piecewise() if is_traced(found.slopes) else bool(found.slopes.any())
        return cls(
            function,
            kinks.ravel(),
            found.slopes,
            multiplier=np.ones(kinks.size, kinks.dtype),
            is_affected=found.is_affected,
            is_convex=found.is_convex,
            is_valid=found.is_valid,
            places=None,
            shape=shape,
            has_kinks=has_kinks,
            is_quadratic=function.is_quadratic(),
        )

    def of_model(self, values: Array) -> Array:
        """Return the entries of the coefficients in the model, with a row for each column."""
        chosen = values if self.places is None else values[self.places]
        return chosen.reshape(-1, int(np.prod(self.shape[1:])))

    @property
    def l1_strength(self) -> Array:
        return self.of_model(self.slopes * self.multiplier)

    @property
    def l1_centre(self) -> Array:
        return self.of_model(self.kinks / self.multiplier)

    def standardised(self, deviation: Array) -> "CustomPenalty":
        return replace(self, multiplier=deviation.repeat(len(self.kinks) // len(deviation)))

    def restricted(self, columns: np.ndarray) -> "CustomPenalty":
        return replace(self, places=self.of_model(np.arange(len(self.kinks)))[columns].ravel())

    def remainder(self, coef: Array) -> jax.Array:
        """Return the penalty less its L1 part, in compiled code."""
        centre = self.kinks / self.multiplier
        whole = coef.ravel()
        outside: Scalar = 0.0  # the L1 part of the coefficients that are not in the model
        if self.places is not None:
            whole = jnp.zeros_like(centre).at[self.places].set(whole)
            outside = jnp.asarray(self.slopes * absolute(self.kinks)).at[self.places].set(0).sum()
        distance = (whole - centre) * self.multiplier
        if self.has_kinks:  # on a kink, autodiff might take one side for the function and the other for its L1 part
            distance = distance + jnp.where(distance == 0, _nudge(self.kinks), 0)
        value = self.function((self.kinks + distance).reshape(self.shape)).reshape(())
        return (value - jnp.sum(self.slopes * jnp.abs(distance)) + outside).astype(coef.dtype)


def _traced(function: Callable[[Array], Scalar], shape: tuple[int, ...]) -> Traced:
    coef = np.zeros(shape, jnp.result_type(float))
    if wrong := mismatch(function, coef):
        raise InputError(f"the penalty is called as penalty(coef): {wrong}")
    try:
        traced = fetched(trace("the penalty", function, coef))
    except InputError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"the penalty fails on a coef of shape {shape}: {error}") from error
    if np.prod(traced.shape) != 1:
        raise InputError(f"the penalty must return one number, not an array of shape {traced.shape}; sum it")
    return traced


def _read_kinks(given: object, shape: tuple[int, ...]) -> Array:
    kinks = given if is_traced(given) else real_array("kinks", given)
    if kinks.shape not in ((), shape) or not (is_traced(kinks) or all_finite(kinks)):
        raise InputError(f"a penalty's kinks must be a finite number, or an array of them with the shape {shape}")
    return namespace(kinks).broadcast_to(kinks, shape).astype(jnp.result_type(float))


def _nudge(kinks: Array) -> Array:
    """Return a distance from each kink that changes no value, yet neither rounds away nor underflows if squared."""
    return jax.lax.stop_gradient(jnp.abs(kinks) * tolerances.rounding(kinks) + limits(kinks.dtype).tiny ** (1 / 3))


class _Shape(NamedTuple):
    slopes: Array
    is_affected: Array
    is_convex: Flag
    is_valid: Flag


@jit
def _examine(function: Traced, kinks: Array) -> _Shape:
    """Take the gradient just beside the kinks, and along two lines through them."""
    centre = kinks.ravel()
    nudge = _nudge(centre)
    probe = probe_vector(len(centre)).astype(centre.dtype)

    def value(move: Array) -> Array:
        return function((centre + move).reshape(kinks.shape)).reshape(()).astype(centre.dtype)

    lines = np.stack([probe, np.ones_like(probe)])
    distances = np.concatenate([-_DISTANCES[::-1], _DISTANCES]).astype(centre.dtype)
    beside = jnp.stack([nudge, -nudge, _FURTHER * nudge, -_FURTHER * nudge, _FURTHER * nudge * probe])
    moves = jnp.concatenate([beside, (lines[:, None] * distances[:, None]).reshape(-1, len(centre))])
    values, gradients = jax.vmap(jax.value_and_grad(value))(moves)
    right, left, further_right, further_left, mixed = gradients[: len(beside)]
    along_lines = gradients[len(beside) :].reshape(len(lines), len(distances), -1)

    is_defined = jnp.isfinite(values[: len(beside)]).all()  # a logarithm is not, and has no kink
    jump = jnp.where(is_defined, (right - left) / 2, 0)
    slopes = jnp.where(2 * jump > (further_right - further_left) / 2, jnp.maximum(jump, 0), 0)
    # With a kink of its own, a coefficient's derivative depends only on its own side of it.
    share = max(_SAME_SLOPE, epsilon(centre) ** 0.5)
    at_unit_distance = jnp.nan_to_num(jnp.abs(along_lines[0, np.abs(distances - 1).argmin()]), posinf=0).max()
    is_shared = jnp.abs(mixed - jnp.where(probe > 0, right, left)) > share * (jnp.abs(mixed) + at_unit_distance)
    # A convex function's derivative along a line never falls.
    terms = along_lines * lines[:, None]
    falls = jnp.diff(terms.sum(-1)) < -share * jnp.abs(terms).sum(-1)[:, 1:]
    return _Shape(slopes, (along_lines != 0).any((0, 1)), ~falls.any(), ~(is_shared.any() & is_defined))
