"""A linear model by a solver that sees only gradients: the user's choice, or L-BFGS when a Hessian is too large."""

from dataclasses import replace

import jax
import numpy as np

from jaxgd._core import devices, tolerances
from jaxgd._core.backend import to_host
from jaxgd._core.errors import InputError
from jaxgd._core.packing import Packing
from jaxgd._core.protocols import Evaluable, Objective
from jaxgd._core.result import Status, has_failed
from jaxgd._design.categorical import CategoricalMatrix
from jaxgd._design.device_rows import DeviceCopy, DeviceRows
from jaxgd._design.scaling import Scaling
from jaxgd._design.storage import is_sparse
from jaxgd._design.xla_rows import XlaRows, compiled_rows
from jaxgd._fitting import cost_model
from jaxgd._fitting.linear_remedies import by_newton, by_newton_cg
from jaxgd._fitting.messages import explain_learning_rate
from jaxgd._fitting.nonfinite import bad_start
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.supervisor import candidate_of
from jaxgd._fitting.verdict import Verdict, judge
from jaxgd._objectives.evaluators import CompiledObjective, MiniBatches
from jaxgd._objectives.quadratic import Quadratic
from jaxgd._solvers.base import Solver
from jaxgd._solvers.gradient_descent import GradientDescent
from jaxgd._solvers.hessian import largest_eigenvalue
from jaxgd._solvers.lbfgs import LBFGS
from jaxgd._solvers.optax_adapter import Optax, as_solver
from jaxgd._solvers.run import FirstOrder, Run, Settings

# L-BFGS ends without Newton's last, very accurate step, so it aims this many times lower than `tol`.
# A ridge gives the check of its gap a close bound, and then less will do.
_LBFGS_MARGIN = 100
_LBFGS_MARGIN_WITH_RIDGE = 2


def by_lbfgs(problem: Problem, settings: Settings) -> Solution:
    """Solve with no Hessian, however few the parameters."""
    margin = _LBFGS_MARGIN_WITH_RIDGE if problem.spec.penalties.has_full_ridge else _LBFGS_MARGIN
    return _solve(problem, LBFGS(), replace(settings, tol=settings.tol / margin), is_dense=False)


def by_first_order(problem: Problem, settings: Settings) -> Solution:
    """Solve by the user's own solver."""
    assert settings.solver is not None
    n_params = problem.spec.layout.n_params
    # A ridge makes a check by products quick, and then a large Hessian is not worth forming.
    is_strongly_convex = problem.spec.penalties.has_full_ridge and problem.properties.is_convex
    is_dense = n_params <= (cost_model.CHEAP_HESSIAN if is_strongly_convex else cost_model.DENSE_LIMIT)
    return _solve(problem, as_solver(settings.solver, Packing.of_vector(n_params)), settings, is_dense)


def _solve(given: Problem, solver: Solver, settings: Settings, is_dense: bool) -> Solution:
    spec = given.spec
    if solver.rescalable:
        problem = given.standardised()
        start = problem.start()
    else:  # the textbook iteration: the user's own columns, from zero
        problem = replace(given, own_scaling=Scaling.identity(spec.layout.n_features), sums_to_zero=False)
        start = problem.start(intercept=0.0)
    objective: Objective = problem.objective()
    if is_dense and spec.layout.n_params < spec.n_samples and spec.is_quadratic():
        objective = Quadratic.of(problem.looped_objective(), start)
    estimate = _what_the_solver_sees(problem, objective, solver)
    solver = with_batch_rate(solver, objective, start)

    with jax.default_device(_device_of(estimate)):
        run = FirstOrder(objective, solver, settings, is_dense, estimate).run(start)
    if run.status == Status.BAD_START:
        raise bad_start(problem, start)
    with np.errstate(all="ignore"):
        verdict = judge(candidate_of(run), problem.examiner())
    run = run._replace(status=Status(int(verdict.status)))
    run = explain_learning_rate(run, objective, solver, start, spec.parameter, "standardise the columns")
    return _with_findings(given, problem.run_to_user(run), verdict, settings, is_dense)


def _what_the_solver_sees(problem: Problem, objective: Objective, solver: Solver) -> Evaluable:
    spec = problem.spec
    if isinstance(solver, GradientDescent) and solver.batch_size is not None:
        if is_sparse(spec.data.X) or spec.rows is not None:
            raise InputError("batch_size needs a dense X in memory, with no categories, mesh or checkpoint")
        return MiniBatches.of(problem.model, spec.data._replace(X=spec.matrix), solver.batch_size, solver.seed)
    looped = objective if objective.compiled else problem.looped_objective(cost_model.COMPILED_LOOP_CELLS)
    if isinstance(solver, Optax) and not looped.compiled and spec.rows is None:  # its line searches call the objective
        return CompiledObjective(problem.model, _traceable_rows(problem))
    return looped


def _traceable_rows(problem: Problem) -> XlaRows | DeviceRows:
    """Return the rows in a form that a compiled loop can read, on the device that holds them."""
    data = problem.spec.data
    if isinstance(problem.rows, DeviceRows):
        return problem.rows
    if is_sparse(data.X):
        X = data.X if isinstance(data.X, CategoricalMatrix) else data.X.tocsr()
        return DeviceRows.of(data, DeviceCopy(X, devices.host()))
    return compiled_rows(to_host(data))


def _device_of(estimate: Evaluable) -> jax.Device:
    """Return where a solver's compiled loop runs: beside the data that it reads."""
    resident = filter(devices.is_resident, jax.tree.leaves(estimate))
    return next((device for array in resident for device in array.devices()), devices.default())


def with_batch_rate(solver: Solver, objective: Objective, start: np.ndarray) -> Solver:
    """Choose a mini-batch rate. A batch's curvature exceeds the whole's by about the trace over the batch size."""
    if not isinstance(solver, GradientDescent) or solver.batch_size is None or solver.learning_rate is not None:
        return solver
    curvature = (largest_eigenvalue(objective, start)[0] or 1.0) * (1 + len(start) / solver.batch_size)
    return replace(solver, learning_rate=(1 - solver.momentum) / (2 * curvature))


def _is_in_doubt(spec: Spec, run: Run, verdict: Verdict, settings: Settings, is_dense: bool) -> bool:
    if not run.converged:
        return settings.max_steps is None and not has_failed(run.status)
    # A check by products has no pivots, so it cannot show that the columns are independent.
    return not verdict.is_clean or (not is_dense and spec.has_unshrunk_columns)


def _with_findings(problem: Problem, run: Run, verdict: Verdict, settings: Settings, is_dense: bool) -> Solution:
    """Leave any doubt to a supervised Newton run, which can tell a slow run from separation, and name collinearity."""
    spec = problem.spec
    if not _is_in_doubt(spec, run, verdict, settings, is_dense):
        return Solution(run)
    quiet = replace(settings.as_defaults(), progress=False, tol=min(settings.tol, tolerances.LINEAR_GAP))
    if is_dense:
        found = by_newton(problem, quiet, [])
    else:  # with kinks, Newton-CG is quick only once their face is known
        found = by_newton_cg(problem if spec.penalties.is_smooth else problem.started(run.params), quiet)
    if settings.solver is None and found.run.converged:
        return found._replace(run=found.run._replace(method=f"{run.method}, then {found.run.method}"))
    if run.converged and found.unbounded:
        run = run._replace(status=Status.LIMIT)
    return Solution(run, found.dependent, found.unbounded)
