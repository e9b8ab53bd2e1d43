"""Rows in several pieces: side by side on devices, or one after another as they are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np

from jaxgd._core.backend import PyTree
from jaxgd._core.parallel import in_parallel
from jaxgd._design.blocks import Kernel, Rows, Sums, add_as_they_come, add_up
from jaxgd._design.scaling import Scaling


@dataclass(frozen=True)
class Sharded:
    """`Rows` on several devices. Each device sums its own, and the host adds their few totals."""

    parts: list[tuple[jax.Device, Rows]]
    small = False

    @property
    def blocks(self) -> int:
        return min(rows.blocks for _, rows in self.parts)

    def _on_each[T](self, work: Callable[[Rows], T]) -> list[T]:
        def on_one(part: tuple[jax.Device, Rows]) -> T:
            device, rows = part
            with jax.default_device(device):
                return work(rows)

        return in_parallel(on_one, self.parts)

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        return add_up(self._on_each(lambda rows: rows.sum_blocks(kernel, scaling, stride)))

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        return np.concatenate(self._on_each(lambda rows: rows.map_rows(kernel, scaling)), axis=-1)


@dataclass(frozen=True)
class Streamed:
    """`Rows` that are read anew on each pass, with only a few pieces in memory at once."""

    # `pieces(stride, work)` yields `work(rows)` for one piece in every `stride`.
    pieces: Callable[[int, Callable[[Rows], PyTree]], Iterator[PyTree]]
    blocks: int = 1
    small = False

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        return add_as_they_come(self.pieces(stride, lambda rows: rows.sum_blocks(kernel, scaling)))

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        return np.concatenate(list(self.pieces(1, lambda rows: rows.map_rows(kernel, scaling))), axis=-1)
