"""The minimum of a convex quadratic plus L1, group and bound terms within a polyhedron, on the host.

Each row a'z of the polyhedron gets a slack variable s that lies within the row's limits. The method of multipliers then
enforces a'z = s (Nocedal and Wright, Numerical Optimization, section 17.4), and each of its rounds is a problem with
only bounds and kinks, which `active_set` solves exactly. It needs no feasible start, and rows may depend on each other.
A row is left out until it is violated.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.backend import Array, plus_diagonal
from jaxgd._core.errors import InputError
from jaxgd._core.nonsmooth import L1, Bounds, GroupLasso, Nonsmooth, NonsmoothTerm
from jaxgd._solvers.active_set import Faces, solve_by_active_sets, solve_by_full_steps
from jaxgd._solvers.cholesky import Cholesky, cholesky, rounding_floor

# Weights of the squared residuals, beside a matrix with a unit diagonal and rows of unit length.
_FIRST_WEIGHT = 1e6
_ROUNDING_SHARE = 1e-3
_LEAST_WEIGHT = 1e-3
_MOST_WEIGHT = 1e10
_STIFFNESS = 1e3  # across the rows that bind, in the factor that the trust region reads
_GROWTH = 30
_ENOUGH_FALL = 1e-2  # of the residual in one round, or the weight grows
_MOST_ROUNDS = 60
_MET = 1e-11  # of the size of a row's terms: a residual that may be left, once it has stopped falling
_STATIONARY = 1e-7  # of the gradient: what a round may leave of it, beyond rounding
_ROUNDING_MARGIN = 10
_FEWEST_NEW_ROWS = 50  # that may enter in one round; or as many as there are parameters


class Solved(NamedTuple):
    """The minimum."""

    target: np.ndarray
    decrease: float  # from x; infinite if the minimum was not reached
    multipliers: np.ndarray
    is_unmet: np.ndarray  # marks the rows that contradict each other
    factor: Cholesky  # its inverse is nearly the matrix's along the face of the minimum


def _with_slacks(penalty: Nonsmooth, n_params: int, lower: np.ndarray, upper: np.ndarray) -> Nonsmooth:
    """Return the terms for the parameters followed by slack variables, which have only these bounds."""
    zeros = np.zeros(len(lower))
    kinks = list[NonsmoothTerm]()
    groups = list[NonsmoothTerm]()
    for term in penalty.terms:
        if isinstance(term, L1):
            kinks.append(L1(np.r_[term.strength, zeros], None if term.centre is None else np.r_[term.centre, zeros]))
        elif isinstance(term, GroupLasso):
            groups.append(GroupLasso(np.r_[term.strength, zeros], np.r_[term.group, zeros.astype(int)]))
    below, above = (penalty.project_on_domain(np.full(n_params, end)) for end in (-np.inf, np.inf))
    return Nonsmooth((*kinks, Bounds(np.r_[below, lower], np.r_[above, upper]), *groups))


class _Program:
    """The problem in parameters that give it a unit diagonal, with rows of unit length; and the method's state."""

    def __init__(
        self, x: Array, gradient: Array, scaled: Array, inv_scale: Array, penalty: Nonsmooth, weight: float
    ) -> None:
        assert penalty.polyhedron is not None
        self._x = x
        self._gradient = gradient
        self._scaled = scaled
        self._inv_scale = inv_scale
        self._penalty = penalty
        self.is_constrained = penalty.polyhedron.matrix.any(axis=0)
        self.lengths = np.linalg.norm(penalty.polyhedron.matrix * inv_scale, axis=1)
        self.lengths[self.lengths == 0] = 1
        self._normals = penalty.polyhedron.matrix / self.lengths[:, None]
        self.lower = penalty.polyhedron.lower / self.lengths
        self.upper = penalty.polyhedron.upper / self.lengths
        self.is_used = penalty.polyhedron.active(x)
        self._is_active_at_x = self.is_used.copy()
        self.restart()
        self.weight = weight
        self._faces: tuple[tuple, Faces] | None = None

    def restart(self) -> None:
        """Go back to x. With too few rows, a round may have gone very far along a direction that has no curvature."""
        self.z = np.array(self._x)
        rows = self._normals @ self.z
        # A slack that is a rounding error short of its limit would stop every step at once.
        nearer_limit = np.where(rows - self.lower < self.upper - rows, self.lower, self.upper)
        self.slacks = np.where(self._is_active_at_x, nearer_limit, rows)
        self.residuals = rows - self.slacks
        self.multipliers = np.zeros(len(rows))

    def smooth_gradient(self) -> np.ndarray:
        return np.asarray(self._gradient + (self.z - self._x) / self._inv_scale @ self._scaled / self._inv_scale)

    @property
    def size(self) -> float:
        """That of the terms of a row, which rounding is relative to. A large intercept is no part of it."""
        sizes = np.maximum(np.abs(self.z), np.abs(self._x)) / self._inv_scale
        pulls = np.abs(self._gradient * self._inv_scale) / max(self._scaled.diagonal().max(), 1)
        step = np.abs((self.z - self._x) / self._inv_scale).max()
        return float(np.maximum(sizes, pulls)[self.is_constrained].max(initial=step))

    @property
    def is_on_limit(self) -> np.ndarray:
        return self.is_used & ((self.slacks == self.lower) | (self.slacks == self.upper))

    def _hessian(self) -> Faces:
        """Return that of the augmented Lagrangian, with the slacks scaled to a unit diagonal."""
        key = (self.weight, np.count_nonzero(self.is_used))
        if self._faces is None or self._faces[0] != key:
            cross = -(self.weight**0.5) * self._normals[self.is_used] * self._inv_scale
            own = plus_diagonal(self._scaled + cross.T @ cross, rounding_floor(self.z) * (cross**2).sum(0))
            self._faces = (key, Faces(np.block([[own, cross.T], [cross, np.eye(len(cross))]])))
        return self._faces[1]

    def factor_of_face(self) -> Cholesky:
        normals = self._normals[self.is_on_limit] * self._inv_scale
        stiffened = self._scaled + _STIFFNESS * self._scaled.diagonal().max() * normals.T @ normals
        return cholesky(stiffened, rounding_floor(self.z) * stiffened.diagonal().max(), ~self._penalty.active(self.z))

    def advance(self) -> bool:
        """Minimise the augmented Lagrangian and update the multipliers. Return whether that minimum was reached."""
        used = self.is_used
        pull = self.multipliers[used] + self.weight * self.residuals[used]
        start = np.r_[self.z, self.slacks[used]]
        gradient = np.r_[self.smooth_gradient() + pull @ self._normals[used], -pull]
        inv_scale = np.r_[self._inv_scale, np.full(len(pull), self.weight**-0.5)]
        penalty = _with_slacks(self._penalty, len(self.z), self.lower[used], self.upper[used])
        faces = self._hessian()
        found = solve_by_full_steps(start, gradient, faces, inv_scale, penalty)
        point = np.asarray((found or solve_by_active_sets(start, gradient, faces.matrix, inv_scale, penalty, 0.0))[0])
        self.z, self.slacks[used] = np.split(point, [len(self.z)])
        rows = self._normals @ self.z
        self.slacks = np.where(used, self.slacks, np.clip(rows, self.lower, self.upper))
        self.residuals = rows - self.slacks
        if found is None:
            gradient_there = gradient + (point - start) / inv_scale @ faces.matrix / inv_scale
            left = penalty.subgradient(point, gradient_there) * inv_scale
            left[len(self.z) :] *= self.weight**0.5
            rounding = (
                _ROUNDING_MARGIN
                * rounding_floor(point)
                * (self.weight * self.size + np.abs(point / inv_scale)[: len(self.z)].max())
            )
            if not np.abs(left).max() <= _STATIONARY * np.abs(self._gradient * self._inv_scale).max() + rounding:
                return False
        self.multipliers = np.where(self.is_on_limit, self.multipliers + self.weight * self.residuals, 0)
        return True


def _first_weight(x: Array, gradient: Array, scaled: Array) -> float:
    """Return the largest weight whose rounding hides neither the least curvature nor the gradient."""
    least_pivot = np.nan_to_num(cholesky(scaled).lower.diagonal()).min() ** 2
    pull = np.nan_to_num(np.abs(gradient).max() / np.abs(x).max(), nan=1)
    return float(
        np.clip(_ROUNDING_SHARE * min(least_pivot, _ROUNDING_SHARE * pull) / rounding_floor(x), 1, _FIRST_WEIGHT)
    )


def solve_quadratic_program(x: Array, gradient: Array, scaled: Array, inv_scale: Array, penalty: Nonsmooth) -> Solved:
    """Return the minimum. The arguments are those of `solve_by_active_sets`."""
    unit = max(float(scaled.diagonal().max()), 1.0)  # a trust region's damping raises the diagonal
    weight = unit * _first_weight(x / inv_scale, gradient * inv_scale / unit, scaled / unit)
    program = _Program(x, gradient, scaled, inv_scale, penalty, weight)
    last_residual = np.inf
    for _ in range(_MOST_ROUNDS):
        is_stationary = program.advance()
        rounding = tolerances.rounding(x) * program.size
        residuals = np.abs(program.residuals)
        residual = residuals[program.is_used].max(initial=0)
        if len(new := _most_violated(np.where(program.is_used, 0, residuals), rounding, len(x))):
            program.is_used[new] = True
            program.restart()
            last_residual = np.inf
            continue
        if not is_stationary:  # a large weight ties the parameters together, so that one alone cannot leave its kink
            program.weight = max(program.weight / _GROWTH**2, _LEAST_WEIGHT * unit)
            last_residual = np.inf
            continue
        is_slow = residual > _ENOUGH_FALL * last_residual
        enough_weight = _FIRST_WEIGHT if residual <= _MET * program.size else _MOST_WEIGHT
        has_stopped = residual > last_residual / 2 and program.weight >= enough_weight * unit
        if residual <= rounding or has_stopped:
            break
        if is_slow and program.weight < _MOST_WEIGHT * unit:
            program.weight *= _GROWTH
        last_residual = residual

    is_unmet = residuals > max(_MET * program.size, tolerances.NEGLIGIBLE_SHARE * residual)
    # An entry that the rows hold at zero comes out as rounding, and a group of such entries would seem off its kink.
    z = np.where(program.is_constrained & (np.abs(program.z / inv_scale) <= _ROUNDING_MARGIN * rounding), 0, program.z)
    z = _snapped(z, penalty, program.is_on_limit & ~is_unmet, program.slacks == program.lower)
    decrease = -(z - x) @ (gradient + program.smooth_gradient()) / 2 - penalty.difference(x, z)
    uncertainty = rounding_floor(x) * unit * (((z - x) / inv_scale) ** 2).sum()  # a vast step's decrease may cancel
    decrease = max(float(decrease), float(uncertainty)) if is_stationary and not is_unmet.any() else np.inf
    return Solved(z, decrease, program.multipliers / program.lengths, is_unmet, program.factor_of_face())


def _most_violated(violations: np.ndarray, least: float, n_params: int) -> np.ndarray:
    worst = np.argsort(-violations, kind="stable")[: max(n_params, _FEWEST_NEW_ROWS)]
    return worst[violations[worst] > least]


def _snapped(z: np.ndarray, penalty: Nonsmooth, is_on_limit: np.ndarray, is_on_lower: np.ndarray) -> np.ndarray:
    """Return z with each entry that has a row to itself exactly on that row's limit, so that a sign is never wrong."""
    polyhedron = penalty.polyhedron
    assert polyhedron is not None
    is_single = is_on_limit & (np.count_nonzero(polyhedron.matrix, axis=1) == 1)
    rows, columns = np.nonzero(polyhedron.matrix[is_single])
    limits = np.where(is_on_lower, polyhedron.lower, polyhedron.upper)[is_single]
    z[columns] = limits[rows] / polyhedron.matrix[is_single][rows, columns] + 0.0
    return np.asarray(penalty.project_on_domain(z))


def nearest_feasible(x: np.ndarray, penalty: Nonsmooth) -> np.ndarray:
    """Return the nearest point to x within the polyhedron and the bounds, or say which rows leave none."""
    polyhedron = penalty.polyhedron
    assert polyhedron is not None
    rows = polyhedron.matrix @ x
    if ((polyhedron.lower <= rows) & (rows <= polyhedron.upper)).all():
        return x
    bounded = replace(penalty, terms=tuple(term for term in penalty.terms if isinstance(term, Bounds)))
    # Rows that tie columns of very different scales are nearly parallel here, and only seem to contradict each other.
    lengths = np.abs(polyhedron.matrix).max(axis=0)
    for inv_scale in (np.ones(len(x)), 1 / np.where(lengths > 0, lengths, 1)):
        with np.errstate(all="ignore"):
            found = solve_quadratic_program(x, np.zeros(len(x)), np.eye(len(x)), inv_scale, bounded)
        if not found.is_unmet.any():
            return found.target
    raise InputError(f"The problem is infeasible. {polyhedron.names.unmet(found.is_unmet)}")
