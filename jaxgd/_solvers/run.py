"""Running a solver to a verdict, and putting that verdict into words."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.errors import ConvergenceError, InputError, NoOptimumError
from jaxgd._core.forks import require_working_jax
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Evaluable, Objective
from jaxgd._core.result import History, Result, Status
from jaxgd._solvers.base import Solver, State
from jaxgd._solvers.convergence import Verdict, certify, equilibrate, stiffest
from jaxgd._solvers.gradient_descent import GradientDescent
from jaxgd._solvers.loop import NEVER, drive
from jaxgd._solvers.optax_adapter import is_optax


@dataclass(frozen=True)
class Settings:
    """The options that every call which runs a solver shares."""

    solver: Any
    max_steps: int | None
    tol: float
    progress: bool | None
    to_the_end: bool = False  # the user's tol was 0: take every step, then judge by the default

    @classmethod
    def of(cls, solver: Any, max_steps: Any, tol: Any, progress: bool | None, default_tol: float) -> "Settings":
        require_working_jax()
        if not (solver is None or isinstance(solver, Solver) or is_optax(solver)):
            raise InputError(
                f"solver must be None, GradientDescent(), Newton(), LBFGS() or an optax optimiser, not {solver!r}"
            )
        if max_steps is not None:
            if not isinstance(max_steps, numbers.Real) or not 0 <= float(max_steps) < 2**31 - 1 or max_steps % 1:
                raise InputError(f"max_steps must be a whole number from 0 to 2 billion, not {max_steps!r}")
            max_steps = int(max_steps)  # type: ignore
        if tol is not None and not (isinstance(tol, numbers.Real) and 0 <= float(tol) < np.inf):
            raise InputError(f"tol must be a number that is 0 or more, not {tol!r}")
        if tol == 0 and max_steps is None:
            raise InputError("tol=0 runs exactly max_steps steps, so give max_steps too")
        return cls(solver, max_steps, float(tol or default_tol), progress, tol == 0)

    def budget(self, solver: Solver) -> int:
        return solver.default_steps if self.max_steps is None else self.max_steps


class Outcome(NamedTuple):
    params: np.ndarray
    value: float
    status: Status
    records: np.ndarray  # per evaluation: value, optimality, and the parameters if they are few
    state: Any  # the last `State`, if any. That of a converged run is Newton's, or Smoothing's
    cause: str = ""

    @property
    def path(self) -> np.ndarray | None:
        """The parameters at each evaluation, if they were recorded."""
        return self.records[:, 2:] if self.records.shape[1] > 2 else None

    def history(self, unpack: Callable[[np.ndarray], Any]) -> History:
        return History(self.records[:, 0], self.records[:, 1], None if self.path is None else unpack(self.path))

    @property
    def converged(self) -> bool:
        return Status.CONVERGED <= self.status <= Status.LIMIT


def run_newton(
    objective: Evaluable, solver: Solver, state: State, limit: int, settings: Settings, bar: ProgressBar
) -> Outcome:
    """Run a solver that measures its own gap, from `state` to step `limit` at most."""
    state, pieces = drive(solver, objective, state, limit, NEVER if settings.to_the_end else settings.tol, bar)
    records = np.concatenate(pieces)
    value, optimality = records[-1, :2].tolist()
    status, params = Status(int(state.status)), np.asarray(state.params)
    if optimality <= settings.tol and status <= Status.STALLED:
        status = Status.CONVERGED
        if solver.last_step_is_safe and not settings.to_the_end and len(records) <= limit:
            # The step is short and all but exact, so it is worth taking unseen.
            params, value = np.asarray(state.query.params), value - state.memory.gauges.gap
            records[-1, 0], records[-1, 2:] = value, params[: records.shape[1] - 2]
    return Outcome(params, value, Status.MAX_STEPS if status == Status.RUNNING else status, records, state)


def run_first_order(
    objective: Objective,
    solver: Solver,
    start: np.ndarray,
    settings: Settings,
    dense: bool,
    view: Evaluable | None = None,
) -> Outcome:
    """Run a solver that sees only gradients. It pauses when they are small, for a certificate.

    `view` is what the solver evaluates, if not the objective itself: mini-batches of it, say.
    """
    budget, tol = settings.budget(solver), settings.tol
    steady = getattr(solver, "batch_size", None) is None  # one batch's gradient says little
    state, threshold, pieces, steps, bent = solver.init(start), np.inf, [], 0, False
    with ProgressBar(settings.progress, budget) as bar:
        while True:
            limit = budget if settings.to_the_end else min(budget, max(4 * steps, 150))
            state, more = drive(
                solver, view or objective, state, limit, NEVER if settings.to_the_end else threshold, bar
            )
            pieces += more
            status, steps = Status(int(state.status)), int(state.query.count) - 1
            params, (value, gradient) = np.asarray(state.params), more[-1][-1, :2].tolist()
            if status > Status.STALLED:
                return Outcome(params, value, status, np.concatenate(pieces), state)
            if steps == 0 < budget and gradient > 0 and status == Status.RUNNING:
                threshold = gradient * max(tol**0.5, 1e-6) if steady else 0
                continue

            verdict = certify(objective, params, tol, dense, solver.scales(state))
            stuck = status == Status.STALLED or gradient == 0
            flat = verdict.optimality <= tol or (stuck and verdict.within_noise)
            bent |= verdict.escape is not None
            if flat and verdict.escape is None:
                status = Status.LOCAL_MINIMUM if bent else Status.CONVERGED
            elif steps >= budget:
                status = Status.MAX_STEPS
            elif (flat or stuck) and not (restart := _restart(solver, state, verdict, flat, pieces)):
                status = Status.STALLED
            else:
                if flat or stuck:
                    state = restart  # type: ignore
                elif steps == limit:
                    state = solver.rescaled(state, partial(equilibrate, objective, params))
                if steady:
                    threshold = gradient * float(np.clip(0.3 * (tol / max(verdict.optimality, tol)) ** 0.5, 1e-4, 0.3))
                continue
            cause = "The point is a saddle, not a minimum." if flat and verdict.escape is not None else ""
            records = np.concatenate(pieces)
            records[-1, 0] = verdict.value
            return Outcome(params, verdict.value, status, records, verdict.newton, cause)


def _restart(solver: Solver, state: State, verdict: Verdict, flat: bool, pieces: list[np.ndarray]) -> State | None:
    """A fresh start off a saddle, or after a stall that followed real progress."""
    recent = np.concatenate(pieces)[-200:, 0]
    if not solver.rescalable or not (flat or recent[-1] < recent[0]):
        return None
    return solver.restart(state, verdict.escape if flat else np.asarray(state.params))


def explain_rate(
    outcome: Outcome, objective: Objective, solver: Solver, start: np.ndarray, name: Callable[[int], str], rescale: str
) -> Outcome:
    """Say how a fixed learning rate kept a run from converging. `rescale` is the caller's remedy."""
    if outcome.converged or outcome.status == Status.BAD_START:
        return outcome
    if not isinstance(solver, GradientDescent) or solver.learning_rate is None:
        lower = "Lower the optimiser's learning rate, or leave solver=None."
        return outcome._replace(cause=lower) if outcome.status == Status.DIVERGED else outcome
    curvature, index = stiffest(objective, start)
    rate, limit = solver.learning_rate, 2 * (1 + solver.momentum) / curvature if curvature > 0 else np.inf
    remedy = f"{rescale}, or let GradientDescent() choose the rate."
    if rate >= limit:
        cause = (
            f"The learning rate {rate:g} is above the stable limit of {limit:.2g}, which {name(index)} sets. "
            f"Use a rate below that, {remedy}"
        )
        rising = outcome.value > outcome.records[0, 0]
        return outcome._replace(status=Status.DIVERGED if rising else outcome.status, cause=cause)
    if outcome.status == Status.DIVERGED:
        cause = f"The learning rate {rate:g} suits the start, but not where the steps led. Lower it, {remedy}"
    elif limit < np.inf:
        cause = f"The rate is limited to {limit:.2g} by {name(index)}. To go faster, {remedy}"
    else:
        return outcome
    return outcome._replace(cause=f"{outcome.cause} {cause}".strip())


_MESSAGES = {
    Status.CONVERGED: "Converged after {steps}.",
    Status.LOCAL_MINIMUM: (
        "Reached a local minimum after {steps}. The objective is not convex, so another start may find a lower one."
    ),
    Status.LIMIT: "Converged to a limit after {steps}.",
    Status.MAX_STEPS: "Not converged after {steps}.",
    Status.STALLED: "Stalled after {steps}: no step lowers the objective, yet no minimum is proven.",
    Status.BAD_START: "The objective or its gradient is not finite at the start.",
    Status.DIVERGED: "Diverged after {steps}.",
    Status.UNBOUNDED: (
        "The objective has no minimum: it keeps falling as the parameters move off. "
        "Check its sign, or add a penalty or bounds."
    ),
}
_REMEDIES = {
    Status.MAX_STEPS: "More steps may help, unless there is a kink or a valley with no end.",
    Status.STALLED: "There may be a kink or a jump there, or a gradient that does not match the value.",
}


def describe(outcome: Outcome) -> str:
    steps = len(outcome.records) - 1
    message = _MESSAGES[outcome.status].format(steps=f"{steps:,} step{'s' * (steps != 1)}")
    message = message if steps or not outcome.converged else message.replace(" after 0 steps", "")
    return f"{message} {outcome.cause or _REMEDIES.get(outcome.status, '')}".strip()


def result_of(outcome: Outcome, unpack: Callable[[np.ndarray], Any]) -> Result:
    params, steps = unpack(outcome.params.copy()), len(outcome.records) - 1
    return Result(params, outcome.value, outcome.status, describe(outcome), steps, outcome.history(unpack))


def require_success(result: Result, settings: Settings) -> None:
    """Raise unless the run converged or ended at the user's own `max_steps`."""
    if result.status == Status.UNBOUNDED:
        raise NoOptimumError(result.message)
    if not result.converged and not (result.status == Status.MAX_STEPS and settings.max_steps is not None):
        raise ConvergenceError(result.message, result)


def defaults(settings: Settings) -> Settings:
    """The settings for a solve of our own on the way, which the user's limits do not bind."""
    return replace(settings, solver=None, max_steps=None, to_the_end=False)
