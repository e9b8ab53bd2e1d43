"""Arguments mean what users take them to mean, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import InputError
from jaxgd._io.streams import reservoir

X, Y = oracle.problem("logistic")
TABLE = dict(zip("abcd", X.T, strict=True))
ORDER = ["control", "unused", "case"]
WORDS = np.where(Y == 1, "case", "control")
CATEGORY = pd.Categorical(WORDS, ORDER)
FRAME = oracle.frame()


@pytest.mark.parametrize(
    "fit",
    [
        lambda: jaxgd.fit(X, CATEGORY, "logistic"),
        lambda: jaxgd.fit(X, pd.Series(CATEGORY), "logistic", missing="drop"),
        lambda: jaxgd.fit(X, pl.Series(WORDS, dtype=pl.Enum(ORDER)), "logistic"),
        lambda: jaxgd.fit(X, pa.array(CATEGORY.as_ordered()), "logistic"),
        lambda: jaxgd.fit(TABLE | {"y": CATEGORY}, "y", "logistic"),
        lambda: jaxgd.fit(pa.table(pd.DataFrame(TABLE | {"y": CATEGORY})), "y", "logistic"),
        lambda: jaxgd.fit_formula("C(y, levels=['control', 'case']) ~ .", TABLE | {"y": WORDS}, "logistic"),
        lambda: jaxgd.fit_path(X, CATEGORY, "logistic", l1=[0.1, 0], cv=3).model(1),
        lambda: jaxgd.fit_batches(lambda: [(X[each == Y], CATEGORY[each == Y]) for each in (1, 0)], "logistic"),
    ],
)
def test_a_categorical_target_keeps_its_order(fit, monkeypatch):
    monkeypatch.setattr(reservoir, "SAMPLE_BYTES", 8000)
    model = fit()
    assert_allclose(model.coef, oracle.newton("logistic", X, Y)[0], atol=1e-6)
    assert model.classes.tolist() == ["control", "case"]
    assert (model.classify(X) == np.where(model.predict(X) > 0.5, "case", "control")).all()
    assert "event is 'case' and the reference is 'control'" in str(model.summary())


def test_other_orders_of_classes():
    coef = oracle.newton("logistic", X, Y)[0]
    assert_allclose(jaxgd.fit(X, pd.Categorical(Y.astype(int), [1, 0]), "logistic").coef, -coef, atol=1e-6)
    assert "event is 1" in str(jaxgd.fit(X, Y, "logistic").summary())
    curve = jaxgd.fit_curve(lambda p, x: p[0] + x @ p[1:], X, CATEGORY, np.zeros(5), loss="logistic")
    assert_allclose(curve.params[1:], coef, atol=1e-6)
    assert "event is 'case'" in str(curve.summary())
    features, codes = oracle.problem("multinomial")
    model = jaxgd.fit(features, pd.Categorical.from_codes(codes, ["low", "mid", "high"]), "multinomial")
    assert_allclose(model.predict(features), jaxgd.fit(features, codes, "multinomial").predict(features))
    assert model.summary().names[1] == "Intercept (high vs low)" and "reference class is 'low'" in str(model.summary())


def count_and_share(eta, y):
    return jnp.exp(eta[0]) - y[0] * eta[0] + (eta[1] - y[1]) ** 2


def test_a_loss_with_several_outputs_takes_an_offset_for_each(tmp_path):
    loss, frame = jaxgd.Loss(count_and_share, outputs=2), FRAME[["x", "exposure", "count", "y"]]
    with pytest.raises(InputError, match="which of them the offset belongs to"):
        jaxgd.fit_formula("count + y ~ x", frame, loss, offset="log(exposure)")
    model = jaxgd.fit_formula("count + y ~ x", frame, loss, offset="log(exposure), 0")
    counts = smf.poisson("count ~ x", frame, offset=np.log(frame.exposure)).fit(disp=0)
    model.save(tmp_path / "m.json")
    for each in (model, jaxgd.load(tmp_path / "m.json")):
        expected = np.c_[np.log(counts.predict()), smf.ols("y ~ x", frame).fit().fittedvalues]
        assert_allclose(each.predict(frame), expected, atol=1e-7)
        assert_allclose(each.predict(frame, offset=0), each.predict(frame.assign(exposure=1)))
        with pytest.raises(InputError, match="which of them"):
            each.predict(frame, offset=np.log(frame.exposure))


@pytest.mark.parametrize("columns", [5, 400], ids=["tall", "wide"])
def test_the_default_grid_reaches_dummies_beside_a_large_column(columns):
    random = np.random.default_rng(0)
    features = np.c_[random.normal(0, 2e4, 300), random.random((300, columns - 1)) < 0.5]
    y = features[:, 0] / 4e4 + features[:, 1:5] @ [1.5, -1.5, 1, -1] + random.standard_normal(300)
    path = jaxgd.fit_path(features, y, cv=5)
    fine = jaxgd.fit_path(features, y, cv=5, l1=np.geomspace(0.3, 1e-2 if columns > 5 else 1e-5, 60))
    assert len(path.l1) == 100 and path.best.coef[1:5].all()
    assert path.cv_loss.min() < 1.003 * fine.cv_loss.min()


def test_the_default_grid_goes_on_while_the_held_out_loss_falls():
    y = X @ [1, 2, -1, 0] + 1e-5 * np.sin(np.arange(len(X)))
    assert jaxgd.fit_path(X, y, cv=5).cv_loss.min() == pytest.approx(1e-10 / 4, rel=0.1)
    for given, options in ((X, {}), (X * [1, 10, 1e4, 1], {"standardize": True})):
        grid = jaxgd.fit_path(given, Y, cv=5, **options).l1
        assert grid[-1] / grid[0] == pytest.approx(1e-3)


@pytest.mark.parametrize("formula", ["y ~ region * kind", "y ~ kind:region", "y ~ region / kind", "y ~ x:region:kind"])
@pytest.mark.filterwarnings("ignore::jaxgd.FitWarning")
def test_a_cell_with_no_rows_is_unseen(formula, tmp_path):
    empty = (FRAME.region == "east") & (FRAME.kind == "b")
    seen = FRAME[~empty]
    jaxgd.fit_formula(formula, FRAME, weights=1.0 * ~empty).save(tmp_path / "m.json")
    streamed = jaxgd.fit_batches(lambda: (part for _, part in seen.groupby("region")), target=formula)
    for model in (jaxgd.load(tmp_path / "m.json"), streamed):
        with pytest.raises(InputError, match=f"= 'east'.* at row {empty.argmax()},"):
            model.predict(FRAME)
        for unseen in ("nan", "reference"):
            found = model.predict(FRAME, unseen=unseen)
            assert np.isnan(found[empty]).all()
            assert_allclose(found[~empty], smf.ols(formula, seen).fit().fittedvalues, atol=1e-7)
    assert np.isfinite(jaxgd.fit_formula(formula, seen, l2=0.01).predict(FRAME)).all()


def bowl(p):
    return (p[0] + 1) ** 2 + (p[1] + 2.5) ** 2


@pytest.mark.parametrize(
    "pairs",
    [((0, None), (0, None)), [(0, 1), (2, 3)], [[0, 1], [2, 3]], ([0, 9], [0, 9]), ((None, None), (0, np.inf))],
    ids=str,
)
def test_scipys_pairs_are_refused_with_their_conversion(pairs):
    calls = [
        lambda bounds: jaxgd.minimize(bowl, [2.0, 0.0], bounds=bounds).params,
        lambda bounds: jaxgd.minimize(bowl, (2.0, 0.0), bounds=bounds).params,
        lambda bounds: jaxgd.fit(np.eye(2), [-1, -2.5], intercept=False, bounds=bounds).coef,
        lambda bounds: jaxgd.fit({"a": [1, 0], "b": [0, 1]}, [-1, -2.5], intercept=False, bounds=bounds).coef,
    ]
    converted = tuple(map(list, zip(*pairs)))  # noqa: B905  (as the message has it)
    expected = [best if low is None else low for best, (low, _) in zip([-1, -2.5], pairs, strict=True)]
    for call in calls:
        with pytest.raises(InputError, match="SciPy"):
            call(pairs)
        assert_allclose(call(converted), expected)


@pytest.mark.parametrize("bounds", [((0, 0), (5, 9)), ([0, 0], [5, None]), (0, None), ((0, 0), None)], ids=str)
def test_two_sides_that_cannot_be_mistaken_are_taken(bounds):
    assert_allclose(jaxgd.minimize(bowl, [2.0, 1.0], bounds=bounds).params, 0)


def test_only_a_finished_run_has_a_derivative():
    def descend(inputs, steps):
        start, centre, rate = inputs
        options = {"solver": jaxgd.GradientDescent(rate), "max_steps": steps}
        return jaxgd.minimize(lambda x: (x - centre) ** 2, start, **options).params

    def shrink(l2, steps):
        return jaxgd.fit(X, Y, "logistic", l2=l2, max_steps=steps).coef[0]

    for derivative in (jax.grad, jax.jacfwd):
        assert np.isnan(derivative(descend)((0.0, 1.0, 0.1), 3)).all()
    assert_allclose(jax.grad(descend)((0.0, 1.0, 0.1), 500), [0, 1, 0], atol=1e-6)
    slopes = jax.jit(jax.grad(shrink), static_argnums=1)
    assert np.isnan(slopes(0.1, 1))
    assert slopes(0.1, 50) == pytest.approx((shrink(0.1001, 50) - shrink(0.0999, 50)) / 2e-4, rel=1e-4)


def test_options_by_name_may_leave_terms_out():
    formula = "y ~ region + x + bs(z, df=4) + x:kind"
    for by_name, by_place in [
        ({"l2": {"region": 0.1}}, {"l2": [0.1, 0, 0, 0]}),
        ({"l1": pd.Series({"kind:x": 0.02, "bs(z,df=4)": 0.01})}, {"l1": [0, 0, 0.01, 0.02]}),
        ({"bounds": ({"x": 0.9}, None)}, {"bounds": ([None, 0.9, None, None], None)}),
        ({"bounds": {"x": (None, 0.1)}}, {"bounds": (None, [None, 0.1, None, None])}),
        ({"l1": 0.02, "groups": {"x": 0, "x:kind": 0}}, {"l1": 0.02, "groups": [1, 0, 2, 0]}),
    ]:
        found, expected = (jaxgd.fit_formula(formula, FRAME, **options).coef for options in (by_name, by_place))
        assert_allclose(found, expected, atol=1e-9)
    for typo in ({"regoin": 0.1}, pd.Series(0.1, ["regoin", "x", "a", "b"])):
        with pytest.raises(InputError, match=r"'regoin'.*did you mean 'region'"):
            jaxgd.fit_formula(formula, FRAME, l2=typo)


@pytest.mark.parametrize(
    ("right", "columns"),
    [
        ("cr(x, df=4)", 3),
        ("cc(x, df=4)", 3),
        ("bs(x, df=5, include_intercept=True)", 4),
        ("0 + cr(x, df=4)", 4),
        ("cr(x, df=4) + cr(z, df=3)", 5),
        ("kind * cr(x, df=4)", 7),
        ("cr(x, df=4, constraints='center')", 4),
    ],
)
@pytest.mark.filterwarnings("ignore:The design matrix is rank")
def test_a_spline_that_holds_a_constant_is_not_collinear(right, columns, tmp_path):
    jaxgd.fit_formula(f"y ~ {right}", FRAME).save(tmp_path / "m.json")
    model = jaxgd.load(tmp_path / "m.json")
    assert len(model.columns) == columns and not model.dependent
    assert_allclose(model.predict(FRAME), smf.ols(f"y ~ {right}", FRAME).fit().fittedvalues, atol=1e-8)


def test_levels_must_list_every_level():
    with pytest.raises(InputError, match="does not list the level 'north'"):
        jaxgd.fit_formula("y ~ C(region, levels=['west', 'east', 'south'])", FRAME)
    model = jaxgd.fit_formula("y ~ C(region, levels=['west', 'east'])", FRAME, weights=FRAME.region.str.endswith("st"))
    means = FRAME.groupby("region").y.mean()
    assert_allclose(model.params, [means.west, means.east - means.west])


def test_a_value_outside_a_splines_range_is_unseen():
    model = jaxgd.fit_formula("y ~ bs(x, df=4)", FRAME)
    new, inside = {"x": [np.nan, 0.5, 99, -99]}, model.predict({"x": [0.5, FRAME.x.max(), FRAME.x.min()]})
    with pytest.raises(InputError, match="has the value 99 at row 2"):
        model.predict(new, missing="drop")
    assert_allclose(model.predict(new, missing="drop", unseen="nan"), [np.nan, inside[0], np.nan, np.nan])
    assert_allclose(model.predict(new, missing="drop", unseen="reference"), [np.nan, *inside])


@pytest.mark.parametrize("kind", [bool, int, float])
def test_an_empty_cell_of_a_factor_and_an_indicator(kind):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": list("pqr") * 40, "b": np.arange(120) % 2, "y": random.standard_normal(120)})
    frame = frame[(frame.a != "r") | (frame.b == 0)].astype({"b": kind})
    new = pd.DataFrame({"a": list("qrrr"), "b": [1, 0, 1, 0.5]})
    with pytest.warns(jaxgd.FitWarning):
        model = jaxgd.fit_formula("y ~ a * b", frame)
    means = frame.astype({"b": int}).groupby(["a", "b"]).y.mean()
    assert_allclose(model.predict(new, unseen="nan"), [means["q", 1], means["r", 0], np.nan, np.nan])
    with pytest.raises(jaxgd.InputError, match="a = 'r', b = 1 occurs at row 2"):
        model.predict(new[:3])


def test_an_empty_cell_that_the_model_determines_is_predicted():
    frame = pd.DataFrame({"post": [0, 1, 1] * 9, "treated": [0, 0, 1] * 9, "y": np.arange(27.0)})
    model = jaxgd.fit_formula("y ~ post + post:treated", frame)
    assert_allclose(model.predict({"post": [0], "treated": [1]}), frame.y[::3].mean())


def test_bounds_by_name_that_fix_one_of_two_terms():
    x, z, y = np.random.default_rng(0).standard_normal((3, 50))
    model = jaxgd.fit({"x": x, "z": z}, y, bounds={"z": (1, 1)})
    assert_allclose(model.coef, [np.polyfit(x, y - z, 1)[0], 1])


@pytest.mark.parametrize("order", [[1, 0], [1, 0, 9], [9, 1, 0]])
def test_the_order_of_a_target_in_a_frame_of_one_column(order):
    x = np.linspace(-2, 2, 80)
    y = 1 * (np.random.default_rng(0).logistic(size=80) < x)
    expected = -jaxgd.fit(x, y, "logistic").coef
    for target in (pd.Categorical(y, order), pd.DataFrame({"y": pd.Categorical(y, order)})):
        assert_allclose(jaxgd.fit(x, target, "logistic").coef, expected)
