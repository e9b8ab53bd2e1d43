"""Many starts: where they lie, how they run together, and which minima they share."""

import itertools
import numbers
from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import jax
import numpy as np

from jaxgd._core import devices
from jaxgd._core.arrays import floor_power_of_two, padded_size
from jaxgd._core.backend import PyTree
from jaxgd._core.errors import InputError
from jaxgd._core.packing import Packing
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import evaluate
from jaxgd._core.result import Minimum, Result, Status, has_failed
from jaxgd._design.device_rows import temporary_cells
from jaxgd._fitting.augmented_lagrangian import Nonlinear
from jaxgd._fitting.descent import descend
from jaxgd._fitting.messages import result_of
from jaxgd._fitting.nonlinear_inputs import box
from jaxgd._fitting.nonlinear_remedies import choose_solver, for_kinks, with_exact_hessian
from jaxgd._objectives.flat import flatten
from jaxgd._solvers.base import Solver
from jaxgd._solvers.batched import run_many
from jaxgd._solvers.convergence import is_optimal
from jaxgd._solvers.curvature_check import check_curvature
from jaxgd._solvers.run import Run, Settings

MAX_STARTS = 100_000
_CPU_BATCH = 32  # starts that a core takes at once; a batch runs as long as its slowest member
_DEVICE_BATCH = 4096  # an accelerator needs far more to be busy
_BATCH_GAP = 1e-9  # enough to tell minima apart; the best is then finished on its own
_BATCH_STEPS = 300  # of Newton; a start that is still going by then is finished only if it leads
_UNFINISHED_LEADERS = 3  # that get a try; after that, only finished starts are worth one
_SPREAD = 1.5  # the standard deviation of the starts with no bounds, in the size of `init`
# Two ends are one minimum if their values and their places agree to about the accuracy of the batch.
_SAME_VALUE = 1e-6
_VALUE_ROUNDING = 1e-12
_SAME_PLACE = 1e-3
_COMPARED_BASINS = 50  # the ends are sorted by value, so only the last few can be equal
_BETWEEN = (0.382, 0.707)  # irregular shares of the way, so that no periodic ridge is missed by both


class Starts(NamedTuple):
    """The starts that a user asked for."""

    given: PyTree  # their number, or a list of them
    seed: int
    device: jax.Device | None  # to run them on together, if not the default


def from_many_starts(
    objective: Nonlinear, init: np.ndarray, starts: Starts, settings: Settings, unpack: Callable[[np.ndarray], PyTree]
) -> tuple[Result, Run]:
    """Return the lowest minimum, with the others and each start's own run; and its run. `unpack` is `result_of`'s."""
    points = _place(starts.given, init, objective, starts.seed)
    if objective.added.lagrangian is None:
        runs = _run_all(objective, points, settings, starts.device)
    else:
        runs = [_run_alone(objective, point, settings) for point in points]
    leader, runs = _with_leader_finished(objective, runs, settings)
    basins = _basins(objective, runs, points)
    if leader.converged and len(basins) > 1:
        leader = leader._replace(status=Status.LOCAL_MINIMUM)
    result = result_of(leader, unpack)
    result = replace(
        result,
        message=" ".join([result.message, *_notes(basins, runs)]),
        minima=[Minimum(unpack(basin.best.params), basin.best.value, sorted(basin.members)) for basin in basins],
        runs=[result_of(run, unpack) for run in runs],
    )
    return result, leader


def _notes(basins: list["_Basin"], runs: list[Run]) -> list[str]:
    notes = [f"Best reached by {len(basins[0].members)} of {len(runs)} starts."] if basins else []
    if len(basins) > 1:
        notes.append(f"They found {len(basins)} distinct minima.")
    if failed := sum(not run.converged for run in runs):
        notes.append(f"{failed} did not converge.")
    if any(run.status == Status.UNBOUNDED for run in runs):
        notes.append("From some starts the objective falls without end.")
    return notes


def _place(starts: PyTree, init: np.ndarray, objective: Nonlinear, seed: int) -> np.ndarray:
    """Return the starts as rows. A number of them begins with `init`, and the rest form a Latin hypercube."""
    lower, upper = box(objective.traits.penalty, len(init))
    if not isinstance(starts, numbers.Number):
        return np.clip(_given(starts, objective.function.packing), lower, upper)
    if isinstance(starts, bool) or not isinstance(starts, numbers.Integral) or not 1 <= int(starts) <= MAX_STARTS:
        raise InputError(f"starts must be a whole number from 1 to {MAX_STARTS:,}, or a list of points; not {starts!r}")
    random = np.random.default_rng(seed)
    count = int(starts) - 1
    strata = random.permuted(np.tile(np.arange(count), (len(init), 1)), axis=1).T
    quantiles = np.array([NormalDist().inv_cdf((stratum + 0.5) / count) for stratum in range(count)])
    normal = init + _SPREAD * np.where(init == 0, 1, np.abs(init)) * quantiles[strata]
    with np.errstate(invalid="ignore"):
        reflected = np.where(normal < lower, 2 * lower - normal, np.where(normal > upper, 2 * upper - normal, normal))
        uniform = lower + (upper - lower) * (strata + random.random(strata.shape)) / max(count, 1)
    return np.vstack([init, np.clip(np.where(np.isfinite(upper - lower), uniform, reflected), lower, upper)])


def _given(starts: PyTree, packing: Packing) -> np.ndarray:
    if isinstance(starts, dict) or not hasattr(starts, "__len__") or not 1 <= len(starts) <= MAX_STARTS:
        raise InputError(f"starts must be a number, or a list of 1 to {MAX_STARTS:,} points shaped like init")
    if isinstance(starts, np.ndarray) and flatten("starts[0]", starts[0])[1] == packing:
        return np.reshape(flatten("starts", starts)[0], (len(starts), -1))
    rows = []
    for index, start in enumerate(starts):
        flat, own = flatten(f"starts[{index}]", start)
        if (own.structure, own.shapes) != (packing.structure, packing.shapes):
            raise InputError(f"starts[{index}] is not shaped like init")
        rows.append(packing.pack(own.unpack(flat)))  # its keys may be in another order
    return np.array(rows)


def _run_alone(objective: Nonlinear, start: np.ndarray, settings: Settings) -> Run:
    """Each start has multipliers of its own, which are updated on the host."""
    try:
        return descend(objective, start, replace(settings, tol=max(settings.tol, _BATCH_GAP), progress=False))
    except InputError:
        return Run(start, np.inf, Status.BAD_START, np.r_[np.inf, np.inf, start][None])


def _run_all(objective: Nonlinear, starts: np.ndarray, settings: Settings, device: jax.Device | None) -> list[Run]:
    solver, is_dense = choose_solver(objective, starts.shape[1], settings)
    settings = replace(settings, tol=max(settings.tol, _BATCH_GAP))
    limit = _BATCH_STEPS if settings.max_steps is None and solver.uses_hessian else settings.budget(solver)
    objective, solver = for_kinks(objective, solver, starts[0])
    with ProgressBar(settings.progress, len(starts)) as bar, jax.default_device(device or devices.default()):
        size = _batch_size(objective, solver, starts)
        placed = objective if device is None else devices.upload(objective, device)
        states, records, thresholds = run_many(solver, placed, starts, size, limit, settings, bar)
    statuses = np.where(states.status == Status.RUNNING, Status.MAX_STEPS, states.status)
    statuses[is_optimal(states.optimality, states.status, thresholds)] = Status.CONVERGED
    if not solver.uses_hessian:  # a small gradient may be a saddle's
        for index in np.flatnonzero(statuses == Status.CONVERGED):
            if check_curvature(
                with_exact_hessian(objective), states.params[index], settings.tol, is_dense, 1.0
            ).is_saddle:
                statuses[index] = Status.STALLED
    ends = zip(states.params, np.asarray(states.value).tolist(), statuses.tolist(), records, strict=True)
    return [Run(np.asarray(x), value, Status(status), record, solver.name) for x, value, status, record in ends]


def _batch_size(objective: Nonlinear, solver: Solver, starts: np.ndarray) -> int:
    """Return how many starts to run at once. An accelerator takes as many as its memory allows."""
    n_starts, n_params = starts.shape
    if not devices.on_accelerator():
        return min(padded_size(n_starts), _CPU_BATCH)
    cells_each = max(objective.function.cells(), n_params) * (n_params if solver.uses_hessian else 1)
    affordable = floor_power_of_two(temporary_cells(devices.default()) // cells_each)
    return min(padded_size(n_starts), _DEVICE_BATCH, affordable)


def _with_leader_finished(objective: Nonlinear, runs: list[Run], settings: Settings) -> tuple[Run, list[Run]]:
    """Take the lowest start to full accuracy, under the supervisor. If it proves to be no minimum, take the next."""
    runs = runs.copy()
    usable = _lowest_first(runs)
    if not usable:
        return _failure(objective, runs, settings), runs
    for rank, index in enumerate(usable):
        leader = runs[index]
        if rank >= _UNFINISHED_LEADERS and not leader.converged:
            continue
        left = None if settings.max_steps is None else settings.max_steps - len(leader.records) + 1
        finished = descend(objective, leader.params, replace(settings, max_steps=left))
        runs[index] = finished._replace(records=np.concatenate([leader.records[:-1], finished.records]))
        if finished.converged or (left is not None and finished.status == Status.MAX_STEPS):
            return runs[index], runs
    return runs[usable[0]], runs


def _lowest_first(runs: list[Run]) -> list[int]:
    """Return the indices of the runs that left a point to go on from."""
    order = np.argsort([run.value for run in runs], kind="stable")
    return [index for index in order.tolist() if not has_failed(runs[index].status)]


def _failure(objective: Nonlinear, runs: list[Run], settings: Settings) -> Run:
    """Return a run that explains why none of these is of use."""
    unbounded = [run for run in runs if run.status == Status.UNBOUNDED]
    first = runs[0]
    return (
        unbounded[0]
        if unbounded
        else descend(objective, first.params if first.path is None else first.path[0], settings)
    )


class _Basin(NamedTuple):
    best: Run
    members: list[int]


def _basins(objective: Nonlinear, runs: list[Run], starts: np.ndarray) -> list[_Basin]:
    """Return the distinct minima, lowest first."""
    ends = sorted((index for index, run in enumerate(runs) if run.converged), key=lambda index: runs[index].value)
    if not ends:
        return []
    first_values = np.array([run.records[0, 0] for run in runs])
    typical_fall = abs(np.median(first_values[np.isfinite(first_values)]) - runs[ends[0]].value)
    extent = np.ptp(starts, axis=0)
    basins = list[_Basin]()
    for index in ends:
        size = abs(runs[index].value)
        margin = _SAME_VALUE * min(size, typical_fall) + _VALUE_ROUNDING * (typical_fall + size)
        if basin := _basin_of(objective, runs[index], basins[-_COMPARED_BASINS:], margin, extent):
            basin.members.append(index)
        else:
            basins.append(_Basin(runs[index], [index]))
    return basins


def _basin_of(objective: Nonlinear, end: Run, basins: list[_Basin], margin: float, extent: np.ndarray) -> _Basin | None:
    equals = [basin for basin in basins if end.value - basin.best.value <= margin]
    if not equals:
        return None
    distances = np.abs([basin.best.params - end.params for basin in equals])
    is_near = (distances <= _SAME_PLACE * (extent + np.abs(end.params))).all(1)
    if is_near.any():
        return next(itertools.compress(equals, is_near))
    if objective.added.lagrangian is not None:  # the points between them need not be feasible
        return None
    # Two ends of one flat valley have no ridge between them.
    between = (end.params + share * (equals[0].best.params - end.params) for share in _BETWEEN)
    return equals[0] if all(evaluate(objective, point).value <= end.value + margin for point in between) else None
