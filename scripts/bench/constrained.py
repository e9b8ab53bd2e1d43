"""Linear models under linear constraints. An answer is the coefficients, after any intercept."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from scipy import optimize, sparse, special

import jaxgd
from bench.timing import Contender, Workload, installed


def _columns(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    X = random.standard_normal(shape[::-1])
    for j in range(1, len(X)):
        X[j] = 0.7 * X[j - 1] + 0.51**0.5 * X[j]
    return np.ascontiguousarray(X.T)


def _excess(objective: Callable, start: np.ndarray, rows: optimize.LinearConstraint) -> Callable[[Any], float]:
    """A broken constraint is charged at twice its multiplier, which makes the penalty exact."""
    A, lower, upper = rows.A, rows.lb, rows.ub
    is_equality = lower == upper
    rules = [
        {"type": kind, "fun": lambda w, of=of: A[of] @ w - lower[of], "jac": lambda w, of=of: A[of]}
        for kind, of in (("eq", is_equality), ("ineq", ~is_equality))
        if of.any()
    ]
    best = cache(
        lambda: optimize.minimize(
            objective, start, jac=True, method="SLSQP", constraints=rules, tol=1e-14, options={"maxiter": 300}
        )
    )

    def excess(w: np.ndarray) -> float:
        broken = np.abs(A @ w - np.clip(A @ w, lower, upper))
        charge = 2 * np.abs(best().multipliers) @ np.r_[broken[is_equality], broken[~is_equality]]
        return float((objective(w)[0] + charge - best().fun) / abs(objective(0 * start)[0] - best().fun))

    return excess


def least_squares(shape: tuple[int, int], simplex: bool) -> Workload:
    """The coefficients are on the simplex, or else rising."""
    random, (n_rows, width) = np.random.default_rng(0), shape
    X = _columns(random, shape)
    few = random.exponential(size=width) * (random.random(width) < 0.15)
    y = X @ (few / few.sum() if simplex else (few.cumsum() / few.sum() - 0.5) / 10) + random.standard_normal(n_rows)
    if simplex:
        options = {"bounds": (0, None), "constraints": optimize.LinearConstraint(np.ones(width), 1, 1)}
        rows = optimize.LinearConstraint(
            np.r_[np.ones((1, width)), np.eye(width)], np.r_[1, np.zeros(width)], np.r_[1, np.full(width, np.inf)]
        )
    else:
        rows = optimize.LinearConstraint(np.diff(np.eye(width), axis=0), 0)
        options = {"constraints": rows}
    gram, correlation = X.T @ X / n_rows, y @ X / n_rows

    def osqp() -> Iterator[Contender]:
        from osqp import OSQP

        def run(tol: float) -> np.ndarray:
            solver = OSQP()
            problem = (sparse.csc_matrix(np.triu(X.T @ X / n_rows)), -y @ X / n_rows, sparse.csc_matrix(rows.A))
            solver.setup(
                *problem, rows.lb.copy(), rows.ub.copy(), eps_abs=tol, eps_rel=tol, polishing=True, verbose=False
            )
            return solver.solve(raise_error=False).x

        yield Contender("a Gram matrix and OSQP", run)

    def objective(w: np.ndarray) -> tuple[float, np.ndarray]:
        return w @ gram @ w / 2 - correlation @ w, gram @ w - correlation

    ours = Contender("jaxgd", lambda _: jaxgd.fit(X, y, intercept=False, **options).coef, [None])
    return Workload(ours, installed([osqp]), _excess(objective, np.full(width, 1 / width), rows))


def logistic(shape: tuple[int, int], inequalities: int) -> Workload:
    """The rows are random, and about half of them bind."""
    random, (n_rows, width) = np.random.default_rng(0), shape
    X = _columns(random, shape)
    y = 1.0 * (random.logistic(size=n_rows) < X @ random.normal(0, 0.3, width))
    A = random.standard_normal((inequalities, width))

    def glum() -> Iterator[Contender]:
        from glum import GeneralizedLinearRegressor

        def run(tol: float) -> np.ndarray:
            options = {"A_ineq": -A, "b_ineq": np.zeros(inequalities), "gradient_tol": tol, "max_iter": 1000}
            model = GeneralizedLinearRegressor(family="binomial", alpha=0, **options).fit(X, y)
            return np.r_[model.intercept_, model.coef_]

        yield Contender("glum", run)

    def cvxpy() -> Iterator[Contender]:
        import cvxpy as cp

        def run(_: None) -> np.ndarray:
            intercept, coef = cp.Variable(), cp.Variable(width)
            eta = X @ coef + intercept
            cp.Problem(cp.Minimize((cp.sum(cp.logistic(eta)) - y @ eta) / n_rows), [A @ coef >= 0]).solve()
            return np.r_[intercept.value, coef.value]

        yield Contender("cvxpy", run, [None])

    def objective(w: np.ndarray) -> tuple[float, np.ndarray]:
        eta = w[0] + X @ w[1:]
        residuals = special.expit(eta) - y
        return np.mean(np.logaddexp(0, eta) - y * eta), np.r_[residuals.mean(), residuals @ X / n_rows]

    def ours(_: None) -> np.ndarray:
        return jaxgd.fit(X, y, "logistic", constraints=optimize.LinearConstraint(A, 0)).params

    rows = optimize.LinearConstraint(np.pad(A, [(0, 0), (1, 0)]), 0)
    return Workload(
        Contender("jaxgd", ours, [None]), installed([glum, cvxpy]), _excess(objective, np.zeros(width + 1), rows)
    )
