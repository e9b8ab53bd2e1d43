"""Options that are given per column of a table, or per term of a formula, as one value per column of the design."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgd._core.arrays import real_array
from jaxgd._core.bounds import Sides, require_two_sides
from jaxgd._core.errors import InputError, suggestion
from jaxgd._core.jax_internals import is_traced
from jaxgd._io.tables.encoding import Encoding, Source
from jaxgd._io.tables.plan import Census

_BOUNDS_USAGE = "bounds must be (lower, upper), or a dict from a column's name to its (lower, upper)"


def by_column(options: dict[str, Any], census: Census, offset: Source | None) -> tuple[Encoding, dict[str, Any]]:
    """Return the encoding, and the options with each term's value repeated for that term's columns."""
    names = [":".join(str(source.name) for source in term) for term in census.plan.terms]
    strengths = {name: _in_order(name, options[name], names, [0] * len(names)) for name in ("l1", "l2")}
    own_groups = [object() for _ in names] if hasattr(options["groups"], "items") else []
    groups = _in_order("groups", options["groups"], names, own_groups)
    sides = [_in_order("bounds", side, names, [None] * len(names)) for side in _sides(options["bounds"])]

    penalised = np.zeros(len(names), bool)
    for name, strength in strengths.items():
        if strength is not None:
            positive = True if is_traced(strength) else real_array(name, strength) > 0
            penalised |= positive if np.shape(positive) == penalised.shape else np.any(positive)
    encoding = census.encoding(penalised.__getitem__, offset)
    owners = np.repeat([term.owner for term in encoding.terms], encoding.widths).astype(int)

    def spread(name: str, value: Any) -> Any:
        if _is_labelled(value) and list(value.index) != encoding.names:
            raise _unknown(name, next(key for key in value.index if key not in names), names)
        is_sequence = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
        return [value[owner] for owner in owners] if is_sequence and len(value) == len(names) else value

    return encoding, options | {
        **{name: spread(name, strength) for name, strength in strengths.items()},
        "groups": spread("groups", groups),
        "bounds": Sides(*(spread("bounds", side) for side in sides)) if sides else None,
        "intercept": census.plan.intercept,
    }


def _sides(bounds: Any) -> list:
    if bounds is None:
        return []
    if not isinstance(bounds, Mapping):
        require_two_sides(bounds, _BOUNDS_USAGE)
        return list(bounds)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in bounds.values()):
        raise InputError(_BOUNDS_USAGE)
    return [{name: pair[side] for name, pair in bounds.items()} for side in (0, 1)]


def _in_order(option: str, value: Any, names: list[str], defaults: list) -> Any:
    """Return a dict, or a pandas series of terms, as a list with an entry per term; anything else as it is."""
    if not hasattr(value, "items"):
        return value
    exact = {name: place for place, name in enumerate(names)}
    loose = {_loosely(name): place for name, place in exact.items()}
    entries = list(defaults)
    for key, entry in value.items():
        place = exact.get(str(key), loose.get(_loosely(str(key))))
        if place is None and isinstance(value, Mapping):
            raise _unknown(option, key, names)
        if place is None:  # a series may go by position, or by the design's own columns
            return value
        entries[place] = entry
    return entries


def _loosely(name: str) -> frozenset[str]:
    """Ignore the spaces in a term, its kind of quotes, and the order of its factors."""
    return frozenset("".join(name.replace('"', "'").split()).split(":"))


def _is_labelled(value: Any) -> bool:
    return hasattr(value, "iloc") and any(isinstance(key, str) for key in value.index)


def _unknown(option: str, key: Any, names: list[str]) -> InputError:
    return InputError(f"{option} names {key!r}, which is not a term of the model; {suggestion(key, names)}")
