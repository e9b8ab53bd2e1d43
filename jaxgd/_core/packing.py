"""A pytree as one flat vector."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array


@dataclass(frozen=True)
class Packing:
    """How the leaves of a pytree lie in a flat vector."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of_vector(cls, size: int) -> "Packing":
        return cls(jax.tree.structure(0), ((size,),))

    @classmethod
    def of(cls, tree: Any) -> "Packing":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(leaf.shape for leaf in leaves))

    def unpack(self, flat: Array) -> Any:
        """The pytree. Leading axes of `flat` become leading axes of every leaf."""
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaves.append(flat[..., start:stop].reshape((*flat.shape[:-1], *shape))[()])
            start = stop
        return self.structure.unflatten(leaves)

    def pack(self, tree: Any) -> Array:
        return jnp.concatenate([jnp.ravel(leaf) for leaf in self.structure.flatten_up_to(tree)])

    def name(self, index: int | np.integer) -> str:
        """The Python expression for one entry of the flat vector."""
        for path, places in jax.tree.leaves_with_path(self.unpack(np.arange(sum(map(math.prod, self.shapes))))):
            for place in np.argwhere(places == index):
                return f"params{jax.tree_util.keystr(path)}{place.tolist() or ''}"
        raise IndexError(index)
