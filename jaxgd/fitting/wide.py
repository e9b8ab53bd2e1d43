"""Many columns: solve a narrow problem that has the same answer."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxgd.arrays import bucket
from jaxgd.certificate import DENSE_LIMIT
from jaxgd.descent import Outcome, Settings
from jaxgd.design.storage import is_sparse
from jaxgd.fitting.bad_cells import bad_start, require_finite_cells
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.problem import Problem, Solution, enter
from jaxgd.fitting.second_order import solve_by_newton
from jaxgd.objective.over_rows import evaluate
from jaxgd.result import Status

FIRST_SIZE = 128  # sizes are few and far between, because each one compiles


def by_working_sets(problem: Problem, settings: Settings, solve: Callable[[Problem, Settings], Solution]) -> Solution:
    """Fit the columns that are in use or nearest to it, and check the rest against their gradient."""
    problem = problem.standardised()
    spec, layout, penalty = problem.spec, problem.spec.layout, problem.model.goal.penalty
    x, working, solution = problem.start(), np.zeros(layout.width, bool), None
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
        size = bucket(1.3 * kept.sum() + 16, max(16, bucket(FIRST_SIZE // layout.outputs)))
        if size * layout.outputs > DENSE_LIMIT or size >= layout.width:
            return solve(replace(problem, spec=replace(spec, init=problem.leave(x))), settings)
        nearness = pull if spec.l1 is None else pull / np.maximum(spec.l1 * problem.model.frame.unit, 1e-300)
        order = np.lexsort((-nearness, ~wanting, ~kept))
        working = np.isin(np.arange(layout.width), order[:size])
        if spec.groups is not None:
            working = np.isin(spec.groups, spec.groups[working])

        before = solution.outcome.value if solution else np.inf
        left = None if settings.max_steps is None else settings.max_steps - sum(map(len, records))
        if solution and left is not None and left < 0:
            return solution._replace(outcome=solution.outcome._replace(status=Status.MAX_STEPS))
        columns = np.flatnonzero(working)
        narrow = some_columns(spec, columns, problem.leave(x) if solution or spec.init is not None else None)
        solution = solve(Problem.of(narrow), replace(settings, max_steps=left))
        records.append(solution.outcome.records[:, :2])
        solution = _widen(spec, columns, solution, np.concatenate(records))
        x = enter(problem.model, solution.outcome.params)


def some_columns(spec: Spec, columns: np.ndarray, init: np.ndarray | None) -> Spec:
    def pick(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values[columns]

    layout = replace(spec.layout, width=len(columns))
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
    intercept, coef, extras = layout.split(np.arange(layout.size))
    places = replace(layout, width=len(columns)).join(intercept, coef[columns], extras)
    params = np.zeros(layout.size)
    params[places] = solution.outcome.params
    dependent = {int(columns[column]): columns[others].tolist() for column, others in solution.dependent.items()}
    outcome = solution.outcome._replace(params=params, records=records)
    return Solution(outcome, dependent, places[solution.unbounded].tolist(), solution.width)


def in_row_space(problem: Problem, settings: Settings) -> Solution:
    """With no L1 or bounds, the coefficients lie in the span of the rows, which is the smaller space.

    Columns with a ridge are scaled so that it is the same in every direction. Those without get the
    solution of least norm on the standardised scale.
    """
    spec, layout = problem.spec, problem.spec.layout
    mean, deviation = problem.moments()
    if not np.isfinite(deviation).all():
        require_finite_cells(problem)
    X, _, weights, _ = spec.data
    live = slice(None) if weights is None else weights > 0
    centre = mean * layout.intercept
    l2 = np.zeros(layout.width) if spec.l2 is None else spec.l2
    scale = np.where(l2 > 0, np.sqrt(l2), np.hypot(deviation, mean - centre))
    scale[scale == 0] = 1
    centred = (np.asarray(X[live].toarray() if is_sparse(X) else X[live]) - centre) / scale

    features, bases, ridge = [], [], []
    for penalised in (False, True):
        if len(columns := np.flatnonzero((l2 > 0) == penalised)):
            scores, basis = (_span if penalised else _independent_span)(centred[:, columns], layout.intercept)
            features.append(scores)
            bases.append((columns, basis, scores.shape[1]))
            ridge += [float(penalised)] * scores.shape[1]
    reduced = np.zeros((X.shape[0], len(ridge)))
    reduced[live] = np.hstack(features)
    narrow = replace(
        spec.in_memory(X=reduced),
        layout=replace(layout, width=len(ridge)),
        l2=np.array(ridge),
        init=None,
        labels=["a combination of the columns"] * len(ridge),
    )
    found = solve_by_newton(Problem.of(narrow), settings)

    intercept, rest, extras = narrow.layout.split(found.outcome.params)
    coef = np.zeros((layout.width, layout.outputs))
    for columns, basis, rank in bases:
        coef[columns], rest = basis(rest[:rank]) / scale[columns, None], rest[rank:]
    params = layout.join(intercept - centre @ coef, coef, extras)
    outcome: Outcome = found.outcome._replace(params=params, records=found.outcome.records[:, :2])
    free, _, rank = bases[0] if not ridge or not ridge[0] else (np.zeros(0, int), None, 0)
    dependent: dict[int, list[int]] = {int(column): [] for column in free[rank:]}
    unbounded = np.flatnonzero(layout.per_column(l2 == 0)).tolist() if found.unbounded else []
    return Solution(outcome, dependent, unbounded)


def _independent_span(matrix: np.ndarray, centred: bool) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """The rows on an orthonormal basis of their span, and the way back from that basis."""
    basis, values, scores = np.linalg.svd(matrix.T, full_matrices=False)
    rank = min(int(np.sum(values > 1e-14 * values[0])), len(matrix) - centred)
    return scores[:rank].T * values[:rank], lambda coef: basis[:, :rank] @ coef


def _span(matrix: np.ndarray, centred: bool) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """The same in a fifth of the time, for columns whose ridge makes a larger basis harmless."""
    from scipy.linalg import lapack

    rank = min(matrix.shape)
    packed, blocks, _ = lapack.dgeqrt(min(32, rank), matrix.T)

    def back(coef: np.ndarray) -> np.ndarray:
        return lapack.dgemqrt(packed[:, :rank], blocks, np.pad(coef, ((0, len(packed) - rank), (0, 0))))[0]

    return np.triu(packed[:rank]).T, back
