"""The scikit-learn estimators, and how jaxgd's penalties map to other libraries'."""

import numpy as np
import oracle
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn import linear_model, model_selection, pipeline, preprocessing
from sklearn.utils.estimator_checks import check_estimator

import jaxgd
from jaxgd.sklearn import Classifier, Regressor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [Regressor(), Classifier()], ids=repr)
def test_check_estimator(estimator):
    outcomes = check_estimator(estimator, on_fail=None)
    assert len(outcomes) > 45
    assert {each["check_name"]: each["exception"] for each in outcomes if each["status"] == "failed"} == {}


def test_grid_search_in_a_pipeline():
    X, y = oracle.problem("logistic")
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), Classifier())
    grid = {"classifier__l2": [0.01, 100]}
    search = model_selection.GridSearchCV(steps, grid, cv=3, scoring="neg_log_loss").fit(X, np.where(y, "up", "down"))
    peer = linear_model.LogisticRegression(C=1 / (0.01 * len(y)), tol=1e-12, solver="newton-cholesky")
    expected = pipeline.make_pipeline(preprocessing.StandardScaler(), peer).fit(X, y)
    assert_allclose(search.predict_proba(X), expected.predict_proba(X), atol=1e-8)
    assert set(search.predict(X)) == {"up", "down"}


def test_text_columns_pass_through():
    frame = oracle.frame()
    X = frame[["x", "region"]]
    estimator = Regressor("poisson").fit(X, frame["count"])
    assert_allclose(estimator.predict(X), jaxgd.fit_formula("count ~ x + region", frame, "poisson").predict(frame))
    assert estimator.feature_names_in_.tolist() == ["x", "region"]


def test_the_penalty_conventions_in_the_docs():
    X, y = oracle.problem("squared")
    alpha, ratio, rows = 0.1, 0.3, len(y)
    elastic = jaxgd.fit(X, y, l1=alpha * ratio, l2=alpha * (1 - ratio)).coef
    assert_allclose(elastic, linear_model.ElasticNet(alpha, l1_ratio=ratio, tol=1e-12).fit(X, y).coef_, atol=1e-8)
    regularised = sm.OLS(y, sm.add_constant(X)).fit_regularized(alpha=np.r_[0, [alpha] * 4], L1_wt=ratio, maxiter=500)
    assert_allclose(elastic, regularised.params[1:], atol=1e-7)
    assert_allclose(jaxgd.fit(X, y, l2=5 / rows).coef, linear_model.Ridge(5).fit(X, y).coef_)
    quantile = linear_model.QuantileRegressor(quantile=oracle.TAU, alpha=0.01).fit(X, y)
    assert_allclose(jaxgd.fit(X, y, oracle.LOSSES["quantile"], l1=0.01).coef, quantile.coef_, atol=1e-5)
    for name, peer in (("poisson", linear_model.PoissonRegressor), ("gamma", linear_model.GammaRegressor)):
        X, y = oracle.problem(name)
        assert_allclose(jaxgd.fit(X, y, name, l2=alpha).coef, peer(alpha=alpha, tol=1e-10).fit(X, y).coef_, atol=1e-6)


def test_the_penalty_convention_of_glum():
    glum = pytest.importorskip("glum")
    X, y = oracle.problem("poisson")
    peer = glum.GeneralizedLinearRegressor(family="poisson", alpha=0.1, l1_ratio=0.3, gradient_tol=1e-9).fit(X, y)
    assert_allclose(jaxgd.fit(X, y, "poisson", l1=0.03, l2=0.07).coef, peer.coef_, atol=1e-6)
