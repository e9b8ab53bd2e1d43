"""The results that every course on gradient descent begins with."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import GradientDescent

X, PRICE, NAMES = jaxgd.datasets.boston()
STANDARDISED = (X - X.mean(0)) / X.std(0, ddof=1)


@pytest.mark.parametrize("solver", [None, GradientDescent(0.1), GradientDescent()])
def test_parabola(solver):
    result = jaxgd.minimize(lambda x: x**2 + 6 * x + 8, 0.0, solver=solver)
    assert result.converged
    assert result.params == pytest.approx(-3, abs=1e-6)
    assert result.value == pytest.approx(-1, abs=1e-12)


def test_every_boston_iterate_equals_the_numpy_loop():
    theta, expected = np.ones(13), [np.ones(13)]
    for _ in range(10_000):
        theta -= 0.05 * STANDARDISED.T @ (STANDARDISED @ theta - PRICE) / len(PRICE)
        expected.append(theta.copy())
    model = jaxgd.fit(
        STANDARDISED, PRICE, intercept=False, init=np.ones(13), solver=GradientDescent(0.05), max_steps=10_000, tol=0
    )
    assert (model.steps, model.converged) == (10_000, True)
    assert_allclose(model.history.params, expected, rtol=0, atol=1e-10)
    costs = ((np.array(expected) @ STANDARDISED.T - PRICE) ** 2).mean(1) / 2
    assert_allclose(model.history.value, costs, rtol=1e-12)
    found = [model.coef[NAMES.index(name)] for name in ("CRIM", "RM", "LSTAT")]
    assert_allclose(found, [-0.929065, 2.676877, -3.747332], atol=5e-7)


def test_default_solver_on_raw_boston():
    model = jaxgd.fit(X, PRICE)
    assert_allclose(model.params, sm.OLS(PRICE, sm.add_constant(X)).fit().params, rtol=1e-9)
    assert 1 - np.var(PRICE - model.predict(X)) / np.var(PRICE) == pytest.approx(0.740643, abs=5e-7)


def test_boston_logistic_agrees_with_statsmodels():
    above = np.median(PRICE) < PRICE
    expected = sm.Logit(above, sm.add_constant(X)).fit(disp=0, tol=1e-12)
    model = jaxgd.fit(X, above, "logistic")
    assert_allclose(model.params, expected.params, rtol=1e-7)
    assert_allclose(model.predict(X), expected.predict(), atol=1e-8)


@pytest.mark.parametrize("intercept", [False, True])
def test_one_slope_costs_less_at_each_step(intercept):
    random = np.random.default_rng(0)
    x = random.normal(0, 0.55, 1000)
    y = 0.1 * x + 0.3 * intercept + random.normal(0, 0.03, 1000)
    model = jaxgd.fit(x, y, intercept=intercept, init=[0.18], solver=GradientDescent(0.1), max_steps=10)
    W, b = 0.18, 0.0
    for _ in range(10):
        error = W * x + b - y
        W, b = W - 0.1 * np.mean(error * x), b - 0.1 * intercept * np.mean(error)
    assert (model.steps, model.converged) == (10, False)
    assert (np.diff(model.history.value) < 0).all()
    assert_allclose([model.coef[0], model.intercept], [W, b], atol=1e-13)


@pytest.mark.parametrize("max_steps", [None, 5])
def test_a_rate_that_diverges_explains_itself(max_steps):
    with pytest.raises(jaxgd.ConvergenceError, match=r"limit of 6\.4e-06.*column 9.*standardise") as caught:
        jaxgd.fit(X, PRICE, intercept=False, solver=GradientDescent(0.05), max_steps=max_steps)
    assert caught.value.result.status == jaxgd.Status.DIVERGED
    assert 2 / np.linalg.eigvalsh(X.T @ X / len(X))[-1] == pytest.approx(6.4e-6, rel=0.01)


def test_a_run_that_only_looks_flat_is_not_converged():
    model = jaxgd.fit(X, PRICE, intercept=False, solver=GradientDescent(6e-6), max_steps=400_000)
    assert 1 - model.history.value[-1] / model.history.value[-2] < 1e-6
    assert not model.converged
    with pytest.raises(jaxgd.ConvergenceError, match="Not converged after 100,000 steps"):
        jaxgd.fit(STANDARDISED * 1e-7, PRICE, intercept=False, solver=GradientDescent(0.05))
