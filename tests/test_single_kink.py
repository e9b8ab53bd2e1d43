"""The interior-point route, against SciPy's linear programming and the optimality conditions."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, sparse

import jaxgd
from jaxgd.losses import quantile

ROWS = 12_000  # enough for a sample to be fitted first


def least_quantile_loss(X, y, tau, weights):
    A = sparse.csr_array(np.column_stack([np.ones(len(y)), X]) * weights[:, None])
    dual = optimize.linprog(
        -y * weights, A_eq=A.T, b_eq=np.zeros(A.shape[1]), bounds=(tau - 1, tau), method="highs-ipm"
    )
    return -dual.fun / weights.sum()


def case(kind, rows):
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, 3))
    noise = random.standard_t(3, rows)
    weights = np.ones(rows)
    if kind == "unequal noise":
        noise *= np.exp(1.5 * X[:, 0])
    if kind == "a rare level":
        X[:, 2] = np.isin(np.arange(rows), [5, 6, 7])
    if kind == "heavy-tailed columns":
        X = random.standard_cauchy(X.shape)
    if kind == "weights":
        weights = random.lognormal(0, 2, rows) * (random.random(rows) < 0.8)
    y = X @ [1, -2, 0.5] + noise
    if kind == "ties":
        X = 1.0 * (X > 0)
        y = random.poisson(1 + X[:, 0]).astype(float)
    order = np.argsort(y) if kind == "sorted" else slice(None)
    return X[order], y[order], weights


@pytest.mark.parametrize("rows", [200, ROWS])
@pytest.mark.parametrize("kind", ["unequal noise", "a rare level", "heavy-tailed columns", "weights", "ties", "sorted"])
@pytest.mark.parametrize("tau", [0.5, 0.9])
def test_the_value_is_the_linear_programs(tau, kind, rows):
    X, y, weights = case(kind, rows)
    model = jaxgd.fit(X, y, quantile(tau), weights=weights)
    residual = y - X @ model.coef - model.intercept
    assert model.method == "interior point"
    assert model.value == pytest.approx(np.average(residual * (tau - (residual < 0)), weights=weights), rel=1e-12)
    assert model.value == pytest.approx(least_quantile_loss(X, y, tau, weights), rel=1e-9)


@pytest.mark.parametrize("rows", [200, ROWS])
def test_a_users_loss_with_a_slope_and_a_kink_of_its_own_for_each_row(rows):
    X, y, _ = case("plain", rows)
    cost = np.random.default_rng(1).uniform(1, 5, rows)

    def loss(eta, y):
        amount, cost = y
        return 7 + cost * jnp.maximum(0.2 * (2 * amount - eta), 0.8 * (eta - 2 * amount))

    model = jaxgd.fit(X, (y, cost), loss, offset=X[:, 0] ** 2)
    least = least_quantile_loss(X, 2 * y - X[:, 0] ** 2, 0.2, cost)
    assert model.method == "interior point"
    assert model.value == pytest.approx(7 + least * cost.mean(), rel=1e-10)


@pytest.mark.parametrize("rows", [200, ROWS])
def test_a_support_vector_machine_meets_its_optimality_conditions(rows):
    X, y, _ = case("plain", rows)
    model = jaxgd.fit(X, y > 1, "hinge", l2=0.01)
    signed = np.column_stack([np.ones(rows), X]) * np.where(y > 1, 1, -1)[:, None]
    margins = signed @ model.params
    on_margin = abs(margins - 1) < 1e-7
    pull = rows * 0.01 * np.r_[0, model.coef] - signed[(margins < 1) & ~on_margin].sum(0)
    assert model.method == "interior point"
    assert optimize.lsq_linear(signed[on_margin].T, pull, (0, 1), "bvls").cost < 1e-12


def test_the_answer_follows_a_change_of_units_and_ignores_how_wild_an_outlier_is():
    X, y, _ = case("plain", ROWS + 1)
    y[0] = 100
    expected = jaxgd.fit(X, y, "absolute").coef
    assert jaxgd.fit(X * 1e8, y * 1e-20, "absolute").coef == pytest.approx(expected * 1e-28, rel=1e-7, abs=0)
    assert jaxgd.fit(X + 1e4, y + 1e6, "absolute").coef == pytest.approx(expected, rel=1e-7)
    assert jaxgd.fit(X, np.r_[1e14, y[1:]], "absolute").coef == pytest.approx(expected, rel=1e-7)


def test_a_second_kink_that_the_pilot_sample_misses_is_not_ignored():
    X, y, _ = case("plain", ROWS)
    width = np.zeros(ROWS)
    width[1:40] = 3

    def loss(eta, y):
        return jnp.maximum(jnp.abs(eta - y[0]), y[1])

    model = jaxgd.fit(X, (y, width), loss)
    # max(|r|, w) is the mean of |r - w| and |r + w|.
    least = 2 * least_quantile_loss(np.vstack([X, X]), np.r_[y - width, y + width], 0.5, np.ones(2 * ROWS))
    assert model.value == pytest.approx(least, rel=1e-9)


def test_collinear_columns_are_still_named():
    X, y, _ = case("plain", ROWS)
    with pytest.warns(jaxgd.FitWarning, match="column 3"):
        model = jaxgd.fit(np.column_stack([X, X[:, 0] - X[:, 1]]), y, "absolute")
    assert model.coef == pytest.approx([*jaxgd.fit(X, y, "absolute").coef, 0], abs=1e-6)


@pytest.mark.parametrize("rows", [4, 200, ROWS])
@pytest.mark.parametrize("seed", range(3))
def test_an_exact_fit_has_a_summary(seed, rows):
    X = np.random.default_rng(seed).standard_normal((rows, 3))
    summary = jaxgd.fit(X, X @ [1, 2, 3], "absolute").summary("none")
    assert summary.estimate == pytest.approx([0, 1, 2, 3], abs=1e-9)
