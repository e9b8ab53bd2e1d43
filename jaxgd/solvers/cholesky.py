"""Cholesky factors without the checks and copies of jax.scipy. A failed one is all NaN."""

from jax import lax

from jaxgd.arrays import Array


def cholesky(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def half_solve(factor: Array, vector: Array, transposed: bool = False) -> Array:
    return lax.linalg.triangular_solve(factor, vector[:, None], left_side=True, lower=True, transpose_a=transposed)[
        :, 0
    ]


def solve_factored(factor: Array, vector: Array) -> Array:
    return half_solve(factor, half_solve(factor, vector), transposed=True)
