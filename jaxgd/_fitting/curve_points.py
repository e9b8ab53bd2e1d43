"""A curve's targets with their weights or errors, checked and made flat."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxgd import losses
from jaxgd._core.arrays import real_array, reject
from jaxgd._core.backend import PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.packing import real_parts
from jaxgd._core.traced import Traced
from jaxgd._io.arrays import read_targets
from jaxgd._io.tables.columns import category_order
from jaxgd._io.types import UserData
from jaxgd._objectives.pointwise import RowLoss
from jaxgd._objectives.row_loss import read_loss
from jaxgd.targets import Target

_ASYMMETRY = 1e-6  # of the product of two standard deviations: what rounding may leave in a covariance matrix


class KnownErrors(NamedTuple):
    """What a summary needs of `sigma`."""

    variance: float  # of a point of weight 1
    log_determinant: float  # of the covariance of the points that count


class Points(NamedTuple):
    """The flat data of a curve."""

    loss: RowLoss
    target: Target
    weights: np.ndarray | None
    whitening: np.ndarray | None = None  # see `CurveObjective`
    known_errors: KnownErrors | None = None

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.target.values)[0])

    @property
    def shares(self) -> np.ndarray | np.float64:
        """The weights, summing to 1."""
        return np.float64(1 / self.size) if self.weights is None else self.weights / self.weights.sum(dtype=float)


def read_points(y: PyTree, weights: UserData, sigma: UserData, loss: losses.Loss, function: Traced) -> Points:
    """Return the points that the function's flat output predicts."""
    if sigma is not None and weights is not None:
        raise InputError("give sigma or weights, not both. A sigma of inf leaves a point out")
    if sigma is not None and loss is not losses.squared:
        raise InputError("sigma is for least squares. With another loss, give weights, or divide fun and y by sigma")
    count = math.prod(function.shape)
    if (result := function.program.result) is not None:
        y = _like_result("y", y, result, is_target=True)
        weights = None if weights is None else _like_result("weights", weights, result)
        is_covariance = getattr(sigma, "shape", None) == (count, count)
        sigma = sigma if sigma is None or is_covariance else _like_result("sigma", sigma, result)
    elif isinstance(y, dict):
        raise InputError("y is a dict of data sets, so fun must return one with the same keys")

    has_several = isinstance(y, tuple) and all(map(np.ndim, y))
    shape = np.shape(y[0] if has_several else y)
    if _squeezed(function.shape) not in ([], _squeezed(shape)) or not math.prod(shape):
        raise InputError(f"fun gives predictions of shape {function.shape}, but y has shape {shape}")
    flat_y = tuple(map(np.ravel, y)) if has_several else np.ravel(y)
    weights, whitening, known = (
        (_by_point("weights", weights, shape), None, None) if sigma is None else _read_sigma(sigma, shape)
    )
    target, weights, _ = read_targets(flat_y, weights, math.prod(shape), loss)
    if loss.classifies:
        target = target.in_order(category_order(y))
    if loss.extra or loss.outputs or target.outputs:
        raise InputError("fit_curve takes a loss of one output per point, with no parameters of its own")
    row_loss, _ = read_loss(loss, target.values, None, None)
    values = jax.tree.map(lambda array: array.astype(np.float64, copy=False).view(), target.values)
    return Points(
        row_loss, target._replace(values=values if whitening is None else whitening @ values), weights, whitening, known
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _by_point(name: str, given: UserData, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return a flat value for each point, from one for each point or for each row of y."""
    if given is None:
        return None
    if np.shape(given) not in (shape, shape[:1]):
        raise InputError(f"{name} has shape {np.shape(given)}, but y has shape {shape}")
    return np.broadcast_to(real_array(name, given).T, shape[::-1]).T.ravel()


def _like_result(name: str, given: PyTree, result: PyTree, is_target: bool = False) -> np.ndarray:
    """Return a pytree like the function's result as one real vector. A real weight serves both complex parts."""
    structure: PyTree
    leaves, structure = jax.tree.flatten(result)
    if isinstance(result, tuple | list) and isinstance(given, tuple | list) and not hasattr(result, "_fields"):
        given = type(result)(given)
    try:
        parts = [given] * len(leaves) if np.isscalar(given) and not is_target else structure.flatten_up_to(given)
    except ValueError:
        raise InputError(f"{name} must have the structure of what fun returns, {structure}") from None

    def flat(part: PyTree, leaf: jax.ShapeDtypeStruct) -> list:
        is_given_complex = np.iscomplexobj(part)
        if is_given_complex and not np.iscomplexobj(leaf):
            raise InputError(f"{name} is complex, but fun gives real predictions")
        if is_target and np.iscomplexobj(leaf) and not is_given_complex:
            raise InputError("fun gives complex predictions, but y is real; return their real part or their modulus")
        values = np.ma.filled(part, np.nan) if is_given_complex else real_array(name, part)
        if _squeezed(values.shape) != _squeezed(leaf.shape) and (is_target or values.ndim):
            raise InputError(f"fun gives predictions of shape {leaf.shape}, but {name} has shape {values.shape}")
        if np.iscomplexobj(leaf) and not is_given_complex:
            return 2 * [np.resize(values, leaf.size)]
        return real_parts(np.resize(values, leaf.size))

    return np.concatenate([piece for pair in zip(parts, leaves, strict=True) for piece in flat(*pair)])


def _read_sigma(given: UserData, shape: tuple[int, ...]) -> tuple[np.ndarray | None, np.ndarray | None, KnownErrors]:
    """Return the weights or the whitening matrix that the errors amount to."""
    sigma = real_array("sigma", given).astype(float)
    count = math.prod(shape)
    if sigma.shape == (count, count) != shape:
        return None, *_whitening(sigma)
    flat = _by_point("sigma", sigma if sigma.ndim else np.full(shape, sigma), shape)
    assert flat is not None
    reject("sigma", flat, ~(flat > 0), "it must be above 0", ("point",))
    if np.isinf(flat).all():
        raise InputError("sigma is infinite at every point, so none counts")
    least = flat.min()  # weights of at most 1 cannot overflow, whatever the units
    return (least / flat) ** 2, None, KnownErrors(least**2, 2 * np.log(flat[np.isfinite(flat)]).sum())


def _whitening(covariance: np.ndarray) -> tuple[np.ndarray, KnownErrors]:
    from scipy import linalg

    reject("sigma", covariance, ~np.isfinite(covariance), "it must be finite")
    deviations = np.sqrt(np.abs(covariance.diagonal()))
    if (np.abs(covariance - covariance.T) > _ASYMMETRY * np.outer(deviations, deviations)).any():
        raise InputError("sigma is a covariance matrix, so it must be symmetric")
    try:
        lower = linalg.cholesky(covariance, lower=True)
    except linalg.LinAlgError:
        raise InputError("sigma is a covariance matrix, so it must be positive definite") from None
    whitening = linalg.solve_triangular(lower, np.eye(len(lower)), lower=True)
    return whitening, KnownErrors(1.0, 2 * np.log(lower.diagonal()).sum())
