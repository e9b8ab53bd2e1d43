"""All that a plain Python function's result can depend on, as a value, so that it need not be traced again.

Only what is certain is described: code, numbers, text, plain containers, and the mathematics of JAX, NumPy and
`math`. A function that can reach anything else has no fingerprint. That includes arrays, which a trace would share.
"""

import dis
import math
from collections.abc import Hashable
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

MOST_PARTS = 300

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_BUILT_IN = frozenset("abs bool enumerate float int len list max min pow range sum tuple zip".split())  # noqa: SIM905
_LIBRARIES = (jnp, jax.nn, jax.lax, special, math)
# Ways from those libraries to files, settings and hidden state.
_IMPURE = ("_", "random", "load", "from", "genfrom", "memmap", "empty", "lib", "config", "debug", "get", "default")


class _UnknownError(Exception):
    pass


def fingerprint(value: Any) -> Hashable | None:
    parts: list[Any] = []
    try:
        _describe(value, parts)
    except Exception:  # an object's own __getattr__ may raise anything, as may a variable that has no value yet
        return None
    return tuple(parts)


def _describe(value: Any, parts: list[Any]) -> None:
    kind: Any = type(value)
    held: Any = ()
    if len(parts) > MOST_PARTS:
        raise _UnknownError
    if kind in _PLAIN:
        parts.append((kind, repr(value) if kind in (float, complex) else value))  # -0.0 == 0.0
    elif kind in (tuple, list, dict):
        parts.append((kind, len(value)))
        held = value.items() if kind is dict else value
    elif issubclass(kind, np.number | np.bool_):
        parts.append((kind, value.tobytes()))
    elif kind is jax.tree_util.PyTreeDef:
        node, keys = value.node_data() or (None, None)
        if node not in (None, type(None), tuple, list, dict):  # any other has methods
            raise _UnknownError
        parts.append((kind, node, value.num_nodes))
        held = keys, *value.children()
    elif _is_mathematics(value):
        parts.append(value)
    elif kind is partial:
        parts.append(kind)
        held = value.func, value.args, value.keywords, vars(value)
    elif kind is FunctionType:
        parts.append(value.__code__)
        held = value.__defaults__, value.__kwdefaults__, vars(value), *_surroundings(value)
    else:
        raise _UnknownError
    for each in held:
        _describe(each, parts)


def _is_mathematics(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value in (jax, np, jax.scipy, *_LIBRARIES)
    name = getattr(value, "__name__", None)
    if not isinstance(name, str) or name.startswith(_IMPURE):
        return False
    return any(vars(library).get(name) is value for library in _LIBRARIES)


def _surroundings(function: FunctionType) -> tuple[list, dict]:
    """The values that it closes over, and the globals that it reads."""
    names, space = _globals_read(function.__code__), function.__globals__
    if names is None or not all(name in space or name in _BUILT_IN for name in names):
        raise _UnknownError
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return cells, {name: space[name] for name in names if name in space}


@lru_cache(maxsize=256)
def _globals_read(code: CodeType) -> tuple[str, ...] | None:
    """None if the code imports, assigns to a global, or asks for an attribute that may be impure."""
    names = []
    for step in dis.get_instructions(code):
        impure = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval.startswith(_IMPURE)
        if impure or step.opname in ("IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_BUILD_CLASS"):
            return None
        if step.opname == "LOAD_GLOBAL":
            names.append(step.argval)
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        if (more := _globals_read(inner)) is None:
            return None
        names += more
    return tuple(dict.fromkeys(names))
