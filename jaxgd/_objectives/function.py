"""Any function of a pytree, as an objective of one flat vector."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import epsilon, probe_vector, pytree, real_array, reject, static
from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.jit import jit
from jaxgd._core.nonsmooth import Penalty
from jaxgd._core.packing import Packing
from jaxgd._core.protocols import Evaluation, Query
from jaxgd._core.tracing import Traced, mismatch, trace


def is_number_list(node: Any) -> bool:
    """A list of numbers is a vector to users, though to JAX it is a pytree of scalars."""
    if not isinstance(node, list) or not node:
        return False
    return all(isinstance(item, int | float | np.number) or is_number_list(item) for item in node)


def flatten(name: str, params: Any) -> tuple[Array, Packing]:
    leaves, structure = jax.tree.flatten(params, is_leaf=is_number_list)
    if any(map(is_traced, leaves)):
        flat: Array = jnp.concatenate([jnp.ravel(jnp.asarray(leaf)) for leaf in leaves], dtype=float)
        return flat, Packing(structure, tuple(np.shape(leaf) for leaf in leaves))
    arrays = [real_array(name, leaf) for leaf in leaves]
    if not sum(array.size for array in arrays):
        raise InputError(f"{name} holds no numbers")
    for array in arrays:
        reject(name, array, ~np.isfinite(array), "it must be finite")
    flat = np.concatenate([array.ravel() for array in arrays], dtype=jnp.result_type(float))
    return flat, Packing(structure, tuple(array.shape for array in arrays))


@pytree
class Flat:
    """`fun(params, *args)` as a function of the flat vector."""

    traced: Traced
    arrays: list[Array]
    packing: Packing = static()

    @classmethod
    def of(cls, name: str, fun: Callable[..., Any], params: Any, args: tuple) -> tuple["Flat", np.ndarray]:
        """Arrays and floats in `args` are passed as data; the rest (sizes, flags, text) is compiled in."""
        if not callable(fun):
            raise InputError(f"{name} must be a function, not {type(fun).__name__}")
        flat, packing = flatten("the starting point", params)
        leaves, structure = jax.tree.flatten(args if isinstance(args, tuple) else (args,))
        rebuild: Any = structure
        leaves = [_as_data(leaf) for leaf in leaves]
        slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | jax.Array)]
        arrays, others = [leaves[slot] for slot in slots], [None if i in slots else x for i, x in enumerate(leaves)]

        def call(params: Any, arrays: list[Array]) -> Array:
            given = [arrays[slots.index(i)] if i in slots else leaf for i, leaf in enumerate(others)]
            return fun(params, *rebuild.unflatten(given))

        try:
            return cls(trace(name, call, packing.unpack(flat), arrays), arrays, packing), flat
        except TypeError:
            if wrong := mismatch(fun, params, *rebuild.unflatten(leaves)):
                raise InputError(
                    f"{name} must take all the parameters as its first argument, then the data: {wrong}"
                ) from None
            raise

    def __call__(self, flat: Array) -> Array:
        return self.traced(self.packing.unpack(flat), self.arrays).astype(flat.dtype)

    def require_scalar(self) -> None:
        if math.prod(self.traced.shape) != 1:
            raise InputError(f"fun must return one number, not an array of shape {self.traced.shape}; sum it")


def _as_data(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array) and (isinstance(leaf, float) or hasattr(leaf, "__array__")):
        array = np.asarray(leaf)
        if array.dtype.kind in "fiubc":
            return array.view()  # JAX ties each array object to the precision it first saw it in
    return leaf


@pytree
class FunctionGoal:
    penalty: Penalty
    start: Array
    start_value: Array
    hessian_cost = 0
    least_curvature = None
    convex = False
    wary = False

    def room(self, params: Array, evaluation: Evaluation, curve: Callable[[Array], Array]) -> Array:
        # Either the progress made or the value's size may be huge for no good reason; take the smaller.
        gained = jnp.minimum(self.start_value - evaluation.value, jnp.abs(evaluation.value))
        # Both vanish at a minimum of zero, where only the size of the parameters sets a scale.
        size = (abs(params) + 1e-2 * abs(self.start)) * probe_vector(len(params)).astype(params.dtype)
        return jnp.maximum(gained, epsilon(params) ** 0.5 * jnp.abs(size * curve(size)).sum())


@pytree
class FunctionObjective:
    function: Flat
    goal: FunctionGoal
    compiled = True

    def smooth_value(self, params: Array) -> Array:
        return self.function(params).reshape(())

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        x = query.params

        def gradient_of(x: Array) -> tuple[Array, tuple[Array, Array]]:
            value, gradient = jax.value_and_grad(self.smooth_value)(x)
            return gradient, (value, gradient)

        matrix, (value, gradient) = (jax.jacfwd(gradient_of, has_aux=True) if hessian else gradient_of)(x)
        return with_noise(x, value + self.goal.penalty.value(x), gradient, matrix if hessian else None)

    @jit
    def curve(self, params: Array, direction: Array) -> Array:
        return jax.jvp(jax.grad(self.smooth_value), (params,), (direction,))[1]


def with_noise(x: Array, value: Array, gradient: Array, hessian: Array | None) -> Evaluation:
    """An evaluation whose noise is guessed from the size of the terms that may have cancelled."""
    size = jnp.abs(value) + jnp.abs(gradient * x).sum()
    if hessian is not None:
        size += jnp.nan_to_num(jnp.abs(jnp.diag(hessian)) * x**2, posinf=0).sum()
    return Evaluation(value, gradient, 4 * epsilon(x) * size, hessian)
