"""Refitting on resampled rows. A resample is a vector of weights, so no data is copied."""

import itertools
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array, Scalar
from jaxgd._core.errors import JaxgdError
from jaxgd._core.jit import jit
from jaxgd._core.parallel import cores, in_parallel, one_blas_thread
from jaxgd._core.result import Status
from jaxgd._design.storage import densified
from jaxgd._fitting import cost_model
from jaxgd._fitting.coordinates import to_solver
from jaxgd._fitting.pilot import LossProperties
from jaxgd._fitting.planner import solve
from jaxgd._fitting.problem import Problem
from jaxgd._fitting.separation import LinearExaminer
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.verdict import Candidate, Finding, judge
from jaxgd._objectives.evaluators import CompiledObjective
from jaxgd._solvers.base import Solver
from jaxgd._solvers.convergence import is_optimal
from jaxgd._solvers.loop import run_steps_traced
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.run import Settings
from jaxgd._solvers.smoothing import Smoothing

_BATCH = 25  # replicates in one compiled call
_BATCHES_PER_CORE = 2  # whose weights are in memory at once
# Steps from the fit itself; a replicate that needs more is fitted on its own.
_SMOOTH_STEPS = 12
_SMOOTHED_STEPS = 500
# Sampling noise moves the objective by about 1 / n of its scale, and Newton's last step squares these gaps.
_LARGEST_GAP = 1e-6
_SHARE_OF_NOISE = 1e-3
_LEAST_PIVOT = 1e-7  # a resample that loses a level has none, and one that keeps a single row of it has far more


def refit(
    spec: Spec, start: np.ndarray, bandwidth: float, weights: Iterable[np.ndarray], dependent: Container[int]
) -> Iterator[np.ndarray]:
    """Yield the flat parameters for each vector of weights; NaN for those that a resample leaves undetermined.

    `bandwidth` is where smoothing starts, for a loss with a kink; else 0. The `dependent` columns are redundant
    in the whole data already.
    """
    tol = min(_LARGEST_GAP, _SHARE_OF_NOISE / spec.n_samples)
    settings = Settings(None, None, tol, progress=False)
    spec = replace(spec, init=start)
    weights = iter(weights)
    if not cost_model.refits_in_batches(spec):
        yield from (_refit_one(spec, each, settings, dependent) for each in weights)
        return

    problem = Problem.of(spec)
    objective = CompiledObjective(replace(problem.model, smoothing=bandwidth > 0), problem.data.one_block)
    solver = Smoothing(np.float64(bandwidth)) if bandwidth else Newton()
    x = to_solver(problem.model, start)
    watched = spec.parameters_without_kinks()
    limit = np.int32(_SMOOTHED_STEPS if bandwidth else _SMOOTH_STEPS)

    def fit_batch(batch: list[np.ndarray]) -> np.ndarray:
        padded = np.zeros((_BATCH, objective.rows.segments[0].size))
        padded[: len(batch), : spec.n_samples] = batch
        found = _refit_batch(solver, objective, problem.properties, x, padded, watched, limit, np.float64(settings.tol))
        return problem.to_user(np.asarray(found)[: len(batch)])

    while drawn := list(itertools.islice(weights, _BATCHES_PER_CORE * cores() * _BATCH)):
        batches = [drawn[first : first + _BATCH] for first in range(0, len(drawn), _BATCH)]
        with one_blas_thread(with_scipy=True):  # XLA calls its LAPACK
            found = np.concatenate(in_parallel(fit_batch, batches))
        for each, params in zip(drawn, found, strict=True):
            yield _refit_one(spec, each, settings, dependent) if np.isnan(params).any() else params


def _refit_one(spec: Spec, weights: np.ndarray, settings: Settings, dependent: Container[int]) -> np.ndarray:
    """Return the flat parameters by the full route of a fit; NaN for those that it leaves undetermined."""
    layout = spec.layout
    failed = np.full(layout.n_params, np.nan)
    try:
        solution = solve(Problem.of(spec.in_memory(weights=weights)), settings)
    except JaxgdError:
        return failed
    params = solution.run.params.copy()
    params[[index for index in solution.unbounded if index >= layout.coef.start]] = np.nan
    undetermined_columns = np.zeros(layout.n_features, bool)
    for column, others in solution.dependent.items():
        undetermined_columns[column] = True
        if column not in dependent and densified(spec.data.X[:, [column]])[weights > 0].any():
            # The column is not just empty, as when the baseline level is absent. The others then change their meaning.
            undetermined_columns[others] = True
            params[: layout.coef.start] = np.nan
    params[layout.per_column(undetermined_columns)] = np.nan
    return params if solution.run.converged else failed


@jit
def _refit_batch(
    solver: Solver,
    objective: CompiledObjective,
    properties: LossProperties,
    start: Array,
    weights: Array,
    watched: Array,
    limit: np.int32,
    tol: Scalar,
) -> Array:
    """Return the fit for each row of `weights`; NaN where the verdict has any doubt that matters to a replicate."""
    block = objective.hoisted().block
    assert block is not None
    examiner = LinearExaminer(objective.model, properties, watched, 1.0, singular_pivot=_LEAST_PIVOT)

    def one(weights: Array) -> Array:
        resampled = replace(objective, block=block._replace(weights=weights))
        state = run_steps_traced(solver, resampled, solver.init(start), limit, tol)
        status = jnp.where(is_optimal(state.optimality, state.status, tol), Status.CONVERGED, Status.MAX_STEPS)
        found = solver.diagnostics(state)
        verdict = judge(Candidate(state.params, state.value, status, found), examiner)
        is_absent = (watched & (found.peak == 0)).any()
        is_in_doubt = verdict.has(Finding.UNFINISHED, Finding.SINGULAR, Finding.UNSETTLED) | is_absent
        params = state.query.params if solver.last_step_is_safe else state.params
        return jnp.where(is_in_doubt, jnp.nan, params)

    return jax.lax.map(one, weights)
