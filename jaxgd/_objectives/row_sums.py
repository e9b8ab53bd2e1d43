"""Each row's share of an evaluation. For data on the host, the loss's terms are all that is compiled."""

from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array, namespace
from jaxgd._core.jit import jit
from jaxgd._core.xla_cpu import on_this_thread
from jaxgd._objectives.pointwise import RowLoss, Terms

# The slope, curvature and drift that X multiplies; and what is summed as it is, by name.
Weighed: TypeAlias = tuple[tuple[Array, Array | None, Array | None], dict[str, Array]]


def row_terms(loss: RowLoss, local: Array, y: Any, weights: Array, curvature: bool, width: Array = None) -> Terms:
    """Unweighted, but zero for rows that do not count. They are NumPy's arrays if `local` is one."""
    if namespace(local) is not np:
        return _counted(loss, local, y, weights, curvature, width)
    terms = _now(loss, local, y, weights, curvature, width)
    return Terms._make([part if part is None else np.asarray(part) for part in terms])


def _counted(loss: RowLoss, local: Array, y: Any, weights: Array, curvature: bool, width: Array) -> Terms:
    return jax.tree.map(lambda term: jnp.where(weights > 0, term, 0), loss.terms(local, y, curvature, width))


@partial(jit, static_argnums=4, elementwise=True)
def _now(loss: RowLoss, local: Array, y: Any, weights: Array, curvature: bool, width: Array) -> Terms:
    return _counted(loss, on_this_thread(local, never=weights[0] < 0), y, weights, curvature, width)


def weigh(loss: RowLoss, local: Array, y: Any, weights: Array, width: Array | None, hessian: bool) -> Weighed:
    outputs, plain = loss.outputs or 1, row_terms(loss, local, y, weights, hessian, width)
    slope = weights * plain.slope
    curvature, drift = (term if term is None else weights * term for term in (plain.curvature, plain.drift))
    by_row = {
        "weight": weights,
        "value": _product(weights, plain.value),
        "slope": slope,
        "size": _product(weights, abs(plain.value)) + _product(abs(slope), abs(local)),
        "spread": _product(slope[:outputs], plain.slope[:outputs]),
    }
    if drift is not None:
        by_row |= {"drift": drift, "bias": _product(weights, plain.bias), "error": _product(weights, plain.error)}
    if curvature is not None:
        by_row["curvature"] = curvature
        by_row["bend"] = sum(abs(curvature[k, k]) for k in range(outputs))
        by_row["reach"] = _product(weights, local[:outputs] ** 2)
    return (slope, curvature, drift), by_row


def _product(weighed: Array, other: Array) -> Array:
    """Summed over all axes but the rows'. NumPy sums those too, in one call; XLA is quicker if that waits."""
    if namespace(weighed, other) is np:
        return np.einsum("...i,...i", weighed, other).sum()[None]  # BLAS would wake its threads
    return jnp.where(weighed == 0, 0, weighed * other).reshape(-1, other.shape[-1]).sum(0)


@partial(jit, inline=True)
def turn_of(loss: RowLoss, local: Array, move: Array, y: Any, weights: Array) -> Array:
    """How each row's weighted slope changes along `move`."""
    turn = jax.jvp(lambda local: loss.terms(local, y, False).slope, (local,), (move,))[1]
    return jnp.where(weights > 0, weights * turn, 0)
