"""Choosing how to read the rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgd._core.parallel import on_accelerator, prefetch
from jaxgd._design.blocks import Data, Kernel, Rows, Sums
from jaxgd._design.numpy_rows import KEPT_CELLS, NumpyRows
from jaxgd._design.pieces import Sharded, Streamed
from jaxgd._design.scaling import Scaling
from jaxgd._design.storage import is_sparse
from jaxgd._design.xla_rows import compiled_rows, is_small

PIECE_BYTES = 1 << 28  # of data too large for the device
WIDE = 100  # columns. From here NumPy forms a float64 Gram matrix faster than XLA, which does not use its symmetry


@dataclass(frozen=True)
class _WideRows:
    compiled: Rows
    host: Rows
    small = False

    @property
    def blocks(self) -> int:
        return self.compiled.blocks

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        exact_gram = getattr(kernel, "forms_gram", False) and not getattr(kernel, "single_precision", False)
        return (self.host if exact_gram else self.compiled).sum_blocks(kernel, scaling, stride)

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        return self.compiled.map_rows(kernel, scaling)


def arrange(data: Data) -> Rows:
    """The quickest way to read this data."""
    if is_small(data.X.shape) or is_sparse(data.X):
        return NumpyRows(data)
    if on_accelerator(data.X) and not isinstance(data.X, jax.Array) and data.X.nbytes > device_bytes() / 2:
        return _through_the_device(data)
    if data.X.shape[1] < WIDE or on_accelerator(data.X):
        return compiled_rows(data)
    return NumpyRows(data) if data.X.size <= KEPT_CELLS else _WideRows(compiled_rows(data), NumpyRows(data))


def device_bytes() -> float:
    device = jax.default_device.value
    device = device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
    return (device.memory_stats() or {}).get("bytes_limit", np.inf)


def _through_the_device(data: Data) -> Rows:
    step = max(1, PIECE_BYTES // data.X[0].nbytes)
    firsts = range(0, len(data.X), step)

    def pieces(stride: int, work: Callable[[Rows], Any]) -> Iterator:
        return prefetch(
            work, (compiled_rows(data.take(slice(first, first + step))) for first in firsts[stride // 2 :: stride])
        )

    return Streamed(pieces, len(firsts))


def shards_in_order(array: jax.Array) -> list:
    return sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)


def spread(data: Data, devices: Sequence, lay_out: Callable[[Data], Rows] = arrange) -> Rows:
    """An equal share of the rows on each device. A JAX array that is already split by rows stays where it is."""
    X, count = data.X, data.X.shape[0]
    if isinstance(X, jax.Array) and all(shard.data.shape[1] == X.shape[1] for shard in X.addressable_shards):
        shards = [each for each in shards_in_order(X) if each.replica_id == 0]
    else:
        shards = []
    if len(shards) > 1:
        shares = [(each.device, data._replace(X=None).take(each.index[0])._replace(X=each.data)) for each in shards]
    else:
        edges = np.linspace(0, count, min(len(devices), count) + 1).astype(int).tolist()
        shares = [(device, data.take(slice(*span))) for device, *span in zip(devices, edges, edges[1:], strict=False)]
    parts = []
    for device, share in shares:
        with jax.default_device(device):
            moved = share._replace(X=jax.device_put(share.X, device)) if isinstance(share.X, jax.Array) else share
            parts.append((device, lay_out(moved)))
    return Sharded(parts)
