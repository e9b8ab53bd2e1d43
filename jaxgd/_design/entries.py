"""A sparse or categorical X on a device, multiplied by gathers and scatter-adds."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array
from jaxgd._core.devices import upload
from jaxgd._core.jit import jit
from jaxgd._design.blocks import Dense, Design
from jaxgd._design.categorical import CategoricalMatrix, Factor
from jaxgd._design.matrix import dense_columns
from jaxgd._design.scaling import Scaling

if TYPE_CHECKING:
    from scipy.sparse import csr_array

ENTRY_BYTES = 16  # a value, a row and a column
MOST_ENTRIES = 2**31 - 2  # they are indexed in int32
_STRIP = 256  # rows. The fullest such strip bounds the entries of any block
_FLOPS_PER_PAIR = 500  # a dense product does about this many in the time of one atomic addition
# Atomic additions to one address take turns. So a short result is summed in several copies, of this many cells in all.
_COPIED_CELLS = 1 << 18


class _Shape(NamedTuple):
    n_features: int
    longest_row: int  # in entries
    fullest_strip: int


@pytree
class Entries:
    """A matrix in coordinate (COO) form, sorted by row. An entry in the spare column, just past the last, is ignored.

    The dense columns are held apart, since they are centred cell by cell.
    """

    values: Array
    rows: Array
    columns: Array
    row_starts: Array
    dense: Array  # (dense columns, rows)
    dense_columns: Array
    shape: _Shape = static()

    @classmethod
    def of(cls, X: "CategoricalMatrix | csr_array", device: jax.Device) -> "Entries":
        """Upload X's own arrays, and rearrange them on the device."""
        if isinstance(X, CategoricalMatrix):
            n_slots = len(X.factors)
            parts = upload((X.factors, list(X.numbers.values()), X.dense_columns()), device)
            return _of_factors(_Shape(X.shape[1], n_slots, n_slots * _STRIP), *parts)
        strip_starts = np.r_[X.indptr[::_STRIP], X.indptr[-1:]]
        shape = _Shape(X.shape[1], int(np.diff(X.indptr).max()), int(np.diff(strip_starts).max()))
        arrays = (X.data[: X.nnz], X.indices[: X.nnz], X.indptr, dense_columns(X))
        return _of_csr(shape, *upload(arrays, device))

    def scaled(self, start: Array, size: int, scaling: Scaling, mask: Array | None) -> Design:
        """Return the solver's columns for `size` rows from `start`, with zeros in those outside `mask`."""
        shape = self.shape
        most_strips = size // _STRIP + 2
        capacity = max(1, min(size * shape.longest_row, most_strips * shape.fullest_strip, len(self.values)))
        values, rows, columns = (
            lax.dynamic_slice_in_dim(part, self.row_starts[start], capacity)
            for part in (self.values, self.rows, self.columns)
        )
        rows = rows - start.astype(rows.dtype)
        counts = (rows >= 0) & (rows < size) & (columns < shape.n_features)
        rows = jnp.clip(rows, 0, size - 1)
        if mask is not None:
            counts &= mask[rows]
        columns = jnp.where(counts, columns, shape.n_features)
        products = _Block(jnp.where(counts, values, 0), rows, columns, size, shape)
        dense = lax.dynamic_slice_in_dim(self.dense, start, size, axis=1)
        return scaling.apply_to_sparse(products, dense, self.dense_columns, mask)


def _from_factors(shape: _Shape, factors: list[Factor], numbers: list[Array], places: Array) -> Entries:
    n_samples = len(factors[0].codes)
    columns = jnp.stack([factor.columns[factor.codes] for factor in factors], 1, dtype=np.int32)
    values = [jnp.ones(n_samples) if factor.values is None else factor.values for factor in factors]
    rows = jnp.arange(columns.size, dtype=np.int32) // len(factors)
    row_starts = jnp.arange(n_samples + 1, dtype=np.int32) * len(factors)
    dense = jnp.stack(numbers, dtype=float) if numbers else jnp.zeros((0, n_samples))
    return Entries(jnp.stack(values, 1, dtype=float).ravel(), rows, columns.ravel(), row_starts, dense, places, shape)


def _from_csr(shape: _Shape, values: Array, columns: Array, row_starts: Array, places: Array) -> Entries:
    spare = shape.n_features
    # One more entry keeps the arrays from being empty.
    values = jnp.append(values.astype(float), 0)
    columns = jnp.append(columns, spare).astype(np.int32)
    rows = jnp.zeros(len(values), np.int32).at[row_starts[1:-1]].add(1).cumsum(dtype=np.int32)
    dense = jnp.zeros((len(places), len(row_starts) - 1))
    if len(places):
        place = jnp.full(spare + 1, len(places)).at[places].set(jnp.arange(len(places)))[columns]
        dense = dense.at[place, rows].set(values, mode="drop")
        columns = jnp.where(place < len(places), spare, columns)
    return Entries(values, rows, columns, row_starts, dense, places, shape)


_of_factors = jit(_from_factors, static_argnums=0)
_of_csr = jit(_from_csr, static_argnums=0)


class _Block(NamedTuple):
    """The `Design` of some rows' entries."""

    values: Array
    rows: Array
    columns: Array
    size: int
    shape: _Shape

    def matvec(self, coef: Array) -> Array:
        terms = jnp.asarray(coef).at[self.columns].get(mode="fill", fill_value=0) * self.values[:, None]
        return jax.ops.segment_sum(terms, self.rows, self.size).T

    def rmatvec(self, weights: Array) -> Array:
        return self._column_sums(weights[:, self.rows] * self.values)

    def gram_diagonal(self, weights: Array) -> Array:
        return self._column_sums(weights[:, self.rows] * self.values**2)

    def _column_sums(self, terms: Array) -> Array:
        return _add_at(_zero_copies(len(terms), self.shape.n_features), self.columns, terms).sum(1)

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        n_features, longest_row, fullest_strip = self.shape
        if fullest_strip / _STRIP * longest_row * _FLOPS_PER_PAIR > n_features**2:
            cells = jnp.zeros((self.size, n_features)).at[self.rows, self.columns].add(self.values, mode="drop")
            return Dense(cells, 0).gram(weights, single_precision)
        half = self._pair_sums(weights).reshape(-1, n_features, n_features)
        return half + half.swapaxes(1, 2) + jax.vmap(jnp.diag)(self.gram_diagonal(weights))

    def _pair_sums(self, weights: Array) -> Array:
        """Add w[i] X[i, j] X[i, k] to cell (j, k), for each entry (i, j) and each later entry (i, k) of its row."""
        n_features = self.shape.n_features
        weighted = weights[:, self.rows] * self.values
        entry = jnp.arange(len(self.rows))

        def add_pairs(distance: Array, sums: Array) -> Array:
            later = jnp.minimum(entry + distance, len(entry) - 1)
            is_pair = (later == entry + distance) & (self.rows[later] == self.rows)
            is_pair &= jnp.maximum(self.columns, self.columns[later]) < n_features
            cells = jnp.where(is_pair, self.columns * n_features + self.columns[later], n_features**2)
            return _add_at(sums, cells, weighted * self.values[later])

        return lax.fori_loop(1, self.shape.longest_row, add_pairs, _zero_copies(len(weights), n_features**2)).sum(1)


def _zero_copies(n_vectors: int, length: int) -> Array:
    return jnp.zeros((n_vectors, max(1, _COPIED_CELLS // (n_vectors * max(1, length))), length))


def _add_at(copies: Array, places: Array, terms: Array) -> Array:
    """Add each term at its place, in each of the copies by turns. A place past the end is dropped."""
    turn = jnp.arange(len(places), dtype=places.dtype) % copies.shape[1]
    return jnp.asarray(copies).at[:, turn, places].add(terms, mode="drop")
