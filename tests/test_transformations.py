"""`fit` and `minimize` inside jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status

X, Y = oracle.problem("logistic")
HELD_X, HELD_Y = oracle.problem("logistic", seed=1)


def test_jit_and_vmap_follow_float32_and_return_statuses_as_data():
    targets = np.stack([Y, 2 * Y - 1, X[:, 0] > 0, np.where(np.arange(len(Y)) == 3, 2, Y)])
    models = jax.jit(jax.vmap(lambda y: jaxgd.fit(X * [1e3, 1, 1, 1] + 5, y, "logistic")))(targets)
    assert models.coef.dtype == np.float32
    assert models.converged.tolist() == [True, True, False, False]
    assert models.status[3] == Status.BAD_START
    assert_allclose(models.coef[:2] * np.array([1e3, 1, 1, 1]), [oracle.newton("logistic", X, Y)[0]] * 2, atol=1e-5)


@pytest.mark.parametrize("name", ["quantile", "multinomial", "negative_binomial"])
def test_jit_gives_the_same_fit_in_float64(name):
    X, y = oracle.problem(name)
    options = {"weights": np.arange(len(y)) % 3, "l2": 0.01, "standardize": True}
    with jax.enable_x64(True):
        inside = jax.jit(lambda X: jaxgd.fit(X, y, oracle.LOSSES[name], **options))(X)
    assert inside.status == Status.CONVERGED
    assert_allclose(inside.params, jaxgd.fit(X, y, oracle.LOSSES[name], **options).params, atol=1e-6)


@pytest.mark.parametrize("solver", [None, jaxgd.LBFGS(), jaxgd.GradientDescent(0.2), optax.lbfgs()])
def test_minimize_under_vmap(solver):
    centres = jnp.array([1.0, -2.0])
    results = jax.vmap(lambda c: jaxgd.minimize(lambda p: jnp.cosh(p["x"] - c), {"x": 0.0}, solver=solver))(centres)
    assert results.converged.all()
    assert_allclose(results.params["x"], centres, atol=1e-4)


def assert_gradient_matches_differences(fun, point):
    with jax.enable_x64(True):
        compiled = jax.jit(jax.value_and_grad(fun))
        gradient, steps = compiled(point)[1], 1e-6 * np.eye(len(point))
        differences = [(compiled(point + step)[0] - compiled(point - step)[0]) / 2e-6 for step in steps]
        assert np.abs(gradient).min() > 1e-5
        assert_allclose(gradient, differences, rtol=1e-6)


def test_gradient_through_l1_l2_bounds_data_and_the_loss():
    def validation(knobs):
        def tempered(eta, y):
            return jnp.logaddexp(0, eta) - knobs[4] * y * eta

        model = jaxgd.fit(X * knobs[3], Y, tempered, l1=knobs[0], l2=knobs[1], bounds=(knobs[2], None))
        return jnp.mean((model.predict(HELD_X) - HELD_Y) ** 2) + model.value

    point = np.array([0.03, 0.01, -0.1, 1.1, 0.98])
    coef = jaxgd.fit(X, Y, "logistic", l1=0.03, l2=0.01, bounds=(-0.1, None)).coef
    assert 0 in coef and -0.1 in coef
    assert_gradient_matches_differences(validation, point)


def test_gradient_through_a_quantile():
    X, y = oracle.problem("quantile")
    with jax.enable_x64(True):
        slope = jax.jit(jax.grad(lambda shift: jaxgd.fit(X, y + shift * X[:, 0], oracle.LOSSES["quantile"]).coef[0]))(
            0.3
        )
    assert float(slope) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("size", [3, 300])
def test_gradient_through_minimize_with_bounds(size):
    def outer(knobs):
        def inner(x, scale):
            return jnp.sum(jnp.exp(x) - scale * np.linspace(1, 4, size) * x) + jnp.sum(jnp.diff(x) ** 2)

        return jaxgd.minimize(inner, np.zeros(size), args=(knobs[0],), bounds=(None, knobs[1]), tol=1e-22).params.mean()

    assert_gradient_matches_differences(outer, np.array([1.0, 0.9]))


def test_second_derivatives():
    def root(a):  # log(a)
        return jaxgd.minimize(lambda x: jnp.exp(x) - a * x, 0.0).params

    assert float(jax.jit(jax.grad(jax.grad(root)))(2.0)) == pytest.approx(-0.25, rel=1e-4)
