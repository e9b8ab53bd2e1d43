"""A head start for tall data: a first answer and a Hessian, both from a sample of the blocks.

The sample only saves time. Newton goes on with all the rows, counts the gap that this Hessian
predicts as many times over as the sample is small, and takes the exact one if progress is slow.
"""

from dataclasses import replace

import numpy as np

from jaxgd.descent import Settings, run_newton
from jaxgd.fitting.problem import Problem, smooth_columns
from jaxgd.objective.over_rows import Swept
from jaxgd.progress import ProgressBar
from jaxgd.solvers.newton import Newton

_ROUGH = Settings(None, None, tol=0.1, progress=False)  # the sample's own error dwarfs what is left
_HEALTHY = 1e-7


def head_start(problem: Problem, x: np.ndarray, move: bool) -> tuple[Swept, np.ndarray]:
    """The objective of all the rows and a start for it. With `move` false, the start stays `x`."""
    rows, layout = problem.rows, problem.spec.layout
    whole = Swept(problem.model, rows)
    strides = _strides(problem)
    for stride in strides if move else strides[-1:]:
        # A weak ridge keeps the sample's answer finite where it holds no events for some level.
        prior = layout.per_column(
            np.full(layout.width, 1e-3 * problem.traits.curvature * stride / _count(problem))
        )
        objective = Swept(replace(problem.model, ridge=problem.model.ridge + prior), rows, stride)
        outcome = run_newton(objective, Newton(), Newton().init(x), 12 * move, _ROUGH, ProgressBar(False, 0))
        if move and outcome.converged:
            x = outcome.params
        if stride == strides[-1] and (outcome.converged or not move):
            memory = outcome.state.memory  # type: ignore
            watched = layout.per_column(smooth_columns(problem.spec), True)
            pivots, diagonal = np.asarray(memory.pivots), np.asarray(memory.peak)
            if (pivots > _HEALTHY * diagonal + 3 * prior)[watched].all():
                whole.held = objective.held
    return whole, x


def _count(problem: Problem) -> int:
    return problem.spec.data.X.shape[0]


def _strides(problem: Problem) -> list[int]:
    """One block in how many: for the first answer, then for the Hessian. Empty if sampling would not pay."""
    count, size, cost = _count(problem), problem.spec.layout.size, problem.model.goal.hessian_cost
    options = np.arange(2, max(2, min(count // (10 * size), problem.rows.blocks // 4)) + 1)
    error = size * (options - 1) / count  # about what a pass leaves of the gap
    passes = np.log(1e-11 / options) / np.log(np.minimum(error, 0.5)) + (1 + cost) / options
    if count < 16 * size or problem.rows.blocks < 4:
        return []
    fine = int(options[passes.argmin()])
    coarse = min(count // max(12 * size, 2048), problem.rows.blocks // 4, 16 * fine)
    return [coarse, fine] if coarse >= 2 * fine else [fine]
