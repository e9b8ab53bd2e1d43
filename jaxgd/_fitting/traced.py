"""A fit or a minimisation inside a user's `jit`, `vmap` or `grad`: no Python between steps, and the status as data."""

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import tolerances
from jaxgd._core.backend import Array, Flag, Scalar, absolute, contract, matmul, select, update_if
from jaxgd._core.errors import InputError
from jaxgd._core.packing import Packing
from jaxgd._core.protocols import Query
from jaxgd._core.result import Status, has_converged
from jaxgd._design.blocks import Data
from jaxgd._design.scaling import Scaling
from jaxgd._design.storage import Whole
from jaxgd._design.xla_rows import Segment, XlaRows
from jaxgd._fitting import pilot
from jaxgd._fitting.coordinates import first_point, linear_model
from jaxgd._fitting.linear_remedies import SMOOTH_STEPS
from jaxgd._fitting.nonlinear_remedies import choose_solver
from jaxgd._fitting.planner import default_solver
from jaxgd._fitting.plateau import FunctionExaminer
from jaxgd._fitting.separation import LinearExaminer
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.supervisor import TracedSearch, supervise_traced
from jaxgd._objectives.evaluators import CompiledObjective
from jaxgd._objectives.function import FunctionObjective
from jaxgd._objectives.linear import Form
from jaxgd._solvers.base import Solver
from jaxgd._solvers.cholesky import cholesky, rounding_floor
from jaxgd._solvers.gradient_descent import batch_size_of
from jaxgd._solvers.implicit_diff import differentiable_if, stop_gradients, with_derivatives
from jaxgd._solvers.loop import unrolled
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.optax_adapter import as_solver
from jaxgd._solvers.run import Settings
from jaxgd._solvers.smoothing import Smoothing

_RESIDUAL_ULPS = 16  # of a column's length: what Gram-Schmidt leaves of one that the others determine
_RESOLVED = 4  # times the Hessian's rounding; Newton's steps cannot make up for a smaller pivot


class TracedRun(NamedTuple):
    """Its numbers are arrays. For a linear model, the masks have an entry for each column."""

    params: Array
    value: Scalar
    status: Array
    steps: Array
    method: str
    unbounded: Array | None = None
    dependent: Array | None = None


def minimize_traced(objective: FunctionObjective, start: Array, settings: Settings) -> TracedRun:
    """Return the minimum, differentiable in everything that the function reads."""
    solver, is_dense = choose_solver(objective, len(start), settings)
    if _is_unrolled(solver, settings):
        x = unrolled(solver, objective, jnp.asarray(start), settings.budget(solver))
        frozen_x = stop_gradients(x)
        judge = default_solver(len(x), is_linear=False)[0]
        status = minimize_traced(
            stop_gradients(objective), frozen_x, replace(settings, solver=judge, max_steps=0)
        ).status
        value = objective.evaluate(Query.first(x), False).value
        return TracedRun(x, value, _unrolled_status(status), jnp.int32(settings.budget(solver)), solver.name)
    frozen, frozen_solver, frozen_start = stop_gradients((objective, solver, jnp.asarray(start)))

    def examiner(search: TracedSearch) -> FunctionExaminer:
        return FunctionExaminer(frozen, is_convex=np.True_ & (search.restarts == 0))

    found = supervise_traced(frozen, frozen_solver, frozen_start, settings, examiner, is_dense)
    x = differentiable_if(has_converged(found.status), with_derivatives(objective, found.x, is_dense), (start, solver))
    return TracedRun(x, objective.evaluate(Query.first(x), False).value, found.status, found.steps, solver.name)


def _is_unrolled(solver: Solver, settings: Settings) -> bool:
    """Return whether the run is a set number of steps at a set rate. Its derivative is then that of the steps."""
    return settings.takes_every_step and not solver.rescalable


def _unrolled_status(status_at_end: Array) -> Array:
    return jnp.where(status_at_end == Status.BAD_START, Status.DIVERGED, status_at_end).astype(np.int32)


class _Prepared(NamedTuple):
    objective: CompiledObjective  # with all the rows as one block
    sample: Data
    examiner: LinearExaminer
    rank: "_Rank"


def fit_traced(spec: Spec, standardize: bool, settings: Settings) -> TracedRun:
    """Return the user's flat parameters, differentiable in the data, the loss and the penalties."""
    layout = spec.layout
    default, is_dense = default_solver(layout.n_params, is_linear=True)
    solver = as_solver(settings.solver or default, Packing.of_vector(layout.n_params))
    if batch_size_of(solver):
        raise InputError("batch_size does not work inside a JAX transformation")
    prepared = _prepare(spec, standardize, solver.rescalable, is_dense or solver.uses_hessian)
    objective = prepared.objective
    properties = prepared.examiner.properties
    start = jnp.asarray(first_point(spec, objective.model, properties.intercept), float)

    may_kink = isinstance(solver, Newton) and spec.may_kink()
    is_capped = solver.uses_hessian and settings.max_steps is None
    capped = replace(settings, max_steps=SMOOTH_STEPS) if is_capped else settings
    if _is_unrolled(solver, settings):
        x = unrolled(solver, objective, start, settings.budget(solver))
        found = _supervise(prepared, objective, default, x, replace(settings, max_steps=0), np.True_)
        status = _unrolled_status(found.status)
        steps: Array = jnp.int32(settings.budget(solver))
    else:
        found = _supervise(prepared, objective, solver, start, capped, ~(properties.is_piecewise_linear & may_kink))
        x = with_derivatives(objective, found.x, is_dense)
        status = found.status
        steps = found.steps
    if may_kink:
        is_unfinished = (status == Status.MAX_STEPS) | (status == Status.STALLED)
        smoothed_x, smoothed = _smoothed(prepared, found.x, settings, is_unfinished, is_dense)
        x, status = select(is_unfinished, (smoothed_x, smoothed.status), (x, status))
        steps += smoothed.steps
    status = jnp.where(has_converged(status) & ~prepared.rank.is_resolved, Status.STALLED, status)
    if not _is_unrolled(solver, settings):
        x = differentiable_if(has_converged(status), x, (start, settings.solver))
    x = jnp.where(layout.per_column(prepared.rank.dependent) & has_converged(status), 0, x)
    intercept, coef, extras = layout.split(x)
    params = layout.join(*objective.model.scaling.restore(intercept, coef), extras)
    value = objective.evaluate(Query.first(x), False).value
    unbounded = jnp.any(layout.coefficients(found.unbounded), axis=1)
    return TracedRun(params, value, status, steps, solver.name, unbounded, prepared.rank.dependent)


def _supervise(
    prepared: _Prepared, objective: CompiledObjective, solver: Solver, start: Array, settings: Settings, wanted: Flag
) -> TracedSearch:
    objective, solver, start = stop_gradients((objective, solver, start))

    def examiner(search: TracedSearch) -> LinearExaminer:
        return prepared.examiner._replace(is_at_limit=search.unbounded.any())

    return supervise_traced(objective, solver, start, settings, examiner, objective.form is Form.MATRIX, wanted)


def _smoothed(
    prepared: _Prepared, x: Array, settings: Settings, wanted: Flag, is_dense: bool
) -> tuple[Array, TracedSearch]:
    """Go on from x with the loss smoothed. Return the point with its derivatives, and the search."""
    model = prepared.objective.model
    objective = replace(prepared.objective, model=replace(model, smoothing=True))
    spread = jax.tree.leaves(prepared.sample.y)[0].std()
    bandwidth = pilot.sample_bandwidth(stop_gradients(model), prepared.sample, x, spread)
    unproving = prepared._replace(examiner=prepared.examiner._replace(objective=None))
    found = _supervise(unproving, objective, Smoothing(bandwidth, 0 * bandwidth), x, settings, wanted & (bandwidth > 0))
    return with_derivatives(objective, found.x, is_dense, found.state.query.bandwidth), found


def _prepare(spec: Spec, standardize: bool, rescale: bool, is_dense: bool) -> _Prepared:
    layout = spec.layout
    X = spec.data.X
    weights = jnp.ones(len(X)) if spec.data.weights is None else spec.data.weights
    X = jnp.where(weights[:, None] > 0, X, 0)
    if standardize:
        spec = replace(spec, penalties=spec.penalties.standardised(_deviation(X, weights)))
    counted = jnp.cumsum(weights > 0)
    places = (jnp.arange(pilot.ROWS) + 0.5) / pilot.ROWS * counted[-1]
    chosen = jnp.searchsorted(counted, places, method="compare_all")
    sample, loss = stop_gradients((jax.tree.map(lambda array: array[chosen], spec.data), spec.loss))
    natural = pilot.scaling_of(sample.X, layout.intercept)
    properties = pilot.loss_properties(sample, replace(spec, loss=loss))
    scaling = natural
    if not rescale:
        scaling = Scaling(jnp.zeros_like(natural.centre), jnp.ones_like(natural.inv_scale))
        properties = properties._replace(intercept=0.0, is_shift_invariant=np.False_)
    model = linear_model(spec, scaling, properties)

    rank = _Rank(jnp.zeros(layout.n_features, bool), np.True_, jnp.zeros(layout.n_features))
    if is_dense and rescale:
        penalties = spec.penalties
        candidates = penalties.unshrunk_columns(layout.n_features) & penalties.unbounded_columns(layout.n_features)
        rank_among = partial(_rank_of, stop_gradients(X), stop_gradients(weights), natural, intercept=layout.intercept)
        rank = reduce(_Rank.joined, (rank_among(candidates & layout.in_block(block)) for block in layout.blocks))
        # Any ridge holds a dependent column's coefficient at zero, at no cost to the fit.
        held = jnp.where(rank.dependent, properties.curvature * jnp.maximum(rank.squared_lengths, 1), 0)
        model = replace(model, ridge=model.ridge + layout.per_column(held))
    n_samples = np.int32(len(X))
    rows = XlaRows((Segment(jax.tree.map(Whole, spec.data), n_samples, n_samples, len(X)),), (0, 1), single_block=True)
    objective = CompiledObjective(model, rows, form=Form.MATRIX if is_dense else Form.DIAGONAL)
    frozen = stop_gradients(objective)
    sizes = layout.per_column(scaling.inv_scale / natural.inv_scale, 1)
    least_peak = layout.per_column(properties.curvature * rank.squared_lengths)
    examiner = LinearExaminer(
        frozen.model,
        properties,
        spec.parameters_without_kinks(),
        sizes,
        frozen,
        is_warm_start=spec.init is not None,
        least_peak=least_peak,
    )
    return _Prepared(objective, sample, examiner, rank)


def _deviation(X: Array, weights: Array) -> Array:
    shifted = X - X[0]
    variance = jnp.average((shifted - jnp.average(shifted, 0, weights)) ** 2, 0, weights)
    return jnp.sqrt(jnp.where(variance > 0, variance, 1))


class _Rank(NamedTuple):
    dependent: Array
    is_resolved: Flag  # no other column is so nearly dependent that this precision cannot fit it
    squared_lengths: Array  # of the scaled columns

    def joined(self, other: "_Rank") -> "_Rank":
        """Return what was found in two disjoint sets of columns."""
        return _Rank(self.dependent | other.dependent, self.is_resolved & other.is_resolved, self.squared_lengths)


def _rank_of(X: Array, weights: Array, scaling: Scaling, candidates: Array, intercept: bool) -> _Rank:
    """Find the `candidates` that earlier ones determine, by modified Gram-Schmidt if their Gram matrix is in doubt."""
    is_candidate = jnp.append(intercept, candidates)
    root_weights = jnp.sqrt(weights / weights.sum())[:, None]
    columns = root_weights * jnp.concatenate([jnp.ones_like(root_weights), scaling.apply(X, 0).values], axis=1)
    gram = contract(columns, columns, 0, 0)
    lengths = jnp.sqrt(gram.diagonal())
    pivots = cholesky(gram / lengths / lengths[:, None], free=is_candidate).lower.diagonal() ** 2
    # The data is exact as given, but may have been rounded in float64 before it was centred.
    given_rounding = tolerances.rounding(np.zeros(1)) * jnp.append(0, absolute(scaling.centre * scaling.inv_scale))
    rounding = tolerances.attainable(0, X, _RESIDUAL_ULPS) * lengths + given_rounding

    def remove(position: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        remaining, residuals = carry
        column = remaining[:, position]
        length = jnp.linalg.norm(column)
        unit = jnp.where(is_candidate[position] & (length > rounding[position]), column / length, 0)
        remaining -= unit[:, None] * matmul(unit, remaining)
        return remaining, jnp.where(jnp.arange(len(lengths)) == position, length, residuals)

    is_in_doubt = ~(pivots > tolerances.SUSPECT_PIVOT).all()
    residuals = update_if(is_in_doubt, lambda carry: lax.fori_loop(0, len(lengths), remove, carry), (columns, lengths))[
        1
    ]
    is_dependent = is_candidate & (residuals <= rounding)
    is_unresolved = is_candidate & ~is_dependent & (residuals**2 < _RESOLVED * rounding_floor(lengths) * lengths**2)
    return _Rank(is_dependent[1:], ~is_unresolved.any(), lengths[1:] ** 2)
