"""The public `minimize` and `fit_curve`."""

import numbers
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import jax
import numpy as np

from jaxgd import losses
from jaxgd._core import devices, tolerances
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.fitted_function import FittedFunction
from jaxgd._core.jax_internals import inside_transformation
from jaxgd._core.jit import double_precision, standard_promotion
from jaxgd._core.result import Result
from jaxgd._core.tiered import tiered
from jaxgd._design.blocks import Data
from jaxgd._design.checksum import Checksum
from jaxgd._fitting.blocked_curve import fit_in_blocks, suits_blocks
from jaxgd._fitting.cost_model import UPLOADED_CURVE_POINTS
from jaxgd._fitting.messages import INSIDE_TRANSFORMATION, require_success, result_of
from jaxgd._fitting.multistart import Starts, from_many_starts
from jaxgd._fitting.nonlinear_inputs import read_bounds, read_points
from jaxgd._fitting.nonlinear_remedies import Nonlinear, descend
from jaxgd._fitting.planner import device_for
from jaxgd._fitting.traced import minimize_traced
from jaxgd._inference.curve_data import CurveTrainingData
from jaxgd._io.types import UserData
from jaxgd._objectives.curve import CurveObjective
from jaxgd._objectives.function import Flat, FunctionObjective, FunctionTraits
from jaxgd._objectives.row_loss import read_x
from jaxgd._solvers.base import Solver
from jaxgd._solvers.optax_adapter import Optimiser
from jaxgd._solvers.run import Run, Settings
from jaxgd.model import CurveFit


def minimize(
    fun: Callable[..., PyTree],
    init: PyTree,
    *,
    args: tuple = (),
    bounds: PyTree = None,
    starts: PyTree = None,
    seed: int = 0,
    solver: Solver | Optimiser | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
) -> Result:
    """Minimise `fun(params, *args)` from `init`, which may be any pytree of numbers.

    Args:
        bounds: `(lower, upper)`; each None, a number, or shaped like `init`.
        starts: how many starting points to try (placed by `seed`), or a list of them.
        solver, max_steps, tol, progress: as for `fit`.

    >>> import jaxgd
    >>> run = jaxgd.minimize(lambda p: (p["a"] - 1) ** 2 + (p["b"] - p["a"]) ** 2, {"a": 0.0, "b": 5.0})
    >>> round(float(run.params["b"]), 9), run.converged
    (1.0, True)
    """
    settings = Settings.of(solver, max_steps, tol, progress, tolerances.FUNCTION_GAP)
    if inside_transformation():
        with standard_promotion():
            function, start = Flat.of("fun", fun, init, args)
            return _inside(*_objective(function, start, bounds), starts, settings)
    with double_precision():
        function, start = Flat.of("fun", fun, init, args)
        device = device_for(function)
        many_starts = _starts(function, starts, seed)
        with _running_on(device):
            objective, start = _objective(
                function if device is None else devices.upload(function, device), start, bounds
            )
            result = _outside(objective, np.asarray(start), many_starts, settings)
    require_success(result, settings)
    return result


def fit_curve(
    fun: Callable[[PyTree, PyTree], PyTree],
    x: PyTree,
    y: PyTree,
    init: PyTree,
    *,
    loss: str | Callable[..., PyTree] = "squared",
    weights: UserData = None,
    bounds: PyTree = None,
    starts: PyTree = None,
    seed: int = 0,
    solver: Solver | Optimiser | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
) -> CurveFit:
    """Minimise sum(w * loss(fun(params, x), y)) / sum(w), where `fun` predicts all the points at once.

    The other arguments are those of `minimize` and `fit`.

    >>> import jax.numpy as jnp, numpy as np, jaxgd
    >>> x = np.linspace(0, 4, 9)
    >>> decay = lambda p, x: p["size"] * jnp.exp(-p["rate"] * x)
    >>> curve = jaxgd.fit_curve(decay, x, 3 * np.exp(-x / 2), {"size": 1, "rate": 1})
    >>> round(float(curve.params["rate"]), 9)
    0.5
    """
    settings = Settings.of(solver, max_steps, tol, progress, tolerances.CURVE_GAP)
    definition = losses.resolve(loss)
    if inside_transformation():
        raise InputError("fit_curve does not run inside a JAX transformation; minimize does")
    with double_precision():
        x = read_x(x)
        function, start = Flat.of("fun", fun, init, (x,))
        row_loss, target, weights = read_points(y, weights, definition, function.traced.shape)
        n_points = len(jax.tree.leaves(target.values)[0])
        shares = np.float64(1 / n_points) if weights is None else weights / weights.sum(dtype=float)
        penalty = read_bounds(bounds, function.packing)
        objective = CurveObjective(function, row_loss, target.values, shares, penalty, definition is losses.squared)
        start = np.asarray(penalty.project_on_domain(start))
        device = device_for(function)
        many_starts = _starts(function, starts, seed)
        objective = devices.fetched(objective)
        with _running_on(device):
            in_blocks = starts is None and suits_blocks(objective, len(start), settings)
            if in_blocks and (run := fit_in_blocks(objective, fun, x, start, settings)):
                result = result_of(run, function.packing.unpack)
            else:
                placed = objective if n_points < UPLOADED_CURVE_POINTS else jax.device_put(objective)
                result = _outside(placed, start, many_starts, settings)
        flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result.params)])
    ended = Run(flat, result.value, result.status, np.zeros((0, 2)))
    checksum = Checksum.of(Data(function.arrays, target.values, weights))
    training_data = CurveTrainingData(
        definition, ended, [], objective, weights, checksum=checksum, classes=target.classes
    )
    fitted = FittedFunction("fun", fun, (result.params, x), function.traced)
    definition = definition.with_mean(losses.fixed_mean(definition.mean, ()))
    curve = CurveFit(**vars(result), fun=fun, fitted=fitted, loss=definition, training_data=training_data)
    require_success(curve, settings)
    return curve


def _running_on(device: jax.Device | None) -> AbstractContextManager:
    return nullcontext() if device is None else jax.default_device(device)


def _starts(function: Flat, starts: PyTree, seed: int) -> Starts | None:
    """Return the starts with the device to run them on. Together they may repay an accelerator where one does not."""
    if starts is None:
        return None
    count = starts if isinstance(starts, numbers.Integral) else operator.length_hint(starts, 1)
    return Starts(starts, seed, device_for(function, int(count)))


def _objective(function: Flat, start: Array, bounds: PyTree) -> tuple[FunctionObjective, Array]:
    """Return the objective, and the start moved within the bounds."""
    function.require_scalar()
    penalty = read_bounds(bounds, function.packing)
    start = penalty.project_on_domain(start)
    return FunctionObjective(function, FunctionTraits(penalty, start, _value(function, start))), start


@tiered
def _value(function: Flat, params: Array) -> Array:
    return function(params).reshape(())


def _inside(objective: FunctionObjective, start: Array, starts: PyTree, settings: Settings) -> Result:
    if starts is not None:
        raise InputError("starts does not work inside a JAX transformation; vmap over init instead")
    run = minimize_traced(objective, start, settings)
    fields = {name: getattr(run, name) for name in ("value", "status", "steps", "method")}
    return Result(objective.function.packing.unpack(run.params), message=INSIDE_TRANSFORMATION, history=None, **fields)


def _outside(objective: Nonlinear, start: np.ndarray, starts: Starts | None, settings: Settings) -> Result:
    if starts is not None:
        return from_many_starts(objective, start, starts, settings)
    return result_of(descend(objective, start, settings), objective.function.packing.unpack)
