"""Cholesky factors without the checks and copies of the usual wrappers. A failed one is all NaN."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.arrays import epsilon
from jaxgd.xp import Array, host, namespace, plus_diagonal

NUMPY_SIZE = 64  # NumPy factors matrices up to this size. SciPy is a little quicker, but takes 0.1 s to import


class Factor(NamedTuple):
    """Of a matrix's `free` rows and columns. Vectors are zero elsewhere, going in and coming out."""

    lower: Array  # NumPy leaves the other rows out; compiled code, whose shapes are fixed, makes them the identity's
    free: Array | None = None

    def half_solve(self, vector: Array, transposed: bool = False) -> Array:
        if namespace(self.lower, vector) is not host:
            vector = vector if self.free is None else jnp.where(self.free, vector, 0)
            return lax.linalg.triangular_solve(
                self.lower, vector[:, None], left_side=True, lower=True, transpose_a=transposed
            )[:, 0]
        if self.free is None and len(vector) > NUMPY_SIZE:
            return _linalg().blas.dtrsv(self.lower, vector, lower=1, trans=transposed)
        if self.free is None:  # a general solver does plain substitution on an upper triangle
            if transposed:
                return np.linalg.solve(self.lower.T, vector)
            return np.linalg.solve(self.lower[::-1, ::-1], vector[::-1])[::-1]
        solved = np.zeros(len(vector))
        if len(self.lower):
            solved[self.free] = Factor(self.lower).half_solve(vector[self.free], transposed)
        return solved

    def solve(self, vector: Array) -> Array:
        return self.half_solve(self.half_solve(vector), transposed=True)


def cholesky(matrix: Array, ridge: Array = None, free: Array | None = None) -> Factor:
    """Of `matrix` with `ridge` added to its diagonal."""
    xp = namespace(matrix, ridge, free)
    if xp is host and free is not None:
        matrix = matrix.compress(free, 0).compress(free, 1)
    if ridge is not None:
        matrix = plus_diagonal(matrix, ridge)
    if xp is not host:
        if free is not None:
            matrix = jnp.where(free & free[:, None], matrix, jnp.eye(len(matrix), dtype=matrix.dtype))
        return Factor(lax.linalg.cholesky(matrix, symmetrize_input=False), free)
    if len(matrix) > NUMPY_SIZE:
        lower, failed = _linalg().lapack.dpotrf(matrix.T, lower=1, clean=0)
        return Factor(np.full_like(lower, np.nan) if failed else lower, free)
    try:
        return Factor(np.linalg.cholesky(matrix.T), free)
    except np.linalg.LinAlgError:
        return Factor(np.full_like(matrix, np.nan), free)


def rounding_floor(x: Array) -> float:
    """The rounding in a singular matrix of unit diagonal, for these parameters."""
    return epsilon(x) * (8 + len(x))


def solver(matrix: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The quickest way to solve with a positive definite matrix. With any other it may raise `LinAlgError`."""
    return cholesky(matrix).solve if len(matrix) > NUMPY_SIZE else partial(np.linalg.solve, matrix)


@cache
def _linalg() -> Any:
    from scipy import linalg

    return linalg
