"""Batches of any length as chunks of one length, with a checksum that ignores their order."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgd.design.blocks import Data
from jaxgd.design.coded import Coded, stack
from jaxgd.design.storage import aligned_zeros, is_sparse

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
        return aligned_zeros((array.shape[1], rows), np.float64).T
    return aligned_zeros((rows, *array.shape[1:]), np.float64)


def _arrays(data: Data) -> list[np.ndarray]:
    X, others = data.X, jax.tree.leaves(data[1:])
    if isinstance(X, Coded):
        return jax.tree.leaves([X.numbers, [(factor.codes, factor.values) for factor in X.factors]]) + others
    return [X.data, X.indices, *others] if is_sparse(X) else [X, *others]


def checksum(chunk: Data) -> int:
    """The sum of a hash of each row, in exact arithmetic."""
    total, X = np.zeros(chunk.X.shape[0], np.uint64), chunk.X
    if is_sparse(X) and not isinstance(X, Coded):
        cells = _stirred(_bits(X.data) + _odd(X.shape[1])[X.indices]) * (X.data != 0)
        total += np.diff(np.append(np.uint64(0), np.cumsum(cells))[X.indptr])
        chunk = chunk._replace(X=np.zeros((len(total), 0)))
    for array in _arrays(chunk):
        cells = _bits(array).reshape(len(total), -1)
        odd, step = _odd(cells.shape[1]), max(2048, (1 << 15) // max(1, cells.shape[1]))
        for rows in (slice(first, first + step) for first in range(0, len(total), step)):
            folded = cells[rows] >> np.uint64(32)  # or two changes of sign would cancel
            folded ^= cells[rows]
            total[rows] += np.einsum("ij,j->i", folded, odd)
        total = _stirred(total)
    return int(total.sum())


def _bits(array: Any) -> np.ndarray:
    return np.asarray(array, np.float64).view(np.uint64)


def _odd(count: int) -> np.ndarray:
    return _stirred(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def _stirred(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(32))) * _MIXER
    return (bits ^ (bits >> np.uint64(29))) * _MIXER
