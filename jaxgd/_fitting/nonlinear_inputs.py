"""The arguments of `minimize` and `fit_curve`, checked and made flat."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import real_array
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.bounds import require_two_sides
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.nonsmooth import Bounds, Nonsmooth
from jaxgd._core.packing import Packing
from jaxgd._io.arrays import read_targets
from jaxgd._io.tables.columns import category_order
from jaxgd._io.types import UserData
from jaxgd._objectives.pointwise import RowLoss
from jaxgd._objectives.row_loss import read_loss
from jaxgd.losses import Loss
from jaxgd.targets import Target


def read_bounds(bounds: PyTree, packing: Packing) -> Nonsmooth:
    """Return the bounds on the flat parameters."""
    if bounds is None:
        return Nonsmooth()
    usage = "bounds must be (lower, upper), each None, a number, or shaped like init"
    require_two_sides(bounds, usage)
    like = packing.structure.unflatten(list(map(np.zeros, packing.shapes)))
    try:
        sides = [_flat_side(bounds[0], like, -np.inf), _flat_side(bounds[1], like, np.inf)]
    except (ValueError, TypeError) as error:
        raise InputError(f"{usage}: {error}") from None
    if any(map(is_traced, jax.tree.leaves(sides))):
        return Nonsmooth((Bounds(*(jnp.concatenate(side, dtype=float) for side in sides)),))
    lower, upper = (np.concatenate(side, dtype=np.float64) for side in sides)
    is_empty = ~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))
    if is_empty.any():
        index = is_empty.argmax()
        raise InputError(f"bounds for {packing.name(index)} allow no value: {lower[index]} to {upper[index]}")
    return Nonsmooth((Bounds(lower, upper),))


def _flat_side(side: PyTree, like: PyTree, infinite: float) -> list[Array]:
    """Return one flat array for each leaf of `like`."""
    if not isinstance(like, np.ndarray):
        return [flat for part, child in _children(side, like) for flat in _flat_side(part, child, infinite)]
    if is_traced(side):
        return [jnp.broadcast_to(side, like.shape).ravel()]
    cells = np.array(side, object)
    cells[cells == None] = infinite  # noqa: E711
    return [np.broadcast_to(cells.astype(float), like.shape).ravel()]


def _children(side: PyTree, like: PyTree) -> list[tuple[PyTree, PyTree]]:
    """Pair each child of `like` with its bound. A number or None covers a subtree; a dict may omit keys."""
    children, structure = jax.tree.flatten(like, is_leaf=lambda node: node is not like)
    if side is None or isinstance(side, int | float) or getattr(side, "shape", None) == ():
        return [(side, child) for child in children]
    if isinstance(like, tuple | list) and isinstance(side, tuple | list):
        return list(zip(side, like, strict=True))
    if isinstance(like, dict) and isinstance(side, dict):
        if unknown := side.keys() - like.keys():
            raise ValueError(f"init has no {unknown.pop()!r}")
        side = type(like)(zip(like, map(side.get, like), strict=True))
    return list(zip(structure.flatten_up_to(side), children, strict=True))  # type: ignore[attr-defined]


def box(penalty: Nonsmooth, n_params: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the upper bounds."""
    lower, upper = (np.asarray(penalty.project_on_domain(np.full(n_params, end))) for end in (-np.inf, np.inf))
    return lower, upper


def read_points(
    y: PyTree, weights: UserData, loss: Loss, shape: tuple[int, ...]
) -> tuple[RowLoss, Target, np.ndarray | None]:
    """Return the loss, the flat targets, and their weights if any. `shape` is that of the predictions."""
    has_several = isinstance(y, tuple) and all(map(np.ndim, y))
    given = np.shape(y[0] if has_several else y)
    if _squeezed(shape) not in ([], _squeezed(given)) or not math.prod(given):
        raise InputError(f"fun gives predictions of shape {shape}, but y has shape {given}")
    flat_y = tuple(map(np.ravel, y)) if has_several else np.ravel(y)
    target, weights, _ = read_targets(flat_y, _flat_weights(weights, given), math.prod(given), loss)
    if loss.classifies:
        target = target.in_order(category_order(y))
    if loss.extra or loss.outputs or target.outputs:
        raise InputError("fit_curve takes a loss of one output per point, with no parameters of its own")
    row_loss, _ = read_loss(loss, target.values, None, None)
    values = jax.tree.map(lambda array: array.astype(np.float64, copy=False).view(), target.values)
    return row_loss, target._replace(values=values), weights


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _flat_weights(weights: UserData, shape: tuple[int, ...]) -> np.ndarray | None:
    if weights is None:
        return None
    if np.shape(weights) not in (shape, shape[:1]):
        raise InputError(f"weights has shape {np.shape(weights)}, but y has shape {shape}")
    return np.broadcast_to(real_array("weights", weights).T, shape[::-1]).T.ravel()
