"""A matrix M with M' M = H^-1, kept up to date as H gains and loses rows and columns.

Each change costs products with M alone: bordering to add columns, and a Householder reflection to remove one.
"""

import numpy as np

from jaxgd._core import tolerances
from jaxgd._solvers.cholesky import cholesky

_FIRST_CAPACITY = 64  # it grows by half when full


class InverseFactor:
    """M, in the corner of a larger array, so that it seldom has to move."""

    def __init__(self) -> None:
        self._space = np.zeros((_FIRST_CAPACITY, _FIRST_CAPACITY))
        self._size = 0

    @property
    def _matrix(self) -> np.ndarray:
        return self._space[: self._size, : self._size]

    def half_solve(self, vectors: np.ndarray) -> np.ndarray:
        """Return M v, for one vector or for several as columns."""
        return self._matrix @ vectors

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Return H^-1 v."""
        return self.half_solve(vector) @ self._matrix

    def extend(self, cross: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Border H with these blocks. Return which columns were taken: the leading ones that are independent."""
        overlap = self.half_solve(cross)
        schur_complement = own - overlap.T @ overlap
        least_pivots = tolerances.SINGULAR_PIVOT * own.diagonal()
        taken = schur_complement.diagonal() > least_pivots
        if len(taken) == 1 and taken[0]:  # the usual case along a fine grid
            self._border(overlap, 1 / np.sqrt(schur_complement))
            return taken
        while taken.any():
            lower = cholesky(schur_complement, free=taken).lower
            if (lower.diagonal() ** 2 > least_pivots[taken]).all():
                self._border(overlap[:, taken], np.linalg.inv(np.tril(lower)))
                break
            taken[np.flatnonzero(taken)[taken.sum() // 2 :]] = False
        return taken

    def _border(self, overlap: np.ndarray, corner: np.ndarray) -> None:
        old = self._size
        new = old + len(corner)
        if new > len(self._space):
            self._space = np.pad(self._matrix, (0, new + new // 2 - old))
        self._space[old:new, :old] = -corner @ overlap.T @ self._matrix
        self._space[:old, old:new] = 0
        self._space[old:new, old:new] = corner
        self._size = new

    def remove(self, place: int) -> None:
        """Remove a row and column of H. The last ones take their place."""
        matrix = self._matrix
        normal = matrix[:, place].copy()
        # A reflection leaves M' M as it is, and can gather the column into the last row, which then goes.
        if normal[:-1].any():
            normal[-1] += np.copysign(np.linalg.norm(normal), normal[-1])
            matrix -= np.outer(normal * (2 / (normal @ normal)), normal @ matrix)
        matrix[:, place] = matrix[:, -1]
        self._size -= 1
