"""The objective of a linear model, as what one block of rows adds and what the totals mean.

With eta = X b + offset and weights w that sum to 1, the mean loss has the gradient X' (w slope) and
the Hessian X' diag(w curvature) X, where slope and curvature are a row's derivatives in its eta.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import xla_cpu
from jaxgd._core.arrays import epsilon, probe_vector, pytree, static
from jaxgd._core.backend import Array, Scalar, absolute, like, namespace, plus_diagonal
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.jit import jit
from jaxgd._core.nonsmooth import Nonsmooth
from jaxgd._core.protocols import Evaluation, RowStatistics
from jaxgd._design.blocks import Block, Sums
from jaxgd._design.scaling import Scaling
from jaxgd._objectives.custom_penalty import CustomPenalty
from jaxgd._objectives.layout import Layout
from jaxgd._objectives.pointwise import RowLoss, Terms
from jaxgd._objectives.row_sums import row_terms, slope_change, weighted_terms

# An exact fit has no scale but rounding. Dividing that by eps^0.625, which is the default tol in float64,
# makes the default ask for a gap no smaller than rounding leaves.
_EXACT_FIT_POWER = 0.625
_EXACT_FIT_ROUNDING = 16  # times the value's own rounding, at most


class Form(Enum):
    """How much of the Hessian an evaluation computes. The value is the number of its axes."""

    NONE = 0
    DIAGONAL = 1
    MATRIX = 2


class Curvature(NamedTuple):
    """The Hessian of the mean loss alone, which can stand in for a later one."""

    hessian: Array  # or its diagonal
    mean: Scalar  # the mean size of a row's curvature
    weight: Scalar  # of the rows that it is taken over
    point: Array


class ScreenedRows(NamedTuple):
    """Rows that are left out of the data, because their share of the mean loss is linear."""

    weight: Scalar
    value: Scalar  # at the origin
    gradient: Scalar


@pytree
class LinearTraits:
    """The `Traits` of a linear model."""

    penalty: Nonsmooth
    hessian_cost: Scalar
    strong_convexity: Array | None
    layout: Layout = static()
    may_have_plateaus = False
    may_have_saddles = False  # the pilot sample answers for the loss

    def tolerance_scale(self, params: Array, evaluation: Evaluation, hvp: Callable[[Array], Array]) -> Scalar:
        """Return what the columns explain, f(intercept alone) - f; or the dispersion, if that is smaller."""
        xp = namespace(params, evaluation.value)
        effects = params * self.layout.is_coef
        explained = abs((effects * hvp(effects)).sum()) / 2
        if (rows := evaluation.rows) is None:
            return explained
        eps = epsilon(params)
        if_nothing_is_explained = eps**0.5 * xp.minimum(rows.dispersion, evaluation.rounding / eps)
        # A near-perfect fit explains far more than its noise, and must be accurate beside the noise.
        scale = xp.minimum(xp.maximum(explained, if_nothing_is_explained), rows.dispersion)
        rounding = xp.minimum(rows.curvature * rows.eta_rounding**2, _EXACT_FIT_ROUNDING * evaluation.rounding)
        return xp.maximum(scale, rounding / eps**_EXACT_FIT_POWER)


@pytree
class LinearModel:
    """Everything about the objective but the data. Its parameters, x, are those of the scaled columns."""

    loss: RowLoss
    scaling: Scaling
    traits: LinearTraits
    ridge: Array  # per flat parameter
    # A loss that ignores a shift of all its outputs has a line of optima. A quadratic penalty of this strength on
    # each sum over outputs (the intercepts' first) picks the one that sums to zero, and costs nothing there.
    sum_to_zero: Array | None = None
    custom: CustomPenalty | None = None  # its remainder is added here, and its L1 part is in `traits.penalty`
    screened: ScreenedRows | None = None
    smoothing: bool = static(default=False)

    @property
    def layout(self) -> Layout:
        return self.traits.layout

    def arguments(self, x: Array, block: Block) -> Array:
        """Return the arguments of each row's loss: eta, then the extras, with the rows along the last axis."""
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
        return row_terms(self.loss, self.arguments(x, block), block.y, block.weights, curvature)

    def block_sums(self, x: Array, bandwidth: Scalar, block: Block, form: Form, single_precision: bool = False) -> Sums:
        """Return what the block adds to an evaluation."""
        outputs = self.layout.n_outputs
        loss = replace(self.loss, diagonal_only=True) if form is Form.DIAGONAL else self.loss
        inputs = (loss, self.arguments(x, block), block.y, block.weights, bandwidth if self.smoothing else None)
        weigh = partial(weighted_terms, curvature=form is not Form.NONE)
        is_tight_loop = block.weights.size == xla_cpu.TIGHT_ROWS and is_traced(block.weights)
        weighted, by_row = xla_cpu.no_inline(weigh, *inputs) if is_tight_loop else weigh(*inputs)
        totals = {"slope": block.design.rmatvec(weighted["slope"][:outputs])}
        if self.smoothing:
            totals["drift"] = block.design.rmatvec(weighted["drift"][:outputs])
        if form is Form.MATRIX:
            totals |= self.layout.products(block.design, weighted["curvature"], single_precision)
        elif form is Form.DIAGONAL:
            totals["curvature"] = block.design.gram_diagonal(weighted["curvature"][:outputs])
        return Sums(totals, by_row)

    def evaluation(self, x: Array, sums: Sums, lagged: Curvature | None = None) -> tuple[Evaluation, Curvature | None]:
        """Return the evaluation that the sums amount to, and its curvature. `lagged` stands in if they have none."""
        xp = namespace(x, sums.by_row["value"])
        screened = self.screened or ScreenedRows(0, 0, 0)
        if self.screened:
            sums = Sums(sums.totals, sums.by_row | {"weight": sums.by_row["weight"] + screened.weight})
        mean = {name: total / sums.by_row["weight"] for name, total in sums.by_row.items()}
        curvature = self._curvature(x, sums) if "curvature" in mean else lagged
        smooth_penalty, penalty_gradient = self.smooth_penalty(x)
        nonsmooth_penalty = self.traits.penalty.value(x)
        value = mean["value"] + smooth_penalty + nonsmooth_penalty
        gradient = self._carried_to_params(sums, "slope") + penalty_gradient
        if self.screened:
            value = value + screened.value + (screened.gradient * x).sum()
            gradient = gradient + screened.gradient

        # The value is rounded to the size of its terms, and so is eta, whose error the slopes carry into it.
        accuracy = self.loss.accuracy
        unit = accuracy.rounding(x)
        eta_terms = self._size_of_eta_terms(x, curvature)
        slope_size = xp.sqrt(mean["slope^2"])
        size = mean["size"] + abs(screened.value) + slope_size * eta_terms + abs(smooth_penalty) + nonsmooth_penalty
        if self.smoothing:  # between two kinks there is no curvature, so mere rounding would seem to promise much
            gradient = xp.where(abs(gradient) <= unit * slope_size, 0, gradient)
        evaluation = Evaluation(value, gradient, unit * size, quadrature_error=mean.get("quadrature_error", 0.0))
        if accuracy.noise:
            evaluation = evaluation._replace(noise=accuracy.noise * size)
        if curvature is None:
            return evaluation, None
        rows = RowStatistics(
            dispersion=xp.where(curvature.mean > 0, mean["slope^2"] / curvature.mean, 0),
            eta_rounding=unit * xp.maximum(eta_terms, xp.sqrt(mean.get("eta^2", 0))),
            curvature=curvature.mean,
        )
        if self.smoothing:
            rows = rows._replace(smoothing_bias=mean["bias"], gradient_drift=self._carried_to_params(sums, "drift"))
        hessian = self.with_penalty_hessian(curvature.hessian, x)
        if (polyhedron := self.traits.penalty.polyhedron) is not None and hessian.ndim == Form.MATRIX.value:
            # No step crosses an equality, so this changes none. It shows that the equality determines those directions.
            hessian = hessian + polyhedron.stiffness(polyhedron.is_equality, hessian.diagonal())
        return evaluation._replace(hessian=hessian, rows=rows), curvature

    def _carried_to_params(self, sums: Sums, name: str) -> Array:
        """Return the mean of a derivative in each row's arguments, as one in the flat parameters."""
        plain_sum = sums.by_row[name]
        outputs = self.layout.n_outputs
        return self.layout.join(plain_sum[:outputs], sums.totals[name].T, plain_sum[outputs:]) / sums.by_row["weight"]

    def _curvature(self, x: Array, sums: Sums) -> Curvature:
        weight = sums.by_row["weight"]
        if "gram" in sums.totals:
            hessian = self.layout.matrix(sums.totals, sums.by_row["curvature"]) / weight
        else:
            hessian = self._carried_to_params(sums, "curvature")
        return Curvature(hessian, sums.by_row["|curvature|"] / weight, weight, x)

    def _size_of_eta_terms(self, x: Array, curvature: Curvature | None) -> Array:
        """Return sum |x_j| |X_j|. The Hessian's diagonal gives the size of each column."""
        linear = slice(self.layout.coef.stop)
        if curvature is None:
            return absolute(x[linear]).sum()
        xp = namespace(x, curvature.hessian)
        diagonal = curvature.hessian if curvature.hessian.ndim == 1 else curvature.hessian.diagonal()
        sizes = xp.sqrt(absolute(diagonal[linear]) / curvature.mean)
        return (abs(x[linear]) * xp.where(xp.isfinite(sizes), sizes, 1)).sum()

    def block_hvp(self, x: Array, direction: Array, block: Block) -> Sums:
        """Return what the block adds to the Hessian times `direction`."""
        arguments = self.arguments(x, block)
        move = self.arguments(direction, block._replace(offset=None))
        change = like(arguments, slope_change(self.loss, arguments, move, block.y, block.weights))
        totals = {"slope": block.design.rmatvec(change[: self.layout.n_outputs])}
        return Sums(totals, {"slope": change, "weight": block.weights})

    def hvp(self, x: Array, direction: Array, sums: Sums) -> Array:
        """Return the product that the sums of `block_hvp` amount to."""
        product = self._carried_to_params(sums, "slope") + self._quadratic_penalty(direction)[1]
        return product if self.custom is None else product + like(product, _custom_hvp(self._custom, x, direction))

    def smooth_penalty(self, x: Array) -> tuple[Scalar, Array]:
        """Return the value and the gradient of the penalties that are differentiable."""
        value, gradient = self._quadratic_penalty(x)
        if self.custom is None:
            return value, gradient
        custom_value, custom_gradient = _custom_gradient(self._custom, x)
        return value + like(gradient, custom_value), gradient + like(gradient, custom_gradient)

    def separable_penalty_curvature(self, x: Array) -> Array:
        """Return the Hessian of `smooth_penalty` as its diagonal, with no basis; NaN if it has other entries."""
        return self.ridge if self.custom is None else self.ridge + like(x, _custom_separable(self._custom, x))

    def custom_gradient(self, x: Array) -> Scalar:
        return 0.0 if self.custom is None else like(x, _custom_gradient(self._custom, x)[1])

    def custom_hessian(self, x: Array) -> Array:
        return like(x, _custom_hessian(self._custom, x))

    def with_penalty_hessian(self, hessian: Array, x: Array) -> Array:
        """Return a matrix, or a diagonal, plus that of the Hessian of `smooth_penalty`."""
        is_diagonal = hessian.ndim == 1
        if self.custom is not None:
            hessian = hessian + (like(x, _custom_diagonal(self._custom, x)) if is_diagonal else self.custom_hessian(x))
        if is_diagonal:
            return hessian + self.ridge + self._on_sums_over_outputs(lambda sums: 1.0 + 0 * sums, x)
        if self.scaling.basis is None and self.sum_to_zero is None:
            return plus_diagonal(hessian, self.ridge)
        if namespace(hessian) is np:
            return hessian + self._quadratic_matrix
        return hessian + self._quadratic_penalty(jnp.eye(len(hessian), dtype=hessian.dtype))[1]

    def _quadratic_penalty(self, x: Array) -> tuple[Array, Array]:
        """Return the value and the gradient of the ridge and of `sum_to_zero`. Leading axes are kept."""
        layout = self.layout
        if self.scaling.basis is not None:
            intercept, coef, extras = layout.split(x)
            x = layout.join(*self.scaling.unmix(intercept, coef), extras)
        gradient = self.ridge * x
        if self.sum_to_zero is not None:
            gradient = gradient + self._on_sums_over_outputs(lambda sums: sums, x)
        value = (x * gradient).sum(-1) / 2
        if self.scaling.basis is not None:
            intercept, coef, extras = layout.split(gradient)
            gradient = layout.join(intercept, self.scaling.mix_slopes(intercept, coef), extras)
        return value, gradient

    def _on_sums_over_outputs(self, function: Callable[[Array], Array], x: Array) -> Scalar:
        """Return `sum_to_zero` times a function of each sum over outputs, for each parameter in that sum."""
        if self.sum_to_zero is None:
            return 0.0
        layout = self.layout
        xp = namespace(x, self.sum_to_zero)
        sums = x[..., : layout.coef.stop].reshape(*x.shape[:-1], -1, layout.n_outputs).sum(-1)
        strength = self.sum_to_zero if layout.intercept else self.sum_to_zero[1:]
        repeated = xp.repeat(strength * function(sums), layout.n_outputs, -1)
        return xp.concatenate([repeated, 0 * x[..., layout.coef.stop :]], -1)

    @cached_property
    def _quadratic_matrix(self) -> Array:
        return self._quadratic_penalty(np.eye(self.layout.n_params))[1]

    @property
    def _custom(self) -> "_Remainder":
        assert self.custom is not None
        return _Remainder(self.custom, self.scaling, self.layout)


@pytree
class _Remainder:
    """A custom penalty's remainder, as a function of the flat parameters."""

    penalty: CustomPenalty
    scaling: Scaling
    layout: Layout = static()

    def __call__(self, x: Array) -> Array:
        intercept, coef, extras = self.layout.split(x)
        restored = self.layout.join(*self.scaling.restore(intercept, coef), extras)
        return self.penalty.remainder(self.layout.coefficients(restored))

    def concavity_on_kinks(self, x: Array, diagonal: Array) -> Scalar:
        """Return what lifts the diagonal to zero for the coefficients that are on a kink.

        That makes the model there the tangent, an upper bound, as in Zou and Li's local linear approximation.
        Otherwise each of the many columns that are not in use would make the Hessian indefinite.
        """
        if not self.penalty.has_kinks:
            return 0.0
        is_on_kink = self.layout.coefficients(x) * self.scaling.inv_scale[:, None] == self.penalty.l1_centre
        return jnp.where(self.layout.per_coefficient(is_on_kink), jnp.maximum(-diagonal, 0), 0)


@jit
def _custom_gradient(remainder: _Remainder, x: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(remainder)(x)


@jit
def _custom_hvp(remainder: _Remainder, x: Array, direction: Array) -> Array:
    return jax.jvp(jax.grad(remainder), (x,), (direction,))[1]


@jit
def _custom_hessian(remainder: _Remainder, x: Array) -> Array:
    hessian = jax.hessian(remainder)(x)
    return plus_diagonal(hessian, remainder.concavity_on_kinks(x, hessian.diagonal()))


@jit
def _custom_diagonal(remainder: _Remainder, x: Array) -> Array:
    """Hutchinson's estimate, which is exact for a sum over the coefficients. It serves only to precondition."""
    signs = np.sign(probe_vector(len(x))).astype(x.dtype)
    return jnp.maximum(signs * _custom_hvp(remainder, x, signs), 0)


@jit
def _custom_separable(remainder: _Remainder, x: Array) -> Array:
    probe = probe_vector(len(x)).astype(x.dtype)
    diagonal = _custom_hvp(remainder, x, jnp.ones_like(x))
    return jnp.where(jnp.allclose(_custom_hvp(remainder, x, probe), diagonal * probe, atol=0), diagonal, jnp.nan)


@pytree
class EvaluationKernel:
    """The function of a block whose sum over the blocks gives an evaluation."""

    model: LinearModel
    x: Array
    bandwidth: Scalar
    form: Form = static()
    single_precision: bool = static(default=False)

    @property
    def forms_gram(self) -> bool:
        return self.form is Form.MATRIX

    @property
    def is_light(self) -> bool:
        """Whether it keeps just one number for each row and sum."""
        layout = self.model.layout
        return self.form is Form.NONE and layout.n_outputs + layout.n_extras == 1

    def __call__(self, block: Block) -> Sums:
        return self.model.block_sums(self.x, self.bandwidth, block, self.form, self.single_precision)
