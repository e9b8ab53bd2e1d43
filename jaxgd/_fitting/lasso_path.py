"""The L1 path of a quadratic loss, whose Hessian never changes.

So one factor serves the whole path, updated as columns enter and leave, where Newton's method
would factor afresh for each face. An answer is given only once it meets the optimality conditions.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array, namespace
from jaxgd._core.protocols import Evaluation
from jaxgd._core.result import Status
from jaxgd._design.blocks import Block
from jaxgd._design.storage import densified, is_sparse
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._objectives.linear import LinearModel
from jaxgd._solvers.convergence import DENSE_LIMIT
from jaxgd._solvers.inverse_factor import InverseFactor
from jaxgd._solvers.run import Outcome, Settings

FEW_COLUMNS = 150  # with more, some column enters at most strengths of a grid
LONGEST_STRETCH = 32  # strengths that are tried at once
MOST_COPIED = 1 << 27  # cells, for the columns in use


class Parabola(Protocol):
    """value - pull @ coef + coef @ H @ coef / 2 in the solver's coordinates, with the intercept at its best."""

    value: float
    pull: np.ndarray
    intercept: Callable[[np.ndarray], np.ndarray]  # for each row of coefficients

    def fetch(self, columns: np.ndarray) -> np.ndarray:
        """What must be kept of these columns while they are in use, as rows."""

    def cross(self, kept: np.ndarray, fetched: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """H between the kept columns and these."""

    def matvec(self, kept: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """H @ coef for all the columns."""


class ByGram:
    def __init__(self, problem: Problem, start: np.ndarray, at_start: Evaluation) -> None:
        hessian, gradient = np.asarray(at_start.hessian), at_start.gradient
        self.value, self.pull, self._gram = float(at_start.value), -gradient, hessian
        self.intercept: Callable[[np.ndarray], np.ndarray] = lambda coef: coef[:, 0]
        if problem.spec.layout.intercept:
            means, shift = hessian[0, 1:] / hessian[0, 0], gradient[0] / hessian[0, 0]
            self.value, self.pull = self.value - gradient[0] * shift / 2, gradient[0] * means - gradient[1:]
            self._gram = hessian[1:, 1:] - np.outer(means, hessian[0, 1:])
            self.intercept = lambda coef: start[0] - shift - coef @ means

    def fetch(self, columns: np.ndarray) -> np.ndarray:
        return self._gram[columns]

    def cross(self, kept: np.ndarray, fetched: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return kept[:, columns]

    def matvec(self, kept: np.ndarray, coef: np.ndarray) -> np.ndarray:
        return coef @ kept


class ByColumns:
    """For more columns than rows, where most of the Gram matrix would never be read."""

    def __init__(self, problem: Problem, start: np.ndarray) -> None:
        spec, scaling = problem.spec, problem.model.scaling
        weights, value, slope, curvature = problem.rows.map_rows(Partial(_row_terms, problem.model, start), scaling)
        live = weights > 0
        X = spec.data.X if live.all() else spec.data.X[live]
        self._X: Any = X.tocsr().tocsc().astype(float) if is_sparse(X) else np.asarray(X, float)
        weights, value, slope, curvature = (each[live] for each in (weights / weights.sum(), value, slope, curvature))
        self._unit, self._root = scaling.inv_scale, np.sqrt(weights * curvature)
        self._share = self._root**2 / np.sum(self._root**2) * spec.layout.intercept
        self._means, shift = self._share @ self._X, weights @ slope / np.sum(self._root**2) * spec.layout.intercept
        self.value = float(weights @ value - weights @ slope * shift / 2)
        self.pull = self._spread(self._root**2 * shift - weights * slope)
        self.intercept = lambda coef: start[0] - shift - coef @ ((self._means - scaling.centre) * scaling.inv_scale)

    def _spread(self, by_row: np.ndarray) -> np.ndarray:
        return (by_row @ self._X - by_row.sum() * self._means) * self._unit

    def fetch(self, columns: np.ndarray) -> np.ndarray:
        cells = densified(self._X[:, columns])
        return ((cells - self._means[columns]) * self._unit[columns]).T * self._root

    def cross(self, kept: np.ndarray, fetched: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return kept @ fetched.T

    def matvec(self, kept: np.ndarray, coef: np.ndarray) -> np.ndarray:
        return self._spread(coef @ kept * self._root)


def _row_terms(model: LinearModel, x: Array, block: Block) -> Array:
    terms = model.terms(x, block, curvature=True)
    return namespace(terms.value).stack([block.weights, terms.value, terms.slope[0], terms.curvature[0, 0]])


def applies(problem: Problem, settings: Settings) -> bool:
    spec = problem.spec
    plain = spec.groups is None and spec.bounds is None and spec.layout.n_outputs + spec.layout.n_extras == 1
    if not (plain and settings.solver is None and settings.max_steps is None and spec.l1 is not None):
        return False
    return bool(spec.l1.all()) and spec.is_quadratic() and (spec.convex or problem.properties.convex)


def has_gram(problem: Problem) -> bool:
    return problem.spec.layout.n_features <= min(problem.spec.n_samples, 2 * DENSE_LIMIT)


def by_a_short_path(problem: Problem, tol: float) -> Solution | None:
    """One wide fit. Coming down from the strength that uses no column keeps the columns in use few."""
    start = np.zeros(problem.spec.layout.n_params)
    start[: problem.spec.layout.coef.start] = problem.properties.level
    with np.errstate(all="ignore"):
        quadratic = ByColumns(problem, start)
        strongest = np.max(np.abs(quadratic.pull) / problem.spec.l1 / problem.model.scaling.inv_scale)
        if not 1 < strongest < np.inf:
            return None
        search = LeastSquares(problem, quadratic)
        for multiple in np.geomspace(strongest, 1, 2 + int(2 * np.log(strongest)))[1:-1]:
            search.reach(multiple, turns=1)
        return next(iter(search.walk(np.ones(1), tol)), None)


class LeastSquares:
    """An active-set method that keeps its place from one strength to the next."""

    def __init__(self, problem: Problem, quadratic: Parabola) -> None:
        self._problem, self._quadratic, layout = problem, quadratic, problem.spec.layout
        self._strength = problem.spec.l1 * problem.model.scaling.inv_scale
        self._ridge = problem.model.ridge[layout.coef]
        length = quadratic.fetch(np.zeros(1, int)).shape[1]
        self._room = min(layout.n_features, 2 * DENSE_LIMIT, MOST_COPIED // length)
        self._factor, self._kept = InverseFactor(), np.empty((self._room, length))
        self._used, self._signs, self._coef = np.zeros(0, int), np.zeros(0), np.zeros(0)
        self._pulls = [(np.inf, quadratic.pull)]  # at the last two strengths

    def walk(self, grid: np.ndarray, tol: float) -> list[Solution]:
        """The fit at each multiple of the penalty, for as long as that can be done to this accuracy."""
        quadratic, layout = self._quadratic, self._problem.spec.layout
        params, records, done = np.zeros((len(grid), layout.n_params)), np.zeros((len(grid), 1, 2)), 0
        coefs = params[:, layout.coef]
        while done < len(grid) and (pull := self.reach(grid[done])) is not None:
            multiples, coef, pulls = grid[done : done + 1], self._coef[None], pull[None]
            if layout.n_features <= FEW_COLUMNS and done + 1 < len(grid):
                multiples, coef, pulls = self._stretch(grid[done:], pull)
            used, limits = self._used, multiples[:, None] * (self._strength[self._used] * self._signs)
            left = pulls[:, used] - self._ridge[used] * coef
            gains = np.vecdot(coef, (quadratic.pull[used] + left) / 2 - limits)
            gaps = np.add.reduce(self._factor.half((left - limits).T) ** 2) / 2
            if not (gaps <= 1e-4 * tol * abs(gains)).all():
                break
            span = slice(done, done := done + len(multiples))
            coefs[span, used], records[span, 0, 0], records[span, 0, 1] = coef, quadratic.value - gains, gaps / gains
        params[:, : layout.coef.start] = quadratic.intercept(coefs)[:, None]
        found = zip(self._problem.leave(params[:done]), records[:, 0, 0].tolist(), np.nan_to_num(records), strict=False)
        return [Solution(Outcome(x, value, Status.CONVERGED, record, None)) for x, value, record in found]

    def _stretch(self, grid: np.ndarray, pull: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From the first strength, the leading ones that use the same columns; their coefficients; and their pulls."""
        used, grid = self._used, grid[:LONGEST_STRETCH]
        rate, falls = self._factor.solve(self._strength[used] * self._signs), (grid[0] - grid)[:, None]
        coef, pulls = self._coef + falls * rate, pull - falls * self._quadratic.matvec(self._kept[: len(used)], rate)
        wanting = abs(pulls) > (1 + 1e-9) * grid[:, None] * self._strength
        wanting[:, used] = coef * self._signs <= 0
        ends = wanting[1:].any(axis=1)
        count = 1 + (ends.argmax() if ends.any() else len(ends))
        near = min(count, len(grid) - 1)
        self._pulls = [(grid[0], pull), (grid[near], pulls[near])]
        return grid[:count], coef[:count], pulls[:count]

    def reach(self, multiple: float, turns: int = 200) -> np.ndarray | None:
        """Go to the optimum at this strength. Returns each column's pull there; None on failure."""
        quadratic, limit = self._quadratic, multiple * self._strength
        (before, old), (last, pull) = self._pulls[0], self._pulls[-1]
        if last < before < np.inf:  # the pull is linear in the strength until the columns in use change
            pull = pull + (pull - old) * (last - multiple) / (before - last)
        for turn in range(turns):
            wanting = np.abs(pull) / limit
            wanting[self._used] = 0
            entering = (wanting > 1 + 1e-9).nonzero()[0]
            if turn and not len(entering):
                break
            entering = entering[np.argsort(-wanting[entering])[: 16 + len(self._used) // 4]]
            if len(entering) and not self._admit(entering, np.sign(pull[entering]), swap=turn > 0):
                break
            self._settle(limit)
            pull = quadratic.pull - quadratic.matvec(self._kept[: len(self._used)], self._coef)
        self._pulls = [self._pulls[-1], (multiple, pull)]
        return None if len(entering) else pull

    def _admit(self, columns: np.ndarray, signs: np.ndarray, swap: bool) -> bool:
        """Add those that are independent of the columns in use. If none is, `swap` lets the first replace one."""
        count, quadratic = len(self._used), self._quadratic
        if count + len(columns) > self._room:
            return False
        fetched = quadratic.fetch(columns)
        cross = quadratic.cross(self._kept[:count], fetched, columns)
        own = quadratic.cross(fetched, fetched, columns) + np.diag(self._ridge[columns])
        taken, start = self._factor.extend(cross, own), 0.0
        if swap and not taken.any():
            # Along this line the fit stays as it is and the penalty falls, until a coefficient reaches zero.
            move = -signs[0] * self._factor.solve(cross[:, 0])
            if not (shrinking := move * self._signs < 0).any():
                return False
            lengths = np.where(shrinking, -self._coef / move, np.inf)
            self._coef, start = self._coef + lengths.min() * move, lengths.min() * signs[0]
            self._drop(int(lengths.argmin()))
            count -= 1
            taken[:1] = self._factor.extend(quadratic.cross(self._kept[:count], fetched[:1], columns[:1]), own[:1, :1])
            if not taken[0]:
                return False
        self._kept[count : count + taken.sum()] = fetched[taken]
        self._used, self._signs = np.append(self._used, columns[taken]), np.append(self._signs, signs[taken])
        self._coef = np.append(self._coef, np.full(taken.sum(), start))
        return True

    def _settle(self, limit: np.ndarray) -> None:
        """Go to the best point with these signs, dropping each column whose coefficient meets zero on the way."""
        while True:
            target = self._factor.solve(self._quadratic.pull[self._used] - limit[self._used] * self._signs)
            crossing = (target * self._signs <= 0).nonzero()[0]
            if not len(crossing):
                self._coef = target
                return
            shares = np.fmax(self._coef[crossing] / (self._coef[crossing] - target[crossing]), 0)
            self._coef += shares.min() * (target - self._coef)
            self._drop(int(crossing[shares == shares.min()][-1]))

    def _drop(self, place: int) -> None:
        """The last column in use takes its place."""
        self._factor.remove(place)
        for array in (self._kept[: len(self._used)], self._used, self._signs, self._coef):
            array[place] = array[-1]
        self._used, self._signs, self._coef = self._used[:-1], self._signs[:-1], self._coef[:-1]
