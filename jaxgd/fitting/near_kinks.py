"""The last digits of a tall fit with kinks, from the few rows that are near one.

Every other row is on a straight stretch of its loss, so together they are one linear term. The
answer is checked on all the rows before it is accepted.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.arrays import Array
from jaxgd.descent import Settings, run_newton
from jaxgd.design.rows import Segment, arrange
from jaxgd.fitting.problem import Problem
from jaxgd.objective.linear import LinearModel, Rest
from jaxgd.objective.over_rows import evaluate, over_rows
from jaxgd.progress import ProgressBar
from jaxgd.solvers.base import State
from jaxgd.solvers.smoothing import Smoothing

ROUGH_TOL = 2e-5  # all the rows take the fit this far
MARGIN = 6  # smoothing widths


def shortcut(problem: Problem, rough: State, settings: Settings) -> State | None:
    """A start from which all the rows should agree at once that the fit is done; None if there is none."""
    model, data = replace(problem.model, smoothing=True), problem.spec.data
    x, width = np.asarray(rough.params), float(rough.query.width)
    near = np.flatnonzero(problem.rows.per_row(lambda *block: _turns(model, *block, x, MARGIN * width)))
    if model.layout.extras or not 2 * len(x) < len(near) < data.X.shape[0] / 5:
        return None
    rows = arrange(jax.tree.map(lambda array: array[near], data))
    weights = np.ones(data.X.shape[0]) if data.weights is None else data.weights.astype(float)
    others = weights.sum() - weights[near].sum()
    whole, part = (
        evaluate(over_rows(*each), x, hessian=True, width=width)
        for each in ((model, problem.rows), (replace(model, rest=Rest(others, np.float64(0), 0 * x)), rows))
    )
    gradient = whole.gradient - part.gradient
    narrow = replace(model, rest=Rest(others, whole.value - part.value - gradient @ x, gradient))

    solver = Smoothing(np.float64(width), np.float64(rough.memory.room))
    quiet, strict = ProgressBar(False, 0), replace(settings, tol=settings.tol / 2)
    found = run_newton(over_rows(narrow, rows), solver, solver.init(x), 200 + 20 * len(x), strict, quiet)
    if not found.converged:
        return None
    return replace(solver, width=np.float64(found.state.query.width)).init(found.params)


@jax.jit
def _turns(model: LinearModel, segment: Segment, index: Array, x: Array, distance: Array) -> Array:
    """Whether each row's slope changes within `distance` of its eta."""
    block = segment.block(index, model.frame)
    local = model.local(x, block)
    low, high = (model.loss.terms(local + side * distance, block.y, False).slope for side in (-1, 1))
    return jnp.any(low != high, axis=0) & (block.weights > 0)
