"""The pictures of `jaxgd demo --plot`."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import jaxgd
from jaxgd import GradientDescent, plot
from jaxgd._core.backend import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def write(folder: Path) -> list[Path]:
    """Save each picture as a PNG file, and return their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for name, ax in _pictures().items():
        figure = ax.figure
        assert isinstance(figure, plot.plt.Figure)  # not a subfigure, which cannot be saved
        path = folder / f"{name}.png"
        figure.savefig(path, dpi=130)
        plot.plt.close(figure)
        written.append(path)
    return written


def _pictures() -> dict[str, "Axes"]:
    X, price, _ = jaxgd.datasets.boston()
    X = (X - X.mean(0)) / X.std(0, ddof=1)
    model = jaxgd.fit(X, price)
    return {
        "history": _learning_rates(X, price, model.value),
        **_straight_line(),
        "starts": _many_starts(),
        "fitted": _titled(plot.fitted(model, X, price), "Boston prices"),
        "residuals": _titled(plot.residuals(model, X, price), "Boston prices"),
    }


def _titled(ax: "Axes", title: str) -> "Axes":
    ax.set_title(title)
    return ax


def _learning_rates(X: np.ndarray, price: np.ndarray, minimum: float) -> "Axes":
    def descent(rate: float) -> jaxgd.Result:
        try:
            return jaxgd.fit(X, price, solver=GradientDescent(rate), max_steps=100)
        except jaxgd.ConvergenceError as error:
            assert error.result is not None
            return error.result

    rates = {0.01: "too small", 0.3: "right", 0.34: "too large"}
    runs = {f"rate {rate} ({verdict})": descent(rate) for rate, verdict in rates.items()}
    return _titled(plot.history(runs, floor=minimum), "Boston: three learning rates")


def _straight_line() -> dict[str, "Axes"]:
    """Return the pictures of a fit to noisy points on a line: of its slope alone, and with its intercept."""
    random = np.random.default_rng(0)
    x = random.normal(loc=0.6, scale=1, size=200)
    y = 0.1 * x + random.normal(loc=0, scale=0.03, size=len(x))

    def cost(p: dict) -> Array:
        return ((p["W"] * x + p.get("b", 0) - y) ** 2).mean() / 2

    slope = jaxgd.minimize(cost, {"W": 0.18}, solver=GradientDescent(0.1), max_steps=10)
    both = jaxgd.minimize(cost, {"W": 0.18, "b": 0.12}, solver=GradientDescent(0.3), max_steps=40)
    return {
        "cost_curve": _titled(plot.cost_curve(cost, slope), "One slope: ten steps of rate 0.1"),
        "contours": _titled(plot.contours(cost, both), "Slope and intercept"),
    }


def _many_starts() -> "Axes":
    def four_valleys(p: dict) -> Array:  # Himmelblau's function, tilted so that its minima differ
        return (p["x"] ** 2 + p["y"] - 11) ** 2 + (p["x"] + p["y"] ** 2 - 7) ** 2 + 2 * p["x"] + p["y"]

    run = jaxgd.minimize(four_valleys, {"x": 0, "y": 0}, bounds=(-5, 5), starts=64, solver=GradientDescent(0.002))
    return _titled(plot.contours(four_valleys, run), "The start decides the minimum: 64 starts")
