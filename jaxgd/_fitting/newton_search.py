"""The runs of Newton's method on a linear model that a supervisor may ask for: first, continued or smoothed."""

import math
from dataclasses import dataclass, replace

import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.backend import Array
from jaxgd._core.result import Status
from jaxgd._fitting import kink_screening
from jaxgd._fitting.collinearity import with_independent_columns
from jaxgd._fitting.problem import Problem
from jaxgd._fitting.separation import LinearExaminer
from jaxgd._fitting.subsample import warm_start
from jaxgd._fitting.supervisor import Search
from jaxgd._objectives.evaluators import HostObjective
from jaxgd._objectives.linear import Form
from jaxgd._solvers.base import Solver, SolverState
from jaxgd._solvers.newton_cg import NewtonCG
from jaxgd._solvers.run import Run
from jaxgd._solvers.smoothing import Smoothing

PAUSE = 20  # steps before an unfinished run is first judged; a smooth fit seldom needs half as many
# Where passes are expensive, a run is judged early if its steps stay long and parallel while little is left to gain.
_LONG_STEP = 0.2
_PARALLEL = 0.9
_LITTLE_LEFT = 1e-4
_EARLY_LOOKS = 3


@dataclass(frozen=True, kw_only=True)
class NewtonSearch(Search):
    given: Problem
    problem: Problem  # with independent columns, once they have been examined
    solver: Solver  # for a smooth loss
    strides: list[int]
    objective: HostObjective | None = None  # of the last smooth run
    is_examined: bool = False
    is_subsampled: bool = False  # a sample of the rows gave the start, and a Hessian of full rank
    early_looks: int = _EARLY_LOOKS
    blamed: tuple[int, ...] = ()  # columns that may not be set aside as redundant
    unbounded: tuple[int, ...] = ()

    @property
    def form(self) -> Form:
        return Form.DIAGONAL if isinstance(self.solver, NewtonCG) else Form.MATRIX

    @property
    def singular_pivot(self) -> float:
        """Small data gets full digits in its coefficients; for large data that would cost whole passes."""
        return tolerances.SUSPECT_PIVOT if self.problem.rows.small else tolerances.SINGULAR_PIVOT

    @property
    def is_smoothed(self) -> bool:
        return is_smoothed(self.run)

    @property
    def steps_taken(self) -> int:
        """By the last solver since it was started."""
        assert self.run.state is not None
        return int(np.asarray(self.run.state.query.number))

    def examiner(self) -> LinearExaminer:
        problem = self.problem
        is_cut_short = self.settings.takes_every_step or (self.steps_left <= 0 and not self.run.converged)
        return problem.examiner()._replace(
            objective=None if is_cut_short else problem.objective(self.form),
            singular_pivot=0.0 if self.is_examined or is_cut_short else self.singular_pivot,
            may_lag=self.steps_left > 0 and not problem.spec.is_quadratic(),
            is_at_limit=np.bool_(bool(self.unbounded)),
        )

    def user_records(self, run: Run) -> np.ndarray:
        return self.problem.run_to_user(run).records

    def started(self) -> "NewtonSearch":
        """Return the search after a first run, smoothed if the loss needs that."""
        properties = self.problem.properties
        if properties.is_piecewise_linear and not properties.redescends and (search := self.smoothed(None)):
            return search
        return (self.examined() if self.form is Form.DIAGONAL else self).started_smooth()

    def started_smooth(self) -> "NewtonSearch":
        objective, x, is_subsampled = warm_start(self.problem, self.strides, self.form)
        search = replace(self, objective=objective, is_subsampled=is_subsampled)
        if self.settings.takes_every_step:
            return search.continued(self.solver.init(x), self.steps_left)
        # Where passes are expensive, see that the first Hessian has full rank before making more.
        is_known = self.problem.rows.small or is_subsampled or self.is_examined
        return search.watched(self.solver.init(x), PAUSE if is_known else 1)

    def continued(self, state: SolverState | None, steps: int, aim: float | None = None) -> "NewtonSearch":
        assert self.objective is not None and state is not None
        return self.advanced(self.objective, self.solver, state, steps, aim)

    def watched(self, state: SolverState | None, steps: int) -> "NewtonSearch":
        """Go on for so many steps, or to the first sign that the iterates diverge."""
        assert state is not None
        if self.problem.rows.small or self.settings.max_steps is not None or not self.early_looks:
            return self.continued(state, steps)
        search = self
        for _ in range(steps):
            before = state.query.params - state.params
            search = search.continued(state, 1)
            state = search.run.state
            assert state is not None
            if search.run.status != Status.MAX_STEPS:
                break
            if state.optimality < _LITTLE_LEFT and _are_long_and_parallel(before, state.query.params - state.params):
                return replace(search, early_looks=self.early_looks - 1)
        return search

    def examined(self) -> "NewtonSearch":
        """Return the search with redundant columns set aside, and nearly redundant ones re-expressed."""
        if self.is_examined:
            return self
        problem = with_independent_columns(self.given, self.singular_pivot, self.blamed, self.form)
        return replace(self, problem=problem or self.given, is_examined=True)

    def smoothed(self, x: np.ndarray | None) -> "NewtonSearch | None":
        """Return the search after a whole run on the smoothed loss; None if this loss cannot be smoothed."""
        bandwidth = self.problem.first_bandwidth(self.problem.start() if x is None else x)
        if not 0 < bandwidth < np.inf or self.form is Form.DIAGONAL:
            return None
        search = self.examined()  # the Hessians of a kink are singular anyway, so they cannot warn of collinearity
        keeps_coordinates = x is not None and search.problem is self.problem
        solver = Smoothing(np.float64(bandwidth))
        return search.run_smoothed(solver, solver.init(np.asarray(x) if keeps_coordinates else search.problem.start()))

    def run_smoothed(self, solver: Smoothing, state: SolverState) -> "NewtonSearch":
        """On large data, go part of the way on all the rows, and most of the rest on those near a kink."""
        is_looped = self.problem.spec.loss.is_hot
        objective = (
            self.problem.looped_objective(smoothing=True) if is_looped else self.problem.objective(smoothing=True)
        )
        if (
            self.problem.rows.small
            or self.settings.max_steps is not None
            or self.settings.tol >= kink_screening.ROUGH_GAP
        ):
            return self.advanced(objective, solver, state, self.steps_left)
        search = self.advanced(objective, solver, state, self.steps_left - 2, kink_screening.ROUGH_GAP)
        rough = search.run
        assert rough.state is not None
        if screened := kink_screening.screened_start(self.problem, rough, self.settings):
            search = search.advanced(objective, solver, screened, 1)
        return search if search.run.converged else search.advanced(objective, solver, rough.state, search.steps_left)


def is_smoothed(run: Run) -> bool:
    return run.diagnostics is not None and bool(run.diagnostics.bandwidth > 0)


def _are_long_and_parallel(first: Array, second: Array) -> bool:
    lengths = [float(np.linalg.norm(step)) for step in (first, second)]
    return bool(_LONG_STEP < min(lengths) < np.inf and first @ second > _PARALLEL * math.prod(lengths))
