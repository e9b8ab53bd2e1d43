"""From one start to a minimum, with a second look wherever curvature alone cannot tell."""

from dataclasses import replace

import jax
import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError
from jaxgd._core.jit import jit
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Query, evaluate
from jaxgd._core.result import Status
from jaxgd._objectives.curve import CurveObjective
from jaxgd._objectives.function import FunctionObjective
from jaxgd._objectives.pointwise import kink_width
from jaxgd._solvers.base import Solver
from jaxgd._solvers.convergence import NEWTON_LIMIT
from jaxgd._solvers.lbfgs import LBFGS
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.optax_adapter import as_solver
from jaxgd._solvers.run import Outcome, Settings, explain_rate, run_first_order, run_newton
from jaxgd._solvers.smoothing import Smoothing

Nonlinear = FunctionObjective | CurveObjective
FEW = 200  # parameters for which Newton is the default; an autodiff Hessian costs a gradient for each
_REACH = np.r_[2.0 ** np.arange(0, 48, 2), -(2.0 ** np.arange(0, 48, 2))]


def choose_solver(objective: Nonlinear, size: int, settings: Settings) -> Solver:
    solver = as_solver(settings.solver or (Newton() if size <= FEW else LBFGS()), objective.function.packing)
    if getattr(solver, "batch_size", None) is not None:
        raise InputError("batch_size needs rows to draw from, so it works only with fit")
    if solver.uses_hessian and size > NEWTON_LIMIT:
        raise InputError(f"Newton() takes up to {NEWTON_LIMIT:,} parameters, not {size:,}; use LBFGS()")
    return solver


def with_exact_hessian(objective: Nonlinear) -> Nonlinear:
    return replace(objective, exact=True) if isinstance(objective, CurveObjective) else objective


def descend(objective: Nonlinear, start: np.ndarray, settings: Settings) -> Outcome:
    solver = choose_solver(objective, len(start), settings)
    if not solver.uses_hessian:
        outcome = run_first_order(with_exact_hessian(objective), solver, start, settings, dense=len(start) <= FEW)
    elif isinstance(objective, CurveObjective):
        outcome = _gauss_newton(objective, start, settings)
    else:
        outcome = _newton(objective, Newton(), start, settings)
    if outcome.status == Status.BAD_START:
        raise _bad_start(objective, start)
    for _ in range(20):
        outcome, lower = _second_look(objective, outcome)
        left = _left(outcome, settings)
        if lower is None:
            break
        if not solver.uses_hessian or left.max_steps == -1:
            return outcome._replace(status=Status.STALLED, cause="It is an inflection: there are lower points nearby.")
        outcome = _joined(outcome, _newton(objective, Newton(), lower, left))
        outcome = outcome._replace(status=Status.LOCAL_MINIMUM) if outcome.converged else outcome
    return explain_rate(outcome, objective, solver, start, objective.function.packing.name, "rescale the parameters")


def _newton(
    objective: Nonlinear, solver: Solver, start: np.ndarray, settings: Settings, most: int | None = None
) -> Outcome:
    budget = settings.budget(solver) if most is None or settings.max_steps is not None else most
    with ProgressBar(settings.progress, budget) as bar:
        outcome = run_newton(objective, solver, solver.init(start), budget, settings, bar)
    memory = outcome.state.memory
    bent = getattr(memory, "newton", memory).gauges.bent
    return outcome._replace(status=Status.LOCAL_MINIMUM) if outcome.converged and bent else outcome


def _left(outcome: Outcome, settings: Settings) -> Settings:
    return (
        settings
        if settings.max_steps is None
        else replace(settings, max_steps=settings.max_steps - len(outcome.records))
    )


def _joined(first: Outcome, second: Outcome) -> Outcome:
    return second._replace(records=np.concatenate([first.records, second.records]))


def is_flat(objective: CurveObjective, x: np.ndarray) -> bool:
    """Whether the loss has no curvature at any point, as one with kinks has."""
    return not objective.squared and bool(evaluate(objective, x, hessian=True).details.curvature == 0)


def smoothed(objective: CurveObjective, x: np.ndarray) -> tuple[CurveObjective, Smoothing]:
    width = np.float64(_kink_width(objective, x))
    return replace(objective, smoothing=True), Smoothing(width)


@jit
def _kink_width(objective: CurveObjective, x: Array) -> Array:
    count = len(objective.predictions(x))
    chosen = np.linspace(0, count - 1, min(count, 256)).astype(int)
    y = jax.tree.map(lambda array: array[chosen], objective.y)
    return kink_width(objective.loss, objective.predictions(x)[None, chosen], y, jax.tree.leaves(y)[0].std())


def _gauss_newton(objective: CurveObjective, start: np.ndarray, settings: Settings) -> Outcome:
    outcome = None
    if not is_flat(objective, start):
        outcome = _newton(objective, Newton(), start, settings, None if objective.squared else 100)
        if (
            not outcome.converged
            and (outcome.status == Status.BAD_START or settings.max_steps is None)
            and _has_nan_slope(objective, outcome)
        ):
            return _gauss_newton(replace(objective, differenced=True), start, settings)
        left, memory = _left(outcome, settings), outcome.state.memory
        if outcome.status > Status.STALLED or left.max_steps == -1:
            return outcome
        if outcome.converged and (np.asarray(memory.pivots) > 1e-12 * np.asarray(memory.metric)).all():
            return outcome
        # Gauss-Newton cannot see a saddle, such as two equal terms of a sum sit on. The exact Hessian can.
        most = None if objective.squared else 100
        outcome = _joined(outcome, _newton(replace(objective, exact=True), Newton(), outcome.params, left, most))
        start, settings = outcome.params, _left(outcome, settings)
        if outcome.converged or objective.squared or settings.max_steps == -1:
            return outcome
    rounded, solver = smoothed(objective, start)
    found = _newton(rounded, solver, start, replace(settings, tol=max(settings.tol, 1e-10)))
    found = found._replace(value=float(evaluate(objective, found.params).value))
    found.records[-1, 0] = found.value
    return found if outcome is None else _joined(outcome, found)


def _has_nan_slope(objective: CurveObjective, outcome: Outcome) -> bool:
    """Whether points nearby have a value but no gradient. A search creeps along the edge of those."""
    if objective.differenced:
        return False
    tried = (evaluate(objective, outcome.params * factor, hessian=True) for factor in (1, 0.99, 1.01))
    return any(np.isfinite(each.value) and np.isnan(each.gradient).any() for each in tried)


def _second_look(objective: Nonlinear, outcome: Outcome) -> tuple[Outcome, np.ndarray | None]:
    """Where curvature has vanished, try points further off. Returns the outcome, and a lower point if any."""
    state = outcome.state
    if not outcome.converged or state is None or not hasattr(state.memory, "gauges"):
        return outcome, None
    x, memory, name = outcome.params, state.memory, objective.function.packing.name
    gauges, peak, penalty = memory.gauges, np.asarray(memory.peak), objective.goal.penalty
    free = ~np.asarray(penalty.pinned(x)) if penalty else np.ones(len(x), bool)
    faded = free & ~(np.abs(np.diag(memory.hessian)) > 1e-12 * peak)
    if gauges.rate < 0.1 and not faded.any() and memory.owns(1e-9)[free].all():
        return outcome, None

    step = np.asarray(state.query.params) - np.asarray(state.params)
    if not step.any() and outcome.path is not None:  # the gradient has underflowed
        step = x - outcome.path[max(-3, -len(outcome.path))]
    step = np.where(np.abs(step) > 1e-9 * np.abs(x), step, 0)
    axes = [1e-6 * max(abs(x[index]), 1) * (np.arange(len(x)) == index) for index in np.flatnonzero(faded)[:20]]
    # A term such as x y z shows only along a mixture of axes.
    mixtures = list(np.random.default_rng(0).standard_normal((12, len(axes))) @ axes) if len(axes) > 1 else []
    levels = []
    for direction in [step, *axes, *mixtures]:
        points = np.asarray(penalty.feasible(x + _REACH[:, None] * direction))
        values = np.asarray(values_at(objective, points))
        margin = 1e3 * gauges.noise + 1e-10 * gauges.room + 1e3 * gauges.gap + 1e-300
        # Only a point that is reached without climbing shows that this one is no minimum.
        climbed = np.maximum.accumulate(~(values <= outcome.value + margin).reshape(2, -1), axis=1)
        lower = (values < outcome.value - margin) & ~climbed.ravel()
        if lower.any():
            return outcome, points[lower.argmax()]
        levels.append(direction.any() & ~climbed[:, -1])

    moves = np.abs(np.diff(outcome.records[-12:, 2:], axis=0)).max(axis=1, initial=0)
    if levels[0][0] and len(moves) > 8 and moves[-5:].sum() > 0.9 * moves[-10:-5].sum() > 0:
        cause = f"Here {name(int(np.abs(step).argmax()))} moves the most."
        return outcome._replace(status=Status.UNBOUNDED, cause=cause), None
    level = [index for index, sides in zip(np.flatnonzero(faded), levels[1:], strict=False) if sides.any()]
    whole = faded.all() or (isinstance(objective, CurveObjective) and free.all())
    if level and whole and abs(outcome.value) > 1e3 * gauges.noise:
        cause = f"It lies on a plateau, where {name(level[0])} has no effect. Try another start, or starts=N."
        return outcome._replace(status=Status.STALLED, cause=cause), None
    return outcome, None


@jit
def values_at(objective: Nonlinear, points: Array) -> Array:
    return jax.lax.map(lambda x: objective.evaluate(Query.first(x), False).value, points)


def _bad_start(objective: Nonlinear, start: np.ndarray) -> InputError:
    value, gradient = evaluate(objective, start)[:2]
    if not np.isfinite(value):
        return InputError(f"the objective is {value} at the starting point; start where fun is finite")
    index = int(np.argmax(np.nan_to_num(np.abs(gradient), nan=np.inf, posinf=np.inf)))
    return InputError(
        f"the gradient is {gradient[index]} for {objective.function.packing.name(index)} at the start. "
        "Avoid points that have none (sqrt or norm at 0), and give both branches of any jnp.where "
        "a safe argument: the unused one is differentiated too"
    )
