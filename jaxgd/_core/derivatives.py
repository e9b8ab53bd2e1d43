"""Every derivative that a solver takes, for a function that JAX can differentiate only once or in one mode.

Forward mode fails on a `custom_vjp`, reverse mode on a `while_loop`, and a second derivative on a rule that makes a
callback. Any one mode gives the Jacobian J, and the tangent J v then serves both. J's own derivative is taken from
central differences (Nocedal and Wright, Numerical Optimization, section 8.1).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero

from jaxgd._core import jax_internals
from jaxgd._core.backend import Array, PyTree, select
from jaxgd._core.errors import InputError

type VectorFunction = Callable[[Array, list[Array]], Array]  # of the vector to differentiate in, and other arrays
# Reverse mode takes a pass for each output. For more than this, and more than two for each input, differences are used.
_MOST_REVERSE_PASSES = 500
_MOST_BEND = 30  # in relative steps
_SHORTENING = 0.02
_MOST_TRIES = 6
_LEAST_MOVE_ULPS = 100


class Support(NamedTuple):
    """What JAX can do with a function."""

    forward: bool = True
    reverse: bool = True
    twice: bool = True
    batches: bool = True  # under `vmap`
    refusal: str = ""  # JAX's reason, if neither mode works

    @property
    def is_complete(self) -> bool:
        return self.forward and self.reverse and self.twice and self.batches


def _forward(function: VectorFunction, x: Array, others: list[Array]) -> Array:
    return jax.jvp(lambda x: function(x, others), (x,), (x,))[1]


def _reverse(function: VectorFunction, x: Array, others: list[Array]) -> Array:
    value, pull_back = jax.vjp(lambda x: function(x, others), x)
    return pull_back(value)[0]


def _attempt(function: VectorFunction, shapes: PyTree) -> PyTree | str:
    """Return the closed jaxpr of a derivative, or why there is none. Libraries raise all kinds of errors for that."""
    try:
        closed = jax.make_jaxpr(function)(*shapes)
    except Exception as error:
        return str(error).split("\n")[0] or type(error).__name__
    return "it has a custom_vjp" if jax_internals.has_unusable_tangent(closed.jaxpr) else closed


def first_derivative_key(function: VectorFunction, shapes: PyTree) -> list:
    """Return a value that is equal for equal code of the first derivative, in each mode."""
    attempts = (_attempt(partial(mode, function), shapes) for mode in (_forward, _reverse))
    return [None if isinstance(each, str) else jax_internals.derivative_key(each) for each in attempts]


def find_support(function: VectorFunction, shapes: PyTree) -> Support:
    """Try each transformation on arguments of these shapes."""

    def works(derivative: VectorFunction) -> bool:
        return not isinstance(_attempt(derivative, shapes), str)

    forward = works(partial(_forward, function))
    in_reverse = _attempt(partial(_reverse, function), shapes)
    reverse = not isinstance(in_reverse, str)
    if not (forward or reverse):
        return Support(False, False, False, False, in_reverse)
    first = partial(_reverse if reverse else _forward, function)
    twice = forward and reverse and works(partial(_forward, first))
    batches = works(lambda x, others: jax.vmap(first, (0, None))(x[None], others))
    return Support(forward, reverse, twice, batches)


class _Difference(NamedTuple):
    change: Array  # per whole move
    bend: Array  # the second difference over the first, which is about the step over the function's own scale
    tries: Array


def central_difference(function: Callable[[Array], Array], x: Array, move: Array, centre: Array, step: float) -> Array:
    """Return the function's change per `move`, which is `step` times the size of x. `centre` is its value at x.

    A parameter's size may be far above the scale on which it acts, as a narrow peak's place is. So the move is
    shortened while the function bends over it. The difference is one-sided where the other side is not finite.
    """
    most_tries = min(_MOST_TRIES, 1 + int(math.log(_LEAST_MOVE_ULPS * step**2) / math.log(_SHORTENING)))

    def shorter(best: _Difference) -> _Difference:
        ends = x + jnp.stack([move, -move]) * _SHORTENING**best.tries
        share = jnp.nan_to_num((ends[0] - ends[1]) @ move / (2 * move @ move), nan=1)  # as it was rounded
        ahead, behind = jax.vmap(function)(ends)
        one_sided = jnp.where(jnp.isfinite(ahead), ahead - centre, centre - behind)
        change = jnp.where(jnp.isfinite(ahead - behind), (ahead - behind) / 2, one_sided)
        second = jnp.abs(jnp.nan_to_num(ahead - 2 * centre + behind, posinf=0, neginf=0)).max()
        bend = jnp.where(second > 0, second / jnp.abs(change).max(), 0)
        is_better = (best.tries == 0) | ((bend < best.bend) & change.any())
        return _Difference(*select(is_better, (change / share, bend), best[:2]), best.tries + 1)

    def is_too_long(best: _Difference) -> Array:
        return (best.tries == 0) | ((best.bend > _MOST_BEND * step) & (best.tries < most_tries))

    zero = jnp.zeros((), x.dtype)
    return jax.lax.while_loop(is_too_long, shorter, _Difference(jnp.zeros_like(centre), zero, zero)).change


def completed(function: VectorFunction, support: Support, step: float) -> Callable[[Array, Array, list[Array]], Array]:
    """Return the function with all derivatives, as one of x, the least size of each entry of x, and the other arrays.

    A difference moves each entry by at most `step` times its size.
    """
    plain = function if support.batches else sequential_vmap(function)

    def each_row(row_of: Callable[[Array], Array], size: int, dtype: PyTree) -> Array:
        axes = jnp.eye(size, dtype=dtype)
        if size == 1:
            return row_of(axes[0])[None]
        return jax.vmap(row_of)(axes) if support.batches else jax.lax.map(row_of, axes)

    def with_jacobian(x: Array, least: Array, others: list[Array]) -> tuple[Array, Array]:
        def of_x(x: Array) -> Array:
            return function(x, others)

        n_outputs = jax.eval_shape(of_x, x).size
        most_passes = len(x) if support.forward else max(_MOST_REVERSE_PASSES, 2 * len(x))
        if support.reverse and n_outputs <= most_passes:
            value, pull_back = jax.vjp(of_x, x)
            return value, each_row(lambda axis: pull_back(axis)[0], n_outputs, value.dtype)
        value = of_x(x)
        if support.forward:
            return value, each_row(lambda axis: jax.jvp(of_x, (x,), (axis,))[1], len(x), x.dtype).T
        moves = step * jnp.maximum(jnp.abs(x), least)
        changes = each_row(
            lambda axis: central_difference(lambda x: plain(x, others), x, axis * moves, value, step), len(x), x.dtype
        )
        return value, changes.T / moves

    exact = with_jacobian if support.batches else sequential_vmap(with_jacobian)
    linearised = jax.custom_jvp(lambda *args: exact(*args))

    @partial(linearised.defjvp, symbolic_zeros=True)
    def second_order(primals: tuple, tangents: tuple) -> tuple:
        x, least, others = primals
        direction = _only_tangent(tangents)
        value, jacobian = exact(*primals)
        reach = jnp.max(jnp.abs(direction) / jnp.maximum(jnp.abs(x), least)) / step
        move = direction / jnp.where(reach > 0, reach, 1)
        change = central_difference(lambda x: exact(x, least, others)[1], x, move, jacobian, step)
        return (value, jacobian), (jacobian @ direction, (change * reach).astype(jacobian.dtype))

    whole = jax.custom_jvp(lambda x, least, others: plain(x, others))

    @partial(whole.defjvp, symbolic_zeros=True)
    def first_order(primals: tuple, tangents: tuple) -> tuple:
        if not (support.forward or support.reverse):
            raise InputError(f"JAX cannot differentiate the function in either mode: {support.refusal}")
        value, jacobian = linearised(*primals)
        return value, jacobian @ _only_tangent(tangents)

    return whole


def _only_tangent(tangents: tuple) -> Array:
    direction, _, others = tangents
    if isinstance(direction, SymbolicZero) or not all(isinstance(each, SymbolicZero) for each in others):
        raise InputError(
            "the derivative of a solution needs the function's second derivatives, and JAX can differentiate this one "
            "only once. Solve it outside jax.grad, or stop the gradient of its data"
        )
    return direction
