"""Changed code gives a new answer; unchanged code compiles nothing."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jaxgd
from jaxgd._core import jit as compiling
from jaxgd._core import xla_cpu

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


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda X, y, loss: jaxgd.fit(X, y, loss).predict(X), 0),
        (lambda X, y, loss: jaxgd.fit(X, y, loss, l1=0.01), 0),
        (lambda X, y, loss: jaxgd.fit(X, y, loss).summary(), 0),
        (lambda X, y, loss: jaxgd.fit(X, y, loss).summary("bootstrap", replicates=30), 2),
        (lambda X, y, loss: jaxgd.fit(X, y, loss, solver=jaxgd.GradientDescent(0.1), max_steps=9), 1),
        (lambda X, y, loss: jaxgd.fit({"x": X[:, 0], "kind": np.where(X[:, 1] > 0, "a", "b")}, y, loss), 0),
        (lambda X, y, loss: jaxgd.fit(X.repeat(1000, 0), y.repeat(1000), loss), 3),
        (lambda X, y, loss: jaxgd.fit_batches(lambda: [(X, y)], loss), 3),
        (lambda X, y, loss: jaxgd.fit_path(X, y, loss, cv=3, count=5), 0),
        (lambda X, y, loss: jaxgd.fit_curve(lambda p, x: p[0] + p[1] * x, X[:, 0], y, [0.0, 1.0], loss=loss), 0),
        (lambda X, y, loss: jaxgd.minimize(lambda x: loss(x, 1.0), 0.0), 0),
    ],
    ids=["fit", "l1", "summary", "bootstrap", "descent", "table", "tall", "batches", "path", "curve", "minimize"],
)
def test_how_many_programs_each_entry_point_compiles(call, most, compilations):
    def loss(eta, y):
        return jnp.sqrt(1 + (eta - y) ** 2) + (eta - y) ** 2

    jax.clear_caches()
    call(X, Y, loss)
    assert len(compilations) <= most, compilations
    compilations.clear()
    call(X + 1, Y, lambda eta, y: loss(eta, y))
    assert compilations == []


def test_old_programs_are_dropped_and_the_newest_is_kept(compilations, monkeypatch):
    monkeypatch.setattr(compiling, "MOST_PROGRAMS", 3)
    double = compiling.jit(lambda x: 2 * x)
    for size in (1, 2, 3, 3, 4, 4, 4):
        double(np.ones(size))
    assert len(compilations) == 4
    double(np.ones(1))
    assert len(compilations) == 5


def test_a_fit_with_jit_switched_off_for_debugging():
    with jax.disable_jit():
        assert jaxgd.fit(X, Y).coef == pytest.approx(oracle.newton("squared", X, Y)[0])


def test_an_option_that_xla_has_dropped_is_left_out(monkeypatch):
    monkeypatch.setattr(xla_cpu, "OPTIONS", {"xla_cpu_no_such_option": True})
    assert compiling.jit(lambda x: 2 * x)(np.ones(2)).tolist() == [2, 2]


def test_a_small_fit_does_not_import_scipys_lapack():
    script = (
        "import sys, jaxgd; jaxgd.fit; before = 'scipy.linalg' in sys.modules; X, y, _ = jaxgd.datasets.boston();"
        "jaxgd.fit(X, y > 21, 'logistic', l1=0.01); assert before == ('scipy.linalg' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_importing_changes_no_setting_and_needs_no_optax():
    script = (
        "import sys, jaxgd.cli.app; assert 'jax' not in sys.modules;"
        "import jax; before = dict(jax.config.values); sys.modules['optax'] = None;"
        "import jaxgd; jaxgd.fit; jaxgd.minimize(lambda x: x * x, 1.0);"
        "assert all(jax.config.values[name] == value for name, value in before.items())"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("module", "code", "extra"),
    [
        ("formulaic", "jaxgd.fit_formula('y ~ x', {'x': [1], 'y': [2]})", "formula"),
        ("sklearn", "jaxgd.sklearn", "sklearn"),
        ("matplotlib", "jaxgd.plot", "plot"),
    ],
)
def test_a_missing_extra_is_named(module, code, extra):
    script = f"import sys, jaxgd; sys.modules[{module!r}] = None; {code}"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f'pip install "jaxgd[{extra}]"' in errors.splitlines()[-1]
