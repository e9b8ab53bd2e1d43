"""What `y` may hold for each family of loss, and how it becomes numbers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import real_array, reject
from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError
from jaxgd._core.jit import jit
from jaxgd._design.resident import extremes


class Target(NamedTuple):
    """`y` as the numbers that a loss takes."""

    values: Array
    classes: np.ndarray | None = None  # the labels that were given, in the order of their codes
    outputs: int | None = None  # set when the target decides how many outputs a row has

    def in_order(self, order: Sequence) -> "Target":
        """Recode the classes to follow `order`, that of a categorical y. It may list labels that no row has."""
        classes = self.classes
        one_before_zero = [label for label in order if label in (0, 1)] == [1, 0]
        if classes is None and one_before_zero and not np.any(self.values % 1 > 0):
            classes = np.arange(2)  # 0 and 1 pass for proportions, and so have no classes yet
        if classes is None or not order:
            return self
        rank = {label: index for index, label in enumerate(order)}
        old_codes = np.argsort([rank.get(label, len(rank)) for label in classes.tolist()], kind="stable")
        new_codes = np.argsort(old_codes).astype(np.int16)  # the inverse permutation
        values = new_codes.take(self.values.astype(int), mode="clip")  # a row that does not count may hold anything
        return Target(values, classes[old_codes], self.outputs)


# Takes y and a mask of the rows that count (None for all). The other rows may hold anything.
type Encoder = Callable[[np.ndarray, np.ndarray | None], Target]

MAX_CLASSES = 1000  # each has its own coefficients, and more labels than this suggest that y is not a class at all
_LABELS_SHOWN = 4  # in a message
_LABEL_RANGE = 4096  # whole labels that span less are coded on a device, by a table
_LARGEST_WHOLE_LABEL = 2**31


def numbers(y: np.ndarray, mask: np.ndarray | None) -> Target:
    """Return y as real numbers, of any sign and shape."""
    return Target(real_array("y", y))


def non_negative(y: np.ndarray, mask: np.ndarray | None) -> Target:
    """Return y as one number a row, which must be at least 0."""
    y = _one_column(real_array("y", y))
    if not y.min() >= 0:
        _require(y, y >= 0, mask, "this loss needs y >= 0")
    return Target(y)


def positive(y: np.ndarray, mask: np.ndarray | None) -> Target:
    """Return y as one number a row, which must be above 0."""
    y = _one_column(real_array("y", y))
    if not y.min() > 0:
        _require(y, y > 0, mask, "this loss needs y > 0")
    return Target(y)


def two_classes(y: np.ndarray, mask: np.ndarray | None) -> Target:
    """Return proportions in [0, 1] as they are, or two labels as codes: 1 for the later in sorted order."""
    y = _one_column(y)
    if y.dtype.kind in "fiu" and y.min() >= 0 and y.max() <= 1:
        return Target(y)
    classes, codes = _labels(y, mask)
    numeric = classes.dtype.kind in "fiu"
    if numeric and classes[0] >= 0 and classes[-1] <= 1:
        return Target(real_array("y", y))
    if len(classes) <= 2:  # noqa: PLR2004
        return Target(codes, classes)
    rule = "a two-class loss needs two labels, or proportions from 0 to 1"
    if numeric:
        y = real_array("y", y)
        # Blame the first row that departs from the coding that most rows follow.
        is_sign = np.abs(y) == 1
        is_proportion = (y >= 0) & (y <= 1)
        usual = is_sign if np.mean(is_sign) > np.mean(is_proportion) else is_proportion
        _require(y, usual, mask, f'{rule} (for more classes, use "multinomial")')
    raise InputError(f'y holds {len(classes)} labels ({_some(classes)}); {rule}. For more, use "multinomial"')


def many_classes(y: np.ndarray, mask: np.ndarray | None) -> Target:
    """Return labels as codes from 0, in sorted order. Each class gets an output."""
    y = _one_column(y)
    classes, codes = _labels(y, mask)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"y holds {len(classes)} labels ({_some(classes)}); the limit is {MAX_CLASSES} classes")
    return Target(codes, classes, len(classes))


def encode_traced(encoder: Encoder, y: Array, outputs: int) -> tuple[Array, Array]:
    """Return what `encoder` would, for a `y` whose values are not known yet; and which rows are valid."""
    if encoder is two_classes:
        low = y.min()
        high = y.max()
        proportions = (low >= 0) & (high <= 1)
        return jnp.where(proportions, y, y == high), proportions | (y == low) | (y == high)
    if encoder is many_classes:
        return y, (y >= 0) & (y < outputs) & (y == jnp.round(y))
    if encoder is non_negative:
        return y, y >= 0
    if encoder is positive:
        return y, y > 0
    return y, jnp.isfinite(y)


def encode_resident(encoder: Encoder, y: jax.Array) -> Target | None:
    """Return what `encoder` would, for a `y` that is off the host and stays there; None if the host must look.

    The built-in encoders need only the range of y, or its distinct labels.
    """
    if encoder not in (numbers, non_negative, positive, two_classes, many_classes) or y.dtype.kind not in "fiub":
        return None
    ends = extremes(y)
    least, greatest = ends.tolist()
    if not np.isfinite(ends).all():
        return None
    with suppress(InputError):  # the host's message names the row
        if encoder(ends, None).classes is None:
            return Target(y)
        if greatest - least < _LABEL_RANGE and max(-least, greatest) < _LARGEST_WHOLE_LABEL:
            return _with_whole_labels(encoder, y, int(least))
    return None


def _with_whole_labels(encoder: Encoder, y: jax.Array, least: int) -> Target | None:
    """Return the codes of labels that are whole numbers from `least`; None if some label is not whole."""
    is_present, are_whole = map(np.asarray, _present_labels(y, least))
    if not are_whole:
        return None
    target = encoder((least + np.flatnonzero(is_present)).astype(y.dtype), None)
    codes = np.zeros(_LABEL_RANGE, target.values.dtype)
    codes[is_present] = target.values
    return target._replace(values=_look_up(codes, y, least))


@jit
def _present_labels(y: Array, least: int) -> tuple[Array, Array]:
    return jnp.zeros(_LABEL_RANGE, bool).at[y.astype(int) - least].set(True), (y == y.astype(int)).all()


@jit
def _look_up(codes: Array, y: Array, least: int) -> Array:
    return codes[y.astype(int) - least]


def _labels(y: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct labels, sorted, and each row's index among them: 0 for a row outside `mask`."""
    counted_rows = slice(None) if mask is None else mask
    if y.dtype.kind == "O":
        classes, found = _object_labels(y, mask)
    else:
        if y.dtype.kind == "f":
            _require(y, np.isfinite(y), mask, "every row needs a class")
        counted = y[counted_rows]
        classes = np.unique(counted)
        found = np.searchsorted(classes, counted)
    codes = np.zeros(len(y), np.int16 if len(classes) <= MAX_CLASSES else np.int64)
    codes[counted_rows] = found
    return classes, codes


def _object_labels(y: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted labels and the codes of the rows that count. It hashes, since sorting objects is slow."""
    counted = y if mask is None else y[mask]
    cells = counted.tolist()
    distinct = set(cells)
    if not all(map(_is_label, distinct)):
        _require(y, np.vectorize(_is_label, otypes=[bool])(y), mask, "every row needs a class")
    try:
        code_of = {label: code for code, label in enumerate(sorted(distinct))}
    except TypeError:
        raise InputError("y mixes text and numbers; use one kind of label") from None
    classes = np.array(list(code_of))
    codes = np.fromiter(map(code_of.__getitem__, cells), np.int64, len(cells))
    return classes, codes


def _is_label(cell: object) -> bool:
    if isinstance(cell, float | np.floating):
        return bool(np.isfinite(cell))
    return isinstance(cell, str | bytes | int | np.integer | np.bool_)


def _one_column(y: np.ndarray) -> np.ndarray:
    if y.ndim != 1:
        raise InputError(f"y has shape {y.shape}; this loss needs one value per row")
    return y


def _require(y: np.ndarray, valid: np.ndarray, mask: np.ndarray | None, rule: str) -> None:
    reject("y", y, ~valid if mask is None else ~valid & mask, rule)


def _some(classes: np.ndarray) -> str:
    shown = ", ".join(map(repr, classes[:_LABELS_SHOWN].tolist()))
    return f"{shown}, ..." if len(classes) > _LABELS_SHOWN else shown
