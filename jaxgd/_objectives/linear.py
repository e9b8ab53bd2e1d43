"""The objective of a linear model, as what one block of rows adds and what the totals mean."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import epsilon, pytree, static
from jaxgd._core.backend import Array, like, namespace, plus_diagonal
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.nonsmooth import Penalty
from jaxgd._core.protocols import Evaluation
from jaxgd._core.xla_cpu import TIGHT_ROWS, no_inline
from jaxgd._design.blocks import Block, Sums
from jaxgd._design.scaling import Scaling
from jaxgd._objectives.layout import Layout
from jaxgd._objectives.pointwise import RowLoss, Terms
from jaxgd._objectives.row_sums import row_terms, turn_of, weigh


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
    least_curvature: Array | None
    layout: Layout = static()
    wary = False
    convex = True  # the survey answers for the loss

    def room(self, params: Array, evaluation: Evaluation, curve: Callable[[Array], Array]) -> Array:
        xp = namespace(params, evaluation.value)
        effects = params * self.layout.is_coef
        explained = xp.abs(xp.sum(effects * curve(effects))) / 2  # about f(intercept alone) - f
        if evaluation.details is None:
            return explained
        # A near-perfect fit explains far more than its noise, and must be accurate beside the noise.
        dispersion, resolution, curvature = evaluation.details[:3]
        eps = epsilon(params)
        least = eps**0.5 * xp.minimum(dispersion, evaluation.noise / eps)  # for when nothing is explained
        rounding = xp.minimum(curvature * resolution**2, 16 * evaluation.noise)  # for an exact fit
        return xp.maximum(xp.clip(explained, least, dispersion), rounding / eps**0.625)


@pytree
class LinearModel:
    """Everything about the objective but the data."""

    loss: RowLoss
    scaling: Scaling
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
        eta = block.design.matvec(coef)
        eta += intercept[:, None]
        if block.offset is not None:
            eta += block.offset
        if not len(extras):
            return eta
        xp = namespace(eta)
        return xp.concatenate([eta, xp.broadcast_to(extras[:, None], (len(extras), eta.shape[1]))])

    def terms(self, x: Array, block: Block, curvature: bool) -> Terms:
        return row_terms(self.loss, self.local(x, block), block.y, block.weights, curvature)

    def block_sums(self, x: Array, width: Array, block: Block, hessian: bool, single_precision: bool = False) -> Sums:
        outputs, design = self.layout.n_outputs, block.design
        inputs = self.loss, self.local(x, block), block.y, block.weights, width if self.smoothing else None
        in_a_tight_loop = block.weights.size == TIGHT_ROWS and is_traced(block.weights)
        weighed = partial(weigh, hessian=hessian)
        (slope, curvature, drift), by_row = no_inline(weighed, *inputs) if in_a_tight_loop else weighed(*inputs)
        totals = {"slope": design.rmatvec(slope[:outputs])}
        if drift is not None:
            totals["drift"] = design.rmatvec(drift[:outputs])
        if curvature is not None:
            totals |= self.layout.products(design, curvature, single_precision)
        return Sums(totals, by_row)

    def block_curve(self, x: Array, direction: Array, block: Block) -> Sums:
        local, move = self.local(x, block), self.local(direction, block._replace(offset=None))
        turn = like(local, turn_of(self.loss, local, move, block.y, block.weights))
        totals = {"slope": block.design.rmatvec(turn[: self.layout.n_outputs])}
        return Sums(totals, {"slope": turn, "weight": block.weights})

    def quadratic(self, x: Array) -> tuple[Array, Array]:
        """The ridge and the gauge: their value, and their gradient, which is linear. Leading axes are kept."""
        xp, layout = namespace(x, self.ridge), self.layout
        if self.scaling.basis is not None:
            intercept, coef, extras = layout.split(x)
            x = layout.join(*self.scaling.unmix(intercept, coef), extras)
        pull = self.ridge * x
        if self.gauge is not None:
            outputs = x[..., : layout.coef.stop].reshape(*x.shape[:-1], -1, layout.n_outputs)
            held = xp.repeat(self.gauge[not layout.intercept :] * outputs.sum(-1), layout.n_outputs, -1)
            pull = pull + xp.concatenate([held, 0 * x[..., layout.coef.stop :]], -1)
        value = xp.sum(x * pull, -1) / 2
        if self.scaling.basis is not None:
            intercept, coef, extras = layout.split(pull)
            pull = layout.join(intercept, self.scaling.mix_slopes(intercept, coef), extras)
        return value, pull

    def with_quadratic(self, hessian: Array) -> Array:
        if self.scaling.basis is None and self.gauge is None:
            return plus_diagonal(hessian, self.ridge)
        if namespace(hessian) is np:
            return hessian + self._quadratic_matrix
        return hessian + self.quadratic(jnp.eye(len(hessian), dtype=hessian.dtype))[1]

    @cached_property
    def _quadratic_matrix(self) -> np.ndarray:
        return self.quadratic(np.eye(self.layout.n_params))[1]

    def _mean(self, sums: Sums, name: str) -> Array:
        """A per-row derivative carried to the flat parameters."""
        local, outputs = sums.by_row[name], self.layout.n_outputs
        return self.layout.join(local[:outputs], sums.totals[name].T, local[outputs:]) / sums.by_row["weight"]

    def curvature(self, sums: Sums) -> Curvature:
        hessian, weight = self.layout.matrix(sums.totals, sums.by_row["curvature"]), sums.by_row["weight"]
        return Curvature(hessian / weight, sums.by_row["bend"] / weight, weight)

    def finish(self, x: Array, sums: Sums, held: Curvature | None = None) -> tuple[Evaluation, Curvature | None]:
        """The evaluation that the sums amount to. `held` stands in if they have no Hessian."""
        xp = namespace(x, sums.by_row["value"])
        rest = self.rest or Rest(0, 0, 0)
        if self.rest:
            sums = Sums(sums.totals, sums.by_row | {"weight": sums.by_row["weight"] + rest.weight})
        mean = {name: total / sums.by_row["weight"] for name, total in sums.by_row.items()}
        quadratic, pull = self.quadratic(x)
        penalty = quadratic + self.goal.penalty.value(x)
        curvature = self.curvature(sums) if "gram" in sums.totals else held
        # eta is rounded to the size of its terms, which may cancel. The Hessian knows each column's.
        linear = slice(self.layout.coef.stop)
        sizes = 1 if curvature is None else xp.sqrt(xp.abs(curvature.hessian.diagonal()[linear]) / curvature.mean)
        rounding, terms = (4 * epsilon(x), xp.sum(xp.abs(x[linear]) * xp.where(xp.isfinite(sizes), sizes, 1)))
        linear_part = rest.value + xp.sum(rest.gradient * x) if self.rest else 0
        noise = rounding * (mean["size"] + abs(rest.value) + xp.sqrt(mean["spread"]) * terms + penalty)
        gradient = self._mean(sums, "slope") + pull + rest.gradient
        if self.smoothing:  # between two kinks there is no curvature, so mere rounding would seem to promise much
            gradient = xp.where(xp.abs(gradient) <= rounding * xp.sqrt(mean["spread"]), 0, gradient)
        evaluation = Evaluation(mean["value"] + linear_part + penalty, gradient, noise, inexact=mean.get("error", 0.0))
        if curvature is None:
            return evaluation, None
        details = Details(
            dispersion=xp.where(curvature.mean > 0, mean["spread"] / curvature.mean, 0),
            resolution=rounding * xp.maximum(terms, xp.sqrt(mean.get("reach", 0))),
            curvature=curvature.mean,
            bias=mean.get("bias"),
            drift=self._mean(sums, "drift") if self.smoothing else None,
        )
        hessian = self.with_quadratic(curvature.hessian)
        return evaluation._replace(hessian=hessian, details=details), curvature

    def finish_curve(self, direction: Array, sums: Sums) -> Array:
        return self._mean(sums, "slope") + self.quadratic(direction)[1]


@pytree
class Derivatives:
    """The kernel of an evaluation."""

    model: LinearModel
    x: Array
    width: Array
    forms_gram: bool = static()
    single_precision: bool = static(default=False)

    @property
    def is_light(self) -> bool:
        """Whether it keeps just one number for each row and sum."""
        layout = self.model.layout
        return not self.forms_gram and layout.n_outputs + layout.n_extras == 1

    def __call__(self, block: Block) -> Sums:
        return self.model.block_sums(self.x, self.width, block, self.forms_gram, self.single_precision)
