"""Any optax optimiser as a solver."""

from collections.abc import Callable
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp

from jaxgd._core.arrays import pytree, static
from jaxgd._core.backend import Array, PyTree, Scalar
from jaxgd._core.errors import InputError
from jaxgd._core.packing import Packing
from jaxgd._core.protocols import Evaluation
from jaxgd._core.tracing import mismatch
from jaxgd._solvers.base import Solver, SolverState, Task


class Optimiser(Protocol):
    """An optax `GradientTransformation`, which is a pair of functions, or an object with both, such as `MultiSteps`."""

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def update(self) -> Callable[..., PyTree]: ...


def is_optax(solver: object) -> bool:
    """Return whether this is an `Optimiser`, without importing optax."""
    return not isinstance(solver, type) and hasattr(solver, "init") and hasattr(solver, "update")


def as_solver(solver: Solver | Optimiser, packing: Packing) -> Solver:
    """Return the solver itself, or the one that runs an optax optimiser on parameters of this structure."""
    return solver if isinstance(solver, Solver) else Optax(solver, packing)


@pytree
class Optax(Solver):
    """The optimiser sees the user's own pytree, so that masks and per-leaf settings work."""

    optimiser: PyTree = static()
    packing: Packing = static()
    chunk: ClassVar[int] = 512

    @property
    def name(self) -> str:
        return "optax"

    @property
    def rescalable(self) -> bool:
        return False

    @property
    def _looks_ahead(self) -> bool:
        """Whether it is `optax.lookahead`, which has slow parameters too. Ours are its fast ones."""
        return getattr(self.optimiser.init, "__qualname__", "").startswith("lookahead.")

    def init(self, params: Array) -> SolverState:
        tree = self.packing.unpack(jnp.asarray(params))
        if self._looks_ahead:
            import optax

            memory = (self.optimiser.init(optax.LookaheadParams.init_synced(tree)), tree)
        else:
            memory = self.optimiser.init(tree)
        # A weak type would change after one step, and the loop would compile again.
        return SolverState.first(params, jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), memory))

    def step(self, state: SolverState, evaluation: Evaluation, task: Task) -> SolverState:
        x = state.query.params
        packing = self.packing
        value_at = task.value_at or _no_line_search
        subgradient = task.traits.penalty.subgradient(x, evaluation.gradient)
        updates, memory = self._update(
            packing.unpack(subgradient),
            state.memory,
            packing.unpack(x),
            evaluation.value,
            lambda params: value_at(packing.pack(params)),
        )
        memory = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), memory, state.memory)
        following = task.traits.penalty.move(x, packing.pack(updates), subgradient)
        return state.accept(evaluation, subgradient, following, memory)

    def _update(
        self, gradient: PyTree, memory: PyTree, params: PyTree, value: Scalar, value_fn: Callable[[PyTree], Scalar]
    ) -> tuple[PyTree, PyTree]:
        import optax

        if self._looks_ahead:
            inner, slow = memory
            updates, inner = self.optimiser.update(gradient, inner, optax.LookaheadParams(params, slow))
            return updates.fast, (inner, optax.apply_updates(slow, updates.slow))
        extras = {"value": value, "grad": gradient, "value_fn": value_fn}
        if "HutchinsonState" in str(jax.tree.structure(memory)):  # only Sophia takes this, and line searches refuse it
            extras["obj_fn"] = value_fn
        update = optax.with_extra_args_support(self.optimiser).update
        if mismatch(update, gradient, memory, params, **extras):  # as with SAM, which names the only one that it takes
            extras = {}
        return update(gradient, memory, params, **extras)


def _no_line_search(params: Array) -> Array:
    raise InputError("an optax line search does not work with batches, a mesh or a checkpoint; use jaxgd.LBFGS()")
