"""All that a Python function can read, as a value. While that is equal, so is the function's trace.

Tracing an ODE solver takes a second, and gives callbacks that equal no earlier ones, so it would be compiled each time.
A fingerprint spares both. There is none for a function that reaches anything which is not known to be pure.
"""

import builtins
import dis
import enum
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType

import jax
import numpy as np

from jaxgd._core.jax_internals import array_key, is_traced

_PURE_PACKAGES = frozenset(
    {"jax", "jaxlib", "jaxgd", "diffrax", "equinox", "lineax", "optimistix", "numpy", "scipy", "math", "functools"}
)
_PURE_BUILTINS = frozenset(
    {"abs", "all", "any", "bool", "complex", "dict", "divmod", "enumerate", "float", "int", "isinstance", "len", "list"}
    | {"map", "max", "min", "pow", "range", "reversed", "round", "slice", "sorted", "str", "sum", "tuple", "zip"}
)
# What NumPy and SciPy call the things that read a file or a hidden random state.
_IMPURE_NAMES = frozenset({"random", "rvs", "io", "load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap"})
_ATOMS = (type(None), type(...), bool, int, str, bytes, range, enum.Enum, np.dtype, np.ufunc, jax.tree_util.PyTreeDef)
_MOST_CELLS = 1 << 22  # of one array, which is hashed
_MOST_OBJECTS = 2000


class _OpaqueError(Exception):
    """Something may change in a way that cannot be seen."""


def fingerprint(function: object) -> object:
    """Return a value that changes with the function's code, defaults, closure and globals; or None."""
    try:
        return _Walk().of(function)
    except (_OpaqueError, RecursionError):
        return None


def _is_pure(module: str | None) -> bool:
    parts = (module or "").split(".")
    return parts[0] in _PURE_PACKAGES and _IMPURE_NAMES.isdisjoint(parts)


class _Walk:
    def __init__(self) -> None:
        self._functions: dict[FunctionType, int] = {}  # those seen, in case they call each other
        self._count = 0

    def of(self, value: object) -> object:
        self._count += 1
        if self._count > _MOST_OBJECTS or is_traced(value):
            raise _OpaqueError
        if isinstance(value, _ATOMS):
            return type(value), value
        if isinstance(value, float | complex | np.generic | np.ndarray | jax.Array):
            if np.size(value) > _MOST_CELLS or getattr(value, "dtype", None) == np.dtype(object):
                raise _OpaqueError
            return type(value), array_key(value)  # type: ignore[arg-type]
        if type(value) in (list, dict) or isinstance(value, tuple):
            items = value.items() if isinstance(value, dict) else value
            return type(value), tuple(map(self.of, items))  # type: ignore[call-overload]
        return self._of_code(value)

    def _of_code(self, value: object) -> object:
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, partial):
            return self.of((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self.of((value.__func__, value.__self__))
        if isinstance(value, ModuleType | type):
            if not _is_pure(value.__module__ if isinstance(value, type) else value.__name__):
                raise _OpaqueError
            return value
        if not _is_pure(type(value).__module__):
            raise _OpaqueError
        if isinstance(value, jax.stages.Wrapped):
            return type(value), self.of(value.__wrapped__)  # type: ignore[attr-defined]
        if not hasattr(value, "__dict__"):
            raise _OpaqueError
        return type(value), self.of(vars(value))

    def _of_function(self, function: FunctionType) -> object:
        if function in self._functions:
            return self._functions[function]
        self._functions[function] = len(self._functions)
        try:
            closure = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # a variable that has no value yet
            raise _OpaqueError from None
        if _is_pure(function.__globals__.get("__name__")):
            return function.__code__, self.of(closure)
        read = [function.__globals__.get(name, ...) for name in _globals_read(function.__code__, function.__globals__)]
        return function.__code__, self.of(
            (closure, read, function.__defaults__, function.__kwdefaults__, vars(function))
        )


def _globals_read(code: CodeType, known: dict) -> Iterator[str]:
    """Yield the names of the globals that the code reads, with that of the functions inside it."""
    if not _IMPURE_NAMES.isdisjoint(code.co_names):
        raise _OpaqueError
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname == "IMPORT_NAME" and not _is_pure(name):
            raise _OpaqueError
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            if name not in known and hasattr(builtins, name) and name not in _PURE_BUILTINS:
                raise _OpaqueError
            yield name
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant, known)
