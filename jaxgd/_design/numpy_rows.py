"""Rows whose products NumPy and SciPy take, so that only the loss is compiled: small, sparse or categorical data."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from operator import methodcaller

import jax
import numpy as np

from jaxgd._core.arrays import ceil_div
from jaxgd._core.parallel import cores, in_parallel, worker_share
from jaxgd._design.blocks import (
    Block,
    Data,
    Dense,
    Design,
    Kernel,
    Padded,
    Sums,
    add_as_they_come,
    add_up,
)
from jaxgd._design.matrix import as_design_matrix, dense_columns
from jaxgd._design.scaling import Scaled, Scaling
from jaxgd._design.storage import is_sparse, padded
from jaxgd._design.xla_rows import FEWEST_ROWS, is_small, padded_rows

BLOCK_ROWS = 32_768  # enough to dwarf Python's share of a block
KEPT_CELLS = 1 << 21  # a dense X up to this size is scaled into a copy once; a larger one, on each pass
_BLOCK_CELLS = 1 << 19  # of a dense block, whose scaled copy then takes 4 MB
_ROWS_PER_FEATURE = 5  # at least, in a dense block, so that forming its Gram matrix outweighs adding it to the total
_SMALL_FEATURES = 1 << 16  # a wider X is not small however few its rows, so a sparse one is not made dense
# Rows are shared among threads only if they exceed this number, and a full block divided by this divisor.
_UNSPLIT_ROWS = 1024
_UNSPLIT_DIVISOR = 4
_SHORT_ROW = 32  # features. A narrower block is copied in column order, to give NumPy's loops a long axis

type _UnscaledBlock = Callable[[Scaling], Block]


class NumpyRows:
    """`Rows` on the host, in blocks of equal size that threads share."""

    def __init__(
        self, data: Data, size: int | None = None, most_rows: float = math.inf, few_passes: bool = False
    ) -> None:
        """`size` is the number of rows to pad each block to, if the loss is already compiled for one.

        Otherwise it is chosen here, up to `most_rows`. With `few_passes`, a scaled copy of a dense X would not pay.
        """
        n_samples, n_features = data.X.shape
        self.small = is_small(data.X.shape) and n_features <= _SMALL_FEATURES
        self.blocks = n_samples // FEWEST_ROWS
        if self.small and is_sparse(data.X):
            data = data._replace(X=data.X.toarray())
        self._data = data
        self._n_samples = n_samples
        self._dense_columns = dense_columns(data.X)
        self._keeps_blocks = is_sparse(data.X) or (data.X.size <= KEPT_CELLS and not few_passes)

        n_blocks = 1 if self.small else _count_blocks(n_samples, n_features, is_sparse(data.X))
        rows_per_block = ceil_div(n_samples, n_blocks)
        self._size = int(min(padded_rows(rows_per_block), most_rows)) if size is None else size
        self._rows_per_block = min(rows_per_block, self._size)

        self._unscaled: list[_UnscaledBlock] | None = None
        self._scaled: tuple[Scaling, list[Block]] | None = None  # for the latest scaling
        self._samples: dict[int, NumpyRows] = {}  # by stride

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        if stride > 1:
            return self._sample(stride).sum_blocks(kernel, scaling)

        def total(blocks: Iterable[Block]) -> Sums:
            return add_as_they_come(kernel(block).reduced() for block in blocks)

        return add_up(self._on_workers(total, scaling))

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        def unpadded_results(blocks: Iterable[Block]) -> list[np.ndarray]:
            return [np.asarray(kernel(block))[..., : self._rows_per_block] for block in blocks]

        by_worker = self._on_workers(unpadded_results, scaling)
        return np.concatenate([part for parts in by_worker for part in parts], axis=-1)[..., : self._n_samples]

    def _sample(self, stride: int) -> "NumpyRows":
        """Return one row in every `stride`."""
        if stride not in self._samples:
            sample = self._data.take(slice(stride // 2, None, stride))
            # Keeping the block size spares a compilation, but is not worth a block that is mostly padding.
            size = self._size if sample.X.shape[0] > self._size / 2 else None
            self._samples[stride] = NumpyRows(sample, size, self._size)
        return self._samples[stride]

    def _on_workers[T](self, work: Callable[[Iterable[Block]], T], scaling: Scaling) -> list[T]:
        """Give each worker a run of consecutive blocks, and return the result of `work` on each run."""
        firsts = range(0, self._n_samples, self._rows_per_block)
        n_workers = min(len(firsts), cores())
        runs = [worker_share(len(firsts), worker, n_workers) for worker in range(n_workers)]
        with np.errstate(all="ignore"):
            if not self._keeps_blocks:
                return in_parallel(lambda run: work(self._prepare(first)(scaling) for first in firsts[run]), runs)
            if self._unscaled is None:
                self._unscaled = in_parallel(self._prepare, firsts)
            if self._scaled is None or self._scaled[0] is not scaling:
                self._scaled = (scaling, in_parallel(lambda block: block(scaling), self._unscaled))
            _, blocks = self._scaled
            return in_parallel(work, [blocks[run] for run in runs])

    def _prepare(self, first: int) -> _UnscaledBlock:
        """Do all that does not depend on the scaling for the block from row `first`, and return what is left to do."""
        X, *others = self._data
        size = self._size
        rows = slice(first, min(first + self._rows_per_block, self._n_samples))
        n_rows = rows.stop - first
        y, weights, offset = padded(tuple(jax.tree.map(lambda array: array[rows], others)), size)
        mask = None
        if weights is None:
            weights = padded(np.ones(n_rows), size)
        elif not weights[:n_rows].all():
            mask = weights > 0
            if offset is not None:
                offset[..., ~mask] = 0

        scaled: Callable[[Scaling], Design]
        if is_sparse(X):
            products, dense = as_design_matrix(X).block(rows, size, self._dense_columns, mask)
            scaled = methodcaller("apply_to_sparse", products, dense, self._dense_columns, mask)
        else:
            cells = np.asarray(X[rows])
            in_place = not self._keeps_blocks and mask is None and _suits_blas(cells)
            scaled = partial(_scaled_in_place, cells, size) if in_place else partial(_scaled_copy, cells, size, mask)
        return lambda scaling: Block(scaled(scaling), y, weights, offset)


def _count_blocks(n_samples: int, n_features: int, sparse: bool) -> int:
    """Return how many blocks to cut the rows into: one, or an even number, so that two cores share them equally."""
    most_rows = BLOCK_ROWS
    if not sparse:
        most_rows = min(BLOCK_ROWS, max(_ROWS_PER_FEATURE * n_features, _BLOCK_CELLS // max(1, n_features)))
    if n_samples <= max(most_rows // _UNSPLIT_DIVISOR, _UNSPLIT_ROWS):
        return 1
    return 2 * ceil_div(n_samples, 2 * most_rows)


def _suits_blas(X: np.ndarray) -> bool:
    """Say whether X can be multiplied where it lies: it is float64, and contiguous along one axis."""
    return X.dtype == np.float64 and X.itemsize in X.strides


def _scaled_in_place(X: np.ndarray, size: int, scaling: Scaling) -> Design:
    """Return the scaled rows, padded to `size`, with no copy unless that would cost precision."""
    if not scaling.is_mild:
        return _scaled_copy(X, size, None, scaling)
    return Scaled(Padded(Dense(X, 0), len(X), size), scaling.centre, scaling.inv_scale)


def _scaled_copy(X: np.ndarray, size: int, mask: np.ndarray | None, scaling: Scaling) -> Design:
    """Return a scaled copy of the rows, padded to `size`, with zeros in those outside `mask`."""
    # NumPy's loops are quick only along a long, contiguous axis.
    by_column = X.shape[1] < _SHORT_ROW or X.strides[0] < X.strides[1]
    values = np.empty((size, X.shape[1]), order="F" if by_column else "C")
    values[len(X) :] = 0
    filled = values[: len(X)]
    if scaling.basis is None:
        if by_column:
            filled[:] = X
            np.subtract(filled, scaling.centre, out=filled)
        else:
            np.subtract(X, scaling.centre, out=filled)
        filled *= scaling.inv_scale
    else:
        filled[:] = scaling.apply(X.astype(np.float64), 0).values
    if mask is not None:
        values[~mask] = 0
    return Dense(values, 0)
