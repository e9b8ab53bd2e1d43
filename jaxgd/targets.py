"""What `y` may hold for each family of loss, and how it becomes numbers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import real_array, reject
from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError


class Target(NamedTuple):
    values: Array
    classes: np.ndarray | None = None  # the labels that were given, in the order of their codes
    outputs: int | None = None  # set when the target decides how many outputs a row has

    def in_order(self, order: Sequence) -> "Target":
        """Recode the classes to follow `order`, that of a categorical y. It may list labels that no row has."""
        classes = self.classes
        one_first = [label for label in order if label in (0, 1)] == [1, 0]
        if classes is None and one_first and not np.any(self.values % 1 > 0):
            classes = np.arange(2)  # 0 and 1 pass for proportions, and so have no classes yet
        if classes is None or not order:
            return self
        rank = {label: index for index, label in enumerate(order)}
        places = np.argsort([rank.get(label, len(rank)) for label in classes.tolist()], kind="stable")
        codes = np.argsort(places).astype(np.int16).take(self.values.astype(int), mode="clip")
        return Target(codes, classes[places], self.outputs)


# Takes y and a mask of the rows that count (None for all). The other rows may hold anything.
Encoder: TypeAlias = Callable[[np.ndarray, np.ndarray | None], Target]
MAX_CLASSES = 1000


def numbers(y: np.ndarray, live: np.ndarray | None) -> Target:
    """Any finite numbers."""
    return Target(real_array("y", y))


def non_negative(y: np.ndarray, live: np.ndarray | None) -> Target:
    y = _one_column(real_array("y", y))
    if not y.min() >= 0:
        _require(y, y >= 0, live, "this loss needs y >= 0")
    return Target(y)


def positive(y: np.ndarray, live: np.ndarray | None) -> Target:
    y = _one_column(real_array("y", y))
    if not y.min() > 0:
        _require(y, y > 0, live, "this loss needs y > 0")
    return Target(y)


def two_classes(y: np.ndarray, live: np.ndarray | None) -> Target:
    """Proportions in [0, 1], or two labels, of which the later in sorted order is coded 1."""
    y = _one_column(y)
    if y.dtype.kind in "fiu" and y.min() >= 0 and y.max() <= 1:
        return Target(y)
    classes, codes = _labels(y, live)
    numeric = classes.dtype.kind in "fiu"
    if numeric and classes[0] >= 0 and classes[-1] <= 1:
        return Target(real_array("y", y))
    if len(classes) <= 2:
        return Target(codes, classes)
    rule = "a two-class loss needs two labels, or proportions from 0 to 1"
    if numeric:
        y = real_array("y", y)
        usual = np.abs(y) == 1 if np.mean(np.abs(y) == 1) > np.mean((y >= 0) & (y <= 1)) else (y >= 0) & (y <= 1)
        _require(y, usual, live, f'{rule} (for more classes, use "multinomial")')
    raise InputError(f'y holds {len(classes)} labels ({_some(classes)}); {rule}. For more, use "multinomial"')


def many_classes(y: np.ndarray, live: np.ndarray | None) -> Target:
    y = _one_column(y)
    classes, codes = _labels(y, live)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"y holds {len(classes)} labels ({_some(classes)}); the limit is {MAX_CLASSES} classes")
    return Target(codes, classes, len(classes))


def encode_traced(encoder: Encoder, y: Array, outputs: int) -> tuple[Array, Array]:
    """What `encoder` does, for a `y` whose values are not known yet; and which rows are valid."""
    if encoder is two_classes:
        low, high = y.min(), y.max()
        proportions = (low >= 0) & (high <= 1)
        return jnp.where(proportions, y, y == high), proportions | (y == low) | (y == high)
    if encoder is many_classes:
        return y, (y >= 0) & (y < outputs) & (y == jnp.round(y))
    if encoder in (non_negative, positive):
        return y, y >= 0 if encoder is non_negative else y > 0
    return y, jnp.isfinite(y)


def _labels(y: np.ndarray, live: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, sorted, and each row's index among them."""
    counted = y if live is None else y[live]
    if y.dtype.kind == "O":  # sorting every row as an object would be slow
        cells = counted.tolist()
        distinct = set(cells)
        if not all(map(_is_label, distinct)):
            _require(y, np.vectorize(_is_label, otypes=[bool])(y), live, "every row needs a class")
        try:
            index = {label: code for code, label in enumerate(sorted(distinct))}
        except TypeError:
            raise InputError("y mixes text and numbers; use one kind of label") from None
        classes, found = np.array(list(index)), np.fromiter(map(index.__getitem__, cells), np.int64, len(cells))
    else:
        if y.dtype.kind == "f":
            _require(y, np.isfinite(y), live, "every row needs a class")
        classes = np.unique(counted)
        found = np.searchsorted(classes, counted)
    codes = np.zeros(len(y), np.int16 if len(classes) <= MAX_CLASSES else np.int64)
    codes[slice(None) if live is None else live] = found
    return classes, codes


def _is_label(cell: object) -> bool:
    return isinstance(cell, str | bytes | int | np.integer | np.bool_) or (
        isinstance(cell, float | np.floating) and bool(np.isfinite(cell))
    )


def _one_column(y: np.ndarray) -> np.ndarray:
    if y.ndim != 1:
        raise InputError(f"y has shape {y.shape}; this loss needs one value per row")
    return y


def _require(y: np.ndarray, valid: np.ndarray, live: np.ndarray | None, rule: str) -> None:
    reject("y", y, ~valid if live is None else ~valid & live, rule)


def _some(classes: np.ndarray) -> str:
    return ", ".join(map(repr, classes[:4].tolist())) + (", ..." if len(classes) > 4 else "")
