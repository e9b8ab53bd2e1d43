"""A user's function as a value: equal code shares one compiled program, changed code does not.

JAX keys its cache on a function's identity. A fresh lambda would then compile again, and a
function whose closed-over value has changed would silently give the old answer. So the function
is traced on every call, and the trace's content is the key.

JAX also keeps, by identity, the traces of helpers under `jit`, `lax.scan`, `cond` and the like.
A function that has such a helper is traced in a context of its own, where none of them is found.
"""

import hashlib
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import jax_internals
from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.forks import require_working_jax

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr

# JAX reuses a trace only under the value of this context that it was made under.
cache_context = jax.make_user_context(None)

_ADVICE = {
    jax.errors.TracerArrayConversionError: "calls NumPy on a traced value; use jax.numpy, as in jnp.exp",
    jax.errors.TracerBoolConversionError: (
        "branches in Python on a traced value; use jnp.where(condition, a, b) for `if`, "
        "and jnp.maximum or jnp.minimum for max or min"
    ),
    jax.errors.ConcretizationTypeError: (
        "turns a traced value into a Python number; use jax.numpy in place of math, float() and int()"
    ),
    jax.errors.TracerIntegerConversionError: (
        "uses a traced value as a Python integer; index a jnp.asarray(...) with it instead"
    ),
}


@dataclass(frozen=True)
class _Program:
    jaxpr: "Jaxpr" = field(compare=False)
    key: tuple
    context: object = field(compare=False)  # the value of `cache_context` that it was traced under
    # Equal to no other trace's. The jaxpr may refer to a small array of the user's, which can change later.
    identity: object = field(compare=False, default_factory=object)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:  # each compiled call asks for it
        return hash(self.key)

    @cached_property
    def text(self) -> str:
        """The key with no memory addresses, so that it is the same in any process."""
        return re.sub("0x[0-9a-f]{6,}", "", repr(self.key))


@pytree
class Traced:
    """A traced function that returns one array. The arrays it closed over are passed as data."""

    constants: list[Array]
    program: _Program = static()

    def __call__(self, *args: PyTree, **named: PyTree) -> jax.Array:
        with cache_context(self.program.context):  # a custom derivative's helpers are traced only now
            return jax_internals.evaluate(self.program.jaxpr, self.constants, jax.tree.leaves((args, named)))

    @property
    def shape(self) -> tuple[int, ...]:
        return jax_internals.output_shape(self.program.jaxpr)

    def cells(self) -> int:
        """Return the size of its largest array, computed or closed over, as a measure of the work in one call."""
        return max([jax_internals.largest_value(self.program.jaxpr), *map(np.size, self.constants)])

    def digest(self) -> str:
        """Return a hash of the code and of the arrays that it closed over."""
        content = repr((self.program.text, list(map(jax_internals.array_key, self.constants))))
        return hashlib.blake2b(content.encode(), digest_size=16).hexdigest()

    def is_quadratic(self) -> bool:
        """Return whether the code is a polynomial of degree two or less in its first argument."""
        return jax_internals.is_quadratic(self.program.jaxpr, len(self.constants))

    def is_piecewise(self) -> bool:
        """Return whether the code chooses between branches, so that it may have a kink."""
        return jax_internals.is_piecewise(self.program.jaxpr)


def trace(name: str, function: Callable[..., PyTree], /, *args: PyTree, **named: PyTree) -> Traced:
    """Trace `function` at arrays of these shapes. `name` is what an error calls it."""
    require_working_jax()
    # A new context makes JAX trace its own functions again too, which takes 4 to 80 times as long.
    with suppress(Exception):  # an old trace of a helper may not even suit today's shapes
        traced = _trace_once(name, function, args, named)
        if not jax_internals.has_foreign_call(traced.program.jaxpr):
            return traced
    with cache_context(object()):
        return _trace_once(name, function, args, named)


def _trace_once(name: str, function: Callable[..., PyTree], args: tuple, named: dict) -> Traced:
    def fresh(args: tuple, named: dict) -> Array:  # a new object each time, or JAX reuses a stale trace
        result = function(*args, **named)
        if result is None or isinstance(result, tuple | list | dict):
            raise InputError(f"{name} must return one number, not {type(result).__name__}")
        if jnp.iscomplexobj(result):
            raise InputError(f"{name} must return a real number, not a complex one")
        return result

    try:
        closed = jax.make_jaxpr(fresh)(args, named)
    except tuple(_ADVICE) as error:
        advice = next(text for kind, text in _ADVICE.items() if isinstance(error, kind))
        raise InputError(f"{name} {advice}") from error
    # The cache must not keep the user's own arrays alive: JAX ties each to one precision while it does.
    jaxpr = jax_internals.without_constants(closed)
    constants = [np.asarray(each).view() if isinstance(each, np.ndarray) else each for each in closed.consts]
    return Traced(constants, _Program(jaxpr, jax_internals.content_key(jaxpr), cache_context.value))


def mismatch(function: Callable[..., PyTree], /, *args: object, **named: object) -> str:
    """Say why these arguments do not suit the function's signature; nothing if they do, or if it has none."""
    try:
        inspect.signature(function).bind(*args, **named)
    except TypeError as error:
        return str(error)
    except ValueError:
        pass
    return ""
