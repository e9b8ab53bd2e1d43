"""X, y, weights and offsets as arrays, checked the same way for every kind of fit."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd._core.arrays import real_array, reject
from jaxgd._core.errors import InputError
from jaxgd._core.parallel import on_accelerator
from jaxgd._design.blocks import Data
from jaxgd._design.matrix import as_matrix
from jaxgd._design.storage import is_sparse
from jaxgd.losses import Loss
from jaxgd.targets import Target, numbers

_CHUNK_CELLS = 1 << 20


def read_data(given: Data, loss: Loss) -> tuple[Data, Target]:
    """Check everything but the cells of X, which the first pass over the rows checks for free."""
    X, (_, y, weights, offset) = _matrix(given.X), given
    rows = X.shape[0]
    target, weights, live = read_targets(y, weights, rows, loss)
    if offset is not None:
        offset = real_array("offset", offset)
        offset = per_row("offset", np.full(rows, offset) if offset.ndim == 0 else offset, rows)
        require_numbers("offset", offset, live, np.isfinite)
    return Data(X, target.values, weights, offset), target


def _matrix(X: Any) -> Any:
    X = X if isinstance(X, jax.Array) and on_accelerator(X) else as_matrix(X)
    if X.ndim == 1:
        X = X.reshape(-1, 1)
    if X.ndim != 2 or X.shape[0] == 0:
        raise InputError(f"X has shape {X.shape}; it must be a matrix with a row for each observation")
    return X


def read_targets(y: Any, weights: Any, rows: int, loss: Loss) -> tuple[Target, Any, np.ndarray | None]:
    """Also the weights, and a mask of the rows that count if some do not."""
    live = None
    if weights is not None:
        weights = per_row("weights", real_array("weights", weights), rows, matrix=False)
        lightest, heaviest = weights.min(), weights.max()
        if not (lightest >= 0 and heaviest < np.inf):
            reject("weights", weights, ~((weights >= 0) & (weights < np.inf)), "they must be finite and >= 0")
        if heaviest == 0:
            raise InputError("weights are all zero, so no row counts")
        if not 1e-50 < float(heaviest) < 1e50:
            weights = weights / heaviest
        live = weights > 0 if lightest == 0 else None
    if isinstance(y, tuple) and all(np.ndim(part) for part in y):
        if loss.pure or loss.target is not numbers or not y:
            raise InputError("y is a tuple of arrays, but this loss takes one target")
        parts = tuple(per_row(f"y[{i}]", real_array(f"y[{i}]", part), rows) for i, part in enumerate(y))
        for i, part in enumerate(parts):  # infinity is a fair end for an interval
            require_numbers(f"y[{i}]", part, live, lambda values: ~np.isnan(values))
        return Target(parts), weights, live
    target = loss.target(per_row("y", real_array("y", y) if np.ma.is_masked(y) else np.asarray(y), rows), live)
    require_numbers("y", target.values, live, np.isfinite)
    return target, weights, live


def per_row(name: str, array: np.ndarray, rows: int, matrix: bool = True) -> np.ndarray:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if not 1 <= array.ndim <= 1 + matrix or len(array) != rows or not array.size:
        raise InputError(f"{name} has shape {array.shape}, but X has {rows} rows")
    return array


def require_numbers(name: str, array: np.ndarray, live: np.ndarray | None, valid: Any) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        bad = ~valid(array) if live is None else (~valid(array).T & live).T
        reject(name, array, bad, "drop the row, fill it in, or give it a weight of 0")


def require_finite(data: Data, name: Callable[[int], str]) -> None:
    X, _, weights, _ = data
    step = max(1, _CHUNK_CELLS // (64 if is_sparse(X) else max(1, X.shape[1])))
    for first in range(0, X.shape[0], step):
        chunk = X[first : first + step]
        with np.errstate(invalid="ignore"):
            if np.isfinite(chunk @ np.zeros(X.shape[1]) if is_sparse(X) else chunk).all():
                continue
        if is_sparse(X):
            entries = chunk.tocsr().tocoo()
            rows, columns, cells = (part[~np.isfinite(entries.data)] for part in (*entries.coords, entries.data))
        else:
            rows, columns = np.nonzero(~np.isfinite(chunk))
            cells = np.asarray(chunk)[rows, columns]
        for index in np.flatnonzero(np.ones(len(rows)) if weights is None else weights[first + rows] > 0)[:1]:
            raise InputError(
                f"X holds {'NaN' if np.isnan(cells[index]) else cells[index]} at row {first + rows[index]}, "
                f"{name(int(columns[index]))}; drop the row, fill it in, or give it a weight of 0"
            )
