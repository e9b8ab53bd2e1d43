"""Each row's share of an evaluation. For data on the host, the loss's terms are all that is compiled."""

from functools import partial, reduce
from operator import add

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array, PyTree, Scalar, absolute, namespace
from jaxgd._core.jit import jit
from jaxgd._core.xla_cpu import on_this_thread
from jaxgd._objectives.pointwise import RowLoss, Terms


def row_terms(
    loss: RowLoss, arguments: Array, y: PyTree, weights: Array, curvature: bool, bandwidth: Scalar | None = None
) -> Terms:
    """Return the terms unweighted, but zero for rows that do not count. They are NumPy's if `arguments` is."""
    if namespace(arguments) is not np:
        return _masked_terms(loss, arguments, y, weights, curvature, bandwidth)
    return jax.tree.map(np.asarray, _compiled_terms(loss, arguments, y, weights, curvature, bandwidth))


def _masked_terms(
    loss: RowLoss, arguments: Array, y: PyTree, weights: Array, curvature: bool, bandwidth: Scalar | None
) -> Terms:
    return jax.tree.map(lambda term: jnp.where(weights > 0, term, 0), loss.terms(arguments, y, curvature, bandwidth))


@partial(jit, static_argnums=4, elementwise=True)
def _compiled_terms(
    loss: RowLoss, arguments: Array, y: PyTree, weights: Array, curvature: bool, bandwidth: Scalar | None
) -> Terms:
    return _masked_terms(loss, on_this_thread(arguments, never=weights[0] < 0), y, weights, curvature, bandwidth)


def weighted_terms(
    loss: RowLoss, arguments: Array, y: PyTree, weights: Array, bandwidth: Scalar | None, curvature: bool
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the weighted derivatives, which X multiplies; and what is summed over the rows as it is."""
    outputs = loss.n_outputs
    terms = row_terms(loss, arguments, y, weights, curvature, bandwidth)
    slope = weights * terms.slope
    derivatives = {"slope": slope}
    sums = {
        "weight": weights,
        "value": _product(weights, terms.value),
        "size": _product(weights, absolute(terms.value))
        + _product(absolute(slope), absolute(arguments)),  # of the value's terms
        "slope^2": _product(slope[:outputs], terms.slope[:outputs]),
    }
    if (smoothed := terms.smoothed) is not None:
        derivatives["drift"] = weights * smoothed.drift
        sums["bias"] = _product(weights, smoothed.bias)
        sums["quadrature_error"] = _product(weights, smoothed.error)
    if terms.curvature is not None:
        derivatives["curvature"] = weights * terms.curvature
        sums["|curvature|"] = reduce(add, (absolute(derivatives["curvature"][k, k]) for k in range(outputs)))
        sums["eta^2"] = _product(weights, arguments[:outputs] ** 2)
    return derivatives, sums | derivatives


def _product(weighted: Array, other: Array) -> Array:
    """Sum the product over all axes but the rows'. NumPy sums those too, in one call; XLA is quicker if that waits."""
    if namespace(weighted, other) is np:
        return np.einsum("...i,...i", weighted, other).sum()[None]  # BLAS would wake its threads
    return jnp.where(weighted == 0, 0, weighted * other).reshape(-1, other.shape[-1]).sum(0)


@partial(jit, inline=True)
def slope_change(loss: RowLoss, arguments: Array, move: Array, y: PyTree, weights: Array) -> Array:
    """Return how each row's weighted slope changes along `move`."""
    change = jax.jvp(lambda arguments: loss.terms(arguments, y, False).slope, (arguments,), (move,))[1]
    return jnp.where(weights > 0, weights * change, 0)
