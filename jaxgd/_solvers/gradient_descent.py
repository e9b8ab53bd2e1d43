"""Gradient descent: the textbook iteration, or one that finds its own rate."""

import numbers
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError
from jaxgd._core.protocols import Evaluation
from jaxgd._solvers.base import Solver, SolverState, Task, norm
from jaxgd._solvers.line_search import armijo, first_rate, status_after

_RATE_RULE = "be a number above 0, not {}; for a schedule, use optax.sgd"


class _Memory(NamedTuple):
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

    def __post_init__(self) -> None:
        # JAX rebuilds solvers with placeholders for their numbers, so only plain values are checked.
        _require_number("learning_rate", self.learning_rate, lambda rate: 0 < rate < np.inf, _RATE_RULE)
        _require_number(
            "momentum", self.momentum, lambda momentum: 0 <= momentum < 1, "be at least 0 and below 1, not {}"
        )
        size = self.batch_size
        if size is not None and (not isinstance(size, numbers.Integral) or size < 1):
            raise InputError(f"batch_size must be a whole number above 0, not {size!r}")

    @property
    def name(self) -> str:
        return "gradient descent" if self.batch_size is None else "mini-batch gradient descent"

    @property
    def rescalable(self) -> bool:
        return self.learning_rate is None

    def init(self, params: Array) -> SolverState:
        zero = np.zeros(params.shape, params.dtype)
        if self.learning_rate is not None:
            return SolverState.first(params, zero)
        return SolverState.first(params, _Memory(zero, zero, params.dtype.type(0), np.zeros((), np.int32)))

    def step(self, state: SolverState, evaluation: Evaluation, task: Task) -> SolverState:
        if self.learning_rate is None:
            return self._adaptive_step(state, evaluation, task)
        x = state.query.params
        penalty = task.traits.penalty
        subgradient = penalty.subgradient(x, evaluation.gradient)
        velocity = self.momentum * state.memory + subgradient
        following = penalty.move(x, -self.learning_rate * velocity, subgradient)
        return state.accept(evaluation, subgradient, following, velocity)

    def _adaptive_step(self, state: SolverState, evaluation: Evaluation, task: Task) -> SolverState:
        """Take Barzilai and Borwein's rate s's / s'y, at most doubled at each step, with a line search."""
        memory: _Memory = state.memory
        penalty = task.traits.penalty
        trial = armijo(state, memory.gradient, evaluation, penalty, jnp.isinf(state.value))
        x = trial.params
        subgradient = penalty.subgradient(x, trial.gradient)
        curvature = jnp.sum((trial.gradient - memory.gradient) * trial.step) / jnp.sum(trial.step**2)
        grown = jnp.minimum(2 * memory.rate, jnp.where(curvature > 0, 1 / curvature, jnp.inf))
        rate = jnp.where(trial.accepted, grown, memory.rate * trial.backtrack)
        rate = jnp.where(trial.is_first, first_rate(x, subgradient), rate)
        momentum_helps = trial.accepted & (jnp.sum(memory.velocity * subgradient) > 0)
        velocity = jnp.where(momentum_helps, self.momentum * memory.velocity, 0) + rate * subgradient
        following = penalty.move(x, -velocity, subgradient)
        memory = _Memory(velocity, trial.gradient, rate, jnp.where(trial.accepted, 0, memory.rejections + 1))
        status = status_after(trial, evaluation, following, memory.rejections)
        return SolverState(state.query._replace(params=following), x, trial.value, norm(subgradient), status, memory)


def batch_size_of(solver: Solver) -> int | None:
    """Return how many rows the solver takes each gradient from; None for all."""
    return solver.batch_size if isinstance(solver, GradientDescent) else None


def _require_number(name: str, value: object, is_valid: Callable[[float], bool], rule: str) -> None:
    is_wrong_number = isinstance(value, numbers.Real) and not is_valid(float(value))
    if is_wrong_number or isinstance(value, str) or callable(value):
        raise InputError(f"{name} must {rule.format(repr(value))}")
