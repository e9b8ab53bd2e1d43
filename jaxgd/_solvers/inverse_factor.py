"""A matrix M with M' M = H^-1, kept up to date as H gains and loses rows and columns."""

import numpy as np

from jaxgd._solvers.cholesky import cholesky

INDEPENDENT = 1e-9  # the least share of its squared length that a new column must add


class InverseFactor:
    def __init__(self) -> None:
        self._space, self._size = np.zeros((64, 64)), 0

    @property
    def _matrix(self) -> np.ndarray:
        return self._space[: self._size, : self._size]

    def half(self, vectors: np.ndarray) -> np.ndarray:
        return self._matrix @ vectors

    def solve(self, vector: np.ndarray) -> np.ndarray:
        return self.half(vector) @ self._matrix

    def extend(self, cross: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Border H with these blocks. Returns which columns were taken: the leading ones that are independent."""
        overlap = self.half(cross)
        rest = own - overlap.T @ overlap
        taken = rest.diagonal() > INDEPENDENT * own.diagonal()
        if len(taken) == 1 and taken[0]:  # the usual case along a fine grid
            self._border(overlap, rest**-0.5)
            return taken
        while taken.any():
            lower = cholesky(rest, free=taken).lower
            if (lower.diagonal() ** 2 > INDEPENDENT * own.diagonal()[taken]).all():
                self._border(overlap[:, taken], np.linalg.inv(np.tril(lower)))
                break
            taken[np.flatnonzero(taken)[taken.sum() // 2 :]] = False
        return taken

    def _border(self, overlap: np.ndarray, corner: np.ndarray) -> None:
        old, new = self._size, self._size + len(corner)
        if new > len(self._space):
            self._space = np.pad(self._matrix, (0, new + new // 2 - old))
        self._space[old:new, :old] = -corner @ overlap.T @ self._matrix
        self._space[:old, old:new], self._space[old:new, old:new], self._size = 0, corner, new

    def remove(self, place: int) -> None:
        """The last row and column of H take this one's place."""
        matrix = self._matrix
        mirror = matrix[:, place].copy()
        # A reflection leaves M' M as it is, and can gather the column into the last row, which then goes.
        if mirror[:-1].any():
            mirror[-1] += np.copysign(np.linalg.norm(mirror), mirror[-1])
            matrix -= np.outer(mirror * (2 / (mirror @ mirror)), mirror @ matrix)
        matrix[:, place] = matrix[:, -1]
        self._size -= 1
