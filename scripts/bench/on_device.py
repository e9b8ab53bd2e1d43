"""Logistic regression on data that is already on the device, beside general minimisers on the same one.

Unit columns suit the peers. The data is made on the device, which must have room for it twice.
"""

import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

import jaxgd
from bench.nonlinear import optax_lbfgs
from bench.timing import Contender, Workload, installed


def _objective(params: Any, data: tuple) -> Any:
    eta = data[0] @ params[1:] + params[0]
    return jnp.mean(jnp.logaddexp(0, eta) - data[1] * eta)


def on_device(shape: tuple[int, int]) -> Workload:
    jax.config.update("jax_enable_x64", True)
    keys = jax.random.split(jax.random.key(0), 3)
    pieces = jax.random.split(keys[0], 100)
    X = jax.lax.map(lambda key: jax.random.normal(key, (shape[0] // 100, shape[1])), pieces).reshape(-1, shape[1])
    y = 1.0 * (
        jax.random.logistic(keys[1], (len(X),)) < X @ jax.random.normal(keys[2], shape[1:]) * 1.5 / shape[1] ** 0.5
    )
    start, value_and_grad = np.zeros(shape[1] + 1), jax.jit(jax.value_and_grad(_objective))

    def compiled(name: str, solve: Callable[..., Any]) -> Contender:
        program = cache(lambda tol: jax.jit(lambda data: solve(tol, data)))
        return Contender(name, lambda tol: np.asarray(program(tol)((X, y))))

    def optimistix() -> Iterator[Contender]:
        import optimistix as optx

        yield compiled(
            "optimistix LBFGS",
            lambda tol, data: (
                optx.minimise(_objective, optx.LBFGS(tol, tol), jnp.asarray(start), data, throw=False).value
            ),
        )

    def optax() -> Iterator[Contender]:
        import optax  # noqa: F401

        yield compiled(
            "optax.lbfgs", lambda tol, data: optax_lbfgs(lambda x: _objective(x, data), tol, jnp.asarray(start))
        )

    def torch() -> Iterator[Contender]:
        import torch

        A, b = torch.from_dlpack(X), torch.from_dlpack(y)

        def run(tol: float) -> np.ndarray:
            params = torch.zeros(len(start), dtype=A.dtype, device=A.device, requires_grad=True)
            solver = torch.optim.LBFGS(
                [params], max_iter=500, tolerance_grad=tol, tolerance_change=0, line_search_fn="strong_wolfe"
            )

            def closure() -> Any:
                solver.zero_grad()
                value = torch.nn.functional.binary_cross_entropy_with_logits(A @ params[1:] + params[0], b)
                value.backward()
                return value

            solver.step(closure)
            return params.detach().cpu().numpy()

        yield Contender("PyTorch LBFGS", run)

    def scikit_learn() -> Iterator[Contender]:
        from sklearn.linear_model import LogisticRegression

        A, b = np.asarray(X), np.asarray(y)

        def run(tol: float) -> np.ndarray:
            model = LogisticRegression(C=np.inf, tol=tol).fit(A, b)
            return np.r_[model.intercept_, model.coef_[0]]

        yield Contender("scikit-learn lbfgs, on the host", run)

    @cache
    def extremes() -> tuple[float, float]:
        options = {"ftol": 0, "gtol": 1e-10}
        best = optimize.minimize(value_and_grad, start, ((X, y),), "L-BFGS-B", jac=True, options=options).fun
        return float(best), float(special.entr([y.mean(), 1 - y.mean()]).sum())

    def excess(params: np.ndarray) -> float:
        best, null = extremes()
        return float((value_and_grad(params, (X, y))[0] - best) / (null - best))

    def pass_over_read() -> dict[str, float]:
        """A gradient pass is the time that one more step of descent adds."""

        def seconds(call: Callable[[], Any]) -> float:
            call()
            began = time.perf_counter()
            call()
            return time.perf_counter() - began

        short, long = (
            seconds(
                lambda steps=steps: jaxgd.fit(
                    X, y, "logistic", solver=jaxgd.GradientDescent(0.1), max_steps=steps, tol=0
                )
            )
            for steps in (5, 25)
        )
        return {"gradient pass": (long - short) / 20, "one read of X": seconds(lambda: (X @ X[0]).block_until_ready())}

    ours = Contender("jaxgd", lambda _: jaxgd.fit(X, y, "logistic").params, [None])
    return Workload(ours, installed([optimistix, optax, torch, scikit_learn]), excess, pass_over_read)
