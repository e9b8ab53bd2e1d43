"""A pytree as one flat vector."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, PyTree


@dataclass(frozen=True)
class Packing:
    """How the leaves of a pytree lie in a flat vector."""

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of_vector(cls, size: int) -> "Packing":
        return cls(jax.tree.structure(0), ((size,),))

    @classmethod
    def of(cls, tree: PyTree) -> "Packing":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(leaf.shape for leaf in leaves))

    def unpack(self, flat: Array) -> PyTree:
        """Return the pytree. Leading axes of `flat` become leading axes of every leaf."""
        leaves = []
        start = 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaf = flat[..., start:stop].reshape((*flat.shape[:-1], *shape))
            leaves.append(leaf[()])  # a NumPy scalar, if it has no axes
            start = stop
        return self.structure.unflatten(leaves)

    def pack(self, tree: PyTree) -> Array:
        """Return the flat vector, as JAX's array."""
        return jnp.concatenate([jnp.ravel(leaf) for leaf in self.structure.flatten_up_to(tree)])

    def name(self, index: int | np.integer) -> str:
        """Return the Python expression for one entry of the flat vector, such as params['w'][0, 2]."""
        size = sum(map(math.prod, self.shapes))
        for path, indices in jax.tree.leaves_with_path(self.unpack(np.arange(size))):
            matches = np.argwhere(indices == index)
            if len(matches) > 0:
                subscript = matches[0].tolist() or ""  # a scalar has none
                return f"params{jax.tree_util.keystr(path)}{subscript}"
        raise IndexError(index)


@pytree
class Packed:
    """A pytree as one array, since each array that enters or leaves compiled code costs time."""

    flat: Array
    packing: Packing = static()

    @classmethod
    def of(cls, tree: PyTree) -> "Packed":
        packing = Packing.of(tree)
        return cls(packing.pack(tree), packing)
