"""A pytree as one flat vector."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, PyTree, namespace


def is_number_list(node: object) -> bool:
    """A list of numbers is a vector to users, though to JAX it is a pytree of scalars."""
    if not isinstance(node, list) or not node:
        return False
    return all(isinstance(item, int | float | np.number) or is_number_list(item) for item in node)


def outline_of(tree: PyTree) -> tuple | None:
    """Return each child's key and outline, in the order given, which JAX forgets; None if no dict is inside."""
    if type(tree) is dict:
        return tuple((key, outline_of(child)) for key, child in tree.items())
    if not isinstance(tree, list | tuple):
        return None
    children = tuple(enumerate(map(outline_of, tree)))
    return children if any(inner for _, inner in children) else None


def in_order(tree: PyTree, outline: tuple | None, kind: type = dict) -> PyTree:
    """Return the pytree with the keys of its dicts in the order of the outline."""
    if not outline:
        return tree
    children = [(key, in_order(tree[key], inner, kind)) for key, inner in outline]
    if isinstance(tree, dict):
        return kind(children)
    return getattr(tree, "_make", type(tree))(child for _, child in children)


def real_parts(tree: PyTree) -> list[Array]:
    """Return each leaf made flat; a complex one as its real part and then its imaginary part."""
    leaves = jax.tree.leaves(tree)
    return [part.ravel() for leaf in leaves for part in ((leaf.real, leaf.imag) if np.iscomplexobj(leaf) else (leaf,))]


def from_real_parts(flat: np.ndarray, shapes: PyTree) -> PyTree:
    """Return the pytree of these shapes and types whose `real_parts` make up the vector."""
    taken = 0

    def part(shape: tuple[int, ...]) -> np.ndarray:
        nonlocal taken
        taken += math.prod(shape)
        return flat[taken - math.prod(shape) : taken].reshape(shape)

    return jax.tree.map(lambda each: part(each.shape) + (1j * part(each.shape) if np.iscomplexobj(each) else 0), shapes)


def entry_names(stem: str, shape: tuple[int, ...]) -> list[str]:
    """Return a name for each entry of an array, such as "scale[0, 1]"; the stem alone for a scalar."""
    return [f"{stem}{list(index) or ''}" for index in np.ndindex(shape)]


@dataclass(frozen=True)
class Packing:
    """How the leaves of a pytree lie in a flat vector: in the order that they were given in."""

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]  # in JAX's order, which sorts the keys of a dict
    outline: tuple | None = None

    @classmethod
    def of_vector(cls, size: int) -> "Packing":
        return cls(jax.tree.structure(0), ((size,),))

    @classmethod
    def of(cls, tree: PyTree) -> "Packing":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(leaf.shape for leaf in leaves))

    @cached_property
    def _order(self) -> list[int]:
        places = self.structure.unflatten(range(len(self.shapes)))
        return jax.tree.leaves(in_order(places, self.outline, OrderedDict))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unpack(self, flat: Array) -> PyTree:
        """Return the pytree. Leading axes of `flat` become leading axes of every leaf."""
        leaves = {}
        start = 0
        for place in self._order:
            shape = self.shapes[place]
            stop = start + math.prod(shape)
            leaf = flat[..., start:stop].reshape((*flat.shape[:-1], *shape))
            leaves[place] = leaf[()]  # a NumPy scalar, if it has no axes
            start = stop
        return in_order(self.structure.unflatten(leaves[place] for place in range(len(leaves))), self.outline)

    def join(self, leaves: Sequence[Array]) -> Array:
        """Return the leaves, which are in JAX's order and flat along their last axis, as the flat vector."""
        return namespace(*leaves).concatenate([leaves[place] for place in self._order], -1)

    def pack(self, tree: PyTree) -> Array:
        """Return the flat vector."""
        return self.join([namespace(leaf).ravel(leaf) for leaf in self.structure.flatten_up_to(tree)])

    def labels(self) -> list[str]:
        """Return each entry's path, such as "decay.rate" or "params[0]"."""
        by_leaf = []
        for path, leaf in jax.tree.leaves_with_path(self.unpack(np.zeros(self.size))):
            stem = jax.tree_util.keystr(path, simple=True, separator=".")
            if not stem or isinstance(path[0], jax.tree_util.SequenceKey):
                stem = f"params{jax.tree_util.keystr(path)}"
            by_leaf.append(entry_names(stem, leaf.shape))
        return [label for place in self._order for label in by_leaf[place]]

    def name(self, index: int | np.integer) -> str:
        """Return the Python expression for one entry of the flat vector, such as params['w'][0, 2]."""
        for path, indices in jax.tree.leaves_with_path(self.unpack(np.arange(self.size))):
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
