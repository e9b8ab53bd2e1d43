"""The inverse of a Hessian that may be singular."""

from typing import NamedTuple

import numpy as np

from jaxgd._core.tolerances import NEGLIGIBLE_SHARE
from jaxgd._fitting.problem import Problem
from jaxgd._solvers.cholesky import cholesky

SINGULAR = 1e-12  # a smaller eigenvalue of a Hessian with a unit diagonal counts as 0
_DEPENDENT_NORMAL = 1e-12  # as does a smaller singular value of the constraints' unit normals


class Inverse(NamedTuple):
    """The inverse of a Hessian, over the directions in which it has curvature."""

    matrix: np.ndarray
    flat: np.ndarray  # as rows, the directions with no curvature, which `matrix` leaves out
    least: float  # about the smallest eigenvalue, on a unit diagonal
    determined: np.ndarray  # marks the parameters that constraints leave no room to move


def invert(
    hessian: np.ndarray, free: np.ndarray, singular: float = SINGULAR, normals: np.ndarray | None = None
) -> Inverse:
    """Return the inverse of the `free` rows and columns, with zeros elsewhere.

    With `normals`, the gradients of some constraints as rows, it is Z (Z'HZ)^-1 Z' for a basis Z of their null space.
    """
    size = len(hessian)
    diagonal = np.abs(hessian.diagonal()[free])
    inv_scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))
    scaled = np.nan_to_num(hessian[np.ix_(free, free)] * inv_scale * inv_scale[:, None], posinf=0, neginf=0)
    determined = np.zeros(size, bool)
    if normals is None or not normals[:, free].any():
        scaled_inverse, scaled_flat, least = _pseudo_inverse(scaled, singular)
    else:
        basis = _null_space(normals[:, free] * inv_scale)
        reduced_inverse, reduced_flat, least = _pseudo_inverse(basis.T @ scaled @ basis, singular)
        scaled_inverse = basis @ reduced_inverse @ basis.T
        scaled_flat = reduced_flat @ basis.T
        determined[free] = np.linalg.norm(basis, axis=1) < _DEPENDENT_NORMAL
    inverse = np.zeros((size, size))
    inverse[np.ix_(free, free)] = scaled_inverse * inv_scale * inv_scale[:, None]
    flat = np.zeros((len(scaled_flat), size))
    flat[:, free] = scaled_flat * inv_scale
    return Inverse(inverse, flat, least, determined)


def _pseudo_inverse(scaled: np.ndarray, singular: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the first three fields of an `Inverse`, for a matrix with about a unit diagonal."""
    if not len(scaled):
        return scaled, scaled, 1.0
    inverse = cholesky(scaled).inverse()
    least = 1 / inverse.diagonal().max()
    if least > singular:
        return inverse, scaled[:0], least
    values, vectors = np.linalg.eigh(scaled)
    kept = values > singular
    return vectors[:, kept] / values[kept] @ vectors[:, kept].T, vectors[:, ~kept].T, 0.0


def _null_space(normals: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis, as columns."""
    normals = normals[normals.any(axis=1)]
    _, values, vectors = np.linalg.svd(normals / np.linalg.norm(normals, axis=1, keepdims=True))
    return vectors[np.count_nonzero(values > _DEPENDENT_NORMAL * values[0]) :].T


def undetermined(problem: Problem, flat: np.ndarray) -> np.ndarray:
    """Mark the user's parameters that move along any of the directions that are the rows of `flat`."""
    moves = np.abs(problem.to_user(flat)) / problem.spec.layout.per_column(problem.scaling.inv_scale, elsewhere=1)
    largest = np.abs(flat).max(axis=1, keepdims=True)
    return (moves > NEGLIGIBLE_SHARE * largest).any(axis=0)
