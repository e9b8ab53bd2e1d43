"""Time everyday scripts by the clock that a user sees: a fresh process, with no cache of compiled code.

    python scripts/benchmark_scripts.py [SCRIPT ...]

Each script imports its libraries, reads a CSV file, fits, and prints the result. jaxgd and its peer take turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

REPEATS = 5
READ = "import pandas as pd; table = pd.read_csv('{rows}.csv')\n"
TERMS = "age + income + distance + members + rate + region + owner"
FORMULA_API = "import statsmodels.formula.api as smf\n"
MATRIX = "X = pd.get_dummies(table.loc[:, 'age':], drop_first=True).to_numpy(float); X /= X.std(0)\n"
DECAY = """
import numpy as np
x = np.linspace(0, 4, 200)
y = 2.5 * np.exp(-1.3 * x) + 0.5 + np.random.default_rng(0).normal(0, 0.1, 200)
"""
ROSENBROCK = "def fun(p): return 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2\n"
BETA = f"""
import jax, jax.scipy.stats, jaxgd
def loss(eta, y, precision):
    mean = jax.nn.sigmoid(eta)
    return -jax.scipy.stats.beta.logpdf(y, mean * precision, (1 - mean) * precision)
print(jaxgd.fit_formula('share ~ {TERMS}', table, loss, extra={{'precision': jaxgd.positive(1.0)}}).summary())
"""


class Script(NamedTuple):
    title: str
    start: str  # which both share
    ours: str
    peer: str
    theirs: str


def by_formula(title: str, rows: int, target: str, loss: str, model: str, options: str = "") -> Script:
    formula = f"'{target} ~ {TERMS}', table"
    ours = f"import jaxgd; print(jaxgd.fit_formula({formula}, {loss}).summary())"
    theirs = f"{FORMULA_API}print(smf.{model}({formula}).fit({options}).summary())"
    return Script(f"{title} with its summary, {rows:,} rows", READ.format(rows=rows), ours, "statsmodels", theirs)


SCRIPTS = {
    "squared": by_formula("least squares", 28_000, "spending", "'squared'", "ols"),
    "logistic": by_formula("logistic regression", 28_000, "bought", "'logistic'", "logit"),
    "counts": by_formula(
        "negative binomial", 28_000, "visits", "'negative_binomial'", "negativebinomial", "maxiter=200"
    ),
    "median": by_formula("median regression", 28_000, "spending", "jaxgd.losses.quantile(0.5)", "quantreg"),
    "quantile": by_formula("the 0.7 quantile", 54_000, "spending", "jaxgd.losses.quantile(0.7)", "quantreg", "0.7"),
    "lasso": Script(
        "cross-validated lasso, 54,000 rows",
        READ.format(rows=54_000) + MATRIX,
        "import jaxgd; print(jaxgd.fit_path(X, table.spending, cv=5).best.coef)",
        "scikit-learn",
        "from sklearn.linear_model import LassoCV; print(LassoCV(cv=5).fit(X, table.spending).coef_)",
    ),
    "curve": Script(
        "a curve of 3 parameters, with errors",
        DECAY,
        "import jax.numpy as jnp, jaxgd\n"
        "print(jaxgd.fit_curve(lambda p, x: p[0] * jnp.exp(-p[1] * x) + p[2], x, y, [1, 1, 0]).summary())",
        "SciPy",
        "from scipy.optimize import curve_fit\n"
        "print(curve_fit(lambda x, a, b, c: a * np.exp(-b * x) + c, x, y, [1, 1, 0]))",
    ),
    "minimize": Script(
        "Rosenbrock's function of 2 variables",
        ROSENBROCK,
        "import jaxgd; print(jaxgd.minimize(fun, [-1.2, 1]).params)",
        "SciPy",
        "from scipy.optimize import minimize; print(minimize(fun, [-1.2, 1]).x)",
    ),
    "beta": Script(
        "beta regression by `beta.logpdf` with its summary, 1,500 rows",
        READ.format(rows=1500),
        BETA,
        "statsmodels",
        "from statsmodels.othermod.betareg import BetaModel\n"
        f"print(BetaModel.from_formula('share ~ {TERMS}', table).fit().summary())",
    ),
}


def households(rows: int) -> pd.DataFrame:
    """Return a table with four targets, five numbers on different scales, and two factors."""
    random = np.random.default_rng(0)
    columns = {
        "age": random.integers(18, 90, rows),
        "income": random.lognormal(3.5, 0.5, rows).round(1),
        "distance": random.exponential(8, rows).round(2),
        "members": 1 + random.poisson(1.4, rows),
        "rate": random.beta(2, 5, rows).round(4),
    }
    region = random.integers(6, size=rows)
    owner = random.random(rows) < 0.6
    eta = np.column_stack(list(columns.values())) @ [0.01, 0.012, -0.03, 0.1, -0.8] + 0.1 * region + 0.3 * owner - 1
    mean = 1 / (1 + np.exp(-eta))
    targets = {
        "spending": (100 + 40 * eta + (10 + columns["income"] / 4) * random.standard_t(5, rows)).round(2),
        "bought": 1 * (random.random(rows) < mean),
        "visits": random.negative_binomial(2, 2 / (2 + np.exp(eta))),
        "share": random.beta(20 * mean, 20 * (1 - mean)).clip(1e-6, 1 - 1e-6),
    }
    factors = {"region": np.array(list("ABCDEF"))[region], "owner": np.where(owner, "owns", "rents")}
    return pd.DataFrame(targets | columns | factors)


def seconds(code: str, folder: str) -> float:
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def main() -> None:
    print("| script | jaxgd | peer | its time |\n" + "|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (1500, 28_000, 54_000):
            households(rows).to_csv(Path(folder, f"{rows}.csv"), index=False)
        for script in map(SCRIPTS.__getitem__, sys.argv[1:] or SCRIPTS):
            codes = (script.start + script.ours, script.start + script.theirs)
            runs = [[seconds(code, folder) for code in codes] for _ in range(REPEATS)]
            ours, theirs = map(statistics.median, zip(*runs, strict=True))
            print(f"| {script.title} | {ours:.2f} s | {script.peer} | {theirs:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
