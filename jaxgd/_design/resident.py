"""Questions about an array that lies on an accelerator or on several devices, answered where it is."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import devices
from jaxgd._core.arrays import padded_size
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.jit import double_precision, jit

_FEWEST_GATHERED = 128  # rows, so that all short lists share one program


def shards_in_order(array: jax.Array) -> list[jax.Shard]:
    """Return one copy of each of this process's shards of an array, by their first row."""
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    return sorted(shards, key=lambda shard: shard.index[0].start or 0)


def split_by_rows(array: jax.Array) -> jax.Array:
    """Return this process's part of an array on one device, or split by rows alone on a mesh with automatic axes.

    The explicit axes of `jax.make_mesh` would refuse most indexing. Only a split by columns moves any data.
    """
    if array.ndim == 0 or len(array.devices()) == 1:
        return array
    shards = shards_in_order(array)
    if len(shards) == 1:
        return shards[0].data
    holders = [shard.device for shard in shards]
    if shards[0].data.shape[1:] != array.shape[1:]:
        n_shares = np.gcd(len(array), len(holders))
        with devices.on_host():  # which sets aside the user's mesh
            return jax.device_put(array, _by_rows(holders[:n_shares]))
    parts = [shard.data for shard in shards]
    shape = (sum(map(len, parts)), *array.shape[1:])
    return jax.make_array_from_single_device_arrays(shape, _by_rows(holders), parts)


def _by_rows(holders: list[jax.Device]) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(holders, "rows"), jax.P("rows"))


def committed(array: jax.Array) -> jax.Array:
    """Return `split_by_rows`, pinned to where it is. JAX would otherwise move it to the default device, the CPU."""
    with double_precision():  # or moving it would round it
        array = split_by_rows(array)
        return jax.device_put(array, array.sharding)


def padded_indices(indices: np.ndarray) -> np.ndarray:
    """Return the indices with the first repeated at their end, so that few lengths are compiled."""
    n_padding = padded_size(len(indices), _FEWEST_GATHERED) - len(indices)
    return np.pad(indices, (0, n_padding), constant_values=indices[0] if len(indices) else 0)


def fetch_rows(array: PyTree, rows: np.ndarray) -> PyTree:
    """Return the rows with these indices on the host, from any kind of array."""
    if not devices.is_resident(array):
        return array[rows]
    with double_precision():
        return np.asarray(_gather(array, padded_indices(rows), 0))[: len(rows)]


def fetch_columns(X: PyTree, columns: np.ndarray) -> PyTree:
    """Return the columns with these indices on the host, from any kind of matrix."""
    if not devices.is_resident(X):
        return X[:, columns]
    padded = np.resize(columns, padded_size(len(columns)))
    return np.asarray(_gather(X, padded, 1))[:, : len(columns)]


@partial(jit, static_argnums=2)
def _gather(array: Array, indices: Array, axis: int) -> Array:
    return jnp.take(array, indices, axis, mode="clip")


def left_product(vector: np.ndarray, X: PyTree) -> np.ndarray:
    """Return vector @ X on the host, for any kind of matrix."""
    return np.asarray(_left_product(vector, X)) if devices.is_resident(X) else vector @ X


@jit
def _left_product(vector: Array, X: Array) -> Array:
    return (vector[:, None] * X).sum(0)  # a matrix product would first copy a float32 X


def extremes(array: jax.Array) -> np.ndarray:
    """Return the least and the greatest entry, in the array's own type. Both are NaN if any entry is."""
    return np.asarray(_extremes(array))


@jit
def _extremes(array: Array) -> Array:
    ends = jnp.stack([array.min(), array.max()])
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return ends
    return jnp.where(jnp.isnan(array).any(), jnp.nan, ends)  # not every device's minimum passes NaN on


def rows_with(test: Callable[[Array], Array], array: jax.Array) -> np.ndarray:
    """Mark the rows in which `test` holds for some cell. It is compiled, so it must be the same function each time."""
    with double_precision(), devices.on_host():
        return np.asarray(_any_by_row(test, array))


@partial(jit, static_argnums=0)
def _any_by_row(test: Callable[[Array], Array], array: Array) -> Array:
    return jnp.any(test(array).reshape(len(array), -1), axis=1)
