"""A new penalty, solver or kind of matrix is one class, given to `fit` as it is."""

import jax
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxgd
from jaxgd._core.backend import namespace
from jaxgd._design.blocks import Dense
from jaxgd._design.matrix import DesignMatrix
from jaxgd._solvers.base import Solver, State, take_blindly
from jaxgd.penalties import Term, pytree

X, Y = oracle.problem("logistic")
X = X * np.geomspace(0.3, 30, X.shape[1])
PRIOR = np.linspace(-0.1, 0.1, X.shape[1])


@pytree
class NearPrior(Term):
    strength: float
    prior: np.ndarray

    def change(self, x, z):
        return self.strength * (abs(z - self.prior) - abs(x - self.prior)).sum(-1)

    def gradient(self, x):
        return self.strength * namespace(x).sign(x - self.prior)

    def pinned(self, x):
        return x == self.prior

    def resist(self, x, gradient):
        return gradient - self.pinned(x) * namespace(x, gradient).clip(gradient, -self.strength, self.strength)

    def reach(self, x, step):
        xp = namespace(x, step)
        return xp.where((self.prior - x) * step > 0, (self.prior - x) / step, xp.inf).min()

    def project(self, x, z, slope):
        xp = namespace(z)
        return xp.where((z - self.prior) * xp.where(self.pinned(x), -slope, x - self.prior) <= 0, self.prior, z)


@pytree
class Quadratic(Term):
    matrix: np.ndarray

    def change(self, x, z):
        return ((z - x) @ self.matrix * (z + x)).sum(-1) / 2

    def gradient(self, x):
        return self.matrix @ x

    def hessian(self, x):
        return self.matrix

    def bend(self, x, z):
        return self.matrix @ (z - x)


ROUTES = {
    "default": lambda **given: jaxgd.fit(X, Y, "logistic", **given).coef,
    "Newton": lambda **given: jaxgd.fit(X, Y, "logistic", solver=jaxgd.Newton(), **given).coef,
    "LBFGS": lambda **given: jaxgd.fit(X, Y, "logistic", solver=jaxgd.LBFGS(), tol=1e-13, **given).coef,
    "batches": lambda **given: jaxgd.fit_batches(lambda: [(X, Y)] * 400, "logistic", **given).coef,
    "jit": lambda **given: jax.jit(lambda X: jaxgd.fit(X, Y, "logistic", **given).coef)(X),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_penalty_with_kinks_is_a_lasso_about_an_offset(route):
    expected = PRIOR + jaxgd.fit(X, Y, "logistic", offset=X @ PRIOR, l1=0.2).coef
    assert 0 < np.sum(expected == PRIOR) < len(PRIOR)
    with jax.enable_x64(True):
        coef = np.asarray(ROUTES[route](penalty=NearPrior(0.2, PRIOR)))
    assert_allclose(coef, expected, atol=1e-6)
    assert ((coef == PRIOR) == (expected == PRIOR)).all()


def test_a_smooth_penalty_meets_the_normal_equations():
    differences = np.diff(np.eye(X.shape[1]), axis=0)
    matrix, centred = differences.T @ differences, X - X.mean(0)
    model = jaxgd.fit(X, Y, penalty=Quadratic(matrix))
    assert_allclose(model.coef, np.linalg.solve(centred.T @ centred / len(X) + matrix, Y @ centred / len(X)), atol=1e-9)
    assert model.summary(replicates=20).cov == "bootstrap"


def test_a_penalty_that_is_no_term_or_is_not_convex():
    with pytest.raises(jaxgd.InputError, match="give l1 or l2"):
        jaxgd.fit(X, Y, penalty="l2")
    with pytest.raises(jaxgd.JaxgdError):
        jaxgd.fit(X, Y, penalty=Quadratic(-1e4 * np.eye(X.shape[1])))


def test_a_solver():
    @pytree
    class Halves(Solver):
        default_steps = 5000

        def init(self, params):
            return State.first(params, ())

        def step(self, state, evaluation, task):
            slope = evaluation.gradient
            return take_blindly(state, evaluation, slope, state.query.params - slope / 2, ())

    assert_allclose(jaxgd.fit(X, Y, "logistic", solver=Halves()).coef, oracle.newton("logistic", X, Y)[0], atol=1e-4)


class Banded(DesignMatrix):
    """Row i holds two values, from column first[i] on."""

    def __init__(self, first, values):
        self.first, self.values, self.shape = first, values, (len(first), 12)

    def rows(self, chosen):
        return type(self)(self.first[chosen], self.values[chosen])

    def tocsr(self):
        columns = self.first[:, None] + np.arange(2)
        return sparse.csr_array((self.values.ravel(), columns.ravel(), 2 * np.arange(len(columns) + 1)), self.shape)


class WithProducts(Banded):
    def products(self):
        return Dense(self.toarray(), 0)


@pytest.mark.parametrize("kind", [Banded, WithProducts])
@pytest.mark.parametrize("rows", [300, 20_000])
def test_a_kind_of_matrix(kind, rows):
    random = np.random.default_rng(rows)
    matrix = kind(random.integers(0, 11, rows), random.normal(1, 1, (rows, 2)))
    dense = matrix.toarray()
    y = random.poisson(np.exp(dense @ np.linspace(-0.3, 0.3, 12)))
    expected, model = jaxgd.fit(dense, y, "poisson"), jaxgd.fit(matrix, y, "poisson")
    assert_allclose(model.coef, oracle.newton("poisson", dense, y)[0], atol=1e-6)
    assert_allclose(model.predict(matrix), expected.predict(dense), rtol=1e-5)
    assert_allclose(model.summary().stderr, expected.summary().stderr, rtol=1e-5)
    assert_allclose(jaxgd.fit_batches(lambda: [(matrix, y)], "poisson").coef, expected.coef, atol=1e-6)
