"""Following a run from outside: a user's callback, and the state that a later call can go on from."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxgd._core.backend import PyTree
from jaxgd._solvers.base import Solver, SolverState

_STEPS_BETWEEN_CALLS = (
    20  # of a solver with no Hessian. It is fixed, so that a callback stops a run where it did before
)


class StopRun(Exception):
    """The callback has asked for the run to end."""


@dataclass
class Monitor:
    """A solver's state has already stepped on from its iterate, by the function as it was.

    A later call may bring other data. So what is kept is the state that asks for the iterate to be evaluated.
    """

    callback: Callable[[], object] | None = None  # True stops the run
    earlier: SolverState | None = None  # what an earlier call kept
    records: list[np.ndarray] = field(default_factory=list)  # of all the runs so far, if there is a callback
    latest: SolverState | None = None
    method: str = ""
    _before: SolverState | None = None  # the latest step, if that was taken alone
    _has_fixed_rate: bool = False

    def first_state(self, solver: Solver, start: np.ndarray) -> SolverState:
        """Return the earlier state if it suits this solver and this start, or else a fresh one."""
        fresh = solver.init(start)
        earlier, self.earlier = self.earlier, None
        if earlier is None or _form(earlier.memory) != _form(fresh.memory):
            return fresh
        return earlier._replace(query=fresh.query)

    def next_pause(self, solver: Solver, done: int, limit: int) -> int:
        """Return the step that the next chunk must end at, after so many evaluations."""
        if solver.uses_hessian:
            return limit if self.callback is None else done
        due = limit if self.callback is None else min(limit, done + -done % _STEPS_BETWEEN_CALLS)
        return max(done, due - 1)

    def after_chunk(self, solver: Solver, before: SolverState, state: SolverState, records: np.ndarray) -> None:
        self._before = before if len(records) == 1 and not solver.uses_hessian else None  # Newton needs no state
        self._has_fixed_rate = not solver.rescalable
        self.latest = state
        self.method = solver.name
        if self.callback is None:
            return
        self.records.append(records)
        step = int(np.asarray(state.query.number)) - 1
        if step > 0 and (solver.uses_hessian or step % _STEPS_BETWEEN_CALLS == 0) and self.callback():
            raise StopRun

    def state_at(self, x: np.ndarray) -> SolverState | None:
        """Return the state to go on from x with; None for a fresh one."""
        if self._before is not None and np.array_equal(self._before.query.params, x):
            return self._before
        return self.latest if self._has_fixed_rate else None


def _form(memory: PyTree) -> tuple:
    leaves, structure = jax.tree.flatten(memory)
    return structure, list(map(np.shape, leaves))
