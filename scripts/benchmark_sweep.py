"""Look for cliffs: grow the rows, columns, levels or classes in steps of 1.5x, and measure a first call at each size.

    python scripts/benchmark_sweep.py [SWEEP ...]

Each size has a process of its own. A cliff is a size that takes over three times the time, or the peak memory,
of the next larger one.
"""

import json
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from itertools import pairwise

import numpy as np

GROWTH = 1.5
CLIFF = 3


def logistic(rows: int, columns: int) -> tuple:
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, columns))
    return X, random.logistic(size=rows) < X @ random.normal(0, columns**-0.5, columns), "logistic"


def levels(count: int, rate: float, rows: int = 200_000) -> tuple:
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, 3))
    level = random.integers(count, size=rows)
    y = random.poisson(rate * np.exp(X @ [0.3, -0.2, 0.1] + random.normal(0, 0.5, count)[level]))
    return {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "level": level.astype(str)}, y, "poisson"


def classes(count: int, rows: int = 20_000) -> tuple:
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, 9))
    coef = random.normal(0, 0.3, (9, count))
    y = [(row @ coef + random.gumbel(size=count)).argmax() for row in X]
    return X, np.array(y), "multinomial"


SWEEPS: dict[str, tuple[Callable[[int], tuple], int, int]] = {
    "rows": (lambda rows: logistic(rows, 20), 1000, 3_000_000),
    "columns": (lambda columns: logistic(20_000, columns), 20, 4000),
    "levels": (lambda count: levels(count, rate=1), 200, 20_000),
    "levels-with-no-events": (lambda count: levels(count, rate=0.02), 200, 20_000),
    "classes": (classes, 8, 500),
}


def measure(sweep: str, size: int) -> dict[str, object]:
    from jaxgd import fit

    warnings.simplefilter("ignore")
    arguments = SWEEPS[sweep][0](size)
    began = time.perf_counter()
    method = fit(*arguments).method
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, "method": method}


def main() -> None:
    for sweep in sys.argv[1:] or SWEEPS:
        _, least, most = SWEEPS[sweep]
        found = []
        for size in np.round(least * GROWTH ** np.arange(np.log(most / least) / np.log(GROWTH))).astype(int):
            command = [sys.executable, __file__, "--child", sweep, str(size)]
            found.append(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
            print(
                "| {:,} {} | {seconds:.2f} s | {MB:,.0f} MB | {method} |".format(size, sweep, **found[-1]), flush=True
            )
        for unit in ("seconds", "MB"):
            worst = max(smaller[unit] / larger[unit] for smaller, larger in pairwise(found))
            print(f"{sweep}: at most {worst:.1f} times the {unit} of the next size{', a CLIFF' * (worst > CLIFF)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(sys.argv[2], int(sys.argv[3]))))
    else:
        main()
