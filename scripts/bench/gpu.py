"""The benchmark on a GPU: each feature's answer against the CPU's, then its time beside the peers and the host."""

import json
import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import jaxgd
from bench import features, gpu_peers, simulated
from bench.nonlinear import peak, peaks
from bench.timing import OUR_EXCESS, PEER_EXCESS, Contender, duration, installed, measure, race, timed
from jaxgd._core import devices
from jaxgd._core.parallel import cores
from jaxgd._core.protocols import evaluate
from jaxgd._design.blocks import Data
from jaxgd._fitting.problem import Problem
from jaxgd._fitting.validation import Options, read_spec

SIMULATED_SCALE = 1e-3  # of the rows, on CPU devices
PEERS_NEED = {np.float64: PEER_EXCESS, np.float32: 1e-6}  # float32 cannot resolve much less
_SETTINGS = ExitStack()  # they last as long as the process
_LOWERED: list[set[str]] = []


def prepare(simulate: bool) -> None:
    """Set up this process."""
    warnings.simplefilter("ignore")
    if simulate:
        simulated.add_devices()
        simulated.watch_programs()
        _LOWERED.append(simulated.lower_for_cuda())
        _SETTINGS.enter_context(simulated.accelerator())
        _SETTINGS.enter_context(simulated.small_thresholds())


def on_host(call: Callable[[], Any]) -> Any:
    with jax.default_device(devices.host()):
        return call()


def check(name: str) -> float:
    """The difference from the host's answer, with the arrays on the device and the thresholds lowered to their size."""
    with simulated.small_thresholds():
        return features.difference(features.answer(name, features.on_device), on_host(lambda: features.answer(name)))


def check_all(names: list[str], simulate: bool) -> dict[str, Any]:
    """Compiling is most of the time, so several processes share it."""
    results = {}
    workers = min(8, cores())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), prepare, (simulate,)) as pool:
        for name, future in [(name, pool.submit(check, name)) for name in names]:
            results[name] = attempt(name, future.result)
    return results


def attempt(name: str, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception:
        print(f"{name} FAILED:\n{traceback.format_exc()[-1500:]}", flush=True)
        return None


def classified(rows: int, columns: int, dtype: Any = np.float64, classes: int = 2) -> tuple[jax.Array, jax.Array]:
    """Independent unit columns, which suit the peers, made on the device. Two classes come as 0.0 and 1.0."""

    def make(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(key, 3)
        X = jax.random.normal(keys[0], (rows, columns), np.float32)
        coef = jax.random.normal(keys[1], (columns, classes), np.float32) / columns**0.5
        y = jax.random.categorical(keys[2], X @ coef)
        return X.astype(dtype), y.astype(dtype if classes == 2 else int)

    return jax.block_until_ready(jax.jit(make)(jax.random.key(0)))


def median_time(call: Callable[[], Any], repeats: int = 7) -> float:
    return float(np.median([timed(lambda _: call(), None)[0] for _ in range(1 + repeats)][1:]))


def pass_and_read(X: jax.Array, y: jax.Array) -> dict[str, float]:
    """The time of one gradient as a fit takes it, and that of the quickest program found that reads X once."""
    with devices.on_host():
        problem = Problem.of(read_spec(jaxgd.losses.logistic, Data(X, y), Options())[0])
        gradient = median_time(partial(evaluate, problem.objective(), problem.start()))
    readers = [jax.jit(jnp.sum), jax.jit(lambda X: X.sum(0)), jax.jit(lambda X: X @ X[0])]
    read = min(median_time(lambda reader=reader: reader(X).block_until_ready()) for reader in readers)
    return {"bytes": X.nbytes, "gradient": gradient, "read": read}


def classifier(scale: float, rows: int, columns: int, dtype: Any = np.float64, classes: int = 2) -> dict[str, Any]:
    X, y = data = classified(int(rows * scale), columns, dtype, classes)
    start = np.zeros(1 + columns if classes == 2 else (1 + columns, classes), dtype)
    loss = "logistic" if classes == 2 else "multinomial"
    ours = Contender("jaxgd", lambda _: jaxgd.fit(X, y, loss).params.reshape(start.shape), [None])
    excess = gpu_peers.excess_of(start, data)
    is_large = rows * columns > 1e9  # the host would take minutes
    libraries = [gpu_peers.optax, gpu_peers.torch, gpu_peers.optimistix] + [gpu_peers.scikit_learn] * (not is_large)
    result = {
        "jaxgd": measure(ours, excess, OUR_EXCESS, np.inf),
        "peers": race(installed(libraries, start, data), excess, PEERS_NEED[dtype]),
    }
    if is_large:
        return result | {"pass": pass_and_read(X, y)}
    return result | {"host": on_host(partial(later_time, partial(jaxgd.fit, np.asarray(X), np.asarray(y), loss)))[0]}


def later_time(call: Callable[[], Any], warm_up: Callable[[], Any] | None = None) -> tuple[float, Any]:
    """The time of a call that has been compiled, and its answer."""
    (warm_up or call)()
    seconds, answer = timed(lambda _: call(), None)
    return median_time(call, 3) if seconds < 0.3 else seconds, answer


def beside_the_host(call: Callable[[], Any], warm_up: Callable[[], Any] | None = None) -> dict[str, Any]:
    """The same call, on NumPy's arrays, with and without the device. `warm_up` compiles it for the host."""
    host, expected = on_host(partial(later_time, call, warm_up))
    ours = Contender("jaxgd", lambda _: call(), [None])
    found = measure(ours, lambda answer: features.difference(answer, expected), features.TOLERANCE, np.inf)
    return {"jaxgd": found, "peers": [], "host": host}


def host_data(rows: float, columns: int) -> tuple[np.ndarray, np.ndarray]:
    X, y = classified(int(rows), columns)
    return np.array(X), np.array(y)


def from_numpy(scale: float) -> dict[str, Any]:
    X, y = host_data(1e6 * scale + 500, 500)
    return beside_the_host(lambda: jaxgd.fit(X, y, "logistic").params)


def quantile(scale: float) -> dict[str, Any]:
    X, y = host_data(1e6 * scale + 4000, 40)
    y += X[:, 0] + np.random.default_rng(0).standard_normal(len(y))
    return beside_the_host(lambda: np.array([jaxgd.fit(X, y, jaxgd.losses.quantile(0.7)).value]))


def factors(scale: float) -> dict[str, Any]:
    random = np.random.default_rng(0)
    rows = int(1e7 * scale)
    table = {
        name: random.integers(levels, size=rows) for name, levels in (("a", 1000 * scale**0.5), ("b", 50), ("c", 5))
    }
    table |= {"x": random.standard_normal(rows)}
    y = random.poisson(np.exp(np.sin(table["a"]) / 2 + table["c"] / 10 + table["x"] / 4)).astype(float)
    return beside_the_host(lambda: jaxgd.fit(table, y, "poisson", categorical=list("abc")).params)


def sparse_ridge(scale: float) -> dict[str, Any]:
    random = np.random.default_rng(0)
    rows, columns, per_row = int(2e6 * scale), 100_000, 20
    places = np.sort(
        random.integers(columns // per_row, size=(rows, per_row), dtype=np.int32) * per_row
        + np.arange(per_row, dtype=np.int32)
    )
    X = sparse.csr_array(
        (random.random(places.size), places.ravel(), np.arange(rows + 1, dtype=np.int32) * per_row), (rows, columns)
    )
    y = 1.0 * (random.logistic(size=rows) < X @ random.standard_normal(columns))
    return beside_the_host(lambda: np.array([jaxgd.fit(X, y, "logistic", l2=1 / rows).value]))


def lasso_path(scale: float) -> dict[str, Any]:
    X, y = host_data(5e5 * scale + 2000, 100)
    path = partial(jaxgd.fit_path, X, y, "logistic", count=4 if scale < 1 else 30)
    return beside_the_host(lambda: path(cv=3).cv_loss, partial(path, cv=2, count=2))


def bootstrap(scale: float) -> dict[str, Any]:
    X, y = host_data(max(1e5 * scale, 4000), 50)
    summary = partial(jaxgd.fit(X, y, "logistic").summary, "bootstrap")
    return beside_the_host(
        lambda: summary(replicates=max(64, int(1000 * scale))).stderr, partial(summary, replicates=10)
    )


def starts(scale: float) -> dict[str, Any]:
    x = np.linspace(0, 20, 2000)
    y = 2 * np.sin(4 * x + 1) + np.random.default_rng(0).standard_normal(len(x))

    def wave(params: Any, x: Any) -> Any:
        return params[0] * jnp.sin(params[1] * x + params[2])

    fit = partial(jaxgd.fit_curve, wave, x, y, np.ones(3), bounds=(0, 6))
    return beside_the_host(lambda: np.array([fit(starts=max(64, int(4096 * scale))).value]), partial(fit, starts=64))


def curves(scale: float) -> dict[str, Any]:
    x, y, init = peaks(max(2000, int(1e6 * scale)))
    resident = jnp.asarray(y)

    def fit(count: int = len(y)) -> np.ndarray:
        given = resident if devices.on_accelerator() else y[:count]
        return jaxgd.fit_curves(peak, x, given, init[:count]).value

    return beside_the_host(fit, partial(fit, 2000))


WORKLOADS: dict[str, tuple[str, Callable[[float], dict[str, Any]]]] = {
    "large": ("logistic, 20,000,000 x 100", partial(classifier, rows=20_000_000, columns=100)),
    "large32": ("the same in float32", partial(classifier, rows=20_000_000, columns=100, dtype=np.float32)),
    "medium": ("logistic, 1,000,000 x 50", partial(classifier, rows=1_000_000, columns=50)),
    "multinomial": ("10 classes, 1,000,000 x 50", partial(classifier, rows=1_000_000, columns=50, classes=10)),
    "numpy": ("logistic, 1,000,000 x 500, from NumPy", from_numpy),
    "quantile": ("0.7 quantile, 1,000,000 x 40, from NumPy", quantile),
    "factors": ("Poisson table, 10,000,000 rows, 1,055 levels", factors),
    "sparse": ("sparse ridge logistic, 2,000,000 x 100,000", sparse_ridge),
    "path": ("logistic lasso, 30 strengths, 3 folds, 500,000 x 100", lasso_path),
    "bootstrap": ("1,000 bootstrap fits, logistic, 100,000 x 50", bootstrap),
    "curves": ("1,000,000 Gaussian peaks of 100 points", curves),
    "starts": ("4,096 starts, 2,000 points", starts),
}
HEADER = (
    "| workload | first call | later calls | jaxgd on the host | fastest peer | its time | speed-up |\n"
    + "|---" * 7
    + "|"
)


def table_row(title: str, result: dict[str, Any]) -> str:
    ours = result["jaxgd"]
    later = duration(ours["later"]) + ("" if ours["accurate"] else f" (WRONG by {ours['excess']:.0e})")
    host = f"{duration(result['host'])} ({result['host'] / ours['later']:.1f}x)" if "host" in result else ""
    cells = [title, duration(ours["first"]), later, host, "", "", ""]
    if peer := min(result["peers"], key=lambda peer: (not peer["accurate"], peer["later"]), default=None):
        name = peer["name"] + ("" if peer["accurate"] else f" (stops at {peer['excess']:.0e})")
        cells[-3:] = [name, duration(peer["later"]), f"{peer['later'] / ours['later']:.1f}x"]
    return "| " + " | ".join(cells) + " |"


def pass_lines(results: dict[str, Any]) -> Iterator[str]:
    for name, result in results.items():
        if result and (times := result.get("pass")):
            reads = times["gradient"] / times["read"]
            yield (
                f"{WORKLOADS[name][0]}: one read of X takes {duration(times['read'])}, at "
                f"{times['bytes'] / times['read'] / 1e9:,.0f} GB/s. A gradient pass takes "
                f"{duration(times['gradient'])}, or {reads:.2f} reads: with two of them, it reaches "
                f"{2 / reads:.0%} of that bandwidth."
            )


def run(names: list[str], simulate: bool, json_path: Path | None) -> int:
    """Run these workloads, and the checks if "checks" is among them. Return the exit status."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch and the checks' processes share the card
    began = time.perf_counter()
    prepare(simulate)
    if not devices.on_accelerator():
        raise SystemExit("JAX finds no GPU. --device simulated runs the same code on CPU devices, at a small size")
    report: dict[str, Any] = {"device": jax.devices()[0].device_kind, "cores": cores(), "jax": jax.__version__}
    print("{device}, with {cores} cores beside it, and JAX {jax}".format(**report), flush=True)
    checks = report["checks"] = check_all(list(features.FEATURES), simulate) if "checks" in names else {}
    wrong = [name for name, error in checks.items() if error is None or not error < features.TOLERANCE]
    print(f"{len(checks) - len(wrong)} of {len(checks)} features give the CPU's answer.", *wrong, sep="\n  not: ")

    jax.config.update("jax_enable_x64", True)  # for the peers
    results = report["results"] = {}
    print(HEADER)
    for name, (title, workload) in WORKLOADS.items():
        if name in names:
            results[name] = attempt(name, partial(workload, SIMULATED_SCALE if simulate else 1))
            print(table_row(title, results[name]) if results[name] else f"| {title} | failed |", flush=True)
        if json_path:
            json_path.write_text(json.dumps(report, indent=1), encoding="utf-8")
    print(*pass_lines(results), sep="\n")
    if simulate:
        print(f"These times are of CPU devices, on less data. Its {len(_LOWERED[0])} programs were lowered for CUDA.")
    print(f"It took {time.perf_counter() - began:.0f} s.")
    return int(bool(wrong) or not all(result and result["jaxgd"]["accurate"] for result in results.values()))
