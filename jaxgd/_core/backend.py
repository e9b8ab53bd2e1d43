"""Array code that is written once, and runs either traced by JAX or at once in NumPy.

Compiling a solver's step takes a second, and running it in NumPy a fraction of a millisecond. So it
is compiled only inside a compiled loop. These functions choose by the arrays that they are given.
"""

from collections.abc import Callable
from types import EllipsisType, ModuleType, NoneType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.jax_internals import is_traced

type Array = np.ndarray | jax.Array  # a tracer counts as a `jax.Array`
type Scalar = Array | float  # one number, in whichever form
type Flag = Array | np.bool_  # one truth value. Python's own is left out, because ~True is -2
type PyTree = Any  # nested containers of arrays, for which Python has no type
type Index = Array | slice | int | tuple[Array | slice | int | EllipsisType, ...]
_ON_HOST = (np.ndarray, np.generic, float, int, NoneType)  # these are quicker to recognise than a `jax.Array`


def namespace(*arrays: object) -> ModuleType:
    """Return `jax.numpy` if any of the arrays is JAX's; else NumPy, since JAX would compile each operation."""
    for array in arrays:
        if not isinstance(array, _ON_HOST) and isinstance(array, jax.Array):
            return jnp
    return np


def select[T](condition: Flag, if_true: T, if_false: T) -> T:
    """Return one of two pytrees."""
    if namespace(condition) is np:
        return if_true if condition else if_false
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), if_true, if_false)


def cond[T](condition: Flag, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Return the result of one of two functions, as `lax.cond` does."""
    if namespace(condition) is np:
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def update_if[T](condition: Flag, update: Callable[[T], T], value: T) -> T:
    """Return `update(value)` if `condition` holds, and else `value`.

    `vmap` turns a `cond` into both of its branches. This skips `update` unless some member of the batch
    needs it. XLA still lifts out of `update` whatever does not depend on its argument.
    """
    if namespace(condition) is np:
        return update(value) if condition else value
    return lax.while_loop(lambda carry: carry[0], lambda carry: (np.False_, update(carry[1])), (condition, value))[1]


def while_loop[T](xp: ModuleType, unfinished: Callable[[T], Flag], body: Callable[[T], T], state: T) -> T:
    """Apply `body` to `state` until it is finished, as `lax.while_loop` does."""
    if xp is not np:
        return lax.while_loop(unfinished, body, state)
    while unfinished(state):
        state = body(state)
    return state


def contract(left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
    """Sum the products over one axis of each, without the copy that a transpose would make."""
    if namespace(left, right) is np:
        rows = left if left_axis == left.ndim - 1 else left.swapaxes(-1, -2)
        return rows @ (right.T if right_axis else right)
    # A GPU rounds float32 factors unless told not to. Telling a CPU costs it its vector units.
    rounds = jnp.result_type(left, right) != np.float64 and jax.default_backend() != "cpu"
    axes = ((left_axis,), (right_axis,))
    return lax.dot_general(left, right, (axes, ((), ())), precision="highest" if rounds else None)


def matmul(left: Array, right: Array) -> Array:
    """Return `left @ right` in full precision, for a vector or a matrix on the right."""
    return contract(left, right, left.ndim - 1, 0)


def put(array: Array, index: Index, values: Scalar) -> Array:
    """Return a copy of `array` with `values` at `index`."""
    if namespace(array, index, values) is not np:
        return jnp.asarray(array).at[index].set(values)
    changed = np.array(array)
    changed[index] = values
    return changed


def assign(array: Array, index: Index, values: Scalar) -> Array:
    """Return what `put` does, but write to a NumPy array in place."""
    if namespace(array, values) is not np:
        return put(array, index, values)
    array[index] = values
    return array


def diagonal(matrices: Array) -> Array:
    """Return the diagonal of the first two axes, as the first. A slice is quicker to compile than JAX's gather."""
    size = len(matrices)
    flat = matrices.reshape(size * size, *matrices.shape[2:])
    return flat[:: size + 1] if namespace(flat) is np else lax.slice_in_dim(flat, 0, None, size + 1)


def plus_diagonal(matrix: Array, addition: Scalar) -> Array:
    """Return a copy of a square matrix with `addition` added to its diagonal."""
    if namespace(matrix, addition) is not np:
        return matrix + addition * jnp.eye(len(matrix), dtype=matrix.dtype)
    changed = np.array(matrix, order="C")
    changed.ravel()[:: len(matrix) + 1] += addition
    return changed


def group_sums(values: Array, group: Array) -> Array:
    """Return, for each entry along the last axis, the sum over its group. Groups are numbered below that length."""
    if namespace(values, group) is not np:
        return jax.ops.segment_sum(values.T, group, len(group))[group].T
    sums = [np.bincount(group, row)[group] for row in values.reshape(-1, len(group))]
    return np.reshape(sums, values.shape)


def to_host[T](tree: T) -> T:
    """Return the pytree with JAX's arrays as NumPy's arrays and scalars. Tracers and random keys stay as they are."""

    def convert(leaf: PyTree) -> object:
        stays = namespace(leaf) is np or is_traced(leaf) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return leaf if stays else np.asarray(leaf)[()]

    return jax.tree.map(convert, tree)


def absolute(values: Scalar) -> Array:
    """Return `abs(values)`, whose type mypy cannot infer for a union."""
    return abs(values)  # type: ignore[return-value]


def all_finite(*arrays: Scalar) -> bool:
    """Return whether every entry is finite, on the host."""
    return all(np.isfinite(np.asarray(array)).all() for array in arrays)


def safe_divide(numerator: Scalar, denominator: Scalar) -> Array:
    """Return the ratio, with 0 / 0 as 0."""
    xp = namespace(numerator, denominator)
    return xp.where(numerator == 0, 0, xp.divide(numerator, denominator))


def like(example: Array, array: Array) -> Array:
    """Return what a compiled function gave, as NumPy's array if `example` is one."""
    return np.asarray(array) if namespace(example) is np else array
