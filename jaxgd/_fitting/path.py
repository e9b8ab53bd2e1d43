"""A regularisation path: the fit at each strength of a grid, each started from those before."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile

import jax
import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.errors import InputError, NoOptimumError
from jaxgd._core.parallel import one_blas_thread
from jaxgd._core.protocols import evaluate
from jaxgd._design.blocks import Rows, Sums, add_up
from jaxgd._fitting import continuation, lasso_path
from jaxgd._fitting.coordinates import to_solver
from jaxgd._fitting.cost_model import FOLD_GRAM_CELLS
from jaxgd._fitting.cross_validation import Fold, held_out_loss
from jaxgd._fitting.messages import require_success, result_of
from jaxgd._fitting.nonfinite import bad_start
from jaxgd._fitting.pilot import declared_properties
from jaxgd._fitting.planner import placed, solve
from jaxgd._fitting.problem import PreparedData, Problem, Solution
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.linear import EvaluationKernel, Form
from jaxgd._objectives.penalties import Penalties
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.run import Settings

_CONTINUATIONS = 5  # at most. Each ends at a strength that is left to the planner


@dataclass(frozen=True)
class PathProblem:
    """One set of rows, with a penalty for each strength."""

    data: PreparedData
    penalties_at: Callable[[float], Penalties]  # before any standardising
    standardize: bool
    settings: Settings
    folds: list[Fold]
    # A fold's own problem shares the whole's coordinates, so that its Gram matrix can come by subtraction.
    whole: "PathProblem | None" = None
    given_sums: Sums | None = None

    def spec_at(self, strength: float) -> Spec:
        """Return the problem at one strength, with its penalties as they are applied."""
        return _spec_at(self.data.spec, self.penalties_at, self._deviations, strength)

    def lasting_specs(self) -> Callable[[float], Spec]:
        """Return a `spec_at` that holds no memory on an accelerator, and so may outlast the call."""
        return partial(_spec_at, replace(self.data.spec, copy=None), self.penalties_at, self._deviations)

    @cached_property
    def _deviations(self) -> np.ndarray | None:
        return self.data.deviations() if self.standardize else None

    @cached_property
    def _at_one(self) -> Problem:
        return Problem(self.spec_at(1.0), self.data, None if self.whole is None else self.whole.data.scaling)

    def entry_strengths(self) -> np.ndarray:
        """Return, for each column, the least strength that keeps it at zero while all the others are."""
        problem = self._at_one
        penalties = problem.spec.penalties
        per_strength = penalties.kink_strength(problem.spec.layout.n_features) * problem.scaling.inv_scale
        has_other_centre = penalties.l1 is None and penalties.custom is not None and penalties.custom.kinks.any()
        if has_other_centre or not per_strength.any():
            raise InputError("this penalty sets no coefficient to zero, so it has no default grid; give one as l1")
        gradient = (
            self._gradient_at_zero(np.asarray(per_strength) == 0)
            / np.where(per_strength > 0, per_strength, np.inf)[:, None]
        )
        if penalties.bounds is not None:
            is_blocked = np.where(gradient > 0, penalties.bounds[0] >= 0, penalties.bounds[1] <= 0)
            gradient = np.where(is_blocked, 0, gradient)
        if (groups := penalties.groups) is not None:
            gradient = np.sqrt(np.bincount(groups, np.sum(gradient**2, axis=1)) / np.bincount(groups))[groups, None]
        if not np.any(gradient):
            raise InputError("no column of X is related to y, so there is no grid of l1 to choose; give one")
        return np.abs(gradient).max(axis=1) * lasso_path.KKT_SLACK

    def _gradient_at_zero(self, unpenalised: np.ndarray) -> np.ndarray:
        """Return the gradient in the coefficients, at the best fit with the penalised ones at zero."""
        if self._least_squares is not None:
            return -self._least_squares.correlation[:, None]
        problem = self._at_one
        layout = problem.spec.layout
        params = np.zeros(layout.n_params)
        bandwidth = 0.0
        if (fitted := layout.per_column(unpenalised, True)).any():
            null_model = Problem.of(placed(problem.spec.restricted(np.flatnonzero(unpenalised), None), None))
            # At a kink, the subgradient comes from Newton's smoothing.
            solver = Newton() if null_model.spec.may_kink() and null_model.properties.is_piecewise_linear else None
            solution = solve(null_model, replace(self.settings.as_defaults(), solver=solver))
            params[fitted] = solution.run.params
            bandwidth = solution.bandwidth
        x = np.asarray(to_solver(problem.model, params))
        gradient = np.asarray(evaluate(problem.objective(smoothing=bandwidth > 0), x, bandwidth=bandwidth).gradient)
        if not np.isfinite(gradient).all():
            raise bad_start(problem, x)
        return layout.coefficients(gradient)

    def column_scales(self) -> np.ndarray:
        """Return each column's standard deviation over its penalty's multiplier. All are 1 with `standardize`."""
        layout = self.data.spec.layout
        if self.standardize:
            return np.ones(layout.n_features)
        mean, deviation = self.data.moments()
        return deviation if layout.intercept else np.hypot(mean, deviation)

    def solutions(self, grid: np.ndarray) -> Iterator[Solution]:
        """Yield the fit at each strength: by homotopy or continuation while they work, and else by the planner.

        A penalty that levels off cannot hold back a separation, so its path ends before the first such strength.
        """
        fits = self._by_homotopy(grid)
        yield from fits
        tries = _CONTINUATIONS if len(fits) < len(grid) and continuation.applies(self._at_one, self.settings) else 0
        warm_hessian = None
        while len(fits) < len(grid):
            if tries and self._may_continue(fits):
                tries -= 1
                for solution in self._by_continuation(grid[len(fits) :], fits):
                    fits.append(solution)
                    yield solution
                if len(fits) == len(grid):
                    return
            spec = self.spec_at(grid[len(fits)])
            start = _predicted(fits, grid, spec)
            problem = replace(self._at_one, spec=replace(spec, init=start), warm_hessian=warm_hessian)
            try:
                solution = solve(problem, self.settings)
            except NoOptimumError:
                if spec.penalties.is_convex or not fits:
                    raise
                return
            warm_hessian = solution.warm_hessian
            fits.append(solution._replace(run=solution.run._replace(state=None, diagnostics=None), warm_hessian=None))
            yield fits[-1]

    def _may_continue(self, fits: list[Solution]) -> bool:
        """Only the planner can show that unpenalised columns are independent, and do not separate the rows."""
        if not fits:
            return not self._at_one.spec.has_unshrunk_columns
        return _is_finite_optimum(fits[-1]) and not fits[-1].dependent

    def _by_continuation(self, grid: np.ndarray, before: list[Solution]) -> Iterable[Solution]:
        if not grid[0] > 0:
            return []
        path = continuation.Continuation(self._at_one, self.spec_at, self.settings.tol)
        return path.follow(grid[grid > 0], before[-1].run.params if before else None)

    def _by_homotopy(self, grid: np.ndarray) -> list[Solution]:
        if self._least_squares is None:
            return []
        with one_blas_thread() if lasso_path.has_gram(self._at_one) else nullcontext():
            return lasso_path.Homotopy(self._at_one, self._least_squares).path(grid[grid > 0], self.settings.tol)

    def score(self, number: int, grid: np.ndarray) -> tuple[np.ndarray, float]:
        """Return one fold's held-out loss at each strength that its path reaches, and the weight of those rows."""
        spec = self.data.spec
        fold = self.folds[number]
        held_out = spec.rows_at(fold.held_out)
        sums = None
        if self._uses_gram and fold.trains_on_the_rest:
            sums = _difference(self._sums, self._fold_sums[number] if self._fold_sums else self._sums_of(held_out))
        training = replace(
            self, data=PreparedData(spec.in_memory(weights=fold.weights)), folds=[], whole=self, given_sums=sums
        )
        found = []
        for solution in training.solutions(grid):
            if not solution.run.converged:
                require_success(result_of(solution.run, spec.natural), self.settings)
            found.append(solution.run.params)
        return held_out_loss(held_out, spec, np.array(found))

    @cached_property
    def _is_lasso(self) -> bool:
        return lasso_path.applies(self._at_one, self.settings) if self.whole is None else self.whole._is_lasso

    @property
    def _uses_gram(self) -> bool:
        return self._is_lasso and lasso_path.has_gram(self._at_one)

    @cached_property
    def _origin(self) -> np.ndarray:
        """The point that a lasso's quadratic is expanded about."""
        if self.whole is not None:
            return self.whole._origin
        spec = self.data.spec
        return self._at_one.start(float((declared_properties(spec) or self.data.properties).intercept))

    def _sums_of(self, rows: Rows) -> Sums:
        kernel = EvaluationKernel(self._at_one.model, self._origin, np.float64(0), Form.MATRIX)
        with one_blas_thread():
            return rows.sum_blocks(kernel, self._at_one.scaling)

    @cached_property
    def _fold_sums(self) -> list[Sums]:
        """Where folds hold out each row once, their Gram matrices add up to the whole, and no row is read twice."""
        spec = self.data.spec
        if not self.folds or len(self.folds) * spec.layout.n_params**2 > FOLD_GRAM_CELLS:
            return []
        times_held_out = np.bincount(np.concatenate([fold.held_out for fold in self.folds]), minlength=spec.n_samples)
        if not np.all(times_held_out == (1 if spec.data.weights is None else spec.data.weights > 0)):
            return []
        return [self._sums_of(spec.rows_at(fold.held_out)) for fold in self.folds]

    @cached_property
    def _sums(self) -> Sums:
        return self.given_sums or (add_up(self._fold_sums) if self._fold_sums else self._sums_of(self.data.rows))

    @cached_property
    def _least_squares(self) -> lasso_path.LeastSquares | None:
        if not self._is_lasso:
            return None
        problem = self._at_one
        found: lasso_path.LeastSquares
        if self._uses_gram:
            unridged = replace(problem.model, ridge=0 * problem.model.ridge)
            found = lasso_path.ByGram(problem, self._origin, unridged.evaluation(self._origin, self._sums)[0])
        else:
            found = lasso_path.ByColumns(problem, self._origin)
        return found if np.isfinite(found.correlation).all() else None


def _spec_at(
    spec: Spec, penalties_at: Callable[[float], Penalties], deviations: np.ndarray | None, strength: float
) -> Spec:
    penalties = penalties_at(strength)
    return replace(spec, penalties=penalties if deviations is None else penalties.standardised(deviations))


def _difference(whole: Sums, part: Sums) -> Sums | None:
    """Return the sums of the other rows; None if too many digits cancel."""
    rest = jax.tree.map(np.subtract, whole, part)
    left, before = (np.append(each.totals["gram"][0].diagonal(), each.by_row["size"]) for each in (rest, whole))
    return rest if np.all((left >= tolerances.SUSPECT_PIVOT * before) | (left == 0)) else None


def _is_finite_optimum(solution: Solution) -> bool:
    return solution.run.converged and not solution.unbounded


def _predicted(fits: list[Solution], grid: np.ndarray, spec: Spec) -> np.ndarray | None:
    """Return a start for the next strength, whose problem is `spec`.

    It is on the line through the last two fits, but not through zero or further than they are apart.
    """
    recent = [solution.run.params for solution in takewhile(_is_finite_optimum, fits[:-3:-1])]
    if not recent:
        return None
    if len(recent) == 1 or not spec.penalties.is_convex:  # such a path may jump, and a line through that leads astray
        return recent[0]
    last, before = recent
    earlier_step, step = np.diff(grid[len(fits) - 2 : len(fits) + 1])
    guess = last + (last - before) * min(1, step / earlier_step)
    return np.where(guess * last > 0, guess, 0)
