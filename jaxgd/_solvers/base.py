"""What every solver provides."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd._core.backend import Array, select
from jaxgd._core.protocols import Evaluation, Goal, Query
from jaxgd._core.result import Status


class State(NamedTuple):
    query: Query  # the next point to evaluate
    params: Array  # the current iterate
    value: Array
    optimality: Array
    status: Array
    memory: Any  # the solver's own

    @classmethod
    def first(cls, params: Array, memory: Any, width: Array = 0) -> "State":
        unknown = params.dtype.type(np.inf)
        return cls(Query.first(params, width), params, unknown, unknown, np.int32(Status.RUNNING), memory)


class Task(NamedTuple):
    """What a step may use besides the evaluation."""

    goal: Goal
    threshold: Array  # the driver stops when `optimality` is at most this
    value_at: Callable[[Array], Array] | None = None  # only for an objective that is compiled


class Solver:
    """`step` takes the evaluation of `state.query` and names the next point, line search included.

    So the objective appears once in a compiled loop, and Python can drive the same step when the
    objective is not compiled. Subclasses are pytrees: their numbers are data, not compiled in.
    """

    # Such a solver's `optimality` is the relative gap itself. For others it is the gradient's norm.
    uses_hessian: ClassVar[bool] = False
    last_step_is_safe: ClassVar[bool] = False  # once converged, its next point is better still
    runs_on_host: ClassVar[bool] = False  # its step is written for `jaxgd.xp`, so NumPy can run it
    chunk: ClassVar[int] = 64  # steps per compiled call, at most
    default_steps: ClassVar[int]

    def init(self, params: Array) -> State:
        raise NotImplementedError

    def step(self, state: State, evaluation: Evaluation, task: Task) -> State:
        raise NotImplementedError

    @property
    def rescalable(self) -> bool:
        """Whether `fit` may centre and scale the columns. A given rate fixes the coordinates."""
        return True

    def restart(self, state: State, params: Array) -> State:
        """A fresh start that keeps the count of steps."""
        fresh = self.init(params)
        return fresh._replace(query=fresh.query._replace(count=state.query.count))

    def rescaled(self, state: State, measure: Callable[[], Array]) -> State:
        """The state to go on from after slow progress. `measure` estimates the inverse Hessian's diagonal."""
        return state

    def scales(self, state: State) -> Array:
        """What the solver has learnt of the inverse Hessian's diagonal."""
        return 1.0


def norm(vector: Array) -> Array:
    return jnp.sqrt(jnp.sum(vector * vector))


def take_blindly(state: State, evaluation: Evaluation, slope: Array, following: Array, memory: Any) -> State:
    """The state of a solver that never rejects a step. It keeps the last finite iterate."""
    size = norm(slope)
    finite = jnp.isfinite(evaluation.value + size)
    failure = jnp.where(state.query.count == 0, Status.BAD_START, Status.DIVERGED)
    status = jnp.where(finite, Status.RUNNING, failure).astype(np.int32)
    kept = select(finite, (state.query.params, evaluation.value, size), state[1:4])
    return State(state.query._replace(params=following), *kept, status, memory)
