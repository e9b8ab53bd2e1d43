"""Rows on an accelerator. A pass is one program, whose loop has a fixed length and so never waits for the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import devices
from jaxgd._core.arrays import ceil_div, floor_power_of_two, pytree, static
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.jax_internals import largest_value
from jaxgd._core.jit import jit
from jaxgd._core.packing import Packed
from jaxgd._design import storage
from jaxgd._design.blocks import Block, Data, Design, Kernel, Sums
from jaxgd._design.device_dense import DeviceDense
from jaxgd._design.entries import Entries
from jaxgd._design.matrix import Matrix
from jaxgd._design.scaling import Scaling
from jaxgd._design.xla_rows import FEWEST_ROWS, Window

MOST_CELLS = 1 << 27  # in one temporary array: 1 GB, which takes far longer to read than a kernel takes to launch
_LEAST_CELLS = 1 << 16
_BYTES_PER_CELL = 8 * 16  # of free memory, which leaves room for 16 such arrays at once


@dataclass(frozen=True, eq=False)
class DeviceCopy:
    """X on a device. It is uploaded when first read, and then serves every fit to those rows."""

    X: Matrix
    device: jax.Device

    @cached_property
    def stored(self) -> storage.Whole | Entries:
        if storage.is_sparse(self.X):
            with jax.default_device(self.device):
                return Entries.of(self.X, self.device)
        return storage.Whole(devices.upload(self.X, self.device))


def temporary_cells(device: jax.Device) -> int:
    """Return the size that a temporary array may have: a power of two, so that few programs are compiled."""
    affordable = min(MOST_CELLS, max(_LEAST_CELLS, devices.free_bytes(device) / _BYTES_PER_CELL))
    return floor_power_of_two(affordable)


@pytree
class DeviceRows:
    """`Rows` in blocks that are as large as each kernel's temporary arrays allow."""

    data: Data  # of `storage.Stored`, or with `Entries` for X
    n_samples: int = static()
    device: jax.Device = static()
    most_cells: int = static()
    # Under `vmap`, this many sets of weights share X. Each is zero wherever `data.weights` is.
    resample: Array | None = None
    n_resamples: int = static(default=1)
    small = False

    @classmethod
    def of(cls, data: Data, copy: DeviceCopy) -> "DeviceRows":
        others = jax.tree.map(storage.Whole, devices.upload(data._replace(X=None), copy.device))
        return cls(others._replace(X=copy.stored), data.X.shape[0], copy.device, temporary_cells(copy.device))

    @property
    def blocks(self) -> int:
        return 1 if isinstance(self.data.X, Entries) else self.n_samples // FEWEST_ROWS

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        with jax.default_device(self.device):
            sums = _total(self, kernel, scaling, stride)
        return sums.packing.unpack(np.array(sums.flat))

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        with jax.default_device(self.device):
            return np.array(_each_row(self, kernel, scaling))

    def total(self, kernel: Kernel, scaling: Scaling) -> Sums:
        """Return the kernel summed over every row. Compiled code can call this."""
        n_blocks, term = self._by_block(lambda kernel, block: kernel(block).reduced(), kernel, scaling)
        if n_blocks == 1:
            return term(0)
        zero = jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), jax.eval_shape(term, 0))
        return lax.fori_loop(0, n_blocks, lambda index, sums: jax.tree.map(jnp.add, sums, term(index)), zero)

    def each_row(self, kernel: Kernel, scaling: Scaling) -> Array:
        """Return what the kernel gives for each row, along the last axis. Compiled code can call this."""
        n_blocks, of_block = self._by_block(lambda kernel, block: kernel(block), kernel, scaling)
        parts = lax.map(of_block, jnp.arange(n_blocks))
        *leading, size = parts.shape[1:]
        overlap = n_blocks * size - self.n_samples
        all_but_last = jnp.moveaxis(parts[:-1], 0, -2).reshape(*leading, (n_blocks - 1) * size)
        return jnp.concatenate([all_but_last, parts[-1, ..., overlap:]], axis=-1)

    def sample(self, stride: int) -> "DeviceRows":
        """Return one row in every `stride`."""
        data = jax.tree.map(lambda whole: storage.Strided(whole.array, stride), self.data, is_leaf=storage.is_stored)
        return replace(self, data=data, n_samples=self.n_samples // stride)

    def _by_block(
        self, work: Callable[[Kernel, Block], PyTree], kernel: Kernel, scaling: Scaling
    ) -> tuple[int, Callable[[storage.Integer], PyTree]]:
        """Return the number of blocks, and `work` as a function of a block's index.

        The kernel is first traced on all the rows at once, to find its largest array, whatever the loss.
        """

        def on_all_rows(kernel: Kernel, resample: Array | None) -> PyTree:
            return work(kernel, replace(self, resample=resample)._block(0, self.n_samples, scaling))

        def on_all_resamples(*arguments: PyTree) -> PyTree:
            copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (self.n_resamples, *jnp.shape(leaf))), arguments)
            return jax.vmap(on_all_rows)(*copies)

        traced = jax.make_jaxpr(on_all_rows if self.resample is None else on_all_resamples)(kernel, self.resample)
        size = ceil_div(self.n_samples, ceil_div(largest_value(traced.jaxpr), self.most_cells))
        return ceil_div(self.n_samples, size), jax.jit(lambda index: work(kernel, self._block(index, size, scaling)))

    def _block(self, index: storage.Integer, size: int, scaling: Scaling) -> Block:
        window = Window.of(self.data, index, size, self.n_samples, self.n_samples, scaling.inv_scale.dtype)
        X = self.data.X
        design: Design
        if isinstance(X, Entries):
            design = X.scaled(window.start, size, scaling, window.mask)
        else:
            design = DeviceDense.of(X.read(window.start, size), scaling, window.mask, self.n_resamples)
        if self.resample is None:
            return window.block(design)
        weights = jnp.where(window.weights > 0, lax.dynamic_slice_in_dim(self.resample, window.start, size), 0)
        return window._replace(weights=weights).block(design)


@partial(jit, static_argnums=3)
def _total(rows: DeviceRows, kernel: Kernel, scaling: Scaling, stride: int) -> Packed:
    return Packed.of((rows.sample(stride) if stride > 1 else rows).total(kernel, scaling))


@jit
def _each_row(rows: DeviceRows, kernel: Kernel, scaling: Scaling) -> Array:
    return rows.each_row(kernel, scaling)
