"""Refitting on resampled rows. A resample is a vector of weights, so no data is copied."""

import itertools
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.errors import JaxgdError
from jaxgd._core.jit import jit
from jaxgd._core.parallel import cores, in_parallel, one_blas_thread
from jaxgd._core.result import Status
from jaxgd._design.storage import densified
from jaxgd._design.xla_rows import compiled_rows
from jaxgd._fitting.coordinates import enter
from jaxgd._fitting.planner import solve
from jaxgd._fitting.problem import Problem
from jaxgd._fitting.spec import Spec
from jaxgd._objectives.evaluators import CompiledObjective
from jaxgd._solvers.base import Solver
from jaxgd._solvers.convergence import NARROW
from jaxgd._solvers.loop import drive_traced
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.run import Settings
from jaxgd._solvers.smoothing import Smoothing

BATCH = 25  # replicates in one compiled call
MOST_PRODUCTS = 3e7  # in a Hessian; beyond, a fit that starts from a sample is quicker


def refit(
    spec: Spec, start: np.ndarray, width: float, weights: Iterable[np.ndarray], dependent: Container[int]
) -> Iterator[np.ndarray]:
    """The flat parameters for each vector of weights; NaN for those that a resample leaves undetermined.

    `width` is where smoothing starts, for a loss with a kink; else 0. The `dependent` columns are redundant
    in the whole data already.
    """
    # Newton's last step squares this, and sampling noise is a million times as large.
    settings = Settings(None, None, min(1e-6, 1e-3 / spec.n_samples), progress=False)
    spec, weights = replace(spec, init=start), iter(weights)
    problem = Problem(spec)
    if (
        spec.n_samples * spec.layout.n_params**2 > MOST_PRODUCTS
        or spec.n_samples > 100_000
        or spec.layout.n_params > NARROW
    ):
        yield from (_refit_one(spec, each, settings, dependent) for each in weights)
        return

    objective = CompiledObjective(replace(problem.model, smoothing=width > 0), compiled_rows(spec.data, one_block=True))
    solver = Smoothing(np.float64(width)) if width else Newton()
    x, watched = enter(problem.model, start), spec.smooth_parameters()

    def quickly(batch: list[np.ndarray]) -> np.ndarray:
        padded = np.zeros((BATCH, objective.rows.segments[0].size))
        padded[: len(batch), : spec.n_samples] = batch
        limit = np.int32(500 if width else 12)
        found = _refit_batch(solver, objective, x, padded, watched, limit, np.float64(settings.tol))
        return problem.leave(np.asarray(found)[: len(batch)])

    while some := list(itertools.islice(weights, 2 * cores() * BATCH)):
        with one_blas_thread(with_scipy=True):  # XLA calls its LAPACK
            found = np.concatenate(in_parallel(quickly, [some[i : i + BATCH] for i in range(0, len(some), BATCH)]))
        for each, params in zip(some, found, strict=True):
            yield _refit_one(spec, each, settings, dependent) if np.isnan(params).any() else params


def _refit_one(spec: Spec, weights: np.ndarray, settings: Settings, dependent: Container[int]) -> np.ndarray:
    failed = np.full(spec.layout.n_params, np.nan)
    try:
        solution = solve(Problem(spec.in_memory(weights=weights)), settings)
    except JaxgdError:
        return failed
    params = solution.outcome.params.copy()
    params[[index for index in solution.unbounded if index >= spec.layout.coef.start]] = np.nan
    coef = spec.layout.split(params)[1]
    for column, others in solution.dependent.items():
        coef[column] = np.nan
        if column not in dependent and densified(spec.data.X[:, [column]])[weights > 0].any():
            # The column is not just empty, as when the baseline level is absent. The others then change their meaning.
            coef[others] = params[: spec.layout.coef.start] = np.nan
    return params if solution.outcome.converged else failed


@jit
def _refit_batch(
    solver: Solver, objective: CompiledObjective, start: Array, weights: Array, watched: Array, limit: Array, tol: Array
) -> Array:
    """NaN where a run did not end at a plain minimum."""
    block: Any = objective.hoisted().block

    def one(weights: Array) -> Array:
        state = drive_traced(
            solver, replace(objective, block=block._replace(weights=weights)), solver.init(start), limit, tol
        )
        memory = getattr(state.memory, "newton", state.memory)
        sound = memory.owns(1e-7) & (memory.gauges.rate < 0.2) if solver.last_step_is_safe else memory.peak > 0
        done = ((state.optimality <= tol) | (state.status == Status.CONVERGED)) & jnp.all(sound | ~watched)
        return jnp.where(done, state.query.params if solver.last_step_is_safe else state.params, jnp.nan)

    return jax.lax.map(one, weights)
