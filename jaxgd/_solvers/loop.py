"""The one loop that runs every solver: a `lax.scan` in bounded chunks."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.backend import Array, namespace, to_host
from jaxgd._core.jit import jit
from jaxgd._core.progress import ProgressBar
from jaxgd._core.protocols import Evaluable, Evaluation, Goal, Query
from jaxgd._core.result import Status
from jaxgd._solvers.base import Solver, State, Task

CHUNK_SECONDS = 0.1  # nothing can stop a compiled loop, so Ctrl-C waits about this long
FIRST_CHUNK = 16
RECORDED_PARAMS = 100  # with more parameters than this, the history leaves them out
NEVER = -1e-12  # a threshold that runs to the limit, through convergence and stalls alike


def drive(
    solver: Solver, objective: Evaluable, state: State, limit: int, threshold: float, bar: ProgressBar
) -> tuple[State, list[np.ndarray]]:
    """Step until the optimality is at most `threshold`, the solver stops, or step `limit` is evaluated.

    Returns the state, from which a later call can go on, and a record per evaluation in pieces:
    rows of value, optimality and parameters.
    """
    records, count, allowed = [], int(state.query.count), FIRST_CHUNK
    threshold = np.float64(threshold)
    if solver.runs_on_host and not objective.compiled and namespace(state.params) is not np:
        state = to_host(state)
    while count <= limit:
        began = time.perf_counter()
        if objective.compiled:
            last = np.int32(min(limit, count + allowed - 1))
            state, rows, summary = scan_chunk(solver, objective, state, last, threshold)
        elif solver.runs_on_host:
            with np.errstate(all="ignore"):
                evaluation = objective.evaluate(state.query, solver.uses_hessian)
                state, rows, summary = _single_step(solver, objective.goal, state, evaluation, threshold)
        else:
            evaluation = objective.evaluate(to_host(state.query), solver.uses_hessian)
            state, rows, summary = _compiled_step(solver, objective.goal, state, evaluation, threshold)
        reached, going = np.asarray(summary).tolist()
        records.append(np.asarray(rows)[: reached - count])
        pace = (reached - count) / (time.perf_counter() - began)
        count, allowed = reached, int(max(1, min(pace * CHUNK_SECONDS, solver.chunk)))
        bar.update(count - 1, records[-1][-1, 0])
        if not going:
            break
    return state, records


def drive_traced(solver: Solver, objective: Evaluable, state: State, limit: Array, threshold: Array) -> State:
    """`drive` for compiled code to call. It keeps no records."""

    def chunk(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, _, summary = scan_chunk(solver, objective, carry[0], limit, threshold)
        return state, summary[1] > 0

    return lax.while_loop(lambda carry: carry[1] & (carry[0].query.count <= limit), chunk, (state, np.True_))[0]


def _advance(solver: Solver, state: State, evaluation: Evaluation, task: Task) -> tuple[State, Array]:
    count, xp = state.query.count + 1, namespace(evaluation.gradient)
    state = solver.step(state, evaluation, task)
    state = state._replace(query=state.query._replace(count=count))
    kept = state.params if len(state.params) <= RECORDED_PARAMS else state.params[:0]
    return state, xp.concatenate([xp.array([state.value, state.optimality]), kept])


def _going(state: State, threshold: Array) -> Array:
    unfinished = (state.status == Status.RUNNING) & ~(state.optimality <= threshold)
    return unfinished | ((threshold < 0) & (state.status <= Status.STALLED))


def _summary(state: State, going: Array) -> Array:
    return namespace(going).array([state.query.count, going], np.int32)


def _single_step(
    solver: Solver, goal: Goal, state: State, evaluation: Evaluation, threshold: Array
) -> tuple[State, Array, Array]:
    state, record = _advance(solver, state, evaluation, Task(goal, threshold))
    return state, record[None], _summary(state, _going(state, threshold))


_compiled_step = jit(_single_step)


@jit
def scan_chunk(
    solver: Solver, objective: Evaluable, state: State, last: Array, threshold: Array
) -> tuple[State, Array, Array]:
    objective = objective.hoisted() if hasattr(objective, "hoisted") else objective
    task = Task(objective.goal, threshold, partial(_value_at, objective, state.query))
    size = len(state.params)
    blank = jnp.zeros(2 + size * (size <= RECORDED_PARAMS), state.params.dtype)

    def advance(state: State) -> tuple[State, Array, Array]:
        evaluation = objective.evaluate(state.query, solver.uses_hessian)
        state, record = _advance(solver, state, evaluation, task)
        return state, _going(state, threshold), record

    def body(carry: tuple[State, Array], _: None) -> tuple[tuple[State, Array], Array]:
        state, going = carry
        state, going, record = lax.cond(
            going & (state.query.count <= last), advance, lambda state: (state, going, blank), state
        )
        return (state, going), record

    (state, going), records = lax.scan(body, (state, np.True_), length=solver.chunk)
    return state, records, _summary(state, going)


def _value_at(objective: Evaluable, query: Query, params: Array) -> Array:
    """The value, with the objective's own gradient as its derivative, for line searches that want both."""

    @jax.custom_jvp
    def value(params: Array) -> Array:
        return objective.evaluate(query._replace(params=params), False).value

    @value.defjvp
    def tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        evaluation = objective.evaluate(query._replace(params=primals[0]), False)
        slope = objective.goal.penalty.slope(primals[0], evaluation.gradient)
        return evaluation.value, jnp.sum(slope * tangents[0])

    return value(params)
