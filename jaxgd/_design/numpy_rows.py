"""Rows whose products NumPy and SciPy take, so that only the loss is compiled: small, sparse or coded data."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import jax
import numpy as np

from jaxgd._core.arrays import padded_size
from jaxgd._core.parallel import cores, in_parallel
from jaxgd._design.blocks import Block, ColumnsReplaced, Data, Dense, Design, Kernel, Padded, Sums, add_up
from jaxgd._design.matrix import as_design_matrix, dense_columns
from jaxgd._design.scaling import Scaled, Scaling
from jaxgd._design.storage import is_sparse, padded
from jaxgd._design.xla_rows import is_small

BLOCK_ROWS = 32_768  # enough to dwarf Python's share of a block
BLOCK_CELLS = 1 << 19
KEPT_CELLS = 1 << 21  # a dense X up to this size is copied into the frame once; a larger one, on each pass
FEWEST_ROWS = 256


class NumpyRows:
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
        self._size = padded_size(self._share, FEWEST_ROWS, per_doubling=4) if size is None else size
        self._share = min(self._share, self._size)
        self._pieces: list[Callable[[Scaling], Block]] | None = None
        self._framed: tuple[Scaling, list[Block]] | None = None
        self._samples: dict[int, NumpyRows] = {}

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        if stride > 1:
            if stride not in self._samples:
                sample = self._data.take(slice(stride // 2, None, stride))
                self._samples[stride] = NumpyRows(sample, self._size if sample.X.shape[0] > self._size / 2 else None)
            return self._samples[stride].sum_blocks(kernel, scaling)

        def lane_total(blocks: Iterable[Block]) -> Sums:
            return reduce(lambda *pair: add_up(list(pair)), (kernel(block).reduced() for block in blocks))

        return add_up(self._in_lanes(lane_total, scaling))

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        workers = self._in_lanes(
            lambda blocks: [np.asarray(kernel(each))[..., : self._share] for each in blocks], scaling
        )
        return np.concatenate([part for worker in workers for part in worker], axis=-1)[..., : self._count]

    def _in_lanes(self, work: Callable[[Iterable[Block]], Any], scaling: Scaling) -> list:
        """`work` on each core's run of blocks."""
        firsts = range(0, self._count, self._share)
        workers = min(len(firsts), cores())
        runs = [
            slice(worker * len(firsts) // workers, (worker + 1) * len(firsts) // workers) for worker in range(workers)
        ]
        with np.errstate(all="ignore"):
            if not self._keeps:
                return in_parallel(lambda run: work(self._prepare(first)(scaling) for first in firsts[run]), runs)
            if self._pieces is None:
                self._pieces = in_parallel(self._prepare, firsts)
            if self._framed is None or self._framed[0] is not scaling:
                self._framed = scaling, in_parallel(lambda piece: piece(scaling), self._pieces)
            return in_parallel(work, [self._framed[1][run] for run in runs])

    def _prepare(self, first: int) -> Callable[[Scaling], Block]:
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

            def dense_block(scaling: Scaling) -> Block:
                if in_place and scaling.is_mild:
                    raw = Padded(Dense(cells, 0), len(cells), size)
                    return Block(Scaled(raw, scaling.centre, scaling.inv_scale), y, weights, offset)
                return Block(_scaled_dense(cells, size, scaling, live), y, weights, offset)

            return dense_block
        thin, dense = as_design_matrix(X).block(rows, size, places, live)

        def framed(scaling: Scaling) -> Block:
            centre = scaling.centre.copy()
            centre[places] = 0
            design: Design = Scaled(thin, centre, scaling.inv_scale)
            if len(places):
                design = ColumnsReplaced(
                    design, places, Scaling(scaling.centre[places], scaling.inv_scale[places]).apply(dense, 1, live)
                )
            if scaling.basis is not None:
                mixed = design.matvec(scaling.basis.mix) + scaling.basis.shift[:, None]
                design = ColumnsReplaced(design, scaling.basis.columns, Dense(mixed, 1))
            return Block(design, y, weights, offset)

        return framed


def _scaled_dense(X: np.ndarray, size: int, scaling: Scaling, live: np.ndarray | None) -> Dense:
    # NumPy's loops are quick only along a long, contiguous axis.
    by_column = X.shape[1] < 32 or X.strides[0] < X.strides[1]
    values = np.empty((size, X.shape[1]), order="F" if by_column else "C")
    values[len(X) :] = 0
    if scaling.basis is None:
        filled = values[: len(X)]
        if by_column:
            filled[:] = X
        np.subtract(filled if by_column else X, scaling.centre, out=filled)
        filled *= scaling.inv_scale
    else:
        values[: len(X)] = scaling.apply(X.astype(np.float64), 0).values
    if live is not None:
        values[~live] = 0
    return Dense(values, 0)
