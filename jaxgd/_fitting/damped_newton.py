"""The usual small fit: whole Newton steps on a convex loss, with nothing else to handle.

On small data, the general solver spends its time on being ready for anything. This answers only after
fast convergence to a well-conditioned minimum, and leaves every other case to that one.
"""

from contextlib import suppress

import numpy as np

from jaxgd._core.backend import plus_diagonal
from jaxgd._core.nonsmooth import Penalty
from jaxgd._core.result import Status
from jaxgd._design.storage import is_sparse
from jaxgd._fitting.coordinates import first_point, leave, linear_model
from jaxgd._fitting.pilot import declared_properties, median_centring
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.second_order import COLLAPSED, FADED
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.pointwise import Terms
from jaxgd._objectives.small_dense import SmallDenseObjective
from jaxgd._solvers.active_set import by_whole_steps, minimise_on_faces
from jaxgd._solvers.cholesky import cholesky, rounding_floor, solver
from jaxgd._solvers.loop import RECORDED_PARAMS
from jaxgd._solvers.run import Outcome, Settings

MOST_HESSIANS = 14
MOST_CELLS = 1_000_000  # beyond, two cores and a sample's head start save more than Python costs
MOST_PRODUCTS = 2e8  # in a Hessian. The general route gains sooner from a warm start, or with groups
DEAR = 3e6  # products, from which a Hessian is used again while that is quicker
DRIFT = 4  # how many times its own curvature a row may have in the last Hessian


def attempt(problem: Problem, settings: Settings) -> Solution | None:
    spec, layout = problem.spec, problem.spec.layout
    cells = spec.n_samples * max(layout.n_features, 6) * (layout.n_outputs + 2 * layout.n_extras) ** 1.5
    if (
        (settings.solver, settings.max_steps, bool(settings.progress), spec.rows) != (None, None, False, None)
        or cells > MOST_CELLS / (2 if is_sparse(spec.data.X) else 1)
        or spec.n_samples * layout.n_params**2 > MOST_PRODUCTS / (1 if spec.init is None and spec.groups is None else 4)
        or (layout.n_features + layout.intercept >= spec.n_samples and spec.is_smooth and spec.l2 is None)
    ):
        return None
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        properties = declared_properties(spec) or problem.properties
        if properties.flat or properties.lost or not properties.convex:
            return None
        # The gauge must be on the scale of the columns.
        model = problem.model if properties.shift_free else linear_model(spec, median_centring(spec), properties)
        records = _descend(spec, model, first_point(spec, model, properties.level), settings.tol)
        if records is not None:
            records[:, 2:] = leave(model, records[:, 2:])
            kept = records if layout.n_params <= RECORDED_PARAMS else records[:, :2]
            return Solution(Outcome(records[-1, 2:].copy(), float(records[-1, 0]), Status.CONVERGED, kept, None))
    return None


class _Held:
    """A Hessian, scaled to a unit diagonal at its peak, and the rows' curvatures that it was taken with."""

    def __init__(self, hessian: np.ndarray, terms: Terms, before: "_Held | None") -> None:
        self.hessian, self._curvature, self._solve = hessian, terms.curvature, None
        self._peak: np.ndarray = hessian.diagonal() if before is None else np.maximum(hessian.diagonal(), before._peak)
        self._unit = self._peak**-0.5
        self._scaled = hessian * self._unit
        self._scaled *= self._unit[:, None]

    def step(self, x: np.ndarray, gradient: np.ndarray, penalty: Penalty) -> tuple[np.ndarray, float]:
        """The minimum of the quadratic model, and how much lower that is."""
        if penalty:
            model = x, gradient, plus_diagonal(self._scaled, rounding_floor(x)), self._unit, penalty
            return by_whole_steps(*model) or minimise_on_faces(*model, 0.0)[:2]
        solve = self._solve = self._solve or solver(self._scaled)  # type: ignore
        step = self._unit * solve(self._unit * gradient)
        return x - step, gradient @ step / 2

    def serves(self, terms: Terms) -> bool:
        """Whether the gap that it predicts is at least 1 / DRIFT of the true one."""
        return bool((abs(self._curvature) <= DRIFT * abs(terms.curvature)).all())

    def proves(self, x: np.ndarray, gradient: np.ndarray, target: np.ndarray, penalty: Penalty, allowed: float) -> bool:
        """Whether the model has a clear minimum, and is within `allowed` of it at `target`."""
        if not penalty:
            return self.is_sound()
        slope = penalty.slope(target, gradient + self.hessian @ (target - x)) * self._unit
        return bool(slope @ slope <= allowed * COLLAPSED) and self.is_sound(penalty.free(target, slope))

    def is_sound(self, free: np.ndarray | None = None) -> bool:
        """Whether each direction among the `free` parameters still has curvature."""
        return bool(np.isfinite(cholesky(self._scaled, -COLLAPSED, free).lower[-1:, -1:]).all())


def _descend(spec: Spec, model: LinearModel, x: np.ndarray, tol: float) -> np.ndarray | None:
    """Each evaluation's value, relative gap and parameters."""
    rows, penalty, quadratic = SmallDenseObjective(model, spec.data), model.goal.penalty, spec.is_quadratic()
    products = spec.n_samples * spec.layout.n_params**2
    price = 1 + products / (DEAR + 20 * spec.n_samples * spec.layout.n_params)  # of a Hessian, in steps
    trail: list[tuple[float, float, np.ndarray]] = []
    held, spent, dispersion = None, 0, np.inf

    while spent < MOST_HESSIANS and len(trail) < 3 * MOST_HESSIANS:
        terms, value, gradient = rows.evaluate(x)
        best, before, last = trail[-1] if trail else (np.inf, np.inf, x)
        if not value < best + 1e-13 * (abs(best) + dispersion):
            if not trail:
                return None
            x, spent = penalty.feasible((x + last) / 2), spent + 1
            trail.append(trail[-1])
            continue

        stale = held is not None and (quadratic or products > DEAR)
        if held is not None and stale:
            target, gap = held.step(x, gradient, penalty)
            left = np.log(DRIFT * gap / (tol * dispersion)) / np.log(before / gap)
            stale = quadratic or bool(gap < before / 5 and (held.serves(terms) if left <= 0 else left < price))
        if held is None or not stale:
            held, spent = _Held(rows.hessian(terms), terms, held), spent + 1
            if not (trail or penalty or quadratic) and products > DEAR and not held.is_sound():
                return None  # before more is wasted
            target, gap = held.step(x, gradient, penalty)
        if not 0 <= gap < np.inf:
            return None
        trail.append((value, gap, x))
        here, x = x, target
        if quadratic and len(trail) == 1 and gap < 0.999 * value:  # one step solves it, and few digits cancel
            trail.append((value - gap, 0.0, x))
            before, gap = gap, 0.0
        if len(trail) == 1 or gap <= 1e3 * tol * dispersion:
            dispersion = rows.dispersion(terms)
        doubt = DRIFT if stale and not quadratic else 1
        if len(trail) > 1 and doubt * gap <= tol * dispersion and gap <= before / (5 if doubt > 1 else 100):
            room = min(dispersion, max(_explained(spec, held.hessian, x), 1e-8 * dispersion))
            # The last step is short, so it is taken unseen. An exact Hessian leaves about the square of the gap.
            if (doubt * gap if doubt > 1 else min(gap, 1e3 * gap**2 / dispersion)) <= tol * room:
                if not (room > 0 and held.proves(here, gradient, x, penalty, tol * room)):
                    return None
                if spec.init is not None and rows.has_faded(terms, held.hessian, FADED):
                    return None
                trail[-1] = trail[-1][0] - gap, gap, x
                return np.array([np.concatenate([(value, gap / room), point]) for value, gap, point in trail])
    return None


def _explained(spec: Spec, hessian: np.ndarray, x: np.ndarray) -> float:
    """About f(intercept alone) - f."""
    coef = spec.layout.coef
    turn = hessian[:, coef] @ x[coef]
    return (x[coef] @ turn[coef] - turn[: coef.start] ** 2 @ (1 / hessian.diagonal()[: coef.start])) / 2
