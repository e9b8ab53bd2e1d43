"""The default route: Newton's method, and what to do when its curvature looks wrong."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgd import losses
from jaxgd._core.errors import InputError
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Objective, evaluate
from jaxgd._core.result import Status
from jaxgd._fitting.collinearity import untangle
from jaxgd._fitting.kink_screening import ROUGH_TOL, shortcut
from jaxgd._fitting.nonfinite import bad_start, require_sound_loss
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.separation import Runaway, find_runaway
from jaxgd._fitting.subsample import head_start
from jaxgd._objectives.pointwise import RowLoss
from jaxgd._solvers.base import Solver, State
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.run import Outcome, Settings, defaults, run_newton
from jaxgd._solvers.smoothing import Smoothing

PATIENCE = 20  # steps between looks at why a run has not finished
PLAIN_BUDGET = 400
COLLAPSED = 1e-4  # a pivot this far below its parameter's past curvature calls for a closer look
FADED = 1e-9  # of the curvature that a column of its size would have
_UNSOLVED = "The loss may have a jump, a kink that involves several outputs at once, or a range where it is NaN."


def solve_by_newton(problem: Problem, settings: Settings) -> Solution:
    with ProgressBar(settings.progress, settings.budget(Newton())) as bar:
        solution = _Search(problem, settings, bar).solve()
        if problem.spec.init is not None and settings.max_steps is None and _had_faded(problem, solution):
            return _Search(problem.started(None), settings, bar).solve()
        return solution


def _had_faded(problem: Problem, solution: Solution) -> bool:
    """Whether some curvature was gone from the start, as at an earlier fit's limit. Only a cold start can tell why."""
    if solution.outcome.status != Status.CONVERGED or solution.width:
        return False
    peak = solution.outcome.state.memory.peak[: problem.spec.layout.coef.stop]
    return bool((peak < FADED * problem.properties.curvature)[problem.spec.smooth_parameters()[: len(peak)]].any())


def looks_healthy(problem: Problem, state: State, share: float = COLLAPSED) -> bool:
    """Whether every smooth parameter has curvature of its own."""
    sound = state.memory.owns(share)
    return bool(sound.all() or sound[problem.spec.smooth_parameters()].all())


def _creeps(before: np.ndarray, step: np.ndarray, optimality: float) -> bool:
    """Whether the steps stay long and keep their direction, though there is next to nothing left to gain."""
    lengths = np.linalg.norm(before), np.linalg.norm(step)
    return bool(optimality < 1e-4 and 0.2 < min(lengths) < np.inf and before @ step > 0.9 * lengths[0] * lengths[1])


class _Search:
    """One fit's runs. The problem is replaced when its columns are untangled."""

    def __init__(self, problem: Problem, settings: Settings, bar: ProgressBar) -> None:
        self.problem, self.settings, self.bar = problem, settings, bar
        self.records: list[np.ndarray] = []
        self.untangled = self.smoothed = False
        self.early_looks = 3
        self.unbounded: list[int] = []
        self.tangled = problem  # as it was before
        self.kept: list[int] = []  # columns not to set aside as redundant
        self.width = 0.0
        # Small data gets full digits in its coefficients; for large data that would cost whole passes.
        self.tolerated = COLLAPSED if problem.rows.small else 1e-9

    def solve(self) -> Solution:
        properties = self.problem.properties
        if properties.inert:
            raise InputError(
                "the loss has no slope at any eta that was tried, so nothing guides the fit. "
                "It must use eta, and not only through comparisons or rounding"
            )
        if properties.lost and self.problem.spec.init is None:
            self._start_from_median_regression()
        outcome = None
        if properties.flat and not properties.lost:
            outcome = self._smoothed(None)
        outcome = outcome or self._plain()
        if outcome.status in (Status.STALLED, Status.MAX_STEPS) and self._steps_left() > 0:
            outcome = self._rescue(outcome) or outcome._replace(cause=_UNSOLVED)
        if outcome.converged and not properties.convex:
            outcome = outcome._replace(status=Status.LOCAL_MINIMUM)
            if not self.width and not np.any(np.asarray(outcome.state.memory.peak)):
                cause = "Every row is where the loss has levelled off. Start nearer with init, or widen the loss."
                outcome = outcome._replace(status=Status.STALLED, cause=cause)
        if outcome.converged and self.unbounded:
            outcome = outcome._replace(status=Status.LIMIT)

        records = self.records[0] if len(self.records) == 1 else np.concatenate(self.records)
        params = records[-1, 2:] if records.shape[1] > 2 else self.problem.leave(outcome.params)
        if outcome.converged and self.problem.dependent:
            self.problem.spec.layout.split(params)[1][list(self.problem.dependent)] = 0
        outcome = outcome._replace(params=params.copy(), records=records)
        return Solution(outcome, self.problem.dependent, self.unbounded, self.width)

    def _steps_left(self) -> int:
        budget = self.settings.max_steps
        return (Smoothing.default_steps if budget is None else budget) + 1 - sum(map(len, self.records))

    def _run(self, objective: Objective, solver: Solver, state: State, evaluations: int, **changes: Any) -> Outcome:
        settings = replace(self.settings, **changes) if changes else self.settings
        limit = int(state.query.count) + min(evaluations, self._steps_left()) - 1
        outcome = run_newton(objective, solver, state, limit, settings, self.bar)
        if outcome.status == Status.BAD_START:
            raise bad_start(self.problem, outcome.params)
        self.records.append(self.problem.restore(outcome).records)
        return outcome

    def _watched(self, objective: Objective, state: State, evaluations: int) -> Outcome:
        """Where passes are dear, end early at the first sign of a runaway."""
        if self.problem.rows.small or self.settings.max_steps is not None or not self.early_looks:
            return self._run(objective, Newton(), state, evaluations)
        before = state.query.params - state.params
        for _ in range(evaluations):
            outcome = self._run(objective, Newton(), state, 1)
            state = outcome.state
            step = state.query.params - state.params
            if outcome.status != Status.MAX_STEPS:
                break
            if _creeps(before, step, state.optimality):
                self.early_looks -= 1
                break
            before = step
        return outcome

    def _untangle(self) -> bool:
        """Whether the problem changed. It is looked at once."""
        if self.untangled:
            return False
        self.tangled = self.problem
        self.untangled, better = True, untangle(self.problem, self.tolerated)
        self.problem = better or self.problem
        return better is not None

    def _plain(self) -> Outcome:
        problem, solver = self.problem, Newton()
        objective, x, vouched = problem.objective(), problem.start(), False
        if not problem.rows.small:
            objective, x, vouched = head_start(problem)
        state = solver.init(x)
        if self.settings.to_the_end:
            return self._run(objective, solver, state, self._steps_left())
        outcome = self._watched(objective, state, PATIENCE if problem.rows.small or vouched else 1)

        while self._steps_left() > 0 or outcome.converged:
            state = outcome.state
            gauges, steps = state.memory.gauges, int(state.query.count)
            steady = gauges.rate < 0.2 or int(state.status) == Status.CONVERGED
            quick = outcome.converged and gauges.rate < 0.2 and steps < PATIENCE
            if quick and (vouched or looks_healthy(problem, state)):
                break
            if not looks_healthy(problem, state, self.tolerated) and self._untangle() and self._steps_left() > 0:
                return self._plain()
            if steps > 1 and (runaway := find_runaway(problem, state)):
                return self._to_the_limit(outcome, runaway)
            if outcome.converged and not steady and self._steps_left() > PLAIN_BUDGET:
                # A wild row whose curvature is still fading can hide the gap that the others leave.
                return self._run(objective, solver, state, PLAIN_BUDGET, tol=1e-40)
            if outcome.status != Status.MAX_STEPS or steps > PLAIN_BUDGET or self._steps_left() <= 0:
                break
            # Still damped by now: a kink, unless the objective is one whose Newton steps often fail.
            plain = problem.properties.convex and problem.spec.layout.n_outputs + problem.spec.layout.n_extras == 1
            if (
                gauges.damping > 0
                and steps >= (1 if plain else 4) * PATIENCE
                and problem.spec.may_kink()
                and (rescued := self._rescue(outcome))
            ):
                return rescued
            outcome = self._watched(objective, state, max(PATIENCE - 1, steps // 2))
        problem.lender.keep(problem.model.scaling, objective.held)
        return outcome

    def _blame_dependent_columns(self, parameters: list[int]) -> bool:
        """If a level with no events was set aside as redundant, all the other levels run off in its place.

        Set one of those aside instead. Returns whether the problem changed.
        """
        running = set(self.problem.spec.layout.columns(parameters))
        culprits = [
            column
            for column, others in self.problem.dependent.items()
            if column not in self.kept and 2 * len(running & set(others)) > len(others) + 1
        ]
        if not culprits or len(self.kept) > 20 or self._steps_left() <= 0:
            return False
        self.kept += culprits
        self.problem = untangle(self.tangled, self.tolerated, self.kept) or self.problem
        return True

    def _rescue(self, outcome: Outcome) -> Outcome | None:
        """Go on with the loss smoothed, unless that has been tried or cannot be done."""
        if self.smoothed:
            return None
        require_sound_loss(self.problem, np.asarray(outcome.state.query.params), value_too=False)
        with suppress(InputError):  # the smoothing may reach where the loss is not defined
            rescued = self._smoothed(outcome.params)
            # It may have been fading curvature, not a kink, that held Newton up.
            if rescued and rescued.converged:
                state = rescued.state._replace(memory=outcome.state.memory)
                if runaway := find_runaway(self.problem, state):
                    return self._to_the_limit(rescued, runaway)
            return rescued
        return None

    def _to_the_limit(self, outcome: Outcome, runaway: Runaway) -> Outcome:
        """Go far enough that the perfect rows no longer pull, then settle the other parameters."""
        if self._blame_dependent_columns(runaway.parameters):
            return self._plain()
        self.unbounded = runaway.parameters
        objective = self.problem.objective()
        for multiple in (2, 0.5, 0):
            x = outcome.params + multiple * runaway.direction
            if self._steps_left() > 0 and np.isfinite(evaluate(objective, x, hessian=True).gradient).all():
                return self._run(self.problem.objective(), Newton(), Newton().init(x), PLAIN_BUDGET)
        return outcome

    def _smoothed(self, x: np.ndarray | None) -> Outcome | None:
        """None if this loss cannot be smoothed."""
        self.smoothed, problem = True, self.problem
        width = problem.kink_width(problem.start() if x is None else x)
        if not 0 < width < np.inf:
            return None
        # A kinked loss has singular Hessians at the best of times, so they cannot warn of collinearity.
        if self._untangle():
            x = None
        solver, problem = Smoothing(np.float64(width)), self.problem
        objective = problem.in_a_loop(smoothing=True)
        state, outcome = solver.init(problem.start() if x is None else x), None
        if not objective.compiled and self.settings.max_steps is None and self.settings.tol < ROUGH_TOL:
            state = self._run(objective, solver, state, self._steps_left() - 2, tol=ROUGH_TOL).state
            if ahead := shortcut(problem, state, self.settings):
                outcome = self._run(objective, solver, ahead, 1)
        if outcome is None or not outcome.converged:
            outcome = self._run(objective, solver, state, self._steps_left())
        self.width = float(outcome.state.query.width)
        value = self.records[-1][-1, 0] = float(evaluate(problem.objective(), outcome.params).value)
        return outcome._replace(value=value)

    def _start_from_median_regression(self) -> None:
        """A loss that gives up on distant rows needs a start that is already near most of them."""
        problem, spec = self.problem, self.problem.spec
        if isinstance(spec.data.y, tuple) or spec.data.y.size != spec.data.X.shape[0] * spec.layout.n_outputs:
            return
        loss = RowLoss(losses.absolute.function, spec.loss.outputs)
        plain = {"layout": replace(spec.layout, n_extras=0), "extras": spec.extras[:0], "l1": None, "l2": None}
        robust = replace(spec.in_memory(), loss=loss, convex=True, **plain)  # type: ignore
        single_precision = replace(defaults(self.settings), tol=1e-4, max_steps=200, progress=False)
        init = np.r_[solve_by_newton(Problem(robust), single_precision).outcome.params, spec.extras]
        started = problem.started(init)
        values = [evaluate(problem.objective(), each.start()).value for each in (started, problem)]
        if values[0] < values[1]:
            self.problem = started
