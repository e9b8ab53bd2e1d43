"""The fit at each strength of a grid, each started from those before."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxgd._core.errors import InputError
from jaxgd._core.parallel import one_blas_thread
from jaxgd._core.protocols import evaluate
from jaxgd._design.blocks import Rows, Sums, add_up
from jaxgd._design.numpy_rows import NumpyRows
from jaxgd._fitting import lasso_path as least_squares
from jaxgd._fitting.coordinates import enter
from jaxgd._fitting.cross_validation import Fold, held_out_loss
from jaxgd._fitting.nonfinite import bad_start
from jaxgd._fitting.pilot import declared_properties
from jaxgd._fitting.planner import solve
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.working_sets import some_columns
from jaxgd._objectives.linear import Derivatives
from jaxgd._solvers.run import Settings, defaults, require_success, result_of


class Walker:
    """`spec` has an L1 of 1, which each strength of a grid multiplies."""

    def __init__(self, spec: Spec, standardize: bool, settings: Settings, whole: "Walker | None" = None) -> None:
        self._spec, self._standardize, self._settings = spec, standardize, settings
        problem = Problem(spec)
        if whole is not None:  # in one frame, so that their sums can be subtracted
            problem = problem.reframed(whole._problem.model.scaling)
        self._problem: Problem = problem.with_spec(spec.standardised(problem.deviations())) if standardize else problem
        self._quadratic: bool = least_squares.applies(problem, settings) if whole is None else whole._quadratic
        self._origin: np.ndarray = np.zeros(spec.layout.n_params) if whole is None else whole._origin
        if whole is None and self._quadratic:
            self._origin[: spec.layout.coef.start] = (declared_properties(spec) or problem.properties).level
        self._sums: Sums | None = None  # of the Hessian at the origin
        self._parts: dict[int, Sums] = {}  # and each fold's share of them

    def expect(self, folds: list[Fold]) -> None:
        """Where folds hold out each row once, their Gram matrices add up to the whole, and no row is read twice."""
        spec, size = self._spec, self._spec.layout.n_params
        if not (folds and self._quadratic and least_squares.has_gram(self._problem)) or len(folds) * size**2 > 1 << 26:
            return
        held_out = np.bincount(np.concatenate([fold.held_out for fold in folds]), minlength=spec.n_samples)
        if np.all(held_out == (1 if spec.data.weights is None else spec.data.weights > 0)):
            self._parts = {id(fold): self._hessian_sums(NumpyRows(spec.data.take(fold.held_out))) for fold in folds}
            self._sums = add_up(list(self._parts.values()))

    def entry_strengths(self) -> np.ndarray:
        """For each column, the least strength that keeps it at zero while all the others are."""
        problem, spec, layout = self._problem, self._problem.spec, self._spec.layout
        if self._shortcut is not None:
            gradient = -self._shortcut.pull[:, None]
        else:
            params, width = np.zeros(layout.n_params), 0.0
            if layout.intercept or layout.n_extras:
                bare = replace(some_columns(spec, np.zeros(0, int), None), l1=None, l2=None, groups=None, bounds=None)
                solution = solve(Problem(bare), defaults(self._settings))
                params[~layout.is_coef], width = solution.outcome.params, solution.width
            x = enter(problem.model, params)
            gradient = layout.split(evaluate(problem.objective(smoothing=width > 0), x, width=width).gradient)[1]
            if not np.isfinite(gradient).all():
                raise bad_start(problem, x)
        pull = gradient / (problem.model.scaling.inv_scale * spec.l1)[:, None]
        if spec.bounds is not None:
            pull = np.where(np.where(pull > 0, spec.bounds[0] >= 0, spec.bounds[1] <= 0), 0, pull)
        if spec.groups is not None:
            pull = np.sqrt(np.bincount(spec.groups, np.sum(pull**2, axis=1)) / np.bincount(spec.groups))
            pull = pull[spec.groups, None]
        if not np.any(pull):
            raise InputError("no column of X is related to y, so there is no grid of l1 to choose; give one")
        return np.abs(pull).max(axis=1) * (1 + 1e-9)

    def column_scales(self) -> np.ndarray:
        """Each column's standard deviation over its penalty's multiplier. All are 1 with `standardize`."""
        if self._standardize:
            return np.ones(self._spec.layout.n_features)
        mean, deviation = self._problem.moments()
        return deviation if self._spec.layout.intercept else np.hypot(mean, deviation)

    @property
    def spec(self) -> Spec:
        """With its penalties as they are applied."""
        return self._problem.spec

    def walk(self, grid: np.ndarray) -> Iterator[Solution]:
        problem, quick = self._problem, []
        if self._shortcut is not None:
            with one_blas_thread() if least_squares.has_gram(problem) else nullcontext():
                quick = least_squares.LeastSquares(problem, self._shortcut).walk(grid[grid > 0], self._settings.tol)
        yield from quick
        recent = [solution.outcome.params for solution in quick[-2:]]
        for index in range(len(quick), len(grid)):
            start = _extrapolated(recent, grid[index - len(recent) : index + 1]) if recent else None
            spec = replace(at_strength(self.spec, grid[index]), init=start)
            solution = solve(problem.with_spec(spec), self._settings)
            usable = solution.outcome.converged and not solution.unbounded
            recent = [*recent[-1:], solution.outcome.params] if usable else []
            yield solution._replace(outcome=solution.outcome._replace(state=None))

    def score(self, fold: Fold, grid: np.ndarray) -> tuple[np.ndarray, float]:
        """The held-out loss at each strength, and the weight of those rows."""
        spec, held_out = self._spec, NumpyRows(self._spec.data.take(fold.held_out))
        trainer = Walker(spec.in_memory(weights=fold.weights), self._standardize, self._settings, self)
        if self._sums is not None and fold.trains_on_the_rest:
            trainer._sums = _less(self._sums, self._parts.get(id(fold)) or self._hessian_sums(held_out))
        found = []
        for solution in trainer.walk(grid):
            outcome = solution.outcome
            if not outcome.converged:
                require_success(result_of(outcome, self.spec.natural), self._settings)
            found.append(outcome.params)
        return held_out_loss(held_out, spec, np.array(found))

    def _hessian_sums(self, rows: Rows) -> Sums:
        model = self._problem.model
        with one_blas_thread():
            return rows.sum_blocks(Derivatives(model, self._origin, np.float64(0), forms_gram=True), model.scaling)

    @cached_property
    def _shortcut(self) -> least_squares.Parabola | None:
        problem = self._problem
        if not self._quadratic:
            return None
        if least_squares.has_gram(problem):
            self._sums = self._sums or self._hessian_sums(problem.rows)
            bare = replace(problem.model, ridge=0 * problem.model.ridge)
            found: Any = least_squares.ByGram(problem, self._origin, bare.finish(self._origin, self._sums)[0])
        else:
            found = least_squares.ByColumns(problem, self._origin)
        return found if np.isfinite(found.pull).all() else None


def at_strength(spec: Spec, strength: float) -> Spec:
    return replace(spec, l1=spec.l1 * strength if strength else None)  # type: ignore


def _less(whole: Sums, part: Sums) -> Sums | None:
    """None if too many digits cancel."""
    rest = jax.tree.map(np.subtract, whole, part)
    left, before = (np.append(each.totals["gram"][0].diagonal(), each.by_row["size"]) for each in (rest, whole))
    return rest if np.all((left >= 1e-4 * before) | (left == 0)) else None


def _extrapolated(recent: list[np.ndarray], strengths: np.ndarray) -> np.ndarray:
    """Along the line through the last two fits, but not through zero or further than they are apart."""
    if len(recent) < 2:
        return recent[-1]
    before, last, following = strengths
    guess = recent[1] + (recent[1] - recent[0]) * min(1, (last - following) / (before - last))
    return np.where(guess * recent[1] > 0, guess, 0)
