"""Choosing how to read the rows: by NumPy or by compiled code, and on which devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import jax
import numpy as np

from jaxgd._core import devices
from jaxgd._core.arrays import floor_power_of_two
from jaxgd._core.backend import to_host
from jaxgd._design.blocks import Data, Kernel, Rows, Sums
from jaxgd._design.categorical import CategoricalMatrix
from jaxgd._design.device_rows import DeviceCopy, DeviceRows
from jaxgd._design.entries import ENTRY_BYTES, MOST_ENTRIES
from jaxgd._design.matrix import DesignMatrix, Matrix
from jaxgd._design.numpy_rows import KEPT_CELLS, NumpyRows
from jaxgd._design.pieces import Sharded
from jaxgd._design.resident import shards_in_order
from jaxgd._design.scaling import Scaling
from jaxgd._design.storage import is_sparse
from jaxgd._design.xla_rows import block_size, compiled_rows, is_small

# Cells from which an accelerator is taken to be quicker than the host. They are estimates: a pass there costs a launch
# and two small transfers whatever its size, and an upload is slower than a pass on the host.
RESIDENT_CELLS = 1 << 20  # if they are there already
UPLOADED_CELLS = 1 << 24  # if they must be sent there; summed over the fits that they then serve
_CELLS_PER_ENTRY = 8  # of a sparse matrix, which the host reads that much more slowly
_DEVICE_SHARE = 0.5  # of a device's free memory that X may fill; the rest is for the work on it
_CURVATURE_CELLS = 1 << 21  # of a block on the host, which is 16 MB
_FEWEST_BOUNDED_ROWS = 64  # with fewer, Python takes most of the time of a gradient
_WIDE = 100  # features. From here NumPy forms a float64 Gram matrix faster than XLA, which does not use its symmetry


@dataclass(frozen=True)
class _WideRows:
    """`Rows` that compiled code reads, except to form a float64 Gram matrix."""

    compiled: Rows
    host: Rows
    small = False

    @property
    def blocks(self) -> int:
        return self.compiled.blocks

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        float64_gram = getattr(kernel, "forms_gram", False) and not getattr(kernel, "single_precision", False)
        rows = self.host if float64_gram else self.compiled
        return rows.sum_blocks(kernel, scaling, stride)

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        return self.compiled.map_rows(kernel, scaling)


def stays_resident(X: object) -> bool:
    """Say whether X is to be read where it is, off the host. A small one is sooner copied there."""
    if not devices.is_resident(X) or not X.is_fully_addressable or X.dtype.kind == "c":
        return False
    return len(X.devices()) > 1 or X.size >= RESIDENT_CELLS


def device_copy(X: Matrix, accelerator: jax.Device | None, n_fits: int = 1) -> DeviceCopy | None:
    """Return a copy of the host's X on the accelerator, if it fits there and repays the upload; else None.

    What does not fit stays on the host, which reads it sooner than it could be uploaded for each pass.
    """
    if accelerator is None or devices.is_resident(X) or is_small(X.shape):
        return None
    cells = _count_entries(X) * _CELLS_PER_ENTRY if is_sparse(X) else X.shape[0] * X.shape[1]
    pays = cells >= RESIDENT_CELLS and cells * n_fits >= UPLOADED_CELLS
    return DeviceCopy(X, accelerator) if pays and _fits(X, accelerator) else None


def _count_entries(X: Matrix) -> int:
    """Return the number of entries to upload. A user's `DesignMatrix` has none, since it has products of its own."""
    if isinstance(X, CategoricalMatrix):
        return X.shape[0] * (len(X.factors) + len(X.numbers))
    return 0 if isinstance(X, DesignMatrix) else int(X.nnz)  # type: ignore[union-attr]


def has_room(device: jax.Device, n_bytes: int) -> bool:
    """Say whether so much data fits on the device, beside what is in use and the work on it."""
    return n_bytes <= _DEVICE_SHARE * devices.free_bytes(device)


def _fits(X: Matrix, device: jax.Device) -> bool:
    if isinstance(X, np.ndarray):
        return has_room(device, X.nbytes)
    n_entries = _count_entries(X)
    n_bytes = 2 * ENTRY_BYTES * n_entries  # twice, while they are rearranged
    return 0 < n_entries <= MOST_ENTRIES and has_room(device, n_bytes)


def arrange(data: Data, copy: DeviceCopy | None = None, n_arguments: int = 1) -> Rows:
    """Return the data as the kind of `Rows` that is quickest to read.

    `copy` is that of X on a device, if any. A row's loss has `n_arguments`, and a curvature for each pair of them.
    """
    X = data.X
    if devices.is_resident(X):
        holders = list(X.devices())
        return spread(data, holders) if len(holders) > 1 else DeviceRows.of(data, DeviceCopy(X, holders[0]))
    if copy is not None:
        return DeviceRows.of(data, copy)
    most_rows = max(_FEWEST_BOUNDED_ROWS, floor_power_of_two(_CURVATURE_CELLS // n_arguments**2 + 1))
    if is_small(X.shape) or is_sparse(X) or X.size <= KEPT_CELLS or most_rows < block_size(X.shape):
        return NumpyRows(data, most_rows=most_rows)
    if X.shape[1] < _WIDE:
        return compiled_rows(data)
    return _WideRows(compiled_rows(data), NumpyRows(data, most_rows=most_rows))


def spread(data: Data, holders: Sequence[jax.Device], lay_out: Callable[[Data], Rows] = arrange) -> Rows:
    """Return an equal share of the rows on each device. A JAX array that is already split by rows stays where it is.

    `lay_out` is for a share that the host reads.
    """
    is_split = devices.is_resident(data.X) and len(data.X.devices()) > 1
    shares = _existing_shares(data) if is_split else _equal_shares(data, holders)
    parts: list[tuple[jax.Device, Rows]] = []
    for device, share in shares:
        if not devices.is_accelerator(device):
            parts.append((device, lay_out(to_host(share))))
        elif devices.is_resident(share.X) or _fits(share.X, device):
            parts.append((device, DeviceRows.of(share, DeviceCopy(share.X, device))))
        else:
            parts.append((devices.host(), lay_out(share)))
    return Sharded(parts)


def _existing_shares(data: Data) -> list[tuple[jax.Device, Data]]:
    """Return each device with the rows that it holds."""
    others = data._replace(X=None)
    return [(shard.device, others.take(shard.index[0])._replace(X=shard.data)) for shard in shards_in_order(data.X)]


def _equal_shares(data: Data, holders: Sequence[jax.Device]) -> list[tuple[jax.Device, Data]]:
    n_samples = data.X.shape[0]
    n_shares = min(len(holders), n_samples)
    edges = np.linspace(0, n_samples, n_shares + 1).astype(int).tolist()
    shares = [data.take(slice(first, stop)) for first, stop in pairwise(edges)]
    return list(zip(holders, shares, strict=False))
