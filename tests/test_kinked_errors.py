"""Standard errors for a loss with a kink: Powell's sandwich, and the bootstrap where that has too little to go on."""

import re
from functools import partial

import jax.numpy as jnp
import kink_coverage
import numpy as np
import pytest
from bench import simulated
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.regression.quantile_regression import hall_sheather

import jaxgd
from jaxgd._inference import kinks

ROWS = 8000
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((ROWS, 2)) * [1, 50] + [0, 100]
NOISE = RANDOM.standard_normal(ROWS)
Y = X[:, 0] + NOISE * np.exp(X[:, 0] / 3)
WEIGHTS = RANDOM.integers(1, 4, ROWS)
A = np.c_[np.ones(ROWS), X]
QUANTILE = jaxgd.losses.quantile(0.7)


def powell(model, window, weights=1, clusters=None):
    """The covariance by the textbook's formula, and the rows of the window that each parameter rests on."""
    residual = Y - A @ model.params
    density = weights * (np.abs(residual) < window) / (2 * window)
    bread = np.linalg.inv(A.T * density @ A)
    scores = (weights * np.where(residual > 0, -0.7, 0.3))[:, None] * A
    if clusters is not None:
        scores = np.array([scores[clusters == each].sum(0) for each in np.unique(clusters)])
    parts = density[:, None] * (A @ bread) ** 2
    return bread @ scores.T @ scores @ bread, parts.sum(0) ** 2 / (parts**2).sum(0)


def window_of(summary):
    return float(re.search(r"within (\S+) of a kink", summary.notes[0])[1])


@pytest.fixture
def round_window(monkeypatch):
    monkeypatch.setattr(kinks, "windows", lambda *_: [0.125])


@pytest.mark.parametrize("weights", [np.ones(ROWS), WEIGHTS])
def test_against_the_formula(round_window, weights):
    model = jaxgd.fit(X, Y, QUANTILE, weights=weights)
    summary = model.summary()
    covariance, rows = powell(model, 0.125, weights)
    assert summary.cov == "robust" and window_of(summary) == 0.125
    assert f"as few as {rows.min() / 2:.0f} degrees" in summary.notes[0]
    assert_allclose(summary.stderr, covariance.diagonal() ** 0.5, rtol=2e-3)  # a row that is fitted has either slope
    assert_allclose(summary.upper, model.params + stats.t.ppf(0.975, rows / 2) * summary.stderr)
    assert_allclose(summary.pvalue, 2 * stats.t.sf(np.abs(model.params / summary.stderr), rows / 2), rtol=1e-6)


def test_clusters(round_window):
    model = jaxgd.fit(X, Y, QUANTILE)
    clusters = np.arange(ROWS) % 400
    covariance = powell(model, 0.125, clusters=clusters)[0] * 400 / 399 * (ROWS - 1) / (ROWS - 3)
    assert_allclose(model.summary(clusters=clusters).stderr, covariance.diagonal() ** 0.5, rtol=5e-3)


def test_the_window_holds_hall_and_sheathers_share():
    model = jaxgd.fit(X, Y, QUANTILE)
    inside = np.abs(Y - model.predict(X)) < window_of(model.summary())
    assert_allclose(inside.mean(), 2 * hall_sheather(ROWS, 0.7), rtol=0.11)


def test_against_the_asymptotic_variance_of_a_median():
    summary = jaxgd.fit(X, NOISE, "absolute").summary()
    assert_allclose(summary.stderr, np.sqrt(np.pi / 2 * np.linalg.inv(A.T @ A).diagonal()), rtol=0.12)


def test_columns_that_need_no_scaling():
    signs = 2 * np.sign(X - X.mean(0))
    summary = jaxgd.fit(signs, NOISE, "absolute", intercept=False).summary()
    assert_allclose(summary.stderr, np.sqrt(np.pi / 2 / (4 * ROWS)), rtol=0.12)


@pytest.mark.parametrize(("tau", "noise", "unequal"), [(0.5, "normal", False), (0.25, "skewed", True)])
def test_intervals_cover(tau, noise, unequal):
    make = partial(kink_coverage.sample, np.random.default_rng(1), 4000, noise, tau, unequal)
    coverage, share = kink_coverage.coverage(make, tau, trials=100)
    assert share == 1 and 0.92 < coverage.mean() < 0.98


def test_counts_are_repeated_rows():
    counted = jaxgd.fit(X, Y, QUANTILE, weights=WEIGHTS).summary(counts=True)
    repeated = jaxgd.fit(X.repeat(WEIGHTS, axis=0), Y.repeat(WEIGHTS), QUANTILE).summary()
    assert_allclose(counted.stderr, repeated.stderr, rtol=0.05)


def test_units_change_nothing():
    plain = jaxgd.fit(X, Y, QUANTILE).summary()
    assert_allclose(
        jaxgd.fit(X * 1e-9, Y * 1e7, QUANTILE).summary().stderr, plain.stderr * [1e7, 1e16, 1e16], rtol=0.05
    )


def test_every_way_of_giving_the_same_problem(round_window):
    def own(eta, y):
        return jnp.where(y > eta, 0.7, -0.3) * (y - eta)

    expected = jaxgd.fit(X, Y, QUANTILE).summary().stderr
    found = [
        jaxgd.fit(X, Y, own).summary(),
        jaxgd.fit(X, Y, own).summary("classical"),
        jaxgd.fit_batches(lambda: [(X, Y)], QUANTILE).summary(),
        jaxgd.fit_curve(lambda params, A: A @ params, A, Y, np.zeros(3), loss=QUANTILE).summary(),
    ]
    with simulated.accelerator(), simulated.small_thresholds():
        found.append(jaxgd.fit(X, Y, QUANTILE).summary())
    for summary in found:
        assert summary.cov == "robust"
        assert_allclose(summary.stderr, expected, rtol=2e-3)


def test_a_hinge_with_a_ridge_agrees_with_the_bootstrap():
    model = jaxgd.fit(X, Y > 0, "hinge", l2=1e-3)
    assert model.summary().cov == "robust"
    assert_allclose(model.summary().stderr, model.summary("bootstrap", replicates=100).stderr, rtol=0.25)


@pytest.mark.parametrize(
    ("X", "y"),
    [(X[:40], Y[:40]), (1.0 * (X > 0.5), np.round(NOISE)), (np.c_[X, np.arange(ROWS) < 8], Y)],
    ids=["few rows", "ties", "a rare level"],
)
def test_too_little_near_the_kink_brings_the_bootstrap(X, y):
    summary = jaxgd.fit(X, y, "absolute").summary(replicates=20)
    assert summary.cov == "bootstrap" and "so few distinct rows" in summary.notes[1]


@pytest.mark.parametrize("cov", ["robust", "bootstrap"])
def test_a_repeated_column_changes_no_other_error(cov):
    with pytest.warns(jaxgd.FitWarning, match="depend on others"):
        twice = jaxgd.fit(np.c_[X, X[:, 0]], Y, QUANTILE).summary(cov, replicates=25)
    once = jaxgd.fit(X, Y, QUANTILE).summary(cov, replicates=25)
    assert_allclose(twice.stderr, [*once.stderr, np.nan], rtol=0.05)


def test_a_bootstrap_with_only_a_redundant_column():
    with pytest.warns(jaxgd.FitWarning, match="constant"):
        model = jaxgd.fit(np.zeros((ROWS, 1)), Y, intercept=False)
    assert np.isnan(model.summary("bootstrap", replicates=20).stderr).all()
