"""The solver loop from many starts at once, under `vmap`."""

from typing import NamedTuple

import jax
import numpy as np

from jaxgd._core.backend import Array
from jaxgd._core.jit import jit
from jaxgd._core.parallel import map_batches
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Evaluable
from jaxgd._solvers.base import Solver, SolverState
from jaxgd._solvers.loop import NEVER, Chunk, scan_chunk
from jaxgd._solvers.run import Settings


class Batch(NamedTuple):
    """Where each start ended."""

    states: SolverState  # with a row per start
    records: list[np.ndarray]
    thresholds: np.ndarray  # the optimality that each aimed for


def run_many(
    solver: Solver,
    objective: Evaluable,
    starts: np.ndarray,
    size: int,
    limit: int,
    settings: Settings,
    bar: ProgressBar,
) -> Batch:
    """Run the solver from each start, `size` at a time. Finished starts give up their places between chunks.

    A solver that does not measure its gap stops when its gradient has fallen by the square root of `tol`.
    """
    states = jax.tree.map(np.array, _init_many(solver, starts))
    thresholds = np.full(len(starts), settings.tol if solver.uses_hessian else 0.0)
    records: list[list[np.ndarray]] = [[] for _ in starts]

    def advance(members: np.ndarray) -> np.ndarray:
        """Run one chunk for these starts, and return those that are unfinished."""
        padded = np.resize(members, size)
        before = jax.tree.map(lambda leaf: leaf[padded], states)
        aims = np.full(size, NEVER) if settings.takes_every_step else thresholds[padded]
        chunk = jax.tree.map(np.asarray, _scan_many(solver, objective, before, np.int32(limit), aims))
        for whole, part in zip(jax.tree.leaves(states), jax.tree.leaves(chunk.state), strict=True):
            whole[members] = part[: len(members)]
        taken = chunk.state.query.number - before.query.number
        for place, member in enumerate(members):
            records[member].append(chunk.records[place, : taken[place]])
            if not solver.uses_hessian:
                first_gradient = records[member][0][0, 1]
                thresholds[member] = settings.tol**0.5 * first_gradient
        unfinished = chunk.goes_on & (chunk.state.query.number <= limit)
        return members[unfinished[: len(members)]]

    running = np.arange(len(starts))
    while len(running):
        batches = np.array_split(running, -(-len(running) // size))
        running = np.concatenate(map_batches(advance, batches))
        bar.update(len(starts) - len(running), np.nanmin(states.value))
    return Batch(states, [np.concatenate(pieces) for pieces in records], thresholds)


@jit
def _init_many(solver: Solver, starts: Array) -> SolverState:
    return jax.vmap(solver.init)(starts)


@jit
def _scan_many(solver: Solver, objective: Evaluable, states: SolverState, last: np.int32, thresholds: Array) -> Chunk:
    return jax.vmap(scan_chunk, (None, None, 0, None, 0))(solver, objective, states, last, thresholds)
