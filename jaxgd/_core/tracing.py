"""A user's function as a value: equal code shares one compiled program, changed code does not.

JAX keys its cache on a function's identity. A fresh lambda would then compile again, and a
function whose closed-over value has changed would silently give the old answer. So the function
is traced on every call, and the trace's content is the key.

JAX also keeps, by identity, the traces of helpers under `jit`, `lax.scan`, `cond` and the like.
A function that has such a helper is traced in a context of its own, where none of them is found.
Only a function that may be adaptive is not traced again, while its `fingerprint` stays the same.

The first argument, and any that go by name, are the parameters: those that solvers differentiate in.
"""

import hashlib
import inspect
import math
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import derivatives, jax_internals, primitives, tolerances
from jaxgd._core.arrays import epsilon, pytree, static
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.fingerprint import fingerprint
from jaxgd._core.forks import require_working_jax
from jaxgd._core.packing import Packing, from_real_parts, real_parts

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


# With these and the interpreter's operations, JAX has every derivative, so none need be tried.
_REGULAR = frozenset(
    {"jit", "custom_jvp_call", "scan", "cond", "gather", "scatter", "scatter-add", "dynamic_slice", "sort", "argmax"}
    | {"dynamic_update_slice", "conv_general_dilated", "cholesky", "triangular_solve", "lu", "custom_linear_solve"}
    | primitives.IDENTITIES
)
_LEAST_SIZE = 1e-2  # of a parameter's start, or of 1 if that is 0: the smallest size that a difference is relative to
_KEPT_TRACES = 8


class _Inputs(NamedTuple):
    """The leaves of a trace's arguments."""

    types: tuple[jax.ShapeDtypeStruct, ...]
    is_parameter: tuple[bool, ...]

    @classmethod
    def of(cls, closed: PyTree, args: tuple, named: dict) -> "_Inputs":
        counts = [len(jax.tree.leaves(part)) for part in (args[0], args[1:], named)]
        types = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in closed.in_avals[-sum(counts) :])
        return cls(types, tuple(np.repeat([True, False, True], counts).tolist()))

    def split(self, leaves: PyTree) -> tuple[list, list]:
        """Return the parameters, and the others."""
        marked = list(zip(leaves, self.is_parameter, strict=True))
        return [leaf for leaf, mark in marked if mark], [leaf for leaf, mark in marked if not mark]


@dataclass(frozen=True)
class _Program:
    jaxpr: "Jaxpr" = field(compare=False)
    key: tuple
    inputs: _Inputs = field(compare=False)
    context: object = field(compare=False)  # the value of `cache_context` that it was traced under
    is_narrow: bool = False  # it was traced with x64 off, whatever the caller's setting
    support: derivatives.Support = derivatives.Support()  # noqa: RUF009
    # The shapes of a result that is a pytree or complex. The code returns its `real_parts` as one vector.
    result: PyTree = field(compare=False, default=None)
    # Equal to no other trace's. The jaxpr may refer to a small array of the user's, which can change later.
    identity: object = field(compare=False, default_factory=object)

    def run(self, constants: list[Array], leaves: list[Array]) -> jax.Array:
        if self.is_narrow:
            leaves = [jnp.asarray(leaf, each.dtype) for leaf, each in zip(leaves, self.inputs.types, strict=True)]
        with cache_context(self.context):  # a custom derivative's helpers are traced only now
            return jax_internals.evaluate(self.jaxpr, constants, leaves)

    def of_vector(self, x: Array, others: list[Array]) -> Array:
        """Return the flat result of the flat parameters. `others` are the constants, and then the other leaves."""
        n_constants = len(others) - self.inputs.is_parameter.count(False)
        parameters = iter(Packing.of(self.inputs.split(self.inputs.types)[0]).unpack(x))
        rest = iter(others[n_constants:])
        leaves = [next(parameters if mark else rest) for mark in self.inputs.is_parameter]
        leaves = [jnp.asarray(leaf, each.dtype) for leaf, each in zip(leaves, self.inputs.types, strict=True)]
        return self.run(others[:n_constants], leaves).ravel().astype(x.dtype)

    @cached_property
    def accuracy(self) -> tolerances.Accuracy:
        noise = tolerances.ADAPTIVE_NOISE if jax_internals.may_be_adaptive(self.jaxpr) else 0.0
        return tolerances.Accuracy(jax_internals.coarsest_epsilon(self.jaxpr), noise)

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
    least_sizes: Array | None  # of the flat parameters, if some derivative is taken from differences
    program: _Program = static()

    def __call__(self, *args: PyTree, **named: PyTree) -> jax.Array:
        program = self.program
        leaves = jax.tree.leaves((args, named))
        if self.least_sizes is None:
            return program.run(self.constants, leaves)
        parameters, others = program.inputs.split(leaves)
        x = jnp.concatenate(list(map(jnp.ravel, parameters)), dtype=float)
        step = max(program.accuracy.epsilon, epsilon(x)) ** (1 / 3)
        function = derivatives.completed(program.of_vector, program.support, step)
        return jnp.reshape(function(x, jnp.asarray(self.least_sizes, x.dtype), [*self.constants, *others]), self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return jax_internals.output_shape(self.program.jaxpr)

    def restored(self, output: np.ndarray) -> PyTree:
        """Return what the function itself would have, given the output of a call."""
        return output if self.program.result is None else from_real_parts(output, self.program.result)

    def copied(self) -> "Traced":
        """Return it with its own arrays, since the user may write to one that the function closes over."""
        constants = [np.array(each) if isinstance(each, np.ndarray) else each for each in self.constants]
        return replace(self, constants=constants)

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
    inputs = _Inputs.of(closed, call.args, call.named)
    program = _Program(jaxpr, (), inputs, cache_context.value, is_narrow, result=result)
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


def _vector_shapes(inputs: _Inputs, constants: list[Array]) -> tuple:
    """Return the shapes of the arguments of `_Program.of_vector`."""
    parameters, others = inputs.split(inputs.types)
    x = jax.ShapeDtypeStruct((sum(math.prod(each.shape) for each in parameters),), jnp.result_type(float))
    return x, [*(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in constants), *others]


@lru_cache(maxsize=64)
def _known_support(program: _Program) -> list[derivatives.Support]:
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
