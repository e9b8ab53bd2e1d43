"""Targets, weights and the loss of one row, checked the same way for every kind of fit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd._core.arrays import real_array, reject
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.tracing import Traced, mismatch, trace
from jaxgd._objectives.function import is_number_list
from jaxgd._objectives.pointwise import Extra, RowLoss, name_extras
from jaxgd.losses import Loss, Positive


def outputs_are_alike(loss: Loss, outputs: int | None) -> bool:
    """Whether one offset can serve all the outputs. Those of a user's loss may be a mean and a scale, say."""
    return loss.is_built_in or (outputs or 1) == 1


def require_offset_per_output(offset: Any, outputs: int | None) -> None:
    """Refuse a single offset, unless it is zero."""
    if np.shape(offset)[1:] != (outputs,) and (is_traced(offset) or np.any(offset)):
        raise InputError(
            f"the loss has {outputs} outputs, so say which of them the offset belongs to. Give it a column for each, "
            'as in np.column_stack([offset, 0 * offset]); or with a table, as in offset="log(exposure), 0"'
        )


def read_loss(
    loss: Loss, targets: Any, outputs: int | None, extra: Mapping[str, Any] | None
) -> tuple[RowLoss, np.ndarray]:
    """The loss as the objective calls it, and the starting values of its extra parameters."""
    if extra is not None and not isinstance(extra, Mapping):
        raise InputError('extra must map names to starting values, as in {"sigma": jaxgd.positive(1.0)}')
    extras, starts = [], [np.zeros(0)]
    for name, given in {**loss.extra, **(extra or {})}.items():
        if loss.pure and name not in loss.extra:
            raise InputError(f"extra has {name!r}, which this loss does not take")
        positive = isinstance(given, Positive) or isinstance(loss.extra.get(name), Positive)
        value = real_array(f"extra[{name!r}]", given.start if isinstance(given, Positive) else given).astype(float)
        valid = np.isfinite(value) & ((value > 0) | (not positive))
        reject(f"extra[{name!r}]", value, ~valid, "it must be finite" + " and above 0" * positive)
        extras.append(Extra(name, value.shape, positive))
        starts.append(np.ravel(np.log(value) if positive else value))
    row_loss, start = RowLoss(loss.function, outputs, tuple(extras), loss.smooth), np.concatenate(starts)
    return row_loss if loss.pure else replace(row_loss, function=traced(row_loss, targets, start)), start


class Form(NamedTuple):
    quadratic: bool
    piecewise: bool


_FORMS: dict[Any, Form] = {}


def form_of(loss: RowLoss, targets: Any, extras: np.ndarray) -> Form:
    """What the loss's code shows. Tracing takes longer than a small fit, so a pure loss is traced once."""
    key = jax.tree.structure((loss, targets))
    if key not in _FORMS:
        if len(_FORMS) >= 256:
            _FORMS.clear()
        function = traced(loss, targets, extras)
        _FORMS[key] = Form(not loss.extras and function.is_quadratic(), not loss.smooth and function.is_piecewise())
    return _FORMS[key]


def traced(loss: RowLoss, targets: Any, extras: np.ndarray) -> Traced:
    """The loss traced on one row, which is also a check that it can be."""
    if isinstance(loss.function, Traced):
        return loss.function
    eta = np.zeros(() if loss.outputs is None else loss.outputs)
    y = jax.tree.map(lambda array: np.zeros(array.shape[1:]), targets)
    named = name_extras(loss.extras, extras, np.exp)

    def with_given_types(eta: Any, y: Any, **named: Any) -> Any:
        kinds = jax.tree.map(lambda array: {"i": int, "u": int, "b": bool}.get(array.dtype.kind, float), targets)
        return loss.function(eta, jax.tree.map(lambda value, kind: value.astype(kind), y, kinds), **named)

    try:
        try:  # floats are safest for arithmetic, but eta[y] and ~censored need y as it was given
            function = trace("the loss", loss.function, eta, y, **named)
        except TypeError:
            function = trace("the loss", with_given_types, eta, y, **named)
    except InputError:
        raise
    except (TypeError, IndexError, ValueError) as error:
        if wrong := mismatch(loss.function, eta, y, **named):
            raise InputError(
                f"the loss is called as loss({', '.join(['eta', 'y', *named])}): {wrong}. "
                "Name each parameter to be fitted in extra={...}"
            ) from None
        raise InputError(
            f"the loss fails on one row, where eta has shape {eta.shape}: {error}. "
            "For several outputs per row, pass jaxgd.Loss(function, outputs=K)"
        ) from error
    if np.prod(function.shape) != 1:
        raise InputError(f"the loss must return one number for a row, not shape {function.shape}; sum over it")
    return function


def read_x(x: Any) -> Any:
    """A curve's input: any pytree of arrays, or a data frame as a dict. Floats are widened to float64."""

    def widened(leaf: Any) -> np.ndarray:
        array = real_array("x", leaf)
        if array.dtype.kind == "f":
            reject("x", array, np.isnan(array), "drop the point or fill it in")
        return (
            array
            if array.dtype.kind == "b"
            else array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)
        )

    if hasattr(x, "columns"):
        x = {name: x[name] for name in x.columns}
    return jax.tree.map(widened, x, is_leaf=is_number_list)
