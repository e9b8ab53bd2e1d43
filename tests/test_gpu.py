"""A GPU and a CPU give the same answers."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose

import jaxgd

pytestmark = pytest.mark.gpu


def on_both(call):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = call()
    return call(), expected


@pytest.mark.parametrize("rows", [240, 300_000])
@pytest.mark.parametrize("name", ["squared", "logistic", "poisson", "multinomial", "quantile"])
@pytest.mark.parametrize("l1", [0, 0.01])
def test_fits_agree(name, rows, l1):
    X, y = oracle.problem(name, rows=rows, columns=12)
    found, expected = on_both(lambda: jaxgd.fit(X, y, oracle.LOSSES[name], l1=l1))
    assert found.value == pytest.approx(expected.value, abs=1e-10)
    assert_allclose(found.coef, expected.coef, atol=1e-5)


def test_a_float32_device_array_is_fitted_in_full_precision():
    X, y = oracle.problem("logistic", rows=300_000, columns=150)
    X = X.astype(np.float32)
    model = jaxgd.fit(jnp.asarray(X), jnp.asarray(y), "logistic")
    assert oracle.violation("logistic", model, X, y) < 1e-6


@pytest.mark.parametrize("solver", [None, jaxgd.LBFGS(), jaxgd.GradientDescent(0.1)])
def test_minimize_agrees(solver):
    found, expected = on_both(lambda: jaxgd.minimize(lambda x: jnp.cosh(x - 1).sum(), np.zeros(5), solver=solver))
    assert_allclose(found.params, expected.params, atol=1e-6)
