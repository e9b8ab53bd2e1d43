"""Fitting measurements: known errors, fixed parameters, counts, complex data and several data sets."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxgd

RANDOM = np.random.default_rng(0)
X = np.linspace(0, 4, 30)
SIGMA = 0.05 + X / 40
Y = 3 * np.exp(-0.7 * X) + 0.5 + 1.5 * SIGMA * RANDOM.standard_normal(30)
START = {"size": 1.0, "rate": 1.0, "floor": 0.0}
TIGHT = {"ftol": 1e-14, "xtol": 1e-14}


def decay(p, x):
    return p["size"] * jnp.exp(-p["rate"] * x) + p["floor"]


def plain_decay(x, size, rate, floor):
    return size * np.exp(-rate * x) + floor


@pytest.mark.parametrize(
    "sigma", [SIGMA, 0.1, np.outer(SIGMA, SIGMA) * 0.6 ** np.abs(np.subtract.outer(*[range(30)] * 2))]
)
def test_known_errors_are_not_rescaled(sigma):
    matrix = sigma if np.ndim(sigma) == 2 else np.diag(np.broadcast_to(sigma, 30) ** 2)
    expected, covariance = optimize.curve_fit(plain_decay, X, Y, [1, 1, 0], matrix, absolute_sigma=True, **TIGHT)
    residuals = Y - plain_decay(X, *expected)
    chi2 = residuals @ np.linalg.solve(matrix, residuals)
    curve = jaxgd.fit_curve(decay, X, Y, START, sigma=sigma)
    summary = curve.summary()
    assert summary.names == list(curve.params) == list(START)
    assert_allclose(summary.estimate, expected, 1e-7)
    assert_allclose(summary.covariance, covariance, 1e-5)
    assert_allclose(summary.upper - summary.estimate, stats.norm.ppf(0.975) * summary.stderr)
    assert_allclose([summary.chi2, summary.dispersion], [chi2, chi2 / 27], 1e-9)
    assert_allclose(
        [summary.loglik, 3 - summary.aic / 2], stats.multivariate_normal.logpdf(residuals, cov=matrix), 1e-9
    )
    correlation = covariance[1, 2] / np.sqrt(covariance[1, 1] * covariance[2, 2])
    assert summary.correlation[1, 2] == pytest.approx(correlation, 1e-5)
    assert f"rate with floor {correlation:+.4f}" in str(summary) and f"of {stats.chi2.sf(chi2, 27):.3g}." in str(
        summary
    )
    assert_allclose(curve.predict(X), Y - residuals, 1e-7)


def test_known_errors_in_any_units_with_an_exact_fit_and_a_point_left_out():
    expected = jaxgd.fit_curve(decay, X[1:], plain_decay(X[1:], 3, 0.7, 0.5), START, sigma=SIGMA[1:]).summary()
    y, sigma = np.r_[np.nan, plain_decay(X[1:], 3, 0.7, 0.5)], np.r_[np.inf, SIGMA[1:]]
    found = jaxgd.fit_curve(lambda p, x: 1e-30 * decay(p, x), X, 1e-30 * y, START, sigma=1e-30 * sigma).summary()
    assert_allclose(found.stderr, expected.stderr, 1e-7)
    assert found.chi2 < 1e-20 and found.rows == 29 and (found.stderr > 0.01).all()


@pytest.mark.parametrize("fixed", ["rate", ["rate"], {"rate": True}, {"size": False, "rate": True, "floor": False}])
def test_a_fixed_parameter(fixed):
    _, covariance = optimize.curve_fit(lambda x, size, floor: plain_decay(x, size, 1, floor), X, Y, [1, 0])
    curve = jaxgd.fit_curve(decay, X, Y, START, fixed=fixed)
    assert curve.params["rate"] == 1
    assert_allclose(curve.summary().stderr, np.insert(covariance.diagonal() ** 0.5, 1, np.nan), 1e-6)


def test_fixed_names_cover_a_subtree_and_a_slope_that_is_not_finite():
    def fun(p):
        return jnp.sum((p["w"] - 5) ** 2) + jnp.sqrt(p["peak"]["at"]) + (p["peak"]["size"] + p["w2"] - 5) ** 2

    start = {"w": np.zeros(2), "w2": 0.0, "peak": {"at": 0.0, "size": 1.0}}
    run = jaxgd.minimize(fun, start, fixed=["peak", "w[1]"])
    assert_allclose(run.summary().estimate, [5, 0, 4, 0, 1], atol=1e-9)
    assert_allclose(run.summary().stderr, [0.5**0.5, np.nan, 0.5**0.5, np.nan, np.nan])


def test_the_summary_of_a_likelihood():
    sample = RANDOM.normal(3, 2, 100)

    def fun(p, sample):
        return jnp.sum(jnp.log(p["sd"]) + ((sample - p["mean"]) / p["sd"]) ** 2 / 2)

    run = jaxgd.minimize(fun, {"sd": 1.0, "mean": 0.0}, args=(sample,), bounds=({"sd": 1e-6}, None))
    summary = run.summary(level=0.9)
    assert summary.names == ["sd", "mean"] and f"{run.value:.10g}" in str(summary)
    assert_allclose(summary.stderr, sample.std() / np.sqrt([200, 100]), 1e-8)
    assert_allclose([summary.lower[1], summary.upper[1]], stats.norm.interval(0.9, sample.mean(), sample.std() / 10))
    assert summary.pvalue[1] == pytest.approx(2 * stats.norm.sf(10 * sample.mean() / sample.std()), 1e-5)
    assert_allclose(pickle.loads(pickle.dumps(run)).summary(level=0.9).stderr, summary.stderr)
    with pytest.raises(jaxgd.InputError, match="no rows"):
        run.summary("robust")
    sample += 1
    with pytest.raises(jaxgd.InputError, match="has changed"):
        run.summary()


def test_a_function_that_leaves_some_parameters_open():
    summary = jaxgd.minimize(lambda p: (p[0] + p[1] - 1) ** 2 + p[2] ** 2 / 2, np.ones(3)).summary()
    assert_allclose(summary.stderr, [np.nan, np.nan, 1])
    assert jaxgd.minimize(lambda p: (p - 1) ** 2, 0.0, l1=0.1).summary().cov == "none"


@pytest.mark.parametrize("reach", [4, 60])
def test_a_curve_of_counts_is_their_mean(reach):
    x = np.linspace(-reach, reach, 20 * reach + 1)
    counts = np.random.default_rng(1).poisson(10 * np.exp(-(x**2) / 2))
    peak = lambda p, x: p["height"] * jnp.exp(-(((x - p["at"]) / p["width"]) ** 2) / 2)  # noqa: E731
    curve = jaxgd.fit_curve(peak, x, counts, {"height": counts.max(), "at": 0.3, "width": 1.5}, loss="poisson")
    near = np.abs(x) <= 8
    quadratic = jaxgd.fit(np.c_[x, x**2][near], counts[near], "poisson")  # the same model, by its logarithm
    assert_allclose(curve.predict(x[near]), quadratic.predict(np.c_[x, x**2][near]), atol=1e-6)
    assert abs(curve.params["height"] - 10) < 3 * curve.summary().stderr[0] < 3
    assert curve.summary().loglik == pytest.approx(stats.poisson.logpmf(counts, curve.predict(x)).sum())
    with pytest.raises(jaxgd.InputError, match="is the mean of y"):
        jaxgd.fit_curve(lambda p, x: p * x, x, counts, 1.0, loss="poisson")


@pytest.mark.parametrize("seed", range(10))
def test_counts_whose_best_mean_touches_zero(seed):
    x = np.linspace(0, 5, 40)
    counts = np.random.default_rng(seed).poisson(20 * np.exp(-1.5 * x))

    def deviance(p):
        mean = plain_decay(x, *p)
        return np.sum(mean - counts * np.log(np.maximum(mean, 1e-300)))

    not_negative = optimize.NonlinearConstraint(lambda p: plain_decay(x, *p), 0, np.inf)
    expected = optimize.minimize(deviance, [20, 1.5, 0.1], method="SLSQP", constraints=not_negative, tol=1e-13)
    curve = jaxgd.fit_curve(decay, x, counts, START | {"floor": 1.0}, loss="poisson")
    assert deviance(curve.params.values()) < expected.fun + 1e-7 and curve.predict(x).min() >= 0
    summary = curve.summary(replicates=10)
    assert np.isfinite(summary.stderr).all() and (summary.cov == "bootstrap") == (curve.predict(x).min() < 1e-8)
    bounded = jaxgd.fit_curve(decay, x, counts, START | {"floor": 1.0}, loss="poisson", bounds=(0, None))
    assert bounded.params["floor"] == pytest.approx(max(curve.params["floor"], 0), 1e-5, 0)


def test_complex_data():
    def impedance(p, frequency):
        return p[0] / (1 + 1j * p[1] * frequency)

    y = impedance([2, 0.8], X) + 0.05 * (RANDOM.standard_normal(30) + 1j * RANDOM.standard_normal(30))
    stacked = lambda x, *p: np.r_[impedance(p, x).real, impedance(p, x).imag]  # noqa: E731
    expected, covariance = optimize.curve_fit(
        stacked, X, np.r_[y.real, y.imag], [1, 1], np.tile(SIGMA, 2), True, **TIGHT
    )
    curve = jaxgd.fit_curve(impedance, X, y, [1.0, 1.0], sigma=SIGMA)
    assert_allclose(curve.summary().covariance, covariance, 1e-5)
    assert_allclose(curve.predict([0.5]), [impedance(expected, 0.5)], 1e-7)
    of_complex_x = jaxgd.fit_curve(lambda p, s: p[0] / (1 + p[1] * s), 1j * X, y, [1.0, 1.0], sigma=SIGMA)
    assert_allclose(of_complex_x.params, expected, 1e-7)
    with pytest.raises(jaxgd.InputError, match="y is real"):
        jaxgd.fit_curve(impedance, X, abs(y), [1.0, 1.0])


@pytest.mark.parametrize("pack", [tuple, list, lambda pair: dict(zip("ba", pair, strict=True))])
def test_several_data_sets_share_a_rate(pack):
    def both(p, x):
        return pack([p[0] * jnp.exp(-p[2] * x[0]), p[1] * jnp.exp(-p[2] * x[1])])

    x = (X, X[:12])
    y = [Y - 0.5, 5 * np.exp(-0.7 * X[:12]) + RANDOM.normal(0, 0.2, 12)]
    stacked = lambda _, a, b, rate: np.r_[a * np.exp(-rate * x[0]), b * np.exp(-rate * x[1])]  # noqa: E731
    expected, covariance = optimize.curve_fit(stacked, X, np.r_[*y], [1, 1, 1], np.r_[SIGMA, [0.2] * 12], True, **TIGHT)
    curve = jaxgd.fit_curve(both, x, pack(y), np.ones(3), sigma=pack([SIGMA, 0.2]))
    assert_allclose(curve.summary().covariance, covariance, 1e-5)
    found = curve.predict((np.zeros(1), np.zeros(2)))
    assert_allclose(found["a" if isinstance(found, dict) else 1], [expected[1]] * 2, 1e-7)
    with pytest.raises(jaxgd.InputError, match="shape"):
        jaxgd.fit_curve(both, x, pack(y[::-1]), np.ones(3))


def test_many_curves_take_known_errors_and_fixed_parameters():
    y = np.stack([Y, 2 * Y])
    fits = jaxgd.fit_curves(decay, X, y, START | {"floor": y[:, -1]}, sigma=SIGMA, fixed="floor")
    for index, row in enumerate(y):
        summary = jaxgd.fit_curve(decay, X, row, START | {"floor": row[-1]}, sigma=SIGMA, fixed="floor").summary()
        assert_allclose([fits.params[name][index] for name in START], summary.estimate, 1e-6)
        assert_allclose([fits.stderr[name][index] for name in START], summary.stderr, 1e-5)
        assert fits.chi2[index] == pytest.approx(summary.chi2)
    assert list(fits.params) == list(START)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 0 * X}, "above 0"),
        ({"sigma": SIGMA[1:]}, "shape"),
        ({"sigma": np.ones((30, 30))}, "positive definite"),
        ({"sigma": np.tri(30)}, "symmetric"),
        ({"sigma": 1, "weights": X}, "not both"),
        ({"sigma": 1, "loss": "absolute"}, "least squares"),
        ({"fixed": "rates"}, "did you mean 'rate'"),
        ({"fixed": {"rate": 0.7}}, "takes its value from init"),
        ({"fixed": "rate", "bounds": ({"rate": 2}, None)}, "outside its bounds"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jaxgd.InputError, match=message):
        jaxgd.fit_curve(decay, X, Y, START, **options)
