"""The minimum of a quadratic model plus an L1 penalty, on the host, for a run of steps that share one Hessian."""

from typing import NamedTuple

import numpy as np

from jaxgd._core.backend import plus_diagonal
from jaxgd._core.nonsmooth import L1, Nonsmooth
from jaxgd._solvers.active_set import Faces, solve_by_active_sets, solve_by_full_steps
from jaxgd._solvers.cholesky import rounding_floor

_CONCAVITY_SHARES = (1, 0.95, 0.85, 0.65, 0.35, 0)  # that are tried in turn, until the model has a minimum


class Minimum(NamedTuple):
    """Where a step leads."""

    target: np.ndarray
    gap: float  # how much lower the model is there
    is_exact: bool  # the model had all its concavity


class QuadraticModel:
    """A positive semidefinite Hessian plus a diagonal, which may be negative. It keeps its last factors."""

    def __init__(self, hessian: np.ndarray, added: np.ndarray) -> None:
        self.added = added
        diagonal = hessian.diagonal() + np.maximum(added, 0)
        self._inv_scale = np.where(diagonal > 0, diagonal, 1) ** -0.5
        self._scaled = hessian * self._inv_scale * self._inv_scale[:, None]
        self._faces: dict[float, Faces] = {}

    def _with_concavity(self, share: float) -> Faces:
        if share not in self._faces:
            added = np.where(self.added < 0, share, 1) * self.added
            self._faces[share] = Faces(plus_diagonal(self._scaled, added * self._inv_scale**2 + rounding_floor(added)))
        return self._faces[share]

    def times(self, vector: np.ndarray) -> np.ndarray:
        """Return the matrix times a vector."""
        return self._scaled @ (vector / self._inv_scale) / self._inv_scale + self.added * vector

    def minimum(self, x: np.ndarray, gradient: np.ndarray, l1: np.ndarray) -> Minimum:
        """Return the minimum, with as much concavity as leaves one. Less of it gives a shorter, safer step."""
        penalty = Nonsmooth((L1(l1),))
        for share in _CONCAVITY_SHARES if (self.added < 0).any() else [1]:
            faces = self._with_concavity(share)
            if found := solve_by_full_steps(x, gradient, faces, self._inv_scale, penalty):
                break
        else:
            found = solve_by_active_sets(x, gradient, faces.matrix, self._inv_scale, penalty, 0.0)[:2]
        return Minimum(np.asarray(found[0]), float(found[1]), share == 1)
