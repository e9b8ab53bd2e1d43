"""The loop around every second-order solver: run it, judge where it ended, and apply the remedy for what was found.

`supervise` runs on the host, where a remedy may change the problem. `supervise_traced` is the same loop
in compiled code, where the problem is fixed, so that the only remedies are to go on or to start elsewhere.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import tolerances
from jaxgd._core.arrays import epsilon
from jaxgd._core.backend import Array, Flag, Scalar, select
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Evaluable, Objective
from jaxgd._core.result import Status
from jaxgd._fitting.verdict import Candidate, Examiner, Finding, Verdict, judge
from jaxgd._solvers.base import Diagnostics, Solver, SolverState
from jaxgd._solvers.convergence import is_optimal
from jaxgd._solvers.curvature_check import check_curvature
from jaxgd._solvers.loop import NEVER, run_steps_traced
from jaxgd._solvers.run import Run, Settings, run_second_order
from jaxgd._solvers.smoothing import Smoothing

# In compiled code, a run is judged after this many steps at most. Under separation each takes eta about 1 further,
# and the proof needs a slope that has not underflowed, as e^-88 does in float32.
_TRACED_PAUSE = 40
_GRADIENT_FALL = 0.1  # between two checks of a first-order solver's gap
MOST_RESTARTS = 20  # from a lower point; a function that needs more has steps, not a minimum


@dataclass(frozen=True, kw_only=True)
class Search:
    """The runs of one fit so far. A subclass adds its problem, and says how a run is examined."""

    settings: Settings
    bar: ProgressBar
    runs: tuple[Run, ...] = ()
    records: tuple[np.ndarray, ...] = ()  # of each run, in the user's coordinates

    @property
    def run(self) -> Run:
        return self.runs[-1]

    @property
    def steps_left(self) -> int:
        budget = Smoothing.default_steps if self.settings.max_steps is None else self.settings.max_steps
        return budget + 1 - sum(map(len, self.records))

    def examiner(self) -> Examiner:
        raise NotImplementedError

    def user_records(self, run: Run) -> np.ndarray:
        return run.records

    def after(self, run: Run) -> Self:
        return replace(self, runs=(*self.runs, run), records=(*self.records, self.user_records(run)))

    def advanced(
        self, objective: Evaluable, solver: Solver, state: SolverState, steps: int, aim: float | None = None
    ) -> Self:
        """Return the search after up to so many more evaluations. They stop at a gap of `aim`, if not at `tol`."""
        limit = int(np.asarray(state.query.number)) + min(steps, self.steps_left) - 1
        return self.after(run_second_order(objective, solver, state, limit, self.settings, self.bar, aim))

    def joined(self, verdict: Verdict) -> Run:
        """Return the whole search as one run."""
        return self.run._replace(status=Status(int(verdict.status)), records=np.concatenate(self.records), state=None)


class Remedy[S: Search](NamedTuple):
    """What to do about a finding. `apply` returns the search after it, or None if it does not apply."""

    finding: Finding
    apply: Callable[[S, Verdict], S | None]
    most_uses: float = 1


def candidate_of(run: Run) -> Candidate:
    """Return the point that a run proposes."""
    return Candidate(run.params, run.value, run.status, run.diagnostics or Diagnostics.unknown(len(run.params)))


def supervise[S: Search](search: S, remedies: Sequence[Remedy[S]]) -> tuple[S, Verdict]:
    """Apply the first remedy that suits the latest run, until none does. Return the search and the last verdict."""
    uses = Counter[Remedy[S]]()
    while True:
        with np.errstate(all="ignore"):
            verdict = judge(candidate_of(search.run), search.examiner())
        for remedy in remedies:
            is_due = verdict.has(remedy.finding) and uses[remedy] < remedy.most_uses
            if is_due and (following := remedy.apply(search, verdict)) is not None:
                uses[remedy] += 1
                search = following
                break
        else:
            return search, verdict


class TracedSearch(NamedTuple):
    """The state of `supervise_traced`."""

    state: SolverState
    aim: Scalar  # the optimality at which the solver pauses
    x: Array  # this and the next are what is reported
    status: Array
    unbounded: Array  # marks the parameters that are best infinite
    restarts: Array | np.int32
    goes_on: Flag

    @property
    def steps(self) -> Array:
        return jnp.maximum(self.state.query.number - 1, 0)


def supervise_traced(
    objective: Objective,
    solver: Solver,
    start: Array,
    settings: Settings,
    examiner: Callable[[TracedSearch], Examiner],
    is_dense: bool,
    wanted: Flag = np.True_,
) -> TracedSearch:
    """Solve inside a JAX transformation, or unless `wanted`, take no step. No derivative may flow in."""
    tol = max(settings.tol, tolerances.smallest_gap(start))
    budget = np.int32(settings.budget(solver))
    pause = _TRACED_PAUSE if solver.last_step_is_safe and not settings.takes_every_step else budget
    may_restart = solver.rescalable and not settings.takes_every_step

    def next_round(last: TracedSearch) -> TracedSearch:
        limit = last.state.query.number + jnp.minimum(budget - last.state.query.number, pause)
        state = run_steps_traced(solver, objective, last.state, limit, NEVER if settings.takes_every_step else last.aim)
        has_steps = state.query.number <= budget
        candidate, aim = _traced_candidate(objective, solver, state, tol, is_dense)
        if solver.last_step_is_safe and not settings.takes_every_step:
            takes_last_step = candidate.is_optimal & (state.optimality <= last.aim) & has_steps
            candidate = candidate._replace(x=jnp.where(takes_last_step, state.query.params, state.params))
        verdict = judge(candidate, examiner(last))

        is_separated = verdict.has(Finding.SEPARATION)
        restarts = verdict.has(Finding.SEPARATION, Finding.LOWER_POINT) & (last.restarts < MOST_RESTARTS) & may_restart
        polishes = verdict.has(Finding.UNSETTLED) & (last.aim >= tol) & solver.last_step_is_safe & ~restarts
        if solver.uses_hessian:
            aim = jnp.where(
                polishes,
                tolerances.attainable(tolerances.ROUNDING_LIMIT_GAP, start, epsilon(start) ** 2),
                jnp.where(restarts, tol, last.aim),
            )
        restarted = jax.tree.map(_as_type_of, solver.restart(state, verdict.examination.restart), state)
        return TracedSearch(
            state=select(restarts & has_steps, restarted, state),
            aim=jnp.where(restarts & (not solver.uses_hessian), jnp.inf, aim).astype(start.dtype),
            x=candidate.x,
            status=verdict.status,
            unbounded=last.unbounded | (is_separated & verdict.examination.parameters),
            restarts=last.restarts + restarts,
            goes_on=has_steps & (restarts | polishes | ((verdict.status == Status.MAX_STEPS) & (state.optimality > 0))),
        )

    first_aim = start.dtype.type(tol if solver.uses_hessian else np.inf)
    unfinished = np.array(Status.MAX_STEPS, np.int32)
    first = TracedSearch(
        solver.init(start), first_aim, start, unfinished, np.zeros(len(start), bool), np.int32(0), wanted
    )
    return lax.while_loop(lambda search: search.goes_on, next_round, first)


def _as_type_of(new: Array, old: Array) -> Array:
    return jnp.asarray(new, old.dtype)


def _traced_candidate(
    objective: Objective, solver: Solver, state: SolverState, tol: float, is_dense: bool
) -> tuple[Candidate, Scalar]:
    """Return the point that the solver has reached, and for a first-order one the gradient to aim for next."""
    status = state.status
    if solver.uses_hessian:
        optimal = is_optimal(state.optimality, status, tol)
        diagnostics = solver.diagnostics(state)
    else:
        check = check_curvature(objective, state.params, tol, is_dense, solver.preconditioner(state))
        is_stuck = (status == Status.STALLED) | ((status == Status.RUNNING) & (state.optimality == 0))
        at_limit = jnp.where(is_stuck & check.is_within_rounding, Status.CONVERGED, status)
        optimal = is_optimal(check.optimality, at_limit, tol) & ~check.is_saddle
        diagnostics = check.diagnostics
    status = jnp.where(optimal, Status.CONVERGED, jnp.where(status == Status.RUNNING, Status.MAX_STEPS, status))
    aim = state.optimality * jnp.where(state.query.number > 1, _GRADIENT_FALL, tol**0.5)
    return Candidate(state.params, state.value, status, diagnostics), aim
