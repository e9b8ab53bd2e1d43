"""Every route to a linear model's optimum gives the same answer and the same verdict."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from routes import EAGER, ROUTES, subsampled
from scipy import sparse

import jaxgd
from jaxgd import Status
from jaxgd._fitting import planner

GRADIENT = 1e-5  # what a gap of 1e-10, the default, allows
PENALTIES = {"plain": {}, "elastic net": {"l1": 0.02, "l2": 0.01}, "bounds": {"bounds": (-0.2, 0.3), "l2": 0.01}}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", oracle.SMOOTH)
def test_smooth_losses_reach_a_zero_gradient(name, route):
    X, y = oracle.problem(name)
    model = ROUTES[route](X, y, oracle.LOSSES[name])
    assert model.status == Status.CONVERGED
    assert oracle.violation(name, model, X, y) < GRADIENT


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("penalty", PENALTIES)
def test_weights_offsets_and_penalties(penalty, route):
    X, y = oracle.problem("poisson")
    random, given = np.random.default_rng(0), PENALTIES[penalty]
    rows = {"weights": 1.0 * random.poisson(2, len(y)), "offset": random.normal(0, 0.3, len(y))}
    model = ROUTES[route](X, y, "poisson", **rows, **given)
    lower, upper = given.get("bounds", (-np.inf, np.inf))
    strengths = {key: given.get(key, 0) for key in ("l1", "l2")}
    assert oracle.violation("poisson", model, X, y, lower=lower, upper=upper, **rows, **strengths) < GRADIENT


@pytest.mark.parametrize("route", ["damped Newton", "trust-region Newton", "subsampled", "Newton-CG", "L-BFGS"])
def test_the_result_names_the_route(route):
    assert route in ROUTES[route](*oracle.problem("poisson"), "poisson").method


def quietly(route, *args, **options):
    with warnings.catch_warnings(action="ignore", category=jaxgd.FitWarning):
        return ROUTES[route](*args, **options)


X, COIN = oracle.problem("logistic")
COUNTS = oracle.problem("poisson")[1]
LEVEL = np.arange(len(X)) < 6


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("loss", "y", "flag"), [("logistic", COIN, (1, 0)), ("poisson", COUNTS, (2e6, 3e6))], ids=["", "far"]
)
def test_a_level_with_no_events(loss, y, flag, route):
    model = quietly(route, np.c_[X, np.where(LEVEL, *flag)], y * ~LEVEL, loss)
    assert (model.status, model.unbounded) == (Status.LIMIT, [4])
    assert_allclose(model.coef[:4], oracle.newton(loss, X[6:], y[6:])[0], atol=1e-6)


@pytest.mark.parametrize("route", ROUTES)
def test_a_level_with_no_events_under_a_bound_that_lets_it_go(route):
    model = quietly(route, np.c_[X, LEVEL], COIN * ~LEVEL, "logistic", bounds=(None, 5))
    assert (model.status, model.unbounded) == (Status.LIMIT, [4])


@pytest.mark.parametrize("route", ROUTES)
def test_a_start_at_the_limit(route):
    start = np.r_[oracle.newton("logistic", X[6:], COIN[6:])[0], -50]
    assert quietly(route, np.c_[X, LEVEL], COIN * ~LEVEL, "logistic", init=start).unbounded == [4]


@pytest.mark.parametrize("route", ROUTES)
def test_complete_separation(route):
    if route in EAGER:
        with pytest.raises(jaxgd.NoOptimumError, match=r"separation.*column 0"):
            ROUTES[route](X, X[:, 0] > 0, "logistic")
    else:
        assert ROUTES[route](X, X[:, 0] > 0, "logistic").status == Status.UNBOUNDED


@pytest.mark.parametrize("route", ROUTES)
def test_nearly_separated_data_raises_no_alarm(route):
    y = 1.0 * (X[:, 0] > 0)
    flipped = np.argsort(np.abs(X[:, 0]))[[8, 11]]
    y[flipped] = 1 - y[flipped]
    model = ROUTES[route](X, y, "logistic")
    assert model.status == Status.CONVERGED
    assert oracle.violation("logistic", model, X, y) < GRADIENT


@pytest.mark.parametrize("route", ROUTES)
def test_collinear_and_constant_columns(route):
    model = quietly(route, np.c_[X, X[:, 0] - 1.8 * X[:, 2] + 32, np.full(len(X), 0.1)], COIN, "logistic")
    assert (model.status, model.dependent) == (Status.CONVERGED, [4, 5])
    assert_allclose(model.coef, [*oracle.newton("logistic", X, COIN)[0], 0, 0], atol=1e-6)


@pytest.mark.parametrize("route", EAGER)
def test_collinear_columns_with_bounds(route):
    """A copy of a column in use can take over its effect. A column that its bound holds at zero cannot."""
    model = quietly(route, np.c_[X[:, :2], X[:, 0]], COIN, "logistic", bounds=(0, None))
    assert model.dependent == [2]
    assert_allclose(model.coef[0] + model.coef[2], oracle.newton("logistic", X[:, :1], COIN)[0], rtol=1e-5)
    assert quietly(route, X[:, [0, 1, 1]], COIN, "logistic", bounds=(0, None)).dependent == []


@pytest.mark.parametrize("route", ROUTES)
def test_a_level_of_light_rows_gets_its_own_optimum(route):
    y = oracle.problem("gamma")[1] * np.exp(3 * LEVEL)
    model = ROUTES[route](np.c_[X, LEVEL], y, "gamma", weights=np.where(LEVEL, 1e-11, 1))
    expected = np.log(np.mean(y[LEVEL] / np.exp(model.intercept + X[LEVEL] @ model.coef[:4])))
    assert model.coef[4] == pytest.approx(expected, rel=1e-3)


def test_a_first_order_solver_names_a_level_with_no_events():
    with pytest.warns(jaxgd.FitWarning, match="column 4"):
        assert jaxgd.fit(np.c_[X, LEVEL], COIN * ~LEVEL, "logistic", solver=jaxgd.LBFGS()).status == Status.LIMIT


def panel(levels):
    random = np.random.default_rng(0)
    level, x = np.arange(6 * levels) % levels, random.standard_normal(6 * levels)
    return pd.DataFrame({"level": pd.Categorical(level), "x": x}), level, 1.0 + random.poisson(np.exp(0.3 * x))


@pytest.mark.parametrize("levels", [2100, 50_000])
def test_diagnoses_need_no_dense_hessian(levels):
    table, level, y = panel(levels)
    y *= level != 7
    table["of_level"] = np.random.default_rng(1).standard_normal(levels)[level]
    with pytest.warns(jaxgd.FitWarning):
        model = jaxgd.fit(table, y, "poisson")
    assert (model.method, model.unbounded, model.dependent) == ("Newton-CG", [6], [levels])
    # With an effect for each level, the slope solves the conditional likelihood's equation.
    shares = np.exp(model.coef[-2] * table.x)
    fitted = shares * (np.bincount(level, y) / np.bincount(level, shares))[level]
    assert abs(np.mean((y - fitted) * table.x)) < 1e-8
    assert_allclose(model.predict(table), fitted, atol=1e-6)


def test_empty_repeated_and_separating_columns_among_twenty_thousand():
    random = np.random.default_rng(0)
    columns = random.integers(0, 19_990, (120_000, 4))
    X = sparse.csr_array(
        (np.ones(columns.size), columns.ravel(), 4 * np.arange(len(columns) + 1)), (len(columns), 19_995)
    )
    X = sparse.hstack([X.multiply(random.uniform(0.5, 1.5, (len(columns), 1))).tocsc()] * 2).tocsc()[:, :20_000]
    y = (1.0 + random.poisson(1, len(columns))) * ~(columns == 100).any(axis=1)
    with pytest.warns(jaxgd.FitWarning):
        model = jaxgd.fit(X, y, "poisson")
    assert (model.unbounded, model.dependent) == ([100], list(range(19_990, 20_000)))


def ill_conditioned(condition):
    random = np.random.default_rng(0)
    basis = np.linalg.qr(random.standard_normal((600, 120)))[0]
    X = basis * np.geomspace(1, 1 / condition, 120) @ np.linalg.qr(random.standard_normal((120, 120)))[0]
    y = basis @ np.ones(120) + 0.01 * random.standard_normal(600)
    return X, y, np.linalg.lstsq(np.c_[np.ones(600), X], y)[1][0] / 1200


@pytest.mark.parametrize("route", ["Newton-CG", "L-BFGS"])
def test_an_ill_conditioned_fit_with_no_hessian_is_not_converged_too_soon(route):
    X, y, least = ill_conditioned(1e3)
    assert ROUTES[route](X, y).value == pytest.approx(least, rel=1e-8)


def test_a_fit_that_products_cannot_solve_gets_a_hessian(monkeypatch):
    monkeypatch.setattr(planner, "DENSE_LIMIT", 10)
    X, y, least = ill_conditioned(1e6)
    model = jaxgd.fit(X, y)
    assert (model.method, model.value) == ("trust-region Newton", pytest.approx(least, rel=1e-8))


def test_float32_inside_jit_claims_only_what_it_reaches():
    year = np.random.default_rng(0).uniform(2000, 2020, 2000)
    fit = jax.jit(lambda X, y: jaxgd.fit(X, y).status)
    assert fit(year[:, None] ** [1, 2, 3], np.sin(year / 4)) == Status.STALLED
    assert fit((year[:, None] - 2010) ** [1, 2, 3], np.sin(year / 4)) == Status.CONVERGED


def test_float32_inside_jit_finds_a_level_with_no_events():
    model = jax.jit(lambda X: jaxgd.fit(X, COIN * ~LEVEL, "logistic"))(np.c_[X, LEVEL])
    assert (model.status, model.unbounded.tolist()) == (Status.LIMIT, [False] * 4 + [True])


@pytest.mark.parametrize(
    ("function", "start", "status"),
    [
        (lambda x: x**4, 1.0, Status.CONVERGED),
        (lambda x: x**3 + x**4 / 4, 0.0, Status.LOCAL_MINIMUM),
        (lambda x: jnp.exp(-x), 0.0, Status.UNBOUNDED),
        (lambda x: 1 - jnp.exp(-(x**2)), 1000.0, Status.STALLED),
        (lambda x: (jnp.floor(x) - 3) ** 2, 0.5, Status.STALLED),
    ],
    ids=["flat minimum", "inflection", "no end", "plateau", "steps"],
)
def test_a_function_gets_the_same_verdict_inside_jit(function, start, status):
    try:
        outside = jaxgd.minimize(function, start).status
    except jaxgd.ConvergenceError as error:
        outside = error.result.status
    except jaxgd.NoOptimumError:
        outside = Status.UNBOUNDED
    with jax.enable_x64(True):
        inside = jax.jit(lambda start: jaxgd.minimize(function, start).status)(start)
    assert (outside, int(inside)) == (status, status)


def test_a_parameter_under_stop_gradient_stays():
    run = jaxgd.minimize(lambda p: (p[0] - jax.lax.stop_gradient(p[1])) ** 2 + (p[0] - 5) ** 2, np.array([0.0, 3.0]))
    assert run.params.tolist() == pytest.approx([4, 3])


def test_strict_jax_settings():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert np.isfinite(subsampled(X, COIN, "logistic").summary().stderr).all()
        slope = jax.grad(lambda a: jaxgd.minimize(lambda x: jnp.sum((x - a) ** 2), jnp.zeros(2)).params[0])(1.0)
    assert slope == pytest.approx(1)
