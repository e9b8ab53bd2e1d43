"""X, y, weights and offsets as arrays, checked the same way for every kind of fit."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import real_array, reject
from jaxgd._core.backend import Array
from jaxgd._core.devices import is_resident
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import inside_transformation
from jaxgd._design.blocks import Data
from jaxgd._design.matrix import as_matrix
from jaxgd._design.placement import stays_resident
from jaxgd._design.resident import committed, extremes, fetch_rows, rows_with
from jaxgd._design.storage import is_sparse
from jaxgd._io.types import MATRIX_NDIM, UserData
from jaxgd.losses import Loss
from jaxgd.targets import Target, encode_resident, numbers

_CHUNK_CELLS = 1 << 20  # searched at a time, which bounds the temporary arrays
_SPARSE_ROW_CELLS = 64  # that a sparse row is taken to hold, in sizing a chunk
# Weights are rescaled if the largest lies outside this range, so that their products neither overflow nor vanish.
_SMALLEST_WEIGHT_SCALE = 1e-50
_LARGEST_WEIGHT_SCALE = 1e50


def read_data(given: Data, loss: Loss) -> tuple[Data, Target]:
    """Return the checked data and its target. The cells of X are left to the first pass, which checks them for free.

    Beside an X that stays off the host, the other arrays stay too, unless some row needs a closer look.
    """
    X = _read_matrix(given.X)
    rows = X.shape[0]
    may_stay = is_resident(X) and not inside_transformation()
    if may_stay and (checked := _checked_in_place(given._replace(X=X), loss)):
        return checked
    target, weights, mask = read_targets(given.y, given.weights, rows, loss)
    offset = None if given.offset is None else _read_offset(given.offset, rows, mask)
    return Data(X, target.values, weights, offset), target


def _checked_in_place(given: Data, loss: Loss) -> tuple[Data, Target] | None:
    """Return what `read_data` does, if y is resident and the range of each resident array shows it to be valid."""
    X, y, weights, offset = given
    rows = X.shape[0]
    if not is_resident(y) or (offset is not None and not _is_finite_in_place(offset, (rows,))):
        return None
    if weights is not None and not _is_finite_in_place(weights, (rows,), _SMALLEST_WEIGHT_SCALE, _LARGEST_WEIGHT_SCALE):
        return None
    target = encode_resident(loss.target, committed(y)) if y.shape == (rows,) else None
    if target is None:
        return None
    return Data(X, target.values, *jax.tree.map(committed, (weights, offset))), target


def _is_finite_in_place(array: UserData, shape: tuple[int, ...], above: float = -np.inf, below: float = np.inf) -> bool:
    if not is_resident(array) or array.shape != shape or array.dtype.kind != "f":
        return False
    least, greatest = extremes(committed(array)).tolist()
    return above < least and greatest < below


def read_matrix(X: UserData) -> UserData:
    """Return X as it is to be read: where it lies if that is off the host and it is large, and else by `as_matrix`."""
    if stays_resident(X) and not inside_transformation():
        X = committed(X)
    return X if stays_resident(X) else as_matrix(X)


def _read_matrix(X: UserData) -> UserData:
    X = read_matrix(X)
    if X.ndim == 1:
        X = X.reshape(-1, 1)
    if X.ndim != MATRIX_NDIM or X.shape[0] == 0:
        raise InputError(f"X has shape {X.shape}; it must be a matrix with a row for each observation")
    return X


def _read_offset(given: UserData, rows: int, mask: np.ndarray | None) -> np.ndarray:
    offset = real_array("offset", given)
    if offset.ndim == 0:
        offset = np.full(rows, offset)
    offset = _per_row("offset", offset, rows)
    _require_valid("offset", offset, mask, np.isfinite)
    return offset


def read_targets(
    y: UserData, weights: UserData, rows: int, loss: Loss
) -> tuple[Target, np.ndarray | None, np.ndarray | None]:
    """Return the target, the weights, and a mask of the rows that count (None if all do)."""
    mask = None
    if weights is not None:
        weights, mask = _read_weights(weights, rows)
    if isinstance(y, tuple) and all(np.ndim(part) for part in y):
        return _read_several_targets(y, rows, mask, loss), weights, mask
    y = real_array("y", y) if isinstance(y, np.ma.MaskedArray) and np.ma.is_masked(y) else np.asarray(y)
    target = loss.target(_per_row("y", y, rows), mask)
    _require_valid("y", np.asarray(target.values), mask, np.isfinite)
    return target, weights, mask


def _read_weights(given: UserData, rows: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the weights, and a mask of those above zero (None if all are)."""
    weights = _per_row("weights", real_array("weights", given), rows, most_dimensions=1)
    lightest = weights.min()
    heaviest = weights.max()
    if not (lightest >= 0 and heaviest < np.inf):
        reject("weights", weights, ~((weights >= 0) & (weights < np.inf)), "they must be finite and >= 0")
    if heaviest == 0:
        raise InputError("weights are all zero, so no row counts")
    if not _SMALLEST_WEIGHT_SCALE < float(heaviest) < _LARGEST_WEIGHT_SCALE:
        weights = weights / heaviest
    mask = weights > 0 if lightest == 0 else None
    return weights, mask


def _read_several_targets(y: tuple, rows: int, mask: np.ndarray | None, loss: Loss) -> Target:
    if loss.pure or loss.target is not numbers or not y:
        raise InputError("y is a tuple of arrays, but this loss takes one target")
    parts = tuple(_per_row(f"y[{i}]", real_array(f"y[{i}]", part), rows) for i, part in enumerate(y))
    for i, part in enumerate(parts):  # infinity is a fair end for an interval
        _require_valid(f"y[{i}]", part, mask, lambda values: ~np.isnan(values))
    return Target(parts)  # type: ignore[arg-type]  # a user's loss takes the tuple


def _per_row(name: str, array: np.ndarray, rows: int, most_dimensions: int = MATRIX_NDIM) -> np.ndarray:
    """Return the array, with a single column as a vector, once it is known to have an entry for each row."""
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if not 1 <= array.ndim <= most_dimensions or len(array) != rows or not array.size:
        raise InputError(f"{name} has shape {array.shape}, but X has {rows} rows")
    return array


def _require_valid(
    name: str, array: np.ndarray, mask: np.ndarray | None, is_valid: Callable[[np.ndarray], np.ndarray]
) -> None:
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return
    bad = ~is_valid(array)
    if mask is not None:
        bad = (bad.T & mask).T
    reject(name, array, bad, "drop the row, fill it in, or give it a weight of 0")


def require_finite(data: Data, name: Callable[[int], str]) -> None:
    """Refuse the first cell of X that is not finite, in a row that counts. `name` describes a column by its index."""
    for first, chunk in _doubtful_chunks(data):
        rows, columns, cells = _nonfinite_cells(chunk)
        counts = np.ones(len(rows), bool) if data.weights is None else np.asarray(data.weights)[first + rows] > 0
        if counts.any():
            index = counts.argmax()
            value = "NaN" if np.isnan(cells[index]) else cells[index]
            raise InputError(
                f"X holds {value} at row {first + rows[index]}, "
                f"{name(int(columns[index]))}; drop the row, fill it in, or give it a weight of 0"
            )


def _doubtful_chunks(data: Data) -> Iterator[tuple[int, UserData]]:
    """Yield runs of rows on the host that have a cell which is not finite, each with the index of its first."""
    X = data.X
    if is_resident(X):
        is_bad = rows_with(_is_not_finite, X)
        bad_rows = np.flatnonzero(is_bad if data.weights is None else is_bad & (np.asarray(data.weights) > 0))
        yield from ((row, fetch_rows(X, np.array([row]))) for row in bad_rows.tolist())
        return
    row_cells = _SPARSE_ROW_CELLS if is_sparse(X) else max(1, X.shape[1])
    step = max(1, _CHUNK_CELLS // row_cells)
    for first in range(0, X.shape[0], step):
        if not _is_finite(chunk := X[first : first + step]):
            yield first, chunk


def _is_not_finite(cells: Array) -> Array:
    return ~jnp.isfinite(cells)


def _is_finite(X: UserData) -> bool:
    with np.errstate(invalid="ignore"):
        # Zero times NaN or infinity is NaN, so one product tests a sparse matrix of any format.
        values = X @ np.zeros(X.shape[1]) if is_sparse(X) else X
        return bool(np.isfinite(values).all())


def _nonfinite_cells(X: UserData) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, the column and the value of each cell that is not finite."""
    if is_sparse(X):
        entries = X.tocsr().tocoo()
        bad = ~np.isfinite(entries.data)
        rows, columns = entries.coords
        return rows[bad], columns[bad], entries.data[bad]
    rows, columns = np.nonzero(~np.isfinite(X))
    return rows, columns, np.asarray(X)[rows, columns]
