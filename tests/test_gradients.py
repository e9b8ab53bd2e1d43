import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxgd


def mean_loss(theta, loss, X, y, extra):
    return jax.vmap(lambda eta, y: loss(eta, y, **extra))(X @ theta, y).mean()


@pytest.mark.parametrize("seed", range(6))
def test_squared_gradient_is_the_textbook_formula(seed):
    random = np.random.default_rng(seed)
    rows, columns = random.integers(1, 300), random.integers(1, 30)
    X, y, theta = random.normal(size=(rows, columns)), random.normal(size=rows), random.normal(size=columns)
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(jax.grad(lambda t: mean_loss(t, jaxgd.losses.squared, X, y, {})))(theta))
    assert_allclose(found, X.T @ (X @ theta - y) / rows, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", oracle.LOSSES)
def test_each_loss_matches_its_hand_derived_gradient(name):
    X, y = oracle.problem(name)
    loss = jaxgd.losses.resolve(oracle.LOSSES[name])
    extra = {"alpha": 0.4} if loss.extra else {}
    theta = np.random.default_rng(1).normal(size=(4, 3) if name == "multinomial" else 4)
    by_hand = X.T @ oracle.slope(name, X @ theta, y, **extra) / len(y)
    report = jaxgd.check_gradient(mean_loss, theta, args=(loss, X, y, extra), reference=by_hand)
    assert report.ok
    assert report.max_error < 1e-11


@pytest.mark.parametrize("alpha", [1e-9, 1e-3, 0.5, 40.0])
def test_negative_binomial_is_the_likelihood_right_down_to_poisson(alpha):
    y = np.array([0.0, 1, 7, 300])
    with jax.enable_x64(True):
        found = np.asarray(jaxgd.losses.negative_binomial(np.log(5.0), y, alpha=alpha))
    law = stats.poisson(5) if alpha < 1e-6 else stats.nbinom(1 / alpha, 1 / (1 + 5 * alpha))
    assert_allclose(found + special.gammaln(y + 1), -law.logpmf(y), rtol=1e-7 if alpha < 1e-6 else 1e-11)


def wavy(p):
    return jnp.sum(jnp.sin(1e4 * p["fast"]) * p["big"] ** 2) + jnp.log(p["tiny"])


POINT = {"fast": np.array([0.3, 0.0]), "big": 3e6, "tiny": 1e-9}


def test_finite_differences_cope_with_mixed_scales():
    assert jaxgd.check_gradient(wavy, POINT).ok
    assert jaxgd.check_gradient(lambda x: x**2 + 6 * x + 8, -3.0).ok


def test_a_wrong_reference_is_caught_and_named():
    right = jaxgd.check_gradient(wavy, POINT).autodiff
    report = jaxgd.check_gradient(wavy, POINT, reference=right | {"big": right["big"] * 1.0001})
    assert not report.ok
    assert report.worst == "params['big']"
    assert report.max_error == pytest.approx(1e-4, rel=1e-3)


@pytest.mark.parametrize(
    ("fun", "point"),
    [
        (lambda x: x * jax.lax.stop_gradient(x), 2.0),
        (lambda x: jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x))), 0.0),
        (lambda x: jnp.where(x > 0, jnp.sqrt(x), -x), -1.0),
    ],
)
def test_a_wrong_autodiff_gradient_is_caught(fun, point):
    assert not jaxgd.check_gradient(fun, point).ok
