"""No standard error where one row or cluster decides an estimate, and the usual ones everywhere else."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._io.streams import reservoir


def without_error(summary):
    missing = np.isnan(summary.stderr)
    for column in (summary.pvalue, summary.lower, summary.upper):
        assert np.isnan(column[missing]).all()
    return [name for name, gap in zip(summary.names, missing, strict=True) if gap]


def with_a_singleton(rows, levels, name="z"):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"g": [f"g{i % levels:03}" for i in range(rows)], "x": random.standard_normal(rows)})
    frame.loc[rows // 3, "g"] = name
    return frame.assign(y=1 + random.poisson(3, rows))


@pytest.mark.parametrize(("rows", "levels"), [(200, 3), (40_000, 3), (6000, 150)])
def test_a_level_with_one_row(rows, levels):
    frame = with_a_singleton(rows, levels)
    expected = smf.ols("y ~ g + x", frame).fit(cov_type="HC1").bse.mask(lambda each: each.index == "g[T.z]")
    summary = jaxgd.fit_formula("y ~ g + x", frame).summary("robust")
    assert_allclose(summary.stderr, expected)
    assert "g[T.z]: the estimate rests on a single row" in str(summary)
    dense = pd.get_dummies(frame.drop(columns="y"), drop_first=True).to_numpy(float)
    assert np.flatnonzero(np.isnan(jaxgd.fit(dense, frame.y).summary("robust").stderr)).tolist() == [levels + 1]


@pytest.mark.parametrize(
    ("loss", "cov", "options"),
    [
        ("huber(1.5)", None, {}),
        ("poisson", "robust", {}),
        ("negative_binomial", "robust", {}),
        ("squared", "bootstrap", {}),
        ("squared", "robust", {"l2": {"x": 0.1}}),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxgd.FitWarning")
def test_a_baseline_with_one_row_leaves_only_the_slope(loss, cov, options):
    summary = jaxgd.fit_formula("y ~ g + x", with_a_singleton(200, 2, "a"), loss, **options).summary(cov, replicates=20)
    assert set(without_error(summary)) - {"alpha"} == {"Intercept", "g[T.g000]", "g[T.g001]"}


def test_classical_errors_need_no_residual_of_the_rows_own():
    frame = with_a_singleton(200, 3)
    assert_allclose(jaxgd.fit_formula("y ~ g + x", frame).summary().stderr, smf.ols("y ~ g + x", frame).fit().bse)


def test_a_stream_whose_sample_lacks_the_row(monkeypatch):
    monkeypatch.setattr(reservoir, "SAMPLE_BYTES", 20_000)
    frame = with_a_singleton(20_000, 3)
    model = jaxgd.fit_batches(lambda: (frame[:9000], frame[9000:]), target="y")
    assert without_error(model.summary("robust")) == ["g[T.z]"]


def test_a_far_row_a_slight_ridge_and_a_curve():
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, 200))
    assert without_error(jaxgd.fit(np.append(x[1:], 1e4), y).summary("robust")) == ["x0"]
    assert without_error(jaxgd.fit(np.append(x[1:], 20), y).summary("robust")) == []
    assert without_error(jaxgd.fit(np.c_[x, np.arange(200) == 0], y, l2=1e-7).summary("robust")) == ["x1"]
    spike = jaxgd.fit_curve(lambda p, t: p[0] + p[1] * jnp.exp(-50 * t**2), np.arange(200.0), y, [1, 1])
    assert without_error(spike.summary("robust")) == ["params[1]"]


def test_a_row_that_counts_for_many_is_not_a_single_row():
    X, y, counts = np.array([0.0, 0, 1, 1]), np.array([0.0, 1, 0, 1]), np.array([990, 10, 500, 500])
    expected = sm.OLS(y.repeat(counts), sm.add_constant(X.repeat(counts))).fit(cov_type="HC1").bse
    assert_allclose(jaxgd.fit(X, y, weights=counts).summary("robust", counts=True).stderr, expected)


def panel(firms, years):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"firm": np.arange(firms).repeat(years), "year": np.tile(np.arange(years), firms)})
    return frame.assign(x=random.standard_normal(len(frame)), y=random.standard_normal(len(frame)))


@pytest.mark.parametrize(("firms", "years"), [(20, 6), (300, 4), (4, 70_000)])
def test_dummies_nested_in_clusters_and_the_slope_beside_them(firms, years):
    frame = panel(firms, years)
    expected = smf.ols("y ~ C(firm) + x", frame).fit(cov_type="cluster", cov_kwds={"groups": frame.firm}).bse["x"]
    summary = jaxgd.fit_formula("y ~ C(firm) + x", frame).summary(clusters="firm")
    assert_allclose(summary.stderr, [*[np.nan] * firms, expected])
    assert "single cluster" in str(summary)


@pytest.mark.parametrize("cov", ["cluster", "bootstrap"])
@pytest.mark.parametrize(("treated", "expected"), [(1, ["treated"]), (6, [])])
def test_one_treated_cluster(cov, treated, expected):
    frame = panel(20, 6).assign(treated=lambda each: 1.0 * ((each.firm < treated) & (each.year > 2)))
    summary = jaxgd.fit_formula("y ~ treated + C(year) + x", frame).summary(cov, "firm", replicates=30)
    assert without_error(summary) == expected


@pytest.mark.parametrize("seed", range(12))
def test_the_rule_is_that_of_leaving_out_each_cluster(seed):
    random = np.random.default_rng(seed)
    clusters, weights = random.integers(0, 8, 60), random.uniform(0.2, 3, 60)
    X = random.standard_normal((60, 4)) * np.exp(2 * random.standard_normal((8, 4)))[clusters] + random.normal(0, 9, 4)
    A = sm.add_constant(X) * np.sqrt(weights)[:, None]

    def variances(rows):
        return np.linalg.inv(A[rows].T @ A[rows]).diagonal()

    inflation = np.max([variances(clusters != each) for each in range(8)], 0) / variances(slice(None))
    missing = np.isnan(jaxgd.fit(X, random.standard_normal(60), weights=weights).summary(clusters=clusters).stderr)
    assert missing[inflation > 35].all() and not missing[inflation < 25].any()


@pytest.mark.parametrize("loss", ["squared", "huber(3)"])
@pytest.mark.parametrize("l2", [2e-4, 2e-3, 8e-3])
def test_a_ridge_does_not_make_one_row_significant(loss, l2):
    x, y = np.random.default_rng(0).standard_normal((2, 200))
    assert without_error(jaxgd.fit(np.c_[x, np.arange(200) == 0], y, loss, l2=l2).summary("robust")) == ["x1"]


@pytest.mark.parametrize("l2", [1e-3, 1e-2])
def test_a_ridge_does_not_make_one_cluster_significant(l2):
    frame = panel(20, 6).assign(treated=lambda each: 1.0 * (each.firm == 0))
    assert without_error(jaxgd.fit_formula("y ~ treated + x", frame, l2=l2).summary(clusters="firm")) == ["treated"]


def test_a_ridge_keeps_the_errors_of_wide_data_and_of_levels_with_several_rows():
    random = np.random.default_rng(0)
    assert not without_error(jaxgd.fit(random.normal(size=(60, 90)), random.normal(size=60), l2=1.0).summary("robust"))
    assert not without_error(jaxgd.fit_formula("y ~ C(firm) + x", panel(50, 2), l2=2e-3).summary("robust"))


def test_large_sparse_clusters_that_cross_the_levels():
    frame = panel(300, 6).assign(treated=lambda each: 1.0 * ((each.year == 0) & (each.firm < 150)))
    expected = smf.ols("y ~ C(firm) + x", frame).fit(cov_type="cluster", cov_kwds={"groups": frame.year}).bse
    assert_allclose(jaxgd.fit_formula("y ~ C(firm) + x", frame).summary(clusters="year").stderr, expected, 1e-6)
    summary = jaxgd.fit_formula("y ~ C(firm) + x + treated", frame).summary(clusters="year")
    assert without_error(summary) == ["treated"]
