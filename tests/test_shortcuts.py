"""Each quick route gives the optimum, or hands over to the general one."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._core import xla_cpu
from jaxgd._design import numpy_rows as host_rows
from jaxgd._design import placement as rows
from jaxgd._fitting import cost_model


@pytest.mark.parametrize("penalty", [{}, {"l2": 0.1}, {"l1": 0.03}, {"bounds": (-0.2, 0.3)}], ids=str)
@pytest.mark.parametrize("name", oracle.SMOOTH)
def test_a_plain_small_fit_needs_no_general_solver(name, penalty):
    X, y = oracle.problem(name)
    weights = np.random.default_rng(0).poisson(2, len(X)).astype(float)
    given = np.where(weights[:, None] > 0, X, np.nan)
    if name == "multinomial" and penalty:
        penalty = penalty | {"l2": 0.01}  # or the classes' common shift may have no curvature
    model = jaxgd.fit(given, y, oracle.LOSSES[name], weights=weights, **penalty)
    assert model.method == "damped Newton"
    lower, upper = penalty.get("bounds", (-np.inf, np.inf))
    strengths = {key: penalty.get(key, 0) for key in ("l1", "l2")}
    assert oracle.violation(name, model, X, y, lower=lower, upper=upper, weights=weights, **strengths) < 1e-9
    assert model.history.value[-1] == model.value and (np.diff(model.history.value) <= 1e-12).all()


@pytest.mark.parametrize("seed", range(8))
def test_an_old_hessian_is_used_only_while_it_serves(seed):
    random = np.random.default_rng(seed)
    X = random.standard_t(4, (2000, 60)) + random.standard_normal((2000, 1))
    y = 1.0 * (random.logistic(size=2000) < X @ random.normal(0, 0.05 * (1 + seed), 60))
    model = jaxgd.fit(X, y, "logistic")
    assert model.method == "damped Newton"
    assert_allclose(model.coef, oracle.newton("logistic", X, y)[0], atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_a_lasso_on_correlated_or_too_many_columns(seed):
    random = np.random.default_rng(seed)
    X = random.standard_normal((40, 10 + 5 * seed)) + random.choice([0, 3, 30]) * random.standard_normal((40, 1))
    y, l1 = X[:, :3].sum(1) + random.standard_normal(40), 10 ** random.uniform(-4, -1)
    assert oracle.violation("squared", jaxgd.fit(X, y, l1=l1), X, y, l1=l1) < 1e-8


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("spread", [0, 4])
def test_a_wide_ridge_by_products_or_reflections(repeated, spread):
    random = np.random.default_rng(spread)
    X = random.standard_normal((40, 300)) * np.logspace(0, spread, 300) + 5
    X[1] = X[0] if repeated else X[1]
    y = random.standard_normal(40)
    left, values, right = np.linalg.svd(X - X.mean(0), full_matrices=False)
    expected = (y - y.mean()) @ left * values / (values**2 + 40 * 0.3) @ right
    assert_allclose(jaxgd.fit(X, y, l2=0.3).coef * X.std(0), expected * X.std(0), atol=1e-10)


@pytest.mark.parametrize("shift", [0.5, 1e7])
def test_wide_rows_in_place_unless_their_mean_is_large(shift, monkeypatch):
    for module, name in ((cost_model, "_SMALL_FIT_CELLS"), (host_rows, "KEPT_CELLS"), (rows, "KEPT_CELLS")):
        monkeypatch.setattr(module, name, 0)
    X, y = oracle.problem("squared", rows=2001, columns=110)
    X = np.round(X * 2**20) / 2**20  # so that the shift is exact
    model, A = jaxgd.fit(X + shift, y), np.column_stack([np.ones(len(X)), X])
    expected, residual = np.linalg.lstsq(A, y)[:2]
    assert_allclose(model.coef, expected[1:], atol=1e-10)
    errors = np.sqrt(np.diag(np.linalg.inv(A.T @ A)) * residual / (len(X) - 111))
    assert_allclose(model.summary().stderr[1:], errors[1:], rtol=1e-6)


def test_a_tight_loop_with_weights_and_an_offset(monkeypatch):
    monkeypatch.setattr(cost_model, "_SMALL_FIT_CELLS", 0)
    monkeypatch.setattr(xla_cpu, "TIGHT_WIDTH", 200)
    X, y = oracle.problem("poisson", rows=40_037)
    random = np.random.default_rng(0)
    weights, offset = random.poisson(2, len(X)), random.normal(0, 0.3, len(X))
    model = jaxgd.fit(X, y, "poisson", weights=weights, offset=np.where(weights > 0, offset, np.nan))
    assert oracle.violation("poisson", model, X, y, weights=weights, offset=offset) < 1e-7
