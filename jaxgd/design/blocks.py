"""A block of rows of X as three products, in coordinates that suit the solver."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd.arrays import Array, contract, pytree, static

_LEADING_BITS = 21  # two factors this long, summed over 2,048 columns, multiply exactly in float64


@pytree
class Dense:
    """Rows of the design. Whatever else is per row has the rows along its last axis."""

    values: Array
    row_axis: int = static()

    def times(self, coef: Array) -> Array:
        """X coef: (p, K) to (K, rows)."""
        return contract(coef, self.values, 0, 1 - self.row_axis)

    def weighted_sum(self, weights: Array) -> Array:
        """weights X: (K, rows) to (K, p)."""
        return contract(weights, self.values, 1, self.row_axis)

    def gram(self, weights: Array, rough: bool = False) -> Array:
        """X' diag(w) X for each row w of `weights`: (K, rows) to (K, p, p). `rough` means in float32."""
        values, weights = (part.astype(np.float32 if rough else part.dtype) for part in (self.values, weights))
        return contract(jnp.expand_dims(weights, 2 - self.row_axis) * values, values, 1 + self.row_axis, self.row_axis)


class Block(NamedTuple):
    design: Dense
    y: Any
    weights: Array  # zero for rows that do not count, whose other fields may hold anything
    offset: Array | None


class Basis(NamedTuple):
    """Replaces some columns with combinations of them all, to undo near dependence."""

    columns: Array  # (k,)
    mix: Array  # (p, k)
    shift: Array  # (k,), the share of a column of ones


class Frame(NamedTuple):
    """The solver's columns: (X - centre) * unit, then the basis. X is never copied to apply it."""

    centre: Array
    unit: Array  # powers of two, so that bounds and zeros map back exactly
    basis: Basis | None = None

    @classmethod
    def identity(cls, width: int) -> "Frame":
        return cls(np.zeros(width), np.ones(width))

    def apply(self, raw: Array, row_axis: int, live: Array | None = None) -> Dense:
        if self.basis is not None and row_axis:
            raw, row_axis = raw.T, 0
        raw = raw.astype(self.unit.dtype)
        centre, unit = (jnp.expand_dims(part, row_axis) for part in (self.centre, self.unit))
        centred = raw - centre
        values = centred * unit
        if self.basis is not None:
            recovered = centred - raw
            lost = (raw - (centred - recovered)) - (centre + recovered)
            mixed = _precise_product(values, lost * unit, self.basis)
            values = values.at[:, self.basis.columns].set(mixed)
        if live is not None:
            values = jnp.where(jnp.expand_dims(live, 1 - row_axis), values, 0)
        return Dense(values, row_axis)

    def enter(self, intercept: Array, coef: Array) -> tuple[Array, Array]:
        """A model on the user's columns as one on these."""
        intercept, coef = intercept + (self.centre[:, None] * coef).sum(0), coef / self.unit[:, None]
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
        kept = (np.arange(len(self.unit))[:, None] != self.basis.columns).all(axis=1)
        return intercept + self.basis.shift @ mixed, coef * kept[:, None] + self.basis.mix @ mixed

    def restore(self, intercept: Array, coef: Array) -> tuple[Array, Array]:
        """The same model on the user's columns. `coef` is (..., p, K)."""
        intercept, coef = self.unmix(intercept, coef)
        coef = coef * self.unit[:, None]
        return intercept - (self.centre[:, None] * coef).sum(-2), coef


def _precise_product(values: Array, lost: Array, basis: Basis) -> Array:
    """(values + lost) @ mix + shift with 21 more bits than float64, because it cancels heavily."""
    lead_values, lead_mix = _leading(values, 1), _leading(basis.mix, 0)
    exact = contract(lead_values, lead_mix, 1, 0)
    rest = contract(lead_values, basis.mix - lead_mix, 1, 0)
    rest += contract(values - lead_values + lost, basis.mix, 1, 0)
    return (exact + basis.shift) + rest


def _leading(matrix: Array, axis: int) -> Array:
    """The entries rounded to a grid that is shared along `axis`."""
    largest = jnp.abs(matrix).max(axis, keepdims=True)
    grid = power_of_two(jnp.where(largest > 0, largest, 1)) * 2.0 ** (1 - _LEADING_BITS)
    return jnp.round(matrix / grid) * grid


def power_of_two(value: Array) -> Array:
    """The largest power of two that does not exceed a positive value."""
    info = jnp.finfo(value.dtype)
    bits = value.view(f"int{info.bits}")
    return ((bits >> info.nmant) << info.nmant).view(value.dtype)
