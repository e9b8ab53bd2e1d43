"""The lasso path of a quadratic loss, by an active-set homotopy (Osborne, Presnell and Turlach, 2000).

With the active columns A and their signs s, the solution at strength t is H_AA^-1 (c_A - t s), where c is
the negative gradient at zero. So it is linear in t until a coefficient meets zero, or another column's
correlation c - H b reaches t. The Hessian never changes, so one factor serves the whole path.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array, namespace, safe_divide
from jaxgd._core.devices import is_resident
from jaxgd._core.protocols import Evaluation
from jaxgd._core.result import Status
from jaxgd._design.blocks import Block
from jaxgd._design.resident import fetch_columns, left_product
from jaxgd._design.storage import densified, is_sparse
from jaxgd._fitting.cost_model import LASSO_COPIED_CELLS, LASSO_GRAM_LIMIT
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._objectives.linear import LinearModel
from jaxgd._solvers.convergence import is_optimal
from jaxgd._solvers.inverse_factor import InverseFactor
from jaxgd._solvers.run import Run, Settings

KKT_SLACK = 1 + 1e-9  # a correlation within this of the strength is equal to it, but for rounding
_FEW_COLUMNS = 150  # with more, some column enters at most strengths of a grid, so segments are not looked for
_LONGEST_SEGMENT = 32  # strengths that are tried at once
_MOST_ROUNDS = 200  # at one strength
# At once; more would mostly leave again.
_FEWEST_ENTERING = 16
_ENTERING_SHARE = 0.25
_UPDATE_SAFETY = 1e4  # the gap comes from a factor that has been updated many times, and has no last step


class LeastSquares(Protocol):
    """value - correlation @ coef + coef @ H @ coef / 2 on the scaled columns, with the intercept at its best."""

    value: float
    correlation: np.ndarray

    def intercept(self, coef: np.ndarray) -> np.ndarray:
        """Return that intercept, for each row of coefficients."""

    def fetch(self, columns: np.ndarray) -> np.ndarray:
        """Return what must be kept of these columns while they are active, as rows."""

    def cross(self, kept: np.ndarray, fetched: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return H between the kept columns and these."""

    def matvec(self, kept: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """Return H @ coef for all the columns."""


class ByGram:
    """A `LeastSquares` with the whole of H. The intercept is eliminated by a Schur complement."""

    def __init__(self, problem: Problem, start: np.ndarray, at_start: Evaluation) -> None:
        hessian = np.asarray(at_start.hessian)
        gradient = np.asarray(at_start.gradient)
        self.value = float(at_start.value)
        self.correlation = -gradient
        self._gram = hessian
        self._means = np.zeros(len(start))
        self._level = 0.0
        if problem.spec.layout.intercept:
            shift = gradient[0] / hessian[0, 0]
            self._means = hessian[0, 1:] / hessian[0, 0]
            self._level = start[0] - shift
            self.value -= gradient[0] * shift / 2
            self.correlation = gradient[0] * self._means - gradient[1:]
            self._gram = hessian[1:, 1:] - np.outer(self._means, hessian[0, 1:])

    def intercept(self, coef: np.ndarray) -> np.ndarray:
        return self._level - coef @ self._means

    def fetch(self, columns: np.ndarray) -> np.ndarray:
        return self._gram[columns]

    def cross(self, kept: np.ndarray, fetched: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return kept[:, columns]

    def matvec(self, kept: np.ndarray, coef: np.ndarray) -> np.ndarray:
        return coef @ kept


class ByColumns:
    """A `LeastSquares` for more columns than rows, where most of H would never be read."""

    def __init__(self, problem: Problem, start: np.ndarray) -> None:
        spec = problem.spec
        by_row = problem.rows.map_rows(Partial(_row_terms, problem.model, start), problem.scaling)
        counted = by_row[0] > 0
        weights, value, slope, curvature = by_row[:, counted]
        weights = weights / weights.sum()
        X = spec.matrix if counted.all() else spec.matrix[np.flatnonzero(counted)]
        if is_sparse(X):
            X = X.tocsr().tocsc().astype(float)
        elif not is_resident(X):
            X = np.asarray(X, float)
        self._X = X
        self._centre = np.asarray(problem.scaling.centre)
        self._inv_scale = np.asarray(problem.scaling.inv_scale)
        precision = weights * curvature
        self._root = np.sqrt(precision)
        self._means = np.zeros(X.shape[1])
        shift = 0.0
        if spec.layout.intercept:
            self._means = left_product(precision / precision.sum(), self._X)
            shift = weights @ slope / precision.sum()
        self._level = start[0] - shift
        self.value = float(weights @ value - weights @ slope * shift / 2)
        self.correlation = self._rmatvec(precision * shift - weights * slope)

    def _rmatvec(self, by_row: np.ndarray) -> np.ndarray:
        return (left_product(by_row, self._X) - by_row.sum() * self._means) * self._inv_scale

    def intercept(self, coef: np.ndarray) -> np.ndarray:
        return self._level - coef @ ((self._means - self._centre) * self._inv_scale)

    def fetch(self, columns: np.ndarray) -> np.ndarray:
        cells = densified(fetch_columns(self._X, columns))
        return ((cells - self._means[columns]) * self._inv_scale[columns]).T * self._root

    def cross(self, kept: np.ndarray, fetched: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return kept @ fetched.T

    def matvec(self, kept: np.ndarray, coef: np.ndarray) -> np.ndarray:
        return self._rmatvec(coef @ kept * self._root)


def _row_terms(model: LinearModel, x: Array, block: Block) -> Array:
    terms = model.terms(x, block, curvature=True)
    return namespace(terms.value).stack([block.weights, terms.value, terms.slope[0], terms.curvature[0, 0]])


def applies(problem: Problem, settings: Settings) -> bool:
    """Return whether this is a plain lasso or elastic net, on every column."""
    spec = problem.spec
    penalties = spec.penalties
    is_plain = all(other is None for other in (penalties.groups, penalties.bounds, penalties.custom))
    if penalties.l1 is None or not (is_plain and settings.are_defaults and penalties.l1.all()):
        return False
    return spec.layout.n_outputs == 1 and spec.is_quadratic() and bool(spec.convex or problem.properties.is_convex)


def has_gram(problem: Problem) -> bool:
    """Return whether the whole Gram matrix is worth forming."""
    return problem.spec.layout.n_features <= min(problem.spec.n_samples, LASSO_GRAM_LIMIT)


def by_homotopy(problem: Problem, settings: Settings) -> Solution | None:
    """Solve one wide fit. Coming down from the strength that uses no column keeps the active columns few."""
    start = problem.start()
    with np.errstate(all="ignore"):
        homotopy = Homotopy(problem, ByColumns(problem, start))
        strongest = homotopy.strongest
        if not 1 < strongest < np.inf:
            return None
        for multiple in np.geomspace(strongest, 1, 2 + int(2 * np.log(strongest)))[1:-1]:
            homotopy.solve_at(multiple, rounds=1)
        return next(iter(homotopy.path(np.ones(1), settings.tol)), None)


class _Segment(NamedTuple):
    """Consecutive strengths with the same active columns. Each array has a row for each."""

    multiples: np.ndarray
    coef: np.ndarray
    correlations: np.ndarray


class Homotopy:
    """It keeps its place from one strength to the next. Strengths are multiples of the problem's `l1`."""

    def __init__(self, problem: Problem, quadratic: LeastSquares) -> None:
        layout = problem.spec.layout
        self._problem = problem
        self._quadratic = quadratic
        self._strength = np.asarray(problem.spec.penalties.kink_strength(layout.n_features) * problem.scaling.inv_scale)
        self._ridge = np.asarray(problem.model.ridge[layout.coef])
        length = quadratic.fetch(np.zeros(1, int)).shape[1]
        self._kept = np.empty((min(layout.n_features, LASSO_GRAM_LIMIT, LASSO_COPIED_CELLS // length), length))
        self._factor = InverseFactor()
        self._active = np.zeros(0, int)
        self._signs = np.zeros(0)
        self._coef = np.zeros(0)
        self._recent = [(np.inf, quadratic.correlation)]  # the last two strengths, with their correlations

    @property
    def strongest(self) -> float:
        """The least multiple at which no column is active."""
        return float(np.max(np.abs(self._quadratic.correlation) / self._strength))

    def path(self, grid: np.ndarray, tol: float) -> list[Solution]:
        """Return the fit at each multiple, for as long as that can be done to this accuracy."""
        layout = self._problem.spec.layout
        params = np.zeros((len(grid), layout.n_params))
        records = np.zeros((len(grid), 1, 2))
        done = 0
        for segment in self._segments(grid):
            active = self._active
            limits = segment.multiples[:, None] * (self._strength[active] * self._signs)
            residual = segment.correlations[:, active] - self._ridge[active] * segment.coef
            explained = np.vecdot(segment.coef, (self._quadratic.correlation[active] + residual) / 2 - limits)
            gaps = (self._factor.half_solve((residual - limits).T) ** 2).sum(0) / 2
            optimality = safe_divide(gaps, abs(explained))
            if not is_optimal(_UPDATE_SAFETY * optimality, Status.RUNNING, tol).all():
                break
            places = slice(done, done + len(gaps))
            params[places, layout.coef.start + active] = segment.coef
            records[places, 0, 0] = self._quadratic.value - explained
            records[places, 0, 1] = optimality
            done = places.stop
        params[:, : layout.coef.start] = self._quadratic.intercept(params[:, layout.coef])[:, None]
        fits = zip(self._problem.to_user(params[:done]), records[:, 0, 0].tolist(), records, strict=False)
        return [Solution(Run(x, value, Status.CONVERGED, record, "lasso homotopy")) for x, value, record in fits]

    def _segments(self, grid: np.ndarray) -> Iterator[_Segment]:
        while len(grid) and (correlation := self.solve_at(grid[0])) is not None:
            if len(self._strength) <= _FEW_COLUMNS and len(grid) > 1:
                segment = self._extrapolated(grid[:_LONGEST_SEGMENT], correlation)
            else:
                segment = _Segment(grid[:1], self._coef[None], correlation[None])
            yield segment
            grid = grid[len(segment.multiples) :]

    def _extrapolated(self, grid: np.ndarray, correlation: np.ndarray) -> _Segment:
        """Follow the line from the first strength, for as long as the same columns stay active."""
        rate = self._factor.solve(self._strength[self._active] * self._signs)
        falls = (grid[0] - grid)[:, None]
        coef = self._coef + falls * rate
        correlations = correlation - falls * self._quadratic.matvec(self._kept[: len(rate)], rate)
        violates = abs(correlations) > KKT_SLACK * grid[:, None] * self._strength
        violates[:, self._active] = coef * self._signs <= 0
        ends = violates[1:].any(axis=1)
        count = 1 + (ends.argmax() if ends.any() else len(ends))
        following = min(count, len(grid) - 1)
        self._recent = [(grid[0], correlation), (grid[following], correlations[following])]
        return _Segment(grid[:count], coef[:count], correlations[:count])

    def solve_at(self, multiple: float, rounds: int = _MOST_ROUNDS) -> np.ndarray | None:
        """Go to the optimum at this strength. Return each column's correlation there; None on failure."""
        limit = multiple * self._strength
        earlier, earlier_correlation = self._recent[0]
        last, correlation = self._recent[-1]
        if last < earlier < np.inf:  # predict which columns will enter
            correlation = correlation + (correlation - earlier_correlation) * (last - multiple) / (earlier - last)
        for number in range(rounds):
            violation = np.abs(correlation) / limit
            violation[self._active] = 0
            entering = np.flatnonzero(violation > KKT_SLACK)
            if number and not len(entering):
                break
            most = _FEWEST_ENTERING + int(_ENTERING_SHARE * len(self._active))
            entering = entering[np.argsort(-violation[entering])[:most]]
            if len(entering) and not self._admit(entering, np.sign(correlation[entering]), may_swap=number > 0):
                break
            self._solve_on_orthant(limit)
            product = self._quadratic.matvec(self._kept[: len(self._active)], self._coef)
            correlation = self._quadratic.correlation - product
        self._recent = [self._recent[-1], (multiple, correlation)]
        return None if len(entering) else correlation

    def _admit(self, columns: np.ndarray, signs: np.ndarray, may_swap: bool) -> bool:
        """Add those that are independent of the active columns. If none is, `may_swap` lets the first replace one."""
        quadratic = self._quadratic
        if len(self._active) + len(columns) > len(self._kept):
            return False
        fetched = quadratic.fetch(columns)
        cross = quadratic.cross(self._kept[: len(self._active)], fetched, columns)
        own = quadratic.cross(fetched, fetched, columns) + np.diag(self._ridge[columns])
        taken = self._factor.extend(cross, own)
        first_value = 0.0
        if may_swap and not taken.any():
            # Along this line the fit stays as it is and the penalty falls, until a coefficient reaches zero.
            move = -signs[0] * self._factor.solve(cross[:, 0])
            lengths = np.where(move * self._signs < 0, -self._coef / move, np.inf)
            if not lengths.min(initial=np.inf) < np.inf:
                return False
            self._coef = self._coef + lengths.min() * move
            first_value = lengths.min() * signs[0]
            self._drop(int(lengths.argmin()))
            cross = quadratic.cross(self._kept[: len(self._active)], fetched[:1], columns[:1])
            taken[:1] = self._factor.extend(cross, own[:1, :1])
            if not taken[0]:
                return False
        self._kept[len(self._active) : len(self._active) + taken.sum()] = fetched[taken]
        self._active = np.append(self._active, columns[taken])
        self._signs = np.append(self._signs, signs[taken])
        self._coef = np.append(self._coef, np.full(taken.sum(), first_value))
        return True

    def _solve_on_orthant(self, limit: np.ndarray) -> None:
        """Go to the best point with these signs, dropping each column whose coefficient meets zero on the way."""
        while True:
            target = self._factor.solve(self._quadratic.correlation[self._active] - limit[self._active] * self._signs)
            crossing = np.flatnonzero(target * self._signs <= 0)
            if not len(crossing):
                self._coef = target
                return
            shares = np.fmax(self._coef[crossing] / (self._coef[crossing] - target[crossing]), 0)
            self._coef += shares.min() * (target - self._coef)
            self._drop(int(crossing[shares == shares.min()][-1]))

    def _drop(self, place: int) -> None:
        """Remove an active column. The last takes its place."""
        self._factor.remove(place)
        for array in (self._kept[: len(self._active)], self._active, self._signs, self._coef):
            array[place] = array[-1]
        self._active = self._active[:-1]
        self._signs = self._signs[:-1]
        self._coef = self._coef[:-1]
