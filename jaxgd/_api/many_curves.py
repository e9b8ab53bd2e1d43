"""The public `fit_curves`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from jaxgd import losses
from jaxgd._core import devices, tolerances
from jaxgd._core.arrays import real_array, reject
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.errors import InputError, listed, warn
from jaxgd._core.jax_internals import inside_transformation
from jaxgd._core.jit import double_precision
from jaxgd._core.packing import in_order, is_number_list, outline_of
from jaxgd._core.partition import Partition
from jaxgd._core.result import has_converged
from jaxgd._design.placement import stays_resident
from jaxgd._design.resident import committed
from jaxgd._fitting.many_curves import Curves, device_for_curves, fit_all
from jaxgd._fitting.nonlinear_inputs import Restrictions, read_fixed
from jaxgd._io.types import MATRIX_NDIM, UserData
from jaxgd._objectives.curve import CurveObjective
from jaxgd._objectives.flat import Flat
from jaxgd._objectives.row_loss import read_loss, read_x
from jaxgd._solvers.run import Settings

MOST_PARAMS = 200  # of one curve


@dataclass(frozen=True, eq=False)
class CurveFits:
    """The result of `fit_curves`. Each array has a row for each curve."""

    params: PyTree  # shaped like `init`; NaN for a curve that could not start
    stderr: PyTree  # classical; NaN where no formula holds
    value: np.ndarray  # half the weighted mean of the squared residuals
    status: np.ndarray  # the values of `jaxgd.Status`
    chi2: np.ndarray | None = None  # with `sigma`

    @property
    def converged(self) -> np.ndarray:
        return np.asarray(has_converged(self.status))


def fit_curves(
    fun: Callable[[PyTree, PyTree], PyTree],
    x: PyTree,
    y: PyTree,
    init: PyTree,
    *,
    weights: UserData = None,
    sigma: UserData = None,
    bounds: PyTree = None,
    fixed: PyTree = None,
    tol: float | None = None,
    progress: bool | None = None,
) -> CurveFits:
    """Fit `fun(params, x)` to each row of `y` by least squares. A curve that fails spoils no other.

    Args:
        fun: predicts all the points of one curve, as for `fit_curve`.
        x: an array or a pytree of them. One that has the shape of `y` gives each curve its own row.
        y: of shape (curves, points).
        init: a pytree whose leaves have a row for each curve. A single number serves all the curves.
        weights: per point, or shaped like `y`. A point of weight 0 is ignored, whatever its y.
        sigma: known standard deviations, in place of weights. The standard errors are then not rescaled.
        bounds: `(lower, upper)`, for the parameters of one curve.
        fixed: names or a mask, as for `fit_curve`. Each curve keeps its own starting values of these.
        tol, progress: as for `fit`.

    >>> import jax.numpy as jnp, numpy as np, jaxgd
    >>> x = np.linspace(0, 4, 9)
    >>> y = 3 * np.exp(-np.outer([0.5, 2], x))
    >>> fits = jaxgd.fit_curves(lambda p, x: p["size"] * jnp.exp(-p["rate"] * x), x, y, {"size": y[:, 0], "rate": 1})
    >>> fits.params["rate"].round(9), fits.converged
    (array([0.5, 2. ]), array([ True,  True]))
    """
    settings = Settings.of(None, None, tol, progress, tolerances.MANY_CURVES_GAP)
    if inside_transformation():
        raise InputError("fit_curves does not run inside a JAX transformation; minimize does")
    with double_precision():
        mask = np.ma.getmask(y) if isinstance(y, np.ma.MaskedArray) else np.False_
        y = _read_y(y)
        weights = _read_weights(weights if sigma is None else _precisions(sigma, weights, y.shape), y.shape, mask)
        per_curve = _read_init(init, len(y))
        x = _read_inputs(x, y.shape, weights)
        own_inputs = {place: leaf for place, leaf in enumerate(jax.tree.leaves(x)) if leaf.shape == y.shape}
        first_x = jax.tree.map(lambda leaf: leaf[0] if leaf.shape == y.shape else leaf, x)
        of_one_curve = in_order(jax.tree.map(lambda leaf: np.ones(leaf.shape[1:]), per_curve), outline_of(init))
        function, first = Flat.of("fun", fun, of_one_curve, (first_x,))
        _require_one_curve(function, len(first), y.shape[1])

        penalty = Restrictions(bounds).read(function.packing, Partition.of(per_curve, fits_integers=True)[0], first)[0]
        starts = function.packing.join([leaf.reshape(len(y), -1) for leaf in jax.tree.leaves(per_curve)]).astype(float)
        row_loss, _ = read_loss(losses.squared, np.zeros(1), None, None)
        objective = CurveObjective(function, row_loss, None, 0.0, penalty, squared=True)
        is_fixed = read_fixed(fixed, function.packing)
        projected = np.asarray(penalty.project_on_domain(starts))
        reject(
            "init",
            np.asarray(starts),
            is_fixed & (projected != starts),
            "it is fixed, but outside its bounds",
            ("curve", "parameter"),
        )
        curves = Curves(
            objective, y, weights, own_inputs, is_fixed if is_fixed.any() else None, has_known_errors=sigma is not None
        )
        with devices.on_host() as accelerator, jax.default_device(device_for_curves(curves, accelerator)):
            found = fit_all(curves, projected, settings)
    unpack = function.packing.unpack
    chi2 = None if sigma is None or weights is None else 2 * found.value * weights.sum(-1)
    fits = CurveFits(unpack(found.params), unpack(found.stderr), found.value, found.status, chi2)
    if len(failed := np.flatnonzero(~fits.converged)):
        warn(f"{len(failed):,} of {len(y):,} curves did not converge: {listed(map(str, failed))}. See `status`.")
    return fits


def _read_y(given: UserData) -> Array:
    y = committed(given) if stays_resident(given) and len(given.devices()) == 1 else real_array("y", given)
    if y.ndim != MATRIX_NDIM or not y.size:
        raise InputError(f"y has shape {y.shape}; it must have a row for each curve and a column for each point")
    return y


def _read_init(init: PyTree, n_curves: int) -> PyTree:
    """Return the starting points with a row for each curve in every leaf."""

    def per_curve(leaf: PyTree) -> np.ndarray:
        values = real_array("init", leaf)
        if values.ndim and len(values) != n_curves:
            raise InputError(
                f"init holds an array of shape {values.shape}, but there are {n_curves:,} curves. "
                "Give each array a row for each curve; np.tile(start, (len(y), 1)) repeats one start"
            )
        return values if values.ndim else np.full(n_curves, values)

    if is_number_list(init) and np.ndim(init) == 1:
        raise InputError(
            "init is a list of numbers, which could be of one curve or of all. "
            "Give an array with a row for each curve, or a tuple or a dict to start all the curves alike"
        )
    return jax.tree.map(per_curve, init, is_leaf=is_number_list)


def _read_inputs(x: PyTree, shape: tuple[int, ...], weights: np.ndarray | None) -> PyTree:
    """Return x as `fit_curve` reads it. A curve's own x may be NaN at a point of no weight, and is filled in there."""

    def filled(leaf: PyTree) -> PyTree:
        if np.shape(leaf) != shape:
            return leaf
        values = real_array("x", leaf)
        if weights is None or values.dtype.kind != "f":
            return values
        heaviest = np.broadcast_to(weights, shape).argmax(1)
        stand_in = np.nan_to_num(values[np.arange(len(values)), heaviest])  # a value that the function can take
        return np.where(np.isnan(values) & (weights == 0), stand_in[:, None], values)

    return read_x(jax.tree.map(filled, x, is_leaf=is_number_list))


def _require_one_curve(function: Flat, n_params: int, n_points: int) -> None:
    if function.traced.program.result is not None:
        raise InputError("fit_curves needs fun to return one real array; fit_curve takes complex data and several sets")
    shape = function.traced.shape
    if np.prod(shape) not in (1, n_points):
        raise InputError(f"fun gives predictions of shape {shape}, but each curve has {n_points} points")
    if n_params > MOST_PARAMS:
        raise InputError(f"fit_curves takes up to {MOST_PARAMS} parameters a curve, not {n_params:,}; use fit_curve")


def _precisions(given: UserData, weights: UserData, shape: tuple[int, ...]) -> np.ndarray:
    if weights is not None:
        raise InputError("give sigma or weights, not both. A sigma of inf leaves a point out")
    sigma = real_array("sigma", given).astype(float)
    if sigma.shape not in ((), shape, shape[1:]):
        raise InputError(
            f"sigma has shape {sigma.shape}; give one number, one for each point, or the shape of y, {shape}"
        )
    reject("sigma", sigma, ~(sigma > 0), "it must be above 0", ("curve", "point")[-sigma.ndim :])
    return np.broadcast_to(sigma, sigma.shape or shape[1:]) ** -2


def _read_weights(given: UserData, shape: tuple[int, ...], is_masked: np.ndarray | np.bool_) -> np.ndarray | None:
    """Return a weight for each point or for each cell of y; None if all count alike."""
    if given is None:
        return ~np.asarray(is_masked) if is_masked.any() else None
    weights = real_array("weights", given)
    if weights.shape not in (shape, shape[1:]):
        raise InputError(f"weights has shape {weights.shape}; give one for each point, or the shape of y, {shape}")
    is_valid = (weights >= 0) & (weights < np.inf)
    reject("weights", weights, ~is_valid, "they must be finite and >= 0", ("curve", "point")[-weights.ndim :])
    return np.where(is_masked, 0, weights) if is_masked.any() else weights
