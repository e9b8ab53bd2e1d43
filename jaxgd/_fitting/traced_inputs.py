"""The arguments of `fit` inside a JAX transformation. They are checked by their shapes; bad values become a status."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import targets
from jaxgd._core.backend import Array, PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced
from jaxgd._design.blocks import Data
from jaxgd._design.storage import is_sparse
from jaxgd._fitting.spec import Spec
from jaxgd.losses import Loss

_WIDE_BOUNDS = (-1e30, 1e30)  # finite, so that the checks keep them, and within the range of float32


def stand_ins(given: dict[str, PyTree], loss: Loss) -> dict[str, PyTree]:
    """Return the arguments with each tracer replaced by a valid array of its shape, for the usual checks to read."""
    known = {name: _stand_in(value) for name, value in given.items()}
    if isinstance(given["bounds"], tuple | list):
        sides = zip(given["bounds"], _WIDE_BOUNDS, strict=False)
        known["bounds"] = tuple(np.full(side.shape, wide) if is_traced(side) else side for side, wide in sides)
    if is_traced(given["y"]) and loss.target is targets.many_classes:
        if len(np.shape(given["init"])[1:]) != 1:
            raise InputError("a traced y does not show how many classes it has; give init of shape (columns, classes)")
        known["y"] = np.arange(len(given["y"])) % given["init"].shape[1]
    return known


def _stand_in(value: PyTree) -> PyTree:
    if isinstance(value, tuple):
        return tuple(map(_stand_in, value))
    return np.broadcast_to(np.ones((), value.dtype), value.shape) if is_traced(value) else value


def restore_tracers(spec: Spec, loss: Loss, given: dict[str, PyTree]) -> tuple[Spec, Array]:
    """Return the spec with the tracers back in place, and whether their values are valid."""
    if is_sparse(spec.data.X):
        raise InputError("inside a JAX transformation, X must be dense")
    data = Data(*(_put_back(given[name], checked) for name, checked in spec.data._asdict().items()))
    data = jax.tree.map(jnp.asarray, data)
    checked = spec.penalties
    penalties = replace(
        checked,
        l1=_put_back(given["l1"], checked.l1),
        l2=_put_back(given["l2"], checked.l2),
        bounds=_put_back(given["bounds"], checked.bounds),
    )
    checks = [part >= 0 for part in (penalties.l1, penalties.l2, data.weights) if part is not None]
    if penalties.custom is not None:
        checks.append(penalties.custom.is_valid)
    if is_traced(given["y"]):
        y, is_valid = targets.encode_traced(loss.target, data.y, spec.layout.n_outputs)
        data = data._replace(y=y)
        checks.append(is_valid if data.weights is None else is_valid.T | (data.weights == 0))
    valid = jnp.array(list(map(jnp.all, checks)), bool).all()
    return replace(spec, data=data, penalties=penalties, init=_traced_init(given["init"], spec)), valid


def _traced_init(given: PyTree, spec: Spec) -> Array | None:
    if not is_traced(given):
        return spec.init
    coef = spec.layout.coef
    place = slice(coef.stop) if given.size == spec.layout.n_params else coef
    return jnp.asarray(spec.init, float).at[place].set(given.ravel()[: coef.stop])


def _put_back(value: PyTree, checked: PyTree) -> PyTree:
    """Return a tracer in the shape that the checks gave its stand-in; anything else as they left it."""
    if checked is None or isinstance(checked, tuple):
        return checked and tuple(map(_put_back, value, checked))
    if not is_traced(value):
        return np.array(checked, jnp.result_type(float))
    shape = checked.shape if value.size == checked.size else (-1, *[1] * (checked.ndim - 1))
    return jnp.broadcast_to(value.astype(float).reshape(shape), checked.shape)
