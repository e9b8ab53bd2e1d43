"""Parameters whose best value is infinite, as when a column separates the classes.

Lost curvature only suggests a direction. The proof is row by row: no row's loss rises along it,
however far it is followed, and some rows' still falls. Nearly separated data fails that test.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgd._core.backend import Array, like
from jaxgd._core.errors import NoOptimumError
from jaxgd._core.jit import jit
from jaxgd._core.protocols import evaluate
from jaxgd._design.blocks import Block, Sums
from jaxgd._fitting.problem import Problem
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.pointwise import RowLoss
from jaxgd._solvers.base import State

VANISHED = 1e-11  # of the curvature that a parameter once had
_MULTIPLES = np.array([-1, 0, 0.05, 1, 30, 1e3, 1e7])


class Runaway(NamedTuple):
    direction: np.ndarray
    parameters: list[int]


def find_runaway(problem: Problem, state: State) -> Runaway | None:
    """Raises if no parameter can be estimated."""
    x, layout = np.asarray(state.params), problem.spec.layout
    step, movable = np.asarray(state.query.params) - x, _movable(problem, x)
    peak = np.asarray(state.memory.peak)
    scale = np.sqrt(np.where(peak > 0, peak, 1))
    flat = _flat_directions(problem, x, step, movable, scale)
    # The way that the fit has come is the steadier guide; the way it is going, the more exact.
    directions = [flat @ (flat.T @ (guide * scale**2)) for guide in (x, 20 * step) if flat.size]
    # A loss that turns NaN far out stops the fit before any curvature is lost.
    for index, direction in enumerate([*directions, x * movable]):
        kernel = Partial(_follow, problem.model, x, direction)
        falling, resisting, endless, informative = problem.rows.sum_blocks(kernel, problem.model.scaling).by_row
        if not falling or resisting:
            continue
        if endless:
            raise NoOptimumError("The loss is unbounded below on this data. Check its sign and the range of y.")
        if not informative:
            raise NoOptimumError(_complete(problem, direction))
        intercept, coef, extras = layout.split(flat.T if index < len(directions) else direction[None])
        sizes = np.abs(layout.join(*problem.model.scaling.unmix(intercept, coef), extras) * scale).max(axis=0)
        return Runaway(direction, np.flatnonzero(sizes > 1e-5 * sizes.max()).tolist())
    return None


def _flat_directions(
    problem: Problem, x: np.ndarray, step: np.ndarray, movable: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """As columns: those with no curvature left, some way further on."""
    for ahead in (30, 10, 0):
        hessian = evaluate(problem.objective(), x + ahead * step, hessian=True).hessian
        if hessian is not None and np.isfinite(hessian).all():
            values, vectors = np.linalg.eigh((hessian / scale / scale[:, None])[np.ix_(movable, movable)])
            flat = np.zeros((len(x), np.sum(np.abs(values) < VANISHED)))
            flat[movable] = vectors[:, np.abs(values) < VANISHED]
            return flat / scale[:, None]
    return np.zeros((len(x), 0))


def _movable(problem: Problem, x: np.ndarray) -> np.ndarray:
    """The parameters that no penalty or bound keeps from going on the way they have gone."""
    spec = problem.spec
    free = np.full((spec.layout.n_features, spec.layout.n_outputs), spec.penalty is None)
    for strength in (spec.l1, spec.l2):
        if strength is not None:
            free &= strength[:, None] == 0
    if spec.bounds is not None:
        coef = spec.layout.split(x)[1]
        free &= np.where(coef > 0, spec.bounds[1] == np.inf, (coef < 0) & (spec.bounds[0] == -np.inf))
    return spec.layout.join(np.ones(spec.layout.n_outputs, bool), free, np.ones(spec.layout.n_extras, bool))


def _follow(model: LinearModel, x: Array, direction: Array, block: Block) -> Sums:
    """Count the rows that gain by the direction, resist it, gain without end, and still inform."""
    local, move = model.local(x, block), model.local(direction, block._replace(offset=None))
    return Sums((), like(local, _outlook(model.loss, local, move, abs(direction).sum(), block.y, block.weights)))


@jit
def _outlook(loss: RowLoss, local: Array, move: Array, length: Array, y: Any, weights: Array) -> Array:
    move, outputs = jnp.where(jnp.abs(move) > 1e-8 * length, move, 0), loss.outputs or 1
    slopes = jax.vmap(lambda far: loss.terms(local + far * move, y, False).slope)(_MULTIPLES)
    rise = jnp.where(move == 0, 0, slopes * move).sum(1)
    size = jnp.nan_to_num(jnp.abs(slopes), posinf=0)
    # What a slope that is a difference of probabilities can be off by. Rows pull both ways on an extra.
    share = np.where(np.arange(len(local)) < outputs, 1e-9, 1e-6)[:, None]
    rounding = share * jnp.minimum(size[0], 1)
    margin = ((1e-6 * size + rounding) * jnp.abs(move)).sum(1)
    backwards, here, near, *_, far, farthest = rise
    endless = (farthest < -margin[-1]) & (farthest < far / 2e4)
    # A hinge's slope ends too, but at once and at a true minimum. Wait until a slope has faded.
    abrupt = (here < -1e-3 * jnp.abs(backwards) - margin[1]) & (far == 0)
    settled = (move[:outputs] != 0).any(0) & (size[-2] <= rounding + 1e-12).all(0)
    counts = jnp.stack([near < 0, (rise > margin)[1:].any(0) | abrupt, endless, ~settled])
    return jnp.where(counts & (weights > 0), 1.0, 0.0)


def _complete(problem: Problem, direction: np.ndarray) -> str:
    spec = problem.spec
    _, y, weights, _ = spec.data
    if not isinstance(y, tuple) and not np.ptp((y if weights is None else y[weights > 0]).astype(float), axis=0).any():
        return "y holds one class or value only, so the best fit is infinite. The data needs other outcomes."
    sizes = np.abs(direction) * (np.arange(len(direction)) >= spec.layout.coef.start)
    chief = dict.fromkeys(spec.parameter(i) for i in np.argsort(-sizes)[:5] if sizes[i] > 0.1 * sizes.max())
    names = ", ".join(chief) or "the intercept"
    return (
        f"Complete separation: every row can be predicted perfectly (chiefly by {names}), so the "
        "coefficients grow without end. Add a penalty such as l2=1e-4, or drop any column that leaks y."
    )
