"""Telling `(lower, upper)` from the pair for each parameter that `scipy.optimize.minimize` takes."""

import numbers
from collections.abc import Sequence, Sized
from typing import NamedTuple

import numpy as np

from jaxgd._core.backend import PyTree
from jaxgd._core.errors import InputError

_CONVERSION = "For a (min, max) pair per parameter, as in SciPy, pass tuple(map(list, zip(*pairs)))"


class Sides(NamedTuple):
    """Bounds that are known to be `(lower, upper)`, whatever they look like."""

    lower: PyTree
    upper: PyTree


def require_two_sides(bounds: object, usage: str) -> None:
    """Refuse anything but `(lower, upper)`. With two parameters, SciPy's pairs have that shape too."""
    if isinstance(bounds, Sides):
        return
    if not isinstance(bounds, tuple | list) or not _is_pair(bounds):
        raise InputError(f"{usage}. {_CONVERSION}")
    if isinstance(bounds, list) and all(isinstance(side, tuple) for side in bounds):
        raise InputError(f"{usage}; not a list of pairs. {_CONVERSION}")
    if all(map(_is_interval, bounds)) and _may_be_pairs(bounds):
        raise InputError(
            f"bounds={bounds!r} could be (lower, upper) or a pair for each of two parameters. "
            f"For (lower, upper), write a tuple of two lists. {_CONVERSION}"
        )


def _is_pair(items: Sized) -> bool:
    return len(items) == 2  # noqa: PLR2004


def _is_interval(side: object) -> bool:
    """Say whether this could be SciPy's (min, max) for one parameter."""
    if not isinstance(side, tuple | list | np.ndarray) or hasattr(side, "_fields"):  # a named tuple is of parameters
        return False
    if isinstance(side, np.ndarray) and side.ndim != 1:
        return False
    return _is_pair(side) and _leaves_room(*side)


def _leaves_room(low: object, high: object) -> bool:
    """Say whether both ends are numbers or None, and some finite number lies between them."""
    low = -np.inf if low is None else low
    high = np.inf if high is None else high
    if not isinstance(low, numbers.Real) or not isinstance(high, numbers.Real):
        return False
    return bool(low <= high and low != np.inf and high != -np.inf)


def _may_be_pairs(bounds: Sequence) -> bool:
    """Say whether two intervals might be meant as one for each of two parameters."""
    first, second = bounds
    if list(first) == list(second):  # as (lower, upper), these would leave nothing between them
        return first[0] != first[1]
    if isinstance(bounds, tuple) and not isinstance(first, tuple):  # a tuple of lists is the documented form
        return False
    # Two equal numbers, as in ((0, 0), (5, 9)), are a common lower side and a rare pair.
    return first[0] is None or first[0] != first[1]
