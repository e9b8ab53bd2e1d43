"""Options that are given per column of a table, or per term of a formula, as one value per column of the design."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgd._core.arrays import real_array
from jaxgd._core.bounds import Sides, require_two_sides
from jaxgd._core.errors import InputError, suggestion
from jaxgd._core.jax_internals import is_traced
from jaxgd._io.tables.encoding import Encoding, Source
from jaxgd._io.tables.model_spec import LevelCounts
from jaxgd._io.tables.monotone import Monotone
from jaxgd._io.types import UserData
from jaxgd.penalties import Penalty, replace_strength

_BOUNDS_USAGE = "bounds must be (lower, upper), or a dict from a column's name to its (lower, upper)"


def by_column(options: dict[str, Any], counts: LevelCounts, offset: Source | None) -> tuple[Encoding, dict[str, Any]]:
    """Return the encoding, and the options with each term's value repeated for that term's columns."""
    names = counts.spec.term_names
    strengths = {name: _by_term(name, options[name], names, [0] * len(names)) for name in ("l1", "l2")}
    own_groups = [object() for _ in names] if hasattr(options["groups"], "items") else []
    groups = _by_term("groups", options["groups"], names, own_groups)
    sides = [_by_term("bounds", side, names, [None] * len(names)) for side in _sides(options["bounds"])]

    penalty = options["penalty"]
    own_strength: UserData = getattr(penalty, "strength", None) if isinstance(penalty, Penalty) else None
    own_strength = _by_term("strength", own_strength, names, [0] * len(names))
    if isinstance(penalty, Penalty) and penalty.keeps_all_levels:
        strengths["strength"] = 1 if own_strength is None else own_strength
    encoding = counts.encoding(_penalised_terms(strengths, len(names)), offset)
    owners = np.repeat([term.owner for term in encoding.terms], encoding.widths).astype(int)

    def repeated(option: str, value: UserData) -> object:
        if _is_labelled(value) and list(value.index) != encoding.names:
            raise _unknown(option, next(key for key in value.index if key not in names), names)
        is_sequence = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
        if is_sequence and len(value) == len(names):
            return [value[owner] for owner in owners]
        return value

    if np.ndim(own_strength) == 1 and not is_traced(own_strength):
        penalty = replace_strength(penalty, np.array(repeated("strength", own_strength), float))
    return encoding, options | {
        "penalty": penalty,
        "l1": repeated("l1", strengths["l1"]),
        "l2": repeated("l2", strengths["l2"]),
        "groups": repeated("groups", groups),
        "bounds": Sides(*(repeated("bounds", side) for side in sides)) if sides else None,
        "monotone": Monotone.of_terms(options.get("monotone"), counts, encoding),
        "intercept": counts.spec.intercept,
    }


def _penalised_terms(strengths: Mapping[str, object], n_terms: int) -> np.ndarray:
    """Return a mask of the terms that have a penalty. A strength that is not per term counts for all or for none."""
    penalised = np.zeros(n_terms, bool)
    for name, strength in strengths.items():
        if strength is not None:
            positive = True if is_traced(strength) else real_array(name, strength) > 0
            is_per_term = np.shape(positive) == penalised.shape
            penalised |= positive if is_per_term else np.any(positive)
    return penalised


def _sides(bounds: UserData) -> list:
    """Return the lower and the upper bounds; nothing if there are none."""
    if bounds is None:
        return []
    if not isinstance(bounds, Mapping):
        require_two_sides(bounds, _BOUNDS_USAGE)
        return list(bounds)
    if not all(isinstance(pair, tuple | list) and len(pair) == len(Sides._fields) for pair in bounds.values()):
        raise InputError(_BOUNDS_USAGE)
    lower = {name: pair[0] for name, pair in bounds.items()}
    upper = {name: pair[1] for name, pair in bounds.items()}
    return [lower, upper]


def _by_term(option: str, value: object, names: list[str], defaults: Iterable[object]) -> object:
    """Return a dict, or a pandas series of terms, as a list with an entry per term; anything else as it is."""
    if not hasattr(value, "items"):
        return value
    exact = {name: place for place, name in enumerate(names)}
    loose = {_normalised(name): place for name, place in exact.items()}
    entries = list(defaults)
    for key, entry in value.items():
        place = exact.get(str(key), loose.get(_normalised(str(key))))
        if place is None and isinstance(value, Mapping):
            raise _unknown(option, key, names)
        if place is None:  # a series may go by position, or by the design's own columns
            return value
        if is_traced(entry):
            raise InputError(f"a traced {option} cannot go by name; give one number, or an array with one per column")
        entries[place] = entry
    return entries


def _normalised(name: str) -> frozenset[str]:
    """Return a term's name without regard to its spaces, its kind of quotes, or the order of its factors."""
    return frozenset("".join(name.replace('"', "'").split()).split(":"))


def _is_labelled(value: UserData) -> bool:
    return hasattr(value, "iloc") and any(isinstance(key, str) for key in value.index)


def _unknown(option: str, key: object, names: Sequence[str]) -> InputError:
    return InputError(f"{option} names {key!r}, which is not a term of the model; {suggestion(key, names)}")
