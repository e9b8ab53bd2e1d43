"""Noticing that a user has changed, in place, the arrays that a model refers to."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxgd._design.blocks import Data
from jaxgd._design.categorical import CategoricalMatrix

# Every fit pays for a checksum, and reading all of a large X would add a third to its time.
_SUMMED_CELLS = 1 << 20  # up to here every cell counts
_SAMPLED_CELLS = 1 << 14  # about this many go into the CRC
_FEWEST_ROWS = 16  # in the CRC, however wide the array is


class Checksum(NamedTuple):
    """A record of the data's contents: each cell of a small array, and evenly spaced rows of a large one."""

    data: Data
    values: dict[str, list[int]]  # by field of `data`, one for each of its arrays

    @classmethod
    def of(cls, data: Data) -> "Checksum":
        return cls(data, {name: list(map(_of_array, _arrays(part))) for name, part in data._asdict().items()})

    def changed(self) -> list[str]:
        """Name the fields of the data that are no longer as they were."""
        now = Checksum.of(self.data).values
        return [name for name, values in self.values.items() if now[name] != values]


def _arrays(part: object) -> Iterator[np.ndarray]:
    """Yield the arrays that can be written to, which JAX's cannot."""
    if isinstance(part, CategoricalMatrix):
        part = part.numbers, part.factors
    elif getattr(part, "format", None) == "csr":
        part = [getattr(part, name) for name in ("data", "indices", "indptr")]
    return (leaf for leaf in jax.tree.leaves(part) if isinstance(leaf, np.ndarray) and leaf.size)


def _of_array(array: np.ndarray) -> int:
    """Combine a CRC of some rows, which sees their order, with an exact sum of the bits of all the cells."""
    if array.dtype.kind == "c":
        return _of_array(array.real) + _of_array(array.imag)
    n_sampled = max(_FEWEST_ROWS, _SAMPLED_CELLS * len(array) // array.size)
    stride = max(1, len(array) // n_sampled)
    sample = np.ascontiguousarray(array[::stride])
    total = array.view(f"u{array.itemsize}").sum(dtype=np.uint64) if array.size <= _SUMMED_CELLS else 0
    return zlib.crc32(sample.view(np.uint8).data) + int(total)
