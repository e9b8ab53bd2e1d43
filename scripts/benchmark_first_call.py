"""Time a fresh process that imports a library and makes one logistic fit, with no cache of compiled code.

python scripts/benchmark_first_call.py
"""

import os
import statistics
import subprocess
import sys

SCRIPT = """
import time
began = time.perf_counter()
import numpy as np
paused = time.perf_counter()
random = np.random.default_rng(0)
X = random.standard_normal({shape})
y = random.logistic(size=len(X)) < np.einsum("ij,j", X, random.normal(0, 1.5 / X.shape[1] ** 0.5, X.shape[1]))
X *= {scales}
began += time.perf_counter() - paused
{fit}
print(time.perf_counter() - began)
"""
SKLEARN = "from sklearn.linear_model import LogisticRegression; LogisticRegression(C=np.inf, {}).fit(X, y)"
FITS = {
    "jaxgd": "import jaxgd; jaxgd.fit(X, y, 'logistic')",
    "scikit-learn lbfgs": SKLEARN.format(""),
    "scikit-learn newton-cholesky": SKLEARN.format("solver='newton-cholesky'"),
}
SCALES = {"unit": "1", "0.1 to 100": "10 ** random.uniform(-1, 2, X.shape[1])"}


def seconds(**parts: object) -> float:
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    command = [sys.executable, "-c", SCRIPT.format(**parts)]
    return float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


if __name__ == "__main__":
    print("| shape | scales |", " | ".join(FITS), "|\n" + "|---" * (2 + len(FITS)) + "|")
    for shape, scales in (((500, 13), "unit"), ((1_000_000, 50), "unit"), ((1_000_000, 50), "0.1 to 100")):
        runs = [[seconds(shape=shape, scales=SCALES[scales], fit=fit) for fit in FITS.values()] for _ in range(3)]
        times = (f"{statistics.median(each):.2f} s" for each in zip(*runs, strict=True))
        print(f"| {shape[0]:,} x {shape[1]} | {scales} |", " | ".join(times), "|", flush=True)
