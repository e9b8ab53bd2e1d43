"""JAX's primitive operations in NumPy, for `interpreter`.

Every array has one axis more than JAX gives it. That last axis is the batch, and has length 1 in an array that is
the same for the whole batch. A rule takes an operation's parameters, and returns its function of such arrays.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np
from jax import lax

type Operation = Callable[..., np.ndarray]
type Shape = tuple[int, ...]

IDENTITIES = frozenset({"copy", "name", "optimization_barrier", "stop_gradient"})


class Use(NamedTuple):
    """One use of a primitive, for one of its results."""

    params: Mapping[str, Any]
    shapes: Sequence[Shape]  # of the operands
    shape: Shape
    dtype: np.dtype
    place: int  # of this result among the primitive's


def is_elementwise(name: str) -> bool:
    """Return whether the primitive's function broadcasts its operands."""
    return name in _ELEMENTWISE or name in _SPECIAL or name in _ELEMENTWISE_RULES


def is_known(name: str) -> bool:
    """Return whether there is a rule for the primitive."""
    return is_elementwise(name) or name in _REDUCTIONS or name in _RULES or name == "broadcast_in_dim"


def operation(name: str, use: Use) -> Operation | None:
    """Return a known primitive as a function of NumPy arrays; None if its rule does not cover this use."""
    if (name in _FLOAT_ONLY and use.dtype.kind != "f") or use.params.get("out_dtype") is not None:
        return None
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name]
    if name in _SPECIAL:
        from scipy import special

        return getattr(special, _SPECIAL[name])
    if name in _REDUCTIONS:
        return _reduction(_REDUCTIONS[name], use)
    return (_ELEMENTWISE_RULES | _RULES)[name](use)


def cells(name: str, use: Use) -> int:
    """Return the number of entries that a reduction reads, or of products in a dot; else 0."""
    if name == "dot_general":
        summed_axes = use.params["dimension_numbers"][0][0]
        return math.prod(use.shape) * math.prod(use.shapes[0][axis] for axis in summed_axes)
    return math.prod(use.shapes[0]) if name in _REDUCTIONS else 0


def reshape(shape: Shape) -> Operation:
    """Return the function that gives an array this shape."""
    return lambda values: values.reshape((*shape, values.shape[-1]))


def broadcast(held: Shape, shape: Shape) -> Operation:
    """Return the function that broadcasts an array of one shape to another."""
    if math.prod(held) == math.prod(shape):
        return reshape(shape)  # which is several times as quick
    return lambda values: np.broadcast_to(values, (*shape, values.shape[-1]))


def _sinpi(values: np.ndarray) -> np.ndarray:
    """Return sin(pi x), which is exactly zero at whole numbers."""
    whole = np.rint(values)
    return np.sin(np.pi * (values - whole)) * (1 - 2 * np.abs(np.fmod(whole, 2)))


def _cospi(values: np.ndarray) -> np.ndarray:
    """Return cos(pi x), which is exactly zero halfway between whole numbers."""
    whole = np.rint(values)
    return np.sin(np.pi * (0.5 - np.abs(values - whole))) * (1 - 2 * np.abs(np.fmod(whole, 2)))


def _polynomial(values: np.ndarray, *coefficients: np.ndarray) -> np.ndarray:
    """Use Horner's rule. The constant term comes first."""
    start = coefficients[-1] * np.ones_like(values)
    return reduce(lambda total, coefficient: total * values + coefficient, coefficients[-2::-1], start)


def _logistic(values: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-values))


def _polygamma(order: np.ndarray, values: np.ndarray) -> np.ndarray:
    from scipy.special import polygamma

    return polygamma(order.astype(int), values).astype(values.dtype)


_ELEMENTWISE: dict[str, Operation] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "ceil", "sqrt", "cbrt", "square")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "asinh", "atanh")},
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rem": np.fmod,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "is_finite": np.isfinite,
    "rsqrt": lambda values: 1 / np.sqrt(values),
    "one_minus_square": lambda values: (1 + values) * (1 - values),
    "clamp": lambda lower, values, upper: np.minimum(np.maximum(values, lower), upper),
    "logistic": _logistic,
    "polygamma": _polygamma,
    "polynomial": _polynomial,
    "sinpi": _sinpi,
    "cospi": _cospi,
    "shift_right_arithmetic": np.right_shift,
}
_FLOAT_ONLY = frozenset({"div", "rem", "pow"})  # NumPy and XLA differ on integers
_SPECIAL = {"lgamma": "gammaln", "digamma": "psi", "erf": "erf", "erfc": "erfc", "erf_inv": "erfinv"}
_REDUCTIONS: dict[str, np.ufunc] = {
    "reduce_sum": np.add,
    "reduce_prod": np.multiply,
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_and": np.bitwise_and,
    "reduce_or": np.bitwise_or,
}


def _reduction(function: np.ufunc, use: Use) -> Operation | None:
    if function.identity is None and not math.prod(use.shapes[0]):
        return None  # NumPy has no greatest of no numbers
    return partial(function.reduce, axis=tuple(use.params["axes"]), dtype=use.dtype)


def _convert(use: Use) -> Operation:
    dtype = use.dtype
    if dtype.kind not in "iu":
        return lambda values: values.astype(dtype, copy=False)
    limits = np.iinfo(dtype)

    def saturated(values: np.ndarray) -> np.ndarray:  # XLA takes NaN to 0, and a float out of range to the limit
        if values.dtype.kind != "f":
            return values.astype(dtype, copy=False)
        inside = np.fmax(np.nan_to_num(values), limits.min).astype(dtype)
        return np.where(values >= limits.max, limits.max, inside)

    return saturated


def _select(use: Use) -> Operation:
    def select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
        if which.dtype.kind == "b":
            return np.where(which, cases[1], cases[0])
        return np.choose(which, cases, mode="clip")

    return select


def _integer_power(use: Use) -> Operation:
    """Multiply, as XLA does. `np.power` takes many times as long."""
    exponent = use.params["y"]

    def power(values: np.ndarray, exponent: int) -> np.ndarray:
        if exponent <= 1:
            return values if exponent else np.ones_like(values)
        square = np.square(power(values, exponent // 2))
        return square * values if exponent % 2 else square

    return partial(power, exponent=exponent) if exponent >= 0 else lambda values: 1 / power(values, -exponent)


def _round(use: Use) -> Operation | None:
    return np.rint if use.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN else None


def _bitcast(use: Use) -> Operation | None:
    return (lambda values: values.view(use.dtype)) if use.shape == use.shapes[0] else None


def _reshape(use: Use) -> Operation | None:
    return reshape(use.shape) if use.params["dimensions"] is None else None


def _indexed(*index: slice | int) -> Operation:
    return lambda values: values[index]


def _slice(use: Use) -> Operation:
    strides = use.params["strides"] or [1] * len(use.shape)
    return _indexed(*map(slice, use.params["start_indices"], use.params["limit_indices"], strides))


def _split(use: Use) -> Operation:
    start = sum(use.params["sizes"][: use.place])
    return _indexed(*[slice(None)] * use.params["axis"], slice(start, start + use.params["sizes"][use.place]))


def _joined(join: Callable[..., np.ndarray], axis: int) -> Operation:
    def joined(*parts: np.ndarray) -> np.ndarray:
        batch = max(part.shape[-1] for part in parts)
        return join([part if part.shape[-1] == batch else part.repeat(batch, -1) for part in parts], axis)

    return joined


def _pad(use: Use) -> Operation:
    """Return the function that fills in before, between and after the entries. A negative width cuts some off."""
    whole = []
    places = []
    kept = []
    for (before, after, between), length in zip(use.params["padding_config"], use.shape, strict=True):
        start = max(-before, 0)
        whole.append(start + length + max(-after, 0))
        places.append(slice(max(before, 0), whole[-1] - max(after, 0), between + 1))
        kept.append(slice(start, start + length))

    def pad(values: np.ndarray, filling: np.ndarray) -> np.ndarray:
        padded = np.empty((*whole, max(values.shape[-1], filling.shape[-1])), use.dtype)
        padded[...] = filling
        padded[tuple(places)] = values
        return padded[tuple(kept)]

    return pad


def _iota(use: Use) -> Operation:
    return lambda: np.indices(use.shape, use.dtype)[use.params["dimension"]][..., None]


def _cumulative_sum(use: Use) -> Operation:
    axis = use.params["axis"]
    order = (*[slice(None)] * axis, slice(None, None, -1 if use.params["reverse"] else 1))
    return lambda values: np.cumsum(values[order], axis, use.dtype)[order]


def _dot(use: Use) -> Operation:
    """Return the product whose axes are those that the operands share, then the left's own, then the right's."""
    summed, shared = use.params["dimension_numbers"]
    left = list(ascii_lowercase[: len(use.shapes[0])])
    right = list(ascii_lowercase[len(left) :][: len(use.shapes[1])])
    for on_left, on_right in zip((*summed[0], *shared[0]), (*summed[1], *shared[1]), strict=True):
        right[on_right] = left[on_left]
    result = [left[axis] for axis in shared[0]] + [axis for axis in left + right if (axis in left) != (axis in right)]
    subscripts = "{}...,{}...->{}...".format(*map("".join, (left, right, result)))
    return partial(np.einsum, subscripts, dtype=use.dtype, casting="unsafe")


_ELEMENTWISE_RULES: dict[str, Callable[[Use], Operation | None]] = {
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "select_n": _select,
    "integer_pow": _integer_power,
    "round": _round,
    "pow": lambda use: partial(np.power, dtype=use.dtype),
}
_RULES: dict[str, Callable[[Use], Operation | None]] = {
    "reshape": _reshape,
    "squeeze": lambda use: reshape(use.shape),
    "transpose": lambda use: partial(np.transpose, axes=(*use.params["permutation"], -1)),
    "rev": lambda use: partial(np.flip, axis=tuple(use.params["dimensions"])),
    "slice": _slice,
    "split": _split,
    "unstack": lambda use: _indexed(*[slice(None)] * use.params["axis"], use.place),
    "concatenate": lambda use: _joined(np.concatenate, use.params["dimension"]),
    "stack": lambda use: _joined(np.stack, use.params["axis"]),
    "pad": _pad,
    "iota": _iota,
    "cumsum": _cumulative_sum,
    "dot_general": _dot,
}
