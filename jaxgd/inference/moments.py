"""The sums over rows that standard errors and measures of fit are made of."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.arrays import pytree, static
from jaxgd.compiling import jit
from jaxgd.design.blocks import Block, Sums
from jaxgd.design.storage import densified
from jaxgd.fitting.problem import Problem
from jaxgd.losses import Loss
from jaxgd.objective.linear import LinearModel
from jaxgd.objective.rowwise import RowLoss
from jaxgd.xp import Array, like

_CELLS_AT_ONCE = 1 << 20


@pytree
class Moments:
    """A kernel. It gives each named matrix ("information", "scores") for `Layout.matrix`, and scalars."""

    model: LinearModel
    x: Array
    level: Array  # a typical y, so that its variance does not cancel
    counts: Array  # whether a weight stands for that many rows
    matrices: tuple[str, ...] = static()
    constant: Callable | None = static()
    expected: Callable | None = static()  # the mean: take the curvature with y there, as Fisher's information does

    @classmethod
    def of(cls, problem: Problem, loss: Loss, x: Array, matrices: tuple, counts: bool, classical: bool) -> "Moments":
        likelihood = loss.likelihood
        expected = loss.mean if classical and likelihood and likelihood.dispersed else None
        level = np.median(jax.tree.leaves(problem.sample.y)[0])
        return cls(problem.model, x, level, np.bool_(counts), matrices, likelihood and likelihood.constant, expected)

    @property
    def forms_gram(self) -> bool:
        return bool(self.matrices)

    def __call__(self, block: Block) -> Sums:
        local = self.model.local(self.x, block)
        inputs = self.model.loss, local, block.y, block.weights, block.offset, self.level, self.counts
        by_row = _of_rows(*inputs, self.matrices, self.constant, self.expected)
        by_row = {name: like(local, values) for name, values in by_row.items()}
        return Sums({name: self.model.layout.products(block.design, by_row[name]) for name in self.matrices}, by_row)


@partial(jit, static_argnums=(7, 8, 9))
def _of_rows(
    loss: RowLoss, local: Array, y: Any, weights: Array, offset: Any, level: Array, counts: Array,
    matrices: tuple[str, ...], constant: Callable | None, expected: Callable | None,
) -> dict[str, Array]:  # fmt: skip
    terms = loss.terms(local, y, curvature="information" in matrices)
    first = jnp.atleast_2d(jax.tree.leaves(y)[0])[0]
    centred = first - level - (0 if offset is None else jnp.atleast_2d(offset)[0])
    found = {"weight": 1, "value": terms.value, "size": jnp.abs(terms.value), "y": centred, "y^2": centred**2}
    found["slope"] = terms.slope[0]
    if constant is not None:
        found["constant"] = constant(y)
    if terms.curvature is not None:
        curvature = terms.curvature if expected is None else loss.terms(local, expected(local[0]), True).curvature
        own = jnp.diagonal(curvature).T
        found |= {"information": curvature, "slope^2": terms.slope**2, "pearson": terms.slope**2 / own}
    if "scores" in matrices:
        found["scores"] = jnp.where(counts, 1, weights) * terms.slope * terms.slope[:, None]
    live = weights > 0
    found = {name: jnp.where(live, weights * values, 0) for name, values in found.items()}
    return found | {"rows": jnp.where(live, 1.0, 0.0), "log weight": jnp.log(jnp.where(live, weights, 1))}


def cluster_scores(problem: Problem, x: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """The sum over clusters of the outer product of each one's gradient. Cluster -1 does not count."""
    model, X, layout = problem.model, problem.spec.data.X, problem.spec.layout
    slopes = problem.rows.per_row(jax.tree_util.Partial(_slopes, model, x), model.frame).T
    order = np.argsort(clusters, kind="stable")[np.sum(clusters < 0) :]
    total, unfinished = np.zeros((layout.size, layout.size)), np.zeros(layout.size)
    closes = np.append(np.diff(clusters[order]) != 0, True)
    step = max(256, _CELLS_AT_ONCE // layout.size)
    for first in range(0, len(order), step):
        rows, ends = order[first : first + step], np.flatnonzero(closes[first : first + step])
        cells = np.asarray(densified(X[rows]), np.float64)
        own, extras = np.hsplit(slopes[rows], [layout.outputs])
        scores = layout.join(own, model.frame.apply(cells, 0).values[:, :, None] * own[:, None], extras)
        scores[0] += unfinished
        sums = np.add.reduceat(np.vstack([scores, 0 * unfinished]), np.append(0, ends + 1))
        total += sums[:-1].T @ sums[:-1]
        unfinished = sums[-1]
    return total


def _slopes(model: LinearModel, x: Array, block: Block) -> Array:
    return block.weights * model.terms(x, block, curvature=False).slope


def has_kink(problem: Problem, x: np.ndarray, width: float) -> bool:
    """Whether the slope jumps near enough rows to matter. Huber's loss has branches, but no jump."""
    jumps, turns = problem.rows.sweep(
        jax.tree_util.Partial(_jumps, problem.model, x, width), problem.model.frame
    ).by_row
    return not jumps < 0.01 * turns


def _jumps(model: LinearModel, x: Array, width: Array, block: Block) -> Sums:
    local = model.local(x, block)
    return Sums((), like(local, _unexplained_turns(model.loss, local, block.y, block.weights, width)))


@jit
def _unexplained_turns(loss: RowLoss, local: Array, y: Any, weights: Array, width: Array) -> Array:
    axis = (np.arange(len(local)) < (loss.outputs or 1))[:, None]
    near = jax.vmap(lambda side: loss.terms(local + side * width * axis, y, True))(np.linspace(-1, 1, 3))
    turn = jnp.abs((near.slope[-1] - near.slope[0]) * axis).sum(0)
    curvature = (jnp.abs(near.curvature) * axis * axis[:, None]).sum((1, 2)).max(0)
    both = jnp.stack([jnp.maximum(turn - 3 * width * curvature, 0), turn])
    return jnp.where((weights > 0) & jnp.isfinite(both), weights * both, 0)
