"""Refitting on resampled rows. A resample is a vector of weights, so no data is copied."""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array, Scalar
from jaxgd._core.devices import upload
from jaxgd._core.errors import JaxgdError
from jaxgd._core.jit import jit
from jaxgd._core.parallel import cores, in_parallel, one_blas_thread
from jaxgd._core.result import Status
from jaxgd._design.device_rows import DeviceRows
from jaxgd._design.resident import fetch_columns
from jaxgd._design.storage import densified
from jaxgd._design.xla_rows import XlaRows
from jaxgd._fitting import cost_model
from jaxgd._fitting.coordinates import to_solver
from jaxgd._fitting.pilot import LossProperties
from jaxgd._fitting.planner import solve
from jaxgd._fitting.problem import Problem
from jaxgd._fitting.separation import LinearExaminer
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.verdict import Candidate, Finding, judge
from jaxgd._inference.resampling import Resampling
from jaxgd._objectives.evaluators import CompiledObjective
from jaxgd._solvers.base import Solver
from jaxgd._solvers.convergence import is_optimal
from jaxgd._solvers.loop import run_steps_traced
from jaxgd._solvers.newton import Newton
from jaxgd._solvers.run import Settings
from jaxgd._solvers.smoothing import Smoothing

_BATCH = 25  # replicates in one compiled call
_BATCHES_PER_CORE = 2  # between two updates of the progress bar
# Steps from the fit itself; a replicate that needs more is fitted on its own.
_SMOOTH_STEPS = 12
_SMOOTHED_STEPS = 500
# Sampling noise moves the objective by about 1 / n of its scale, and Newton's last step squares these gaps.
_LARGEST_GAP = 1e-6
_SHARE_OF_NOISE = 1e-3
_LEAST_PIVOT = 1e-7  # a resample that loses a level has none, and one that keeps a single row of it has far more


@dataclass(frozen=True, eq=False)
class Refitting:
    """The fits to a problem's resamples. Each starts from `spec.init`, the fit to all the rows."""

    spec: Spec
    bandwidth: float  # where smoothing starts, for a loss with a kink; else 0
    resampling: Resampling
    dependent: Container[int]  # the columns that are redundant in the whole data already

    @cached_property
    def _settings(self) -> Settings:
        return Settings(None, None, min(_LARGEST_GAP, _SHARE_OF_NOISE / self.spec.n_samples), progress=False)

    @cached_property
    def _problem(self) -> Problem:
        return Problem.of(self.spec)

    @cached_property
    def _rows_on_device(self) -> DeviceRows | None:
        rows = self._problem.rows if self.spec.is_on_device else None
        return rows if isinstance(rows, DeviceRows) else None

    @cached_property
    def _resampling(self) -> Resampling:
        """It draws where the rows are."""
        return self.resampling if self._rows_on_device is None else self.resampling.on(self._rows_on_device.device)

    def replicates(self, count: int) -> Iterator[np.ndarray]:
        """Yield the flat parameters for each resample; NaN for those that it leaves undetermined."""
        for number, params in enumerate(self._in_batches(count)):
            if np.isnan(params).any():
                params = _refit_one(self.spec, self._resampling.draw(number), self._settings, self.dependent)
            yield params

    def _in_batches(self, count: int) -> Iterator[np.ndarray]:
        """Yield what compiled loops make of each resample; NaN where it must be fitted on its own."""
        if self.spec.penalties.constraints is not None:  # their subproblem is solved on the host
            return itertools.repeat(np.array(np.nan), count)
        rows = self._rows_on_device
        size = 0 if rows is None else cost_model.device_refits_at_once(self.spec, rows.most_cells, count)
        if rows is not None and size > 0:
            return self._on_device(replace(rows, n_resamples=size), count)
        if not self.spec.is_on_device and cost_model.refits_in_batches(self.spec):
            return self._on_cores(count)
        return itertools.repeat(np.array(np.nan), count)

    def _on_cores(self, count: int) -> Iterator[np.ndarray]:
        """Each core fits a batch, one replicate after another."""
        rows = self._problem.data.one_block
        replicate = self._replicate(rows)

        def fit_batch(numbers: np.ndarray) -> np.ndarray:
            padded = np.zeros((_BATCH, rows.segments[0].size))
            padded[: len(numbers), : self.spec.n_samples] = self.resampling.draw_many(numbers)
            return self._problem.to_user(np.asarray(_one_by_one(replicate, padded))[: len(numbers)])

        batches = np.split(np.arange(count), range(_BATCH, count, _BATCH))
        per_round = _BATCHES_PER_CORE * cores()
        for first in range(0, len(batches), per_round):
            with one_blas_thread(with_scipy=True):  # XLA calls its LAPACK
                found = in_parallel(fit_batch, batches[first : first + per_round])
            yield from np.concatenate(found)

    def _on_device(self, rows: DeviceRows, count: int) -> Iterator[np.ndarray]:
        """A batch takes its steps together, so that one read of X serves all its replicates."""
        size = rows.n_resamples
        replicate = upload(self._replicate(rows), rows.device)
        for first in range(0, count, size):
            with jax.default_device(rows.device):
                found = _side_by_side(replicate, self._resampling.draw_many(first + np.arange(size)))
            yield from self._problem.to_user(np.asarray(found)[: count - first])

    def _replicate(self, rows: XlaRows | DeviceRows) -> "_Replicate":
        problem = self._problem
        assert self.spec.init is not None
        return _Replicate(
            solver=Smoothing(np.float64(self.bandwidth)) if self.bandwidth else Newton(),
            objective=CompiledObjective(replace(problem.model, smoothing=self.bandwidth > 0), rows),
            properties=problem.properties,
            start=to_solver(problem.model, self.spec.init),
            watched=self.spec.parameters_without_kinks(),
            limit=np.int32(_SMOOTHED_STEPS if self.bandwidth else _SMOOTH_STEPS),
            tol=np.float64(self._settings.tol),
        )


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
        if column not in dependent and densified(fetch_columns(spec.data.X, np.array([column])))[weights > 0].any():
            # The column is not just empty, as when the baseline level is absent. The others then change their meaning.
            undetermined_columns[others] = True
            params[: layout.coef.start] = np.nan
    params[layout.per_column(undetermined_columns)] = np.nan
    return params if solution.run.converged else failed


class _Replicate(NamedTuple):
    """All that the compiled fit to a resample needs, but for its weights."""

    solver: Solver
    objective: CompiledObjective
    properties: LossProperties
    start: Array
    watched: Array
    limit: np.int32
    tol: Scalar

    def fit(self, resampled: CompiledObjective) -> Array:
        """Return the parameters; NaN if the verdict has any doubt that matters to a replicate."""
        solver = self.solver
        state = run_steps_traced(solver, resampled, solver.init(self.start), self.limit, self.tol)
        status = jnp.where(is_optimal(state.optimality, state.status, self.tol), Status.CONVERGED, Status.MAX_STEPS)
        found = solver.diagnostics(state)
        examiner = LinearExaminer(resampled.model, self.properties, self.watched, 1.0, singular_pivot=_LEAST_PIVOT)
        verdict = judge(Candidate(state.params, state.value, status, found), examiner)
        is_absent = (self.watched & (found.peak == 0)).any()
        is_in_doubt = verdict.has(Finding.UNFINISHED, Finding.SINGULAR, Finding.UNSETTLED) | is_absent
        params = state.query.params if solver.last_step_is_safe else state.params
        return jnp.where(is_in_doubt, jnp.nan, params)


@jit
def _one_by_one(replicate: _Replicate, weights: Array) -> Array:
    objective = replicate.objective.hoisted()
    block = objective.block
    assert block is not None
    return jax.lax.map(lambda each: replicate.fit(replace(objective, block=block._replace(weights=each))), weights)


@jit
def _side_by_side(replicate: _Replicate, weights: Array) -> Array:
    objective = replicate.objective
    rows = objective.rows
    assert isinstance(rows, DeviceRows)
    return jax.vmap(lambda each: replicate.fit(replace(objective, rows=replace(rows, resample=each))))(weights)
