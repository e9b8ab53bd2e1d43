"""The public `fit_curve`."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

from jaxgd import losses
from jaxgd._api.nonlinear import read_starts, running_on, solved, whole_params
from jaxgd._core import devices, tolerances
from jaxgd._core.backend import PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.fitted_function import FittedFunction
from jaxgd._core.jax_internals import inside_transformation
from jaxgd._core.jit import double_precision
from jaxgd._core.partition import Partition
from jaxgd._core.result import Result
from jaxgd._design.blocks import Data
from jaxgd._design.checksum import Checksum
from jaxgd._fitting.blocked_curve import fit_in_blocks, suits_blocks
from jaxgd._fitting.cost_model import UPLOADED_CURVE_POINTS
from jaxgd._fitting.curve_points import read_points
from jaxgd._fitting.messages import require_success, result_of
from jaxgd._fitting.nonlinear_inputs import Restrictions
from jaxgd._fitting.planner import device_for
from jaxgd._fitting.validation import GivenPenalty
from jaxgd._inference.curve_data import CurveTrainingData
from jaxgd._io.types import UserData
from jaxgd._objectives.curve import CurveObjective
from jaxgd._objectives.flat import Flat
from jaxgd._objectives.row_loss import read_x
from jaxgd._solvers.base import Solver
from jaxgd._solvers.optax_adapter import Optimiser
from jaxgd._solvers.run import Settings
from jaxgd.model import CurveFit


def fit_curve(
    fun: Callable[[PyTree, PyTree], PyTree],
    x: PyTree,
    y: PyTree,
    init: PyTree,
    *,
    loss: str | Callable[..., PyTree] = "squared",
    weights: UserData = None,
    sigma: UserData = None,
    bounds: PyTree = None,
    fixed: PyTree = None,
    constraints: object | Sequence = None,
    l1: PyTree = 0,
    penalty: GivenPenalty = None,
    starts: PyTree = None,
    seed: int = 0,
    solver: Solver | Optimiser | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
) -> CurveFit:
    """Minimise sum(w * loss(fun(params, x), y)) / sum(w), where `fun` predicts all the points at once.

    Args:
        y: an array, which may be complex; or for several data sets, a pytree like the one that `fun` returns.
        loss: under one with a log link, such as "poisson", `fun` gives the mean of y, not its logarithm.
        sigma: the known standard deviation of each y, or their covariance matrix. The summary does not rescale it.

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
        partition, params = Partition.of(init.params if isinstance(init, Result) else init, fits_integers=True)
        of_parameters = partition.of_parameters(fun)
        function, start = Flat.of("fun", of_parameters, params, (x,), is_narrow=bool(partition.types))
        points = read_points(y, weights, sigma, definition, function.traced)
        restrictions = Restrictions(bounds, fixed, constraints, l1, penalty)
        nonsmooth, added, penalties = restrictions.read(function.packing, partition, start)
        objective = CurveObjective(
            function,
            points.loss,
            points.target.values,
            points.shares,
            nonsmooth,
            squared=definition is losses.squared,
            has_log_link=definition.has_log_link,
            whitening=points.whitening,
            added=added,
        )
        start = np.asarray(nonsmooth.project_on_domain(start))
        device = device_for(function)
        many_starts = read_starts(function, partition, starts, seed)
        objective = devices.fetched(objective)
        with running_on(device):
            in_blocks = starts is None and suits_blocks(objective, len(start), settings)
            if in_blocks and (run := fit_in_blocks(objective, of_parameters, x, start, settings)):
                result = result_of(run, partial(whole_params, function.packing, partition))
            else:
                placed = objective if points.size < UPLOADED_CURVE_POINTS else jax.device_put(objective)
                result, run = solved(placed, partition, start, many_starts, settings)
    training_data = CurveTrainingData(
        definition,
        run._replace(records=run.records[:0], state=None, diagnostics=None),
        [],
        objective,
        points.weights,
        penalties,
        checksum=Checksum.of(Data(function.arrays, points.target.values, points.weights)),
        classes=points.target.classes,
        known_errors=points.known_errors,
    )
    fitted = FittedFunction("fun", of_parameters, (function.packing.unpack(run.params), x), function.traced)
    mean = None if definition.has_log_link else losses.fixed_mean(definition.mean, ())
    curve = CurveFit(
        **vars(result),
        fun=fun,
        fitted=fitted,
        partition=partition,
        loss=definition.with_mean(mean),
        training_data=training_data,
    )
    require_success(curve, settings)
    return curve
