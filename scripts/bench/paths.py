"""Paths of 100 strengths, on centred columns in Fortran order, as the peers want them."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from scipy import special

import jaxgd
from bench.sessions import Session
from bench.timing import Contender, Workload, installed

COLUMNS_IN_USE = 50
MCP_GAMMA = 3.0
_THRESHOLDS = tuple(10.0 ** (-k / 2) for k in range(14, 29))  # from the default of glmnet and of adelie


def _design(random: np.random.Generator, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return X, and a signal that a few of its columns make."""
    rows, width = shape
    X = random.standard_normal((width, rows))
    for j in range(1, width):
        X[j] = 0.7 * X[j - 1] + 0.51**0.5 * X[j]
    X = X.T - X.mean(axis=1)
    return X, X[:, random.choice(width, COLUMNS_IN_USE, replace=False)] @ random.standard_normal(COLUMNS_IN_USE)


def _grid(X: np.ndarray, y: np.ndarray, ratio: float | None = None) -> np.ndarray:
    rows, width = X.shape
    return np.abs(y @ X).max() / rows * np.geomspace(1, ratio or (1e-2 if width > rows else 1e-3), 100)


def _lasso_peer(library: str, family: str, X: np.ndarray, y: np.ndarray, grid: np.ndarray, read: Callable) -> Contender:
    """`read` takes a row for each strength: the intercept, and then the coefficients."""
    run = Session(library, X, y, grid).runner(f"{library}_{family}", lambda found: read(found.reshape(len(grid), -1)))
    return Contender(library, run, _THRESHOLDS)


def lasso_path(shape: tuple[int, int], folds: int = 0) -> Workload:
    """An answer is (strengths, coefficients)."""
    random, (rows, width) = np.random.default_rng(0), shape
    X, signal = _design(random, shape)
    y = signal + signal.std() / 2 * random.standard_normal(rows)
    y -= y.mean()
    grid = _grid(X, y)
    splits = [(np.arange(rows) % folds != k, np.arange(rows) % folds == k) for k in range(folds)]
    splits = [tuple(map(np.flatnonzero, split)) for split in splits]

    def ours(_: None) -> tuple:
        path = jaxgd.fit_path(X, y, l1=grid, cv=splits or None, intercept=bool(folds))
        return ([path.best_l1], [path.best.coef]) if folds else (grid, path.coef)

    def scikit_learn() -> Iterator[Contender]:
        from sklearn import linear_model

        def run(tol: float) -> tuple:
            if not folds:
                return grid, linear_model.lasso_path(X, y, alphas=grid, tol=tol, max_iter=100_000)[1].T
            model = linear_model.LassoCV(alphas=grid, cv=splits, tol=tol, max_iter=100_000).fit(X, y)
            return [model.alpha_], [model.coef_]

        yield Contender(f"scikit-learn {'LassoCV' if folds else 'lasso_path'}", run)

    def celer() -> Iterator[Contender]:
        from celer import celer_path

        if not folds:
            yield Contender("celer", lambda tol: (grid, celer_path(X, y, "lasso", alphas=grid, tol=tol)[1].T))

    def glmnet() -> Iterator[Contender]:
        if not folds:
            yield _lasso_peer("glmnet", "gaussian", X, y, grid, lambda params: (grid, params[:, 1:]))

    def adelie() -> Iterator[Contender]:
        if not folds:
            yield _lasso_peer("adelie", "gaussian", X, y, grid, lambda params: (grid, params[:, 1:]))

    def excess(answer: tuple) -> float:
        """The worst along the path, as a share of what the whole path gains."""
        values = (
            np.mean((y - X @ coef) ** 2) / 2 + l1 * np.abs(coef).sum() - bounds()[l1]
            for l1, coef in zip(*answer, strict=True)
        )
        return float(max(values) / (np.mean(y**2) / 2 - min(bounds().values())))

    @cache
    def bounds() -> dict[float, float]:
        """Dual values. Any residuals give a lower bound, so a poor guess can only overstate an excess."""
        found = {}
        for l1, coef in zip(grid, jaxgd.fit_path(X, y, l1=grid, intercept=False).coef, strict=True):
            residual = y - X @ coef
            residual /= max(1, np.abs(residual @ X).max() / rows / l1)
            found[l1] = residual @ (y - residual / 2) / rows
        return found

    peers = [adelie, glmnet, celer, scikit_learn] if width > rows else [scikit_learn, adelie, glmnet, celer]
    return Workload(Contender("jaxgd", ours, [None]), installed(peers), excess)


def logistic_path(shape: tuple[int, int]) -> Workload:
    """An answer has a row for each strength: the intercept, and then the coefficients."""
    random = np.random.default_rng(0)
    X, signal = _design(random, shape)
    y = 1.0 * (random.logistic(size=len(X)) < 3 * signal / signal.std())
    grid = _grid(X, y)

    def ours(_: None, **options: object) -> np.ndarray:
        path = jaxgd.fit_path(X, y, "logistic", l1=grid, **options)
        return np.column_stack([path.intercept, path.coef])

    def adelie() -> Iterator[Contender]:
        yield _lasso_peer("adelie", "binomial", X, y, grid, lambda params: params)

    def glmnet() -> Iterator[Contender]:
        yield _lasso_peer("glmnet", "binomial", X, y, grid, lambda params: params)

    def values(params: np.ndarray) -> np.ndarray:
        eta = params[:, :1] + params[:, 1:] @ X.T
        return (np.logaddexp(0, eta) - y * eta).mean(1) + grid * np.abs(params[:, 1:]).sum(1)

    @cache
    def bounds() -> np.ndarray:
        """Dual values. Any residuals that sum to zero give a lower bound, so a poor guess only overstates an excess."""
        guess = ours(None, solver=jaxgd.Newton(), tol=1e-20)
        residuals = y - special.expit(guess[:, :1] + guess[:, 1:] @ X.T)
        variances = np.abs(residuals) * (1 - np.abs(residuals))
        residuals -= variances * (residuals.sum(1) / variances.sum(1))[:, None]
        residuals /= np.maximum(1, np.abs(residuals @ X).max(1) / len(y) / grid)[:, None]
        return (special.entr(np.abs(residuals)) + special.entr(1 - np.abs(residuals))).mean(1)

    def excess(params: np.ndarray) -> float:
        return float(np.max(values(params) - bounds()) / np.ptp(bounds()))

    return Workload(Contender("jaxgd", ours, [None]), installed([adelie, glmnet]), excess)


def mcp_path(shape: tuple[int, int]) -> Workload:
    """It has many local minima, so the excess is the gap to the nearest that a unit curvature would predict."""
    random = np.random.default_rng(0)
    X, signal = _design(random, shape)
    y = signal + signal.std() / 2 * random.standard_normal(len(X))
    y -= y.mean()
    grid = _grid(X, y, 0.02)

    def skglm() -> Iterator[Contender]:
        from skglm import datafits, penalties, solvers

        def run(tol: float) -> np.ndarray:
            solver = solvers.AndersonCD(tol=tol, fit_intercept=False)
            coef = np.zeros(X.shape[1])
            fitted = np.zeros(len(y))
            each = (penalties.MCPenalty(strength, MCP_GAMMA) for strength in grid)
            return np.array([solver.solve(X, y, datafits.Quadratic(), mcp, coef, fitted)[0].copy() for mcp in each])

        yield Contender("skglm", run)

    def excess(coef: np.ndarray) -> float:
        gradient = (coef @ X.T - y) @ X / len(y)
        pull = np.maximum(grid[:, None] - np.abs(coef) / MCP_GAMMA, 0)
        violation = np.where(coef == 0, np.maximum(np.abs(gradient) - pull, 0), gradient + pull * np.sign(coef))
        return float((violation**2).sum(1).max() / np.mean(y**2))

    ours = Contender("jaxgd", lambda _: jaxgd.fit_path(X, y, penalty="mcp", l1=grid).coef, [None])
    return Workload(ours, installed([skglm]), excess)
