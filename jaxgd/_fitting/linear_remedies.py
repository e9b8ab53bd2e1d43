"""Newton's method on a linear model, with the remedy for each finding."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from jaxgd import losses
from jaxgd._core import tolerances
from jaxgd._core.errors import InputError, NoOptimumError
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import evaluate
from jaxgd._core.result import Status
from jaxgd._fitting.collinearity import dependent_among_bounded
from jaxgd._fitting.messages import complete_separation
from jaxgd._fitting.newton_search import PAUSE, NewtonSearch, is_smoothed
from jaxgd._fitting.nonfinite import bad_start, require_sound_loss
from jaxgd._fitting.problem import Problem, Solution, WarmHessian
from jaxgd._fitting.supervisor import Remedy, supervise
from jaxgd._fitting.verdict import Finding, Verdict
from jaxgd._objectives.linear import Form
from jaxgd._objectives.penalties import Penalties
from jaxgd._objectives.pointwise import RowLoss
from jaxgd._solvers.base import Solver
from jaxgd._solvers.newton import Newton, multipliers_of
from jaxgd._solvers.newton_cg import MOST_PRODUCTS, NewtonCG
from jaxgd._solvers.run import Settings

SMOOTH_STEPS = 400  # after which a loss is taken to have a kink
_HARD_LOSS_PAUSES = 4  # a loss that is not convex, or has several arguments, often has damped steps for this long
_MOST_BLAMED = 20  # levels that are tried in turn as the one that is redundant
_MEDIAN_START = Settings(None, max_steps=200, tol=1e-4, progress=False)  # it need only come near most rows
_UNSOLVED = "The loss may have a jump, a kink that involves several outputs at once, or a range where it is NaN."
_UNSOLVED_WITH_PENALTY = "If the penalty has kinks away from 0, give their places as `kinks` in a jaxgd.Penalty."
_ILL_CONDITIONED = "The columns may be too nearly collinear to fit with no Hessian. Drop some, or add l2."
_UNRESOLVED_CONSTRAINT = "A constraint is lost in rounding. If it ties columns of very different scales, rescale them."
_LEVELLED_OFF = "Every row is where the loss has levelled off. Start nearer with init, or widen the loss."


def by_newton(problem: Problem, settings: Settings, strides: list[int]) -> Solution:
    """Solve by trust-region Newton steps. `strides` are those of the samples that give a start, if any."""
    return _solve(problem, settings, Newton(), strides)


def by_newton_cg(problem: Problem, settings: Settings, most_products: int = MOST_PRODUCTS) -> Solution:
    """Solve by Newton steps that use only the Hessian's diagonal and its products."""
    return _solve(problem, settings, NewtonCG(most_products), [])


def _solve(problem: Problem, settings: Settings, solver: Solver, strides: list[int]) -> Solution:
    if problem.properties.has_no_slope:
        raise InputError(
            "the loss has no slope at any eta that was tried, so nothing guides the fit. "
            "It must use eta, and not only through comparisons or rounding"
        )
    if problem.properties.redescends and problem.spec.init is None and isinstance(solver, Newton):
        problem = _started_from_median_regression(problem)
    with ProgressBar(settings.progress, settings.budget(solver)) as bar:
        search = NewtonSearch(
            settings=settings, bar=bar, given=problem, problem=problem, solver=solver, strides=strides
        )
        search, verdict = supervise(search.started(), _REMEDIES)
    return _solution(search, verdict)


def _solution(search: NewtonSearch, verdict: Verdict) -> Solution:
    problem = search.problem
    x = search.run.params
    run = search.joined(verdict)
    assert run.diagnostics is not None
    bandwidth = float(run.diagnostics.bandwidth)
    params = (problem.to_user(x) if run.path is None else run.path[-1]).copy()
    dependent = problem.dependent
    if run.converged:
        params[np.broadcast_to(problem.holding_ridge, params.shape) > 0] = 0
        if verdict.has(Finding.LOW_CURVATURE) or search.is_smoothed or search.form is Form.DIAGONAL:
            dependent = {**dependent, **dependent_among_bounded(search.given, params, search.form)}
    if search.is_smoothed:
        run = run._replace(value=float(evaluate(problem.objective(), x).value))
        run.records[-1, 0] = run.value
    method = f"subsampled {run.method}" if search.is_subsampled else run.method
    run = run._replace(params=params, method=method, cause=_cause(search, verdict), multipliers=_multipliers(search))
    polyhedron = problem.model.traits.penalty.polyhedron
    if (
        run.converged
        and polyhedron is not None
        and not polyhedron.contains(x, float(problem.properties.residual_scale))
    ):
        run = run._replace(status=Status.STALLED, cause=_UNRESOLVED_CONSTRAINT)
    unbounded = set(search.unbounded) | set(np.flatnonzero(verdict.examination.parameters).tolist())
    return Solution(run, dependent, sorted(unbounded), bandwidth, _warm_hessian(search))


def _multipliers(search: NewtonSearch) -> np.ndarray | None:
    """Return those of Newton's last subproblem, which are the problem's own once its step is negligible."""
    penalty = search.problem.model.traits.penalty
    state = search.run.state
    if penalty.polyhedron is None or state is None:
        return None
    with np.errstate(all="ignore"):
        return multipliers_of(state._replace(memory=state.memory.newton) if search.is_smoothed else state, penalty)


def _cause(search: NewtonSearch, verdict: Verdict) -> str:
    if verdict.has(Finding.PLATEAU):
        return _LEVELLED_OFF
    if not verdict.has(Finding.UNFINISHED) or search.steps_left <= 0:
        return ""
    if search.form is Form.DIAGONAL:
        return _ILL_CONDITIONED
    return _UNSOLVED if search.problem.spec.penalties.custom is None else f"{_UNSOLVED} {_UNSOLVED_WITH_PENALTY}"


def _warm_hessian(search: NewtonSearch) -> WarmHessian | None:
    """Return the last Hessian, if it can serve the next fit along a path."""
    if search.objective is None or search.objective.lagged is None or search.problem is not search.given:
        return None
    lent = search.given.warm_hessian
    return WarmHessian(
        search.objective.lagged, lent.uses + 1 if lent and lent.curvature is search.objective.lagged else 0
    )


def _refuse_start(search: NewtonSearch, verdict: Verdict) -> None:
    raise bad_start(search.problem, search.run.params)


def _refuse_unbounded(search: NewtonSearch, verdict: Verdict) -> None:
    raise NoOptimumError("The loss is unbounded below on this data. Check its sign and the range of y.")


def _refuse_separated(search: NewtonSearch, verdict: Verdict) -> None:
    raise complete_separation(search.problem.spec, search.run.params * np.asarray(verdict.examination.parameters))


def _examine_columns(search: NewtonSearch, verdict: Verdict) -> NewtonSearch | None:
    examined = search.examined()
    if examined.problem is search.problem or search.steps_left <= 0:
        return replace(search, is_examined=True)
    return examined.started_smooth()


def _refresh_hessian(search: NewtonSearch, verdict: Verdict) -> NewtonSearch | None:
    state = search.run.state
    assert state is not None
    # The solver starts afresh, because a step that is lost in rounding would be rejected along with its Hessian.
    fresh = search.solver.restart(state, search.run.params)
    memory = state.memory.restarted()
    return search.watched(fresh._replace(query=fresh.query._replace(refresh=np.True_), memory=memory), PAUSE)


def _go_to_the_limit(search: NewtonSearch, verdict: Verdict) -> NewtonSearch | None:
    """Go so far that the separated rows no longer pull, and then settle the other parameters."""
    if search.steps_left <= 0:
        return None
    unbounded = np.flatnonzero(verdict.examination.parameters).tolist()
    # If a level with no events was set aside as redundant, all the other levels run off in its place.
    running = set(search.problem.spec.layout.columns(unbounded))
    culprits = [
        column
        for column, others in search.problem.dependent.items()
        if column not in search.blamed and 2 * len(running & set(others)) > len(others) + 1
    ]
    if culprits and len(search.blamed) <= _MOST_BLAMED:
        return replace(search, blamed=(*search.blamed, *culprits), is_examined=False).examined().started_smooth()
    search = replace(search, unbounded=tuple(unbounded), objective=search.problem.objective(search.form))
    return search.continued(search.solver.init(verdict.examination.restart), SMOOTH_STEPS)


def _start_cold(search: NewtonSearch, verdict: Verdict) -> NewtonSearch | None:
    """Only a run from afar can tell why some curvature is gone, as it is at an earlier fit's limit."""
    if search.settings.max_steps is not None:
        return None
    cold = search.given.started(None)
    return replace(search, given=cold, problem=cold, is_examined=False, runs=(), records=()).started()


def _go_to_rounding(search: NewtonSearch, verdict: Verdict) -> NewtonSearch | None:
    """A light row, or a wild one whose curvature is still fading, can hide behind a small gap."""
    if search.steps_left <= 0 or search.settings.takes_every_step:
        return None
    return search.continued(search.run.state, SMOOTH_STEPS, tolerances.ROUNDING_LIMIT_GAP)


def _smooth_if_damped(search: NewtonSearch, verdict: Verdict) -> NewtonSearch | None:
    """Steps that are still damped after so many suggest a kink."""
    problem = search.problem
    layout = problem.spec.layout
    is_easy = problem.properties.is_convex and layout.n_outputs + layout.n_extras == 1
    is_late = search.steps_taken >= (PAUSE if is_easy else _HARD_LOSS_PAUSES * PAUSE)
    assert search.run.diagnostics is not None
    return (
        _smooth(search, verdict) if is_late and search.run.diagnostics.is_damped and problem.spec.may_kink() else None
    )


def _go_on(search: NewtonSearch, verdict: Verdict) -> NewtonSearch | None:
    has_steps = search.steps_left > 0 and search.steps_taken <= SMOOTH_STEPS
    if search.run.status != Status.MAX_STEPS or search.is_smoothed or not has_steps:
        return None
    return search.watched(search.run.state, max(PAUSE - 1, search.steps_taken // 2))


def _smooth(search: NewtonSearch, verdict: Verdict) -> NewtonSearch | None:
    """Go on with the loss smoothed, unless that has been tried or cannot be done."""
    plain = search.run
    assert plain.state is not None and plain.diagnostics is not None
    if search.steps_left <= 0 or any(map(is_smoothed, search.runs)):
        return None
    require_sound_loss(search.problem, np.asarray(plain.state.query.params), value_too=False)
    with suppress(InputError):
        smoothed = search.smoothed(plain.params)
        # The smoothing may reach where the loss is not defined.
        if smoothed is not None and smoothed.run.status != Status.BAD_START and smoothed.run.diagnostics is not None:
            run = smoothed.run._replace(diagnostics=smoothed.run.diagnostics._replace(peak=plain.diagnostics.peak))
            return replace(smoothed, runs=(*smoothed.runs[:-1], run))
    return None


_REMEDIES = (
    Remedy(Finding.BAD_START, _refuse_start),
    Remedy(Finding.UNBOUNDED, _refuse_unbounded),
    Remedy(Finding.COMPLETE_SEPARATION, _refuse_separated),
    Remedy(Finding.SINGULAR, _examine_columns, math.inf),
    Remedy(Finding.STALE_HESSIAN, _refresh_hessian, math.inf),
    Remedy(Finding.SEPARATION, _go_to_the_limit, math.inf),
    Remedy(Finding.FADED_AT_START, _start_cold),
    Remedy(Finding.UNSETTLED, _go_to_rounding),
    Remedy(Finding.UNFINISHED, _smooth_if_damped),
    Remedy(Finding.UNFINISHED, _go_on, math.inf),
    Remedy(Finding.UNFINISHED, _smooth),
)


def _started_from_median_regression(problem: Problem) -> Problem:
    """A loss that gives up on distant rows needs a start that is already near most of them."""
    spec = problem.spec
    if isinstance(spec.data.y, tuple) or spec.data.y.size != spec.data.X.shape[0] * spec.layout.n_outputs:
        return problem
    median = replace(
        spec.in_memory(),
        loss=RowLoss(losses.absolute.function, spec.loss.outputs),
        convex=True,
        layout=replace(spec.layout, n_extras=0),
        extras=spec.extras[:0],
        penalties=Penalties(bounds=spec.penalties.bounds, constraints=spec.penalties.constraints),
    )
    started = problem.started(np.r_[by_newton(Problem.of(median), _MEDIAN_START, []).run.params, spec.extras])
    with_it, without = (evaluate(problem.objective(), each.start()).value for each in (started, problem))
    return started if with_it < without else problem
