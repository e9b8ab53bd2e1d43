"""Each kind of workload as jaxgd's call, its peers' calls, and a measure of an answer's error."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jaxgd
from bench import constrained, linear_peers, nonlinear, ode, paths, tables
from bench.linear import Linear
from bench.timing import Contender, Workload


def linear(**options: Any) -> Workload:
    work = Linear(**options)
    return Workload(linear_peers.ours(work), linear_peers.peers(work), work.excess)


def descent() -> Workload:
    """The error here is the distance from the NumPy loop's last iterate."""
    X, y, _ = jaxgd.datasets.boston()
    X = (X - X.mean(0)) / X.std(0, ddof=1)

    def loop(_: None) -> np.ndarray:
        theta = np.ones(13)
        for _step in range(10_000):
            theta -= 0.05 * (X.T @ (X @ theta - y)) / len(y)
        return theta

    def ours(_: None) -> np.ndarray:
        solver = jaxgd.GradientDescent(0.05)
        return jaxgd.fit(X, y, intercept=False, init=np.ones(13), solver=solver, max_steps=10_000, tol=0).coef

    expected = loop(None)
    peers = [Contender("NumPy loop", loop, [None])]
    return Workload(Contender("jaxgd", ours, [None]), peers, lambda theta: float(np.abs(theta - expected).max()))


KINDS: dict[str, Callable[..., Workload]] = {
    "linear": linear,
    "descent": descent,
    "claims": tables.claims,
    "sparse": tables.sparse_logistic,
    "bootstrap": tables.bootstrap,
    "path": paths.lasso_path,
    "logistic_path": paths.logistic_path,
    "mcp_path": paths.mcp_path,
    "constrained_squares": constrained.least_squares,
    "constrained_logistic": constrained.logistic,
    "ode": ode.lotka_volterra,
    "starts": nonlinear.starts,
    "curve": nonlinear.curve,
    "many_curves": nonlinear.many_curves,
    "rosenbrock": nonlinear.rosenbrock,
}
