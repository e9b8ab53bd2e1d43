"""A user's function as a value: equal code shares one compiled program, changed code does not.

JAX keys its cache on a function's identity. A fresh lambda would then compile again, and a
function whose closed-over value has changed would silently give the old answer. So the function
is traced on every call, and the trace's content is the key.

JAX also keeps, by identity, the traces of helpers under `jit`, `lax.scan`, `cond` and the like.
A function that has such a helper is traced in a context of its own, where none of them is found.
Only a function that may be adaptive is not traced again, while its `fingerprint` stays the same.

The first argument, and any that go by name, are the parameters: those that solvers differentiate in.
"""

import inspect
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import derivatives, jax_internals, primitives
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.fingerprint import fingerprint
from jaxgd._core.forks import require_working_jax
from jaxgd._core.packing import real_parts
from jaxgd._core.traced import Inputs, Program, Traced, cache_context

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


# With these and the interpreter's operations, JAX has every derivative, so none need be tried.
_REGULAR = frozenset(
    {"jit", "custom_jvp_call", "scan", "cond", "gather", "scatter", "scatter-add", "dynamic_slice", "sort", "argmax"}
    | {"dynamic_update_slice", "conv_general_dilated", "cholesky", "triangular_solve", "lu", "custom_linear_solve"}
    | primitives.IDENTITIES
)
_LEAST_SIZE = 1e-2  # of a parameter's start, or of 1 if that is 0: the smallest size that a difference is relative to
_KEPT_TRACES = 8


class _Call(NamedTuple):
    """A function, and arguments of the shapes to trace it at."""

    name: str  # what an error calls it
    function: Callable[..., PyTree]
    args: tuple
    named: dict
    any_result: bool = False  # it may return a pytree, or complex numbers


_kept = deque[tuple[object, Traced]](maxlen=_KEPT_TRACES)


def trace(name: str, function: Callable[..., PyTree], /, *args: PyTree, **named: PyTree) -> Traced:
    """Trace `function`, which returns one real array, at arrays of these shapes. `name` is what an error calls it."""
    return _trace(_Call(name, function, args, named))


def trace_any(name: str, function: Callable[..., PyTree], *args: PyTree, is_narrow: bool = False) -> Traced:
    """Trace a function that may return any pytree, of complex numbers too. If `is_narrow`, do it in float32."""
    return _trace(_Call(name, function, args, {}, any_result=True), is_narrow)


def _trace(call: _Call, is_narrow: bool = False) -> Traced:
    require_working_jax()
    identity = _identity(call, is_narrow) if _kept else None
    traced = next((kept for key, kept in list(_kept) if key == identity), None)
    if traced is None:
        traced = _trace_afresh(call, is_narrow)
        if traced.program.accuracy.noise and (identity := _identity(call, is_narrow)) is not None:
            _kept.append((identity, traced.copied()))
    if traced.program.support.is_complete:
        return traced
    parameters = jax.tree.leaves((call.args[0], call.named))
    known = (
        np.abs(np.asarray(leaf)) if isinstance(leaf, np.ndarray | np.generic) else np.zeros(leaf.shape)
        for leaf in parameters
    )
    sizes = np.concatenate(list(map(np.ravel, known)), dtype=float)
    return replace(traced, least_sizes=_LEAST_SIZE * np.where(sizes > 0, sizes, 1))


def _identity(call: _Call, is_narrow: bool) -> object:
    """Return all that the trace depends on; None if that is not known."""
    if (state := fingerprint(call.function)) is None:
        return None
    leaves, structure = jax.tree.flatten((call.args, call.named))
    types = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
    return state, structure, types, call.any_result, is_narrow, jax.enable_x64.value


def _trace_afresh(call: _Call, is_narrow: bool) -> Traced:
    # A new context makes JAX trace its own functions again too, which takes 4 to 80 times as long.
    with suppress(Exception):  # an old trace of a helper may not even suit today's shapes
        closed, result = _jaxpr_of(call, is_narrow)
        if not jax_internals.has_foreign_call(closed.jaxpr):
            return _examined(call, closed, result, is_narrow)
    with cache_context(object()):
        try:
            return _examined(call, *_jaxpr_of(call, is_narrow), is_narrow)
        except (TypeError, ValueError) as error:
            if jax.enable_x64.value and not isinstance(error, InputError):
                with suppress(Exception):  # it may mix its own float32 arrays with ours, which loops and `lax` refuse
                    return _examined(call, *_jaxpr_of(call, not is_narrow), not is_narrow)
            raise


def _jaxpr_of(call: _Call, is_narrow: bool) -> tuple[PyTree, PyTree]:
    """Return the closed jaxpr, and the shapes of a result that is not one real array."""
    shapes = [None]

    def fresh(args: tuple, named: dict) -> Array:  # a new object each time, or JAX reuses a stale trace
        result = call.function(*args, **named)
        is_array = jax.tree_util.all_leaves([result])
        if is_array and not jnp.iscomplexobj(result):
            return result
        if not call.any_result or not jax.tree.leaves(result):
            kind = "a real number, not a complex one" if is_array else f"one number, not {type(result).__name__}"
            raise InputError(f"{call.name} must return {kind}")
        result = jax.tree.map(jnp.asarray, result)
        shapes[0] = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), result)
        return jnp.concatenate(real_parts(result))

    given = (call.args, call.named)
    if is_narrow:
        given = jax.tree.map(_narrowed, given)
    try:
        with jax.enable_x64(jax.enable_x64.value and not is_narrow):
            return jax.make_jaxpr(fresh)(*given), shapes[0]
    except tuple(_ADVICE) as error:
        advice = next(text for kind, text in _ADVICE.items() if isinstance(error, kind))
        raise InputError(f"{call.name} {advice}") from error


def _narrowed(leaf: PyTree) -> jax.ShapeDtypeStruct:
    with jax.enable_x64(False):
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True))


def _examined(call: _Call, closed: PyTree, result: PyTree, is_narrow: bool) -> Traced:
    """Return the trace with its key, and with what JAX can do with it."""
    # The cache must not keep the user's own arrays alive: JAX ties each to one precision while it does.
    jaxpr = jax_internals.without_constants(closed)
    constants = [np.asarray(each).view() if isinstance(each, np.ndarray) else each for each in closed.consts]
    inputs = Inputs.of(closed, call.args, call.named)
    program = Program(jaxpr, (), inputs, cache_context.value, is_narrow, result=result)
    is_regular = all(name in _REGULAR or primitives.is_known(name) for name in jax_internals.operations(jaxpr))
    vector_shapes = partial(_vector_shapes, inputs, constants)
    try:
        key = jax_internals.content_key(jaxpr)
    except Exception:  # a custom rule that refuses some tangents, say
        is_regular = False
        rules = derivatives.first_derivative_key(program.of_vector, vector_shapes())
        key = (jax_internals.content_key(jaxpr, with_rules=False), *rules)
    program = replace(program, key=key)
    if not is_regular:
        known = _known_support(program)
        if not known:
            known.append(derivatives.find_support(program.of_vector, vector_shapes()))
        program = replace(program, support=known[0])
    return Traced(constants, None, program)


def _vector_shapes(inputs: Inputs, constants: list[Array]) -> tuple:
    """Return the shapes of the arguments of `Program.of_vector`."""
    parameters, others = inputs.split(inputs.types)
    x = jax.ShapeDtypeStruct((sum(math.prod(each.shape) for each in parameters),), jnp.result_type(float))
    return x, [*(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in constants), *others]


@lru_cache(maxsize=64)
def _known_support(program: Program) -> list[derivatives.Support]:
    return []


def mismatch(function: Callable[..., PyTree], /, *args: object, **named: object) -> str:
    """Say why these arguments do not suit the function's signature; nothing if they do, or if it has none."""
    try:
        inspect.signature(function).bind(*args, **named)
    except TypeError as error:
        return str(error)
    except ValueError:
        pass
    return ""
