"""Every point of a path is optimal, and cross-validation scores what a loop of fits would."""

import pickle

import jax.numpy as jnp
import matplotlib
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model, model_selection, pipeline, preprocessing

import jaxgd
from jaxgd import InputError

matplotlib.use("Agg")


@pytest.mark.parametrize("name", ["squared", "logistic", "poisson", "multinomial", "negative_binomial"])
def test_every_point_is_optimal_and_the_first_is_the_last_at_zero(name):
    X, y = oracle.problem(name)
    path = jaxgd.fit_path(X, y, oracle.LOSSES[name], count=12, l2=0.01)
    for l1, model in zip(path.l1, map(path.model, range(len(path.l1))), strict=True):
        assert oracle.violation(name, model, X, y, l1=l1, l2=0.01) < 1e-8
    assert not path.coef[0].any() and jaxgd.fit(X, y, oracle.LOSSES[name], l1=0.999 * path.l1[0]).coef.any()
    assert path.best is None and pickle.loads(pickle.dumps(path)).model(3).value == path.model(3).value


@pytest.mark.parametrize("seed", range(8))
def test_least_squares_paths_on_awkward_columns(seed):
    random = np.random.default_rng(seed)
    rows, width = [(oracle.ROWS, 30), (40, 300)][seed % 2]
    X = random.standard_normal((rows, width)).cumsum(axis=1) * (random.random((rows, width)) < 0.7)
    X[:, 3], X[:, 4], X[:, 5] = X[:, 2], 7, X[:, 0] - X[:, 1] + 100
    y, weights = X[:, :8] @ random.standard_normal(8) + random.standard_normal(rows), random.integers(0, 3, rows)
    options = {"weights": weights, "offset": random.random(rows), "l2": 0.1 * (seed > 5)}
    path = jaxgd.fit_path(sparse.csr_array(X) if seed & 2 else X, y, ratio=1e-4, count=30, **options)
    for l1, model in zip(path.l1, map(path.model, range(len(path.l1))), strict=True):
        assert oracle.violation("squared", model, X, y, l1=l1, **options) < 1e-6 * path.l1[0]
        loss = np.average((model.predict(X, options["offset"]) - y) ** 2, weights=weights) / 2
        assert model.value == pytest.approx(
            loss + l1 * np.abs(model.coef).sum() + options["l2"] * model.coef @ model.coef / 2
        )


def test_a_path_with_a_kink():
    X, y = oracle.problem("quantile")
    path = jaxgd.fit_path(X, y, oracle.LOSSES["quantile"], count=4, cv=2)
    for l1, model in zip(path.l1, map(path.model, range(len(path.l1))), strict=True):
        assert model.value == pytest.approx(oracle.linear_program("quantile", X, y, l1=l1), rel=1e-8)


@pytest.mark.parametrize("cv", [model_selection.KFold(4), model_selection.TimeSeriesSplit(3)])
@pytest.mark.parametrize("loss", ["squared", lambda eta, y: jnp.abs(eta - y) ** 2 / 2])
def test_standardising_happens_inside_each_fold(cv, loss):
    X, y = oracle.problem("squared")
    X[:50] *= 5
    grid = [0.3, 0.1, 0.03, 0.003]
    path = jaxgd.fit_path(X, y, loss, l1=grid, cv=cv, standardize=True)
    scaled = (pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Lasso(l1, tol=1e-12)) for l1 in grid)
    errors = [-model_selection.cross_val_score(each, X, y, cv=cv, scoring="neg_mean_squared_error") for each in scaled]
    assert_allclose(path.cv_loss, np.mean(errors, axis=1) / 2, rtol=1e-8)
    assert path.best_l1 == grid[np.mean(errors, axis=1).argmin()]
    assert_allclose(path.best.coef, jaxgd.fit(X, y, l1=path.best_l1, standardize=True).coef, atol=1e-9)


def test_a_formula_with_clusters_and_the_pictures():
    frame = oracle.frame()
    options = {"offset": "log(exposure)", "count": 8}
    path = jaxgd.fit_path(frame, "count ~ x + region", "poisson", cv=4, clusters="small", **options)
    pairs = [(frame.small != each, frame.small == each) for each in set(frame.small)]
    assert_allclose(path.cv_loss, jaxgd.fit_path(frame, "count ~ x + region", "poisson", cv=pairs, **options).cv_loss)
    assert_allclose(jaxgd.plot.cross_validation(path).lines[0].get_ydata(), path.cv_loss)
    assert "x" in [line.get_label() for line in jaxgd.plot.path(path).lines]
    labels = jaxgd.plot.coefficients(path.best.summary(replicates=25)).get_yticklabels()
    assert [label.get_text() for label in labels] == path.columns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": [0.1, 0.2]}, "decreasing"),
        ({"cv": 1}, "cv must be"),
        ({"cv": "five"}, "cv must be"),
        ({"count": 0}, "count"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        jaxgd.fit_path(*oracle.problem("squared"), **options)


@pytest.mark.parametrize("shape", [(oracle.ROWS, 4), (20, 40)])
def test_a_bad_cell_is_named(shape):
    X, y = oracle.problem("squared", 0, *shape)
    X[5, 2] = np.nan
    with pytest.raises(InputError, match="row 5, column 2"):
        jaxgd.fit_path(X, y, cv=3)
