"""The driver's loop from many starts at once."""

import jax
import numpy as np

from jaxgd._core.arrays import padded_size
from jaxgd._core.backend import Array
from jaxgd._core.jit import jit
from jaxgd._core.parallel import in_parallel, on_accelerator
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Evaluable
from jaxgd._solvers.base import Solver, State
from jaxgd._solvers.loop import NEVER, scan_chunk

BATCH = 32  # starts that a core takes at once


def drive_many(
    solver: Solver, objective: Evaluable, starts: np.ndarray, limit: int, tol: float, to_the_end: bool, bar: ProgressBar
) -> tuple[State, list[np.ndarray], np.ndarray]:
    """`drive` from each start, as vectorised batches. Finished starts give up their places between chunks.

    Also returns which reached `tol`. A solver that does not measure its gap does so when its gradient
    has fallen by the square root of that.
    """
    state = jax.tree.map(np.array, _init_many(solver, starts))
    size = min(padded_size(len(starts)), 4096 if on_accelerator(starts) else BATCH)
    goals = np.full(len(starts), tol if solver.uses_hessian else 0.0)
    records: list[list[np.ndarray]] = [[] for _ in starts]

    def advance(members: np.ndarray) -> np.ndarray:
        lanes = np.resize(members, size)
        before = jax.tree.map(lambda leaf: leaf[lanes], state)
        thresholds = np.full(size, NEVER) if to_the_end else goals[lanes]
        after, rows, summary = jax.tree.map(
            np.asarray, _scan_many(solver, objective, before, np.int32(limit), thresholds)
        )
        for whole, part in zip(jax.tree.leaves(state), jax.tree.leaves(after), strict=True):
            whole[members] = part[: len(members)]
        for lane, member in enumerate(members):
            records[member].append(rows[lane, : summary[lane, 0] - before.query.count[lane]])
            if not solver.uses_hessian:
                goals[member] = tol**0.5 * records[member][0][0, 1]
        return members[((summary[:, 1] > 0) & (summary[:, 0] <= limit))[: len(members)]]

    active = np.arange(len(starts))
    while len(active):
        active = np.concatenate(in_parallel(advance, np.array_split(active, -(-len(active) // size))))
        bar.update(len(starts) - len(active), np.nanmin(state.value))
    return state, [np.concatenate(pieces) for pieces in records], state.optimality <= goals


@jit
def _init_many(solver: Solver, starts: Array) -> State:
    return jax.vmap(solver.init)(starts)


@jit
def _scan_many(solver: Solver, objective: Evaluable, states: State, last: Array, thresholds: Array) -> tuple:
    return jax.vmap(scan_chunk, (None, None, 0, None, 0))(solver, objective, states, last, thresholds)
