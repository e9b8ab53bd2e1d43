"""A user's starting point as its parameters, and the other leaves that a model carries along."""

import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import is_array
from jaxgd._core.backend import PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.packing import in_order, is_number_list, outline_of


@dataclass(frozen=True)
class Partition:
    """The parameters are a pytree like the whole, with None for each other leaf, as `equinox.partition` gives."""

    structure: jax.tree_util.PyTreeDef
    outline: tuple | None
    others: dict[int, object]  # by their place among the leaves
    types: dict[int, np.dtype]  # of a network's parameters, which keep them; else empty

    @classmethod
    def of(cls, init: PyTree, is_training: bool = False, fits_integers: bool = False) -> tuple["Partition", PyTree]:
        """Return it with the parameters. `is_training` says that the solver is one that networks are trained by."""
        structure: PyTree
        leaves, structure = jax.tree.flatten(init, is_leaf=is_number_list)
        has_float_array = any(map(_is_float_array, leaves))
        in_module = _leaves_under(init, _is_module)

        def is_parameter(leaf: object, is_in_module: bool) -> bool:
            if has_float_array and (is_in_module or (is_array(leaf) and not fits_integers)):
                return _is_inexact_array(leaf)
            is_numeric = isinstance(leaf, numbers.Number | list) or hasattr(leaf, "__array__")
            return len(leaves) == 1 or (is_numeric and not isinstance(leaf, bool))

        in_state = _leaves_under(init, _is_state)
        marks = [is_parameter(leaf, in_module[place]) and not in_state[place] for place, leaf in enumerate(leaves)]
        others = {place: leaf for place, leaf in enumerate(leaves) if not marks[place]}
        parameters = {place: leaf for place, leaf in enumerate(leaves) if marks[place]}
        is_narrow = all(_is_float_array(leaf) and leaf.dtype != np.float64 for leaf in parameters.values())
        is_network = (
            is_narrow and (is_training or any(in_module)) and any(np.ndim(leaf) > 1 for leaf in parameters.values())
        )
        types = {place: leaf.dtype for place, leaf in parameters.items()} if is_network else {}
        outline = outline_of(init)
        tree = structure.unflatten(map(parameters.get, range(len(leaves))))
        return cls(structure, outline, others, types), in_order(tree, outline)

    def merged(self, params: PyTree) -> PyTree:
        """Return the whole pytree, with these parameters."""
        if not (self.others or self.types):
            return params
        leaves = self.structure.flatten_up_to(params)
        for place, dtype in self.types.items():
            leaves[place] = jnp.asarray(leaves[place].astype(dtype))
        whole = self.structure.unflatten(self.others.get(place, leaf) for place, leaf in enumerate(leaves))
        return in_order(whole, self.outline)

    def parameters_of(self, tree: PyTree) -> PyTree:
        """Return a pytree that is shaped like the whole without its other leaves; any other as it is."""
        structure: PyTree
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_number_list)
        if not self.others or structure != self.structure:
            return tree
        return structure.unflatten(None if place in self.others else leaf for place, leaf in enumerate(leaves))

    def of_parameters(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Return a function of the whole pytree as one of the parameters."""
        return partial(_call_merged, self, function) if callable(function) and (self.others or self.types) else function


def _call_merged(partition: Partition, function: Callable[..., PyTree], params: PyTree, *args: PyTree) -> PyTree:
    whole = partition.merged(params)

    def states() -> list:
        return jax.tree.leaves([node for node in jax.tree.leaves(whole, is_leaf=_is_state) if _is_state(node)])

    before = states()
    result = function(whole, *args)
    if any(old is not new for old, new in zip(before, states(), strict=False)):
        raise InputError(
            "fun updates the model's own state, as BatchNorm and Dropout do in training, and that would be lost. "
            "Call model.eval() first, or give Dropout its keys through args"
        )
    return result


def _leaves_under(tree: PyTree, is_marked: Callable[[object], bool]) -> list[bool]:
    """Say of each leaf whether it is inside a marked node."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: is_number_list(node) or is_marked(node))
    return [is_marked(node) for node in nodes for _ in jax.tree.leaves(node, is_leaf=is_number_list)]


def _is_inexact_array(leaf: PyTree) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _is_float_array(leaf: PyTree) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _loaded(library: str, name: str) -> type | tuple:
    """Return a class for `isinstance`, without importing its library."""
    return getattr(sys.modules.get(library), name, ())


def _is_module(node: object) -> bool:
    """Its Python numbers are settings, such as a dropout rate."""
    return isinstance(node, (_loaded("equinox", "Module"), _loaded("flax.nnx", "Module")))


def _is_state(node: object) -> bool:
    """Flax's variables that are not trained, such as running means."""
    return isinstance(node, _loaded("flax.nnx", "Variable")) and not isinstance(node, _loaded("flax.nnx", "Param"))
