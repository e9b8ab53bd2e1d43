"""What jaxgd reads of JAX's trace state and of its intermediate language, the jaxpr. `interpreter` also runs one.

JAX does not promise these interfaces. They are looked up only when used, so a change to one cannot
stop the import. The analyses take a primitive that they do not know for the general case.
"""

from __future__ import annotations

import hashlib
import math
import os
import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr, JaxprEqn

    from jaxgd._core.backend import Array, PyTree

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_CUSTOM_RULES = ("custom_jvp", "custom_vjp")
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}  # with the parameter
_CHOICES = frozenset({"max", "min", "abs", "select_n", "sign", "clamp", "cond", "reduce_max", "reduce_min"})
_SUMS = frozenset({"add", "add_any", "sub", "neg", "reduce_sum", "cumsum"})
_MOVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "copy", "concatenate"})
_CALLBACKS = frozenset({"pure_callback", "io_callback", "ffi_call"})
_LONGEST_UNHASHED = 64  # bytes; a hash is no shorter
_QUADRATIC = 2


@cache
def _core() -> ModuleType:
    return import_module("jax.extend.core")


@cache
def _untransformed() -> object:
    with jax.core.eval_context():
        return _core().get_opaque_trace_state()


def inside_transformation() -> bool:
    """Return whether the caller runs under `jit`, `vmap`, `grad` or the like."""
    return _core().get_opaque_trace_state() != _untransformed()


def has_started() -> bool:
    """Return whether JAX's threads are running. There is no public way to ask that without starting them."""
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def is_traced(value: object) -> TypeGuard[jax.Array]:
    """Return whether `value` stands for an array whose entries are not known yet."""
    return isinstance(value, jax.core.Tracer)


def evaluate(jaxpr: Jaxpr, constants: Sequence[Array], inputs: Sequence[Array]) -> jax.Array:
    """Return the first output."""
    return jnp.asarray(jax.core.eval_jaxpr(jaxpr, constants, *inputs)[0])  # a constant comes as a plain number


def output_shape(jaxpr: Jaxpr) -> tuple[int, ...]:
    """Return the shape of the first output."""
    return jaxpr.outvars[0].aval.shape  # type: ignore[attr-defined]


def without_constants(closed: PyTree) -> Jaxpr:
    """Return the code of a closed jaxpr, with no reference to the arrays that it closed over."""
    return closed.jaxpr.replace(constvars=closed.jaxpr.constvars)


def opened(code: PyTree) -> tuple[PyTree, Sequence[Array]]:
    """Return a jaxpr and its constants, whether or not it is closed."""
    return getattr(code, "jaxpr", code), getattr(code, "consts", ())


def is_literal(atom: object) -> bool:
    """Return whether an operand is a number that is written into the code."""
    return isinstance(atom, _core().Literal)


def callee(equation: JaxprEqn) -> PyTree:
    """Return the jaxpr that an equation calls once on its operands; None if it is any other kind."""
    return equation.params.get(_CALLS.get(equation.primitive.name, ""))


def has_foreign_call(jaxpr: Jaxpr) -> bool:
    """Return whether any part may have come from JAX's cache of the trace of a function that is not JAX's own."""
    for equation in jaxpr.eqns:
        is_call = equation.primitive.name.startswith(("jit", *_CUSTOM_RULES))
        for inner in _core().jaxprs_in_params(equation.params):
            is_jaxs_own = is_call and _JAX_FOLDER in (inner.debug_info.func_src_info or "")
            if not is_jaxs_own or has_foreign_call(inner):
                return True
    return False


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield each equation, with those of the code that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in _core().jaxprs_in_params(equation.params):
            yield from _equations(inner)


def operations(jaxpr: Jaxpr) -> set[str]:
    """Return the names of the primitives that the code uses."""
    return {equation.primitive.name for equation in _equations(jaxpr)}


def may_be_adaptive(jaxpr: Jaxpr) -> bool:
    """Return whether the code may iterate to a tolerance of its own, in a loop or out of JAX's sight."""
    return not operations(jaxpr).isdisjoint({"while", *_CALLBACKS})


def has_unusable_tangent(jaxpr: Jaxpr) -> bool:
    """Return whether it has the forward derivative of a `custom_vjp`, which can be traced but not run."""
    return "custom_lin" in operations(jaxpr)


def coarsest_epsilon(jaxpr: Jaxpr) -> float:
    """Return the machine epsilon of the narrowest type that floats are rounded to, on the way or at the end."""
    conversions = (each for each in _equations(jaxpr) if each.primitive.name == "convert_element_type")
    pairs: list[PyTree] = [(each.invars[0].aval, each.outvars[0].aval) for each in conversions]
    types = [new.dtype for old, new in pairs if jnp.issubdtype(old.dtype, jnp.floating) and not old.weak_type]
    types.append(jaxpr.outvars[0].aval.dtype)  # type: ignore[attr-defined]
    return max((float(jnp.finfo(each).eps) for each in types if jnp.issubdtype(each, jnp.floating)), default=0.0)


def largest_value(jaxpr: Jaxpr) -> int:
    """Return the number of cells in the largest array that the code computes, as a measure of its work and memory."""
    sizes = [1]
    for equation in jaxpr.eqns:
        sizes += [math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars]
        sizes += map(largest_value, _core().jaxprs_in_params(equation.params))
    return max(sizes)


def is_piecewise(jaxpr: Jaxpr) -> bool:
    """Return whether the code chooses between branches, so that it may have a kink."""
    return any(map(_chooses, jaxpr.eqns))


def _chooses(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name.startswith(_CUSTOM_RULES):  # such as logaddexp, which chooses only to keep its digits
        return "relu" in str(equation.params["call_jaxpr"])
    return name in _CHOICES or any(map(is_piecewise, _core().jaxprs_in_params(equation.params)))


def is_quadratic(jaxpr: Jaxpr, n_constants: int) -> bool:
    """Return whether the code is a polynomial of degree two or less in the first input after its constants."""
    first = n_constants - len(jaxpr.constvars)  # some versions of JAX count the constants among the inputs
    return _degrees(jaxpr, [float(index == first) for index in range(len(jaxpr.invars))])[0] <= _QUADRATIC


def _degrees(jaxpr: Jaxpr, inputs: list[float]) -> list[float]:
    """Return the polynomial degree of each output, given those of the inputs; infinite if it has none."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def of(atoms: Sequence) -> Iterator[float]:
        return (0 if is_literal(atom) else known.get(atom, 0) for atom in atoms)

    for equation in jaxpr.eqns:
        known.update(dict.fromkeys(equation.outvars, _degree(equation, list(of(equation.invars)))))
    return list(of(jaxpr.outvars))


def _degree(equation: JaxprEqn, operands: list[float]) -> float:
    if not any(operands):
        return 0
    match equation.primitive.name:
        case name if name in _SUMS | _MOVES:
            return max(operands)
        case "convert_element_type" if equation.params["new_dtype"] == np.float64:
            return operands[0]
        case "mul" | "dot_general":
            return sum(operands)
        case "div" if not operands[1]:
            return operands[0]
        case "square" | "integer_pow" if equation.params.get("y", _QUADRATIC) == _QUADRATIC:
            return 2 * operands[0]
        case "jit":
            return max(_degrees(equation.params["jaxpr"].jaxpr, operands), default=0)
    return math.inf


def content_key(jaxpr: Jaxpr, with_rules: bool = True) -> tuple:
    """Return a value that is equal for equal code. `with_rules` includes the code of custom derivatives.

    That raises if some rule cannot be traced alone, or has a loop or a callback.
    """
    number = {var: index for index, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: PyTree) -> Hashable:
        return array_key(atom.val) if is_literal(atom) else number[atom]

    parts: list[Hashable] = [tuple(var.aval for var in number)]
    for equation in jaxpr.eqns:
        settings = _settings_key(equation, jaxpr, with_rules)
        parts.append((equation.primitive, settings, tuple(map(name, equation.invars))))
        for var in equation.outvars:
            number[var] = len(number)
    return (*parts, tuple(map(name, jaxpr.outvars)))


def derivative_key(closed: PyTree) -> Hashable:
    """Return a value that is equal for equal traces of a derivative. Their own rules are not followed."""
    return _hashable(closed, with_rules=False)


def _settings_key(equation: JaxprEqn, jaxpr: Jaxpr, with_rules: bool) -> Hashable:
    if not equation.primitive.name.startswith(_CUSTOM_RULES):
        return _hashable(list(equation.params.values()), with_rules)
    if with_rules:
        return _rule_key(_SameRule(tuple(map(id, equation.params.values())), equation, jaxpr))
    return _hashable(equation.params["call_jaxpr"], with_rules)


def _hashable(value: PyTree, with_rules: bool) -> Hashable:
    if isinstance(value, _core().ClosedJaxpr):
        return content_key(value.jaxpr, with_rules), tuple(map(array_key, value.consts))
    if isinstance(value, _core().Jaxpr):
        return content_key(value, with_rules)
    if isinstance(value, tuple | list):
        return tuple(_hashable(item, with_rules) for item in value)
    return value


def array_key(constant: Array) -> tuple:
    """Return a value that is equal for equal arrays."""
    # Equinox leaves tracers in the jaxprs that it keeps as settings, and passes their values in.
    if is_traced(constant):
        return constant.dtype, constant.shape
    if isinstance(constant, jax.Array) and jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    array = np.asarray(constant)
    content = array.tobytes()
    if len(content) > _LONGEST_UNHASHED:
        content = hashlib.blake2b(content).digest()
    return array.dtype, array.shape, content


@dataclass(frozen=True)
class _SameRule:
    """Equal when two equations hold the very same objects, as each use of jnp.logaddexp does."""

    identities: tuple[int, ...]
    equation: JaxprEqn = field(compare=False)
    jaxpr: Jaxpr = field(compare=False)


@lru_cache(maxsize=64)
def _rule_key(rule: _SameRule) -> Hashable:
    """A custom derivative is code that the trace does not show, so trace the derivative too."""
    equation = rule.equation
    inputs = list(dict.fromkeys(atom for atom in equation.invars if not is_literal(atom)))
    alone = rule.jaxpr.replace(constvars=[], invars=inputs, outvars=equation.outvars, eqns=[equation])

    def pulled_back(*args: Array) -> PyTree:
        outputs, pull = jax.vjp(lambda *args: jax.core.eval_jaxpr(alone, [], *args), *args)
        return outputs, pull(outputs)

    shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in inputs]  # type: ignore[attr-defined]
    closed = jax.make_jaxpr(pulled_back)(*shapes)
    if may_be_adaptive(closed.jaxpr):
        raise NotImplementedError("the rule itself may have no derivative")
    return derivative_key(closed)
