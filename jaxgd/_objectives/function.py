"""Any function of a pytree, as an objective of one flat vector."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import tolerances
from jaxgd._core.arrays import epsilon, probe_vector, pytree, real_array, reject, static
from jaxgd._core.backend import Array, PyTree, Scalar, absolute, diagonal, namespace
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.jit import jit
from jaxgd._core.nonsmooth import Nonsmooth
from jaxgd._core.packing import Packing
from jaxgd._core.protocols import Evaluation, Objective, Query
from jaxgd._core.tracing import Traced, mismatch, trace

_START_SHARE = 1e-2  # of its start that a parameter's size counts, so that one whose optimum is 0 has a size too


def is_number_list(node: object) -> bool:
    """A list of numbers is a vector to users, though to JAX it is a pytree of scalars."""
    if not isinstance(node, list) or not node:
        return False
    return all(isinstance(item, int | float | np.number) or is_number_list(item) for item in node)


def flatten(name: str, params: PyTree) -> tuple[Array, Packing]:
    """Return the parameters as one vector, and how to rebuild them. `name` is what an error calls them."""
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
    def of(cls, name: str, fun: Callable[..., PyTree], params: PyTree, args: tuple) -> tuple["Flat", Array]:
        """Arrays and floats in `args` are passed as data; the rest (sizes, flags, text) is compiled in."""
        if not callable(fun):
            raise InputError(f"{name} must be a function, not {type(fun).__name__}")
        flat, packing = flatten("the starting point", params)
        given, structure = jax.tree.flatten(args if isinstance(args, tuple) else (args,))
        leaves = list(map(_as_data, given))
        arrays = list(filter(_is_array, leaves))

        def call(params: PyTree, arrays: list[Array]) -> Array:
            remaining = iter(arrays)
            return fun(
                params,
                *jax.tree.unflatten(structure, (next(remaining) if _is_array(leaf) else leaf for leaf in leaves)),
            )

        try:
            return cls(trace(name, call, packing.unpack(flat), arrays), arrays, packing), flat
        except TypeError:
            if wrong := mismatch(fun, params, *jax.tree.unflatten(structure, leaves)):
                raise InputError(
                    f"{name} must take all the parameters as its first argument, then the data: {wrong}"
                ) from None
            raise

    def __call__(self, flat: Array) -> Array:
        return self.traced(self.packing.unpack(flat), self.arrays).astype(flat.dtype)

    def cells(self) -> int:
        """Return the size of the largest array that one call reads or computes."""
        return max([self.traced.cells(), *map(np.size, self.arrays)])

    def require_scalar(self) -> None:
        if math.prod(self.traced.shape) != 1:
            raise InputError(f"fun must return one number, not an array of shape {self.traced.shape}; sum it")


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array)


def _as_data(leaf: PyTree) -> PyTree:
    if not isinstance(leaf, jax.Array) and (isinstance(leaf, float) or hasattr(leaf, "__array__")):
        array = np.asarray(leaf)
        if array.dtype.kind in "fiubc":
            return array.view()  # JAX ties each array object to the precision it first saw it in
    return leaf


@pytree
class FunctionTraits:
    """The `Traits` of a function of which nothing is known."""

    penalty: Nonsmooth
    start: Array
    start_value: Scalar
    hessian_cost = 0
    strong_convexity = None
    may_have_saddles = True
    may_have_plateaus = False

    def tolerance_scale(self, params: Array, evaluation: Evaluation, hvp: Callable[[Array], Array]) -> Scalar:
        """Return the smaller of the fall so far and the value's size; either may be huge for no good reason."""
        xp = namespace(params)
        fall = xp.minimum(self.start_value - evaluation.value, abs(evaluation.value))
        # Both vanish at a minimum of zero, where only the size of the parameters sets a scale.
        size = (absolute(params) + _START_SHARE * absolute(self.start)) * probe_vector(len(params)).astype(params.dtype)
        return xp.maximum(fall, epsilon(params) ** 0.5 * abs(size * hvp(size)).sum())


@pytree
class FunctionObjective(Objective):
    """A function that returns one number."""

    function: Flat
    own_traits: FunctionTraits
    compiled = True

    @property
    def traits(self) -> FunctionTraits:
        return self.own_traits

    def smooth_value(self, params: Array) -> Array:
        return self.function(params).reshape(())

    def evaluate(self, query: Query, hessian: bool) -> Evaluation:
        x = query.params

        def gradient_of(x: Array) -> tuple[Array, tuple[Array, Array]]:
            value, gradient = jax.value_and_grad(self.smooth_value)(x)
            return gradient, (value, gradient)

        matrix, (value, gradient) = (jax.jacfwd(gradient_of, has_aux=True) if hessian else gradient_of)(x)
        value = value + self.traits.penalty.value(x)
        # The terms that may have cancelled in the value are guessed from its Taylor series about zero.
        size = jnp.abs(value) + jnp.abs(gradient * x).sum()
        if hessian:
            size += jnp.nan_to_num(jnp.abs(diagonal(matrix)) * x**2, posinf=0).sum()
        return Evaluation(value, gradient, tolerances.rounding(x) * size, matrix if hessian else None)

    @jit
    def hvp(self, params: Array, direction: Array) -> Array:
        return jax.jvp(jax.grad(self.smooth_value), (params,), (direction,))[1]
