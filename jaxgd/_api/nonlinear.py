"""The public `minimize` and `fit_curve`."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import losses
from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError
from jaxgd._core.fitted_function import FittedFunction
from jaxgd._core.jax_internals import inside_transformation
from jaxgd._core.jit import double_precision, jit
from jaxgd._core.protocols import Query
from jaxgd._core.result import Minimum, Result, Status
from jaxgd._design.blocks import Data
from jaxgd._design.checksum import Checksum
from jaxgd._fitting import multistart as many
from jaxgd._fitting import nonlinear_inputs as inputs
from jaxgd._fitting.blocked_curve import fit_in_blocks
from jaxgd._fitting.nonlinear import FEW, Nonlinear, choose_solver, descend
from jaxgd._inference.curve_data import CurveTrainingData
from jaxgd._objectives.curve import CurveGoal, CurveObjective
from jaxgd._objectives.function import Flat, FunctionGoal, FunctionObjective
from jaxgd._objectives.observations import read_x
from jaxgd._solvers import implicit_diff as transformed
from jaxgd._solvers.run import Outcome, Settings, require_success, result_of
from jaxgd.model import CurveFit

DEFAULT_TOL = 1e-14
CURVE_TOL = 1e-16  # Gauss-Newton converges linearly, so its last step gains fewer digits
FEW_POINTS = 4096  # which are quicker to hand to each compiled call than to place on the device once


def minimize(
    fun: Callable[..., Any],
    init: Any,
    *,
    args: tuple = (),
    bounds: Any = None,
    starts: Any = None,
    seed: int = 0,
    solver: Any = None,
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
    settings, inside = (Settings.of(solver, max_steps, tol, progress, DEFAULT_TOL), inside_transformation())
    with nullcontext() if inside else double_precision():
        function, start = Flat.of("fun", fun, init, args)
        function.require_scalar()
        penalty = inputs.read_bounds(bounds, function.packing)
        start = penalty.feasible(start)
        objective = FunctionObjective(function, FunctionGoal(penalty, start, _value(function, start)))
        if inside:
            return _inside(objective, start, starts, settings)
        result = _outside(objective, start, starts, seed, settings)
    require_success(result, settings)
    return result


def fit_curve(
    fun: Callable[[Any, Any], Any],
    x: Any,
    y: Any,
    init: Any,
    *,
    loss: str | Callable[..., Any] = "squared",
    weights: Any = None,
    bounds: Any = None,
    starts: Any = None,
    seed: int = 0,
    solver: Any = None,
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
    settings, definition = Settings.of(solver, max_steps, tol, progress, CURVE_TOL), losses.resolve(loss)
    if inside_transformation():
        raise InputError("fit_curve does not run inside a JAX transformation; minimize does")
    with double_precision():
        x = read_x(x)
        function, start = Flat.of("fun", fun, init, (x,))
        row_loss, target, weights = inputs.read_points(y, weights, definition, function.traced.shape)
        targets = target.values
        count = len(jax.tree.leaves(targets)[0])
        shares = np.float64(1 / count) if weights is None else weights / weights.sum(dtype=float)
        penalty = inputs.read_bounds(bounds, function.packing)
        squared = definition is losses.squared
        objective = CurveObjective(function, row_loss, targets, shares, CurveGoal(penalty), squared)
        start = np.asarray(penalty.feasible(start))
        outcome = fit_in_blocks(objective, fun, x, start, settings) if starts is None else None
        if outcome is None:
            placed = objective if count < FEW_POINTS else jax.device_put(objective)
            result = _outside(placed, start, starts, seed, settings)
        else:
            result = result_of(outcome, function.packing.unpack)
        flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result.params)])
    ended = Outcome(flat, result.value, result.status, np.zeros((0, 2)), None)
    checksum = Checksum.of(Data(function.arrays, targets, weights))
    training_data = CurveTrainingData(
        definition, ended, [], objective, weights, checksum=checksum, classes=target.classes
    )
    fitted = FittedFunction("fun", fun, (result.params, x), function.traced)
    definition = definition.with_mean(losses.fixed_mean(definition.mean, ()))
    result = CurveFit(**vars(result), fun=fun, fitted=fitted, loss=definition, training_data=training_data)
    require_success(result, settings)
    return result


@jit
def _value(function: Flat, params: Array) -> Array:
    return function(params).reshape(())


def _inside(objective: FunctionObjective, start: Array, starts: Any, settings: Settings) -> Result:
    if starts is not None:
        raise InputError("starts does not work inside a JAX transformation; vmap over init instead")
    solver, dense = choose_solver(objective, len(start), settings), len(start) <= FEW
    found = transformed.solve(objective, solver, jnp.asarray(start), settings, dense)
    x, status = transformed.with_derivatives(objective, found.params, dense), found.status
    x = transformed.differentiable_if(status == Status.CONVERGED, x, (start, solver))
    if solver.uses_hessian:
        status = jnp.where(
            (status == Status.CONVERGED) & (found.state.memory.gauges.bent > 0), Status.LOCAL_MINIMUM, status
        )
    value = objective.evaluate(Query.first(x), False).value
    return Result(objective.function.packing.unpack(x), value, status, transformed.MESSAGE, found.steps, None)


def _outside(objective: Nonlinear, start: Array, starts: Any, seed: int, settings: Settings) -> Result:
    packing, start = objective.function.packing, np.asarray(start)
    if starts is None:
        return result_of(descend(objective, start, settings), packing.unpack)
    points = many.place(starts, start, packing, inputs.box(objective.goal.penalty, len(start)), seed)
    outcomes = many.run_all(objective, points, settings)
    best = _finish_leader(objective, outcomes, settings)
    found = many.basins(objective, outcomes, points)
    if best.converged and len(found) > 1:
        best = best._replace(status=Status.LOCAL_MINIMUM)
    result = result_of(best, packing.unpack)

    notes = [f"Best reached by {len(found[0].members)} of {len(points)} starts."] if found else []
    if len(found) > 1:
        notes.append(f"They found {len(found)} distinct minima.")
    if failed := sum(not each.converged for each in outcomes):
        notes.append(f"{failed} did not converge.")
    if any(each.status == Status.UNBOUNDED for each in outcomes):
        notes.append("From some starts the objective falls without end.")
    minima = [Minimum(packing.unpack(basin.best.params), basin.best.value, sorted(basin.members)) for basin in found]
    runs = [result_of(each, packing.unpack) for each in outcomes]
    return replace(result, message=" ".join([result.message, *notes]), minima=minima, runs=runs)


def _finish_leader(objective: Nonlinear, outcomes: list[Outcome], settings: Settings) -> Outcome:
    """Take the lowest start to full accuracy, in place. If it proves to be no minimum, take the next."""
    order = sorted(
        range(len(outcomes)), key=lambda i: outcomes[i].value if math.isfinite(outcomes[i].value) else math.inf
    )
    usable = [index for index in order if outcomes[index].status <= Status.STALLED]
    if not usable:
        if any(each.status == Status.UNBOUNDED for each in outcomes):
            return next(each for each in outcomes if each.status == Status.UNBOUNDED)
        return descend(objective, outcomes[0].params if outcomes[0].path is None else outcomes[0].path[0], settings)
    # Unfinished starts that lead get a few tries; after that, only finished ones are worth one.
    for rank, index in enumerate(usable):
        leader = outcomes[index]
        if rank >= 3 and not leader.converged:
            continue
        finished = descend(objective, leader.params, many.leader_settings(settings, leader))
        outcomes[index] = finished._replace(records=np.concatenate([leader.records[:-1], finished.records]))
        if finished.converged or (settings.max_steps is not None and finished.status == Status.MAX_STEPS):
            return outcomes[index]
    return outcomes[usable[0]]
