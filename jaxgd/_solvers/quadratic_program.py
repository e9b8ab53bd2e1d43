"""The minimum of a convex quadratic plus L1, group and bound terms within a polyhedron, on the host.

Each row a'z of the polyhedron gets a slack variable s that lies within the row's limits. The method of multipliers then
enforces a'z = s (Nocedal and Wright, Numerical Optimization, section 17.4), and each of its rounds is a problem with
only bounds and kinks, which `active_set` solves exactly. It needs no feasible start, and rows may depend on each other.
A row is left out until it is met.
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
_ROUNDING_SHARE = 1e-3  # of the least pivot that a first weight's rounding may be, or it would hide that curvature
_MOST_WEIGHT = 1e10
_GROWTH = 30
_ENOUGH_FALL = 1e-2  # of the residual in one round, or the weight grows
_MOST_ROUNDS = 60
_MET = 1e-11  # of the size of a row's terms: a residual that may be left, once it has stopped falling
_FEWEST_NEW_ROWS = 50  # that may enter in one round; or as many as there are parameters


class Solved(NamedTuple):
    """The minimum."""

    target: np.ndarray
    decrease: float  # from x
    multipliers: np.ndarray
    is_unmet: np.ndarray  # marks the rows that contradict each other
    factor: Cholesky  # of the matrix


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


def solve_quadratic_program(x: Array, gradient: Array, scaled: Array, inv_scale: Array, penalty: Nonsmooth) -> Solved:
    """Return the minimum. The arguments are those of `solve_by_active_sets`."""
    polyhedron = penalty.polyhedron
    assert polyhedron is not None
    lengths = np.linalg.norm(polyhedron.matrix * inv_scale, axis=1)
    lengths[lengths == 0] = 1
    normals = polyhedron.matrix / lengths[:, None]
    lower, upper = polyhedron.lower / lengths, polyhedron.upper / lengths

    def smooth_gradient(z: np.ndarray) -> np.ndarray:
        return np.asarray(gradient + (z - x) / inv_scale @ scaled / inv_scale)

    z = np.array(x)
    slacks = np.clip(normals @ z, lower, upper)
    multipliers = np.zeros(len(normals))
    is_used = polyhedron.active(x)
    factor = cholesky(scaled)
    least_pivot = np.nan_to_num(factor.lower.diagonal()).min() ** 2
    weight = float(np.clip(_ROUNDING_SHARE * least_pivot / rounding_floor(z), 1, _FIRST_WEIGHT))
    last_residual = np.inf
    faces = None
    for _ in range(_MOST_ROUNDS):
        used = normals[is_used]
        faces = faces or Faces(_augmented(scaled, used * inv_scale, weight))
        pull = multipliers[is_used] + weight * (used @ z - slacks[is_used])
        z, slacks[is_used] = _round(
            np.r_[z, slacks[is_used]],
            np.r_[smooth_gradient(z) + pull @ used, -pull],
            faces,
            np.r_[inv_scale, np.full(len(used), weight**-0.5)],
            _with_slacks(penalty, len(x), lower[is_used], upper[is_used]),
            len(x),
        )
        rows = normals @ z
        slacks = np.where(is_used, slacks, np.clip(rows, lower, upper))
        residuals = rows - slacks
        is_on_limit = is_used & ((slacks == lower) | (slacks == upper))
        multipliers = np.where(is_on_limit, multipliers + weight * residuals, 0)

        size = max(np.abs(z / inv_scale).max(), np.abs((z - x) / inv_scale).max())
        residual = np.abs(residuals[is_used]).max(initial=0)
        if len(new := _most_violated(np.where(is_used, 0, np.abs(residuals)), tolerances.rounding(z) * size, len(x))):
            is_used[new] = True
            faces = None
            last_residual = np.inf
            continue
        is_slow = residual > _ENOUGH_FALL * last_residual
        is_stuck = is_slow and weight >= _MOST_WEIGHT and residual > last_residual / 2
        if residual <= (_MET if is_slow else tolerances.rounding(z)) * size or is_stuck:
            break
        if is_slow and weight < _MOST_WEIGHT:
            weight *= _GROWTH
            faces = None
        last_residual = residual

    is_unmet = np.abs(residuals) > max(_MET * size, tolerances.NEGLIGIBLE_SHARE * residual)
    z = _snapped(z, penalty, is_on_limit & ~is_unmet, slacks == lower)
    decrease = -(z - x) @ (gradient + smooth_gradient(z)) / 2 - penalty.difference(x, z)
    return Solved(z, max(float(decrease), 0.0), multipliers / lengths, is_unmet, factor)


def _augmented(scaled: Array, normals: np.ndarray, weight: float) -> np.ndarray:
    """Return the Hessian in the scaled parameters and the slacks, the latter scaled to a unit diagonal."""
    cross = -(weight**0.5) * normals
    own = plus_diagonal(scaled + cross.T @ cross, rounding_floor(scaled[0]) * (cross**2).sum(0))
    return np.block([[own, cross.T], [cross, np.eye(len(cross))]])


def _round(
    point: np.ndarray, gradient: np.ndarray, faces: Faces, inv_scale: np.ndarray, penalty: Nonsmooth, n_params: int
) -> list[np.ndarray]:
    """Return the parameters and the slacks that minimise the augmented Lagrangian."""
    found = solve_by_full_steps(point, gradient, faces, inv_scale, penalty)
    if found is None:
        found = solve_by_active_sets(point, gradient, faces.matrix, inv_scale, penalty, 0.0)[:2]
    return np.split(np.asarray(found[0]), [n_params])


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
    with np.errstate(all="ignore"):
        found = solve_quadratic_program(x, np.zeros(len(x)), np.eye(len(x)), np.ones(len(x)), bounded)
    if found.is_unmet.any():
        names = polyhedron.names.of(found.is_unmet)
        raise InputError(f"These constraints cannot be met, together with the others and any bounds: {names}.")
    return found.target
