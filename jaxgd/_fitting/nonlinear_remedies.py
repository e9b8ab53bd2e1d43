"""One supervised search for a minimum of a function or a curve: the first run, and the remedy for each finding."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import ceil_div
from jaxgd._core.backend import Array, all_finite
from jaxgd._core.errors import InputError
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import evaluate
from jaxgd._core.result import has_failed
from jaxgd._core.tiered import tiered
from jaxgd._fitting.augmented_lagrangian import Nonlinear
from jaxgd._fitting.cost_model import NEWTON_LIMIT
from jaxgd._fitting.messages import explain_learning_rate, explain_probe
from jaxgd._fitting.planner import default_solver
from jaxgd._fitting.plateau import FunctionExaminer
from jaxgd._fitting.supervisor import MOST_RESTARTS, Remedy, Search, supervise
from jaxgd._fitting.verdict import Finding, Verdict
from jaxgd._objectives.bandwidth import first_bandwidth
from jaxgd._objectives.curve import CurveObjective
from jaxgd._solvers.base import Solver
from jaxgd._solvers.gradient_descent import batch_size_of
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.optax_adapter import as_solver
from jaxgd._solvers.run import FirstOrder, Run, Settings
from jaxgd._solvers.smoothing import Smoothing

_STEPS_BEFORE_SMOOTHING = 100  # a loss that may have kinks gets no more of Newton's, unless the user says
_BANDWIDTH_POINTS = 256
_NEARBY = (1, 0.99, 1.01)  # multiples of the parameters, at which a NaN gradient is looked for


def choose_solver(objective: Nonlinear, n_params: int, settings: Settings) -> tuple[Solver, bool]:
    """Return the user's solver or the default, and whether a check of its gap may form the Hessian."""
    default, is_dense = default_solver(n_params, is_linear=False)
    solver = as_solver(settings.solver or default, objective.function.packing)
    if batch_size_of(solver) is not None:
        raise InputError(
            "batch_size needs rows to draw from, so it works only with fit and minimize, outside a JAX transformation"
        )
    if solver.uses_hessian and n_params > NEWTON_LIMIT:
        raise InputError(f"Newton() takes up to {NEWTON_LIMIT:,} parameters, not {n_params:,}; use LBFGS()")
    return solver, is_dense


def with_exact_hessian(objective: Nonlinear) -> Nonlinear:
    """Return a curve's objective with its own Hessian in place of Gauss-Newton's; any other as it is."""
    return replace(objective, exact=True) if isinstance(objective, CurveObjective) else objective


def for_kinks(objective: Nonlinear, solver: Solver, x: np.ndarray) -> tuple[Nonlinear, Solver]:
    """Return both smoothed, if the loss of a curve has no curvature at any point; else as they are."""
    if not solver.uses_hessian or not isinstance(objective, CurveObjective) or objective.squared:
        return objective, solver
    rows = evaluate(objective, x, hessian=True).rows
    return _smoothed(objective, x) if rows is not None and rows.curvature == 0 else (objective, solver)


@dataclass(frozen=True, kw_only=True)
class _Search(Search):
    objective: Nonlinear  # of the last run
    solver: Solver
    is_dense: bool
    start: np.ndarray
    has_restarted: bool = False

    @property
    def curve(self) -> CurveObjective | None:
        """The objective, if it is a curve's that Newton's method runs on with no smoothing."""
        is_plain = isinstance(self.solver, Newton) and self.steps_left > 0
        return self.objective if is_plain and isinstance(self.objective, CurveObjective) else None

    def examiner(self) -> FunctionExaminer:
        curve = self.curve
        is_gauss_newton = curve is not None and not curve.exact
        is_convex = np.bool_(not self.has_restarted)
        return FunctionExaminer(self.objective, self.run.path, True, is_gauss_newton, is_convex, self.start)

    def run_from(self, x: np.ndarray, objective: Nonlinear, solver: Solver) -> "_Search":
        """Return the search after a whole run from x."""
        search = replace(self, objective=objective, solver=solver)
        if not solver.uses_hessian:
            left = None if self.settings.max_steps is None else self.steps_left - 1
            settings = replace(self.settings, max_steps=left)
            return search.after(FirstOrder(with_exact_hessian(objective), solver, settings, self.is_dense).run(x))
        if isinstance(solver, Smoothing):
            settings = replace(self.settings, tol=max(self.settings.tol, tolerances.KINKED_CURVE_GAP))
            search = replace(search, settings=settings)
        may_kink = isinstance(objective, CurveObjective) and not (objective.squared or objective.smoothing)
        is_capped = may_kink and self.settings.max_steps is None
        steps = _STEPS_BEFORE_SMOOTHING if is_capped else self.settings.budget(solver)
        return search.advanced(objective, solver, solver.init(x), steps + 1)


def supervised(
    objective: Nonlinear, start: np.ndarray, settings: Settings, origin: np.ndarray | None = None
) -> tuple[Run, Verdict]:
    """Return one search as a run, with its verdict. `origin` is the user's start, if that was elsewhere."""
    solver, is_dense = choose_solver(objective, len(start), settings)
    with ProgressBar(settings.progress if solver.uses_hessian else False, settings.budget(solver)) as bar:
        search = _Search(
            settings=settings,
            bar=bar,
            objective=objective,
            solver=solver,
            is_dense=is_dense,
            start=start if origin is None else origin,
        )
        search, verdict = supervise(search.run_from(start, *for_kinks(objective, solver, start)), _REMEDIES)
    if verdict.has(Finding.BAD_START):
        raise _bad_start(objective, start)
    run = search.joined(verdict)
    if isinstance(search.solver, Smoothing):
        run = run._replace(value=float(evaluate(objective, run.params).value))
        run.records[-1, 0] = run.value
    elif isinstance(objective, CurveObjective) and solver.uses_hessian:
        run = run._replace(method="Levenberg-Marquardt")
    name = objective.function.packing.name
    run = run._replace(cause=explain_probe(verdict, name) or run.cause)
    return explain_learning_rate(run, objective, solver, start, name, "rescale the parameters"), verdict


def _use_differences(search: _Search, verdict: Verdict) -> _Search | None:
    """Start again with finite differences for the derivatives that are NaN. A search creeps along their edge."""
    has_no_choice = verdict.has(Finding.BAD_START) or search.settings.max_steps is None
    if not (isinstance(search.objective, CurveObjective) and isinstance(search.solver, Newton) and has_no_choice):
        return None
    tried = (evaluate(search.objective, search.run.params * factor, hessian=True) for factor in _NEARBY)
    if search.objective.differenced or not any(
        all_finite(each.value) and np.isnan(np.asarray(each.gradient)).any() for each in tried
    ):
        return None
    fresh = replace(search, runs=(), records=())
    return fresh.run_from(search.start, replace(search.objective, differenced=True), search.solver)


def _use_exact_hessian(search: _Search, verdict: Verdict) -> _Search | None:
    """Gauss-Newton cannot see a saddle, such as two equal terms of a sum sit on. The exact Hessian can."""
    curve = search.curve
    if curve is None or curve.exact:
        return None
    return search.run_from(search.run.params, replace(curve, exact=True), search.solver)


def _smooth(search: _Search, verdict: Verdict) -> _Search | None:
    curve = search.curve
    if curve is None or curve.squared:
        return None
    return search.run_from(search.run.params, *_smoothed(replace(curve, exact=False), search.run.params))


def _restart_lower(search: _Search, verdict: Verdict) -> _Search | None:
    if not search.solver.rescalable or search.steps_left <= 0 or has_failed(search.run.status):
        return None
    lower = np.asarray(verdict.examination.restart)
    return replace(search, has_restarted=True).run_from(lower, search.objective, search.solver)


_REMEDIES = (
    Remedy(Finding.BAD_START, _use_differences),
    Remedy(Finding.UNFINISHED, _use_differences),
    Remedy(Finding.SINGULAR, _use_exact_hessian),
    Remedy(Finding.UNFINISHED, _use_exact_hessian),
    Remedy(Finding.UNFINISHED, _smooth),
    Remedy(Finding.LOWER_POINT, _restart_lower, MOST_RESTARTS),
)


def _smoothed(objective: CurveObjective, x: np.ndarray) -> tuple[CurveObjective, Smoothing]:
    return replace(objective, smoothing=True), Smoothing(np.float64(_first_bandwidth(objective, x)))


@tiered
def _first_bandwidth(objective: CurveObjective, x: Array) -> Array:
    eta = objective.predictions(x)
    stride = ceil_div(len(eta), _BANDWIDTH_POINTS)
    eta, y = jax.tree.map(lambda array: jax.lax.slice_in_dim(array, 0, None, stride), (eta, objective.y))
    return first_bandwidth(objective.loss, eta[None], y, jax.tree.leaves(y)[0].std())


def _bad_start(objective: Nonlinear, start: np.ndarray) -> InputError:
    found = evaluate(objective, start)
    if isinstance(objective, CurveObjective) and objective.has_log_link and (objective.function(start) < 0).any():
        return InputError(
            "fun is negative at the starting point, but under this loss it is the mean of y. "
            "Start where it is positive; or if it gives the logarithm of the mean, return its exp"
        )
    if not all_finite(found.value):
        return InputError(f"the objective is {found.value} at the starting point; start where fun is finite")
    index = int(np.argmax(np.nan_to_num(np.abs(found.gradient), nan=np.inf, posinf=np.inf)))
    return InputError(
        f"the gradient is {found.gradient[index]} for {objective.function.packing.name(index)} at the start. "
        "Avoid points that have none (sqrt or norm at 0), and give both branches of any jnp.where "
        "a safe argument: the unused one is differentiated too"
    )
