"""Finding the row at fault, once a pass over the data has come back NaN or infinite."""

from collections.abc import Callable

import numpy as np
from jax.tree_util import Partial

from jaxgd.design.blocks import Block, Data
from jaxgd.design.storage import is_sparse
from jaxgd.errors import InputError
from jaxgd.fitting.problem import Problem
from jaxgd.objective.linear import LinearModel
from jaxgd.objective.row_sums import row_terms
from jaxgd.xp import Array, namespace

_CHUNK_CELLS = 1 << 20


def require_finite_cells(problem: Problem) -> None:
    require_finite(problem.spec.data, problem.spec.column)


def require_finite(data: Data, name: Callable[[int], str]) -> None:
    X, _, weights, _ = data
    step = max(1, _CHUNK_CELLS // (64 if is_sparse(X) else max(1, X.shape[1])))
    for first in range(0, X.shape[0], step):
        chunk = X[first : first + step]
        with np.errstate(invalid="ignore"):
            if np.isfinite(chunk @ np.zeros(X.shape[1]) if is_sparse(X) else chunk).all():
                continue
        if is_sparse(X):
            entries = chunk.tocsr().tocoo()
            rows, columns, cells = (part[~np.isfinite(entries.data)] for part in (*entries.coords, entries.data))
        else:
            rows, columns = np.nonzero(~np.isfinite(chunk))
            cells = np.asarray(chunk)[rows, columns]
        for index in np.flatnonzero(np.ones(len(rows)) if weights is None else weights[first + rows] > 0)[:1]:
            raise InputError(
                f"X holds {'NaN' if np.isnan(cells[index]) else cells[index]} at row {first + rows[index]}, "
                f"{name(int(columns[index]))}; drop the row, fill it in, or give it a weight of 0"
            )


def require_sound_loss(problem: Problem, x: np.ndarray, value_too: bool) -> None:
    """Raise if some row's loss has no usable gradient at `x`, or (with `value_too`) no finite value."""
    eta, value, slope = problem.rows.per_row(Partial(_at_each_row, problem.model, x), problem.model.frame)
    finite = np.isfinite(value)
    for row in np.flatnonzero(~(finite & np.isfinite(slope)) if value_too else finite & np.isnan(slope))[:1]:
        where = f"at {'a row' if problem.spec.total else f'row {row}'}, where eta is {eta[row]:.6g}"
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
    local = model.local(x, block)
    terms = row_terms(model.loss, local, block.y, block.weights, curvature=False)
    return namespace(local).stack([local[0], terms.value, terms.slope.sum(0)])


def bad_start(problem: Problem, x: np.ndarray) -> InputError:
    require_finite_cells(problem)
    require_sound_loss(problem, x, value_too=True)
    return InputError("the objective overflows at the starting point; rescale X and y, or give another init")
