"""`jaxgd demo`: the textbook results, on the Boston housing data."""

import importlib.util
import time
from collections.abc import Callable

import numpy as np

import jaxgd
from jaxgd._core.summary import table_text


def run() -> None:
    X, y, names = jaxgd.datasets.boston()
    _parabola()
    _least_squares((X - X.mean(0)) / X.std(0, ddof=1), y, names)
    _raw_columns(dict(zip(names, X.T, strict=True)), y)
    print(
        "\nData: Harrison and Rubinfeld (1978). Column B is a race-based variable; "
        "the set serves here only as a numerical benchmark."
    )


def _parabola() -> None:
    print("1. x^2 + 6x + 8")
    for label, solver in (("gradient descent", jaxgd.GradientDescent(0.1)), ("the default solver", None)):
        result = jaxgd.minimize(lambda x: x**2 + 6 * x + 8, 0.0, solver=solver)
        print(f"   by {label}: x = {result.params:.6f}. {result.message}")


def _least_squares(X: np.ndarray, y: np.ndarray, names: list[str]) -> None:
    print("\n2. Boston prices: standardised columns, no intercept. Descent is 10,000 steps of rate 0.05.\n")
    textbook = {"init": np.ones(13), "solver": jaxgd.GradientDescent(0.05), "max_steps": 10_000, "tol": 0}
    methods: dict[str, Callable[[], np.ndarray]] = {
        "descent": lambda: jaxgd.fit(X, y, intercept=False, **textbook).coef,  # type: ignore
        "normal equations": lambda: np.linalg.solve(X.T @ X, X.T @ y),
        "default solver": lambda: jaxgd.fit(X, y, intercept=False).coef,
    }
    if importlib.util.find_spec("sklearn"):
        from sklearn.linear_model import LinearRegression

        methods["scikit-learn"] = lambda: LinearRegression(fit_intercept=False).fit(X, y).coef_
    columns = []
    for method in methods.values():
        times = []
        for _ in range(6):
            began, coef = time.perf_counter(), method()
            times.append(1e3 * (time.perf_counter() - began))
        columns.append([*(f"{value:.6f}" for value in coef), f"{times[0]:.2f}", f"{np.median(times[1:]):.2f}"])
    labels = [*names, "first call, ms", "later calls, ms"]
    print(table_text([["", *methods], *map(list, zip(labels, *columns, strict=True))]))


def _raw_columns(X: dict[str, np.ndarray], y: np.ndarray) -> None:
    print("\n3. The raw columns, whose scales differ a thousandfold")
    try:
        jaxgd.fit(X, y, intercept=False, solver=jaxgd.GradientDescent(0.05))
    except jaxgd.ConvergenceError as error:
        print(f"   rate 0.05: {error}")
    model = jaxgd.fit(X, y)
    explained = 1 - np.var(y - model.predict(X)) / np.var(y)
    print(f"   default solver: R^2 = {explained:.6f}, intercept {model.intercept:.6f}. {model.message}")
    above = y > np.median(y)
    model = jaxgd.fit(X, above, "logistic")
    right = np.mean(model.classify(X) == above)
    print(f"   logistic, price above the median: log loss {model.value:.6f}, {right:.1%} right. {model.message}")
