"""Published answers, from the reference data beside the checkout."""

import json
import os
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_svmlight_file

import jaxgd


def test_hard_cases(shared):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    run = subprocess.run(
        [sys.executable, shared / "cases" / "check.py"], capture_output=True, text=True, env=environment
    )
    assert run.returncode == 0, run.stdout + run.stderr


def test_a9a_with_its_redundant_and_one_sided_levels(shared):
    X, y = load_svmlight_file(str(shared / "data" / "a9a.libsvm"))
    one_sided = np.flatnonzero(np.abs(y @ X) == np.ones(len(y)) @ X)
    with pytest.warns(jaxgd.FitWarning):
        model = jaxgd.fit(X, y, "logistic")
    assert model.status == jaxgd.Status.LIMIT
    assert set(one_sided) - set(model.dependent) <= set(model.unbounded)
    assert len(model.unbounded) <= len(one_sided) + 1


def test_nist_linear_problems_to_seven_digits(shared):
    problems = json.loads((shared / "data" / "nist_linear.json").read_text())
    assert len(problems) == 11
    for problem in problems:
        x = np.array(problem["x"], float)
        X = x[:, None] ** np.arange(1, problem["degree"] + 1) if x.ndim == 1 else x
        X = X if len(X) == len(problem["y"]) else X.T
        model = jaxgd.fit(X, problem["y"], intercept=problem["intercept"])
        assert_allclose(model.params, problem["certified_params"], rtol=1e-7, err_msg=problem["name"])
        if problem["certified_rss"] > 0:
            assert_allclose(model.summary().stderr, problem["certified_sd"], rtol=1e-5, err_msg=problem["name"])


# The tolerances are those of the published figures.
@pytest.mark.parametrize(
    ("name", "loss", "tolerance"),
    [
        ("california_ols", "squared", 1e-9),
        ("randhie_poisson", "poisson", 1e-6),
        ("randhie_nb2", "negative_binomial", 1e-6),
        ("anes96_mnlogit", "multinomial", 1e-6),
        ("engel_q50", jaxgd.losses.quantile(0.5), 2e-6),
        ("engel_q75", jaxgd.losses.quantile(0.75), 2e-6),
        ("stackloss_huber", None, 3e-5),
    ],
)
def test_published_coefficients(shared, name, loss, tolerance):
    (entry,) = (each for each in json.loads((shared / "data" / "published.json").read_text()) if each["id"] == name)
    table = duckdb.sql("select * from query_table(?)", params=[str(shared / "data" / entry["file"])]).fetchnumpy()
    terms = [term for term in entry["terms"] if term != "Intercept"]
    X, y = np.column_stack([table[term] for term in terms]), table[entry["formula"].split(" ~")[0]]
    model = jaxgd.fit(X, y, loss or jaxgd.losses.huber(1.345 * entry["scale"]))
    found = np.insert(model.coef, entry["terms"].index("Intercept"), model.intercept, axis=0)
    assert_allclose(found[:, 1:] - found[:, :1] if found.ndim == 2 else found, entry["coef"], rtol=tolerance)
    assert model.extra.get("alpha", 0) == pytest.approx(entry.get("alpha", 0), rel=1e-7)
    summary = model.summary(None if "se" in entry else "none")
    assert "loglik" not in entry or summary.loglik == pytest.approx(entry["loglik"], rel=1e-9)
    if "se" in entry:  # the published tables have the intercept last
        assert_allclose(summary.stderr, np.roll(entry["se"], 1, axis=0).ravel(), rtol=1e-7)


def test_insurance_claims_from_the_table_to_new_rows(shared, tmp_path):
    claims = pd.read_parquet(shared / "data" / "fremtpl2_freq.parquet")
    formula = "ClaimNb ~ Area + C(VehPower) + VehBrand + VehGas + Region + log(Density) + BonusMalus"
    jaxgd.fit_formula(formula, claims, "poisson", offset="log(Exposure)").save(tmp_path / "claims.json")
    totals = claims.assign(predicted=jaxgd.load(tmp_path / "claims.json").predict(claims))
    for factor in ("Area", "VehPower", "Region"):  # a Poisson fit matches each level's total
        assert_allclose(*totals.groupby(factor)[["predicted", "ClaimNb"]].sum().to_numpy().T, rtol=1e-5)


def test_adult_as_it_is(shared):
    adult = pd.read_parquet(shared / "data" / "adult.parquet").drop(columns="split")
    with pytest.warns(jaxgd.FitWarning, match="3,620 rows.*education_num.*Holand"):
        summary = jaxgd.fit(adult, "income", "logistic").summary()
    without = [name for name, error in zip(summary.names, summary.stderr, strict=True) if np.isnan(error)]
    assert without == ["education_num", "native_country[T.Holand-Netherlands]"]
    plain = adult.dropna().drop(columns="education_num").query("native_country != 'Holand-Netherlands'")
    assert_allclose(
        summary.stderr[~np.isnan(summary.stderr)], jaxgd.fit(plain, "income", "logistic").summary().stderr, rtol=1e-5
    )
