"""`fit` inside a JAX transformation. Arguments are checked by their shapes; bad values become a status."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import targets, transformed
from jaxgd.arrays import Array, epsilon, is_traced, select
from jaxgd.certificate import DENSE_LIMIT
from jaxgd.descent import Settings
from jaxgd.design.blocks import Frame
from jaxgd.design.rows import Data, Rows, Segment
from jaxgd.design.storage import Whole
from jaxgd.errors import InputError
from jaxgd.fitting.inputs import Spec
from jaxgd.fitting.problem import linear_model
from jaxgd.fitting.survey import ROWS, smoothing_width, survey_traced
from jaxgd.losses import Loss
from jaxgd.objective.base import Query
from jaxgd.objective.function import Packing
from jaxgd.objective.over_rows import Resident
from jaxgd.result import Status
from jaxgd.solvers.lbfgs import LBFGS
from jaxgd.solvers.newton import Newton
from jaxgd.solvers.optax_adapter import Optax, is_optax
from jaxgd.solvers.smoothing import Smoothing

PLAIN_BUDGET = 200


def stand_ins(given: dict[str, Any], loss: Loss) -> dict[str, Any]:
    """The arguments with each tracer replaced by a valid array of its shape, for the usual checks to read."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(stand_in, value))
        return np.broadcast_to(np.ones((), value.dtype), value.shape) if is_traced(value) else value

    known = {name: stand_in(value) for name, value in given.items()}
    if isinstance(given["bounds"], tuple | list):
        known["bounds"] = tuple(
            np.full(side.shape, far) if is_traced(side) else side
            for side, far in zip(given["bounds"], (-1e30, 1e30), strict=False)
        )
    if is_traced(given["y"]) and loss.target is targets.many_classes:
        if np.ndim(given["init"]) != 2:
            raise InputError(
                "a traced y does not show how many classes it has; give init of shape (columns, classes)"
            )
        known["y"] = np.arange(len(given["y"])) % given["init"].shape[1]
    return known


def restore_tracers(spec: Spec, loss: Loss, given: dict[str, Any]) -> tuple[Spec, Array]:
    """The spec with the tracers back in place, and whether their values are valid."""
    dtype, layout = jnp.result_type(float), spec.layout

    def back(value: Any, checked: Any) -> Any:
        if checked is None or isinstance(checked, tuple):
            return checked and tuple(map(back, value, checked))
        if not is_traced(value):
            return np.array(checked, dtype)
        value = value.astype(dtype)
        return (
            value.reshape(checked.shape)
            if value.size == checked.size
            else jnp.broadcast_to(value.reshape(-1, *[1] * (checked.ndim - 1)), checked.shape)
        )

    if hasattr(spec.data.X, "tocsr"):
        raise InputError("inside a JAX transformation, X must be dense")
    data = Data(*(back(given[name], checked) for name, checked in spec.data._asdict().items()))
    data = jax.tree.map(jnp.asarray, data)
    l1, l2, bounds = (back(given[name], getattr(spec, name)) for name in ("l1", "l2", "bounds"))
    valid = jnp.all(
        jnp.array([jnp.all(part >= 0) for part in (l1, l2, data.weights) if part is not None], bool)
    )
    if is_traced(given["y"]):
        y, fine = targets.encode_traced(loss.target, data.y, layout.outputs)
        data, valid = (
            data._replace(y=y),
            valid & jnp.all(fine if data.weights is None else fine.T | (data.weights == 0)),
        )
    init = spec.init
    if is_traced(given["init"]) and given["init"].size == layout.width * layout.outputs:
        init = jnp.asarray(init, dtype).at[layout.coef].set(given["init"].ravel())
    elif is_traced(given["init"]):
        init = jnp.asarray(init, dtype).at[: layout.coef.stop].set(given["init"][: layout.coef.stop])
    return replace(spec, data=data, l1=l1, l2=l2, bounds=bounds, init=init), valid


def solve(spec: Spec, standardize: bool, settings: Settings) -> tuple[Array, Array, Array, Array]:
    """The user's flat parameters, the value, the status and the number of steps."""
    layout, (X, _, weights, _) = spec.layout, spec.data
    dense = layout.size <= DENSE_LIMIT
    solver = settings.solver or (Newton() if dense else LBFGS())
    if is_optax(solver):
        solver = Optax(solver, Packing(jax.tree.structure(0), ((layout.size,),)))
    if getattr(solver, "batch_size", None):
        raise InputError("batch_size does not work inside a JAX transformation")
    weights = jnp.ones(len(X), X.dtype) if weights is None else weights
    if standardize:
        spec = spec.standardised(_deviation(jnp.where(weights[:, None] > 0, X, 0), weights))

    counted = jnp.cumsum(weights > 0)
    chosen = jnp.searchsorted(counted, (jnp.arange(ROWS) + 0.5) / ROWS * counted[-1], method="compare_all")
    sample = transformed.frozen(jax.tree.map(lambda array: array[chosen], spec.data._replace(weights=None)))
    frame, traits = survey_traced(
        sample, transformed.frozen(spec.loss), jnp.asarray(spec.extras, X.dtype), layout.intercept
    )
    if not solver.rescalable:
        frame, traits = (
            Frame(0 * frame.centre, jnp.ones_like(frame.unit)),
            traits._replace(level=0.0, shift_free=False),
        )
    model = linear_model(spec, frame, traits)
    count = np.int32(len(X))
    rows = Rows((Segment(jax.tree.map(Whole, spec.data), count, count, len(X)),), (0, 1), single_block=True)
    objective = Resident(model, rows)

    intercept, coef, extras = layout.split(
        jnp.asarray(
            spec.init
            if spec.init is not None
            else layout.join(
                np.full(layout.outputs, np.nan), np.zeros((layout.width, layout.outputs)), spec.extras
            ),
            X.dtype,
        )
    )
    start = jnp.nan_to_num(
        layout.join(intercept + frame.centre @ coef, coef / frame.unit[:, None], extras), nan=traits.level
    )
    start = transformed.frozen(model.goal.penalty.feasible(start))

    may_kink = isinstance(solver, Newton) and spec.may_kink()
    plain = (
        replace(settings, max_steps=PLAIN_BUDGET)
        if solver.uses_hessian and settings.max_steps is None
        else settings
    )
    found = transformed.solve(objective, solver, start, plain, dense, ~(traits.flat & may_kink))
    x = transformed.with_derivatives(objective, found.params, dense)
    status, steps = found.status, found.steps
    if isinstance(solver, Newton):
        memory = found.state.memory
        faded = (jnp.diag(memory.hessian) < epsilon(X) ** 0.75 * memory.peak) & (model.ridge == 0)
        status = jnp.where(
            faded.any() & (status <= Status.STALLED) & (not may_kink), Status.UNBOUNDED, status
        )
    if may_kink:
        smoothed, wanted = Resident(replace(model, smoothing=True), rows), status != Status.CONVERGED
        spread = jnp.std(jax.tree.leaves(sample.y)[0])
        width = smoothing_width(transformed.frozen(model), sample, found.params, spread)
        second = transformed.solve(
            smoothed, Smoothing(width, 0 * width), found.params, settings, dense, wanted & (width > 0)
        )
        rescued = transformed.with_derivatives(smoothed, second.params, dense, second.state.query.width)
        x, status = select(wanted, (rescued, second.status), (x, status))
        steps += second.steps
    value = objective.evaluate(Query.first(x), False).value
    status = jnp.where((status == Status.CONVERGED) & ~traits.convex, Status.LOCAL_MINIMUM, status)
    intercept, coef, extras = layout.split(x)
    return layout.join(*frame.restore(intercept, coef), extras), value, status, steps


def _deviation(X: Array, weights: Array) -> Array:
    shifted = X - X[0]
    variance = jnp.average((shifted - jnp.average(shifted, 0, weights)) ** 2, 0, weights)
    return jnp.sqrt(jnp.where(variance > 0, variance, 1))
