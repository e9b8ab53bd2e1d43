"""The objective of a linear model, as what one block of rows adds and what the totals mean."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.arrays import Array, epsilon, namespace, pytree, static
from jaxgd.design.blocks import Block, Frame
from jaxgd.design.rows import Sums
from jaxgd.objective.base import Evaluation
from jaxgd.objective.rowwise import RowLoss, Terms
from jaxgd.penalties import Penalty


@dataclass(frozen=True)
class Layout:
    """The flat parameters: the intercepts if any, the (width, outputs) coefficients, the extras."""

    width: int
    outputs: int
    extras: int
    intercept: bool

    @property
    def coef(self) -> slice:
        return slice(self.intercept * self.outputs, (self.intercept + self.width) * self.outputs)

    @property
    def size(self) -> int:
        return self.coef.stop + self.extras

    def split(self, x: Array) -> tuple[Array, Array, Array]:
        """Intercepts, coefficients and extras. Leading axes are kept."""
        lead = x.shape[:-1]
        intercept = x[..., : self.outputs] if self.intercept else np.zeros((*lead, self.outputs), x.dtype)
        return intercept, x[..., self.coef].reshape(*lead, self.width, self.outputs), x[..., self.coef.stop :]

    def join(self, intercept: Array, coef: Array, extras: Array) -> Array:
        parts = [intercept, coef.reshape(*coef.shape[:-2], self.width * self.outputs), extras]
        return namespace(*parts).concatenate(parts[not self.intercept :], axis=-1)

    def columns(self, parameters: list[int]) -> list[int]:
        """The columns that these flat parameters belong to."""
        coef = self.coef
        return sorted({(i - coef.start) // self.outputs for i in parameters if coef.start <= i < coef.stop})

    def per_column(self, values: Array, elsewhere: Array = 0) -> Array:
        """A flat vector with one value for all the coefficients of each column."""
        rest = (np.full(count, elsewhere, values.dtype) for count in (self.outputs, self.extras))
        return self.join(next(rest), values[:, None].repeat(self.outputs, 1), next(rest))


class Curvature(NamedTuple):
    hessian: Array  # of the mean loss alone
    mean: Array  # the mean size of a row's curvature
    weight: Array  # of the rows that it is taken over


class Rest(NamedTuple):
    """Rows that are left out of the data, because their share of the mean loss is linear."""

    weight: Array
    value: Array  # at the origin
    gradient: Array


class Details(NamedTuple):
    dispersion: Array  # the objective's own unit of noise: the mean squared residual, for least squares
    resolution: Array  # the rounding in eta
    curvature: Array  # the mean size of a row's
    bias: Array | None = None  # a bound on what smoothing costs
    drift: Array | None = None  # the derivative of the gradient in the width


@pytree
class LinearGoal:
    penalty: Penalty
    hessian_cost: Array
    layout: Layout = static()
    wary = False
    convex = True  # the survey answers for the loss

    def room(self, params: Array, evaluation: Evaluation, curve: Callable[[Array], Array]) -> Array:
        effects = params * self.layout.per_column(np.ones(self.layout.width, params.dtype))
        explained = jnp.abs(jnp.sum(effects * curve(effects))) / 2  # about f(intercept alone) - f
        if evaluation.details is None:
            return explained
        # A near-perfect fit explains far more than its noise, and must be accurate beside the noise.
        dispersion, resolution, curvature = evaluation.details[:3]
        eps = epsilon(params)
        least = eps**0.5 * jnp.minimum(dispersion, evaluation.noise / eps)  # for when nothing is explained
        rounding = jnp.minimum(curvature * resolution**2, 16 * evaluation.noise)  # for an exact fit
        return jnp.maximum(jnp.clip(explained, least, dispersion), rounding / eps**0.625)


@pytree
class LinearModel:
    """Everything about the objective but the data."""

    loss: RowLoss
    frame: Frame
    goal: LinearGoal
    ridge: Array  # per flat parameter
    # A loss that ignores a shift of all its outputs has a line of optima. This penalty on each
    # sum over outputs (intercepts first) picks the one that sums to zero, and costs nothing there.
    gauge: Array | None = None
    rest: Rest | None = None
    smoothing: bool = static(default=False)

    @property
    def layout(self) -> Layout:
        return self.goal.layout

    def local(self, x: Array, block: Block) -> Array:
        """The arguments of each row's loss, (outputs + extras, rows)."""
        intercept, coef, extras = self.layout.split(x)
        eta = block.design.times(coef) + intercept[:, None]
        if block.offset is not None:
            eta += block.offset
        return jnp.concatenate([eta, jnp.broadcast_to(extras[:, None], (len(extras), eta.shape[1]))])

    def block_sums(self, x: Array, width: Array, block: Block, hessian: bool, rough: bool = False) -> Sums:
        outputs, design = self.layout.outputs, block.design
        local = self.local(x, block)
        plain = self.loss.terms(local, block.y, hessian, width if self.smoothing else None)

        def weigh(term: Array) -> Array:
            return jnp.where(block.weights > 0, block.weights * term, 0)

        terms: Terms = jax.tree.map(weigh, plain)
        totals = {"slope": design.weighted_sum(terms.slope[:outputs])}
        by_row = {
            "weight": block.weights,
            "value": terms.value,
            "slope": terms.slope,
            "size": weigh(jnp.abs(plain.value) + jnp.abs(plain.slope * local).sum(0)),
            "spread": weigh((plain.slope[:outputs] ** 2).sum(0)),
        }
        if terms.drift is not None:
            totals["drift"] = design.weighted_sum(terms.drift[:outputs])
            by_row |= {"drift": terms.drift, "bias": terms.bias, "error": terms.error}
        if terms.curvature is not None:
            pairs = [terms.curvature[k, k:outputs] for k in range(outputs)]
            totals["gram"] = design.gram(jnp.concatenate(pairs), rough)
            totals["cross"] = design.weighted_sum(terms.curvature[:outputs].reshape(-1, local.shape[1]))
            by_row["curvature"] = terms.curvature
            by_row["bend"] = weigh(sum(jnp.abs(plain.curvature[k, k]) for k in range(outputs)))  # type: ignore
            by_row["reach"] = weigh((local[:outputs] ** 2).sum(0))
        return Sums(totals, by_row)

    def block_curve(self, x: Array, direction: Array, block: Block) -> Sums:
        def slopes(x: Array) -> Sums:
            totals, by_row = self.block_sums(x, 0, block, hessian=False)
            return Sums({"slope": totals["slope"]}, {"slope": by_row["slope"]})

        totals, by_row = jax.jvp(slopes, (x,), (direction,))[1]
        return Sums(totals, by_row | {"weight": block.weights})

    def quadratic(self, x: Array) -> Array:
        intercept, coef, extras = self.layout.split(x)
        intercept, coef = self.frame.unmix(intercept, jnp.asarray(coef))
        value = jnp.sum(self.ridge * self.layout.join(intercept, coef, extras) ** 2)
        if self.gauge is not None:
            value += jnp.sum(self.gauge * jnp.append(intercept.sum(), coef.sum(1)) ** 2)
        return value / 2

    def _mean(self, sums: Sums, name: str) -> Array:
        """A per-row derivative carried to the flat parameters."""
        local, outputs = sums.by_row[name], self.layout.outputs
        return self.layout.join(local[:outputs], sums.totals[name].T, local[outputs:]) / sums.by_row["weight"]

    def curvature(self, sums: Sums) -> Curvature:
        width, outputs = self.layout.width, self.layout.outputs
        pair = np.zeros((outputs, outputs), int)
        pair[np.triu_indices(outputs)] = np.arange(outputs * (outputs + 1) // 2)
        gram = sums.totals["gram"][np.maximum(pair, pair.T)] if outputs > 1 else sums.totals["gram"][None]
        gram = gram.transpose(2, 0, 3, 1).reshape(width * outputs, width * outputs).astype(self.ridge.dtype)
        local = sums.by_row["curvature"]
        cross = sums.totals["cross"].T.reshape(width * outputs, len(local))
        first, last = slice(outputs * self.layout.intercept), slice(outputs, None)
        hessian = jnp.block([
            [local[first, first], cross[:, first].T, local[first, last]],
            [cross[:, first], gram, cross[:, last]],
            [local[first, last].T, cross[:, last].T, local[last, last]],
        ])  # fmt: skip
        weight = sums.by_row["weight"]
        return Curvature(hessian / weight, sums.by_row["bend"] / weight, weight)

    @partial(jax.jit, inline=True)
    def finish(self, x: Array, sums: Sums, held: Curvature | None = None) -> tuple[Evaluation, Curvature | None]:
        """The evaluation that the sums amount to. `held` stands in if they have no Hessian."""
        rest = self.rest or Rest(0, 0, 0)
        sums = sums._replace(by_row=sums.by_row | {"weight": sums.by_row["weight"] + rest.weight})
        mean = {name: total / sums.by_row["weight"] for name, total in sums.by_row.items()}
        quadratic, pull = jax.value_and_grad(self.quadratic)(x)
        penalty = quadratic + self.goal.penalty.value(x)
        curvature = self.curvature(sums) if "gram" in sums.totals else held
        # eta is rounded to the size of its terms, which may cancel. The Hessian knows each column's.
        linear = slice(self.layout.coef.stop)
        sizes = 1 if curvature is None else jnp.sqrt(jnp.abs(jnp.diag(curvature.hessian)[linear]) / curvature.mean)
        rounding, terms = (4 * epsilon(x), jnp.sum(jnp.abs(x[linear]) * jnp.where(jnp.isfinite(sizes), sizes, 1)))
        linear_part = rest.value + jnp.sum(rest.gradient * x) if self.rest else 0
        noise = rounding * (mean["size"] + abs(rest.value) + jnp.sqrt(mean["spread"]) * terms + penalty)
        gradient = self._mean(sums, "slope") + pull + rest.gradient
        evaluation = Evaluation(mean["value"] + linear_part + penalty, gradient, noise, inexact=mean.get("error", 0.0))
        if curvature is None:
            return evaluation, None
        details = Details(
            dispersion=jnp.where(curvature.mean > 0, mean["spread"] / curvature.mean, 0),
            resolution=rounding * jnp.maximum(terms, jnp.sqrt(mean.get("reach", 0))),
            curvature=curvature.mean,
            bias=mean.get("bias"),
            drift=self._mean(sums, "drift") if self.smoothing else None,
        )
        hessian = curvature.hessian + jax.hessian(self.quadratic)(x)
        return evaluation._replace(hessian=hessian, details=details), curvature

    @jax.jit
    def finish_curve(self, direction: Array, sums: Sums) -> Array:
        return self._mean(sums, "slope") + jax.grad(self.quadratic)(direction)


@pytree
class Derivatives:
    """The kernel of an evaluation."""

    model: LinearModel
    x: Array
    width: Array
    forms_gram: bool = static()
    rough: bool = static(default=False)

    def __call__(self, block: Block) -> Sums:
        return self.model.block_sums(self.x, self.width, block, self.forms_gram, self.rough)
