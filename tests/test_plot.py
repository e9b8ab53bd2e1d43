import matplotlib
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxgd
from jaxgd import plot
from jaxgd.cli.app import app

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plot.plt.close("all")


def parabola(x):
    return x**2 + 6 * x + 8


def test_cost_curve_and_history_show_the_run():
    run = jaxgd.minimize(parabola, 0.0, solver=jaxgd.GradientDescent(0.1), max_steps=5)
    given = plot.plt.subplots()[1]
    assert plot.cost_curve(parabola, run, given) is given
    curve, steps, _ = given.lines
    assert_allclose(curve.get_ydata(), parabola(curve.get_xdata()))
    assert_allclose(steps.get_xdata(), 3 * 0.8 ** np.arange(6) - 3)

    ax = plot.history({"_cost in $\\oops$": run, "other": run})
    ax.figure.canvas.draw()  # which would fail if the label were read as TeX
    assert len(ax.get_legend().get_texts()) == 2
    assert_allclose(ax.lines[0].get_ydata(), run.history.value)
    with pytest.raises(jaxgd.InputError, match="of 2 parameter"):
        plot.contours(parabola, run)


def test_paths_take_the_colour_of_their_minimum():
    def wells(p):
        return (p[0] ** 2 - 1) ** 2 + 0.3 * p[0] + p[1] ** 2

    run = jaxgd.minimize(wells, [1, 1], starts=[[-1.2, 1], [1.2, 1], [-1.1, -1]])
    assert [line.get_color() for line in plot.contours(wells, run).lines[:6:2]] == ["C0", "C1", "C0"]


def test_fitted_and_residuals_of_a_classifier():
    X, y = oracle.problem("logistic")
    labels = np.where(y, "yes", "no")
    model = jaxgd.fit(X, labels, "logistic")
    assert_allclose(plot.fitted(model, X, labels).collections[0].get_offsets().T, [model.predict(X), y])
    assert_allclose(plot.residuals(model, X, labels).collections[0].get_offsets()[:, 1], y - model.predict(X))


def test_the_demo_writes_its_pictures(tmp_path):
    assert CliRunner().invoke(app, ["demo", "--plot", str(tmp_path / "new")]).exit_code == 0
    assert [plot.plt.imread(path).std() > 0 for path in (tmp_path / "new").glob("*.png")] == [True] * 6
