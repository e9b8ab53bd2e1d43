"""Choosing how to read the rows: by NumPy or by compiled code, and on which devices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import jax
import numpy as np

from jaxgd._core.parallel import on_accelerator, prefetch
from jaxgd._design.blocks import Data, Kernel, Rows, Sums
from jaxgd._design.numpy_rows import KEPT_CELLS, NumpyRows
from jaxgd._design.pieces import Sharded, Streamed
from jaxgd._design.scaling import Scaling
from jaxgd._design.storage import is_sparse
from jaxgd._design.xla_rows import compiled_rows, is_small

T = TypeVar("T")

PIECE_BYTES = 1 << 28  # uploaded at a time, of data too large for the device
_DEVICE_SHARE = 0.5  # of a device's memory that X may fill; the rest is for the work on it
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


def arrange(data: Data) -> Rows:
    """Return the data as the kind of `Rows` that is quickest to read."""
    X = data.X
    if is_small(X.shape) or is_sparse(X):
        return NumpyRows(data)
    if on_accelerator(X):
        too_large = not isinstance(X, jax.Array) and X.nbytes > _DEVICE_SHARE * device_bytes()
        return _through_the_device(data) if too_large else compiled_rows(data)
    if X.shape[1] < _WIDE:
        return compiled_rows(data)
    if X.size <= KEPT_CELLS:
        return NumpyRows(data)
    return _WideRows(compiled_rows(data), NumpyRows(data))


def device_bytes() -> float:
    """Return the size of the default device's memory, or infinity if it reports none."""
    device = jax.default_device.value
    if not isinstance(device, jax.Device):  # None, or the name of a platform
        device = jax.local_devices(backend=device)[0]
    return (device.memory_stats() or {}).get("bytes_limit", np.inf)


def _through_the_device(data: Data) -> Rows:
    """Return rows that stay on the host, and are uploaded a piece at a time on each pass."""
    step = max(1, PIECE_BYTES // data.X[0].nbytes)
    firsts = range(0, len(data.X), step)

    def pieces(stride: int, work: Callable[[Rows], T]) -> Iterator[T]:
        chosen = firsts[stride // 2 :: stride]
        return prefetch(work, (compiled_rows(data.take(slice(first, first + step))) for first in chosen))

    return Streamed(pieces, len(firsts))


def shards_in_order(array: jax.Array) -> list[jax.Shard]:
    """Return this process's shards of an array, by their first row."""
    return sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)


def spread(data: Data, devices: Sequence[jax.Device], lay_out: Callable[[Data], Rows] = arrange) -> Rows:
    """Return an equal share of the rows on each device. A JAX array that is already split by rows stays where it is."""
    shares = _existing_shares(data)
    if shares is None:
        shares = _equal_shares(data, devices)
    parts = []
    for device, share in shares:
        with jax.default_device(device):
            if isinstance(share.X, jax.Array):
                share = share._replace(X=jax.device_put(share.X, device))
            parts.append((device, lay_out(share)))
    return Sharded(parts)


def _existing_shares(data: Data) -> list[tuple[jax.Device, Data]] | None:
    """Return each device with the rows that it holds, or None unless X is split by rows alone."""
    X = data.X
    if not isinstance(X, jax.Array) or any(shard.data.shape[1] != X.shape[1] for shard in X.addressable_shards):
        return None
    shards = [shard for shard in shards_in_order(X) if shard.replica_id == 0]
    if len(shards) <= 1:
        return None
    others = data._replace(X=None)
    return [(shard.device, others.take(shard.index[0])._replace(X=shard.data)) for shard in shards]


def _equal_shares(data: Data, devices: Sequence[jax.Device]) -> list[tuple[jax.Device, Data]]:
    n_samples = data.X.shape[0]
    n_shares = min(len(devices), n_samples)
    edges = np.linspace(0, n_samples, n_shares + 1).astype(int).tolist()
    shares = [data.take(slice(first, stop)) for first, stop in pairwise(edges)]
    return list(zip(devices, shares, strict=False))
