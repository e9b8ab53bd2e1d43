"""The gap at a point that a first-order solver has proposed, from the Hessian or from its products."""

from typing import NamedTuple

import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import probe_vector
from jaxgd._core.backend import Array, Flag, Scalar, absolute, cond, like, namespace, safe_divide, to_host
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.progress import QUIET
from jaxgd._core.protocols import Evaluable, Objective, Query, evaluate
from jaxgd._solvers.base import Diagnostics, SolverState, Task
from jaxgd._solvers.hessian import Iterate, conjugate_gradients
from jaxgd._solvers.loop import run_steps
from jaxgd._solvers.newton import Newton

_RIDGE_COVERAGE = 0.99  # the share of the parameters that a ridge must cover, which leaves out the intercepts
_INTERCEPT_SAFETY = 30  # how far the learnt inverse curvature of those may fall short
_WELL_BEYOND = 1e3  # times the gap allowed: enough to tell the solver how much further to go
# Krylov methods meet the extreme eigenvalues first.
_SADDLE_STEPS = 40
_SADDLE_RESIDUAL = 1e-8
_ESCAPE_LENGTH = 0.01  # of the largest parameter


class CurvatureCheck(NamedTuple):
    """What the curvature shows of a point."""

    value: Scalar
    optimality: Scalar  # the relative gap
    diagnostics: Diagnostics  # at a saddle, its step leads off it

    @property
    def is_saddle(self) -> Flag:
        return self.diagnostics.saw_negative_curvature

    @property
    def is_within_rounding(self) -> Flag:
        return namespace(self.value).less_equal(self.diagnostics.gap, self.diagnostics.rounding)


def newton_at(objective: Evaluable, params: Array, tol: float, refresh: bool) -> SolverState:
    """Return Newton's state after one evaluation. Unless `refresh`, a Hessian that the objective holds will do."""
    start = Newton().init(params)
    if is_traced(params):
        return Newton().step(start, objective.evaluate(Query.first(params), True), Task(objective.traits, tol))
    start = start._replace(query=start.query._replace(refresh=np.bool_(refresh)))
    return to_host(run_steps(Newton(), objective, start, 0, tol, QUIET)[0])


def check_curvature(
    objective: Objective, x: Array, tol: float, is_dense: bool, preconditioner: Scalar
) -> CurvatureCheck:
    """Measure the gap at x. `preconditioner` guesses the inverse Hessian's diagonal, for when it is not dense."""
    with np.errstate(all="ignore"):
        if not is_dense:
            return _by_products(objective, x, tol, to_host(preconditioner))
        state = newton_at(objective, x, tol, refresh=True)
        found = Newton().diagnostics(state)
        gap_alone = safe_divide(found.gap, found.tolerance_scale)
    optimality = namespace(x).where(found.saw_negative_curvature, gap_alone, state.optimality)
    return CurvatureCheck(state.value, optimality, found)


def _by_products(objective: Objective, x: Array, tol: float, preconditioner: Scalar) -> CurvatureCheck:
    """Run conjugate gradients on Newton's system. Each step raises a lower bound on the gap.

    What is left of the gap is r' H^-1 r / 2 for the residual r, which a lower bound on H bounds from above.
    So the run ends only when the gap is shown to be too large, or small enough.
    """
    xp = namespace(x)
    traits = objective.traits
    evaluation = evaluate(objective, x)
    subgradient = traits.penalty.subgradient(x, evaluation.gradient)
    free = traits.penalty.free(x, subgradient)

    def hvp(vector: Array) -> Array:
        return like(x, objective.hvp(x, vector))

    def hvp_of_free(vector: Array) -> Array:
        return xp.where(free, hvp(vector), 0)

    scale = to_host(traits.tolerance_scale(x, evaluation, hvp))
    allowed = xp.maximum(tol * scale, evaluation.rounding)
    inverse_bound, has_ridge = _inverse_hessian_bound(traits.strong_convexity, preconditioner)

    def upper_bound(at: Iterate) -> Scalar:
        return at.decrease + (inverse_bound * at.residual**2).sum() / 2

    def is_enough(at: Iterate) -> Flag:
        is_shown_small = upper_bound(at) <= xp.maximum(tol * scale, 2 * at.decrease)
        return is_shown_small | (at.decrease > xp.where(has_ridge, 1, _WELL_BEYOND) * allowed)

    solve = conjugate_gradients(hvp_of_free, -subgradient, preconditioner, is_enough)
    is_too_large = solve.decrease > allowed
    gap = xp.where(is_too_large | (solve.curvature_sign < 0), solve.decrease, upper_bound(solve))
    diagonal = xp.ones_like(x) / preconditioner
    if traits.may_have_saddles:
        # The gradient may have no part along the way off a saddle; a random vector has.
        probe = xp.where(free, probe_vector(len(x)).astype(x.dtype), 0) / preconditioner**0.5
        initial = (preconditioner * probe**2).sum()
        found = cond(
            (solve.curvature_sign >= 0) & ~is_too_large,
            lambda: conjugate_gradients(
                hvp_of_free,
                probe,
                preconditioner,
                lambda at: at.residual_size <= _SADDLE_RESIDUAL * initial,
                _SADDLE_STEPS,
            ),
            lambda: solve,
        )
        solve = solve._replace(direction=found.direction, curvature_sign=found.curvature_sign)
        diagonal = xp.where(hvp(probe) == 0, 0, diagonal)

    is_saddle = xp.less(solve.curvature_sign, 0)
    escape = solve.direction * (_ESCAPE_LENGTH * xp.maximum(absolute(x).max(), 1) / absolute(solve.direction).max())
    escape = xp.where((escape * subgradient).sum() > 0, -escape, escape)
    step = xp.where(is_saddle, traits.penalty.move(x, escape, -escape) - x, solve.solution)
    diagnostics = Diagnostics(
        gap, scale, evaluation.rounding, step, diagonal, diagonal, diagonal, saw_negative_curvature=is_saddle
    )
    return CurvatureCheck(evaluation.value, safe_divide(gap, scale), diagnostics)


def _inverse_hessian_bound(strong_convexity: Array | None, preconditioner: Scalar) -> tuple[Scalar, Flag]:
    """Return a diagonal matrix that exceeds H^-1, and whether it comes from a ridge and so is a close one."""
    in_general = preconditioner / tolerances.SMALLEST_EIGENVALUE
    if strong_convexity is None:
        return in_general, np.False_
    xp = namespace(strong_convexity, preconditioner)
    has_ridge = (strong_convexity > 0).mean() > _RIDGE_COVERAGE
    by_ridge = xp.where(strong_convexity > 0, 1 / strong_convexity, _INTERCEPT_SAFETY * preconditioner)
    return xp.where(has_ridge, by_ridge, in_general), has_ridge
