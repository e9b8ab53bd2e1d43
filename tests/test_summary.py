"""Standard errors against statsmodels, and by simulation."""

import pickle

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxgd
from jaxgd import InputError
from jaxgd._inference.resampling import Resampling, uniform

CLUSTERS = np.arange(oracle.ROWS) % 30
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, oracle.ROWS)
LOG = sm.families.links.Log()
PEERS = {
    "squared": sm.OLS,
    "logistic": sm.Logit,
    "probit": sm.Probit,
    "poisson": sm.Poisson,
    "negative_binomial": sm.NegativeBinomial,
    "multinomial": sm.MNLogit,
    "gamma": lambda y, X: sm.GLM(y, X, sm.families.Gamma(LOG)),
    "tweedie": lambda y, X: sm.GLM(y, X, sm.families.Tweedie(LOG, oracle.POWER)),
}


def peer(name, X, y, **options):
    model = PEERS[name](y, sm.add_constant(X))
    if name in ("gamma", "tweedie"):
        options["tol"] = 1e-13
    elif name == "negative_binomial":
        options |= {"method": "newton", "disp": 0, "start_params": model.fit(disp=0).params}
    return model.fit(**options)


def expectile(eta, y):
    return jnp.where(y > eta, 0.8, 0.2) * (y - eta) ** 2


@pytest.mark.parametrize("name", PEERS)
def test_against_statsmodels(name):
    X, y = oracle.problem(name)
    model = jaxgd.fit(X, y, oracle.LOSSES[name])
    summary, expected = model.summary(), peer(name, X, y)
    assert summary.cov == "classical" and summary.names[0].startswith("Intercept")
    assert_allclose(summary.estimate, np.ravel(expected.params), rtol=1e-5)
    assert_allclose(summary.stderr, np.ravel(expected.bse), rtol=1e-5)
    if name in ("squared", "logistic", "probit", "poisson"):
        assert_allclose(summary.pvalue, expected.pvalues, rtol=1e-5)
        assert_allclose(np.c_[summary.lower, summary.upper], expected.conf_int(), rtol=1e-5)
    if name not in ("gamma", "tweedie"):
        assert (summary.loglik, summary.aic) == pytest.approx((expected.llf, expected.aic))
    assert summary.r2 == (pytest.approx(expected.rsquared) if name == "squared" else None)
    robust = peer(name, X, y, cov_type="HC1" if name == "squared" else "HC0")
    assert_allclose(model.summary("robust").stderr, np.ravel(robust.bse), rtol=1e-5)
    clustered = peer(name, X, y, cov_type="cluster", cov_kwds={"groups": CLUSTERS})
    assert_allclose(model.summary(clusters=CLUSTERS).stderr, np.ravel(clustered.bse), rtol=1e-5)


def test_both_meanings_of_weights():
    X, y = oracle.problem("squared")
    model, wls = jaxgd.fit(X, y, weights=WEIGHTS), sm.WLS(y, sm.add_constant(X), WEIGHTS)
    summary, expected = model.summary(), wls.fit()
    assert_allclose([*summary.stderr, summary.loglik, summary.r2], [*expected.bse, expected.llf, expected.rsquared])
    assert_allclose(model.summary("robust").stderr, wls.fit(cov_type="HC1").bse)
    assert "one observation" in str(summary)
    counts = np.arange(len(y)) % 3
    for cov in ("classical", "robust"):
        repeated = jaxgd.fit(X.repeat(counts, 0), y.repeat(counts)).summary(cov)
        assert_allclose(jaxgd.fit(X, y, weights=counts).summary(cov, counts=True).stderr, repeated.stderr)


def test_tall_data_with_large_clusters():
    X, y = oracle.problem("logistic", rows=250_000)
    clusters = np.arange(len(y)) % 7
    expected = peer("logistic", X, y, cov_type="cluster", cov_kwds={"groups": clusters})
    assert_allclose(jaxgd.fit(X, y, "logistic").summary(clusters=clusters).stderr, expected.bse, rtol=1e-6)


def test_intervals_for_a_users_loss_cover():
    def slope(shift):
        return 0.6 * (stats.norm.pdf(shift) - shift * stats.norm.sf(shift)) - 0.2 * shift

    shift, covered = optimize.brentq(slope, 0, 1), []
    truth = np.array([shift, 1 + 0.5 * shift, -1, 0, 0])
    for seed in range(300):
        random = np.random.default_rng(seed)
        X = random.uniform(-1, 1, (oracle.ROWS, 4))
        y = X[:, 0] - X[:, 1] + (1 + 0.5 * X[:, 0]) * random.standard_normal(oracle.ROWS)
        summary = jaxgd.fit(X, y, expectile).summary()
        covered.append((summary.lower < truth) & (truth < summary.upper))
    assert summary.cov == "robust"
    assert 0.925 < np.mean(covered) < 0.965


def test_each_bootstrap_replicate_is_the_optimum_for_its_weights():
    X, y = oracle.problem("logistic")
    model = jaxgd.fit(X, y, "logistic")
    summary = model.summary("bootstrap")
    for draw, weights in zip(
        summary.draws[:30], map(Resampling.of(np.ones(len(y)), None, False, 0).draw, range(500)), strict=False
    ):
        coef, intercept = oracle.newton("logistic", X, y, weights)
        assert_allclose(draw, [intercept, *coef], atol=1e-5)
    assert_allclose(summary.stderr, model.summary().stderr, rtol=0.2)


@pytest.mark.parametrize(
    ("options", "why"),
    [({"l1": 0.02}, "after L1"), ({"bounds": (None, 0.5)}, "at a bound")],
)
def test_the_bootstrap_stands_in_where_no_formula_holds(options, why):
    X, y = oracle.problem("squared")
    summary = jaxgd.fit(X, y, **options).summary("robust", replicates=100)
    weights = map(Resampling.of(np.ones(len(y)), None, False, 5).draw, range(500))
    refits = [jaxgd.fit(X, y, weights=next(weights), **options).params for _ in range(60)]
    assert summary.cov == "bootstrap" and why in str(summary)
    assert_allclose(summary.stderr, np.std(refits, axis=0), rtol=0.4, atol=0.01)
    assert (summary.upper[1:] <= options.get("bounds", (None, np.inf))[1]).all()


def test_branches_without_a_kink_and_a_slack_bound_keep_the_formula():
    X, y = oracle.problem("squared")
    assert jaxgd.fit(X, y, oracle.LOSSES["huber"]).summary().cov == "robust"
    assert_allclose(jaxgd.fit(X, y, bounds=(-9, 9)).summary().stderr, peer("squared", X, y).bse)


def test_ridge_and_collinear_columns():
    X, y = oracle.problem("squared")
    A = sm.add_constant(X)
    smoother = np.linalg.solve(A.T @ A + len(y) * np.diag([0, 0.3, 0.3, 0.3, 0.3]), A.T)
    variance = np.sum((y - A @ smoother @ y) ** 2) / (len(y) - np.trace(A @ smoother))
    assert_allclose(jaxgd.fit(X, y, l2=0.3).summary().covariance, variance * smoother @ smoother.T)
    with pytest.warns(jaxgd.FitWarning):
        summary = jaxgd.fit(np.c_[X[:, :3], X[:, 0] - X[:, 1] + 1], y).summary()
    assert_allclose(summary.stderr, [*peer("squared", X[:, :3], y).bse, np.nan])
    assert "depend on others" in str(summary)


def test_a_curve_against_scipy():
    x = np.linspace(0, 4, 60)
    y = 3 * np.exp(-x / 2) + np.random.default_rng(0).normal(0, 0.1, 60)
    curve = jaxgd.fit_curve(lambda p, x: p["size"] * jnp.exp(-p["rate"] * x), x, y, {"size": 1.0, "rate": 1.0})
    summary = curve.summary()
    assert summary.names == ["size", "rate"]
    expected = optimize.curve_fit(lambda x, size, rate: size * np.exp(-rate * x), x, y, xtol=1e-14, ftol=1e-14)[1]
    assert_allclose(summary.covariance, expected, rtol=1e-6)
    assert_allclose(curve.summary("bootstrap", replicates=100).stderr, summary.stderr, rtol=0.35)


def test_names_stay_text():
    X, y = oracle.problem("squared")
    summary = jaxgd.fit(dict(zip(["<script>", "a\x1b[2Jb", "$x$", "d"], X.T, strict=True)), y).summary()
    assert "<script>" not in summary._repr_html_() and "&lt;script&gt;" in summary._repr_html_()
    assert "\x1b" not in str(summary) and "<script>" in str(summary)


def test_changed_or_absent_data_is_an_error_and_no_pickle_holds_rows():
    X, y = oracle.problem("squared")
    model = jaxgd.fit(X, y)
    content = pickle.dumps(model)
    assert y.tobytes()[:80] not in content
    with pytest.raises(InputError, match="need the data"):
        pickle.loads(content).summary()
    X *= 2
    with pytest.raises(InputError, match="data has changed"):
        model.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "hc9"}, "cov must be"),
        ({"cov": "cluster"}, "needs clusters"),
        ({"clusters": [1, 2]}, "shape"),
        ({"clusters": np.zeros(oracle.ROWS)}, "two different"),
        ({"level": 95}, "level"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        jaxgd.fit(*oracle.problem("squared")).summary(**options)


def test_a_covariance_that_cannot_fit_is_refused_with_its_size():
    codes = np.arange(40_000) % 20_000
    model = jaxgd.fit({"shop": codes}, np.sin(codes), categorical="shop", l2=1e-3)
    with pytest.raises(InputError, match=r"20,001 parameters would take 3\.2 GB"):
        model.summary()
    assert len(model.summary("none").estimate) == 20_001


def test_r2_is_about_the_mean_only_with_a_constant():
    X, y = oracle.problem("squared")
    for columns in (X, sm.add_constant(X)):
        assert jaxgd.fit(columns, y, intercept=False).summary().r2 == pytest.approx(sm.OLS(y, columns).fit().rsquared)


def test_resamples_come_from_splitmix64():
    """These are the generator's published first outputs for the seed 1234567."""
    outputs = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    found = uniform(np.uint64(1234567), np.arange(1, 4, dtype=np.uint64))
    assert found.tolist() == [(bits >> 11) / 2**53 for bits in outputs]


@pytest.mark.parametrize("clusters", [None, np.array([0, 0, 1, -1, 2, 2])])
def test_a_resample_draws_each_unit_that_counts_equally_often(clusters):
    weights = np.array([1, 2, 3, 0, 5, 6.0])
    drawn = Resampling.of(weights, clusters, False, 3).draw_many(np.arange(4000))
    times = drawn[:, weights > 0] / weights[weights > 0]
    n_units = 5 if clusters is None else 3
    assert not drawn[:, 3].any() and (times[:, [0, 2, 3] if n_units == 3 else slice(None)].sum(1) == n_units).all()
    assert_allclose(times.mean(0), 1, atol=0.05)
    assert_allclose(times.var(0), 1 - 1 / n_units, atol=0.06)
    assert abs(np.corrcoef(times[1:, 0], times[:-1, 0])[0, 1]) < 0.05
