"""Ordinary inputs on which fitters go wrong without a word."""

from fractions import Fraction

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import ROWS
from scipy import sparse

import jaxgd
from jaxgd import FitWarning, InputError, NoOptimumError

X, Y = oracle.problem("squared")
COIN, COUNTS = oracle.problem("logistic")[1], oracle.problem("poisson")[1]
ETA = X[:, :3] @ [0.8, -0.6, 0.3]


def with_column(index, values):
    changed = X.copy()
    changed[:, index] = values
    return changed


def exact_least_squares(X, y):
    """Intercept first, in rational arithmetic."""
    A = np.array([[Fraction(1), *map(Fraction, row)] for row in np.column_stack([X, y]).tolist()])
    system = A[:, :-1].T @ A
    for i in range(len(system)):
        pivot = system[i] / system[i, i]
        system = system - np.outer(system[:, i], pivot)
        system[i] = pivot
    return system[:, -1].astype(float)


YEARS = 1990.0 + np.arange(ROWS) % 35


@pytest.mark.parametrize(
    ("X", "y"),
    [
        (np.round(X * 2e4).astype(np.int64) + 1_750_000_000_000, Y),
        ((X * [5, 3e4, 0.01, 1] + [2010, 1e5, 0.5, 0]).astype(np.float32), Y.astype(np.float32)),
        (YEARS[:, None] ** np.arange(1, 5), Y),
        (X * 1e-100, Y * 1e-30),
        (X, 1e9 + Y),
        (X, ETA + 1e-9 * Y),
    ],
    ids=["timestamps", "float32", "quartic in years", "tiny", "huge target", "near-perfect"],
)
def test_least_squares_matches_exact_arithmetic(X, y):
    assert_allclose(jaxgd.fit(X, y).params, exact_least_squares(X, y), rtol=1e-6)


def test_counts_that_overflow_a_first_step():
    y = np.round(1e9 * oracle.problem("gamma")[1])
    assert_allclose(jaxgd.fit(X, y, "poisson").coef, oracle.newton("poisson", X, y)[0], rtol=1e-7)


@pytest.mark.parametrize("size", [1e4, 1e12])
def test_a_wild_row_that_is_well_predicted_hides_nothing(size):
    wild, y = X.copy(), COUNTS.copy()
    wild[0, 0], y[0] = -size, 0
    assert_allclose(jaxgd.fit(wild, y, "poisson").coef, oracle.newton("poisson", X[1:], y[1:])[0], rtol=1e-6)


def test_huber_with_almost_no_curvature():
    y = 3e5 + 5e4 * Y
    model, A = jaxgd.fit(X, y, oracle.LOSSES["huber"]), np.column_stack([np.ones(ROWS), X])
    # Given which rows are in the quadratic part, the optimum solves a linear system.
    residual = model.predict(X) - y
    inside = np.abs(residual) < oracle.DELTA
    pull = oracle.DELTA * np.sign(residual[~inside]) @ A[~inside]
    expected = np.linalg.solve(A[inside].T @ A[inside], y[inside] @ A[inside] - pull)
    assert ((np.abs(A @ expected - y) < oracle.DELTA) == inside).all()
    assert_allclose(model.params, expected, rtol=1e-6)


@pytest.mark.parametrize("y", [np.round(Y), np.maximum(Y - 1.5, 0) * 1e6, np.full(ROWS, 2.5)])
def test_quantiles_of_targets_that_tie(y):
    model = jaxgd.fit(np.round(X), y, oracle.LOSSES["quantile"])
    assert model.value == pytest.approx(oracle.linear_program("quantile", np.round(X), y), rel=1e-9, abs=1e-12)


def test_a_constant_target():
    model = jaxgd.fit(X, np.full(ROWS, 2.5), l1=0.1)
    assert (model.intercept, model.coef.tolist()) == (2.5, [0, 0, 0, 0])


def test_rows_of_weight_zero_may_hold_anything():
    masked, y, weights = X.copy(), COUNTS.copy(), np.ones(ROWS)
    masked[:3, 0], y[3:6], weights[:6] = [999999, np.nan, np.inf], [-1, np.nan, 1e300], 0
    model = jaxgd.fit(masked, y, "poisson", weights=weights)
    assert_allclose(model.coef, oracle.newton("poisson", X[6:], COUNTS[6:])[0], rtol=1e-8)


def test_a_sparse_matrix_and_a_column_target():
    thin = X * (np.abs(X) > 1)
    assert_allclose(jaxgd.fit(sparse.csc_array(thin), Y[:, None]).params, exact_least_squares(thin, Y), rtol=1e-10)


@pytest.mark.parametrize("loss", ["logistic", "probit"])
def test_complete_separation(loss):
    with pytest.raises(NoOptimumError, match=r"separation.*column 0.*l2"):
        jaxgd.fit(X, ETA > 0, loss)


@pytest.mark.parametrize(("loss", "y"), [("logistic", np.zeros(ROWS)), ("logistic", ["a"] * ROWS), ("poisson", 0 * Y)])
def test_one_class_has_no_optimum_even_with_a_penalty(loss, y):
    with pytest.raises(NoOptimumError, match="one class"):
        jaxgd.fit(X, y, loss, l2=0.1)


def test_nearly_separated_data_and_a_tiny_ridge_raise_no_alarm():
    y = (ETA > 0).astype(float)
    assert oracle.violation("logistic", jaxgd.fit(X, y, "logistic", l2=1e-8), X, y, l2=1e-8) < 1e-12
    y[np.argsort(np.abs(ETA))[[8, 11]]] -= 1
    y = np.abs(y)
    assert oracle.violation("logistic", jaxgd.fit(X, y, "logistic"), X, y) < 1e-9


@pytest.mark.parametrize(("loss", "y"), [("logistic", COIN), ("poisson", COUNTS)])
@pytest.mark.parametrize("flag", [(1, 0), (0, 1), (3e6, 2e6)])
def test_a_level_with_no_events_gives_the_limit(loss, y, flag):
    level = np.arange(ROWS) < 6
    with pytest.warns(FitWarning, match="column 3") as caught:
        model = jaxgd.fit(flagged := with_column(3, np.where(level, *flag)), y * ~level, loss)
    assert (len(caught), model.unbounded, model.status) == (1, [3], jaxgd.Status.LIMIT)
    assert_allclose(model.coef[:3], oracle.newton(loss, X[6:, :3], y[6:])[0], rtol=1e-7)
    assert model.predict(flagged[:6]).max() < 1e-12


def test_the_level_with_no_events_is_named_even_if_it_is_the_redundant_one():
    level = np.arange(ROWS) % 4
    with pytest.warns(FitWarning):
        model = jaxgd.fit(np.column_stack([X, np.eye(4)[level]]), COIN * (level != 3), "logistic")
    assert (model.unbounded, model.dependent) == ([7], [6])


def test_a_data_frame_is_matched_by_name():
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = jaxgd.fit(frame, Y)
    assert_allclose(model.predict(frame[list("dcba")]), model.predict(X))
    with pytest.raises(InputError, match="lacks the column 'c'"):
        model.predict(frame.drop(columns="c"))


def test_one_class_of_three_that_is_separated():
    with pytest.warns(FitWarning, match="No finite value"):
        model = jaxgd.fit(X, y := np.where(X[:, 0] > 0.7, 2, COIN.astype(int)), "multinomial")
    assert 0 in model.unbounded
    assert_allclose(model.coef[:, 1] - model.coef[:, 0], oracle.newton("logistic", X[y < 2], y[y < 2])[0], rtol=1e-6)


def test_counts_with_no_extra_spread_give_the_poisson_limit():
    y = np.random.default_rng(0).binomial(8, 1 / (1 + np.exp(-ETA))).astype(float)
    with pytest.warns(FitWarning, match="alpha"):
        model = jaxgd.fit(X, y, "negative_binomial")
    assert model.extra["alpha"] < 1e-9
    assert_allclose(model.coef, oracle.newton("poisson", X, y)[0], rtol=1e-6)


@pytest.mark.parametrize("column", [1.8 * X[:, 0] + 32, X[:, 0] - X[:, 2], 0.1, 0])
def test_collinear_columns_are_named_once(column):
    with pytest.warns(FitWarning, match="column 3") as caught:
        model = jaxgd.fit(with_column(3, column), COIN, "logistic")
    assert (len(caught), model.dependent, model.coef[3]) == (1, [3], 0)
    assert_allclose(model.coef[:3], oracle.newton("logistic", X[:, :3], COIN)[0], rtol=1e-7)


def test_a_ridge_splits_equal_columns_evenly_at_any_scale():
    model = jaxgd.fit(with_column(3, X[:, 0]) * 1e5, Y, l2=1e-3)
    assert model.coef[3] == pytest.approx(model.coef[0], rel=1e-6)


def put(array, place, value):
    changed = np.array(array, object if isinstance(value, str) else float)
    changed[place] = value
    return changed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": put(X, (33, 1), np.nan)}, "X holds NaN at row 33, column 1"),
        ({"X": put(X, (34, 2), np.inf), "loss": "absolute"}, "X holds inf at row 34, column 2"),
        ({"X": put(X, (35, 0), np.nan), "solver": jaxgd.GradientDescent(0.1)}, "row 35, column 0"),
        ({"X": put(X, (36, 0), np.nan), "l1": 0.1, "standardize": True}, "row 36, column 0"),
        ({"X": put(X, (5, 3), "n/a")}, "X holds 'n/a' at row 5, column 3"),
        ({"X": np.ma.masked_array(X, put(0 * X, (7, 1), 1))}, "X holds NaN at row 7, column 1"),
        ({"X": X[:0], "y": Y[:0]}, "X has shape"),
        ({"X": X + 1j}, "real numbers"),
        ({"y": put(Y, 8, np.nan)}, "y holds NaN at row 8"),
        ({"y": Y[1:]}, r"y has shape \(239,\), but X has 240 rows"),
        ({"y": put(COUNTS, 17, -1), "loss": "poisson"}, "y holds -1.0 at row 17"),
        ({"y": put(COUNTS + 1, 17, 0), "loss": "gamma"}, "at row 17.*y > 0"),
        ({"y": put(COIN, 4, 2), "loss": "logistic"}, "y holds 2.0 at row 4"),
        ({"y": put(COIN, 4, np.nan), "loss": "multinomial"}, "NaN at row 4"),
        ({"weights": put(np.ones(ROWS), 9, -5)}, "weights holds -5.0 at row 9"),
        ({"weights": pd.array([1, None] * (ROWS // 2), "Int64")}, "weights holds .* at row 1"),
        ({"weights": np.zeros(ROWS)}, "all zero"),
        ({"offset": put(Y, 2, -np.inf)}, "offset holds -inf at row 2"),
        ({"y": (Y, Y)}, "takes one target"),
        ({"l2": [0, np.inf, 1, 1]}, "at column 1"),
        ({"l1": -1}, "l1 holds -1"),
        ({"l2": [1, 2]}, "l2 has shape"),
        ({"bounds": (1, 0)}, "allow no value"),
        ({"groups": [0, 1]}, "one label for each"),
        ({"init": [1, 2]}, "init has shape"),
        ({"loss": "logit"}, "unknown loss 'logit'"),
        ({"loss": "huber"}, "needs its constant"),
        ({"solver": "newton"}, "solver must be"),
        ({"max_steps": -1}, "max_steps"),
        ({"tol": 0}, "give max_steps"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        jaxgd.fit(**{"X": X, "y": Y} | changes)


def test_bad_input_to_predict_is_named():
    model = jaxgd.fit(X, Y)
    with pytest.raises(InputError, match="row 3, column 1"):
        model.predict(put(X, (3, 1), np.nan))
    with pytest.raises(InputError, match="4 columns"):
        model.predict(X[:, :3])


@pytest.mark.parametrize("solver", [None, jaxgd.Newton()])
def test_a_start_at_the_limit_is_still_a_limit(solver):
    X, y = oracle.problem("logistic")
    rare = np.arange(len(y)) % 50 == 7
    X, y = np.column_stack([X, rare]), y * ~rare
    with pytest.warns(jaxgd.FitWarning):
        first = jaxgd.fit(X, y, "logistic")
    with pytest.warns(jaxgd.FitWarning, match="column 4"):
        assert jaxgd.fit(X, y, "logistic", init=first.params, solver=solver).unbounded == [4]
