"""Limited-memory BFGS (Nocedal and Wright, Numerical Optimization, section 7.2).

With a nonsmooth penalty, the minimum-norm subgradient stands for the gradient and each step is projected
on its face, as in the orthant-wise method OWL-QN.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, Flag, Scalar, contract
from jaxgd._core.errors import InputError
from jaxgd._core.protocols import Evaluation
from jaxgd._solvers.base import Solver, SolverState, Task, norm
from jaxgd._solvers.line_search import armijo, first_rate, status_after

_LEAST_CURVATURE = 1e-10  # along a step, as a share of its linear decrease
_DAMPED_CURVATURE = 0.2  # Powell's damping: the share of the model's curvature that stands in for less
_LEAST_DIAGONAL_SHARE = 1e-8  # of an entry that one update may leave, so that it stays positive
_WRONG_SCALES = 1e4  # the spread of errors in the learnt diagonal that is worth the loss of the stored pairs


class _Memory(NamedTuple):
    gradient: Array
    steps: Array  # the last few, in a ring
    changes: Array  # of the gradient over each
    products: Array  # steps[i] . changes[j] where i is no newer than j; else 0
    stored: Array | np.int32
    diagonal: Array  # the inverse Hessian that the pairs correct
    length: Scalar  # of the step being tried, as a multiple of the direction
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

    @property
    def name(self) -> str:
        return "L-BFGS"

    def init(self, params: Array) -> SolverState:
        zero = np.zeros(params.shape, params.dtype)
        ring = np.zeros((self.pairs, len(params)), params.dtype)
        products = np.eye(self.pairs, dtype=params.dtype)
        none = np.zeros((), np.int32)
        return SolverState.first(params, _Memory(zero, ring, ring, products, none, zero, params.dtype.type(1), none))

    def repreconditioned(self, state: SolverState, estimate: Callable[[], Array]) -> SolverState:
        diagonal = estimate()
        error = diagonal / np.asarray(state.memory.diagonal)
        if not _WRONG_SCALES < error.max() / error.min() < np.inf:
            return state
        fresh = self.restart(state, np.asarray(state.params))
        return fresh._replace(memory=fresh.memory._replace(diagonal=diagonal))

    def preconditioner(self, state: SolverState) -> Array:
        return state.memory.diagonal

    def step(self, state: SolverState, evaluation: Evaluation, task: Task) -> SolverState:
        memory: _Memory = state.memory
        penalty = task.traits.penalty
        trial = armijo(state, memory.gradient, evaluation, penalty, jnp.isinf(state.value))
        x = trial.params
        subgradient = penalty.subgradient(x, trial.gradient)
        free = penalty.free(x, subgradient)
        moved = trial.step != 0
        change = trial.gradient - memory.gradient
        if penalty:
            change = jnp.where(free | moved, change + penalty.gradient_difference(state.params, x), 0)
        # Where the function bends down, pretend that it bends up a little, so that steps grow.
        modelled = -memory.length * jnp.where(moved, penalty.subgradient(state.params, memory.gradient), 0)
        is_convex = jnp.sum(change * trial.step) > _LEAST_CURVATURE * trial.linear_decrease
        change = jnp.where(is_convex, change, _DAMPED_CURVATURE * modelled)
        memory = _with_pair(memory, trial.step, change, trial.accepted & ~trial.is_first)

        memory = memory._replace(
            gradient=trial.gradient,
            diagonal=jnp.where(memory.diagonal > 0, memory.diagonal, first_rate(x, subgradient)),
            length=jnp.where(trial.accepted, 1, memory.length * trial.backtrack),
            rejections=jnp.where(trial.accepted, 0, memory.rejections + 1),
        )
        step = jnp.where(free, -memory.length * _two_loop_recursion(memory, subgradient), 0)
        following = penalty.move(x, step, subgradient)
        status = status_after(trial, evaluation, following, memory.rejections)
        return SolverState(state.query._replace(params=following), x, trial.value, norm(subgradient), status, memory)


def _with_pair(memory: _Memory, step: Array, change: Array, wanted: Flag) -> _Memory:
    """Return the memory with this step and change of gradient in place of the oldest, if they are `wanted`."""
    slot = memory.stored % len(memory.steps)
    curvature = jnp.sum(step * change)
    wanted = wanted & (curvature > 0)

    def with_row(ring: Array, row: Array) -> Array:
        return lax.dynamic_update_index_in_dim(ring, jnp.where(wanted, row, ring[slot]), slot, 0)

    steps = with_row(memory.steps, step)
    is_slot = jnp.arange(len(steps)) == slot
    products = jnp.where(is_slot[:, None], 0, memory.products)
    products = jnp.where(is_slot, contract(steps, change, 1, 0)[:, None], products)
    # The diagonal of the BFGS update, after scaling to the curvature just seen (Gilbert and Lemaréchal).
    hessian_diagonal = jnp.sum(memory.diagonal * change**2) / curvature / memory.diagonal
    along_step = hessian_diagonal * step**2
    kept = jnp.maximum(1 - along_step / along_step.sum(), _LEAST_DIAGONAL_SHARE)
    diagonal = 1 / (hessian_diagonal * kept + change**2 / curvature)
    return memory._replace(
        steps=steps,
        changes=with_row(memory.changes, change),
        products=jnp.where(wanted, products, memory.products),
        stored=jnp.where(wanted, memory.stored + 1, memory.stored),
        diagonal=jnp.where(wanted, diagonal, memory.diagonal),
    )


def _two_loop_recursion(memory: _Memory, vector: Array) -> Array:
    """Return the inverse Hessian's approximation times `vector`, with each loop as one small triangular solve."""
    count = len(memory.steps)
    oldest_first = (jnp.arange(count) + memory.stored) % count
    back = (jnp.arange(count) - memory.stored) % count
    triangle = memory.products[oldest_first][:, oldest_first]

    def solve(right: Array, transposed: bool) -> Array:
        ordered = right[oldest_first, None]
        return lax.linalg.triangular_solve(triangle, ordered, left_side=True, transpose_a=transposed)[back, 0]

    first = solve(contract(memory.steps, vector, 1, 0), transposed=False)
    middle = memory.diagonal * (vector - contract(first, memory.changes, 0, 0))
    second = solve(jnp.diag(memory.products) * first - contract(memory.changes, middle, 1, 0), transposed=True)
    return middle + contract(second, memory.steps, 0, 0)
