"""More columns than rows, with no L1 or bounds: the coefficients lie in the span of the rows, a smaller space."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.backend import put
from jaxgd._design.storage import densified
from jaxgd._fitting.nonfinite import require_finite_cells
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._solvers.cholesky import cholesky
from jaxgd._solvers.run import Outcome, Settings

DISTINCT = 1e-4  # the least share of the longest row's squared length that each must add, for products to resolve it


class _Span(NamedTuple):
    scores: np.ndarray  # the rows, on an orthonormal basis of their span
    back: Callable[[np.ndarray], np.ndarray]  # from coefficients on that basis


def in_row_space(problem: Problem, settings: Settings, solve: Callable[[Problem, Settings], Solution]) -> Solution:
    """Columns with a ridge are scaled so that it is the same in every direction.

    Those without get the solution of least norm on the standardised scale.
    """
    spec, layout = problem.spec, problem.spec.layout
    l2 = np.zeros(layout.n_features) if spec.l2 is None else spec.l2
    live: Any = slice(None) if spec.data.weights is None else spec.data.weights > 0
    centred, centre, scale = _standardised(problem, live, l2)

    spans = {}
    for penalised, span in ((False, _by_singular_values), (True, _by_products)):
        if (chosen := (l2 > 0) == penalised).any():
            spans[penalised] = chosen, span(centred if chosen.all() else centred[:, chosen], layout.intercept)
    ridge = np.concatenate([np.full(span.scores.shape[1], float(kind)) for kind, (_, span) in spans.items()])
    reduced = functools.reduce(lambda *pair: np.hstack(pair), (span.scores for _, span in spans.values()))
    if len(reduced) < spec.n_samples:
        reduced = put(np.zeros((spec.n_samples, len(ridge))), live, reduced)
    narrow = replace(
        spec.in_memory(X=reduced),
        layout=replace(layout, n_features=len(ridge)),
        l2=ridge,
        init=None,
        labels=["a combination of the columns"] * len(ridge),
    )
    found = solve(Problem(narrow), settings)

    intercept, rest, extras = narrow.layout.split(found.outcome.params)
    coef = np.zeros((layout.n_features, layout.n_outputs))
    for chosen, (scores, back) in spans.values():
        coef[chosen], rest = back(rest[: scores.shape[1]]) / scale[chosen, None], rest[scores.shape[1] :]
    params = layout.join(intercept - centre @ coef, coef, extras)
    outcome: Outcome = found.outcome._replace(params=params, records=found.outcome.records[:, :2])
    dependent: dict[int, list[int]] = {int(column): [] for column in np.flatnonzero(l2 == 0)[np.sum(ridge == 0) :]}
    unbounded = np.flatnonzero(layout.per_column(l2 == 0)).tolist() if found.unbounded else []
    return Solution(outcome, dependent, unbounded)


def _standardised(problem: Problem, live: Any, l2: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A copy of the rows that count, with its centre and scale."""
    (X, _, weights, _), intercept = problem.spec.data, problem.spec.layout.intercept
    X = densified(X[live])
    shares = np.full(len(X), 1 / len(X)) if weights is None else weights[live] / weights.sum(dtype=float)
    with np.errstate(all="ignore"):
        first = np.multiply(X[shares.argmax()], intercept, dtype=float)  # it makes a constant column exactly zero
        centred = X - first
        if not np.isfinite(mean := shares @ centred).all():
            require_finite_cells(problem)
        centred -= mean * intercept
        scale = np.sqrt(l2 if l2.all() else np.where(l2 > 0, l2, shares @ centred**2))
        scale[scale == 0] = 1
        centred *= 1 / scale
    return centred, first + mean * intercept, scale


def _by_singular_values(matrix: np.ndarray, centred: bool) -> _Span:
    basis, values, scores = np.linalg.svd(matrix.T, full_matrices=False)
    rank = min(int(np.sum(values > 1e-14 * values[0])), len(matrix) - centred)
    return _Span(scores[:rank].T * values[:rank], lambda coef: basis[:, :rank] @ coef)


def _by_products(matrix: np.ndarray, centred: bool) -> _Span:
    """Far quicker, for columns whose ridge makes a larger basis harmless."""
    products = matrix @ matrix.T
    longest = products.diagonal().max()
    if centred:  # as if with a constant column, which the intercept makes needless, so that the rows are independent
        products += longest / len(matrix)
    lower = (factor := cholesky(products)).lower
    if not lower.diagonal().min() ** 2 > DISTINCT * longest:
        return _by_reflections(matrix)
    lower.T[np.tri(len(lower), k=-1, dtype=bool)] = 0
    return _Span(lower, lambda coef: (factor.half_solve(coef.T, transposed=True) @ matrix).T)


def _by_reflections(matrix: np.ndarray) -> _Span:
    from scipy.linalg import lapack

    rank = min(matrix.shape)
    packed, blocks, _ = lapack.dgeqrt(min(32, rank), matrix.T)

    def back(coef: np.ndarray) -> np.ndarray:
        return lapack.dgemqrt(packed[:, :rank], blocks, np.pad(coef, ((0, len(packed) - rank), (0, 0))))[0]

    return _Span(np.triu(packed[:rank]).T, back)
