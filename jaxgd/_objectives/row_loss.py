"""The loss of one row, checked and traced in the same way for every kind of fit."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np

from jaxgd._core.arrays import real_array, reject
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.devices import fetched
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.packing import is_number_list
from jaxgd._core.traced import Traced
from jaxgd._core.tracing import mismatch, trace
from jaxgd._objectives.pointwise import Extra, RowLoss, name_extras
from jaxgd.losses import Loss, Positive


def outputs_are_alike(loss: Loss, outputs: int | None) -> bool:
    """Whether one offset can serve all the outputs. Those of a user's loss may be a mean and a scale, say."""
    return loss.is_built_in or (outputs or 1) == 1


def require_offset_per_output(offset: Array, outputs: int | None) -> None:
    """Refuse a single offset, unless it is zero."""
    if np.shape(offset)[1:] != (outputs,) and (is_traced(offset) or np.any(offset)):
        raise InputError(
            f"the loss has {outputs} outputs, so say which of them the offset belongs to. Give it a column for each, "
            'as in np.column_stack([offset, 0 * offset]); or with a table, as in offset="log(exposure), 0"'
        )


def read_loss(
    loss: Loss, targets: PyTree, outputs: int | None, extra: Mapping[str, object] | None
) -> tuple[RowLoss, np.ndarray]:
    """The loss as the objective calls it, and the starting values of its extra parameters."""
    if extra is not None and not isinstance(extra, Mapping):
        raise InputError('extra must map names to starting values, as in {"sigma": jaxgd.positive(1.0)}')
    extras = []
    starts = [np.zeros(0)]
    for name, given in {**loss.extra, **(extra or {})}.items():
        described, start = _read_extra(loss, name, given)
        extras.append(described)
        starts.append(start)
    row_loss = RowLoss(loss.function, outputs, tuple(extras), loss.smooth)
    start = np.concatenate(starts)
    return row_loss if loss.pure else replace(row_loss, function=traced(row_loss, targets, start)), start


def _read_extra(loss: Loss, name: str, given: object) -> tuple[Extra, np.ndarray]:
    if loss.pure and name not in loss.extra:
        raise InputError(f"extra has {name!r}, which this loss does not take")
    label = f"extra[{name!r}]"
    value = real_array(label, given.start if isinstance(given, Positive) else given).astype(float)
    if isinstance(given, Positive) or isinstance(loss.extra.get(name), Positive):
        reject(label, value, ~(np.isfinite(value) & (value > 0)), "it must be finite and above 0")
        return Extra(name, value.shape, positive=True), np.log(value).ravel()
    reject(label, value, ~np.isfinite(value), "it must be finite")
    return Extra(name, value.shape, positive=False), value.ravel()


class LossForm(NamedTuple):
    """What the loss's code shows."""

    is_quadratic: bool
    is_piecewise: bool


def form_of(loss: RowLoss, targets: PyTree, extras: np.ndarray) -> LossForm:
    """Return the form of the loss. Tracing takes longer than a small fit, so a pure loss is traced once."""
    known = _known_form(jax.tree.structure((loss, targets)))
    if not known:
        function = traced(loss, targets, extras)
        known.append(LossForm(not loss.extras and function.is_quadratic(), not loss.smooth and function.is_piecewise()))
    return known[0]


@lru_cache(maxsize=256)
def _known_form(code: object) -> list[LossForm]:
    return []


def traced(loss: RowLoss, targets: PyTree, extras: np.ndarray) -> Traced:
    """The loss traced on one row, which is also a check that it can be."""
    if isinstance(loss.function, Traced):
        return loss.function
    eta = np.zeros(() if loss.outputs is None else loss.outputs)
    y = jax.tree.map(lambda array: np.zeros(array.shape[1:]), targets)
    named = name_extras(loss.extras, extras, np.exp)

    def with_given_types(eta: PyTree, y: PyTree, **named: PyTree) -> PyTree:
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
    return fetched(function)  # the arrays that it closed over, which the host reads too


def read_x(x: PyTree) -> PyTree:
    """A curve's input: any pytree of arrays, or a data frame as a dict. Floats are widened to float64."""

    def widened(leaf: PyTree) -> np.ndarray:
        array = (
            np.asarray(leaf) if getattr(leaf, "dtype", None) in (np.complex64, np.complex128) else real_array("x", leaf)
        )
        if array.dtype.kind in "fc":
            reject("x", array, np.isnan(array), "drop the point or fill it in")
            return array.astype(np.result_type(array, np.float64), copy=False)
        return array if array.dtype.kind == "b" else array.astype(np.int64, copy=False)

    if hasattr(x, "columns"):
        x = {name: x[name] for name in x.columns}
    return jax.tree.map(widened, x, is_leaf=is_number_list)
