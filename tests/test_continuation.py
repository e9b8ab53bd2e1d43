"""Paths of a smooth loss, against the KKT conditions in NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, special

import jaxgd
from jaxgd._fitting import continuation
from jaxgd._objectives import candidates

SLOPES = {
    "logistic": lambda eta, y: special.expit(eta) - y,
    "poisson": lambda eta, y: np.exp(eta) - y,
    jaxgd.losses.huber(0.5): lambda eta, y: np.clip(eta - y, -0.5, 0.5),
    lambda eta, y: jnp.cosh(eta - y): lambda eta, y: np.sinh(eta - y),
}


def problem(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    X = random.standard_normal((rows, columns)) + random.standard_normal((rows, 1))
    eta = X[:, :8] @ random.normal(0, 0.7, 8)
    return X * random.uniform(0.5, 2, columns) + 3, 1.0 * (random.logistic(size=rows) < eta)


def worst_violation(path, X, y, slope, weights=None, offset=0, l2=0, factors=1):
    """As a share of the strength."""
    weights = np.ones(len(y)) if weights is None else weights
    slopes = slope(path.intercept[:, None] + path.coef @ X.T + offset, y) * weights / weights.sum()
    gradient = slopes @ X + l2 * path.coef
    limit = path.l1[:, None] * factors
    violation = np.where(path.coef == 0, abs(gradient) - limit, abs(gradient + limit * np.sign(path.coef)))
    return (np.maximum(violation.max(1), abs(slopes.sum(1))) / path.l1).max()


def methods(path):
    return [path.model(index).method for index in range(len(path.l1))]


@pytest.mark.parametrize("shape", [(300, 12), (80, 900)])
@pytest.mark.parametrize("loss", SLOPES, ids=["logistic", "poisson", "huber", "own"])
def test_every_strength_is_optimal(loss, shape):
    X, y = problem(*shape)
    path = jaxgd.fit_path(X, y, loss, count=40)
    assert worst_violation(path, X, y, SLOPES[loss]) < 1e-4
    assert methods(path).count("proximal Newton continuation") > 30


@pytest.mark.parametrize("kind", [np.asarray, np.asfortranarray, sparse.csr_array])
def test_weights_an_offset_and_a_ridge_on_several_blocks(kind, monkeypatch):
    monkeypatch.setattr(candidates, "_FEWEST_BLOCK_ROWS", 64)
    monkeypatch.setattr(candidates, "_BLOCK_CELLS", 0)
    X, y = problem(401, 500)
    random = np.random.default_rng(1)
    options = {"weights": random.integers(3, size=401), "offset": random.normal(size=401), "l2": 0.01}
    spoilt = np.where(options["weights"][:, None] > 0, X, np.nan)
    path = jaxgd.fit_path(kind(spoilt), y, "logistic", count=25, **options)
    assert worst_violation(path, X, y, SLOPES["logistic"], **options) < 1e-4
    assert set(methods(path)) == {"proximal Newton continuation"}


@pytest.mark.parametrize("grid", [[1e-2], [0.3, 0.299, 0.05, 0.0499, 0.0498, 0.004], np.linspace(2, 0.01, 30)])
def test_an_uneven_grid_with_too_few_candidates_and_a_repeated_column(grid, monkeypatch):
    monkeypatch.setattr(continuation, "_SPARE_CANDIDATES", 2)
    X, y = problem(100, 300)
    X[:, -1] = X[:, 0]
    X[:, -2] = 7
    path = jaxgd.fit_path(X, y, "logistic", l1=grid)
    assert worst_violation(path, X, y, SLOPES["logistic"]) < 1e-4


def test_the_values_are_those_of_single_fits():
    X, y = problem(200, 30)
    path = jaxgd.fit_path(X, y, "logistic", count=12, standardize=True)
    for index in (0, 4, 11):
        single = jaxgd.fit(X, y, "logistic", l1=path.l1[index], standardize=True)
        assert path.model(index).value == pytest.approx(single.value, rel=1e-10)
        assert path.coef[index] == pytest.approx(single.coef, abs=1e-5)


def test_a_bad_cell_in_a_column_that_is_never_used_is_named():
    X, y = problem(60, 900)
    X[17, 850] = np.inf
    with pytest.raises(jaxgd.InputError, match="850"):
        jaxgd.fit_path(X, y, "logistic", l1=[0.3, 0.2])


def test_a_column_that_a_penalty_leaves_alone_is_examined_first():
    class Lasso(jaxgd.Penalty):
        strength = 1.0

        def value(self, coef):
            return self.strength * jnp.abs(coef[2:]).sum()

    X, y = problem(200, 40)
    path = jaxgd.fit_path(X, y, penalty=Lasso(), count=6)
    assert worst_violation(path, X, y, lambda eta, y: eta - y, factors=np.arange(40) >= 2) < 1e-6
    assert set(methods(path)[1:]) == {"proximal Newton continuation"}
    X[:, 1] = X[:, 0]
    with pytest.warns(jaxgd.FitWarning, match="depend on others"):
        jaxgd.fit_path(X, y, penalty=Lasso(), count=6)
