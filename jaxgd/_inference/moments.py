"""The sums over rows that standard errors and measures of fit are made of."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, like
from jaxgd._core.jit import jit
from jaxgd._design.blocks import Block, Sums
from jaxgd._design.storage import densified
from jaxgd._fitting.problem import Problem
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.pointwise import RowLoss, Terms

if TYPE_CHECKING:
    from jaxgd._inference.estimation import Estimation

CELLS_AT_ONCE = 1 << 20


class _Needs(NamedTuple):
    """Which of the optional sums to take."""

    matrices: tuple[str, ...]  # "information" and "scores", for `Layout.matrix`
    information: str  # each row's: "observed", "expected" (Fisher's), or "unit" for that of the design alone
    curvature: bool
    pearson: bool
    constant: Callable | None  # the likelihood's
    mean: Callable | None  # the loss's: the curvature with y there is the expected one
    net_of_offset: bool  # whether "y" and "y^2" are of y less the offset


@pytree
class Moments:
    """A kernel. It gives the products for each of `matrices`, and the sums of `by_row`."""

    model: LinearModel
    x: Array
    level: Array  # a typical y, so that its variance does not cancel
    counts: Array  # whether a weight stands for that many rows
    needs: _Needs = static()

    @classmethod
    def of(cls, estimation: "Estimation", matrices: tuple[str, ...]) -> "Moments":
        likelihood, sample = estimation.loss.likelihood, estimation.problem.sample
        pearson = (likelihood.dispersed or likelihood.shows_dispersion) if likelihood else estimation.is_dispersed
        needs = _Needs(
            matrices,
            information={"classical": "expected", "bootstrap": "unit"}.get(estimation.cov, "observed"),
            curvature=pearson or estimation.cov not in ("bootstrap", "none"),
            pearson=pearson,
            constant=likelihood.constant if likelihood else None,
            mean=estimation.loss.mean if likelihood and likelihood.dispersed else None,
            net_of_offset=sample.offset is not None and estimation.training_data.offset_is_known(),
        )
        y = _first_output(jax.tree.leaves(sample.y)[0].T)
        level = np.median(y - _first_output(sample.offset.T) if needs.net_of_offset else y)
        return cls(estimation.problem.model, estimation.x, level, np.bool_(estimation.options.counts), needs)

    @property
    def matrices(self) -> tuple[str, ...]:
        return self.needs.matrices

    @property
    def pearson(self) -> bool:
        return self.needs.pearson

    @property
    def forms_gram(self) -> bool:
        return bool(self.matrices)

    def by_row(self, block: Block) -> dict[str, Array]:
        local = self.model.local(self.x, block)
        inputs = self.model.loss, local, block.y, block.weights, block.offset, self.level, self.counts
        return {name: like(local, values) for name, values in _of_rows(*inputs, self.needs).items()}

    def __call__(self, block: Block) -> Sums:
        by_row = self.by_row(block)
        return Sums({name: self.model.layout.products(block.design, by_row[name]) for name in self.matrices}, by_row)


def _first_output(values: Array) -> Array:
    return values[0] if values.ndim == 2 else values


@partial(jit, static_argnums=7)
def _of_rows(
    loss: RowLoss, local: Array, y: Any, weights: Array, offset: Any, level: Array, counts: Array, needs: _Needs
) -> dict[str, Array]:
    """Return each row's share of each sum, with the rows along the last axis."""
    outputs = loss.outputs or 1
    terms = loss.terms(local, y, needs.curvature)
    target = _first_output(jax.tree.leaves(y)[0])
    centred = (target - _first_output(offset) if needs.net_of_offset else target) - level
    found = {"weight": 1, "value": terms.value, "size": jnp.abs(terms.value), "y": centred, "y^2": centred**2}
    found |= {"slope": terms.slope[0], "eta^2": local[:outputs] ** 2}
    if needs.constant is not None:
        found["constant"] = needs.constant(y)
    if needs.curvature:
        found |= _of_curvature(loss, local, terms, needs)
    if needs.matrices and needs.information == "unit":
        found["information"] = jnp.eye(len(local))[..., None]
    if "scores" in needs.matrices:
        found["scores"] = jnp.where(counts, 1, weights) * terms.slope * terms.slope[:, None]
    live = weights > 0
    found = {name: jnp.where(live, weights * values, 0) for name, values in found.items()}
    return found | {"rows": jnp.where(live, 1.0, 0.0), "log weight": jnp.log(jnp.where(live, weights, 1))}


def _of_curvature(loss: RowLoss, local: Array, terms: Terms, needs: _Needs) -> dict[str, Array]:
    outputs = loss.outputs or 1
    observed = terms.curvature
    expected = observed if needs.mean is None else loss.terms(local, needs.mean(local[0]), True).curvature
    slope = terms.slope[:outputs]
    own = jnp.diagonal(expected).T[:outputs]
    off_diagonal = 1 - np.eye(len(local))[..., None]
    found = {"curvature": jnp.abs(own), "slope^2": slope**2, "coupling": jnp.abs(observed * off_diagonal).sum((0, 1))}
    if needs.matrices:
        found["information"] = expected if needs.information == "expected" else observed
    if needs.pearson:
        residual = jnp.where(own > 0, slope / jnp.sqrt(own), 0)
        found["pearson"] = residual * residual[:, None]
    return found


def log_likelihood(problem: Problem, x: np.ndarray, log_density: Callable, dispersion: float, counts: bool) -> float:
    """Sum `log_density(eta, y, precision)`. A weight scales the precision, unless it `counts` identical rows."""
    kernel = jax.tree_util.Partial(_log_densities, problem.model, x, log_density, np.float64(dispersion), counts)
    return float(problem.rows.sum_blocks(kernel, problem.model.scaling).by_row)


def _log_densities(
    model: LinearModel, x: Array, log_density: Callable, dispersion: Array, counts: Array, block: Block
) -> Sums:
    eta = model.local(x, block)[0]
    return Sums((), like(eta, _weighted_log_densities(log_density, eta, block.y, block.weights, dispersion, counts)))


@jit
def _weighted_log_densities(
    log_density: Callable, eta: Array, y: Array, weights: Array, dispersion: Array, counts: Array
) -> Array:
    copies = jnp.where(counts, weights, 1)
    precision = jnp.where(counts, 1, weights) / dispersion
    return jnp.where(weights > 0, copies * jax.vmap(log_density)(eta, y, precision), 0)


def cluster_scores(problem: Problem, x: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """The sum over clusters of the outer product of each one's gradient. Cluster -1 does not count."""
    model, X, layout = problem.model, problem.spec.data.X, problem.spec.layout
    slopes = problem.rows.map_rows(jax.tree_util.Partial(_slopes, model, x), model.scaling).T
    order = np.argsort(clusters, kind="stable")[np.sum(clusters < 0) :]
    total, unfinished = np.zeros((layout.n_params, layout.n_params)), np.zeros(layout.n_params)
    closes = np.append(np.diff(clusters[order]) != 0, True)
    step = max(256, CELLS_AT_ONCE // layout.n_params)
    for first in range(0, len(order), step):
        rows, ends = order[first : first + step], np.flatnonzero(closes[first : first + step])
        cells = np.asarray(densified(X[rows]), np.float64)
        own, extras = np.hsplit(slopes[rows], [layout.n_outputs])
        scores = layout.join(own, model.scaling.apply(cells, 0).values[:, :, None] * own[:, None], extras)
        scores[0] += unfinished
        sums = np.add.reduceat(np.vstack([scores, 0 * unfinished]), np.append(0, ends + 1))
        total += sums[:-1].T @ sums[:-1]
        unfinished = sums[-1]
    return total


def _slopes(model: LinearModel, x: Array, block: Block) -> Array:
    return block.weights * model.terms(x, block, curvature=False).slope


def has_kink(problem: Problem, x: np.ndarray, width: float) -> bool:
    """Whether the slope jumps near enough rows to matter. Huber's loss has branches, but no jump."""
    jumps, turns = problem.rows.sum_blocks(
        jax.tree_util.Partial(_jumps, problem.model, x, width), problem.model.scaling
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
