"""Every kind of design gives the four products of the dense matrix that it stands for."""

import jax
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import sparse

from jaxgd._design.blocks import Data, Sums
from jaxgd._design.categorical import CategoricalMatrix, Factor
from jaxgd._design.numpy_rows import NumpyRows
from jaxgd._design.scaling import Basis, Scaling

ROWS = 9000


def matrices(random, width):
    codes, values = random.integers(-1, 20, (2, ROWS)), random.standard_normal((2, ROWS))
    factors = [Factor(codes[0], np.r_[1:21, width]), Factor(codes[1], np.r_[width, 21:40, width], values[0])]
    coded = CategoricalMatrix((ROWS, width), {0: values[1] + 50}, factors)
    dense = np.zeros((ROWS, width + 1))
    dense[:, 0] = values[1] + 50
    dense[np.arange(ROWS), factors[0].columns[codes[0]]] = 1
    dense[np.arange(ROWS), factors[1].columns[codes[1]]] = values[0]
    dense = dense[:, :width].copy()
    return dense, [dense, np.asfortranarray(dense), coded, coded.tocsr(), sparse.csr_array(dense)]


def products(coef, block):
    design, weights = block.design, block.weights[None]
    return Sums([design.rmatvec(weights * design.matvec(coef)), design.gram_diagonal(weights), design.gram(weights)])


@pytest.mark.parametrize("seed", range(6))
def test_products(seed):
    random, width = np.random.default_rng(seed), 40 + seed
    dense, kinds = matrices(random, width)
    weights = [np.ones(ROWS), random.random(ROWS), 1.0 * (np.arange(ROWS) % 500 == 499)][seed % 3]
    basis = Basis(np.array([3, 0]), random.standard_normal((width, 2)), np.array([0.5, 1])) if seed > 2 else None
    scaling = Scaling(dense.mean(0), 2.0 ** random.integers(-3, 3, width), basis)
    coef = random.standard_normal((width, 2))
    Z = (dense - scaling.centre) * scaling.inv_scale
    if basis:
        Z[:, basis.columns] = Z @ basis.mix + basis.shift
    gram = (Z.T * weights) @ Z
    for X in kinds:
        with jax.enable_x64(True):
            found = NumpyRows(Data(X, np.zeros(ROWS), weights)).sum_blocks(Partial(products, coef), scaling).totals
        for each, expected in zip(found, [coef.T @ gram, [gram.diagonal()], [gram]], strict=True):
            assert_allclose(each, expected, rtol=1e-9, atol=1e-8)
