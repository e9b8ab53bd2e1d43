"""More columns than rows, with no L1 or bounds: the coefficients lie in the span of the rows, a smaller space.

With X = S Q for orthonormal rows Q, the fit on the scores S gives the coefficients Q' b, and a ridge
that is the same in every direction is unchanged. This is the representer theorem for a linear kernel.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.backend import to_host
from jaxgd._design.storage import densified
from jaxgd._fitting.nonfinite import require_finite_cells
from jaxgd._fitting.problem import Problem, Solution
from jaxgd._objectives.layout import Layout
from jaxgd._objectives.penalties import Penalties
from jaxgd._solvers.cholesky import cholesky
from jaxgd._solvers.run import Settings

_RANK_TOLERANCE = 1e-14  # of the largest singular value; about 50 units in the last place
_QR_BLOCK = 32  # LAPACK's usual


class _Span(NamedTuple):
    scores: np.ndarray  # the rows, on an orthonormal basis of their span
    back: Callable[[np.ndarray], np.ndarray]  # from coefficients on that basis


class _Standardised(NamedTuple):
    """A copy of the rows that count."""

    cells: np.ndarray
    centre: np.ndarray
    scale: np.ndarray


def in_row_space(problem: Problem, settings: Settings, solve: Callable[[Problem, Settings], Solution]) -> Solution:
    """Solve by `solve` on the scores. Columns with no ridge get the solution of least standardised norm."""
    problem = replace(problem, spec=problem.spec.in_memory(X=to_host(problem.spec.data.X)))  # for LAPACK
    spec = problem.spec
    layout = spec.layout
    l2 = np.zeros(layout.n_features) if spec.penalties.l2 is None else spec.penalties.l2
    counted = slice(None) if spec.data.weights is None else spec.data.weights > 0
    X = _standardised(problem, counted, l2)
    is_ridged = l2 > 0
    unridged = _span(_by_singular_values, X.cells, ~is_ridged, layout.intercept)
    ridged = _span(_by_cholesky, X.cells, is_ridged, layout.intercept)
    rank = unridged.scores.shape[1]
    ridge = np.r_[np.zeros(rank), np.ones(ridged.scores.shape[1])]
    scores = np.zeros((spec.n_samples, len(ridge)))
    scores[counted, :rank] = unridged.scores
    scores[counted, rank:] = ridged.scores
    narrow = replace(
        spec.in_memory(X=scores),
        layout=Layout.shared(len(ridge), layout.n_outputs, layout.n_extras, layout.intercept),
        penalties=Penalties(l2=ridge),
        init=None,
        labels=["a combination of the columns"] * len(ridge),
    )
    found = solve(Problem.of(narrow), settings)

    intercept, on_scores, extras = narrow.layout.split(found.run.params)
    coef = np.zeros((layout.n_features, layout.n_outputs))
    coef[~is_ridged] = unridged.back(on_scores[:rank])
    coef[is_ridged] = ridged.back(on_scores[rank:])
    coef /= X.scale[:, None]
    run = found.run._replace(
        params=layout.join(intercept - X.centre @ coef, coef, extras),
        records=found.run.records[:, :2],
        method=f"{found.run.method} in the row space",
    )
    dependent: dict[int, list[int]] = {int(column): [] for column in np.flatnonzero(~is_ridged)[rank:]}
    return Solution(run, dependent, np.flatnonzero(layout.per_column(~is_ridged)).tolist() if found.unbounded else [])


def _standardised(problem: Problem, counted: slice | np.ndarray, l2: np.ndarray) -> _Standardised:
    """Columns with a ridge are scaled so that it is 1, and the others by their standard deviation."""
    X, _, weights, _ = problem.spec.data
    X = densified(X[counted])
    shares = np.full(len(X), 1 / len(X)) if weights is None else weights[counted] / weights.sum(dtype=float)
    has_intercept = problem.spec.layout.intercept
    with np.errstate(all="ignore"):
        # Subtracting a row first makes a constant column exactly zero.
        centre = X[shares.argmax()].astype(float) if has_intercept else np.zeros(X.shape[1])
        cells = X - centre
        mean = shares @ cells
        if not np.isfinite(mean).all():
            require_finite_cells(problem)
        if has_intercept:
            cells -= mean
            centre += mean
        scale = np.sqrt(l2 if l2.all() else np.where(l2 > 0, l2, shares @ cells**2))
        scale[scale == 0] = 1
        cells *= 1 / scale
    return _Standardised(cells, centre, scale)


def _span(
    method: Callable[[np.ndarray, bool], _Span], cells: np.ndarray, columns: np.ndarray, is_centred: bool
) -> _Span:
    if not columns.any():
        return _Span(cells[:, :0], lambda coef: coef)
    return method(cells if columns.all() else cells[:, columns], is_centred)


def _by_singular_values(matrix: np.ndarray, is_centred: bool) -> _Span:
    basis, values, scores = np.linalg.svd(matrix.T, full_matrices=False)
    rank = min(int(np.sum(values > _RANK_TOLERANCE * values[0])), len(matrix) - 1 if is_centred else len(matrix))
    return _Span(scores[:rank].T * values[:rank], lambda coef: basis[:, :rank] @ coef)


def _by_cholesky(matrix: np.ndarray, is_centred: bool) -> _Span:
    """Take S from X X' = S S'. That is far quicker, for columns whose ridge makes a larger basis harmless."""
    products = matrix @ matrix.T
    longest = products.diagonal().max()
    if is_centred:  # as if with a constant column, which the intercept makes needless, so that the rows are independent
        products += longest / len(matrix)
    factor = cholesky(products)
    lower = np.asarray(factor.lower)
    if not lower.diagonal().min() ** 2 > tolerances.SUSPECT_PIVOT * longest:
        return _by_householder(matrix)
    return _Span(np.tril(lower), lambda coef: (np.asarray(factor.half_solve(coef.T, transposed=True)) @ matrix).T)


def _by_householder(matrix: np.ndarray) -> _Span:
    """Take S from a QR factorisation, for rows that their products do not resolve."""
    from scipy.linalg import lapack

    rank = min(matrix.shape)
    packed, blocks, _ = lapack.dgeqrt(min(_QR_BLOCK, rank), matrix.T)

    def back(coef: np.ndarray) -> np.ndarray:
        return lapack.dgemqrt(packed[:, :rank], blocks, np.pad(coef, ((0, len(packed) - rank), (0, 0))))[0]

    return _Span(np.triu(packed[:rank]).T, back)
