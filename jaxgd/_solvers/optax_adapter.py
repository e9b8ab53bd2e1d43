"""Any optax optimiser as a solver."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array
from jaxgd._core.errors import InputError
from jaxgd._core.packing import Packing
from jaxgd._core.protocols import Evaluation
from jaxgd._solvers.base import Solver, State, Task, take_blindly


def is_optax(solver: Any) -> bool:
    return isinstance(solver, tuple) and hasattr(solver, "init") and hasattr(solver, "update")


def as_solver(solver: Any, packing: Packing) -> Solver:
    return Optax(solver, packing) if is_optax(solver) else solver


@pytree
class Optax(Solver):
    """The optimiser sees the user's own pytree, so that masks and per-leaf settings work."""

    optimiser: Any = static()
    packing: Packing = static()
    chunk: ClassVar[int] = 512
    default_steps: ClassVar[int] = 100_000

    @property
    def rescalable(self) -> bool:
        return False

    def init(self, params: Array) -> State:
        memory = self.optimiser.init(self.packing.unpack(jnp.asarray(params)))
        # A weak type would change after one step, and the loop would compile again.
        return State.first(params, jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), memory))

    def step(self, state: State, evaluation: Evaluation, task: Task) -> State:
        import optax

        x, penalty, packing, value_at = (
            state.query.params,
            task.goal.penalty,
            self.packing,
            task.value_at or _no_line_search,
        )
        slope = penalty.slope(x, evaluation.gradient)
        gradient = packing.unpack(slope)
        updates, memory = optax.with_extra_args_support(self.optimiser).update(
            gradient,
            state.memory,
            packing.unpack(x),
            value=evaluation.value,
            grad=gradient,
            value_fn=lambda params: value_at(packing.pack(params)),
        )
        memory = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), memory, state.memory)
        return take_blindly(state, evaluation, slope, penalty.move(x, packing.pack(updates), slope), memory)


def _no_line_search(params: Array) -> Array:
    raise InputError("an optax line search does not work with batches, a mesh or a checkpoint; use jaxgd.LBFGS()")
