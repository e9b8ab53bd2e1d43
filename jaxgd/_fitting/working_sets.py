"""The working-set method, for many columns of which a penalty holds most at zero.

Fit the columns that are in use or nearest to it, and check the KKT conditions of the others against
their gradient. Repeat with any that violate them, until none does.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd._core.arrays import padded_size
from jaxgd._core.backend import all_finite
from jaxgd._core.protocols import evaluate
from jaxgd._core.result import Status
from jaxgd._fitting.coordinates import to_solver
from jaxgd._fitting.cost_model import DENSE_LIMIT, FIRST_WORKING_SET
from jaxgd._fitting.nonfinite import bad_start
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.spec import Spec
from jaxgd._solvers.run import Settings

# A set has room for this many more than the columns in use.
_GROWTH = 1.3
_SPARE_COLUMNS = 16
_CLEAR_OF_ROUNDING = 1e3  # times the value's rounding, for a round to count as progress


class _Screening(NamedTuple):
    """What the gradient shows of each column."""

    in_use: np.ndarray
    violates: np.ndarray  # the KKT conditions
    nearness: np.ndarray  # to doing so
    value_rounding: float


def by_working_sets(problem: Problem, settings: Settings, solve: Callable[[Problem, Settings], Solution]) -> Solution:
    """Solve a series of narrower problems by `solve`."""
    problem = problem.standardised()
    spec = problem.spec
    x = problem.start()
    working = np.zeros(spec.layout.n_features, bool)
    solutions = list[Solution]()
    bandwidth = 0.0
    while True:
        screening = _screen(problem, x, bandwidth)
        if solutions and not (solutions[-1].run.converged and (screening.violates & ~working).any()):
            return _joined(solutions)
        working = _next_set(spec, screening, working, solutions)
        if working.all():
            return solve(problem.started(problem.to_user(x)), settings)
        steps_left = _steps_left(settings, solutions)
        if steps_left is not None and steps_left < 0:
            unfinished = _joined(solutions)
            return unfinished._replace(run=unfinished.run._replace(status=Status.MAX_STEPS))
        columns = np.flatnonzero(working)
        is_warm = bool(solutions) or spec.init is not None
        narrow = Problem.of(spec.restricted(columns, problem.to_user(x) if is_warm else None))
        solutions.append(_widened(spec, columns, solve(narrow, replace(settings, max_steps=steps_left))))
        bandwidth = solutions[-1].bandwidth
        x = np.asarray(to_solver(problem.model, solutions[-1].run.params))


def _steps_left(settings: Settings, solutions: list[Solution]) -> int | None:
    return None if settings.max_steps is None else settings.max_steps - sum(len(each.run.records) for each in solutions)


def _screen(problem: Problem, x: np.ndarray, bandwidth: float) -> _Screening:
    layout = problem.spec.layout
    penalty = problem.model.traits.penalty
    found = evaluate(problem.objective(smoothing=bandwidth > 0), x, bandwidth=bandwidth)
    if not all_finite(found.value, found.gradient):
        raise bad_start(problem, x)

    def by_column(values: object) -> np.ndarray:
        return np.abs(layout.coefficients(np.asarray(values))).max(axis=1)

    nearness = by_column(found.gradient)
    if problem.spec.penalties.has_kinks:
        strength = problem.spec.penalties.kink_strength(layout.n_features) * problem.scaling.inv_scale
        with np.errstate(all="ignore"):
            nearness = nearness / strength
    in_use = by_column(~penalty.active(x) | (x != 0))
    return _Screening(in_use, by_column(penalty.subgradient(x, found.gradient)) > 0, nearness, float(found.rounding))


def _next_set(spec: Spec, screening: _Screening, working: np.ndarray, solutions: list[Solution]) -> np.ndarray:
    """Mark the columns to fit next; all of them, if there would be too many for a narrower problem to pay."""
    layout = spec.layout
    per_column = layout.coef_shape[1]
    # With no progress, only rounding makes those columns violators. Keep them, so that the search ends.
    fall = solutions[-2].run.value - solutions[-1].run.value if len(solutions) > 1 else np.inf
    is_stuck = fall <= _CLEAR_OF_ROUNDING * screening.value_rounding
    kept = screening.in_use | (working & is_stuck)
    smallest = max(_SPARE_COLUMNS, padded_size(FIRST_WORKING_SET // per_column))
    size = padded_size(_GROWTH * kept.sum() + _SPARE_COLUMNS, smallest)
    if size * per_column > DENSE_LIMIT:
        return np.ones(layout.n_features, bool)
    order = np.lexsort((-screening.nearness, ~(screening.violates & ~working), ~kept))
    chosen = np.isin(np.arange(layout.n_features), order[:size])
    groups = spec.penalties.groups
    return chosen if groups is None else np.isin(groups, groups[chosen])


def _widened(spec: Spec, columns: np.ndarray, solution: Solution) -> Solution:
    """Return the solution for some columns as one for all."""
    layout = spec.layout
    intercept, coef, extras = layout.split(np.arange(layout.n_params))
    places = layout.restricted(columns).join(intercept, coef[columns], extras)
    params = np.zeros(layout.n_params)
    params[places] = solution.run.params
    dependent = {int(columns[column]): columns[others].tolist() for column, others in solution.dependent.items()}
    run = solution.run._replace(params=params, records=solution.run.records[:, :2])
    return Solution(run, dependent, places[list(solution.unbounded)].tolist(), solution.bandwidth)


def _joined(solutions: list[Solution]) -> Solution:
    last = solutions[-1]
    records = np.concatenate([each.run.records for each in solutions])
    return last._replace(run=last.run._replace(records=records, method=f"{last.run.method} on working sets"))
