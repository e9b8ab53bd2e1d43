"""Batches of any length as chunks of one length, with a checksum that ignores their order."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.jit import jit
from jaxgd._design.blocks import Data
from jaxgd._design.categorical import CategoricalMatrix, stack
from jaxgd._design.storage import aligned_zeros, is_sparse

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def row_bytes(data: Data) -> float:
    return 8 * sum(part.size for part in _arrays(data)) / data.X.shape[0]


def chunked(batches: Iterable[Data], size: int) -> Iterator[tuple[Data, int]]:
    """Each chunk, and how many rows it has. A dense one has `size` anyway, the rest of weight zero.

    A chunk is a copy, since a source may fill the same array again. It lasts until two more have been made.
    """
    buffers, parts, filled = list[Data](), list[Data](), 0
    for batch in batches:
        if not buffers and not is_sparse(batch.X):
            buffers = [jax.tree.map(lambda array: _buffer_like(array, size), batch) for _ in range(3)]
        first, count = 0, batch.X.shape[0]
        while first < count:
            part = batch.take(slice(first, first + size - filled)) if first or count > size - filled else batch
            rows = slice(filled, filled + part.X.shape[0])
            if buffers:
                jax.tree.map(np.copyto, buffers[0].take(rows), part)
            else:
                parts.append(stacked([part]))
            first, filled = first + part.X.shape[0], rows.stop
            if filled == size:
                yield buffers[0] if buffers else stacked(parts), size
                buffers, parts, filled = buffers[1:] + buffers[:1], [], 0
    if filled and buffers:
        buffers[0].weights[filled:] = 0
    if filled:
        yield buffers[0] if buffers else stacked(parts), filled


def stacked(parts: list[Data]) -> Data:
    return jax.tree.map(lambda *arrays: stack(list(arrays)), *parts)


def _buffer_like(array: np.ndarray, rows: int) -> np.ndarray:
    if array.ndim == 2 and array.strides[0] < array.strides[1]:
        return aligned_zeros((array.shape[1], rows)).T
    return aligned_zeros((rows, *array.shape[1:]))


def _arrays(data: Data) -> list[np.ndarray]:
    X, others = data.X, jax.tree.leaves(data[1:])
    if isinstance(X, CategoricalMatrix):
        return jax.tree.leaves([X.numbers, [(factor.codes, factor.values) for factor in X.factors]]) + others
    return [X.data, X.indices, *others] if is_sparse(X) else [X, *others]


def checksum(chunk: Data, count: int) -> int:
    """The sum of a hash of each of the first `count` rows, in exact arithmetic."""
    X, total = chunk.X, np.zeros(chunk.X.shape[0], np.uint64)
    if is_sparse(X) and not isinstance(X, CategoricalMatrix):
        cells = _stirred(_bits(X.data) + _odd(X.shape[1])[X.indices]) * (X.data != 0)
        total += np.diff(np.append(np.uint64(0), np.cumsum(cells))[X.indptr])
        chunk = chunk._replace(X=np.zeros((len(total), 0)))
    for cells in map(_bits, _arrays(chunk)):
        if cells.ndim == 2 and cells.size and not is_sparse(X):  # of a fixed shape, so compiled once
            by_column = cells.strides[0] < cells.strides[1]
            cells = np.asarray(_mixed(cells.T if by_column else cells, _odd(cells.shape[1]), by_column))
        for column in np.atleast_2d(cells.T):
            total = _stirred(total + column)
    return int(total[:count].sum())


@partial(jit, static_argnums=2)
def _mixed(cells: Array, odd: Array, by_column: bool) -> Array:
    def folded(bits: Array) -> Array:  # or two changes of sign would cancel
        return bits ^ (bits >> 32)

    if by_column:  # XLA would sum down the columns a cell at a time
        return jax.lax.fori_loop(
            0, len(cells), lambda j, total: total + folded(cells[j]) * odd[j], np.zeros(cells.shape[1], np.uint64)
        )
    return (folded(cells) * odd).sum(1)


def _bits(array: Any) -> np.ndarray:
    return np.asarray(array, np.float64).view(np.uint64)


def _odd(count: int) -> np.ndarray:
    return _stirred(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def _stirred(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(32))) * _MIXER
    return (bits ^ (bits >> np.uint64(29))) * _MIXER
