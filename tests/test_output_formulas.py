"""A formula for each output, and so a block of parameters with a design of its own for each.

The model is a normal whose mean and log standard deviation are both linear. Its likelihood, scores and Hessian are
written out here by hand.
"""

import json
import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import routes
import statsmodels.formula.api as smf
from bench import simulated
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize

import jaxgd
from jaxgd._design.blocks import Dense
from jaxgd._objectives.layout import Layout

ROWS = 600
FORMULAS = {"mean": "y ~ x + kind", "spread": "~ z + x"}
NAMES = ["x (mean)", "kind[T.b] (mean)", "kind[T.c] (mean)", "z (spread)", "x (spread)"]


def normal(eta, y):
    return eta[1] + ((y - eta[0]) * jnp.exp(-eta[1])) ** 2 / 2


NORMAL = jaxgd.Loss(normal, outputs=("mean", "spread"), mean=lambda eta: eta[0])


def make_table(rows=ROWS, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"x": 30 + 4 * random.standard_normal(rows), "z": random.random(rows) / 10})
    table["kind"] = random.choice(list("abc"), rows)
    noise = np.exp(5 * table.z - table.x / 30) * random.standard_normal(rows)
    return table.assign(y=table.x / 2 + (table.kind == "b") + noise)


TABLE = make_table()


class ByHand:
    """Its parameters are in jaxgd's order: both intercepts, and then the coefficients of each output."""

    def __init__(self, table, mean=None, spread=None):
        mean = np.c_[table.x, table.kind == "b", table.kind == "c"] if mean is None else mean
        spread = np.c_[table.z, table.x] if spread is None else spread
        ones = np.ones(len(table))
        self.A = np.c_[ones, 0 * ones, mean, 0 * spread]
        self.B = np.c_[0 * ones, ones, 0 * mean, spread]
        self.y = table.y.to_numpy()

    def standardised(self, params):
        precision = np.exp(-self.B @ params)
        return (self.y - self.A @ params) * precision, precision

    def value(self, params):
        return np.mean(self.B @ params + self.standardised(params)[0] ** 2 / 2)

    def scores(self, params):
        residual, precision = self.standardised(params)
        return -(residual * precision)[:, None] * self.A + (1 - residual**2)[:, None] * self.B

    def hessian(self, params):
        residual, precision = self.standardised(params)
        cross = self.A.T * (2 * residual * precision) @ self.B
        return self.A.T * precision**2 @ self.A + cross + cross.T + self.B.T * (2 * residual**2) @ self.B

    def gradient(self, params):
        return self.scores(params).mean(0)

    def optimum(self):
        start = np.linalg.lstsq(self.A, self.y)[0]
        near = optimize.minimize(self.value, start, jac=self.gradient).x
        return optimize.root(self.gradient, near, jac=lambda params: self.hessian(params) / len(self.y), tol=1e-13).x


HAND = ByHand(TABLE)
BEST = HAND.optimum()


def fit(formulas=FORMULAS, table=TABLE, **options):
    return jaxgd.fit_formula(formulas, table, NORMAL, **options)


@pytest.mark.parametrize("route", [name for name in routes.EAGER if name != "subsampled"])
def test_every_route_finds_the_optimum(route):
    model = routes.EAGER[route](TABLE, FORMULAS, NORMAL)
    assert model.columns == NAMES and model.coef.shape == (5,) and model.intercept.shape == (2,)
    assert_allclose(model.params, BEST, atol=2e-4)
    assert_allclose(model.value, HAND.value(BEST), rtol=1e-9)


@pytest.mark.parametrize("mean", ["x + kind", "x + I(1 * (kind == 'b')) + I(1 * (kind == 'c'))"])
def test_tall_data_is_subsampled(mean):
    table = make_table(400_000)
    model = fit(FORMULAS | {"mean": f"y ~ {mean}"}, table)
    assert model.method.startswith("subsampled")
    assert_allclose(model.params, ByHand(table).optimum(), atol=1e-4)


def test_batches():
    model = jaxgd.fit_batches(lambda: (TABLE[i : i + 250] for i in range(0, ROWS, 250)), NORMAL, target=FORMULAS)
    assert_allclose(model.params, BEST, atol=1e-5)


def test_on_a_device():
    with simulated.accelerator(), simulated.small_thresholds():
        table = make_table(6000)
        model = fit(table=table)
        errors = model.summary("classical").stderr
    hand = ByHand(table)
    assert_allclose(model.params, hand.optimum(), atol=1e-4)
    assert_allclose(errors, np.linalg.inv(hand.hessian(model.params)).diagonal() ** 0.5, rtol=1e-6)


def test_inside_jit_with_a_column_that_both_outputs_have():
    formulas = {"mean": "y ~ x + I(2 * x)", "spread": "~ z + x"}
    with jax.enable_x64(True):
        model = jax.jit(lambda weights: fit(formulas, weights=weights))(np.ones(ROWS))
        assert_array_equal(model.dependent, [False, True, False, False])
        assert_allclose(np.delete(model.params, 3), ByHand(TABLE, mean=TABLE[["x"]]).optimum(), atol=1e-5)


def test_standard_errors():
    model = fit()
    bread = np.linalg.inv(HAND.hessian(BEST))
    scores = HAND.scores(BEST)
    clusters = np.arange(ROWS) % 40
    summed = np.array([scores[clusters == each].sum(0) for each in range(40)])
    correction = 40 / 39 * (ROWS - 1) / (ROWS - len(BEST))
    assert model.summary().names == ["Intercept (mean)", "Intercept (spread)", *NAMES]
    assert_allclose(model.summary("classical").covariance, bread, rtol=1e-4)
    assert_allclose(model.summary().covariance, bread @ scores.T @ scores @ bread, rtol=1e-4)
    assert_allclose(
        model.summary(clusters=clusters).covariance, correction * bread @ summed.T @ summed @ bread, rtol=1e-4
    )
    assert_allclose(model.summary("bootstrap", replicates=200).stderr, model.summary().stderr, rtol=0.2)


def squares(eta, y):
    return ((eta[0] - y[0]) ** 2 + (eta[1] - y[1]) ** 2) / 2


@pytest.mark.parametrize("second", ["z", "x + z + kind"])
@pytest.mark.parametrize("loss", [jaxgd.Loss(squares), jaxgd.losses.squared])
def test_two_regressions_with_correlated_noise_each_have_their_own_degrees_of_freedom(loss, second):
    table = TABLE[:30].assign(w=TABLE.z + TABLE.y)
    model = jaxgd.fit_formula(
        {"a": "y + w ~ x + z + kind", "b": f"~ {second}"}, table, replace(loss, outputs=("a", "b"))
    )
    apart = [smf.ols("y ~ x + z + kind", table), smf.ols(f"w ~ {second}", table)]
    names = [f"{name} ({output})" for output, each in zip("ab", apart, strict=True) for name in each.exog_names]
    order = [model.summary().names.index(name) for name in names]
    clusters = np.arange(30) % 10
    for ours, theirs in [
        ({"cov": "robust"}, {"cov_type": "HC1"}),
        ({"clusters": clusters}, {"cov_type": "cluster", "cov_kwds": {"groups": clusters}, "use_t": True}),
        ({"cov": "classical"}, {}),
    ]:
        summary = model.summary(**ours)
        fits = [each.fit(**theirs) for each in apart]
        assert_allclose(summary.stderr[order], np.concatenate([each.bse for each in fits]), rtol=1e-6)
        assert_allclose(summary.pvalue[order], np.concatenate([each.pvalues for each in fits]), rtol=1e-5)
    a, b = fits
    between = a.resid @ b.resid / np.sqrt(a.df_resid * b.df_resid) * a.model.pinv_wexog @ b.model.pinv_wexog.T
    assert_allclose(summary.covariance[np.ix_(order[:5], order[5:])], between, rtol=1e-6, atol=1e-12)


def test_a_new_level_has_no_effect_where_it_is_penalised_and_the_first_levels_elsewhere(tmp_path):
    model = fit({"mean": "y ~ kind", "spread": "~ kind"}, l2={"kind (mean)": 0.01})
    model.save(tmp_path / "model.json")
    for each in (model, jaxgd.load(tmp_path / "model.json")):
        assert_allclose(each.linear_predictor({"kind": ["new"]}, unseen="reference")[0], model.intercept)
    model = jaxgd.fit_formula("y ~ 0 + kind + kind:z", TABLE, l2={"kind:z": 0.01})
    assert_allclose(model.predict({"kind": ["new"], "z": [5.0]}, unseen="reference"), model.coef[0])


def test_a_softmax_needs_its_classes_names_and_a_reference():
    with pytest.raises(jaxgd.InputError, match="in the order a, b"):
        jaxgd.fit(TABLE[["x", "kind"]], "kind", replace(jaxgd.losses.multinomial, outputs=("c", "b", "a")))
    with pytest.raises(jaxgd.InputError, match="Take one as the reference"):
        jaxgd.fit_formula({"b": "kind ~ x"}, TABLE, replace(jaxgd.losses.multinomial, outputs=("a", "b", "c")))

    def against_a(eta, y):
        return jaxgd.losses.multinomial(jnp.append(0, eta), y)

    table = TABLE.assign(code=pd.Categorical(TABLE.kind).codes)
    model = jaxgd.fit_formula({"b": "code ~ y", "c": "~ y"}, table, jaxgd.Loss(against_a, outputs=("b", "c")))
    assert_allclose(model.params, smf.mnlogit("code ~ y", table).fit(disp=0).params.to_numpy().ravel(), rtol=1e-5)


@pytest.mark.parametrize("route", ["trust-region Newton", "Newton-CG"])
def test_columns_are_collinear_only_within_an_output(route):
    formulas = {"mean": "y ~ x + kind", "spread": "~ z + x + I(z - x)"}
    with pytest.warns(jaxgd.FitWarning, match=r"I\(z - x\) \(spread\) \(on z \(spread\), x \(spread\)\)"):
        model = routes.EAGER[route](TABLE, formulas, NORMAL)
    assert model.dependent == [5]
    assert_allclose(model.params, [*BEST, 0], atol=1e-4)
    assert_array_equal(np.isnan(model.summary().stderr), np.arange(8) == 7)


def test_nearly_collinear_columns_in_both_outputs():
    table = TABLE.assign(near=TABLE.x + 1e-7 * TABLE.z)
    model = fit({"mean": "y ~ x + near", "spread": "~ near + x"}, table)
    both = table[["x", "z"]].to_numpy()
    hand = ByHand(table, both, both)
    assert model.dependent == []
    assert_allclose(model.value, hand.value(hand.optimum()), rtol=1e-6)


def test_separation_is_named_in_its_output():
    def hurdle(eta, y):
        return jnp.logaddexp(0, eta[1]) - (y != 0) * (eta[1] - (y - eta[0]) ** 2 / 2)

    table = TABLE.assign(y=TABLE.y.where((np.arange(ROWS) % 3 > 0) | (TABLE.kind == "c"), 0))
    loss = jaxgd.Loss(hurdle, outputs=("size", "any"))
    with pytest.warns(jaxgd.FitWarning, match=r"No finite value is best for kind\[T.c\] \(any\),"):
        model = jaxgd.fit_formula({"size": "y ~ kind", "any": "~ kind"}, table, loss)
    means = table[table.y != 0].groupby("kind").y.mean()
    assert model.unbounded == [3]
    assert_allclose(model.coef[:2], means.iloc[1:] - means.iloc[0], rtol=1e-6)


def test_an_estimate_that_rests_on_one_row_has_no_error_in_its_own_output():
    table = TABLE.assign(first=1.0 * (np.arange(ROWS) == 0))
    summary = fit({"mean": "y ~ x", "spread": "~ first + x"}, table, bounds={"first (spread)": (-3, 9)}).summary()
    assert [name for name, error in zip(summary.names, summary.stderr, strict=True) if np.isnan(error)] == [
        "first (spread)"
    ]


def test_penalties_and_bounds_go_by_the_names_of_the_terms():
    model = fit(l2={"z (spread)": 0.01}, l1={"x (spread)": 0.02}, bounds={"x (mean)": (0, 0.49)})
    gradient = HAND.gradient(model.params)
    assert model.coef[0] == 0.49 and gradient[2] < 0
    penalty = [0, 0, 0, 0, 0.01 * model.coef[3], 0.02 * np.sign(model.coef[4])]
    assert_allclose(np.delete(gradient, 2) + penalty, 0, atol=1e-6)


def test_a_penalty_of_ones_own_sees_the_coefficients_that_exist():
    model = fit(penalty=lambda coef: 100 * (coef[0] + coef[4]) ** 2 / 2)
    pull = 100 * (model.coef[0] + model.coef[4])
    assert_allclose(HAND.gradient(model.params) + pull * np.isin(np.arange(7), [2, 6]), 0, atol=1e-5)


def test_a_lasso_on_working_sets_meets_its_conditions():
    noise = np.random.default_rng(1).standard_normal((ROWS, 270))
    table = pd.DataFrame(noise).add_prefix("n").assign(y=noise[:, 0] + np.exp(noise[:, 1] / 2) * noise[::-1, 2])
    model = fit({"mean": "y ~ .", "spread": "~ ."}, table, l1=0.1)
    gradient = ByHand(table, noise, noise).gradient(model.params)[2:]
    assert "working sets" in model.method and model.coef[0] > 0 < model.coef[271]
    assert_allclose(gradient[model.coef != 0], -0.1 * np.sign(model.coef[model.coef != 0]), atol=1e-6)
    assert np.abs(gradient).max() < 0.1 + 1e-6


def test_more_columns_in_all_than_rows():
    noise = np.random.default_rng(1).standard_normal((200, 150))
    table = pd.DataFrame(noise).add_prefix("n").assign(y=TABLE.y)
    model = fit({"mean": "y ~ .", "spread": "~ ."}, table, l2=5.0)
    assert_allclose(ByHand(table, noise, noise).gradient(model.params), -5 * np.r_[0, 0, model.coef], atol=1e-6)


def test_a_path_starts_where_the_first_column_enters_and_scores_held_out_rows():
    formulas = {"mean": "y ~ x", "spread": "~ z + x"}
    halves = np.split(np.arange(ROWS), 2)
    path = jaxgd.fit_path(TABLE, formulas, NORMAL, count=4, ratio=0.01, cv=[halves, halves[::-1]])
    hand = ByHand(TABLE, TABLE[["x"]])
    assert path.coef.shape == (4, 3)
    assert_allclose(
        path.l1[0], np.abs(hand.gradient(np.r_[TABLE.y.mean(), np.log(np.std(TABLE.y)), 0, 0, 0])).max(), rtol=1e-5
    )
    fits = [fit(formulas, TABLE.iloc[half], l1=path.l1[2]) for half in halves]
    held_out = [ByHand(TABLE.iloc[half], TABLE[["x"]].iloc[half]) for half in halves[::-1]]
    expected = np.mean([rows.value(model.params) for rows, model in zip(held_out, fits, strict=True)])
    assert_allclose(path.cv_loss[2], expected, rtol=1e-5)


def test_predicting_and_saving(tmp_path):
    model = fit()
    new = make_table(20, seed=1)
    hand = ByHand(new)
    assert_allclose(model.linear_predictor(new), np.c_[hand.A @ model.params, hand.B @ model.params])
    model.save(tmp_path / "model.json")
    loaded = jaxgd.load(tmp_path / "model.json", NORMAL)
    assert loaded.columns == NAMES
    assert_array_equal(loaded.params, model.params)
    assert_array_equal(loaded.coef, model.coef)
    assert_array_equal(loaded.predict(new), model.predict(new))
    assert fit(init=loaded).steps <= 1 and fit(init=loaded.coef).converged
    plain = jaxgd.fit_formula(FORMULAS, TABLE, jaxgd.Loss(normal, outputs=("mean", "spread")))
    assert_array_equal(pickle.loads(pickle.dumps(plain)).predict(new), plain.predict(new))


def test_one_formula_serves_the_first_output():
    model = fit("y ~ x")
    slope, intercept = np.polyfit(TABLE.x, TABLE.y, 1)
    assert model.columns == ["x (mean)"]
    assert_allclose(model.params, [intercept, np.log(np.std(TABLE.y - slope * TABLE.x)), slope], rtol=1e-5)


def test_the_target_may_be_in_any_formula_and_a_dot_leaves_it_out():
    model = fit({"mean": "~ .", "spread": "log(y) ~ z"})
    assert model.columns == ["x (mean)", "z (mean)", *NAMES[1:4]]
    assert fit({"spread": "y ~ z"}).columns == ["z (spread)"]


def test_without_a_formula_every_column_enters_every_output():
    model = jaxgd.fit(TABLE[["x", "y"]], "y", NORMAL)
    assert model.coef.shape == (1, 2)
    assert model.summary().names == ["Intercept (mean)", "Intercept (spread)", "x (mean)", "x (spread)"]


def test_no_intercepts_and_a_missing_value():
    table = TABLE.assign(z=TABLE.z.where(TABLE.index > 0))
    with pytest.warns(jaxgd.FitWarning, match="1 row with a missing value"):
        model = fit({"mean": "y ~ 0 + kind + x", "spread": "~ 0 + I(1 + 0 * x) + z + x"}, table)
    hand = ByHand(TABLE[1:])
    assert_allclose(model.value, hand.value(hand.optimum()), rtol=1e-9)


@pytest.mark.parametrize(
    ("formulas", "message"),
    [
        ({"mean": "y ~ x", "sd": "~ z"}, "a formula for 'sd', but the loss's outputs are mean"),
        ({"mean": "~ x", "spread": "~ z"}, "exactly one of the formulas must name the target"),
        ({"mean": "y ~ x", "spread": "x ~ z"}, "exactly one of the formulas must name the target"),
        ({"mean": "y ~ x", "spread": "z"}, "a formula has the form"),
        ({"mean": "y ~ x", "spread": "~ y"}, "y is on both sides"),
        ({"mean": "y ~ 0 + x", "spread": "~ z"}, "either every output has an intercept or none does"),
    ],
)
def test_refusals(formulas, message):
    with pytest.raises(jaxgd.InputError, match=message):
        fit(formulas)


def test_the_outputs_must_have_names():
    with pytest.raises(jaxgd.InputError, match="needs a loss that names them"):
        jaxgd.fit_formula(FORMULAS, TABLE, jaxgd.Loss(normal, outputs=2))
    with pytest.raises(jaxgd.InputError, match="only when X is a table"):
        jaxgd.fit(np.ones((ROWS, 1)), FORMULAS, NORMAL)
    for outputs in ("mean", ("a", "a"), (), 0, 1.5):
        with pytest.raises(jaxgd.InputError, match="outputs must be"):
            jaxgd.Loss(normal, outputs=outputs)


@pytest.mark.parametrize("seed", range(10))
def test_a_layout_agrees_with_its_jacobian(seed):
    random = np.random.default_rng(seed)
    widths = random.integers(0, 4, random.integers(2, 5))
    n_extras, intercept = random.integers(3), bool(seed % 2)
    layout = Layout.separate({f"output {k}": int(width) for k, width in enumerate(widths)}, int(n_extras), intercept)
    X = random.standard_normal((7, widths.sum()))
    matrices = random.standard_normal((len(widths) + n_extras,) * 2 + (7,))
    matrices += matrices.swapaxes(0, 1)
    expected = 0
    for row, matrix in zip(X, matrices.T, strict=True):
        linear = linalg.block_diag(*(part[None] for part in np.split(row, widths.cumsum()[:-1])))
        jacobian = linalg.block_diag(np.c_[np.eye(len(widths))[:, : intercept * len(widths)], linear], np.eye(n_extras))
        expected += jacobian.T @ matrix @ jacobian
    assert_allclose(layout.matrix(layout.products(Dense(X, 0), matrices), matrices.sum(-1)), expected, atol=1e-12)
    flat = random.standard_normal((3, layout.n_params))
    assert_array_equal(layout.join(*layout.split(flat)), flat)


def beta(eta, y):
    a, b = jnp.exp(eta[1]) * jax.nn.sigmoid(jnp.array([eta[0], -eta[0]]))
    return gammaln(a) + gammaln(b) - gammaln(a + b) - (a - 1) * jnp.log(y) - (b - 1) * jnp.log1p(-y)


def zero_inflated(eta, y):
    poisson = y * eta[0] - jnp.exp(eta[0]) - gammaln(y + 1)
    return jnp.logaddexp(0, eta[1]) - jnp.where(y == 0, jnp.logaddexp(eta[1], poisson), poisson)


CHEMISTS = "~ fem + mar + kid5 + phd + ment"


@pytest.mark.parametrize(
    ("entry", "function", "formulas", "errors"),
    [
        ("beta_GasolineYield", beta, {"a": "`yield` ~ C(batch) + temp", "b": "~ temp"}, "observed_se"),
        ("zip_bioChemists", zero_inflated, {"a": f"art {CHEMISTS}", "b": CHEMISTS}, "se"),
    ],
)
def test_against_r(shared, entry, function, formulas, errors):
    entries = json.loads((shared / "data" / "r" / "reference.json").read_text())["entries"]
    (reference,) = (each for each in entries if each["id"] == entry)
    table = pd.read_csv(shared / "data" / "r" / reference["file"])
    model = jaxgd.fit_formula(formulas, table, jaxgd.Loss(function, outputs=("a", "b")))
    summary = model.summary("classical")
    by_output = np.argsort([name.endswith("(b)") for name in summary.names], kind="stable")
    expected = reference["values"]
    assert_allclose(summary.estimate[by_output], expected["coef"], atol=1e-6)
    assert_allclose(summary.stderr[by_output], expected[errors], rtol=1e-4)
    assert_allclose(-len(table) * model.value, expected["loglik"], atol=1e-6)
