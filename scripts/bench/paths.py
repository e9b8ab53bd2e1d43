"""Lasso paths on centred columns in Fortran order, as the peers want them. An answer is (strengths, coefficients)."""

from collections.abc import Iterator
from functools import cache

import numpy as np

import jaxgd
from bench.timing import Contender, Workload, installed


def lasso_path(shape: tuple[int, int], folds: int = 0) -> Workload:
    random, (rows, width) = np.random.default_rng(0), shape
    X = random.standard_normal((width, rows))
    for j in range(1, width):
        X[j] = 0.7 * X[j - 1] + 0.51**0.5 * X[j]
    X = X.T - X.mean(axis=1)
    signal = X[:, random.choice(width, 50, replace=False)] @ random.standard_normal(50)
    y = signal + signal.std() / 2 * random.standard_normal(rows)
    y -= y.mean()
    grid = np.abs(y @ X).max() / rows * np.geomspace(1, 1e-2 if width > rows else 1e-3, 100)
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

    peers = [celer, scikit_learn] if width > rows else [scikit_learn, celer]
    return Workload(Contender("jaxgd", ours, [None]), installed(peers), excess)
