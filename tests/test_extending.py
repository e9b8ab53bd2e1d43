"""A new solver or kind of matrix is one class, given to `fit` as it is. Penalties are in test_custom_penalties."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxgd
from jaxgd._design.blocks import Dense


def test_a_solver():
    @jaxgd.pytree
    class Halves(jaxgd.Solver):
        def init(self, params):
            return jaxgd.SolverState.first(params, memory=())

        def step(self, state, evaluation, task):
            return state.accept(
                evaluation, evaluation.gradient, state.query.params - evaluation.gradient / 2, memory=()
            )

    X, y = oracle.problem("logistic")
    X = X * np.geomspace(0.3, 30, X.shape[1])
    model = jaxgd.fit(X, y, "logistic", solver=Halves())
    assert model.method == "Halves"
    assert_allclose(model.coef, oracle.newton("logistic", X, y)[0], atol=1e-4)


class Banded(jaxgd.DesignMatrix):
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
