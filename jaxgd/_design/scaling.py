"""The solver's coordinates: X standardised, and its nearly dependent columns replaced, with no copy of the whole."""

from typing import NamedTuple

import numpy as np

from jaxgd._core.arrays import limits
from jaxgd._core.backend import Array, contract, namespace, put
from jaxgd._design.blocks import ColumnsReplaced, Dense, Design

_LEADING_BITS = 21  # two factors this long, summed over 2,048 columns, multiply exactly in float64
# Between these inverse scales, products of raw columns are far from overflow and underflow.
_LEAST_MILD_SCALE = 1e-50
_MOST_MILD_SCALE = 1e50
_MILD_CENTRE = 4  # in units of the scale. Centring a Gram matrix afterwards magnifies its rounding by the square of it


class Basis(NamedTuple):
    """A change of basis that undoes near dependence: `Z[:, columns]` becomes `Z @ mix + shift`."""

    columns: Array  # (k,)
    mix: Array  # (n_features, k)
    shift: Array  # (k,), the share of a column of ones


class Scaling(NamedTuple):
    """The map from the user's columns to the solver's: Z = (X - centre) * inv_scale, then the basis.

    A model is an `intercept` of shape (..., K) and a `coef` of shape (..., n_features, K), for K outputs.
    """

    centre: Array
    inv_scale: Array  # powers of two, where a basis or a bound needs them to be exact
    basis: Basis | None = None

    @classmethod
    def identity(cls, n_features: int) -> "Scaling":
        return cls(np.zeros(n_features), np.ones(n_features))

    def apply(self, raw: Array, row_axis: int, mask: Array | None = None) -> Dense:
        """Return the solver's columns for a block of X, with zeros in the rows outside `mask`."""
        xp = namespace(raw, self.inv_scale, mask)
        if self.basis is not None and row_axis == 1:
            raw = raw.T
            row_axis = 0
        if xp is not np:
            raw = xp.asarray(raw).astype(self.inv_scale.dtype)
        centre = _with_axis(self.centre, row_axis)
        inv_scale = _with_axis(self.inv_scale, row_axis)
        values = raw - centre
        if self.basis is None:
            values *= inv_scale
        else:
            # The basis cancels the leading digits, so what the subtraction rounded away matters.
            error = _subtraction_error(raw, centre, values)
            values *= inv_scale
            mixed = _precise_product(values, error * inv_scale, self.basis)
            values = put(values, (slice(None), self.basis.columns), mixed)
        if mask is not None:
            feature_axis = 1 - row_axis
            values = xp.where(_with_axis(mask, feature_axis), values, 0)
        return Dense(values, row_axis)

    def apply_to_sparse(
        self, products: Design, dense: Array | None, dense_columns: Array, mask: Array | None
    ) -> Design:
        """Return the solver's columns for a sparse block: the dense ones cell by cell, and the rest by algebra.

        `dense` holds the dense columns, with the rows along its last axis.
        """
        design: Design = Scaled(products, put(self.centre, dense_columns, 0), self.inv_scale)
        if dense is not None and len(dense_columns) > 0:
            dense_scaling = Scaling(self.centre[dense_columns], self.inv_scale[dense_columns])
            design = ColumnsReplaced(design, dense_columns, dense_scaling.apply(dense, 1, mask))
        if self.basis is not None:
            mixed = design.matvec(self.basis.mix) + self.basis.shift[:, None]
            design = ColumnsReplaced(design, self.basis.columns, Dense(mixed, 1))
        return design

    @property
    def is_mild(self) -> bool:
        """Whether it is as accurate to multiply the raw columns and scale the products, as `Scaled` does."""
        in_range = (self.inv_scale > _LEAST_MILD_SCALE) & (self.inv_scale < _MOST_MILD_SCALE)
        near_zero = np.abs(self.centre * self.inv_scale) <= _MILD_CENTRE
        return self.basis is None and bool((in_range & near_zero).all())

    def enter(self, intercept: Array, coef: Array) -> tuple[Array, Array]:
        """Return one model on the user's columns as the same model on the solver's. It is the inverse of `restore`."""
        intercept = intercept + (self.centre[:, None] * coef).sum(0)
        coef = coef / self.inv_scale[:, None]
        if self.basis is not None:
            columns, mix, shift = self.basis
            mixed = np.linalg.solve(mix[columns], coef[columns])
            intercept = intercept - shift @ mixed
            coef = coef - mix @ mixed
            coef[columns] = mixed
        return intercept, coef

    def unmix(self, intercept: Array, coef: Array) -> tuple[Array, Array]:
        """Return a model on the solver's columns as the same model on the standardised ones, without the basis."""
        if self.basis is None:
            return intercept, coef
        mixed = coef[..., self.basis.columns, :]
        kept = put(coef, (..., self.basis.columns, slice(None)), 0)
        return intercept + self.basis.shift @ mixed, kept + self.basis.mix @ mixed

    def mix_slopes(self, intercept: Array, coef: Array) -> Array:
        """Return the gradient in the solver's coefficients, given that without the basis: the transpose of `unmix`."""
        if self.basis is None:
            return coef
        mixed = self.basis.mix.T @ coef + self.basis.shift[:, None] * intercept[..., None, :]
        return put(coef, (..., self.basis.columns, slice(None)), mixed)

    def restore(self, intercept: Array, coef: Array) -> tuple[Array, Array]:
        """Return a model on the solver's columns as the same model on the user's."""
        intercept, coef = self.unmix(intercept, coef)
        coef = coef * self.inv_scale[:, None]
        return intercept - (self.centre[:, None] * coef).sum(-2), coef


class Scaled(NamedTuple):
    """The `Design` of (X - centre) * inv_scale, from the products of X itself.

    Nothing is copied, so a sparse X stays sparse. A column loses digits if its mean dwarfs its spread.
    With c the centre and w the weights, centring is an update of rank two:

        (X - 1 c')' diag(w) (X - 1 c') = X' diag(w) X - s c' - c s',   where s = X' w - sum(w) c / 2
    """

    raw: Design
    centre: Array
    inv_scale: Array

    def matvec(self, coef: Array) -> Array:
        coef = coef * self.inv_scale[:, None]
        eta = self.raw.matvec(coef)
        eta -= namespace(coef).einsum("j,jk->k", self.centre, coef)[:, None]
        return eta

    def rmatvec(self, weights: Array) -> Array:
        return (self.raw.rmatvec(weights) - weights.sum(1)[:, None] * self.centre) * self.inv_scale

    def gram_diagonal(self, weights: Array) -> Array:
        squares = self.raw.gram_diagonal(weights)
        if self._is_centred:
            squares -= 2 * self.centre * self._half_centred_sums(weights)
        return squares * self.inv_scale**2

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        centred = self._is_centred
        grams = self.raw.gram(weights, single_precision and not centred)  # centring cancels too much for float32
        if centred:
            xp = namespace(grams)
            sums = self._half_centred_sums(weights)
            centres = xp.broadcast_to(self.centre, sums.shape)
            grams -= xp.stack([sums, centres], -1) @ xp.stack([centres, sums], 1)
        grams *= self.inv_scale
        grams *= self.inv_scale[:, None]
        return grams

    @property
    def _is_centred(self) -> bool:
        """Whether some centre may not be zero, which compiled code cannot rule out."""
        return namespace(self.centre) is not np or bool(self.centre.any())

    def _half_centred_sums(self, weights: Array) -> Array:
        """Return s for each row of `weights`."""
        return self.raw.rmatvec(weights) - weights.sum(1)[:, None] * self.centre / 2


def _with_axis(vector: Array, axis: int) -> Array:
    """Return a vector as a matrix that broadcasts along `axis`."""
    return vector[:, None] if axis == 1 else vector[None]


def _subtraction_error(a: Array, b: Array, difference: Array) -> Array:
    """Return e such that a - b = difference + e exactly, where `difference` is the rounded a - b.

    This is Knuth's error-free two-sum of a and -b.
    """
    minus_b = difference - a  # as much of -b as reached the result
    return (a - (difference - minus_b)) - (b + minus_b)


def _precise_product(values: Array, error: Array, basis: Basis) -> Array:
    """Return (values + error) @ mix + shift with `_LEADING_BITS` more bits than float64, since it cancels heavily.

    This is an error-free split product, as in the Ozaki scheme. With V1 and M1 the leading bits of V and M,

        (V + error) M = V1 M1 + V1 (M - M1) + (V - V1 + error) M

    The first product is exact, and the others are so small that their rounding does not matter.
    """
    leading_values = _leading_bits(values, 1)
    leading_mix = _leading_bits(basis.mix, 0)
    exact = contract(leading_values, leading_mix, 1, 0)
    rest = contract(leading_values, basis.mix - leading_mix, 1, 0)
    rest += contract(values - leading_values + error, basis.mix, 1, 0)
    return (exact + basis.shift) + rest


def _leading_bits(matrix: Array, axis: int) -> Array:
    """Return the entries rounded to a grid on which the largest along `axis` has `_LEADING_BITS` bits."""
    xp = namespace(matrix)
    largest = xp.abs(matrix).max(axis, keepdims=True)
    grid = power_of_two(xp.where(largest > 0, largest, 1)) * 2.0 ** (1 - _LEADING_BITS)
    return xp.round(matrix / grid) * grid


def power_of_two(value: Array) -> Array:
    """Return the largest power of two that does not exceed a positive value, by clearing its mantissa."""
    info = limits(value.dtype)
    bits = value.view(f"int{info.bits}")
    return ((bits >> info.nmant) << info.nmant).view(value.dtype)
