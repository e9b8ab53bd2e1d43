"""The products of a dense block on an accelerator, where the time goes in reading X from memory."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.backend import Array, contract
from jaxgd._design.blocks import Dense
from jaxgd._design.scaling import Scaling

_SPLIT_ROWS = 1024  # in each of the products that add up to a Gram matrix
_WIDE = 512  # features. From here one product has work enough for the whole device


class DeviceDense(NamedTuple):
    """A `Design` that is scaled as it is read.

    A matrix product needs its factors in memory, and so a scaled copy of the block. A product with one vector
    is written as a sum instead, into which XLA fuses the scaling. It then reads X once and writes nothing.
    """

    raw: Array  # (rows, features)
    scaling: Scaling
    mask: Array | None
    n_resamples: int  # under `vmap`, each vector stands for this many

    def _scaled(self, after: Array) -> Array:
        """Return the solver's columns. Each use gets a copy of the centres, or XLA would store one result for all."""
        if self.n_resamples > 1 or self.scaling.basis is not None:
            return self.scaling.apply(self.raw, 0, self.mask).values
        centre, _ = lax.optimization_barrier((self.scaling.centre, after))
        return self.scaling._replace(centre=centre).apply(self.raw, 0, self.mask).values

    def matvec(self, coef: Array) -> Array:
        values = self._scaled(coef)
        if coef.shape[1] * self.n_resamples == 1:
            return (values * coef.T).sum(1)[None]
        return Dense(values, 0).matvec(coef)

    def rmatvec(self, weights: Array) -> Array:
        return self._weighted_sums(self._scaled(weights), weights)

    def gram_diagonal(self, weights: Array) -> Array:
        return self._weighted_sums(self._scaled(weights) ** 2, weights)

    def _weighted_sums(self, values: Array, weights: Array) -> Array:
        if len(weights) * self.n_resamples == 1:
            return (values * weights.T).sum(0)[None]
        return Dense(values, 0).rmatvec(weights)

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        values = self._scaled(weights)
        n_rows, n_features = values.shape
        if single_precision:
            values = values.astype(np.float32)
            weights = weights.astype(np.float32)
        if len(weights) * self.n_resamples > n_features:
            # The products of each pair of columns (the Khatri-Rao product) are then fewer than the weighted copies.
            pairs = (values[:, :, None] * values[:, None]).reshape(n_rows, n_features**2)
            return contract(weights, pairs, 1, 0).reshape(len(weights), n_features, n_features)
        if len(weights) * n_features >= _WIDE:
            return Dense(values, 0).gram(weights)
        # A small result would occupy few of the device's processors, so the rows are split among them ("split-K").
        n_padding = -n_rows % _SPLIT_ROWS
        n_parts = (n_rows + n_padding) // _SPLIT_ROWS
        values = jnp.pad(values, ((0, n_padding), (0, 0))).reshape(n_parts, _SPLIT_ROWS, n_features)
        weights = jnp.pad(weights, ((0, 0), (0, n_padding))).reshape(len(weights), n_parts, _SPLIT_ROWS)
        weighted = jnp.moveaxis(weights, 0, -1)[..., None] * values[:, :, None]
        return jnp.einsum("brki,brj->bkij", weighted, values, precision="highest").sum(0)
