"""Array code that is written once, and runs either traced by JAX or at once in NumPy.

Compiling a solver's step takes a second, and running it in NumPy a fraction of a millisecond. So it
is compiled only inside a compiled loop. These functions choose by the arrays that they are given.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# NumPy arrays, JAX arrays, tracers and Python scalars all flow through the same code.
Array: TypeAlias = Any
T = TypeVar("T")

_NUMPY = frozenset({np.ndarray, np.float64, np.bool_, np.int32, np.int64})
_ON_HOST = _NUMPY | {float, int, bool, type(None)}


def _where(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Quicker than NumPy's own on a single condition, which is most of a step."""
    if type(condition) is not np.ndarray:
        chosen, other = (if_true, if_false) if condition else (if_false, if_true)
        if type(chosen) is np.ndarray or type(other) is not np.ndarray:
            return chosen if type(chosen) in _NUMPY else np.asarray(chosen)[()]
    return np.where(condition, if_true, if_false)


def _extreme(function: Any, beats: Callable[[Any, Any], bool]) -> Callable[[Array, Array], Array]:
    def of(a: Array, b: Array) -> Array:
        if type(a) is np.ndarray or type(b) is np.ndarray:
            return function(a, b)
        return np.float64(a if beats(a, b) or a != a else b)

    return of


host: Any = SimpleNamespace(**{name: value for name, value in vars(np).items() if not name.startswith("_")})
host.where, host.abs = _where, abs
host.maximum, host.minimum = _extreme(np.maximum, lambda a, b: a > b), _extreme(np.minimum, lambda a, b: a < b)
host.clip = lambda values, low, high: host.minimum(host.maximum(values, low), high)
host.sum = lambda values, axis=None: np.add.reduce(values, axis)


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's; else NumPy, since JAX would compile each operation."""
    for array in arrays:
        if type(array) not in _ON_HOST and isinstance(array, jax.Array):
            return jnp
    return host


def select(condition: Array, if_true: T, if_false: T) -> T:
    if namespace(condition) is host:
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def cond(condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if namespace(condition) is host:
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def rarely(condition: Array, replacement: Callable[[T], T], usual: T) -> T:
    """A `cond` whose dear branch `vmap` skips too, unless some member of the batch needs it.

    XLA lifts out of the branch whatever does not depend on its argument.
    """
    if namespace(condition) is host:
        return replacement(usual) if condition else usual
    carry = condition, usual
    return lax.while_loop(lambda carry: carry[0], lambda carry: (np.False_, replacement(carry[1])), carry)[1]


def while_loop(xp: Any, going: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    if xp is not host:
        return lax.while_loop(going, body, state)
    while going(state):
        state = body(state)
    return state


def contract(a: Array, b: Array, axis_a: int, axis_b: int) -> Array:
    """Sum over one axis of each, without the copy that a transpose would make."""
    if namespace(a, b) is host:
        return (a if axis_a == a.ndim - 1 else a.swapaxes(-1, -2)) @ (b.T if axis_b else b)
    # A GPU rounds float32 factors unless told not to. Telling a CPU costs it its vector units.
    rounds = jnp.result_type(a, b) != np.float64 and jax.default_backend() != "cpu"
    return lax.dot_general(a, b, (((axis_a,), (axis_b,)), ((), ())), precision="highest" if rounds else None)


def matmul(a: Array, b: Array) -> Array:
    return contract(a, b, a.ndim - 1, 0)


def put(array: Array, index: Any, values: Array) -> Array:
    """A copy of `array` with `values` at `index`."""
    if namespace(array, values) is not host:
        return jnp.asarray(array).at[index].set(values)
    array = array.copy()
    array[index] = values
    return array


def plus_diagonal(matrix: Array, diagonal: Array) -> Array:
    if namespace(matrix, diagonal) is not host:
        return matrix + diagonal * jnp.eye(len(matrix), dtype=matrix.dtype)
    matrix = matrix.copy()
    matrix.ravel()[:: len(matrix) + 1] += diagonal
    return matrix


def group_sums(values: Array, group: Array) -> Array:
    """For each entry along the last axis, the sum over its group. Groups are numbered below that axis's length."""
    if namespace(values, group) is not host:
        return jax.ops.segment_sum(values.T, group, len(group))[group].T
    sums = [np.bincount(group, row)[group] for row in values.reshape(-1, len(group))]
    return np.reshape(sums, values.shape)


def to_host(tree: T) -> T:
    """With JAX's arrays as NumPy's arrays and scalars."""
    return jax.tree.map(lambda leaf: leaf if type(leaf) in _ON_HOST else np.asarray(leaf)[()], tree)


def like(example: Array, array: Array) -> Array:
    """What a compiled function gave, as NumPy's array if `example` is one."""
    return np.asarray(array) if namespace(example) is host else array
