"""The last digits of a tall fit with kinks, from the few rows that are near one.

Every other row is on a straight stretch of its loss, so together they are one linear term. The
answer is checked on all the rows before it is accepted.
"""

from dataclasses import replace

import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array
from jaxgd._core.progress import QUIET
from jaxgd._core.protocols import evaluate
from jaxgd._design.blocks import Block
from jaxgd._fitting.problem import Problem
from jaxgd._objectives.evaluators import HostObjective
from jaxgd._objectives.linear import LinearModel, Rest
from jaxgd._objectives.row_sums import row_terms
from jaxgd._solvers.base import State
from jaxgd._solvers.run import Settings, run_newton
from jaxgd._solvers.smoothing import Smoothing

ROUGH_TOL = 2e-5  # all the rows take the fit this far
MARGIN = 6  # smoothing widths


def shortcut(problem: Problem, single_precision: State, settings: Settings) -> State | None:
    """A start from which all the rows should agree at once that the fit is done; None if there is none."""
    model, data = replace(problem.model, smoothing=True), problem.spec.data
    x, width = np.asarray(single_precision.params), float(single_precision.query.width)
    if problem.spec.total:
        return None
    near = np.flatnonzero(problem.rows.map_rows(Partial(_turns, model, x, MARGIN * width), model.scaling))
    if model.layout.n_extras or not 2 * len(x) < len(near) < data.X.shape[0] / 5:
        return None
    nearby = Problem(problem.spec.in_memory(**data.take(near)._asdict()))
    weights = np.ones(data.X.shape[0]) if data.weights is None else data.weights.astype(float)
    others = weights.sum() - weights[near].sum()
    whole, part = (
        evaluate(HostObjective(*each), x, hessian=True, width=width)
        for each in ((model, problem.rows), (replace(model, rest=Rest(others, np.float64(0), 0 * x)), nearby.rows))
    )
    gradient = whole.gradient - part.gradient
    narrow = replace(model, rest=Rest(others, whole.value - part.value - gradient @ x, gradient))

    solver = Smoothing(np.float64(width), np.float64(single_precision.memory.room))
    objective, strict = nearby.changed(model=narrow).in_a_loop(), replace(settings, tol=settings.tol / 2)
    found = run_newton(objective, solver, solver.init(x), 200 + 20 * len(x), strict, QUIET)
    if not found.converged:
        return None
    return replace(solver, width=np.float64(found.state.query.width)).init(found.params)


def _turns(model: LinearModel, x: Array, distance: Array, block: Block) -> Array:
    """Whether each row's slope changes within `distance` of its eta."""
    local = model.local(x, block)
    low, high = (row_terms(model.loss, local + side * distance, block.y, block.weights, False) for side in (-1, 1))
    return (low.slope != high.slope).any(axis=0)
