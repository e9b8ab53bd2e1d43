"""A penalty that is given by its value takes the routes of the built-in ones. MCP and SCAD are two such."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from routes import ROUTES

import jaxgd
from jaxgd import InputError, Status
from jaxgd.penalties import MCP, SCAD

X, Y = oracle.problem("logistic")
X = X * np.geomspace(0.3, 30, X.shape[1])
PRIOR = np.linspace(-0.1, 0.1, X.shape[1])
WAYS = ROUTES | {"batches": lambda X, y, loss, **given: jaxgd.fit_batches(lambda: [(X, y)] * 400, loss, **given)}


class NearPrior(jaxgd.Penalty):
    kinks = PRIOR

    def value(self, coef):
        return 0.2 * jnp.abs(coef - PRIOR).sum()


@dataclass(frozen=True)
class Lasso(jaxgd.Penalty):
    strength: float

    def value(self, coef):
        return self.strength * jnp.abs(coef).sum()


def roughness(coef):
    return jnp.sum(jnp.diff(coef) ** 2) / 2


@pytest.mark.parametrize("route", WAYS)
def test_a_penalty_with_kinks_is_a_lasso_about_an_offset(route):
    expected = PRIOR + jaxgd.fit(X, Y, "logistic", offset=X @ PRIOR, l1=0.2).coef
    assert 0 < np.sum(expected == PRIOR) < len(PRIOR)
    coef = WAYS[route](X, Y, "logistic", penalty=NearPrior()).coef
    assert_allclose(coef, expected, atol=1e-6)
    assert ((coef == PRIOR) == (expected == PRIOR)).all()


@pytest.mark.parametrize("route", WAYS)
def test_a_smooth_penalty_meets_the_normal_equations(route):
    differences, centred = np.diff(np.eye(4), axis=0), X - X.mean(0)
    expected = np.linalg.solve(centred.T @ centred / len(X) + differences.T @ differences, Y @ centred / len(X))
    model = WAYS[route](X, Y, "squared", penalty=roughness)
    assert model.status == Status.CONVERGED
    assert_allclose(model.coef, expected, atol=1e-7)


@pytest.mark.parametrize("name", ["poisson", "quantile", "multinomial"])
@pytest.mark.parametrize("standardize", [False, True])
def test_an_elastic_net_as_one_function(name, standardize):
    X, y = oracle.problem(name)
    X = X * [1, 3, 0.2, 1]
    own = jaxgd.fit(
        X, y, oracle.LOSSES[name], penalty=lambda c: jnp.sum(0.03 * abs(c) + 0.05 * c**2), standardize=standardize
    )
    built_in = jaxgd.fit(X, y, oracle.LOSSES[name], l1=0.03, l2=0.1, standardize=standardize)
    assert own.value == pytest.approx(built_in.value, rel=1e-9)
    assert ((own.coef == 0) == (built_in.coef == 0)).all()


def test_unequal_slopes_on_the_two_sides_of_a_kink():
    """With orthonormal columns, the solution is a soft threshold at -0.1 and 0.5."""
    X = np.linalg.qr(np.random.default_rng(0).standard_normal((50, 4)))[0] * 50**0.5
    penalty = lambda coef: jnp.sum(jnp.maximum(0.5 * coef, -0.1 * coef))  # noqa: E731
    model = jaxgd.fit(X, X @ [0.8, 0.4, -0.05, -0.3], intercept=False, penalty=penalty)
    assert_allclose(model.coef, [0.3, 0, 0, -0.2], atol=1e-12)


def test_a_smooth_penalty_has_the_standard_errors_of_a_ridge():
    own, ridge = jaxgd.fit(X, Y, "logistic", penalty=lambda c: 0.1 * c @ c), jaxgd.fit(X, Y, "logistic", l2=0.2)
    for cov in ("classical", "robust"):
        assert_allclose(own.summary(cov).stderr, ridge.summary(cov).stderr, rtol=1e-7)
    assert jaxgd.fit(X, Y, "logistic", penalty=Lasso(0.02)).summary(replicates=20).cov == "bootstrap"


def test_diagnoses_see_through_a_penalty():
    level = np.arange(len(X)) % 3
    with pytest.warns(jaxgd.FitWarning, match="depend on others"):  # equal effects cost nothing, and are a constant
        assert jaxgd.fit(np.eye(3)[level], Y, "logistic", penalty=roughness).dependent == [2]
    for penalty in (lambda coef: jnp.sum(coef[:4] ** 2), MCP(0.01)):
        with pytest.warns(jaxgd.FitWarning, match="No finite value is best for column 4"):
            jaxgd.fit(np.c_[X, level == 0], Y * (level != 0), "logistic", penalty=penalty)


def test_the_derivative_in_a_penalty():
    def fitted(strength):
        return jaxgd.fit(
            X, Y, penalty=lambda coef: strength * (roughness(coef) + 0.02 * jnp.abs(coef).sum())
        ).coef.sum()

    with jax.enable_x64(True):
        assert jax.jit(jax.grad(fitted))(0.5) == pytest.approx((fitted(0.5001) - fitted(0.4999)) / 2e-4, rel=1e-5)


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        ("l2", "give l1 or l2"),
        (MCP, "MCP\\(0.1\\)"),
        (jaxgd.Penalty(), "must define value"),
        (lambda coef: coef**2, "sum it"),
        (lambda coef, strength: strength, r"penalty\(coef\)"),
        (lambda coef: np.sum(np.asarray(coef) ** 2), "use jax.numpy"),
        (lambda coef: jnp.abs(jnp.diff(coef)).sum(), "several coefficients share"),
        (jnp.linalg.norm, "several coefficients share"),
        (lambda coef: jnp.sqrt(jnp.abs(coef)).sum(), "infinite slope"),
        (lambda coef: -jnp.log(coef).sum(), "penalty or its gradient is not finite"),
        (MCP([1, 2]), "one for each of 4 columns"),
        (MCP(-1), "must be finite and >= 0"),
        (MCP({"a": 1}), "only if X is a table"),
        (SCAD(1, gamma=2), "needs gamma > 2"),
    ],
)
def test_a_penalty_that_cannot_be_solved_is_refused(penalty, message):
    with pytest.raises(InputError, match=message):
        jaxgd.fit(X, Y, penalty=penalty)


def test_an_undeclared_kink_or_a_penalty_with_no_minimum_is_not_converged():
    with pytest.raises(jaxgd.ConvergenceError, match="kinks"):
        jaxgd.fit(X, Y, "logistic", penalty=NearPrior().value)
    with pytest.raises(jaxgd.NoOptimumError):
        jaxgd.fit(X, Y, penalty=lambda coef: -1e4 * coef @ coef)


def threshold(penalty, z):
    """The minimum of (b - z)^2 / 2 plus the penalty, in closed form."""
    strength, gamma, size = penalty.strength, penalty.gamma, abs(z)
    if size > gamma * strength:
        return z
    if isinstance(penalty, MCP):
        return np.sign(z) * max(size - strength, 0) / (1 - 1 / gamma)
    if size <= 2 * strength:
        return np.sign(z) * max(size - strength, 0)
    return np.sign(z) * ((gamma - 1) * size - gamma * strength) / (gamma - 2)


def coordinate_descent(X, y, penalty, coef):
    X, coef = (X - X.mean(0)) / X.std(0), coef.copy()
    residual = y - y.mean() - X @ coef
    for _ in range(500):
        before = coef.copy()
        for j in range(len(coef)):
            coef[j] = threshold(penalty, coef[j] + X[:, j] @ residual / len(y))
            residual -= X[:, j] * (coef[j] - before[j])
        if np.abs(coef - before).max() < 1e-13:
            break
    return coef


def sparse_truth(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    X = random.standard_normal((rows, columns)) * random.uniform(0.5, 4, columns)
    return X, X[:, :5] / X[:, :5].std(0) @ [2, -1, 0.5, 0.3, -0.2] + random.standard_normal(rows)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", [MCP, SCAD])
def test_mcp_and_scad_match_coordinate_descent(kind, route):
    X, y = sparse_truth(240, 8)
    model = ROUTES[route](X, y, penalty=kind(0.15), standardize=True)
    assert model.status == Status.LOCAL_MINIMUM
    assert_allclose(model.coef * X.std(0), coordinate_descent(X, y, kind(0.15), np.zeros(8)), atol=1e-6)


@pytest.mark.parametrize(("name", "kind"), [("mcp", MCP), ("scad", SCAD)])
def test_a_wide_path_of_local_minima(name, kind):
    X, y = sparse_truth(100, 400)
    path = jaxgd.fit_path(X, y, penalty=name, standardize=True, count=12, ratio=0.08)
    assert path.l1[0] == pytest.approx(np.abs((y - y.mean()) @ (X / X.std(0))).max() / len(y))
    assert not path.coef[0].any() and "continuation" in path.model(5).method
    for strength, coef in zip(path.l1, path.coef * X.std(0), strict=True):
        assert_allclose(coordinate_descent(X, y, kind(strength), coef), coef, atol=1e-6)


def test_a_path_of_a_users_penalty_is_that_of_the_built_in_one():
    X, y = oracle.problem("poisson")
    built_in = jaxgd.fit_path(X, y, "poisson", count=8, cv=3, l2=0.1)
    for options in ({"penalty": Lasso(7.0), "l2": 0.1}, {"penalty": lambda coef: 0.05 * coef @ coef}):
        own = jaxgd.fit_path(X, y, "poisson", count=8, cv=3, **options)
        assert_allclose(own.l1, built_in.l1)
        assert_allclose(own.coef, built_in.coef, atol=1e-7)
        assert_allclose(own.cv_loss, built_in.cv_loss, rtol=1e-7)


def test_a_path_on_a_table_is_the_fit_at_each_strength():
    frame = oracle.frame()[["x", "region", "y"]]
    path = jaxgd.fit_path(frame, "y", penalty=MCP(1, gamma=30), l1=[0.05])
    model = jaxgd.fit(frame, "y", penalty=MCP(0.05, gamma=30))
    assert model.columns == path.columns and len(model.columns) == 5
    assert_allclose(path.coef[0], model.coef, atol=1e-8)


def test_a_new_strength_compiles_nothing(compilations):
    jaxgd.fit(X, Y, "logistic", penalty=MCP(0.02), solver=jaxgd.Newton())
    compilations.clear()
    jaxgd.fit(X, Y, "logistic", penalty=MCP(0.03, gamma=4), solver=jaxgd.Newton())
    assert not compilations


def mcp_slope(size, strength):
    return np.maximum(strength - size / 3, 0)


def scad_slope(size, strength):
    return np.minimum(strength, np.maximum(3.7 * strength - size, 0) / 2.7)


@pytest.mark.parametrize(("name", "slope"), [("mcp", mcp_slope), ("scad", scad_slope)])
def test_a_path_with_more_columns_than_rows_is_stationary_throughout(name, slope):
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(100, 300))
    y = wide[:, :4] @ [2, -2, 1.5, 1] + rng.normal(size=100)
    path = jaxgd.fit_path(wide, y, penalty=name, standardize=True)
    assert len(path.l1) == 100
    coef = path.coef * wide.std(axis=0)
    gradient = (path.coef @ wide.T + path.intercept[:, None] - y) @ wide / len(y) / wide.std(axis=0)
    slopes = slope(np.abs(coef), path.l1[:, None])
    assert np.where(coef != 0, np.abs(gradient + slopes * np.sign(coef)), np.abs(gradient) - slopes).max() < 1e-5


@pytest.mark.parametrize("cv", [None, 3])
def test_a_path_ends_where_the_classes_are_separated(cv):
    rng = np.random.default_rng(1)
    wide = rng.normal(size=(60, 40))
    y = 2 * wide[:, 0] + rng.logistic(size=60) > 0
    with pytest.warns(jaxgd.FitWarning, match="The path ends after"):
        path = jaxgd.fit_path(wide, y, "logistic", penalty="mcp", standardize=True, count=20, cv=cv)
    assert 1 < len(path.l1) == len(path.coef) < 20
    assert path.coef[-1, 0] > 0
    assert cv is None or len(path.cv_loss) == len(path.l1)


def test_strengths_by_column_multiply_the_grid():
    path = jaxgd.fit_path(X, Y, penalty=MCP([0, 1, 1, 1]), count=3)
    assert_allclose(path.coef[0], [np.polyfit(X[:, 0], Y, 1)[0], 0, 0, 0], atol=1e-9)


def test_a_penalty_that_holds_an_array_is_not_taken_for_a_quadratic():
    strengths = np.full(X.shape[1], 3.0)
    model = jaxgd.fit(X, Y, penalty=lambda coef: jnp.sum(strengths * coef**4))
    assert_allclose(X.T @ (model.predict(X) - Y) / len(Y), -4 * strengths * model.coef**3, atol=1e-9)


def test_a_strength_by_term_leaves_the_other_terms_unpenalised():
    table = {"a": X[:, 0], "kind": np.array(list("pqr"))[np.arange(len(X)) % 3], "b": X[:, 1]}
    dense = np.c_[X[:, 0], np.eye(3)[np.arange(len(X)) % 3, 1:], X[:, 1]]
    expected = jaxgd.fit(dense, Y, penalty=MCP([0.2, 0, 0, 0.1]))
    for strength in ({"a": 0.2, "b": 0.1}, [0.2, 0, 0.1]):
        assert_allclose(jaxgd.fit(table, Y, penalty=MCP(strength)).coef, expected.coef, atol=1e-8)
    path = jaxgd.fit_path(table, Y, penalty=MCP({"a": 2, "b": 1}), l1=[0.1])
    assert_allclose(path.coef[0], expected.coef, atol=1e-8)


def test_a_path_needs_no_strength_but_a_fit_does():
    path = jaxgd.fit_path(X, Y, penalty=MCP(gamma=5), l1=[0.1])
    assert_allclose(path.coef[0], jaxgd.fit(X, Y, penalty=MCP(0.1, 5)).coef, atol=1e-8)
    with pytest.raises(InputError, match="MCP needs a strength"):
        jaxgd.fit(X, Y, penalty=MCP(gamma=5))


def test_a_penalty_as_an_argument_of_jit():
    @jaxgd.pytree
    class Lasso(jaxgd.Penalty):
        strength: float

        def value(self, coef):
            return self.strength * jnp.abs(coef).sum()

    with jax.enable_x64(True):
        fitted = jax.jit(lambda penalty: jaxgd.fit(X, Y, penalty=penalty).coef)
        assert_allclose(fitted(Lasso(0.1)), jaxgd.fit(X, Y, l1=0.1).coef, atol=1e-6)
        assert_allclose(fitted(MCP(0.1, 8)), jaxgd.fit(X, Y, penalty=MCP(0.1, 8)).coef, atol=1e-6)
        with pytest.raises(InputError, match="a traced strength cannot go by name"):
            jax.jit(lambda penalty: jaxgd.fit({"a": X[:, 0]}, Y, penalty=penalty).coef)(MCP({"a": 0.1}))


def test_an_infinite_adaptive_weight_is_named_as_the_cause():
    weights = np.r_[np.inf, np.ones(X.shape[1] - 1)]
    with pytest.raises(InputError, match="If a weight in it is infinite"):
        jaxgd.fit(X, Y, penalty=lambda coef: weights @ jnp.abs(coef))
