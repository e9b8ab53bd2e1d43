"""Workloads with factors or sparse entries, and the bootstrap."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize, sparse, special

import jaxgd
from bench.linear import Linear
from bench.timing import Contender, Workload, installed
from jaxgd._inference.resampling import Resampling

ROOT = Path(__file__).resolve().parents[2]


def _least(X: Any, loss: Callable[[np.ndarray], tuple], l2: float) -> Callable[[np.ndarray], float]:
    """The excess of an answer (intercept first), against SciPy's optimum. `loss` gives each row's value and slope."""
    scale = 1 / np.sqrt(np.r_[1, np.ravel(X.power(2).mean(axis=0)) + l2])

    def objective(params: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = loss(X @ params[1:] + params[0])
        return value.mean() + l2 * params[1:] @ params[1:] / 2, np.r_[
            slope.mean(), slope @ X / len(slope) + l2 * params[1:]
        ]

    def scaled(x: np.ndarray, free: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(x * free)
        return value, gradient * free

    options = {"ftol": 0, "gtol": 1e-11, "maxcor": 60}
    best, null = (
        optimize.minimize(scaled, 0 * scale, args=(free,), jac=True, method="L-BFGS-B", options=options).fun
        for free in (scale, np.arange(len(scale)) == 0)
    )
    return lambda params: float((objective(params)[0] - best) / (null - best))


def claims(file: str) -> Workload:
    import pandas as pd

    table = pd.read_parquet(ROOT / file)
    table = table.assign(
        VehAge=table.VehAge.clip(0, 20), DrivAge=table.DrivAge.clip(0, 90), Density=np.log(table.Density)
    )
    factors = ["Area", "VehPower", "VehAge", "DrivAge", "VehBrand", "VehGas", "Region"]
    X = table[["BonusMalus", "Density", *factors]].astype(dict.fromkeys(factors, "category"))
    y, offset = table.ClaimNb.to_numpy(float), np.log(table.Exposure.to_numpy())

    def glum() -> Iterator[Contender]:
        from glum import GeneralizedLinearRegressor

        def run(tol: float) -> np.ndarray:
            model = GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True, gradient_tol=tol)
            return np.r_[model.fit(X, y, offset=offset).intercept_, model.coef_]

        yield Contender("glum", run)

    dummies = [sparse.csr_array(pd.get_dummies(X[name], drop_first=True).to_numpy()) for name in factors]
    expanded = sparse.hstack([sparse.csr_array(X.iloc[:, :2].to_numpy()), *dummies], format="csr", dtype=float)
    excess = _least(expanded, lambda eta: (np.exp(eta + offset) - y * eta, np.exp(eta + offset) - y), 0)
    ours = Contender("jaxgd", lambda _: jaxgd.fit(X, y, "poisson", offset=offset).params, [None])
    return Workload(ours, installed([glum]), excess)


def sparse_logistic(shape: tuple[int, int], entries: int, l2: float, skew: float) -> Workload:
    """With `skew` above 1, the entries are ones and a few columns hold most of them, as with words."""
    random, (rows, width) = np.random.default_rng(0), shape
    columns = (random.random(rows * entries) ** skew * width).astype(np.int32)
    values = random.standard_normal(len(columns)) if skew == 1 else np.ones(len(columns))
    X = sparse.csr_array((values, columns, np.arange(rows + 1, dtype=np.int32) * entries), shape)
    X.sum_duplicates()
    eta = X @ random.normal(0, 1.5 / entries**0.5, width)
    y = 1.0 * (random.logistic(size=rows) < eta - eta.mean())

    def scikit_learn() -> Iterator[Contender]:
        from sklearn.linear_model import LogisticRegression

        for solver in ("newton-cg", "lbfgs"):

            def run(tol: float, solver: str = solver) -> np.ndarray:
                model = LogisticRegression(C=1 / (l2 * rows), solver=solver, tol=tol, max_iter=1000).fit(X, y)
                return np.r_[model.intercept_, model.coef_[0]]

            yield Contender(f"scikit-learn {solver}", run)

    excess = _least(X, lambda eta: (np.logaddexp(0, eta) - y * eta, special.expit(eta) - y), l2)
    ours = Contender("jaxgd", lambda _: jaxgd.fit(X, y, "logistic", l2=l2).params, [None])
    return Workload(ours, installed([scikit_learn]), excess)


def bootstrap(shape: tuple[int, int], replicates: int) -> Workload:
    """Every contender draws the same resamples. The excess is the worst among one replicate in 25."""
    work = Linear("logistic", shape)
    X, y = work.X, work.y

    def weights() -> Iterator[np.ndarray]:
        return map(Resampling.of(np.ones(len(y)), None, False, 0).draw, range(replicates))

    def scikit_learn() -> Iterator[Contender]:
        from sklearn.linear_model import LogisticRegression

        def run(tol: float) -> np.ndarray:
            models = (
                LogisticRegression(C=np.inf, solver="newton-cholesky", tol=tol).fit(X, y, each) for each in weights()
            )
            return np.array([np.r_[model.intercept_, model.coef_[0]] for model in models])

        yield Contender("scikit-learn in a loop", run)

    def statsmodels() -> Iterator[Contender]:
        import statsmodels.api as sm

        def run(tol: float) -> np.ndarray:
            A = sm.add_constant(X)
            options = {"tol": tol, "disp": 0, "skip_hessian": True, "start_params": sm.Logit(y, A).fit(disp=0).params}
            picks = (np.repeat(np.arange(len(y)), each.astype(int)) for each in weights())
            return np.array([sm.Logit(y[rows], A[rows], check_rank=False).fit(**options).params for rows in picks])

        yield Contender("statsmodels in a loop, warm started", run)

    checks = [
        _least(
            sparse.csr_array(X[rows]),
            lambda eta, y=y[rows]: (np.logaddexp(0, eta) - y * eta, special.expit(eta) - y),
            0,
        )
        for rows in (np.repeat(np.arange(len(y)), each.astype(int)) for each in list(weights())[::25])
    ]
    ours = Contender(
        "jaxgd", lambda _: jaxgd.fit(X, y, "logistic").summary("bootstrap", replicates=replicates).draws, [None]
    )
    return Workload(
        ours,
        installed([scikit_learn, statsmodels]),
        lambda draws: max(check(draw) for check, draw in zip(checks, draws[::25], strict=True)),
    )
