import math

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from oracle import ROWS, TAU
from scipy import optimize, stats

import jaxgd

X, Y = oracle.problem("squared")
A = np.column_stack([np.ones(ROWS), X])


def test_a_loss_with_the_wrong_slope_at_zero_still_fits():
    X, y = oracle.problem("logistic")

    def textbook(e, y):
        return jnp.maximum(e, 0) - y * e + jnp.log1p(jnp.exp(-jnp.abs(e)))

    assert_allclose(jaxgd.fit(X, y, textbook).coef, oracle.newton("logistic", X, y)[0], rtol=1e-8)
    one_step = jaxgd.fit(X, y, textbook, intercept=False, solver=jaxgd.GradientDescent(1.0), max_steps=1)
    assert_allclose(one_step.coef, (y - 0.5) @ X / ROWS, atol=1e-14)


def test_a_kink_needs_no_hint():
    model = jaxgd.fit(X, Y, lambda eta, y: jnp.maximum(TAU * (y - eta), (TAU - 1) * (y - eta)))
    assert model.value == pytest.approx(oracle.linear_program("quantile", X, Y), abs=1e-10)


def test_a_kink_on_top_of_curvature():
    model = jaxgd.fit(X, Y, lambda eta, y: jnp.abs(eta - y) + 0.1 * (eta - y) ** 2)
    residual = model.predict(X) - Y
    on_kink = np.abs(residual) < 1e-7
    pull = (np.sign(residual) * ~on_kink + 0.2 * residual) @ A
    least = optimize.lsq_linear(A[on_kink].T, -pull, bounds=(-1, 1)).fun / ROWS  # the smallest subgradient
    assert least @ np.linalg.solve(0.2 * A.T @ A / ROWS, least) / 2 < 1e-10  # which bounds the gap


def tukey(eta, y):
    return 1 - (1 - jnp.minimum(((y - eta) / 4.7) ** 2, 1)) ** 3


@pytest.mark.parametrize("loss", [tukey, lambda eta, y: jnp.log1p((y - eta) ** 2)])
def test_a_non_convex_loss_finds_the_bulk_and_says_local(loss):
    truth = np.array([900.0, -500, 0, 200])
    y = 1e5 + X @ truth + np.random.default_rng(0).standard_normal(ROWS)
    y[:40] += 3000
    model = jaxgd.fit(X, y, loss)
    assert model.converged
    assert model.status == jaxgd.Status.LOCAL_MINIMUM
    assert "local minimum" in model.message
    assert_allclose(model.coef, truth, atol=0.4)
    assert (np.diff(model.history.value) <= 1e-15).all()


def test_a_start_on_a_plateau_is_not_called_a_minimum():
    with pytest.raises(jaxgd.ConvergenceError, match="levelled off"):
        jaxgd.fit(X, Y, tukey, init=[1e6, 0, 0, 0, 0])


def tobit(eta, y, sigma):
    value, censored = y
    z = (value - eta) / sigma
    return jnp.where(censored, -jax.scipy.special.log_ndtr(z), z**2 / 2 + jnp.log(sigma))


@pytest.mark.parametrize("unit", [1, 1e5])
def test_tobit_matches_scipy(unit):
    seen, censored = np.maximum(Y, 0), Y < 0

    def likelihood(params):
        law = stats.norm(A @ params[:-1], params[-1])
        return -np.where(censored, law.logcdf(0), law.logpdf(seen)).mean()

    expected = optimize.minimize(likelihood, [0, 0, 0, 0, 0, 1.0], method="SLSQP", tol=1e-15).x
    model = jaxgd.fit(X, (unit * seen, censored), tobit, extra={"sigma": jaxgd.positive(1.0)})
    assert_allclose(model.params / unit, expected, atol=1e-6)
    assert model.extra["sigma"] == model.params[-1] == model.history.params[-1, -1]


def test_several_outputs_with_an_integer_target():
    X, y = oracle.problem("multinomial")
    model = jaxgd.fit(X, y, jaxgd.Loss(lambda eta, y: -jax.nn.log_softmax(eta)[y], outputs=3))
    assert model.coef.shape == (4, 3)
    assert oracle.violation("multinomial", model, X, y) < 1e-8


def test_a_matrix_target_gives_one_output_per_column():
    targets = np.column_stack([Y, 3 * Y**2])
    assert_allclose(jaxgd.fit(X, targets).coef, np.linalg.lstsq(A, targets)[0][1:], rtol=1e-9)


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        (lambda eta, y: np.exp(eta) - y * eta, "use jax.numpy"),
        (lambda eta, y: math.exp(eta), "in place of math"),
        (lambda eta, y: eta if eta > y else y, "jnp.where"),
        (lambda eta, y: jnp.array([eta, y]), "one number for a row"),
        (lambda eta, y: None, "one number"),
        (lambda eta, y, sigma: eta, "extra="),
        (lambda eta, y: eta[0] - y, "outputs=K"),
        (lambda eta, y: 1.0 * (eta > y), "no slope"),
        (lambda eta, y: jnp.where(y > eta, jnp.sqrt(y - eta) ** 3, (y - eta) ** 2), r"NaN gradient at row \d+.*safe"),
    ],
)
def test_a_faulty_loss_is_told_what_to_change(loss, advice):
    with pytest.raises(jaxgd.InputError, match=advice):
        jaxgd.fit(X, Y, loss)


def test_a_loss_that_is_unbounded_below():
    with pytest.raises(jaxgd.NoOptimumError, match="no minimum"):
        jaxgd.fit(X, Y, lambda eta, y: eta * y)
