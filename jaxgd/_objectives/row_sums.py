"""Each row's share of an evaluation. For data on the host, the loss's terms are all that JAX is needed for."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array, PyTree, Scalar, absolute, diagonal, namespace
from jaxgd._core.jit import jit
from jaxgd._core.tiered import CALLS_IN_A_FIT, interpreted, tiered
from jaxgd._core.xla_cpu import on_this_thread
from jaxgd._objectives.pointwise import RowLoss, Terms


def row_terms(
    loss: RowLoss, arguments: Array, y: PyTree, weights: Array, curvature: bool, bandwidth: Scalar | None = None
) -> Terms:
    """Return the terms unweighted, but zero for rows that do not count. They are NumPy's if `arguments` is."""
    rows = (arguments, y, weights)
    if namespace(arguments) is not np:
        return _masked_terms(loss, bandwidth, *rows, curvature=curvature)
    terms = interpreted(_masked_terms, (loss, bandwidth), rows, _expected_calls(loss), curvature=curvature)
    return terms or jax.tree.map(np.asarray, _compiled_terms(loss, bandwidth, *rows, curvature=curvature))


def _expected_calls(loss: RowLoss) -> float:
    return np.inf if loss.is_hot else CALLS_IN_A_FIT


def _masked_terms(
    loss: RowLoss, bandwidth: Scalar | None, arguments: Array, y: PyTree, weights: Array, curvature: bool
) -> Terms:
    return jax.tree.map(lambda term: jnp.where(weights > 0, term, 0), loss.terms(arguments, y, curvature, bandwidth))


@partial(jit, static_argnames="curvature", elementwise=True)
def _compiled_terms(
    loss: RowLoss, bandwidth: Scalar | None, arguments: Array, y: PyTree, weights: Array, curvature: bool
) -> Terms:
    return _masked_terms(loss, bandwidth, on_this_thread(arguments, never=weights[0] < 0), y, weights, curvature)


def terms_at_each(loss: RowLoss, arguments: Array, y: PyTree, curvature: bool = False) -> Terms:
    """Return the terms of a few rows at several values of their arguments, which lie along the first axis."""
    xp = namespace(arguments)
    count, n_arguments, n_rows = arguments.shape
    side_by_side = arguments.swapaxes(0, 1).reshape(n_arguments, -1)
    terms = _unmasked_terms(loss, side_by_side, jax.tree.map(lambda part: xp.tile(part, count), y), curvature=curvature)
    return jax.tree.map(lambda term: xp.moveaxis(term.reshape(*term.shape[:-1], count, n_rows), -2, 0), terms)


_unmasked_terms = tiered(RowLoss.terms, rows_from=1, calls=1, static=("curvature",))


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
        own = derivatives["curvature"] if loss.diagonal_only else diagonal(derivatives["curvature"])
        sums["|curvature|"] = absolute(own[:outputs]).sum(0)
        sums["eta^2"] = _product(weights, arguments[:outputs] ** 2)
    return derivatives, sums | derivatives


def _product(weighted: Array, other: Array) -> Array:
    """Sum the product over all axes but the rows'. NumPy sums those too, in one call; XLA is quicker if that waits."""
    if namespace(weighted, other) is np:
        return np.einsum("...i,...i", weighted, other).sum()[None]  # BLAS would wake its threads
    return jnp.where(weighted == 0, 0, weighted * other).reshape(-1, other.shape[-1]).sum(0)


def slope_change(loss: RowLoss, arguments: Array, move: Array, y: PyTree, weights: Array) -> Array:
    """Return how each row's weighted slope changes along `move`."""
    rows = (arguments, move, y, weights)
    change = interpreted(_slope_change, (loss,), rows, _expected_calls(loss)) if namespace(arguments) is np else None
    return _slope_change(loss, *rows) if change is None else change


@partial(jit, inline=True)
def _slope_change(loss: RowLoss, arguments: Array, move: Array, y: PyTree, weights: Array) -> Array:
    change = jax.jvp(lambda arguments: loss.terms(arguments, y, False).slope, (arguments,), (move,))[1]
    return jnp.where(weights > 0, weights * change, 0)
