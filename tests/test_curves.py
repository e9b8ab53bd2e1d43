import json

import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxgd

X = np.linspace(0, 5, 200)
NOISE = np.random.default_rng(0).standard_normal(200)
Y = 3 * np.exp(-0.8 * X) + 0.05 * NOISE
START = {"rate": 3, "size": 1}


def decay(p, x):
    return p["size"] * jnp.exp(-p["rate"] * x)


def by_scipy(residuals, start, **options):
    return optimize.least_squares(residuals, start, ftol=1e-15, xtol=1e-15, gtol=1e-15, jac="3-point", **options).x


def test_named_parameters_weights_and_predict():
    weights, y = np.exp(NOISE), Y.copy()
    weights[0], y[0] = 0, np.nan
    curve = jaxgd.fit_curve(decay, X, y, START, weights=weights)
    rate, size = by_scipy(lambda p: weights**0.5 * (p[1] * np.exp(-p[0] * X) - Y), [1, 1])
    assert_allclose(curve.predict([0.5, 7]), size * np.exp(-rate * np.array([0.5, 7])), rtol=1e-7)


def test_bounds():
    curve = jaxgd.fit_curve(decay, X, Y, START, bounds=({"rate": 1}, None))
    assert curve.params["rate"] == 1
    assert curve.params["size"] == pytest.approx(np.exp(-X) @ Y / np.exp(-2 * X).sum())


def test_a_robust_loss():
    y = Y + 5 * (np.arange(200) % 20 == 0)
    curve = jaxgd.fit_curve(decay, X, y, START, loss=jaxgd.losses.huber(0.1))
    expected = by_scipy(lambda p: p[1] * np.exp(-p[0] * X) - y, [1, 1], loss="huber", f_scale=0.1)
    assert_allclose(list(curve.params.values()), expected, rtol=1e-6)


@pytest.mark.parametrize("starts", [None, 4])
def test_a_loss_with_a_kink(starts):
    A, y = oracle.problem("quantile")
    curve = jaxgd.fit_curve(
        lambda p, A: p[0] + A @ p[1:], A, y, np.zeros(5), loss=oracle.LOSSES["quantile"], starts=starts
    )
    assert curve.value == pytest.approx(oracle.linear_program("quantile", A, y), abs=1e-9)


@pytest.mark.parametrize("power", [2, 0.5])
def test_a_dose_of_zero_where_autodiff_gives_nan(power):
    def hill(p, table):
        return p[0] / (1 + (table["dose"] / p[1]) ** p[2])

    curve = jaxgd.fit_curve(hill, pd.DataFrame({"dose": X}), 2 / (1 + (X / 1.5) ** 0.8), [1, 1, power])
    assert_allclose(curve.params, [2, 1.5, 0.8], rtol=1e-9)


def test_two_equal_terms_part():
    y = np.exp(-0.3 * X) + np.exp(-3 * X)
    curve = jaxgd.fit_curve(lambda p, x: jnp.exp(-p[0] * x) + jnp.exp(-p[1] * x), X, y, [1, 1])
    assert_allclose(np.sort(curve.params), [0.3, 3], rtol=1e-8)


def test_many_starts_find_the_frequency():
    y = np.sin(7 * X) + 0.1 * NOISE
    curve = jaxgd.fit_curve(lambda p, x: p[0] * jnp.sin(p[1] * x), X, y, [1, 1], bounds=([0.1, 0], [3, 12]), starts=40)
    assert_allclose(curve.params, by_scipy(lambda p: p[0] * np.sin(p[1] * X) - y, [1, 7]), rtol=1e-7)
    assert len(curve.minima) > 3


def test_a_plateau_is_not_a_fit():
    with pytest.raises(jaxgd.ConvergenceError, match="plateau"):
        jaxgd.fit_curve(lambda p, x: p[0] * jnp.exp(-((x - p[1]) ** 2)), X, -Y, [1e-3, 1e9 + 0.3])


@pytest.mark.parametrize("centred", [False, True], ids=["pointwise", "depends on all the points"])
def test_very_many_points(centred):
    def model(p, x, xp=jnp):
        return p[0] * xp.exp(-p[1] * (x - centred * x.mean()))

    x = np.linspace(0, 5, 200_001)
    y = 3 * np.exp(-0.8 * x) + 0.05 * np.random.default_rng(0).standard_normal(len(x))
    expected = by_scipy(lambda p: model(p, x, np) - y, [1, 1])
    assert_allclose(jaxgd.fit_curve(model, x, y, [1, 2]).params, expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[1:]}, "predictions of shape"),
        ({"y": np.where(X > 4.99, np.nan, Y)}, "y holds NaN at row 199"),
        ({"x": np.where(X > 4.99, np.nan, X)}, "x holds NaN at row 199"),
        ({"fun": lambda p, x: np.exp(p["rate"]) * x}, "jax.numpy"),
        ({"fun": lambda x, a, b: a * x + b}, "first argument"),
        ({"loss": "negative_binomial", "y": X}, "no parameters of its own"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(jaxgd.InputError, match=message):
        jaxgd.fit_curve(**{"fun": decay, "x": X, "y": Y, "init": START} | changes)


@pytest.mark.parametrize("index", range(27))
def test_nist_to_six_digits_from_both_starts(shared, index):
    problem = json.loads((shared / "data" / "nist_nonlinear.json").read_text())[index]
    y = eval(problem["response"], {"np": np, "y": np.array(problem["y"])})
    for start in ("start1", "start2"):
        curve = jaxgd.fit_curve(
            lambda b, x: eval(problem["model"], {"np": jnp, "b": b, "x": x}), problem["x"], y, problem[start]
        )
        assert_allclose(curve.params, problem["certified_params"], rtol=1e-6, err_msg=problem["name"])
    if problem["certified_rss"] > 1e-20:  # Lanczos1 is an exact fit
        assert_allclose(curve.summary().stderr, problem["certified_sd"], rtol=1e-5, err_msg=problem["name"])
