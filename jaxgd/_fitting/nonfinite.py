"""Finding the row at fault, once a pass over the data has come back NaN or infinite."""

import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array, all_finite, namespace
from jaxgd._core.errors import InputError
from jaxgd._design.blocks import Block
from jaxgd._fitting.problem import Problem
from jaxgd._io.arrays import require_finite
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.row_sums import row_terms


def require_finite_cells(problem: Problem) -> None:
    """Raise for the first cell of X that is not finite, in a row that counts."""
    require_finite(problem.spec.data, problem.spec.column)


def require_sound_loss(problem: Problem, x: np.ndarray, value_too: bool) -> None:
    """Raise if some row's loss has no usable gradient at `x`, or (with `value_too`) no finite value."""
    eta, value, slope = problem.rows.map_rows(Partial(_at_each_row, problem.model, x), problem.scaling)
    finite = np.isfinite(value)
    is_faulty = ~(finite & np.isfinite(slope)) if value_too else finite & np.isnan(slope)
    if not is_faulty.any():
        return
    row = is_faulty.argmax()
    where = f"at {'a row' if problem.spec.is_streamed else f'row {row}'}, where eta is {eta[row]:.6g}"
    if not finite[row]:
        raise InputError(
            f"the loss is {value[row]} {where}. Check that y is in its range and that "
            "no exp or cosh overflows (jnp.logaddexp does not), or give init a start where it is finite"
        )
    raise InputError(
        f"the loss has {'a NaN' if np.isnan(slope[row]) else 'an infinite'} gradient {where}. "
        "Both branches of jnp.where are differentiated, so give the unused one a safe argument, "
        "as in jnp.where(r > 0, jnp.sqrt(jnp.where(r > 0, r, 1)), 0)"
    )


def _at_each_row(model: LinearModel, x: Array, block: Block) -> Array:
    arguments = model.arguments(x, block)
    terms = row_terms(model.loss, arguments, block.y, block.weights, curvature=False)
    return namespace(arguments).stack([arguments[0], terms.value, terms.slope.sum(0)])


def bad_start(problem: Problem, x: np.ndarray) -> InputError:
    """Return the error for an objective that is not finite at its start, or raise one that names the row."""
    require_finite_cells(problem)
    require_sound_loss(problem, x, value_too=True)
    with np.errstate(all="ignore"):
        value, gradient = problem.model.smooth_penalty(x)
    if problem.model.custom is not None and not all_finite(value, gradient):
        return InputError(
            "the penalty or its gradient is not finite at the starting point. If a weight in it is infinite, "
            "drop that column or hold it at zero with bounds; otherwise give an init where both are finite"
        )
    return InputError("the objective overflows at the starting point; rescale X and y, or give another init")
