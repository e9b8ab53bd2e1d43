"""A user's function as a value: equal code shares one compiled program, changed code does not.

JAX keys its cache on a function's identity. A fresh lambda would then compile again, and a
function whose closed-over value has changed would silently give the old answer. So the function
is traced on every call, unless its fingerprint has been seen, and the trace's content is the key.

JAX also keeps, by identity, the traces of helpers under `jit`, `lax.scan`, `cond` and the like.
A function that has such a helper is traced in a context of its own, where none of them is found.
"""

import hashlib
import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgd.arrays import pytree, static
from jaxgd.compiling import inside_transformation
from jaxgd.errors import InputError
from jaxgd.fingerprint import fingerprint
from jaxgd.forks import require_working_jax
from jaxgd.xp import Array

# JAX reuses a trace only under the value of this context that it was made under.
cache_context = jax.make_user_context(None)
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep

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
    jaxpr: Any = field(compare=False)
    key: tuple
    context: object = field(compare=False)  # the value of `cache_context` that it was traced under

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

    def __call__(self, *args: Any, **named: Any) -> Array:
        with cache_context(self.program.context):  # a custom derivative's helpers are traced only now
            return jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves((args, named)))[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.program.jaxpr.outvars[0].aval.shape

    def digest(self) -> str:
        """Return a hash of the code and of the arrays that it closed over."""
        content = repr((self.program.text, [_digest(constant) for constant in self.constants]))
        return hashlib.blake2b(content.encode(), digest_size=16).hexdigest()

    def is_quadratic(self) -> bool:
        """Whether the code is a polynomial of degree two or less in its first argument."""
        jaxpr = self.program.jaxpr
        return _degrees(jaxpr, [1.0] + [0.0] * (len(jaxpr.invars) - 1))[0] <= 2

    def is_piecewise(self) -> bool:
        """Whether the code chooses between branches, so that it may have a kink."""
        return _chooses(self.program.jaxpr)


def _chooses(jaxpr: Any) -> bool:
    # A function with a derivative of its own, such as logaddexp, chooses only to keep its digits; relu aside.
    return any(
        eqn.primitive.name in ("max", "min", "abs", "select_n", "sign", "clamp", "cond", "reduce_max", "reduce_min")
        or (eqn.primitive.name == "jit" and _chooses(eqn.params["jaxpr"].jaxpr))
        or ("call_jaxpr" in eqn.params and "relu" in str(eqn.params["call_jaxpr"]))
        for eqn in jaxpr.eqns
    )


_TRACES: dict[Any, Traced] = {}
MOST_TRACES = 256
MOST_KEPT = 1 << 16  # bytes of constants in one


def trace(name: str, function: Callable[..., Any], /, *args: Any, **named: Any) -> Traced:
    """Trace `function` at arrays of these shapes. That takes longer than a small fit, so it is not repeated."""
    require_working_jax()
    leaves, structure = jax.tree.flatten((args, named))
    if inside_transformation() or (known := fingerprint((function, structure))) is None:
        return _trace(name, function, args, named)
    shapes = tuple((leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)) for leaf in leaves)
    key = known, shapes, jax.enable_x64.value, jax.default_matmul_precision.value
    if (found := _TRACES.get(key)) is None:
        found = _trace(name, function, args, named)
        if sum(np.size(each) * 8 for each in found.constants) <= MOST_KEPT:
            if len(_TRACES) >= MOST_TRACES:
                _TRACES.clear()
            _TRACES[key] = found
    return found


def _trace(name: str, function: Callable[..., Any], args: tuple, named: dict) -> Traced:
    # A new context makes JAX trace its own functions again too, which takes 4 to 80 times as long.
    with suppress(Exception):  # an old trace of a helper may not even suit today's shapes
        traced = _trace_once(name, function, args, named)
        if not _has_helper(traced.program.jaxpr):
            return traced
    with cache_context(object()):
        return _trace_once(name, function, args, named)


def _has_helper(jaxpr: Any) -> bool:
    """Whether any part of the trace may have come from JAX's cache of a function that is not JAX's own."""
    for eqn in jaxpr.eqns:
        is_call = eqn.primitive.name == "jit" or eqn.primitive.name.startswith(("custom_jvp", "custom_vjp"))
        for inner in core.jaxprs_in_params(eqn.params):
            if not (is_call and _JAX_FOLDER in (inner.debug_info.func_src_info or "")) or _has_helper(inner):
                return True
    return False


def _trace_once(name: str, function: Callable[..., Any], args: tuple, named: dict) -> Traced:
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
    jaxpr = closed.jaxpr.replace(constvars=closed.jaxpr.constvars)
    constants = [np.asarray(c).view() if isinstance(c, np.ndarray) else c for c in closed.consts]
    return Traced(constants, _Program(jaxpr, _key(jaxpr, with_rules=True), cache_context.value))


def mismatch(function: Callable[..., Any], /, *args: Any, **named: Any) -> str:
    """Why these arguments do not suit the function's signature; empty if they do, or if it has none."""
    try:
        inspect.signature(function).bind(*args, **named)
    except (TypeError, ValueError) as error:
        return str(error) if isinstance(error, TypeError) else ""
    return ""


def _key(jaxpr: Any, with_rules: bool) -> tuple:
    number = {var: index for index, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: Any) -> Any:
        return _digest(atom.val) if isinstance(atom, core.Literal) else number[atom]

    parts: list[Any] = [tuple(var.aval for var in number)]
    for eqn in jaxpr.eqns:
        if with_rules and eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
            settings = _rule_key(_SameRule(tuple(map(id, eqn.params.values())), eqn, jaxpr))
        else:
            settings = _settings(eqn, with_rules)
        parts.append((eqn.primitive, settings, tuple(map(name, eqn.invars))))
        for var in eqn.outvars:
            number[var] = len(number)
    return (*parts, tuple(map(name, jaxpr.outvars)))


def _settings(eqn: Any, with_rules: bool) -> tuple:
    if eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
        return (_frozen(eqn.params["call_jaxpr"], with_rules),)
    return tuple(_frozen(value, with_rules) for value in eqn.params.values())


def _frozen(value: Any, with_rules: bool) -> Any:
    if isinstance(value, core.ClosedJaxpr):
        return _key(value.jaxpr, with_rules), tuple(map(_digest, value.consts))
    if isinstance(value, core.Jaxpr):
        return _key(value, with_rules)
    if isinstance(value, tuple | list):
        return tuple(_frozen(item, with_rules) for item in value)
    return value


def _digest(constant: Any) -> tuple:
    array = np.asarray(jax.random.key_data(constant) if _is_random_key(constant) else constant)
    content = array.tobytes()
    return array.dtype, array.shape, content if len(content) <= 64 else hashlib.blake2b(content).digest()


def _is_random_key(constant: Any) -> bool:
    return isinstance(constant, jax.Array) and jnp.issubdtype(constant.dtype, jax.dtypes.prng_key)


@dataclass(frozen=True)
class _SameRule:
    """Equal when two equations hold the very same objects, as each use of jnp.logaddexp does."""

    identities: tuple[int, ...]
    eqn: Any = field(compare=False)
    jaxpr: Any = field(compare=False)


@lru_cache(maxsize=64)
def _rule_key(rule: _SameRule) -> tuple:
    """A custom derivative is code that the trace does not show, so trace the derivative too."""
    inputs = list(dict.fromkeys(atom for atom in rule.eqn.invars if not isinstance(atom, core.Literal)))
    alone = rule.jaxpr.replace(constvars=[], invars=inputs, outvars=rule.eqn.outvars, eqns=[rule.eqn])

    def pulled_back(*args: Array) -> Any:
        outputs, pull = jax.vjp(lambda *args: jax.core.eval_jaxpr(alone, [], *args), *args)
        return outputs, pull(outputs)

    shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in inputs]
    return _frozen(jax.make_jaxpr(pulled_back)(*shapes), with_rules=False)


_LINEAR = frozenset(
    "add add_any sub neg reduce_sum broadcast_in_dim reshape squeeze slice transpose copy".split()  # noqa: SIM905
)


def _degrees(jaxpr: Any, inputs: list[float]) -> list[float]:
    """The polynomial degree of each output, given those of the inputs; infinite if it has none."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def of(atoms: list) -> Iterator[float]:
        return (0 if isinstance(atom, core.Literal) else known.get(atom, 0) for atom in atoms)

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(of(eqn.invars))
        degree = np.inf if any(operands) else 0
        if name in _LINEAR or (name == "convert_element_type" and eqn.params["new_dtype"] == np.float64):
            degree = max(operands)
        elif name in ("mul", "dot_general"):
            degree = sum(operands)
        elif name == "div" and not operands[1]:
            degree = operands[0]
        elif name == "square" or (name == "integer_pow" and eqn.params["y"] == 2):
            degree = 2 * operands[0]
        elif name == "jit":
            degree = max(_degrees(eqn.params["jaxpr"].jaxpr, operands), default=0)
        known.update(dict.fromkeys(eqn.outvars, degree))
    return list(of(jaxpr.outvars))
