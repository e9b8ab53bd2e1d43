"""The usual small fit: Newton's method with step halving, on a convex loss.

    x -= H^-1 g, or with a nonsmooth penalty, the minimum of the quadratic model plus that penalty

On small data, the general solver spends its time on being ready for anything. This proposes a point only
after fast convergence, and any doubt in the verdict on it leaves the fit to that solver.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.backend import Array, absolute, all_finite, plus_diagonal
from jaxgd._core.nonsmooth import Nonsmooth
from jaxgd._core.result import Status
from jaxgd._fitting import cost_model
from jaxgd._fitting.coordinates import first_point, linear_model, to_user
from jaxgd._fitting.pilot import LossProperties, declared_properties, median_centring
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.separation import LinearExaminer
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.verdict import Candidate, judge
from jaxgd._objectives.pointwise import Terms
from jaxgd._objectives.small_dense import SmallDenseObjective
from jaxgd._solvers.active_set import Faces, solve_by_active_sets, solve_by_full_steps
from jaxgd._solvers.base import Diagnostics
from jaxgd._solvers.cholesky import cholesky, linear_solver, rounding_floor
from jaxgd._solvers.convergence import explained_or_dispersion, has_risen, is_optimal
from jaxgd._solvers.loop import RECORDED_PARAMS
from jaxgd._solvers.run import Run, Settings

_MOST_HESSIANS = 14  # or halvings; twice what a usual fit takes
_MOST_STEPS = 3 * _MOST_HESSIANS
_DRIFT = 4  # how many times its own curvature a row may have in a Hessian that is used again
_QUADRATIC_RATE = 0.01  # of one gap to the last, which shows that exact Hessians are converging quadratically
_SQUARING_MARGIN = 1e3  # a step with an exact Hessian leaves at most this many times the square of the relative gap
_KEPT_DIGITS = 1e-3  # of the value, which one step on a quadratic must leave for the subtraction to be accurate


@dataclass(frozen=True)
class _Hessian:
    """A Hessian, and the rows' curvatures that it was taken with."""

    matrix: Array
    row_curvatures: Array
    peak: Array  # of its diagonal, over this fit

    @cached_property
    def _inv_scale(self) -> Array:
        return 1 / self.peak**0.5

    @cached_property
    def _scaled(self) -> Array:
        return self.matrix * self._inv_scale * self._inv_scale[:, None]

    @cached_property
    def _solve(self) -> Callable[[Array], Array]:
        return linear_solver(self._scaled)

    def step(self, x: Array, gradient: Array, penalty: Nonsmooth) -> tuple[Array, float]:
        """Return the minimum of the quadratic model, and how much lower that is."""
        if not penalty:
            step = self._inv_scale * self._solve(self._inv_scale * gradient)
            return x - step, float(gradient @ step) / 2
        matrix = plus_diagonal(self._scaled, rounding_floor(x))
        found = solve_by_full_steps(x, gradient, Faces(matrix), self._inv_scale, penalty)
        target, gap = found or solve_by_active_sets(x, gradient, matrix, self._inv_scale, penalty, 0.0)[:2]
        return target, float(gap)

    def still_serves(self, terms: Terms) -> bool:
        """Return whether the gap that it predicts is at least 1 / _DRIFT of the true one."""
        return bool((abs(self.row_curvatures) <= _DRIFT * abs(terms.curvature)).all())

    def is_well_conditioned(self, free: Array | None = None) -> bool:
        """Return whether each direction among the `free` parameters has clear curvature."""
        return all_finite(cholesky(self._scaled, -tolerances.SUSPECT_PIVOT, free).lower[-1:, -1:])

    def pivots(self, point: "_Point", penalty: Nonsmooth, watched: Array, allowed: float) -> Array:
        """Return the peaks if the model has a clear minimum within `allowed` of the point's target; else zeros."""
        free = None
        if penalty:
            gradient = point.gradient + self.matrix @ (point.target - point.x)
            subgradient = penalty.subgradient(point.target, gradient) * self._inv_scale
            if not subgradient @ subgradient <= allowed * tolerances.SUSPECT_PIVOT:
                return 0 * self.peak
            is_unopposed = watched & (tolerances.SUSPECT_PIVOT * (gradient * self._inv_scale) ** 2 <= allowed)
            free = penalty.free(point.target, subgradient) | is_unopposed
        return self.peak if self.is_well_conditioned(free) else 0 * self.peak


class _Point(NamedTuple):
    """An iterate, with the step from it."""

    x: Array
    value: float
    gradient: Array
    terms: Terms
    hessian: _Hessian
    is_lagged: bool  # the Hessian is from an earlier iterate, and is not constant
    target: Array
    gap: float
    dispersion: float


def by_damped_newton(problem: Problem, settings: Settings) -> Solution | None:
    """Solve on a copy of the data, or decline."""
    spec = problem.spec
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        properties = declared_properties(spec) or problem.properties
        if properties.is_piecewise_linear or properties.redescends or not properties.is_convex:
            return None
        # Only a penalty on sums over outputs needs the columns to be scaled.
        model = (
            problem.model if properties.is_shift_invariant else linear_model(spec, median_centring(spec), properties)
        )
        descent = _Descent(spec, SmallDenseObjective(model, spec.data), settings.tol)
        if path := descent.run(first_point(spec, model, properties.intercept)):
            return descent.solution(path, properties)
    return None


@dataclass(frozen=True)
class _Descent:
    spec: Spec
    objective: SmallDenseObjective
    tol: float

    @cached_property
    def _is_quadratic(self) -> bool:
        return self.spec.is_quadratic()

    @property
    def _penalty(self) -> Nonsmooth:
        return self.objective.model.traits.penalty

    @property
    def _products(self) -> int:
        return self.spec.n_samples * self.spec.layout.n_params**2

    def run(self, x: Array) -> list[_Point]:
        """Return the iterates up to one whose gap is small; none if convergence is not fast."""
        path = list[_Point]()
        spent = 0
        while spent < _MOST_HESSIANS and len(path) < _MOST_STEPS:
            terms, value, gradient = self.objective.evaluate(x)
            last = path[-1] if path else None
            if last is not None and has_risen(value, last.value, last.dispersion):
                x = self._penalty.project_on_domain((x + last.x) / 2)
                spent += 1
                path.append(last)
                continue
            point = self._point(x, value, gradient, terms, last)
            if not self._is_promising(point, last):
                return []
            spent += last is None or point.hessian is not last.hessian
            path.append(point)
            if self._is_solved_at_once(point, last):
                return [
                    point,
                    point._replace(x=point.target, value=value - point.gap, gradient=self._after(point), gap=0.0),
                ]
            if last is not None and is_optimal(self._optimality(point, last), Status.RUNNING, self.tol):
                return path
            x = point.target
        return []

    def _point(self, x: Array, value: float, gradient: Array, terms: Terms, last: _Point | None) -> _Point:
        """Take a step with the last Hessian if that is the quicker way to the end, and else with a new one."""
        dispersion = self.objective.dispersion(terms)
        if last is not None and (self._is_quadratic or self._products > cost_model.EXPENSIVE_HESSIAN):
            target, gap = last.hessian.step(x, gradient, self._penalty)
            point = _Point(x, value, gradient, terms, last.hessian, not self._is_quadratic, target, gap, dispersion)
            if self._is_quadratic or self._lag_pays(point, last):
                return point
        matrix = self.objective.hessian(x, terms)
        peak = absolute(matrix.diagonal()) if last is None else np.maximum(matrix.diagonal(), last.hessian.peak)
        hessian = _Hessian(matrix, terms.curvature, peak)
        return _Point(x, value, gradient, terms, hessian, False, *hessian.step(x, gradient, self._penalty), dispersion)

    def _lag_pays(self, point: _Point, last: _Point) -> bool:
        step_cost = (
            cost_model.EXPENSIVE_HESSIAN + cost_model.PRODUCTS_PER_CELL * self._products / self.spec.layout.n_params
        )
        steps_left = np.log(_DRIFT * np.float64(point.gap) / (self.tol * point.dispersion)) / np.log(
            np.divide(last.gap, point.gap)
        )
        if not point.gap < tolerances.FAST_RATE * last.gap:
            return False
        if steps_left <= 0:
            return point.hessian.still_serves(point.terms)
        return bool(steps_left < 1 + self._products / step_cost)

    def _is_promising(self, point: _Point, last: _Point | None) -> bool:
        is_first_of_several = last is None and not self._penalty and not self._is_quadratic
        if (
            is_first_of_several
            and self._products > cost_model.EXPENSIVE_HESSIAN
            and not point.hessian.is_well_conditioned()
        ):
            return False  # before more is wasted
        return bool(0 <= point.gap < np.inf and np.isfinite(point.value))

    def _is_solved_at_once(self, point: _Point, last: _Point | None) -> bool:
        return self._is_quadratic and last is None and point.gap < (1 - _KEPT_DIGITS) * point.value

    def _after(self, point: _Point) -> Array:
        """Return the gradient at the point's target, by the quadratic model."""
        return point.gradient + point.hessian.matrix @ (point.target - point.x)

    def _tolerance_scale(self, point: _Point) -> float:
        coef = self.spec.layout.coef
        return explained_or_dispersion(point.hessian.matrix, point.target, coef, slice(coef.start), point.dispersion)

    def _optimality(self, point: _Point, last: _Point) -> float:
        """Return a bound on the relative gap at the point's target, which is reached unseen."""
        bound = _DRIFT * point.gap if point.is_lagged else point.gap
        is_fast = point.gap <= (tolerances.FAST_RATE if point.is_lagged else _QUADRATIC_RATE) * last.gap
        if not (is_fast and bound <= self.tol * point.dispersion):
            return np.inf
        if not point.is_lagged:
            bound = min(bound, _SQUARING_MARGIN * point.gap**2 / point.dispersion)
        return np.divide(bound, self._tolerance_scale(point))

    def solution(self, path: list[_Point], properties: LossProperties) -> Solution | None:
        """Return the end of the path as the solution, if the verdict on it is clean."""
        model = self.objective.model
        end = path[-1]
        scale = self._tolerance_scale(end)
        watched = self.spec.parameters_without_kinks()
        pivots = end.hessian.pivots(end, self._penalty, watched, self.tol * scale)
        found = Diagnostics(
            end.gap, scale, 0.0, end.target - end.x, end.hessian.matrix.diagonal(), end.hessian.peak, pivots
        )
        properties = properties._replace(curvature=self.objective.mean_curvature(end.terms))
        examiner = LinearExaminer(
            model,
            properties,
            watched | ~pivots.any(),
            self.objective.column_sizes(),
            is_warm_start=self.spec.init is not None,
        )
        value = end.value - end.gap
        verdict = judge(Candidate(end.target, value, Status.CONVERGED, found), examiner)
        if not (verdict.is_clean and scale > 0):
            return None
        params = to_user(model, np.array([*(point.x for point in path[:-1]), end.target]))
        records = np.array([(point.value, point.gap / scale) for point in path])
        records[-1, 0] = value
        if len(end.x) <= RECORDED_PARAMS:
            records = np.hstack([records, params])
        return Solution(Run(params[-1].copy(), value, Status(int(verdict.status)), records, "damped Newton"))
