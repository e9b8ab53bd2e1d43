"""Many columns, most of which a penalty holds at zero: solve the problem of the others."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxgd._core.arrays import padded_size
from jaxgd._core.protocols import evaluate
from jaxgd._core.result import Status
from jaxgd._fitting.coordinates import enter
from jaxgd._fitting.nonfinite import bad_start
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._fitting.spec import Spec
from jaxgd._solvers.convergence import DENSE_LIMIT
from jaxgd._solvers.run import Settings

FIRST_SIZE = 128  # sizes are few and far between, because each one compiles


def by_working_sets(problem: Problem, settings: Settings, solve: Callable[[Problem, Settings], Solution]) -> Solution:
    """Fit the columns that are in use or nearest to it, and check the rest against their gradient."""
    problem = problem.standardised()
    spec, layout, penalty = problem.spec, problem.spec.layout, problem.model.goal.penalty
    x, working, solution = problem.start(), np.zeros(layout.n_features, bool), None
    records: list[np.ndarray] = []
    before = np.inf
    while True:
        width = solution.width if solution else 0.0
        objective = problem.objective(smoothing=width > 0)
        evaluation = evaluate(objective, x, width=width)
        if not np.isfinite(evaluation.value + evaluation.gradient.sum()):
            raise bad_start(problem, x)
        pull, excess = (
            np.abs(layout.split(np.asarray(vector))[1]).max(axis=1)
            for vector in (evaluation.gradient, penalty.slope(x, evaluation.gradient))
        )
        in_use = layout.split(~np.asarray(penalty.pinned(x)) | (x != 0))[1].any(axis=1)
        wanting = (excess > 0) & ~working
        if solution and (not wanting.any() or not solution.outcome.converged):
            return solution

        # With no progress, only rounding wants those columns. Keep them, so that the search ends.
        stuck = solution is not None and before - solution.outcome.value <= 1e3 * evaluation.noise
        kept = in_use | (working & stuck)
        size = padded_size(1.3 * kept.sum() + 16, max(16, padded_size(FIRST_SIZE // layout.n_outputs)))
        if size * layout.n_outputs > DENSE_LIMIT or size >= layout.n_features:
            return solve(problem.started(problem.leave(x)), settings)
        nearness = pull if spec.l1 is None else pull / np.maximum(spec.l1 * problem.model.scaling.inv_scale, 1e-300)
        order = np.lexsort((-nearness, ~wanting, ~kept))
        working = np.isin(np.arange(layout.n_features), order[:size])
        if spec.groups is not None:
            working = np.isin(spec.groups, spec.groups[working])

        before = solution.outcome.value if solution else np.inf
        left = None if settings.max_steps is None else settings.max_steps - sum(map(len, records))
        if solution and left is not None and left < 0:
            return solution._replace(outcome=solution.outcome._replace(status=Status.MAX_STEPS))
        columns = np.flatnonzero(working)
        narrow = some_columns(spec, columns, problem.leave(x) if solution or spec.init is not None else None)
        solution = solve(Problem(narrow), replace(settings, max_steps=left))
        records.append(solution.outcome.records[:, :2])
        solution = _widen(spec, columns, solution, np.concatenate(records))
        x = enter(problem.model, solution.outcome.params)


def some_columns(spec: Spec, columns: np.ndarray, init: np.ndarray | None) -> Spec:
    def pick(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values[columns]

    layout = replace(spec.layout, n_features=len(columns))
    if init is not None:
        intercept, coef, extras = spec.layout.split(init)
        init = layout.join(intercept, coef[columns], extras)
    return replace(
        spec.in_memory(X=spec.data.X[:, columns]),
        layout=layout,
        l1=pick(spec.l1),
        l2=pick(spec.l2),
        groups=None if spec.groups is None else np.unique(spec.groups[columns], return_inverse=True)[1],
        bounds=None if spec.bounds is None else (spec.bounds[0][columns], spec.bounds[1][columns]),
        init=init,
        labels=[spec.column(column) for column in columns],
    )


def _widen(spec: Spec, columns: np.ndarray, solution: Solution, records: np.ndarray) -> Solution:
    layout = spec.layout
    intercept, coef, extras = layout.split(np.arange(layout.n_params))
    places = replace(layout, n_features=len(columns)).join(intercept, coef[columns], extras)
    params = np.zeros(layout.n_params)
    params[places] = solution.outcome.params
    dependent = {int(columns[column]): columns[others].tolist() for column, others in solution.dependent.items()}
    outcome = solution.outcome._replace(params=params, records=records)
    return Solution(outcome, dependent, places[solution.unbounded].tolist(), solution.width)
