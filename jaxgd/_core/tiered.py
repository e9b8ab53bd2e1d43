"""The choice between interpreting a JAX function and compiling it.

Compiling takes from a twentieth of a second to several seconds, which is longer than most fits. So a function is
interpreted unless the calls that a fit is expected to make would take longer than that. The two ways round
differently. So the choice rests on the code and the shapes alone, never on a clock or on what is already compiled.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import NamedTuple

import jax
import numpy as np

from jaxgd._core import devices
from jaxgd._core.backend import PyTree, to_host
from jaxgd._core.interpreter import Program, UnsupportedError, has_plain_type
from jaxgd._core.jax_internals import inside_transformation
from jaxgd._core.jit import MOST_PROGRAMS, jit

# Calls to expect. The first is several fits' worth, so that repeated fits lose little by not compiling.
CALLS_IN_A_FIT = 40
FEW_CALLS = 8
# Seconds on two cores of a CPU.
_COMPILING = 0.05
_COMPILING_A_STEP = 6e-4
_INTERPRETING_A_STEP = 1.2e-6
_INTERPRETING_A_CELL = 1.2e-9


class _Traced(NamedTuple):
    program: Program
    structure: jax.tree_util.PyTreeDef  # of the result


def interpreted[T](
    function: Callable[..., T], shared: tuple, by_row: tuple = (), calls: float = CALLS_IN_A_FIT, **static: PyTree
) -> T | None:
    """Return `function(*shared, *by_row, **static)` by NumPy; None if it should be compiled, for so many `calls`.

    The arrays of `by_row` have rows along their last axis. If there are any, the function must treat each row on its
    own, and return arrays of the same kind.
    """
    leaves, structure = jax.tree.flatten((shared, by_row))
    if inside_transformation() or devices.on_accelerator() or not all(map(_is_readable, leaves)):
        return None
    n_shared = len(leaves) - len(jax.tree.leaves(by_row))
    arrays = [np.asarray(leaf)[..., None] for leaf in leaves[:n_shared]]
    arrays += [np.asarray(leaf)[..., None, :] for leaf in leaves[n_shared:]]
    n_rows = arrays[-1].shape[-1] if by_row else 1
    types = tuple((array.shape[:-1], array.dtype) for array in arrays)
    traced = _traced(function, tuple(static.items()), structure, types)
    if traced is None or _compiling_pays(traced.program, n_rows, calls):
        return None
    outputs = traced.program(arrays)
    if not by_row:
        return traced.structure.unflatten(np.array(output[..., 0])[()] for output in outputs)
    outputs = [output if output.shape[-1] == n_rows else output.repeat(n_rows, -1) for output in outputs]
    return traced.structure.unflatten(output[..., 0, :] for output in outputs)


def _is_readable(leaf: object) -> bool:
    """Return whether it is on the host, and of a type that the interpreter takes."""
    if isinstance(leaf, jax.Array):
        return has_plain_type(leaf) and not devices.is_resident(leaf)
    return has_plain_type(np.asarray(leaf))


def _compiling_pays(program: Program, n_rows: int, calls: float) -> bool:
    one_call = _INTERPRETING_A_STEP * len(program.steps) + _INTERPRETING_A_CELL * program.cells * n_rows
    return calls * one_call > _COMPILING + _COMPILING_A_STEP * len(program.steps)


@lru_cache(maxsize=2 * MOST_PROGRAMS)
def _traced(function: Callable, static: tuple, structure: jax.tree_util.PyTreeDef, types: tuple) -> _Traced | None:
    def call(*leaves: PyTree) -> PyTree:
        shared, by_row = structure.unflatten(leaves)
        return function(*shared, *by_row, **dict(static))

    closed, result = jax.make_jaxpr(call, return_shape=True)(*(jax.ShapeDtypeStruct(*each) for each in types))
    try:
        return _Traced(Program.of(closed), jax.tree.structure(result))
    except UnsupportedError:
        return None


def tiered[**P, T](
    function: Callable[P, T], rows_from: int | None = None, calls: float = FEW_CALLS, static: tuple[str, ...] = ()
) -> Callable[P, T]:
    """Interpret `function` or compile it. Its results are NumPy's, unless it is traced.

    Positional arguments from the index `rows_from` are the `by_row` of `interpreted`. Those by name must be `static`.
    """
    compiled = jit(function, elementwise=rows_from is not None, static_argnames=static)

    @wraps(function)
    def call(*args: P.args, **named: P.kwargs) -> T:
        split = len(args) if rows_from is None else rows_from
        found = interpreted(function, args[:split], args[split:], calls, **named)
        return to_host(compiled(*args, **named)) if found is None else found

    return call
