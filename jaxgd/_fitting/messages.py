"""A run's status and its causes, in words."""

from collections.abc import Callable

import numpy as np

from jaxgd._core.backend import PyTree, to_host
from jaxgd._core.errors import ConvergenceError, InputError, NoOptimumError
from jaxgd._core.protocols import Objective
from jaxgd._core.result import Result, Status
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.verdict import Finding, Verdict
from jaxgd._solvers.base import Solver
from jaxgd._solvers.gradient_descent import GradientDescent
from jaxgd._solvers.hessian import largest_eigenvalue
from jaxgd._solvers.run import Run, Settings

INSIDE_TRANSFORMATION = "Run inside a JAX transformation; see `status`."
_MESSAGES = {
    Status.RUNNING: "Still running{after}.",
    Status.CONVERGED: "Converged{after}.",
    Status.LOCAL_MINIMUM: (
        "Reached a local minimum{after}. The objective is not convex, so another start may find a lower one."
    ),
    Status.LIMIT: "Converged to a limit{after}.",
    Status.MAX_STEPS: "Not converged{after}.",
    Status.STALLED: "Stalled{after}: no step lowers the objective, yet no minimum is proven.",
    Status.BAD_START: "The objective or its gradient is not finite at the start.",
    Status.INFEASIBLE: "The problem is infeasible.",
    Status.STOPPED: "Stopped by the callback{after}.",
    Status.DIVERGED: "Diverged{after}.",
    Status.UNBOUNDED: (
        "The objective has no minimum: it keeps falling as the parameters move off. "
        "Check its sign, or add a penalty or bounds."
    ),
}
_USUAL_CAUSES = {
    Status.MAX_STEPS: "More steps may help, unless there is a kink or a valley with no end.",
    Status.STALLED: "There may be a kink or a jump there, or a gradient that does not match the value.",
}
_PROBE_CAUSES = {
    Finding.NO_DERIVATIVE: "{} has no derivative: it acts only through jumps. Smooth them, or scan its values.",
    Finding.LOWER_POINT: "It is an inflection: there are lower points nearby.",
    Finding.UNBOUNDED: "Here {} moves the most.",
    Finding.PLATEAU: "It lies on a plateau, where {} has no effect. Try another start, or starts=N.",
    Finding.CANCELLATION: "{} has grown huge, and other parameters cancel it. Try a nearer start, or starts=N.",
}
# A separation is blamed on a few parameters, and none far below the largest.
_CHIEF_COUNT = 5
_CHIEF_SHARE = 0.1


def describe(run: Run) -> str:
    """Return the message of a result."""
    steps = len(run.records) - 1
    after = f" after {steps:,} {'step' if steps == 1 else 'steps'}" if steps or not run.converged else ""
    return f"{_MESSAGES[run.status].format(after=after)} {run.cause or _USUAL_CAUSES.get(run.status, '')}".strip()


def result_of(run: Run, unpack: Callable[[np.ndarray], PyTree]) -> Result:
    """Return the run as a user gets it. `unpack` gives flat parameters their structure."""
    params = unpack(run.params.copy())
    steps = len(run.records) - 1
    history = run.history(unpack)
    return Result(
        params, run.value, run.status, describe(run), steps, history, method=run.method, multipliers=run.multipliers
    )


def require_success(result: Result, settings: Settings) -> None:
    """Raise unless the run converged or ended at the user's own `max_steps` or callback."""
    if result.status == Status.STOPPED:
        return
    if result.status == Status.INFEASIBLE:
        raise InputError(result.message)
    if result.status == Status.UNBOUNDED:
        raise NoOptimumError(result.message)
    if not result.converged and not (result.status == Status.MAX_STEPS and settings.max_steps is not None):
        raise ConvergenceError(result.message, result)


def explain_probe(verdict: Verdict, name: Callable[[int], str]) -> str:
    """Say what the examination of a function found, if anything."""
    parameter = int(verdict.examination.parameters.argmax())
    return "".join(cause.format(name(parameter)) for finding, cause in _PROBE_CAUSES.items() if verdict.has(finding))


def complete_separation(spec: Spec, direction: np.ndarray) -> NoOptimumError:
    """Return the error for data that can all be predicted perfectly, along this direction of the scaled parameters."""
    y, weights = to_host((spec.data.y, spec.data.weights))
    if not isinstance(y, tuple) and not np.ptp((y if weights is None else y[weights > 0]).astype(float), axis=0).any():
        return NoOptimumError(
            "y holds one class or value only, so the best fit is infinite. The data needs other outcomes."
        )
    sizes = np.abs(direction)
    sizes[: spec.layout.coef.start] = 0
    largest = (index for index in np.argsort(-sizes)[:_CHIEF_COUNT] if sizes[index] > _CHIEF_SHARE * sizes.max())
    names = ", ".join(dict.fromkeys(map(spec.parameter, largest))) or "the intercept"
    return NoOptimumError(
        f"Complete separation: every row can be predicted perfectly (chiefly by {names}), so the "
        "coefficients grow without end. Add a penalty such as l2=1e-4, or drop any column that leaks y."
    )


def explain_learning_rate(
    run: Run, objective: Objective, solver: Solver, start: np.ndarray, name: Callable[[int], str], rescale: str
) -> Run:
    """Say how a fixed learning rate kept a run from converging. `rescale` is the caller's remedy."""
    if run.converged or run.status == Status.BAD_START:
        return run
    if isinstance(solver, GradientDescent) and solver.learning_rate is not None:
        curvature, index = largest_eigenvalue(objective, start)
        # The heavy-ball iteration on a quadratic is stable for rates below 2 (1 + momentum) / curvature.
        limit = 2 * (1 + solver.momentum) / curvature if curvature > 0 else np.inf
        remedy = f"{rescale}, or let GradientDescent() choose the rate."
        return _with_rate_explained(run, solver.learning_rate, limit, name(index), remedy)
    if run.status == Status.DIVERGED:
        return run._replace(cause="Lower the optimiser's learning rate, or leave solver=None.")
    return run


def _with_rate_explained(run: Run, rate: float, limit: float, stiffest: str, remedy: str) -> Run:
    if rate >= limit:
        cause = (
            f"The learning rate {rate:g} is above the stable limit of {limit:.2g}, which {stiffest} sets. "
            f"Use a rate below that, {remedy}"
        )
        has_risen = run.value > run.records[0, 0]
        return run._replace(status=Status.DIVERGED if has_risen else run.status, cause=cause)
    if run.status == Status.DIVERGED:
        cause = f"The learning rate {rate:g} suits the start, but not where the steps led. Lower it, {remedy}"
    elif limit < np.inf:
        cause = f"The rate is limited to {limit:.2g} by {stiffest}. To go faster, {remedy}"
    else:
        return run
    return run._replace(cause=f"{run.cause} {cause}".strip())
