"""Batches and checkpoints give the fit of the rows in memory."""

import subprocess
import sys
import tracemalloc
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxgd
from jaxgd import InputError
from jaxgd._core import parallel
from jaxgd._design import numpy_rows, xla_rows
from jaxgd._io.streams import reservoir, source

X, Y = oracle.problem("logistic", rows=20_000)
ORDER = np.lexsort((X[:, 0], Y))  # sorted by class, and drifting
X, Y = X[ORDER], Y[ORDER]


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(reservoir, "SAMPLE_BYTES", 100_000)
    monkeypatch.setattr(source, "CHUNK_BYTES", 200_000)


def in_batches(*arrays, seed=0, passes=None, make=lambda *parts: parts):
    edges = np.r_[0, 50, 50, np.sort(np.random.default_rng(seed).integers(50, len(Y), 11)), len(Y)]

    def batches():
        (passes if passes is not None else []).append(1)
        return (make(*(array[a:b] for array in arrays)) for a, b in pairwise(edges))

    return batches


def own_loss(eta, y):
    return jnp.where(y > eta, 0.8, 0.2) * (y - eta) ** 2


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "logistic"},
        {"loss": "logistic", "l1": 0.02, "standardize": True},
        {"loss": own_loss},
        {"loss": "absolute"},
    ],
)
def test_streamed_equals_in_memory(options):
    y = Y + np.sin(np.arange(len(Y))) if options["loss"] == "absolute" else Y
    streamed, expected = jaxgd.fit_batches(in_batches(X, y), **options), jaxgd.fit(X, y, **options)
    room = jaxgd.fit(X[:, :0], y, options["loss"]).value - expected.value
    assert abs(streamed.value - expected.value) < (1e-8 if options["loss"] == "absolute" else 1e-10) * room
    assert_allclose(streamed.params, expected.params, atol=1e-6)
    if options["loss"] != "absolute":
        tolerance = 0.4 if "l1" in options else 1e-5
        assert_allclose(
            *(each.summary(replicates=50).stderr[expected.params != 0] for each in (streamed, expected)),
            rtol=tolerance,
        )


def test_other_batch_lengths_give_the_same_bits_and_compile_nothing(compilations):
    first = jaxgd.fit_batches(in_batches(X, Y), "logistic")
    compilations.clear()
    assert_array_equal(jaxgd.fit_batches(in_batches(X, Y, seed=1), "logistic").params, first.params)
    assert compilations == []


def test_a_reused_buffer_and_a_new_order_on_each_pass():
    random, buffer = np.random.default_rng(0), np.empty((1000, 4))

    def batches():
        for chosen in random.permutation(len(Y)).reshape(-1, 1000):
            yield np.take(X, chosen, axis=0, out=buffer), Y[chosen]

    assert_allclose(jaxgd.fit_batches(batches, "logistic").coef, oracle.newton("logistic", X, Y)[0], atol=1e-6)


@pytest.mark.parametrize("labels", [[-1, 1], [1, 2], ["no", "yes"], ["a", "b", "c"]])
def test_sparse_batches_with_weights_and_labels_that_appear_late(labels):
    y = np.array(labels)[np.minimum(Y.astype(int) + (np.arange(len(Y)) % 5 == 0) * Y.astype(int), len(labels) - 1)]
    weights, loss = np.arange(len(Y)) % 3, "logistic" if len(labels) == 2 else "multinomial"
    batches = in_batches(sparse.csr_array(X), y, weights, make=lambda X, y, w: {"X": X, "y": y, "weights": w})
    model = jaxgd.fit_batches(batches, loss)
    assert model.classes.tolist() == labels
    assert_allclose(model.params, jaxgd.fit(X, y, loss, weights=weights).params, atol=1e-5)


def test_tables_with_late_levels_and_gaps():
    frame = oracle.frame(20_000).sort_values("region", ascending=False, ignore_index=True)
    frame.loc[:2500, "x"] = None
    options = {"loss": "poisson", "offset": "log(exposure)"}
    with pytest.warns(jaxgd.FitWarning, match="2,501 rows"):
        model = jaxgd.fit_batches(
            in_batches(frame, make=lambda part: part), target="count ~ region * x + kind", **options
        )
    expected = jaxgd.fit_formula("count ~ region * x + kind", frame.dropna(), **options)
    assert model.columns == expected.columns
    assert_allclose(model.predict(frame[-9:]), expected.predict(frame[-9:]), rtol=1e-6)
    assert_allclose(model.summary("robust").stderr, expected.summary("robust").stderr, rtol=1e-5)


@pytest.mark.parametrize(
    "solver", [jaxgd.LBFGS(), jaxgd.GradientDescent(0.5), optax.adam(0.1)], ids=["lbfgs", "descent", "adam"]
)
def test_other_solvers_take_the_same_steps(solver):
    options = {"solver": solver, "max_steps": 4, "tol": 0, "l2": 0.1}
    model = jaxgd.fit_batches(in_batches(X, Y), "logistic", **options)
    assert model.value == pytest.approx(
        jaxgd.fit(X, Y, "logistic", **options).value, rel=1e-6 if isinstance(solver, jaxgd.LBFGS) else 1e-12
    )


@pytest.mark.parametrize("count", [500, len(Y)])
def test_a_source_that_changes_is_an_error(count):
    passes, once = [], in_batches(X[::-1][:: len(Y) // count], Y[::-1][:: len(Y) // count])()

    def flipped():
        passes.append(1)
        changed = X[:: len(Y) // count].copy()
        changed[7, :2] *= (-1) ** len(passes)
        yield changed, Y[:: len(Y) // count]

    with pytest.raises(InputError, match="pass 2 over the batches gave other values"):
        jaxgd.fit_batches(flipped, "logistic")
    with pytest.raises(InputError, match="pass 2 over the batches gave 0 rows"):
        jaxgd.fit_batches(lambda: once, "logistic")


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (iter([(X, Y)]), "must be a function"),
        (lambda: [], "no rows"),
        (lambda: [(X, Y), (X[:, :3], Y)], r"In batch 1, which starts at row 20,000: X has the shape \(rows, 3\)"),
        (lambda: [(X, Y), (X * [1, 1, np.nan, 1], Y)], "In batch 1.*NaN at row 0, column 2"),
        (lambda: [(X, Y), (X, Y + 5)], "two labels"),
        (lambda: [X], "a batch must be"),
    ],
)
def test_bad_batches(batches, message):
    with pytest.raises(InputError, match=message):
        jaxgd.fit_batches(batches, "logistic")


KILLED = """
import os, sys, numpy as np, jax.numpy as jnp, jaxgd
X, y = np.load("X.npy"), np.load("y.npy")
passes = []
def batches():
    passes.append(1)
    yield X[:9000], y[:9000]
    if len(passes) == int(sys.argv[1]):
        os.kill(os.getpid(), 9)
    yield X[9000:], y[9000:]
model = jaxgd.fit_batches(batches, lambda eta, y: jnp.logaddexp(0, eta) - y * eta, checkpoint="fit.ckpt")
print(len(passes), *model.coef)
"""


def test_a_killed_fit_goes_on_from_its_checkpoint(tmp_path):
    np.save(tmp_path / "X.npy", X), np.save(tmp_path / "y.npy", Y)

    def run(last_pass):
        return subprocess.run([sys.executable, "-c", KILLED, last_pass], cwd=tmp_path, capture_output=True, text=True)

    assert run("4").returncode == -9
    passes, *coef = map(float, run("0").stdout.split())
    assert_allclose(coef, oracle.newton("logistic", X, Y)[0], atol=1e-6)
    (tmp_path / "fit.ckpt").unlink()
    assert passes == float(run("0").stdout.split()[0]) - 2  # the first only checks, and the fourth was cut short


@pytest.mark.parametrize("loss", ["logistic", lambda eta, y: jnp.log1p((eta - y) ** 2)])
def test_a_checkpoint_resumes_on_fewer_cores(loss, tmp_path, monkeypatch):
    monkeypatch.setattr(reservoir, "SAMPLE_BYTES", 30_000_000)
    tall, y = oracle.problem("logistic", rows=150_000, columns=30)
    y = y if loss == "logistic" else tall[:, 0] + np.random.default_rng(0).standard_cauchy(len(y))
    found, passes = [], []
    for cores in (3, 1):
        for module in (parallel, numpy_rows, xla_rows):
            monkeypatch.setattr(module, "cores", lambda cores=cores: cores)
        passes.clear()
        found.append(jaxgd.fit_batches(in_batches(tall, y, passes=passes), loss, checkpoint=tmp_path / "fit.ckpt"))
    assert_array_equal(found[0].params, found[1].params)
    assert len(passes) == 1


def test_a_checkpoint_from_other_data_or_settings_is_refused(tmp_path):
    path, passes = tmp_path / "fit.ckpt", []
    first = jaxgd.fit_batches(in_batches(X, Y), "logistic", checkpoint=path)
    again = jaxgd.fit_batches(in_batches(X, Y, passes=passes), "logistic", checkpoint=path)
    assert_array_equal(again.params, first.params)
    assert len(passes) == 1
    for arrays, options, message in (
        ((X[1:], Y[1:]), {}, "other data"),
        ((X, Y), {"l2": 1}, "other settings"),
        ((X, Y), {"loss": "probit"}, "other settings"),
    ):
        with pytest.raises(InputError, match=message):
            jaxgd.fit(*arrays, checkpoint=path, **{"loss": "logistic"} | options)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="checkpoint"):
        jaxgd.fit(X, Y, checkpoint=tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_memory_map_is_read_in_place(tmp_path):
    wide, y = oracle.problem("logistic", rows=110_000, columns=20)
    np.save(tmp_path / "X.npy", wide)
    expected = jaxgd.fit(mapped := np.load(tmp_path / "X.npy", mmap_mode="r"), y, "logistic")
    tracemalloc.start()
    jaxgd.fit(mapped, y, "logistic")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < wide.nbytes / 8 and oracle.violation("logistic", expected, wide, y) < 1e-7
