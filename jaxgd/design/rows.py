"""Sums over blocks of rows: inside compiled code, or shared among threads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.arrays import Array, bucket, pytree, static
from jaxgd.design import storage
from jaxgd.design.blocks import Block, Frame
from jaxgd.threads import cores, in_parallel, on_accelerator

SMALL_CELLS = 150_000  # up to here X is copied into one block, and a whole fit is one compiled call
HOST_BLOCK_CELLS = 32_768  # a block stays in a core's cache between its products
DEVICE_BLOCK_CELLS = 1 << 25


class Data(NamedTuple):
    """Per-row arrays. `y` may be a tuple of them."""

    X: Any
    y: Any
    weights: Any = None
    offset: Any = None


class Sums(NamedTuple):
    """What a block adds. `by_row` has rows along the last axis: it is cheaper to reduce them once."""

    totals: Any = ()
    by_row: Any = ()


# A pytree that is callable, such as jax.tree_util.Partial, so that equal kernels compile once.
Kernel: TypeAlias = Callable[[Block], Sums]


@pytree
class Segment:
    """Rows that one compiled program can read."""

    data: Data
    rows: Array  # how many the whole data has, padding aside
    readable: Array  # and with padding
    size: int = static()
    pieces: int = static(default=1)  # a wide block is read in this many, to fit the cache

    def block(self, index: Array, frame: Frame) -> Block:
        # The last block starts early, overlapping its neighbour, to stay in bounds.
        start = jnp.minimum(index * self.size, self.readable - self.size)
        row = start + jnp.arange(self.size)
        dtype = frame.unit.dtype

        def read(stored: storage.Stored) -> Array:
            values = stored.read(start, self.size).astype(dtype)
            return values if stored.by_column else values.T

        X, *others = self.data
        y, weights, offset = jax.tree.map(read, others, is_leaf=lambda part: hasattr(part, "read"))
        counted = (row >= index * self.size) & (row < self.rows)
        live = None if weights is None else weights > 0
        weights = jnp.where(counted, jnp.ones((), dtype) if weights is None else weights, 0)
        return Block(frame.apply(X.read(start, self.size), int(X.by_column), live), y, weights, offset)

    @partial(jax.jit, inline=True)
    def total(self, kernel: Kernel, frame: Frame, first: Array, count: Array, stride: Array) -> Sums:
        """The kernel summed over `count` blocks, `stride` apart."""
        # A Gram matrix is bound by arithmetic, not memory, and gains from whole blocks.
        pieces = 1 if getattr(kernel, "forms_gram", False) else self.pieces
        finer = replace(self, size=self.size // pieces)

        @jax.jit  # traced once, for its shapes and for the loop
        def term(index: Array) -> Sums:
            return kernel(finer.block(index, frame))

        def add(step: Array, sums: Sums) -> Sums:
            index = (first + lax.div(step, pieces) * stride) * pieces + lax.rem(step, pieces)
            return jax.tree.map(jnp.add, sums, term(index))

        zero = jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), term.eval_shape(first))
        return reduce_rows(lax.fori_loop(0, count * pieces, add, zero))


def reduce_rows(sums: Sums) -> Sums:
    return Sums(sums.totals, jax.tree.map(lambda part: part.sum(-1), sums.by_row))


@pytree
class Rows:
    """All the rows, as segments of blocks."""

    segments: tuple[Segment, ...]
    edges: tuple[int, ...]  # segment i holds the blocks from edges[i] up to edges[i + 1]
    single_block: bool = static(default=False)
    lanes: int = static(default=1)

    @property
    def blocks(self) -> int:
        return self.edges[-1]

    def total(self, kernel: Kernel, frame: Frame) -> Sums:
        """The kernel summed over every row. Compiled code can call this."""
        if self.single_block:
            return _total_of_one(self.segments[0], kernel, frame)
        parts = [
            segment.total(kernel, frame, first, stop - first, 1)
            for segment, first, stop in zip(self.segments, self.edges, self.edges[1:], strict=False)
        ]
        return jax.tree.map(lambda *terms: sum(terms), *parts)

    def per_row(self, compute: Callable[[Segment, int], Array]) -> np.ndarray:
        """What `compute(segment, block index)` gives for each row, joined along the last axis."""
        parts = []
        for segment, first, stop in zip(self.segments, self.edges, self.edges[1:], strict=False):
            for index in range(first, stop):
                overlap = max(0, (index + 1) * segment.size - segment.readable)
                parts.append(np.asarray(compute(segment, index))[..., overlap:])
        return np.concatenate(parts, axis=-1)[..., : self.segments[0].rows]

    def sweep(self, kernel: Kernel, frame: Frame, stride: int = 1) -> Sums:
        """The kernel summed over one block in every `stride`, on all cores, as NumPy arrays."""
        if self.single_block:
            return jax.tree.map(np.asarray, self.total(kernel, frame))
        chosen = range(stride // 2, self.blocks, stride)
        lanes = min(self.lanes, len(chosen))

        def run(lane: int) -> list[Sums]:
            mine = chosen[lane * len(chosen) // lanes : (lane + 1) * len(chosen) // lanes]
            parts = []
            for segment, first, stop in zip(self.segments, self.edges, self.edges[1:], strict=False):
                before, through = (len(range(mine.start, edge, stride)) for edge in (first, stop))
                if span := mine[before:through]:
                    part = segment.total(kernel, frame, *np.array([span.start, len(span), stride]))
                    parts.append(jax.tree.map(np.asarray, part))
            return parts

        parts = [part for lane in in_parallel(run, range(lanes)) for part in lane]
        with np.errstate(invalid="ignore", over="ignore"):
            return jax.tree.map(lambda first, *rest: sum(rest, first), *parts)


@jax.jit
def _total_of_one(segment: Segment, kernel: Kernel, frame: Frame) -> Sums:
    return reduce_rows(kernel(segment.block(0, frame)))


def arrange(data: Data) -> Rows:
    """Lay the data out for the device that will read it."""
    count, width = data.X.shape
    if count * max(width, 4) <= SMALL_CELLS or count <= 64:
        if storage.is_sparse(data.X):
            data = data._replace(X=data.X.toarray())
        size = bucket(count, 256, per_doubling=4) if width <= SMALL_CELLS // 256 else count
        stored = jax.tree.map(lambda array: storage.padded(np.asarray(array), size), data)
        return Rows((Segment(stored, np.int64(count), np.int64(size), size),), (0, 1), single_block=True)

    remote = on_accelerator(data.X)
    cells = DEVICE_BLOCK_CELLS if remote else HOST_BLOCK_CELLS
    size = min(count, max(256, bucket(cells // max(width, 16) + 1) // 2))
    blocks, lanes = -(-count // size), 1 if remote else cores()

    def segment(stored: Data) -> Segment:
        shortest = 128 if stored.X.by_column else 8  # columns are read in strips, which must not be short
        pieces = 1 if size == count else max(1, min(size // shortest, bucket(size * width // cells)))
        return Segment(stored, np.int64(count), np.int64(count), size, 1 if storage.is_sparse(data.X) else pieces)

    if remote or storage.is_sparse(data.X):

        def upload(array: Any) -> storage.Stored:
            if storage.is_sparse(array):
                return storage.entries(array, size)
            return storage.Whole(jax.device_put(array if isinstance(array, jax.Array) else array.view()))

        return Rows((segment(jax.tree.map(upload, data)),), (0, blocks), lanes=lanes)

    # Two overlapping windows of a power of two rows cover any count, and compile once between them.
    data = jax.tree.map(storage.shareable, data)
    span = max(size, bucket(count) // 2 if size < count else count)
    edges = (0, span // size, blocks) if span < count else (0, blocks)
    firsts = (0, count - span)[: len(edges) - 1]
    windows = (jax.tree.map(partial(storage.window, first=first, rows=span), data) for first in firsts)
    return Rows(tuple(map(segment, windows)), edges, lanes=lanes)
