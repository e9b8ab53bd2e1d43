"""Columns that depend on each other: exactly, to be set aside, or nearly, to be re-expressed.

A Gram matrix resolves a column only to about 1e-8 of its length. So each doubtful column is replaced by
its residual on the earlier ones, computed from the rows in extra precision, and the Gram matrix is taken
again. This is iterated Cholesky QR: it reaches the accuracy of QR with nothing but sums over blocks.
With too many columns for a Gram matrix, a random vector's projection on its null space shows which are involved.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from jaxgd._core import tolerances
from jaxgd._core.arrays import probe_vector, pytree
from jaxgd._core.backend import Array, absolute
from jaxgd._core.protocols import evaluate
from jaxgd._design.blocks import Block, Sums
from jaxgd._design.scaling import Basis
from jaxgd._fitting.coordinates import to_solver
from jaxgd._fitting.cost_model import DENSE_LIMIT
from jaxgd._fitting.nonfinite import require_finite_cells
from jaxgd._fitting.problem import Problem
from jaxgd._objectives.linear import Form
from jaxgd._objectives.penalties import Penalties
from jaxgd._solvers.hessian import ImplicitHessian

_RESOLVED = 1e-10  # a squared residual that is a smaller share of its terms than this has under six digits
_GRAM_ROUNDING = 1e-13  # of those terms
_WORTH_MIXING = 0.1  # a column with more of its squared length to itself stays as it is
_MOST_ROUNDS = 8  # each resolves at least five more digits
_PART_IN_DEPENDENCE = 1e-6  # of a column's length, for another to be named as one that determines it
_MOST_NULL_VECTORS = 100  # that are found one by one; each costs about as much as a step of Newton-CG
_UNOPPOSED = 1e-4  # a bound's multiplier, in the gradient's typical size, below which the coefficient could leave it


class _Dependence(NamedTuple):
    """Its arrays have position 0 for the column of ones, and j + 1 for column j."""

    dependent: dict[int, list[int]]  # by column, from 0
    squared_lengths: np.ndarray
    mix: np.ndarray | None = None  # the combinations that replace the columns, as columns
    least_pivot: float = 1.0
    unheld: frozenset[int] = frozenset()  # dependent columns that may not all be set to zero

    def joined(self, other: "_Dependence") -> "_Dependence":
        """Return what was found in two disjoint sets of columns."""
        mix = None if self.mix is None or other.mix is None else self.mix @ other.mix
        least_pivot = min(self.least_pivot, other.least_pivot)
        return _Dependence(
            self.dependent | other.dependent, self.squared_lengths, mix, least_pivot, self.unheld | other.unheld
        )


def with_independent_columns(
    problem: Problem, least_pivot: float, first: Sequence[int] = (), form: Form = Form.MATRIX
) -> Problem | None:
    """Return the problem with independent columns, or None if no pivot is below `least_pivot` and so it is as it was.

    Of columns that depend on each other the last is set aside, with those in `first` counted first.
    """
    spec = problem.spec
    found = _find(problem, spec.mixable_columns(), first, form)
    basis = _basis(found.mix) if found.mix is not None and found.least_pivot < least_pivot else None
    if basis is None and not found.dependent:
        return None
    # Any ridge holds a dependent column's coefficient at zero, at no cost to the fit.
    held = np.zeros(spec.layout.n_features)
    columns = [column for column in found.dependent if column not in found.unheld]
    held[columns] = problem.properties.curvature * np.maximum(found.squared_lengths[1:][columns], 1)
    return replace(
        problem,
        own_scaling=problem.scaling._replace(basis=basis),
        dependent=found.dependent,
        holding_ridge=spec.layout.per_column(held),
        warm_hessian=None,
    )


def dependent_among_bounded(problem: Problem, params: np.ndarray, form: Form) -> dict[int, list[int]]:
    """Return the columns with bounds that others determine, but for those that a bound holds at these parameters.

    Such a column cannot be set aside beforehand, since the others may not be free to take its place.
    """
    spec = problem.spec
    layout = spec.layout
    bounded = ~spec.penalties.unbounded_columns(layout.n_features)
    if not bounded.any():
        return {}
    x = to_solver(problem.model, params)
    found = evaluate(problem.objective(Form.DIAGONAL), x, hessian=True)
    assert found.hessian is not None and found.rows is not None
    is_opposed = found.gradient**2 > _UNOPPOSED**2 * found.rows.dispersion * absolute(found.hessian)
    penalty = problem.model.traits.penalty
    is_held = (penalty.active(x) & is_opposed) | penalty.fixed(x)
    if penalty.polyhedron is not None:
        is_held = is_held | penalty.polyhedron.matrix[penalty.polyhedron.active(x)].any(axis=0)
    is_held = layout.coefficients(is_held)
    candidates = spec.penalties.unshrunk_columns(layout.n_features) & ~is_held.all(axis=1)
    dependent = _find(problem, candidates, np.flatnonzero(~bounded).tolist(), form).dependent
    return {column: others for column, others in dependent.items() if bounded[column]}


def _find(problem: Problem, columns: Array, first: Sequence[int], form: Form) -> _Dependence:
    """Return the dependence among the marked columns. Those of different blocks cannot stand in for each other."""
    layout = problem.spec.layout
    found = []
    for block in layout.blocks:
        positions = np.flatnonzero(np.r_[layout.intercept, columns & layout.in_block(block)])
        order = positions[np.argsort(~np.isin(positions - 1, [-1, *first]), kind="stable")]
        found.append(_by_gram(problem, order) if form is Form.MATRIX else _by_products(problem, order))
    return reduce(_Dependence.joined, found)


def _by_gram(problem: Problem, order: np.ndarray) -> _Dependence:
    """Orthogonalise the columns at these positions in turn."""
    penalty_rows = _penalty_rows(problem)
    mix = np.eye(penalty_rows.shape[1])
    gram = _gram(problem, mix, penalty_rows)
    found = _Dependence({}, gram.diagonal(), mix)
    if not np.isfinite(gram).all():
        require_finite_cells(problem)
        return found
    lengths = np.sqrt(found.squared_lengths)
    scaling = problem.scaling
    rounding = tolerances.rounding(gram) * np.hypot(lengths, np.r_[0, scaling.centre * scaling.inv_scale])
    least_pivots = np.ones(len(mix))
    for _ in range(_MOST_ROUNDS):
        remaining = [position for position in order if position - 1 not in found.dependent]
        result = _orthogonalised(gram, mix, remaining, lengths, rounding)
        mix = result.mix
        found = found._replace(dependent=found.dependent | result.dependent)
        least_pivots = np.minimum(least_pivots, result.pivots)
        if (result.pivots > _RESOLVED).all():
            break
        gram = _gram(problem, mix, penalty_rows)
    least_pivots[[column + 1 for column in found.dependent]] = 1
    return found._replace(mix=mix, least_pivot=least_pivots.min())


class _Round(NamedTuple):
    mix: np.ndarray
    pivots: np.ndarray  # relative to the terms that cancelled to leave them
    dependent: dict[int, list[int]]


def _orthogonalised(
    gram: np.ndarray, mix: np.ndarray, order: list[int], lengths: np.ndarray, rounding: np.ndarray
) -> _Round:
    """Run Gram-Schmidt on the columns of `mix`, whose Gram matrix is given."""
    result = _Round(mix.copy(), np.ones(len(mix)), {})
    orthonormal = np.zeros_like(mix)
    count = 0
    for position in order:
        overlap = gram[position] @ orthonormal[:, :count]
        residual = -orthonormal[:, :count] @ overlap
        residual[position] = 1
        pivot = gram[position, position] - overlap @ overlap
        terms = residual**2 @ gram.diagonal()
        combination = mix @ residual  # of the original columns
        is_own = np.arange(len(mix)) == position
        if max(pivot, 0) + _GRAM_ROUNDING * terms <= (np.abs(combination) @ rounding) ** 2:
            parts = np.where(is_own, 0, np.abs(combination * lengths))[1:]
            result.dependent[int(position) - 1] = np.flatnonzero(
                parts > _PART_IN_DEPENDENCE * lengths[position]
            ).tolist()
            result.mix[:, position] = is_own
            continue
        result.pivots[position] = pivot / terms
        if pivot > _RESOLVED * terms:
            orthonormal[:, count] = residual / np.sqrt(pivot)
            combination /= np.sqrt(pivot)
            count += 1
        if pivot < _WORTH_MIXING * terms:
            result.mix[:, position] = combination
    return result


def _basis(mix: np.ndarray) -> Basis | None:
    changed = np.flatnonzero((mix != np.eye(len(mix))).any(axis=0))
    return Basis(changed - 1, mix[1:, changed], mix[0, changed]) if len(changed) else None


def _penalty_rows(problem: Problem) -> np.ndarray:
    """Return rows R for which R'R is what the quadratic penalties add to the Gram matrix, on average over the outputs.

    R times a combination of columns cancels to twice as many digits as R'R does.
    """
    layout = problem.spec.layout
    model = problem.model
    l2 = problem.spec.penalties.l2
    rows = np.zeros((0, layout.n_features)) if l2 is None else np.diag(np.sqrt(l2) * problem.scaling.inv_scale)
    if model.custom is not None and model.custom.is_quadratic and model.custom.is_convex:
        own = np.asarray(model.custom_hessian(np.zeros(layout.n_params)))[layout.coef, layout.coef]
        by_column = np.einsum("ikjk->ij", own.reshape(layout.coef_shape * 2)) / layout.coef_shape[1]
        scale = np.sqrt(np.where(by_column.diagonal() > 0, by_column.diagonal(), 1))
        values, vectors = np.linalg.eigh(by_column / scale / scale[:, None])
        is_clear = values > _GRAM_ROUNDING * values[-1]
        rows = np.r_[rows, (vectors[:, is_clear] * np.sqrt(values[is_clear])).T * scale]
    return np.c_[np.zeros(len(rows)), rows] / np.sqrt(problem.properties.curvature)


def _gram(problem: Problem, mix: np.ndarray, penalty_rows: np.ndarray) -> np.ndarray:
    scaling = problem.scaling._replace(basis=_basis(mix))
    (products, sums), weight = problem.rows.sum_blocks(_GramKernel(), scaling)
    mixed = penalty_rows @ mix
    return np.block([[weight, sums], [sums.T, products[0]]]) / weight + mixed.T @ mixed


@pytree
class _GramKernel:
    forms_gram = True

    def __call__(self, block: Block) -> Sums:
        weights = block.weights[None]
        return Sums((block.design.gram(weights), block.design.rmatvec(weights)), block.weights)


def _by_products(problem: Problem, order: np.ndarray) -> _Dependence:
    """Set aside the empty columns, and then look among the others that no penalty touches."""
    (squares,), weight = problem.rows.sum_blocks(Partial(_squares), problem.scaling)
    diagonal = np.r_[1, squares / weight]
    if not np.isfinite(diagonal).all():
        require_finite_cells(problem)
    is_free = np.r_[True, problem.spec.penalties.unshrunk_columns(len(squares))]
    order = order[is_free[order]]
    empty: dict[int, list[int]] = {column: [] for column in _columns_at(order[diagonal[order] == 0])}
    found = _by_null_vectors(problem, order[diagonal[order] > 0], diagonal)
    return found._replace(dependent=empty | found.dependent)


def _by_null_vectors(problem: Problem, order: np.ndarray, diagonal: np.ndarray) -> _Dependence:
    """Set aside the last column of a null vector of the Gram matrix, until few enough are involved to form it."""
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    gram = ImplicitHessian(diagonal, partial(_gram_matvec, problem))
    probe = probe_vector(len(diagonal))
    dependent: dict[int, list[int]] = {}
    while len(order) > 1:
        free = np.isin(np.arange(len(diagonal)), order)
        null = np.asarray(gram.null_projector(scale, free)(probe / scale)) * scale
        involved = order[null[order] != 0]
        if not len(involved):
            break
        if len(involved) <= DENSE_LIMIT and not problem.spec.is_streamed:
            return _Dependence(dependent | _among(problem, involved), diagonal)
        nullity = null @ null / np.mean(probe**2)  # Hutchinson's estimate of the projection's trace
        if nullity > _MOST_NULL_VECTORS:  # too many to choose among, so all are named and none is held at zero
            columns = _columns_at(involved)
            return _Dependence(dependent | {column: [] for column in columns}, diagonal, unheld=frozenset(columns))
        order = involved[:-1]
        dependent[int(involved[-1]) - 1] = _columns_at(order)
    return _Dependence(dependent, diagonal)


def _columns_at(positions: np.ndarray) -> list[int]:
    return (positions[positions > 0] - 1).tolist()


def _among(problem: Problem, positions: np.ndarray) -> dict[int, list[int]]:
    """Return the dependence among the columns at these positions, from their own Gram matrix."""
    columns = np.array(_columns_at(positions))
    spec = problem.spec.restricted(columns, None)
    narrow = Problem.of(replace(spec, penalties=Penalties()))
    found = _by_gram(narrow, np.arange(0 if spec.layout.intercept else 1, len(columns) + 1))
    return {int(columns[column]): sorted(columns[others].tolist()) for column, others in found.dependent.items()}


def _squares(block: Block) -> Sums:
    return Sums(block.design.gram_diagonal(block.weights[None]), block.weights)


def _gram_matvec(problem: Problem, vector: Array) -> Array:
    products, (total, weight) = problem.rows.sum_blocks(Partial(_block_matvec, vector), problem.scaling)
    return np.r_[total, products[0]] / weight


def _block_matvec(vector: Array, block: Block) -> Sums:
    weighted = block.weights * (block.design.matvec(vector[1:, None]) + vector[0])
    return Sums(block.design.rmatvec(weighted), (weighted[0], block.weights))
