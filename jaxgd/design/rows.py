"""All the rows, however they are held. Every quantity that a fit needs is a sum over their blocks."""

from typing import NamedTuple, Protocol

import numpy as np

from jaxgd.design.blocks import Data, Kernel, Sums
from jaxgd.design.compiled_rows import compiled_rows, is_small
from jaxgd.design.frame import Frame
from jaxgd.design.host_rows import KEPT_CELLS, HostRows
from jaxgd.design.storage import is_sparse
from jaxgd.threads import on_accelerator

WIDE = 100  # columns. From here NumPy forms a Gram matrix faster than XLA, which does not use its symmetry


class Rows(Protocol):
    @property
    def small(self) -> bool:
        """Whether they are too few for a sample, or an old Hessian, to save time."""

    @property
    def blocks(self) -> int:
        """The largest stride that leaves some rows."""

    def sweep(self, kernel: Kernel, frame: Frame, stride: int = 1) -> Sums:
        """The kernel summed over about one row in every `stride`, on all cores, as NumPy arrays."""

    def per_row(self, kernel: Kernel, frame: Frame) -> np.ndarray:
        """What the kernel gives for each row, joined along the last axis."""


class _WideRows(NamedTuple):
    compiled: Rows
    host: Rows
    small = False

    @property
    def blocks(self) -> int:
        return self.compiled.blocks

    def sweep(self, kernel: Kernel, frame: Frame, stride: int = 1) -> Sums:
        return (self.host if getattr(kernel, "forms_gram", False) else self.compiled).sweep(kernel, frame, stride)

    def per_row(self, kernel: Kernel, frame: Frame) -> np.ndarray:
        return self.compiled.per_row(kernel, frame)


def arrange(data: Data) -> Rows:
    """The quickest way to read this data."""
    if is_small(data.X.shape) or is_sparse(data.X):
        return HostRows(data)
    if data.X.shape[1] < WIDE or on_accelerator(data.X):
        return compiled_rows(data)
    return HostRows(data) if data.X.size <= KEPT_CELLS else _WideRows(compiled_rows(data), HostRows(data))
