"""The arguments of `fit`, checked and put in one form."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgd import targets
from jaxgd.arrays import real_array, reject
from jaxgd.design.rows import Data, on_accelerator
from jaxgd.design.storage import is_sparse
from jaxgd.errors import InputError
from jaxgd.losses import Loss, Positive
from jaxgd.objective.linear import Layout
from jaxgd.objective.rowwise import Extra, RowLoss, name_extras
from jaxgd.tracing import Traced, trace


@dataclass(frozen=True)
class Spec:
    """A problem in the user's own coordinates. Penalties are per column, and None if absent."""

    data: Data
    loss: RowLoss
    layout: Layout
    extras: np.ndarray  # their starting values, as the solver sees them
    l1: np.ndarray | None = None
    l2: np.ndarray | None = None
    groups: np.ndarray | None = None  # numbered from 0
    bounds: tuple[np.ndarray, np.ndarray] | None = None  # (width, outputs) each
    init: np.ndarray | None = None  # flat, with NaN for an intercept that is ours to choose
    labels: list[str] | None = None  # what messages call each column

    def column(self, index: int) -> str:
        return self.labels[index] if self.labels else f"column {index}"

    def parameter(self, index: int) -> str:
        coef = self.layout.coef
        if index < coef.start:
            return "the intercept"
        if index < coef.stop:
            return self.column((index - coef.start) // self.layout.outputs)
        names = [extra.name for extra in self.loss.extras for _ in np.ndindex(extra.shape)]
        return names[index - coef.stop]


def read_data(X: Any, y: Any, weights: Any, offset: Any, loss: Loss) -> tuple[Data, targets.Target]:
    """Check everything but the cells of X, which the first pass over the rows checks for free."""
    X = _matrix(X)
    rows, live = X.shape[0], None
    if weights is not None:
        weights = _per_row("weights", real_array("weights", weights), rows, matrix=False)
        lightest, heaviest = weights.min(), weights.max()
        if not (lightest >= 0 and heaviest < np.inf):
            reject("weights", weights, ~((weights >= 0) & (weights < np.inf)), "they must be finite and >= 0")
        if heaviest == 0:
            raise InputError("weights are all zero, so no row counts")
        if not 1e-50 < float(heaviest) < 1e50:
            weights = weights / heaviest
        live = weights > 0 if lightest == 0 else None
    if offset is not None:
        offset = real_array("offset", offset)
        offset = _per_row("offset", np.full(rows, offset) if offset.ndim == 0 else offset, rows)
        _require_numbers("offset", offset, live, np.isfinite)

    if isinstance(y, tuple) and all(np.ndim(part) for part in y):
        if loss.target is not targets.numbers or not y:
            raise InputError("y is a tuple of arrays, but this loss takes one target")
        parts = tuple(_per_row(f"y[{i}]", real_array(f"y[{i}]", part), rows) for i, part in enumerate(y))
        for i, part in enumerate(parts):  # infinity is a fair end for an interval
            _require_numbers(f"y[{i}]", part, live, lambda values: ~np.isnan(values))
        return Data(X, parts, weights, offset), targets.Target(parts)
    target = loss.target(
        _per_row("y", real_array("y", y) if np.ma.is_masked(y) else np.asarray(y), rows), live
    )
    _require_numbers("y", target.values, live, np.isfinite)
    return Data(X, target.values, weights, offset), target


def _matrix(X: Any) -> Any:
    if is_sparse(X):
        X = X.tocsr()
        real_array("X", X.data)
    elif not (isinstance(X, jax.Array) and on_accelerator(X)):
        X = real_array("X", X)
    if X.ndim == 1:
        X = X.reshape(-1, 1)
    if X.ndim != 2 or X.shape[0] == 0:
        raise InputError(f"X has shape {X.shape}; it must be a matrix with a row for each observation")
    return X


def _per_row(name: str, array: np.ndarray, rows: int, matrix: bool = True) -> np.ndarray:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if not 1 <= array.ndim <= 1 + matrix or len(array) != rows or not array.size:
        raise InputError(f"{name} has shape {array.shape}, but X has {rows} rows")
    return array


def _require_numbers(name: str, array: np.ndarray, live: np.ndarray | None, valid: Any) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        bad = ~valid(array) if live is None else (~valid(array).T & live).T
        reject(name, array, bad, "drop the row, fill it in, or give it a weight of 0")


def read_loss(
    loss: Loss, data: Data, outputs: int | None, extra: Mapping[str, Any] | None
) -> tuple[RowLoss, np.ndarray]:
    """The loss as the objective calls it, and the starting values of its extra parameters."""
    if extra is not None and not isinstance(extra, Mapping):
        raise InputError('extra must map names to starting values, as in {"sigma": jaxgd.positive(1.0)}')
    extras, starts = [], [np.zeros(0)]
    for name, given in {**loss.extra, **(extra or {})}.items():
        if loss.pure and name not in loss.extra:
            raise InputError(f"extra has {name!r}, which this loss does not take")
        positive = isinstance(given, Positive) or isinstance(loss.extra.get(name), Positive)
        value = real_array(f"extra[{name!r}]", given.start if isinstance(given, Positive) else given).astype(
            float
        )
        valid = np.isfinite(value) & ((value > 0) | (not positive))
        reject(f"extra[{name!r}]", value, ~valid, "it must be finite" + " and above 0" * positive)
        extras.append(Extra(name, value.shape, positive))
        starts.append(np.ravel(np.log(value) if positive else value))
    row_loss, start = RowLoss(loss.function, outputs, tuple(extras)), np.concatenate(starts)
    return row_loss if loss.pure else RowLoss(traced(row_loss, data, start), outputs, row_loss.extras), start


def traced(loss: RowLoss, data: Data, extras: np.ndarray) -> Traced:
    """The loss traced on one row, which is also a check that it can be."""
    if isinstance(loss.function, Traced):
        return loss.function
    eta = np.zeros(() if loss.outputs is None else loss.outputs)
    y = jax.tree.map(lambda array: np.zeros(array.shape[1:]), data.y)
    named = name_extras(loss.extras, extras, np.exp)
    kinds = jax.tree.map(lambda array: {"i": int, "u": int, "b": bool}.get(array.dtype.kind, float), data.y)

    def with_given_types(eta: Any, y: Any, **named: Any) -> Any:
        return loss.function(eta, jax.tree.map(lambda value, kind: value.astype(kind), y, kinds), **named)

    try:
        try:  # floats are safest for arithmetic, but eta[y] and ~censored need y as it was given
            function = trace("the loss", loss.function, eta, y, **named)
        except TypeError:
            function = trace("the loss", with_given_types, eta, y, **named)
    except (TypeError, IndexError) as error:
        try:
            inspect.signature(loss.function).bind(eta, y, **named)
        except TypeError as mismatch:
            raise InputError(
                f"the loss is called as loss({', '.join(['eta', 'y', *named])}): {mismatch}. "
                "Name each parameter to be fitted in extra={...}"
            ) from None
        raise InputError(
            f"the loss fails on one row, where eta has shape {eta.shape}: {error}. "
            "For several outputs per row, pass jaxgd.Loss(function, outputs=K)"
        ) from error
    if np.prod(function.shape) != 1:
        raise InputError(
            f"the loss must return one number for a row, not shape {function.shape}; sum over it"
        )
    return function


def read_outputs(loss: Loss, data: Data, target: targets.Target, init: Any) -> int | None:
    """How many outputs a row has; None for a scalar."""
    outputs = loss.outputs or target.outputs
    if outputs is None and not loss.pure and np.ndim(init) == 2:
        outputs = np.shape(init)[1]
    if outputs is None and not isinstance(data.y, tuple) and data.y.ndim == 2:
        outputs = data.y.shape[1]
    if outputs is not None and (not isinstance(outputs, int | np.integer) or outputs < 1):
        raise InputError(f"outputs must be a whole number above 0, not {outputs!r}")
    if data.offset is not None and data.offset.ndim == 2 and data.offset.shape[1] != outputs:
        raise InputError(f"offset has shape {data.offset.shape}, but a row has {outputs or 1} output(s)")
    return outputs


def read_strength(name: str, value: Any, width: int) -> np.ndarray | None:
    if value is None or (isinstance(value, int | float) and value == 0):
        return None
    strength = real_array(name, value).astype(np.float64)
    if strength.shape not in ((), (width,)):
        raise InputError(
            f"{name} has shape {strength.shape}; give one number, or one for each of {width} columns"
        )
    reject(name, strength, ~((strength >= 0) & (strength < np.inf)), "it must be finite and >= 0")
    return np.broadcast_to(strength, width) if strength.any() else None


def read_groups(groups: Any, width: int) -> np.ndarray | None:
    if groups is None:
        return None
    if len(groups) != width or any(np.ndim(label) for label in groups):
        raise InputError(f"groups must hold one label for each of the {width} columns")
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in np.asarray(groups, object)], int)


def read_bounds(bounds: Any, layout: Layout) -> tuple[np.ndarray, np.ndarray] | None:
    if bounds is None:
        return None
    usage = "bounds must be (lower, upper), each None, a number or an array with an entry per column"
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise InputError(usage)
    if isinstance(bounds, list) and all(isinstance(side, tuple) for side in bounds):
        raise InputError(f"{usage}; not a list of pairs")
    shape, sides = (layout.width, layout.outputs), []
    for side, infinite in zip(bounds, (-np.inf, np.inf), strict=True):
        cells = np.asarray(side, object)
        values = real_array("bounds", np.where(np.equal(cells, None), infinite, cells))  # type: ignore
        if values.shape not in ((), shape[:1], shape):
            raise InputError(f"{usage}; got shape {values.shape} for {layout.width} columns")
        sides.append(np.broadcast_to(values[:, None] if values.ndim == 1 else values, shape))
    lower, upper = sides
    for column, output in np.argwhere(~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))):
        raise InputError(
            f"bounds for column {column} allow no value: {lower[column, output]} to {upper[column, output]}"
        )
    return (lower, upper) if np.isfinite(sides).any() else None


def read_init(init: Any, layout: Layout, loss: RowLoss, extras: np.ndarray) -> np.ndarray | None:
    """`init` is the coefficients, or the `params` of an earlier model."""
    if init is None:
        return None
    values = real_array("init", init).astype(np.float64)
    reject("init", values, ~np.isfinite(values), "it must be finite")
    shape = (layout.width, layout.outputs)
    if values.shape in ((), shape) or (values.shape == shape[:1] and layout.outputs == 1):
        coef = np.broadcast_to(values.reshape(shape if values.ndim else ()), shape)
        return layout.join(np.full(layout.outputs, np.nan), coef, extras)
    if values.shape != (layout.size,):
        raise InputError(
            f"init has shape {values.shape}; give the {shape[0]} coefficients, or a model's params"
        )
    positive = np.zeros(layout.size, bool)
    positive[layout.coef.stop :] = [extra.positive for extra in loss.extras for _ in np.ndindex(extra.shape)]
    reject("init", values, positive & (values <= 0), "that parameter must be above 0")
    return np.log(values, out=values, where=positive)
