"""A loss of two straight pieces, such as a quantile's or the hinge, as a linear or a quadratic program.

Tall data gets Portnoy and Koenker's (1997) preprocessing: the fit to a sample shows which rows may end near their
kinks, and the others together are one linear term. A convex loss lies above its tangents, so the program's optimum
is a lower bound. The loss itself, on all the rows, must meet that bound, or the route declines.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxgd._core.backend import all_finite, plus_diagonal
from jaxgd._core.result import Status
from jaxgd._design.blocks import gram
from jaxgd._fitting import cost_model
from jaxgd._fitting.hinge_rows import HingeRows, has_one_kink, typical
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._solvers.cholesky import cholesky
from jaxgd._solvers.convergence import is_optimal
from jaxgd._solvers.interior_point import HingeProblem, Iterate, iterates
from jaxgd._solvers.loop import RECORDED_PARAMS
from jaxgd._solvers.run import Run, Settings

# Shares of a typical row's loss.
_EXPLAINED = 1e-3  # what the columns are taken to explain, as the scale of `tol`
_SAMPLE_GAP = 0.5  # times parameters over rows, which is about the sample's own error
_FURTHER = 1e-2  # times the gap that is allowed, since the last digits take only a step
_INFEASIBILITY = 1e-9  # of the total jump in slope
_LEAST_PIVOT = 1e-7  # below it, the columns are left to a route that examines them
_DEVIATIONS = 8  # the width of the band of rows that are kept, in standard errors of their fit to the sample
_RARE = 0.25  # the leverage, against an even sample, from which a row joins it


def applies(problem: Problem, settings: Settings) -> bool:
    """Return whether the loss may be of this kind, with no penalty but a ridge."""
    spec = problem.spec
    layout = spec.layout
    is_plain = settings.are_defaults and spec.penalties.is_smooth and spec.penalties.custom is None
    is_at_hand = spec.rows is None and not spec.is_on_device and layout.n_params <= cost_model.INTERIOR_POINT_LIMIT
    if not (is_plain and is_at_hand and layout.n_outputs + layout.n_extras == 1 and spec.may_kink()):
        return False
    return bool(problem.properties.is_piecewise_linear and problem.properties.is_convex and layout.n_params)


def by_interior_point(problem: Problem, settings: Settings) -> Solution | None:
    """Solve by an interior-point method, or decline."""
    with np.errstate(all="ignore"):
        if not has_one_kink(problem):
            return None
        rows = HingeRows(problem)
        start = problem.started(None).start()
        found = _Search(problem, rows, settings.tol).run(start) if _has_bounded_minima(problem, rows) else None
    if found is None:
        return None
    first_value = rows.value((start[0] if problem.spec.layout.intercept else 0) - rows.hinges.kink)
    params = problem.to_user(np.array([start, found.x]))
    records = np.array([[first_value, np.inf], [found.value, found.optimality]])
    if len(start) <= RECORDED_PARAMS:
        records = np.hstack([records, params])
    return Solution(Run(params[-1].copy(), found.value, Status.CONVERGED, records, "interior point"))


def _has_bounded_minima(problem: Problem, rows: HingeRows) -> bool:
    """Return whether each row's loss rises on both sides; or with a ridge on every column, some row's on each."""
    rises = (rows.hinges.left < 0, rows.hinges.right > 0)
    has_ridge = problem.spec.penalties.has_full_ridge
    return rows.are_sound and all(side.any() if has_ridge else side.all() for side in rises)


class _Checked(NamedTuple):
    """A point, with the loss itself on all the rows."""

    x: np.ndarray
    value: float
    optimality: float
    has_crossed: np.ndarray  # marks the rows that were left out, and are not on the side that was assumed


@dataclass(frozen=True)
class _Search:
    problem: Problem
    rows: HingeRows
    tol: float

    def run(self, start: np.ndarray) -> _Checked | None:
        """Return the optimum; None if it was not found."""
        n_rows = len(self.rows)
        stride = self._stride()
        if stride < cost_model.SHORTEST_SCREENING_STRIDE:
            found = self._of_sample(np.arange(n_rows), start, self._final_gap)
            checked = found and self._checked(found, np.ones(n_rows, bool), np.zeros(n_rows))
            return checked if checked and is_optimal(checked.optimality, Status.RUNNING, self.tol) else None

        # One row at random from each run, so that periodic data cannot hide; and those that these say little about.
        even = np.arange(n_rows // stride) * stride + np.random.default_rng(0).integers(stride, size=n_rows // stride)
        leverages = self.rows.leverages(even)
        is_sampled = ~(leverages < _RARE)
        is_sampled[even] = True
        rough = self._of_sample(np.flatnonzero(is_sampled), start, _SAMPLE_GAP * len(start) / len(even))
        return rough and self._of_band(rough.x, leverages, int(n_rows * self._band_share(len(even))))

    @cached_property
    def _rarer_share(self) -> float:
        """The share of the rows on the rarer side of their kinks, which is tau or 1 - tau for a quantile."""
        share = -self.rows.hinges.left.sum() / self.rows.jump
        return float(min(share, 1 - share))

    def _band_share(self, n_sampled: int) -> float:
        """Return the share of the rows that may be on the wrong side of their kinks after a fit to so many."""
        variance = self._rarer_share * (1 - self._rarer_share)
        return _DEVIATIONS * np.sqrt(variance * self.problem.spec.layout.n_params / n_sampled)

    def _stride(self) -> int:
        """Return the stride of a sample that is about as large as the band that it leaves."""
        balanced = (len(self.rows) * self._band_share(1)) ** (2 / 3)
        fewest = cost_model.fewest_sampled_rows(self.problem.spec.layout.n_params, self._rarer_share)
        return int(len(self.rows) // max(balanced, fewest))

    @property
    def _final_gap(self) -> float:
        return _FURTHER * _EXPLAINED * self.tol

    def _program(self, chosen: np.ndarray, linear: np.ndarray, ridge_share: float = 1.0) -> HingeProblem:
        ridge = ridge_share * np.asarray(self.problem.model.ridge)
        return HingeProblem(self.rows.columns(chosen), self.rows.hinges.take(chosen), linear, ridge)

    def _of_sample(self, sample: np.ndarray, start: np.ndarray, gap: float) -> Iterate | None:
        """Return the fit to these rows alone, if their columns are independent."""
        if len(sample) * len(start) > cost_model.INTERIOR_POINT_CELLS:
            return None
        program = self._program(sample, 0 * start, ridge_share=self.rows.weight(sample))
        jumps = program.hinges.right - program.hinges.left
        matrix = plus_diagonal(gram(program.columns, jumps), program.ridge)
        inv_scale = matrix.diagonal() ** -0.5
        if not all_finite(cholesky(matrix * inv_scale * inv_scale[:, None], -_LEAST_PIVOT).lower[-1, -1]):
            return None
        return _minimum(program, start, gap, jumps.sum())

    def _of_band(self, x: np.ndarray, leverages: np.ndarray, size: int) -> _Checked | None:
        """Solve with all but so many rows held to their sides. Add any that cross, and double the band on a failure."""
        residuals = self.rows.residuals(x)
        typical_residual = typical(np.abs(residuals))
        distance = np.abs(residuals) / np.sqrt(leverages)  # in proportion to standard errors
        is_near = np.zeros(len(distance), bool)
        while size * len(x) <= cost_model.INTERIOR_POINT_CELLS and not is_near.all():
            last = min(size, len(distance) - 1)
            is_near |= ~(distance > np.partition(distance, last)[last])
            far_slopes = np.where(is_near, 0, self.rows.hinges.slopes(residuals))
            program = self._program(np.flatnonzero(is_near), self.rows.gradient(far_slopes))
            found = _minimum(program, x, self._final_gap, self.rows.jump, typical_residual)
            checked = found and self._checked(found, is_near, far_slopes)
            if checked and is_optimal(checked.optimality, Status.RUNNING, self.tol):
                return checked
            if checked is None or checked.has_crossed.sum() > size:
                size *= 2
            elif checked.has_crossed.any():
                is_near |= checked.has_crossed
                size += int(checked.has_crossed.sum())
            else:
                break
        return None

    def _checked(self, found: Iterate, is_near: np.ndarray, far_slopes: np.ndarray) -> _Checked:
        """Add to the program's gap what the loss has above the hinges, and what they have above the linear term."""
        value, above_hinges, residuals = self.rows.true_value(found.x)
        slope_errors = np.where(is_near, 0, self.rows.hinges.slopes(residuals) - far_slopes)
        gap = found.gap + above_hinges + slope_errors @ residuals
        scale = _EXPLAINED * self.rows.jump * typical(np.abs(residuals))
        penalty, _ = self.problem.model.smooth_penalty(found.x)
        return _Checked(found.x, value + float(penalty), gap / scale, slope_errors != 0)


def _minimum(
    program: HingeProblem, x: np.ndarray, gap: float, jump: float, typical_residual: float | None = None
) -> Iterate | None:
    """Return the first iterate within this share of a typical row's loss; or else the last that is feasible.

    That loss is `jump` times `typical_residual`, which by default is the program's own.
    """

    def own_residual(x: np.ndarray) -> float:
        return typical(np.abs(x @ program.columns - program.hinges.kink))

    feasible = None
    for iterate in iterates(program, x, own_residual(x)):
        if iterate.infeasibility <= max(_INFEASIBILITY, gap) * jump:
            feasible = iterate
            if iterate.gap <= gap * jump * (typical_residual or own_residual(iterate.x)):
                break
    return feasible
