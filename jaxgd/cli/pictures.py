"""The pictures of `jaxgd demo --plot`."""

from pathlib import Path
from typing import Any

import numpy as np

import jaxgd
from jaxgd import GradientDescent, plot


def write(folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for name, ax in _pictures().items():
        written.append(folder / f"{name}.png")
        ax.figure.savefig(written[-1], dpi=130)
        plot.plt.close(ax.figure)
    return written


def _pictures() -> dict[str, Any]:
    random = np.random.default_rng(0)
    x = random.normal(0.6, 1, 200)
    y = 0.1 * x + random.normal(0, 0.03, 200)
    X, price, _ = jaxgd.datasets.boston()
    X = (X - X.mean(0)) / X.std(0, ddof=1)

    def slope(p: dict) -> Any:
        return ((p["W"] * x + p.get("b", 0) - y) ** 2).mean() / 2

    def four_valleys(p: dict) -> Any:  # Himmelblau's function, tilted so that its minima differ
        return (p["x"] ** 2 + p["y"] - 11) ** 2 + (p["x"] + p["y"] ** 2 - 7) ** 2 + 2 * p["x"] + p["y"]

    def descent(rate: float) -> jaxgd.Result:
        try:
            return jaxgd.fit(X, price, solver=GradientDescent(rate), max_steps=100)
        except jaxgd.ConvergenceError as error:
            return error.result

    model = jaxgd.fit(X, price)
    rates = {
        f"rate {rate} ({word})": descent(rate)
        for rate, word in ((0.01, "too small"), (0.3, "right"), (0.34, "too large"))
    }
    one = jaxgd.minimize(slope, {"W": 0.18}, solver=GradientDescent(0.1), max_steps=10)
    two = jaxgd.minimize(slope, {"W": 0.18, "b": 0.12}, solver=GradientDescent(0.3), max_steps=40)
    many = jaxgd.minimize(four_valleys, {"x": 0, "y": 0}, bounds=(-5, 5), starts=64, solver=GradientDescent(0.002))
    pictures = {
        "history": (plot.history(rates, floor=model.value), "Boston: three learning rates"),
        "cost_curve": (plot.cost_curve(slope, one), "One slope: ten steps of rate 0.1"),
        "contours": (plot.contours(slope, two), "Slope and intercept"),
        "starts": (plot.contours(four_valleys, many), "The start decides the minimum: 64 starts"),
        "fitted": (plot.fitted(model, X, price), "Boston prices"),
        "residuals": (plot.residuals(model, X, price), "Boston prices"),
    }
    for ax, title in pictures.values():
        ax.set_title(title)
    return {name: ax for name, (ax, _) in pictures.items()}
