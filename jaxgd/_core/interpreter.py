"""A traced function, run by NumPy one operation at a time, so that nothing is compiled.

The trace is flattened to a list of steps, with constant folding, common subexpression elimination and dead code
elimination. Arrays carry a last axis for the batch (see `primitives`), so a trace of one row serves any number of rows.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxgd._core import jax_internals, primitives
from jaxgd._core.backend import PyTree
from jaxgd._core.primitives import Operation, Shape, Use

_CELL_KINDS = "biuf"  # of NumPy's types: not complex numbers or random keys


class UnsupportedError(Exception):
    """The trace has an operation or a type that only compiled code can handle."""


class _Step(NamedTuple):
    operation: Operation
    operands: tuple[int, ...]  # these, the result and `last_read` are places in a table of values
    result: int
    cells: int  # a measure of its work
    last_read: tuple[int, ...] = ()  # by this step, so that their memory can be freed


class _Value(NamedTuple):
    place: int
    held: Shape  # of the array there. It broadcasts to the shape that JAX gives the value, and is often smaller


@dataclass(frozen=True)
class Program:
    """A flattened trace. The table of values begins with the inputs."""

    table: list[np.ndarray | None]  # with only the constants filled in
    steps: list[_Step]
    outputs: list[int]
    cells: int  # that the steps compute for each member of a batch

    @classmethod
    def of(cls, closed: PyTree) -> "Program":
        """Flatten a closed jaxpr, or raise `UnsupportedError`."""
        builder = _Builder()
        inputs = [builder.variable(aval.shape) for aval in closed.in_avals]
        with np.errstate(all="ignore"):
            found = builder.inline(closed, inputs)
            outputs = [builder.in_full(value, aval.shape) for value, aval in zip(found, closed.out_avals, strict=True)]
        return builder.program([value.place for value in outputs])

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the outputs. They may be views of the inputs or of each other."""
        table: list = [*inputs, *self.table[len(inputs) :]]
        read = table.__getitem__
        with np.errstate(all="ignore"):
            for operation, operands, result, _, last_read in self.steps:
                table[result] = operation(*map(read, operands))
                for place in last_read:
                    table[place] = None
        return list(map(read, self.outputs))


class _Builder:
    def __init__(self) -> None:
        self._table: list[np.ndarray | None] = []
        self._steps: list[_Step] = []
        self._known: dict[Hashable, _Value] = {}

    def variable(self, held: Shape) -> _Value:
        self._table.append(None)
        return _Value(len(self._table) - 1, held)

    def _constant(self, array: np.ndarray) -> _Value:
        """Return the value of an array that has its batch axis already."""
        key = jax_internals.array_key(array)
        if key not in self._known:
            self._known[key] = self.variable(array.shape[:-1])
            self._table[-1] = array.copy()  # it may be the user's own
        return self._known[key]

    def _apply(
        self, key: Hashable, operation: Operation, operands: Sequence[_Value], held: Shape, cells: int = 0
    ) -> _Value:
        """Return the operation's result. `key` is equal for equal operations, and `cells` is any work beyond `held`."""
        places = tuple(operand.place for operand in operands)
        if (key, places) not in self._known:
            arrays = [self._table[place] for place in places]
            if all(array is not None for array in arrays):
                self._known[key, places] = self._constant(operation(*arrays))
            else:
                self._known[key, places] = self.variable(held)
                self._steps.append(_Step(operation, places, len(self._table) - 1, max(cells, math.prod(held))))
        return self._known[key, places]

    def in_full(self, value: _Value, shape: Shape) -> _Value:
        """Return the value held in its whole shape."""
        if value.held == shape:
            return value
        return self._apply(("broadcast", shape), primitives.broadcast(value.held, shape), [value], shape)

    def inline(self, code: PyTree, inputs: Sequence[_Value]) -> list[_Value]:
        """Add the steps of a jaxpr, and return its outputs."""
        jaxpr, constants = jax_internals.opened(code)
        _require_plain_types(constants)
        given = [*(self._constant(np.asarray(constant)[..., None]) for constant in constants), *inputs]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: PyTree) -> _Value:
            if jax_internals.is_literal(atom):
                return self._constant(np.asarray(atom.val, atom.aval.dtype)[..., None])
            return values[atom]

        for equation in jaxpr.eqns:
            results = self._results(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: PyTree, operands: list[_Value]) -> list[_Value]:
        name = equation.primitive.name
        if name in primitives.IDENTITIES:
            return operands
        if (callee := jax_internals.callee(equation)) is not None:
            return self.inline(callee, operands)
        types = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        if not equation.outvars or not primitives.is_known(name):
            raise UnsupportedError(name)
        _require_plain_types(types)
        shapes = [aval.shape for aval in types[: len(operands)]]
        uses = [
            Use(equation.params, shapes, aval.shape, aval.dtype, place)
            for place, aval in enumerate(types[len(operands) :])
        ]
        return [self._result(name, use, operands) for use in uses]

    def _result(self, name: str, use: Use, operands: list[_Value]) -> _Value:
        if name == "broadcast_in_dim":
            return self._aligned(operands[0], use)
        if (operation := primitives.operation(name, use)) is None:
            raise UnsupportedError(name)
        key = (name, repr(use.params), use.place)
        if primitives.is_elementwise(name):
            return self._apply(key, operation, operands, np.broadcast_shapes(*(value.held for value in operands)))
        whole = list(map(self.in_full, operands, use.shapes))
        return self._apply(key, operation, whole, use.shape, primitives.cells(name, use))

    def _aligned(self, value: _Value, use: Use) -> _Value:
        """Return the value with axes of length 1 added where NumPy would not add them itself."""
        axes = list(use.params["broadcast_dimensions"])
        if axes != sorted(axes):
            raise UnsupportedError("a broadcast that also transposes")
        held_axes = axes[len(axes) - len(value.held) :]  # the array may lack the leading ones
        lengths = dict(zip(held_axes, value.held, strict=True))
        first = held_axes[0] if held_axes else len(use.shape)
        held = tuple(lengths.get(axis, 1) for axis in range(first, len(use.shape)))
        return value if held == value.held else self._apply(("align", held), primitives.reshape(held), [value], held)

    def program(self, outputs: list[int]) -> Program:
        """Return the steps that these outputs need."""
        needed = set(outputs)
        steps = []
        for step in reversed(self._steps):
            if step.result in needed:
                steps.append(step._replace(last_read=tuple(set(step.operands) - needed)))
                needed.update(step.operands)
        table = [array if place in needed else None for place, array in enumerate(self._table)]
        return Program(table, steps[::-1], outputs, sum(step.cells for step in steps))


def has_plain_type(array: PyTree) -> bool:
    """Return whether its entries are truth values or real numbers of a type that NumPy has."""
    return isinstance(array.dtype, np.dtype) and array.dtype.kind in _CELL_KINDS


def _require_plain_types(arrays: Sequence[PyTree]) -> None:
    if not all(map(has_plain_type, arrays)):
        raise UnsupportedError
