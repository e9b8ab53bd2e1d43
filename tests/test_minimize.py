import jax.numpy as jnp
import numpy as np
import pytest
from mgh import PROBLEMS
from numpy.testing import assert_allclose
from scipy import optimize

import jaxgd
from jaxgd import ConvergenceError, InputError, NoOptimumError, Status


@pytest.mark.parametrize("name", PROBLEMS)
def test_more_garbow_hillstrom(name):
    residuals, start, minima = PROBLEMS[name]
    result = jaxgd.minimize(lambda x: jnp.sum(residuals(x) ** 2), np.array(start, float))
    assert any(result.value == pytest.approx(known, rel=1e-5, abs=1e-20) for known in minima)


def test_a_valley_whose_floor_falls_for_ever_is_no_minimum():
    """CUTEst's HATFLDFL, whose first two parameters grow and cancel."""

    def fun(x):
        return jnp.sum((x[0] + x[1] * x[2] ** np.arange(1, 4) - np.array([0.032, 0.056, 0.099])) ** 2)

    with pytest.raises(ConvergenceError, match="cancel"):
        jaxgd.minimize(fun, [1.2, -1.2, 0.98], solver=jaxgd.Newton(), max_steps=10_000)


@pytest.mark.parametrize(
    ("fun", "start", "value"),
    [
        (lambda p: p[0] ** 2 + (p[1] ** 2 - 1) ** 2, [1, 0], 0),
        (lambda p: jnp.sum(p[1:] ** 2) + (p[0] ** 2 - 1) ** 2, np.r_[0, np.ones(999)], 0),
        (lambda x: x**3 + x**4, 0, -27 / 256),
        (lambda v: v.prod() + jnp.sum(v**4), [0, 0, 0], -1 / 256),
        (lambda x: x**6 - x**4, 0, -4 / 27),
        (lambda x: -jnp.exp(-(x**2)), 100, -1),
    ],
    ids=["saddle", "saddle among many", "inflection", "no curvature", "flat maximum", "plateau"],
)
def test_a_zero_gradient_is_not_enough(fun, start, value):
    result = jaxgd.minimize(fun, start)
    assert result.status == Status.LOCAL_MINIMUM
    assert result.value == pytest.approx(value, abs=1e-14)


def test_a_fixed_rate_that_ends_on_a_saddle_says_so():
    with pytest.raises(ConvergenceError, match="saddle"):
        jaxgd.minimize(lambda p: p[0] ** 2 + (p[1] ** 2 - 1) ** 2, [1, 0], solver=jaxgd.GradientDescent(0.1))


@pytest.mark.parametrize(
    ("fun", "start"),
    [
        (lambda x: x, 0),
        (lambda x: x**3, 1),
        (lambda x: -(x**2), 0),
        (lambda x: jnp.exp(-x), 0),
        (lambda x: x[0] + x[1:] @ x[1:], np.ones(500)),
    ],
)
def test_no_minimum(fun, start):
    with pytest.raises(NoOptimumError, match="no minimum"):
        jaxgd.minimize(fun, start)


def test_a_flat_minimum_is_still_one():
    assert jaxgd.minimize(lambda x: (x - 2) ** 4, 1.0).params == pytest.approx(2, abs=1e-8)
    assert jaxgd.minimize(lambda p: p[0] ** 2 + 1, [1, 2]).value == pytest.approx(1)


def test_100_000_variables_with_scales_over_twelve_decades():
    random = np.random.default_rng(0)
    scales, centre = 10 ** random.uniform(-6, 6, 100_000), random.standard_normal(100_000)

    def fun(x):
        error = scales * x - centre
        return error @ error + jnp.sum(jnp.diff(error) ** 2)

    result = jaxgd.minimize(fun, np.zeros(100_000))
    assert result.history.params is None
    assert_allclose(scales * result.params, centre, atol=1e-6)


@pytest.mark.parametrize("size", [8, 300])
def test_bounds(size):
    random = np.random.default_rng(0)
    A, b = random.standard_normal((2 * size, size)), 3 * random.standard_normal(2 * size)
    result = jaxgd.minimize(lambda x: jnp.sum((A @ x - b) ** 2), np.full(size, 9.0), bounds=(0, 0.2))
    assert_allclose(result.params, optimize.lsq_linear(A, b, (0, 0.2), method="bvls").x, atol=1e-6)


def test_bounds_by_name_and_a_maximum_on_the_boundary():
    bounds = {"a": 0, "v": [-1, 0]}, {"a": 2}
    result = jaxgd.minimize(lambda p: jnp.sum((p["v"] + 3) ** 2) - p["a"] ** 2, {"a": 0, "v": [1, 1]}, bounds=bounds)
    assert [result.params["a"], *result.params["v"]] == [2, -1, 0]


def wells(p):
    return jnp.where(p[0] > 2.5, jnp.nan, (p[0] ** 2 - 1) ** 2 + 0.3 * p[0] + p[1] ** 2)


def test_many_starts_count_the_minima_and_survive_failures():
    result = jaxgd.minimize(wells, [1, 1], bounds=(-3, 3), starts=48)
    low, _, high = np.sort(np.roots([4, 0, -4, 0.3]))
    assert_allclose([minimum.params[0] for minimum in result.minima], [low, high], atol=1e-7)
    assert result.params[0] == pytest.approx(low, abs=1e-10)
    failed = [run for run in result.runs if not run.converged]
    assert len(failed) in (3, 4)  # a twelfth of the box
    assert sum(len(minimum.starts) for minimum in result.minima) + len(failed) == 48
    assert f"Best reached by {len(result.minima[0].starts)} of 48" in result.message
    assert "not convex" in result.message and "global" not in result.message

    def first_points(seed):
        return [
            run.history.params[0].tolist()
            for run in jaxgd.minimize(wells, [1, 1], bounds=(-3, 3), starts=48, seed=seed).runs
        ]

    assert first_points(0) == first_points(0) != first_points(1)


def test_given_starts_and_a_valley_of_equal_minima():
    result = jaxgd.minimize(lambda p: (p[0] + p[1] - 1) ** 2 + 1, [0, 0], starts=[[5, 0], [0, 9], [-4, 1]])
    assert (len(result.minima), result.status) == (1, Status.CONVERGED)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fun": lambda x: x}, "one number"),
        ({"fun": lambda x: jnp.log(x - 5).sum()}, "nan at the starting point"),
        ({"fun": lambda x: jnp.linalg.norm(x - 1)}, r"gradient is nan for params\[0\]"),
        ({"init": [1, np.nan]}, "finite"),
        ({"bounds": (1, 0)}, "allow no value"),
        ({"bounds": [(0, 1), (0, 2)]}, "not a list of pairs"),
        ({"bounds": ([0, 0, 0], None)}, "shaped like init"),
        ({"starts": 0}, "starts must be"),
        ({"starts": [[1, 2, 3]]}, r"starts\[0\]"),
        ({"solver": jaxgd.GradientDescent(batch_size=2)}, "give max_steps"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        jaxgd.minimize(**{"fun": lambda x: x @ x, "init": [1, 1]} | changes)


def test_a_start_that_descends_onto_a_saddle_is_no_minimum():
    starts = [[1.0, 0.0], [1.0, 0.5], [1.0, -0.5]]
    run = jaxgd.minimize(
        lambda p: p[0] ** 2 + (p[1] ** 2 - 1) ** 2, starts[0], starts=starts, solver=jaxgd.GradientDescent(0.05)
    )
    assert [round(minimum.value, 6) for minimum in run.minima] == [0, 0]
