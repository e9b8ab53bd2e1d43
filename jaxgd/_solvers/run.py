"""One run of a solver, from its start to a status."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxgd._core.backend import PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.forks import require_working_jax
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Evaluable, Objective
from jaxgd._core.result import History, Status, has_converged, has_failed
from jaxgd._solvers.base import Diagnostics, Solver, SolverState
from jaxgd._solvers.convergence import is_optimal
from jaxgd._solvers.curvature_check import CurvatureCheck, check_curvature
from jaxgd._solvers.gradient_descent import batch_size_of
from jaxgd._solvers.hessian import equilibrate
from jaxgd._solvers.loop import NEVER, run_steps
from jaxgd._solvers.monitor import Monitor
from jaxgd._solvers.optax_adapter import Optimiser, is_optax

_MOST_STEPS = 2**31 - 2  # steps are counted in int32
# A first-order solver pauses for a check of its gap when its gradient has fallen as far as the last check asked for,
# and in any case after this many steps, and again each time that their count has grown by this factor.
_FIRST_PAUSE = 150
_PAUSE_GROWTH = 4
_FIRST_FALL = 1e-6  # of the gradient, at most, before the first check
# The gap goes as the gradient squared, but only roughly.
_FALL_MARGIN = 0.3
_LARGEST_FALL = 1e-4
_RECENT_STEPS = 200  # a stall after progress in these may be due to a stale memory, so it gets a restart


@dataclass(frozen=True)
class Settings:
    """The options that every call which runs a solver shares."""

    solver: Solver | Optimiser | None
    max_steps: int | None
    tol: float
    progress: bool | None
    takes_every_step: bool = False  # the user's tol was 0: run to `max_steps`, then judge by the default
    monitor: Monitor | None = None

    @classmethod
    def of(
        cls,
        solver: Solver | Optimiser | None,
        max_steps: int | None,
        tol: float | None,
        progress: bool | None,
        default_tol: float,
    ) -> "Settings":
        """Check the user's options."""
        require_working_jax()
        if not (solver is None or isinstance(solver, Solver) or is_optax(solver)):
            raise InputError(
                f"solver must be None, GradientDescent(), Newton(), LBFGS() or an optax optimiser, not {solver!r}"
            )
        if tol is not None and not (isinstance(tol, numbers.Real) and 0 <= tol < np.inf):
            raise InputError(f"tol must be a number that is 0 or more, not {tol!r}")
        if tol == 0 and max_steps is None:
            raise InputError("tol=0 runs exactly max_steps steps, so give max_steps too")
        return cls(solver, _read_steps(max_steps), float(tol or default_tol), progress, tol == 0)

    @property
    def are_defaults(self) -> bool:
        """Whether the user has left the solver and the number of steps to the library."""
        return self.solver is None and self.max_steps is None

    def budget(self, solver: Solver) -> int:
        return solver.default_steps if self.max_steps is None else self.max_steps

    def first_state(self, solver: Solver, start: np.ndarray) -> SolverState:
        return solver.init(start) if self.monitor is None else self.monitor.first_state(solver, start)

    def as_defaults(self) -> "Settings":
        """Return the settings for a solve of our own on the way, which the user's limits do not bind."""
        return replace(self, solver=None, max_steps=None, takes_every_step=False)


def _read_steps(max_steps: int | None) -> int | None:
    if max_steps is None:
        return None
    if not isinstance(max_steps, numbers.Real) or not 0 <= max_steps <= _MOST_STEPS or max_steps % 1:
        raise InputError(f"max_steps must be a whole number from 0 to 2 billion, not {max_steps!r}")
    return int(max_steps)


class Run(NamedTuple):
    """Where a solver ended, and what it saw there."""

    params: np.ndarray
    value: float
    status: Status
    records: np.ndarray  # a row per evaluation: the value, the optimality, and the parameters if they are few
    method: str = ""
    diagnostics: Diagnostics | None = None
    state: SolverState | None = None  # to go on from
    cause: str = ""  # of a failure
    multipliers: np.ndarray | None = None  # of any constraints

    @property
    def path(self) -> np.ndarray | None:
        """The parameters at each evaluation, if they were recorded."""
        path = self.records[:, 2:]
        return path if path.shape[1] else None

    @property
    def converged(self) -> bool:
        return bool(has_converged(self.status))

    def history(self, unpack: Callable[[np.ndarray], PyTree]) -> History:
        return History(self.records[:, 0], self.records[:, 1], None if self.path is None else unpack(self.path))


def run_second_order(
    objective: Evaluable,
    solver: Solver,
    state: SolverState,
    limit: int,
    settings: Settings,
    bar: ProgressBar,
    aim: float | None = None,
) -> Run:
    """Run a solver that measures its own gap, from `state` to step `limit` at most.

    It stops at a relative gap of `aim`, if that is given, but the status is always for the settings' `tol`.
    """
    aim = settings.tol if aim is None else aim
    threshold = NEVER if settings.takes_every_step else aim
    state, pieces = run_steps(solver, objective, state, limit, threshold, bar, settings.monitor)
    records = np.concatenate(pieces)
    value, optimality = records[-1, :2].tolist()
    status = Status(int(np.asarray(state.status)))
    params = np.asarray(state.params)
    diagnostics = solver.diagnostics(state)
    may_step = solver.last_step_is_safe and not settings.takes_every_step and len(records) <= limit
    if may_step and optimality <= aim and not has_failed(status):
        # The step is short and all but exact, so it is worth taking unseen.
        params = np.asarray(state.query.params)
        value -= float(diagnostics.gap)
        records[-1, 0] = value
        records[-1, 2:] = params[: records.shape[1] - 2]
    if is_optimal(optimality, status, settings.tol):
        status = Status.CONVERGED
    elif status == Status.RUNNING:
        status = Status.MAX_STEPS
    return Run(params, value, status, records, solver.name, diagnostics, state)


@dataclass(frozen=True)
class FirstOrder:
    """A solver that sees only gradients, on an objective. It pauses when they are small, for a check of the gap."""

    objective: Objective
    solver: Solver
    settings: Settings
    is_dense: bool  # whether the check may form the Hessian
    estimate: Evaluable | None = None  # what the solver evaluates, if not the objective itself: mini-batches, say

    def run(self, start: np.ndarray) -> Run:
        budget = self.settings.budget(self.solver)
        state = self.settings.first_state(self.solver, start)
        threshold = np.inf  # the first pause is at the start, to learn the gradient's size
        records = list[np.ndarray]()
        steps = 0
        saw_saddle = False
        with ProgressBar(self.settings.progress, budget) as bar:
            while True:
                limit = min(budget, max(_PAUSE_GROWTH * steps, _FIRST_PAUSE))
                state, pieces = self._steps(state, limit, threshold, bar)
                records += pieces
                steps = int(np.asarray(state.query.number)) - 1
                status = Status(int(np.asarray(state.status)))
                x = np.asarray(state.params)
                value, gradient = records[-1][-1, :2].tolist()
                if has_failed(status):
                    return Run(x, value, status, np.concatenate(records), self.solver.name)
                if steps == 0 < budget and gradient > 0 and status == Status.RUNNING:
                    threshold = self._pause_at(gradient * max(self.settings.tol**0.5, _FIRST_FALL))
                    continue

                preconditioner = self.solver.preconditioner(state)
                check = check_curvature(self.objective, x, self.settings.tol, self.is_dense, preconditioner)
                saw_saddle |= bool(check.is_saddle)
                is_stuck = status == Status.STALLED or gradient == 0
                following = self._after_check(state, check, is_stuck, records, steps == limit)
                if isinstance(following, Status):
                    return self._ended(x, following, check, saw_saddle, np.concatenate(records))
                state = following
                needed = (self.settings.tol / max(float(check.optimality), self.settings.tol)) ** 0.5
                threshold = self._pause_at(gradient * max(_FALL_MARGIN * needed, _LARGEST_FALL))

    def _steps(
        self, state: SolverState, limit: int, threshold: float, bar: ProgressBar
    ) -> tuple[SolverState, list[np.ndarray]]:
        evaluated = self.estimate or self.objective
        if self.settings.takes_every_step:
            limit = self.settings.budget(self.solver)
            threshold = NEVER
        return run_steps(self.solver, evaluated, state, limit, threshold, bar, self.settings.monitor)

    def _pause_at(self, gradient: float) -> float:
        return gradient if batch_size_of(self.solver) is None else 0.0  # one batch's gradient says little

    def _is_stationary(self, check: CurvatureCheck, is_stuck: bool) -> bool:
        status = Status.CONVERGED if is_stuck and check.is_within_rounding else Status.RUNNING
        return bool(is_optimal(check.optimality, status, self.settings.tol))

    def _after_check(
        self, state: SolverState, check: CurvatureCheck, is_stuck: bool, records: list[np.ndarray], is_slow: bool
    ) -> SolverState | Status:
        """Return the state to go on from, or the status to end with."""
        x = np.asarray(state.params)
        is_stationary = self._is_stationary(check, is_stuck)
        if is_stationary and not check.is_saddle:
            return Status.CONVERGED
        if int(np.asarray(state.query.number)) > self.settings.budget(self.solver):
            return Status.MAX_STEPS
        if not is_stationary | is_stuck:
            estimate = partial(equilibrate, self.objective, x)
            return self.solver.repreconditioned(state, estimate) if is_slow else state
        if not self.solver.rescalable:
            return Status.STALLED
        if is_stationary:
            return self.solver.restart(state, x + check.diagnostics.step)
        recent = np.concatenate(records)[-_RECENT_STEPS:, 0]
        return self.solver.restart(state, x) if recent[-1] < recent[0] else Status.STALLED

    def _ended(
        self, x: np.ndarray, status: Status, check: CurvatureCheck, saw_saddle: bool, records: np.ndarray
    ) -> Run:
        records[-1, 0] = check.value
        at_saddle = check.is_saddle and self._is_stationary(check, is_stuck=True)
        cause = "The point is a saddle, not a minimum." if at_saddle else ""
        diagnostics = check.diagnostics._replace(saw_negative_curvature=np.bool_(saw_saddle))
        return Run(x, float(check.value), status, records, self.solver.name, diagnostics, cause=cause)
