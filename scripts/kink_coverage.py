"""How often the default 95% intervals for a loss with a kink hold the true coefficients, in simulated data."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import stats

import jaxgd

NOISES = {"normal": stats.norm(), "t(2)": stats.t(2), "skewed": stats.lognorm(0.8)}
COEF = np.array([1.0, -1.0, 0.5, 2.0])


def sample(random: np.random.Generator, rows: int, noise: str, tau: float, unequal: bool) -> tuple:
    """Return X and y, whose quantile tau is X @ COEF. The last column is set in a tenth of the rows."""
    X = np.c_[random.standard_normal((rows, 2)), random.random(rows), random.random(rows) < 0.1]
    scale = np.exp(X[:, 0] / 2 + X[:, 3]) if unequal else 1
    errors = NOISES[noise].rvs(rows, random_state=random) - NOISES[noise].ppf(tau)
    return X, X @ COEF + scale * errors


def coverage(make: Callable[[], tuple], tau: float, trials: int) -> tuple[np.ndarray, float]:
    """Return each parameter's coverage in the trials that use the formula, and the share that do."""
    truth = np.r_[0, COEF]
    covered = []
    for _ in range(trials):
        summary = jaxgd.fit(*make(), jaxgd.losses.quantile(tau)).summary(replicates=20)
        if summary.cov != "bootstrap":
            covered.append((summary.lower <= truth) & (truth <= summary.upper))
    return np.mean(covered or [np.nan * truth], axis=0), len(covered) / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("rows", type=int, nargs="*", default=[2000, 20_000])
    given = parser.parse_args()
    random = np.random.default_rng(0)
    print("| rows | quantile | noise | by formula | mean coverage | lowest | highest |\n" + "|---" * 7 + "|")
    for rows in given.rows:
        for tau, noise, unequal in [
            (0.5, "normal", False),
            (0.5, "t(2)", True),
            (0.25, "skewed", True),
            (0.9, "normal", True),
        ]:
            found, share = coverage(partial(sample, random, rows, noise, tau, unequal), tau, given.trials)
            cells = [f"{rows:,}", str(tau), noise + ", unequal" * unequal, f"{share:.0%}"]
            cells += [f"{each:.1%}" for each in (found.mean(), found.min(), found.max())]
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
