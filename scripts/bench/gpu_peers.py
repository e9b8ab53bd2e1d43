"""Logistic and multinomial regression by general minimisers on the same device, in the data's own precision.

An answer is the intercepts and the coefficients, as one array of shape (1 + columns,) or (1 + columns, classes).
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from bench.nonlinear import optax_lbfgs
from bench.timing import TOLERANCES, Contender

MOST_STEPS = 100  # about ten are enough; this only ends a run whose tolerance is below its rounding


def objective(params: Any, data: tuple) -> Any:
    X, y = data
    eta = jnp.matmul(X, params[1:], precision="highest") + params[0]
    if params.ndim == 1:
        return jnp.mean(jnp.logaddexp(0, eta) - y * eta)
    return jnp.mean(jax.nn.logsumexp(eta, 1) - jnp.take_along_axis(eta, y[:, None], 1)[:, 0])


def _compiled(name: str, solve: Callable, start: np.ndarray, data: tuple) -> Contender:
    """The whole solve is one program, and the tolerance an argument of it."""
    program = jax.jit(solve)

    def run(tol: float) -> np.ndarray:
        with jax.enable_x64(start.dtype == np.float64):
            return np.asarray(program(start.dtype.type(tol), start, data), float)

    return Contender(name, run, _ladder(start))


def _ladder(start: np.ndarray) -> list[float]:
    return [tol for tol in TOLERANCES if tol > np.finfo(start.dtype).eps]


def optimistix(start: np.ndarray, data: tuple) -> Iterator[Contender]:
    import optimistix as optx

    def solve(tol: Any, start: Any, data: tuple) -> Any:
        return optx.minimise(objective, optx.LBFGS(tol, tol), start, data, max_steps=MOST_STEPS, throw=False).value

    yield _compiled("optimistix LBFGS", solve, start, data)


def optax(start: np.ndarray, data: tuple) -> Iterator[Contender]:
    import optax  # noqa: F401

    def solve(tol: Any, start: Any, data: tuple) -> Any:
        return optax_lbfgs(lambda params: objective(params, data), tol, start, MOST_STEPS)

    yield _compiled("optax.lbfgs", solve, start, data)


def torch(start: np.ndarray, data: tuple) -> Iterator[Contender]:
    import torch
    from torch.nn import functional

    X, y = map(torch.from_dlpack, data)
    loss = functional.binary_cross_entropy_with_logits if start.ndim == 1 else functional.cross_entropy

    def run(tol: float) -> np.ndarray:
        params = torch.zeros(start.shape, dtype=X.dtype, device=X.device, requires_grad=True)
        options = {"tolerance_grad": tol, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        solver = torch.optim.LBFGS([params], max_iter=MOST_STEPS, **options)

        def closure() -> Any:
            solver.zero_grad()
            value = loss(X @ params[1:] + params[0], y)
            value.backward()
            return value

        solver.step(closure)
        return params.detach().cpu().numpy().astype(float)

    yield Contender("PyTorch LBFGS", run, _ladder(start))


def scikit_learn(start: np.ndarray, data: tuple) -> Iterator[Contender]:
    from sklearn.linear_model import LogisticRegression

    X, y = map(np.asarray, data)

    def run(tol: float) -> np.ndarray:
        model = LogisticRegression(C=np.inf, tol=tol).fit(X, y)
        return np.vstack([model.intercept_, model.coef_.T]).reshape(start.shape).astype(float)

    yield Contender("scikit-learn, on the host", run, _ladder(start))


def excess_of(start: np.ndarray, data: tuple) -> Callable[[np.ndarray], float]:
    """The share of the achievable improvement that an answer leaves, in float64, by SciPy's optimum."""
    value_and_gradient = jax.jit(jax.value_and_grad(lambda flat, data: objective(flat.reshape(start.shape), data)))

    def least(data: tuple, free: np.ndarray) -> float:
        def of(flat: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = value_and_gradient(flat, data)
            return float(value), np.asarray(gradient) * free

        options = {"ftol": 0, "gtol": 1e-9}
        return optimize.minimize(of, np.zeros(start.size), method="L-BFGS-B", jac=True, options=options).fun

    @cache
    def ends() -> tuple[float, float]:
        return least(data, np.ones(start.size)), least(data, np.arange(start.size) < start[0].size)

    def excess(params: np.ndarray) -> float:
        best, null = ends()
        return (float(value_and_gradient(params.ravel(), data)[0]) - best) / (null - best)

    return excess
