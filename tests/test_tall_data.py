"""Data large enough for threads, shared memory and sampling."""

import tracemalloc

import jax
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxgd
from jaxgd._design import placement, storage
from jaxgd._design import xla_rows as compiled_rows
from jaxgd._fitting import cost_model

ROWS = 70_001
X, COUNTS = oracle.problem("poisson", rows=ROWS, columns=6)
RARE = np.isin(np.arange(ROWS), np.random.default_rng(0).choice(ROWS, 9))


@pytest.fixture(autouse=True)
def as_if_too_large_to_copy(monkeypatch):
    monkeypatch.setattr(cost_model, "_SMALL_FIT_CELLS", 0)
    monkeypatch.setattr(placement, "KEPT_CELLS", 0)


def assert_optimal(X, y, loss="poisson", weights=None):
    model = jaxgd.fit(X, y, loss, weights=weights)
    dense = X.toarray() if sparse.issparse(X) else X
    spread = dense.std(0, dtype=float)
    assert_allclose(model.coef * spread, oracle.newton(loss, dense, y, weights)[0] * spread, atol=2e-6)
    return model


LAYOUTS = {
    "C": lambda: X,
    "Fortran": lambda: np.asfortranarray(X),
    "float32": lambda: X.astype(np.float32),
    "int8": lambda: np.round(X * 20).astype(np.int8),
    "some columns": lambda: np.hstack([X, X])[:, 1:7],
    "reversed": lambda: X[:, ::-1],
    "sparse": lambda: sparse.csr_array(X * (np.abs(X) > 1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout):
    assert_optimal(LAYOUTS[layout](), COUNTS)


@pytest.mark.parametrize("seed", range(40))
def test_a_window_reads_the_right_cells_at_any_alignment(seed):
    random = np.random.default_rng(seed)
    count, width, skip = random.integers(20, 60), random.integers(1, 9), random.integers(0, 16)
    flat = np.arange(2000, dtype=random.choice(["f8", "f4", "i2"]))[skip:]
    whole = flat[: count * width].reshape((count, width), order=random.choice(["C", "F"]))
    views = (whole, whole[::2], whole[:, 1:], whole[3:], np.lib.stride_tricks.sliding_window_view(flat[:count], 5))
    for array in (storage.shareable(view) for view in views if view.size):
        first = len(array) - 8
        window = storage.window(array, first, 8)
        assert window.buffer.ctypes.data % 64 == 0
        row, column = np.indices((8, array.shape[1]))
        place = column * window.stride + first + row if window.by_column else (first + row) * window.stride + column
        assert (window.buffer[window.origin + place] == array[first:]).all()


def test_a_rare_level_that_the_sample_misses():
    y = np.where(RARE, 80, COUNTS)
    assert_optimal(np.column_stack([X[:, :5], RARE]), y)


def test_a_rare_level_with_no_events():
    with pytest.warns(jaxgd.FitWarning):
        model = jaxgd.fit(np.column_stack([X[:, :5], RARE]), COUNTS * ~RARE, "poisson")
    assert model.unbounded == [5]
    assert_allclose(model.coef[:5], oracle.newton("poisson", X[~RARE, :5], COUNTS[~RARE])[0], atol=1e-6)


def test_sorted_rows():
    order = np.argsort(COUNTS, kind="stable")
    assert_optimal(X[order], COUNTS[order])


def test_a_few_rows_hold_nearly_all_the_weight():
    assert_optimal(X, COUNTS, weights=np.exp(5 * np.random.default_rng(1).standard_normal(ROWS)))


@pytest.mark.parametrize("size", [-1e4, 1e4])
def test_one_row_that_overflows_at_the_sample_answer(size):
    wild = X.copy()
    wild[3, 0] = size
    assert oracle.violation("poisson", jaxgd.fit(wild, COUNTS, "poisson"), wild, COUNTS) < 1e-3
    assert_optimal(np.column_stack([X[:, :5], np.exp(4 * X[:, 5])]), COUNTS, "squared")


def test_collinear_columns():
    with pytest.warns(jaxgd.FitWarning, match=r"column 5 \(on column 0, column 1\)"):
        model = jaxgd.fit(np.column_stack([X[:, :5], X[:, 0] - X[:, 1]]), COUNTS, "poisson")
    assert_allclose(model.coef[:5], oracle.newton("poisson", X[:, :5], COUNTS)[0], atol=1e-6)


def test_a_dependence_in_which_the_last_column_has_a_small_part():
    with pytest.warns(jaxgd.FitWarning):
        model = jaxgd.fit(np.column_stack([1e3 * X[:, 0] + 1e-3 * X[:, 4], X[:, :5]]), COUNTS, "poisson")
    assert model.dependent == [5]


def test_one_nan_far_from_the_top():
    spoiled = X.copy()
    spoiled[61_803, 4] = np.nan
    with pytest.raises(jaxgd.InputError, match="row 61803, column 4"):
        jaxgd.fit(spoiled, COUNTS, "poisson")


def test_many_columns_with_l1():
    X, y = oracle.problem("logistic", rows=12_000, columns=130)
    assert oracle.violation("logistic", jaxgd.fit(X, y, "logistic", l1=2e-3), X, y, l1=2e-3) < 1e-6


def test_a_quantile_of_many_rows():
    X, y = oracle.problem("quantile", rows=ROWS, columns=6)
    model = jaxgd.fit(X, y, oracle.LOSSES["quantile"])
    # Only the nearest rows can change sides, so the others reduce to one row above and one below.
    residual = y - model.predict(X)
    near = np.abs(residual) < 0.01
    sides = [~near & (residual > 0), ~near & (residual < 0)]
    reduced = [np.concatenate([part[near], [part[side].mean(0) for side in sides]]) for part in (X, y)]
    weights = np.r_[np.ones(near.sum()), [side.sum() for side in sides]]
    assert model.value == pytest.approx(oracle.linear_program("quantile", *reduced, weights), abs=1e-10)


def test_a_new_row_count_compiles_nothing(compilations):
    jaxgd.fit(X, COUNTS, "poisson")
    compilations.clear()
    jaxgd.fit(X[1001:], COUNTS[1001:], "poisson")
    assert compilations == []


@pytest.mark.parametrize("order", "CF")
def test_x_is_not_copied(order):
    given = np.array(X, order=order)
    jaxgd.fit(given, COUNTS, "poisson")
    tracemalloc.start()
    jaxgd.fit(given, COUNTS, "poisson")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < given.nbytes / 4
    if jax.default_backend() == "cpu":
        buffer = compiled_rows.compiled_rows(compiled_rows.Data(given, COUNTS)).segments[0].data.X.buffer
        with jax.enable_x64(True):
            assert jax.device_put(buffer).unsafe_buffer_pointer() == buffer.ctypes.data
