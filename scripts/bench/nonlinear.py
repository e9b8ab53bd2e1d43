"""Curve-fitting and minimisation workloads. JAX peers are compiled once per tolerance, outside the timing."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxgd
from bench.timing import Contender, Workload, installed


def compiled(name: str, solve: Callable[..., Any], *args: np.ndarray) -> Contender:
    program = cache(lambda tol: jax.jit(lambda *args: solve(tol, *args)))

    def run(tol: float) -> np.ndarray:
        with jax.enable_x64(True):
            return np.asarray(program(tol)(*args))

    return Contender(name, run)


def levenberg_marquardt(model: Callable[..., Any], tol: float, x: Any, y: Any, start: Any) -> Any:
    import optimistix as optx

    solver = optx.LevenbergMarquardt(tol, tol)
    return optx.least_squares(lambda p, _: model(p, x, jnp) - y, solver, start, throw=False).value


def optax_lbfgs(fun: Callable[[Any], Any], tol: float, start: Any, most_steps: int = 5000) -> Any:
    import optax

    solver = optax.lbfgs()

    def step(carry: tuple) -> tuple:
        x, state = carry
        value, grad = optax.value_and_grad_from_state(fun)(x, state=state)
        updates, state = solver.update(grad, state, x, value=value, grad=grad, value_fn=fun)
        return x + updates, state

    def going(carry: tuple) -> Any:
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < most_steps) & (jnp.linalg.norm(grad) > tol))

    return jax.lax.while_loop(going, step, (start, solver.init(start)))[0]


def curve_excess(model: Callable[..., Any], x: np.ndarray, y: np.ndarray, truth: np.ndarray) -> Callable[[Any], float]:
    """Of an answer, or of the best among several."""
    best = 2 * optimize.least_squares(lambda p: model(p, x, np) - y, truth, method="lm", ftol=1e-15, xtol=1e-15).cost

    def excess(answers: Any) -> float:
        least = np.nanmin([np.sum((model(p, x, np) - y) ** 2) for p in np.atleast_2d(answers)])
        return float((least - best) / (len(y) * y.var() - best))

    return excess


def starts(count: int, points: int) -> Workload:
    def model(p: Any, x: Any, xp: Any) -> Any:
        return p[0] * xp.exp(-p[1] * x) * xp.sin(p[2] * x + p[3]) + p[4]

    random, truth, x = np.random.default_rng(0), np.array([2, 0.3, 4, 0.7, 0.5]), np.linspace(0, 10, points)
    y = model(truth, x, np) + 0.1 * random.standard_normal(points)
    guesses = random.uniform([0.5, 0, 0.5, -np.pi, -1], [4, 1, 10, np.pi, 1], (count, 5))

    def scipy() -> Iterator[Contender]:
        def run(tol: float) -> list:
            options = {"method": "lm", "ftol": tol, "xtol": tol, "gtol": tol}
            return [optimize.least_squares(lambda p: model(p, x, np) - y, guess, **options).x for guess in guesses]

        yield Contender("SciPy least_squares in a loop", run)

    def optimistix() -> Iterator[Contender]:
        def solve(tol: float, x: Any, y: Any, guesses: Any) -> Any:
            return jax.vmap(lambda guess: levenberg_marquardt(model, tol, x, y, guess))(guesses)

        yield compiled("optimistix under vmap", solve, x, y, guesses)

    def ours(_: None) -> np.ndarray:
        return jaxgd.fit_curve(lambda p, x: model(p, x, jnp), x, y, guesses[0], starts=guesses).params

    return Workload(Contender("jaxgd", ours, [None]), installed([scipy, optimistix]), curve_excess(model, x, y, truth))


def curve(points: int) -> Workload:
    def model(p: Any, x: Any, xp: Any) -> Any:
        peaks = p[2] * xp.exp(-(((x - p[3]) / p[4]) ** 2)) + p[5] * xp.exp(-(((x - p[6]) / p[7]) ** 2))
        return p[0] * xp.exp(-p[1] * x) + peaks

    truth, guess = (np.array([99, 0.0105, 100, 67, 23, 72, 179, 18]), np.array([80, 0.008, 85, 62, 20, 60, 172, 22]))
    x = np.linspace(0, 250, points)
    y = model(truth, x, np) + 2.5 * np.random.default_rng(0).standard_normal(points)

    def scipy() -> Iterator[Contender]:
        def run(tol: float) -> np.ndarray:
            return optimize.curve_fit(lambda x, *p: model(p, x, np), x, y, guess, ftol=tol, xtol=tol)[0]

        yield Contender("SciPy curve_fit", run)

    def optimistix() -> Iterator[Contender]:
        yield compiled("optimistix", lambda *args: levenberg_marquardt(model, *args), x, y, guess)

    ours = Contender("jaxgd", lambda _: jaxgd.fit_curve(lambda p, x: model(p, x, jnp), x, y, guess).params, [None])
    return Workload(ours, installed([scipy, optimistix]), curve_excess(model, x, y, truth))


def rosenbrock(variables: int) -> Workload:
    def fun(x: Any) -> Any:
        return (100 * (x[1::2] - x[::2] ** 2) ** 2 + (1 - x[::2]) ** 2).sum()

    start, value_and_grad = np.tile([-1.2, 1], variables // 2), jax.jit(jax.value_and_grad(fun))

    def scipy() -> Iterator[Contender]:
        def run(tol: float) -> np.ndarray:
            with jax.enable_x64(True):
                return optimize.minimize(value_and_grad, start, jac=True, method="L-BFGS-B", tol=tol).x

        yield Contender("SciPy L-BFGS-B with a JAX gradient", run)

    def optimistix() -> Iterator[Contender]:
        import optimistix as optx

        def solve(tol: float, start: Any) -> Any:
            return optx.minimise(lambda x, _: fun(x), optx.LBFGS(tol, tol), start, max_steps=5000, throw=False).value

        yield compiled("optimistix LBFGS", solve, start)

    def optax() -> Iterator[Contender]:
        import optax  # noqa: F401

        yield compiled("optax.lbfgs", lambda tol, start: optax_lbfgs(fun, tol, start), start)

    ours = Contender("jaxgd", lambda _: jaxgd.minimize(fun, start).params, [None])
    return Workload(ours, installed([scipy, optimistix, optax]), lambda x: float(fun(x) / fun(start)))


def peak(params: Any, x: Any, xp: Any = jnp) -> Any:
    height, centre, width, floor = params
    return height * xp.exp(-0.5 * ((x - centre) / width) ** 2) + floor


def peaks(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points, a noisy peak for each curve, and a rough start for each."""
    random = np.random.default_rng(0)
    x = np.linspace(-5, 5, 100)
    truth = random.uniform([2, -2, 0.4, 0], [10, 2, 1.5, 2], (count, 4))
    y = peak(truth.T[..., None], x, np) + random.normal(0, 0.3, (count, len(x)))
    floor = np.partition(y, 20, axis=1)[:, 20]
    return x, y, np.column_stack([y.max(1) - floor, x[y.argmax(1)], np.ones(count), floor])


def many_curves(count: int) -> Workload:
    """The excess is the worst among one curve in a hundred."""
    x, y, init = peaks(count)
    checks = [curve_excess(peak, x, *curve) for curve in zip(y[::100], init[::100], strict=True)]

    def scipy() -> Iterator[Contender]:
        def one(row: np.ndarray, start: np.ndarray, tol: float) -> np.ndarray:
            return optimize.leastsq(lambda params: peak(params, x, np) - row, start, ftol=tol, xtol=tol)[0]

        yield Contender("SciPy leastsq in a loop", lambda tol: np.array([*map(one, y, init, [tol] * count)]))

    def optimistix() -> Iterator[Contender]:
        import lineax
        import optimistix as optx

        def one(tol: Any, row: Any, start: Any) -> Any:
            solver = optx.LevenbergMarquardt(tol, tol, linear_solver=lineax.Normal(lineax.Cholesky()))
            return optx.least_squares(lambda params, _: peak(params, x) - row, solver, start, throw=False).value

        program = jax.jit(lambda tol, rows: jax.lax.map(lambda pair: one(tol, *pair), rows, batch_size=250))

        def run(tol: float) -> np.ndarray:
            with jax.enable_x64(True):
                return np.asarray(program(tol, (y, init)))

        yield Contender("optimistix LM, 250 at a time", run)

    return Workload(
        Contender("jaxgd", lambda _: jaxgd.fit_curves(peak, x, y, init).params, [None]),
        installed([optimistix, scipy]),
        lambda found: max(check(params) for check, params in zip(checks, found[::100], strict=True)),
    )
