"""The four rates of the Lotka-Volterra equations, from noisy counts of both species."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import integrate, optimize

import jaxgd
from bench.nonlinear import compiled, curve_excess, levenberg_marquardt
from bench.timing import Contender, Workload, installed

ODE_TOLERANCE = 1e-8  # of every contender's solver
POPULATIONS = (10.0, 5.0)
END = 15.0


def predation(_: Any, u: Any, rates: Any, xp: Any = jnp) -> Any:
    return xp.array([rates[0] * u[0] - rates[1] * u[0] * u[1], rates[3] * u[0] * u[1] - rates[2] * u[1]])


def by_scipy(rates: np.ndarray, times: np.ndarray, tol: float) -> np.ndarray:
    return integrate.solve_ivp(
        predation, (0, END), POPULATIONS, "DOP853", times, args=(rates, np), rtol=tol, atol=tol
    ).y.T.ravel()


def by_diffrax(rates: Any, times: Any, **options: Any) -> Any:
    import diffrax

    options |= {
        "saveat": diffrax.SaveAt(ts=times),
        "stepsize_controller": diffrax.PIDController(ODE_TOLERANCE, ODE_TOLERANCE),
    }
    term = diffrax.ODETerm(predation)
    return diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0.0, END, None, jnp.array(POPULATIONS), rates, **options
    ).ys.ravel()


def lotka_volterra(points: int) -> Workload:
    """jaxgd has diffrax on its defaults, which is reverse mode. optimistix needs its forward mode, and has that."""
    times = np.linspace(0, END, points)
    truth = np.array([1.1, 0.4, 0.4, 0.1])
    guess = truth * [1.1, 0.9, 1.1, 0.9]
    y = by_scipy(truth, times, 1e-13) + np.random.default_rng(0).normal(0, 0.3, 2 * points)

    def scipy() -> Iterator[Contender]:
        def run(tol: float) -> np.ndarray:
            options = {"method": "lm", "ftol": tol, "xtol": tol, "gtol": tol}
            return optimize.least_squares(lambda rates: by_scipy(rates, times, ODE_TOLERANCE) - y, guess, **options).x

        yield Contender("SciPy least_squares on solve_ivp", run)

    def optimistix() -> Iterator[Contender]:
        import diffrax
        import optimistix  # noqa: F401

        def model(rates: Any, times: Any, _: Any) -> Any:
            return by_diffrax(rates, times, adjoint=diffrax.ForwardMode())

        yield compiled("optimistix on diffrax", lambda *args: levenberg_marquardt(model, *args), times, y, guess)

    ours = Contender("jaxgd", lambda _: jaxgd.fit_curve(by_diffrax, times, y, guess).params, [None])
    excess = curve_excess(lambda rates, times, _: by_scipy(rates, times, 1e-13), times, y, truth)
    return Workload(ours, installed([optimistix, scipy]), excess)
