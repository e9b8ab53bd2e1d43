"""Rows in several pieces: side by side on devices, or one after another as they are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import jax
import numpy as np

from jaxgd._core.parallel import in_parallel
from jaxgd._design.blocks import Kernel, Rows, Sums, add_up
from jaxgd._design.scaling import Scaling

T = TypeVar("T")


@dataclass(frozen=True)
class Sharded:
    """Each device sums its own rows, and the host adds their few totals."""

    parts: list[tuple[Any, Rows]]
    small = False

    @property
    def blocks(self) -> int:
        return min(rows.blocks for _, rows in self.parts)

    def _on_each(self, work: Callable[[Rows], T]) -> list[T]:
        def on_one(part: tuple[Any, Rows]) -> T:
            with jax.default_device(part[0]):
                return work(part[1])

        return in_parallel(on_one, self.parts)

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        return add_up(self._on_each(lambda rows: rows.sum_blocks(kernel, scaling, stride)))

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        return np.concatenate(self._on_each(lambda rows: rows.map_rows(kernel, scaling)), axis=-1)


@dataclass(frozen=True)
class Streamed:
    """Only a few pieces are held at once."""

    pieces: Callable[[int, Callable[[Rows], Any]], Iterator[Any]]  # given a stride, the work's result for each
    blocks: int = 1
    small = False

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        return reduce(
            lambda *pair: add_up(list(pair)), self.pieces(stride, lambda rows: rows.sum_blocks(kernel, scaling))
        )

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        return np.concatenate(list(self.pieces(1, lambda rows: rows.map_rows(kernel, scaling))), axis=-1)
