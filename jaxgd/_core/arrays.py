"""Array helpers that every layer shares."""

import dataclasses
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, SupportsInt, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError

_WIDEST_NUMBER = 8  # bytes. JAX has no long double


def static(**options: Any) -> Any:  # noqa: ANN401  (like `dataclasses.field`, it stands for a value of any type)
    """Declare a field of a `pytree` that is compiled in, where the others are passed as data."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a frozen dataclass that passes through `jax.jit`."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def is_array(leaf: object) -> bool:
    """Return whether it is NumPy's array or JAX's, as a scalar of NumPy's is not."""
    return isinstance(leaf, np.ndarray | jax.Array)


def allows_no_value(lower: Array, upper: Array) -> Array:
    """Mark the intervals that hold no finite number."""
    return ~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))


def epsilon(array: Array) -> float:
    """Return the machine epsilon of the array's type."""
    return float(limits(array.dtype).eps)


limits = lru_cache(jnp.finfo)


@lru_cache(maxsize=4)
def probe_vector(count: int) -> np.ndarray:
    """Return a fixed random vector, of mixed signs and no small entries, which no structured matrix maps to zero."""
    magnitudes = np.random.default_rng(0).uniform(0.5, 1, count)
    signs = np.random.default_rng(1).choice([-1, 1], count)
    return magnitudes * signs


def ceil_div(numerator: int, denominator: int) -> int:
    """Return the quotient rounded up, in exact arithmetic."""
    return -(-numerator // denominator)


def padded_size(size: float, smallest: int = 1, per_doubling: int = 1) -> int:
    """Round a size up, so that nearby sizes share a compiled program.

    The results are the powers of two, with `per_doubling` equal steps from each to the next.
    """
    size = max(int(size), smallest)
    next_power_of_two = 1 << (size - 1).bit_length()
    step = max(1, next_power_of_two // (2 * per_doubling))
    return ceil_div(size, step) * step


def floor_power_of_two(size: float) -> int:
    """Round a limit down to a power of two, so that nearby limits share a compiled program. It is at least 1."""
    return 1 << (max(int(size), 1).bit_length() - 1)


def real_array(name: str, value: object) -> np.ndarray:
    """Return `value` as an array of real numbers, not copied if it is one already. Masked cells become NaN."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        value = np.ma.filled(value.astype(np.float64), np.nan)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind in "fiub" and array.dtype.isnative and array.itemsize <= _WIDEST_NUMBER:
        return array
    if array.dtype.kind in "cmM":  # complex numbers, durations and dates, which NumPy would convert without an error
        raise InputError(f"{name} must hold real numbers, not {array.dtype}; convert it first")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        _reject_non_number(name, array)
        raise


def _reject_non_number(name: str, array: np.ndarray) -> None:
    """Raise for the first cell that is not a number, if there is one."""
    for place, cell in np.ndenumerate(array):
        try:
            float(cell)
        except (TypeError, ValueError):
            raise InputError(f"{name} holds {str(cell)!r}{_at(place)}, which is not a number") from None


def _at(place: Iterable[SupportsInt], axes: tuple[str, ...] = ("row", "column")) -> str:
    """Return an index in words, such as " at row 3, column 1"; or nothing for a scalar's."""
    words = ", ".join(f"{axis} {int(index)}" for axis, index in zip(axes, place, strict=False))
    return f" at {words}" if words else ""


def reject(
    name: str, values: np.ndarray, bad: np.ndarray, rule: str, axes: tuple[str, ...] = ("row", "column")
) -> None:
    """Raise for the first cell of `values` that is marked `bad`."""
    if bad.any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        cell = str(values[place]).replace("nan", "NaN")
        raise InputError(f"{name} holds {cell}{_at(place, axes)}; {rule}")
