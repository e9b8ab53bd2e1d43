"""The inverse of a Hessian that may be singular."""

from typing import NamedTuple

import numpy as np

from jaxgd._fitting.problem import Problem
from jaxgd._solvers.cholesky import cholesky

SINGULAR = 1e-12  # of a Hessian with a unit diagonal


class Inverse(NamedTuple):
    matrix: np.ndarray
    flat: np.ndarray  # as rows, the directions with no curvature, which `matrix` leaves out
    least: float  # about the smallest eigenvalue, on a unit diagonal


def invert(hessian: np.ndarray, free: np.ndarray, singular: float = SINGULAR) -> Inverse:
    """Of the `free` rows and columns; zero elsewhere."""
    from scipy.linalg import lapack

    size, diagonal = len(hessian), np.abs(hessian.diagonal()[free])
    inv_scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))
    scaled = np.nan_to_num(hessian[np.ix_(free, free)] * inv_scale * inv_scale[:, None], posinf=0, neginf=0)
    inverse, flat, least = np.zeros((size, size)), np.zeros((0, size)), 1.0
    if free.any():
        lower = np.tril(lapack.dpotri(cholesky(scaled).lower, lower=1)[0])
        found, least = lower + np.tril(lower, -1).T, 1 / lower.diagonal().max()
        if not least > singular:
            values, vectors = np.linalg.eigh(scaled)
            kept, least = values > singular, 0.0
            found, flat = vectors[:, kept] / values[kept] @ vectors[:, kept].T, np.zeros((int(np.sum(~kept)), size))
            flat[:, free] = vectors[:, ~kept].T * inv_scale
        inverse[np.ix_(free, free)] = found * inv_scale * inv_scale[:, None]
    return Inverse(inverse, flat, least)


def undetermined(problem: Problem, flat: np.ndarray) -> np.ndarray:
    """Which of the user's parameters move along these directions."""
    sizes = np.abs(problem.leave(flat)) / problem.spec.layout.per_column(problem.model.scaling.inv_scale, 1)
    return (sizes > 1e-5 * np.abs(flat).max(axis=1, keepdims=True)).any(axis=0)
