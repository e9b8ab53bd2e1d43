"""One contract for every solver, and the driver that runs them."""

import _thread
import io
import signal
import sys
import threading

import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import LBFGS, GradientDescent, Newton
from jaxgd._core import progress

SOLVERS = {
    "newton": Newton(),
    "lbfgs": LBFGS(),
    "fixed rate": GradientDescent(0.3, momentum=0.5),
    "automatic rate": GradientDescent(momentum=0.5),
    "adam": optax.adam(0.05),
    "optax lbfgs": optax.lbfgs(),
}
X, Y = oracle.problem("logistic")


def bowl(p, centre):
    return jnp.sum(jnp.cosh(p["w"] - centre)) + (p["b"] - p["w"][0]) ** 2 / 2


@pytest.mark.parametrize("name", SOLVERS)
def test_minimize_a_pytree(name):
    centre, start = np.array([1.0, -0.5]), {"w": [0, 0], "b": 2}
    result = jaxgd.minimize(bowl, start, args=(centre,), solver=SOLVERS[name])
    assert result.converged
    assert_allclose([*result.params["w"], result.params["b"]], [1, -0.5, 1], atol=1e-6)
    assert result.params["w"].dtype == np.float64 and isinstance(result.params["w"], np.ndarray)
    assert result.history.params["w"].shape == (result.steps + 1, 2)
    assert result.history.value[-1] == result.value == pytest.approx(2)

    short = jaxgd.minimize(bowl, start, args=(centre,), solver=SOLVERS[name], max_steps=2)
    assert (short.steps, short.converged, short.status) == (2, False, jaxgd.Status.MAX_STEPS)
    exact = jaxgd.minimize(bowl, start, args=(centre,), solver=SOLVERS[name], max_steps=3000, tol=0)
    assert exact.steps == 3000


@pytest.mark.parametrize("name", SOLVERS)
def test_fit_with_a_penalty(name):
    model = jaxgd.fit(X, Y, "logistic", l1=0.04, solver=SOLVERS[name])
    assert model.converged
    assert oracle.violation("logistic", model, X, Y, l1=0.04) < 1e-5
    assert model.coef[3] == 0


@pytest.mark.parametrize("solver", [GradientDescent(), LBFGS()])
def test_solvers_with_no_rate_need_no_scaling(solver):
    X, y, _ = jaxgd.datasets.boston()
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(y)), X]), y)[1][0] / len(y) / 2
    assert jaxgd.fit(X, y, solver=solver).value - expected < 1e-10 * (y.var() / 2 - expected)


def test_momentum_is_the_heavy_ball():
    A, theta, velocity = np.column_stack([np.ones(len(Y)), X]), np.zeros(5), 0
    for _ in range(30):
        velocity = 0.9 * velocity + oracle.slope("logistic", A @ theta, Y) @ A / len(Y)
        theta -= 0.2 * velocity
    for solver in (GradientDescent(0.2, momentum=0.9), optax.sgd(0.2, momentum=0.9)):
        assert_allclose(jaxgd.fit(X, Y, "logistic", solver=solver, max_steps=30).params, theta, atol=1e-12)


def test_mini_batches_are_seeded_and_get_close():
    def run(seed, rate=0.05):
        return jaxgd.fit(X, Y, "logistic", solver=GradientDescent(rate, batch_size=16, seed=seed), max_steps=3000)

    best = jaxgd.fit(X, Y, "logistic").value
    assert (run(1).coef == run(1).coef).all()
    assert (run(1).coef != run(2).coef).all()
    assert 0 < run(1).value - best < 1e-3
    assert 0 < run(1, rate=None).value - best < 0.05


def test_an_epoch_visits_every_row_once():
    y = np.arange(240.0) ** 2
    model = jaxgd.fit(0 * X, y, intercept=False, solver=GradientDescent(1.0, batch_size=16), max_steps=31, tol=0, l2=1)
    assert_allclose(model.history.value[:30].reshape(2, 15).mean(1), np.mean(y**2) / 2)


def test_first_order_solvers_report_separation_too():
    with pytest.raises(jaxgd.NoOptimumError):
        jaxgd.fit(X, X[:, 0] > 0, "logistic", solver=GradientDescent(0.3))


def test_ctrl_c_stops_a_run_that_would_take_hours(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def endless(max_steps):
        jaxgd.fit(X, Y, "logistic", solver=GradientDescent(0.3), max_steps=max_steps, tol=0)

    endless(1)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        endless(2_000_000_000)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "wanted", "patience", "shown"),
    [
        (Terminal, None, 0, True),
        (Terminal, None, 1e9, False),
        (Terminal, False, 0, False),
        (io.StringIO, None, 0, False),
        (io.StringIO, True, 1e9, True),
    ],
)
def test_progress_bar(monkeypatch, stream, wanted, patience, shown):
    monkeypatch.setattr(sys, "stderr", output := stream())
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setenv("TERM", "xterm")
    jaxgd.fit(X, Y, "logistic", solver=GradientDescent(0.3), max_steps=5000, tol=0, progress=wanted)
    assert ("5000/5000" in output.getvalue()) == shown


@pytest.mark.parametrize("options", [{"learning_rate": -1}, {"momentum": 1}, {"batch_size": 0}])
def test_bad_settings_are_named(options):
    with pytest.raises(jaxgd.InputError, match=next(iter(options))):
        GradientDescent(**options)
