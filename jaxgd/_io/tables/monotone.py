"""`monotone=` as linear constraints: the steps of an effect, none of which may go the wrong way.

A B-spline is monotone if its coefficients are (de Boor, A Practical Guide to Splines). A natural cubic spline is if the
Bernstein coefficients of each of its pieces are. Both conditions are sufficient, and a little more than is necessary.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxgd._core.errors import InputError, suggestion
from jaxgd._io.tables.columns import Table
from jaxgd._io.tables.encoding import Encoding, Source, Variable
from jaxgd._io.tables.model_spec import LevelCounts
from jaxgd._io.types import UserData

_THIRDS = np.linspace(0, 1, 4)
_BERNSTEIN = np.array([1, 3, 3, 1]) * _THIRDS[:, None] ** np.arange(4) * (1 - _THIRDS[:, None]) ** np.arange(3, -1, -1)
# A spline or a factor that is made straight from a column, whose name then stands for it.
_OF_A_COLUMN = re.compile(r"(bs|cr|C)\(\s*([\w.]+|`[^`]*`|Q\([^()]*\))\s*[,)]")


class Monotone(NamedTuple):
    """For each monotone effect, by its name, a matrix whose product with `coef` must not be negative."""

    rises: dict[str, np.ndarray]

    @classmethod
    def of_columns(cls, given: UserData, n_columns: int) -> "Monotone":
        """`given` is a dict by the index of a column, or has a direction for each."""
        if given is None:
            return cls({})
        if not isinstance(given, Mapping) and np.shape(given) != (n_columns,):
            raise InputError(f"monotone must be a dict, or have a direction for each of the {n_columns} columns")
        rises = {}
        for column, direction in given.items() if isinstance(given, Mapping) else enumerate(given):
            if not isinstance(column, int | np.integer) or not 0 <= column < n_columns:
                raise InputError(f"monotone names {column!r}, but X is a matrix, with columns 0 to {n_columns - 1}")
            if sign := _read_direction(column, direction):
                rises[f"monotone[{column}]"] = sign * np.eye(1, n_columns, int(column))
        return cls(rises)

    @classmethod
    def of_terms(cls, given: UserData, counts: LevelCounts, encoding: Encoding) -> "Monotone":
        """`given` is a dict by the name of a term, or of the column that a spline or a factor is made from."""
        if given is None:
            return cls({})
        if not hasattr(given, "items"):
            raise InputError('with a table, monotone must be a dict by name, such as {"age": 1}')
        ends: list[int] = np.cumsum(encoding.widths).tolist()
        rises = {}
        for name, direction in given.items():
            place = _place_of_term(str(name), counts, encoding)
            term = encoding.terms[place]
            variable = encoding.variables[term.variables[0]]
            steps = np.diff(_ordered_values(variable, counts, encoding), axis=0)[:, int(term.reduced[0]) :]
            matrix = np.pad(steps, [(0, 0), (ends[place] - steps.shape[1], ends[-1] - ends[place])])
            if sign := _read_direction(name, direction):
                rises[f"monotone[{name!r}]"] = sign * matrix
        return cls(rises)


def _read_direction(name: object, direction: UserData) -> int:
    if np.ndim(direction) or direction not in (1, -1, 0):
        raise InputError(f"monotone[{name!r}] must be 1 for rising, -1 for falling or 0 for free, not {direction!r}")
    return int(direction)


def _place_of_term(name: str, counts: LevelCounts, encoding: Encoding) -> int:
    """Return the index of the term that the name stands for. It must be all of that variable's effect."""
    spec = counts.spec

    def names_of(owner: int) -> set[str]:
        source, *others = spec.terms[owner]
        is_of_a_column = not others and source.computed and _OF_A_COLUMN.match(str(source.name))
        names = [spec.term_names[owner], *(map(str, source.columns) if is_of_a_column or not source.computed else [])]
        return {"".join(each.split()) for each in names}

    owners = [owner for owner in range(len(spec.terms)) if "".join(name.split()) in names_of(owner)]
    if not owners:
        raise InputError(
            f"monotone names {name!r}, which is not a term of the model; {suggestion(name, spec.term_names)}"
        )
    owner = min(owners, key=lambda owner: (spec.output_of(owner), len(spec.terms[owner])))
    columns = {column for source in spec.terms[owner] for column in source.columns}
    for other, term in enumerate(spec.terms):
        shares_a_column = any(column in columns for source in term for column in source.columns)
        if spec.output_of(other) == spec.output_of(owner) and shares_a_column and (other != owner or len(term) > 1):
            raise InputError(
                f"monotone names {name!r}, which also acts through {spec.term_names[other]}. "
                "Its whole effect must be one term: a number, a spline by bs or cr, or an ordered factor"
            )
    return next(place for place, term in enumerate(encoding.terms) if term.owner == owner)


def _ordered_values(variable: Variable, counts: LevelCounts, encoding: Encoding) -> np.ndarray:
    """Return, as rows of the variable's columns, values of its effect that make it rise if they do."""
    source = variable.source
    if variable.levels is not None:
        return np.eye(variable.width)[_level_order(variable, counts.declared_order(source))]
    if variable.parts is None:
        return np.array([[0.0], [1.0]])
    text = str(source.name)
    if text.startswith("bs("):
        # Without its own intercept, the basis lacks its first function, whose coefficient is then 0.
        lacks_first = variable.parts[0] != "0"
        return np.eye(variable.width + lacks_first)[:, lacks_first:]
    if text.startswith("cr(") and _OF_A_COLUMN.match(text):
        return _bernstein_coefficients(source, variable.parts, encoding)
    raise InputError(f"monotone cannot hold {text} to one direction; use bs(column, df=...) or cr(column, df=...)")


def _level_order(variable: Variable, declared: list) -> list[int]:
    """Return the indices of the levels from the lowest to the highest."""
    levels = variable.levels
    assert levels is not None
    source = variable.source
    is_numeric = not any(isinstance(level, str) for level in levels)
    if "reatment" in str(source.name) and source.computed:  # its reference has been moved to the front
        declared = []
    if len(declared) >= len(levels):
        return list(range(len(levels)))
    if not is_numeric:
        raise InputError(
            f"monotone needs the order of the levels of {source.name}. "
            "Make it an ordered categorical column, or write C(column, levels=[...]), with no other reference"
        )
    return np.argsort(levels).tolist()


def _bernstein_coefficients(source: Source, parts: list[str], encoding: Encoding) -> np.ndarray:
    """Return those of each cubic piece in turn, from its values at four points."""
    state = encoding.state[source.expression.state_keys[-1]]
    knots = np.unique([state["lower_bound"], *state["knots"], state["upper_bound"]])
    points = np.clip(knots[:-1, None] + np.diff(knots)[:, None] * _THIRDS, knots[0], knots[-1])
    columns = source.read(Table.of({source.columns[0]: points.ravel()}), None, encoding.state)
    assert isinstance(columns, dict)
    values = np.column_stack([columns[part] for part in parts]).reshape(*points.shape, -1)
    by_piece = np.linalg.solve(_BERNSTEIN, values)
    return np.vstack([by_piece[0, :1], *by_piece[:, 1:]])
