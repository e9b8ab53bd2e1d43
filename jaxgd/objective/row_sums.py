"""Each row's share of an evaluation. For data on the host, this is all that is compiled."""

import math
from functools import cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.arrays import pytree, static
from jaxgd.compiling import jit
from jaxgd.objective.rowwise import RowLoss, Terms
from jaxgd.xp import Array

# The slope, curvature and drift that X multiplies; and what is summed as it is, by name.
Weighed: TypeAlias = tuple[tuple[Array, Array | None, Array | None], dict[str, Array]]


def weigh(loss: RowLoss, local: Array, y: Any, weights: Array, width: Array | None, hessian: bool) -> Weighed:
    outputs, plain = loss.outputs or 1, loss.terms(local, y, hessian, width)

    def weighed(term: Array) -> Array:
        return jnp.where(weights > 0, weights * term, 0)

    terms: Terms = jax.tree.map(weighed, plain)
    by_row = {
        "weight": weights,
        "value": terms.value,
        "slope": terms.slope,
        "size": weighed(jnp.abs(plain.value) + jnp.abs(plain.slope * local).sum(0)),
        "spread": weighed((plain.slope[:outputs] ** 2).sum(0)),
    }
    if terms.drift is not None:
        by_row |= {"drift": terms.drift, "bias": terms.bias, "error": terms.error}
    if plain.curvature is not None:
        by_row["curvature"] = terms.curvature
        by_row["bend"] = weighed(sum(jnp.abs(plain.curvature[k, k]) for k in range(outputs)))
        by_row["reach"] = weighed((local[:outputs] ** 2).sum(0))
    return (terms.slope, terms.curvature, terms.drift), by_row


def weigh_from_host(loss: RowLoss, local: Array, y: Any, weights: Array, width: Array | None, hessian: bool) -> Weighed:
    """With NumPy arrays for results, and the sums over the rows already taken."""
    factors, packed = _packed(loss, local, y, weights, width, hessian)
    sums = np.asarray(packed.sums)
    by_row = {name: sums[place].reshape(shape) for name, place, shape in _places(packed.shapes)}
    return tuple(None if factor is None else np.asarray(factor) for factor in factors), by_row  # type: ignore


@pytree
class _Packed:
    """Sums as one array, since each array that leaves compiled code costs microseconds."""

    sums: Array
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = static()


@cache
def _places(shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> list[tuple[str, slice, tuple[int, ...]]]:
    ends = np.cumsum([math.prod(shape) for _, shape in shapes]).tolist()
    return [
        (name, slice(end - math.prod(shape), end), (*shape, 1)) for (name, shape), end in zip(shapes, ends, strict=True)
    ]


@partial(jit, static_argnums=5)
def _packed(loss: RowLoss, local: Array, y: Any, weights: Array, width: Array | None, hessian: bool) -> tuple:
    factors, by_row = weigh(loss, local, y, weights, width, hessian)
    sums = jnp.concatenate([part.reshape(-1, len(weights)) for part in by_row.values()]) @ jnp.ones(len(weights))
    return factors, _Packed(sums, tuple((name, part.shape[:-1]) for name, part in by_row.items()))


@partial(jit, inline=True)
def turn_of(loss: RowLoss, local: Array, move: Array, y: Any, weights: Array) -> Array:
    """How each row's weighted slope changes along `move`."""
    turn = jax.jvp(lambda local: loss.terms(local, y, False).slope, (local,), (move,))[1]
    return jnp.where(weights > 0, weights * turn, 0)
