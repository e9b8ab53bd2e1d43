"""Per-row arrays in a form that compiled code can read a block at a time, without a copy."""

import ctypes
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import as_strided

from jaxgd._core.arrays import padded_size, pytree, static
from jaxgd._core.backend import Array

LINE = 64  # JAX shares a NumPy buffer only if it starts on a boundary of this many bytes


class Stored(Protocol):
    @property
    def by_column(self) -> bool:
        """Whether `read` gives the rows along the last axis."""

    def read(self, start: Array, size: int) -> Array:
        """`size` consecutive rows."""


@pytree
class Whole:
    """An array that JAX takes as it is: a small one, or one on a device."""

    array: Array
    by_column: bool = static(default=False)

    def read(self, start: Array, size: int) -> Array:
        return lax.dynamic_slice_in_dim(self.array, start, size, -1 if self.by_column else 0)


@pytree
class ZeroCopyView:
    """The memory under a NumPy array, from the aligned address just before it."""

    buffer: Array
    origin: Array  # where row 0 would be
    stride: Array  # between the contiguous strips: rows, or columns if `by_column`
    row_shape: tuple[int, ...] = static()
    by_column: bool = static()
    dense: bool = static()  # rows follow each other with no gap

    def read(self, start: Array, size: int) -> Array:
        width = self.row_shape[0] if self.row_shape else 1
        if self.dense:
            return self._strip(start * width, size * width).reshape(size, *self.row_shape)
        if self.by_column:
            return jax.vmap(lambda column: self._strip(column * self.stride + start, size))(jnp.arange(width))
        strips = jax.vmap(lambda row: self._strip(row * self.stride, width))(start + jnp.arange(size))
        return strips.reshape(size, *self.row_shape)

    def _strip(self, first: Array, length: int) -> Array:
        return lax.dynamic_slice(self.buffer, (self.origin + first,), (length,), allow_negative_indices=False)


@pytree
class Entries:
    """A sparse matrix as its entries in row order."""

    values: Array
    rows: Array
    columns: Array
    row_starts: Array
    width: int = static()
    capacity: int = static()  # no block has more entries than this
    by_column = False

    def read(self, start: Array, size: int) -> Array:
        values, rows, columns = (
            lax.dynamic_slice(part, (self.row_starts[start],), (self.capacity,))
            for part in (self.values, self.rows, self.columns)
        )
        block = jnp.zeros((size, self.width), values.dtype)
        return block.at[rows - start, columns].add(values, mode="drop")


def is_sparse(matrix: Any) -> bool:
    return hasattr(matrix, "tocsr")


def densified(matrix: Any) -> np.ndarray:
    return matrix.toarray() if is_sparse(matrix) else np.asarray(matrix)


def aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    raw = np.zeros(math.prod(shape) + LINE // 8)
    return np.ndarray(shape, raw.dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % LINE)


def padded(array: Any, rows: int) -> Any:
    """A float64 copy with `rows` rows along its last axis, so that neither their count nor the type is compiled in.

    It also takes a tuple of arrays, or None.
    """
    if array is None or isinstance(array, tuple):
        return array and tuple(padded(each, rows) for each in array)
    copy = aligned_zeros((*array.shape[1:], rows))
    copy[..., : len(array)] = np.asarray(array).T
    return copy


def shareable(array: np.ndarray) -> np.ndarray:
    """The array itself if `window` can read it, else a copy that it can."""
    readable = all(stride > 0 and stride % array.itemsize == 0 for stride in array.strides)
    in_strips = array.ndim == 1 or array.itemsize in array.strides
    return array if readable and in_strips and array.flags.aligned else np.array(array, order="C")


def window(array: np.ndarray, first: int, rows: int) -> ZeroCopyView:
    """A view that can read `rows` rows from `first`. For C order its shape depends on `rows` alone."""
    item = array.itemsize
    row_stride, column_stride = (stride // item for stride in (*array.strides, item)[:2])
    width = array.shape[1] if array.ndim == 2 else 1
    by_column = column_stride != 1 and width > 1
    extent = (len(array) - 1) * row_stride + (width - 1) * column_stride + 1
    # Rounding out to whole cache lines stays inside memory that is mapped, and the ends are never used.
    per_line, lead = LINE // item, _address(array) % LINE // item
    available = -(-(lead + extent) // per_line) * per_line
    lines = -(-((rows - 1) * row_stride + width) // per_line) + 1
    length = available if by_column else min(available, lines * per_line)
    begin = min((lead + first * row_stride) // per_line * per_line, available - length)
    line_start = as_strided(array, (lead + 1,), (-item,))[lead:]
    buffer = as_strided(line_start, (available,), (item,), writeable=False)[begin : begin + length]
    stride = column_stride if by_column else row_stride
    dense = not by_column and row_stride == width
    return ZeroCopyView(buffer, np.int64(lead - begin), np.int64(stride), array.shape[1:], by_column, dense)


def entries(matrix: Any, block: int) -> Entries:
    """The entries of a CSR matrix, to be read `block` rows at a time."""
    starts = matrix.indptr
    reach = starts[np.minimum(np.arange(len(starts)) + block, len(starts) - 1)] - starts
    capacity = padded_size(int(reach.max()), 8, per_doubling=4)
    rows = np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(starts))
    values, rows, columns = (
        jax.device_put(np.pad(part[: matrix.nnz], (0, capacity), constant_values=fill))
        for part, fill in (
            (matrix.data.astype(np.float64, copy=False), 0),
            (rows, matrix.shape[0]),
            (matrix.indices, 0),
        )
    )
    return Entries(values, rows, columns, jax.device_put(starts), matrix.shape[1], capacity)


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]
