"""NumPy's reading of a trace gives what XLA's does, and the choice between them depends on the call alone."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from jax.scipy import special, stats

import jaxgd
from jaxgd._core.jit import double_precision
from jaxgd._core.tiered import interpreted, tiered

EDGES = np.array([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, 1e-30, 40, -40, 800, -800, np.inf, -np.inf, np.nan])
UNARY = [
    *(jnp.abs, jnp.sign, jnp.floor, jnp.ceil, jnp.round, jnp.sqrt, jnp.cbrt, jnp.square, lax.rsqrt, jnp.isfinite),
    *(jnp.exp, jnp.exp2, jnp.expm1, jnp.log, jnp.log2, jnp.log1p, jnp.sinh, jnp.cosh, jnp.tanh),
    *(jnp.sin, jnp.cos, jnp.tan, jnp.asin, jnp.acos, jnp.atan, jnp.asinh, jnp.atanh, jnp.nan_to_num, jnp.signbit),
    *(jax.nn.sigmoid, jax.nn.softplus, jax.nn.relu, special.erf, special.erfc, special.erfinv, special.log_ndtr),
    *(lambda x: special.gammaln(jnp.maximum(x, -800)), special.digamma),
    *(lambda x: x**0, lambda x: x**5, lambda x: x**-2, lambda x: x.astype(int), lambda x: x.astype(np.float32)),
    lambda x: (1e17 * x).astype(np.int32),
]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.power, jnp.fmod, jnp.maximum, jnp.minimum, jnp.atan2),
    *(jnp.equal, jnp.not_equal, jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal, jnp.logaddexp, special.xlogy),
    lambda x, y: ((x > 0) & (y > 1)) | ~((x < y) ^ (y < 0)),
    lambda x, y: lax.pow(jnp.sign(x).astype(np.float32), (y > 0).astype(np.int32)),
    lambda x, y: lax.clamp(-1.0, x, jnp.abs(y)),
    lambda x, y: lax.select_n((x > 0).astype(int) + (y > 0), x, y, x * y),
]
MATRIX = np.random.default_rng(0).standard_normal((3, 4))
OF_VECTORS = [
    lambda p: jnp.sum(jnp.diff(p) ** 2) + p[-1] * p[0] + jnp.prod(p[::-1][:2]),
    lambda p: jnp.linalg.norm(MATRIX @ p) + jnp.einsum("ij,kj,j->ki", MATRIX, MATRIX, p).max(),
    lambda p: jnp.sum(jnp.cumsum(p) ** 3 * lax.cumsum(p, reverse=True)),
    lambda p: special.logsumexp(jnp.outer(p, p[:3]).T + MATRIX, axis=0).min(),
    lambda p: jnp.sum(jnp.concatenate([p, jnp.ones(2), jnp.stack(jnp.split(p, 2)).ravel()]) ** 2 * jnp.arange(10)),
    lambda p: jnp.sum(lax.pad(p, p[0], [(1, 2, 1)]) ** 3) * jnp.any(p > 0) * jnp.all(p < 9),
    lambda p: (p[:, None, None] * p[:, None] * jnp.broadcast_to(p[1], (4,))).sum((0, 2)) @ jnp.sin(p),
    lambda p: stats.beta.logpdf(jax.nn.sigmoid(p[0]), jnp.exp(p[1]), 9 * jnp.exp(p[2])) + stats.norm.logcdf(p[3]),
]


def assert_same(function, shared, by_row=(), **tolerance):
    with double_precision():
        found = interpreted(function, shared, by_row, calls=0)
        expected = jax.jit(function)(*shared, *by_row)
    assert found is not None
    for ours, xlas in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (xlas.shape, xlas.dtype)
        np.testing.assert_allclose(ours, xlas, **{"rtol": 1e-12, "atol": 1e-300} | tolerance)


@pytest.mark.parametrize("function", UNARY)
def test_functions_of_one_number_agree_at_the_edges(function):
    assert_same(function, (), (EDGES,))


@pytest.mark.parametrize("function", BINARY)
def test_functions_of_two_numbers_agree_at_the_edges(function):
    assert_same(function, (), (EDGES.repeat(len(EDGES)), np.tile(EDGES, len(EDGES))))


@pytest.mark.parametrize("function", OF_VECTORS)
def test_functions_of_vectors_and_their_derivatives_agree_alone_and_by_row(function):
    def derivatives(p):
        return function(p), jax.grad(function)(p), jax.jacfwd(jax.grad(function))(p), jnp.ones(2)

    points = np.random.default_rng(1).standard_normal((4, 5))
    assert_same(derivatives, (points[:, 0],), rtol=1e-9, atol=1e-11)
    assert_same(jax.vmap(derivatives, -1, -1), (), (points,), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.sort(x),
        lambda x: lax.broadcast_in_dim(x * MATRIX.T, (3, 4), (1, 0)),
        lambda x: lax.fori_loop(0, 3, lambda _, total: total * x, x),
        lambda x: jnp.abs(x * 1j + 1),
        lambda x: x.astype(jnp.bfloat16) * 3,
        lambda x: x.astype(int) // 2,
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    ],
)
def test_what_has_no_rule_is_compiled(function):
    x = np.array([3.0, -1.0, 2.0])
    with double_precision():
        assert interpreted(function, (x,)) is None
        assert np.array_equal(tiered(function)(x), jax.jit(function)(x))


def test_a_large_product_with_a_small_result_is_compiled():
    with double_precision():
        assert interpreted(lambda A: A.T @ A, (np.zeros((30_000, 20)),)) is None


def test_many_fits_with_a_kink_share_one_compiled_loop(compilations):
    t = np.linspace(0, 3, 31)
    u = 2 * np.exp(-t) + np.random.default_rng(0).normal(0, 0.01, 31)
    curve = jaxgd.fit_curve(lambda p, t: p[0] * jnp.exp(-p[1] * t), t, u, np.ones(2), loss="absolute")
    for call in (
        lambda: curve.summary("bootstrap", replicates=20),
        lambda: jaxgd.fit_path(t[:, None], u, "absolute", count=10),
    ):
        jax.clear_caches()
        compilations.clear()
        call()
        assert compilations.count("jit(scan_chunk)") == 1


def test_a_result_does_not_share_memory_with_a_constant():
    def function(x):
        return jnp.arange(3.0)

    with double_precision():
        interpreted(function, (1.0,))[:] = 7
        assert interpreted(function, (1.0,)).tolist() == [0, 1, 2]


X, Y = oracle.problem("logistic")
EVERYDAY = {
    "logistic": lambda: jaxgd.fit(X, Y, "logistic").summary().stderr,
    "own loss": lambda: jaxgd.fit(X, Y, lambda eta, y: -stats.norm.logcdf((2 * y - 1) * eta)).summary().stderr,
    "counts": lambda: jaxgd.fit(X, np.round(np.exp(X[:, 0] / X[:, 0].std() + Y)), "negative_binomial").summary().stderr,
    "quantile": lambda: jaxgd.fit(X[:, 1:], X[:, 0], jaxgd.losses.quantile(0.7)).coef,
    "lasso": lambda: jaxgd.fit_path(X, Y, cv=3).best.coef,
    "curve": lambda: jaxgd.fit_curve(lambda p, x: p[0] + p[1] * jnp.tanh(x), X[:, 0], Y, [0, 1]).summary().stderr,
    "function": lambda: jaxgd.minimize(lambda p: 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2, [-1.2, 1]).params,
}


@pytest.mark.parametrize("call", EVERYDAY)
def test_a_small_call_compiles_nothing_and_repeats_to_the_bit(call, compilations):
    jax.clear_caches()
    first = EVERYDAY[call]()
    assert compilations == []
    jaxgd.fit_path(X, Y, "logistic", cv=3)  # which compiles the loss for these very shapes
    assert np.array_equal(EVERYDAY[call](), first)
