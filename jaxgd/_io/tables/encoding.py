"""Which columns of a design matrix a table's variables become. A model keeps this, to predict."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.errors import InputError
from jaxgd._design.categorical import CategoricalMatrix, Factor
from jaxgd._io.tables.columns import Column, Labels, Table, as_labels, gaps
from jaxgd._io.tables.expressions import Scope, expression

UNSEEN = ("error", "reference", "nan")


class Source(NamedTuple):
    """A column by its name, or an expression."""

    name: Any
    computed: bool = False

    @property
    def columns(self) -> list:
        return expression(self.name).columns if self.computed else [self.name]

    def read(
        self,
        table: Table,
        live: np.ndarray | None,
        state: dict[str, dict],
        learning: bool = False,
        on_unseen: Callable[[np.ndarray, str], None] | None = None,
    ) -> Any:
        """An expression sees only the `live` rows, so that the others cannot shape or break it.

        `on_unseen` is told of the rows that lie outside a spline's range, with a description of the first.
        """
        if not self.computed:
            return table[self.name]

        def column(name: str) -> Column:
            values = table[name]
            if live is None:
                return values
            return values._replace(codes=values.codes[live]) if isinstance(values, Labels) else values[live]

        def spread(values: Any) -> Any:
            if isinstance(values, Labels):
                return values._replace(codes=spread(values.codes))
            if isinstance(values, str):
                raise InputError(f"{self.name} is text, not a column")
            if live is None:
                return np.broadcast_to(values, table.rows)
            whole = np.zeros(table.rows, values.dtype)
            whole[live] = values
            return whole

        if live is not None and not live.any():
            return np.zeros(table.rows)

        def on_outside(rows: np.ndarray, description: str) -> None:
            if on_unseen is not None:
                on_unseen(spread(rows), description)

        found = expression(self.name)(Scope(column, state, learning, on_outside))
        return {part: spread(values) for part, values in found.items()} if isinstance(found, dict) else spread(found)


class Variable(NamedTuple):
    source: Source
    levels: list | None = None  # of a factor
    parts: list[str] | None = None  # of a spline
    shrunk: bool = False  # a penalised factor, for which no effect is the baseline; else its first level is


class Term(NamedTuple):
    """A product of variables."""

    variables: tuple[int, ...]
    reduced: tuple[bool, ...]  # for each, whether its first level, or a spline's first column, is left out
    owner: int  # the table's column or the formula's term that it comes from


class Cells(NamedTuple):
    """The combinations of some variables' levels that the fit saw. Nothing determines the prediction for any other.

    A variable is a factor, or a number that was only ever 0 or 1.
    """

    variables: tuple[int, ...]
    seen: np.ndarray  # as flat indices into an array with an axis for each variable

    @classmethod
    def of(cls, crossed: dict[int, tuple], variables: list[Variable]) -> "Cells | None":
        """`crossed` has each variable's level in each combination. Return None if no combination is missing."""
        codes = [{level: code for code, level in enumerate(_cell_levels(variables[index]))} for index in crossed]
        shape = tuple(map(len, codes))
        axes = tuple([code[level] for level in axis] for code, axis in zip(codes, crossed.values(), strict=True))
        seen = np.unique(np.ravel_multi_index(axes, shape))
        return None if len(seen) == math.prod(shape) else cls(tuple(crossed), seen)


def _cell_levels(variable: Variable) -> list:
    return [0, 1] if variable.levels is None else variable.levels


class Encoded(NamedTuple):
    X: Any
    unknown: np.ndarray | None  # rows that get no prediction


@dataclass(frozen=True, eq=False)
class Encoding:
    variables: list[Variable]
    terms: list[Term]
    state: dict[str, dict] = field(default_factory=dict)  # what each transform has learnt
    offset: Source | None = None
    cells: list[Cells] = field(default_factory=list)  # of each unpenalised interaction that has an empty one

    @cached_property
    def inputs(self) -> list:
        """The table's columns that the design needs."""
        return list(dict.fromkeys(name for variable in self.variables for name in variable.source.columns))

    @cached_property
    def is_plain(self) -> bool:
        """Whether the design is just the inputs, side by side."""
        as_given = all(each.levels is None and not each.source.computed for each in self.variables)
        return as_given and [term.variables for term in self.terms] == [(i,) for i in range(len(self.variables))]

    @cached_property
    def names(self) -> list:
        if self.is_plain:
            return self.inputs
        names = []
        for term in self.terms:
            words = [_words(self.variables[index], reduced) for index, reduced in zip(*term[:2], strict=True)]
            names += [":".join(reversed(each)) for each in itertools.product(*reversed(words))]
        return names

    @cached_property
    def widths(self) -> list[int]:
        if self.is_plain:
            return [1] * len(self.terms)
        return [math.prod(self._sizes(term)) for term in self.terms]

    def _sizes(self, term: Term) -> list[int]:
        variables = [self.variables[index] for index in term.variables]
        return [
            len(each.levels or each.parts or "1") - less for each, less in zip(variables, term.reduced, strict=True)
        ]

    def encode(self, table: Table, live: np.ndarray | None = None, unseen: str = "error") -> Encoded:
        """Rows that are not `live` may come out as anything."""
        table.require(self.inputs)
        if self.is_plain and self.inputs and table.plain.issuperset(self.inputs):
            return Encoded(table.matrix(self.inputs), None)
        strangers = _Unseen(unseen, live, np.zeros(table.rows, bool))
        values = [variable.source.read(table, live, self.state, on_unseen=strangers.add) for variable in self.variables]
        for index, variable in enumerate(self.variables):
            if variable.levels is None:
                values[index] = _numbers(variable, values[index])
            else:
                values[index] = _recoded(variable, as_labels(values[index]), strangers)
        for cells in self.cells:
            self._find_empty_cells(cells, values, strangers)
        unknown = strangers.unknown

        width, first = sum(self.widths), 0
        numbers: dict[int, np.ndarray] = {}
        factors = []
        for term, size in zip(self.terms, self.widths, strict=True):
            for offset, product, joint in self._products(term, values) if size else ():
                if joint is None:
                    numbers[first + offset] = product
                else:
                    factors.append(Factor(joint[0], np.where(joint[1] < 0, width, first + offset + joint[1]), product))
            first += size
        if factors:
            return Encoded(CategoricalMatrix((table.rows, width), numbers, factors), unknown if unknown.any() else None)
        X = np.empty((table.rows, width), order="F")
        for column, product in numbers.items():
            X[:, column] = product
        return Encoded(X, unknown if unknown.any() else None)

    def _find_empty_cells(self, cells: Cells, values: list, strangers: "_Unseen") -> None:
        variables = [self.variables[index] for index in cells.variables]
        levels = list(map(_cell_levels, variables))
        for side in (0, 1):  # a number that is neither 0 nor 1 needs the cells on both sides
            codes = [_cell_codes(self.variables[index], values[index], side) for index in cells.variables]
            empty = ~np.isin(np.ravel_multi_index(tuple(codes), tuple(map(len, levels))), cells.seen)
            if strangers.live is not None:
                empty &= strangers.live
            if empty.any():
                row = empty.argmax()
                named = zip(variables, levels, codes, strict=True)
                cell = ", ".join(f"{variable.source.name} = {own[code[row]]!r}" for variable, own, code in named)
                strangers.add(empty, f"the combination {cell} occurs", has_reference=False)

    def _products(self, term: Term, values: list) -> Iterator[tuple[int, Any, tuple | None]]:
        """For each product of the numeric variables: its place, its values, and the factors' joint codes and places."""
        joint, numeric, stride = None, [], 1
        for index, reduced, size in zip(term.variables, term.reduced, self._sizes(term), strict=True):
            if self.variables[index].levels is None:
                numeric.append([(part * stride, column) for part, column in enumerate(values[index][reduced:])])
            else:
                codes, level = values[index]
                place = np.where(level < reduced, -1, (level - reduced) * stride)
                if joint is not None:
                    codes = joint[0].astype(np.int64) % len(joint[1]) * len(place) + codes.astype(np.int64) % len(place)
                    place = np.where((joint[1][:, None] < 0) | (place < 0), -1, joint[1][:, None] + place).ravel()
                joint = codes, place
            stride *= size
        for chosen in itertools.product(*numeric):
            columns = [column for _, column in chosen]
            product = reduce(lambda a, b: np.multiply(a, b, dtype=float), columns) if columns else None
            yield sum(place for place, _ in chosen), product, joint


class _Unseen(NamedTuple):
    """Deals with new rows that the fit saw nothing like, as `choice` (one of UNSEEN) says."""

    choice: str
    live: np.ndarray | None
    unknown: np.ndarray  # gains the rows that get no prediction

    def add(self, rows: np.ndarray, description: str, has_reference: bool = True) -> None:
        """`description` is of the first of the marked rows."""
        if self.choice == "error":
            remedy = '"reference" or "nan"' if has_reference else '"nan"'
            raise InputError(
                f"{description} at row {rows.argmax()}, which the model was not fitted on. "
                f"To go on, set unseen to {remedy}"
            )
        if self.choice == "nan" or not has_reference:
            self.unknown[rows] = True


def missing_rows(table: Table, names: list) -> dict[Any, np.ndarray]:
    """For each of these columns that has a missing value, the rows where it has."""
    table.require(names)
    if len(names) > 16 and table.plain.issuperset(names) and gaps(table.matrix(names)) is None:
        return {}
    return {name: rows for name in names if (rows := gaps(table[name])) is not None}


def _cell_codes(variable: Variable, values: Any, side: int) -> np.ndarray:
    """Return each row's index into `_cell_levels`, or `side` for a number that is not among them."""
    if variable.levels is None:
        return np.where(values[0] == 1 - side, 1 - side, side)
    codes, level = values
    return level[codes]


def _words(variable: Variable, reduced: bool) -> list[str]:
    name = variable.source.name
    if variable.levels is not None:
        return [f"{name}[{'T.' * reduced}{level}]" for level in variable.levels[reduced:]]
    return [f"{name}[{part}]" for part in variable.parts[reduced:]] if variable.parts else [str(name)]


def _numbers(variable: Variable, values: Any) -> list[np.ndarray]:
    if variable.parts:
        return [values[part] if isinstance(values, dict) else values for part in variable.parts]
    return [as_numbers(variable.source.name, values)]


def as_numbers(name: Any, values: Any) -> np.ndarray:
    if isinstance(values, dict):
        raise InputError(f"{name} has several columns, where one is needed")
    if not isinstance(values, Labels):
        return values
    for code in np.flatnonzero(np.bincount(values.codes[values.codes >= 0])):
        if isinstance(level := values.levels[code], str):
            raise InputError(
                f"column {name!r} must hold numbers, but holds {level!r} at row {np.argmax(values.codes == code)}"
            )
    return np.array([*(np.nan if isinstance(each, str) else each for each in values.levels), np.nan])[values.codes]


def as_offset(name: Any, values: Any) -> np.ndarray:
    """Return a column, or for an expression such as "log(exposure), 0", one for each output."""
    if isinstance(values, dict):
        return np.column_stack([as_numbers(name, part) for part in values.values()])
    return as_numbers(name, values)


def _recoded(variable: Variable, labels: Labels, strangers: _Unseen) -> tuple[np.ndarray, np.ndarray]:
    """The table's own codes, and for each (the last is for a missing value) the model's level, or -1."""
    assert variable.levels is not None
    index = {level: code for code, level in enumerate(variable.levels)}
    if not index.keys() >= set(labels.levels):
        # A file of new rows may give as the number 7 what was the text "7".
        loose = {_loose(level): code for level, code in index.items()}
        if len(loose) == len(index):
            differs = (each for each in labels.levels if isinstance(each, str) != isinstance(variable.levels[0], str))
            index = {each: loose[_loose(each)] for each in differs if _loose(each) in loose} | index
    level = np.array([*(index.get(each, -1) for each in labels.levels), 0])
    if (
        level.min() < 0
        and (rows := (level < 0)[labels.codes] & (True if strangers.live is None else strangers.live)).any()
    ):
        first = labels.levels[labels.codes[rows.argmax()]]
        strangers.add(rows, f"column {variable.source.name!r} has the level {first!r}")
    return labels.codes, level if variable.shrunk else np.maximum(level, 0)


def _loose(level: Any) -> Any:
    try:
        return float({"true": 1, "false": 0}.get(str(level).lower(), level))
    except ValueError:
        return level
