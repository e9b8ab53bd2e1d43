"""Time a logistic fit of 40 columns from a generator or a Parquet file, beside plain reading and SGD.

    python scripts/benchmark_stream.py ROWS [--parquet FOLDER]

Run each size in a process of its own, since peak memory is the process's.
"""

import argparse
import itertools
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

import jaxgd

WIDTH, BATCH = 40, 50_000
TRUTH = np.random.default_rng(0).normal(0, 1.5 / WIDTH**0.5, WIDTH)
NAMES = [f"x{index}" for index in range(WIDTH)]


def generated(rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Independent columns of unit variance, which suit SGD."""
    for index in range(rows // BATCH):
        random = np.random.default_rng(index + 1)
        X = random.uniform(-(3**0.5), 3**0.5, (BATCH, WIDTH))
        yield X, 1.0 * (random.logistic(size=BATCH) < np.einsum("ij,j", X, TRUTH))


def from_parquet(rows: int, folder: Path) -> Callable[[], Iterator[Any]]:
    """The batches that `jaxgd fit` reads."""
    import pyarrow as pa
    from pyarrow import parquet

    from jaxgd.cli.cells import Cells
    from jaxgd.cli.files import Files

    if not (path := folder / f"logistic-{rows}.parquet").exists():
        with parquet.ParquetWriter(
            path, pa.schema([(name, pa.float64()) for name in [*NAMES, "y"]]), use_dictionary=False
        ) as file:
            for X, y in generated(rows):
                file.write_table(pa.table([*X.T, y], [*NAMES, "y"]))
    return lambda: Files([path], []).batches([*NAMES, "y"], Cells())


def excesses(rows: int, answers: list[np.ndarray]) -> np.ndarray:
    """Against one exact Newton step from the first answer."""
    params, values, ones, gradient, hessian = np.array(answers).T, 0, 0, 0, 0
    for X, y in generated(rows):
        A = np.c_[np.ones(len(y)), X]
        eta = A @ params
        mean = special.expit(eta[:, 0])
        values, ones = values + (np.logaddexp(0, eta) - y[:, None] * eta).sum(0), ones + y.sum()
        gradient, hessian = gradient + (mean - y) @ A, hessian + (A.T * mean * (1 - mean)) @ A
    gaps = values - values[0] + gradient @ np.linalg.solve(hessian, gradient) / 2
    return gaps / (rows * special.entr([ones / rows, 1 - ones / rows]).sum() - values[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=int)
    parser.add_argument("--parquet", type=Path, help="a folder for the file, which is made if it is absent")
    options = parser.parse_args()
    source = from_parquet(options.rows, options.parquet) if options.parquet else lambda: generated(options.rows)
    passes = []

    def counted() -> Iterator[Any]:
        passes.append(1)
        return source()

    began = time.perf_counter()
    model = jaxgd.fit_batches(counted, "logistic", target="y" if options.parquet else None, progress=False)
    fitting, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    began = time.perf_counter()
    for _ in source():
        pass
    reading = (time.perf_counter() - began) * len(passes)

    from sklearn.linear_model import SGDClassifier

    peer, began = (
        SGDClassifier("log_loss", alpha=1e-12, learning_rate="invscaling", eta0=0.05, average=True),
        time.perf_counter(),
    )
    while time.perf_counter() - began < fitting:
        for batch in itertools.takewhile(lambda _: time.perf_counter() - began < fitting, source()):
            X, y = np.hsplit(np.array(batch.columns).T, [WIDTH]) if options.parquet else batch
            peer.partial_fit(X, y.ravel(), classes=[0, 1])
    ours, theirs = excesses(options.rows, [model.params, np.r_[peer.intercept_, peer.coef_[0]]])
    print(
        f"| {options.rows:,} | {'Parquet' if options.parquet else 'generator'} | {len(passes)} | {fitting:.1f} s | "
        f"{fitting / reading:.2f}x | {peak:.0f} MB | {ours:.0e} | {theirs:.0e} |"
    )


if __name__ == "__main__":
    main()
