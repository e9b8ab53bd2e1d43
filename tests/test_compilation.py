"""Changed code gives a new answer; unchanged code compiles nothing."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jaxgd

X, Y = oracle.problem("squared")


def test_a_changed_closure_gives_the_new_answer():
    scalar, array = 0.0, np.zeros(1)

    def shifted(eta, y):
        return (eta - y - scalar - array.sum() - (array * jnp.ones(1))[0]) ** 2

    base = jaxgd.fit(X, Y, shifted).intercept
    scalar = 3.0
    assert jaxgd.fit(X, Y, shifted).intercept == pytest.approx(base + 3)
    array[0] = 1
    assert jaxgd.fit(X, Y, shifted).intercept == pytest.approx(base + 5)


def test_a_value_hidden_in_a_custom_derivative_or_an_inner_jit():
    def with_rule(centre):
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvp(lambda x, t: (square(x[0]), 2 * (x[0] - centre) * t[0]))
        return square

    def with_jit(centre):
        held = np.full(300, centre)
        return jax.jit(lambda x: jnp.mean((x - held) ** 2))

    for make in (with_rule, with_jit):
        found = [jaxgd.check_gradient(make(centre), 0.0, reference=0.0).autodiff for centre in (1.0, 2.0)]
        assert found == pytest.approx([-2, -4])


def test_new_lambdas_strengths_and_data_compile_nothing(compilations):
    def run(seed, l2, rows):
        X, y = oracle.problem("logistic", seed, rows)
        held = np.full(3, l2)
        jaxgd.fit(X, y, lambda eta, y: jnp.logaddexp(0, eta) - y * eta, l2=l2).predict(X)
        jaxgd.fit(X, y, jaxgd.losses.huber(1 + l2), solver=jaxgd.GradientDescent(0.1 + l2), max_steps=40)
        jaxgd.minimize(lambda x, c: jnp.sum((x - held - c) ** 2), np.zeros(3), args=(l2 + 0.5,))

    run(0, 0.1, 240)
    assert compilations
    compilations.clear()
    run(1, 0.2, 240)
    run(2, 0.0, 200)
    assert compilations == []


def test_an_array_that_float32_code_has_seen_keeps_its_digits():
    centre = np.array([0.1])
    earlier = jax.jit(lambda z: z * centre)
    earlier(jnp.ones(1))
    assert jaxgd.minimize(lambda x, c: jnp.sum((x - c) ** 2), 0.0, args=(centre,)).params == pytest.approx(
        0.1, abs=1e-15
    )
    assert earlier(jnp.ones(2)).dtype == np.float32


def test_importing_changes_no_setting_and_needs_no_optax():
    script = (
        "import sys, jaxgd.cli.app; assert 'jax' not in sys.modules;"
        "import jax; before = dict(jax.config.values); sys.modules['optax'] = None;"
        "import jaxgd; jaxgd.fit; jaxgd.minimize(lambda x: x * x, 1.0);"
        "assert all(jax.config.values[name] == value for name, value in before.items())"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
