"""A path of sparse fits by predictor-corrector continuation, for any smooth loss (Park and Hastie, 2007).

Each fit starts on the line through the last two, and takes proximal Newton steps on a copy of the columns that are in
use or near it. One Hessian serves until the steps that it costs would have paid for another. The other columns' KKT
conditions are checked for several strengths in one pass, and the path goes back to the first at which they fail.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import epsilon
from jaxgd._core.backend import all_finite, plus_diagonal
from jaxgd._core.nonsmooth import L1, Nonsmooth
from jaxgd._core.parallel import one_blas_thread
from jaxgd._core.result import Status
from jaxgd._fitting import cost_model
from jaxgd._fitting.coordinates import linear_model
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.candidates import Candidates, LossPoint
from jaxgd._objectives.linear import LinearModel
from jaxgd._solvers.active_set import Faces, solve_by_active_sets, solve_by_full_steps
from jaxgd._solvers.cholesky import NUMPY_SIZE, rounding_floor
from jaxgd._solvers.convergence import is_optimal, relative_gap
from jaxgd._solvers.run import Run, Settings

_CHECKED_AT_ONCE = 6  # strengths
_CANDIDATES_PER_COLUMN = 1.5  # in use
_SPARE_CANDIDATES = 200
_SPARE_ENTRIES = 24  # of the Hessian, for the columns that are nearest to entering
_MOST_STEPS = 200  # at one strength
_LAG_SAFETY = 4  # how far the gap that an older Hessian predicts may fall short
_USUAL_STEPS = 2  # with a fresh Hessian
_VALUE_ROUNDING = 1e-13
_CONCAVITY_SHARES = (1, 0.95, 0.85, 0.65, 0.35, 0)  # that are tried, until the model is convex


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


def predicted(recent: list[np.ndarray], strengths: np.ndarray, spec: Spec) -> np.ndarray:
    """Return a start for `spec`, whose strength is the last. `recent` are the fits at the one or two before it.

    It is on the line through them, but not through zero or further than they are apart.
    """
    if len(recent) == 1 or not spec.penalties.is_convex:  # such a path may jump, and a line through that leads astray
        return recent[-1]
    before, last, following = strengths[-3:]
    guess = recent[1] + (recent[1] - recent[0]) * min(1, (last - following) / (before - last))
    return np.where(guess * recent[1] > 0, guess, 0)


class _Fit(NamedTuple):
    x: np.ndarray  # all the flat parameters
    records: np.ndarray
    slopes: np.ndarray  # of the rows, just before the last step
    l1: np.ndarray  # the strength of each flat parameter's kink
    status: Status


class _Point(NamedTuple):
    """The whole objective, in the candidates."""

    x: np.ndarray
    loss: LossPoint
    value: float
    gradient: np.ndarray  # of its smooth part
    own_curvature: np.ndarray  # the diagonal that the penalties add to the Hessian


class _QuadraticModel:
    """The loss's Hessian plus a diagonal, which may make it indefinite. It keeps the factor of its last face."""

    def __init__(self, hessian: np.ndarray, added: np.ndarray) -> None:
        self.added = added
        diagonal = hessian.diagonal() + np.maximum(added, 0)
        self._inv_scale = np.where(diagonal > 0, diagonal, 1) ** -0.5
        self._scaled = hessian * self._inv_scale * self._inv_scale[:, None]
        self._faces = dict.fromkeys(_CONCAVITY_SHARES if (added < 0).any() else (1,))

    def minimum(self, x: np.ndarray, gradient: np.ndarray, l1: np.ndarray) -> tuple[np.ndarray, float, bool]:
        penalty = Nonsmooth((L1(l1),))
        for share in self._faces:
            if self._faces[share] is None:
                added = np.where(self.added < 0, share, 1) * self.added * self._inv_scale**2 + rounding_floor(x)
                self._faces[share] = Faces(plus_diagonal(self._scaled, added))
            faces = self._faces[share]
            if found := solve_by_full_steps(x, gradient, faces, self._inv_scale, penalty):
                break
        else:
            found = solve_by_active_sets(x, gradient, faces.matrix, self._inv_scale, penalty, 0.0)[:2]
        return found[0], float(found[1]), share == 1


class Continuation:
    """It keeps its copy of the columns and its Hessian from one strength to the next."""

    def __init__(self, problem: Problem, spec_at: Callable[[float], Spec], tol: float) -> None:
        self._problem = problem
        self._spec_at = spec_at
        self._tol = tol
        self._candidates = Candidates(problem.model, problem.spec.data)
        self._is_quadratic = problem.spec.loss_is_quadratic()
        self._hessian_point: np.ndarray | None = None
        self._extra_steps = 0  # since the Hessian was computed
        self._model: _QuadraticModel | None = None

    def follow(self, grid: np.ndarray, init: np.ndarray | None) -> Iterator[Solution]:
        """Yield the fit at each strength for as long as they come readily, from the user's parameters `init`."""
        coef = self._problem.spec.layout.coef
        start = self._problem.started(init).start()
        path = list[np.ndarray]()
        is_kept = start[coef] != 0
        self._candidates.choose(np.flatnonzero(is_kept))
        nearness = self._nearness([self._unsolved(start, grid[0])])[0]
        while len(path) < len(grid):
            with one_blas_thread(with_scipy=len(start) > NUMPY_SIZE):
                fits = list(self._next_fits(grid, path, start)) if self._choose(is_kept, nearness) else []
                if not fits:
                    return
                each_nearness = self._nearness(fits)
            is_outside = ~np.isin(np.arange(coef.start, coef.stop), self._candidates.places)
            violations = ~(each_nearness <= 1) & is_outside
            n_good = int(np.append(violations.any(1), True).argmax())
            path += [fit.x for fit in fits[:n_good]]
            yield from map(self._solution, fits[:n_good])
            nearness = each_nearness[-1]
            is_kept = violations.any(0) | (fits[-1].x[coef] != 0) | (fits[n_good - 1].x[coef] != 0)
            if not n_good:  # then the candidates only grow, so that this ends
                is_kept |= ~is_outside

    def _choose(self, is_kept: np.ndarray, nearness: np.ndarray) -> bool:
        """Make these columns the candidates, with those nearest to entering. Return whether there is room."""
        layout = self._problem.spec.layout
        count = int(_CANDIDATES_PER_COLUMN * is_kept.sum()) + _SPARE_CANDIDATES
        if len(self._candidates.places) == layout.n_params:
            return True
        if count > cost_model.MOST_CANDIDATES:
            return False
        chosen = np.argsort(-np.where(is_kept, np.inf, nearness), kind="stable")[:count]
        self._candidates.choose(np.sort(chosen))
        self._hessian_point = None
        return True

    def _unsolved(self, x: np.ndarray, strength: float) -> _Fit:
        slopes = self._candidates.evaluate(x[self._candidates.places]).slopes
        return _Fit(x, np.zeros(0), slopes, self._l1(self._spec_at(strength)), Status.RUNNING)

    def _l1(self, spec: Spec) -> np.ndarray:
        strength = spec.penalties.kink_strength(spec.layout.n_features) * self._problem.scaling.inv_scale
        return np.asarray(spec.layout.per_column(strength))

    def _nearness(self, fits: list[_Fit]) -> np.ndarray:
        """Return each column's gradient over its strength, at each fit."""
        layout = self._problem.spec.layout
        if len(self._candidates.places) == layout.n_params:
            return np.zeros((len(fits), layout.n_features))
        gradients = self._candidates.gradients(np.array([fit.slopes for fit in fits]))
        return np.abs(gradients) / np.array([fit.l1[layout.coef] for fit in fits])

    def _next_fits(self, grid: np.ndarray, path: list[np.ndarray], start: np.ndarray) -> Iterator[_Fit]:
        """Yield the next few fits on the candidates."""
        recent = path[-2:]
        for index in range(len(path), min(len(path) + _CHECKED_AT_ONCE, len(grid))):
            spec = self._spec_at(grid[index])
            guess = predicted(recent, grid[: index + 1], spec) if recent else start
            if (fit := self._corrected(spec, guess)) is None:
                return
            recent = [*recent[-1:], fit.x]
            yield fit

    def _corrected(self, spec: Spec, start: np.ndarray) -> _Fit | None:
        """Return the minimum on the candidates, by proximal Newton steps with halving; None if it is slow to come."""
        places = self._candidates.places
        model = self._problem.model
        if spec.penalties.custom is not None:
            model = linear_model(spec, self._problem.scaling, self._problem.properties)
        whole_l1 = self._l1(spec)
        l1 = whole_l1[places]
        x = start[places]
        last: _Point | None = None
        records: list[tuple[float, float]] = []
        last_gap = np.inf
        for _ in range(_MOST_STEPS):
            point = self._point(model, x, l1)
            if not all_finite(point.gradient) and last is None:
                return None
            if last and not point.value < last.value + _VALUE_ROUNDING * (abs(last.value) + last.loss.dispersion):
                x = (x + last.x) / 2
                self._extra_steps += 1
                continue
            self._extra_steps += len(records) >= _USUAL_STEPS
            target, gap, is_exact = self._step(point, l1)
            if last is not None and not gap < tolerances.FAST_RATE * last_gap and not self._is_quadratic:
                self._hessian_point = None
                target, gap, is_exact = self._step(point, l1)
            optimality = self._optimality(point, target, gap)
            if np.isnan(optimality):
                return None
            records.append((point.value, optimality))
            if is_exact and is_optimal(optimality, Status.RUNNING, self._tol):
                whole = np.zeros(len(start))
                whole[places] = target
                records[-1] = (point.value - gap, optimality)
                status = Status.CONVERGED if spec.penalties.is_convex else Status.LOCAL_MINIMUM
                return _Fit(whole, np.array(records), point.loss.slopes, whole_l1, status)
            last, last_gap, x = point, gap, target
        return None

    def _point(self, model: LinearModel, x: np.ndarray, l1: np.ndarray) -> _Point:
        places = self._candidates.places
        loss = self._candidates.evaluate(x)
        whole = np.zeros(model.layout.n_params)
        whole[places] = x
        penalty, penalty_gradient = model.smooth_penalty(whole)
        own_curvature = np.asarray(model.separable_penalty_curvature(whole))[places]
        own_curvature = np.where(x == 0, np.maximum(own_curvature, 0), own_curvature)  # on a kink, take the tangent
        value = loss.value + float(penalty) + float(l1 @ np.abs(x))
        return _Point(x, loss, value, loss.gradient + np.asarray(penalty_gradient)[places], own_curvature)

    def _is_stale(self, point: _Point) -> bool:
        if self._hessian_point is None:
            return True
        has_moved = np.abs(point.x - self._hessian_point).max() > self._problem.properties.residual_scale / 2
        cost = cost_model.candidates_hessian_cost(len(self._candidates.covered), len(point.x), self._candidates.n_rows)
        return not self._is_quadratic and bool(has_moved or self._extra_steps > cost)

    def _step(self, point: _Point, l1: np.ndarray) -> tuple[np.ndarray, float, bool]:
        """Return the minimum of the quadratic model, how much lower that is, and whether its concavity was whole."""
        candidates = self._candidates
        if self._is_stale(point):
            candidates.refresh(point.loss.curvatures)
            self._hessian_point = point.x
            self._extra_steps = 0
            self._model = None
        nearness = np.where((point.x != 0) | (l1 == 0), np.inf, np.abs(point.gradient) / l1)
        nearness[candidates.covered] = -1
        if n_needed := np.count_nonzero(nearness > 1):
            n_new = min(n_needed + _SPARE_ENTRIES, len(nearness) - len(candidates.covered))
            candidates.cover(np.sort(np.argsort(-nearness)[:n_new]))
            self._model = None
        covered = candidates.covered
        if self._model is None or not np.array_equal(self._model.added, point.own_curvature[covered]):
            self._model = _QuadraticModel(candidates.hessian, point.own_curvature[covered])
        target = point.x.copy()
        target[covered], gap, is_exact = self._model.minimum(point.x[covered], point.gradient[covered], l1[covered])
        return target, gap, is_exact

    def _optimality(self, point: _Point, target: np.ndarray, gap: float) -> float:
        """Return a bound on the gap, relative to what the columns explain or else to the dispersion."""
        covered = self._candidates.covered
        hessian = self._candidates.hessian
        is_coef = self._problem.spec.layout.is_coef[self._candidates.places[covered]]
        effects = target[covered] * is_coef
        product = hessian @ effects
        explained = (effects @ product - (product**2 / hessian.diagonal())[~is_coef].sum()) / 2
        dispersion = point.loss.dispersion
        scale = min(dispersion, max(explained, epsilon(hessian) ** 0.5 * dispersion))
        step = (target - point.x)[covered]
        if np.abs(step).max(initial=0) > tolerances.SETTLED_STEP * self._problem.properties.residual_scale:
            return np.inf
        return float(relative_gap(_LAG_SAFETY * gap, step, hessian.diagonal(), scale))

    def _solution(self, fit: _Fit) -> Solution:
        params = self._problem.to_user(fit.x)
        return Solution(Run(params, float(fit.records[-1, 0]), fit.status, fit.records, "proximal Newton continuation"))
