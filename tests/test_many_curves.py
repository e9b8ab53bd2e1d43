"""`fit_curves` against SciPy's fit to each curve."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from bench.nonlinear import peak, peaks
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import jaxgd
from jaxgd import FitWarning, InputError, Status
from jaxgd._fitting import many_curves

X, Y, INIT = peaks(300)
TIGHT = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}


def by_scipy(model, x, y, start, **options):
    params, covariance = optimize.curve_fit(lambda x, *params: model(params, x, np), x, y, start, **TIGHT | options)
    return params, np.sqrt(covariance.diagonal())


def assert_as_scipy(fits, index, expected):
    params, stderr = expected
    assert_allclose((fits.params[index] - params) / stderr, 0, atol=1e-3)
    assert_allclose(fits.stderr[index], stderr, rtol=1e-4)


def test_every_curve_has_scipys_estimates_and_errors():
    fits = jaxgd.fit_curves(peak, X, Y, INIT)
    assert fits.converged.all() and (fits.status == Status.CONVERGED).all()
    for index in range(len(Y)):
        assert_as_scipy(fits, index, by_scipy(peak, X, Y[index], INIT[index]))
    assert_allclose(fits.value, ((peak(fits.params.T[..., None], X, np) - Y) ** 2).mean(1) / 2)


def test_weights_leave_points_out_and_each_curve_may_have_its_own_x():
    random = np.random.default_rng(1)
    x = X + random.normal(0, 0.02, Y.shape)
    weights = random.uniform(0.5, 2, Y.shape) * (random.random(Y.shape) < 0.9)
    holed_x, holed_y = np.where(weights > 0, [x, Y], np.nan)
    fits = jaxgd.fit_curves(peak, pd.DataFrame(holed_x), holed_y, INIT, weights=weights)
    for index in range(0, len(Y), 15):
        kept = weights[index] > 0
        sigma = weights[index, kept] ** -0.5
        assert_as_scipy(fits, index, by_scipy(peak, x[index, kept], Y[index, kept], INIT[index], sigma=sigma))


def test_shared_weights_masked_points_and_a_curve_with_none():
    weights = np.linspace(1, 2, 100)
    masked = np.ma.masked_array(Y[:3], np.arange(100) < [[0], [10], [100]])
    with pytest.warns(FitWarning, match="1 of 3"):
        fits = jaxgd.fit_curves(peak, X, masked, INIT[:3], weights=weights)
    assert_as_scipy(fits, 1, by_scipy(peak, X[10:], Y[1, 10:], INIT[1], sigma=weights[10:] ** -0.5))
    assert fits.status[2] == Status.BAD_START and np.isnan(fits.params[2]).all()
    shared = jaxgd.fit_curves(peak, X, Y[:3], INIT[:3], weights=weights)
    assert_as_scipy(shared, 0, by_scipy(peak, X, Y[0], INIT[0], sigma=weights**-0.5))


@pytest.mark.filterwarnings("ignore::jaxgd.FitWarning")
def test_curves_of_pure_noise_end():
    random = np.random.default_rng(0)
    random.uniform(size=32)
    x, noise = np.linspace(0, 4, 30), random.normal(0, 0.05, (32, 30))
    fits = jaxgd.fit_curves(lambda p, x: peak((*p, 0), x), x, noise, np.tile([1, 2, 0.3], (32, 1)))
    assert (fits.status != Status.RUNNING).all()
    assert (fits.value <= (noise**2).mean(1) / 2 * (1 + 1e-9)).all()


@pytest.mark.parametrize("units", [1e3, 1e4, 1e6])
def test_a_curve_that_runs_off_along_a_valley_is_not_converged(units):
    def decay(p, x, xp=jnp):
        return p[0] * xp.exp(-p[1] * x) + p[2]

    x = np.linspace(0, 4, 30)
    y = units * (decay([3, np.linspace(0.5, 2, 12)[:, None], 1], x, np) + np.random.default_rng(0).normal(0, 0.05, 30))
    with pytest.warns(FitWarning):
        fits = jaxgd.fit_curves(decay, x, y, np.tile([1, 1, 0], (12, 1)))
    best = np.array([by_scipy(decay, x, row, [3 * units, 1, units])[0] for row in y])
    assert_allclose(fits.params[fits.converged], best[fits.converged], rtol=1e-5)
    with pytest.raises(jaxgd.ConvergenceError, match="has grown huge"):
        jaxgd.fit_curve(decay, x, y[~fits.converged][-1], np.array([1, 1, 0]))


def test_a_fit_that_is_ill_conditioned_or_ignores_its_scale_has_not_run_off():
    years = np.arange(1990, 2020.0)
    y = np.sin(years / 5)
    cubic = jaxgd.fit_curve(lambda p, powers: powers @ p, np.vander(years, 4), y, np.zeros(4))
    assert cubic.value == pytest.approx(np.linalg.lstsq(np.vander(years - 2005, 4), y)[1][0] / 60, rel=1e-5)
    x = np.linspace(0.1, 4, 30)
    y = 2 * x / (1 + x) + y / 100
    ratio = jaxgd.fit_curve(lambda p, x: p[0] * x / (p[1] + p[2] * x), x, y, np.array([1, 0, 1]))
    expected, _ = by_scipy(lambda p, x, _: p[0] * x / (p[1] + x), x, y, [2, 1])
    assert_allclose(ratio.params[:2] / ratio.params[2], expected, rtol=1e-6)


def test_a_bad_curve_spoils_no_other():
    y, init = Y.copy(), INIT.copy()
    y[3, 40] = np.nan
    init[5, 2] = np.nan
    init[7, 1] = 500  # so far off that the peak has no effect
    with pytest.warns(FitWarning, match="3 of 300 curves did not converge: 3, 5, 7"):
        fits = jaxgd.fit_curves(peak, X, y, init)
    assert fits.status[[3, 5, 7]].tolist() == [Status.BAD_START, Status.BAD_START, Status.STALLED]
    assert np.isnan(fits.params[[3, 5]]).all() and np.isnan(fits.stderr[[3, 5, 7]]).all()
    assert_array_equal(fits.params[fits.converged], jaxgd.fit_curves(peak, X, Y, INIT).params[fits.converged])


def test_curves_that_the_batches_leave_are_fitted_alone(monkeypatch):
    expected = jaxgd.fit_curves(peak, X, Y, INIT)
    monkeypatch.setattr(many_curves, "_ROUNDS", (5,))
    fits = jaxgd.fit_curves(peak, X, Y, INIT)
    assert fits.converged.all()
    assert_allclose(fits.params, expected.params, atol=1e-5)
    assert_allclose(fits.stderr, expected.stderr, rtol=1e-4)


def test_bounds_hold_and_a_fixed_parameter_is_not_counted():
    lower, upper = np.array([0, -5, 0.8, 1]), np.array([20, 5, 5, 1])
    fits = jaxgd.fit_curves(peak, X, Y[:20], INIT[:20], bounds=(lower, upper))
    at_bound = fits.params[:, 2] == 0.8
    assert fits.converged.all() and 0 < at_bound.sum() < 20 and (fits.params[:, 3] == 1).all()
    assert np.isnan(fits.stderr[at_bound]).all() and np.isnan(fits.stderr[:, 3]).all()
    for index in range(20):
        options = {"bounds": (lower[:3], upper[:3]), "jac": "3-point"}
        params, stderr = by_scipy(lambda p, x, xp: peak((*p, 1), x, xp), X, Y[index], INIT[index, :3], **options)
        assert_allclose(fits.params[index, :3], params, atol=1e-4)
        assert at_bound[index] or np.allclose(fits.stderr[index, :3], stderr, rtol=1e-3)


def test_a_dose_of_zero_has_no_derivative_but_is_fitted_in_batches(monkeypatch):
    def hill(p, dose, xp=jnp):
        return p[0] / (1 + (dose / p[1]) ** p[2])

    dose = np.r_[0, np.geomspace(0.01, 100, 11)]
    y = hill([10, np.geomspace(0.3, 3, 30)[:, None], 0.8], dose) + np.random.default_rng(0).normal(0, 0.1, (30, 12))
    monkeypatch.delattr(many_curves, "_fit_alone")
    fits = jaxgd.fit_curves(hill, dose, y, np.tile([9, 1, 0.9], (30, 1)))
    for index in range(30):
        assert_as_scipy(fits, index, by_scipy(hill, dose, y[index], [9, 1, 0.9], bounds=(0, 99)))


def test_a_pytree_with_many_parameters_is_least_squares():
    basis = np.cos(np.outer(X, np.arange(1, 11)) / 3)
    init = {"coef": np.zeros((5, 10)), "level": 0}
    fits = jaxgd.fit_curves(lambda p, x: x["basis"] @ p["coef"] + p["level"], {"basis": basis}, Y[:5], init)
    expected = np.linalg.lstsq(np.c_[basis, np.ones(100)], Y[:5].T)[0].T
    assert_allclose(np.c_[fits.params["coef"], fits.params["level"]], expected, atol=1e-6)
    assert fits.stderr["coef"].shape == (5, 10) and fits.stderr["level"].shape == (5,)


def test_parameters_that_only_act_together_get_no_errors():
    y = np.outer([1, 2], X) + Y[:2, ::-1] / 100
    fits = jaxgd.fit_curves(lambda p, x: (p[0] + p[1]) * x, X, y, np.ones((2, 2)))
    assert_allclose(fits.params.sum(1), y @ X / (X @ X))
    assert np.isnan(fits.stderr).all()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"y": Y[0]}, "a row for each curve"),
        ({"init": INIT[0]}, "there are 300 curves"),
        ({"y": Y[:4], "init": [1, 0, 1, 0]}, "a list of numbers"),
        ({"x": X[1:]}, "each curve has 100 points"),
        ({"weights": np.ones(300)}, "one for each point"),
        ({"weights": -np.ones(Y.shape)}, "at curve 0, point 0"),
        ({"fun": lambda p, x: p.sum() * x, "init": np.ones((300, 201))}, "up to 200 parameters"),
    ],
)
def test_bad_input(changed, message):
    with pytest.raises(InputError, match=message):
        jaxgd.fit_curves(**{"fun": peak, "x": X, "y": Y, "init": INIT} | changed)
