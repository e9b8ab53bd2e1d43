"""The sums over rows that standard errors and measures of fit are made of."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, Flag, PyTree, Scalar, assign, diagonal, namespace, put
from jaxgd._core.tiered import tiered
from jaxgd._design.blocks import Block, Sums
from jaxgd._design.gathering import batches_of_rows, on_rows
from jaxgd._fitting.problem import Problem
from jaxgd._io.types import MATRIX_NDIM
from jaxgd._objectives.linear import LinearModel
from jaxgd._objectives.pointwise import RowLoss, Terms

if TYPE_CHECKING:
    from jaxgd._inference.estimation import Estimation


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
    """A kernel. It gives the products for each of `matrices`, and the sums of `by_row`.

    These are "rows", "log weight", and the weighted sums of:

        weight                  1
        value, size             the loss, and its absolute value
        y, y^2                  the first target less `level`, and its square
        slope, slope^2          the loss's derivative in the first output, and its square in each
        |slope|                 its size in each output
        eta^2                   the square of each linear predictor
        constant                the part of the likelihood that the loss leaves out
        curvature, coupling     the absolute second derivatives, on the diagonal and off it
        pearson                 the outer product of the Pearson residuals
        information, scores     the second derivatives, and the outer product of the first
    """

    model: LinearModel
    x: Array
    level: Scalar  # a typical y, so that its variance does not cancel
    counts: Flag  # whether a weight stands for that many rows
    window: Scalar | None  # for a loss with a kink, the half-width over which its curvature is averaged
    needs: _Needs = static()

    @classmethod
    def of(cls, estimation: "Estimation", matrices: tuple[str, ...]) -> "Moments":
        """Return the kernel that takes `matrices`, and the other sums that this estimation needs."""
        likelihood = estimation.loss.likelihood
        sample = estimation.problem.data.sample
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
        if needs.net_of_offset:
            y = y - _first_output(sample.offset.T)
        level = np.median(y)
        counts = np.bool_(estimation.options.counts)
        return cls(estimation.problem.model, estimation.x, level, counts, estimation.window, needs)

    @property
    def matrices(self) -> tuple[str, ...]:
        """The names of the matrices that are summed."""
        return self.needs.matrices

    @property
    def pearson(self) -> bool:
        """Whether Pearson's chi-squared is summed."""
        return self.needs.pearson

    @property
    def forms_gram(self) -> bool:
        """Whether the kernel multiplies X by itself."""
        return bool(self.matrices)

    def by_row(self, block: Block) -> dict[str, Array]:
        """Return each row's share of each sum, with the rows along the last axis."""
        arguments = self.model.arguments(self.x, block)
        rows = (arguments, block.y, block.weights, block.offset)
        return _of_rows(self.model.loss, self.level, self.counts, self.window, *rows, needs=self.needs)

    def __call__(self, block: Block) -> Sums:
        by_row = self.by_row(block)
        products = {name: self.model.layout.products(block.design, by_row[name]) for name in self.matrices}
        return Sums(products, by_row)


def _first_output(values: Array) -> Array:
    return values[0] if values.ndim == MATRIX_NDIM else values


@partial(tiered, rows_from=4, static=("needs",))
def _of_rows(
    loss: RowLoss,
    level: Scalar,
    counts: Flag,
    window: Scalar | None,
    arguments: Array,
    y: PyTree,
    weights: Array,
    offset: Array | None,
    needs: _Needs,
) -> dict[str, Array]:
    """Return each row's share of each sum, with the rows along the last axis."""
    outputs = loss.n_outputs
    terms = loss.terms(arguments, y, needs.curvature and window is None)
    if window is not None:
        below, above = (loss.terms(arguments + side * window, y, curvature=False).slope for side in (-1, 1))
        terms = terms._replace(curvature=((above - below) / (2 * window))[None])
    target = _first_output(jax.tree.leaves(y)[0])
    if needs.net_of_offset:
        assert offset is not None
        target = target - _first_output(offset)
    centred = target - level
    found: dict[str, Scalar] = {
        "weight": 1,
        "value": terms.value,
        "size": jnp.abs(terms.value),
        "y": centred,
        "y^2": centred**2,
    }
    found |= {"slope": terms.slope[0], "|slope|": jnp.abs(terms.slope[:outputs]), "eta^2": arguments[:outputs] ** 2}
    if needs.constant is not None:
        found["constant"] = needs.constant(y)
    if needs.curvature:
        found |= _of_curvature(loss, arguments, terms, needs)
    if needs.matrices and needs.information == "unit":
        found["information"] = jnp.eye(len(arguments))[..., None]
    if "scores" in needs.matrices:
        found["scores"] = jnp.where(counts, 1, weights) * terms.slope * terms.slope[:, None]
    live = weights > 0
    weighted: dict[str, Array] = {name: jnp.where(live, weights * values, 0) for name, values in found.items()}
    return weighted | {"rows": jnp.where(live, 1.0, 0.0), "log weight": jnp.log(jnp.where(live, weights, 1))}


def _of_curvature(loss: RowLoss, arguments: Array, terms: Terms, needs: _Needs) -> dict[str, Array]:
    """Return each row's unweighted share of the sums that need second derivatives."""
    outputs = loss.n_outputs
    observed = terms.curvature
    expected = observed if needs.mean is None else loss.terms(arguments, needs.mean(arguments[0]), True).curvature
    slope = terms.slope[:outputs]
    own = diagonal(expected)[:outputs]
    off_diagonal = 1 - np.eye(len(arguments))[..., None]
    found = {"curvature": jnp.abs(own), "slope^2": slope**2, "coupling": jnp.abs(observed * off_diagonal).sum((0, 1))}
    if needs.matrices:
        found["information"] = expected if needs.information == "expected" else observed
    if needs.pearson:
        residual = jnp.where(own > 0, slope / jnp.sqrt(own), 0)
        found["pearson"] = residual * residual[:, None]
    return found


def log_likelihood(problem: Problem, x: Array, log_density: Callable, dispersion: float, counts: bool) -> float:
    """Return the sum of `log_density(eta, y, precision)`. A weight scales the precision, unless it `counts` rows."""
    kernel = jax.tree_util.Partial(_log_densities, problem.model, x, log_density, np.float64(dispersion), counts)
    return float(problem.rows.sum_blocks(kernel, problem.scaling).by_row)


def _log_densities(
    model: LinearModel, x: Array, log_density: Callable, dispersion: Array, counts: Array, block: Block
) -> Sums:
    eta = model.arguments(x, block)[0]
    return Sums((), _weighted_log_densities(log_density, dispersion, counts, eta, block.y, block.weights))


@partial(tiered, rows_from=3)
def _weighted_log_densities(
    log_density: Callable, dispersion: Array, counts: Array, eta: Array, y: Array, weights: Array
) -> Array:
    copies = jnp.where(counts, weights, 1)
    precision = jnp.where(counts, 1, weights) / dispersion
    return jnp.where(weights > 0, copies * jax.vmap(log_density)(eta, y, precision), 0)


def cluster_scores(problem: Problem, x: Array, clusters: np.ndarray) -> np.ndarray:
    """Return the sum over clusters of the outer product of each one's gradient. Cluster -1 does not count.

    The rows are taken in order of cluster, some at a time, so a cluster may go on from one batch to the next.
    """
    model = problem.model
    X = problem.spec.matrix
    n_params = problem.spec.layout.n_params
    slopes = problem.rows.map_rows(jax.tree_util.Partial(_slopes, model, x), model.scaling).T
    n_uncounted = np.count_nonzero(clusters < 0)
    order = np.argsort(clusters, kind="stable")[n_uncounted:]
    total = np.zeros((n_params, n_params))
    unfinished: Array = np.zeros(n_params)  # the gradient so far of the cluster that the last batch ended in
    ends_cluster = np.append(np.diff(clusters[order]) != 0, True)
    for batch in batches_of_rows(X, len(order), n_params):
        rows = order[batch]
        products, unfinished = on_rows(
            _cluster_products, X, rows, (slopes[rows], ends_cluster[batch]), model, unfinished
        )
        total += products
    return total


def _cluster_products(
    cells: Array, slopes: Array, ends_cluster: Array, model: LinearModel, unfinished: Array
) -> tuple[Array, Array]:
    """Return the outer products of the clusters that end in these rows, and the gradient so far of the next."""
    layout = model.layout
    output_slopes, extra_slopes = namespace(slopes).hsplit(slopes, [layout.n_outputs])
    scaled = model.scaling.apply(cells, 0).values
    scores = layout.join(output_slopes, scaled[:, :, None] * output_slopes[:, None], extra_slopes)
    scores = assign(scores, 0, scores[0] + unfinished)
    if namespace(scores) is np:
        # With a row of zeros added, the last sum is always of an unfinished cluster, which may be empty.
        padded = np.vstack([scores, 0 * unfinished])
        sums = np.add.reduceat(padded, np.append(0, np.flatnonzero(ends_cluster) + 1))
        return sums[:-1].T @ sums[:-1], sums[-1]
    by_cluster = jax.ops.segment_sum(scores, ends_cluster.cumsum() - ends_cluster, len(scores) + 1)
    n_finished = ends_cluster.sum()
    finished = put(by_cluster, n_finished, 0)
    return finished.T @ finished, by_cluster[n_finished]


def _slopes(model: LinearModel, x: Array, block: Block) -> Array:
    return block.weights * model.terms(x, block, curvature=False).slope
