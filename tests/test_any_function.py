"""Functions that JAX differentiates only once, in one mode, with noise, or in float32."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special

import jaxgd
from jaxgd._core.fingerprint import fingerprint


@jax.custom_vjp
def reverse_exp(x):
    return jnp.exp(x)


reverse_exp.defvjp(lambda x: (reverse_exp(x), reverse_exp(x)), lambda value, slope: (value * slope,))


def forward_exp(x):
    return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * jnp.exp(x / 2)), (0, jnp.ones_like(x)))[1]


def by_numpy(x):
    """It has no rule for `vmap`."""
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


callback_exp = jax.custom_jvp(by_numpy)
callback_exp.defjvp(lambda at, move: (by_numpy(at[0]), by_numpy(at[0]) * move[0]))
EXPS = pytest.mark.parametrize("exp", [reverse_exp, forward_exp, callback_exp], ids=["reverse", "forward", "callback"])


@pytest.fixture
def x64():
    """A callback may run on another thread, which `jax.enable_x64` does not reach."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@EXPS
@pytest.mark.parametrize("points", [30, 700])
def test_a_curve_and_its_errors(exp, points, x64):
    x = np.linspace(0, 4, points)
    y = 3 * np.exp(-0.7 * x) + np.random.default_rng(0).normal(0, 0.05, points)
    expected, covariance = optimize.curve_fit(lambda x, a, r: a * np.exp(-r * x), x, y, [1, 1], ftol=1e-14, xtol=1e-14)
    curve = jaxgd.fit_curve(lambda p, x: p[0] * exp(-p[1] * x), x, y, [1.0, 1.0])
    assert_allclose(curve.params, expected, 1e-7)
    assert_allclose(curve.summary().covariance, covariance, 1e-5)
    assert_allclose(curve.predict([1.0]), expected[0] * np.exp(-expected[1]), 1e-7)


@EXPS
def test_a_loss_and_a_likelihood(exp, x64):
    random = np.random.default_rng(0)
    X = random.standard_normal((200, 2))
    y = random.poisson(np.exp(X @ [0.5, -0.2])).astype(float)
    expected = jaxgd.fit(X, y, "poisson").summary()
    model = jaxgd.fit(X, y, lambda eta, y: exp(eta) - y * eta)
    run = jaxgd.minimize(lambda p: jnp.sum(exp(p[0] + X @ p[1:]) - y * (p[0] + X @ p[1:])), np.zeros(3))
    for found in (model.summary("classical"), run.summary()):
        assert_allclose(found.estimate, expected.estimate, atol=1e-7)
        assert_allclose(found.stderr, expected.stderr, 1e-5)


def test_many_parameters_with_no_second_derivative():
    target = np.linspace(1, 2, 300)
    run = jaxgd.minimize(lambda p: jnp.sum(reverse_exp(p) - target * p), np.zeros(300))
    assert_allclose(run.params, np.log(target), atol=1e-6)


@pytest.mark.parametrize(("place", "width"), [(1e6, 1), (5e9, 1e3), (0, 1e-9)])
def test_errors_of_a_peak_that_is_narrow_beside_its_place(place, width):
    sample = place + width * np.random.default_rng(0).standard_cauchy(200)

    def cauchy(p):
        return jnp.sum(jnp.log(p[1]) + jnp.log1p(((sample - p[0]) / p[1]) ** 2))

    once = jax.custom_vjp(cauchy)
    once.defvjp(lambda p: (cauchy(p), p), lambda p, slope: jax.vjp(cauchy, p)[1](slope))
    expected, found = (jaxgd.minimize(fun, [place, 1.2 * width]).summary() for fun in (cauchy, once))
    assert_allclose(found.stderr, expected.stderr, 1e-4)


def test_a_stiff_equation_by_an_implicit_solver():
    def fading(rate, t):
        term, steps = diffrax.ODETerm(lambda _, u, rate: -rate * u), diffrax.PIDController(1e-7, 1e-9)
        saved = diffrax.SaveAt(ts=t)
        return diffrax.diffeqsolve(
            term, diffrax.Kvaerno3(), 0.0, 2.0, None, 1.0, rate, saveat=saved, stepsize_controller=steps
        ).ys

    t = np.linspace(0, 2, 10)
    assert jaxgd.fit_curve(fading, t, np.exp(-0.7 * t), 1.0).params == pytest.approx(0.7, 1e-4)


def test_a_special_function_whose_derivative_has_none():
    run = jaxgd.minimize(lambda a: (jax.scipy.special.gammainc(a, 2.0) - 0.3) ** 2, 1.5)
    assert special.gammainc(run.params, 2.0) == pytest.approx(0.3, 1e-7)


def test_a_function_with_no_derivative_is_named(x64):
    with pytest.raises(jaxgd.InputError, match="cannot differentiate"):
        jaxgd.minimize(lambda p: by_numpy(p) - p, 1.0)


def test_under_jit_it_solves_and_under_grad_it_says_why_not():
    def solution(target):
        return jaxgd.minimize(lambda p: reverse_exp(p) - target * p, 0.0).params

    assert_allclose(jax.jit(jax.vmap(solution))(jnp.array([2.0, 3.0])), np.log([2, 3]), 1e-5)
    with pytest.raises(jaxgd.InputError, match="only once"):
        jax.grad(solution)(2.0)


TIMES = np.linspace(0, 15, 30)
RATES = np.array([1.1, 0.4, 0.4, 0.1])


def predation(_, u, rates, xp=jnp):
    return xp.stack([rates[0] * u[0] - rates[1] * u[0] * u[1], rates[3] * u[0] * u[1] - rates[2] * u[1]])


def by_diffrax(tol):
    def solve(rates, times):
        term, steps = diffrax.ODETerm(predation), diffrax.PIDController(tol, tol)
        start = jnp.array([10.0, 5.0])
        saved = diffrax.SaveAt(ts=times)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0.0, 15.0, None, start, rates, saveat=saved, stepsize_controller=steps
        ).ys

    return solve


def by_odeint(tol):
    return lambda rates, t: odeint(
        lambda u, t, p: predation(t, u, p), jnp.array([10.0, 5.0]), t, rates, rtol=tol, atol=tol
    )


def by_scipy(rates):
    return integrate.solve_ivp(
        predation, (0, 15), [10, 5], "DOP853", TIMES, args=(rates, np), rtol=1e-12, atol=1e-12
    ).y.T


@pytest.mark.parametrize(("solver", "tol"), [(by_diffrax, 1e-8), (by_diffrax, 1e-4), (by_odeint, 1e-5)])
def test_lotka_volterra(solver, tol):
    model = solver(tol)
    for seed in range(4):
        y = by_scipy(RATES) + np.random.default_rng(seed).normal(0, 0.3, (len(TIMES), 2))
        expected, covariance = optimize.curve_fit(
            lambda _, *rates: by_scipy(rates).ravel(), TIMES, y.ravel(), RATES, epsfcn=1e-12
        )
        summary = jaxgd.fit_curve(model, TIMES, y, RATES * [1.1, 0.9, 1.1, 0.9]).summary()
        assert_allclose(summary.estimate, expected, max(1e-5, 100 * tol))
        assert_allclose(summary.stderr, covariance.diagonal() ** 0.5, max(1e-4, 300 * tol))


def test_the_noise_of_a_loose_solver_is_no_stall():
    model = by_odeint(1e-4)
    for noise in (0, 0.3):
        y = by_scipy(RATES) + np.random.default_rng(0).normal(0, noise, (len(TIMES), 2))
        run = jaxgd.minimize(lambda rates, y: jnp.sum((model(rates, TIMES) - y) ** 2), 1.02 * RATES, args=(y,))
        assert_allclose(run.params, RATES, 0.01 + noise / 6)


def test_a_solver_that_gives_up_at_a_trial_point_only_shortens_the_step(x64):
    def growth(rate, t):
        """u' = rate u^2 from 1 is 1 / (1 - rate t), which is infinite before t = 1 for a rate above 1."""
        term, steps = diffrax.ODETerm(lambda _, u, rate: rate * u**2), diffrax.PIDController(1e-9, 1e-9)
        saved = diffrax.SaveAt(ts=t)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0.0, 1.0, None, 1.0, rate, saveat=saved, stepsize_controller=steps
        ).ys

    t = np.linspace(0, 1, 10)
    assert jaxgd.fit_curve(growth, t, 1 / (1 - 0.95 * t), 0.6).params == pytest.approx(0.95)


def test_a_kept_trace_sees_what_has_changed():
    settings = {"target": 2.0}
    scale = np.ones(1)

    def fun(p):
        return forward_exp(p) - settings["target"] * scale[0] * p

    assert jaxgd.minimize(fun, 0.0).params == pytest.approx(np.log(2))
    settings["target"] = 3.0
    assert jaxgd.minimize(fun, 0.0).params == pytest.approx(np.log(3))
    scale[0] = 2
    assert jaxgd.minimize(fun, 0.0).params == pytest.approx(np.log(6))


def test_only_pure_functions_have_a_fingerprint():
    class Own:
        pass

    own = Own()
    assert fingerprint(by_diffrax(1e-6)) == fingerprint(by_diffrax(1e-6)) != fingerprint(by_diffrax(1e-7))
    impure = [lambda: own.rate, lambda: np.random.normal(), lambda: np.load("a.npy"), lambda: input(), lambda: pytest]
    assert all(fingerprint(function) is None for function in impure)


@pytest.mark.parametrize("how", ["carry", "cast"])
def test_float32_throughout(how):
    x = np.linspace(0, 4, 40, dtype="f4")
    y = 3 * np.exp(-0.7 * x) + np.random.default_rng(0).normal(0, 0.05, 40).astype("f4")

    def model(p, x):
        if how == "cast":
            p, x = p.astype("f4"), x.astype("f4")
            return p[0] * jnp.exp(-p[1] * x)
        return jax.lax.scan(lambda _, x: (p[0] * jnp.exp(-p[1] * x),) * 2, jnp.float32(0), x)[1]

    expected, covariance = optimize.curve_fit(lambda x, a, r: a * np.exp(-r * x), x.astype(float), y, [1, 1])
    curve = jaxgd.fit_curve(model, x, y, jnp.ones(2))
    assert_allclose(curve.params, expected, 1e-5)
    assert_allclose(curve.summary().covariance, covariance, 1e-3)
    assert_allclose(curve.predict(x[:3]), y[:3], atol=0.15)
    assert_allclose(jaxgd.minimize(lambda p: jnp.sum((model(p, x) - y) ** 2), jnp.ones(2)).params, expected, 1e-4)


def test_an_infinite_slope_at_a_bound():
    run = jaxgd.minimize(lambda p: jnp.sqrt(1 - p[0]) + (p[1] - 2) ** 2, [0.0, 0.0], bounds=(None, [1, 5]))
    assert_allclose(run.params, [1, 2], atol=1e-9)
