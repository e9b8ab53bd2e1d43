"""Cholesky factors, H = L L', without the checks and copies of the usual wrappers. A failed one is all NaN."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.arrays import epsilon
from jaxgd._core.backend import Array, Scalar, namespace, plus_diagonal

NUMPY_SIZE = 64  # NumPy factors matrices up to this size. SciPy is a little quicker, but takes 0.1 s to import
_ENTRY_ULPS = 8  # the rounding of the matrix's own entries, before that of the factorisation


class Cholesky(NamedTuple):
    """The factor of a matrix's `free` rows and columns. Vectors are zero elsewhere, going in and coming out."""

    lower: Array  # NumPy leaves the other rows out; compiled code, whose shapes are fixed, makes them the identity's
    free: Array | None = None

    def half_solve(self, vectors: Array, transposed: bool = False) -> Array:
        """Return L^-1 v, or L'^-1 v, for one vector or for several as rows."""
        lower, free = self
        if namespace(lower, vectors) is not np:
            rows = jnp.atleast_2d(vectors if free is None else jnp.where(free, vectors, 0))
            found = lax.linalg.triangular_solve(lower, rows.T, left_side=True, lower=True, transpose_a=transposed)
            return found.T.reshape(vectors.shape)
        if free is not None:
            solved = np.zeros(vectors.shape)
            solved[..., free] = Cholesky(lower).half_solve(vectors[..., free], transposed)
            return solved
        if len(lower) > NUMPY_SIZE:
            each = [_linalg().blas.dtrsv(lower, row, lower=1, trans=transposed) for row in np.atleast_2d(vectors)]
            return np.reshape(each, vectors.shape)
        if transposed:  # a general solver does plain substitution on an upper triangle
            return np.linalg.solve(lower.T, vectors.T).T
        return np.linalg.solve(lower[::-1, ::-1], vectors.T[::-1])[::-1].T

    def solve(self, vectors: Array) -> Array:
        """Return H^-1 v."""
        return self.half_solve(self.half_solve(vectors), transposed=True)

    def inverse(self) -> np.ndarray:
        """Return H^-1, on the host, for a factor of the whole matrix."""
        if len(self.lower) <= NUMPY_SIZE:
            half = np.asarray(self.half_solve(np.eye(len(self.lower))))
            return half @ half.T
        lower = np.tril(_linalg().lapack.dpotri(self.lower, lower=1)[0])
        return lower + np.tril(lower, -1).T


def cholesky(matrix: Array, ridge: Scalar | None = None, free: Array | None = None) -> Cholesky:
    """Factorise `matrix` with `ridge` added to its diagonal."""
    on_host = namespace(matrix, ridge, free) is np
    if on_host and free is not None:
        matrix = matrix.compress(free, 0).compress(free, 1)
    if ridge is not None:
        matrix = plus_diagonal(matrix, ridge)
    if on_host:
        return Cholesky(_host_factor(matrix), free)
    if free is not None:
        matrix = jnp.where(free & free[:, None], matrix, jnp.eye(len(matrix), dtype=matrix.dtype))
    return Cholesky(lax.linalg.cholesky(jnp.asarray(matrix), symmetrize_input=False), free)


def _host_factor(matrix: Array) -> np.ndarray:
    if len(matrix) > NUMPY_SIZE:
        lower, failed = _linalg().lapack.dpotrf(matrix.T, lower=1, clean=0)
        return np.full_like(lower, np.nan) if failed else lower
    try:
        return np.linalg.cholesky(matrix.T)
    except np.linalg.LinAlgError:
        return np.full(matrix.shape, np.nan)


def rounding_floor(x: Array) -> float:
    """Return the size of the eigenvalues that rounding gives a singular matrix of unit diagonal, with a row per x."""
    return epsilon(x) * (_ENTRY_ULPS + len(x))


def linear_solver(matrix: Array) -> Callable[[Array], Array]:
    """Return the quickest way to solve with a positive definite matrix. With any other it may raise `LinAlgError`."""
    return cholesky(matrix).solve if len(matrix) > NUMPY_SIZE else partial(np.linalg.solve, matrix)


@cache
def _linalg() -> ModuleType:
    return import_module("scipy.linalg")
