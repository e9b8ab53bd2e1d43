"""Passes over the batches. The first takes a sample and a checksum, and each later one must match it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import jax
import numpy as np

from jaxgd._core.arrays import padded_size
from jaxgd._core.errors import InputError
from jaxgd._core.parallel import one_blas_thread, prefetch
from jaxgd._core.progress import ProgressBar
from jaxgd._design.blocks import Data, Rows
from jaxgd._design.checksum import Checksum
from jaxgd._design.numpy_rows import BLOCK_ROWS, NumpyRows
from jaxgd._design.pieces import Streamed
from jaxgd._design.placement import arrange, device_copy, spread
from jaxgd._design.storage import is_sparse
from jaxgd._io.streams.batches import Batches
from jaxgd._io.streams.chunks import checksum, chunked, row_bytes
from jaxgd._io.streams.processes import Processes
from jaxgd._io.streams.reservoir import Reservoir

CHUNK_BYTES = 1 << 24  # the size to aim for
_FEWEST_CHUNK_ROWS = 256
_ROUNDING_ALLOWANCE = 1.5  # `padded_size` rounds up by a factor of 1 to 2; this centres a chunk on its target
_CHECKSUM_MODULUS = 2**64


class Source:
    """This process's batches, as rows that can be read any number of times."""

    def __init__(self, batches: Batches, processes: Processes, progress: bool | None) -> None:
        self._batches = batches
        self._processes = processes
        self._progress = progress
        self._chunk_rows = 0  # set by the first batch
        self._passes = 0
        self.seen: tuple[int, int] | None = None  # this process's count of rows, and their checksum

    def first_pass(self) -> Data | None:
        """Return a sample of the rows of every process; None if there are no rows."""
        reservoir = Reservoir(self._processes)
        for _ in self._pass(lambda chunk, count: reservoir.add(chunk, count)):
            pass
        sample = reservoir.sample()
        classes = self._batches.classes
        classes.settle(self._processes)
        if sample is None:
            return None
        if classes.target.classes is not None:
            return classes.coded(sample)
        return self._with_given_types(sample)

    def _with_given_types(self, sample: Data) -> Data:
        """Return the sample with y in its own type again, since a user's loss may index with y or negate it."""
        by_process = self._processes.gather("types", [dtype.str for dtype in self._batches.y_types])
        types = iter([np.result_type(*each) for each in zip(*filter(None, by_process), strict=True)])
        return sample._replace(y=jax.tree.map(lambda array: array.astype(next(types), copy=False), sample.y))

    def confirm(self) -> None:
        """Make a pass only to check that the batches give the same rows again."""
        for _ in self._pass(lambda chunk, count: None):
            pass

    def streamed(self) -> Rows:
        """Return rows that read the batches anew for each sum."""

        def lay_out(chunk: Data) -> Rows:
            return NumpyRows(chunk, min(self._chunk_rows, BLOCK_ROWS)) if is_sparse(chunk.X) else arrange(chunk)

        def pieces[T](stride: int, work: Callable[[Rows], T]) -> Iterator[T]:
            return self._pass(lambda chunk, count: work(self._laid_out(chunk, lay_out)))

        return Streamed(pieces)

    def in_memory(self, accelerator: jax.Device | None) -> tuple[Rows, Checksum]:
        """Return the rows of a source of one batch, which is in memory anyway, and their checksum."""
        (batch,) = self._batches.checked(first_pass=False)
        copy = device_copy(batch.X, accelerator) if self._processes.devices is None else None
        return self._laid_out(batch, partial(arrange, copy=copy)), Checksum.of(batch)

    def _laid_out(self, data: Data, lay_out: Callable[[Data], Rows]) -> Rows:
        data = self._batches.classes.coded(data)
        devices = self._processes.devices
        return lay_out(data) if devices is None else spread(data, devices, lay_out)

    def _pass[T](self, work: Callable[[Data, int], T]) -> Iterator[T]:
        """Yield the result of `work` on each chunk and its number of rows."""

        def with_checksum(item: tuple[Data, int]) -> tuple[T, int, int]:
            chunk, count = item
            return work(chunk, count), count, checksum(chunk, count)

        self._passes += 1
        rows = 0
        total_checksum = 0
        expected_rows = None if self.seen is None else self.seen[0]
        with ProgressBar(self._progress, expected_rows, f"rows, pass {self._passes}") as bar, one_blas_thread():
            chunks = self._chunks(self._batches.checked(first_pass=self.seen is None))
            for result, count, chunk_checksum in prefetch(with_checksum, chunks):
                rows += count
                total_checksum = (total_checksum + chunk_checksum) % _CHECKSUM_MODULUS
                bar.update(rows)
                yield result
        if self.seen is None:
            self.seen = (rows, total_checksum)
        elif (rows, total_checksum) != self.seen:
            change = f"{rows:,} rows, not {expected_rows:,}" if rows != expected_rows else "other values"
            raise InputError(
                f"pass {self._passes} over the batches gave {change}. Each call of batches() must give the same rows, "
                "in any order: start a new iterator, seed any randomness, and leave the files as they are"
            )

    def _chunks(self, batches: Iterator[Data]) -> Iterable[tuple[Data, int]]:
        first = next(batches, None)
        if first is None:
            return ()
        if not self._chunk_rows:
            self._chunk_rows = padded_size(CHUNK_BYTES / row_bytes(first) / _ROUNDING_ALLOWANCE, _FEWEST_CHUNK_ROWS)
        return chunked(itertools.chain([first], batches), self._chunk_rows)
