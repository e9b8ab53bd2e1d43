"""`minimize`: any function of a pytree."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd.certificate import DENSE_LIMIT
from jaxgd.descent import (
    Outcome,
    Settings,
    describe,
    explain_rate,
    require_success,
    run_first_order,
    run_newton,
)
from jaxgd.errors import InputError
from jaxgd.objective.function import Flat, FunctionGoal, FunctionObjective
from jaxgd.objective.over_rows import evaluate
from jaxgd.penalties import Penalty
from jaxgd.progress import ProgressBar
from jaxgd.result import History, Result, Status
from jaxgd.solvers.gradient_descent import GradientDescent
from jaxgd.solvers.lbfgs import LBFGS
from jaxgd.solvers.newton import Newton
from jaxgd.solvers.optax_adapter import Optax, is_optax

DEFAULT_TOL = 1e-14
NEWTON_LIMIT = 200  # parameters; an autodiff Hessian costs a gradient for each


def minimize(
    fun: Callable[..., Any],
    init: Any,
    *,
    args: tuple = (),
    solver: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
) -> Result:
    """Minimise `fun(params, *args)` from `init`, which may be any pytree of numbers.

    >>> import jaxgd
    >>> run = jaxgd.minimize(lambda p: (p["a"] - 1) ** 2 + (p["b"] - p["a"]) ** 2, {"a": 0.0, "b": 5.0})
    >>> round(float(run.params["b"]), 9), run.converged
    (1.0, True)
    """
    settings = Settings.of(solver, max_steps, tol, progress, DEFAULT_TOL)
    with jax.enable_x64(True):
        function, start = Flat.of("fun", fun, init, args)
        function.require_scalar()
        objective = FunctionObjective(function, FunctionGoal(Penalty(), start, _value(function, start)))
        outcome = _descend(objective, start, settings)
    unpack, records = function.packing.unpack, outcome.records
    history = History(records[:, 0], records[:, 1], unpack(records[:, 2:]) if records.shape[1] > 2 else None)
    result = Result(
        unpack(outcome.params.copy()),
        outcome.value,
        outcome.status,
        describe(outcome),
        len(records) - 1,
        history,
    )
    require_success(result, settings)
    return result


@jax.jit
def _value(function: Flat, params: np.ndarray) -> jax.Array:
    return function(params).reshape(())


def _descend(objective: FunctionObjective, start: np.ndarray, settings: Settings) -> Outcome:
    packing, few = objective.function.packing, len(start) <= NEWTON_LIMIT
    solver = settings.solver or (Newton() if few else LBFGS())
    if is_optax(solver):
        solver = Optax(solver, packing)
    if isinstance(solver, GradientDescent) and solver.batch_size is not None:
        raise InputError("batch_size needs rows to draw from, so it works with fit and not with minimize")
    if solver.uses_hessian:
        if len(start) > 4 * DENSE_LIMIT:
            raise InputError(
                f"Newton() takes up to {4 * DENSE_LIMIT:,} parameters, not {len(start):,}; use LBFGS()"
            )
        budget = settings.budget(solver)
        with ProgressBar(settings.progress, budget) as bar:
            outcome = run_newton(objective, solver, solver.init(start), budget, settings, bar)
        if outcome.converged and outcome.state.memory.gauges.bent:  # type: ignore
            outcome = outcome._replace(status=Status.LOCAL_MINIMUM)
    else:
        outcome = run_first_order(objective, solver, start, settings, dense=few)
    if outcome.status == Status.BAD_START:
        raise _bad_start(objective, start)
    return explain_rate(outcome, objective, solver, start, packing.name, "rescale the parameters")


def _bad_start(objective: FunctionObjective, start: np.ndarray) -> InputError:
    value, gradient = evaluate(objective, start)[:2]
    if not np.isfinite(value):
        return InputError(f"fun is {value} at the starting point; start where it is finite")
    index = int(np.argmax(np.nan_to_num(np.abs(gradient), nan=np.inf, posinf=np.inf)))
    return InputError(
        f"the gradient of fun is {gradient[index]} for {objective.function.packing.name(index)} at the starting "
        "point. Start away from points where it has none (sqrt or norm at 0), and give both branches of any "
        "jnp.where a safe argument: the unused one is differentiated too"
    )
