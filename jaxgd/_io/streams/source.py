"""Passes over the batches. The first takes a sample and a checksum, and each later one must match it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgd._core.arrays import padded_size
from jaxgd._core.errors import InputError
from jaxgd._core.parallel import on_accelerator, one_blas_thread, prefetch
from jaxgd._core.progress import ProgressBar
from jaxgd._design.blocks import Data, Rows
from jaxgd._design.checksum import Checksum
from jaxgd._design.numpy_rows import BLOCK_ROWS, NumpyRows
from jaxgd._design.pieces import Streamed
from jaxgd._design.placement import PIECE_BYTES, arrange, spread
from jaxgd._design.storage import is_sparse
from jaxgd._io.streams.batches import Batches
from jaxgd._io.streams.chunks import checksum, chunked, row_bytes
from jaxgd._io.streams.processes import Processes
from jaxgd._io.streams.reservoir import Reservoir

CHUNK_BYTES = 1 << 24


class Source:
    def __init__(self, batches: Batches, processes: Processes, progress: bool | None) -> None:
        self._batches, self._processes, self._progress = batches, processes, progress
        self._size = self._passes = 0
        self.seen: tuple[int, int] | None = None  # this process's count of rows, and their checksum

    def first_pass(self) -> Data | None:
        """A sample of the rows of every process."""
        reservoir = Reservoir(self._processes)
        for _ in self._pass(lambda chunk, count: reservoir.add(chunk.take(slice(count)))):
            pass
        classes, sample = self._batches.classes, reservoir.sample()
        classes.settle(self._processes)
        if sample is None or classes.target.classes is not None:
            return sample and classes.coded(sample)
        # A user's loss may index with y or negate it, so it is traced with y's own type.
        seen = self._processes.gather("types", [each.str for each in self._batches.y_types])
        types = iter([np.result_type(*each) for each in zip(*filter(None, seen), strict=True)])
        return sample._replace(y=jax.tree.map(lambda array: array.astype(next(types), copy=False), sample.y))

    def confirm(self) -> None:
        for _ in self._pass(lambda chunk, count: None):
            pass

    def streamed(self) -> Rows:
        def lay_out(chunk: Data) -> Rows:
            return NumpyRows(chunk, min(self._size, BLOCK_ROWS)) if is_sparse(chunk.X) else arrange(chunk)

        def pieces(stride: int, work: Callable[[Rows], Any]) -> Iterator:
            return self._pass(lambda chunk, count: work(self._laid_out(chunk, lay_out)))

        return Streamed(pieces)

    def resident(self) -> tuple[Rows, Checksum]:
        """For a source of one batch, which is in memory anyway."""
        (batch,) = self._batches.checked(first_pass=False)
        return self._laid_out(batch, arrange), Checksum.of(batch)

    def _laid_out(self, data: Data, lay_out: Callable[[Data], Rows]) -> Rows:
        data, devices = self._batches.classes.coded(data), self._processes.devices
        return lay_out(data) if devices is None else spread(data, devices, lay_out)

    def _pass(self, work: Callable[[Data, int], Any]) -> Iterator:
        def with_checksum(item: tuple[Data, int]) -> tuple[Any, int, int]:
            chunk, count = item
            return work(chunk, count), count, checksum(chunk, count)

        self._passes += 1
        rows = total = 0
        with (
            ProgressBar(self._progress, self.seen and self.seen[0], f"rows, pass {self._passes}") as bar,
            one_blas_thread(),
        ):
            for found, count, summed in prefetch(with_checksum, self._chunks(self._batches.checked(self.seen is None))):
                rows, total = rows + count, (total + summed) % 2**64
                bar.update(rows)
                yield found
        self.seen = self.seen or (rows, total)
        if (rows, total) != self.seen:
            change = f"{rows:,} rows, not {self.seen[0]:,}" if rows != self.seen[0] else "other values"
            raise InputError(
                f"pass {self._passes} over the batches gave {change}. Each call of batches() must give the same rows, "
                "in any order: start a new iterator, seed any randomness, and leave the files as they are"
            )

    def _chunks(self, batches: Iterator[Data]) -> Iterable[tuple[Data, int]]:
        if (first := next(batches, None)) is None:
            return ()
        room = PIECE_BYTES if on_accelerator(None) else CHUNK_BYTES
        self._size = self._size or padded_size(room / row_bytes(first) / 1.5, 256)
        return chunked(itertools.chain([first], batches), self._size)
