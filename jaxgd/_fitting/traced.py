"""`fit` inside a JAX transformation. Arguments are checked by their shapes; bad values become a status."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import targets
from jaxgd._core.arrays import epsilon
from jaxgd._core.backend import Array, select
from jaxgd._core.errors import InputError
from jaxgd._core.jax_internals import is_traced
from jaxgd._core.packing import Packing
from jaxgd._core.protocols import Query
from jaxgd._core.result import Status
from jaxgd._design.blocks import Data
from jaxgd._design.scaling import Scaling
from jaxgd._design.storage import Whole, is_sparse
from jaxgd._design.xla_rows import Segment, XlaRows
from jaxgd._fitting.coordinates import first_point, linear_model
from jaxgd._fitting.pilot import ROWS, LossProperties, loss_properties, scaling_of, smoothing_width
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.evaluators import CompiledObjective
from jaxgd._solvers import implicit_diff as transformed
from jaxgd._solvers.convergence import DENSE_LIMIT
from jaxgd._solvers.lbfgs import LBFGS
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.optax_adapter import as_solver
from jaxgd._solvers.run import Settings
from jaxgd._solvers.smoothing import Smoothing
from jaxgd.losses import Loss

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
            raise InputError("a traced y does not show how many classes it has; give init of shape (columns, classes)")
        known["y"] = np.arange(len(given["y"])) % given["init"].shape[1]
    return known


def restore_tracers(spec: Spec, loss: Loss, given: dict[str, Any]) -> tuple[Spec, Array]:
    """The spec with the tracers back in place, and whether their values are valid."""
    if is_sparse(spec.data.X):
        raise InputError("inside a JAX transformation, X must be dense")
    data = Data(*(_put_back(given[name], checked) for name, checked in spec.data._asdict().items()))
    data = jax.tree.map(jnp.asarray, data)
    l1, l2, bounds = (_put_back(given[name], getattr(spec, name)) for name in ("l1", "l2", "bounds"))
    checks = [part >= 0 for part in (l1, l2, data.weights) if part is not None]
    if is_traced(given["y"]):
        y, fine = targets.encode_traced(loss.target, data.y, spec.layout.n_outputs)
        data = data._replace(y=y)
        checks.append(fine if data.weights is None else fine.T | (data.weights == 0))
    init = spec.init
    if is_traced(given["init"]):
        coef, values = spec.layout.coef, given["init"].ravel()
        place = slice(coef.stop) if len(values) == spec.layout.n_params else coef
        init = jnp.asarray(init, float).at[place].set(values[: coef.stop])
    valid = jnp.array([jnp.all(check) for check in checks], bool).all()
    return replace(spec, data=data, l1=l1, l2=l2, bounds=bounds, init=init), valid


def _put_back(value: Any, checked: Any) -> Any:
    """A tracer in the shape that the checks gave its stand-in; anything else as they left it."""
    if checked is None or isinstance(checked, tuple):
        return checked and tuple(map(_put_back, value, checked))
    if not is_traced(value):
        return np.array(checked, jnp.result_type(float))
    shape = checked.shape if value.size == checked.size else (-1, *[1] * (checked.ndim - 1))
    return jnp.broadcast_to(value.astype(float).reshape(shape), checked.shape)


def solve(spec: Spec, standardize: bool, settings: Settings) -> tuple[Array, Array, Array, Array]:
    """The user's flat parameters, the value, the status and the number of steps."""
    layout, dense = spec.layout, spec.layout.n_params <= DENSE_LIMIT
    solver = as_solver(settings.solver or (Newton() if dense else LBFGS()), Packing.of_vector(layout.n_params))
    if getattr(solver, "batch_size", None):
        raise InputError("batch_size does not work inside a JAX transformation")
    objective, sample, properties = _survey(spec, standardize, solver.rescalable)
    model = objective.model
    start = jnp.asarray(first_point(spec, model, properties.level), float)

    may_kink = isinstance(solver, Newton) and spec.may_kink()
    plain = (
        replace(settings, max_steps=PLAIN_BUDGET) if solver.uses_hessian and settings.max_steps is None else settings
    )
    found = transformed.solve(objective, solver, start, plain, dense, wanted=~(properties.flat & may_kink))
    x, status, steps = transformed.with_derivatives(objective, found.params, dense), found.status, found.steps
    if may_kink:
        smoothed, wanted = replace(objective, model=replace(model, smoothing=True)), status != Status.CONVERGED
        width = smoothing_width(transformed.frozen(model), sample, found.params, jax.tree.leaves(sample.y)[0].std())
        solver = Smoothing(width, 0 * width)
        second = transformed.solve(smoothed, solver, found.params, settings, dense, wanted & (width > 0))
        rescued = transformed.with_derivatives(smoothed, second.params, dense, second.state.query.width)
        x, status = select(wanted, (rescued, second.status), (x, status))
        steps += second.steps
    elif isinstance(solver, Newton):
        memory = found.state.memory
        faded = (jnp.diag(memory.hessian) < epsilon(x) ** 0.75 * memory.peak) & (model.ridge == 0)
        status = jnp.where(faded.any() & (status <= Status.STALLED), Status.UNBOUNDED, status)
    x = transformed.differentiable_if(status == Status.CONVERGED, x, (start, settings.solver))
    status = jnp.where((status == Status.CONVERGED) & ~properties.convex, Status.LOCAL_MINIMUM, status)
    intercept, coef, extras = layout.split(x)
    value = objective.evaluate(Query.first(x), False).value
    return layout.join(*model.scaling.restore(intercept, coef), extras), value, status, steps


def _survey(spec: Spec, standardize: bool, rescale: bool) -> tuple[CompiledObjective, Data, LossProperties]:
    """The objective, with all the rows as one block; and the sample that set its frame."""
    X, weights = spec.data.X, jnp.ones(len(spec.data.X)) if spec.data.weights is None else spec.data.weights
    if standardize:
        spec = spec.standardised(_deviation(jnp.where(weights[:, None] > 0, X, 0), weights))
    counted = jnp.cumsum(weights > 0)
    chosen = jnp.searchsorted(counted, (jnp.arange(ROWS) + 0.5) / ROWS * counted[-1], method="compare_all")
    sample, loss = transformed.frozen((jax.tree.map(lambda array: array[chosen], spec.data), spec.loss))
    scaling = scaling_of(sample.X, spec.layout.intercept)
    properties = loss_properties(sample, replace(spec, loss=loss))
    if not rescale:
        scaling = Scaling(jnp.zeros_like(scaling.centre), jnp.ones_like(scaling.inv_scale))
        properties = properties._replace(level=0.0, shift_free=False)
    count = np.int32(len(X))
    rows = XlaRows((Segment(jax.tree.map(Whole, spec.data), count, count, len(X)),), (0, 1), single_block=True)
    return CompiledObjective(linear_model(spec, scaling, properties), rows), sample, properties


def _deviation(X: Array, weights: Array) -> Array:
    shifted = X - X[0]
    variance = jnp.average((shifted - jnp.average(shifted, 0, weights)) ** 2, 0, weights)
    return jnp.sqrt(jnp.where(variance > 0, variance, 1))
