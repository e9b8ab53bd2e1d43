"""`constraints` and `monotone` in `fit`."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special
from scipy.optimize import LinearConstraint, NonlinearConstraint

import jaxgd

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((400, 5)) * [1, 100, 0.01, 1, 1] + [0, 0, 0, 50, 0]
ETA = (X - X.mean(0)) / X.std(0) @ [0.8, -0.5, 0.3, 0, 0.4]
REAL = ETA + RANDOM.standard_normal(400)
BINARY = 1.0 * (RANDOM.logistic(size=400) < ETA)
COUNTS = RANDOM.poisson(np.exp(ETA / 2)).astype(float)
AGE = RANDOM.uniform(0, 10, 400)
TABLE = pd.DataFrame({"age": AGE, "x": X[:, 0], "y": np.sin(AGE) + AGE / 3 + RANDOM.normal(0, 0.3, 400)})


def random_rows(seed, count=9):
    """Two equalities, and inequalities of which one is repeated."""
    random = np.random.default_rng(seed)
    A = random.standard_normal((count, 5)) * X.std(0)
    A[-1] = 2 * A[-2]
    inside = A @ (0.2 * random.standard_normal(5) / X.std(0))
    return A, np.r_[inside[:2], inside[2:] - 0.1], np.r_[inside[:2], np.full(count - 2, np.inf)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (0.03, 0.01)])
def test_logistic_fits_meet_the_kkt_conditions(seed, l1, l2):
    A, lower, upper = random_rows(seed, 9 if seed else 500)
    data = sparse.csr_array(X) if seed == 1 else X
    model = jaxgd.fit(data, BINARY, "logistic", l1=l1, l2=l2, constraints=LinearConstraint(A, lower, upper))
    rows = A @ model.coef
    residuals = special.expit(X @ model.coef + model.intercept) - BINARY
    gradient = residuals @ X / len(X) + l2 * model.coef + model.multipliers @ A
    violation = np.where(model.coef == 0, np.maximum(np.abs(gradient) - l1, 0), gradient + l1 * np.sign(model.coef))
    assert_allclose(rows, np.clip(rows, lower, upper), atol=1e-12)
    assert_allclose(violation / np.abs(X).max(0), 0, atol=1e-7)
    assert (model.multipliers[2:] <= 0).all() and abs(residuals.mean()) < 1e-8
    assert_allclose((rows - lower) * model.multipliers, 0, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_median_regression_is_the_linear_program(seed):
    A, lower, upper = random_rows(seed)
    n = len(X)
    design = np.c_[np.ones(n), X, np.eye(n), -np.eye(n)]
    rows = [LinearConstraint(design, REAL, REAL), LinearConstraint(np.pad(A, [(0, 0), (1, 2 * n)]), lower, upper)]
    costs = np.r_[np.zeros(6), np.ones(2 * n) / n]
    expected = optimize.milp(costs, constraints=rows, bounds=optimize.Bounds(np.where(costs, 0, -np.inf)))
    assert jaxgd.fit(X, REAL, "absolute", constraints=LinearConstraint(A, lower, upper)).value == pytest.approx(
        expected.fun, 1e-8
    )


@pytest.mark.parametrize(("loss", "y", "family"), [("squared", REAL, "Gaussian"), ("poisson", COUNTS, "Poisson")])
@pytest.mark.parametrize("cov", ["classical", "robust"])
def test_errors_under_equalities_are_those_of_the_reduced_model(loss, y, family, cov):
    # coef[4] = 1 - coef[0], and coef[3] = 0.1
    rows = LinearConstraint([[1, 0, 0, 0, 1], [0, 0, 0, 1, 0]], [1, 0.1], [1, 0.1])
    found = jaxgd.fit(X, y, loss, constraints=rows).summary(cov)
    reduced = np.c_[X[:, 0] - X[:, 4], X[:, 1:3]]
    offset = X[:, 4] + 0.1 * X[:, 3]
    expected = jaxgd.fit(reduced, y, loss, offset=offset).summary(cov)
    assert_allclose(found.stderr, [*expected.stderr, np.nan, expected.stderr[1]], 1e-6)
    assert found.aic == pytest.approx(expected.aic) and "Set by the constraints alone: x3." in found.notes
    peer = sm.GLM(y, sm.add_constant(reduced), getattr(sm.families, family)(), offset=offset).fit()
    assert_allclose(found.estimate[:4], peer.params, 1e-6)


def test_an_equality_that_determines_collinear_columns():
    group = np.arange(400) % 3
    model = jaxgd.fit(np.eye(3)[group], REAL, constraints=LinearConstraint(np.ones(3), 0, 0))
    means = np.array([REAL[group == level].mean() for level in range(3)])
    assert_allclose(model.coef, means - means.mean(), atol=1e-10)
    assert np.isfinite(model.summary().stderr).all()


def test_the_simplex_with_a_loss_of_your_own_and_several_outputs():
    Z = X / X.std(0) - (X / X.std(0)).mean(0)
    options = {"bounds": (0, None), "constraints": LinearConstraint(np.ones(5), 1, 1)}
    model = jaxgd.fit(Z, REAL, lambda eta, y: jnp.log1p((eta - y) ** 2), intercept=False, **options)
    expected = optimize.minimize(
        lambda w: np.log1p((Z @ w - REAL) ** 2).mean(),
        np.full(5, 0.2),
        bounds=[(0, 1)] * 5,
        constraints=options["constraints"],
        tol=1e-14,
    )
    assert_allclose(model.coef, expected.x, atol=1e-6)
    shared = LinearConstraint(np.eye(1, 10, 0) - np.eye(1, 10, 1), 0, 0)
    model = jaxgd.fit(X, np.c_[REAL, -REAL], constraints=shared)
    assert_allclose(model.coef[0], 0, atol=1e-10)


def test_a_large_intercept_hides_no_contradiction():
    with pytest.raises(jaxgd.InputError, match="infeasible"):
        jaxgd.fit(X, REAL + 1e10, constraints=LinearConstraint([[1, 0, 0, 0, 1]] * 2, [0, 1e-3], [0, 1]))


def test_tall_data_streams_and_files_agree(tmp_path):
    random = np.random.default_rng(0)
    tall = random.standard_normal((300_000, 8))
    y = 1.0 * (random.logistic(size=len(tall)) < tall @ random.normal(0, 0.5, 8))
    rising = LinearConstraint(np.diff(np.eye(8), axis=0), 0)
    model = jaxgd.fit(tall, y, "logistic", constraints=rising)
    expected = jaxgd.fit(np.cumsum(tall[:, ::-1], 1)[:, ::-1], y, "logistic", bounds=([None, *[0] * 7], None))
    streamed = jaxgd.fit_batches(
        lambda: zip(np.split(tall, 3), np.split(y, 3), strict=True), "logistic", constraints=rising
    )
    for found in (model, streamed):
        assert_allclose(found.coef, np.cumsum(expected.coef), atol=1e-6)
    model.save(tmp_path / "model.json")
    assert_allclose(jaxgd.load(tmp_path / "model.json").multipliers, model.multipliers)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("formula", ["y ~ grade", "y ~ 0 + grade", "y ~ C(rank)", "y ~ C(rank, contr.treatment(4))"])
def test_an_ordered_factor_is_isotonic_regression(formula, direction):
    rank = AGE.astype(int)
    grade = pd.Categorical.from_codes(rank, list("qwertyuiop"), ordered=True)
    table = TABLE.assign(rank=rank, grade=grade, y=direction * TABLE.y)
    model = jaxgd.fit_formula(formula, table, monotone={"grade" if "grade" in formula else "rank": direction})
    means = table.groupby("rank").y.agg(["mean", "size"])
    expected = optimize.isotonic_regression(means["mean"], weights=means["size"], increasing=direction > 0).x
    assert_allclose(model.predict(table), expected[rank], atol=1e-10)


@pytest.mark.parametrize("term", ["bs(age, df=9)", "bs(age, df=9, include_intercept=True)", "cr(age, df=8)"])
def test_a_spline_never_falls(term):
    grid = pd.DataFrame({"age": np.linspace(AGE.min(), AGE.max(), 2000), "x": 0.0})
    free = jaxgd.fit_formula(f"y ~ x + {term}", TABLE)
    model = jaxgd.fit_formula(f"y ~ x + {term}", TABLE, monotone={"age": 1})
    assert np.diff(free.predict(grid)).min() < -1e-3 and np.diff(model.predict(grid)).min() > -1e-12
    assert free.value < model.value < jaxgd.fit_formula("y ~ x + age", TABLE).value / 1.5
    rising = TABLE.assign(y=AGE + AGE**2 / 10)  # it does not bind
    assert jaxgd.fit_formula(f"y ~ {term}", rising, monotone={term: 1}).value == pytest.approx(
        jaxgd.fit_formula(f"y ~ {term}", rising).value, abs=1e-12
    )


def test_a_number_is_held_at_exactly_zero():
    expected = jaxgd.fit(X[:, 1:], REAL).coef
    table = pd.DataFrame(X, columns=list("abcde"))
    for data, monotone in ((X, {0: -1}), (X, [-1, -1, 0, 0, 0]), (table, {"a": -1, "b": -1})):
        model = jaxgd.fit(data, REAL, monotone=monotone)
        assert model.coef[0] == 0
        assert_allclose(model.coef[1:], expected, 1e-9)
    assert model.summary(replicates=20).cov == "bootstrap"


def test_separation_counts_only_where_the_constraints_allow_it():
    rank = np.arange(400) % 4
    table = {"rank": rank, "y": np.where(rank == 3, 1, BINARY)}
    with pytest.warns(jaxgd.FitWarning, match="No finite value"):
        assert jaxgd.fit_formula("y ~ C(rank)", table, "logistic", monotone={"rank": 1}).unbounded == [2]
    model = jaxgd.fit_formula("y ~ C(rank)", table, "logistic", monotone={"rank": -1})
    assert not model.unbounded and model.predict(table).mean() == pytest.approx(table["y"].mean())


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ age", {"monotone": {"ages": 1}}, "did you mean 'age'"),
        ("y ~ age", {"monotone": {"age": 2}}, "must be 1"),
        ("y ~ age * x", {"monotone": {"age": 1}}, "also acts through age:x"),
        ("y ~ age + I(age ** 2)", {"monotone": {"age": 1}}, "also acts through"),
        ("y ~ I(1 / age)", {"monotone": {"age": 1}}, "not a term"),
        ("y ~ poly(age, 2)", {"monotone": {"poly(age, 2)": 1}}, "use bs"),
        ("y ~ size", {"monotone": {"size": 1}}, "needs the order"),
        ("y ~ age", {"constraints": NonlinearConstraint(sum, 0, 1)}, "only minimize"),
        ("y ~ age", {"monotone": {"age": 1}, "solver": jaxgd.LBFGS()}, "need Newton"),
        ("y ~ age", {"monotone": {"age": 1}, "bounds": (None, -1)}, r"monotone\['age'\] cannot be met"),
        (
            "y ~ age + x",
            {"constraints": LinearConstraint([[0, 1], [1, 1], [2, 2]], [0, 1, 0], [9, 2, 1])},
            "bounds, row 1 of constraints, row 2 of",
        ),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(jaxgd.InputError, match=message):
        jaxgd.fit_formula(formula, TABLE.assign(size=np.resize(["low", "mid", "high"], 400)), **options)
