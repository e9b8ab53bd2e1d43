"""Telling `(lower, upper)` from the pair for each parameter that `scipy.optimize.minimize` takes."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.errors import InputError

_CONVERSION = "For a (min, max) pair per parameter, as in SciPy, pass tuple(map(list, zip(*pairs)))"


class Sides(NamedTuple):
    """Bounds that are known to be `(lower, upper)`, whatever they look like."""

    lower: Any
    upper: Any


def require_two_sides(bounds: Any, usage: str) -> None:
    """Refuse anything but `(lower, upper)`. With two parameters, SciPy's pairs have that shape too."""
    if isinstance(bounds, Sides):
        return
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise InputError(f"{usage}. {_CONVERSION}")
    if isinstance(bounds, list) and all(isinstance(side, tuple) for side in bounds):
        raise InputError(f"{usage}; not a list of pairs. {_CONVERSION}")
    if all(map(_is_interval, bounds)) and _may_be_pairs(bounds):
        raise InputError(
            f"bounds={bounds!r} could be (lower, upper) or a pair for each of two parameters. "
            f"For (lower, upper), write a tuple of two lists. {_CONVERSION}"
        )


def _is_interval(side: Any) -> bool:
    if not (isinstance(side, tuple | list) or (isinstance(side, np.ndarray) and side.ndim == 1)) or len(side) != 2:
        return False
    if hasattr(side, "_fields") or not all(end is None or isinstance(end, numbers.Real) for end in side):
        return False
    low = -np.inf if side[0] is None else side[0]
    high = np.inf if side[1] is None else side[1]
    return bool(low <= high and low < np.inf and high > -np.inf)


def _may_be_pairs(bounds: tuple | list) -> bool:
    first, second = bounds
    if list(first) == list(second):  # as (lower, upper), these would leave nothing between them
        return first[0] != first[1]
    if isinstance(bounds, tuple) and not isinstance(first, tuple):
        return False
    # Two equal numbers, as in ((0, 0), (5, 9)), are a common lower side and a rare pair.
    return first[0] is None or first[0] != first[1]
