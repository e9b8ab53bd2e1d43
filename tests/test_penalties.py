import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from oracle import KINKED, LOSSES, ROWS, SMOOTH
from scipy import optimize

import jaxgd


def everything(seed):
    random = np.random.default_rng(seed)
    return {"weights": random.exponential(size=ROWS), "offset": random.normal(0, 0.3, ROWS)}


L1 = np.array([0.01, 0.0, 0.02, 0.5])


@pytest.mark.parametrize("name", SMOOTH)
def test_every_penalty_at_once(name):
    for seed in range(3):
        (X, y), options = oracle.problem(name, seed), everything(seed)
        model = jaxgd.fit(X, y, LOSSES[name], l1=L1, l2=0.02, bounds=(-0.2, 2), **options)
        assert oracle.violation(name, model, X, y, l1=L1, l2=0.02, lower=-0.2, upper=2, **options) < 1e-8
        assert not model.coef[3].any()


@pytest.mark.parametrize("name", KINKED)
def test_every_penalty_at_once_with_a_kink(name):
    for seed in range(3):
        (X, y), options = oracle.problem(name, seed), everything(seed)
        model = jaxgd.fit(X, y, LOSSES[name], l1=L1, bounds=(-0.2, 2), **options)
        expected = oracle.linear_program(name, X, y, l1=L1, bounds=(-0.2, 2), **options)
        assert oracle.kinked_objective(name, model, X, y, l1=L1, **options) == pytest.approx(expected, abs=1e-10)
        assert model.coef[3] == 0


def group_violation(name, model, X, y, groups, l1):
    g, g0 = oracle.gradient(name, model, X, y)
    worst = np.abs(g0).max()
    for label in set(groups):
        members = np.array(groups) == label
        coef, strength = model.coef[members], l1 * np.sqrt(members.sum())
        if coef.any():
            worst = max(worst, np.abs(g[members] + strength * coef / np.linalg.norm(coef)).max())
        else:
            worst = max(worst, np.linalg.norm(g[members]) - strength)
    return worst


@pytest.mark.parametrize("name", ["logistic", "multinomial"])
def test_group_lasso(name):
    groups, dropped = ["a", "b", "a", "b"], set()
    for seed, l1 in enumerate([0.001, 0.02, 0.1, 0.3, 3]):
        X, y = oracle.problem(name, seed)
        X *= [1, 0.1, 10, 0.3]
        model = jaxgd.fit(X, y, name, l1=l1, groups=groups)
        assert group_violation(name, model, X, y, groups, l1) < 1e-7
        dropped.add(int((model.coef.reshape(4, -1) == 0).all(1).sum()))
    assert dropped == {0, 2, 4}


def test_standardize_penalises_the_standardised_coefficients():
    (X, y), weights = oracle.problem("logistic"), everything(0)["weights"]
    X = X * [1e3, 1, 1e-4, 7] + 50
    mean = np.average(X, 0, weights)
    spread = np.average((X - mean) ** 2, 0, weights) ** 0.5
    options = {"l1": 0.02, "l2": 0.1, "weights": weights}
    by_hand = jaxgd.fit((X - mean) / spread, y, "logistic", **options)
    assert_allclose(jaxgd.fit(X, y, "logistic", standardize=True, **options).coef * spread, by_hand.coef, atol=1e-8)


def test_non_negative_least_squares():
    X, y = oracle.problem("squared")
    model = jaxgd.fit(X, y, bounds=(0, None), intercept=False)
    assert_allclose(model.coef, optimize.nnls(X, y)[0], atol=1e-12)


def wide(rows=60, columns=3000):
    X, y = oracle.problem("squared", rows=rows, columns=columns)
    return X * 10 ** np.random.default_rng(1).uniform(-0.5, 0.5, columns), y


@pytest.mark.parametrize("l1", [0.3, 1e-4])
def test_lasso_with_far_more_columns_than_rows(l1):
    X, y = wide()
    model = jaxgd.fit(X, y, l1=l1)
    assert oracle.violation("squared", model, X, y, l1=l1) < 1e-7 * l1
    assert 0 < np.count_nonzero(model.coef) < 60


def test_a_quantile_lasso_with_more_columns_than_rows():
    X, y = wide(columns=100)
    model = jaxgd.fit(X, y, LOSSES["quantile"], l1=0.02)
    assert model.value == pytest.approx(oracle.linear_program("quantile", X, y, l1=0.02), abs=1e-10)


def test_wide_group_lasso():
    (X, y), groups = wide(), np.arange(3000) // 4
    assert group_violation("squared", jaxgd.fit(X, y, l1=0.5, groups=groups), X, y, groups, 0.5) < 1e-7


def test_wide_ridge_equals_the_kernel_form():
    X, y = wide()
    centred = X - X.mean(0)
    expected = centred.T @ np.linalg.solve(centred @ centred.T + 60 * 0.5 * np.eye(60), y - y.mean())
    assert_allclose(jaxgd.fit(X, y, l2=0.5).coef, expected, atol=1e-12)


def test_wide_and_dense_in_a_box_needs_no_hessian():
    X, y = wide()
    model = jaxgd.fit(X, y, l2=1.0, bounds=(-2e-3, 2e-3))
    assert oracle.violation("squared", model, X, y, l2=1.0, lower=-2e-3, upper=2e-3) < 1e-6


def test_wide_with_no_penalty_interpolates_and_says_so():
    X, y = wide()
    with pytest.warns(jaxgd.FitWarning, match="depend on others"):
        assert_allclose(jaxgd.fit(X, y).predict(X), y, atol=1e-9)


def test_a_hessian_past_the_limit_is_refused():
    X, y = wide(columns=9000)
    with pytest.raises(jaxgd.InputError, match="8,192 parameters"):
        jaxgd.fit(X, y, "absolute", bounds=(-1, 1))
