"""Columns that depend on each other: exactly, to be set aside, or nearly, to be re-expressed.

A Gram matrix resolves a column only to about 1e-8 of its length. So each doubtful column is
replaced by its residual on the earlier ones, computed from the rows in extra precision, and the
Gram matrix is taken again. That reaches the accuracy of QR with nothing but sums over blocks.
"""

from collections.abc import Sequence

import numpy as np

from jaxgd._core.arrays import pytree
from jaxgd._design.blocks import Block, Sums
from jaxgd._design.scaling import Basis
from jaxgd._fitting.nonfinite import require_finite_cells
from jaxgd._fitting.problem import Problem

RESOLVED = 1e-10  # a squared residual that is a smaller share of its terms than this is unreliable
WORTH_MIXING = 0.1
MAX_ROUNDS = 8


def untangle(problem: Problem, tolerated: float, first: Sequence[int] = ()) -> Problem | None:
    """The problem with independent columns, or None if no share of curvature is below `tolerated`.

    Of columns that depend on each other the last is set aside, with those in `first` counted first.
    """
    spec, scaling = problem.spec, problem.model.scaling
    # Position 0 is the column of ones. Mixing in a column with L1 or bounds would spoil its penalty.
    candidates = np.flatnonzero(np.r_[spec.layout.intercept, spec.smooth_columns()])
    candidates = candidates[np.argsort(~np.isin(candidates - 1, [-1, *first]), kind="stable")]
    mix = np.eye(spec.layout.n_features + 1)
    ridge = (
        np.r_[0, np.zeros(len(mix) - 1) if spec.l2 is None else spec.l2 * scaling.inv_scale**2]
        / problem.properties.curvature
    )
    gram = _gram(problem, mix, ridge)
    if not np.isfinite(gram).all():
        require_finite_cells(problem)
        return None
    length = np.sqrt(np.diag(gram))
    rounding = 4 * np.finfo(float).eps * np.hypot(length, np.r_[0, scaling.centre * scaling.inv_scale])
    dependent: dict[int, list[int]] = {}
    worst = np.ones(len(mix))

    for _ in range(MAX_ROUNDS):
        orthonormal, found, settled, before = np.zeros_like(mix), 0, True, mix.copy()
        for column in (column for column in candidates if column - 1 not in dependent):
            overlap = gram[column] @ orthonormal[:, :found]
            residual = -orthonormal[:, :found] @ overlap
            residual[column] = 1
            left = gram[column, column] - overlap @ overlap
            recipe = before @ residual
            terms = residual**2 @ np.diag(gram)  # what cancelled to leave that
            if max(left, 0) + 1e-13 * terms <= (np.abs(recipe) @ rounding) ** 2:
                weight = np.abs(recipe * length * (np.arange(len(mix)) != column))[1:]
                dependent[int(column) - 1] = np.flatnonzero(weight > 1e-6 * length[column]).tolist()
                mix[:, column], worst[column] = np.arange(len(mix)) == column, 1
                continue
            worst[column] = min(worst[column], left / terms)
            if left > RESOLVED * terms:
                orthonormal[:, found], found = residual / np.sqrt(left), found + 1
                recipe = recipe / np.sqrt(left)
            else:
                settled = False
            if left < WORTH_MIXING * terms:
                mix[:, column] = recipe
        if settled:
            break
        gram = _gram(problem, mix, ridge)

    basis = _basis(mix) if worst.min() < tolerated else None
    if basis is None and not dependent:
        return None
    # Any ridge holds a dependent column's coefficient at zero, at no cost to the fit.
    pins = np.zeros(spec.layout.n_features)
    pins[list(dependent)] = problem.properties.curvature * np.maximum(length[1:][list(dependent)] ** 2, 1)
    ridge = problem.model.ridge + spec.layout.per_column(pins)
    return problem.with_model(scaling=scaling._replace(basis=basis), ridge=ridge).changed(dependent=dependent)


def _basis(mix: np.ndarray) -> Basis | None:
    changed = np.flatnonzero((mix != np.eye(len(mix))).any(axis=0))
    return Basis(changed - 1, mix[1:, changed], mix[0, changed]) if len(changed) else None


def _gram(problem: Problem, mix: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    scaling = problem.model.scaling._replace(basis=_basis(mix))
    (products, sums), weight = problem.rows.sum_blocks(_Gram(), scaling)
    return np.block([[weight, sums], [sums.T, products[0]]]) / weight + (mix.T * ridge) @ mix


@pytree
class _Gram:
    forms_gram = True

    def __call__(self, block: Block) -> Sums:
        weights = block.weights[None]
        return Sums((block.design.gram(weights), block.design.rmatvec(weights)), block.weights)
