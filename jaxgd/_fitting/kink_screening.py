"""The last digits of a tall fit with kinks, from the few rows that are near one.

Every other row is on a straight stretch of its loss, so together they are one linear term. This is
Portnoy and Koenker's (1997) preprocessing for quantile regression, for any piecewise linear loss.
The answer is checked on all the rows before it is accepted.
"""

from dataclasses import replace

import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array, Scalar
from jaxgd._core.progress import QUIET
from jaxgd._core.protocols import evaluate
from jaxgd._design.blocks import Block
from jaxgd._fitting.problem import Problem
from jaxgd._objectives.evaluators import HostObjective
from jaxgd._objectives.linear import LinearModel, ScreenedRows
from jaxgd._objectives.row_sums import row_terms
from jaxgd._solvers.base import SolverState
from jaxgd._solvers.run import Run, Settings, run_second_order
from jaxgd._solvers.smoothing import Smoothing

ROUGH_GAP = 2e-5  # all the rows take the fit this far, which leaves a few percent of them near a kink
_MARGIN = 6  # bandwidths; the narrowings still to come move a row's eta by less
_MOST_NEAR = 0.2  # of the rows; with more, the copy costs what it saves
_SPARE_STEPS = 200
_STEPS_PER_PARAM = 20


def screened_start(problem: Problem, rough: Run, settings: Settings) -> SolverState | None:
    """Return a start from which all the rows should agree at once that the fit is done; None if there is none."""
    spec = problem.spec
    assert rough.diagnostics is not None
    if spec.is_streamed or spec.is_on_device or spec.layout.n_extras:
        return None
    model = replace(problem.model, smoothing=True)
    x = rough.params
    bandwidth = np.float64(rough.diagnostics.bandwidth)
    near = np.flatnonzero(problem.rows.map_rows(Partial(_is_near_kink, model, x, _MARGIN * bandwidth), model.scaling))
    if not 2 * len(x) < len(near) < _MOST_NEAR * spec.n_samples:
        return None

    # The other rows' linear term is what the near ones leave of the value and the gradient.
    nearby = Problem.of(spec.in_memory(**spec.data.take(near)._asdict()))
    weights = spec.row_weights()
    weight = weights.sum() - weights[near].sum()
    without_term = replace(model, screened=ScreenedRows(weight, np.float64(0), np.zeros_like(x)))
    whole = evaluate(HostObjective(model, problem.rows), x, hessian=True, bandwidth=bandwidth)
    part = evaluate(HostObjective(without_term, nearby.rows), x, hessian=True, bandwidth=bandwidth)
    gradient = whole.gradient - part.gradient
    screened = replace(model, screened=ScreenedRows(weight, whole.value - part.value - gradient @ x, gradient))

    solver = Smoothing(bandwidth, np.float64(rough.diagnostics.tolerance_scale))
    objective = HostObjective(screened, nearby.rows)
    steps = _SPARE_STEPS + _STEPS_PER_PARAM * len(x)
    run = run_second_order(objective, solver, solver.init(x), steps, replace(settings, tol=settings.tol / 2), QUIET)
    assert run.diagnostics is not None
    return replace(solver, bandwidth=np.float64(run.diagnostics.bandwidth)).init(run.params) if run.converged else None


def _is_near_kink(model: LinearModel, x: Array, distance: Scalar, block: Block) -> Array:
    """Mark the rows whose slope changes within `distance` of their eta."""
    arguments = model.arguments(x, block)
    low, high = (row_terms(model.loss, arguments + side * distance, block.y, block.weights, False) for side in (-1, 1))
    return (low.slope != high.slope).any(axis=0)
