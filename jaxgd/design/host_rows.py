"""Rows whose products NumPy and SciPy take, so that only the loss is compiled: small, sparse or coded data."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import jax
import numpy as np

from jaxgd.arrays import bucket
from jaxgd.design.blocks import Block, Data, Dense, Design, Kernel, Overlay, Short, Sums, add_up
from jaxgd.design.compiled_rows import is_small
from jaxgd.design.frame import Frame, Framed
from jaxgd.design.storage import is_sparse, padded
from jaxgd.design.thin import as_thin, dense_columns
from jaxgd.threads import cores, in_parallel

BLOCK_ROWS = 32_768  # enough to dwarf Python's share of a block
BLOCK_CELLS = 1 << 19
KEPT_CELLS = 1 << 21  # a dense X up to this size is copied into the frame once; a larger one, on each pass
FEWEST_ROWS = 256


class HostRows:
    def __init__(self, data: Data, size: int | None = None) -> None:
        count, width = data.X.shape
        self._count = count
        self.small = is_small(data.X.shape) and width <= 1 << 16
        if self.small and is_sparse(data.X):
            data = data._replace(X=data.X.toarray())
        self._data, self.blocks, self._dense = data, count // FEWEST_ROWS, dense_columns(data.X)
        self._keeps = is_sparse(data.X) or data.X.size <= KEPT_CELLS
        most = BLOCK_ROWS if is_sparse(data.X) else min(BLOCK_ROWS, max(5 * width, BLOCK_CELLS // max(1, width)))
        pieces = 1 if self.small or count <= max(most // 4, 1024) else -(-count // (2 * most)) * 2
        self._share = -(-count // pieces)
        self._size = bucket(self._share, FEWEST_ROWS, per_doubling=4) if size is None else size
        self._share = min(self._share, self._size)
        self._pieces: list[Callable[[Frame], Block]] | None = None
        self._framed: tuple[Frame, list[Block]] | None = None
        self._samples: dict[int, HostRows] = {}

    def sweep(self, kernel: Kernel, frame: Frame, stride: int = 1) -> Sums:
        if stride > 1:
            if stride not in self._samples:
                sample = self._data.take(slice(stride // 2, None, stride))
                self._samples[stride] = HostRows(sample, self._size if sample.X.shape[0] > self._size / 2 else None)
            return self._samples[stride].sweep(kernel, frame)

        def lane_total(blocks: Iterable[Block]) -> Sums:
            return reduce(lambda *pair: add_up(list(pair)), (kernel(block).reduced() for block in blocks))

        return add_up(self._in_lanes(lane_total, frame))

    def per_row(self, kernel: Kernel, frame: Frame) -> np.ndarray:
        lanes = self._in_lanes(lambda blocks: [np.asarray(kernel(each))[..., : self._share] for each in blocks], frame)
        return np.concatenate([part for lane in lanes for part in lane], axis=-1)[..., : self._count]

    def _in_lanes(self, work: Callable[[Iterable[Block]], Any], frame: Frame) -> list:
        """`work` on each core's run of blocks."""
        firsts = range(0, self._count, self._share)
        lanes = min(len(firsts), cores())
        runs = [slice(lane * len(firsts) // lanes, (lane + 1) * len(firsts) // lanes) for lane in range(lanes)]
        with np.errstate(all="ignore"):
            if not self._keeps:
                return in_parallel(lambda run: work(self._prepare(first)(frame) for first in firsts[run]), runs)
            if self._pieces is None:
                self._pieces = in_parallel(self._prepare, firsts)
            if self._framed is None or self._framed[0] is not frame:
                self._framed = frame, in_parallel(lambda piece: piece(frame), self._pieces)
            return in_parallel(work, [self._framed[1][run] for run in runs])

    def _prepare(self, first: int) -> Callable[[Frame], Block]:
        """A block but for its frame, padded to the size that the loss is compiled for."""
        (X, *others), size, places = self._data, self._size, self._dense
        rows = slice(first, min(first + self._share, self._count))
        y, weights, offset = padded(tuple(jax.tree.map(lambda array: array[rows], others)), size)
        live = None if weights is None or weights[: rows.stop - first].all() else weights > 0
        if live is not None and offset is not None:
            offset[..., ~live] = 0
        if weights is None:
            weights = padded(np.ones(rows.stop - first), size)
        if not is_sparse(X):
            cells = np.asarray(X[rows])
            in_place = not self._keeps and live is None and cells.dtype == np.float64 and 8 in cells.strides

            def dense_block(frame: Frame) -> Block:
                if in_place and frame.is_mild:
                    raw = Short(Dense(cells, 0), len(cells), size)
                    return Block(Framed(raw, frame.centre, frame.unit), y, weights, offset)
                return Block(_framed_dense(cells, size, frame, live), y, weights, offset)

            return dense_block
        thin, dense = as_thin(X).block(rows, size, places, live)

        def framed(frame: Frame) -> Block:
            centre = frame.centre.copy()
            centre[places] = 0
            design: Design = Framed(thin, centre, frame.unit)
            if len(places):
                design = Overlay(design, places, Frame(frame.centre[places], frame.unit[places]).apply(dense, 1, live))
            if frame.basis is not None:
                mixed = design.times(frame.basis.mix) + frame.basis.shift[:, None]
                design = Overlay(design, frame.basis.columns, Dense(mixed, 1))
            return Block(design, y, weights, offset)

        return framed


def _framed_dense(X: np.ndarray, size: int, frame: Frame, live: np.ndarray | None) -> Dense:
    # NumPy's loops are quick only along a long, contiguous axis.
    by_column = X.shape[1] < 32 or X.strides[0] < X.strides[1]
    values = np.empty((size, X.shape[1]), order="F" if by_column else "C")
    values[len(X) :] = 0
    if frame.basis is None:
        filled = values[: len(X)]
        if by_column:
            filled[:] = X
        np.subtract(filled if by_column else X, frame.centre, out=filled)
        filled *= frame.unit
    else:
        values[: len(X)] = frame.apply(X.astype(np.float64), 0).values
    if live is not None:
        values[~live] = 0
    return Dense(values, 0)
