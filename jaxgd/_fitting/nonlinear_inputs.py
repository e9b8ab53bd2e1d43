"""The arguments of `minimize` and `fit_curve`, checked and made flat."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import real_array
from jaxgd._core.backend import Array
from jaxgd._core.bounds import require_two_sides
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.nonsmooth import Bounds, Penalty
from jaxgd._core.packing import Packing
from jaxgd._io.arrays import read_targets
from jaxgd._io.tables.columns import category_order
from jaxgd._objectives.observations import read_loss
from jaxgd._objectives.pointwise import RowLoss
from jaxgd.losses import Loss
from jaxgd.targets import Target


def read_bounds(bounds: Any, packing: Packing) -> Penalty:
    if bounds is None:
        return Penalty()
    usage = "bounds must be (lower, upper), each None, a number, or shaped like init"
    require_two_sides(bounds, usage)
    like = packing.structure.unflatten([np.zeros(shape) for shape in packing.shapes])
    try:
        sides = [_flat_side(side, like, far) for side, far in zip(bounds, (-np.inf, np.inf), strict=True)]
    except (ValueError, TypeError) as error:
        raise InputError(f"{usage}: {error}") from None
    if any(is_traced(leaf) for side in sides for leaf in side):
        return Penalty((Bounds(*(jnp.concatenate(side, dtype=float) for side in sides)),))
    lower, upper = (np.concatenate(side, dtype=np.float64) for side in sides)
    for index in np.flatnonzero(~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))):
        raise InputError(f"bounds for {packing.name(index)} allow no value: {lower[index]} to {upper[index]}")
    return Penalty((Bounds(lower, upper),))


def _flat_side(side: Any, like: Any, far: float) -> list[Array]:
    """One flat array per leaf. A number or None covers a whole subtree, and a dict may leave keys out."""
    if isinstance(like, np.ndarray):
        if is_traced(side):
            return [jnp.broadcast_to(side, like.shape).ravel()]
        cells = np.array(side, object)
        cells[cells == None] = far  # noqa: E711
        return [np.broadcast_to(cells.astype(float), like.shape).ravel()]
    if side is None or isinstance(side, int | float) or getattr(side, "shape", None) == ():
        return [flat for leaf in jax.tree.leaves(like) for flat in _flat_side(side, leaf, far)]
    if isinstance(like, dict) and isinstance(side, dict):
        if unknown := side.keys() - like.keys():
            raise ValueError(f"init has no {unknown.pop()!r}")
        side = type(like)((key, side.get(key)) for key in like)
    elif isinstance(like, tuple | list) and isinstance(side, tuple | list):
        return [flat for pair in zip(side, like, strict=True) for flat in _flat_side(*pair, far)]
    structure: Any
    children, structure = jax.tree.flatten(like, is_leaf=lambda node: node is not like)
    return [
        flat for pair in zip(structure.flatten_up_to(side), children, strict=True) for flat in _flat_side(*pair, far)
    ]


def box(penalty: Penalty, size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(penalty.feasible(np.full(size, -np.inf))), np.asarray(penalty.feasible(np.full(size, np.inf)))


def read_points(y: Any, weights: Any, loss: Loss, shape: tuple[int, ...]) -> tuple[RowLoss, Target, Array]:
    """The loss, the flat targets, and their weights if any. `shape` is that of the predictions."""
    several = isinstance(y, tuple) and all(np.ndim(part) for part in y)
    given = np.shape(y[0] if several else y)
    if [n for n in shape if n != 1] not in ([], [n for n in given if n != 1]) or not math.prod(given):
        raise InputError(f"fun gives predictions of shape {shape}, but y has shape {given}")
    if weights is not None:
        if np.shape(weights) not in (given, given[:1]):
            raise InputError(f"weights has shape {np.shape(weights)}, but y has shape {given}")
        weights = np.broadcast_to(real_array("weights", weights).T, given[::-1]).T.ravel()
    target, weights, _ = read_targets(
        tuple(map(np.ravel, y)) if several else np.ravel(y), weights, math.prod(given), loss
    )
    if loss.classifies:
        target = target.in_order(category_order(y))
    if loss.extra or loss.outputs or target.outputs:
        raise InputError("fit_curve takes a loss of one output per point, with no parameters of its own")
    row_loss, _ = read_loss(loss, target.values, None, None)
    values = jax.tree.map(lambda array: array.astype(np.float64, copy=False).view(), target.values)
    return row_loss, target._replace(values=values), weights
