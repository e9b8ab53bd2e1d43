"""Which way to solve a problem."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from jaxgd.certificate import DENSE_LIMIT
from jaxgd.descent import Settings
from jaxgd.errors import InputError
from jaxgd.fitting import easy, least_squares
from jaxgd.fitting.first_order import solve_by_gradients
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.problem import Problem, Solution
from jaxgd.fitting.second_order import solve_by_newton
from jaxgd.fitting.wide import by_working_sets, in_row_space
from jaxgd.losses import MEANS, Loss
from jaxgd.solvers.lbfgs import LBFGS
from jaxgd.solvers.newton import Newton
from jaxgd.threads import one_blas_thread

NARROW = 256  # up to this many parameters, a Hessian costs too little to be worth avoiding
NEWTON_LIMIT = 4 * DENSE_LIMIT


def solve_spec(spec: Spec, loss: Loss, standardize: bool, settings: Settings) -> tuple[Spec, Solution]:
    """Also the spec with its penalties as they were applied."""
    standardize &= spec.l1 is not None or spec.l2 is not None
    is_easy = easy.applies(spec, settings)
    if is_easy and loss.convex and loss.smooth and not standardize:  # there is nothing for a survey to find out
        if solution := easy.attempt(spec, _level(spec, loss), settings.tol):
            return spec, solution
        is_easy = False
    problem = Problem.of(spec)
    if standardize:
        problem = problem.with_spec(spec.standardised(problem.deviations()))
    traits = problem.traits
    is_easy &= bool(traits.convex and not (traits.flat or traits.lost))
    solution = easy.attempt(problem.spec, traits.level, settings.tol) if is_easy else None
    return problem.spec, solution or solve(problem, settings)


def _level(spec: Spec, loss: Loss) -> float:
    """From far off, a Newton step overshoots an exponential."""
    _, y, weights, offset = spec.data
    if loss.mean is not MEANS["exp"]:
        return 0.0
    live = slice(None) if weights is None else weights > 0
    with np.errstate(all="ignore"):
        return float(np.log(y[live].mean() / (1 if offset is None else np.exp(offset[live]).mean())))


def solve(problem: Problem, settings: Settings) -> Solution:
    size = problem.spec.layout.size
    factors_dominate = DENSE_LIMIT / 2 < size <= DENSE_LIMIT and not problem.model.goal.penalty
    with nullcontext() if factors_dominate or (problem.rows.small and size < 32) else one_blas_thread:
        return _by_size(problem, settings)


def _by_size(problem: Problem, settings: Settings) -> Solution:
    if settings.solver is not None and not isinstance(settings.solver, Newton):
        return solve_by_gradients(problem, settings.solver, settings)
    spec, layout = problem.spec, problem.spec.layout
    if spec.total:  # the narrower problems below are copies
        return _with_all_columns(problem, settings)
    weights = spec.data.weights
    count = spec.data.X.shape[0] if weights is None else np.count_nonzero(weights)
    if problem.model.goal.penalty:
        if layout.size > (NARROW if layout.width > count else 2 * NARROW):
            quadratic = layout.width > count and spec.init is None and least_squares.applies(problem, settings)
            if quadratic and (solution := least_squares.by_a_short_path(problem, settings.tol)):
                return solution
            return by_working_sets(problem, settings, _with_all_columns)
    elif count < layout.width and count * layout.outputs <= DENSE_LIMIT and (layout.size > NARROW or spec.l2 is None):
        if (
            count * layout.outputs > 2 * NARROW
            and _has_ridge(spec)
            and (settings.solver, settings.max_steps) == (None, None)
        ):
            attempt = _by_lbfgs(problem, replace(settings, max_steps=100))
            if attempt.outcome.converged:
                return attempt
        return in_row_space(problem, settings)
    return _with_all_columns(problem, settings)


def _with_all_columns(problem: Problem, settings: Settings) -> Solution:
    size = problem.spec.layout.size
    needs_newton = problem.traits.flat or settings.solver is not None
    if needs_newton and size > NEWTON_LIMIT:
        raise InputError(
            f"{'A loss with a kink' if problem.traits.flat else 'Newton()'} needs a Hessian, "
            f"which is limited to {NEWTON_LIMIT:,} parameters, not {size:,}. "
            "Use an l1 that leaves fewer, or a smooth loss and solver=None"
        )
    if needs_newton or size <= 3 * NARROW or (size <= DENSE_LIMIT and not problem.model.goal.penalty):
        return solve_by_newton(problem, settings)
    if size > DENSE_LIMIT + problem.spec.layout.outputs or settings.max_steps is not None:
        return _by_lbfgs(problem, settings)
    # Each face of the penalty costs Newton a factorisation. Spend about as much on gradients first.
    attempt = _by_lbfgs(problem, replace(settings, max_steps=size // 8))
    if attempt.outcome.converged:
        return attempt
    return solve_by_newton(replace(problem, spec=replace(problem.spec, init=attempt.outcome.params)), settings)


def _has_ridge(spec: Spec) -> bool:
    return spec.l2 is not None and bool(spec.l2.all())


def _by_lbfgs(problem: Problem, settings: Settings) -> Solution:
    # It ends without Newton's last, very accurate step, so it aims lower. A ridge makes its certificate a proof.
    strict = replace(settings, tol=settings.tol / (2 if _has_ridge(problem.spec) else 100))
    return solve_by_gradients(problem, LBFGS(), strict, dense=False)
