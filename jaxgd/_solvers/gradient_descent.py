"""Gradient descent: the textbook iteration, or one that finds its own rate."""

import numbers
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError
from jaxgd._core.protocols import Evaluation
from jaxgd._solvers.base import Solver, State, Task, norm, take_blindly
from jaxgd._solvers.line_search import judge, status_after


class Memory(NamedTuple):
    velocity: Array
    gradient: Array
    rate: Array
    rejections: Array


@pytree
class GradientDescent(Solver):
    """velocity = momentum * velocity + gradient; x -= learning_rate * velocity.

    With a rate, this is the textbook iteration in your own coordinates, iterate for iterate.
    With none, the rate follows the curvature along each step and backs off when the value rises.
    With `batch_size`, `fit` takes each gradient from that many rows, shuffled by `seed`.

    >>> import jaxgd
    >>> run = jaxgd.minimize(lambda x: x**2, 1.0, solver=jaxgd.GradientDescent(0.25), max_steps=3)
    >>> run.history.params.tolist()
    [1.0, 0.5, 0.25, 0.125]
    """

    learning_rate: float | None = None
    momentum: float = 0.0
    batch_size: int | None = static(default=None)
    seed: int = 0
    chunk: ClassVar[int] = 2048
    default_steps: ClassVar[int] = 100_000

    def __post_init__(self) -> None:
        # JAX rebuilds solvers with placeholders for their numbers, so only plain values are checked.
        rate, momentum, size = self.learning_rate, self.momentum, self.batch_size
        if isinstance(rate, str) or callable(rate) or (isinstance(rate, numbers.Real) and not 0 < float(rate) < np.inf):
            raise InputError(f"learning_rate must be a number above 0, not {rate!r}; for a schedule, use optax.sgd")
        if isinstance(momentum, str) or (isinstance(momentum, numbers.Real) and not 0 <= float(momentum) < 1):
            raise InputError(f"momentum must be at least 0 and below 1, not {momentum!r}")
        if size is not None and (not isinstance(size, numbers.Integral) or size < 1):
            raise InputError(f"batch_size must be a whole number above 0, not {size!r}")

    @property
    def rescalable(self) -> bool:
        return self.learning_rate is None

    def init(self, params: Array) -> State:
        zero = np.zeros(params.shape, params.dtype)
        if self.learning_rate is not None:
            return State.first(params, zero)
        return State.first(params, Memory(zero, zero, params.dtype.type(0), np.int32(0)))

    def step(self, state: State, evaluation: Evaluation, task: Task) -> State:
        if self.learning_rate is None:
            return self._adaptive_step(state, evaluation, task)
        x, penalty = state.query.params, task.goal.penalty
        slope = penalty.slope(x, evaluation.gradient)
        velocity = self.momentum * state.memory + slope
        return take_blindly(state, evaluation, slope, penalty.move(x, -self.learning_rate * velocity, slope), velocity)

    def _adaptive_step(self, state: State, evaluation: Evaluation, task: Task) -> State:
        memory, penalty = state.memory, task.goal.penalty
        trial = judge(state, memory.gradient, evaluation, penalty, jnp.isinf(state.value))
        x = trial.params
        slope = penalty.slope(x, trial.gradient)
        curvature = jnp.sum((trial.gradient - memory.gradient) * trial.step) / jnp.sum(trial.step**2)
        grown = jnp.minimum(2 * memory.rate, jnp.where(curvature > 0, 1 / curvature, jnp.inf))
        opening = 0.1 * jnp.maximum(norm(x), 1) / norm(slope)
        rate = jnp.where(trial.accepted, grown, memory.rate * trial.shorter)
        rate = jnp.where(trial.first, jnp.where(jnp.isfinite(opening), opening, 1), rate)
        helpful = trial.accepted & (jnp.sum(memory.velocity * slope) > 0)
        velocity = jnp.where(helpful, self.momentum * memory.velocity, 0) + rate * slope
        following = penalty.move(x, -velocity, slope)
        memory = Memory(velocity, trial.gradient, rate, jnp.where(trial.accepted, 0, memory.rejections + 1))
        status = status_after(trial, evaluation, following, memory.rejections)
        return State(state.query._replace(params=following), x, trial.value, norm(slope), status, memory)
