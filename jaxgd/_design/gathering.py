"""Work on chosen rows of X, such as those of one cluster, done a batch at a time where X lies."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jaxgd._core import devices
from jaxgd._core.backend import Array, PyTree, to_host
from jaxgd._core.jit import jit
from jaxgd._design.device_rows import temporary_cells
from jaxgd._design.matrix import Matrix
from jaxgd._design.resident import padded_indices
from jaxgd._design.storage import densified

_CACHED_CELLS = 1 << 16  # of a batch on the host, so that its copies stay in a core's cache
_LEAST_ROWS_AT_ONCE = 512  # however wide they are


def batches_of_rows(X: Matrix, n_rows: int, width: int) -> list[slice]:
    """Cut a list of rows into batches for `on_rows`, whose work makes `width` cells for each row."""
    cells = _CACHED_CELLS
    if devices.is_resident(X):
        cells = min(map(temporary_cells, X.devices())) // 2  # padding may double a batch
    step = max(_LEAST_ROWS_AT_ONCE, cells // width)
    return [slice(first, first + step) for first in range(0, n_rows, step)]


def on_rows[T](
    work: Callable[..., T], X: Matrix, rows: np.ndarray, per_row: tuple[np.ndarray, ...], *others: PyTree
) -> T:
    """Return `work(X[rows], *per_row, *others)` on the host, with those rows dense and in float64.

    Off the host, `work` is compiled, and further rows are added, for which `per_row` holds zeros.
    """
    if not devices.is_resident(X):
        return work(np.asarray(densified(X[rows]), np.float64), *per_row, *others)
    padded = padded_indices(rows)
    per_row = tuple(np.pad(each, [(0, len(padded) - len(rows))] + [(0, 0)] * (each.ndim - 1)) for each in per_row)
    with jax.default_device(next(iter(X.devices()))):
        return to_host(_on_rows(work, X, padded, *per_row, *others))


@partial(jit, static_argnums=0)
def _on_rows[T](work: Callable[..., T], X: Array, rows: Array, *arguments: PyTree) -> T:
    return work(X[rows].astype(np.float64), *arguments)
