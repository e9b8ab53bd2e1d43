"""The inverse of a Hessian that may be singular."""

from typing import NamedTuple

import numpy as np

from jaxgd._core.tolerances import NEGLIGIBLE_SHARE
from jaxgd._fitting.problem import Problem
from jaxgd._solvers.cholesky import cholesky

SINGULAR = 1e-12  # a smaller eigenvalue of a Hessian with a unit diagonal counts as 0


class Inverse(NamedTuple):
    """The inverse of a Hessian, over the directions in which it has curvature."""

    matrix: np.ndarray
    flat: np.ndarray  # as rows, the directions with no curvature, which `matrix` leaves out
    least: float  # about the smallest eigenvalue, on a unit diagonal


def invert(hessian: np.ndarray, free: np.ndarray, singular: float = SINGULAR) -> Inverse:
    """Return the inverse of the `free` rows and columns, with zeros elsewhere."""
    size = len(hessian)
    diagonal = np.abs(hessian.diagonal()[free])
    inv_scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))
    scaled = np.nan_to_num(hessian[np.ix_(free, free)] * inv_scale * inv_scale[:, None], posinf=0, neginf=0)
    inverse = np.zeros((size, size))
    flat = np.zeros((0, size))
    least = 1.0
    if free.any():
        scaled_inverse = cholesky(scaled).inverse()
        least = 1 / scaled_inverse.diagonal().max()
        if not least > singular:
            values, vectors = np.linalg.eigh(scaled)
            kept = values > singular
            least = 0.0
            scaled_inverse = vectors[:, kept] / values[kept] @ vectors[:, kept].T
            flat = np.zeros((np.count_nonzero(~kept), size))
            flat[:, free] = vectors[:, ~kept].T * inv_scale
        inverse[np.ix_(free, free)] = scaled_inverse * inv_scale * inv_scale[:, None]
    return Inverse(inverse, flat, least)


def undetermined(problem: Problem, flat: np.ndarray) -> np.ndarray:
    """Mark the user's parameters that move along any of the directions that are the rows of `flat`."""
    moves = np.abs(problem.to_user(flat)) / problem.spec.layout.per_column(problem.scaling.inv_scale, elsewhere=1)
    largest = np.abs(flat).max(axis=1, keepdims=True)
    return (moves > NEGLIGIBLE_SHARE * largest).any(axis=0)
