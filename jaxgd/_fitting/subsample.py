"""A head start for tall data: a first answer and a Hessian, both from a sample of the blocks.

The sample only saves time. Newton goes on with all the rows, counts the gap that this Hessian
predicts as many times over as the sample is small, and takes the exact one if progress is slow.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgd._core.progress import QUIET
from jaxgd._core.protocols import Query, evaluate
from jaxgd._fitting.problem import Problem
from jaxgd._objectives.evaluators import HostObjective
from jaxgd._objectives.linear import Curvature
from jaxgd._solvers.convergence import newton_at
from jaxgd._solvers.newton import Memory, Newton
from jaxgd._solvers.run import Settings, run_newton

_LOOSE = Settings(None, None, tol=0.2, progress=False)  # the sample's own error dwarfs what is left
_WORTH_SAMPLING = 1e7  # cells read, which take as long as the steps on the samples
_FLOAT32_PAYS = 6  # for a Hessian that costs this many passes
_RESOLVED = {True: 1e-4, False: 1e-7}  # the least pivot to trust, with float32 products and without


class _Sampled(NamedTuple):
    params: np.ndarray
    value: float
    curvature: Curvature | None
    least_pivot: float  # the least share of its curvature that a parameter owns; negative if it has none


def head_start(problem: Problem) -> tuple[HostObjective, np.ndarray, bool]:
    """The objective of all the rows, a start (the user's, if given), and whether the sample was healthy.

    Columns that are independent in a sample are independent in all the rows.
    """
    start, move = problem.start(), problem.spec.init is None
    if not move and (held := problem.lender.lend(problem.model.scaling)):
        return HostObjective(problem.model, problem.rows, held=held), start, False
    whole, strides, x = HostObjective(problem.model, problem.rows), _strides(problem), start
    single_precision = bool(problem.model.goal.hessian_cost > _FLOAT32_PAYS)
    for stride in strides if move else strides[-1:]:
        if whole.held is not None:  # a Hessian is worth far more when taken nearer the optimum
            larger = HostObjective(problem.model, problem.rows, stride, held=whole.held)
            x = newton_at(larger, x, 0, exact=False).query.params
        found = _fit_sample(problem, x, stride, single_precision, move)
        if single_precision and 0 <= found.least_pivot < _RESOLVED[single_precision]:
            single_precision, found = False, _fit_sample(problem, found.params, stride, False, move)
        x, whole.held = found.params, found.curvature if found.least_pivot >= _RESOLVED[single_precision] else None
    healthy = whole.held is not None
    if move and strides:
        # A wild row that the sample missed can make its answer far worse than no answer at all.
        value = float(whole.evaluate(Query.first(x), hessian=True).value)
        if not value <= found.value + abs(found.value) and not value <= evaluate(whole, start).value:
            return HostObjective(problem.model, problem.rows), start, False
    return whole, x, healthy


def _fit_sample(problem: Problem, x: np.ndarray, stride: int, single_precision: bool, move: bool) -> _Sampled:
    layout = problem.spec.layout
    # A weak ridge keeps the sample's answer finite where it holds no events for some level.
    strength = 1e-3 * problem.properties.curvature * stride / problem.spec.n_samples
    # Rare levels are what sparse columns are made of, so each of those gets a whole row's worth.
    prior = np.full(layout.n_features, 1e3 * strength)
    prior[problem.dense_columns] = strength
    prior = layout.per_column(prior)
    sample = HostObjective(
        replace(problem.model, ridge=problem.model.ridge + prior), problem.rows, stride, single_precision
    )
    outcome = run_newton(sample, Newton(), Newton().init(x), 12 * move, _LOOSE, QUIET)
    # The last step is taken unseen. A long one, as for a rare level, can land far from the sample's answer.
    for _ in range(10 * move):
        state = outcome.state
        if not outcome.converged or np.abs(state.query.params - state.params).max() < 1:
            break
        outcome = run_newton(sample, Newton(), state, int(state.query.count) + 6, _LOOSE, QUIET)
    if move and not np.array_equal(x, start := problem.start()) and not outcome.value <= evaluate(sample, start).value:
        return _fit_sample(problem, start, stride, single_precision, move)  # the smaller sample misled
    if move and not outcome.converged:
        return _Sampled(problem.start(), outcome.value, None, 0 if single_precision else -1)
    watched = problem.spec.smooth_parameters()
    return _Sampled(
        outcome.params if move else x, outcome.value, sample.held, _least_pivot(outcome.state.memory, prior, watched)
    )


def _least_pivot(memory: Memory, prior: np.ndarray, watched: np.ndarray) -> float:
    pivots, peak, prior = (np.asarray(each)[watched] for each in (memory.pivots, memory.peak, prior))
    if not (peak > 20 * prior).all():
        return -1
    if (pivots < 1e5 * prior).any():  # the ridge may be all that holds these up
        alone = np.asarray(memory.hessian)[np.ix_(watched, watched)] - np.diag(prior)
        return max(0, np.linalg.eigvalsh(alone / np.sqrt(np.outer(peak, peak)))[0])
    return float(np.min(pivots / peak, initial=1))


def _strides(problem: Problem) -> list[int]:
    """One block in how many: for the first answer, then for the Hessian. Empty if sampling would not pay."""
    count, size, blocks = problem.spec.n_samples, problem.spec.layout.n_params, problem.rows.blocks
    if problem.spec.data.X.shape[0] < 16 * size or blocks < 4:
        return []
    cost = problem.model.goal.hessian_cost
    # A quadratic needs one Hessian and one check, and any other loss about five Hessians; a sample, five passes.
    saved = cost - 7 if problem.spec.is_quadratic() else 5 * cost - 5
    if not problem.spec.total and saved * count * problem.spec.costs.row < _WORTH_SAMPLING:
        return []
    options = np.arange(2, max(2, min(count // (10 * size), blocks // 4, 256)) + 1)
    error = 1.5 * size * (options - 1) / count  # about what a pass leaves of the gap
    passes = np.log(1e-11 / options) / np.log(np.minimum(error, 0.5))
    fine = int(options[(passes + (2 + (0.55 if cost > _FLOAT32_PAYS else 1) * cost) / options).argmin()])
    if problem.spec.total:  # a pass is dear, so use all of the sample that is at hand
        fine = max(2, round(count / problem.spec.data.X.shape[0]))
    coarse = min(count // max(12 * size, 2048), blocks // 4, 16 * fine)
    return [coarse, fine] if coarse >= 2 * fine else [fine]
