"""`jaxgd demo`: the textbook results, on the Boston housing data."""

import importlib.util
import time
from collections.abc import Callable

import numpy as np

import jaxgd
from jaxgd._core.summary import table_text

_RATE = 0.05  # of gradient descent on the Boston data
_STEPS = 10_000
_TIMED_CALLS = 6  # the first, which compiles, and enough more for a median
_MILLISECONDS = 1e3  # in a second


def run() -> None:
    """Print the three examples."""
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
    print(f"\n2. Boston prices: standardised columns, no intercept. Descent is {_STEPS:,} steps of rate {_RATE}.\n")
    start = np.ones(X.shape[1])
    descent = jaxgd.GradientDescent(_RATE)
    methods: dict[str, Callable[[], np.ndarray]] = {
        "descent": lambda: jaxgd.fit(X, y, intercept=False, init=start, solver=descent, max_steps=_STEPS, tol=0).coef,
        "normal equations": lambda: np.linalg.solve(X.T @ X, X.T @ y),
        "default solver": lambda: jaxgd.fit(X, y, intercept=False).coef,
    }
    if importlib.util.find_spec("sklearn"):
        from sklearn.linear_model import LinearRegression

        methods["scikit-learn"] = lambda: LinearRegression(fit_intercept=False).fit(X, y).coef_
    columns = [_timed_column(method) for method in methods.values()]
    labels = [*names, "first call, ms", "later calls, ms"]
    print(table_text([["", *methods], *map(list, zip(labels, *columns, strict=True))]))


def _timed_column(method: Callable[[], np.ndarray]) -> list[str]:
    """Return a method's coefficients, the time of its first call, and the median time of the later ones."""
    times = []
    for _ in range(_TIMED_CALLS):
        began = time.perf_counter()
        coef = method()
        times.append(_MILLISECONDS * (time.perf_counter() - began))
    return [*(f"{value:.6f}" for value in coef), f"{times[0]:.2f}", f"{np.median(times[1:]):.2f}"]


def _raw_columns(X: dict[str, np.ndarray], y: np.ndarray) -> None:
    print("\n3. The raw columns, whose scales differ a thousandfold")
    try:
        jaxgd.fit(X, y, intercept=False, solver=jaxgd.GradientDescent(_RATE))
    except jaxgd.ConvergenceError as error:
        print(f"   rate {_RATE}: {error}")
    model = jaxgd.fit(X, y)
    explained = 1 - np.var(y - model.predict(X)) / np.var(y)
    print(f"   default solver: R^2 = {explained:.6f}, intercept {model.intercept:.6f}. {model.message}")
    above = y > np.median(y)
    model = jaxgd.fit(X, above, "logistic")
    right = np.mean(model.classify(X) == above)
    print(f"   logistic, price above the median: log loss {model.value:.6f}, {right:.1%} right. {model.message}")
