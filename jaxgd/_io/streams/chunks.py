"""Batches of any length as chunks of one length, with a checksum that ignores their order."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.devices import is_resident
from jaxgd._core.jit import jit
from jaxgd._design.blocks import Data
from jaxgd._design.categorical import CategoricalMatrix, stack
from jaxgd._design.storage import aligned_zeros, is_sparse
from jaxgd._io.types import MATRIX_NDIM

if TYPE_CHECKING:
    from scipy import sparse

_CELL_BYTES = np.dtype(np.float64).itemsize
_BUFFERS = 3  # a chunk that is in use, one that has been read ahead, and one that is being filled
# The hash is a xorshift-multiply mixer. Its multiplier is 2^64 over the golden ratio.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WORD = 32
_SECOND_SHIFT = 29


def row_bytes(data: Data) -> float:
    """Return the mean size of a row, with every number as a float64."""
    return _CELL_BYTES * sum(part.size for part in _arrays(data)) / data.X.shape[0]


def chunked(batches: Iterable[Data], size: int) -> Iterator[tuple[Data, int]]:
    """Yield each chunk, and how many rows it has. A dense one has `size` anyway, the rest of weight zero.

    A chunk is a copy, since a source may fill the same array again. It lasts until two more have been made.
    A batch that is to be read off the host is a chunk as it is.
    """
    chunk: _DenseChunk | _SparseChunk | None = None
    filled = 0
    for batch in batches:
        if is_resident(batch.X):
            yield batch, len(batch.X)
            continue
        if chunk is None:
            chunk = _SparseChunk() if is_sparse(batch.X) else _DenseChunk(batch, size)
        count = batch.X.shape[0]
        first = 0
        while first < count:
            taken = min(count - first, size - filled)
            part = batch if taken == count else batch.take(slice(first, first + taken))
            chunk.put(part, slice(filled, filled + taken))
            first += taken
            filled += taken
            if filled == size:
                yield chunk.finish(size), size
                filled = 0
    if chunk is not None and filled:
        yield chunk.finish(filled), filled


class _DenseChunk:
    """The chunk that is being filled, in one of a ring of buffers."""

    def __init__(self, example: Data, size: int) -> None:
        buffers = [jax.tree.map(lambda array: _buffer_like(array, size), example) for _ in range(_BUFFERS)]
        self._ring = itertools.cycle(buffers)
        self._buffer = next(self._ring)

    def put(self, part: Data, rows: slice) -> None:
        jax.tree.map(np.copyto, self._buffer.take(rows), part)

    def finish(self, rows: int) -> Data:
        """Return the chunk, and begin the next."""
        chunk = self._buffer
        chunk.weights[rows:] = 0
        self._buffer = next(self._ring)
        return chunk


class _SparseChunk:
    """The chunk that is being filled, as a list of copies."""

    def __init__(self) -> None:
        self._parts: list[Data] = []

    def put(self, part: Data, rows: slice) -> None:
        self._parts.append(stacked([part]))

    def finish(self, rows: int) -> Data:
        """Return the chunk, and begin the next."""
        chunk = stacked(self._parts)
        self._parts = []
        return chunk


def stacked(parts: list[Data]) -> Data:
    """Return a copy of the rows of all the parts."""
    return jax.tree.map(lambda *arrays: stack(list(arrays)), *parts)


def _is_column_major(array: np.ndarray) -> bool:
    return array.ndim == MATRIX_NDIM and array.strides[0] < array.strides[1]


def _buffer_like(array: np.ndarray, rows: int) -> np.ndarray:
    if _is_column_major(array):
        return aligned_zeros((array.shape[1], rows)).T
    return aligned_zeros((rows, *array.shape[1:]))


def _arrays(data: Data) -> list[np.ndarray]:
    """Return the arrays that hold the rows."""
    X = data.X
    others = jax.tree.leaves((data.y, data.weights, data.offset))
    if isinstance(X, CategoricalMatrix):
        return jax.tree.leaves([X.numbers, [(factor.codes, factor.values) for factor in X.factors]]) + others
    return [X.data, X.indices, *others] if is_sparse(X) else [X, *others]


def checksum(chunk: Data, count: int) -> int:
    """Return the sum, modulo 2^64, of a hash of each of the first `count` rows."""
    X = chunk.X
    hashes = np.zeros(X.shape[0], np.uint64)
    if is_sparse(X) and not isinstance(X, CategoricalMatrix):
        hashes += _sparse_row_hashes(X)
        chunk = chunk._replace(X=np.zeros((len(hashes), 0)))
    elif is_resident(X):
        row_hashes = np.asarray(_resident_row_hashes(X, _keys(X.shape[1])))
        hashes = _mix(row_hashes)
        chunk = chunk._replace(X=np.zeros((len(hashes), 0)))
    for cells in map(_bits, _arrays(chunk)):
        if cells.ndim == MATRIX_NDIM and cells.size and not is_sparse(X):  # of a fixed shape, so compiled once
            by_column = _is_column_major(cells)
            cells = np.asarray(_dense_row_hashes(cells.T if by_column else cells, _keys(cells.shape[1]), by_column))
        for column in np.atleast_2d(cells.T):
            hashes = _mix(hashes + column)
    return int(hashes[:count].sum())


def _sparse_row_hashes(X: "sparse.csr_array") -> np.ndarray:
    cell_hashes = _mix(_bits(X.data) + _keys(X.shape[1])[X.indices])
    cell_hashes[X.data == 0] = 0  # a stored zero is the same as an absent one
    running_sums = np.append(np.uint64(0), np.cumsum(cell_hashes))
    return np.diff(running_sums[X.indptr])


@partial(jit, static_argnums=2)
def _dense_row_hashes(cells: Array, keys: Array, by_column: bool) -> Array:
    """Return the sum over each row of its cells times their columns' keys. If `by_column`, `cells` is transposed."""

    def folded(bits: Array) -> Array:  # or two changes of sign would cancel
        return bits ^ (bits >> _HALF_WORD)

    def add_column(column: Array, total: Array) -> Array:
        return total + folded(cells[column]) * keys[column]

    if by_column:  # XLA would sum down the columns a cell at a time
        return jax.lax.fori_loop(0, len(cells), add_column, np.zeros(cells.shape[1], np.uint64))
    return (folded(cells) * keys).sum(1)


@jit
def _resident_row_hashes(X: Array, keys: Array) -> Array:
    return _dense_row_hashes(X.astype(np.float64).view(np.uint64), keys, False)


def _bits(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, np.float64).view(np.uint64)


def _keys(columns: int) -> np.ndarray:
    """Return a scrambled number for each column. Each is odd, so that a product with it loses no bits."""
    return _mix(np.arange(1, columns + 1, dtype=np.uint64)) | np.uint64(1)


def _mix(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(_HALF_WORD))) * _MULTIPLIER
    return (bits ^ (bits >> np.uint64(_SECOND_SHIFT))) * _MULTIPLIER
