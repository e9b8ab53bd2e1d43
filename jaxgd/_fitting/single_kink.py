"""A loss of two straight pieces, such as a quantile's or the hinge, as a linear or a quadratic program.

Two tangents of each row's loss give its kink and its slopes, so this serves any such loss. Tall data gets Portnoy and
Koenker's (1997) preprocessing: the fit to a sample shows which rows may end near their kinks, and the others together
are one linear term. A convex loss lies above its tangents, so the program's optimum is a lower bound. The loss itself,
on all the rows, must meet that bound, or the route declines.
"""

from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxgd._core import tolerances
from jaxgd._core.backend import PyTree, all_finite, plus_diagonal
from jaxgd._core.result import Status
from jaxgd._design.blocks import Block, Data, Sums
from jaxgd._design.numpy_rows import NumpyRows
from jaxgd._design.storage import densified
from jaxgd._fitting import cost_model
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.pointwise import RowLoss
from jaxgd._objectives.row_sums import row_terms
from jaxgd._solvers.cholesky import cholesky
from jaxgd._solvers.convergence import is_optimal
from jaxgd._solvers.interior_point import HingeProblem, Hinges, Iterate, iterates
from jaxgd._solvers.loop import RECORDED_PARAMS
from jaxgd._solvers.run import Run, Settings

_REACH = 4  # times the size of y: where the tangents are taken. Further off, they would cross with fewer digits
_STRAIGHT_ULPS = 64  # of the tangents' values, within which the loss must meet them where they cross
# Shares of a typical row's loss. The last digits take a step or two, so they are always sought.
_EXPLAINED = 1e-3  # what the columns are taken to explain, at least, as the scale of `tol`
_FURTHER = 1e-2  # times the gap that is allowed
_SAMPLE_GAP = 0.3  # times parameters over rows, which is the sample's own error
_INFEASIBILITY = 1e-9  # of the total jump in slope
_LEAST_PIVOT = 1e-7  # below it, the columns are left to a route that examines them
_DEVIATIONS = 8  # the width of the band of rows that are kept, in standard errors of their fit to the sample
_RARE = 0.25  # the leverage, against an even sample, from which a row joins it
_SAMPLE_PRIOR = 1e-6  # rows' worth of ridge, which gives a level that the sample missed a vast leverage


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
        size = _typical(np.abs(jax.tree.leaves(problem.data.sample.y)[0])) or 1.0
        if not _has_one_kink(problem, size):
            return None
        fit = _Fit(problem, size, settings.tol)
        return fit.solution() if fit.is_well_posed else None


def _typical(sizes: np.ndarray) -> float:
    """Return the median of some of them; or their mean, if most are zero."""
    return float(np.median(sizes[:: 1 + len(sizes) // 1024]) or sizes.mean())


def _tangents(loss: RowLoss, size: float, y: PyTree, weights: np.ndarray) -> np.ndarray:
    """Return where each row's tangents at two distant etas cross, their slopes, and their value there."""
    target = jax.tree.leaves(y)[0]
    reach = _REACH * (np.abs(target.reshape(-1, len(weights))[:1]) + size)
    low, high = (row_terms(loss, eta, y, weights, curvature=False) for eta in (-reach, reach))
    left, right, far = low.slope[0], high.slope[0], reach[0]
    left_at_zero = low.value + left * far
    kink = (left_at_zero - (high.value - right * far)) / (right - left)
    return np.array([kink, left, right, left_at_zero + left * kink])


def _has_one_kink(problem: Problem, size: float) -> bool:
    """Return whether the loss meets those tangents where they cross, on the pilot sample."""
    y = jax.tree.map(np.transpose, problem.data.sample.y)
    weights = np.ones(len(problem.data.sample.X))
    kink, left, right, crossing = _tangents(problem.spec.loss, size, y, weights)
    value = row_terms(problem.spec.loss, kink[None], y, weights, curvature=False).value
    terms = np.abs(crossing) + (np.abs(left) + np.abs(right)) * _REACH * (np.abs(kink) + size)
    return bool((np.abs(value - crossing) <= _STRAIGHT_ULPS * np.finfo(float).eps * terms).all())


def _block_tangents(loss: RowLoss, size: float, block: Block) -> np.ndarray:
    found = _tangents(loss, size, block.y, np.asarray(block.weights))
    if block.offset is not None:
        found[0] -= block.offset.ravel()
    return found


def _predictions(model: LinearModel, x: np.ndarray, block: Block) -> np.ndarray:
    return np.asarray(model.arguments(x, block._replace(offset=None)))[0]


def _predictions_and_losses(model: LinearModel, x: np.ndarray, block: Block) -> np.ndarray:
    predictions = _predictions(model, x, block)
    eta = predictions[None] + (0 if block.offset is None else block.offset)
    return np.array([predictions, row_terms(model.loss, eta, block.y, block.weights, curvature=False).value])


def _squared_lengths(intercepts: np.ndarray, coefs: np.ndarray, block: Block) -> np.ndarray:
    whitened = np.asarray(block.design.matvec(coefs))
    whitened += intercepts
    return np.einsum("ij,ij->j", whitened, whitened)


def _carried_to_columns(block: Block) -> Sums:
    return Sums(block.design.rmatvec(block.y[None])[0], block.y)


class _Checked(NamedTuple):
    """A point, with the loss itself on all the rows."""

    value: float
    optimality: float
    is_wrong: np.ndarray  # marks the rows that were left out, and are not on the side that was assumed


class _Fit:
    """The rows that count, as hinges whose weights sum to 1."""

    def __init__(self, problem: Problem, size: float, tol: float) -> None:
        self._problem = problem
        self._model = problem.model
        self._tol = tol
        self._rows = NumpyRows(problem.spec.data)
        weights = problem.spec.row_weights()
        self._counted = np.flatnonzero(weights)
        self._weights = self._of_counted(weights) / weights.sum()
        kink, left, right, at_kink = self._each_row(Partial(_block_tangents, problem.spec.loss, size))
        self._hinges = Hinges(kink, self._weights * left, self._weights * right)
        self._at_kinks = float(self._weights @ at_kink)
        self._jump = float(self._weights @ (right - left))
        self._ridge = np.asarray(self._model.ridge)

    def _of_counted(self, by_row: np.ndarray) -> np.ndarray:
        return by_row if by_row.shape[-1] == len(self._counted) else by_row[..., self._counted]

    def _each_row(self, kernel: Partial) -> np.ndarray:
        return self._of_counted(self._rows.map_rows(kernel, self._model.scaling))

    def _columns(self, chosen: np.ndarray) -> np.ndarray:
        """Return A' for these of the rows that count: the scaled columns as rows, under any row of ones."""
        cells = np.asarray(densified(self._problem.spec.data.X[self._counted[chosen]]), float)
        columns = np.ones((len(self._ridge), len(chosen)))
        columns[self._model.layout.coef] = self._model.scaling.apply(cells, 0).values.T
        return columns

    @property
    def is_well_posed(self) -> bool:
        """Whether the minima are a bounded set: each row's loss rises on both sides, or a ridge holds the columns."""
        kink, left, right = self._hinges
        if not (all_finite(kink, self._at_kinks) and (left < right).all()):
            return False
        rises = (left < 0, right > 0)
        return all(side.any() if self._problem.spec.penalties.has_full_ridge else side.all() for side in rises)

    def solution(self) -> Solution | None:
        """Return the minimum of the loss itself, if the program's can be shown to be that."""
        start = self._problem.started(None).start()
        first_residual = (start[0] if self._model.layout.intercept else 0) - self._hinges.kink
        sample = self._sample()
        if (found := self._solved(sample, start)) is None:
            return None
        x, checked = found
        first_value = self._at_kinks + self._hinges.slopes(first_residual) @ first_residual
        params = self._problem.to_user(np.array([start, x]))
        records = np.array([[first_value, np.inf], [checked.value, checked.optimality]])
        if len(x) <= RECORDED_PARAMS:
            records = np.hstack([records, params])
        return Solution(Run(params[-1].copy(), checked.value, Status.CONVERGED, records, "interior point"))

    @cached_property
    def _rarer_share(self) -> float:
        """The share of the rows on the rarer side of their kinks, which is tau or 1 - tau for a quantile."""
        share = -self._hinges.left.sum() / self._jump
        return float(min(share, 1 - share))

    @cached_property
    def _stride(self) -> int:
        """One row in so many makes a sample about as large as the band that it leaves."""
        n_rows = len(self._counted)
        n_params = len(self._ridge)
        size = (n_rows * self._band_share(1)) ** (2 / 3)
        return int(n_rows // max(size, cost_model.fewest_sampled_rows(n_params, self._rarer_share)))

    def _band_share(self, n_sampled: int) -> float:
        """Return the share of the rows that may be on the wrong side of their kinks after a fit to so many."""
        return _DEVIATIONS * np.sqrt(self._rarer_share * (1 - self._rarer_share) * len(self._ridge) / n_sampled)

    @cached_property
    def _even_sample(self) -> np.ndarray:
        """One row at random from each run of `_stride`, so that periodic data cannot hide."""
        firsts = np.arange(len(self._counted) // self._stride) * self._stride
        return firsts + np.random.default_rng(0).integers(self._stride, size=len(firsts))

    @cached_property
    def _leverages(self) -> np.ndarray:
        """Each row's, against the even sample. A fit to that is uncertain there in proportion to its square root."""
        columns = self._columns(self._even_sample)
        factor = cholesky(plus_diagonal(columns @ columns.T, _SAMPLE_PRIOR))
        intercepts, coefs, _ = self._model.layout.split(factor.half_solve(np.eye(len(columns))).T)
        return self._each_row(Partial(_squared_lengths, intercepts, coefs[..., 0].T))

    def _sample(self) -> np.ndarray:
        """Return the rows to fit first: an even sample and those that it says little about, or else all."""
        if self._stride < cost_model.SHORTEST_SCREENING_STRIDE:
            return np.arange(len(self._counted))
        is_chosen = ~(self._leverages < _RARE)
        is_chosen[self._even_sample] = True
        return np.flatnonzero(is_chosen)

    def _solved(self, sample: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, _Checked] | None:
        n_rows = len(self._counted)
        if len(sample) * len(start) > cost_model.INTERIOR_POINT_CELLS:
            return None
        program = self._program(sample, 0 * start, ridge_share=self._weights[sample].sum())
        if not _has_independent_columns(program):
            return None
        gap_share = self._final_share if len(sample) == n_rows else _SAMPLE_GAP * len(start) / len(sample)
        found = self._minimum(program, start, gap_share)
        if found is None:
            return None
        if len(sample) < n_rows:
            return self._from_rows_near_kinks(found.x, int(n_rows * self._band_share(len(self._even_sample))))
        checked = self._checked(found, np.zeros(n_rows), np.ones(n_rows, bool))
        return (found.x, checked) if is_optimal(checked.optimality, Status.RUNNING, self._tol) else None

    def _from_rows_near_kinks(self, x: np.ndarray, n_near: int) -> tuple[np.ndarray, _Checked] | None:
        """Solve with all but the nearest rows held to their sides. Add any that cross, or double them on a failure."""
        n_rows = len(self._counted)
        residual = self._each_row(Partial(_predictions, self._model, x)) - self._hinges.kink
        distance = np.abs(residual) / np.sqrt(self._leverages)
        is_near = np.zeros(n_rows, bool)
        while n_near * len(x) <= cost_model.INTERIOR_POINT_CELLS and not is_near.all():
            is_near |= ~(distance > np.partition(distance, min(n_near, n_rows - 1))[min(n_near, n_rows - 1)])
            far_slopes = np.where(is_near, 0, self._hinges.slopes(residual))
            program = self._program(np.flatnonzero(is_near), self._gradient(far_slopes))
            typical_residual = _typical(np.abs(residual))
            if (found := self._minimum(program, x, self._final_share, typical_residual)) is None:
                n_near *= 2
                continue
            checked = self._checked(found, far_slopes, is_near)
            if is_optimal(checked.optimality, Status.RUNNING, self._tol):
                return found.x, checked
            if not checked.is_wrong.any():
                return None
            if checked.is_wrong.sum() > n_near:
                n_near *= 2
            else:
                is_near |= checked.is_wrong
                n_near += int(checked.is_wrong.sum())
        return None

    @property
    def _final_share(self) -> float:
        return _FURTHER * _EXPLAINED * self._tol

    def _program(self, chosen: np.ndarray, linear: np.ndarray, ridge_share: float = 1.0) -> HingeProblem:
        return HingeProblem(self._columns(chosen), self._hinges.take(chosen), linear, ridge_share * self._ridge)

    def _gradient(self, slopes: np.ndarray) -> np.ndarray:
        """Return the gradient of the linear function that has these slopes in the rows' etas."""
        data = self._problem.spec.data
        by_row = np.zeros(data.X.shape[0])
        by_row[self._counted] = slopes
        rows = NumpyRows(Data(data.X, by_row, data.weights))
        by_column, total = rows.sum_blocks(Partial(_carried_to_columns), self._model.scaling)
        return np.asarray(self._model.layout.join(np.array([total]), by_column[:, None], np.zeros(0)))

    def _minimum(
        self, program: HingeProblem, x: np.ndarray, gap_share: float, residual_size: float | None = None
    ) -> Iterate | None:
        """Return the first iterate whose gap is this share of a typical row's loss; else the last that is feasible."""
        columns, hinges, *_ = program
        jump = (hinges.right - hinges.left).sum() if residual_size is None else self._jump
        feasible = None
        for iterate in iterates(program, x, _typical(np.abs(x @ columns - hinges.kink))):
            if iterate.infeasibility <= max(_INFEASIBILITY, gap_share) * jump:
                feasible = iterate
                size = residual_size or _typical(np.abs(iterate.x @ columns - hinges.kink))
                if iterate.gap <= gap_share * jump * size:
                    break
        return feasible

    def _checked(self, found: Iterate, far_slopes: np.ndarray, is_near: np.ndarray) -> _Checked:
        predictions, losses = self._each_row(Partial(_predictions_and_losses, self._model, found.x))
        residual = predictions - self._hinges.kink
        slopes = self._hinges.slopes(residual)
        value = self._weights @ losses
        is_wrong = ~is_near & (slopes != far_slopes)
        # What the loss has above the hinges, and what they have above the linear term.
        rounding = tolerances.rounding(residual) * _REACH * (self._jump * np.abs(predictions).mean() + abs(value))
        unmodelled = max(value - self._at_kinks - slopes @ residual - _STRAIGHT_ULPS * rounding, 0)
        crossed = (slopes - far_slopes)[is_wrong] @ residual[is_wrong]
        scale = _EXPLAINED * self._jump * _typical(np.abs(residual))
        penalty, _ = self._model.smooth_penalty(found.x)
        return _Checked(float(value + penalty), (found.gap + unmodelled + crossed) / scale, is_wrong)


def _has_independent_columns(program: HingeProblem) -> bool:
    jumps = program.hinges.right - program.hinges.left
    matrix = plus_diagonal((program.columns * jumps) @ program.columns.T, program.ridge)
    inv_scale = matrix.diagonal() ** -0.5
    return all_finite(cholesky(matrix * inv_scale * inv_scale[:, None], -_LEAST_PIVOT).lower[-1, -1])
