"""A user's function of a pytree, as a function of one flat vector."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import is_array, pytree, real_array, reject, static
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.packing import Packing, in_order, is_number_list, outline_of
from jaxgd._core.traced import Traced
from jaxgd._core.tracing import mismatch, trace_any


def flatten(name: str, params: PyTree) -> tuple[Array, Packing]:
    """Return the parameters as one vector, and how to rebuild them. `name` is what an error calls them."""
    leaves, structure = jax.tree.flatten(params, is_leaf=is_number_list)
    if any(map(is_traced, leaves)):
        arrays: list = list(map(jnp.asarray, leaves))
    else:
        arrays = [real_array(name, leaf) for leaf in leaves]
        for array in arrays:
            reject(name, array, ~np.isfinite(array), "it must be finite")
    packing = Packing(structure, tuple(array.shape for array in arrays), outline_of(params))
    if not packing.size:
        raise InputError(f"{name} holds no numbers")
    return packing.join([array.ravel() for array in arrays]).astype(jnp.result_type(float)), packing


@pytree
class Flat:
    """`fun(params, *args)` as a function of the flat vector."""

    traced: Traced
    arrays: list[Array]
    packing: Packing = static()

    @classmethod
    def of(
        cls, name: str, fun: Callable[..., PyTree], params: PyTree, args: tuple, is_narrow: bool = False
    ) -> tuple["Flat", Array]:
        """Arrays and floats in `args` are passed as data; the rest (sizes, flags, text) is compiled in.

        If `is_narrow`, the function is computed in float32.
        """
        if not callable(fun):
            raise InputError(f"{name} must be a function, not {type(fun).__name__}")
        flat, packing = flatten("the starting point", params)
        given, structure = jax.tree.flatten(args if isinstance(args, tuple) else (args,))
        leaves = list(map(_as_data, given))
        arrays = list(filter(is_array, leaves))
        compiled_in = [None if is_array(leaf) else leaf for leaf in leaves]
        outline = packing.outline

        def call(params: PyTree, arrays: list[Array]) -> Array:
            remaining = iter(arrays)
            filled = (next(remaining) if leaf is None else leaf for leaf in compiled_in)
            return fun(in_order(params, outline), *jax.tree.unflatten(structure, filled))

        try:
            return cls(trace_any(name, call, packing.unpack(flat), arrays, is_narrow=is_narrow), arrays, packing), flat
        except TypeError:
            if wrong := mismatch(fun, params, *jax.tree.unflatten(structure, leaves)):
                raise InputError(
                    f"{name} must take all the parameters as its first argument, then the data: {wrong}"
                ) from None
            raise

    def __call__(self, flat: Array) -> Array:
        return self.traced(self.packing.unpack(flat), self.arrays).astype(flat.dtype)

    @property
    def accuracy(self) -> tolerances.Accuracy:
        return self.traced.program.accuracy

    def cells(self) -> int:
        """Return the size of the largest array that one call reads or computes."""
        return max([self.traced.cells(), *map(np.size, self.arrays)])

    def require_array(self) -> None:
        """Refuse a result that is not one real array."""
        result = self.traced.program.result
        if isinstance(result, jax.ShapeDtypeStruct):
            raise InputError("fun must return a real number, not a complex one")
        if result is not None:
            raise InputError(f"fun must return one number, not {type(result).__name__}; for a pair, see has_aux")

    def require_scalar(self) -> None:
        self.require_array()
        if math.prod(self.traced.shape) != 1:
            raise InputError(f"fun must return one number, not an array of shape {self.traced.shape}; sum it")


def with_arrays(args: tuple, arrays: list[Array]) -> tuple:
    """Return the arguments with these in place of those that `Flat` passes as data."""
    remaining = iter(arrays)
    return jax.tree.map(lambda leaf: next(remaining) if is_array(_as_data(leaf)) else leaf, args)


def _as_data(leaf: PyTree) -> PyTree:
    if not isinstance(leaf, jax.Array) and (isinstance(leaf, float) or hasattr(leaf, "__array__")):
        array = np.asarray(leaf)
        if array.dtype.kind in "fiubc":
            return array.view()  # JAX ties each array object to the precision it first saw it in
    return leaf
