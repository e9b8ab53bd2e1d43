"""Limited-memory BFGS."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, contract, select
from jaxgd._core.errors import InputError
from jaxgd._core.protocols import Evaluation
from jaxgd._solvers.base import Solver, State, Task, norm
from jaxgd._solvers.line_search import judge, status_after


class Memory(NamedTuple):
    gradient: Array
    steps: Array  # the last few, in a ring
    changes: Array  # of the gradient over each
    products: Array  # steps[i] . changes[j] where i is no newer than j; else 0
    stored: Array
    diagonal: Array  # the inverse Hessian that the pairs correct
    length: Array  # of the step being tried, as a multiple of the direction
    rejections: Array


@pytree
class LBFGS(Solver):
    """Limited-memory BFGS: memory and time per step are linear in the number of parameters.

    It learns a scale for each parameter as it goes, and stays within a face of the penalty
    (an orthant for L1, the box for bounds) during each step.

    >>> import jaxgd
    >>> round(float(jaxgd.minimize(lambda x: x**2 + 6 * x + 8, 0.0, solver=jaxgd.LBFGS()).params), 9)
    -3.0
    """

    pairs: int = static(default=10)
    default_steps: ClassVar[int] = 20_000

    def __post_init__(self) -> None:
        if not isinstance(self.pairs, int) or self.pairs < 1:
            raise InputError(f"pairs must be a whole number above 0, not {self.pairs!r}")

    def init(self, params: Array) -> State:
        zero, ring = np.zeros(params.shape, params.dtype), np.zeros((self.pairs, len(params)), params.dtype)
        products, count = np.eye(self.pairs, dtype=params.dtype), np.int32(0)
        return State.first(params, Memory(zero, ring, ring, products, count, zero, params.dtype.type(1), count))

    def rescaled(self, state: State, measure: Callable[[], Array]) -> State:
        diagonal = measure()
        error = diagonal / np.asarray(state.memory.diagonal)
        if not 1e4 < error.max() / error.min() < np.inf:
            return state
        fresh = self.restart(state, np.asarray(state.params))
        return fresh._replace(memory=fresh.memory._replace(diagonal=diagonal))

    def scales(self, state: State) -> Array:
        return state.memory.diagonal

    def step(self, state: State, evaluation: Evaluation, task: Task) -> State:
        memory, penalty = state.memory, task.goal.penalty
        trial = judge(state, memory.gradient, evaluation, penalty, jnp.isinf(state.value))
        x = trial.params
        slope = penalty.slope(x, trial.gradient)
        free = penalty.free(x, slope)
        change = trial.gradient - memory.gradient
        if penalty:
            change = jnp.where(free | (trial.step != 0), change + penalty.bend(state.params, x), 0)
        # Where the function bends down, pretend that it bends up a little, so that steps grow.
        feigned = -0.2 * memory.length * penalty.slope(state.params, memory.gradient) * (trial.step != 0)
        change = jnp.where(jnp.sum(change * trial.step) > 1e-10 * trial.promised, change, feigned)
        memory = _remember(memory, trial.step, change, trial.accepted & ~trial.first)

        opening = 0.1 * jnp.maximum(norm(x), 1) / norm(slope)
        memory = memory._replace(
            gradient=trial.gradient,
            diagonal=jnp.where(memory.diagonal > 0, memory.diagonal, jnp.where(jnp.isfinite(opening), opening, 1)),
            length=jnp.where(trial.accepted, 1, memory.length * trial.shorter),
            rejections=jnp.where(trial.accepted, 0, memory.rejections + 1),
        )
        following = penalty.move(x, jnp.where(free, -memory.length * _inverse_times(memory, slope), 0), slope)
        status = status_after(trial, evaluation, following, memory.rejections)
        return State(state.query._replace(params=following), x, trial.value, norm(slope), status, memory)


def _remember(memory: Memory, step: Array, change: Array, wanted: Array) -> Memory:
    slot, curvature = memory.stored % len(memory.steps), jnp.sum(step * change)
    wanted &= curvature > 0

    def put(ring: Array, row: Array) -> Array:
        return lax.dynamic_update_index_in_dim(ring, jnp.where(wanted, row, ring[slot]), slot, 0)

    steps, changes = put(memory.steps, step), put(memory.changes, change)
    here = jnp.arange(len(steps)) == slot
    products = jnp.where(here, contract(steps, change, 1, 0)[:, None], jnp.where(here[:, None], 0, memory.products))
    # The diagonal of the BFGS update, after scaling to the curvature just seen (Gilbert and Lemarechal).
    direct = jnp.sum(memory.diagonal * change**2) / curvature / memory.diagonal
    share = direct * step**2
    diagonal = 1 / (direct * jnp.maximum(1 - share / share.sum(), 1e-8) + change**2 / curvature)
    updated = select(wanted, (products, memory.stored + 1, diagonal), memory[3:6])
    return Memory(memory.gradient, steps, changes, *updated, *memory[6:])


def _inverse_times(memory: Memory, vector: Array) -> Array:
    """The two-loop recursion, with each loop as one small triangular solve."""
    count = len(memory.steps)
    oldest_first = (jnp.arange(count) + memory.stored) % count
    back = (jnp.arange(count) - memory.stored) % count
    triangle = memory.products[oldest_first][:, oldest_first]

    def solve(right: Array, transposed: bool) -> Array:
        ordered = right[oldest_first, None]
        return lax.linalg.triangular_solve(triangle, ordered, left_side=True, transpose_a=transposed)[back, 0]

    first = solve(contract(memory.steps, vector, 1, 0), False)
    middle = memory.diagonal * (vector - contract(first, memory.changes, 0, 0))
    second = solve(jnp.diag(memory.products) * first - contract(memory.changes, middle, 1, 0), True)
    return middle + contract(second, memory.steps, 0, 0)
