"""Each field of a `Summary`, and each printed figure, against a value that owes nothing to jaxgd."""

import dataclasses
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats
from test_summary import CLUSTERS, LOG, PEERS, WEIGHTS, expectile, peer

import jaxgd
from jaxgd._core import densities
from jaxgd._inference.resampling import Resampling


def test_every_field_is_checked_here():
    checked = "names estimate stderr pvalue lower upper cov level rows dropped notes pvalue_is_bound loglik aic r2"
    checked += " r2_about_zero dispersion covariance draws"
    checked += " chi2"  # in test_measurements
    assert {each.name for each in dataclasses.fields(jaxgd.Summary)} == set(checked.split())


@pytest.mark.parametrize("cov", ["classical", "robust", "cluster"])
@pytest.mark.parametrize("name", PEERS)
def test_every_field_of_every_likelihood(name, cov):
    X, y = oracle.problem(name)
    dispersed = name in ("squared", "gamma", "tweedie")
    options = {
        "classical": {"use_t": dispersed},
        "robust": {"cov_type": "HC1" if name == "squared" else "HC0", "use_t": False},
        "cluster": {"cov_type": "cluster", "cov_kwds": {"groups": CLUSTERS}, "use_t": True},
    }[cov]
    expected = peer(name, X, y, **options)
    padded = np.vstack([X, np.full(4, np.nan)]), np.append(y, y[0])
    with pytest.warns(jaxgd.FitWarning, match="1 row"):
        model = jaxgd.fit(*padded, oracle.LOSSES[name], missing="drop")
    summary = model.summary(cov, np.append(CLUSTERS, 0) if cov == "cluster" else None, level=0.9)

    estimate, covariance = np.ravel(expected.params), np.asarray(expected.cov_params())
    order = np.arange(len(estimate)).reshape(np.shape(expected.params), order="F").ravel()  # theirs go class by class
    covariance = covariance[np.ix_(order, order)]
    stderr = np.sqrt(covariance.diagonal())
    law = stats.t(29) if cov == "cluster" else stats.t(235) if cov == "classical" and dispersed else stats.norm()
    pvalue, ends = 2 * law.sf(abs(estimate / stderr)), estimate + np.outer([-1, 1], law.isf(0.05) * stderr)
    if name == "negative_binomial":
        pvalue[-1] = np.nan
        ends[:, -1] = estimate[-1] * np.exp(np.array([-1, 1]) * law.isf(0.05) * stderr[-1] / estimate[-1])
    assert_allclose(summary.estimate, estimate, rtol=1e-5)
    assert_allclose(summary.stderr, stderr, rtol=1e-5)
    assert_allclose(summary.covariance / np.outer(stderr, stderr), covariance / np.outer(stderr, stderr), atol=1e-5)
    assert_allclose(np.log(summary.pvalue), np.log(pvalue), rtol=1e-4)
    assert_allclose([summary.lower, summary.upper], ends, atol=1e-6)
    assert (summary.cov, summary.level, summary.rows, summary.dropped, summary.draws) == (cov, 0.9, 240, 1, None)
    assert (summary.loglik, summary.aic) == pytest.approx((expected.llf, expected.aic))
    assert not (summary.pvalue_is_bound.any() or summary.r2_about_zero)
    if name == "poisson":
        assert summary.dispersion == pytest.approx(np.sum(expected.resid_pearson**2) / 235)
        assert f"235 degrees of freedom is {summary.dispersion:.4g}" in str(summary)
    else:
        assert summary.dispersion == (pytest.approx(expected.scale) if dispersed else None)


@pytest.mark.parametrize("name", PEERS)
def test_measures_of_fit_do_not_depend_on_the_covariance(name):
    model = jaxgd.fit(*oracle.problem(name), oracle.LOSSES[name])
    usual, bare = model.summary(), model.summary("none")
    assert (bare.loglik, bare.aic, bare.dispersion) == pytest.approx((usual.loglik, usual.aic, usual.dispersion))


def test_a_loss_that_is_no_likelihood_has_a_sandwich_and_no_measures():
    X, y = oracle.problem("squared")
    model, A = jaxgd.fit(X, y, expectile, weights=WEIGHTS), sm.add_constant(X)
    residual = y - model.predict(X)
    weights = WEIGHTS * np.where(residual > 0, 0.8, 0.2)
    influence = np.linalg.solve(A.T * weights @ A, A.T * weights * residual)
    summary = model.summary()
    assert_allclose(summary.covariance, influence @ influence.T)
    assert (summary.loglik, summary.aic, summary.r2, summary.dispersion) == (None,) * 4


def test_several_targets_are_separate_regressions_with_correlated_errors():
    X, y = oracle.problem("squared")
    Y, A = np.c_[y, 3 * y + np.sin(np.arange(len(y)))], sm.add_constant(X)
    residuals = Y - A @ np.linalg.lstsq(A, Y)[0]
    model = jaxgd.fit(X, Y)
    assert_allclose(model.summary().covariance, np.kron(np.linalg.inv(A.T @ A), residuals.T @ residuals / 235))
    clustered = [peer("squared", X, each, cov_type="cluster", cov_kwds={"groups": CLUSTERS}).bse for each in Y.T]
    assert_allclose(model.summary(clusters=CLUSTERS).stderr, np.ravel(clustered, "F"))


def test_a_users_multinomial_counts_its_parameters_as_the_built_in_one_does():
    X, y = oracle.problem("multinomial")
    loss = jaxgd.Loss(lambda eta, y: jax.nn.logsumexp(eta) - eta @ y, outputs=3)
    expected = peer("multinomial", X, y, cov_type="cluster", cov_kwds={"groups": CLUSTERS})
    assert_allclose(jaxgd.fit(X, np.eye(3)[y], loss).summary(clusters=CLUSTERS).stderr, expected.bse.ravel(), rtol=1e-5)


def decay(p, x):
    return p[0] * jnp.exp(-p[1] * x) + p[2]


TIMES = np.linspace(0, 4, oracle.ROWS)
LEVELS = 2 * np.exp(-TIMES) + 0.5 + np.random.default_rng(0).normal(0, 0.05, oracle.ROWS)


@pytest.mark.parametrize("weights", [np.ones(oracle.ROWS), WEIGHTS], ids=["plain", "weighted"])
def test_every_field_of_a_curve(weights):
    def plain(x, a, b, c):
        return a * np.exp(-b * x) + c

    params, covariance = optimize.curve_fit(plain, TIMES, LEVELS, sigma=weights**-0.5, xtol=1e-14, ftol=1e-14)
    residual = LEVELS - plain(TIMES, *params)
    squares, stderr = weights @ residual**2, np.sqrt(covariance.diagonal())
    loglik = stats.norm.logpdf(residual, scale=np.sqrt(squares / len(TIMES) / weights)).sum()
    summary = jaxgd.fit_curve(decay, TIMES, LEVELS, [1, 2, 0], weights=weights).summary()
    assert_allclose([summary.lower, summary.upper], stats.t.interval(0.95, 237, params, stderr), rtol=1e-6)
    assert_allclose(summary.covariance, covariance, rtol=1e-5)
    assert summary.r2 == pytest.approx(1 - squares / (weights @ (LEVELS - np.average(LEVELS, weights=weights)) ** 2))
    assert (summary.loglik, summary.aic, summary.dispersion) == pytest.approx((loglik, 6 - 2 * loglik, squares / 237))


def test_r2_with_an_offset_without_a_constant_and_of_a_constant():
    X, y = oracle.problem("squared")
    offset = 1e9 + np.arange(len(y))
    assert jaxgd.fit(X, y + offset, offset=offset).summary().r2 == pytest.approx(peer("squared", X, y).rsquared)
    assert "about zero" in str(jaxgd.fit(X, y, intercept=False).summary())
    assert "about zero" not in str(jaxgd.fit(sm.add_constant(X), y, intercept=False).summary())
    assert jaxgd.fit(X, np.full(len(y), 0.1)).summary().r2 is None


def test_tweedie_of_power_one_is_quasi_poisson(tmp_path):
    X, counts = oracle.problem("poisson")
    expected = sm.GLM(30 * counts, sm.add_constant(X), sm.families.Poisson()).fit(scale="X2", tol=1e-13)
    model = jaxgd.fit(X, 30 * counts, "tweedie(1)")
    assert_allclose([*model.summary().stderr, model.summary().dispersion], [*expected.bse, expected.scale], rtol=1e-6)
    assert model.summary().loglik is None
    model.save(tmp_path / "m.json")
    assert jaxgd.load(tmp_path / "m.json").loss.name == "tweedie(1.0)"


@pytest.mark.parametrize("name", ["logistic", "probit"])
def test_the_likelihood_of_proportions_needs_whole_trials(name):
    X, _ = oracle.problem(name)
    trials = 1 + np.arange(len(X)) % 40
    wins = np.random.default_rng(0).binomial(trials, special.expit(X[:, 0]))
    model = jaxgd.fit(X, wins / trials, name, weights=trials)
    loglik = stats.binom.logpmf(wins, trials, model.predict(X)).sum()
    assert (model.summary().loglik, model.summary().aic) == pytest.approx((loglik, 10 - 2 * loglik))
    assert jaxgd.fit(X, wins / trials, name).summary().loglik is None


@pytest.mark.parametrize("rows", [oracle.ROWS, 60_000])
def test_weighted_gamma_and_inverse_gaussian_likelihoods(rows):
    X, y = oracle.problem("gamma", rows=rows)
    weights = 1 + np.arange(rows) % 3
    for loss, family in (("gamma", sm.families.Gamma), ("tweedie(3)", sm.families.InverseGaussian)):
        model = jaxgd.fit(X, y, loss, weights=weights)
        for meaning in ("var_weights", "freq_weights"):
            expected = sm.GLM(y, sm.add_constant(X), family(LOG), **{meaning: weights}).fit(model.params, tol=1e-13)
            assert model.summary(counts=meaning == "freq_weights").loglik == pytest.approx(expected.llf)


@pytest.mark.parametrize("precision", [0.3, 8.0, 900.0, 3e4])
@pytest.mark.parametrize("power", [1.1, 1.5, 1.7, 2.2, 3.5, 6.0])
def test_a_tweedie_density_has_its_mass_mean_and_variance(power, precision):
    density = densities.compound_poisson if power < 2 else densities.tilted_stable
    mean, variance = 1.5, 1.5**power / precision
    log_y = np.log(mean) + min(1, variance**0.5) * np.sinh(np.linspace(-5.5, 5.5, 4001))
    y = np.exp(log_y[abs(log_y) < 40])
    with jax.enable_x64(True):
        values = np.exp(
            jax.jit(jax.vmap(density, (None, None, 0, None)))(power, np.log(mean), np.append(0, y), precision)
        )
    at_zero = values[0] if power < 2 else 0
    moments = [integrate.simpson(values[1:] * y ** (order + 1), x=np.log(y)) for order in range(3)]
    assert_allclose([moments[0] + at_zero, moments[1], moments[2] - mean**2], [1, mean, variance], rtol=1e-4)


@pytest.mark.parametrize("baseline_is_separated", [False, True])
def test_aic_counts_unbounded_coefficients_and_not_redundant_ones(baseline_is_separated):
    x = np.random.default_rng(0).standard_normal(40)
    group = np.repeat([0.0, 1], 20)
    X, y = np.c_[1 - group if baseline_is_separated else group, x, 2 * x], np.r_[np.arange(20) % 2, np.zeros(20)]
    with pytest.warns(jaxgd.FitWarning):
        model = jaxgd.fit(X, y, "logistic")
    loglik = sm.Logit(y[:20], sm.add_constant(x[:20])).fit(disp=0).llf
    assert [model.summary(cov).aic for cov in (None, "robust", "none")] == pytest.approx([6 - 2 * loglik] * 3)


@pytest.mark.parametrize("cov", [None, "robust"])
def test_an_exact_fit_reports_nothing_that_is_made_of_rounding(cov):
    X, _ = oracle.problem("squared")
    eta = 0.1 + X @ [0.3, 0, 0.7, 0]
    exact = [
        jaxgd.fit(X, eta),
        jaxgd.fit(X + 2000, (X + 2000) @ [0.3, 0, 0.7, 0] - 2000),
        jaxgd.fit(X, np.exp(eta), "gamma"),
        jaxgd.fit_curve(decay, TIMES, 2 * np.exp(-TIMES), [1, 2, 1]),
    ]
    for summary in (model.summary(cov) for model in exact):
        assert summary.loglik is summary.aic is None
        assert not summary.stderr.any() and np.isnan(summary.pvalue).all() and "exact" in str(summary)
    saturated = jaxgd.fit(X[:5], X[5:10, 0]).summary(cov)
    assert saturated.loglik is saturated.aic is saturated.dispersion is None and np.isnan(saturated.stderr).all()
    noise = 1e-11 * np.sin(np.arange(len(X)))
    assert_allclose(jaxgd.fit(X, eta + noise).summary().stderr, peer("squared", X, noise).bse, rtol=1e-3)


def test_a_saturated_poisson_fit_keeps_its_likelihood():
    counts = np.array([3.0, 7, 12])
    summary = jaxgd.fit(np.eye(3)[:, 1:], counts, "poisson").summary()
    assert summary.loglik == pytest.approx(stats.poisson.logpmf(counts, counts).sum())
    assert_allclose(summary.stderr, np.sqrt(1 / 3 + np.array([0, 1 / 7, 1 / 12])))


@pytest.mark.parametrize("cov", [None, "robust"])
def test_a_parameter_with_equal_bounds_is_a_constant(cov):
    X, y = oracle.problem("squared")
    bounds = [None, None, None, 0.5], [None, None, None, 0.5]
    pairs = [
        (jaxgd.fit(X, y, bounds=bounds), jaxgd.fit(X[:, :3], y - 0.5 * X[:, 3])),
        (
            jaxgd.fit_curve(decay, TIMES, LEVELS, [1, 2, 0.5], bounds=tuple(side[1:] for side in bounds)),
            jaxgd.fit_curve(lambda p, x: decay([*p, 0.5], x), TIMES, LEVELS, [1, 2]),
        ),
    ]
    for found, expected in ((full.summary(cov), smaller.summary(cov)) for full, smaller in pairs):
        assert (found.cov, found.estimate[-1]) == (expected.cov, 0.5) and "Fixed, and so not estimated" in str(found)
        for column in ("stderr", "lower", "upper"):
            assert_allclose(getattr(found, column), [*getattr(expected, column), np.nan], rtol=1e-6)
        assert np.isnan(found.pvalue[-1]) and found.aic == pytest.approx(expected.aic)


def test_a_curve_at_a_bound_takes_the_bootstrap():
    curve = jaxgd.fit_curve(decay, TIMES, LEVELS, [1, 2, 1], bounds=([None, None, 0.55], None))
    assert curve.summary(replicates=10).cov == "bootstrap"


def test_the_fields_of_a_bootstrap_follow_from_its_draws():
    X, y = oracle.problem("squared")
    summary = jaxgd.fit(X, y).summary("bootstrap")
    A, drawn = sm.add_constant(X), map(Resampling.of(np.ones(len(y)), None, False, 0).draw, range(500))
    draws = np.array([sm.WLS(y, A, next(drawn)).fit().params for _ in range(500)])
    crossings = np.minimum((draws < 0).sum(0), (draws > 0).sum(0))
    assert_allclose(summary.draws, draws, atol=1e-8)
    assert_allclose(summary.covariance, np.cov(draws.T), atol=1e-9)
    assert_allclose([summary.lower, summary.upper], np.quantile(draws, [0.025, 0.975], axis=0), atol=1e-8)
    assert_allclose(summary.pvalue, 2 * (crossings + 1) / 501)
    assert summary.pvalue_is_bound.tolist() == (crossings == 0).tolist()
    assert str(summary).count("<0.004") == np.sum(crossings == 0) > 0 and "0.00399" not in str(summary)


def test_printed_figures_resolve_their_errors():
    X, noise = oracle.problem("squared")
    for y in (474_000_003_205_819 + 1e5 * noise, 1e-9 * (X[:, 0] + 1e-7 * noise)):
        summary = jaxgd.fit(X, y).summary(level=0.9999)
        heading, _, *lines = str(summary).splitlines()
        assert heading.split()[-2:] == ["0.005%", "99.995%"]
        cells = np.array([line.split()[1:] for line in lines[:5]])
        for printed, values in zip(cells.T[[0, 3, 4]], (summary.estimate, summary.lower, summary.upper), strict=True):
            assert (abs(printed.astype(float) - values) < 0.01 * summary.stderr).all()
    assert cells[1, 2] == "<1e-300"
    assert 1 - float(re.search(r"R\^2 ([\d.]+)\.", str(summary))[1]) == pytest.approx(1 - summary.r2, rel=0.01)


def test_resamples_that_lack_the_baseline_level_do_not_count():
    levels = np.repeat(["a", "b", "c"], [2, 30, 30])
    y = np.random.default_rng(0).standard_normal(62) + 100 * (levels == "c")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        draws = jaxgd.fit({"g": levels}, y).summary("bootstrap", replicates=60).draws
    assert np.isnan(draws[:, 0]).any()
    assert y[:2].min() - 1e-9 < np.nanmin(draws[:, 0]) < np.nanmax(draws[:, 0]) < y[:2].max() + 1e-9
