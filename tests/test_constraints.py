"""Constraints and penalties in `minimize` and `fit_curve`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse
from scipy.optimize import LinearConstraint, NonlinearConstraint

import jaxgd

X = np.linspace(0, 2, 40)
POWERS = np.vander(X, 3, increasing=True)
Y = POWERS @ [1, 2, -0.5] + np.random.default_rng(0).normal(0, 0.1, 40)


def parabola(p, x):
    return p[0] + p[1] * x + p[2] * x**2


@pytest.mark.parametrize(("value_unit", "row_unit", "unit"), [(1, 1, 1), (1e-12, 1e9, 1e6), (1e10, 1e-9, 1e-7)])
def test_hock_and_schittkowski_71_in_any_units(value_unit, row_unit, unit):
    def fun(p):
        x = p / unit
        return value_unit * (x[0] * x[3] * x[:3].sum() + x[2])

    constraints = [
        NonlinearConstraint(lambda p: row_unit * jnp.prod(p / unit), 25 * row_unit, np.inf),
        NonlinearConstraint(lambda p: jnp.sum((p / unit) ** 2), 40, 40),
    ]
    run = jaxgd.minimize(fun, unit * np.array([1.0, 5, 5, 1]), bounds=(unit, 5 * unit), constraints=constraints)
    assert_allclose(run.params / unit, [1, 4.74299963, 3.82114998, 1.37940829], 1e-8)
    assert_allclose(run.multipliers * [row_unit, 1] / value_unit, [-0.55229366, 0.16146857], 1e-6)
    assert run.value / value_unit == pytest.approx(17.0140173, 1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_random_quadratic_programs_meet_the_kkt_conditions(seed):
    random = np.random.default_rng(seed)
    root, A = random.standard_normal((8, 5)), random.standard_normal((7, 5))
    target, inside = 5 * random.standard_normal(8), A @ random.standard_normal(5)
    lower = inside - np.array([0, 0, 1, 1, np.inf, np.inf, 0.1])
    upper = inside + np.array([0, 0, 1, np.inf, 1, 0, 0.1])
    constraint = LinearConstraint(sparse.csr_array(A), lower, upper)
    run = jaxgd.minimize(lambda p: jnp.sum((root @ p - target) ** 2) / 2, np.zeros(5), constraints=constraint)
    rows = A @ run.params
    assert_allclose(rows, np.clip(rows, lower, upper), atol=1e-10)
    assert_allclose((root @ run.params - target) @ root + run.multipliers @ A, 0, atol=1e-7)
    assert_allclose(rows[run.multipliers > 0], upper[run.multipliers > 0], atol=1e-10)
    assert_allclose(rows[run.multipliers < 0], lower[run.multipliers < 0], atol=1e-10)


def test_a_start_at_the_highest_point_of_a_circle_and_a_pytree():
    circle = NonlinearConstraint(lambda p: p["y"] ** 2 + p["x"] ** 2, 1, 1)
    run = jaxgd.minimize(lambda p: p["y"], {"y": 1.0, "x": 0.0}, constraints=circle)
    assert_allclose(list(run.params.values()), [-1, 0], atol=1e-7)
    assert run.status == jaxgd.Status.LOCAL_MINIMUM


def test_equations_with_nothing_to_minimise():
    equations = NonlinearConstraint(lambda p: jnp.stack([p @ p, p[0] * p[1]]), [25, 12], [25, 12])
    assert_allclose(jaxgd.minimize(lambda p: 0.0, [2.0, 1.0], constraints=equations).params, [4, 3], 1e-10)


@pytest.mark.parametrize("start", [0.1, 10.0])
def test_the_can_of_least_surface_does_not_shrink_to_a_point(start):
    volume = NonlinearConstraint(lambda p: p[0] ** 2 * p[1], 2, 2)
    run = jaxgd.minimize(lambda p: p[0] * p.sum(), [start, start], bounds=(0, None), constraints=volume)
    assert_allclose(run.params, [1, 2], 1e-7)


def test_a_matrix_takes_the_parameters_in_the_order_given():
    run = jaxgd.minimize(
        lambda p: p["a"] ** 2 + p["b"] ** 2, {"b": 0.0, "a": 0.0}, constraints=LinearConstraint([1, 0], 2)
    )
    assert_allclose([run.params["b"], run.params["a"]], [2, 0], atol=1e-10)


def test_too_many_parameters_for_a_hessian():
    target = np.linspace(0, 1, 500)
    run = jaxgd.minimize(
        lambda p: jnp.sum((p - target) ** 2), np.zeros(500), constraints=LinearConstraint(np.ones(500), 1, 1)
    )
    assert_allclose(run.params, target - (target.sum() - 1) / 500, atol=1e-7)


def test_many_starts_find_both_sides_of_a_gap():
    outside = NonlinearConstraint(lambda x: x**2, 1, np.inf)
    run = jaxgd.minimize(lambda x: (x - 0.2) ** 2, -3.0, constraints=outside, starts=[-3.0, 3.0])
    assert_allclose([each.params for each in run.minima], [1, -1], 1e-8)


def test_constraints_that_cannot_be_met_are_named():
    def fun(p):
        return jnp.sum(p**2)

    clash = [LinearConstraint([0, 1], -5, 5), LinearConstraint([[1, 0], [1, 0]], [2, -np.inf], [np.inf, 1])]
    with pytest.raises(
        jaxgd.InputError, match=r"bounds, row 0 of constraints\[1\], row 1 of constraints\[1\] cannot be met\.$"
    ):
        jaxgd.minimize(fun, np.zeros(2), constraints=clash)
    with pytest.raises(jaxgd.InputError, match=r"constraints cannot be met\. If that"):
        jaxgd.minimize(fun, np.ones(2), constraints=NonlinearConstraint(fun, -np.inf, -1))
    with pytest.raises(jaxgd.InputError, match="cannot be met"):
        jaxgd.minimize(fun, np.ones(2), bounds=(0, 1), constraints=LinearConstraint([1, 1], 3))
    with pytest.raises(jaxgd.NoOptimumError):
        jaxgd.minimize(lambda p: -jnp.sum(p**2), np.ones(2), constraints=LinearConstraint([1, -1], 0, 0))


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"type": "eq", "fun": sum}, "LinearConstraint or NonlinearConstraint"),
        (LinearConstraint([1, 1, 1], 0), "3 column"),
        (NonlinearConstraint(lambda p: {"b": p[0], "a": p[1]}, [0, 1], 2), "returns a dict"),
        (LinearConstraint([1, np.nan], 0), "NaN"),
        (NonlinearConstraint(lambda p: p, [0, 0, 0], 1), "3 limits"),
        (NonlinearConstraint(lambda p: p, 1, 0), "allows no value"),
        (NonlinearConstraint(lambda p: np.exp(p), 0, 1), "calls NumPy"),
        (NonlinearConstraint(lambda p: jnp.log(-p), 0, 1), "not finite at the start"),
        (LinearConstraint([1, 1], 0, keep_feasible=True), "keep_feasible"),
    ],
)
def test_bad_constraints(constraints, message):
    with pytest.raises(jaxgd.InputError, match=message):
        jaxgd.minimize(lambda p: jnp.sum(p**2), np.ones(2), constraints=constraints)


def test_errors_under_an_equality_are_those_of_the_reduced_model():
    expected, covariance = optimize.curve_fit(lambda x, a, b: parabola([a, b, 2.4 - a - b], x), X, Y, [0, 0])
    lift = np.array([[1, 0], [0, 1], [-1, -1]])
    total = LinearConstraint(np.ones(3), 2.4, 2.4)
    summary = jaxgd.fit_curve(parabola, X, Y, np.zeros(3), constraints=total).summary()
    assert_allclose(summary.estimate[:2], expected, 1e-7)
    assert_allclose(summary.covariance, lift @ covariance @ lift.T, 1e-5)


def test_errors_of_a_likelihood_on_the_simplex_and_on_a_circle():
    counts = np.array([20.0, 30, 50])
    total = LinearConstraint(np.ones(3), 1, 1)
    run = jaxgd.minimize(lambda p: -counts @ jnp.log(p), np.ones(3), bounds=(1e-9, None), constraints=total)
    shares = counts / 100
    assert_allclose(run.summary().covariance, (np.diag(shares) - np.outer(shares, shares)) / 100, 1e-7)
    # The angle has an information of 50, and all of it comes from the constraint's curvature.
    run = jaxgd.minimize(lambda p: -50 * p[0], np.ones(2), constraints=NonlinearConstraint(lambda p: p @ p, 1, 1))
    assert run.summary().stderr[1] == pytest.approx(50**-0.5, 1e-7)


def test_an_inequality_that_binds_brings_the_bootstrap():
    curve = jaxgd.fit_curve(parabola, X, Y, np.zeros(3), constraints=LinearConstraint([0, 1, 4], 0.3))
    summary = curve.summary(replicates=20)
    assert summary.cov == "bootstrap" and (summary.draws @ [0, 1, 4] > 0.3 - 1e-8).all()
    loose = jaxgd.fit_curve(parabola, X, Y, np.zeros(3), constraints=LinearConstraint([0, 1, 4], -9))
    assert_allclose(loose.summary().stderr, jaxgd.fit(POWERS[:, 1:], Y).summary().stderr, 1e-7)


@pytest.mark.parametrize(
    "options", [{"l1": 0.05}, {"penalty": lambda p: 0.1 * jnp.sum(p**2)}, {"penalty": jaxgd.penalties.MCP(0.05, 300)}]
)
def test_penalties_are_those_of_fit(options):
    expected = jaxgd.fit(POWERS, Y, intercept=False, **options)
    curve = jaxgd.fit_curve(parabola, X, Y, np.zeros(3), **options)
    run = jaxgd.minimize(lambda p: jnp.mean((parabola(p, X) - Y) ** 2) / 2, np.zeros(3), **options)
    for found in (curve, run):
        assert_allclose(found.params, expected.coef, atol=1e-7)
        assert found.value == pytest.approx(expected.value, 1e-9)
    assert_allclose(curve.summary(replicates=20).stderr, expected.summary(replicates=20).stderr, 1e-3)


def test_l1_by_name_and_under_grad():
    def fun(p):
        return ((p["b"] - 1) ** 2 + (p["a"] - 1) ** 2) / 2

    assert jaxgd.minimize(fun, {"b": 3.0, "a": 3.0}, l1={"a": 2}).params == {"b": pytest.approx(1), "a": 0}
    assert jax.grad(lambda l1: jaxgd.minimize(fun, {"b": 3.0, "a": 3.0}, l1=l1).params["a"])(0.3) == pytest.approx(-1)
