"""Which rows each mini-batch takes."""

import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array

_EPOCH_ORDERS = 1024  # before they repeat


@pytree
class Shuffle:
    """An epoch visits every row once, in a new order."""

    order: Array  # the rows, shuffled
    strides: Array  # per epoch, a and b with a coprime to the row count: position i takes a i + b
    size: int = static()  # of a batch

    @classmethod
    def of(cls, rows: np.ndarray | int, size: int, seed: int) -> "Shuffle":
        """`rows` are the indices to draw from, or their number."""
        random = np.random.default_rng(seed)
        order = random.permutation(rows)
        strides = random.integers(1, len(order) + 1, (_EPOCH_ORDERS, 2))
        strides[np.gcd(strides[:, 0], len(order)) > 1, 0] = 1
        return cls(order, strides, min(size, len(order)))

    def rows(self, number: Array | np.int32) -> Array:
        """Return the rows of the batch with this number, in compiled code."""
        epoch, position = jnp.divmod(number.astype(int) * self.size + jnp.arange(self.size), len(self.order))
        factor, shift = self.strides[epoch % len(self.strides)].T
        return self.order[(factor * position + shift) % len(self.order)]
