"""Rows that compiled code reads: a large dense X in place, or any data inside a solver's loop."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import xla_cpu
from jaxgd._core.arrays import padded_size, pytree, static
from jaxgd._core.backend import Array
from jaxgd._core.jit import jit
from jaxgd._core.packing import Packing
from jaxgd._core.parallel import cores, in_parallel, on_accelerator
from jaxgd._core.xla_cpu import TIGHT_ROWS, no_inline, on_this_thread
from jaxgd._design import storage
from jaxgd._design.blocks import Block, Data, Kernel, Sums, add_up
from jaxgd._design.scaling import Scaling

SMALL_CELLS = 150_000  # up to here X is copied into one block
HOST_BLOCK_CELLS = 32_768  # a block stays in a core's cache between its products
BLOCKS_PER_WORKER = 12  # it takes as long to read these as to wake a thread
DEVICE_BLOCK_CELLS = 1 << 25


@pytree
class Segment:
    """Rows that one compiled program can read."""

    data: Data
    rows: Array  # how many the whole data has, padding aside
    readable: Array  # and with padding
    size: int = static()
    pieces: int = static(default=1)  # a wide block is read in this many, to fit the cache
    narrow: bool = static(default=False)  # a light kernel is quicker still on TIGHT_ROWS at a time

    def block(self, index: Array, scaling: Scaling) -> Block:
        # The last block starts early, overlapping its neighbour, to stay in bounds.
        start = jnp.minimum(index * self.size, self.readable - self.size)
        row = start + jnp.arange(self.size)
        dtype = scaling.inv_scale.dtype

        def read(stored: storage.Stored) -> Array:
            values = stored.read(start, self.size).astype(dtype)
            return values if stored.by_column else values.T

        X, *others = self.data
        y, weights, offset = jax.tree.map(read, others, is_leaf=lambda part: hasattr(part, "read"))
        counted = (row >= index * self.size) & (row < self.rows)
        live = None if weights is None else weights > 0
        weights = jnp.where(counted, jnp.ones((), dtype) if weights is None else weights, 0)
        return Block(scaling.apply(X.read(start, self.size), int(X.by_column), live), y, weights, offset)

    def total(self, kernel: Kernel, scaling: Scaling, first: Array, count: Array, stride: Array) -> Sums:
        """The kernel summed over `count` blocks, `stride` apart."""
        # A Gram matrix is bound by arithmetic, not memory, and gains from whole blocks.
        pieces = 1 if getattr(kernel, "forms_gram", False) else self.pieces
        if self.narrow and getattr(kernel, "is_light", False):
            pieces = self.size // TIGHT_ROWS
        finer = replace(self, size=self.size // pieces)
        call = no_inline if finer.size == TIGHT_ROWS else lambda function, *args: function(*args)

        def read(step: Array) -> Block:
            return finer.block((first + lax.div(step, pieces) * stride) * pieces + lax.rem(step, pieces), scaling)

        @jax.jit  # traced once, for its shapes and for the loop
        def term(step: Array) -> Sums:
            return call(kernel, call(read, step))

        def add(step: Array, sums: Sums) -> Sums:
            return call(partial(jax.tree.map, jnp.add), sums, term(step))

        zero = jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), term.eval_shape(first))
        return lax.fori_loop(0, count * pieces, add, zero).reduced()


@pytree
class XlaRows:
    """All the rows, as segments of blocks."""

    segments: tuple[Segment, ...]
    edges: tuple[int, ...]  # segment i holds the blocks from edges[i] up to edges[i + 1]
    single_block: bool = static(default=False)
    workers: int = static(default=1)
    small = False

    @property
    def blocks(self) -> int:
        return self.edges[-1]

    def total(self, kernel: Kernel, scaling: Scaling) -> Sums:
        """The kernel summed over every row. Compiled code can call this."""
        if self.single_block:
            return kernel(self.segments[0].block(0, scaling)).reduced()
        parts = [
            segment.total(kernel, scaling, first, stop - first, 1)
            for segment, first, stop in zip(self.segments, self.edges, self.edges[1:], strict=False)
        ]
        return add_up(parts)

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        def of_block(place: tuple[Segment, int]) -> np.ndarray:
            segment, index = place
            overlap = max(0, (index + 1) * segment.size - segment.readable)
            return np.asarray(_of_block(segment, np.int64(index), kernel, scaling))[..., overlap:]

        spans = zip(self.segments, self.edges, self.edges[1:], strict=False)
        places = [(segment, index) for segment, first, stop in spans for index in range(first, stop)]
        return np.concatenate(in_parallel(of_block, places), axis=-1)[..., : self.segments[0].rows]

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        chosen = range(stride // 2, self.blocks, stride)
        workers = min(self.workers, len(chosen), 1 + len(chosen) // BLOCKS_PER_WORKER)

        def run(worker: int) -> list[_Packed]:
            mine = chosen[worker * len(chosen) // workers : (worker + 1) * len(chosen) // workers]
            parts = []
            for segment, first, stop in zip(self.segments, self.edges, self.edges[1:], strict=False):
                before, through = (len(range(mine.start, edge, stride)) for edge in (first, stop))
                if span := mine[before:through]:
                    parts.append(_total(segment, kernel, scaling, np.array([span.start, len(span), stride])))
            return parts

        parts = [part for worker in in_parallel(run, range(workers)) for part in worker]
        with np.errstate(invalid="ignore", over="ignore"):
            return parts[0].packing.unpack(sum(np.asarray(part.flat) for part in parts))


@pytree
class _Packed:
    """Sums as one array, since each array that leaves compiled code costs microseconds."""

    flat: Array
    packing: Packing = static()


@jit
def _total(segment: Segment, kernel: Kernel, scaling: Scaling, span: Array) -> _Packed:
    first, count, stride = on_this_thread(span, never=span[0] < 0)
    sums = segment.total(kernel, scaling, first, count, stride)
    return _Packed(Packing.of(sums).pack(sums), Packing.of(sums))


@jit
def _of_block(segment: Segment, index: Array, kernel: Kernel, scaling: Scaling) -> Any:
    return kernel(segment.block(index, scaling))


def is_small(shape: tuple[int, int]) -> bool:
    return shape[0] * max(shape[1], 4) <= SMALL_CELLS or shape[0] <= 64


def compiled_rows(data: Data, one_block: bool = False) -> XlaRows:
    """Lay the data out for the device that will read it."""
    count, width = data.X.shape
    if one_block or is_small(data.X.shape):
        if storage.is_sparse(data.X):
            data = data._replace(X=data.X.toarray())
        size = padded_size(count, 256, per_doubling=4) if width <= SMALL_CELLS // 256 else count
        stored = jax.tree.map(lambda array: storage.Whole(storage.padded(array, size), by_column=True), data)
        return XlaRows((Segment(stored, np.int64(count), np.int64(size), size),), (0, 1), single_block=True)

    remote = on_accelerator(data.X)
    cells = DEVICE_BLOCK_CELLS if remote else HOST_BLOCK_CELLS
    size = min(count, max(256, padded_size(cells // max(width, 16) + 1) // 2))
    blocks, workers = -(-count // size), 1 if remote else cores()

    def segment(stored: Data) -> Segment:
        shortest = 128 if stored.X.by_column else 8  # columns are read in strips, which must not be short
        segment = Segment(stored, np.int64(count), np.int64(count), size)
        if size == count or storage.is_sparse(data.X):
            return segment
        pieces = max(1, min(size // shortest, padded_size(size * width // cells)))
        return replace(segment, pieces=pieces, narrow=width <= xla_cpu.TIGHT_WIDTH and not remote)

    if remote or storage.is_sparse(data.X):

        def upload(array: Any) -> storage.Stored:
            if storage.is_sparse(array):
                return storage.entries(array.tocsr(), size)
            return storage.Whole(jax.device_put(array if isinstance(array, jax.Array) else array.view()))

        return XlaRows((segment(jax.tree.map(upload, data)),), (0, blocks), workers=workers)

    # Two overlapping windows of a power of two rows cover any count, and compile once between them.
    data = jax.tree.map(storage.shareable, data)
    span = max(size, padded_size(count) // 2 if size < count else count)
    edges = (0, span // size, blocks) if span < count else (0, blocks)
    firsts = (0, count - span)[: len(edges) - 1]
    windows = (jax.tree.map(partial(storage.window, first=first, rows=span), data) for first in firsts)
    return XlaRows(tuple(map(segment, windows)), edges, workers=workers)
