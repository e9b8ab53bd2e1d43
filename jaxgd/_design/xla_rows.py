"""Rows that compiled code reads on the host: a large dense X in place, or small data inside a solver's loop."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import xla_cpu
from jaxgd._core.arrays import ceil_div, floor_power_of_two, padded_size, pytree, static
from jaxgd._core.backend import Array, PyTree, to_host
from jaxgd._core.jit import jit
from jaxgd._core.parallel import cores, in_parallel, worker_share
from jaxgd._core.xla_cpu import TIGHT_ROWS, no_inline, on_this_thread
from jaxgd._design import storage
from jaxgd._design.blocks import Block, Data, Design, Kernel, Sums, add_up
from jaxgd._design.scaling import Scaling
from jaxgd._design.storage import Integer

FEWEST_ROWS = 256  # in a block, so that all tiny data share one compiled program
SMALL_CELLS = 150_000  # up to here X is copied into one block
BLOCK_CELLS = 32_768  # a block stays in a core's cache between its products
BLOCKS_PER_WORKER = 12  # it takes as long to read these as to wake a thread
_SMALL_ROWS = 64  # so few are one block, however wide they are
# The loss costs time and memory however narrow a row is. So a row counts as at least this many cells:
_LEAST_CELLS_IF_SMALL = 4  # against SMALL_CELLS
_LEAST_CELLS_IN_BLOCK = 16  # against the cells of a block
# The fewest rows in a piece of a block. Columns are read in strips, which must not be short.
_SHORTEST_PIECE = 8
_SHORTEST_PIECE_BY_COLUMN = 128


class Window(NamedTuple):
    """All of a block but its X."""

    start: Array  # its first row
    y: PyTree
    weights: Array
    offset: Array | None
    mask: Array | None  # of the rows whose X may be read, if some may hold NaN

    @classmethod
    def of(
        cls, data: Data, index: Integer, size: int, n_samples: Integer, n_readable: Integer, dtype: np.dtype
    ) -> "Window":
        """Read block `index` of stored data. The last starts early, overlapping its neighbour, to stay in bounds."""
        start = jnp.minimum(index * size, n_readable - size)
        row = start + jnp.arange(size)

        def read(stored: storage.Stored) -> Array:
            values = stored.read(start, size).astype(dtype)
            return values if stored.by_column else values.T

        y, weights, offset = jax.tree.map(read, data[1:], is_leaf=storage.is_stored)
        counted = (row >= index * size) & (row < n_samples)
        mask = None if weights is None else weights > 0
        weights = jnp.where(counted, jnp.ones((), dtype) if weights is None else weights, 0)
        return cls(start, y, weights, offset, mask)

    def block(self, design: Design) -> Block:
        return Block(design, self.y, self.weights, self.offset)


@pytree
class Segment:
    """Rows that one compiled program can read. Block i holds the rows from i * size, counted in the whole data."""

    data: Data  # of `storage.Stored`
    n_samples: Integer  # in the whole data, padding aside
    n_readable: Integer  # and with padding
    size: int = static()  # rows in a block
    pieces: int = static(default=1)  # a wide block is read in this many, to fit the cache
    narrow: bool = static(default=False)  # a light kernel is quicker still on TIGHT_ROWS at a time

    def block(self, index: Integer, scaling: Scaling) -> Block:
        """Return one block, scaled. Padding, and rows that belong to the block before, have no weight."""
        window = Window.of(self.data, index, self.size, self.n_samples, self.n_readable, scaling.inv_scale.dtype)
        X = self.data.X
        return window.block(scaling.apply(X.read(window.start, self.size), 1 if X.by_column else 0, window.mask))

    def total(self, kernel: Kernel, scaling: Scaling, first: Integer, n_blocks: Integer, stride: Integer) -> Sums:
        """Return the kernel summed over `n_blocks` blocks, `stride` apart, by a compiled loop over their pieces.

        `by_row` is left with the rows of one piece.
        """
        pieces = self._pieces_for(kernel)
        finer = replace(self, size=self.size // pieces)
        call: Callable = no_inline if finer.size == TIGHT_ROWS else operator.call

        def read(step: Array) -> Block:
            block = first + lax.div(step, pieces) * stride
            return finer.block(block * pieces + lax.rem(step, pieces), scaling)

        @jax.jit  # traced once, for its shapes and for the loop
        def term(step: Array) -> Sums:
            return call(kernel, call(read, step))

        def add(step: Array, sums: Sums) -> Sums:
            return call(partial(jax.tree.map, jnp.add), sums, term(step))

        zero = jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), term.eval_shape(first))
        return lax.fori_loop(0, n_blocks * pieces, add, zero)

    def _pieces_for(self, kernel: Kernel) -> int:
        """Return the number of pieces in which this kernel should read a block."""
        if self.narrow and getattr(kernel, "is_light", False):
            return self.size // TIGHT_ROWS
        if getattr(kernel, "forms_gram", False):  # bound by arithmetic, not memory, so it gains from whole blocks
            return 1
        return self.pieces


@pytree
class XlaRows:
    """`Rows` as one or two segments of blocks."""

    segments: tuple[Segment, ...]
    edges: tuple[int, ...]  # segment i holds the blocks from edges[i] up to edges[i + 1]
    single_block: bool = static(default=False)
    workers: int = static(default=1)
    small = False

    @property
    def blocks(self) -> int:
        return self.edges[-1]

    def _spans(self) -> Iterator[tuple[Segment, int, int]]:
        """Yield each segment with its first block, and the one after its last."""
        return zip(self.segments, self.edges, self.edges[1:], strict=False)

    def total(self, kernel: Kernel, scaling: Scaling) -> Sums:
        """Return the kernel summed over every row. Compiled code can call this."""
        if self.single_block:
            return kernel(self.segments[0].block(0, scaling)).reduced()
        parts = [segment.total(kernel, scaling, first, stop - first, 1) for segment, first, stop in self._spans()]
        return add_up(parts).reduced()

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        def of_block(place: tuple[Segment, int]) -> np.ndarray:
            segment, index = place
            overlap = max(0, (index + 1) * segment.size - int(segment.n_readable))
            return np.asarray(_of_block(segment, np.int64(index), kernel, scaling))[..., overlap:]

        places = [(segment, index) for segment, first, stop in self._spans() for index in range(first, stop)]
        n_samples = int(self.segments[0].n_samples)
        return np.concatenate(in_parallel(of_block, places), axis=-1)[..., :n_samples]

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        chosen = range(stride // 2, self.blocks, stride)
        n_workers = min(self.workers, len(chosen), 1 + len(chosen) // BLOCKS_PER_WORKER)

        def run(worker: int) -> list[Sums]:
            share = chosen[worker_share(len(chosen), worker, n_workers)]
            parts = []
            for segment, first, stop in self._spans():
                if blocks := _within(share, first, stop):
                    parts.append(_total(segment, kernel, scaling, np.array([blocks.start, len(blocks), stride])))
            return to_host(parts)

        parts = [part for of_worker in in_parallel(run, range(n_workers)) for part in of_worker]
        with np.errstate(invalid="ignore", over="ignore"):
            return add_up(parts).reduced()  # here, since XLA would compile two more operations for each sum


def _within(blocks: range, first: int, stop: int) -> range:
    """Return those of `blocks` that lie from `first` up to `stop`."""
    n_before_first = len(range(blocks.start, first, blocks.step))
    n_before_stop = len(range(blocks.start, stop, blocks.step))
    return blocks[n_before_first:n_before_stop]


@jit
def _total(segment: Segment, kernel: Kernel, scaling: Scaling, span: Array) -> Sums:
    """Return `segment.total`. Its three integers come as one array, `span`, since each argument costs time too."""
    first, n_blocks, stride = on_this_thread(span, never=span[0] < 0)
    return segment.total(kernel, scaling, first, n_blocks, stride)


@jit
def _of_block(segment: Segment, index: Integer, kernel: Kernel, scaling: Scaling) -> Array:
    return kernel(segment.block(index, scaling))


def is_small(shape: tuple[int, ...]) -> bool:
    """Say whether an X of this shape is best copied into a single dense block."""
    n_samples = shape[0]
    cells_per_row = max(shape[1], _LEAST_CELLS_IF_SMALL)
    return n_samples * cells_per_row <= SMALL_CELLS or n_samples <= _SMALL_ROWS


def padded_rows(n_rows: int) -> int:
    """Return the size of the block that holds this many rows."""
    return padded_size(n_rows, FEWEST_ROWS, storage.SIZES_PER_DOUBLING)


def compiled_rows(data: Data, one_block: bool = False) -> XlaRows:
    """Return dense or small data laid out for compiled code."""
    return _as_one_block(data) if one_block or is_small(data.X.shape) else _in_place(data)


def _as_one_block(data: Data) -> XlaRows:
    """Return a dense copy of the data, padded unless its rows are so wide that padding would be dear."""
    n_samples, n_features = data.X.shape
    if storage.is_sparse(data.X):
        data = data._replace(X=data.X.toarray())
    size = padded_rows(n_samples) if n_features <= SMALL_CELLS // FEWEST_ROWS else n_samples
    stored = jax.tree.map(lambda array: storage.Whole(storage.padded(array, size), by_column=True), data)
    return XlaRows((Segment(stored, np.int64(n_samples), np.int64(size), size),), (0, 1), single_block=True)


def _in_place(data: Data) -> XlaRows:
    """Return dense data on the host as views of its own memory.

    Two overlapping windows of a power of two rows cover any number of rows, and compile once between them.
    """
    shape = data.X.shape
    n_samples = shape[0]
    size = block_size(shape)
    n_blocks = ceil_div(n_samples, size)
    window_rows = max(size, padded_size(n_samples) // 2)
    if window_rows < n_samples:
        firsts = [0, n_samples - window_rows]
        edges = [0, window_rows // size, n_blocks]
    else:
        firsts = [0]
        edges = [0, n_blocks]
    data = jax.tree.map(storage.shareable, data)
    windows = [jax.tree.map(partial(storage.window, first=first, rows=window_rows), data) for first in firsts]
    segments = tuple(_segment(window, shape, size) for window in windows)
    return XlaRows(segments, tuple(edges), workers=cores())


def block_size(shape: tuple[int, int]) -> int:
    """Return the number of rows in a block: a power of two, or else all of them."""
    n_samples, n_features = shape
    most_rows = BLOCK_CELLS // max(n_features, _LEAST_CELLS_IN_BLOCK)
    return min(n_samples, max(FEWEST_ROWS, floor_power_of_two(most_rows)))


def _segment(stored: Data, shape: tuple[int, int], size: int) -> Segment:
    """Return stored data as a segment, with its blocks cut into pieces where that is possible and helps."""
    n_samples, n_features = shape
    segment = Segment(stored, np.int64(n_samples), np.int64(n_samples), size)
    if size == n_samples:
        return segment
    shortest = _SHORTEST_PIECE_BY_COLUMN if stored.X.by_column else _SHORTEST_PIECE
    pieces_to_fit = padded_size(size * n_features // BLOCK_CELLS)
    pieces = max(1, min(size // shortest, pieces_to_fit))
    return replace(segment, pieces=pieces, narrow=n_features <= xla_cpu.TIGHT_WIDTH)
