"""Time later calls of each public feature at several shapes, beside the quickest of a few peers.

    python scripts/benchmark_interfaces.py [WORD ...] [--shapes 300x7,30000x7]

A cell is jaxgd's time, and the peer's time over it. Peers run on their default tolerances, which are
looser than jaxgd's, and the columns are independent with unit variance, which suits them. Where one of
scikit-learn's wins with an excess above 1e-8, the ratio at the tolerance that reaches that follows in brackets.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import glum
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf
from bench.timing import PEER_EXCESS, TOLERANCES
from benchmark import duration
from scipy import optimize, sparse
from sklearn import linear_model as lm

import jaxgd
from jaxgd.sklearn import Classifier

SHAPES = "300x7,300x900,3000x40,30000x7,30000x120,3000000x7"
Call = Callable[[], Any]


class Estimator(NamedTuple):
    """A peer that minimises the same objective, to a tolerance."""

    make: Callable[..., Any]
    data: Call
    y: np.ndarray

    def __call__(self) -> Any:
        return self.make().fit(self.data(), self.y)


def features(rows: int, width: int, folder: Path) -> dict[str, tuple[Call, ...]]:
    """jaxgd's call and its peers'. With more columns than rows, only what is then meaningful."""
    random = np.random.default_rng(rows + width)
    X = random.standard_normal((rows, width))
    eta = X[:, :20] @ random.normal(0, 0.3, min(width, 20))
    y, flag, count = (
        eta + random.standard_t(5, rows),
        1.0 * (random.logistic(size=rows) < eta),
        random.poisson(np.exp(eta / 2)),
    )
    classes, size = (
        (np.outer(eta, [1, 0, -1]) + random.gumbel(size=(rows, 3))).argmax(1),
        np.exp(eta / 2) * random.gamma(3, 1, rows),
    )
    over = random.poisson(size)
    l2 = 0.01 * (width > rows)
    A, fortran, single = (
        cache(lambda: sm.add_constant(X)),
        cache(lambda: np.asfortranarray(X)),
        cache(lambda: X.astype(np.float32)),
    )
    thin = cache(lambda: sparse.csr_array(X * (random.random(X.shape) < min(0.4, 10 / width))))
    numbers = cache(lambda: pd.DataFrame(X).add_prefix("x"))
    polars = cache(lambda: pl.from_pandas(numbers()))
    levels = pd.Categorical(random.integers(0, min(width, rows // 30), rows).astype(str))
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "level": levels, "count": count})
    model = cache(lambda: jaxgd.fit(X, flag, "logistic", l2=l2))
    peer = cache(lambda: lm.LogisticRegression().fit(X, flag))

    def logistic(data: Call, y: np.ndarray = flag) -> list[Call]:
        solvers = ["lbfgs"] + ["newton-cholesky"] * (width < 200)
        strength = 1 / (l2 * rows) if l2 else np.inf
        return [Estimator(partial(lm.LogisticRegression, C=strength, solver=s), data, y) for s in solvers]

    def glm(kind: Any, y: np.ndarray) -> list[Call]:
        return [Estimator(partial(kind, alpha=l2, solver=s), lambda: X, y) for s in ("lbfgs", "newton-cholesky")]

    def ours(data: Call = lambda: X, y: np.ndarray = flag, loss: Any = "logistic", **options: Any) -> Call:
        return lambda **more: jaxgd.fit(data(), y, loss, **{"l2": l2} | options | more)

    def command(*words: Any) -> Call:
        return lambda: subprocess.run([sys.executable, *map(str, [*words, csv()])], check=True, capture_output=True)

    @cache
    def csv() -> Path:
        pl.from_pandas(table).write_csv(folder / "table.csv")
        return folder / "table.csv"

    def decay(p: Any, x: Any, xp: Any = jnp) -> Any:
        return p[0] * xp.exp(-p[1] * x) + p[2]

    curve_x = np.linspace(0, 5, rows)
    curve_y = decay([3, 0.7, 1], curve_x, np) + 0.1 * X[:, 0]
    script = (
        "import sys, pandas, statsmodels.formula.api as smf;"
        "print(smf.poisson('count ~ a + b + C(level)', pandas.read_csv(sys.argv[1])).fit().summary())"
    )
    found = {
        "squared": (ours(y=y, loss="squared"), lambda: lm.Ridge(l2 * rows).fit(X, y)),
        "logistic": (ours(), *logistic(lambda: X)),
        "Fortran order": (ours(fortran), *logistic(fortran)),
        "float32": (ours(single), *logistic(single)),
        "pandas": (ours(numbers), *logistic(numbers)),
        "Polars": (ours(polars), *logistic(polars)),
        "sparse": (ours(thin), *logistic(thin)),
        "a user's loss": (ours(loss=lambda eta, y: jnp.logaddexp(0, eta) - y * eta), *logistic(lambda: X)),
        "Classifier": (lambda: Classifier(l2=l2).fit(X, flag), *logistic(lambda: X)),
        "LBFGS()": (ours(solver=jaxgd.LBFGS()), logistic(lambda: X)[0]),
        "multinomial": (ours(y=classes, loss="multinomial"), *logistic(lambda: X, classes)),
        "Poisson": (ours(y=count, loss="poisson"), *glm(lm.PoissonRegressor, count)),
        "gamma": (ours(y=size, loss="gamma"), *glm(lm.GammaRegressor, size)),
        "Huber": (ours(y=y, loss="huber(1.5)"), lambda: lm.HuberRegressor().fit(X, y)),
        "lasso": (ours(y=y, loss="squared", l1=0.03, l2=0), Estimator(partial(lm.Lasso, 0.03), lambda: X, y)),
        "L1 logistic": (
            ours(l1=0.02, l2=0),
            lambda: lm.LogisticRegression(C=50 / rows, l1_ratio=1, solver="liblinear").fit(X, flag),
        ),
        "lasso path": (lambda: jaxgd.fit_path(X, y), lambda: lm.lasso_path(X, y, eps=1e-2 if l2 else 1e-3)),
        "predict": (lambda: model().predict(X), lambda: peer().predict_proba(X)),
    }
    if width > rows:
        return found
    return found | {
        "probit": (ours(loss="probit"), lambda: sm.Probit(flag, A(), check_rank=False).fit(disp=0)),
        "negative binomial": (
            ours(y=over, loss="negative_binomial"),
            lambda: sm.NegativeBinomial(over, A(), check_rank=False).fit(disp=0),
        ),
        "quantile": (ours(y=y, loss="quantile(0.8)"), lambda: sm.QuantReg(y, A()).fit(0.8)),
        "bounds": (ours(y=y, loss="squared", bounds=(0, None)), lambda: lm.LinearRegression(positive=True).fit(X, y)),
        "fit and summary": (
            lambda: ours()().summary(),
            lambda: sm.Logit(flag, A(), check_rank=False).fit(disp=0).conf_int(),
        ),
        "formula with a factor": (
            lambda: jaxgd.fit_formula("count ~ a + b + level", table, "poisson"),
            lambda: glum.GeneralizedLinearRegressor(
                family="poisson", alpha=0, formula="count ~ a + b + level", drop_first=True
            ).fit(table),
            *[lambda: smf.poisson("count ~ a + b + level", table).fit(disp=0)] * (rows < 1e6),
        ),
        "curve": (
            lambda: jaxgd.fit_curve(decay, curve_x, curve_y, [1.0, 1.0, 0.0]),
            lambda: optimize.curve_fit(lambda x, *p: decay(p, x, np), curve_x, curve_y, [1, 1, 0]),
        ),
        "command": (
            command("-m", "jaxgd", "fit", "--target", "count", "--loss", "poisson", "--categorical", "level"),
            command("-c", script),
        ),
    }


def later(call: Call) -> float:
    """The median of the calls after the first, which alone is timed if it takes over 5 s."""
    times: list[float] = []
    while sum(times) < 5 and len(times) < 30 and (len(times) < 4 or sum(times[1:]) < 0.25):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return float(np.median(times[1:] or times))


def as_accurate(ours: Any, peer: Call) -> Call:
    """The peer at the loosest tolerance that is accurate enough, and no looser than its default."""
    if not isinstance(peer, Estimator):
        return peer
    best, null = ours().value, ours(l1=1e9, solver=None).value
    default = peer.make().tol
    for tol in [default, *(each for each in TOLERANCES if each < default)]:
        tried = peer if tol == default else peer._replace(make=partial(peer.make, tol=tol, max_iter=10_000))
        found = tried()
        params = np.append(found.intercept_, found.coef_.T)
        if ours(init=params, max_steps=0, solver=None).value - best <= PEER_EXCESS * (null - best):
            break
    return tried


def cell(ours: Call, peers: list[Call], same_objective: Call) -> str:
    time.sleep(0.2)  # a peer's BLAS threads spin for a while
    seconds = later(ours)
    ratios = [min(map(later, peers)) / seconds]
    if ratios[0] < 1 and (tightened := [as_accurate(same_objective, peer) for peer in peers]) != peers:
        ratios.append(min(map(later, tightened)) / seconds)
    first, *others = (f"{ratio:.{1 if ratio > 0.3 else 2}f}x" for ratio in ratios)
    return f"{duration(seconds)}, {first}" + "".join(f" ({other})" for other in others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="only the features whose names have one of these")
    parser.add_argument("--shapes", default=SHAPES)
    options, cells = parser.parse_args(), dict[str, dict[str, str]]()
    warnings.simplefilter("ignore")
    for shape in options.shapes.split(","):
        with tempfile.TemporaryDirectory() as folder:
            found = features(*map(int, shape.split("x")), Path(folder))
            for name, (ours, *peers) in found.items():
                if not options.words or any(word in name for word in options.words):
                    same = found["logistic"][0] if name == "Classifier" else ours
                    cells.setdefault(name, {})[shape] = cell(ours, peers, same)
    shapes = options.shapes.split(",")
    print("| feature |", " | ".join(" x ".join(f"{int(n):,}" for n in each.split("x")) for each in shapes), "|")
    print("|---" * (1 + len(shapes)) + "|")
    for name, row in cells.items():
        print(f"| {name} |", " | ".join(row.get(shape, "") for shape in shapes), "|")


if __name__ == "__main__":
    main()
