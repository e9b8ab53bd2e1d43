"""Which way to solve a problem."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from jaxgd._core.errors import InputError
from jaxgd._core.parallel import one_blas_thread
from jaxgd._design.xla_rows import is_small
from jaxgd._fitting import damped_newton as brisk
from jaxgd._fitting import lasso_path as least_squares
from jaxgd._fitting.first_order import solve_by_gradients
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.row_space import in_row_space
from jaxgd._fitting.second_order import solve_by_newton
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.working_sets import by_working_sets
from jaxgd._solvers.cholesky import NUMPY_SIZE
from jaxgd._solvers.convergence import DENSE_LIMIT, NARROW, NEWTON_LIMIT
from jaxgd._solvers.lbfgs import LBFGS
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.run import Settings


def solve_spec(spec: Spec, standardize: bool, settings: Settings) -> tuple[Spec, Solution]:
    """Also the spec with its penalties as they were applied."""
    if standardize and (spec.l1 is not None or spec.l2 is not None):
        problem = Problem(spec)
        problem = problem.with_spec(spec.standardised(problem.deviations()))
        return problem.spec, solve(problem, settings)
    return spec, solve(Problem(spec), settings)


def solve(problem: Problem, settings: Settings) -> Solution:
    spec, size = problem.spec, problem.spec.layout.n_params
    factors_dominate = (
        DENSE_LIMIT / 2 < min(size, spec.n_samples * spec.layout.n_outputs) <= DENSE_LIMIT and spec.is_smooth
    )
    threads_stay_idle = size < 32 and spec.rows is None and is_small(spec.data.X.shape)
    with nullcontext() if factors_dominate or threads_stay_idle else one_blas_thread(with_scipy=size > NUMPY_SIZE):
        return _by_size(problem, settings)


def _by_size(problem: Problem, settings: Settings) -> Solution:
    if settings.solver is not None and not isinstance(settings.solver, Newton):
        return solve_by_gradients(problem, settings.solver, settings)
    spec, layout = problem.spec, problem.spec.layout
    if spec.total or spec.penalty:  # the narrower problems below are copies, and of other columns
        return _with_all_columns(problem, settings)
    weights = spec.data.weights
    count = spec.data.X.shape[0] if weights is None else int(np.count_nonzero(weights))
    if not spec.is_smooth:
        if layout.n_params > (NARROW if layout.n_features > count else 2 * NARROW):
            quadratic = layout.n_features > count and spec.init is None and least_squares.applies(problem, settings)
            if quadratic and (solution := least_squares.by_a_short_path(problem, settings.tol)):
                return solution
            return by_working_sets(problem, settings, _with_all_columns)
    elif (
        count < layout.n_features
        and count * layout.n_outputs <= DENSE_LIMIT
        and (layout.n_params > NARROW or spec.l2 is None)
    ):
        spanned = count * layout.n_outputs
        if spanned > 2 * NARROW and spec.has_ridge and (settings.solver, settings.max_steps) == (None, None):
            # Spend about as much on gradients first as the span would cost.
            budget = max(100, spanned**2 // (layout.n_params * (16 if spec.is_quadratic() else 2)))
            if (attempt := _by_lbfgs(problem, replace(settings, max_steps=budget))).outcome.converged:
                return attempt
        return in_row_space(problem, settings, _by_newton)
    return _with_all_columns(problem, settings)


def _by_newton(problem: Problem, settings: Settings) -> Solution:
    return brisk.attempt(problem, settings) or solve_by_newton(problem, settings)


def _with_all_columns(problem: Problem, settings: Settings) -> Solution:
    size, smooth = problem.spec.layout.n_params, problem.spec.is_smooth
    if size <= 3 * NARROW or (size <= DENSE_LIMIT and smooth):
        return _by_newton(problem, settings)
    if problem.properties.flat or settings.solver is not None:
        if size > NEWTON_LIMIT:
            raise InputError(
                f"{'A loss with a kink' if problem.properties.flat else 'Newton()'} needs a Hessian, "
                f"which is limited to {NEWTON_LIMIT:,} parameters, not {size:,}. "
                "Use an l1 that leaves fewer, or a smooth loss and solver=None"
            )
        return solve_by_newton(problem, settings)
    if size > DENSE_LIMIT + problem.spec.layout.n_outputs or settings.max_steps is not None:
        return _by_lbfgs(problem, settings)
    # Each face of the penalty costs Newton a factorisation. Spend about as much on gradients first.
    attempt = _by_lbfgs(problem, replace(settings, max_steps=size // 8))
    if attempt.outcome.converged:
        return attempt
    return solve_by_newton(problem.started(attempt.outcome.params), settings)


def _by_lbfgs(problem: Problem, settings: Settings) -> Solution:
    # It ends without Newton's last, very accurate step, so it aims lower. A ridge makes its certificate a proof.
    strict = replace(settings, tol=settings.tol / (2 if problem.spec.has_ridge else 100))
    return solve_by_gradients(problem, LBFGS(), strict, dense=False)
