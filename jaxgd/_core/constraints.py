"""SciPy's constraint objects, checked; and linear constraints as one matrix."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxgd._core.arrays import allows_no_value, pytree, real_array, reject, static
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.errors import InputError, listed

MOST_CELLS = 50_000_000  # of a linear constraint's matrix, which is held dense
_HELD = 1e-8  # of the size of a row's terms: how far beyond a limit a solution may be
_ACTIVE = 1e-10  # of the size of a row's terms: how near a limit counts as on it


class Given(NamedTuple):
    """One of the user's constraints: lower <= matrix @ x <= upper, or lower <= function(params) <= upper."""

    name: str
    matrix: np.ndarray | None
    function: Callable | None
    lower: np.ndarray
    upper: np.ndarray

    def limits(self, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper limit of each row."""
        if not {self.lower.size, self.upper.size} <= {1, n_rows}:
            count = max(self.lower.size, self.upper.size)
            raise InputError(f"{self.name} has {n_rows} row(s), but {count} limits")
        lower, upper = (np.broadcast_to(side.ravel(), n_rows) for side in (self.lower, self.upper))
        is_empty = allows_no_value(lower, upper)
        if is_empty.any():
            row = is_empty.argmax()
            raise InputError(f"row {row} of {self.name} allows no value: {lower[row]} to {upper[row]}")
        return lower, upper


def read_constraints(constraints: PyTree, n_columns: int) -> list[Given]:
    """Return each of the constraints, which are one object or a list. SciPy is not imported to recognise them."""
    if not isinstance(constraints, list | tuple):
        return [] if constraints is None else [_read("constraints", constraints, n_columns)]
    return [_read(f"constraints[{index}]", each, n_columns) for index, each in enumerate(constraints)]


def _read(name: str, given: PyTree, n_columns: int) -> Given:
    if not (hasattr(given, "lb") and (hasattr(given, "A") or hasattr(given, "fun"))):
        raise InputError(
            f"{name} must be a scipy.optimize.LinearConstraint or NonlinearConstraint, not {type(given).__name__}"
        )
    if np.any(getattr(given, "keep_feasible", False)):
        raise InputError(
            f"{name} has keep_feasible, but only bounds are kept at every step. Use bounds, or leave it out"
        )
    lower, upper = (real_array(f"a limit of {name}", side).astype(float) for side in (given.lb, given.ub))
    if hasattr(given, "fun"):
        return Given(name, None, given.fun, lower, upper)
    n_rows, width = given.A.shape
    if width != n_columns:
        raise InputError(f"{name} has {width} column(s), but needs one for each of {n_columns} parameter(s)")
    if n_rows * width > MOST_CELLS:
        raise InputError(f"{name} has {n_rows * width:,} cells; the limit is {MOST_CELLS:,}")
    matrix = real_array(name, given.A.toarray() if hasattr(given.A, "toarray") else given.A).astype(float)
    reject(name, matrix, ~np.isfinite(matrix), "it must be finite")
    return Given(name, matrix, None, lower, upper)


class RowNames(NamedTuple):
    """Which constraint each row is from."""

    names: tuple[str, ...]
    counts: tuple[int, ...]

    def of(self, marked: np.ndarray) -> str:
        """List the marked rows."""
        rows = (
            name if count == 1 else f"row {row} of {name}"
            for name, count in zip(self.names, self.counts, strict=True)
            for row in range(count)
        )
        return listed(row for row, mark in zip(rows, marked, strict=True) if mark)

    def unmet(self, marked: np.ndarray) -> str:
        """Return the sentence that says which rows contradict each other."""
        return f"Together with any other constraints and bounds, {self.of(marked)} cannot be met."


def stacked_rows(constraints: Sequence[Given], counts: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, RowNames]:
    """Return the lower limits, the upper limits and the names of all the rows, given how many each constraint has."""
    lower, upper = map(np.concatenate, zip(*map(Given.limits, constraints, counts), strict=True))
    return lower, upper, RowNames(tuple(each.name for each in constraints), counts)


@pytree
class Polyhedron:
    """The points x with lower <= matrix @ x <= upper. Its methods run on the host."""

    matrix: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    names: RowNames = static()

    @classmethod
    def of(cls, constraints: Sequence[Given]) -> "Polyhedron":
        matrices = [each.matrix for each in constraints if each.matrix is not None]
        return cls(np.vstack(matrices), *stacked_rows(constraints, tuple(map(len, matrices))))

    @property
    def is_equality(self) -> np.ndarray:
        return self.lower == self.upper

    def margin(self, x: Array) -> np.ndarray:
        """Return how far each row may be from a limit at x, and count as on it."""
        return _ACTIVE * np.abs(self.matrix).sum(1) * float(np.abs(x)[self.matrix.any(0)].max(initial=0))

    def active(self, x: Array) -> np.ndarray:
        """Mark the rows that are on a limit at x, or beyond it."""
        rows = self.matrix @ x
        margin = self.margin(x)
        return (rows <= self.lower + margin) | (rows >= self.upper - margin)

    def contains(self, x: np.ndarray, typical: float) -> bool:
        """Return whether each row holds, to rounding in its own terms or in entries of a `typical` size."""
        rows = self.matrix @ x
        typical = typical if np.isfinite(typical) else np.abs(x).max()  # a loss with a kink has no residual scale
        allowed = np.abs(self.matrix) @ (_HELD * np.abs(x) + _ACTIVE * typical)
        return bool(((self.lower - allowed <= rows) & (rows <= self.upper + allowed)).all())

    def max_step(self, x: Array, step: Array) -> float:
        """Return the multiple of `step` at which x leaves: the ratio test."""
        change = self.matrix @ step
        moves = np.abs(change) > self.margin(step)
        room = np.where(change > 0, self.upper, self.lower) - self.matrix @ x
        return max(float(np.min(room[moves] / change[moves], initial=np.inf)), 0.0)

    def stiffness(self, rows: np.ndarray, diagonal: Array) -> np.ndarray:
        """Return a Hessian for staying on these rows, in which each has about the curvature of `diagonal`."""
        normals = self.matrix[rows]
        curvature = np.abs(diagonal)
        floor = np.finfo(float).eps * curvature.max() or 1.0
        lengths = (normals**2 / np.maximum(curvature, floor)).sum(1)
        return normals.T @ (normals / np.where(lengths > 0, lengths, 1)[:, None])
