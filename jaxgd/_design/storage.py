"""Per-row arrays in a form that compiled code can read a block at a time, without a copy."""

import ctypes
import math
from typing import TYPE_CHECKING, Protocol, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import as_strided

from jaxgd._core.arrays import ceil_div, pytree, static
from jaxgd._core.backend import Array, PyTree

if TYPE_CHECKING:
    from scipy.sparse import sparray

LINE = 64  # bytes in a cache line. JAX shares a NumPy buffer only if it starts at the beginning of one
SIZES_PER_DOUBLING = 4  # of a padded array. Fewer would waste more on padding, and more would compile more programs
_FLOAT64_BYTES = 8

type Integer = Array | np.integer | int  # a count or an index, which may be traced


class Stored(Protocol):
    """A per-row array that compiled code can read."""

    @property
    def by_column(self) -> bool:
        """Whether `read` gives the rows along the last axis."""

    def read(self, start: Array, size: int) -> Array:
        """Return `size` consecutive rows."""


@pytree
class Whole:
    """An array that JAX takes as it is: a small one, or one on a device."""

    array: Array
    by_column: bool = static(default=False)

    def read(self, start: Array, size: int) -> Array:
        return lax.dynamic_slice_in_dim(self.array, start, size, -1 if self.by_column else 0)


@pytree
class Strided:
    """One row in every `stride` of an array on a device."""

    array: Array
    stride: int = static()
    by_column = False

    def read(self, start: Array, size: int) -> Array:
        rows = (start + jnp.arange(size)) * self.stride + self.stride // 2
        return jnp.asarray(self.array).at[rows].get(mode="promise_in_bounds", indices_are_sorted=True)


@pytree
class ZeroCopyView:
    """The memory under a NumPy array, from the aligned address just before it. Distances count items."""

    buffer: Array
    origin: Integer  # where row 0 would be, which may be before the buffer
    stride: Integer  # between the contiguous strips: rows, or columns if `by_column`
    row_shape: tuple[int, ...] = static()
    by_column: bool = static()
    contiguous: bool = static()  # rows follow each other with no gap

    def read(self, start: Array, size: int) -> Array:
        row_length = self.row_shape[0] if self.row_shape else 1
        if self.contiguous:
            return self._strip(start * row_length, size * row_length).reshape(size, *self.row_shape)
        if self.by_column:
            return jax.vmap(lambda column: self._strip(column * self.stride + start, size))(jnp.arange(row_length))
        strips = jax.vmap(lambda row: self._strip(row * self.stride, row_length))(start + jnp.arange(size))
        return strips.reshape(size, *self.row_shape)

    def _strip(self, first: Array, length: int) -> Array:
        return lax.dynamic_slice(self.buffer, (self.origin + first,), (length,), allow_negative_indices=False)


def is_stored(node: object) -> bool:
    """Say whether this node of a pytree is a `Stored`."""
    return hasattr(node, "read")


def is_sparse(matrix: object) -> TypeGuard["sparray"]:
    """Say whether this is one of SciPy's sparse matrices, or a `DesignMatrix`, which stands in for one."""
    return hasattr(matrix, "tocsr")


def densified(matrix: object) -> np.ndarray:
    """Return any kind of matrix as a NumPy array, with no copy if it is one."""
    return matrix.toarray() if is_sparse(matrix) else np.asarray(matrix)


def aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Return float64 zeros that start at the beginning of a cache line, so that JAX takes them without a copy."""
    raw = np.zeros(math.prod(shape) + LINE // _FLOAT64_BYTES)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
    return np.ndarray(shape, raw.dtype, raw, -address % LINE)


def padded(array: PyTree, rows: int) -> PyTree:
    """Return a transposed float64 copy that is padded with zeros to `rows` rows, along its last axis.

    Neither the true number of rows nor the type is then compiled in. It also takes a tuple of arrays, or None.
    """
    if array is None:
        return None
    if isinstance(array, tuple):
        return tuple(padded(each, rows) for each in array)
    copy = aligned_zeros((*array.shape[1:], rows))
    copy[..., : len(array)] = np.asarray(array).T
    return copy


def shareable(array: np.ndarray) -> np.ndarray:
    """Return the array itself if `window` can read it, or else a copy that it can."""
    regular_strides = all(stride > 0 and stride % array.itemsize == 0 for stride in array.strides)
    in_strips = array.ndim == 1 or array.itemsize in array.strides
    return array if regular_strides and in_strips and array.flags.aligned else np.array(array, order="C")


def window(array: np.ndarray, first: int, rows: int) -> ZeroCopyView:
    """Return a view that can read `rows` rows from `first`. For C order its shape depends on `rows` alone."""
    itemsize = array.itemsize
    is_matrix = array.ndim > 1
    row_length = array.shape[1] if is_matrix else 1
    row_stride = array.strides[0] // itemsize
    column_stride = array.strides[1] // itemsize if is_matrix else 1
    by_column = column_stride != 1 and row_length > 1

    # Rounding out to whole cache lines stays inside memory that is mapped, and the ends are never used.
    per_line = LINE // itemsize
    lead = _address(array) % LINE // itemsize  # items from the beginning of the first line to the array
    extent = (len(array) - 1) * row_stride + (row_length - 1) * column_stride + 1
    available = ceil_div(lead + extent, per_line) * per_line
    line_start = as_strided(array, (lead + 1,), (-itemsize,))[lead:]  # found by stepping backwards
    all_lines = as_strided(line_start, (available,), (itemsize,), writeable=False)

    if by_column:
        length = available
    else:
        # One line is added because the first row may begin anywhere within its own.
        n_lines = ceil_div((rows - 1) * row_stride + row_length, per_line) + 1
        length = min(available, n_lines * per_line)
    first_line = (lead + first * row_stride) // per_line
    begin = min(first_line * per_line, available - length)
    return ZeroCopyView(
        buffer=all_lines[begin : begin + length],
        origin=np.int64(lead - begin),
        stride=np.int64(column_stride if by_column else row_stride),
        row_shape=array.shape[1:],
        by_column=by_column,
        contiguous=not by_column and row_stride == row_length,
    )


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]
