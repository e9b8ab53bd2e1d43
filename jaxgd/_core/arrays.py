"""Array helpers that every layer shares."""

import dataclasses
from functools import lru_cache
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field of a `pytree` that is compiled in, where the others are passed as data."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that passes through `jax.jit`."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def epsilon(array: Array) -> float:
    return float(limits(array.dtype).eps)


limits = lru_cache(jnp.finfo)


@lru_cache(maxsize=4)
def probe_vector(count: int) -> np.ndarray:
    """Weights of mixed sign, which no structured matrix is blind to."""
    return np.random.default_rng(0).uniform(0.5, 1, count) * np.random.default_rng(1).choice([-1, 1], count)


def padded_size(size: float, smallest: int = 1, per_doubling: int = 1) -> int:
    """Round a size up to one of a few, so that nearby sizes share a compiled program."""
    size = max(int(size), smallest)
    grain = max(1, (1 << (size - 1).bit_length()) // (2 * per_doubling))
    return -(-size // grain) * grain


def real_array(name: str, value: Any) -> np.ndarray:
    """`value` as an array of real numbers, not copied if it is one already."""
    if np.ma.is_masked(value):
        value = value.astype(np.float64).filled(np.nan)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind in "fiub" and array.dtype.isnative and array.itemsize <= 8:
        return array
    if array.dtype.kind in "cmM":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}; convert it first")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        for place, cell in np.ndenumerate(array):
            try:
                float(cell)
            except (TypeError, ValueError):
                raise InputError(f"{name} holds {str(cell)!r}{at(place)}, which is not a number") from None
        raise


def at(place: Any, axes: tuple[str, ...] = ("row", "column")) -> str:
    """An index in words, such as " at row 3, column 1"."""
    words = ", ".join(f"{axis} {int(index)}" for axis, index in zip(axes, place, strict=False))
    return words and f" at {words}"


def reject(
    name: str, values: np.ndarray, bad: np.ndarray, rule: str, axes: tuple[str, ...] = ("row", "column")
) -> None:
    """Raise for the first cell of `values` that is marked `bad`."""
    if bad.any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        cell = values[place]
        raise InputError(f"{name} holds {str(cell).replace('nan', 'NaN')}{at(place, axes)}; {rule}")
