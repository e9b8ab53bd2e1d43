"""A path of sparse fits by predictor-corrector continuation, for any smooth loss (Park and Hastie, 2007).

Each fit starts from a parabola through the last three, and takes proximal Newton steps on a copy of the columns that
are in use or near it. One Hessian serves until the steps that it costs would have paid for another. The other columns'
KKT conditions are checked for several strengths in one pass, and the path goes back to the first at which they fail.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.backend import all_finite, put
from jaxgd._core.parallel import one_blas_thread
from jaxgd._core.result import Status
from jaxgd._fitting import cost_model
from jaxgd._fitting.coordinates import linear_model
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.candidates import Candidates, LossPoint
from jaxgd._objectives.linear import LinearModel
from jaxgd._solvers.cholesky import NUMPY_SIZE
from jaxgd._solvers.convergence import explained_or_dispersion, has_risen, is_optimal, relative_gap
from jaxgd._solvers.quadratic_model import Minimum, QuadraticModel
from jaxgd._solvers.run import Run, Settings

_CHECKED_AT_ONCE = 10  # strengths, at most
_CANDIDATES_PER_COLUMN = 1.5  # in use
_SPARE_CANDIDATES = 200
_SPARE_ENTRIES = 24  # of the Hessian, for the columns that are nearest to entering
_MOST_STEPS = 200  # at one strength
_LAG_SAFETY = 4  # how far the gap that an older Hessian predicts may fall short
_USUAL_STEPS = 2  # with a fresh Hessian
_CHEAP_HESSIAN = 0.25  # in steps. Such a one is always fresh, so that the last step doubles the digits
_FITS_EXTRAPOLATED = 3
_METHOD = "proximal Newton continuation"


def applies(problem: Problem, settings: Settings) -> bool:
    """Return whether this is a smooth convex loss of one output, with kinks at zero and nothing else but a ridge."""
    spec = problem.spec
    layout = spec.layout
    penalties = spec.penalties
    is_plain = settings.are_defaults and penalties.has_kinks and penalties.groups is None and penalties.bounds is None
    is_at_hand = spec.rows is None and not spec.is_on_device and cost_model.has_room_for_candidates(spec)
    if not (is_plain and is_at_hand and layout.n_outputs + layout.n_extras == 1):
        return False
    # A penalty that levels off could let any other loss run off to infinity, which only the supervisor can tell.
    if penalties.custom is not None and (penalties.custom.kinks.any() or not spec.loss_is_quadratic()):
        return False
    return bool(problem.properties.is_convex and not problem.properties.is_piecewise_linear)


class _Fit(NamedTuple):
    """The fit at one strength. Its vectors have an entry for every flat parameter."""

    strength: float
    x: np.ndarray
    records: np.ndarray
    status: Status
    l1: np.ndarray
    seen: np.ndarray  # the last point that was evaluated, a short step from x
    slopes: np.ndarray  # of the rows there
    gradient: np.ndarray  # of the loss there; until `_completed`, only in the candidates


class _Point(NamedTuple):
    """The whole objective, in the candidates."""

    x: np.ndarray
    value: float
    gradient: np.ndarray  # of its smooth part
    own_curvature: np.ndarray  # the diagonal that the penalties add to the Hessian


class Continuation:
    """It keeps its copy of the columns and its Hessian from one strength to the next."""

    def __init__(self, problem: Problem, spec_at: Callable[[float], Spec], tol: float) -> None:
        self._problem = problem
        self._layout = problem.spec.layout
        self._spec_at = spec_at
        self._tol = tol
        self._candidates = Candidates(problem.model, problem.spec.data)
        self._is_quadratic = problem.spec.loss_is_quadratic()
        self._hessian_point: np.ndarray | None = None
        self._extra_steps = 0  # since the Hessian was computed
        self._model: QuadraticModel | None = None

    def follow(self, grid: np.ndarray, init: np.ndarray | None) -> Iterator[Solution]:
        """Yield the fit at each strength for as long as they come readily, from the user's parameters `init`."""
        path = [self._start(grid[0], init)]  # the last few good fits
        furthest = path[0]  # good or not, it shows best which columns are about to enter
        must_keep = furthest.x != 0
        n_at_once = _CHECKED_AT_ONCE
        while len(grid):
            with one_blas_thread(with_scipy=self._layout.n_params > NUMPY_SIZE):
                has_room = self._choose(must_keep, np.abs(furthest.gradient) / furthest.l1)
                fits = self._completed(list(self._next_fits(path, grid[:n_at_once]))) if has_room else []
            if not fits:
                return

            # The fits are good up to the first at which some other column violates its KKT condition.
            is_candidate = np.isin(np.arange(self._layout.n_params), self._candidates.places)
            violations = np.array([~is_candidate & ~(np.abs(fit.gradient) <= fit.l1) for fit in fits])
            n_good = int(np.append(violations.any(1), True).argmax())
            for fit in fits[:n_good]:
                run = Run(self._problem.to_user(fit.x), float(fit.records[-1, 0]), fit.status, fit.records, _METHOD)
                yield Solution(run)
            path = (path + fits[:n_good])[-_FITS_EXTRAPOLATED:]
            grid = grid[n_good:]

            n_at_once = min(n_good + 1, _CHECKED_AT_ONCE)
            furthest = fits[-1]
            in_use = [point != 0 for fit in (*path, furthest) for point in (fit.x, fit.seen)]
            must_keep = np.any([*violations, *in_use], axis=0)
            if not n_good:  # then the candidates only grow, so that this ends
                must_keep |= is_candidate

    def _start(self, strength: float, init: np.ndarray | None) -> _Fit:
        """Return the point to begin from, as a fit at a strength that nothing is extrapolated from."""
        x = self._problem.started(init).start()
        self._candidates.choose(np.flatnonzero(x[self._layout.coef]))
        loss = self._candidates.evaluate(x[self._candidates.places])
        l1 = self._l1(self._spec_at(strength))
        unsolved = _Fit(np.nan, x, np.zeros(0), Status.RUNNING, l1, x, loss.slopes, self._in_full(loss.gradient))
        return self._completed([unsolved])[0]

    def _in_full(self, of_candidates: np.ndarray) -> np.ndarray:
        flat = np.zeros(self._layout.n_params)
        flat[self._candidates.places] = of_candidates
        return flat

    def _l1(self, spec: Spec) -> np.ndarray:
        strength = spec.penalties.kink_strength(self._layout.n_features) * self._problem.scaling.inv_scale
        return np.asarray(self._layout.per_column(strength))

    def _completed(self, fits: list[_Fit]) -> list[_Fit]:
        """Return the fits with the gradients of the other columns too."""
        if not fits or len(self._candidates.places) == self._layout.n_params:
            return fits
        gradients = np.array([fit.gradient for fit in fits])
        gradients[:, self._layout.coef] = self._candidates.gradients(np.array([fit.slopes for fit in fits]))
        return [fit._replace(gradient=gradient) for fit, gradient in zip(fits, gradients, strict=True)]

    def _choose(self, is_kept: np.ndarray, nearness: np.ndarray) -> bool:
        """Make these parameters the candidates, with those nearest to entering. Return whether there is room."""
        if len(self._candidates.places) == self._layout.n_params:
            return True
        count = int(_CANDIDATES_PER_COLUMN * is_kept.sum()) + _SPARE_CANDIDATES
        if min(count, self._layout.n_features) > cost_model.MOST_CANDIDATES:
            return False
        order = np.argsort(-np.where(is_kept, np.inf, nearness)[self._layout.coef], kind="stable")
        self._candidates.choose(np.sort(order[:count]))
        self._hessian_point = None
        return True

    def _next_fits(self, path: list[_Fit], strengths: np.ndarray) -> Iterator[_Fit]:
        """Yield the fits on the candidates."""
        for strength in strengths:
            if (fit := self._fit(strength, path)) is None:
                return
            path = [*path, fit]
            yield fit

    def _fit(self, strength: float, path: list[_Fit]) -> _Fit | None:
        """Return the minimum on the candidates, by proximal Newton steps with halving; None if it is slow to come."""
        spec = self._spec_at(strength)
        model = self._problem.model
        if spec.penalties.custom is not None:
            model = linear_model(spec, self._problem.scaling, self._problem.properties)
        flat_l1 = self._l1(spec)
        l1 = flat_l1[self._candidates.places]
        x = self._predicted(model, l1, path, strength)
        last: tuple[_Point, Minimum] | None = None
        records = list[tuple[float, float]]()
        for _ in range(_MOST_STEPS):
            loss = self._candidates.evaluate(x)
            point = self._point(model, l1, x, loss.value, loss.gradient)
            if len(records) >= _USUAL_STEPS:
                self._extra_steps += 1
            if last and has_risen(point.value, last[0].value, loss.dispersion):
                x = (x + last[0].x) / 2
                continue
            if not all_finite(point.value, point.gradient, point.own_curvature):
                return None
            found = self._corrected(point, loss, l1, last[1] if last else None)
            records.append((point.value, self._optimality(x, found, loss.dispersion)))
            if is_optimal(records[-1][1], Status.RUNNING, self._tol):
                records[-1] = (point.value - found.gap, records[-1][1])
                status = Status.CONVERGED if spec.penalties.is_convex else Status.LOCAL_MINIMUM
                target, seen, gradient = map(self._in_full, (found.target, x, loss.gradient))
                return _Fit(strength, target, np.array(records), status, flat_l1, seen, loss.slopes, gradient)
            last = (point, found)
            x = found.target
        return None

    def _predicted(self, model: LinearModel, l1: np.ndarray, path: list[_Fit], strength: float) -> np.ndarray:
        """Extrapolate the last fits and their gradients, and step from there as if that point had been evaluated.

        The step brings in the columns that enter and drops those that leave, which no polynomial could.
        """
        places = self._candidates.places
        if model.custom is not None:  # such a path may jump, and a curve through the jump leads astray
            return path[-1].x[places]
        weights = _extrapolation_weights(np.array([fit.strength for fit in path[-_FITS_EXTRAPOLATED:]]), strength)
        recent = path[-len(weights) :]
        x = weights @ [fit.seen[places] for fit in recent]
        gradient = weights @ [fit.gradient[places] for fit in recent]
        if self._hessian_point is None:
            self._refresh(x, self._candidates.evaluate(path[-1].x[places]))
        on_last_face = np.where(x * path[-1].x[places] > 0, x, 0)
        return self._step(self._point(model, l1, x, np.nan, gradient), l1, on_last_face).target

    def _point(self, model: LinearModel, l1: np.ndarray, x: np.ndarray, loss: float, gradient: np.ndarray) -> _Point:
        """Add the penalties to the loss and its gradient."""
        places = self._candidates.places
        flat = self._in_full(x)
        penalty, penalty_gradient = model.smooth_penalty(flat)
        own_curvature = np.asarray(model.separable_penalty_curvature(flat))[places]
        own_curvature = np.where(x == 0, np.maximum(own_curvature, 0), own_curvature)  # on a kink, take the tangent
        value = loss + float(penalty) + float(l1 @ np.abs(x))
        return _Point(x, value, gradient + np.asarray(penalty_gradient)[places], own_curvature)

    def _corrected(self, point: _Point, loss: LossPoint, l1: np.ndarray, last: Minimum | None) -> Minimum:
        """Return the step by the Hessian at hand, or by a new one if that is the quicker way to the end."""
        if self._hessian_point is not None and not self._is_stale(point.x):
            found = self._step(point, l1)
            if self._is_quadratic or last is None or found.gap < tolerances.FAST_RATE * last.gap:
                return found
        self._refresh(point.x, loss)
        return self._step(point, l1)

    def _is_stale(self, x: np.ndarray) -> bool:
        """Return whether the curvature may have changed much, or the steps lost would have paid for a new Hessian."""
        assert self._hessian_point is not None
        reach = tolerances.HESSIAN_RANGE * self._problem.properties.residual_scale / 2
        cost = cost_model.candidates_hessian_cost(len(self._candidates.covered), len(x), self._candidates.n_rows)
        is_worth_it = cost < _CHEAP_HESSIAN or self._extra_steps > cost
        return not self._is_quadratic and bool(is_worth_it or abs(x - self._hessian_point).max() > reach)

    def _refresh(self, x: np.ndarray, loss: LossPoint) -> None:
        self._candidates.refresh(loss.curvatures)
        self._hessian_point = x
        self._extra_steps = 0
        self._model = None

    def _step(self, point: _Point, l1: np.ndarray, start: np.ndarray | None = None) -> Minimum:
        """Return the minimum of the quadratic model about a point. The search is from there, or else from `start`."""
        candidates = self._candidates
        nearness = np.where((point.x != 0) | (l1 == 0), np.inf, np.abs(point.gradient) / l1)
        nearness[candidates.covered] = -1
        n_needed = np.count_nonzero(nearness > 1)
        if n_needed or not len(candidates.covered):
            n_new = min(n_needed + _SPARE_ENTRIES, len(nearness) - len(candidates.covered))
            candidates.cover(np.sort(np.argsort(-nearness)[:n_new]))
            self._model = None
        covered = candidates.covered
        if self._model is None or not np.array_equal(self._model.added, point.own_curvature[covered]):
            self._model = QuadraticModel(candidates.hessian, point.own_curvature[covered])
        x = point.x[covered]
        gradient = point.gradient[covered]
        if start is not None:
            gradient += self._model.times(start[covered] - x)
            x = start[covered]
        found = self._model.minimum(x, gradient, l1[covered])
        return found._replace(target=np.asarray(put(point.x, covered, found.target)))

    def _optimality(self, x: np.ndarray, found: Minimum, dispersion: float) -> float:
        """Return a bound on the gap, relative to what the columns explain or else to the dispersion."""
        covered = self._candidates.covered
        hessian = self._candidates.hessian
        step = (found.target - x)[covered]
        if not found.is_exact or np.abs(step).max() > tolerances.SETTLED_STEP * self._problem.properties.residual_scale:
            return np.inf
        is_coef = self._candidates.places[covered] >= self._layout.coef.start
        scale = explained_or_dispersion(hessian, found.target[covered], is_coef, ~is_coef, dispersion)
        return float(relative_gap(_LAG_SAFETY * found.gap, step, hessian.diagonal(), scale))


def _extrapolation_weights(known: np.ndarray, wanted: float) -> np.ndarray:
    """Return Lagrange's weights in log strength for the last of `known`: as many as keep them from magnifying noise."""
    nodes = np.log(known / wanted)
    for count in range(len(nodes), 1, -1):
        weights = np.linalg.solve(np.vander(nodes[-count:], increasing=True).T, np.eye(count)[0])
        if np.abs(weights).sum() <= 2**count:  # an even grid gives 1 less
            return weights
    return np.ones(1)
