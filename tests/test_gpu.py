"""The code for accelerators: on a GPU if there is one, and else on CPU devices that stand in for it."""

import gc
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from bench import features, simulated
from bench.features import BINARY, COUNTS, REAL, X, on_device
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxgd
from jaxgd._core import devices
from jaxgd._design import device_rows
from jaxgd._design.blocks import Data, Sums
from jaxgd._design.entries import Entries
from jaxgd._design.scaling import Scaling
from jaxgd._inference import refitting
from jaxgd._inference.resampling import Resampling
from jaxgd._io.streams import reservoir

pytestmark = pytest.mark.gpu

# The public calls that read X, for a feature that makes more than one.
CALLS = {"prediction": 0, "least squares": 2, "clustered errors": 3, "bootstrap": 2}
WITHOUT_X = {"sparse matrix": 2, "table with factors": 2, "many starts": 0}  # with their uploads of a sparse one


@pytest.fixture(autouse=True)
def accelerator():
    with simulated.accelerator(), simulated.small_thresholds():
        yield


@pytest.fixture
def traffic(monkeypatch):
    """A function that makes a call, and returns its result with the size of each array that went up and came down."""
    array_type = type(jnp.zeros(1))
    read, put = array_type.__array__, jax.device_put

    def sizes_on_host(tree):
        return [
            leaf.nbytes for leaf in jax.tree.leaves(tree) if hasattr(leaf, "nbytes") and not devices.is_resident(leaf)
        ]

    def no_buffer(array, flags):
        raise BufferError

    def measure(call):
        up, down = [], []

        def watched_read(array, *args, **named):
            if devices.is_resident(array):
                down.append(array.nbytes)
            return read(array, *args, **named)

        def watched_put(tree, *args, **named):
            placed = put(tree, *args, **named)
            if any(map(devices.is_resident, jax.tree.leaves(placed))):
                up.extend(sizes_on_host(tree))
            return placed

        with monkeypatch.context() as patch:
            patch.setattr(array_type, "__array__", watched_read)
            patch.setattr(array_type, "__buffer__", no_buffer, raising=False)  # so that NumPy calls `__array__`
            patch.setattr(jax, "device_put", watched_put)
            patch.setattr(simulated, "LISTENERS", [lambda _, *arguments: up.extend(sizes_on_host(arguments))])
            return SimpleNamespace(result=call(), up=up, down=down)

    return measure


def copies_of_x(sizes):
    return sum(size > X.nbytes * 0.45 for size in sizes)


def on_host(call):
    with jax.default_device(devices.host()):
        return call()


@pytest.mark.parametrize("name", features.FEATURES)
def test_the_answer_is_the_hosts_and_x_goes_up_once_and_never_comes_back(name, traffic):
    expected = on_host(lambda: features.answer(name))
    with mock.patch.object(Entries, "of", wraps=Entries.of) as sparse_upload:
        from_host = traffic(lambda: features.answer(name))
    assert features.difference(from_host.result, expected) < features.TOLERANCE
    if name in WITHOUT_X:
        assert from_host.down and sparse_upload.call_count == WITHOUT_X[name]
        return
    resident = traffic(lambda: features.answer(name, on_device))
    assert features.difference(resident.result, expected) < features.TOLERANCE
    assert copies_of_x(from_host.up) == CALLS.get(name, 1)
    assert copies_of_x(resident.up) == 0
    assert copies_of_x(resident.down) == (name == "checkpoint")  # a sample of up to 96 MB, which here is all
    assert sum(resident.down) < X.nbytes or name in ("checkpoint", "median regression")


@pytest.mark.parametrize("options", [{"replicates": 48}, {"replicates": 48, "counts": True}, {"replicates": 10}])
def test_resamples_are_fitted_together_if_they_outnumber_the_columns(options, monkeypatch):
    weights = np.where(np.arange(len(X)) % 9, 2.0, 0)
    model = jaxgd.fit(np.where(weights[:, None] > 0, X, np.nan), REAL, weights=weights)
    with mock.patch.object(refitting, "_refit_one", wraps=refitting._refit_one) as alone:
        draws = model.summary("bootstrap", **options).draws
    assert alone.call_count == (10 if options["replicates"] == 10 else 0)
    last = Resampling.of(weights, None, "counts" in options, 0).draw(len(draws) - 1)
    assert_allclose(draws[-1, 1:], oracle.newton("squared", X, REAL, last)[0], atol=1e-4)


def test_small_problems_never_reach_the_accelerator(traffic):
    small, y = X[:200, :5], BINARY[:200]

    def calls():
        model = jaxgd.fit(small, y, lambda eta, y: jnp.logaddexp(0, eta) - y * eta)
        model.summary("bootstrap", replicates=10)
        jaxgd.fit(small, y, jaxgd.Loss(lambda eta, y: (eta - y) ** 2, mean=jnp.tanh)).predict(small)
        jaxgd.fit_path(small, y, "logistic", cv=2, count=3)
        jaxgd.fit_batches(lambda: [(small, y)], "logistic")
        jaxgd.minimize(lambda x: jnp.cosh(x - 1).sum(), np.zeros(3), starts=4)
        jaxgd.fit_curve(lambda p, x: p * x, small[:, 1], y, 1.0).summary()

    moved = traffic(calls)
    assert moved.up == moved.down == []


def test_a_device_that_the_user_names_is_kept_for_a_function(traffic):
    with jax.default_device(jax.devices()[0]):
        moved = traffic(lambda: jaxgd.minimize(lambda x: jnp.cosh(x - 1).sum(), np.zeros(3)))
    assert moved.down
    assert_allclose(moved.result.params, 1, atol=1e-7)


@pytest.mark.parametrize("solver", [None, optax.lbfgs(), jaxgd.GradientDescent(batch_size=64)])
def test_data_that_does_not_fit_beside_what_is_in_use_stays_on_the_host(solver, traffic, monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda device: X.nbytes)
    moved = traffic(lambda: jaxgd.fit(X, BINARY, "logistic", solver=solver, max_steps=3))
    assert moved.up == []


def test_free_memory_allows_for_what_is_in_use():
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 2**36, "bytes_in_use": 2**36 - 2**23})
    assert devices.free_bytes(device) == 2**23
    assert device_rows.temporary_cells(device) == 2**16


def test_results_hold_no_memory_on_the_accelerator():
    def bytes_held():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays() if devices.is_resident(array))

    before = bytes_held()
    model = jaxgd.fit(X, REAL)
    model.summary("robust")
    path = jaxgd.fit_path(X, REAL, cv=3, count=8, standardize=True)
    assert bytes_held() - before < X.nbytes / 10
    assert path.model(3).converged and model.converged


def programs_of(call, monkeypatch):
    programs = []
    with monkeypatch.context() as patch:
        patch.setattr(simulated, "LISTENERS", [lambda compiled, args, named: programs.append(compiled.trace(*args))])
        call()
    return programs


def test_a_fit_samples_its_hessian_and_no_pass_waits_for_the_host(monkeypatch):
    tall, y = oracle.problem("logistic", rows=100_000, columns=10)
    models = []
    programs = programs_of(lambda: models.append(jaxgd.fit(on_device(tall), on_device(y), "logistic")), monkeypatch)
    code = "".join(str(program.jaxpr) for program in programs)
    assert "scan[" in code and "while[" not in code and "cond[" not in code
    assert models[0].method == "subsampled trust-region Newton"
    assert oracle.violation("logistic", models[0], tall, y) < 1e-7


@pytest.mark.parametrize("loss", ["26 classes", "a quadrature"])
def test_temporary_arrays_are_bounded_for_any_loss(loss, monkeypatch):
    nodes = np.linspace(-1, 1, 2000)
    y, function = {
        "26 classes": (np.arange(len(X)) % 26, "multinomial"),
        "a quadrature": (REAL, lambda eta, y: jnp.cosh((eta - y) * nodes).mean()),
    }[loss]
    monkeypatch.setattr(device_rows, "MOST_CELLS", 1 << 20)
    programs = programs_of(lambda: jaxgd.fit(on_device(X), y, function, max_steps=0), monkeypatch)
    largest = max(programs, key=lambda program: len(str(program.jaxpr)))
    with jax.enable_x64(True):
        assert largest.lower().compile().memory_analysis().temp_size_in_bytes < 16 * 8 * (1 << 20)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"X": np.where(X[4321, 7] == X, np.inf, X)}, "inf at row 4321, column 7"),
        ({"y": np.where(np.arange(len(X)) == 5000, np.nan, COUNTS)}, "NaN at row 5000"),
        ({"y": np.where(np.arange(len(X)) == 77, -1, COUNTS)}, "at row 77; this loss needs y >= 0"),
        ({"y": COUNTS[1:]}, "but X has 6007 rows"),
        ({"weights": np.where(np.arange(len(X)) == 9, -1.0, 1)}, "at row 9; they must be finite"),
        ({"offset": np.where(np.arange(len(X)) == 3, np.inf, 0)}, "inf at row 3"),
        ({"X": X + 1j}, "real numbers"),
    ],
)
def test_bad_input_on_the_accelerator_is_named(changed, message):
    with pytest.raises(jaxgd.InputError, match=message):
        jaxgd.fit(loss="poisson", **jax.tree.map(on_device, {"X": X, "y": COUNTS} | changed))


@pytest.mark.parametrize("labels", [[False, True], [-1.0, 1.0], [0.5, 2.5], [3, 10**6], np.uint8([2, 200]), [0, 1]])
def test_labels_are_coded_as_on_the_host(labels):
    y = np.asarray(labels)[BINARY.astype(int)]
    found, expected = jaxgd.fit(on_device(X), on_device(y), "logistic"), on_host(lambda: jaxgd.fit(X, y, "logistic"))
    assert_array_equal(found.classes, expected.classes, strict=True)
    assert_allclose(found.coef, expected.coef, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_sparse_products_are_those_of_the_dense_matrix(seed, monkeypatch):
    random = np.random.default_rng(seed)
    rows, columns = 700 + seed, (12, 400, 400)[seed]
    cells = random.standard_normal((rows, columns)) * (random.random((rows, columns)) < 3 / columns)
    cells[:, 1] = 5 + random.random(rows) * (seed < 2)
    cells[:40] = 0
    weights = random.random(rows) * (random.random(rows) < 0.9)
    scaling = Scaling(random.standard_normal(columns), random.random(columns))
    scaled = (cells - scaling.centre) * scaling.inv_scale
    cells[np.argmin(weights), 3] = np.nan
    coef = random.standard_normal((columns, 2))
    monkeypatch.setattr(device_rows, "MOST_CELLS", 1 << 12 if seed == 0 else 1 << 16)

    def products(coef, block):
        design, w = block.design, block.weights[None]
        return Sums((design.rmatvec(design.matvec(coef) * w), design.gram(w)[0], design.gram_diagonal(w)[0]))

    with jax.enable_x64(True):
        matrix = sparse.csr_array(cells)
        held = device_rows.DeviceRows.of(Data(matrix, None, weights), device_rows.DeviceCopy(matrix, jax.devices()[0]))
        found = held.sum_blocks(jax.tree_util.Partial(products, coef), scaling).totals
    gram = scaled.T * weights @ scaled
    for part, expected in zip(found, (coef.T @ gram, gram, gram.diagonal()), strict=True):
        assert_allclose(part, expected, atol=1e-8)


@pytest.mark.parametrize("split", [("rows",), (None, "rows"), ()])
@pytest.mark.parametrize("platform", ["accelerators", "cpu"])
def test_an_array_from_make_mesh_stays_where_it_is(split, platform, traffic, monkeypatch):
    if platform == "cpu":
        monkeypatch.setattr(devices, "is_accelerator", lambda device: False)
    holders = jax.devices("cpu" if platform == "cpu" else None)[:2]
    mesh = jax.make_mesh((len(holders),), ("rows",), devices=holders)
    cells, y = X[:6000], BINARY[:6000]
    with jax.enable_x64(True):
        sharded = jax.device_put(cells, jax.NamedSharding(mesh, jax.P(*split)))
        sharded_y = jax.device_put(y, jax.NamedSharding(mesh, jax.P("rows")))

    def calls(cells, y):
        model = jaxgd.fit(cells, y, "logistic")
        stderr = model.summary(clusters=np.arange(6000) % 30).stderr[1:]
        return np.r_[model.coef, stderr, model.predict(cells), jaxgd.fit_path(cells, y, cv=2, count=3).cv_loss]

    with jax.set_mesh(mesh):
        moved = traffic(lambda: calls(sharded, sharded_y))
    assert features.difference(moved.result, on_host(lambda: calls(cells, y))) < features.TOLERANCE
    assert max(moved.down) < cells.nbytes * (0.6 if platform == "cpu" else 0.1)  # NumPy views a CPU's shard in place


def test_batches_are_made_on_the_users_device_and_large_ones_stay_there(traffic, monkeypatch):
    monkeypatch.setattr(reservoir, "SAMPLE_BYTES", 300_000)
    seen = set()

    def batches():
        seen.add(devices.default())
        yield on_device(X[:5000]), on_device(BINARY[:5000])
        yield X[5000:], BINARY[5000:]

    moved = traffic(lambda: jaxgd.fit_batches(batches, "logistic"))
    assert seen == {jax.devices()[0]} and copies_of_x(moved.down) == 0
    assert_allclose(moved.result.coef, oracle.newton("logistic", X, BINARY)[0], atol=1e-5)


def test_a_checkpoint_made_beside_an_accelerator_resumes_on_the_host(tmp_path):
    first = jaxgd.fit(on_device(X), BINARY, "logistic", checkpoint=tmp_path / "fit.ckpt")
    recorded = (tmp_path / "fit.ckpt").read_bytes()
    again = on_host(lambda: jaxgd.fit(X, BINARY, "logistic", checkpoint=tmp_path / "fit.ckpt"))
    assert_array_equal(again.params, first.params)
    assert (tmp_path / "fit.ckpt").read_bytes() == recorded


def test_a_fit_inside_jit_may_close_over_arrays_on_the_accelerator():
    cells, y = on_device(X), on_device(REAL)
    with jax.enable_x64(True):
        found = jax.jit(lambda l2: jaxgd.fit(cells, y, l2=l2).predict(cells))(0.5)
    assert_allclose(found, jaxgd.fit(X, REAL, l2=0.5).predict(X), atol=1e-7)
