"""The solver's coordinates: columns centred, scaled and untangled, with no copy of X."""

from typing import NamedTuple

import numpy as np

from jaxgd._core.arrays import limits
from jaxgd._core.backend import Array, contract, namespace, put
from jaxgd._design.blocks import Dense, Design

_LEADING_BITS = 21  # two factors this long, summed over 2,048 columns, multiply exactly in float64


class Basis(NamedTuple):
    """Replaces some columns with combinations of them all, to undo near dependence."""

    columns: Array  # (k,)
    mix: Array  # (p, k)
    shift: Array  # (k,), the share of a column of ones


class Scaling(NamedTuple):
    """The solver's columns: (X - centre) * unit, then the basis. X is never copied to apply it."""

    centre: Array
    inv_scale: Array  # powers of two, where a basis or a bound needs them to be exact
    basis: Basis | None = None

    @classmethod
    def identity(cls, width: int) -> "Scaling":
        return cls(np.zeros(width), np.ones(width))

    def apply(self, raw: Array, row_axis: int, live: Array | None = None) -> Dense:
        xp = namespace(raw, self.inv_scale, live)
        if self.basis is not None and row_axis:
            raw, row_axis = raw.T, 0
        if xp is not np:
            raw = xp.asarray(raw).astype(self.inv_scale.dtype)
        centre, inv_scale = (part[:, None] if row_axis else part[None] for part in (self.centre, self.inv_scale))
        values = raw - centre
        if self.basis is None:
            values *= inv_scale
        else:
            recovered = values - raw
            lost = (raw - (values - recovered)) - (centre + recovered)
            values *= inv_scale
            values = put(
                values, (slice(None), self.basis.columns), _precise_product(values, lost * inv_scale, self.basis)
            )
        if live is not None:
            values = xp.where(live[None] if row_axis else live[:, None], values, 0)
        return Dense(values, row_axis)

    @property
    def is_mild(self) -> bool:
        """Whether products of the raw columns, with this applied afterwards, are as good."""
        moderate = (self.inv_scale > 1e-50) & (self.inv_scale < 1e50) & (abs(self.centre * self.inv_scale) <= 4)
        return self.basis is None and bool(moderate.all())

    def enter(self, intercept: Array, coef: Array) -> tuple[Array, Array]:
        """A model on the user's columns as one on these."""
        intercept, coef = intercept + (self.centre[:, None] * coef).sum(0), coef / self.inv_scale[:, None]
        if self.basis is not None:
            columns, mix, shift = self.basis
            mixed = np.linalg.solve(mix[columns], coef[columns])
            intercept, coef = intercept - shift @ mixed, coef - mix @ mixed
            coef[columns] = mixed
        return intercept, coef

    def unmix(self, intercept: Array, coef: Array) -> tuple[Array, Array]:
        """The same model without the basis."""
        if self.basis is None:
            return intercept, coef
        mixed = coef[..., self.basis.columns, :]
        kept = put(coef, (..., self.basis.columns, slice(None)), 0)
        return intercept + self.basis.shift @ mixed, kept + self.basis.mix @ mixed

    def mix_slopes(self, intercept: Array, coef: Array) -> Array:
        """The transpose of `unmix`: a gradient in the coefficients without the basis, as one with it."""
        if self.basis is None:
            return coef
        mixed = self.basis.mix.T @ coef + self.basis.shift[:, None] * intercept[..., None, :]
        return put(coef, (..., self.basis.columns, slice(None)), mixed)

    def restore(self, intercept: Array, coef: Array) -> tuple[Array, Array]:
        """The same model on the user's columns. `coef` is (..., p, K)."""
        intercept, coef = self.unmix(intercept, coef)
        coef = coef * self.inv_scale[:, None]
        return intercept - (self.centre[:, None] * coef).sum(-2), coef


class Scaled(NamedTuple):
    """(X - centre) * unit by algebra, with no copy. A column whose mean is not far from zero loses no digits."""

    raw: Design
    centre: np.ndarray
    inv_scale: np.ndarray

    def matvec(self, coef: np.ndarray) -> np.ndarray:
        coef = coef * self.inv_scale[:, None]
        eta = self.raw.matvec(coef)
        eta -= np.einsum("j,jk->k", self.centre, coef)[:, None]
        return eta

    def rmatvec(self, weights: np.ndarray) -> np.ndarray:
        return (self.raw.rmatvec(weights) - weights.sum(1)[:, None] * self.centre) * self.inv_scale

    def gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        squares = self.raw.gram_diagonal(weights)
        if self.centre.any():
            squares -= 2 * self.centre * self._shared(weights)
        return squares * self.inv_scale**2

    def gram(self, weights: np.ndarray, single_precision: bool = False) -> np.ndarray:
        grams = self.raw.gram(weights, single_precision and not self.centre.any())
        if self.centre.any():
            for gram, shared in zip(grams, self._shared(weights), strict=True):
                gram -= np.transpose([shared, self.centre]) @ [self.centre, shared]
        grams *= self.inv_scale
        grams *= self.inv_scale[:, None]
        return grams

    def _shared(self, weights: np.ndarray) -> np.ndarray:
        return self.raw.rmatvec(weights) - weights.sum(1)[:, None] * self.centre / 2


def _precise_product(values: Array, lost: Array, basis: Basis) -> Array:
    """(values + lost) @ mix + shift with 21 more bits than float64, because it cancels heavily."""
    lead_values, lead_mix = _leading(values, 1), _leading(basis.mix, 0)
    exact = contract(lead_values, lead_mix, 1, 0)
    rest = contract(lead_values, basis.mix - lead_mix, 1, 0)
    rest += contract(values - lead_values + lost, basis.mix, 1, 0)
    return (exact + basis.shift) + rest


def _leading(matrix: Array, axis: int) -> Array:
    """The entries rounded to a grid that is shared along `axis`."""
    xp = namespace(matrix)
    largest = xp.abs(matrix).max(axis, keepdims=True)
    grid = power_of_two(xp.where(largest > 0, largest, 1)) * 2.0 ** (1 - _LEADING_BITS)
    return xp.round(matrix / grid) * grid


def power_of_two(value: Array) -> Array:
    """The largest power of two that does not exceed a positive value."""
    info = limits(value.dtype)
    bits = value.view(f"int{info.bits}")
    return ((bits >> info.nmant) << info.nmant).view(value.dtype)
