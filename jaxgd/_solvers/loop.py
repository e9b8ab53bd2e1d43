"""The one loop that runs every solver: a `lax.scan` in bounded chunks."""

import time
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.backend import Array, Flag, PyTree, Scalar, namespace, to_host
from jaxgd._core.devices import on_accelerator
from jaxgd._core.jit import jit
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Evaluable, Evaluation, Query, Traits, answer
from jaxgd._core.result import Status, has_failed
from jaxgd._solvers.base import Solver, SolverState, Task
from jaxgd._solvers.monitor import Monitor

_CHUNK_SECONDS = 0.1  # nothing can stop a compiled loop, so Ctrl-C waits about this long
_FIRST_CHUNK = 16  # steps, before their pace is known
_HOST_STEPS = 1000  # of Newton's method in NumPy, which take about as long as compiling its loop does
RECORDED_PARAMS = 100  # with more parameters than this, the history leaves them out
NEVER = -1e-12  # a threshold that runs to the limit, through convergence and stalls alike


class Chunk(NamedTuple):
    """Some steps of a solver."""

    state: SolverState
    records: Array  # a row per step: the value, the optimality, and the parameters if they are few
    goes_on: Flag


def run_steps(
    solver: Solver,
    objective: Evaluable,
    state: SolverState,
    limit: int,
    threshold: float,
    bar: ProgressBar,
    monitor: Monitor | None = None,
) -> tuple[SolverState, list[np.ndarray]]:
    """Step until the optimality is at most `threshold`, the solver stops, or step `limit` is evaluated.

    Returns the state, from which a later call can go on, and the records in pieces.
    """
    records = []
    done = int(np.asarray(state.query.number))
    allowed = _FIRST_CHUNK
    if _steps_on_host(solver, objective, done) and namespace(state.params) is not np:
        state = to_host(state)
    while done <= limit:
        began = time.perf_counter()
        pause = limit if monitor is None else monitor.next_pause(solver, done, limit)
        last = np.int32(min(pause, done + allowed - 1))
        before = state
        state, rows, goes_on = _next_chunk(solver, objective, state, last, np.float64(threshold))
        taken = int(np.asarray(state.query.number)) - done
        records.append(np.asarray(rows)[:taken])
        done += taken
        pace = taken / (time.perf_counter() - began)
        allowed = int(max(1, min(pace * _CHUNK_SECONDS, solver.chunk)))
        bar.update(done - 1, records[-1][-1, 0])
        if monitor is not None:
            monitor.after_chunk(solver, before, state, records[-1])
        if not np.asarray(goes_on):
            break
    return state, records


def _steps_on_host(solver: Solver, objective: Evaluable, done: int) -> bool:
    """Return whether NumPy takes the next step, after so many."""
    if not objective.compiled:
        return solver.runs_on_host
    if objective.is_adaptive:  # it may raise at a trial point, which only the host can survive
        return solver.runs_on_host
    return solver.runs_on_host and done < _HOST_STEPS and not (objective.is_hot or on_accelerator())


def _next_chunk(solver: Solver, objective: Evaluable, state: SolverState, last: np.int32, threshold: float) -> Chunk:
    if _steps_on_host(solver, objective, int(np.asarray(state.query.number))):
        with np.errstate(all="ignore"):
            evaluation = answer(objective, state.query, solver.uses_hessian)
            task = Task(objective.traits, threshold, hvp=getattr(objective, "hvp", None))
            return _step(solver, state, evaluation, task)
    if objective.compiled:
        return scan_chunk(solver, objective, state, last, threshold)
    evaluation = objective.evaluate(to_host(state.query), solver.uses_hessian)
    return _compiled_step(solver, objective.traits, state, evaluation, threshold)


def run_steps_traced(
    solver: Solver, objective: Evaluable, state: SolverState, limit: Array | np.int32, threshold: Scalar
) -> SolverState:
    """Do as `run_steps` does, inside compiled code, and with no records."""
    objective = objective.hoisted()

    def unfinished(carry: tuple[SolverState, Flag]) -> Flag:
        state, goes_on = carry
        return goes_on & (state.query.number <= limit)

    def next_step(carry: tuple[SolverState, Flag]) -> tuple[SolverState, Flag]:
        chunk = _traced_step(solver, objective, threshold, carry[0])
        return chunk.state, chunk.goes_on

    first: tuple[SolverState, Flag] = (state, np.True_)
    return lax.while_loop(unfinished, next_step, first)[0]


def unrolled(solver: Solver, objective: Evaluable, start: Array, steps: int) -> Array:
    """Return the iterate after so many steps of a solver with a fixed rate, by a loop that JAX can differentiate."""
    objective = objective.hoisted()
    first = solver.init(start)

    def body(carry: tuple[Array, PyTree], number: Array) -> tuple[tuple[Array, PyTree], None]:
        # Only these are carried: the gradient's norm, which a state also holds, has no derivative at zero.
        params, memory = carry
        state = first._replace(query=first.query._replace(params=params, number=number), memory=memory)
        state = _traced_step(solver, objective, NEVER, state).state
        return (state.query.params, state.memory), None

    return lax.scan(body, (start, first.memory), jnp.arange(steps, dtype=np.int32))[0][0]


def _traced_step(solver: Solver, objective: Evaluable, threshold: Scalar, state: SolverState) -> Chunk:
    task = Task(objective.traits, threshold, partial(_value_at, objective, state.query))
    return _step(solver, state, objective.evaluate(state.query, solver.uses_hessian), task)


def _step(solver: Solver, state: SolverState, evaluation: Evaluation, task: Task) -> Chunk:
    xp = namespace(evaluation.gradient)
    number = state.query.number + 1
    state = solver.step(state, evaluation, task)
    state = state._replace(query=state.query._replace(number=number))
    recorded = state.params if len(state.params) <= RECORDED_PARAMS else state.params[:0]
    record = xp.concatenate([xp.array([state.value, state.optimality]), recorded])
    unfinished = (state.status == Status.RUNNING) & xp.logical_not(state.optimality <= task.threshold)
    return Chunk(state, record[None], unfinished | ((task.threshold < 0) & ~has_failed(state.status)))


@jit
def _compiled_step(
    solver: Solver, traits: Traits, state: SolverState, evaluation: Evaluation, threshold: Scalar
) -> Chunk:
    return _step(solver, state, evaluation, Task(traits, threshold))


@jit
def scan_chunk(
    solver: Solver, objective: Evaluable, state: SolverState, last: Array | np.int32, threshold: Scalar
) -> Chunk:
    """Take up to `solver.chunk` steps, ending at step `last` at the latest. The other records are zero."""
    objective = objective.hoisted()
    advance = partial(_traced_step, solver, objective, threshold)
    recorded = len(state.params) if len(state.params) <= RECORDED_PARAMS else 0
    blank = jnp.zeros((1, 2 + recorded), state.params.dtype)

    def body(carry: tuple[SolverState, Flag], _: None) -> tuple[tuple[SolverState, Flag], Array]:
        state, goes_on = carry
        is_due = goes_on & (state.query.number <= last)
        chunk = lax.cond(is_due, advance, lambda state: Chunk(state, blank, goes_on), state)
        return (chunk.state, chunk.goes_on), chunk.records[0]

    first: tuple[SolverState, Flag] = (state, np.True_)
    (state, goes_on), records = lax.scan(body, first, length=solver.chunk)
    return Chunk(state, records, goes_on)


def _value_at(objective: Evaluable, query: Query, params: Array) -> Scalar:
    """Return the value, with the objective's own gradient as its derivative, for line searches that want both."""

    @jax.custom_jvp
    def value(params: Array) -> Scalar:
        return objective.evaluate(query._replace(params=params), False).value

    @value.defjvp
    def tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Scalar, Scalar]:
        evaluation = objective.evaluate(query._replace(params=primals[0]), False)
        subgradient = objective.traits.penalty.subgradient(primals[0], evaluation.gradient)
        return evaluation.value, jnp.sum(subgradient * tangents[0])

    return value(params)
