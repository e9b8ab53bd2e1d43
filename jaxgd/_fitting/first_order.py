"""Fits by a solver that sees only gradients: the user's choice, or L-BFGS when a Hessian is too large."""

from dataclasses import replace

import numpy as np

from jaxgd._core.errors import InputError
from jaxgd._core.packing import Packing
from jaxgd._core.protocols import Evaluable, Objective
from jaxgd._core.result import Status
from jaxgd._design.scaling import Scaling
from jaxgd._design.storage import is_sparse
from jaxgd._design.xla_rows import compiled_rows
from jaxgd._fitting.nonfinite import bad_start
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.second_order import looks_healthy, solve_by_newton
from jaxgd._objectives.evaluators import CompiledObjective, MiniBatches
from jaxgd._objectives.quadratic import Quadratic
from jaxgd._solvers.base import Solver
from jaxgd._solvers.convergence import DENSE_LIMIT, NARROW, stiffest
from jaxgd._solvers.gradient_descent import GradientDescent
from jaxgd._solvers.optax_adapter import Optax, as_solver
from jaxgd._solvers.run import Settings, defaults, explain_rate, run_first_order

CACHED_CELLS = 400_000


def solve_by_gradients(surveyed: Problem, solver: Solver, settings: Settings, dense: bool = True) -> Solution:
    """With `dense` false, no Hessian is formed however few the parameters."""
    spec, layout = surveyed.spec, surveyed.spec.layout
    solver = as_solver(solver, Packing.of_vector(layout.n_params))
    if solver.rescalable:
        problem = surveyed.standardised()
        start = problem.start()
    else:  # the textbook iteration: the user's own columns, from zero
        problem = surveyed.reframed(Scaling.identity(layout.n_features)).with_model(gauge=None)
        start = problem.start(level=0.0)

    # A ridge makes the certificate by products a proof, and then a large Hessian is not worth forming.
    dense &= layout.n_params <= (NARROW if spec.has_ridge and problem.properties.convex else DENSE_LIMIT)
    whole: Objective = problem.objective()
    if dense and layout.n_params < spec.n_samples and spec.is_quadratic():
        whole = Quadratic.of(problem.in_a_loop(), start)
    view: Evaluable = whole if whole.compiled else problem.in_a_loop(CACHED_CELLS)
    if isinstance(solver, Optax) and not view.compiled and spec.rows is None:  # its line searches call the objective
        view = CompiledObjective(problem.model, compiled_rows(spec.data))
    if isinstance(solver, GradientDescent) and solver.batch_size is not None:
        if is_sparse(spec.data.X) or spec.rows is not None:
            raise InputError("batch_size needs a dense X in memory, with no categories, mesh or checkpoint")
        view = MiniBatches.of(problem.model, spec.data, solver.batch_size, solver.seed)
        if solver.learning_rate is None:
            solver = replace(solver, learning_rate=_batch_rate(solver, whole, start))

    outcome = run_first_order(whole, solver, start, settings, dense, view)
    if outcome.status == Status.BAD_START:
        raise bad_start(problem, start)
    outcome = explain_rate(outcome, whole, solver, start, spec.parameter, "standardise the columns")
    if outcome.status in (Status.CONVERGED, Status.LOCAL_MINIMUM):
        outcome = outcome._replace(status=Status.CONVERGED if problem.properties.convex else Status.LOCAL_MINIMUM)
    solution = Solution(problem.restore(outcome))

    # Newton can tell a slow run from a problem with no optimum, and name collinear columns.
    suspect = dense and outcome.converged and not looks_healthy(problem, outcome.state)
    if suspect or (dense and outcome.status in (Status.MAX_STEPS, Status.STALLED) and settings.max_steps is None):
        findings = solve_by_newton(surveyed, replace(defaults(settings), progress=False))
        if suspect and findings.unbounded:
            solution = Solution(solution.outcome._replace(status=Status.LIMIT))
        solution = solution._replace(dependent=findings.dependent, unbounded=findings.unbounded)
    return solution


def _batch_rate(solver: GradientDescent, objective: Objective, start: np.ndarray) -> float:
    """A batch's curvature exceeds the whole's by about the trace over the batch size."""
    curvature = stiffest(objective, start)[0] or 1.0
    return (1 - solver.momentum) / (2 * curvature * (1 + len(start) / solver.batch_size))  # type: ignore
