"""Tables, formulas and sparse matrices give the fit of the dense matrix that they stand for."""

import tracemalloc

import formulaic
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxgd
from jaxgd import FitWarning, InputError

FRAME = oracle.frame()
FEATURES = ["x", "region", "z", "kind"]
KINDS = {
    "pandas": lambda frame: frame,
    "objects": lambda frame: frame.astype(object),
    "categories": lambda frame: frame.astype({"region": "category"}),
    "nullable": lambda frame: frame.convert_dtypes(),
    "polars": pl.from_pandas,
    "polars categories": lambda frame: pl.from_pandas(frame).cast({"region": pl.Categorical}),
    "arrow": lambda frame: pa.concat_tables([pa.table(frame[:100]), pa.table(frame[100:])]),
    "arrow in pandas": lambda frame: pa.table(frame.astype({"region": "category"})).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "dict": lambda frame: {name: frame[name].tolist() for name in frame},
}


def dummies(frame, drop_first=True):
    parts = [pd.get_dummies(frame[[name]], drop_first=drop_first) for name in FEATURES]
    return pd.concat(parts, axis=1).to_numpy(float)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_table_with_gaps(kind):
    frame = FRAME[[*FEATURES, "count"]].copy()
    frame.loc[3, "x"] = frame.loc[5, "region"] = frame.loc[7, "count"] = None
    with pytest.warns(FitWarning, match="3 rows with a missing value") as caught:
        model = jaxgd.fit(KINDS[kind](frame), "count", "poisson")
    clean = frame.dropna()
    coef, intercept = oracle.newton("poisson", dummies(clean), clean["count"].to_numpy())
    assert len(caught) == 1
    assert model.columns == ["x", "region[T.north]", "region[T.south]", "region[T.west]", "z", "kind[T.b]"]
    assert_allclose(model.params, [intercept, *coef], atol=1e-9)
    assert (model.summary().rows, model.summary().dropped) == (len(clean), 3)
    with pytest.warns(FitWarning, match="NaN"):
        predicted = model.predict(KINDS[kind](frame[frame.columns[::-1]]))
    assert np.flatnonzero(np.isnan(predicted)).tolist() == [3, 5]
    assert_allclose(predicted[clean.index], np.exp(dummies(clean) @ coef + intercept))


def test_missing_is_an_option_for_both():
    X, y = oracle.problem("squared")
    expected = jaxgd.fit(X[2:], y[2:]).params
    X[0, 1] = y[1] = np.nan
    for given in (X, sparse.csr_array(X)):
        with pytest.raises(InputError, match="NaN"):
            jaxgd.fit(given, y)
        with pytest.warns(FitWarning, match="2 rows"):
            assert_allclose(jaxgd.fit(given, y, missing="drop").params, expected)
    with pytest.raises(InputError, match="column 1 has a missing value at row 0"):
        jaxgd.fit(pd.DataFrame(X), y, missing="raise")


@pytest.mark.parametrize("rows", [oracle.ROWS, 40_000])
@pytest.mark.parametrize("options", [{}, {"l2": 0.01}, {"l1": 0.004, "standardize": True}, {"bounds": (-0.2, 0.2)}])
def test_codes_and_sparse_entries_meet_the_optimality_conditions(rows, options):
    frame = oracle.frame(rows).assign(z=lambda frame: frame.z + 1e6)
    X, y, weights = dummies(frame, not options.keys() & {"l1", "l2"}), frame["count"].to_numpy(), frame.w.to_numpy()
    deviation = np.sqrt(np.cov(X.T, aweights=weights, ddof=0).diagonal())
    lower, upper = options.get("bounds", (-np.inf, np.inf))
    conditions = {"l1": options.get("l1", 0) * deviation, "l2": options.get("l2", 0), "lower": lower, "upper": upper}
    for given in (frame[FEATURES], sparse.csc_array(X)):
        model = jaxgd.fit(given, y, "poisson", weights=weights, **options)
        centred = oracle.Fit(model.coef, model.intercept + X.mean(0) @ model.coef, {})
        assert oracle.violation("poisson", centred, X - X.mean(0), y, weights=weights, **conditions) < 1e-6


def test_a_factor_of_many_levels_is_never_made_dense():
    random = np.random.default_rng(0)
    codes = random.integers(0, 5000, 50_000)
    y = random.standard_normal(5000)[codes] + random.standard_normal(50_000)
    table = {"shop": codes}
    jaxgd.fit(table, y, categorical=["shop"], l2=1e-4)
    tracemalloc.start()
    model = jaxgd.fit(table, y, categorical=["shop"], l2=1e-4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    shrunk = np.bincount(codes, y - model.intercept) / (np.bincount(codes) + 1e-4 * len(y))
    assert_allclose(model.coef, shrunk[np.unique(codes)], atol=1e-5)
    assert peak < 30e6


def test_nested_factors_and_a_level_with_no_events_in_tall_data():
    frame = oracle.frame(40_000).assign(area=lambda frame: np.where(frame.region < "o", "ne", "sw"))
    frame.loc[:30, ["kind", "count"]] = "c", 0
    with pytest.warns(FitWarning, match=r"area\[T.sw\] \(on region.*No finite value is best for kind\[T.c\]"):
        model = jaxgd.fit(frame[[*FEATURES, "area"]], frame["count"], "poisson")
    rest = jaxgd.fit(frame[FEATURES][31:], frame["count"][31:], "poisson")
    assert_allclose(model.params[:-2], rest.params, atol=1e-6)
    assert_allclose(model.summary().stderr, [*rest.summary().stderr, np.nan, np.nan], rtol=1e-5)


@pytest.mark.parametrize(
    "right",
    [
        "x + region * kind",
        "0 + region + kind:z",
        "region:kind + np.log(w)",
        "bs(x, df=4):kind + I(z**2) + C(region, contr.treatment('south'))",
        "poly(x, 2) + scale(z) + cr(w, df=4, constraints='center') + C(small)",
        "x:region + {x * z} + I(region == 'west') + `odd name`",
    ],
)
def test_formulas_match_formulaic(right):
    frame = FRAME.assign(**{"odd name": FRAME.w**2})
    y, X = formulaic.model_matrix(f"y ~ {right}", frame)
    model = jaxgd.fit_formula(f"y ~ {right}", frame)
    assert model.summary().names == list(X.columns)
    assert_allclose(model.params, np.linalg.lstsq(X.to_numpy(float), y.to_numpy()[:, 0])[0], atol=1e-9)
    few = frame[frame.region != "east"][:5]
    assert_allclose(model.predict(pl.from_pandas(few)), (X.to_numpy(float) @ model.params)[few.index])


def test_named_columns_are_not_features_and_the_offset_is_read_again():
    table = FRAME[["x", "kind", "count", "w", "exposure"]]
    model = jaxgd.fit_formula("count ~ .", table, "poisson", weights="w", offset="log(exposure)")
    same = jaxgd.fit(table[["x", "kind"]], table["count"], "poisson", weights=table.w, offset=np.log(table.exposure))
    assert_allclose(model.params, same.params)
    assert_allclose(model.predict(table), same.predict(table, offset=0) * table.exposure)
    with pytest.raises(InputError, match="needs the column 'exposure'"):
        model.predict(table[["x", "kind"]])
    with pytest.raises(InputError, match="fitted with an offset"):
        same.predict(table)


def test_options_per_column_of_the_table():
    model = jaxgd.fit(FRAME[FEATURES], FRAME.y, l1=[0, 10, 0, 0], groups=FEATURES)
    assert_allclose(model.params[model.params != 0], jaxgd.fit(FRAME[["x", "z", "kind"]], FRAME.y).params)
    assert len(model.coef) == 7


def test_unseen_levels_and_labels():
    labels = np.where(FRAME.y > 0.3, "yes", "no")
    model = jaxgd.fit(FRAME[FEATURES], pd.Series(labels, dtype="category"), "logistic")
    new = FRAME[:2].assign(region=["east", "mars"])
    with pytest.raises(InputError, match="'region' has the level 'mars' at row 1"):
        model.predict(new)
    assert_allclose(model.predict(new, unseen="reference"), model.predict(new.assign(region="east")))
    assert model.classify(new, unseen="nan").tolist() == [model.classify(new[:1])[0], None]
    assert set(model.classify(FRAME)) == {"no", "yes"}
    with pytest.raises(InputError, match="lacks the column 'z'"):
        model.predict(new.drop(columns="z"))
    with pytest.raises(InputError, match="must hold numbers, but holds 'a'"):
        model.predict(FRAME.assign(x="a"))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([f"id-{i}" for i in range(oracle.ROWS)], "like an id"),
        (pd.date_range("2020-01-01", periods=2).repeat(oracle.ROWS // 2), "dates"),
        (["03/04/2020", "05/04/2020"] * (oracle.ROWS // 2), "dates"),
        (["1,5", "2,25"] * (oracle.ROWS // 2), "numbers as text, such as '1,5'"),
        (["unknown"] + ["1", "2", "3"] * 79 + ["1", "2"], "'unknown', among numbers"),
    ],
)
def test_text_that_is_no_category_is_refused_by_name(column, message):
    with pytest.raises(InputError, match=f"column 'odd' .*{message}"):
        jaxgd.fit(FRAME[["x"]].assign(odd=column), FRAME.y)
    assert jaxgd.fit(FRAME[["x"]].assign(odd=column), FRAME.y, categorical="odd", l2=1).converged


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + regoin", "did you mean 'region'"),
        ("y ~ x +* z", "cannot read the formula"),
        ("y ~ log(region)", "needs numbers"),
        ("y ~ log(x)", r"NaN at row \d+, log\(x\)"),
        ("y ~ print(x)", "not allowed"),
        ("y ~ np.exp(x, z)", "not allowed"),
        ("y ~ {x.__class__}", "lacks the column"),
        ("y ~ poly(x, 100000)", "limited to"),
        ("x + z", "form"),
        ("y ~ x + y", "both sides"),
        ("y ~ I(log(x) > 0)", "NaN at row"),
        ("y ~ I(region > 'n')", "needs numbers"),
        ("y ~ I(x ^ 2)", r"with \*\*"),
    ],
)
def test_bad_formulas(formula, message):
    with pytest.raises(InputError, match=message):
        jaxgd.fit_formula(formula, FRAME)


def test_values_per_term_follow_the_written_order_or_the_names():
    model = jaxgd.fit_formula("y ~ x:z + w + x", FRAME, l1=[9, 0, 0])
    assert dict(zip(model.columns, model.coef == 0, strict=True)) == {"w": False, "x": False, "x:z": True}
    assert (jaxgd.fit(FRAME[["x", "z"]], FRAME.y, l1=pd.Series({"z": 9, "x": 0})).coef == 0).tolist() == [False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxgd.fit(FRAME[["x"]][::-1], FRAME.y), "y has the same pandas index"),
        (lambda: jaxgd.fit({"x": FRAME.x, "y": FRAME.y[::-1]}, "y"), "another order"),
        (lambda: jaxgd.fit(FRAME[["x"]], FRAME.y).summary(clusters=FRAME.small[::-1]), "another order"),
        (lambda: jaxgd.fit(FRAME, FRAME.y), "also a column of X"),
        (lambda: jaxgd.fit(FRAME.assign(notes=None), "y"), "no rows to fit.*notes: 240"),
        (lambda: jaxgd.fit(FRAME.assign(region=["WEST", *FRAME.region[1:]]), "y"), "both 'WEST' and 'west'"),
    ],
)
def test_tables_that_would_mislead(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_table_that_is_sorted_afterwards_and_one_with_a_saved_index():
    frame = FRAME.copy()
    model = jaxgd.fit_formula("y ~ x", frame)
    frame.sort_values("x", inplace=True)
    assert_allclose(model.summary(clusters="small").stderr, model.summary(clusters=FRAME.small).stderr)
    assert jaxgd.fit(pa.Table.from_pandas(frame[["x", "y"]]), "y").columns == ["x"]


def test_a_date_is_one_level_in_any_unit():
    frame = FRAME.assign(day=pd.Timestamp("2026-01-01") + pd.to_timedelta(FRAME.small, "D"))
    model = jaxgd.fit_formula("y ~ C(day)", frame)
    for day in (frame.day.astype("M8[s]"), frame.day.astype("M8[ns]"), frame.day.dt.date):
        assert_allclose(model.predict({"day": day}), frame.groupby("day").y.transform("mean"))


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_a_rare_column_does_not_matter(scale):
    X, y = oracle.problem("multinomial", rows=40_000)
    X[np.random.default_rng(0).random(X.shape) > [0.002, 0.5, 0.5, 0.5]] = 0
    expected = jaxgd.fit(X, y, "multinomial")
    X[:, 0] *= scale
    for given in (X, sparse.csr_array(X)):
        assert_allclose(jaxgd.fit(given, y, "multinomial").coef[0] * scale, expected.coef[0], atol=1e-5)


@pytest.mark.parametrize("name", ["Id", "IDpol", "PassengerId", "customer_id", "userid", "policy_no", "Unnamed: 0"])
def test_a_numbered_id_is_refused(name):
    numbers, y = np.random.default_rng(0).permutation(50), np.sin(np.arange(50))
    for values in (numbers, 1.0 * numbers):
        with pytest.raises(InputError, match="named like an id"):
            jaxgd.fit({name: values}, y)
    assert jaxgd.fit({name: numbers // 2}, y).columns == [name]


@pytest.mark.parametrize("name", ["day", "year", "t", "paid", "width", "idle", "IDH1", "day_number", "time_index"])
def test_a_trend_stays_a_feature(name):
    y = np.sin(np.arange(50))
    assert_allclose(jaxgd.fit({name: np.arange(50)}, y).params, np.polyfit(np.arange(50), y, 1)[::-1])


def test_a_null_among_a_dictionarys_values_is_missing():
    chunks = [["a", "b", None, "a"], ["b", None, "b", "a"]]
    column = pa.chunked_array([pa.array(chunk).dictionary_encode(null_encoding="encode") for chunk in chunks])
    for table in (pa.table({"g": column}), pd.DataFrame({"g": pd.arrays.ArrowExtensionArray(column)})):
        with pytest.warns(jaxgd.FitWarning, match="2 rows"):
            assert_allclose(jaxgd.fit(table, [1.0, 5, 99, 2, 6, 99, 7, 3]).params, [2, 4])


@pytest.mark.parametrize("kind", ["Float64", "Int64", "double[pyarrow]"])
@pytest.mark.parametrize("width", [2, 20])
def test_nullable_columns_named_by_integers(kind, width):
    random = np.random.default_rng(0)
    X, y = random.integers(0, 9, (60, width)), random.standard_normal(60)
    frame = pd.DataFrame(X, columns=np.arange(width)[::-1] + 5).astype(kind)
    frame.iloc[0, 1] = pd.NA
    with pytest.warns(jaxgd.FitWarning, match="1 row"):
        model = jaxgd.fit(frame, y)
    design = np.c_[np.ones(59), X[1:]]
    assert_allclose(model.predict(frame[1:]), design @ np.linalg.lstsq(design, y[1:])[0])
