"""The products of a dense block on an accelerator, where the time goes in reading X from memory."""

from typing import NamedTuple

import numpy as np
from jax import lax

from jaxgd._core.backend import Array, contract
from jaxgd._design.blocks import Dense
from jaxgd._design.scaling import Scaling


class DeviceDense(NamedTuple):
    """A `Design` that reads X twice: once for the linear predictors, and once for the sums that depend on them.

    A matrix product needs its factors in memory, and so a scaled copy of the block. A product with one vector
    is written as a sum instead, into which XLA fuses the scaling, so that nothing is written.
    """

    first_read: Dense
    second_read: Dense
    n_resamples: int  # under `vmap`, each vector stands for this many

    @classmethod
    def of(cls, raw: Array, scaling: Scaling, mask: Array | None, n_resamples: int) -> "DeviceDense":
        scaled = scaling.apply(raw, 0, mask)
        if n_resamples > 1 or scaling.basis is not None:  # it is stored in any case
            return cls(scaled, scaled, n_resamples)
        # If XLA saw that the two are equal, it might store the first for the second to read.
        opaque = scaling._replace(centre=lax.optimization_barrier(scaling.centre))
        return cls(scaled, opaque.apply(raw, 0, mask), n_resamples)

    def matvec(self, coef: Array) -> Array:
        if coef.shape[1] * self.n_resamples == 1:
            return (self.first_read.values * coef.T).sum(1)[None]
        return self.second_read.matvec(coef)

    def rmatvec(self, weights: Array) -> Array:
        return self._weighted_sums(self.second_read.values, weights)

    def gram_diagonal(self, weights: Array) -> Array:
        return self._weighted_sums(self.second_read.values**2, weights)

    def _weighted_sums(self, values: Array, weights: Array) -> Array:
        if len(weights) * self.n_resamples == 1:
            return (values * weights.T).sum(0)[None]
        return Dense(values, 0).rmatvec(weights)

    def gram(self, weights: Array, single_precision: bool = False) -> Array:
        n_rows, n_features = self.second_read.values.shape
        if len(weights) * self.n_resamples <= n_features:
            return self.second_read.gram(weights, single_precision)
        # The products of each pair of columns (the Khatri-Rao product) are then fewer than the weighted copies.
        dtype = np.float32 if single_precision else weights.dtype
        values = self.second_read.values.astype(dtype)
        pairs = (values[:, :, None] * values[:, None]).reshape(n_rows, n_features**2)
        return contract(weights.astype(dtype), pairs, 1, 0).reshape(len(weights), n_features, n_features)
