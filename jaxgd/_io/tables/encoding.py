"""Which columns of a design matrix a table's variables become. A model keeps this, to predict."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from jaxgd._core.errors import InputError
from jaxgd._design.categorical import CategoricalMatrix, Factor
from jaxgd._io.tables.columns import Column, Labels, Level, Table, as_labels, missing_mask
from jaxgd._io.tables.expressions import Expression, Scope, Value, expression

UNSEEN = ("error", "reference", "nan")
_FEW_COLUMNS = 16  # more than this are searched for missing values as one matrix, rather than one by one

type Columns = Column | dict[str, np.ndarray]  # a spline or a tuple has several, by name


class Source(NamedTuple):
    """A column by its name, or an expression."""

    name: Hashable
    computed: bool = False

    @property
    def expression(self) -> Expression:
        """The parsed text of a computed source."""
        return expression(self.name)

    @property
    def columns(self) -> list:
        """The table's columns that it needs."""
        return self.expression.columns if self.computed else [self.name]

    @property
    def is_stateful(self) -> bool:
        """Whether it learns from the data, as a spline's knots do."""
        return self.computed and bool(self.expression.state_keys)

    def read(
        self,
        table: Table,
        mask: np.ndarray | None,
        state: dict[str, dict],
        learning: bool = False,
        on_unseen: Callable[[np.ndarray, str], None] | None = None,
    ) -> Columns:
        """Return its value in each row. An expression sees only the rows in `mask`, so that no other shapes it.

        `on_unseen` is told of the rows that lie outside a spline's range, with a description of the first.
        """
        if not self.computed:
            return table[self.name]
        if mask is not None and not mask.any():
            return np.zeros(table.rows)

        def column(name: str) -> Column:
            values = table[name]
            if mask is None:
                return values
            return values.take(mask) if isinstance(values, Labels) else values[mask]

        def on_outside(rows: np.ndarray, description: str) -> None:
            if on_unseen is not None:
                on_unseen(_scatter(rows, mask, table.rows), description)

        values = self.expression(Scope(column, state, learning, on_outside))
        return self._in_all_rows(values, mask, table.rows)

    def _in_all_rows(self, values: Value, mask: np.ndarray | None, rows: int) -> Columns:
        if isinstance(values, str):
            raise InputError(f"{self.name} is text, not a column")
        if isinstance(values, Labels):
            return values._replace(codes=_scatter(values.codes, mask, rows))
        if isinstance(values, dict):
            return {name: _scatter(part, mask, rows) for name, part in values.items()}
        return _scatter(values, mask, rows)


def _scatter(values: np.ndarray | np.generic, mask: np.ndarray | None, rows: int) -> np.ndarray:
    """Return a column with the values in the rows of `mask`, and zeros elsewhere."""
    if mask is None:
        return np.broadcast_to(values, rows)
    column = np.zeros(rows, values.dtype)
    column[mask] = values
    return column


class Variable(NamedTuple):
    """A number, a factor or a spline."""

    source: Source
    levels: list[Level] | None = None  # of a factor
    parts: list[str] | None = None  # of a spline

    @property
    def width(self) -> int:
        """The number of its columns, if none is left out."""
        columns = self.levels or self.parts
        return len(columns) if columns else 1

    @property
    def cell_levels(self) -> list[Level]:
        """Its levels in an interaction, where a number counts as an indicator."""
        return [0, 1] if self.levels is None else self.levels

    def column_names(self, skipped: int) -> list[str]:
        """Return a name for each column after the first `skipped`. As in patsy, "T." marks treatment coding."""
        name = self.source.name
        if self.levels is not None:
            prefix = "T." if skipped else ""
            return [f"{name}[{prefix}{level}]" for level in self.levels[skipped:]]
        if self.parts:
            return [f"{name}[{part}]" for part in self.parts[skipped:]]
        return [str(name)]


class Term(NamedTuple):
    """A product of variables."""

    variables: tuple[int, ...]
    reduced: tuple[bool, ...]  # for each, whether its first level, or a spline's first column, is left out
    owner: int  # the table's column or the formula's term that it comes from
    output: int = 0  # the one that it enters, if each has a formula of its own
    penalised: tuple[int, ...] = ()  # its factors in which a new level has no effect; in others, the first level's

    def skipped(self) -> Iterator[tuple[int, int]]:
        """Yield the index of each variable, and the number of its leading columns that are left out."""
        return zip(self.variables, map(int, self.reduced), strict=True)


def in_output(name: str, outputs: tuple[str, ...], index: int) -> str:
    """Return the name of a term or a column, with that of its output if each has a formula of its own."""
    return f"{name} ({outputs[index]})" if outputs else name


class SeenCells(NamedTuple):
    """The combinations of some variables' levels that the fit saw. Nothing determines the prediction for any other.

    A variable is a factor, or a number that was only ever 0 or 1.
    """

    variables: tuple[int, ...]
    seen: np.ndarray  # as flat indices into an array with an axis for each variable

    @classmethod
    def of(cls, crossed: dict[int, tuple], variables: list[Variable]) -> "SeenCells | None":
        """Return None if no combination is missing. `crossed` has each variable's level in each combination."""
        shape = []
        axes = []
        for index, levels in crossed.items():
            code_of = {level: code for code, level in enumerate(variables[index].cell_levels)}
            shape.append(len(code_of))
            axes.append([code_of[level] for level in levels])
        seen = np.unique(np.ravel_multi_index(tuple(axes), tuple(shape)))
        return None if len(seen) == math.prod(shape) else cls(tuple(crossed), seen)


class Encoded(NamedTuple):
    """A design matrix."""

    X: np.ndarray | CategoricalMatrix
    unknown: np.ndarray | None  # a mask of the rows that get no prediction


class _Coded(NamedTuple):
    """A factor in the table's own codes, which are not copied. A row's level or column is `lookup[codes[row]]`."""

    codes: np.ndarray
    lookup: np.ndarray  # -1 for none. The last entry is for a missing value


type _Values = _Coded | list[np.ndarray]  # a factor, or the columns of a number or a spline


class _Unseen(NamedTuple):
    """The handling of new rows that the fit saw nothing like, as `choice` (one of UNSEEN) says."""

    choice: str
    mask: np.ndarray | None  # the rows that count
    unknown: np.ndarray  # gains the rows that get no prediction

    def counted(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.mask is None else rows & self.mask

    def add(self, rows: np.ndarray, description: str, has_reference: bool = True) -> None:
        """Refuse or mark the rows of a mask. `description` is of the first of them."""
        if self.choice == "error":
            remedy = '"reference" or "nan"' if has_reference else '"nan"'
            raise InputError(
                f"{description} at row {rows.argmax()}, which the model was not fitted on. "
                f"To go on, set unseen to {remedy}"
            )
        if self.choice == "nan" or not has_reference:
            self.unknown[rows] = True


@dataclass(frozen=True, eq=False)
class Encoding:
    """The variables and terms of a model, with all that was learnt of them from the training rows."""

    variables: list[Variable]
    terms: list[Term]
    state: dict[str, dict] = field(default_factory=dict)  # what each transform has learnt
    offset: Source | None = None
    cells: list[SeenCells] = field(default_factory=list)  # of each unpenalised interaction that has an empty one
    outputs: tuple[str, ...] = ()  # their names, if each has a formula of its own. The terms are then in their order

    @cached_property
    def inputs(self) -> list:
        """The table's columns that the design needs."""
        return list(dict.fromkeys(name for variable in self.variables for name in variable.source.columns))

    @cached_property
    def is_plain(self) -> bool:
        """Whether the design is just the inputs, side by side."""
        as_given = all(each.levels is None and not each.source.computed for each in self.variables)
        in_order = [term.variables for term in self.terms] == [(i,) for i in range(len(self.variables))]
        return as_given and in_order and not self.outputs

    @cached_property
    def names(self) -> list:
        """The name of each column of the design. Within a term, the first variable changes fastest."""
        if self.is_plain:
            return self.inputs
        names = []
        for term in self.terms:
            words = [self.variables[index].column_names(skipped) for index, skipped in term.skipped()]
            products = (":".join(reversed(each)) for each in itertools.product(*reversed(words)))
            names += [in_output(name, self.outputs, term.output) for name in products]
        return names

    @cached_property
    def widths(self) -> list[int]:
        """The number of columns of each term."""
        if self.is_plain:
            return [1] * len(self.terms)
        return [
            math.prod(self.variables[index].width - skipped for index, skipped in term.skipped()) for term in self.terms
        ]

    @cached_property
    def widths_by_output(self) -> dict[str, int]:
        """The number of columns of each output, if each has a formula of its own."""
        return {
            name: sum(width for term, width in zip(self.terms, self.widths, strict=True) if term.output == output)
            for output, name in enumerate(self.outputs)
        }

    def encode(self, table: Table, mask: np.ndarray | None = None, unseen: str = "error") -> Encoded:
        """Return the design for a table. Rows outside `mask` may come out as anything."""
        table.require(self.inputs)
        if self.is_plain and self.inputs and table.plain.issuperset(self.inputs):
            return Encoded(table.matrix(self.inputs), None)
        unseen_rows = _Unseen(unseen, mask, np.zeros(table.rows, bool))
        columns = [each.source.read(table, mask, self.state, on_unseen=unseen_rows.add) for each in self.variables]
        values = [_values(each, column, unseen_rows) for each, column in zip(self.variables, columns, strict=True)]
        for cells in self.cells:
            self._find_empty_cells(cells, values, unseen_rows)
        unknown = unseen_rows.unknown if unseen_rows.unknown.any() else None
        return Encoded(self._design(values, table.rows), unknown)

    def _design(self, values: list[_Values], rows: int) -> np.ndarray | CategoricalMatrix:
        """Return the terms' columns, which are dense unless there is a factor."""
        width = sum(self.widths)
        numbers: dict[int, np.ndarray] = {}
        factors = []
        first = 0
        for term, term_width in zip(self.terms, self.widths, strict=True):
            if not term_width:
                continue
            joint, numeric = self._split(term, values)
            for offset, product in _products(numeric):
                if joint is not None:
                    columns = np.where(joint.lookup < 0, width, first + offset + joint.lookup)
                    factors.append(Factor(joint.codes, columns, product))
                elif product is not None:
                    numbers[first + offset] = product
            first += term_width
        if factors:
            return CategoricalMatrix((rows, width), numbers, factors)
        X = np.empty((rows, width), order="F")
        for column, product in numbers.items():
            X[:, column] = product
        return X

    def _split(self, term: Term, values: list[_Values]) -> tuple[_Coded | None, list[dict[int, np.ndarray]]]:
        """Return a term's factors crossed into one, and the columns of each of its other variables.

        Both go by their offset among the term's columns, and the offsets of a product add up.
        """
        joint = None
        numeric = []
        stride = 1
        for index, skipped in term.skipped():
            value = values[index]
            if isinstance(value, _Coded):
                level = value.lookup if index in term.penalised else np.maximum(value.lookup, 0)
                offsets = np.where(level < skipped, -1, (level - skipped) * stride)
                factor = _Coded(value.codes, offsets)
                joint = factor if joint is None else _crossed(joint, factor)
            else:
                numeric.append({part * stride: column for part, column in enumerate(value[skipped:])})
            stride *= self.variables[index].width - skipped
        return joint, numeric

    def _find_empty_cells(self, cells: SeenCells, values: list[_Values], unseen: _Unseen) -> None:
        variables = [self.variables[index] for index in cells.variables]
        shape = tuple(len(variable.cell_levels) for variable in variables)
        for side in (0, 1):  # a number that is neither 0 nor 1 needs the cells on both sides
            codes = tuple(_cell_codes(values[index], side) for index in cells.variables)
            empty = unseen.counted(~np.isin(np.ravel_multi_index(codes, shape), cells.seen))
            if empty.any():
                row = empty.argmax()
                cell = ", ".join(
                    f"{variable.source.name} = {variable.cell_levels[code[row]]!r}"
                    for variable, code in zip(variables, codes, strict=True)
                )
                unseen.add(empty, f"the combination {cell} occurs", has_reference=False)


def _crossed(first: _Coded, second: _Coded) -> _Coded:
    """Return the interaction of two factors, with a code for each pair of theirs."""
    # The remainder turns the code -1, of a missing value, into that of the last entry.
    first_codes = first.codes.astype(np.int64) % len(first.lookup)
    second_codes = second.codes.astype(np.int64) % len(second.lookup)
    has_no_column = (first.lookup[:, None] < 0) | (second.lookup < 0)
    offsets = np.where(has_no_column, -1, first.lookup[:, None] + second.lookup)
    return _Coded(first_codes * len(second.lookup) + second_codes, offsets.ravel())


def _products(numeric: list[dict[int, np.ndarray]]) -> Iterator[tuple[int, np.ndarray | None]]:
    """Yield the offset and the values of each product of one column from every variable. None stands for ones."""
    for chosen in itertools.product(*(variable.items() for variable in numeric)):
        columns = [column for _, column in chosen]
        product = reduce(lambda a, b: np.multiply(a, b, dtype=float), columns) if columns else None
        yield sum(offset for offset, _ in chosen), product


def missing_masks(table: Table, names: list) -> dict[Hashable, np.ndarray]:
    """Return, for each of these columns that has a missing value, a mask of the rows where it has."""
    table.require(names)
    if len(names) > _FEW_COLUMNS and table.plain.issuperset(names) and missing_mask(table.matrix(names)) is None:
        return {}
    return {name: mask for name in names if (mask := missing_mask(table[name])) is not None}


def _cell_codes(values: _Values, side: int) -> np.ndarray:
    """Return each row's index into `Variable.cell_levels`, or `side` for a number that is not among them."""
    if isinstance(values, _Coded):
        return np.maximum(values.lookup, 0)[values.codes]
    other_side = 1 - side
    return np.where(values[0] == other_side, other_side, side)


def _values(variable: Variable, columns: Columns, unseen: _Unseen) -> _Values:
    """Return what was read for a variable, in the form that the variable had in the fit."""
    if variable.levels is not None:
        return _recoded(variable, as_labels(columns), unseen)  # type: ignore[arg-type]  # a factor is one column
    if variable.parts and isinstance(columns, dict):
        return [columns[part] for part in variable.parts]
    numbers = as_numbers(variable.source.name, columns)
    return [numbers] * variable.width  # a spline reads as one column of zeros if no row counts


def as_numbers(name: Hashable, values: Columns) -> np.ndarray:
    """Return one column of numbers. It may have levels of text, so long as no row uses them."""
    if isinstance(values, dict):
        raise InputError(f"{name} has several columns, where one is needed")
    if not isinstance(values, Labels):
        return values
    for code in values.used_codes():
        level = values.levels[code]
        if isinstance(level, str):
            raise InputError(
                f"column {name!r} must hold numbers, but holds {level!r} at row {np.argmax(values.codes == code)}"
            )
    numbers = [np.nan if isinstance(level, str) else level for level in values.levels]
    return np.array([*numbers, np.nan])[values.codes]


def as_offset(name: Hashable, values: Columns) -> np.ndarray:
    """Return a column, or for an expression such as "log(exposure), 0", one for each output."""
    if isinstance(values, dict):
        return np.column_stack([as_numbers(name, part) for part in values.values()])
    return as_numbers(name, values)


def _recoded(variable: Variable, labels: Labels, unseen: _Unseen) -> _Coded:
    """Return a factor with the index of the model's level for each of the table's; -1 for a new one."""
    assert variable.levels is not None
    index_of = _level_indices(variable.levels, labels.levels)
    index = np.array([*(index_of.get(level, -1) for level in labels.levels), 0])
    if index.min() < 0:
        rows = unseen.counted((index < 0)[labels.codes])
        if rows.any():
            level = labels.levels[labels.codes[rows.argmax()]]
            unseen.add(rows, f"column {variable.source.name!r} has the level {level!r}")
    return _Coded(labels.codes, index)


def _level_indices(known: list[Level], given: list[Level]) -> dict[Level, int]:
    """Return a map to the index in `known`. A file of new rows may give as the number 7 what was the text "7"."""
    exact = {level: index for index, level in enumerate(known)}
    if exact.keys() >= set(given):
        return exact
    loose = {_as_number(level): index for level, index in exact.items()}
    if len(loose) < len(exact):  # "7" and "07" are both levels, so a number could be either
        return exact
    of_other_type = (level for level in given if isinstance(level, str) != isinstance(known[0], str))
    return {level: loose[_as_number(level)] for level in of_other_type if _as_number(level) in loose} | exact


def _as_number(level: Level) -> Level:
    """Return a level as a float if it reads as a number or a truth value; else as it is."""
    try:
        return float({"true": 1, "false": 0}.get(str(level).lower(), level))
    except ValueError:
        return level
